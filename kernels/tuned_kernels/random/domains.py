"""The values that a distribution's parameters may have.

A number is checked here, at the call. A tensor's elements are checked by `domains.cuh`.
"""

from __future__ import annotations

import math
import struct
from enum import Enum
from functools import cache
from typing import Any

import torch

from tuned_kernels.runtime import dtypes, faults
from tuned_kernels.runtime.arguments import Argument, bounds
from tuned_kernels.runtime.promotion import Encoder


class ValueOutOfRange(ValueError, RuntimeError):
    """A parameter was outside its domain. PyTorch raises one base or the other, by op."""


class Domain(Enum):
    finite = "finite"
    positive = "positive and finite"
    not_negative = "finite and not negative"
    probability = "from 0 to 1"
    count = "a whole number from 0 up"

    def encoder(self, op: str, name: str, dtype: torch.dtype) -> Encoder:
        """Takes a number that stays in the domain when it is rounded to `dtype`."""
        limits = torch.finfo(dtype)
        least_subnormal = limits.tiny * limits.eps
        lowest = {Domain.finite: limits.min, Domain.positive: least_subnormal}.get(self, 0.0)
        highest = 1.0 if self is Domain.probability else limits.max
        is_count = self is Domain.count

        def encode(value: Any) -> float:
            number = float(value)
            if lowest <= number <= highest and not (is_count and number != math.floor(number)):
                return number
            is_range = math.isfinite(number) and highest > 1 and not is_count
            is_range &= number > 0 or self is Domain.finite
            where = f" in {dtypes.name(dtype)}" if is_range else ""
            raise ValueOutOfRange(f"{op}: {name} must be {self.value}{where}, and is {value}")

        return encode

    def fault(self, op: str, subject: str) -> Argument:
        """Where a kernel reports a value of `subject` that is outside the domain."""
        return fault_for(f"{op}: {subject} must be {self.value}, and one is {{}}")


@cache
def fault_for(message: str) -> Argument:
    """The `Bounds` that `checked` reports to. The value takes the place of `{}` in the message."""

    def describe(bits: int, _: int) -> Exception:
        return ValueOutOfRange(message.format(*struct.unpack("d", struct.pack("q", bits))))

    return bounds(faults.fault_id(describe), 0)
