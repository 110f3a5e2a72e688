"""Batch and group norms in canonical form, and their launches. See `planes.cuh`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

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
_THREADS = 256  # `SWEEP_THREADS`.
# For a thread, so that its fixed costs are shared; and for one of so many that they fill the GPU.
_LEAST_PACKS, _AMPLE_PACKS = 4, 16
_WIDEST_PACK = 8  # The statistics of 16 planes of float8 would not fit in the registers.
_WIDEST_SPREAD = 16  # The packs across the planes that one block takes.
_PLANE_FIELDS = 6  # Of a `Plane`.
_WIDE = Indexer(64)


def _vector(tensor: TensorInfo | None) -> Argument:
    return ABSENT if tensor is None else _WIDE.tensor(tensor, tensor.strides)


def _address(tensor: TensorInfo) -> Argument:
    return pointer(dtypes.stored_ctype(tensor.dtype), tensor.slot)


def _small_step(step: str, teams: int, lanes: int, arguments: Sequence[Argument]) -> Launch:
    kernel = Kernel(CHANNELS, instantiate("combine_planes", step, *arguments))
    team = Team(min(max(lanes, 1), WARP), threads=64)
    return team.launch(kernel, teams, 0, arguments)._replace(is_dependent=True)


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
            neighbours = self.input.shape[1] // self.pack
            wanted = max(power_of_two(neighbours), _THREADS // power_of_two(width))
            spread = min(wanted, power_of_two(count), _WIDEST_SPREAD)
            while spread > 8 and 3 * round_up(count, spread) > 4 * count:
                spread //= 2  # Over a quarter of the threads would have no plane.
            team = Team(_THREADS // spread, spread)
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

    def _partial_bytes(self, team: Team) -> int:
        """Room for a `Moments` of each block and plane."""
        return 3 * self.rows.count * team.blocks * self.computed.itemsize

    def _measuring(self, team: Team, words: int, running: Argument = ABSENT) -> list[Launch]:
        rows, partials = self.rows, self._buffer()
        arguments = [self._grouping(team), partials, _address(self.mean), _address(self.spread)]
        arguments += [*rows.shapes(), rows.argument(self.input), running]
        step = instantiate("Conclude", dtypes.stored_ctype(self.computed))
        lanes = self.per_group * max(team.blocks, rows.width // 64)  # It may read them all again.
        first = self._sweep("Measure", team, words, [partials], read=[self.input])
        return [*first, _small_step(step, self.mean.numel, lanes, arguments)]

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
    ) -> list[Launch]:
        """A thread has up to `words` loads in flight. No launch is made for an empty input."""
        rows, planes, size = self.rows, self.planes_in_a_pack, self.computed.itemsize
        if not self.input.numel:
            return []
        across, along = ([dim.size for dim in dims] for dims in (rows.across, rows.along))
        (across if rows.is_outer else along)[0] //= self.pack
        shapes = [rows.indexer.shape(across), rows.indexer.shape(along)]
        items = words // len(list(filter(None, read)))
        computed = dtypes.stored_ctype(self.computed)
        packing = instantiate("Packing", computed, self.pack, planes > 1, items)
        given = [*first, *map(rows.argument, (*read, *written))]
        kernel = Kernel(CHANNELS, instantiate("sweep_planes", name, packing, *shapes, *given))
        arguments = [*shapes, self._grouping(team), *given]
        launch = team.launch(kernel, rows.count // planes, (1 + 2 * planes) * size, arguments)
        static_bytes = _PLANE_FIELDS * planes * (WARP + 1) * size
        return [launch._replace(static_bytes=static_bytes, is_dependent=True)]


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
        return [] if self.frozen else [self._partial_bytes(team)]

    def launches(self, team: Team, words: int) -> list[Launch]:
        name, read = self._with("Normalise", self.activation, self.output), self.swept[:2]
        last = self._sweep(name, team, words, [self._parameters], read=read, written=[self.output])
        return last if self.frozen else self._measuring(team, words, self._running) + last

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
        return [self._partial_bytes(team) + 2 * statistic, *[statistic] * (2 * self.measures)]

    def launches(self, team: Team, words: int) -> list[Launch]:
        partials, means = self._buffer(), self._buffer(self._partial_bytes(team))
        channels = self.input.shape[1]
        launches = self._measuring(team, words) if self.measures and self.mean.numel else []
        launches += self._sweep(
            self._with("Total", self.activation, self.grad),
            team,
            words,
            [self._parameters, partials],
            read=(self.input, self.grad, self.saved),
            written=(self.of_residual, self.output if self.frozen else None),
        )
        arguments = [self._grouping(team), partials, means, self.rows.indexer.divisor(team.blocks)]
        arguments += [_vector(self.weight), *map(_address, self.others[:2])]
        step = instantiate("Gather", dtypes.stored_ctype(self.computed))
        lanes = max(self.per_group, self.rows.count // channels) * team.blocks
        launches.append(_small_step(step, channels + self.mean.numel, lanes, arguments))
        if self.frozen:
            return launches
        return launches + self._sweep(
            self._with("Differentiate", None if self.saved else self.activation, self.grad),
            team,
            words,
            [self._parameters, means],
            read=(self.input, self.of_residual or self.grad),
            written=[self.output],
        )


class Planes(Variant[PlanesProblem]):
    """`blocks` is how many each multiprocessor is given. Two of them are sure to be resident."""

    name = "planes"
    source = CHANNELS
    space = {"words": (4, 6, 8), "blocks": (2, 4, 8, 16)}

    def default(self, problem: PlanesProblem) -> Config:
        """Across planes, each block costs partials of them all. Along one, more blocks even out."""
        is_across = not problem.is_empty and problem.planes_in_a_pack > 1
        return {"words": 8, "blocks": 2 if is_across else 8}

    def scratch(self, problem: PlanesProblem, config: Config) -> Sequence[int]:
        return problem.scratch(problem.team(config["blocks"]))

    def launches(self, problem: PlanesProblem, config: Config) -> list[Launch]:
        return problem.launches(problem.team(config["blocks"]), config["words"])
