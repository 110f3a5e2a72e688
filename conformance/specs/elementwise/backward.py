"""The spec of the kernel that gives the gradients of any elementwise op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import as_outputs
from conformance.comparison import widened
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, Spec, built_in, own_spec
from conformance.specs.common import dense
from conformance.specs.elementwise.cases import FORMS, result_like
from conformance.specs.elementwise.formulas import formula_spec
from conformance.specs.fused_gradients import by_autograd, by_rounding
from tuned_kernels.runtime.registry import OPERATIONS


def _far_apart(fill: values.Fill) -> Tensor:
    """Across the dtype's range, or that of float32, whose derivatives fit in a double."""
    reach = 14 if fill.dtype is torch.float16 else 126
    return (1 + fill.gaussian().tanh() / 2) * fill.integers(-reach, reach).float().exp2()


def _cases(draw: Draw) -> Arguments:
    """Two gradients at once, since the kernel template's other ops have one result."""
    shape = shapes.shape(draw)
    op = draw.choice("op", ("silu_mul", "mul", "maximum", *("div", "atan2") * draw.extended))
    kind = _far_apart if op in ("div", "atan2") else values.normal
    second = FORMS[draw.choice("second form", (*["full"] * 3, "row", "column"))](shape)
    first = draw.tensor("first", shape, values=kind, lead=True)
    operands = first, draw.tensor("second", second, values=kind)
    of = draw.choice("of", ((0, 1), (0, 1), *[(0,)] * (op not in ("mul", "div"))))
    return call(op, of, draw.tensor("grad", shape, values=kind), operands)


def _spec_of(op: str) -> Spec:
    formula = getattr(OPERATIONS[op], "like", None)  # Set by `kernels.pointwise`.
    return formula_spec(formula) if formula else own_spec(op)


def _pointwise_backward(
    op: str,
    of: Sequence[int],
    grad: Tensor,
    operands: Sequence[Any],
    form: str | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    forward, like = _spec_of(op).reference, result_like(grad, *operands)

    def function(*leaves: Tensor) -> Tensor:
        given = [widened(each) if isinstance(each, Tensor) else each for each in operands]
        for place, leaf in zip(of, leaves, strict=True):
            given[place] = leaf
        if form == "max":
            given[1] = None
        return as_outputs(forward(*given, **{"approximate": form} if form == "tanh" else {}))[0]

    wanted = (torch.as_tensor(operands[place]).to(like).expand_as(like) for place in of)
    found = by_autograd(function, grad.expand_as(like), *wanted)
    return tuple(torch.empty_like(like, dtype=dtype).copy_(each) for each in found)


built_in(
    "pointwise_backward",
    reference=_pointwise_backward,
    cases=_cases,
    judge=by_rounding,
    errors={
        "unknown op": Invalid(
            lambda draw: call("sort", (0,), *dense(draw, grad=(2,)), ()), ValueError, names="op"
        )
    },
    light=True,
)
