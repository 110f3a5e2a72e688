"""Judging a scatter, whose values may meet at one place in any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import (
    Answer,
    Inputs,
    Judge,
    Verify,
    exact,
    is_inexact,
    ours_against,
    sum_error,
    within,
)
from conformance.comparison import bits, require, resolved, widened
from conformance.draw import Draw
from conformance.specs.common import RANGE_VALUES, by_bits, some_values


def factors(fill: values.Fill) -> Tensor:
    """Numbers of which a long product neither vanishes at once nor overflows."""
    if fill.dtype is torch.bool:
        return ~fill.one_in(8)
    if not fill.is_inexact:
        return 2 * values.small_integers(fill) + 1
    return torch.where(fill.one_in(2), 1, -1) * (0.2 * fill.gaussian()).exp()


_SUMMED = (values.normal, values.small_integers, values.ones, values.some_nan)
_COMPARED = (values.normal, values.small_integers, values.some_nan, values.masked)
_RULE_VALUES = {
    "assign": (values.normal, values.small_integers),
    "sum": _SUMMED,
    "mean": _SUMMED,
    "prod": (factors,),
    "amax": _COMPARED,
    "amin": _COMPARED,
}
_OUR_VALUES = {"sum": (values.large, values.off_centre), "mean": RANGE_VALUES, "prod": RANGE_VALUES}


def values_for(draw: Draw, rule: str) -> values.Values:
    return some_values(draw, _RULE_VALUES[rule], _OUR_VALUES.get(rule, ()))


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

    def product_of(self, measure: Callable[[Tensor], Tensor]) -> Tensor:
        """As `of_all`, but the product."""
        own = torch.where((self.counts == 0) | self.include_self, measure(self.input), 1)
        places, terms = self.targets.reshape(-1), measure(self.flat_sources)
        # A complex tensor has no such reduction on a GPU.
        found = own.reshape(-1).cpu().scatter_reduce(0, places.cpu(), terms.cpu(), "prod")
        return found.to(own.device).view(own.shape)

    @property
    def term_counts(self) -> Tensor:
        return self.of_all(lambda terms: torch.ones_like(terms.real))


def judge_update(describe: Callable[..., Update]) -> Judge:
    """The judge for an op whose arguments `describe` turns into an `Update`."""

    def allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
        update = describe(*args, **kwargs)
        return _ALLOWANCES[update.rule][0](answer, update)

    def at_any_scale(*args: Any, **kwargs: Any) -> Tensor:
        update = describe(*args, **kwargs)
        sources = widened(update.flat_sources).view(update.targets.shape)
        wide = update._replace(input=widened(update.input), sources=sources)
        return _AT_ANY_SCALE[update.rule](wide).to(update.input.dtype)

    def judge(inputs: Inputs) -> Verify:
        update = describe(*inputs.args, **inputs.kwargs)
        if update.rule == "assign":
            return lambda got: _holds_one_source(got, update)
        if update.rule not in _ALLOWANCES:
            return exact(inputs)
        bounded = within(allowance, _ALLOWANCES[update.rule][1])
        if update.rule in _AT_ANY_SCALE and is_inexact(update.input):
            bounded = ours_against(at_any_scale, bounded)
        return bounded(inputs)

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


def _mean(update: Update) -> Tensor:
    """Where the sum overflows, it is taken of smaller terms."""
    count = update.term_counts
    plain = update.of_all(lambda terms: terms) / count
    shrunk = update.of_all(lambda terms: terms * 2.0**-40) / count * 2.0**40
    return torch.where(plain.isfinite(), plain, shrunk)


def _product(update: Update) -> Tensor:
    """The factors' powers of two are added up apart from the rest."""

    def power(terms: Tensor) -> Tensor:
        return terms.abs().log2().round().nan_to_num(0.0, 0.0, 0.0)

    def shifted(terms: Tensor, by: Tensor) -> Tensor:
        half = (by / 2).floor()
        return terms * half.exp2() * (by - half).exp2()

    rest = update.product_of(lambda terms: shifted(terms, -power(terms)))
    size = update.of_all(lambda terms: terms.abs().log2())
    direction = update.product_of(lambda terms: shifted(terms, -power(terms)).sgn())
    beyond = direction * size.exp2()
    return torch.where(size.abs() < 1100, shifted(rest, update.of_all(power)), beyond)


_AT_ANY_SCALE = {"mean": _mean, "prod": _product}


def _steps(answer: Answer) -> torch.finfo:
    """Another kernel's atomics may round to the output's dtype at each step."""
    return answer.accumulator if answer.inputs.strict else torch.finfo(answer.dtype)


def _sum_allowance(answer: Answer, update: Update) -> Tensor:
    """Terms are added one by one, and their errors need not cancel."""
    terms = Inputs(
        lambda input, sources: update._replace(input=input, sources=sources).of_all(torch.abs),
        (update.input, update.flat_sources.view(update.targets.shape)),
        {},
    )
    return sum_error(Answer(answer.exact, answer.dtype, terms, 0), update.counts, _steps(answer))


def _mean_allowance(answer: Answer, update: Update) -> Tensor:
    """The sum's error over the count, and a rounding each for the count and the quotient."""
    count, eps = update.term_counts, _steps(answer).eps
    if answer.inputs.strict:
        return update.of_all(lambda terms: eps * terms.abs()).nan_to_num(0.0, 0.0) + 2 * answer.ulp
    allowed = _sum_allowance(answer, update) / count + 2 * answer.ulp
    return allowed.masked_fill(count > 2 / eps, math.inf)


def _product_allowance(answer: Answer, update: Update) -> Tensor:
    """A relative error for each factor. Another kernel may be lost where some order overflows."""
    limits = _steps(answer)
    allowed = answer.ulp + answer.exact.abs() * (2 * limits.eps * update.counts.double()).expm1()
    if answer.inputs.strict:
        return allowed.nan_to_num(0.0, 0.0)
    reach = update.of_all(lambda terms: terms.abs().log().abs())
    return allowed.masked_fill(reach > -math.log(limits.tiny), math.inf)


_ALLOWANCES = {
    "sum": (_sum_allowance, "1 ulp + n·eps·Σ|terms|, and exact on small integers"),
    "mean": (_mean_allowance, "2 ulp + the sum's bound / n"),
    "prod": (_product_allowance, "1 ulp + (exp(2n·eps) - 1)·|product|"),
}
