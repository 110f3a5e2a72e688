"""Large real matrices, which blocks hand on to one another by tiles or strips. See `relay.cuh`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, cast

import torch

from tuned_kernels.linalg import diagonal
from tuned_kernels.linalg.failures import Report
from tuned_kernels.linalg.matrices import NONE, Matrices, result
from tuned_kernels.linalg.problem import LinalgProblem, Task
from tuned_kernels.runtime.arguments import Argument, compound, pointer, u32, u64
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.operands import Destination
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant
from tuned_kernels.scan.clear import CLEAR, clear

_SUBSTITUTION, _LU, _QR = (
    Path(__file__).with_name(f"{name}_relay.cu") for name in ("substitution", "lu", "qr")
)
_COUNTER_BYTES = 128
_MOST_TERMS = 4096**3, 2048**3  # At which it was measured to lead, in float32 and in float64.
# As in `substitution_relay.cu`.
_TILE, _PITCH, _TILE_THREADS, _TILE_STATIC_BYTES = 64, 68, 256, 1024
_STORED_DIAGONAL, _UNIT_DIAGONAL, _FACTORING = map(u32, range(3))
# As in `strip.cuh`. A thread holds so many bytes of a strip, and as many of a panel.
_HELD_BYTES, _STRIP_THREADS, _STRIP_STATIC_BYTES = 256, 512, 12 << 10


class _Leg(NamedTuple):
    """One launch. Each matrix has so many `tasks`, and `chains` whose progress is counted."""

    kernel: Kernel
    work: Task
    tasks: int
    chains: int
    blocks: int
    threads: int
    shared_bytes: int
    static_bytes: int

    @property
    def counter_bytes(self) -> int:
        return (1 + self.work.count * self.chains) * _COUNTER_BYTES


class _Course:
    """The launches of a call, and the scratch buffers that follow the one with their counters."""

    def __init__(self, problem: LinalgProblem) -> None:
        self.problem = problem
        self.legs: list[_Leg] = []
        self.kept: list[int] = []

    def keep(self, rows: int, columns: int = 1, dtype: torch.dtype | None = None) -> Matrices:
        """Scratch that lies by columns, for each matrix that is factored."""
        problem = self.problem
        to = Destination(problem.kernel, problem.scratch_slot(1 + len(self.kept)), None)
        shape = *problem.matrix.batch, rows, columns
        tensor = result(to, problem.output, shape, dtype or problem.dtype, by_columns=True)
        self.kept.append(tensor.span_bytes)
        return Matrices.of(tensor)

    def substitute(
        self, report: Report, system: Sequence[Matrices], solving: Argument, config: Config
    ) -> None:
        """`system` is the triangle, the right-hand sides, the order of their rows, and x."""
        problem, x = self.problem, system[-1]
        work = Task(problem.dtype, x.batch, [report, *system, solving], ())
        columns = config["columns"]
        expression = instantiate(_SUBSTITUTION.stem, work.ctype, columns, work.rank)
        kernel = Kernel(_SUBSTITUTION, expression)
        chains = ceil_div(x.columns, columns)
        tasks = chains * ceil_div(x.rows, _TILE)
        blocks = min(tasks * work.count, config["blocks"] * problem.multiprocessors)
        shared_bytes = 3 * _TILE * _PITCH * problem.dtype.itemsize
        self.legs.append(
            _Leg(
                kernel, work, tasks, chains, blocks, _TILE_THREADS, shared_bytes, _TILE_STATIC_BYTES
            )
        )

    def by_strips(
        self,
        source: Path,
        strips: _Strips,
        tasks: int,
        operands: Sequence[Matrices | Report | Argument],
    ) -> None:
        work = Task(self.problem.dtype, self.problem.matrix.batch, operands, ())
        kernel = Kernel(source, instantiate(source.stem, work.ctype, strips.width, work.rank))
        blocks, shared_bytes = tasks * work.count, strips.threads * _HELD_BYTES
        self.legs.append(
            _Leg(kernel, work, tasks, 1, blocks, strips.threads, shared_bytes, _STRIP_STATIC_BYTES)
        )


class _Strips(NamedTuple):
    """`height` is the count of rows that the threads hold."""

    width: int
    threads: int
    height: int

    @classmethod
    def fitting(cls, problem: LinalgProblem, widest: int) -> _Strips:
        """The widest that a block can hold, or else the narrowest."""
        room = (problem.card.shared_bytes - _STRIP_STATIC_BYTES) // _HELD_BYTES
        for width in (widest >> n for n in range(widest.bit_length() - 1)):
            each = _HELD_BYTES // (width * problem.dtype.itemsize)
            threads = round_up(ceil_div(problem.matrix.rows, each), WARP)
            if threads <= min(room, _STRIP_THREADS):
                break
        return cls(width, threads, threads * each)

    def across(self, columns: int) -> int:
        return ceil_div(columns, self.width)


class Relay(Variant[LinalgProblem]):
    name = "relay"
    other_sources: ClassVar[tuple[Path | str, ...]] = (CLEAR,)
    # Of a substitution: its blocks on each multiprocessor, and the width of its tiles.
    space: ClassVar[Mapping[str, tuple[int, ...]]] = {"blocks": (1, 2), "columns": (8, _TILE)}

    @abstractmethod
    def lay(self, course: _Course, config: Config) -> None:
        """Adds the launches and their scratch."""

    def takes(self, problem: LinalgProblem) -> bool:
        tensors = (each.tensor for each in problem.task.operands if isinstance(each, Matrices))
        is_plain = not problem.dtype.is_complex and not any(x and x.is_lazy for x in tensors)
        if not is_plain or problem.lanes or not (problem.matrix.rows and problem.matrix.columns):
            return False
        return all(
            leg.threads <= _STRIP_THREADS
            and leg.tasks * leg.work.count < 2**30
            and problem.card.has_room(leg.shared_bytes, leg.static_bytes)
            for leg in self._course(problem, self.default(problem)).legs
        )

    def is_ahead(self, problem: LinalgProblem) -> bool:
        """Of NVIDIA's libraries. It waits less than they do, and their products are faster."""
        rows, columns = problem.matrix.rows, problem.matrix.columns
        factored = 0 if problem.kernel == "triangular" else min(rows, columns)
        terms = problem.task.count * rows * columns * max(factored, problem.sides, _TILE)
        terms *= ceil_div(rows, 4096)  # A term costs more in a narrower strip.
        is_measured = terms <= _MOST_TERMS[problem.dtype.itemsize > 4]
        return is_measured and problem.card.capability == (9, 0) and self.takes(problem)

    def default(self, problem: LinalgProblem) -> Config:
        """Narrow tiles repeat the reads of the triangle, so they are for few right-hand sides.

        A second block slows the one that a chain waits for, so it is for many chains.
        """
        count = problem.task.count
        most = max(_TILE**2 // ceil_div(problem.side, _TILE), 2 * _TILE) // count
        columns = 8 if 0 < problem.sides <= max(most, 8) else _TILE
        is_busy = 4 * count * ceil_div(problem.sides, columns) >= problem.multiprocessors
        return {"blocks": 2 if is_busy else 1, "columns": columns}

    def scratch(self, problem: LinalgProblem, config: Config) -> list[int]:
        course = self._course(problem, config)
        return [sum(leg.counter_bytes for leg in course.legs), *course.kept]

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        found, slot, used = [], problem.scratch_slot(0), 0
        for leg in self._course(problem, config).legs:
            span, counters = compound("Span", leg.work.shape(), u64(0)), pointer("int", slot, used)
            relay = compound("Relay", span, counters, u32(leg.chains), u32(leg.tasks))
            arguments = [relay, *leg.work.arguments()]
            launch = Launch(leg.kernel, leg.blocks, leg.threads, arguments, leg.shared_bytes)
            found.append(launch._replace(static_bytes=leg.static_bytes))
            used += leg.counter_bytes
        return [clear(pointer("int", slot), used), *found]

    def _course(self, problem: LinalgProblem, config: Config) -> _Course:
        self.lay(course := _Course(problem), config)
        return course


def _operands(problem: LinalgProblem) -> tuple[Report, list[Matrices]]:
    """Those of the crew's kernel, in its order."""
    operands = problem.task.operands
    return cast(Report, operands[0]), [each for each in operands if isinstance(each, Matrices)]


class CholeskyRelay(Relay):
    source = _SUBSTITUTION
    space = {"blocks": (1, 2)}

    def default(self, problem: LinalgProblem) -> Config:
        """Its chains are half as long as a substitution's."""
        chains = problem.task.count * ceil_div(problem.side, _TILE)
        return {"blocks": 2 if 2 * chains >= problem.multiprocessors else 1}

    def lay(self, course: _Course, config: Config) -> None:
        report, (a, factor) = _operands(course.problem)
        system = factor, a.transposed(), NONE, factor.transposed()
        course.substitute(report, system, _FACTORING, {**config, "columns": _TILE})


class TriangularRelay(Relay):
    source = _SUBSTITUTION
    other_sources = (CLEAR, diagonal.DIAGONAL)

    def suits(self, problem: LinalgProblem) -> bool:
        """Many small systems with few sides would leave most of each block idle."""
        is_slight = problem.side <= _TILE and problem.sides <= 8
        return not is_slight or problem.task.count <= 4 * problem.multiprocessors

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        if not diagonal.checks_first(problem):
            return super().launches(problem, config)
        _, *solve = super().launches(diagonal.unchecked(problem), config)
        counters = pointer("int", problem.scratch_slot(0))
        return [diagonal.check(problem, counters, self.scratch(problem, config)[0]), *solve]

    def lay(self, course: _Course, config: Config) -> None:
        report, (a, b, x) = _operands(course.problem)
        is_unit = cast(Argument, course.problem.task.operands[-1]) == u32(True)
        solving = _UNIT_DIAGONAL if is_unit else _STORED_DIAGONAL
        course.substitute(report, (a, b, NONE, x), solving, config)


class LURelay(Relay):
    source = _LU
    other_sources = (CLEAR, _SUBSTITUTION)

    def allows(self, problem: LinalgProblem, config: Config) -> bool:
        return bool(problem.sides) or config == self.default(problem)

    def launches(self, problem: LinalgProblem, config: Config) -> list[Launch]:
        """Only the elimination can fail."""
        clearing, elimination, *solves = super().launches(problem, config)
        return [clearing, elimination._replace(ends_wait=bool(solves)), *solves]

    def lay(self, course: _Course, config: Config) -> None:
        problem = course.problem
        report, (a, b, x, lu, pivots, *determinant) = _operands(problem)
        strips = _Strips.fitting(problem, 64 // problem.dtype.itemsize)
        count, may_swap = min(a.rows, a.columns), problem.task.operands[-1]
        if not lu.tensor:
            lu, pivots = course.keep(a.rows, a.columns), course.keep(count, dtype=torch.int32)
        order = course.keep(a.rows, dtype=torch.int32) if x.tensor else NONE
        panels = course.keep(strips.height * strips.width, strips.across(count))
        places = course.keep(strips.height, dtype=torch.int32)
        operands = report, a, lu, pivots, order, *determinant, panels, places, may_swap
        course.by_strips(_LU, strips, strips.across(a.columns) + strips.across(count), operands)
        if x.tensor:
            silent, turned = report.silenced(), x.upside_down()
            course.substitute(silent, (lu, b, order, x), _UNIT_DIAGONAL, config)
            upper = lu.reversed(), turned, NONE, turned
            course.substitute(silent, upper, _STORED_DIAGONAL, config)


class QRRelay(Relay):
    source = _QR
    space = {}

    def default(self, problem: LinalgProblem) -> Config:
        return {}

    def lay(self, course: _Course, config: Config) -> None:
        _, (a, q, r) = _operands(course.problem)
        strips = _Strips.fitting(course.problem, 8)
        links = strips.across(min(a.rows, a.columns))
        panels = course.keep(strips.height * strips.width, links)
        couplings = course.keep(strips.width**2, links)
        tasks = strips.across(a.columns) + strips.across(q.columns)
        course.by_strips(_QR, strips, tasks, (a, q, r, panels, couplings))


# By the kernel of the crew that does the same work.
RELAYS: dict[str, Relay] = {
    "cholesky": CholeskyRelay(),
    "triangular": TriangularRelay(),
    "lu": LURelay(),
    "qr": QRRelay(),
}
