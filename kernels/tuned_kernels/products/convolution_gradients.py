"""The two gradients of a convolution, with the names and arguments of `torch.nn.grad`'s."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.layout.formats import format_strides, looks_channels_last
from tuned_kernels.products.axes import Axes, Loop
from tuned_kernels.products.bundled_variants import BundledFilterGradient, BundledImageGradient
from tuned_kernels.products.convolution_gradient_variants import (
    DepthwiseFilters,
    ImageGradientByCudnn,
    Transposed,
)
from tuned_kernels.products.convolution_rules import (
    CONVOLVED,
    OPTIONS,
    Sizes,
    check_operands,
    options_of,
    sweeps_of,
)
from tuned_kernels.products.cublas import with_float_sums
from tuned_kernels.products.filtering import Sweep, border_of
from tuned_kernels.products.gradient_problems import FilterGradient, ImageGradient
from tuned_kernels.products.template import arithmetic, check_dtypes, check_ranks, refusal
from tuned_kernels.products.turned import Flipped, Turned
from tuned_kernels.products.variants import GATHERED, GEMV, GENERAL_VARIANTS, WGMMA, with_vendor
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.parsing import integers
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.variant import Delegate
from tuned_kernels.runtime.vendor import with_strides

_flag_lock = threading.Lock()


class _Call(NamedTuple):
    """`wanted` is the gradient of the image or of the filters, and `given` the other of the two."""

    given: TensorInfo
    grad: TensorInfo
    wanted: TensorInfo
    sweeps: Sequence[Sweep]
    groups: int
    fields: dict[str, Any]

    @classmethod
    def of(
        cls,
        op: Op[Any],
        operands: Sequence[Operand],
        options: Sequence[Any],
        to: Destination,
        *,
        of_image: bool,
    ) -> _Call:
        name, (size, *steps, groups, precision) = op.name, options
        given, grad = (require_tensor(name, each) for each in operands)
        check_ranks(name, (4, 4), given, grad)
        check_dtypes(name, CONVOLVED, given, grad)
        if len(size) != 4 or min(size) < 0:
            raise RuntimeError(f"{name}: {op.options[0]} is {list(size)}, and must be 4 sizes")
        device = common_device(name, (given, grad))
        is_last = any(looks_channels_last(each.shape, each.strides) for each in (given, grad))
        wanted = to.describe(size, format_strides(size, channels_last=is_last), grad.dtype, device)
        named = replace(wanted, name=op.options[0])
        image, weight = (named, given) if of_image else (given, named)
        check_operands(name, 2, image, weight, None, groups)
        x, y = sweeps = sweeps_of(name, image, weight, *steps)
        if grad.shape != (shape := (image.shape[0], weight.shape[0], y.output, x.output)):
            raise refusal(name, f"the convolution's result has shape {list(shape)}", grad)

        fields = arithmetic(grad.dtype, precision if device.type == "cuda" else "ieee")
        # cuDNN pads both ends alike.
        is_even = steps[1] != "same" or not any((n.taps - 1) * n.dilation % 2 for n in sweeps)
        has_terms = all(each.numel for each in (given, grad))
        if is_even and has_terms and grad.dtype in dtypes.FLOATS:
            fields["vendor"] = _by_cudnn(wanted, sweeps, groups, of_image=of_image)
        return cls(given, grad, wanted, sweeps, groups, fields)


def _by_cudnn(
    wanted: TensorInfo, sweeps: Sequence[Sweep], groups: int, *, of_image: bool
) -> Delegate:
    x, y = sweeps
    steps = (y.stride, x.stride), (y.padding, x.padding), (y.dilation, x.dilation)
    options = *steps, False, (0, 0), groups, (of_image, not of_image, False)

    def call(operands: tuple[Any, ...], out: None) -> Tensor:
        given, grad = operands
        unread = grad.new_empty_strided(wanted.shape, wanted.strides)
        tensors = (unread, given) if of_image else (given, unread)
        with _flag_lock:  # Some of cuDNN's algorithms add in any order.
            cudnn = torch.backends.cudnn
            was_deterministic, cudnn.deterministic = cudnn.deterministic, True
            try:
                found = torch.ops.aten.convolution_backward(grad, *tensors, None, *options)
            finally:
                cudnn.deterministic = was_deterministic
        return with_strides(found[not of_image], wanted.strides)

    return with_float_sums(call, wanted.dtype)


class _OfImage(Op[ImageGradient]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> ImageGradient:
        weight, grad, image, (x, y), groups, fields = _Call.of(
            self, operands, options, to, of_image=True
        )
        weight = replace(weight, conj=weight.dtype.is_complex and not weight.conj)
        return ImageGradient(
            output=image,
            weight=weight,
            grad=grad,
            x=x,
            y=y,
            groups=groups,
            allows_tf32=fields["allows_tf32"],
            vendor=fields.get("vendor"),
        )


class _OfFilters(Op[FilterGradient]):
    """A product of the gradient, in the role "a", with an overlapping view of the image."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> FilterGradient:
        image, grad, out, sweeps, groups, fields = _Call.of(
            self, operands, options, to, of_image=False
        )
        image = replace(image, conj=image.dtype.is_complex and not image.conj)
        filters, depth = out.shape[0] // groups, out.shape[1]
        by_filter = {"a": grad.strides[1], "out": out.strides[0]}
        by_group = {role: step * filters for role, step in by_filter.items()}
        taps, pixels = [], []
        for name, dim, sweep in zip("xy", (3, 2), sweeps, strict=True):
            step, stride, dilation = image.strides[dim], sweep.stride, sweep.dilation
            moves = {"out": out.strides[dim], "b": dilation * step, name: dilation}
            taps.append(Loop(sweep.taps, moves))
            pixels.append(
                Loop(sweep.output, {"a": grad.strides[dim], "b": stride * step, name: stride})
            )
        channels = Loop(depth, {"b": image.strides[1], "out": out.strides[1]})
        axes = Axes(
            (Loop(groups, {**by_group, "b": depth * image.strides[1]}),),
            (Loop(filters, by_filter),),
            (channels, *taps) if out.strides[1] == 1 else (*taps, channels),
            (*pixels, Loop(image.shape[0], {"a": grad.strides[0], "b": image.strides[0]})),
        )
        return FilterGradient(
            output=out,
            axes=axes,
            operands=(grad, image),
            border=border_of(image, sweeps),
            x=sweeps[0],
            y=sweeps[1],
            **fields,
        )


_of_image = _OfImage(
    "conv2d_input",
    operands=("weight", "grad_output"),
    options=("input_size", *OPTIONS),
    variants=(Flipped(), BundledImageGradient(), Turned(), ImageGradientByCudnn(), Transposed()),
)
_of_filters = _OfFilters(
    "conv2d_weight",
    operands=("input", "grad_output"),
    options=("weight_size", *OPTIONS),
    variants=with_vendor(
        (BundledFilterGradient(), DepthwiseFilters(), GEMV, WGMMA, GATHERED, *GENERAL_VARIANTS)
    ),
)


@operation(gradient="products.CONV2D_INPUT", is_internal=True)
def conv2d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv2d`'s input. It is channels-last if either tensor is."""
    size = integers(_of_image.name, "input_size", input_size)
    options = options_of(_of_image.name, stride, padding, dilation, groups)
    return _of_image.run((weight, grad_output), (size, *options))


@operation(gradient="products.CONV2D_WEIGHT", is_internal=True)
def conv2d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv2d`'s weight. It is channels-last if either tensor is."""
    size = integers(_of_filters.name, "weight_size", weight_size)
    options = options_of(_of_filters.name, stride, padding, dilation, groups)
    return _of_filters.run((input, grad_output), (size, *options))
