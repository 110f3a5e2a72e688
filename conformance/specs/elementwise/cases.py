"""What the specs of elementwise ops share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, Inputs, Judge, Verify, is_inexact
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid
from conformance.specs.common import dense
from conformance.values import Values
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.dtypes import NUMBERS

VALUES = (values.normal, values.special)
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
_INTEGERS = {"3": 3, "-2": -2}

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
    shape, kind = shapes.shape(draw), draw.choice("values", (*VALUES, scattered))
    return draw.tensor(name, shape, values=kind, lead=True)


def unary_cases(draw: Draw) -> Arguments:
    return call(unary_input(draw))


def binary_cases(
    draw: Draw, numbers: Mapping[str, float] = ANY_NUMBER, kinds: Sequence[Values] = VALUES
) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", kinds)
    return call(lead(draw, shape, kind), operand(draw, "other", shape, kind, draw.dtypes, numbers))


def mismatched(*names: str) -> Invalid:
    """Operands of which the last does not broadcast with the others."""
    sizes: dict[str, Shape] = {**dict.fromkeys(names, (2, 3)), names[-1]: (4,)}
    return Invalid(
        lambda draw: call(*dense(draw, **sizes)),
        RuntimeError,
        names=names[-1],
        mentions="3.*4|4.*3",
    )


def unsupported(dtype: torch.dtype, *names: str, raises: Errors = NO_KERNEL) -> Invalid:
    """Operands of a dtype for which the op is not defined."""
    sizes: dict[str, Shape] = dict.fromkeys(names, (2,))
    return Invalid(lambda draw: call(*dense(draw, dtype, **sizes)), raises, names=names[0])


NOT_A_TENSOR = Invalid(lambda draw: call(1.0), TypeError, names="input")


def function_error(answer: Answer, count: float) -> Tensor:
    """`count` ulp for a library function. Halves are computed in float32, so they get one."""
    return answer.ulp * (count if answer.dtype.itemsize > 2 else 1)


def rounding_error(answer: Answer) -> Tensor:
    """Half an ulp of the result, after one rounding in the type that it is computed in."""
    if answer.dtype.itemsize > 2:
        return answer.ulp / 2
    return answer.ulp * (0.5 + answer.accumulator.eps / torch.finfo(answer.dtype).eps)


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


def result_like(*operands: Any) -> Tensor:
    """An empty result of one elementwise op on any number of operands, by PyTorch's own rules."""
    dtype = compat.elementwise_dtypes()(*operands, type_promotion_kind=compat.default_promotion())[
        1
    ]
    tensors = [each for each in operands if isinstance(each, Tensor)]
    device = max(tensors, key=lambda tensor: tensor.is_cuda).device
    expanded = torch.broadcast_tensors(*(each.to(device) for each in tensors))
    strides = compat.elementwise_strides()(*expanded)
    return torch.empty_strided(expanded[0].shape, strides, dtype=dtype, device=device)


def operands_cases(names: str | tuple[str, ...], draw: Draw) -> Arguments:
    """A tensor, and other operands of any form.

    Only ours mix dtypes: a kernel that promotes one step at a time rounds more, and is not wrong.
    """
    dtypes, numbers = (draw.dtypes, ANY_NUMBER) if draw.extended else ([draw.dtype], _INTEGERS)
    shape, kind = shapes.shape(draw), draw.choice("values", (*VALUES, scattered))
    first = lead(draw, shape, kind, names[0])
    return call(first, *(operand(draw, name, shape, kind, dtypes, numbers) for name in names[1:]))
