"""How results are judged. `docs/reference/bounds.md` gives the reasoning behind each bound.

A judge sees a case's inputs once, and returns the function that verifies any number of results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.comparison import compare, widened
from tuned_kernels._torch_compat import tree_leaves, tree_map
from tuned_kernels.runtime import sparsity

Verify = Callable[[Sequence[Tensor]], None]
Transform = Callable[[Tensor], Tensor]

SUM_RULE = "1 ulp + eps·((4 + 2√n)·Σ|terms| + n/2·|result|), and exact on small integers"


class Written(dict[str, Tensor]):
    """Stands among the results for the arguments that a call wrote to, by name."""


def named_results(result: object, name: str = "result") -> Iterator[tuple[str, Any]]:
    """The parts of a tuple, list, dict or dataclass, at any depth. None or text is no result."""
    if isinstance(result, Written):
        yield from ((f"new {key}", each) for key, each in result.items())
    elif isinstance(result, Mapping):
        for key in sorted(result, key=str):
            yield from named_results(result[key], f"{name}[{key!r}]")
    elif isinstance(result, tuple | list):
        is_single = sum(not isinstance(each, Written) for each in result) == 1
        for number, each in enumerate(result):
            yield from named_results(each, name if is_single else f"{name} {number}")
    elif any(map(torch.is_tensor, (parts := _fields_of(result)).values())):
        yield from named_results(parts, name)
    elif not isinstance(result, str | None):
        yield name, result


def _fields_of(result: Any) -> dict[str, Any]:
    return {x.name: getattr(result, x.name) for x in fields(result)} if is_dataclass(result) else {}


def as_results(result: object) -> tuple[Any, ...]:
    return tuple(each for _, each in named_results(result))


def with_writes(result: object, written: Mapping[str, Tensor]) -> object:
    """A call's result and then what it wrote. It may hand the written tensors back, or not."""
    if not written:
        return result

    def own(leaf: object) -> object:
        return None if any(leaf is each for each in written.values()) else leaf

    return tree_map(own, result), Written({name: each.clone() for name, each in written.items()})


def as_outputs(result: object) -> tuple[Any, ...]:
    """What is judged: each result, with a sparse one as its parts and a number as a tensor."""
    return tuple(part for each in as_results(result) for part in _as_tensors(each))


def _as_tensors(result: Any) -> tuple[Any, ...]:
    if isinstance(result, int | float):
        return (torch.tensor(result, dtype=torch.float64 if isinstance(result, float) else None),)
    return sparsity.parts(result) if sparsity.is_sparse(result) else (result,)


def output_name(number: int, count: int) -> str:
    return "result" if count == 1 else f"result {number}"


def is_inexact(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex())


@dataclass(frozen=True)
class Inputs:
    """A case's arguments, and what the reference makes of them.

    `strict` says that the kernel is ours, and so must give the answer wherever that fits its dtype.
    """

    reference: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    strict: bool = False

    @cached_property
    def named(self) -> list[tuple[str, Any]]:
        """The reference at the inputs' own dtypes: it gives shapes, dtypes and strides."""
        return list(named_results(self.reference(*self.args, **self.kwargs)))

    @property
    def results(self) -> tuple[Any, ...]:
        return tuple(each for _, each in self.named)

    @property
    def output_names(self) -> list[str]:
        return [name for name, each in self.named for _ in _as_tensors(each)]

    @cached_property
    def native(self) -> tuple[Tensor, ...]:
        return as_outputs(self.results)

    @property
    def tensors(self) -> list[Tensor]:
        leaves = tree_leaves((self.args, dict(self.kwargs)))
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def mapped(self, change: Callable[[Any], Any]) -> Inputs:
        args, kwargs = tree_map(change, (self.args, {**self.kwargs}))
        return replace(self, args=args, kwargs=kwargs)

    def with_floats(self, transform: Transform) -> Inputs:
        """The same case with each float or complex tensor transformed."""
        return self.mapped(lambda leaf: transform(leaf) if is_inexact(leaf) else leaf)

    @cached_property
    def wide(self) -> Inputs:
        """The same case in double precision."""

        def widen(leaf: object) -> object:
            if isinstance(leaf, torch.dtype):
                return widened(torch.empty(0, dtype=leaf)).dtype
            return widened(leaf) if isinstance(leaf, Tensor) else leaf

        return self.mapped(widen)


Judge = Callable[[Inputs], Verify]


@dataclass(frozen=True)
class Answer:
    """One float output: its `exact` value, the `dtype` it is returned in, and its `inputs`."""

    exact: Tensor
    dtype: torch.dtype
    inputs: Inputs
    number: int

    @property
    def accumulator(self) -> torch.finfo:
        """Half types accumulate in float32."""
        return torch.finfo(self.dtype if self.dtype.itemsize >= 4 else torch.float32)

    @property
    def ulp(self) -> Tensor:
        """The spacing of `dtype` at each exact value."""
        limits = torch.finfo(self.dtype)
        parts = torch.view_as_real(self.exact.resolve_conj()) if self.exact.is_complex() else None
        size = self.exact.abs() if parts is None else parts.abs().amax(-1)
        size = size.nan_to_num(0.0).clamp(limits.tiny, limits.max)
        return size / (2 * torch.frexp(size).mantissa.clamp(min=0.5)) * limits.eps

    def rerun(self, transform: Transform) -> Tensor:
        """This output of the reference, on double-precision inputs that were transformed."""
        return self.inputs.wide.with_floats(transform).native[self.number]


def exact(inputs: Inputs) -> Verify:
    """Bit for bit what the reference returns."""
    expected = [output.clone() for output in inputs.native]

    def verify(got: Sequence[Tensor]) -> None:
        for number, pair in enumerate(zip(got, expected, strict=True)):
            compare(*pair, name=output_name(number, len(got)))

    return verify


