"""A bound for gradients, from how far the reference's own move when each of its steps rounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.bounds import Answer, drift, growth, is_inexact
from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import tree_map

GRADIENT_RULE = "4 ulp + 6 × what rounding each step of the reference changes, and a sum's bound"
_GRIDS, _MARGIN = 6, 6
# Double precision must be able to tell a grid's points from their neighbours.
_MOST_BITS = 48
_aten = torch.ops.aten
_SUMS = (_aten.sum, _aten.mean)
# Their steps cancel, and so they are taken apart.
_FUSED = ("norm", "softmax", "sigmoid", "tanh", "elu", "silu", "softplus")


class _Rounded(compat.ModeWithoutDynamo):
    """Rounds every result to `bits`, on a grid that `stretch` moves off the powers of two.

    Equal values stay equal, so a maximum still matches its element. Sums are also scaled a little,
    as one of a single term would otherwise cancel that term exactly.
    """

    def __init__(self, bits: int, stretch: float, sign: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps, self._stretch, self._sum_scale = (
            2.0**bits,
            stretch,
            1 + sign * 2.0 ** (1 - bits),
        )

    def rounded(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.complex(self.rounded(tensor.real), self.rounded(tensor.imag))
        mantissa, exponent = torch.frexp(tensor * self._stretch)
        nearest = torch.ldexp((mantissa * self._steps).round() / self._steps, exponent)
        return torch.where(nearest.isfinite(), nearest / self._stretch, tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        is_fused = "backward" in name and any(word in name for word in _FUSED)
        if is_fused and (steps := compat.decomposition_table().get(func)):
            with self:
                return steps(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func.is_view or compat.schema_of(func).is_mutable or "empty" in name:
            return result
        scale = self._sum_scale if func.overloadpacket in _SUMS else 1
        return tree_map(lambda x: x.copy_(self.rounded(x * scale)) if _is_own(x) else x, result)


def _is_own(result: object) -> bool:
    return is_inexact(result) and isinstance(result, Tensor) and 0 not in result.stride()


def gradient_allowances(
    reference: Callable[[Callable[[Tensor], Tensor]], Sequence[Tensor]],
    exact: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    involved: Sequence[Tensor],
    in_halves: bool = True,
) -> list[Tensor]:
    """For gradients in `dtypes`. The least precise of the tensors `involved` sets the rounding.

    Unless steps may be rounded `in_halves`, a half type counts as float32.
    """
    floats = [each for each in involved if is_inexact(each)]
    eps = max(torch.finfo(each.dtype).eps for each in floats)
    eps = eps if in_halves else min(eps, torch.finfo(torch.float32).eps)
    bits, reruns = min(1 - round(math.log2(eps)), _MOST_BITS), []
    for number in range(_GRIDS):
        mode = _Rounded(bits, 2 ** ((number + 0.37) / _GRIDS), (-1) ** number)

        def change(tensor: Tensor, mode: _Rounded = mode) -> Tensor:
            with compat.disable_current_modes():
                return mode.rounded(tensor)

        with mode:
            reruns.append(reference(change))

    allowances = []
    for number, (right, dtype) in enumerate(zip(exact, dtypes, strict=True)):
        moves = torch.stack([(rerun[number] - right).abs() for rerun in reruns])
        noise, is_open = moves.nan_to_num(0.0, 0.0).amax(0), ~moves.isfinite().all(0)
        # By luck an element may hardly move. Most of those that can, will have.
        usual = noise[noise > 0].median() if noise.any() else 0.0
        answer = Answer(right, dtype, None, number)  # type: ignore[arg-type]
        sizes = [size for each in involved for size in each.shape]
        terms = max(1, *sizes, *(each.numel() // max(right.numel(), 1) for each in involved))
        summing = min(answer.accumulator.eps, eps)
        allowed = (_MARGIN + growth(terms) * summing / eps) * (noise + usual)
        allowed += (drift(terms) * summing * right.abs()).nan_to_num(0.0, 0.0)
        underflow = max(torch.finfo(each.dtype).tiny * eps for each in floats)
        allowances.append((allowed + 4 * (answer.ulp + underflow)).masked_fill(is_open, torch.inf))
    return allowances
