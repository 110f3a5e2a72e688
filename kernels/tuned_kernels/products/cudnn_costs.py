"""When cuDNN is the default for a strided convolution of channels-first images."""

from __future__ import annotations

import math

from tuned_kernels.products.filtering import Convolution
from tuned_kernels.products.halo import WithHalo, microseconds_in_tiles
from tuned_kernels.products.variants import ByVendor

_HALO = WithHalo()
_LEAD = 0.9  # Both estimates are rough.


class ByCudnn(ByVendor):
    def suits(self, problem: Convolution) -> bool:  # type: ignore[override]
        """A stride leaves `halo` less to share among taps, and a large product then loses."""
        if not super().suits(problem):
            return False
        if not (problem.is_transposed_by_cudnn and problem.groups == 1 and problem.taps > 1):
            return True
        if not _HALO.takes(problem):
            return True
        ours = min(_HALO.microseconds(problem), microseconds_in_tiles(problem))
        return ours > _LEAD * _microseconds(problem)


def _microseconds(problem: Convolution) -> float:
    """A fit to an H200's times. cuDNN transposes all three tensors, around a fast product."""
    counts = problem.image.numel, problem.result.numel, problem.weight.numel
    per_megabyte = zip(counts, (0.32, 1.95, 2.97), strict=True)
    moving = sum(count * rate for count, rate in per_megabyte) / 1e6
    return 18.7 + problem.image.dtype.itemsize * (moving + math.prod(problem.sizes) / 7.5e8)
