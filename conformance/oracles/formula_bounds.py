"""What a user's formula comes to, by PyTorch's ops, and how far a kernel may be from that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.comparison import equal_or_nan
from conformance.spec import own_spec
from tuned_kernels import _torch_compat as compat
from tuned_kernels.elementwise.expression import (
    COMPARISONS,
    INTEGER_FUNCTIONS,
    PREDICATES,
    Formula,
    Leaf,
    Node,
    Step,
    arguments_of,
    evaluate,
)

# What one step may lose, in epsilons of its result. It covers every function's own bound.
_STEP_EPSILONS = 8
# Their results are exact, given their arguments.
_EXACT = {
    *("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "relu", "where", "clamp"),
    *("maximum", "minimum"),
}
# They may cancel, so their error goes by the product of their first two arguments.
_LOSSY = {"gelu", "gelu_mul", "mul_add"}
# No gradient passes through them.
_FLAT = {*PREDICATES, "sign", "floor", "ceil", "round", "trunc"}
_WIDEST = {False: torch.float64, True: torch.int64}
_PERIODIC = {"sin", "cos", "tan"}
# On integers, their results always fit.
_NEVER_LARGER = {*COMPARISONS, *_EXACT, "remainder"} - {"neg", "abs"}
_INT64_LIMIT = 0.999 * 2**63  # Short of it by more than the error of a double.


class _Value(NamedTuple):
    """A node as a float. One that is made of integers is `whole` too, wherever it `is_whole`."""

    real: Tensor
    whole: Tensor | None = None
    is_whole: Tensor | None = None


class _Estimate(NamedTuple):
    """A value in double precision, and how far a computation of it may have drifted."""

    value: _Value
    error: Tensor


def as_torch_ops(
    formula: Formula, operands: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One op in `dtype` for each step, as a user would write them."""
    given = partial(_given, formula, operands, device)
    return evaluate(
        formula.nodes,
        lambda leaf: given(leaf, dtype),
        lambda step, arguments: _run(step, *arguments).to(dtype),
    )


