"""Judging a scatter, whose values may meet at one place in any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Answer, Inputs, Judge, Verify, exact, sum_error, within
from conformance.comparison import require
from conformance.memory import bits, resolved
from conformance.specs.common import by_bits


def factors(fill: values.Fill) -> Tensor:
    """Numbers of which a long product neither vanishes at once nor overflows."""
    if fill.dtype is torch.bool:
        return ~fill.one_in(8)
    if not fill.is_inexact:
        return 2 * values.small_integers(fill) + 1
    return torch.where(fill.one_in(2), 1, -1) * (0.2 * fill.gaussian()).exp()


_SUMMED = (values.normal, values.small_integers, values.ones, values.some_nan)
_COMPARED = (values.normal, values.small_integers, values.some_nan, values.masked)
RULE_VALUES = {
    "assign": (values.normal, values.small_integers),
    "sum": _SUMMED,
    "mean": _SUMMED,
    "prod": (factors,),
    "amax": _COMPARED,
    "amin": _COMPARED,
}


def numbered(input: Tensor) -> Tensor:
    """Each element's place in C order. Whatever reads from this tells where its scatter writes."""
    return torch.arange(input.numel(), device=input.device).view(input.shape)


class Update(NamedTuple):
    """Any scatter: each of `sources` goes to the element of `input` numbered in `targets`."""

    input: Tensor
    targets: Tensor
    sources: Tensor | complex
    rule: str = "assign"
    include_self: bool = True

    @property
    def flat_sources(self) -> Tensor:
        sources = self.sources
        if not isinstance(sources, Tensor):
            sources = torch.tensor(sources, device=self.input.device).to(self.input.dtype)
        return sources.resolve_conj().resolve_neg().expand(self.targets.shape).reshape(-1)

    def total(self, terms: Tensor) -> Tensor:
        """For each element of the input, the sum of the terms of the sources that go to it."""
        totals = terms.new_zeros(self.input.numel())
        return totals.index_add(0, self.targets.reshape(-1), terms).view(self.input.shape)

    @property
    def counts(self) -> Tensor:
        return self.total(torch.ones_like(self.targets).reshape(-1))

    def of_all(self, measure: Callable[[Tensor], Tensor]) -> Tensor:
        """For each element, the sum of `measure` over all that is combined in it."""
        own = torch.where((self.counts == 0) | self.include_self, measure(self.input), 0)
        return own + self.total(measure(self.flat_sources))


def judge_update(describe: Callable[..., Update]) -> Judge:
    """The judge for an op whose arguments `describe` turns into an `Update`."""

    def allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
        update = describe(*args, **kwargs)
        return _ALLOWANCES[update.rule][0](answer, update)

    def judge(inputs: Inputs) -> Verify:
        update = describe(*inputs.args, **inputs.kwargs)
        if update.rule == "assign":
            return lambda got: _holds_one_source(got, update)
        if update.rule in _ALLOWANCES:
            return within(allowance, _ALLOWANCES[update.rule][1])(inputs)
        return exact(inputs)

    return judge


def _holds_one_source(got: Sequence[Tensor], update: Update) -> None:
    """Of the sources that name one target, any may win."""

    def same(first: Tensor, second: Tensor) -> Tensor:
        equal = bits(resolved(first)) == bits(resolved(second))
        return equal.all(-1) if first.is_complex() else equal

    result = resolved(got[0]).to(update.input.device)
    written = by_bits(lambda each: each.reshape(-1)[update.targets.reshape(-1)], result)
    winners = update.total(same(written, update.flat_sources).long())
    holds = torch.where(update.counts > 0, winners > 0, same(result, update.input))
    require(holds, result, "one of the sources for that place, or the input where there is none")


def _sum_allowance(answer: Answer, update: Update) -> Tensor:
    """An atomic rounds to the output's dtype at each step, where errors need not cancel."""
    terms = Inputs(
        lambda input, sources: update._replace(input=input, sources=sources).of_all(torch.abs),
        (update.input, update.flat_sources.view(update.targets.shape)),
        {},
    )
    answer = Answer(answer.exact, answer.dtype, terms, 0)
    return sum_error(answer, update.counts, torch.finfo(answer.dtype))


def _mean_allowance(answer: Answer, update: Update) -> Tensor:
    """The sum's error over the count, and a rounding each for the count and the quotient."""
    count = update.of_all(lambda terms: torch.ones_like(terms.real))
    limits = torch.finfo(answer.dtype)
    allowed = _sum_allowance(answer, update) / count + 2 * answer.ulp
    return allowed.masked_fill(count > 2 / limits.eps, math.inf)


def _product_allowance(answer: Answer, update: Update) -> Tensor:
    """A relative error for each factor, unless some order of them leaves the normal range."""
    limits = torch.finfo(answer.dtype)
    reach = update.of_all(lambda terms: terms.abs().log().abs())
    allowed = answer.ulp + answer.exact.abs() * (2 * limits.eps * update.counts.double()).expm1()
    return allowed.masked_fill(reach > -math.log(limits.tiny), math.inf)


_ALLOWANCES = {
    "sum": (_sum_allowance, "1 ulp + n·eps·Σ|terms|, and exact on small integers"),
    "mean": (_mean_allowance, "2 ulp + the sum's bound / n"),
    "prod": (_product_allowance, "1 ulp + (exp(2n·eps) - 1)·|product|"),
}
