"""The variants for convolutions in small groups, and for their gradients. See `bundled.cu`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from tuned_kernels.products.bundles import (
    INDEXER,
    WARPS,
    Bundles,
    Filtering,
    numbers,
    reading,
    shape_of_three,
)
from tuned_kernels.products.filtering import Convolution, is_packed
from tuned_kernels.products.gradient_problems import FilterGradient, ImageGradient
from tuned_kernels.products.phases import Walk
from tuned_kernels.products.problem import DIRECT
from tuned_kernels.products.tiling import resident_threads
from tuned_kernels.runtime.arguments import ABSENT, Argument, compound
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

P = TypeVar("P", bound=Convolution | ImageGradient | FilterGradient)

_THREADS = WARPS * WARP
_MOST_DEPTH, _MOST_FILTERS = 32, 32  # Larger groups fill the tiles of a product.
_MOST_TAPS, _MOST_PHASES = 49, 9
_MOST_HELD = 128


class _Bundled(Variant[P]):
    """A warp has `width` filters, and a tile has up to so many `pixels`."""

    name = "bundled"
    space = {"width": (8, 16), "pixels": (32, 64, 128, 256), "per_core": (1, 2, 4, 8)}
    least_per_core, least_pixels = 2, 32

    @abstractmethod
    def filtering(self, problem: P) -> Filtering: ...

    @abstractmethod
    def unit(self, problem: P) -> int:
        """The channels that the tensor cores take together."""

    @abstractmethod
    def held(self, bundles: Bundles) -> int:
        """The registers that a thread keeps from one tile to the next."""

    @abstractmethod
    def shared_bytes(self, bundles: Bundles) -> int: ...

    def takes(self, problem: P) -> bool:
        tensors = *problem.operands, problem.output
        is_plain = problem.indexer.bits == 32 and all(x.numel and not x.is_lazy for x in tensors)
        is_taken = problem.suits_tensor_cores and problem.output.dtype.itemsize > 1
        if not (is_plain and is_taken and problem.groups > 1):
            return False
        if max(problem.x.taps * problem.y.taps, problem.x.stride, problem.y.stride) > _MOST_TAPS:
            return False
        filtering = self.filtering(problem)
        return (
            filtering.depth <= _MOST_DEPTH
            and filtering.filters <= _MOST_FILTERS
            and filtering.phase_count <= _MOST_PHASES
            and self.allows(problem, {"width": 8, "pixels": 32})
        )

    def allows(self, problem: P, config: Config) -> bool:
        bundles = self.bundles(problem, config)
        return self.held(bundles) <= _MOST_HELD and problem.card.has_room(
            self.shared_bytes(bundles)
        )

    def default(self, problem: P) -> Config:
        """The largest tiles that leave each multiprocessor enough blocks, and room for two."""
        narrow, wide = (self.bundles(problem, {"width": n, "pixels": 32}) for n in (8, 16))
        is_wide = self.allows(problem, {"width": 16, "pixels": 32}) and self.gains(narrow, wide)
        width = 16 if is_wide else 8

        def suits(pixels: int) -> bool:
            bundles = self.bundles(problem, {"width": width, "pixels": pixels})
            blocks = bundles.tile_count * math.prod(bundles.teams)
            is_many = blocks >= self.least_per_core * problem.multiprocessors
            has_room = self.shared_bytes(bundles) <= 0.4 * problem.card.shared_bytes
            return has_room and (is_many or pixels <= self.least_pixels)

        pixels = max(filter(suits, (64, 128, 256)), default=32)
        return {"width": width, "pixels": pixels, "per_core": 4}

    def gains(self, narrow: Bundles, wide: Bundles) -> bool:
        """Whether wide bundles are worth their registers. They store whole sectors."""
        return self.held(wide) <= 80

    def bundles(self, problem: P, config: Config) -> Bundles:
        filtering, unit = self.filtering(problem), self.unit(problem)
        return Bundles(filtering, config["width"], unit, config["pixels"])

    def resident(self, bundles: Bundles) -> int:
        """The blocks that the compiler is to leave registers for."""
        other = 88 if reading(bundles.filtering.source) == "Reading::words" else 100
        return min(resident_threads(self.held(bundles) + other) // _THREADS, 4)

    def blocks(self, problem: P, config: Config) -> list[int]:
        """`per_core` counts in quarters of those that can be resident."""
        bundles = self.bundles(problem, config)
        by_shared = problem.card.resident_blocks(self.shared_bytes(bundles))
        resident = min(self.resident(bundles), by_shared) * problem.multiprocessors
        return bundles.blocks(resident * config["per_core"] // 4)


class _Convolving(_Bundled[P]):
    source = Path(__file__).with_name("bundled.cu")

    @abstractmethod
    def weight(self, problem: P) -> tuple[TensorInfo, Sequence[int]]:
        """With its strides along the source's channels, the result's, and the groups."""

    def bias(self, problem: P) -> Argument:
        return ABSENT

    def unit(self, problem: P) -> int:
        return WIDEST_ACCESS // problem.output.dtype.itemsize

    def held(self, bundles: Bundles) -> int:
        return bundles.filtering.taps * bundles.units * bundles.width // 8

    def shared_bytes(self, bundles: Bundles) -> int:
        return 8 * bundles.results + bundles.patch_bytes

    def launches(self, problem: P, config: Config) -> list[Launch]:
        bundles, blocks = self.bundles(problem, config), self.blocks(problem, config)
        return [self._launch(bundles, blocks, *self.weight(problem), self.bias(problem))]

    def _launch(
        self,
        bundles: Bundles,
        blocks: list[int],
        weight: TensorInfo,
        strides: Sequence[int],
        bias: Argument,
    ) -> Launch:
        (source, result, *_), taps = bundles.filtering, bundles.filtering.taps
        typed = [_image(source), INDEXER.tensor(weight, (1, *strides)), bias, _image(result)]
        table = []
        for x, y, places in bundles.phases:
            offsets = [i * weight.strides[3] + j * weight.strides[2] for i, j in places]
            rest = [0] * (taps - len(places))
            table += [x, y, len(places), *places.values(), *rest, *offsets, *rest]
        settings = taps, bundles.filtering.phase_count, bundles.units, bundles.width
        accesses = reading(source), is_packed(result, bundles.width // 4)
        expression = instantiate(
            "convolve_bundles", *settings, *accesses, self.resident(bundles), *typed
        )
        arguments = [*typed, *bundles.arguments, shape_of_three(blocks)]
        arguments.append(compound("Array", *numbers(table)))
        kernel, shared_bytes = Kernel(self.source, expression), self.shared_bytes(bundles)
        return Launch(kernel, math.prod(blocks), _THREADS, arguments, shared_bytes)


class BundledConvolution(_Convolving[Convolution]):
    def filtering(self, problem: Convolution) -> Filtering:
        walks = Walk.forward(problem.x), Walk.forward(problem.y)
        return Filtering(problem.image, problem.result, walks, problem.groups)

    def weight(self, problem: Convolution) -> tuple[TensorInfo, Sequence[int]]:
        by_filter, by_channel, *_ = problem.weight.strides
        return problem.weight, (by_channel, by_filter, by_filter * problem.group_filters)

    def bias(self, problem: Convolution) -> Argument:
        bias = problem.extras.get("bias")
        return INDEXER.tensor(bias, bias.strides) if isinstance(bias, TensorInfo) else ABSENT


class BundledImageGradient(_Convolving[ImageGradient]):
    def filtering(self, problem: ImageGradient) -> Filtering:
        return Filtering(problem.grad, problem.output, problem.walks, problem.groups)

    def weight(self, problem: ImageGradient) -> tuple[TensorInfo, Sequence[int]]:
        by_filter, by_channel, *_ = problem.weight.strides
        return problem.weight, (by_filter, by_channel, by_filter * problem.group_filters)

    def suits(self, problem: ImageGradient) -> bool:
        return not problem.is_depthwise_in_floats


class BundledFilterGradient(_Bundled[FilterGradient]):
    source = Path(__file__).with_name("bundled_filters.cu")
    other_sources = (DIRECT,)
    least_per_core, least_pixels = 1, 64  # Each further block has totals to write and merge.

    def filtering(self, problem: FilterGradient) -> Filtering:
        (grad, image), walks = problem.operands, (Walk.forward(problem.x), Walk.forward(problem.y))
        return Filtering(image, grad, walks, problem.groups)

    def unit(self, problem: FilterGradient) -> int:
        return 8

    def held(self, bundles: Bundles) -> int:
        return (bundles.filtering.taps * bundles.units + 1) // 2 * bundles.width // 2

    def shared_bytes(self, bundles: Bundles) -> int:
        return 32 + 4 * bundles.results + bundles.result_bytes + bundles.patch_bytes

    def gains(self, narrow: Bundles, wide: Bundles) -> bool:
        return wide.units < 2 * narrow.units and super().gains(narrow, wide)

    def takes(self, problem: FilterGradient) -> bool:
        """The kernel takes a group's filters for the rows of its product."""
        return problem.output.numel > problem.output.shape[0] and super().takes(problem)

    def suits(self, problem: FilterGradient) -> bool:
        return not problem.is_depthwise_in_floats

    def scratch(self, problem: FilterGradient, config: Config) -> Sequence[int]:
        return problem.partial_bytes(self.blocks(problem, config)[2])

    def launches(self, problem: FilterGradient, config: Config) -> list[Launch]:
        bundles, blocks = self.bundles(problem, config), self.blocks(problem, config)
        (grad, image), ((*_, places),), splits = problem.operands, bundles.phases, blocks[2]
        typed = [problem.sizes_argument, _image(grad), _image(image), problem.sink(splits)]
        settings = len(places), bundles.units, bundles.width, reading(grad), reading(image)
        expression = instantiate("total_bundles", *settings, self.resident(bundles), *typed)
        is_last = problem.output.strides[1] == 1
        steps = (bundles.filtering.depth, 1) if is_last else (1, len(places))
        arguments = [*typed, *bundles.arguments, shape_of_three(blocks)]
        arguments += [compound("Array", *numbers(each)) for each in (places.values(), steps)]
        kernel, shared_bytes = Kernel(self.source, expression), self.shared_bytes(bundles)
        first = Launch(kernel, math.prod(blocks), _THREADS, arguments, shared_bytes)
        return [first, *problem.merging(splits)]


def _image(tensor: TensorInfo) -> Argument:
    return INDEXER.tensor(tensor, tensor.strides[::-1])
