"""Specs for `rope` and its fused gradient."""

from __future__ import annotations

from collections.abc import Callable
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
    half, passed, options = (width + 1) // 2, 0, dict[str, Any]()
    if draw.extended and draw.flag("interleaved", one_in=3):
        options["interleaved"] = True
    if draw.extended and draw.flag("partial", one_in=3):
        half = half or 1
        options["rotary_dim"], passed = 2 * half, draw.choice("copied elements", (16, 16, 3, 0))
    kind = draw.choice("values", (values.normal, values.normal, values.some_nan))
    x = draw.tensor(name, (*others, 2 * half + passed), values=kind, lead=True)
    rows = draw.choice(
        "tables",
        {"by position": others[-1:], "full": others, "over heads": [*others[:1], 1, *others[2:]]},
    )[: len(others)]
    shape = (
        *rows,
        half if draw.extended and draw.flag("half-width tables", one_in=3) else 2 * half,
    )
    dtype = torch.float32 if draw.extended and draw.flag("float32 tables", one_in=4) else draw.dtype
    return call(x, draw.tensor("cos", shape, dtype), draw.tensor("sin", shape, dtype), **options)


def _by_halves(x: Tensor, cos: Tensor, sin: Tensor, *, inverse: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    cos, sin = (each if each.shape[-1] > half else torch.cat([each] * 2, -1) for each in (cos, sin))
    first, second = (x * sin if inverse else x).split([half, half], -1)
    turned = torch.cat([second, -first], -1) if inverse else torch.cat([-second, first], -1) * sin
    return x * cos, turned


def _by_neighbours(x: Tensor, cos: Tensor, sin: Tensor, *, inverse: bool) -> tuple[Tensor, Tensor]:
    cos, sin = (t if t.shape[-1] == x.shape[-1] else t.repeat_interleave(2, -1) for t in (cos, sin))
    first, second = ((x * sin if inverse else x)[..., start::2] for start in (0, 1))
    turned = torch.stack([second, -first] if inverse else [-second, first], -1).flatten(-2)
    return x * cos, turned if inverse else turned * sin


def _rotation(name: str, turned: str, *, inverse: bool) -> None:
    def combined(
        combine: Callable[[Tensor, Tensor], Tensor],
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool = False,
        rotary_dim: int | None = None,
    ) -> Tensor:
        """The two terms of each turned element, and then the other elements."""
        terms = _by_neighbours if interleaved else _by_halves
        found = combine(*terms(x[..., :rotary_dim], cos, sin, inverse=inverse))
        return torch.cat([found, x[..., rotary_dim:]], -1) if found.shape != x.shape else found

    def baseline(x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
        return combined(torch.add, x, cos, sin, **options)

    def reference(x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
        is_whole = options.get("rotary_dim") in (None, x.shape[-1])
        result = torch.empty_like(-x) if is_whole else x.new_empty(x.shape)
        return result.copy_(baseline(x, cos, sin, **options))

    def allowance(answer: Answer, *operands: Any, **options: Any) -> Tensor:
        sizes = combined(lambda a, b: a.abs() + b.abs(), *operands, **options).abs()
        allowed = answer.ulp + answer.accumulator.eps * sizes.nan_to_num(0.0)
        allowed[..., options.get("rotary_dim") or allowed.shape[-1] :] = 0
        return allowed

    def shaped(x: tuple[int, ...], table: tuple[int, ...], **options: Any) -> Any:
        return lambda draw: call(*dense(draw, **{turned: x}, cos=table, sin=table), **options)

    built_in(
        name,
        reference=reference,
        cases=lambda draw: _rope_cases(draw, turned),
        judge=within(allowance, "1 ulp + eps·Σ|terms|"),
        errors={
            "odd width": Invalid(shaped((2, 5), (2, 5)), RuntimeError, names=turned, mentions="5"),
            "tables": Invalid(shaped((2, 8), (3, 8)), RuntimeError, names="cos", mentions="3"),
            "rotary_dim": Invalid(
                shaped((2, 8), (2, 5), rotary_dim=10), ValueError, names="rotary_dim"
            ),
        },
        baseline=baseline,
        typical=lambda draw, rows, width: shaped((max(width // 128, 1), rows, 128), (rows, 128))(
            draw
        ),
        light=True,
    )


_rotation("rope", "x", inverse=False)
_rotation("rope_backward", "grad", inverse=True)
