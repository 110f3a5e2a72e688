"""What an op says about itself: all that planning a call needs to know."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Generic

from tuned_kernels.runtime import sources
from tuned_kernels.runtime.gradient import DeclaredGradient
from tuned_kernels.runtime.operands import Destination, Operand, Out
from tuned_kernels.runtime.variant import P, Variant


class Declaration(ABC, Generic[P]):
    """The base of `Op`, which adds the path that calls take.

    `operands` names the parameters whose data is read at each call: tensors and numbers. `options`
    names those that shape the plan, such as `dim`. A last operand named "*tensors" stands for any
    number of them. `variants` are in order of preference, and the last is the portable one, which
    takes every problem.

    An op is named after its public operation. One that only helps `nonzero` is "nonzero/count".
    """

    is_built_in = True
    casts = False  # It converts its operands to its result's dtype, whichever that is.
    gradient: DeclaredGradient | None = None  # Set by `operation`.
    touches_part = False  # It touches only the places that indices name, however large its source.
    optional: Collection[str] = ()  # The operands that may be None.
    out_name = "out"  # What errors call the caller's tensor that the op writes to.

    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        options: Sequence[str],
        variants: Sequence[Variant[P]],
    ) -> None:
        self.name = name
        self.operation = name.partition("/")[0]  # What errors begin with.
        self.operands = tuple(operands)
        self.options = tuple(options)
        self.variants = {variant.name: variant for variant in variants}

    @abstractmethod
    def prepare(self, operands: Sequence[Operand], options: Sequence[Any], to: Destination) -> P:
        """Validates a call and reduces it to a canonical problem."""

    @abstractmethod
    def run(self, operands: tuple[Any, ...], options: tuple[Any, ...] = (), out: Out = None) -> Any:
        """Runs a call. The result is a tuple if the problem has several outputs. So is `out`."""

    @abstractmethod
    def forget_plans(self) -> None:
        """Makes later calls ask the database again."""

    @abstractmethod
    def is_current(self, op: str, variant: str, source_hash: str) -> bool:
        """Whether a stored row, perhaps a sibling op's, was measured on today's source."""

    @property
    def generated_source(self) -> str:
        """C++ that the op adds to its variants' files."""
        return ""

    def operand_name(self, slot: int) -> str:
        last = len(self.operands) - 1
        if slot >= last and self.operands[last].startswith("*"):
            return f"{self.operands[last][1:]}[{slot - last}]"
        return self.operands[slot]

    def source_hash(self, variant: str) -> str:
        return sources.source_hash(*self.variants[variant].sources, self.generated_source)
