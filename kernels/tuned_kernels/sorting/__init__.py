"""Sorting and selection, and the radix sort on which other families build."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.sorting.listings import argsort, sort, topk
from tuned_kernels.sorting.passes import RADIX_SOURCES
from tuned_kernels.sorting.quantiles import quantile
from tuned_kernels.sorting.radix import RadixSort, SortKeys, narrowest_positions
from tuned_kernels.sorting.statistics import median, mode

__all__ = [
    "RADIX_SOURCES",
    "RadixSort",
    "SortKeys",
    "argsort",
    "median",
    "mode",
    "narrowest_positions",
    "quantile",
    "sort",
    "topk",
]
