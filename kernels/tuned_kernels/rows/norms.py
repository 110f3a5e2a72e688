"""Layer, RMS and group norms, and the two that first add a residual."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.reduce.skeleton import accumulator
from tuned_kernels.rows.problem import Normalisation, Tensors
from tuned_kernels.rows.variants import VARIANTS
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    common_device,
    optional_tensor,
)
from tuned_kernels.runtime.parsing import integer, integers, real
from tuned_kernels.runtime.public import operation


class _Norm(Op[Normalisation]):
    """Normalises over the last dimensions. Its first option says which."""

    optional = ("weight", "bias")

    def __init__(
        self, name: str, operands: Sequence[str], extent: str = "normalized_shape"
    ) -> None:
        super().__init__(name, operands=operands, options=(extent, "eps"), variants=VARIANTS)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Normalisation:
        name, (extent, eps) = self.name, options
        present = filter(None, (optional_tensor(name, each) for each in operands))
        given = {each.name: each for each in present}
        device, input = common_device(name, given.values()), given[self.operands[0]]
        for each in given.values():
            check_dtype(name, each, dtypes.FLOATS, NotImplementedError)
        residual = given.get("residual")
        if residual and residual.shape != input.shape:
            raise RuntimeError(
                f"{name}: residual has shape {list(residual.shape)}, and must have "
                f"{list(input.shape)} as {input.name} does"
            )
        dtype = torch.promote_types(input.dtype, (residual or input).dtype)
        out, sums = (
            to.other(number).describe(input.shape, dense_strides(input.shape), dtype, device)
            for number in range(2)
        )
        weight, bias = given.get("weight"), given.get("bias")
        tensors = Tensors(input, residual, weight, bias, out, sums if residual else None)
        tensors, dims = self.arrange(tensors, extent)
        return Normalisation(
            output=out,
            others=(sums,) if residual else (),
            formula=f"Norm<{int('rms' not in name)}>",
            eps=torch.finfo(accumulator(dtype)).eps if eps is None else eps,
            tensors=tensors,
            dims=tuple(dims),
        )

    def __call__(self, operands: tuple[Any, ...], extent: Any, eps: Any) -> Any:
        if type(eps) is not float and not (eps is None and "rms" in self.name):
            eps = real(self.name, "eps", eps)
        return self.run(operands, (extent, eps))

    def arrange(self, tensors: Tensors, extent: Any) -> tuple[Tensors, Sequence[int]]:
        """Validates the shapes. Returns the tensors as they broadcast, and a row's dimensions."""
        shape, rank = tensors.input.shape, len(tensors.input.shape)
        if not extent or shape[-len(extent) :] != extent:
            error = ValueError if len(extent) > rank and "rms" in self.name else RuntimeError
            raise error(
                f"{self.name}: normalized_shape is {list(extent)}, and must be the last one or "
                f"more sizes of {tensors.input.name}, which has shape {list(shape)}"
            )
        self._check_parameters(tensors, extent)
        return tensors, range(rank - len(extent), rank)

    def _check_parameters(self, tensors: Tensors, shape: tuple[int, ...]) -> None:
        for each in filter(None, (tensors.weight, tensors.bias)):
            if each.shape != shape:
                raise RuntimeError(
                    f"{self.name}: {each.name} has shape {list(each.shape)}, and must have "
                    f"{list(shape)}"
                )


class _GroupNorm(_Norm):
    """A row is one sample's group of channels, with all their positions."""

    def arrange(self, tensors: Tensors, extent: Any) -> tuple[Tensors, Sequence[int]]:
        shape, groups = tensors.input.shape, extent
        if len(shape) < 2:
            raise RuntimeError(
                f"group_norm: input has shape {list(shape)}, and needs a batch and channels"
            )
        if groups < 1 or shape[1] % groups:
            raise RuntimeError(
                f"group_norm: num_groups is {groups}, and must divide the {shape[1]} channels of "
                f"input, which has shape {list(shape)}"
            )
        self._check_parameters(tensors, shape[1:2])

        def grouped(tensor: TensorInfo) -> TensorInfo:
            sizes, steps = tensor.shape, tensor.strides
            if len(sizes) == 1:
                ones = (1,) * (len(shape) - 2)
                sizes, steps = (1, *sizes, *ones), (0, *steps, *ones)
            channels = shape[1] // groups
            return replace(
                tensor,
                shape=(sizes[0], groups, channels, *sizes[2:]),
                strides=(steps[0], channels * steps[1], *steps[1:]),
            )

        return Tensors._make(each and grouped(each) for each in tensors), range(2, len(shape) + 1)


_layer_norm = _Norm("layer_norm", ("input", "weight", "bias"))
_rms_norm = _Norm("rms_norm", ("input", "weight"))
_group_norm = _GroupNorm("group_norm", ("input", "weight", "bias"), "num_groups")
_add_layer_norm = _Norm("add_layer_norm", ("x", "residual", "weight", "bias"))
_add_rms_norm = _Norm("add_rms_norm", ("x", "residual", "weight"))


@operation
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings the last dimensions to mean 0 and variance 1, as `F.layer_norm`."""
    extent = integers("layer_norm", "normalized_shape", normalized_shape)
    return _layer_norm((input, weight, bias), extent, eps)


@operation
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divides the last dimensions by their root mean square, as `F.rms_norm`."""
    extent = integers("rms_norm", "normalized_shape", normalized_shape)
    return _rms_norm((input, weight), extent, eps)


@operation
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings each group of a sample's channels to mean 0 and variance 1, as `F.group_norm`."""
    groups = integer("group_norm", "num_groups", num_groups)
    return _group_norm((input, weight, bias), groups, eps)


@operation
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(x + residual, ...), x + residual)` in one pass."""
    extent = integers("add_layer_norm", "normalized_shape", normalized_shape)
    return _add_layer_norm((x, residual, weight, bias), extent, eps)


@operation
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, ...), x + residual)` in one pass."""
    extent = integers("add_rms_norm", "normalized_shape", normalized_shape)
    return _add_rms_norm((x, residual, weight), extent, eps)
