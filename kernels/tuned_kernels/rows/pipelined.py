"""The variant of the norms' gradients for many dense rows. See `pipelined.cu`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from tuned_kernels.reduce.team import Team
from tuned_kernels.rows.column_totals import WithParameters
from tuned_kernels.rows.problem import DIFFERENTIATE, GradientInputs, RowProblem
from tuned_kernels.rows.variants import words_in_one_wave
from tuned_kernels.runtime.arguments import Indexer, pointer
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_THREADS, _MORE_THREADS, _VALUES = 512, 640, 16  # The last is `THREAD_VALUES`.
_STATIC_BYTES = 2 * 16 * _MORE_THREADS // WARP  # A `Crew`'s.
_FULL_STAGE_BYTES = 28 << 10  # Two such stages keep an H200's memory busy.
_LEAST_ROWS = 16  # Fewer cost only their launch, which another kernel would not change.


def _queued(problem: RowProblem) -> list[TensorInfo]:
    return list(filter(None, GradientInputs(*problem.read)._replace(weight=None)))


def _span(problem: RowProblem) -> int:
    skew = problem.pack - 1 if problem.is_ragged else 0
    return Team(max(ceil_div(skew + problem.rows.width, _VALUES), problem.least_lanes)).span


def _lie_in_packs(problem: RowProblem) -> bool:
    rows, tensors = problem.rows, (problem.anchor, *_queued(problem))
    if not problem.is_ragged:
        return 1 < problem.pack <= rows.pack(*tensors)
    return all(problem.is_packed(each) and problem.is_dense(each) for each in tensors)


def _column_bytes(problem: RowProblem) -> int:
    return sum(each.dtype.itemsize for each in _queued(problem))


class Pipelined(Variant[RowProblem]):
    """Each thread has its part of the next `stages` rows on the way."""

    name = "pipelined"
    source = Path(__file__).with_name("pipelined.cu")
    other_sources = (DIFFERENTIATE,)
    space = {"stages": (1, 2, 3), "threads": (_THREADS, _MORE_THREADS)}

    def takes(self, problem: RowProblem) -> bool:
        rows = problem.rows
        return (
            isinstance(problem, WithParameters)
            and problem.computed is torch.float32
            and rows.count >= _LEAST_ROWS
            and len(rows.along) == 1
            and _lie_in_packs(problem)
            and _span(problem) <= _THREADS
            and self.allows(problem, {"stages": 1, "threads": _THREADS})
        )

    def suits(self, problem: RowProblem) -> bool:
        """Ragged rows are slow to start, as the weights and the tensor's ends are read singly."""
        return not (problem.is_ragged and words_in_one_wave(problem) == 1)

    def allows(self, problem: RowProblem, config: Config) -> bool:
        return problem.card.has_room(self._shared_bytes(problem, config), _STATIC_BYTES)

    def default(self, problem: RowProblem) -> Config:
        """More in flight than hides the latency measured slower.

        More threads pay only if they make a second crew, which computes while the first waits.
        With float32 or ragged rows they would spill registers.
        """
        has_second_crew = _THREADS < 2 * _span(problem) <= _MORE_THREADS
        is_lean = problem.anchor.dtype.itemsize == 2 and not problem.is_ragged
        fits = is_lean and self.allows(problem, {"stages": 2, "threads": _MORE_THREADS})
        threads = _MORE_THREADS if has_second_crew and fits else _THREADS
        used = self._grid(problem, threads)[1] * problem.rows.width * _column_bytes(problem)
        most = 3 if used < _FULL_STAGE_BYTES else 2
        configs = ({"stages": n, "threads": threads} for n in range(most, 0, -1))
        return next(each for each in configs if self.allows(problem, each))

    def scratch(self, problem: RowProblem, config: Config) -> Sequence[int]:
        assert isinstance(problem, WithParameters)
        blocks, _ = self._grid(problem, config["threads"])
        return [blocks * problem.set_size * problem.computed.itemsize]

    def launches(self, problem: RowProblem, config: Config) -> list[Launch]:
        assert isinstance(problem, WithParameters)
        shapes, tensors = problem.rows.shapes(), problem.tensor_arguments()
        parameters = problem.formula, problem.pack, problem.is_ragged, *map(config.get, self.space)
        name = instantiate("differentiate_in_stages", *parameters, *shapes, *tensors)
        (blocks, crews), span = self._grid(problem, config["threads"]), _span(problem)
        partials = pointer("float", problem.scratch_slot(0))
        rows = Launch(
            Kernel(self.source, name, problem.preamble),
            blocks,
            crews * span,
            [Indexer(32).divisor(span), *shapes, problem.settings, partials, *tensors],
            self._shared_bytes(problem, config),
            is_dependent=True,
            static_bytes=_STATIC_BYTES,
        )
        return [rows, problem.totalling(blocks)]

    @staticmethod
    def _grid(problem: RowProblem, threads: int) -> tuple[int, int]:
        """The blocks, and the crews in each, which fill whole warps."""
        count, span = problem.rows.count, _span(problem)
        in_a_warp = max(WARP // span, 1)
        wanted = ceil_div(count, problem.multiprocessors * in_a_warp) * in_a_warp
        crews = min(wanted, threads // span)
        step = problem.pack // math.gcd(problem.pack, crews) if problem.is_ragged else 1
        resident = max(problem.multiprocessors // step, 1) * step
        return min(ceil_div(count, crews), resident), crews

    @staticmethod
    def _shared_bytes(problem: RowProblem, config: Config) -> int:
        """At the end, the crews' totals take the place of the queues."""
        assert isinstance(problem, WithParameters)
        totals = len(problem.totals) * problem.computed.itemsize
        queues = config["stages"] * _column_bytes(problem)
        return int(config["threads"] * _VALUES * max(queues, totals))
