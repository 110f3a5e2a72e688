"""The ways in which PyTorch's elementwise ops get from their operands' dtypes to their result's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from tuned_kernels.runtime.promotion import kind


class Role(Enum):
    """What an operand may be, and what the formula sees of it."""

    VALUE = auto()  # A tensor or a number, promoted with the other values.
    TENSOR = auto()  # A value that must be a tensor.
    LIMITED = auto()  # A value that, if it is a number, is refused where it would overflow.
    CONDITION = auto()  # A tensor of any number dtype, seen as a bool.
    COEFFICIENT = auto()  # A number that takes no part in promotion.

    @property
    def is_value(self) -> bool:
        return self not in (Role.CONDITION, Role.COEFFICIENT)


def unchanged(dtype: torch.dtype) -> torch.dtype:
    return dtype


def at_least_float(dtype: torch.dtype) -> torch.dtype:
    return dtype if kind(dtype) >= 2 else torch.get_default_dtype()


def to_bool(dtype: torch.dtype) -> torch.dtype:
    return torch.bool


@dataclass(frozen=True)
class Rules:
    """An op's rules for dtypes.

    lift: from the values' promoted dtype, the one that they are converted to.
    result: from that, the result's.
    rounds_numbers: a number beside halves is rounded to their dtype, and not just to float32.
    rounds_to_float8: an operand beside float8 is rounded to that, and not just to float32.
    scales: a second operand that is a 0-d CPU tensor counts as a number, on the CPU too.
    casts_out: `out=` may have another dtype than the result, if it is not of a lower kind.
    takes_bools: a value may be a bool.
    """

    lift: Callable[[torch.dtype], torch.dtype] = unchanged
    result: Callable[[torch.dtype], torch.dtype] = unchanged
    rounds_numbers: bool = False
    rounds_to_float8: bool = False
    scales: bool = False
    casts_out: bool = True
    takes_bools: bool = True


ARITHMETIC = Rules()
SAME_DTYPE = Rules(casts_out=False)
FLOATING = Rules(lift=at_least_float)
PREDICATE = Rules(result=to_bool, rounds_numbers=True)
# PyTorch has these for float8, and `enable` must not change their answers.
EQUALITY = replace(PREDICATE, rounds_to_float8=True)
