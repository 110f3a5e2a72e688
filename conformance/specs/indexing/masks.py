"""Specs for ops whose result has a row for each element that a mask selects."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, by_bits, huge_matrix
from conformance.values import Fill
from tuned_kernels.runtime.dtypes import FLOAT8, WIDE_UNSIGNED


def half_zeros(fill: Fill) -> Tensor:
    return values.normal(fill) * fill.one_in(2) if fill.is_inexact else fill.integers(0, 2)


def mostly_zeros(fill: Fill) -> Tensor:
    return fill.one_in(300)


def zeros(fill: Fill) -> Tensor:
    return fill.integers(0, 1)


def long_runs(fill: Fill) -> Tensor:
    """Some blocks find nothing, and others nothing else."""
    return (fill.columns() < fill.integers(0, fill.width + 1, per_row=True)) ^ fill.one_in(
        2, per_row=True
    )


_DENSITIES = (half_zeros, half_zeros, mostly_zeros, long_runs, values.spike, values.ones, zeros)


def _nonzero_cases(draw: Draw) -> Arguments:
    kind = draw.choice("values", (*_DENSITIES, *[values.special] * 3))
    input = draw.tensor("input", shapes.shape(draw), values=kind, lead=True)
    if draw.flag("as_tuple", one_in=3):
        return Arguments((input,), {"as_tuple": True}, takes_out=False)
    return call(input)


def _nonzero(input: Tensor, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    if input.dtype in (*FLOAT8, *WIDE_UNSIGNED):
        input = input.double()
    return input.nonzero(as_tuple=True) if as_tuple else input.nonzero()


def _with_float64_out(*arguments: object, draw: Draw) -> Arguments:
    return call(*arguments, out=draw.tensor("out", (0,), torch.float64, layout="contiguous"))


built_in(
    "nonzero",
    reference=_nonzero,
    baseline=torch.nonzero,
    cases=_nonzero_cases,
    dtypes=EVERY_DTYPE,
    out=True,
    light=True,
    fill=lambda **arguments: {"input": half_zeros},
    errors={
        "float out": Invalid(
            lambda draw: _with_float64_out(draw.tensor("input", (3, 4), lead=True), draw=draw),
            RuntimeError,
            names="out",
        )
    },
    huge={"input": lambda draw: call(replace(huge_matrix(draw, "input"), values=mostly_zeros))},
)


def _masked_select_cases(draw: Draw) -> Arguments:
    shape = input_shape = mask_shape = shapes.shape(draw)
    if shape:
        narrowed = {"rows": shape[-1:], "columns": (*shape[:-1], 1), "everything": ()}
        repeated = draw.choice("broadcast", (*["neither"] * 3, "mask", "mask", "input"))
        if repeated == "mask":
            mask_shape = draw.choice("broadcast over", narrowed)
        elif repeated == "input":
            input_shape = draw.choice("broadcast over", narrowed)
    kind = draw.choice("values", (values.normal, values.special))
    input = draw.tensor("input", input_shape, values=kind, lead=True)
    return call(input, draw.tensor("mask", mask_shape, torch.bool, draw.choice("mask", _DENSITIES)))


def _with_mask(draw: Draw, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[object, object]:
    input = draw.tensor("input", (3, 4), torch.float32, lead=True)
    return input, draw.tensor("mask", shape, dtype, half_zeros, layout="contiguous")


def _huge_selection(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    return call(input, replace(input, name="mask", dtype=torch.bool, values=mostly_zeros))


built_in(
    "masked_select",
    reference=lambda input, mask: by_bits(lambda source: source.masked_select(mask), input),
    baseline=torch.masked_select,
    cases=_masked_select_cases,
    dtypes=EVERY_DTYPE,
    out=True,
    light=True,
    errors={
        "uint8 mask": Invalid(
            lambda draw: call(*_with_mask(draw, (3, 4), torch.uint8)), RuntimeError, names="mask"
        ),
        "shapes": Invalid(
            lambda draw: call(*_with_mask(draw, (5,), torch.bool)),
            RuntimeError,
            names="mask",
            mentions="5",
        ),
        "out of another dtype": Invalid(
            lambda draw: _with_float64_out(*_with_mask(draw, (3, 4), torch.bool), draw=draw),
            RuntimeError,
            names="out",
        ),
    },
    huge={"input": _huge_selection},
)