def within(allowance: Callable[..., Tensor], rule: str) -> Judge:
    """Floats lie within `allowance(answer, *args, **kwargs)` of the reference in double precision.

    The allowance gets the arguments in double precision too. Other outputs are exact.
    """

    def judge(inputs: Inputs) -> Verify:
        wide = inputs.wide
        expected: list[tuple[Tensor, Tensor | None]] = []
        for number, native in enumerate(inputs.native):
            if is_inexact(native):
                answer = Answer(widened(wide.native[number]).clone(), native.dtype, inputs, number)
                expected.append((answer.exact, allowance(answer, *wide.args, **wide.kwargs)))
            else:
                expected.append((native.clone(), None))

        def verify(got: Sequence[Tensor]) -> None:
            for number, (output, (value, allowed)) in enumerate(zip(got, expected, strict=True)):
                name = output_name(number, len(got))
                compare(
                    output, value, allowed, name=name, rule="exact" if allowed is None else rule
                )

        return verify

    return judge


def ours_against(reference: Callable[..., Any], judge: Judge) -> Judge:
    """Our own op is judged by another `reference`, which survives the limits of float64."""
    return lambda inputs: judge(replace(inputs, reference=reference) if inputs.strict else inputs)


def unit_of(tensor: Tensor, dim: int | tuple[int, ...] | None = None) -> Tensor:
    """A power of two near the largest finite element over `dim`, which is kept.

    Dividing by it is exact, and leaves numbers whose sums and powers stay in range.
    """
    sizes = tensor.detach().abs().double().nan_to_num(0.0, 0.0)
    if not sizes.numel():
        return torch.ones_like(sizes.sum(dim, keepdim=True))
    largest = sizes.amax(() if dim is None else dim, keepdim=True)
    return (torch.frexp(largest).exponent - 1).clamp(min=-1022).double().exp2()


def ulps(count: float) -> Judge:
    """Within `count` units in the last place of the result. Half a unit is correctly rounded."""
    judge = within(lambda answer, *args, **kwargs: count * answer.ulp, f"{count:g} ulp")
    vars(judge)["source_text"] = f"conformance.ulps({count!r})"
    return judge


def close(*, rtol: float, atol: float) -> Judge:
    """Within `atol + rtol * abs(expected)`, as `torch.testing.assert_close` would have it."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ValueError(f"close: {name} must be a finite number of at least 0, not {value!r}")

    def allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
        return atol + rtol * answer.exact.abs().nan_to_num(0.0, 0.0)

    judge = within(allowance, f"{atol:g} + {rtol:g}·|result|")
    vars(judge)["source_text"] = f"conformance.close(rtol={rtol!r}, atol={atol!r})"
    return judge


def growth(terms: int) -> float:
    """The epsilons of Σ|terms| by which roundings of either sign may move a sum, in any order."""
    return 4 + 2 * math.sqrt(terms)


def drift(terms: int) -> float:
    """The epsilons of a sum by which it may move when like terms all round the same way."""
    return terms / 2


def sum_error(
    answer: Answer,
    of_terms: float | Tensor,
    accumulator: torch.finfo,
    of_result: float | Tensor = 0,
    total: Tensor | None = None,
) -> Tensor:
    """The allowance for an op that only multiplies and adds its float inputs.

    It is one ulp, and so many epsilons of Σ|terms| and of the result. An op whose terms are not
    products gives their `total` itself.
    """
    total = answer.rerun(_magnitudes).abs() if total is None else total
    floats = filter(is_inexact, answer.inputs.wide.tensors)
    epsilons = of_terms * total + of_result * answer.exact.abs()
    allowed = answer.ulp + (accumulator.eps * epsilons).nan_to_num(0.0, 0.0)
    if all(map(holds_integers, floats)):
        # Every partial sum is an integer that the accumulator holds, so only the result rounds.
        is_held = total <= 2 / accumulator.eps
        fits = total <= 2 / torch.finfo(answer.dtype).eps
        allowed = torch.where(is_held, torch.where(fits, 0.0, answer.ulp / 2), allowed)
    return open_on_overflow(allowed, total, accumulator)


def open_on_overflow(allowed: Tensor, total: Tensor, accumulator: torch.finfo) -> Tensor:
    """Where Σ|terms| overflows the accumulator, some orders overflow and some do not."""
    return allowed.masked_fill(total.isfinite() & (total > accumulator.max), torch.inf)


def _magnitudes(tensor: Tensor) -> Tensor:
    return sparsity.with_values(tensor, torch.abs) if sparsity.is_sparse(tensor) else tensor.abs()


def holds_integers(tensor: Tensor) -> bool:
    values = sparsity.parts(tensor)[-1] if sparsity.is_sparse(tensor) else tensor
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return bool((values == values.round()).all())


def sum_allowance(terms: Callable[..., int]) -> Callable[..., Tensor]:
    """`terms(*args)` is how many terms each output adds up."""

    def allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
        count = terms(*args, **kwargs)
        return sum_error(answer, growth(count), answer.accumulator, drift(count))

    return allowance


def summed(terms: Callable[..., int]) -> Judge:
    """For sums and products of matrices."""
    return within(sum_allowance(terms), SUM_RULE)


def satisfies(holds: Callable[..., None]) -> Judge:
    """For ops with several right answers: `holds(outputs, *args, **kwargs)` raises `Wrong`."""

    def judge(inputs: Inputs) -> Verify:
        device = inputs.native[0].device
        return lambda got: holds([each.to(device) for each in got], *inputs.args, **inputs.kwargs)

    return judge
