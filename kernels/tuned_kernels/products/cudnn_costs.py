"""When cuDNN is the default for a strided convolution of channels-first images."""

from __future__ import annotations

import math

from tuned_kernels.products.filtering import Convolution
from tuned_kernels.products.halo import WithHalo, microseconds_in_tiles
from tuned_kernels.products.variants import ByVendor

_HALO = WithHalo()
_LEAD = 0.92  # Both estimates are rough.
_MOST_FLOAT_TERMS = 12e9  # Beyond, `halo` loses in float32 whatever they say.


class ByCudnn(ByVendor):
    def suits(self, problem: Convolution) -> bool:  # type: ignore[override]
        """A stride leaves `halo` less to share among taps, and a large product then loses."""
        if not super().suits(problem):
            return False
        if not (problem.is_transposed_by_cudnn and problem.groups == 1 and problem.taps > 1):
            return True
        is_vast = problem.image.dtype.itemsize == 4 and math.prod(problem.sizes) > _MOST_FLOAT_TERMS
        if is_vast or not _HALO.takes(problem):
            return True
        ours = min(_HALO.microseconds(problem), microseconds_in_tiles(problem))
        return ours > _LEAD * _microseconds(problem)


def _microseconds(problem: Convolution) -> float:
    """A fit to an H200's times. cuDNN transposes all three tensors, around a fast product."""
    counts = problem.image.numel, problem.result.numel, problem.weight.numel
    per_megabyte = zip(counts, (0.37, 1.26, 2.32), strict=True)
    moving = sum(count * rate for count, rate in per_megabyte) / 1e6
    return 19.8 + problem.image.dtype.itemsize * (moving + math.prod(problem.sizes) / 6.1e8)
