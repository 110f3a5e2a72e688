"""The spec for `bincount`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, sum_error, within
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import RANGE_VALUES, SUM_VALUES
from tuned_kernels.runtime.dtypes import FLOATS, INTEGERS

# Around a digit of a radix sort, and around what shared memory holds of each type of sum.
_BINS = (10, 1, 2, 256, 257, 1000, 4096, 4097, 8192, 8193, 20_000, 70_000)
_WEIGHT_DTYPES = (torch.float32, torch.float32, *FLOATS, torch.int64, torch.int8, torch.bool)


def _cases(draw: Draw) -> Arguments:
    shape, bins = shapes.shape(draw, ranks=(1,)), draw.size("bins", _BINS, most=10**6)
    spread = draw.choice("spread", values.INDEX_SPREADS)
    is_unsigned = draw.extended and draw.dtype is torch.int32 and draw.flag("uint32", one_in=3)
    dtype = torch.uint32 if is_unsigned else draw.dtype
    arguments = [draw.tensor("input", shape, dtype, values.below(bins, spread), lead=True)]
    if draw.flag("weighted"):
        dtype = draw.choice("weights dtype", _WEIGHT_DTYPES)
        kinds = SUM_VALUES if dtype.is_floating_point else (values.normal, values.ones)
        ours = RANGE_VALUES if draw.extended and dtype.itemsize <= 4 else ()
        kind = draw.choice("weights", (*kinds, *ours))
        arguments.append(draw.tensor("weights", shape, dtype, kind))
    minlength = draw.choice("minlength", (0, 0, 0, 5, 300, 9000))
    return call(*arguments, **({"minlength": minlength} if minlength else {}))


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    return torch.bincount(
        input.long() if input.dtype is torch.uint32 else input, weights, minlength
    )


def _allowance(answer: Answer, input: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    """Weights may be added one by one, and where they are alike their errors need not cancel."""
    steps = torch.finfo(torch.float64) if answer.inputs.strict else answer.accumulator
    return sum_error(answer, _bincount(input, None, minlength).double(), steps)


def _vector(draw: Draw, *numbers: int, dtype: torch.dtype = torch.int64) -> Recipe:
    return draw.tensor("input", (300,), dtype, values.listed(*numbers), layout="contiguous")


def _weights(draw: Draw, length: int) -> Recipe:
    return draw.tensor("weights", (length,), torch.float32, values.spike, layout="contiguous")


def _huge(*, weighted: bool) -> Callable[[Draw], Arguments]:
    def case(draw: Draw) -> Arguments:
        length = 2**31 + 4099
        input = draw.tensor("input", (length,), torch.uint8, values.below(200), layout="contiguous")
        weights = draw.tensor("weights", (), torch.float64, values.ones, layout="contiguous")
        return call(input, weights.expanded([length])) if weighted else call(input)

    return case


def _fill(**arguments: Any) -> dict[str, values.Values]:
    return {"input": values.below(arguments.get("minlength") or 256)}


built_in(
    "bincount",
    reference=_bincount,
    baseline=torch.bincount,
    cases=_cases,
    dtypes=INTEGERS,
    judge=within(_allowance, "1 ulp + n·eps·Σ|terms|, and exact on small integers"),
    repeats=False,
    fill=_fill,
    errors={
        "negative input": Invalid(
            lambda draw: call(_vector(draw, *[3] * 299, -1, dtype=torch.int32)),
            RuntimeError,
            names="input",
            mentions="negative",
        ),
        "float input": Invalid(
            lambda draw: call(_vector(draw, 1, dtype=torch.float32)),
            NotImplementedError,
            names="input",
        ),
        "matrix for input": Invalid(
            lambda draw: call(_vector(draw, 1).expanded([2])), RuntimeError, names="input"
        ),
        "too few weights": Invalid(
            lambda draw: call(_vector(draw, 1), _weights(draw, 299)), RuntimeError, names="weights"
        ),
        "negative minlength": Invalid(
            lambda draw: call(_vector(draw, 1), minlength=-1), RuntimeError, names="minlength"
        ),
    },
    huge={"counts": _huge(weighted=False), "sums": _huge(weighted=True)},
)
