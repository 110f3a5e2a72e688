"""Which taps meet which elements of the source, along x or y.

The gradient of a strided convolution's input falls into phases: elements that are a stride apart
get their terms through the same taps, from neighbours in the result's gradient.
"""

from __future__ import annotations

from typing import NamedTuple

from tuned_kernels.products.filtering import Sweep
from tuned_kernels.runtime.layout import ceil_div


class Walk(NamedTuple):
    """Phase p has the results from p on, `spacing` apart, whose terms move on by `stride`.

    It maps each of its taps to the place in the source that its first result reads.
    """

    source: int
    results: int
    stride: int
    spacing: int
    phases: list[dict[int, int]]

    @classmethod
    def forward(cls, sweep: Sweep) -> Walk:
        reads = {tap: tap * sweep.dilation - sweep.padding for tap in range(sweep.taps)}
        return cls(sweep.input, sweep.output, sweep.stride, 1, [reads])

    @classmethod
    def backward(cls, sweep: Sweep) -> Walk:
        phases: list[dict[int, int]] = [{} for _ in range(min(sweep.stride, sweep.input))]
        for tap in range(sweep.taps):
            behind, phase = divmod(tap * sweep.dilation - sweep.padding, sweep.stride)
            if phase < len(phases):
                phases[phase][tap] = -behind
        return cls(sweep.output, sweep.input, 1, len(phases), phases)

    def length(self, phase: int = 0) -> int:
        return ceil_div(self.results - phase, self.spacing)
