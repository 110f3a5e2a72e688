"""What the specs of the ops that move or fill elements share."""

from __future__ import annotations

import torch

from conformance import values
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Recipe


def moved(draw: Draw, shape: Shape, name: str = "input", *, lead: bool = True) -> Recipe:
    """A tensor whose elements are only moved, so that NaNs and signed zeros must survive."""
    kind = draw.choice("values", (values.normal, values.special))
    return draw.tensor(name, shape, values=kind, lead=lead)


def plain(draw: Draw, *shape: int, name: str = "input", dtype: torch.dtype | None = None) -> Recipe:
    return draw.tensor(name, shape, dtype, layout="contiguous")


def fill_value(draw: Draw) -> complex:
    """A number that the case's dtype can take, rounded or truncated if need be."""
    dtype = draw.dtype
    numbers: list[complex] = [3, 0, 2.7, True]
    numbers += [-2, -0.0] * dtype.is_signed
    numbers += [-torch.inf, torch.nan] * (dtype.is_floating_point and dtype.itemsize > 1)
    numbers += [0.5 - 2j] * dtype.is_complex
    return draw.choice("value", {repr(number): number for number in numbers})
