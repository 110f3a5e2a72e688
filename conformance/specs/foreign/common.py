"""What the specs of other people's kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.draw import Draw
from conformance.inference.signature import DEFAULT_DTYPES
from conformance.oracles.measured import measured
from conformance.spec import ForeignSpec, built_in
from conformance.values import Values

foreign = partial(built_in, kind=ForeignSpec, dtypes=DEFAULT_DTYPES, judge=measured)
FINITE_VALUES = (
    *(values.normal, values.normal, values.small_integers, values.ones, values.spike),
    *(values.off_centre, values.tiny, values.steep, values.zero_rows),
)


def at_least_single(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def size_up_to(draw: Draw, name: str, options: Sequence[int], most: int, least: int = 1) -> int:
    fitting = [size for size in options if size <= most] or [least]
    return draw.size(name, fitting, least=least, most=max(most, least))


def values_by_name(
    draw: Draw, names: Sequence[str], kinds: Sequence[Values] = FINITE_VALUES
) -> dict[str, Values]:
    """One of the tensors gets hard values."""
    kind, hard = draw.choice("values", kinds), draw.choice("argument with those values", names)
    return {name: kind if name == hard else values.normal for name in names}


def options(draw: Draw, **choices: Sequence[Any]) -> dict[str, Any]:
    """Keyword arguments. The first choice of each is its default, which is not passed."""
    drawn = {name: draw.choice(name, each) for name, each in choices.items()}
    return {name: each for name, each in drawn.items() if each != choices[name][0]}
