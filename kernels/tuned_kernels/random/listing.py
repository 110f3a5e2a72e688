"""The declaration of an op that lists a fixed stream of values in a new, contiguous tensor."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuned_kernels.random.problem import BUSY_THREADS, THREADS, rounds_for
from tuned_kernels.runtime.arguments import Argument, pointer, slot_value, u32, u64
from tuned_kernels.runtime.dtypes import stored_ctype
from tuned_kernels.runtime.layout import ceil_div, dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    check_result_dtype,
    check_size,
)
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.sources import Kernel, Launch
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant


@dataclass(frozen=True, kw_only=True)
class ListingProblem(Problem):
    key_prefix: str
    operands: Sequence[Operand]
    form: str | None = None

    @property
    def ctype(self) -> str:
        return stored_ctype(self.output.dtype)

    def features(self) -> Features:
        traits: dict[str, str | int] = {"form": self.form} if self.form else {}
        return Features(
            self.key_prefix, [self.output.dtype], traits, {"elements": self.output.numel}
        )

    def number(self, slot: int, size_bytes: int, alignment: int = 8) -> Argument:
        """An operand that is a number, as so many bytes, lowest first."""
        return Argument("", ((f"{size_bytes}s", slot_value(slot)),), alignment)


class Lister(Variant[ListingProblem]):
    """Its kernel takes the output, a count, the `rounds` of each thread, and `arguments`."""

    space = {"threads": THREADS, "rounds": (1, 4, 16, 64)}
    busy_threads = BUSY_THREADS  # Fewer are better where a thread is dear to start.

    @abstractmethod
    def expression(self, problem: ListingProblem) -> str: ...

    @abstractmethod
    def arguments(self, problem: ListingProblem) -> list[Argument]: ...

    def count(self, problem: ListingProblem) -> int:
        return problem.output.numel

    def threads_needed(self, problem: ListingProblem, rounds: int) -> int:
        return ceil_div(self.count(problem), rounds)

    def default(self, problem: ListingProblem) -> Config:
        choices = [int(each) for each in self.space["rounds"]]
        rounds = rounds_for(problem, self.threads_needed(problem, 1), choices, self.busy_threads)
        return {"threads": 128, "rounds": rounds}

    def launches(self, problem: ListingProblem, config: Config) -> list[Launch]:
        threads, rounds = config["threads"], config["rounds"]
        arguments = [pointer("void", problem.output.slot), u64(self.count(problem)), u32(rounds)]
        blocks = ceil_div(self.threads_needed(problem, rounds), threads)
        kernel = Kernel(self.source, self.expression(problem))
        return [Launch(kernel, blocks, threads, arguments + self.arguments(problem))]


class Listing(Op[ListingProblem]):
    """Its operands are tables, and numbers of up to 256 bits. The caller has checked them."""

    def __init__(
        self, name: str, operands: Sequence[str], lister: Lister, dtypes: tuple[torch.dtype, ...]
    ) -> None:
        options = ("size", "dtype", "device", "form")
        super().__init__(f"random.{name}", operands=operands, options=options, variants=(lister,))
        self._dtypes = dtypes

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> ListingProblem:
        size, dtype, device, *form = options
        check_size(self.name, size)
        check_result_dtype(self.name, dtype, self._dtypes)
        return ListingProblem(
            output=to.describe(size, dense_strides(size), dtype, device),
            encoders={each.slot: _as_bytes for each in operands if isinstance(each, ScalarInfo)},
            key_prefix=f"{self.name}/1",
            operands=operands,
            form=form[0] if form else None,
        )


def _as_bytes(number: int) -> bytes:
    return number.to_bytes(32, "little")


def bounded(op: str, name: str, value: Any, bits: int) -> int:
    """An integer that fits in so many unsigned bits."""
    number = int(integer(op, name, value))
    if number < 0 or number >> bits:
        raise ValueError(f"{op}: {name} must be from 0 to 2**{bits} - 1, and is {number}")
    return number
