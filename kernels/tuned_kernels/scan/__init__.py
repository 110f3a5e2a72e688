"""The scan skeleton, on which other families build."""

from tuned_kernels.scan.prefix_sum import Offsets, PrefixSum

__all__ = ["Offsets", "PrefixSum"]
