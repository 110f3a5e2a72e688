"""Specs for copies between layouts and dtypes, and for fills."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, huge_by_rows
from conformance.specs.layout.common import fill_value, moved, plain
from tuned_kernels.runtime.dtypes import NUMBERS

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _contiguous_cases(draw: Draw) -> Arguments:
    input = moved(draw, shapes.shape(draw))
    if len(input.shape) in _FORMATS and draw.flag("to channels last"):
        return call(input, memory_format=_FORMATS[len(input.shape)])
    return call(input)


built_in(
    "contiguous",
    reference=lambda input, **options: input.contiguous(**options),
    has_baseline=True,
    cases=_contiguous_cases,
    dtypes=EVERY_DTYPE,
    light=True,
    errors={
        "format of another rank": Invalid(
            lambda draw: call(plain(draw, 2, 3), memory_format=torch.channels_last),
            RuntimeError,
            names="memory_format",
        ),
        "number": Invalid(lambda draw: call(1.0), TypeError, names="x"),
    },
    huge={"transposed": huge_by_rows(layout="transposed")},
)


def _copy_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    layout = "contiguous" if draw.layout == "expanded" else draw.layout
    dst = draw.tensor("dst", shape, layout=layout)
    forms = {"full": shape, "row": shape[-1:], "column": (*shape[:-1], 1)[: len(shape)], "0-d": ()}
    shape = forms[draw.choice("src form", ("full", "full", *forms))]
    if draw.dtype in NUMBERS and draw.flag("src has another dtype", one_in=3):
        # A negative float has no defined value as an unsigned integer.
        kind = values.normal if draw.dtype.is_signed else values.spike
        src = draw.tensor("src", shape, draw.choice("src dtype", NUMBERS), kind)
    else:
        src = moved(draw, shape, "src", lead=False)
        src = replace(src, on_host=not shape and draw.dtype in NUMBERS and draw.flag("on the CPU"))
    return Arguments((dst, src), mutates=dst)


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


built_in(
    "copy_",
    reference=lambda dst, src, non_blocking=False: _blank(dst).copy_(src),
    baseline=Tensor.copy_,
    cases=_copy_cases,
    dtypes=EVERY_DTYPE,
    light=True,
    errors={
        "shapes": Invalid(
            lambda draw: call(plain(draw, 3, name="dst"), plain(draw, 2, 3, name="src")),
            RuntimeError,
            names="src",
        ),
        "expanded dst": Invalid(
            lambda draw: call(
                plain(draw, 3, name="dst").expanded([2]), plain(draw, 2, 3, name="src")
            ),
            RuntimeError,
            names="dst",
        ),
    },
)


def _fill_cases(draw: Draw) -> Arguments:
    input = draw.tensor("input", shapes.shape(draw), lead=True)
    value: Any = fill_value(draw)
    takes_tensor = draw.dtype in NUMBERS and (draw.extended or draw.layout != "expanded")
    if takes_tensor and draw.flag("value is a tensor", one_in=4):
        value = replace(plain(draw, name="value"), on_host=draw.flag("on the CPU"))
    return Arguments((input, value), mutates=input)


built_in(
    "fill_",
    reference=lambda input, value: _blank(input).fill_(value),
    baseline=Tensor.fill_,
    cases=_fill_cases,
    dtypes=EVERY_DTYPE,
    light=True,
    errors={
        "vector for value": Invalid(
            lambda draw: call(plain(draw, 3), plain(draw, 1, name="value")),
            RuntimeError,
            names="value",
        ),
        "overflow": Invalid(
            lambda draw: call(plain(draw, 3, dtype=torch.int8), 300), RuntimeError, names="value"
        ),
    },
)