def exactly(
    formula: Formula, operands: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Steps on floats are in `dtype`, and those on integers exact as far as int64 holds them."""

    def of_leaf(leaf: Leaf) -> _Value:
        return _of_leaf(_given(formula, operands, device, leaf), dtype)

    if not (torch.is_grad_enabled() and compat.any_requires_grad(*operands)):
        return evaluate(formula.nodes, of_leaf, _of_step).real
    taken = _where_taken(formula.nodes, of_leaf)

    def of_step(step: Step, arguments: list[_Value]) -> _Value:
        """Autograd would pass on the NaN derivative of a branch that was not taken."""
        cut = (each.real.where(taken[step], each.real.detach()) for each in arguments)
        return _of_step(step, [a._replace(real=b) for a, b in zip(arguments, cut, strict=True)])

    return evaluate(formula.nodes, of_leaf, of_step).real


def estimate(
    formula: Formula, operands: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The result in double precision, and the error of a kernel that computes floats in `dtype`."""

    def of_leaf(leaf: Leaf) -> _Estimate:
        value = _of_leaf(_given(formula, operands, device, leaf), torch.float64)
        rounding = _distance(value.real.to(dtype).double(), value.real)
        return _Estimate(value, rounding if value.whole is None else torch.zeros_like(rounding))

    value, error = evaluate(formula.nodes, of_leaf, partial(_estimated, torch.finfo(dtype)))
    return value.real, error


def _given(
    formula: Formula,
    operands: Sequence[Any],
    device: torch.device,
    leaf: Leaf,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A Python number keeps all its digits, unless a `dtype` is given."""
    given = operands[formula.operands.index(leaf)] if isinstance(leaf, str) else leaf
    if not isinstance(given, Tensor):
        is_whole = isinstance(given, int) and -(2**63) <= given < 2**63
        given = torch.tensor(given if is_whole else float(given), dtype=_WIDEST[is_whole])
    return given.to(device, dtype)


def _run(step: Step, *arguments: Tensor) -> Tensor:
    return own_spec(step.function).reference(*arguments, *step.coefficients)


def _of_leaf(given: Tensor, dtype: torch.dtype) -> _Value:
    if given.is_floating_point():
        return _Value(given.to(dtype))
    whole = given.long()
    return _Value(given.to(dtype), whole, (whole >= 0) | (given.dtype is not torch.uint64))


def _of_step(step: Step, arguments: Sequence[_Value]) -> _Value:
    name, dtype = step.function, arguments[0].real.dtype
    real = _run(step, *(each.real for each in arguments)).to(dtype)
    if name == "where":
        arguments = [_truth(arguments[0].real != 0, dtype), *arguments[1:]]
    wholes = [each.whole for each in arguments if each.whole is not None]
    if len(wholes) < len(arguments) or name not in INTEGER_FUNCTIONS | COMPARISONS:
        return _truth(real != 0, dtype) if name in PREDICATES else _Value(real)

    is_whole = reduce(and_, (each.is_whole for each in arguments if each.is_whole is not None))
    if name in ("remainder", "pow"):  # PyTorch has no integer result for these.
        is_whole = is_whole & (wholes[1] != 0 if name == "remainder" else wholes[1] >= 0)
        wholes[1] = wholes[1].where(is_whole, 1)
    if name not in _NEVER_LARGER:
        is_whole = is_whole & (_run(step, *(each.double() for each in wholes)).abs() < _INT64_LIMIT)
    whole = _run(step, *wholes).long()
    return _Value(whole.to(dtype).where(is_whole, real), whole, is_whole)


def _truth(holds: Tensor, dtype: torch.dtype) -> _Value:
    return _Value(holds.to(dtype), holds.long(), torch.ones_like(holds))


@torch.no_grad()
def _where_taken(nodes: Sequence[Node], of_leaf: Callable[[Leaf], _Value]) -> dict[Node, Tensor]:
    """For each node, the elements at which a gradient reaches it."""
    found: list[_Value] = []
    for node in nodes:
        arguments = [found[each] for each in arguments_of(node)]
        found.append(_of_step(node, arguments) if isinstance(node, Step) else of_leaf(node))
    taken = [torch.tensor(n == len(nodes) - 1).to(found[-1].real.device) for n in range(len(nodes))]
    for place, node in reversed(list(enumerate(nodes))):
        if isinstance(node, Step) and node.function not in _FLAT:
            gates: Sequence[Tensor | bool] = [True] * len(node.arguments)
            if node.function == "where":
                holds = found[node.arguments[0]].real != 0
                gates = False, holds, ~holds
            for each, gate in zip(node.arguments, gates, strict=True):
                taken[each] = taken[each] | taken[place] & gate
    return dict(zip(nodes, taken, strict=True))


def _estimated(limits: torch.finfo, step: Step, given: Sequence[_Estimate]) -> _Estimate:
    """Carries the error through a step by trying its arguments at the ends of their ranges."""
    result = _of_step(step, [each.value for each in given])
    value, arguments = result.real, [_as_float(limits, each) for each in given]
    error, centres = torch.zeros_like(value), [each for each, _ in arguments]
    for moved in itertools.product(*(_probes(*each) for each in arguments)):
        error = error.maximum(_distance(_run(step, *moved).double(), value))
        if step.function == "remainder":  # Between the ends, it may have wrapped round.
            quotients = (a.div(b, rounding_mode="floor") for a, b in (moved, centres))
            wraps = _distance(*quotients) > 0
            error = error.maximum(moved[1].abs().nan_to_num(0.0).where(wraps, 0))

    if step.function not in PREDICATES | _EXACT:
        size, sizes = value.abs(), [each.abs() for each in centres]
        if step.function in _LOSSY:
            size = size + sizes[0] * next(iter(sizes[1:]), 1)
        underflow = limits.tiny * sum(sizes[1:], torch.ones_like(size))
        own = _STEP_EPSILONS * limits.eps * size + underflow.nan_to_num(0.0, 0.0)
        error = error + own.nan_to_num(0.0, 0.0)
        error = error.masked_fill(size.isfinite() & (size + error > limits.max), torch.inf)
    if step.function == "remainder":  # PyTorch's gives NaN where the quotient overflows.
        is_lost = value.isnan() & centres[0].isfinite() & (centres[1].abs() > 0)
        error = error.masked_fill(is_lost, torch.inf)
    widest = 0.1 if step.function in _PERIODIC else limits.max
    for _, own in arguments:
        error = error.masked_fill(own > widest, torch.inf)
    # A step on integers that are known has no error. A choice's condition may be a float.
    values = given[step.function == "where" :]
    if result.is_whole is not None and all(each.value.whole is not None for each in values):
        is_known = reduce(and_, (each.error == 0 for each in given))
        error = error.masked_fill(result.is_whole & is_known, 0)
    return _Estimate(result, error)


def _as_float(limits: torch.finfo, argument: _Estimate) -> tuple[Tensor, Tensor]:
    """Its value and its error, which for a large integer includes a rounding."""
    (real, whole, _), error = argument
    if whole is None:
        return real, error
    size = real.abs().nan_to_num(0.0, 0.0)
    error = error.masked_fill(size > limits.max, torch.inf)
    return real, error + (limits.eps * size).masked_fill(size < 2 / limits.eps, 0)


def _probes(value: Tensor, error: Tensor) -> list[Tensor]:
    """The ends of its range, and the point of it nearest to zero, where poles and kinks lie."""
    error = error.nan_to_num(0.0, 0.0)
    if not error.any():
        return [value]
    return [value - error, value + error, value.masked_fill(value.abs() < error, 0)]


def _distance(first: Tensor, second: Tensor) -> Tensor:
    same = equal_or_nan(first, second)
    return (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
