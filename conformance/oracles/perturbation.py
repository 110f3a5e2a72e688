"""Running a reference in double precision as an honest kernel might compute it.

Such a kernel may round the result of any step to its working precision. Where a step is
discontinuous, as `round` and `topk` are, that error may also move the step's result by a jump.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from conformance.bounds import is_inexact
from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import tree_map

_aten = torch.ops.aten
_ROUNDINGS = (_aten.round, _aten.floor, _aten.ceil, _aten.trunc)
_COMPARISONS = (_aten.gt, _aten.ge, _aten.lt, _aten.le, _aten.sign)
_SELECTIONS = (
    *(_aten.topk.default, _aten.sort.default, _aten.sort.stable),
    *(_aten.argmax.default, _aten.argmin.default, _aten.max.dim, _aten.min.dim),
)
PRODUCTS = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, _aten.convolution)
SUMS = (_aten.sum, _aten.mean, _aten.var_mean, _aten.std_mean)
# Each hides steps that a kernel may round, and so is taken apart.
NORMS = (_aten.native_layer_norm, _aten.native_group_norm, _aten.native_batch_norm)
_COMPOSED = (
    *(*NORMS, _aten.addmm),
    *(_aten._softmax, _aten._log_softmax, _aten._safe_softmax, _aten.gelu, _aten.silu, _aten.lerp),
)
TF32_BITS = 11

JumpKind = Literal["rounding", "comparison", "selection"]
# Given a discontinuous step's number, kind, op and arguments, it returns the step's result.
AtJump = Callable[[int, JumpKind, Any, Sequence[Any], dict[str, Any]], Any]


class Grid(NamedTuple):
    """Numbers of so many `bits`, moved off the powers of two by `stretch`.

    Unlike random noise, a grid keeps equal values equal. So a maximum still matches its element,
    and like terms all err the same way, as they do in a kernel.
    """

    bits: int
    stretch: float
    least_exponent: int = -1022

    @classmethod
    def numbered(cls, number: int, dtype: torch.dtype) -> Grid:
        """One bit coarser than `dtype`, as a kernel may take a few more steps than a reference."""
        limits = torch.finfo(dtype)
        bits, least = -round(math.log2(limits.eps)), math.frexp(limits.tiny)[1]
        return cls(min(bits, 48), 2 ** ((0.37 + 0.618034 * number) % 1), least)

    def rounded(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.complex(self.rounded(tensor.real), self.rounded(tensor.imag))
        stretched, dropped = tensor.double() * self.stretch, 53 - self.bits
        if self.least_exponent > -1000:
            # Adding this pushes the bits that a subnormal lacks out of a double.
            large = 1.5 * 2.0 ** (52 + self.least_exponent - self.bits)
            stretched.add_(large).sub_(large)
        stretched.view(torch.int64).add_(1 << dropped - 1).bitwise_and_(-1 << dropped)
        nearest = stretched.div_(self.stretch).to(tensor.dtype)
        return torch.where((nearest - tensor).abs_() < math.inf, nearest, tensor)


class Perturbed(compat.ModeWithoutDynamo):
    """Applies `after_step` to each new float result, and hands each jump to `at_jump`.

    `before_product` is applied to the operands of matrix products.
    """

    def __init__(
        self,
        at_jump: AtJump,
        after_step: Callable[[Tensor], Tensor] | None = None,
        before_product: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._at_jump, self._after_step, self._before_product = at_jump, after_step, before_product
        self._jumps = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, packet = kwargs or {}, func.overloadpacket
        if self._after_step and packet in _COMPOSED and func in compat.decomposition_table():
            with self:
                return compat.decomposition_table()[func](*args, **kwargs)
        if kind := _jump_kind(func, args, kwargs):
            self._jumps += 1
            return self._at_jump(self._jumps - 1, kind, func, args, kwargs)
        if (change := self._before_product) and packet in PRODUCTS:
            args = [change(each) if is_inexact(each) else each for each in args]
        if self._after_step:
            args = list(map(_with_cancellation, args))
            kwargs = {name: _with_cancellation(each) for name, each in kwargs.items()}
        result = func(*args, **kwargs)
        if not self._after_step or func.is_view or "empty" in packet.__name__:
            return result
        if compat.schema_of(func).is_mutable and torch.Tag.pointwise not in func.tags:
            return result
        return tree_map(self._rounded_in_place, result)

    def _rounded_in_place(self, result: Any) -> Any:
        assert self._after_step
        is_own = is_inexact(result) and result.layout == torch.strided and 0 not in result.stride()
        if is_own and result.dtype.itemsize >= 4:
            result.copy_(self._after_step(result))
        return result


def _jump_kind(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> JumpKind | None:
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return None
    if args[0].dtype.itemsize < 4 or compat.schema_of(func).is_mutable:
        return None
    if func in _SELECTIONS:
        return "selection" if args[0].ndim and args[0].numel() else None
    if func.overloadpacket in _COMPARISONS:
        return "comparison"
    to = kwargs.get("dtype") if func is _aten._to_copy.default else None
    is_coarse = to and to is not torch.bool and (to.itemsize < 4 or not is_inexact_dtype(to))
    return "rounding" if is_coarse or func.overloadpacket in _ROUNDINGS else None


def is_inexact_dtype(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def rounding_to(grid: Grid, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A value that `dtype` holds is left alone, so that a sum of small integers stays exact."""

    def rounded(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return grid.rounded(tensor)
        # A reference that casts to float32 has rounded already, but not as a kernel would.
        held = tensor.round() if tensor.dtype is dtype else tensor.to(dtype)
        return tensor.where(held == tensor, grid.rounded(tensor))

    return rounded


def as_kernels_get_it(argument: Any) -> Any:
    """A float in single precision. `1 - beta` is then far from the reference's, for beta near 1."""
    return ctypes.c_float(argument).value if type(argument) is float else argument


def _with_cancellation(scalar: Any) -> Any:
    """A constant such as `1 - 0.999` has the error of 0.999 in a kernel. Its low bits are zeros."""
    is_difference = type(scalar) is float and 0 < scalar < 1 / 16 and (scalar * 2**53).is_integer()
    return 1 - as_kernels_get_it(1 - scalar) if is_difference and scalar > 1e-6 else scalar


def truncated_to_tf32(tensor: Tensor) -> Tensor:
    """Tensor cores drop the low bits of a float32 operand that was not rounded first."""
    if tensor.is_complex():
        return tensor
    mantissa, exponent = torch.frexp(tensor)
    kept = torch.ldexp((mantissa * 2**TF32_BITS).trunc() / 2**TF32_BITS, exponent)
    return torch.where(kept.isfinite(), kept, tensor)
