"""`conv1d` and `conv2d`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.layout.formats import format_strides, looks_channels_last
from tuned_kernels.products.bundled_variants import BundledConvolution
from tuned_kernels.products.convolution_rules import (
    OPTIONS,
    Sizes,
    check_operands,
    options_of,
    sweeps_of,
)
from tuned_kernels.products.cublas import with_float_sums
from tuned_kernels.products.cudnn_costs import ByCudnn
from tuned_kernels.products.depthwise import Depthwise
from tuned_kernels.products.filtering import Convolution, as_product
from tuned_kernels.products.halo import WithHalo
from tuned_kernels.products.template import arithmetic
from tuned_kernels.products.variants import GATHERED, GEMV, GENERAL_VARIANTS, WGMMA, with_vendor
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    common_device,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Unsupported, Use
from tuned_kernels.runtime.vendor import with_strides

OWN_VARIANTS: tuple[Any, ...] = (
    *(Depthwise(), BundledConvolution(), GEMV, WGMMA, GATHERED, WithHalo()),
    *GENERAL_VARIANTS,
)


class _Convolve(Op[Convolution]):
    optional = ("bias",)

    def __init__(self, rank: int) -> None:
        variants = with_vendor(OWN_VARIANTS, ByCudnn)
        super().__init__(
            f"conv{rank}d", operands=("input", "weight", "bias"), options=OPTIONS, variants=variants
        )
        self._rank = rank

    def __call__(
        self, operands: tuple[Any, ...], stride: Any, padding: Any, dilation: Any, groups: Any
    ) -> Tensor:
        return self.run(operands, options_of(self.name, stride, padding, dilation, groups))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Convolution:
        name, (*steps, groups, precision) = self.name, options
        input, weight = (require_tensor(name, each) for each in operands[:2])
        bias = optional_tensor(name, operands[2])
        check_operands(name, self._rank, input, weight, bias, groups)
        device = common_device(name, filter(None, (input, weight, bias)))
        sweeps = sweeps_of(name, input, weight, *steps)
        image, filters = self._in_four_dims(input), self._in_four_dims(weight)

        is_last = self._rank == 2 and any(
            looks_channels_last(each.shape, each.strides) for each in (image, filters)
        )
        shape = image.shape[0], filters.shape[0], sweeps[1].output, sweeps[0].output
        strides = format_strides(shape, channels_last=is_last)
        result = to.describe(shape, strides, input.dtype, device)
        kept = [dim for dim in range(4) if dim != 2 or self._rank == 2][-len(input.shape) :]
        output = replace(
            result, shape=tuple(shape[d] for d in kept), strides=tuple(strides[d] for d in kept)
        )
        axes, border = as_product(image, filters, result, bias, sweeps)
        return Convolution(
            output=output,
            axes=axes,
            operands=(filters, image),
            extras={"bias": bias} if bias else {},
            border=border,
            # Without cuDNN, torch convolves through cuBLAS.
            vendor=with_float_sums(
                partial(self._by_cudnn, options[:4], output.strides), input.dtype
            ),
            image=image,
            weight=filters,
            result=result,
            x=sweeps[0],
            y=sweeps[1],
            groups=groups,
            # cuDNN's flag is on by default, and means nothing to PyTorch on the CPU.
            **arithmetic(input.dtype, precision if device.type == "cuda" else "ieee"),
        )

    def _by_cudnn(
        self, options: Sequence[Any], strides: tuple[int, ...], operands: tuple[Any, ...], out: None
    ) -> Tensor:
        return with_strides(getattr(F, self.name)(*operands, *options), strides)

    def _in_four_dims(self, tensor: TensorInfo) -> TensorInfo:
        dims = list(zip(tensor.shape, tensor.strides, strict=True))
        if self._rank == 1:
            dims.insert(-1, (1, 0))
        shape, strides = zip(*[(1, tensor.span)] * (4 - len(dims)), *dims, strict=True)
        return replace(tensor, shape=shape, strides=strides)


_conv1d, _conv2d = _Convolve(1), _Convolve(2)


def _as_convolution(input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Use:
    stride, padding, dilation, transposed, _, groups = options
    if transposed or weight.ndim not in (3, 4):
        raise Unsupported("it is transposed, or in three dimensions")
    return Use(f"conv{weight.ndim - 2}d", (input, weight, bias, stride, padding, dilation, groups))


_ROUTE = Aten("convolution", _as_convolution, name="convolution")


@operation(gradient="products.CONVOLUTION", aten=_ROUTE)
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """A convolution along one dimension, as `torch.nn.functional.conv1d`."""
    return _conv1d((input, weight, bias), stride, padding, dilation, groups)


@operation(gradient="products.CONVOLUTION", aten=_ROUTE)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """A convolution along two dimensions, as `torch.nn.functional.conv2d`.

    The result is channels-last if `input` or `weight` is.
    """
    return _conv2d((input, weight, bias), stride, padding, dilation, groups)
