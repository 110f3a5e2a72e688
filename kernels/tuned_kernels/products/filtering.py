"""A convolution as a product of its weights with an overlapping view of its image."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuned_kernels.products.axes import Axes, Border, Loop, count
from tuned_kernels.products.problem import Product
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.variant import Features

# With fewer pixels, tiles that stop at the end of each image would waste too much.
_PIXELS_OF_A_MATRIX = 512


class Sweep(NamedTuple):
    """The filter's way along one dimension. `padding` is that before the first element."""

    input: int
    output: int
    taps: int
    stride: int
    dilation: int
    padding: int

    @property
    def leaves_input(self) -> bool:
        last = (self.output - 1) * self.stride + (self.taps - 1) * self.dilation
        return self.padding > 0 or last >= self.input


def filter_trait(x: Sweep, y: Sweep) -> str:
    return " ".join(f"{each.taps}/{each.stride}/{each.dilation}" for each in (y, x))


@dataclass(frozen=True, kw_only=True)
class Convolution(Product):
    """`image`, `weight` and `result` have four dimensions, in PyTorch's order."""

    image: TensorInfo
    weight: TensorInfo
    result: TensorInfo
    x: Sweep
    y: Sweep
    groups: int

    @property
    def group_filters(self) -> int:
        return self.weight.shape[0] // self.groups

    @property
    def taps(self) -> int:
        return self.x.taps * self.y.taps

    @property
    def has_vendor(self) -> bool:
        """On tensor cores cuDNN joins groups with zeros between them, through which NaN spreads."""
        return super().has_vendor and not (self.groups > 1 and self.suits_tensor_cores)

    @property
    def _vendor_rounds_twice(self) -> bool:
        """It always does, which a convolution's bound allows."""
        return False

    @property
    def is_worth_gathering(self) -> bool:
        """With few filters the image's loads take the time, and `halo` shares those among taps."""
        is_shared = self.taps > 1 and self.x.stride == self.y.stride == 1
        is_large = self.result.numel > (1 << 14) * self.multiprocessors
        return self.groups == 1 and not (is_shared and is_large and self.group_filters <= 64)

    @property
    def is_transposed_by_cudnn(self) -> bool:
        """Its kernels for tensor cores want channels last, and ours read the image as it lies."""
        is_first = self.image.strides[3] == 1 and self.image.strides[1] > 1
        return is_first and self.suits_tensor_cores and self.card.has_wgmma

    def beats_vendor(self, suits: Callable[[str], bool]) -> bool:
        """Apart from what `cudnn_costs.py` decides."""
        if self.is_tiny or self.weight.shape[1] == 1:
            return True
        if suits("gathered") and self.image.strides[1] == 1:
            return min(self.weight.shape[:2]) >= 64
        if not self.is_transposed_by_cudnn:
            return False
        is_strided = self.x.stride * self.y.stride > 1
        if self.taps == 1:  # With neither a stride nor unaligned halves, it needs no transposes.
            return is_strided or (self.image.dtype.itemsize == 2 and not suits("wgmma"))
        return not is_strided or (self.weight.shape[1] < 8 and suits("halo"))

    def features(self) -> Features:
        features, filter = super().features(), filter_trait(self.x, self.y)
        traits = {**features.traits, "filter": filter, "depthwise": self.weight.shape[1] == 1}
        return replace(features, key_prefix="convolution/1", traits=traits)


def as_product(
    image: TensorInfo,
    weight: TensorInfo,
    result: TensorInfo,
    bias: TensorInfo | None,
    sweeps: Sequence[Sweep],
) -> tuple[Axes, Border | None]:
    """The weights have the role "a", and the image "b". `sweeps` are for x and y."""
    (images, channels), (filters, depth) = image.shape[:2], weight.shape[:2]
    groups, by_filter = (
        channels // depth if depth else 1,
        {"a": weight.strides[0], "out": result.strides[1]},
    )
    by_filter["bias"] = bias.strides[0] if bias else 0
    by_group = {role: step * (filters // groups) for role, step in by_filter.items()}
    batch = [Loop(groups, {**by_group, "b": depth * image.strides[1]})]

    pixels, taps = [], [Loop(depth, {"a": weight.strides[1], "b": image.strides[1]})]
    for name, dim, sweep in zip("xy", (3, 2), sweeps, strict=True):
        step, stride, dilation = image.strides[dim], sweep.stride, sweep.dilation
        pixels.append(
            Loop(sweep.output, {"out": result.strides[dim], "b": stride * step, name: stride})
        )
        taps.append(
            Loop(sweep.taps, {"a": weight.strides[dim], "b": dilation * step, name: dilation})
        )
    if image.strides[1] > image.strides[3] or not image.strides[1]:
        taps.append(taps.pop(0))

    border = border_of(image, sweeps)
    by_image = Loop(images, {"b": image.strides[0], "out": result.strides[0]})
    is_matrix = not border and count(taps) == depth and count(pixels) >= _PIXELS_OF_A_MATRIX
    (batch if is_matrix else pixels).append(by_image)
    axes = Axes(tuple(batch), (Loop(filters // groups, by_filter),), tuple(pixels), tuple(taps))
    return axes.folded() if is_matrix else axes, border


def is_packed(images: TensorInfo, run: int, groups: int = 1) -> bool:
    """Whether each `run` of a pixel's channels in one group is one aligned access."""
    others = (step for dim, step in enumerate(images.strides) if dim != 1 and images.shape[dim] > 1)
    common = math.gcd(images.shape[1] // groups, images.phase // images.dtype.itemsize, *others)
    return images.strides[1] == 1 and common % run == 0


def is_in_words(images: TensorInfo, groups: int = 1) -> bool:
    return is_packed(images, WIDEST_ACCESS // images.dtype.itemsize, groups)


def border_of(image: TensorInfo, sweeps: Sequence[Sweep]) -> Border | None:
    x, y = sweeps
    if not (x.leaves_input or y.leaves_input):
        return None
    start = -x.padding * image.strides[3] - y.padding * image.strides[2]
    return Border((x.padding, y.padding), (x.input, y.input), start)
