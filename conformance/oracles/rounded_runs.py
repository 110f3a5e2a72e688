"""What permitted rounding does to a reference's results on one input."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.bounds import Inputs, is_inexact
from conformance.comparison import widened
from conformance.oracles.perturbation import (
    TF32_BITS,
    AtJump,
    Grid,
    JumpKind,
    Perturbed,
    as_kernels_get_it,
    rounding_to,
    truncated_to_tf32,
)
from conformance.oracles.selections import Selection

# How many times the largest error seen a kernel's may be.
MARGIN = 2
_RANDOM_PUSHES = 4


class _Jump(NamedTuple):
    operand: Tensor
    result: Any
    selection: Selection | None


class RoundedRuns:
    """`picks` are the indices that a kernel chose, by the number of the jump that chooses them."""

    def __init__(
        self, inputs: Inputs, *, tf32: bool, picks: Mapping[int, Tensor] | None = None
    ) -> None:
        self._inputs, self.picks, self._tf32 = inputs, dict(picks or {}), tf32
        self.dtype = working_dtype(inputs)
        self.jumps: list[_Jump] = []
        self.exact = self._run(Perturbed(self._record))
        self.moves: list[Sequence[Tensor]] = []  # For each run, how each result moved.
        self._operand_noise = [torch.zeros_like(each.operand) for each in self.jumps]

    def extend_to(self, count: int) -> None:
        """Runs with rounded steps. Jumps keep their exact results, so that the noise is smooth."""
        for number in range(len(self.moves), count):
            grid = Grid.numbered(number, self.dtype)
            before: Callable[[Tensor], Tensor] | None = None
            if self._tf32 and self.dtype is torch.float32:
                before = grid._replace(bits=TF32_BITS - 1).rounded if number else truncated_to_tf32
            mode = Perturbed(self._pinned, rounding_to(grid, self.dtype), before)
            is_single = self.dtype.itemsize <= 4 and number % 2
            results = self._run(mode, with_single_scalars=bool(is_single))
            self.moves.append(
                [
                    a.double() - b.double() if not b.is_complex() else a - b
                    for a, b in self._pairs(results)
                ]
            )
            for cached in ("jumped", "_with_ties_swapped"):
                self.__dict__.pop(cached, None)

    def uncertainty(self, number: int) -> Tensor:
        """How far a kernel's operand of one jump may be from the exact one."""
        return MARGIN * self._operand_noise[number]

    @cached_property
    def jumped(self) -> list[Sequence[Tensor]]:
        """The results when every jump's operand errs all that it may: up, down, and at random."""
        if all(number in self.picks for number in range(len(self.jumps))):
            return []
        generator = torch.Generator().manual_seed(0)

        def at_random(like: Tensor) -> Tensor:
            return torch.rand(like.shape, generator=generator).to(like.device) * 2 - 1

        directions = [torch.ones_like, lambda like: -torch.ones_like(like)]
        directions += [at_random] * _RANDOM_PUSHES
        runs = (self._run(Perturbed(self._pushed(each))) for each in directions)
        return [[got for got, _ in self._pairs(results)] for results in runs]

    @cached_property
    def with_ones_moved(self) -> list[Tensor]:
        """A step that gives ±1 may have lost a small term, as in `1 + tanh(x)` or `log(1 + x)`.

        The reference then gives 0, even in double precision, where another formula is right.
        """

        def moved(step: Tensor) -> Tensor:
            return step.where(step.abs() != 1, step * (1 - torch.finfo(step.dtype).eps))

        return [got for got, _ in self._pairs(self._run(Perturbed(self._as_recorded, moved)))]

    def depends_on_a_tie(self, number: int) -> Tensor:
        """The rows of a result that follow from a pick among near ties, which we do not see."""
        exact = self.exact[number]
        differs = torch.zeros_like(exact, dtype=torch.bool)
        for results in self._with_ties_swapped:
            differs |= ~torch.isclose(results[number], exact, rtol=1e-9, atol=0, equal_nan=True)
        return differs.any(-1, keepdim=True).expand_as(exact) if exact.ndim > 1 else differs

    @cached_property
    def _with_ties_swapped(self) -> list[Sequence[Tensor]]:
        """Pushing every other rank up swaps each pair of neighbours in one run, if it can be."""
        if all(not jump.selection or n in self.picks for n, jump in enumerate(self.jumps)):
            return []

        def swapping(parity: int) -> AtJump:
            def push(number: int, kind: JumpKind, func: Any, args: Any, kwargs: Any) -> Any:
                jump = self._known(number, args[0])
                if not (jump and jump.selection):
                    return func(*args, **kwargs)
                signs = ((jump.selection.ranks + parity) % 2 * 2 - 1).reshape(args[0].shape)
                return self._pushed(lambda _: signs)(number, kind, func, args, kwargs)

            return push

        runs = (self._run(Perturbed(swapping(parity))) for parity in (0, 1))
        return [[got for got, _ in self._pairs(results)] for results in runs]

    def _pairs(self, results: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """A run whose result has another shape, as a mask's may, says nothing."""
        pairs = zip(results, self.exact, strict=True)
        return [(got if got.shape == exact.shape else exact, exact) for got, exact in pairs]

    def _run(self, mode: Perturbed, *, with_single_scalars: bool = False) -> Sequence[Tensor]:
        fresh = self._inputs.wide.mapped(lambda leaf: leaf)
        if with_single_scalars:
            fresh = _with_defaults(fresh).mapped(as_kernels_get_it)
        with sdpa_kernel(SDPBackend.MATH), mode:
            results = fresh.native
        return [widened(each) for each in results]

    def _record(self, number: int, kind: JumpKind, func: Any, args: Any, kwargs: Any) -> Any:
        result, selection = func(*args, **kwargs), None
        if kind == "selection":
            selection = Selection.of(func, args, kwargs, result)
            if number in self.picks:
                result = selection.redone(result, args[0], self.picks[number])
        kept = None if selection else result.clone()
        self.jumps.append(_Jump(args[0].clone(), kept, selection))
        return result

    def _known(self, number: int, operand: Tensor) -> _Jump | None:
        """A reference that branches on its data may take other steps than in the exact run."""
        jump = self.jumps[number] if number < len(self.jumps) else None
        return jump if jump and jump.operand.shape == operand.shape else None

    def _pinned(self, number: int, kind: JumpKind, func: Any, args: Any, kwargs: Any) -> Any:
        if jump := self._known(number, args[0]):
            moved = (args[0] - jump.operand).abs().nan_to_num(0.0, 0.0)
            self._operand_noise[number] = torch.maximum(self._operand_noise[number], moved)
        return self._as_recorded(number, kind, func, args, kwargs)

    def _as_recorded(self, number: int, kind: JumpKind, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if not (jump := self._known(number, args[0])):
            return result
        if jump.selection:
            indices = self.picks.get(number, jump.selection.indices)
            return jump.selection.redone(result, args[0], indices)
        return result.copy_(jump.result) if jump.result is not None else result

    def _pushed(self, direction: Callable[[Tensor], Tensor]) -> Any:
        def push(number: int, kind: JumpKind, func: Any, args: Any, kwargs: Any) -> Any:
            operand, *others = args
            if not (jump := self._known(number, operand)):
                return func(*args, **kwargs)
            if jump.selection and number in self.picks:
                return jump.selection.redone(func(*args, **kwargs), operand, self.picks[number])
            signs, reach = direction(operand), self.uncertainty(number)
            # Masked scores tie with each other.
            start = operand.clamp(-1e30, 1e30) if kind == "selection" else operand
            size = start.abs().nan_to_num(0.0, 0.0)
            if kind == "selection":  # Enough to break an exact tie.
                reach = reach + (size + 1e-30) * 4 * torch.finfo(operand.dtype).eps
            elif kind == "rounding" and not _holds_only_integers(jump.operand):
                # It may be exact here, as 127 / 2 is, and not by a kernel's formula.
                reach = reach + size * torch.finfo(self.dtype).eps
            pushed = (start + signs * reach).to(operand.dtype)
            if kind == "rounding" and not (kwargs.get("dtype") or operand.dtype).is_floating_point:
                pushed = torch.where(operand.isfinite(), pushed, signs.sign() * 127)
                with suppress(TypeError):  # Or it would wrap round.
                    limits = torch.iinfo(kwargs["dtype"])
                    pushed = pushed.clamp(limits.min, limits.max)
            result = func(pushed, *others, **kwargs)
            if jump.selection:
                picked = Selection.of(func, args, kwargs, result).indices
                return jump.selection.redone(result, operand, picked)
            return result

        return push


def _with_defaults(inputs: Inputs) -> Inputs:
    """The reference's float parameters that the call leaves out."""
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(inputs.reference).parameters.values())
        named = (x for x in parameters[len(inputs.args) :] if x.kind is not x.POSITIONAL_ONLY)
        defaults = {each.name: each.default for each in named if type(each.default) is float}
        return replace(inputs, kwargs={**defaults, **inputs.kwargs})
    return inputs


def working_dtype(inputs: Inputs) -> torch.dtype:
    """The least precise type that a kernel may compute in. float8 is only for storage."""
    types = [each.dtype.to_real() for each in inputs.tensors if is_inexact(each)]
    types = types or [each.dtype.to_real() for each in inputs.native if is_inexact(each)]
    if any(each.itemsize == 1 for each in types):
        types = [
            each.dtype for each in (*inputs.tensors, *inputs.native) if each.is_floating_point()
        ]
    usable = [each for each in types if each.itemsize > 1]
    return max(usable, key=lambda each: torch.finfo(each).eps, default=torch.float32)


def _holds_only_integers(tensor: Tensor) -> bool:
    return bool(((tensor == tensor.round()) | tensor.isnan()).all())
