"""Ops whose every result is one of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise.declare import binary
from tuned_kernels.elementwise.problem import MapProblem
from tuned_kernels.elementwise.rules import Role, Rules
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.runtime.operands import (
    Destination,
    Number,
    Operand,
    TensorInfo,
    require_tensor,
)
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten


class _MaskedFill(Elementwise):
    """Unlike `where`, it keeps its input's dtype, and its result is contiguous."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        input, mask, value = operands
        if require_tensor(self.name, mask).dtype is not torch.bool:
            raise RuntimeError(f"{self.name}: mask must be bool, not {dtypes.name(mask.dtype)}")
        if isinstance(value, TensorInfo) and value.shape:
            raise RuntimeError(
                f"{self.name}: value must be a number or a 0-d tensor, and has shape "
                f"{list(value.shape)}. Use where."
            )
        if isinstance(value, TensorInfo) and value.dtype.is_complex > input.dtype.is_complex:
            # Only a wait for the GPU could tell whether its imaginary part is zero.
            raise RuntimeError(
                f"{self.name}: value is a complex tensor, and input is {dtypes.name(input.dtype)}"
            )
        return super().prepare(operands, options, to)

    def promoted(self, values: Sequence[Operand]) -> torch.dtype:
        return values[0].dtype

    def strides(self, shape: Sequence[int], operands: Sequence[Operand]) -> tuple[int, ...]:
        return layout.dense_strides(shape)


_where = Elementwise(
    "where",
    "condition ? input : other",
    operands={"condition": Role.CONDITION, "input": Role.LIMITED, "other": Role.LIMITED},
    dtypes=None,
    derivatives={"input": "condition ? grad : T{}", "other": "condition ? T{} : grad"},
)
_masked_fill = _MaskedFill(
    "masked_fill",
    "mask ? value : input",
    operands={"input": Role.TENSOR, "mask": Role.CONDITION, "value": Role.LIMITED},
    dtypes=None,
    rules=Rules(rounds_numbers=True),
)
_clamp = Elementwise(
    "clamp",
    "minimum(maximum(input, min), max)",
    forms={"min": "maximum(input, min)", "max": "minimum(input, max)"},
    operands={"input": Role.TENSOR, "min": Role.LIMITED, "max": Role.LIMITED},
    dtypes=dtypes.ORDERED,
    derivatives={
        "input": "input >= min && input <= max ? grad : 0",
        "min": "input < min && min < max ? grad : 0",
        "max": "input > max || max < min ? grad : 0",
    },
    form_derivatives={
        "min": {"input": "input >= min ? grad : 0", "min": "input < min ? grad : 0"},
        "max": {"input": "input <= max ? grad : 0", "max": "input > max ? grad : 0"},
    },
)


@operation(aten="where.self")
def where(
    condition: Tensor, input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input` where `condition` is non-zero and `other` elsewhere, as `torch.where`.

    Unlike PyTorch's, `condition` may have any number dtype.
    """
    return _where.run((condition, input, other), (), out)


def _of_unmasked(grad: Tensor, mask: Tensor) -> Tensor:
    return masked_fill(grad, mask, 0)


@operation(
    gradient=by_operand(input=_of_unmasked, value=lambda grad, mask: where(mask, grad, 0)),
    aten=Aten("masked_fill.Scalar", in_place=True),
)
def masked_fill(
    input: Tensor, mask: Tensor, value: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input` with `value` where `mask` is true, as `torch.masked_fill`."""
    return _masked_fill.run((input, mask, value), (), out)


@operation(aten=[Aten("clamp", in_place=True), Aten("clamp.Tensor", in_place=True)])
def clamp(
    input: Tensor,
    min: Tensor | Number | None = None,
    max: Tensor | Number | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`minimum(maximum(input, min), max)`, as `torch.clamp`. Either bound may be left out."""
    if min is None:
        if max is None:
            raise RuntimeError("clamp: min and max are both None. Give at least one.")
        # A bool holds the place of `min`, as it changes no promotion.
        return _clamp.run((input, False, max), ("max",), out)
    if max is None:
        return _clamp.run((input, min), ("min",), out)
    return _clamp.run((input, min, max), (), out)


maximum = binary(
    "maximum",
    "maximum(input, other)",
    "The larger operand, or NaN if either is, as `torch.maximum`.",
    dtypes.ORDERED,
    roles=(Role.TENSOR, Role.TENSOR),
    derivatives={
        "input": "if_larger(input, other, grad)",
        "other": "if_larger(other, input, grad)",
    },
    aten=Aten("maximum", in_place=True),
)
minimum = binary(
    "minimum",
    "minimum(input, other)",
    "The smaller operand, or NaN if either is, as `torch.minimum`.",
    dtypes.ORDERED,
    roles=(Role.TENSOR, Role.TENSOR),
    derivatives={
        "input": "if_larger(other, input, grad)",
        "other": "if_larger(input, other, grad)",
    },
    aten=Aten("minimum", in_place=True),
)
