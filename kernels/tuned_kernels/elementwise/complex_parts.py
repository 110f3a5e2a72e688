"""Putting complex numbers together, and taking them apart."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tuned_kernels.elementwise.rules import SAME_DTYPE, Role, Rules, at_least_float
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.gradient import NoRules, by_operand
from tuned_kernels.runtime.operands import Operand
from tuned_kernels.runtime.public import operation


class _Angle(Elementwise):
    def strides(self, shape: Sequence[int], operands: Sequence[Operand]) -> tuple[int, ...]:
        """PyTorch's result for a complex input is contiguous, whatever the input's layout."""
        if operands[0].dtype.is_complex:
            return layout.dense_strides(shape)
        return super().strides(shape, operands)


class _Complex(Elementwise):
    def promoted(self, values: Sequence[Operand]) -> torch.dtype:
        real, imag = (each.dtype for each in values)
        if real != imag:
            raise RuntimeError(
                f"{self.name}: real is {dtypes.name(real)} and imag is {dtypes.name(imag)}, and "
                "they must have one dtype"
            )
        return real


_complex = _Complex(
    "complex",
    "Complex<T>{real, imag}",
    operands={"real": Role.TENSOR, "imag": Role.TENSOR},
    dtypes=(torch.float16, torch.float32, torch.float64),
    rules=Rules(result=torch.dtype.to_complex, casts_out=False),
)
_conj_physical = Elementwise(
    "conj_physical",
    "conjugate(input)",
    operands={"input": Role.TENSOR},
    dtypes=dtypes.NUMBERS,
    rules=SAME_DTYPE,
    derivatives={"input": "conjugate(grad)"},
)

_angle = _Angle(
    "angle",
    "angle(input)",
    operands={"input": Role.TENSOR},
    dtypes=dtypes.INEXACT,
    rules=Rules(lift=at_least_float, result=torch.dtype.to_real),
    derivatives={
        "input": "Ranged::div(grad * turning(Ranged::moderated(input)), Ranged::unit(input))"
    },
)


@operation
def angle(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The phase in radians, as `torch.angle`. That of a negative real number is pi."""
    return _angle.run((input,), (), out)


@operation(gradient=by_operand(real=lambda grad: grad.real, imag=lambda grad: grad.imag))
def complex(real: Tensor, imag: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`real + 1j * imag`, as `torch.complex`."""
    return _complex.run((real, imag), (), out)


@operation
def conj_physical(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The conjugate, in memory of its own, as `torch.conj_physical`. A real tensor is its own."""
    if out is None and isinstance(input, Tensor) and not input.is_complex():
        return input
    return _conj_physical.run((input,), (), out)


@operation(gradient=NoRules.BY_TORCH)
def real(input: Tensor) -> Tensor:
    """A view of the real parts, as `torch.real`."""
    return _tensor("real", input).real


@operation(gradient=NoRules.BY_TORCH)
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts, as `torch.imag`."""
    if not _tensor("imag", input).is_complex():
        raise RuntimeError(f"imag: input must be complex, not {dtypes.name(input.dtype)}")
    return input.imag


def _tensor(op: str, input: object) -> Tensor:
    if not isinstance(input, Tensor):
        raise TypeError(f"{op}: input must be a tensor, not {type(input).__name__}")
    return input
