"""The sort skeleton, on which other families build."""

from tuned_kernels.sort.radix import RadixSort, SortKeys, narrowest_positions

__all__ = ["RadixSort", "SortKeys", "narrowest_positions"]
