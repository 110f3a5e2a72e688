"""A softmax or a norm in canonical form, and its launch under a given geometry."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from tuned_kernels.reduce.skeleton import accumulator
from tuned_kernels.reduce.team import Team
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, f64
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Features, Problem
from tuning_db.rows import Setting

SOURCE = Path(__file__).with_name("normalise.cu")


class Tensors(NamedTuple):
    """All in one shape, or broadcasting to it. `sums` takes `input + residual`."""

    input: TensorInfo
    residual: TensorInfo | None
    weight: TensorInfo | None
    bias: TensorInfo | None
    out: TensorInfo
    sums: TensorInfo | None

    @property
    def given(self) -> list[TensorInfo]:
        return [each for each in self if each is not None]


@dataclass(frozen=True, kw_only=True)
class Normalisation(Problem):
    """`formula` is a type of `formulas.cuh`."""

    formula: str
    eps: float
    tensors: Tensors
    dims: tuple[int, ...]

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.tensors.given, self.dims, in_order=False)

    @property
    def computed(self) -> torch.dtype:
        return accumulator(self.output.dtype)

    @cached_property
    def pack(self) -> int:
        """The elements in one access. Packs are laid out to be aligned in the output."""
        rows, (input, *_, out, _) = self.rows, self.tensors
        widest = WIDEST_ACCESS // max(input.dtype.itemsize, out.dtype.itemsize)
        is_dense = rows.strides(input)[1][0] == rows.strides(out)[1][0] == 1
        is_even = rows.pack(out) >= widest
        can_peel = len(rows.along) == 1 and rows.width >= 2 * widest**2
        return widest if is_dense and (is_even or can_peel) else 1

    @property
    def is_ragged(self) -> bool:
        return self.rows.pack(self.tensors.out) < self.pack

    @property
    def packs(self) -> int:
        """The most that a row holds whole."""
        return self.rows.width // self.pack

    @property
    def least_lanes(self) -> int:
        """Each element at a ragged end has a thread of its own."""
        return 2 * self.pack if self.is_ragged else 1

    def features(self) -> Features:
        rows, (*inputs, out, _) = self.rows, self.tensors
        traits: dict[str, Setting] = {
            "formula": self.formula,
            "outer": rows.is_outer,
            "pack": self.pack,
            "ragged": self.is_ragged,
            "access": " ".join(self._access(each) if each else "-" for each in inputs),
        }
        sizes = {"rows": rows.count, "width": rows.width}
        return Features("normalise/1", [self.tensors.input.dtype, out.dtype], traits, sizes)

    def launch(self, team: Team, items: int, most_threads: int, kept: str) -> Launch:
        """`kept` is a `Kept` of `normalise.cu`."""
        rows, (*inputs, out, sums) = self.rows, self.tensors
        computed = dtypes.stored_ctype(self.computed)
        tensors = [*map(self._operand, inputs), rows.argument(out), rows.argument(sums)]
        peers = f"Cluster<{computed}>" if team.blocks > 1 else "NoCluster"
        expression = instantiate(
            "normalise_rows",
            *(self.formula, computed, self.pack, items, f"Kept::{kept}", self.is_ragged),
            *(peers, most_threads),
            *(*rows.shapes(), *tensors),
        )
        arguments = [*rows.shapes(), f64(self.eps), *tensors]
        launch = team.launch(
            Kernel(SOURCE, expression), rows.count, self.computed.itemsize, arguments
        )
        return launch._replace(cluster=team.blocks)

    def _operand(self, tensor: TensorInfo | None) -> Argument:
        view = self.rows.argument(tensor)
        if tensor is None:
            return view
        return replace(view, ctype=f"Operand<Access::{self._access(tensor)}, {view.ctype}>")

    def _access(self, tensor: TensorInfo) -> str:
        """An `Access` of `window.cuh`."""
        (across, (inner, *outer)), out = self.rows.strides(tensor), self.tensors.out
        out_across, (_, *out_outer) = self.rows.strides(out)
        own = tensor.phase // tensor.dtype.itemsize, *across, *outer
        theirs = out.phase // out.dtype.itemsize, *out_across, *out_outer
        in_step = math.gcd(self.pack, *(a - b for a, b in zip(own, theirs, strict=True)))
        fits = self.pack * tensor.dtype.itemsize <= WIDEST_ACCESS
        if self.pack == 1 or (inner == 1 and in_step == self.pack and fits):
            return "packed"
        return "repeated" if inner == 0 and fits and not self.is_ragged else "scattered"
