"""Work on whole rows in canonical form, and its launch under a given geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from tuned_kernels.reduce.team import Team
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, compound, pointer, u32, u64
from tuned_kernels.runtime.layout import round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Features, Problem
from tuning_db.rows import Setting

NORMALISE, DIFFERENTIATE, CROSS_ENTROPY, SOFT_TARGETS = (
    Path(__file__).with_name(f"{name}.cu")
    for name in ("normalise", "differentiate", "cross_entropy", "soft_targets")
)
_PLUS_ONE = Path(__file__).with_name("plus_one.cuh").read_text(encoding="utf-8")
# A `Lookahead` pays for rows of so many bytes. A lead of 6 MB or more measured slower on an H200.
_LONG_ROW_BYTES, _MOST_SHARE_BYTES, _LEAD_BYTES = 32 << 10, 128 << 10, 2 << 20
_MAILBOX_BYTES = 144  # Both of a `Cluster` in `cluster.cuh`.


class NormInputs(NamedTuple):
    """What `normalise.cu` reads in packs."""

    input: TensorInfo | None
    residual: TensorInfo | None = None
    weight: TensorInfo | None = None
    bias: TensorInfo | None = None


class GradientInputs(NamedTuple):
    """What `differentiate.cu` reads in packs. `saved` is the forward op's input or result."""

    saved: TensorInfo | None
    grad: TensorInfo | None
    weight: TensorInfo | None = None
    added: TensorInfo | None = None


class Geometry(NamedTuple):
    """A thread holds `items` packs, as a `Kept` of `shared_row.cuh` says.

    The kernel is compiled for blocks of up to `most_threads`.
    """

    team: Team
    items: int
    most_threads: int
    kept: str


@dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
    """The kernel `<source>_rows` applies `formula` to the rows along `dims` of the first of `read`.

    Its arguments are the `settings`, the tensors that are `read` in packs, and the `plain` ones.
    All have one shape, or broadcast to it. Packs are aligned in `anchor`, and a thread holds
    `copies` of each in that one's dtype.
    """

    source: Path
    formula: str
    dims: tuple[int, ...]
    settings: Argument
    read: tuple[TensorInfo | None, ...]
    plain: tuple[TensorInfo | None, ...]
    anchor: TensorInfo
    copies: int = 1
    in_order: bool = False  # Whether the kernel needs the columns' own numbers.
    can_peel: bool = True  # Whether rows may be ragged, with their ends read singly.
    offset_by_one: TensorInfo | None = None  # One of `read`, whose values are stored less 1.
    run: int = 1  # The columns that each element of a weight or a bias stands for.
    recomputes: bool = False  # Whether a gradient first finds the forward op's result again.
    can_cluster = True

    @cached_property
    def rows(self) -> Rows:
        given = [each for each in (*self.read, *self.plain) if each]
        return Rows.of(given, self.dims, in_order=self.in_order)

    @property
    def input(self) -> TensorInfo:
        return self.rows.tensors[0]

    @property
    def computed(self) -> torch.dtype:
        return dtypes.accumulator(self.anchor.dtype)

    @property
    def element_bytes(self) -> int:
        """Float8 is dealt out as a half type is, since it takes as many registers once widened."""
        return max(self.anchor.dtype.itemsize, 2)

    @cached_property
    def pack(self) -> int:
        """The elements in one access."""
        rows, input, anchor = self.rows, self.input, self.anchor
        widest = WIDEST_ACCESS // max(input.dtype.itemsize, self.element_bytes)
        is_even = rows.pack(anchor) >= widest
        if is_even and rows.is_outer:  # Neighbouring threads read together, and each writes packs.
            return widest
        is_dense = rows.strides(input)[1][0] == rows.strides(anchor)[1][0] == 1
        can_peel = self.can_peel and len(rows.along) == 1 and rows.width >= 2 * widest**2
        return widest if is_dense and (is_even or can_peel) else 1

    @property
    def is_ragged(self) -> bool:
        return self.rows.pack(self.anchor) < self.pack

    @property
    def packs(self) -> int:
        """The most that a row holds whole."""
        return self.rows.width // self.pack

    @property
    def least_lanes(self) -> int:
        """Each element at a ragged end has a thread of its own."""
        return 2 * self.pack if self.is_ragged else 1

    def is_dense(self, tensor: TensorInfo) -> bool:
        """Whether its rows follow one another with no gap."""
        return self.rows.strides(tensor) == ([self.rows.width], [1])

    def is_packed(self, tensor: TensorInfo) -> bool:
        return self._access(tensor) == "packed"

    @property
    def preamble(self) -> str:
        return _PLUS_ONE if self.offset_by_one else ""

    def features(self) -> Features:
        traits: dict[str, Setting] = {
            "formula": self.formula,
            "outer": self.rows.is_outer,
            "pack": self.pack,
            "ragged": self.is_ragged,
            "access": " ".join(self._access(each) if each else "-" for each in self.read),
        }
        sizes = {"rows": self.rows.count, "width": self.rows.width}
        kinds = [self.input.dtype, self.anchor.dtype]
        return Features(f"{self.source.stem}/1", kinds, traits, sizes)

    def scratch(self, geometry: Geometry) -> Sequence[int]:
        return ()

    def launches(self, geometry: Geometry) -> list[Launch]:
        ahead = [self.lookahead(each, geometry) for each in self.read[: self.copies] if each]
        return [self.launch(f"{self.source.stem}_rows", geometry, (), ahead)]

    def lookahead(self, tensor: TensorInfo, geometry: Geometry) -> Argument:
        """A `Lookahead` of `lookahead.cuh`."""
        rows, size = self.rows, tensor.span_bytes
        share = round_up(size // geometry.team.grid(rows.count), WIDEST_ACCESS)
        is_long = rows.width * tensor.dtype.itemsize >= _LONG_ROW_BYTES
        if not (is_long and self.is_dense(tensor) and share <= _MOST_SHARE_BYTES):
            size = share = 0
        numbers = u64(size), u32(share), u32(self.card.cached_bytes(_LEAD_BYTES) // self.copies)
        return compound("Lookahead", pointer("char", tensor.slot), *numbers)

    def launch(
        self,
        kernel: str,
        geometry: Geometry,
        parameters: Sequence[object] = (),
        arguments: Sequence[Argument] = (),
    ) -> Launch:
        """A team for each row. The kernel may have more `parameters`, and more `arguments`."""
        rows, (team, items, most_threads, kept) = self.rows, geometry
        computed = dtypes.stored_ctype(self.computed)
        peers = f"Cluster<{computed}>" if team.blocks > 1 else "NoCluster"
        held = instantiate(
            "Holding", computed, self.pack, items, f"Kept::{kept}", self.is_ragged, peers
        )
        tensors, preamble = self.tensor_arguments(), self.preamble
        expression = instantiate(
            kernel, self.formula, held, most_threads, *parameters, *rows.shapes(), *tensors
        )
        every = [*rows.shapes(), self.settings, *arguments, *tensors]
        launch = team.launch(
            Kernel(self.source, expression, preamble), rows.count, self.computed.itemsize, every
        )
        mailboxes = _MAILBOX_BYTES if team.blocks > 1 else 0
        return launch._replace(cluster=team.blocks, static_bytes=mailboxes)

    def tensor_arguments(self) -> list[Argument]:
        return [*map(self._operand, self.read), *map(self.rows.argument, self.plain)]

    def _operand(self, tensor: TensorInfo | None) -> Argument:
        view = self.rows.argument(tensor)
        if tensor is None:
            return view
        if tensor == self.offset_by_one:
            wide = dtypes.stored_ctype(dtypes.promoted(tensor.dtype, self.computed))
            view = replace(view, ctype=instantiate("PlusOne", view, wide))
        if self._access(tensor) == "stepped":
            indexer = self.rows.indexer
            name = instantiate("InRuns", view, f"u{indexer.bits}")
            view = compound(name, view, indexer.divisor(self.run))
        return replace(view, ctype=f"Operand<Access::{self._access(tensor)}, {view.ctype}>")

    def _access(self, tensor: TensorInfo) -> str:
        """An `Access` of `window.cuh`."""
        if self.run > 1 and tensor.name in ("weight", "bias"):
            return "stepped"
        (across, (inner, *outer)), anchor = self.rows.strides(tensor), self.anchor
        their_across, (_, *their_outer) = self.rows.strides(anchor)
        own = tensor.phase // tensor.dtype.itemsize, *across, *outer
        theirs = anchor.phase // anchor.dtype.itemsize, *their_across, *their_outer
        in_step = math.gcd(self.pack, *(a - b for a, b in zip(own, theirs, strict=True)))
        fits = self.pack * tensor.dtype.itemsize <= WIDEST_ACCESS
        if self.pack == 1 or (inner == 1 and in_step == self.pack and fits):
            return "packed"
        return "repeated" if inner == 0 and fits and not self.is_ragged else "scattered"
