"""Who takes a matrix: a few lanes, a block, a crew of blocks, or cuSOLVER."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from tuned_kernels.linalg import diagonal
from tuned_kernels.linalg.problem import MEETING, LinalgProblem, Piece, Role, Stages, Task
from tuned_kernels.linalg.relays import Relay
from tuned_kernels.runtime.arguments import Argument, compound, pointer, u32, u64
from tuned_kernels.runtime.layout import ceil_div, power_of_two, power_of_two_within, round_up
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Delegate, Variant
from tuned_kernels.runtime.vendor import Vendor, with_strides
from tuned_kernels.scan.clear import CLEAR, clear

_MOST_BLOCKS = 2**30  # In one launch.
_STATIC_SHARED_BYTES = 2048  # At most, in any kernel of a crew.
_RESIDENT_THREADS = 512  # Of a crew's kernel on one multiprocessor, at 128 registers each.
_QUEUE_BYTES = 16
_IN_SHARED, _IN_SCRATCH, _IN_RESULT = range(3)  # `Piece::Place` in `crew.cuh`.
_NULL = u64(0)
WINDOWS = (16, 32, 48, 64)  # The sides that `windows.cuh` can work with.


class _OfKernel(Variant[LinalgProblem]):
    """Each op has its own instance, for the file that holds the template of the same name."""

    def __init__(self, kernel: str) -> None:
        self.source = Path(__file__).with_name(f"{kernel}.cu")  # type: ignore[misc]

    def _kernel(self, *parameters: object) -> Kernel:
        return Kernel(self.source, instantiate(self.source.stem, *parameters))


def _spans(task: Task, most: int) -> Iterator[tuple[Argument, int]]:
    """The `Span` of each launch, and its count of matrices."""
    for first in range(0, task.count, most):
        yield compound("Span", task.shape(), u64(first)), min(most, task.count - first)


class Registers(_OfKernel):
    """`lines` gives a group's shared memory: so many for each of its lanes, and so many more."""

    name = "registers"
    space = {"threads": (32, 64, 128, 256)}

    def __init__(self, kernel: str, lines: tuple[int, int] = (0, 0)) -> None:
        super().__init__(f"{kernel}_registers")
        self._lines = lines

    def takes(self, problem: LinalgProblem) -> bool:
        has_elements = problem.matrix.rows and problem.matrix.columns
        return bool(problem.lanes and has_elements) and problem.dtype in (
            torch.float32,
            torch.float64,
        )

    def suits(self, problem: LinalgProblem) -> bool:
        """A group takes its right-hand sides a few at a time, so many need a batch to be fast."""
        return problem.sides <= 8 * problem.lanes * ceil_div(problem.task.count, 512)

    def allows(self, problem: LinalgProblem, config: Config) -> bool:
        return self._shared_bytes(problem, config) <= problem.card.shared_bytes

    def default(self, problem: LinalgProblem) -> Config:
        return {"threads": 64}

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        task, threads = problem.task, config["threads"]
        kernel = self._kernel(task.ctype, problem.lanes, task.rank)
        groups, shared_bytes = threads // problem.lanes, self._shared_bytes(problem, config)
        return [
            Launch(
                kernel, ceil_div(count, groups), threads, [span, *task.arguments()], shared_bytes
            )
            for span, count in _spans(task, _MOST_BLOCKS * groups)
        ]

    def _shared_bytes(self, problem: LinalgProblem, config: Config) -> int:
        """As `Group::lines` lays it out."""
        (each, more), lanes = self._lines, problem.lanes
        size = (each * lanes + more) * lanes * problem.dtype.itemsize
        return config["threads"] // lanes * (size + 16) if size else 0


class TriangularRegisters(Registers):
    other_sources = (diagonal.DIAGONAL,)

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        if not diagonal.checks_first(problem):
            return super().launches(problem, config)
        return [diagonal.check(problem), *super().launches(diagonal.unchecked(problem), config)]


class Tridiagonal(_OfKernel):
    name = "tridiagonal"
    space = {"threads": (32, 64, 128, 256)}

    def __init__(self) -> None:
        super().__init__(self.name)

    def takes(self, problem: LinalgProblem) -> bool:
        return bool(problem.traits["tridiagonal"]) and problem.task.count * problem.sides < 2**31

    def suits(self, problem: LinalgProblem) -> bool:
        """Each right-hand side repeats the elimination, in scratch of its own."""
        return problem.sides <= 8

    def default(self, problem: LinalgProblem) -> Config:
        return {"threads": 32}

    def scratch(self, problem: LinalgProblem, config: Config) -> list[int]:
        return [3 * problem.output.numel * problem.dtype.itemsize]

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        task, threads = problem.task, config["threads"]
        ((span, count),), (*operands, _) = _spans(task, task.count), task.arguments()
        arguments = [span, *operands, pointer(task.ctype, problem.scratch_slot(0))]
        blocks = ceil_div(count * problem.sides, threads)
        return [Launch(self._kernel(task.ctype, task.rank), blocks, threads, arguments)]


