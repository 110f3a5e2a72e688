"""Specs for ops whose every output element is a formula of the inputs at its position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, Inputs, Judge, Verify, is_inexact, ulps, within
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, by_bits, huge_matrix
from conformance.values import Values
from tuned_kernels.runtime.dtypes import NUMBERS, REALS

_VALUES = (values.normal, values.special)
# How an operand's shape relates to the result's.
_FORMS: dict[str, Callable[[Shape], Shape]] = {
    "full": lambda shape: shape,
    "row": lambda shape: shape[-1:],
    "column": lambda shape: (*shape[-2:-1], 1)[2 - min(len(shape), 2) :],
    "first dimension": lambda shape: (*shape[:1], *(1 for _ in shape[1:])),
    "all but the second": lambda shape: shapes.resized(shape, 1, 1) if len(shape) > 1 else shape,
    "0-d": lambda shape: (),
}
# Each is exact in every float type, so it does not matter when a kernel rounds it.
_NUMBERS = {"3": 3, "-2": -2, "0.5": 0.5, "-0.0": -0.0, "True": True, "-inf": -torch.inf}


def lead(draw: Draw, shape: Shape, kind: Values, name: str = "input") -> Recipe:
    form = draw.choice(f"{name} form", (*["full"] * 8, "column", "row"))
    return draw.tensor(name, _FORMS[form](shape), values=kind, lead=True)


def operand(
    draw: Draw, name: str, shape: Shape, kind: Values, dtypes: Sequence[torch.dtype]
) -> Recipe | complex:
    """A tensor that broadcasts to `shape`, perhaps of another of `dtypes`, or a number."""
    is_promotable = draw.dtype in NUMBERS
    numbers = ("number", "0-d on the CPU") if is_promotable else ()
    form = draw.choice(f"{name} form", (*["full"] * 4, *_FORMS, *numbers))
    if form == "number":
        return draw.choice(f"{name} number", _NUMBERS)
    dtype, others = draw.dtype, [each for each in dtypes if each in NUMBERS and each in draw.dtypes]
    if is_promotable and draw.flag(f"{name} has another dtype", one_in=5):
        dtype = draw.choice(f"{name} dtype", others)
    if form == "0-d on the CPU":
        # PyTorch reads it as a number, which it may round later than it would a tensor.
        number = draw.tensor(name, (), dtype, values.small_integers, layout="contiguous")
        return replace(number, on_host=True)
    return draw.tensor(name, _FORMS[form](shape), dtype, kind)


def unary_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    return call(draw.tensor("input", shape, values=draw.choice("values", _VALUES), lead=True))


def binary_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _VALUES)
    return call(lead(draw, shape, kind), operand(draw, "other", shape, kind, draw.dtypes))


def promoted(judge: Judge) -> Judge:
    """Operands are rounded to the result's dtype before the arithmetic, as PyTorch does."""

    def judge_promoted(inputs: Inputs) -> Verify:
        (result,) = inputs.native
        if not is_inexact(result):
            return judge(inputs)
        return judge(inputs.mapped(lambda x: x.to(result.dtype) if isinstance(x, Tensor) else x))

    return judge_promoted


def _add_cases(draw: Draw) -> Arguments:
    arguments = binary_cases(draw)
    other = arguments.args[1]
    is_bool = other is True or getattr(other, "dtype", None) is torch.bool
    alphas: tuple[float, ...] = (1, 1, 1, 2, -3, *[0.5] * (draw.dtype.is_floating_point))
    alpha = draw.choice("alpha", (1,) if draw.dtype is torch.bool and is_bool else alphas)
    return arguments if alpha == 1 else call(*arguments.args, alpha=alpha)


def _add_allowance(answer: Answer, input: Any, other: Any, alpha: float = 1) -> Tensor:
    if alpha == 1 and not answer.dtype.is_complex:
        return answer.ulp / 2
    # The product may be fused with the addition, or rounded first as in `input + alpha * other`.
    product = abs(alpha * other) + torch.zeros_like(answer.exact).abs()
    limits = torch.finfo(answer.dtype)
    allowed = answer.ulp + limits.eps * product.nan_to_num(0.0, 0.0)
    overflows = (product > limits.max) & (abs(other) <= limits.max) & (abs(alpha) > 1)
    return allowed.masked_fill(overflows, torch.inf)


def _where_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _VALUES)
    form = draw.choice("condition form", (*["full"] * 3, *_FORMS))
    dtype = draw.choice("condition dtype", (*[torch.bool] * 12, *NUMBERS * draw.extended))
    truths = values.normal if dtype is torch.bool else _zero_or_special
    condition = draw.tensor("condition", _FORMS[form](shape), dtype, truths)
    both = [lead(draw, shape, kind), operand(draw, "other", shape, kind, NUMBERS)]
    return call(condition, *(reversed(both) if draw.flag("swapped", one_in=4) else both))


def _zero_or_special(fill: values.Fill) -> Tensor:
    return values.special(fill).masked_fill(fill.one_in(2), 0)


def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    if condition.dtype is not torch.bool:
        condition = _same_layout(condition != 0, condition)  # The result's strides depend on it.
    return by_bits(lambda a, b: torch.where(condition, a, b), input, other)


