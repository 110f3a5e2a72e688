"""A validated call: the operands of one kernel, and the working memory that a matrix needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch

from tuned_kernels.linalg.failures import Report
from tuned_kernels.linalg.matrices import Matrices
from tuned_kernels.runtime.arguments import Argument, Indexer, padded_rank
from tuned_kernels.runtime.dtypes import stored_ctype
from tuned_kernels.runtime.layout import Dim, make_dims, merge_neighbours, power_of_two
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import WARP
from tuned_kernels.runtime.variant import Features, Problem
from tuned_kernels.runtime.vendor import vendors_are_allowed
from tuning_db.rows import Setting

# As in `blas.cuh` and `jacobi.cuh`.
PANEL, RUN, MOST_RUNS, MEETING = 32, 512, 128, 32
# Batches of fewer dimensions are padded to so many, and share their kernels.
_LEAST_RANK = 4


class Role(Enum):
    """What the blocked variant does with a piece, of which the shared one keeps nearly all."""

    SCRATCH = auto()
    RESULT = auto()  # It works in the memory of a result instead.
    BLOCKED_ONLY = auto()  # It is scratch that the shared variant does without.
    SHARED = auto()  # Each block has its own, in shared memory.
    WINDOW = auto()  # It is empty, but for the windowed variant, which makes it a shared one.


@dataclass(frozen=True)
class Piece:
    """A matrix of working memory."""

    dtype: torch.dtype
    rows: int
    columns: int = 1
    role: Role = Role.SCRATCH


def result_if(condition: object) -> Role:
    return Role.RESULT if condition else Role.SCRATCH


@dataclass(frozen=True)
class Task:
    """A kernel's work on each matrix of `batch`. Operands and pieces are in the kernel's order.

    `breadth` is the count of elements that one step works on, where that is less than a piece.
    """

    dtype: torch.dtype
    batch: tuple[int, ...]
    operands: Sequence[Matrices | Report | Argument]
    pieces: Sequence[Piece]
    breadth: int = 0

    @property
    def ctype(self) -> str:
        return stored_ctype(self.dtype)

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def elements(self) -> int:
        """Those that can be worked on at once."""
        return self.breadth or max(piece.rows * piece.columns for piece in self.pieces)

    @cached_property
    def _dims(self) -> list[Dim]:
        """The batch, innermost first, with a stride for each operand."""
        strides = (_broadcast(each, self.batch) for each in self.operands)
        dims = merge_neighbours(reversed(make_dims(self.batch, *strides)))
        rank = padded_rank(max(len(dims), _LEAST_RANK))
        return dims + [Dim(1, (0,) * len(self.operands))] * (rank - len(dims))

    @property
    def rank(self) -> int:
        return len(self._dims)

    def shape(self) -> Argument:
        return Indexer(64).shape([dim.size for dim in self._dims])

    def arguments(self) -> list[Argument]:
        return [
            each
            if isinstance(each, Argument)
            else each.argument([dim.strides[number] for dim in self._dims])
            for number, each in enumerate(self.operands)
        ]


def _broadcast(operand: Matrices | Report | Argument, batch: Sequence[int]) -> list[int]:
    own = []
    if not isinstance(operand, Argument):
        sized = zip(operand.batch, operand.batch_strides, strict=True)
        own = [stride if size > 1 else 0 for size, stride in sized]
    return [0] * (len(batch) - len(own)) + own


@dataclass(frozen=True)
class Stages:
    """Tasks that follow one another, and the bytes of each scratch buffer that they pass on."""

    tasks: Sequence[Task]
    kept: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class LinalgProblem(Problem):
    """`matrix` is the one that is factored, and `sides` counts right-hand sides.

    `stages` is what the blocked variant runs, where that is not `task`. `vendor` is torch's
    function of the operands. `before` and `after` are the copies of `widening.py`, each from its
    first tensor to its second.
    """

    kernel: str
    task: Task
    matrix: Matrices
    sides: int = 0
    traits: Mapping[str, Setting] = field(default_factory=dict)
    stages: Stages | None = None
    vendor: Callable[..., Any] | None = None
    before: Sequence[tuple[TensorInfo, TensorInfo]] = ()
    after: Sequence[tuple[TensorInfo, TensorInfo]] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.task.dtype

    @property
    def side(self) -> int:
        return max(self.matrix.rows, self.matrix.columns)

    @property
    def lanes(self) -> int:
        """Those of a group that holds the matrix in registers, or 0 if no group can."""
        return max(power_of_two(self.side), 4) if self.side <= WARP else 0

    @property
    def has_vendor(self) -> bool:
        return bool(self.vendor) and self.side > WARP and vendors_are_allowed()

    def features(self) -> Features:
        matrix = self.matrix
        traits = {**self.traits, "lanes": self.lanes, "vendor": self.has_vendor}
        # Blocks share a matrix only in a small batch, where other configurations win.
        if not self.lanes and self.task.count < 2 * self.multiprocessors:
            traits["few"] = True
        sizes = {"rows": matrix.rows, "columns": matrix.columns, "sides": self.sides}
        sizes["batch"] = self.task.count
        return Features(f"{self.kernel}/1", [self.dtype], traits, sizes)
