"""What the specs of pointwise ops share, and the two that check their skeleton in full."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, Inputs, Judge, Verify, is_inexact, within
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, by_bits, huge_matrix
from conformance.values import Values
from tuned_kernels.runtime.dtypes import NUMBERS

_VALUES = (values.normal, values.special)
# How an operand's shape relates to the result's.
FORMS: dict[str, Callable[[Shape], Shape]] = {
    "full": lambda shape: shape,
    "row": lambda shape: shape[-1:],
    "column": lambda shape: (*shape[-2:-1], 1)[2 - min(len(shape), 2) :],
    "first dimension": lambda shape: (*shape[:1], *(1 for _ in shape[1:])),
    "all but the second": lambda shape: shapes.resized(shape, 1, 1) if len(shape) > 1 else shape,
    "0-d": lambda shape: (),
}
# Each is exact in every float type, so it does not matter when a kernel rounds it.
ANY_NUMBER = {"3": 3, "-2": -2, "0.5": 0.5, "-0.0": -0.0, "True": True, "-inf": -torch.inf}

Errors = tuple[type[Exception], ...]
# PyTorch raises one or the other for a dtype that an op lacks, depending on the op and the version.
NO_KERNEL: Errors = (RuntimeError, NotImplementedError)


def lead(draw: Draw, shape: Shape, kind: Values, name: str = "input") -> Recipe:
    form = draw.choice(f"{name} form", (*["full"] * 8, "column", "row"))
    return draw.tensor(name, FORMS[form](shape), values=kind, lead=True)


def operand(
    draw: Draw,
    name: str,
    shape: Shape,
    kind: Values,
    dtypes: Sequence[torch.dtype],
    numbers: Mapping[str, float] = ANY_NUMBER,
) -> Recipe | complex:
    """A tensor that broadcasts to `shape`, perhaps of another of `dtypes`, or one of `numbers`."""
    is_promotable = draw.dtype in NUMBERS
    scalars = ("number", "0-d on the CPU") if is_promotable and numbers else ()
    form = draw.choice(f"{name} form", (*["full"] * 4, *FORMS, *scalars))
    if form == "number":
        return draw.choice(f"{name} number", numbers)
    dtype, others = draw.dtype, [each for each in dtypes if each in NUMBERS and each in draw.dtypes]
    if is_promotable and draw.flag(f"{name} has another dtype", one_in=5):
        if draw.dtype is torch.float16 and (form == "0-d on the CPU" or not FORMS[form](shape)):
            # The result would be complex32, which no op of ours has.
            others = [each for each in others if not each.is_complex]
        dtype = draw.choice(f"{name} dtype", others)
    if form == "0-d on the CPU":
        # PyTorch reads it as a number, which it may round later than it would a tensor.
        number = draw.tensor(name, (), dtype, values.small_integers, layout="contiguous")
        return replace(number, on_host=True)
    if dtype != draw.dtype and not FORMS[form](shape):
        kind = values.small_integers  # On the CPU, PyTorch reads this one as a number too.
    return draw.tensor(name, FORMS[form](shape), dtype, kind)


def scattered(fill: values.Fill) -> Tensor:
    """Magnitudes from a millionth to a thousand, which cross the ranges of an approximation."""
    if not fill.dtype.is_floating_point:
        return values.normal(fill)
    return fill.gaussian() * 2.0 ** fill.integers(-20, 10).float()


def unary_input(draw: Draw, name: str = "input") -> Recipe:
    shape, kind = shapes.shape(draw), draw.choice("values", (*_VALUES, scattered))
    return draw.tensor(name, shape, values=kind, lead=True)


def unary_cases(draw: Draw) -> Arguments:
    return call(unary_input(draw))


def binary_cases(
    draw: Draw, numbers: Mapping[str, float] = ANY_NUMBER, kinds: Sequence[Values] = _VALUES
) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", kinds)
    return call(lead(draw, shape, kind), operand(draw, "other", shape, kind, draw.dtypes, numbers))


def vectors(draw: Draw, dtype: torch.dtype | None = None, **sizes: Shape) -> list[Recipe]:
    return [draw.tensor(name, shape, dtype, layout="contiguous") for name, shape in sizes.items()]


def mismatched(*names: str) -> Invalid:
    """Operands of which the last does not broadcast with the others."""
    sizes: dict[str, Shape] = {**dict.fromkeys(names, (2, 3)), names[-1]: (4,)}
    return Invalid(
        lambda draw: call(*vectors(draw, None, **sizes)),
        RuntimeError,
        names=names[-1],
        mentions="3.*4|4.*3",
    )


def unsupported(dtype: torch.dtype, *names: str, raises: Errors = NO_KERNEL) -> Invalid:
    """Operands of a dtype for which the op is not defined."""
    sizes: dict[str, Shape] = dict.fromkeys(names, (2,))
    return Invalid(lambda draw: call(*vectors(draw, dtype, **sizes)), raises, names=names[0])


NOT_A_TENSOR = Invalid(lambda draw: call(1.0), TypeError, names="input")


def function_error(answer: Answer, count: float) -> Tensor:
    """`count` ulp for a library function. Halves are computed in float32, so they get one."""
    return answer.ulp * (count if answer.dtype.itemsize > 2 else 1)


def rounding_error(answer: Answer, count: float = 1) -> Tensor:
    """Half an ulp of the result, after `count` roundings in the type that it is computed in."""
    if answer.dtype.itemsize > 2:
        return answer.ulp * count / 2
    return answer.ulp * (0.5 + count * answer.accumulator.eps / torch.finfo(answer.dtype).eps)


def must_stay_in_range(answer: Answer) -> bool:
    """Our ops' steps never leave the range. A reference in double precision cannot show that of
    double precision, so `tests/ops/elementwise/test_elementwise_ranges.py` does."""
    return answer.inputs.strict and answer.dtype.to_real() is not torch.float64


def is_not_finite(answer: Answer, *operands: Any) -> Tensor:
    found = torch.zeros_like(answer.exact, dtype=torch.bool)
    for operand in operands:
        found = found | (operand - operand != 0)
    return found


def is_extreme(answer: Answer, *operands: Any) -> Tensor:
    """Where a product of two parts of complex operands may overflow or lose its last bits."""
    if must_stay_in_range(answer):
        return is_not_finite(answer, *operands)
    limits, extreme = answer.accumulator, torch.zeros_like(answer.exact, dtype=torch.bool)
    for operand in operands:
        size = abs(operand)
        extreme = extreme | (size != size) | (size > limits.max**0.5 / 2)
        extreme = extreme | (size != 0) & (size < limits.tiny**0.5)
    return extreme


def promoted(judge: Judge, *, numbers_too: bool = False) -> Judge:
    """Tensors are rounded to the result's dtype before the arithmetic, as PyTorch does.

    Numbers are rounded to the type that it is done in, or with `numbers_too` as tensors are.
    """

    def judge_promoted(inputs: Inputs) -> Verify:
        (result,) = inputs.native
        if not is_inexact(result):
            return judge(inputs)
        part = result.dtype.to_real()
        part = part if numbers_too else torch.promote_types(part, torch.float32)

        def rounded(leaf: object) -> object:
            if isinstance(leaf, complex):
                return complex(_nearest(leaf.real, part), _nearest(leaf.imag, part))
            if isinstance(leaf, float):
                return _nearest(leaf, part)
            return leaf.to(result.dtype) if isinstance(leaf, Tensor) else leaf

        return judge(inputs.mapped(rounded))

    return judge_promoted


def _nearest(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64).to(dtype).item()


def _add_cases(draw: Draw) -> Arguments:
    arguments = binary_cases(draw)
    other = arguments.args[1]
    is_bool = other is True or getattr(other, "dtype", None) is torch.bool
    alphas: tuple[float, ...] = (1, 1, 1, 2, -3, *[0.5] * (draw.dtype.is_floating_point))
    alpha = draw.choice("alpha", (1,) if draw.dtype is torch.bool and is_bool else alphas)
    return arguments if alpha == 1 else call(*arguments.args, alpha=alpha)


SUM_RULE = "correctly rounded; with alpha, 1 ulp + eps·|product|"


def sum_allowance(answer: Answer, input: Any, other: Any, alpha: float = 1) -> Tensor:
    if alpha == 1 and not answer.dtype.is_complex:
        return answer.ulp / 2
    # The product may be fused with the addition, or rounded first as in `input + alpha * other`.
    product = abs(alpha * other) + torch.zeros_like(answer.exact).abs()
    limits = torch.finfo(answer.dtype)
    allowed = answer.ulp + limits.eps * product.nan_to_num(0.0, 0.0)
    overflows = (product > limits.max) & (abs(other) <= limits.max) & (abs(alpha) > 1)
    if must_stay_in_range(answer):
        overflows = overflows & is_not_finite(answer, input)
    return allowed.masked_fill(overflows, torch.inf)


def _where_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _VALUES)
    form = draw.choice("condition form", (*["full"] * 3, *FORMS))
    dtype = draw.choice("condition dtype", (*[torch.bool] * 12, *NUMBERS * draw.extended))
    truths = values.normal if dtype is torch.bool else _zero_or_special
    condition = draw.tensor("condition", FORMS[form](shape), dtype, truths)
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


def _mask(draw: Draw, shape: Shape) -> Recipe:
    return draw.tensor("condition", shape, torch.bool, layout="contiguous")


def _out(draw: Draw, shape: Shape, dtype: torch.dtype, layout: str = "contiguous") -> Recipe:
    return draw.tensor("out", shape, dtype, layout=layout)


def _huge_add(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    row = draw.tensor("other", input.shape[1:], input.dtype, layout="offset")
    return Arguments((input, row), split=(input,))


def _huge_where(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input", "transposed")
    condition = _mask(draw, (HUGE_ROWS, input.shape[1]))
    return Arguments((condition, input, 3), split=(condition, input))


built_in(
    "add",
    reference=torch.add,
    cases=_add_cases,
    dtypes=NUMBERS,
    judge=promoted(within(sum_allowance, SUM_RULE)),
    out=True,
    errors={
        "shapes": mismatched("input", "other"),
        "not a number": Invalid(
            lambda draw: call(*vectors(draw, input=(2,)), "1"), TypeError, names="other"
        ),
        "float alpha for integers": Invalid(
            lambda draw: call(draw.tensor("input", (2,), torch.int32), 1, alpha=0.5),
            RuntimeError,
            names="alpha",
        ),
        "out of a lower kind": Invalid(
            lambda draw: call(*vectors(draw, input=(2,)), 0.5, out=_out(draw, (2,), torch.int32)),
            RuntimeError,
            names="out",
        ),
        "expanded out": Invalid(
            lambda draw: call(
                *vectors(draw, input=(3, 2)), 1, out=_out(draw, (3, 2), draw.dtype, "expanded")
            ),
            RuntimeError,
            names="out",
        ),
    },
    huge={"misaligned row": _huge_add},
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
            lambda draw: call(_mask(draw, (2, 3)), *vectors(draw, input=(4,), other=(2, 3))),
            RuntimeError,
            names="condition",
            mentions="3.*4",
        ),
        "number for condition": Invalid(
            lambda draw: call(True, *vectors(draw, input=(2,), other=(2,))),
            TypeError,
            names="condition",
        ),
        "out of another dtype": Invalid(
            lambda draw: call(
                _mask(draw, (2,)),
                *vectors(draw, input=(2,), other=(2,)),
                out=_out(draw, (2,), torch.complex32),
            ),
            RuntimeError,
            names="out",
        ),
    },
    huge={"transposed": _huge_where},
)