def _same_layout(tensor: Tensor, like: Tensor) -> Tensor:
    distinct = tuple(slice(None) if stride else slice(1) for stride in like.stride())
    twin = torch.empty_strided(like.shape, like.stride(), dtype=tensor.dtype, device=like.device)
    twin[distinct] = tensor[distinct]
    return twin


def _vectors(draw: Draw, **sizes: Shape) -> list[Recipe]:
    return [draw.tensor(name, shape, layout="contiguous") for name, shape in sizes.items()]


def _mask(draw: Draw, shape: Shape) -> Recipe:
    return draw.tensor("condition", shape, torch.bool, layout="contiguous")


def _out(draw: Draw, shape: Shape, dtype: torch.dtype, layout: str = "contiguous") -> Recipe:
    return draw.tensor("out", shape, dtype, layout=layout)


def _huge_add(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    row = draw.tensor("other", input.shape[1:], input.dtype, layout="offset")
    return Arguments((input, row), split=(input,))


def _huge_relu(layout: str) -> Callable[[Draw], Arguments]:
    def cases(draw: Draw) -> Arguments:
        input = huge_matrix(draw, "input", layout)
        return Arguments((input,), split=(input,))

    return cases


def _huge_where(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input", "transposed")
    condition = _mask(draw, (HUGE_ROWS, input.shape[1]))
    return Arguments((condition, input, 3), split=(condition, input))


built_in(
    "add",
    reference=torch.add,
    cases=_add_cases,
    dtypes=NUMBERS,
    judge=promoted(within(_add_allowance, "correctly rounded; with alpha, 1 ulp + eps·|product|")),
    out=True,
    errors={
        "shapes": Invalid(
            lambda draw: call(*_vectors(draw, input=(2, 3), other=(4,))),
            RuntimeError,
            names="other",
            mentions="3.*4",
        ),
        "not a number": Invalid(
            lambda draw: call(*_vectors(draw, input=(2,)), "1"), TypeError, names="other"
        ),
        "float alpha for integers": Invalid(
            lambda draw: call(draw.tensor("input", (2,), torch.int32), 1, alpha=0.5),
            RuntimeError,
            names="alpha",
        ),
        "out of a lower kind": Invalid(
            lambda draw: call(*_vectors(draw, input=(2,)), 0.5, out=_out(draw, (2,), torch.int32)),
            RuntimeError,
            names="out",
        ),
        "expanded out": Invalid(
            lambda draw: call(
                *_vectors(draw, input=(3, 2)), 1, out=_out(draw, (3, 2), draw.dtype, "expanded")
            ),
            RuntimeError,
            names="out",
        ),
    },
    huge={"misaligned row": _huge_add},
)

built_in(
    "relu",
    reference=torch.relu,
    cases=unary_cases,
    dtypes=REALS,
    judge=ulps(0),
    out=True,
    errors={
        "complex": Invalid(
            lambda draw: call(draw.tensor("input", (2,), torch.complex64)),
            NotImplementedError,
            names="input",
        ),
        "number": Invalid(lambda draw: call(1.0), TypeError, names="input"),
    },
    huge={"offset": _huge_relu("offset"), "stepped": _huge_relu("stepped")},
)

built_in(
    "where",
    reference=_where,
    peer=torch.where,
    cases=_where_cases,
    dtypes=EVERY_DTYPE,
    out=True,
    errors={
        "shapes": Invalid(
            lambda draw: call(_mask(draw, (2, 3)), *_vectors(draw, input=(4,), other=(2, 3))),
            RuntimeError,
            names="condition",
            mentions="3.*4",
        ),
        "number for condition": Invalid(
            lambda draw: call(True, *_vectors(draw, input=(2,), other=(2,))),
            TypeError,
            names="condition",
        ),
        "out of another dtype": Invalid(
            lambda draw: call(
                _mask(draw, (2,)),
                *_vectors(draw, input=(2,), other=(2,)),
                out=_out(draw, (2,), torch.complex32),
            ),
            RuntimeError,
            names="out",
        ),
    },
    huge={"transposed": _huge_where},
)


def _div_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    mode = draw.choice("rounding_mode", (None, "floor", "trunc"))
    # Rounding a quotient is a step function, so only exact operands give it one right answer.
    kind = values.small_integers if mode else draw.choice("values", _VALUES)
    divisors = _small_divisors if mode or not draw.dtype.is_floating_point else kind
    form = draw.choice("other form", ("full", *_FORMS))
    tensors = lead(draw, shape, kind), draw.tensor("other", _FORMS[form](shape), values=divisors)
    return call(*tensors, rounding_mode=mode) if mode else call(*tensors)


def _tensor_pair(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _VALUES)
    form = draw.choice("other form", ("full", *_FORMS))
    return call(lead(draw, shape, kind), draw.tensor("other", _FORMS[form](shape), values=kind))


def _small_divisors(fill: values.Fill) -> Tensor:
    return fill.among(torch.tensor([1, 2, 3, *[-2, -3] * fill.dtype.is_signed]))


built_in(
    "div", reference=torch.div, cases=_div_cases, dtypes=REALS, judge=promoted(ulps(2)), out=True
)
built_in(
    "maximum", reference=torch.maximum, cases=_tensor_pair, dtypes=REALS, judge=ulps(0), out=True
)
