"""The bound for an op that we do not know. It comes from the reference, and never from the kernel.

A result is first held to bounds that are tight and quick to find. The reference is run again, with
its steps rounded, only for a result that misses those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from conformance.bounds import Answer, Inputs, Judge, Verify, is_inexact
from conformance.comparison import (
    Wrong,
    compare,
    equal_or_nan,
    finite_or_zero,
    require,
    resolved,
    widened,
)
from conformance.oracles import aggregates, sensitivity
from conformance.oracles.conventions import by_other_conventions
from conformance.oracles.rounded_runs import MARGIN, RoundedRuns, working_dtype
from tuned_kernels.runtime.dtypes import HALVES

T = TypeVar("T")
_RULE = "2 ulp of it and of its row's mean, plus what rounding the reference's steps changes"
_RUN_COUNTS = (1, 4, 24)


def measured(inputs: Inputs) -> Verify:
    """Within what rounding the reference's intermediates, in the inputs' dtype, could change.

    Sums may be made in any order, and ties broken either way. It is the bound of `reference=`.
    """
    return _Judgement(inputs, RoundedRuns(inputs, tf32=False), tf32=False).verify


def allowing_tf32(judge: Judge) -> Judge:
    """What `judge` rejects passes if cutting the operands of float32 products explains it."""

    def widened_judge(inputs: Inputs) -> Verify:
        verify = judge(inputs)
        if working_dtype(inputs) is not torch.float32:
            return verify
        in_tf32 = _Judgement(inputs, RoundedRuns(inputs, tf32=True), tf32=True).verify
        choices = [in_tf32] if judge is measured else [verify, in_tf32]
        return lambda got: _by_any(lambda each: each(got), choices)

    vars(widened_judge)["allows_tf32"] = True
    return widened_judge


vars(measured)["source_text"] = "conformance.measured"


class _Judgement:
    def __init__(self, inputs: Inputs, runs: RoundedRuns, *, tf32: bool) -> None:
        self._inputs, self._runs, self._tf32 = inputs, runs, tf32
        # For each selection whose indices are a result: the number of that result.
        self._index_results: dict[int, int] = {}
        for place, jump in enumerate(runs.jumps):
            for number, exact in enumerate(runs.exact if jump.selection else ()):
                assert jump.selection
                own = jump.selection.indices
                if not is_inexact(exact) and torch.equal(exact.flatten().long(), own.flatten()):
                    self._index_results[place], runs.picks[place] = number, own

    def verify(self, got: Sequence[Tensor]) -> None:
        got = [resolved(each).to(x.device) for each, x in zip(got, self._runs.exact, strict=True)]
        judgement = self
        if picks := self._permitted_picks(got):
            # What follows from a pick, such as its weight, must follow from the kernel's own.
            runs = RoundedRuns(self._inputs, tf32=self._tf32, picks=picks)
            judgement = _Judgement(self._inputs, runs, tf32=self._tf32)
        for number, each in enumerate(got):
            judgement._verify_one(number, each, self._inputs.output_names[number])

    def _permitted_picks(self, got: Sequence[Tensor]) -> dict[int, Tensor]:
        """Empty if all the kernel's picks are the reference's own."""
        picks = {
            place: _by_any(partial(self._permitted, place, got[number], number), _RUN_COUNTS)
            for place, number in self._index_results.items()
            if not torch.equal(got[number], self._runs.exact[number])
        }
        return {**self._runs.picks, **picks} if picks else {}

    def _permitted(self, place: int, got: Tensor, number: int, runs: int) -> Tensor:
        self._runs.extend_to(runs)
        selection, name = self._runs.jumps[place].selection, self._inputs.output_names[number]
        assert selection
        return selection.permitted(got, self._runs.uncertainty(place), name)

    def _verify_one(self, number: int, got: Tensor, name: str) -> None:
        exact = self._runs.exact[number]
        if not is_inexact(got) or got.dtype.itemsize == 1:
            got = widened(got)
            if not equal_or_nan(got, exact).all():
                _by_any(partial(self._verify_discrete, number, got, name), _RUN_COUNTS)
            return
        answer = Answer(exact, got.dtype, self._inputs, number)
        within = partial(compare, got, exact, name=name, rule=_RULE)
        _by_any(within, self._allowances(answer))
        if got.dtype in HALVES:
            aggregates.check_rounds_to_nearest(got, answer, name)
            runs = [partial(self._moves, number, count) for count in _RUN_COUNTS[:-1]]
            runs.append(partial(self._all_moves, answer))
            _by_any(partial(aggregates.check_spread, got, answer, name=name), runs)

    def _verify_discrete(self, number: int, got: Tensor, name: str, runs: int) -> None:
        """An integer, a bool or a float8 lies between the values that permitted roundings give."""
        self._runs.extend_to(runs)
        exact = self._runs.exact[number]
        native = widened(self._inputs.native[number])
        results = torch.stack(
            [exact, native, *(each[number] for each in self._runs.jumped)]
        ).double()
        least, most = results.amin(0), results.amax(0)
        holds = (got >= least) & (got <= most) | least.isnan() | self._touched_by_nan(number)
        holds |= self._runs.depends_on_a_tie(number)
        if not holds.all():
            first = tuple(map(int, (~holds).nonzero()[0]))
            low, high = least[first].item(), most[first].item()
            claim = (
                f"{low:g}"
                if low == high
                else f"from {low:g} to {high:g}, by any permitted rounding"
            )
            require(holds, got, claim, name=name)

    def _allowances(self, answer: Answer) -> Iterator[Tensor]:
        yield sensitivity.least_allowance(answer)
        allowed = sensitivity.allowance(answer)
        yield allowed
        is_open = self._is_open(answer)
        own = finite_or_zero((widened(self._inputs.native[answer.number]) - answer.exact).abs())
        if answer.dtype.itemsize > self._runs.dtype.itemsize and not answer.dtype.is_complex:
            # A float32 result of halves may have been a half, whatever the runs happen to show.
            is_held = answer.exact.to(self._runs.dtype) == answer.exact
            own = torch.maximum(own, replace(answer, dtype=self._runs.dtype).ulp * ~is_held)
        for count in _RUN_COUNTS:
            if count == _RUN_COUNTS[-1]:  # A few perturbations may all spare a cancellation.
                lost = finite_or_zero(
                    (self._runs.with_ones_moved[answer.number] - answer.exact).abs()
                )
                allowed = sensitivity.allowance(answer, count) + MARGIN * lost
            moves = torch.stack(self._moves(answer.number, count)).abs()
            noise = torch.maximum(finite_or_zero(moves).amax(0), own)
            jumps = [
                finite_or_zero((x[answer.number] - answer.exact).abs()) for x in self._runs.jumped
            ]
            jump = torch.stack(jumps).amax(0) if jumps else 0
            is_lost = answer.exact.isfinite() & ~moves.isfinite().all(0)
            rounding = MARGIN * (noise + jump) + sensitivity.row_mean(noise)
            is_lost |= self._runs.depends_on_a_tie(answer.number)
            yield (allowed + rounding).masked_fill(is_open | is_lost, torch.inf)

    def _moves(self, number: int, count: int) -> list[Tensor]:
        self._runs.extend_to(count)
        return [each[number] for each in self._runs.moves]

    def _all_moves(self, answer: Answer) -> list[Tensor]:
        """Each with the widest that anything else may move the result."""
        moves, exact = self._moves(answer.number, _RUN_COUNTS[-1]), answer.exact
        others = [each[answer.number] - exact for each in self._runs.jumped]
        others.append(self._runs.with_ones_moved[answer.number] - exact)
        others.append(widened(self._inputs.native[answer.number]) - exact)
        others.append(sensitivity.allowance(answer) - sensitivity.least_allowance(answer))
        widest = torch.stack(others).abs().nan_to_num(torch.inf).amax(0)
        is_open = self._is_open(answer) | self._runs.depends_on_a_tie(answer.number)
        widest = widest.masked_fill(is_open, torch.inf)
        return [each.abs() + widest for each in moves]

    def _is_open(self, answer: Answer) -> Tensor:
        """Where the reference has no answer that a kernel must share."""
        exact, native = answer.exact, widened(self._inputs.native[answer.number])
        # An intermediate overflows the inputs' dtype in the reference too.
        differs = sensitivity.kinds(native) != sensitivity.kinds(exact)
        for other in self._by_other_conventions:
            differs |= sensitivity.kinds(other[answer.number]) != sensitivity.kinds(exact)
        # The reference made a NaN of its own, as of a row that is all -inf, or by 0 × NaN.
        return differs | exact.isnan() & ~self._touched_by_nan(answer.number)

    def _touched_by_nan(self, number: int) -> Tensor:
        """The elements of a result that depend on an input that is NaN."""
        if not self._with_other_numbers:
            return torch.zeros_like(self._runs.exact[number], dtype=torch.bool)
        first, *others = (widened(each[number]) for each in self._with_other_numbers)
        return torch.stack([(each != first) & (first == first) for each in others]).any(0)

    @cached_property
    def _by_other_conventions(self) -> list[Sequence[Tensor]]:
        return list(by_other_conventions(self._inputs))

    @cached_property
    def _with_other_numbers(self) -> list[Sequence[Tensor]]:
        wide = self._inputs.wide
        if any(each.isnan().any() for each in wide.tensors):
            with suppress(RuntimeError):
                return [
                    wide.with_floats(lambda x, n=n: x.masked_fill(x.isnan(), n)).native  # type: ignore[misc]
                    for n in (0.3, 777.0, -777.0)
                ]
        return []


def _by_any(check: Callable[[Any], T], bounds: Iterable[Any]) -> T:
    """Each bound is wider than the one before, and slower to find. The last one decides."""
    for bound in bounds:
        try:
            return check(bound)
        except Wrong as error:
            wrong = error
    raise wrong
