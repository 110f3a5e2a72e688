"""cuDNN's gradient of a convolution's input, and the gradients that need no tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from tuned_kernels.products.gradient_problems import FilterGradient, ImageGradient
from tuned_kernels.products.problem import DIRECT
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import compound, u32
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Delegate, Variant
from tuned_kernels.runtime.vendor import Vendor

_THREADS = 128  # As in `depthwise_filters.cu`.
_MOST_FILTER_BYTES, _MOST_LINE_BYTES = 256, 128  # A thread keeps both in registers.


class ImageGradientByCudnn(Vendor[ImageGradient]):
    def takes(self, problem: ImageGradient) -> bool:
        return problem.has_vendor

    def suits(self, problem: ImageGradient) -> bool:
        """cuDNN transposes a channels-first gradient, which costs more than turning few filters."""
        if problem.groups > 1:
            return problem.weight.shape[1] > 1
        x, y = problem.x, problem.y
        is_reused = x.taps * y.taps > 1 and x.stride == y.stride == 1
        is_fast = problem.suits_tensor_cores and problem.card.has_wgmma
        weight = problem.weight
        is_modest = min(weight.shape[:2]) >= 32 and 2 * weight.numel <= problem.grad.numel
        return not (is_reused and is_fast and is_modest and not problem.is_channels_last)

    def delegate(self, problem: ImageGradient) -> Delegate | None:
        return problem.vendor


class Transposed(Variant[ImageGradient]):
    name = "transposed"
    source = Path(__file__).with_name("transposed.cu")
    space = {"threads": (128, 256)}

    def default(self, problem: ImageGradient) -> Config:
        return {"threads": 256}

    def launches(self, problem: ImageGradient, config: Config) -> list[Launch]:
        indexer, out, threads = problem.indexer, problem.output, config["threads"]
        tensors = [indexer.tensor(x, x.strides[::-1]) for x in (problem.grad, problem.weight, out)]
        images, channels, rows, columns = out.shape
        order = (channels, columns, rows) if problem.is_channels_last else (columns, rows, channels)
        sweeps = (
            compound(
                "Sweep",
                indexer.divisor(each.stride),
                *map(indexer.offset, (each.output, each.taps, each.dilation, each.padding)),
            )
            for each in (problem.x, problem.y)
        )
        filters, depth = problem.weight.shape[0] // problem.groups, problem.weight.shape[1]
        arguments = [*tensors, indexer.shape([*order, images]), *sweeps]
        arguments += [indexer.divisor(depth), indexer.offset(filters)]
        value = dtypes.stored_ctype(dtypes.accumulator(out.dtype))
        settings = value, problem.is_channels_last, *tensors, f"u{indexer.bits}"
        kernel = Kernel(self.source, instantiate("convolve_transposed", *settings))
        return [Launch(kernel, ceil_div(out.numel, threads), threads, arguments)]


class DepthwiseFilters(Variant[FilterGradient]):
    """A thread takes `width` gradients at a time. Splits give each core `per_core` blocks."""

    name = "depthwise"
    source = Path(__file__).with_name("depthwise_filters.cu")
    other_sources = (DIRECT,)
    space = {"width": (1, 4, 7, 8), "per_core": (2, 4, 8)}

    def takes(self, problem: FilterGradient) -> bool:
        (filters, depth, *taps), (groups, *_) = problem.output.shape, problem.sizes
        is_small = math.prod(taps) * problem.ring.state_bytes <= _MOST_FILTER_BYTES
        is_depthwise = depth == 1 and filters == groups and problem.sizes[3] > 0
        return is_depthwise and is_small and self.allows(problem, {"width": 1})

    def allows(self, problem: FilterGradient, config: Config) -> bool:
        x, width = problem.x, config["width"]
        line = (width - 1) * x.stride + (x.taps - 1) * x.dilation + 1
        return width <= x.output and line * problem.ring.state_bytes <= _MOST_LINE_BYTES

    def default(self, problem: FilterGradient) -> Config:
        def loads(config: Config) -> int:
            x, width = problem.x, config["width"]
            return int(ceil_div(x.output, width) * (width * x.stride + x.taps))

        return {**min(self.configs(problem), key=loads), "per_core": 4}

    def scratch(self, problem: FilterGradient, config: Config) -> Sequence[int]:
        return problem.partial_bytes(self._splits(problem, config))

    def launches(self, problem: FilterGradient, config: Config) -> list[Launch]:
        indexer, x, y, splits = problem.indexer, problem.x, problem.y, self._splits(problem, config)
        tensors = [indexer.tensor(each, each.strides[::-1]) for each in problem.operands]
        typed = [problem.sizes_argument, *tensors, problem.sink(splits)]
        settings = x.taps, y.taps, x.stride, x.dilation, config["width"], self._channels(problem)
        value = dtypes.stored_ctype(problem.ring.value)
        kernel = problem.kernel(
            self.source, instantiate("total_depthwise", value, *settings, *typed)
        )
        geometry = x.input, x.output, x.padding, y.input, y.stride, y.dilation, y.padding
        arguments = [*typed, indexer.shape(self._strips(problem, config))]
        arguments += [compound("Geometry", *map(indexer.offset, geometry)), u32(splits)]
        blocks = self._tiles(problem) * splits
        return [Launch(kernel, blocks, _THREADS, arguments), *problem.merging(splits)]

    @staticmethod
    def _channels(problem: FilterGradient) -> int:
        """Those of a block. Its lanes take neighbours in the image's memory."""
        return WARP if problem.operands[1].strides[1] == 1 and problem.sizes[0] > 1 else 1

    def _tiles(self, problem: FilterGradient) -> int:
        return ceil_div(problem.sizes[0], self._channels(problem))

    @staticmethod
    def _strips(problem: FilterGradient, config: Config) -> list[int]:
        images = problem.operands[0].shape[0]
        return [ceil_div(problem.x.output, config["width"]), problem.y.output, images]

    def _splits(self, problem: FilterGradient, config: Config) -> int:
        """A thread should have a few strips, to repay its share of the block's reduction."""
        workers = _THREADS // self._channels(problem)
        wanted = ceil_div(config["per_core"] * problem.multiprocessors, self._tiles(problem))
        return max(min(wanted, math.prod(self._strips(problem, config)) // (2 * workers)), 1)
