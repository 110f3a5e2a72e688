"""Scans along a dimension, and the prefix sums on which other families build."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.scan.cumulative import cumprod, cumsum, exclusive_cumsum
from tuned_kernels.scan.prefix_sum import Offsets, PrefixSum

__all__ = ["Offsets", "PrefixSum", "cumprod", "cumsum", "exclusive_cumsum"]
