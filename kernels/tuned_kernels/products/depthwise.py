"""The direct variant for depthwise convolutions. See `depthwise.cu`."""

from __future__ import annotations

import math
from pathlib import Path

from tuned_kernels.products.filtering import Convolution, Sweep
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, compound
from tuned_kernels.runtime.layout import ceil_div, dense_strides, same_layout
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_THREADS = 128
# The kernel is unrolled, and keeps the filter and a line of the span in registers.
_MOST_FILTER_BYTES, _MOST_SPAN, _MOST_TERMS = 512, 64, 2048


def _span(sweep: Sweep, results: int) -> int:
    return (results - 1) * sweep.stride + (sweep.taps - 1) * sweep.dilation + 1


class Depthwise(Variant[Convolution]):
    """A thread has `height` × `width` results."""

    name = "depthwise"
    source = Path(__file__).with_name("depthwise.cu")
    space = {"height": (1, 2, 4, 7, 8), "width": (1, 2, 4)}

    def takes(self, problem: Convolution) -> bool:
        filter_bytes = problem.x.taps * problem.y.taps * problem.ring.value.itemsize
        is_small = filter_bytes <= _MOST_FILTER_BYTES and self.allows(
            problem, {"height": 1, "width": 1}
        )
        return problem.weight.shape[1] == 1 and is_small

    def suits(self, problem: Convolution) -> bool:
        """Many filters on one channel, as in a first layer, have enough to share in tiles."""
        return problem.weight.shape[0] < 16 * problem.image.shape[1]

    def allows(self, problem: Convolution, config: Config) -> bool:
        x, y, width, height = problem.x, problem.y, config["width"], config["height"]
        is_short = max(_span(x, width), _span(y, height)) <= _MOST_SPAN
        is_used = width <= x.output and height <= y.output
        return bool(is_short and is_used and width * height * x.taps * y.taps <= _MOST_TERMS)

    def default(self, problem: Convolution) -> Config:
        sides = ((4, 4), (4, 2), (4, 1), (1, 4), (1, 2), (1, 1))
        configs = ({"height": height, "width": width} for height, width in sides)
        return next(each for each in configs if self.allows(problem, each))

    def launches(self, problem: Convolution, config: Config) -> list[Launch]:
        indexer, result, bias = problem.indexer, problem.result, problem.extras.get("bias")
        images, channels, _, _ = result.shape
        is_channels_last = result.strides[1] == 1 and channels > 1
        sweeps = (problem.x, config["width"]), (problem.y, config["height"])
        across = [ceil_div(sweep.output, results) for sweep, results in sweeps]
        windows = [channels, *across, images] if is_channels_last else [*across, channels, images]

        given = problem.image, problem.weight, bias, result
        tensors = [
            indexer.tensor(each, each.strides[::-1]) if isinstance(each, TensorInfo) else ABSENT
            for each in given
        ]
        taps = problem.weight.shape[2:]
        expression = instantiate(
            "convolve_depthwise",
            dtypes.stored_ctype(problem.ring.value),
            is_channels_last,
            problem.image.strides[3] == 1,
            same_layout(taps, problem.weight.strides[2:], dense_strides(taps)),
            *(instantiate("Sweep", each.taps, each.stride, each.dilation, n) for each, n in sweeps),
            *tensors,
            f"u{indexer.bits}",
        )
        extents = (
            compound("Extent", *map(indexer.offset, (each.input, each.output, each.padding)))
            for each, _ in sweeps
        )
        multiplier = indexer.divisor(channels // problem.image.shape[1])
        arguments = [*tensors, indexer.shape(windows), *extents, multiplier]
        blocks = ceil_div(math.prod(windows), _THREADS)
        return [Launch(Kernel(self.source, expression), blocks, _THREADS, arguments)]
