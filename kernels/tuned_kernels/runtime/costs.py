"""A model of a kernel's time, by which an op picks its default variant and configuration.

Three things can bound a launch: the time of one block, times the waves of blocks; the instructions
that the busiest multiprocessor issues; and the bytes that memory moves. Each variant counts what a
thread does, and has prices for that, which were fitted to its times on an H200.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from operator import mul
from typing import ClassVar, NamedTuple

from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.variant import Config, P, Variant

_MOST_RESIDENT_BLOCKS = 32


class Steps(NamedTuple):
    """What one thread does, or else the price of each such step."""

    starts: float = 1
    trips: float = 0  # To memory, one after another.
    elements: float = 0  # Weighted by the arithmetic that each takes.
    exchanges: float = 0  # With other threads.
    strays: float = 0  # Accesses that are not next to a neighbouring thread's.


class Work(NamedTuple):
    """A call under one configuration. `registers` is a thread's, and `shared_bytes` a block's."""

    blocks: int
    threads: int
    steps: Steps
    moved_bytes: float
    registers: int = 32
    shared_bytes: int = 0
    later_launches: int = 0

    def resident_blocks(self, card: Card) -> int:
        threads = min(card.multiprocessor_threads, card.registers // self.registers)
        fitting = min(threads // self.threads, card.resident_blocks(self.shared_bytes))
        return max(min(fitting, _MOST_RESIDENT_BLOCKS), 1)


class Prices(NamedTuple):
    """In nanoseconds. A byte's price is for one multiprocessor's share of memory's rate."""

    call: float
    later_launch: float
    byte: float
    latency: Steps
    issue: Steps  # For each thread on a multiprocessor.

    def of(self, work: Work, card: Card) -> float:
        blocks = ceil_div(work.blocks, card.multiprocessors)  # On the busiest.
        waves = max(blocks / work.resident_blocks(card), 1)
        bounds = (
            waves * sum(map(mul, work.steps, self.latency)),
            blocks * work.threads * sum(map(mul, work.steps, self.issue)),
            work.moved_bytes * self.byte / card.multiprocessors,
        )
        # They overlap, but not fully.
        return self.call + work.later_launches * self.later_launch + math.hypot(*bounds)


class Priced(Variant[P]):
    """Its default is its cheapest candidate. It competes with the op's other priced variants."""

    fitted: ClassVar[Prices]

    @abstractmethod
    def work(self, problem: P, config: Config) -> Work: ...

    def prices(self, problem: P, config: Config) -> Prices:
        """A variant that chooses among kernels overrides this, and needs no `fitted`."""
        return self.fitted

    def candidates(self, problem: P) -> Iterable[Config]:
        """Legal configurations. Fewer of them mean quicker plans, and fewer kernels to compile."""
        return self.configs(problem)

    def cheapest(self, problem: P) -> tuple[float, Config]:
        """The estimated nanoseconds, and the configuration."""
        card = problem.card
        if problem.is_empty:
            return 0, next(iter(self.candidates(problem)))
        priced = (
            (self.prices(problem, each).of(self.work(problem, each), card), each)
            for each in self.candidates(problem)
        )
        return min(priced, key=lambda pair: pair[0])

    def default(self, problem: P) -> Config:
        return self.cheapest(problem)[1]
