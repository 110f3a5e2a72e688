"""The spec of an op that `kernels.pointwise` made, derived from its formula."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.bounds import Answer, Inputs, Verify
from conformance.comparison import compare, require
from conformance.spec import Spec, find_spec
from conformance.specs.pointwise import mismatched
from conformance.specs.pointwise_activations import operands_cases, result_like
from tuned_kernels.elementwise.expression import Apply, Formula, Node

# What one step may lose, in epsilons of its result. It covers every function's own bound.
_STEP_EPSILONS = 8
# Their results are exact, given their arguments.
_EXACT = {
    *("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "relu", "where", "clamp"),
    *("maximum", "minimum"),
}
# They may cancel, so their error goes by the product of their first two arguments.
_LOSSY = {"gelu", "gelu_mul", "mul_add"}
_PERIODIC = {"sin", "cos", "tan"}


class _Estimate(NamedTuple):
    """A value in double precision, and how far a computation of it may have drifted."""

    value: Tensor
    error: Tensor


def formula_spec(formula: Formula) -> Spec:
    names = formula.operands
    return Spec(
        formula.name,
        reference=partial(_reference, formula),
        peer=lambda *operands: _evaluate(formula.root, _bound(formula, operands)),
        cases=partial(operands_cases, names),
        judge=partial(_judge, formula),
        errors={"shapes": mismatched(*names)} if len(names) > 1 else {},
        out=True,
        light=True,
    )


def _bound(formula: Formula, operands: tuple[Any, ...], *, wide: bool = False) -> dict[str, Tensor]:
    """Each operand by name, in the dtype that they are promoted to, or if `wide`, computed in."""
    dtype, device = _working(operands)
    dtype = torch.promote_types(dtype, torch.float32) if wide else dtype
    tensors = (torch.as_tensor(each, device=device).to(dtype) for each in operands)
    return dict(zip(formula.operands, tensors, strict=True))


def _working(operands: tuple[Any, ...]) -> tuple[torch.dtype, torch.device]:
    like = result_like(*operands)
    return like.dtype if like.is_floating_point() else torch.get_default_dtype(), like.device


def _step(node: Apply, *arguments: Tensor) -> Tensor:
    return find_spec(node.function).reference(*arguments, *node.coefficients)


def _evaluate(node: Node, operands: Mapping[str, Tensor]) -> Tensor:
    """The formula as PyTorch ops, one for each step."""
    like = next(iter(operands.values()))
    if isinstance(node, Apply):
        return _step(node, *(_evaluate(each, operands) for each in node.arguments)).to(like.dtype)
    if isinstance(node, str):
        return operands[node]
    return torch.tensor(node, dtype=like.dtype, device=like.device)


def _reference(formula: Formula, *operands: Any) -> Tensor:
    dtype = torch.bool if formula.is_predicate else _working(operands)[0]
    result = torch.empty_like(result_like(*operands), dtype=dtype)
    return result.copy_(_evaluate(formula.root, _bound(formula, operands, wide=True)))


def _estimate(node: Node, operands: Mapping[str, Tensor], limits: torch.finfo) -> _Estimate:
    """Carries the error through each step by trying its arguments at the ends of their ranges."""
    if not isinstance(node, Apply):
        value = _evaluate(node, operands)
        rounded = value.to(getattr(torch, limits.dtype))
        return _Estimate(value, _distance(rounded.double(), value))
    arguments = [_estimate(each, operands, limits) for each in node.arguments]
    result = _step(node, *(each.value for each in arguments))
    value = result.double()
    error = torch.zeros_like(value)
    for moved in itertools.product(*map(_probes, arguments)):
        error = error.maximum(_distance(_step(node, *moved).double(), value))

    if result.is_floating_point() and node.function not in _EXACT:
        size = value.abs()
        if node.function in _LOSSY:
            factors = (each.value.abs() for each in arguments[1:2])
            size = size + arguments[0].value.abs() * next(factors, 1)
        underflow = limits.tiny * sum(
            (each.value.abs() for each in arguments[1:]), torch.ones_like(size)
        )
        own = _STEP_EPSILONS * limits.eps * size + underflow.nan_to_num(0.0, 0.0)
        error = error + own.nan_to_num(0.0, 0.0)
        error = error.masked_fill(size.isfinite() & (size + error > limits.max), torch.inf)
    widest = 0.1 if node.function in _PERIODIC else limits.max
    for each in arguments:
        error = error.masked_fill(each.error > widest, torch.inf)
    return _Estimate(value, error)


def _probes(estimate: _Estimate) -> list[Tensor]:
    """The ends of its range, and the point of it nearest to zero, where poles and kinks lie."""
    value, error = estimate.value, estimate.error.nan_to_num(0.0, 0.0)
    if not error.any():
        return [value]
    return [value - error, value + error, value.masked_fill(value.abs() < error, 0)]


def _distance(first: Tensor, second: Tensor) -> Tensor:
    same = (first == second) | first.isnan() & second.isnan()
    return (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _judge(formula: Formula, inputs: Inputs) -> Verify:
    dtype = _working(inputs.args)[0]
    limits = torch.finfo(torch.promote_types(dtype, torch.float32))
    bound = _bound(formula, inputs.args, wide=True)
    operands = {name: each.double() for name, each in bound.items()}
    value, error = _estimate(formula.root, operands, limits)
    if formula.is_predicate:
        claim = "what the formula gives, for operands within rounding error of these"
        return lambda got: require((got[0].to(value) == value) | (error > 0), got[0], claim)
    allowed = error + Answer(value, dtype, inputs, 0).ulp
    return lambda got: compare(got[0], value, allowed, rule="1 ulp + each step's, carried along")
