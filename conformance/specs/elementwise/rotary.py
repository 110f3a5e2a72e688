"""Specs for `rope` and its fused gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import dense


def _rope_cases(draw: Draw, name: str = "x") -> Arguments:
    *others, width = shapes.shape(draw, (4, 4, 2, 3, 1))
    half = (width + 1) // 2
    kind = draw.choice("values", (values.normal, values.normal, values.some_nan))
    x = draw.tensor(name, (*others, 2 * half), values=kind, lead=True)
    rows = draw.choice(
        "tables",
        {"by position": others[-1:], "full": others, "over heads": [*others[:1], 1, *others[2:]]},
    )[: len(others)]
    shape = (
        *rows,
        half if draw.extended and draw.flag("half-width tables", one_in=3) else 2 * half,
    )
    dtype = torch.float32 if draw.extended and draw.flag("float32 tables", one_in=4) else draw.dtype
    return call(x, draw.tensor("cos", shape, dtype), draw.tensor("sin", shape, dtype))


def _terms(x: Tensor, cos: Tensor, sin: Tensor, *, inverse: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    cos, sin = (each if each.shape[-1] > half else torch.cat([each] * 2, -1) for each in (cos, sin))
    first, second = (x * sin if inverse else x).split([half, half], -1)
    turned = torch.cat([second, -first], -1) if inverse else torch.cat([-second, first], -1) * sin
    return x * cos, turned


def _rotation(name: str, turned: str, *, inverse: bool) -> None:
    def baseline(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.add(*_terms(x, cos, sin, inverse=inverse))

    def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.empty_like(-x).copy_(baseline(x, cos, sin))

    def allowance(answer: Answer, *operands: Tensor) -> Tensor:
        straight, crossed = _terms(*operands, inverse=inverse)
        return answer.ulp + answer.accumulator.eps * (straight.abs() + crossed.abs()).nan_to_num(
            0.0
        )

    def shaped(x: tuple[int, ...], table: tuple[int, ...]) -> Any:
        return lambda draw: call(*dense(draw, **{turned: x}, cos=table, sin=table))

    built_in(
        name,
        reference=reference,
        cases=lambda draw: _rope_cases(draw, turned),
        judge=within(allowance, "1 ulp + eps·Σ|terms|"),
        errors={
            "odd width": Invalid(shaped((2, 5), (2, 5)), RuntimeError, names=turned, mentions="5"),
            "tables": Invalid(shaped((2, 8), (3, 8)), RuntimeError, names="cos", mentions="3"),
        },
        baseline=baseline,
        typical=lambda draw, rows, width: shaped((max(width // 128, 1), rows, 128), (rows, 128))(
            draw
        ),
        light=True,
    )


_rotation("rope", "x", inverse=False)
_rotation("rope_backward", "grad", inverse=True)
