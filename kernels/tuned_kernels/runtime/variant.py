"""The parts of a declaration: a canonical problem, and the variants that can solve it."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.backends.base import Backend
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.promotion import Encoder
from tuned_kernels.runtime.sources import Launch
from tuning_db.rows import Key, Setting, canonical_json

Config = Mapping[str, Any]
# Takes a call's operands and its `out`, if any, and returns the result.
Delegate = Callable[[tuple[Any, ...], Any], Any]
Source = Literal["tuned", "nearest", "borrowed", "default", "forced"]


@dataclass(frozen=True)
class Features:
    """What decides which configuration is fastest for a problem.

    `key_prefix` names the kernel template. It ends in a version, to be raised whenever a trait or
    size changes its meaning. In `dtypes`, None is a Python number. `sizes` are exact here and
    bucketed in the key.
    """

    key_prefix: str
    dtypes: Sequence[torch.dtype | None]
    traits: Mapping[str, Setting]
    sizes: Mapping[str, int]

    def key(self, op: str) -> Key:
        """The one place where a key is made, for the tuner and for dispatch alike."""
        widths = ",".join(str(dtype.itemsize if dtype else 0) for dtype in self.dtypes)
        return Key(
            op=op,
            dtypes=",".join(dtypes.name(dtype) if dtype else "number" for dtype in self.dtypes),
            kin=f"{self.key_prefix}:{widths}",
            traits=canonical_json(dict(self.traits)),
            sizes=canonical_json({name: _bucket(size) for name, size in self.sizes.items()}),
        )


def _bucket(size: int) -> int:
    """The nearest power of two. Common sizes then lie in the middle of a bucket, not at an edge."""
    return 1 << round(math.log2(max(size, 1)))


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """A validated call in canonical form.

    `encoders` turn the numbers in their slots into kernel arguments. The inputs in the slots of
    `in_place` may be the very same view as `out=`.

    Where data decides the output's size, a plan for each size would seldom be used twice. Then
    `output` is the largest that it can be, and `allocate` makes the real, dense one from each
    call's operands.

    An op with several results lists those after `output` in `others`. The operands that its
    launches also write are `updated`. A graph cannot see that, so no traced call may have any.
    """

    output: TensorInfo
    others: tuple[TensorInfo, ...] = ()
    updated: tuple[TensorInfo, ...] = ()
    encoders: Mapping[int, Encoder] = field(default_factory=dict)
    in_place: frozenset[int] = frozenset()
    allocate: Callable[[tuple[Any, ...]], torch.Tensor] | None = None

    @abstractmethod
    def features(self) -> Features: ...

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.output, *self.others

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to write, and so nothing to launch."""
        return not any(each.numel for each in self.outputs)

    @property
    def backend(self) -> Backend:
        return backend_for(self.output.device)

    @property
    def card(self) -> Card:
        return self.backend.card

    @property
    def multiprocessors(self) -> int:
        return self.card.multiprocessors

    def scratch_slot(self, number: int) -> int:
        """The slot of one of the buffers that `Variant.scratch` asks for."""
        return self.output.slot + len(self.outputs) + number


P = TypeVar("P", bound=Problem)


class Variant(ABC, Generic[P]):
    """One way to solve a problem: a source file, a search space and a launch geometry.

    Apart from the portable variant's `default`, no method is called for an empty output.
    """

    name: ClassVar[str]
    source: ClassVar[Path]
    # The files and C++ of its other steps, in any family. An edit to one retires its rows too.
    other_sources: ClassVar[tuple[Path | str, ...]] = ()
    space: ClassVar[Mapping[str, tuple[Setting, ...]]]
    needs_ptx: ClassVar[bool] = False  # Whether it has no form that the emulator can run.
    waits: ClassVar[bool] = False  # Whether it waits for the GPU, which no CUDA graph can capture.

    @property
    def sources(self) -> tuple[Path | str, ...]:
        return self.source, *self.other_sources

    def supports(self, card: Card) -> bool:
        """Whether the card has the features that the kernel is written with."""
        return True

    def runs_on(self, backend: Backend) -> bool:
        return self.supports(backend.card) and (backend.runs_ptx or not self.needs_ptx)

    def takes(self, problem: P) -> bool:
        """Whether the kernel is right for the problem."""
        return True

    def suits(self, problem: P) -> bool:
        """Whether to choose this variant, for a problem that it takes, without a database."""
        return True

    def allows(self, problem: P, config: Config) -> bool:
        """The constraints on the space, which include the limits of the problem's card."""
        return True

    @abstractmethod
    def default(self, problem: P) -> Config: ...

    @abstractmethod
    def launches(self, problem: P, config: Config) -> Sequence[Launch]: ...

    def scratch(self, problem: P, config: Config) -> Sequence[int]:
        """The size in bytes of each temporary buffer that the launches need."""
        return ()

    def delegate(self, problem: P) -> Delegate | None:
        """What a vendor variant calls in place of launches."""
        return None

    def configs(self, problem: P) -> list[Config]:
        """Every legal configuration."""
        points = itertools.product(*self.space.values())
        every = (dict(zip(self.space, point, strict=True)) for point in points)
        return [config for config in every if self.allows(problem, config)]

    def is_legal(self, problem: P, config: Config) -> bool:
        """Whether a configuration from anywhere, such as a database, may reach the compiler."""
        return self.offers(config) and self.allows(problem, config)

    def offers(self, config: Config) -> bool:
        """Whether a configuration is in the space, whatever the problem."""
        return in_lists(self.space, config)

    @property
    def space_text(self) -> str:
        """It changes whenever the space does."""
        return str(self.space)


def in_lists(space: Mapping[str, Sequence[Setting]], config: Config) -> bool:
    """Whether `config` gives each parameter one of its listed values. 1, 1.0 and True differ."""
    return config.keys() == space.keys() and all(
        repr(value) in map(repr, space[name]) for name, value in config.items()
    )


def spelling(config: Config) -> frozenset[tuple[str, str]]:
    """What configurations are compared by, as `==` takes 1, 1.0 and True for one value."""
    return frozenset(zip(config, map(repr, config.values()), strict=True))


@dataclass(frozen=True, eq=False)
class Choice:
    """A variant with its configuration, and where that choice came from."""

    variant: str
    config: dict[str, Any]
    source: Source = "forced"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Choice):
            return NotImplemented
        return self.variant == other.variant and spelling(self.config) == spelling(other.config)

    def __hash__(self) -> int:
        return hash((self.variant, spelling(self.config)))

    @property
    def label(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.config.items())
        return f"{self.variant}({settings})"

    def __str__(self) -> str:
        return f"{self.label} [{self.source}]"