class _Memory(NamedTuple):
    pieces: list[Argument]
    shared_bytes: int
    scratch_bytes: int  # For one matrix.


def _place(pieces: Sequence[Piece], *, is_blocked: bool) -> _Memory:
    used, placed = [0, 0, 0], []
    for piece in pieces:
        place, columns = _IN_SHARED, piece.columns
        if is_blocked and piece.role is not Role.SHARED:
            place = _IN_RESULT if piece.role is Role.RESULT else _IN_SCRATCH
        elif piece.role is Role.BLOCKED_ONLY:
            columns = 0
        # An odd pitch spreads a row over the banks of shared memory.
        pitch = piece.rows | (place == _IN_SHARED)
        fields = map(u32, (place, piece.rows, columns, pitch))
        placed.append(compound("Piece", *fields, u64(used[place])))
        used[place] += round_up(pitch * columns * piece.dtype.itemsize, 16)
    return _Memory(placed, used[_IN_SHARED], used[_IN_SCRATCH])


class _Crewed(_OfKernel):
    def _launches(
        self,
        task: Task,
        memory: _Memory,
        threads: int,
        blocks: int = 1,
        queues: Argument = _NULL,
        scratch: Argument = _NULL,
    ) -> Iterator[Launch]:
        kernel = self._kernel(task.ctype, task.rank)
        for span, count in _spans(task, _MOST_BLOCKS // blocks):
            site = compound("Site", span, queues, scratch, u64(memory.scratch_bytes), u32(blocks))
            arguments = [site, *task.arguments(), *memory.pieces]
            yield Launch(
                kernel,
                count * blocks,
                threads,
                arguments,
                memory.shared_bytes,
                static_bytes=_STATIC_SHARED_BYTES,
            )


def _threads_for(problem: LinalgProblem, most: int, shared_bytes: int = 0) -> int:
    """The fewest that fill the GPU, as many small blocks wait less at barriers than a large one."""
    fitting = problem.card.shared_bytes // (shared_bytes + _STATIC_SHARED_BYTES)
    resident = min(ceil_div(problem.task.count, problem.multiprocessors), fitting)
    wanted = min(_RESIDENT_THREADS // max(resident, 1), problem.task.elements // 8, most)
    return max(power_of_two(wanted), WARP)


def _meetings(problem: LinalgProblem) -> int:
    """Those of a round of Jacobi's iteration, each of which is the work of one block."""
    is_iterated = problem.kernel in ("eigh", "svd")
    return ceil_div(problem.matrix.columns, MEETING) if is_iterated else 0


class Shared(_Crewed):
    name = "shared"
    space = {"threads": (32, 64, 128, 256, 512)}

    def takes(self, problem: LinalgProblem) -> bool:
        return problem.card.has_room(self._bytes(problem), _STATIC_SHARED_BYTES)

    def suits(self, problem: LinalgProblem) -> bool:
        """Reflectors and rotations are work enough for a crew, if multiprocessors are to spare."""
        if _meetings(problem) > 1:
            return False
        is_heavy = problem.kernel in ("qr", "eigh", "svd") and problem.task.elements >= 64 * 64
        return not is_heavy or 2 * problem.task.count > problem.multiprocessors

    def default(self, problem: LinalgProblem) -> Config:
        return {"threads": _threads_for(problem, 512, self._bytes(problem))}

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        memory = _place(problem.task.pieces, is_blocked=False)
        return list(self._launches(problem.task, memory, config["threads"]))

    def _bytes(self, problem: LinalgProblem) -> int:
        return _place(problem.task.pieces, is_blocked=False).shared_bytes


class Blocked(_Crewed):
    """Its last scratch buffer holds the crews' queues, and then each matrix's pieces."""

    name = "blocked"
    other_sources: ClassVar[tuple[Path | str, ...]] = (CLEAR,)
    space: ClassVar[Mapping[str, tuple[int, ...]]] = {"threads": (32, 64, 128, 256, 512)}

    def default(self, problem: LinalgProblem) -> Config:
        """All the meetings of a round should run at once."""
        if (meetings := _meetings(problem)) > 1 and not problem.is_empty:
            each = problem.multiprocessors * _RESIDENT_THREADS // (problem.task.count * meetings)
            return {"threads": power_of_two_within(min(max(each, 64), 512))}
        return {"threads": _threads_for(problem, 256)}

    def scratch(self, problem: LinalgProblem, config: Config) -> list[int]:
        stages = self._stages(problem)
        sizes = (
            task.count * _place(task.pieces, is_blocked=True).scratch_bytes
            + self._queue_bytes(problem, task, config)
            for task in stages.tasks
        )
        return [*stages.kept, max(_QUEUE_BYTES, *sizes)]

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        stages, found = self._stages(problem), []
        slot = problem.scratch_slot(len(stages.kept))
        for task in stages.tasks:
            queues, memory = _NULL, _place(task.pieces, is_blocked=True)
            if queue_bytes := self._queue_bytes(problem, task, config):
                queues = pointer("Queue", slot)
                found.append(clear(queues, queue_bytes))
            blocks, scratch = (
                self._blocks(problem, task, config),
                pointer("char", slot, queue_bytes),
            )
            found += self._launches(task, memory, config["threads"], blocks, queues, scratch)
        return found

    def _stages(self, problem: LinalgProblem) -> Stages:
        return problem.stages or Stages([problem.task])

    def _blocks(self, problem: LinalgProblem, task: Task, config: Config) -> int:
        """A matrix gets its share of the GPU, if it has a tile for each of those blocks."""
        resident = problem.multiprocessors * _RESIDENT_THREADS // config["threads"]
        return max(min(resident // task.count, ceil_div(task.elements, 1024)), 1)

    def _queue_bytes(self, problem: LinalgProblem, task: Task, config: Config) -> int:
        return task.count * _QUEUE_BYTES * (self._blocks(problem, task, config) > 1)


class Windowed(Blocked):
    """One block at a time iterates on a window of the diagonal, in shared memory."""

    name = "windowed"
    space = {**Blocked.space, "window": WINDOWS}

    def allows(self, problem: LinalgProblem, config: Config) -> bool:
        memory = _place(self._fitted(problem, config).task.pieces, is_blocked=True)
        return problem.card.has_room(memory.shared_bytes, _STATIC_SHARED_BYTES)

    def default(self, problem: LinalgProblem) -> Config:
        """A wider window holds more bulges, and needs fewer rounds."""
        configs = [{**Blocked.default(self, problem), "window": side} for side in WINDOWS]
        return [each for each in configs if self.allows(problem, each)][-1]

    def scratch(self, problem: LinalgProblem, config: Config) -> list[int]:
        return super().scratch(self._fitted(problem, config), config)

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        return super().launches(self._fitted(problem, config), config)

    def _fitted(self, problem: LinalgProblem, config: Config) -> LinalgProblem:
        """With its windows, and with the breadth that gives each strip of a round a block."""
        side, task, n = config["window"], problem.task, problem.side
        window = Piece(task.dtype, side, side, Role.SHARED)
        pieces = [window if each.role is Role.WINDOW else each for each in task.pieces]
        return replace(problem, task=replace(task, pieces=pieces, breadth=n * min(2 * n, 256)))


class ByVendor(Vendor[LinalgProblem]):
    waits = True

    def __init__(self, relay: Relay | None) -> None:
        self._relay = relay

    def takes(self, problem: LinalgProblem) -> bool:
        return problem.has_vendor

    def suits(self, problem: LinalgProblem) -> bool:
        """We win where the matrices are many and of middling size, as cuSOLVER takes them in turn.

        It has a batched form only for Cholesky's factorisation, as cuBLAS has for triangles.
        """
        if self._relay and self._relay.is_ahead(problem):
            return False
        side, count = problem.side, problem.task.count
        if problem.kernel in ("cholesky", "triangular"):
            return side > 64 or count <= 2
        if problem.kernel in ("eigh", "svd"):
            # It is as fast in either precision, and has a slower way for small matrices.
            is_single = problem.dtype.to_real() is torch.float32
            share = 1.5 ** (is_single + (problem.kernel == "svd"))
            most = 3 * side / (64 * share)
            return side > 320 or count <= (most if side > 128 else math.ceil(most / 2))
        return side > 256 or count <= max(side // 64, 1)

    def delegate(self, problem: LinalgProblem) -> Delegate:
        function, outputs = problem.vendor, problem.outputs
        assert function

        def call(operands: tuple[Any, ...], out: Any) -> Any:
            found = function(*operands)
            if not problem.others:
                return with_strides(found, problem.output.strides)
            return tuple(with_strides(x, y.strides) for x, y in zip(found, outputs, strict=True))

        return call
