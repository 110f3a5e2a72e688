"""The spec of an op that `kernels.pointwise` made, derived from its formula."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Answer, Inputs, Verify
from conformance.comparison import compare, require
from conformance.draw import Draw
from conformance.oracles.formula_bounds import as_torch_ops, estimate, exactly
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Spec
from conformance.specs.elementwise.cases import mismatched, operands_cases, result_like
from tuned_kernels.elementwise.expression import Formula, Step, arguments_of


def formula_spec(formula: Formula) -> Spec:
    names, divisors = formula.operands, _divisors(formula)
    return Spec(
        formula.name,
        reference=partial(_reference, formula),
        baseline=lambda *operands: as_torch_ops(formula, operands, *_working(operands)),
        cases=partial(_cases, names, divisors),
        judge=partial(_judge, formula),
        errors={"shapes": mismatched(*names)} if len(names) > 1 else {},
        fill=lambda **named: {name: _positive(names.index(name)) for name in divisors},
        out=True,
        light=True,
    )


def _divisors(formula: Formula) -> dict[str, bool]:
    """The operands on which some `%` has its divisor depend, and whether each only is one."""
    nodes = formula.nodes
    direct = {n.arguments[1] for n in nodes if isinstance(n, Step) and n.function == "remainder"}
    within: set[int] = set()
    for place in reversed(range(len(nodes))):
        if place in direct or place in within:
            within.update(arguments_of(nodes[place]))
    named = ((nodes[place], place not in within) for place in direct | within)
    return {name: is_direct for name, is_direct in named if isinstance(name, str)}


def _positive(slot: int) -> values.Values:
    """Each operand has values of its own, so that no difference of two is zero either."""

    def positive(fill: values.Fill) -> Tensor:
        return fill.integers(7 * slot + 5, 7 * slot + 12)

    return positive


def _neighbours(fill: values.Fill) -> Tensor:
    """Integers that a float cannot tell apart, and none of them zero."""
    return fill.integers(1, 4).long() + 2 ** (8 * fill.dtype.itemsize - 4)


def _cases(names: tuple[str, ...], divisors: Mapping[str, bool], draw: Draw) -> Arguments:
    """Ours also get integer tensors. An operand that might make an integer divisor 0 is a float."""
    operands = operands_cases(names, draw).args
    kinds = *[None] * 5, torch.int64, torch.int32, torch.uint8
    integers = draw.choice("integers", kinds) if draw.extended else None
    changed = []
    for name, operand in zip(names, operands, strict=True):
        if not divisors.get(name, True):
            operand = operand if isinstance(operand, Recipe) else float(operand)
        elif integers and isinstance(operand, Recipe) and not draw.flag(f"{name} float", one_in=4):
            operand = replace(operand, dtype=integers, values=_neighbours, lazy=False)
        changed.append(operand)
    return call(*changed)


def _working(operands: tuple[Any, ...]) -> tuple[torch.dtype, torch.device]:
    like = result_like(*operands)
    return like.dtype if like.is_floating_point() else torch.get_default_dtype(), like.device


def _reference(formula: Formula, *operands: Any) -> Tensor:
    dtype, device = _working(operands)
    result = torch.empty_like(
        result_like(*operands), dtype=torch.bool if formula.is_predicate else dtype
    )
    computed = torch.promote_types(dtype, torch.float32)
    return result.copy_(exactly(formula, operands, computed, device))


def _judge(formula: Formula, inputs: Inputs) -> Verify:
    dtype, device = _working(inputs.args)
    computed = torch.promote_types(dtype, torch.float32)
    value, error = estimate(formula, inputs.args, computed, device)
    if formula.is_predicate:
        claim = "what the formula gives, for operands within rounding error of these"
        return lambda got: require((got[0].to(value) == value) | (error > 0), got[0], claim)
    allowed = error + Answer(value, dtype, inputs, 0).ulp
    return lambda got: compare(got[0], value, allowed, rule="1 ulp + each step's, carried along")
