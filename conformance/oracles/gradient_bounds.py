"""A bound for gradients, from how far the reference's own move when each of its steps rounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.bounds import Answer, drift, growth, is_inexact
from conformance.oracles.perturbation import NORMS, SUMS, TF32_BITS, Grid
from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import tree_map

GRADIENT_RULE = "4 ulp + 6 × what rounding each step of the reference changes, and a sum's bound"
# It returns the gradients, for inputs and incoming gradients that went through the function given.
Reference = Callable[[Callable[[Tensor], Tensor]], Sequence[Tensor]]
_GRIDS, _THOROUGH_GRIDS, _MARGIN = 6, 16, 6
_NUDGE, _RANDOM_NUDGES = 2.0**-48, 4
# Double precision must be able to tell a grid's points from their neighbours.
_MOST_BITS = 48
_aten = torch.ops.aten
_SOFTMAXES = (_aten._softmax, _aten._safe_softmax, _aten._log_softmax)
_TRANSFORMS = (_aten._fft_c2c, _aten._fft_r2c, _aten._fft_c2r)
# Their steps cancel, and so they are taken apart.
_FUSED = ("norm", "softmax", "sigmoid", "tanh", "elu", "silu", "softplus")


class _Rounded(compat.ModeWithoutDynamo):
    """Rounds every result to `grid`.

    Sums are also scaled a little, as one of a single term would otherwise cancel that term exactly.
    A `thorough` run also takes forward norms apart, and lets a softmax err as it does when a
    backward pass makes it again from scores in single precision. It needs the `means` of the run
    before it.
    """

    def __init__(
        self, grid: Grid, sign: int, means: Sequence[Tensor], *, thorough: bool, scales_sums: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounded, self._error = grid.rounded, sign * 2.0 ** (1 - grid.bits)
        self._sum_scale = 1 + self._error * scales_sums
        self._is_thorough, self._score_error = thorough, 2.0 ** (3 - max(grid.bits, 24))
        self._generator = torch.Generator().manual_seed(round(1000 * grid.stretch))
        self._earlier_means, self.means = iter(means), list[Tensor]()

    def _signs(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self._generator) * 2 - 1

    def _error_of_mean(self, grad: Tensor, weights: Tensor, dim: int) -> Tensor:
        """Attention and routers find a row's mean gradient from other terms than its elements'.

        Their errors then do not cancel, as they do here. So the mean errs as another run's did.
        """
        mean = (grad * weights).sum(dim, keepdim=True)
        earlier = next(self._earlier_means, mean)
        self.means.append(mean)
        moved = (mean - earlier).nan_to_num(0.0, 0.0, 0.0) if earlier.shape == mean.shape else 0
        usual = grad.nan_to_num(0.0, 0.0, 0.0).abs().mean() * abs(self._error) / 2
        return moved + usual * self._signs(mean)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        is_fused = "backward" in name and any(word in name for word in _FUSED)
        is_fused |= self._is_thorough and func.overloadpacket in NORMS
        if is_fused and (steps := compat.decomposition_table().get(func)):
            with self:
                result = steps(*args, **kwargs or {})
            if self._is_thorough and func is _aten._softmax_backward_data.default:
                grad, weights, dim, _ = args
                result += weights * self._error_of_mean(grad, weights, dim)
            return result
        if func is _aten.linalg_eig.default and args[0].numel():
            # Its sweeps mix all the elements, so it solves for a matrix that is near only in norm.
            largest = args[0].abs().amax((-2, -1), keepdim=True)
            args = [args[0] + largest * self._error * self._signs(args[0]).to(largest)]
        result = func(*args, **kwargs or {})
        if func.is_view or compat.schema_of(func).is_mutable or "empty" in name:
            return result
        if self._is_thorough and func.overloadpacket in _SOFTMAXES and result.numel():
            top = args[0].amax(args[1], keepdim=True).abs().nan_to_num(0.0, 0.0)
            error = self._score_error * top * self._signs(top)
            result.add_(error if func.overloadpacket is _aten._log_softmax else result * error)
        if func.overloadpacket in _TRANSFORMS and result.numel():
            # Its inner steps spread their errors over the whole result, exact zeros included.
            largest = result.abs().amax(args[1], keepdim=True)
            result += largest * self._error * self._signs(result).to(result.device)
        scale = self._sum_scale if func.overloadpacket in SUMS else 1
        return tree_map(lambda x: x.copy_(self.rounded(x * scale)) if _is_own(x) else x, result)


def _is_own(result: object) -> bool:
    return is_inexact(result) and isinstance(result, Tensor) and 0 not in result.stride()


def gradient_allowances(
    reference: Reference,
    exact: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    involved: Sequence[Tensor],
    *,
    tf32: bool = False,
) -> list[Tensor]:
    """For gradients in `dtypes`."""
    eps = epsilon_of(involved, tf32=tf32)
    return allowances_from(rounded_runs(reference, eps), exact, dtypes, involved, eps)


def epsilon_of(involved: Sequence[Tensor], *, in_halves: bool = True, tf32: bool = False) -> float:
    """That of each step: the least precise tensor's, though float8 is only for storage.

    Unless steps may be rounded `in_halves`, a half type counts as float32.
    """
    floats = (each for each in involved if is_inexact(each) and each.itemsize > 1)
    eps, single = max(torch.finfo(x.dtype).eps for x in floats), torch.finfo(torch.float32).eps
    eps = eps if in_halves else min(eps, single)
    return 2.0 ** (1 - TF32_BITS) if tf32 and eps == single else eps


def rounded_runs(
    reference: Reference, eps: float, *, thorough: bool = False, scales_sums: bool = True
) -> list[Sequence[Tensor]]:
    bits, reruns = min(1 - round(math.log2(eps)), _MOST_BITS), []
    count = _THOROUGH_GRIDS if thorough else _GRIDS
    means: list[Tensor] = []
    for number in range(count):
        grid = Grid(bits, 2 ** ((number + 0.37) / count))
        mode = _Rounded(grid, (-1) ** number, means, thorough=thorough, scales_sums=scales_sums)

        def change(tensor: Tensor, mode: _Rounded = mode) -> Tensor:
            with compat.disable_current_modes():
                return mode.rounded(tensor)

        with mode:
            reruns.append(reference(change))
        means = mode.means
    return reruns


def nudged_runs(reference: Reference, by: float) -> list[Sequence[Tensor]]:
    """With every input moved by a share of itself: up, down, and at random. Ties do not survive."""
    generator = torch.Generator().manual_seed(0)

    def nudged(tensor: Tensor, sign: int) -> Tensor:
        signs = sign or torch.rand(tensor.shape, generator=generator).double() * 2 - 1
        return tensor + signs * (tensor.abs().nan_to_num(0.0, 0.0) * by + 1e-30)

    return [reference(partial(nudged, sign=sign)) for sign in (1, -1, *[0] * _RANDOM_NUDGES)]


def jumps_at_kinks(reference: Reference, exact: Sequence[Tensor]) -> list[Tensor]:
    """How far each row of a gradient moves off a kink or a tie, where either side is right."""
    runs = nudged_runs(reference, _NUDGE)
    jumps = []
    for number, right in enumerate(exact):
        moves = torch.stack([(each[number] - right).abs() for each in runs]).amax(0)
        finite = moves.nan_to_num(0.0, 0.0)
        # Of several tied elements, the nudges may not have picked every one.
        widest = finite.amax(-1, keepdim=True) if finite.ndim and finite.numel() else finite
        jumps.append(torch.where(moves.isfinite(), widest, torch.inf))
    return jumps


def allowances_from(
    reruns: Sequence[Sequence[Tensor]],
    exact: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    involved: Sequence[Tensor],
    eps: float,
) -> list[Tensor]:
    floats = [each for each in involved if is_inexact(each) and each.itemsize > 1]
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
