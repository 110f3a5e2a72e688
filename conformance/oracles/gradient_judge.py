"""Judging the gradients of one backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from conformance.comparison import Wrong, compare, resolved, widened
from conformance.oracles import aggregates
from conformance.oracles.gradient_bounds import (
    GRADIENT_RULE,
    Reference,
    allowances_from,
    epsilon_of,
    jumps_at_kinks,
    nudged_runs,
    rounded_runs,
)


class GradientJudge:
    """`native` computes the reference's gradients in the case's own dtypes.

    It is None for our own ops, which must take PyTorch's side of a kink, and have its NaNs.
    """

    def __init__(
        self,
        reference: Reference,
        native: Callable[[], Sequence[Tensor]] | None,
        exact: Sequence[Tensor],
        dtypes: Sequence[torch.dtype],
        involved: Sequence[Tensor],
        *,
        in_halves: bool,
        tf32: bool,
    ) -> None:
        self._reference, self._native, self._exact = reference, native, exact
        self._dtypes, self._involved = dtypes, involved
        self._eps = epsilon_of(involved, in_halves=in_halves, tf32=tf32)

    def verify(self, got: Sequence[Tensor | None], names: Sequence[str]) -> None:
        for number, (own, name) in enumerate(zip(got, names, strict=True)):
            if own is not None:
                self._verify_one(number, resolved(own).cpu(), f"gradient of {name}")
            elif self._exact[number].nan_to_num(0.0).any():
                hint = (
                    "\nif it is a constant, detach it in the reference too" if self._native else ""
                )
                raise Wrong("gradient", f"no gradient reaches {name}: it was detached{hint}")

    def _verify_one(self, number: int, got: Tensor, name: str) -> None:
        exact = self._exact[number]
        if not self._native:
            compare(got, exact, self._allowances[number], name=name, rule=GRADIENT_RULE)
            return
        try:
            allowed = self._allowances[number]
            compare(got, exact, allowed, name=name, rule=GRADIENT_RULE)
            self._check_scale(number, got, name, list, allowed.isinf())
        except Wrong:
            allowed = self._wider_allowances[number]
            compare(got, exact, allowed, name=name, rule=GRADIENT_RULE)
            is_open = allowed.isinf() | (self._jumps[number] > self._eps * exact.abs())
            self._check_scale(number, got, name, lambda: self._unbiased_reruns, is_open)

    def _check_scale(
        self,
        number: int,
        got: Tensor,
        name: str,
        reruns: Callable[[], Sequence[Sequence[Tensor]]],
        is_open: Tensor,
    ) -> None:
        """In half precision, the bound of each element is some per cent wide."""
        if self._eps > torch.finfo(torch.float32).eps:
            exact = self._exact[number].masked_fill(is_open, torch.nan)

            def moves() -> list[Tensor]:
                return [widened(each[number]) - exact for each in reruns()]

            aggregates.check_scale(got, exact, moves, self._eps, name)

    @cached_property
    def _reruns(self) -> list[Sequence[Tensor]]:
        return rounded_runs(self._reference, self._eps)

    @cached_property
    def _more_reruns(self) -> list[Sequence[Tensor]]:
        """They are slow, and so are made only for a gradient that the first few do not explain."""
        thorough = rounded_runs(self._reference, self._eps, thorough=True)
        return self._reruns + thorough + self._other_reruns

    @cached_property
    def _unbiased_reruns(self) -> list[Sequence[Tensor]]:
        """Scaling every sum one way would pass for a bias that rounding explains."""
        thorough = rounded_runs(self._reference, self._eps, thorough=True, scales_sums=False)
        return thorough + self._other_reruns

    @cached_property
    def _other_reruns(self) -> list[Sequence[Tensor]]:
        assert self._native
        reruns: list[Sequence[Tensor]] = []
        with suppress(RuntimeError):  # On a grid, equal terms would still cancel exactly.
            reruns += nudged_runs(self._reference, min(self._eps, torch.finfo(torch.float32).eps))
        with suppress(RuntimeError):  # The CPU lacks some ops in half precision.
            reruns.append(self._native())
        return reruns

    @cached_property
    def _allowances(self) -> list[Tensor]:
        return allowances_from(self._reruns, self._exact, self._dtypes, self._involved, self._eps)

    @cached_property
    def _wider_allowances(self) -> list[Tensor]:
        exact, dtypes = self._exact, self._dtypes
        allowances = allowances_from(self._more_reruns, exact, dtypes, self._involved, self._eps)
        # So near the dtype's limit, a partial sum may pass it.
        return [
            (allowed + 2 * jump).masked_fill(right.abs() > torch.finfo(dtype).max / 4, torch.inf)
            for allowed, jump, right, dtype in zip(
                allowances, self._jumps, exact, dtypes, strict=True
            )
        ]

    @cached_property
    def _jumps(self) -> list[Tensor]:
        with suppress(RuntimeError):  # The nudge may leave the op's domain.
            return jumps_at_kinks(self._reference, self._exact)
        return [torch.zeros(()) for _ in self._exact]
