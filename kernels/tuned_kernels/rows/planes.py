"""Batch and group norms in canonical form, and their launches. See `planes.cuh`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from tuned_kernels.reduce.team import Team
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import (
    ABSENT,
    Argument,
    Indexer,
    compound,
    f64,
    pointer,
    slot_value,
    u64,
)
from tuned_kernels.runtime.layout import (
    Dim,
    ceil_div,
    make_dims,
    power_of_two,
    power_of_two_within,
    round_up,
)
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuning_db.rows import Setting

CHANNELS = Path(__file__).with_name("channels.cu")
_THREADS = 256  # Twice as many, `SWEEP_THREADS`, if a block has a multiprocessor to itself.
# For a thread, so that its fixed costs are shared; and for one of so many that they fill the GPU.
_LEAST_PACKS, _AMPLE_PACKS = 4, 16
_WIDEST_PACK = 8  # The statistics of 16 planes of float8 would not fit in the registers.
_WIDEST_SPREAD = 16  # The packs across the planes that one block takes.
_LONE_SPREAD = 8  # Those of a block that has a multiprocessor to itself: a line of memory.
_MOST_PARTIALS = 10  # `PARTIALS_IN_FLIGHT`: for a thread of a sweep that begins with a small step.
_PLANE_FIELDS, _MOMENTS, _SUMS = 6, 3, 2  # The numbers in a `Plane`, a `Moments` and a `Pair`.
_WIDE = Indexer(64)


def _vector(tensor: TensorInfo | None) -> Argument:
    return ABSENT if tensor is None else _WIDE.tensor(tensor, tensor.strides)


def _address(tensor: TensorInfo) -> Argument:
    return pointer(dtypes.stored_ctype(tensor.dtype), tensor.slot)


class _Step(NamedTuple):
    """What combines the partials, in `teams` that each read up to so many `partials`."""

    argument: Argument
    teams: int
    partials: int


@dataclass(frozen=True, kw_only=True)
class PlanesProblem(Problem):
    """With `groups`, each sample has statistics of its own, and otherwise each channel has.

    If they are `frozen`, `spread` is a running variance. Otherwise it is a standard deviation.
    """

    input: TensorInfo
    mean: TensorInfo
    spread: TensorInfo
    weight: TensorInfo | None
    bias: TensorInfo | None
    groups: int | None
    frozen: bool
    eps: float
    activation: str | None
    computed: torch.dtype

    @property
    @abstractmethod
    def swept(self) -> Sequence[TensorInfo | None]:
        """The tensors of the input's shape."""

    @abstractmethod
    def scratch(self, team: Team) -> Sequence[int]: ...

    @abstractmethod
    def launches(self, team: Team, words: int) -> list[Launch]: ...

    @cached_property
    def rows(self) -> Rows:
        """A row is a plane."""
        tensors, shape = list(filter(None, self.swept)), self.input.shape
        along = [*([] if self.groups else [0]), *range(2, len(shape))]
        samples, channels, *_ = make_dims(shape, *(each.strides for each in tensors))
        single = Dim(1, (0,) * len(tensors))
        across = (channels, samples if self.groups else single)
        rows = Rows.of(tensors, along, in_order=False)
        return replace(rows, across=tuple(single if x.size == 1 else x for x in across))

    @cached_property
    def pack(self) -> int:
        rows = self.rows.transposed() if self.rows.is_outer else self.rows
        return min(rows.pack(*rows.tensors), _WIDEST_PACK)

    @property
    def planes_in_a_pack(self) -> int:
        return self.pack if self.rows.is_outer else 1

    @property
    def per_group(self) -> int:
        return self.input.shape[1] // self.groups if self.groups else 1

    def features(self) -> Features:
        traits: dict[str, Setting] = {
            "form": " ".join(each.name if each else "-" for each in self.swept),
            "activation": self.activation or "none",
            "frozen": self.frozen,
            "outer": self.rows.is_outer,
            "pack": self.pack,
        }
        sizes = {"planes": self.rows.count, "width": self.rows.width}
        return Features("planes/1", [self.input.dtype, self.output.dtype], traits, sizes)

    def team(self, blocks_per_multiprocessor: int) -> Team:
        count = self.rows.count // self.planes_in_a_pack
        width = self.rows.width * self.planes_in_a_pack // self.pack
        packs = _LEAST_PACKS
        if self.rows.is_outer:
            is_lone = blocks_per_multiprocessor == 1
            threads, neighbours = _THREADS << is_lone, self.input.shape[1] // self.pack
            wanted = min(power_of_two(neighbours), _LONE_SPREAD if is_lone else _WIDEST_SPREAD)
            wanted = max(wanted, threads // power_of_two(width))
            spread = min(wanted, power_of_two(count), _WIDEST_SPREAD)
            while spread > 8 and 3 * round_up(count, spread) > 4 * count:
                spread //= 2  # Over a quarter of the threads would have no plane.
            team = Team(threads // spread, spread)
        else:
            even_share = count * width // (2 * _THREADS * self.multiprocessors)
            packs = power_of_two_within(min(max(even_share, packs), _AMPLE_PACKS))
            lanes = power_of_two(max(ceil_div(width, packs), min(width, 8)))
            team = Team(min(lanes, _THREADS), threads=_THREADS)
        filling = blocks_per_multiprocessor * self.multiprocessors // max(team.grid(count), 1)
        useful = ceil_div(width, team.lanes * packs)
        return replace(team, blocks=max(min(filling, useful), 1))

    def _grouping(self, team: Team) -> Argument:
        rows, divisors = self.rows, map(_WIDE.divisor, (self.input.shape[1], self.per_group))
        counts = u64(rows.count), u64(team.blocks if rows.width else 0)
        numbers = f64(rows.width * self.per_group), f64(self.eps)
        return compound("Grouping", *divisors, *counts, *numbers)

    @property
    def _parameters(self) -> Argument:
        vectors = list(map(_vector, (self.mean, self.spread, self.weight, self.bias)))
        return compound(instantiate("Parameters", self.frozen, *vectors), *vectors)

    def _buffer(self, offset_bytes: int = 0) -> Argument:
        return pointer("void", self.scratch_slot(0), offset_bytes)

    def _partial_bytes(self, team: Team, numbers: int) -> int:
        """Room for so many `numbers` of each block and plane."""
        return numbers * self.rows.count * team.blocks * self.computed.itemsize

    def _measuring(self, team: Team, words: int, moments: Argument) -> list[Launch]:
        return self._sweep("Measure", team, words, [moments], read=[self.input])

    def _concluding(self, team: Team, moments: Argument, running: Argument = ABSENT) -> _Step:
        rows, statistics = self.rows, map(_address, (self.mean, self.spread))
        given = [*rows.shapes(), rows.argument(self.input), running]
        name = instantiate("Conclude", dtypes.stored_ctype(self.computed), *given)
        argument = compound(name, moments, *statistics, *given)
        return _Step(argument, self.mean.numel, self.per_group * team.blocks)

    def _alone(self, step: _Step, team: Team) -> Launch:
        kernel = Kernel(CHANNELS, instantiate("combine_planes", step.argument))
        # After an overflow, a team reads its whole group again.
        lanes = max(step.partials, self.per_group * self.rows.width // 64, 1)
        own = Team(min(lanes, WARP), threads=64)
        arguments = [self._grouping(team), step.argument]
        return own.launch(kernel, step.teams, 0, arguments)._replace(is_dependent=True)

    def has_few_partials(self, team: Team) -> bool:
        """Whether each block can combine those of its own planes for less than a launch costs."""
        planes = team.block_threads // team.span * team.spread * self.planes_in_a_pack
        lanes = min(team.block_threads // planes, WARP)
        return not self.groups and team.blocks <= _MOST_PARTIALS * lanes

    def _with(self, name: str, activation: str | None, result: TensorInfo) -> str:
        is_rough = result.dtype.itemsize == 2 and self.computed is torch.float32
        kind = f"Activated::{activation or 'none'}"
        return instantiate(name, instantiate("Activation", kind, is_rough))

    def _sweep(
        self,
        name: str,
        team: Team,
        words: int,
        first: Sequence[Argument],
        *,
        read: Sequence[TensorInfo | None],
        written: Sequence[TensorInfo | None] = (),
        after: _Step | None = None,
    ) -> list[Launch]:
        """A thread has up to `words` loads in flight. An empty input is not swept."""
        rows, planes, size = self.rows, self.planes_in_a_pack, self.computed.itemsize
        before, step = [], ABSENT
        if after and self.input.numel and self.has_few_partials(team):
            step = after.argument
        elif after:
            before.append(self._alone(after, team))
        if not self.input.numel:
            return before
        across, along = ([dim.size for dim in dims] for dims in (rows.across, rows.along))
        (across if rows.is_outer else along)[0] //= self.pack
        shapes = [rows.indexer.shape(across), rows.indexer.shape(along)]
        items = words // len(list(filter(None, read)))
        computed = dtypes.stored_ctype(self.computed)
        packing = instantiate("Packing", computed, self.pack, planes > 1, items)
        given = [step, *first, *map(rows.argument, (*read, *written))]
        kernel = Kernel(CHANNELS, instantiate("sweep_planes", name, packing, *shapes, *given))
        arguments = [*shapes, self._grouping(team), *given]
        launch = team.launch(kernel, rows.count // planes, (1 + 2 * planes) * size, arguments)
        static_bytes = _PLANE_FIELDS * planes * (WARP + 1) * size
        return [*before, launch._replace(static_bytes=static_bytes, is_dependent=True)]


@dataclass(frozen=True, kw_only=True)
class Normalising(PlanesProblem):
    """Unless they are frozen, the statistics are among the outputs.

    `running` is empty, or has the running mean and variance, and then the places of their new
    values. The momentum is then the problem's one number.
    """

    residual: TensorInfo | None
    running: Sequence[TensorInfo]

    @property
    def swept(self) -> Sequence[TensorInfo | None]:
        return self.input, self.residual, self.output

    def scratch(self, team: Team) -> Sequence[int]:
        return [] if self.frozen else [self._partial_bytes(team, _MOMENTS)]

    def launches(self, team: Team, words: int) -> list[Launch]:
        name, read = self._with("Normalise", self.activation, self.output), self.swept[:2]
        first = [] if self.frozen else self._measuring(team, words, self._buffer())
        step = None if self.frozen else self._concluding(team, self._buffer(), self._running)
        return first + self._sweep(
            name, team, words, [self._parameters], read=read, written=[self.output], after=step
        )

    @property
    def _running(self) -> Argument:
        if not self.running:
            return ABSENT
        (slot,), vectors = self.encoders, list(map(_vector, self.running))
        momentum = Argument("double", (("d", slot_value(slot)),))
        return compound(instantiate("Running", *vectors), momentum, *vectors)


@dataclass(frozen=True, kw_only=True)
class Differentiating(PlanesProblem):
    """`others` are the gradients of the weight, of the bias, and with `saved` of the residual.

    If it `measures` the statistics, they are the second and third scratch buffers.
    """

    grad: TensorInfo
    saved: TensorInfo | None
    measures: bool

    @property
    def of_residual(self) -> TensorInfo | None:
        return self.others[2] if self.saved else None

    @property
    def swept(self) -> Sequence[TensorInfo | None]:
        return self.input, self.grad, self.saved, self.of_residual, self.output

    def scratch(self, team: Team) -> Sequence[int]:
        statistic = self.mean.numel * self.computed.itemsize
        sums = self._partial_bytes(team, _SUMS) + _SUMS * statistic
        if not self.measures:
            return [sums]
        return [sums + self._partial_bytes(team, _MOMENTS), statistic, statistic]

    def launches(self, team: Team, words: int) -> list[Launch]:
        # One block may leave its sums while another still reads the moments.
        start = self._partial_bytes(team, _SUMS)
        end = start + _SUMS * self.mean.numel * self.computed.itemsize
        partials, means, moments = map(self._buffer, (0, start, end))
        measures = self.measures and self.mean.numel
        launches = self._measuring(team, words, moments) if measures else []
        launches += self._sweep(
            self._with("Total", self.activation, self.grad),
            team,
            words,
            [self._parameters, partials],
            read=(self.input, self.grad, self.saved),
            written=(self.of_residual, self.output if self.frozen else None),
            after=self._concluding(team, moments) if measures else None,
        )
        gathering = self._gathering(team, means)
        if self.frozen:
            return [*launches, self._alone(gathering, team)]
        return launches + self._sweep(
            self._with("Differentiate", None if self.saved else self.activation, self.grad),
            team,
            words,
            [self._parameters, means],
            read=(self.input, self.of_residual or self.grad),
            written=[self.output],
            after=gathering,
        )

    def _gathering(self, team: Team, means: Argument) -> _Step:
        channels, indexer, weight = self.input.shape[1], self.rows.indexer, _vector(self.weight)
        computed, *totals = (
            dtypes.stored_ctype(each)
            for each in (self.computed, *(x.dtype for x in self.others[:2]))
        )
        name = instantiate("Gather", not self.groups, computed, f"u{indexer.bits}", weight, *totals)
        members = self._buffer(), means, indexer.divisor(team.blocks), weight
        return _Step(
            compound(name, *members, *map(_address, self.others[:2])),
            teams=channels + (self.mean.numel if self.groups else 0),
            partials=max(self.per_group, self.rows.count // channels) * team.blocks,
        )


class Planes(Variant[PlanesProblem]):
    """`blocks` is how many each multiprocessor is given. Two of them are sure to be resident."""

    name = "planes"
    source = CHANNELS
    space = {"words": (4, 6, 8), "blocks": (1, 2, 4, 8)}

    def default(self, problem: PlanesProblem) -> Config:
        """Along a plane, more blocks even out. Across planes, each costs partials of them all.

        One block to a multiprocessor may then leave so few that it saves a launch.
        """
        if problem.is_empty or problem.planes_in_a_pack == 1:
            return {"words": 8, "blocks": 8 if problem.groups else 4}
        fills_lines = problem.rows.count % (_LONE_SPREAD * problem.pack) == 0
        is_lone = fills_lines and problem.has_few_partials(problem.team(1))
        return {"words": 8, "blocks": 1 if is_lone else 2}

    def scratch(self, problem: PlanesProblem, config: Config) -> Sequence[int]:
        return problem.scratch(problem.team(config["blocks"]))

    def launches(self, problem: PlanesProblem, config: Config) -> list[Launch]:
        return problem.launches(problem.team(config["blocks"]), config["words"])
