"""The ops that launch `factor.cu` and `passes.cu`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, Argument, compound, i64, pointer
from tuned_kernels.runtime.layout import ceil_div, dense_strides, power_of_two
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.sparse.matrix import vector
from tuned_kernels.sparse.multifrontal.analysis import Sizes, Tables
from tuned_kernels.sparse.multifrontal.structure import Method, Structure
from tuned_kernels.sparse.steps import strided

Pass = Literal["eliminate", "substitute", "substitute_adjoint", "eliminate_adjoint"]
_HERE = Path(__file__).parent
_TABLES = Tables._fields[:-2]
_THREADS = (64, 128, 256)


class Numbers(NamedTuple):
    """`Factors` in `panels.cuh`."""

    stored: Tensor
    notes: Tensor


@dataclass(frozen=True, kw_only=True)
class _TreeProblem(Problem):
    method: Method
    sizes: Sizes
    tables: tuple[TensorInfo, ...]
    stored: TensorInfo
    notes: TensorInfo

    @property
    def element(self) -> str:
        return dtypes.stored_ctype(self.stored.dtype)

    @property
    def structure(self) -> Argument:
        lists = (pointer("void", each.slot) for each in self.tables)
        return compound("Structure", *lists, i64(self.sizes.fronts))

    @property
    def factors(self) -> Argument:
        name = instantiate("Factors", instantiate(self.method.name, self.element))
        return compound(name, pointer("void", self.stored.slot), pointer("void", self.notes.slot))

    @property
    def usual_threads(self) -> int:
        """One for each row of a front, as far as a block goes."""
        return min(max(power_of_two(self.sizes.tallest), _THREADS[0]), _THREADS[-1])

    def features_with(self, prefix: str, traits: dict[str, str], **sizes: int) -> Features:
        sizes |= {"fronts": self.sizes.fronts, "tallest": self.sizes.tallest}
        return Features(prefix, [self.stored.dtype], {"method": self.method.name, **traits}, sizes)


@dataclass(frozen=True, kw_only=True)
class _FactorProblem(_TreeProblem):
    values: TensorInfo
    floors: TensorInfo | None

    def features(self) -> Features:
        return self.features_with("sparse-factor/1", {})


class _Strips(Variant[_FactorProblem]):
    name = "strips"
    source = _HERE / "factor.cu"
    other_sources = (CLEAR,)
    space = {"threads": _THREADS}

    def default(self, problem: _FactorProblem) -> Config:
        return {"threads": problem.usual_threads}

    def scratch(self, problem: _FactorProblem, config: Config) -> list[int]:
        sizes = problem.sizes
        return [sizes.matrix_workspace * problem.values.dtype.itemsize, 8 * (2 + sizes.fronts)]

    def launches(self, problem: _FactorProblem, config: Config) -> list[Launch]:
        workspace, counters = (pointer("void", problem.scratch_slot(n)) for n in range(2))
        failure = pointer("i64", problem.outputs[2].slot)
        values = vector(problem.values)
        floors = vector(problem.floors) if problem.floors else ABSENT
        kernel = Kernel(self.source, instantiate("factor", problem.factors, values, floors))
        arguments = [problem.structure, values, floors, problem.factors, workspace, counters]
        arguments += [failure, i64(problem.sizes.columns)]
        return [
            clear(counters, self.scratch(problem, config)[1]),
            clear(failure, 8),
            Launch(kernel, problem.sizes.strips, config["threads"], arguments),
        ]


class _Factor(Op[_FactorProblem]):
    optional = ("floors",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _FactorProblem:
        *tables, values = (require_tensor(self.name, each) for each in operands[:-1])
        method, sizes = options
        results = (
            (sizes.stored, values.dtype),
            (sizes.steps * method.notes, method.note_dtype(values.dtype)),
            (min(sizes.columns, 1), torch.int64),
        )
        stored, notes, failure = (
            to.other(number).describe([size], [1], dtype, values.device)
            for number, (size, dtype) in enumerate(results)
        )
        return _FactorProblem(
            output=stored,
            others=(notes, failure),
            method=method,
            sizes=sizes,
            tables=tuple(tables),
            stored=stored,
            notes=notes,
            values=values,
            floors=optional_tensor(self.name, operands[-1]),
        )


@dataclass(frozen=True, kw_only=True)
class _PassProblem(_TreeProblem):
    kind: Pass
    given: TensorInfo

    @property
    def width(self) -> int:
        return (*self.given.shape, 1)[1]

    def features(self) -> Features:
        return self.features_with("sparse-pass/1", {"pass": self.kind}, width=self.width)


class _Levels(Variant[_PassProblem]):
    name = "levels"
    source = _HERE / "passes.cu"
    other_sources = (CLEAR,)
    space = {"threads": _THREADS, "columns": (1, 4)}

    def default(self, problem: _PassProblem) -> Config:
        """Near a root there are few fronts, and so a block for each right-hand side costs least."""
        return {"threads": problem.usual_threads, "columns": 4 if problem.width > 8 else 1}

    def allows(self, problem: _PassProblem, config: Config) -> bool:
        return bool(config["columns"] <= max(problem.width, 1))

    def scratch(self, problem: _PassProblem, config: Config) -> list[int]:
        columns = ceil_div(problem.width, config["columns"]) * config["columns"]
        return [problem.sizes.vector_workspace * columns * problem.given.dtype.itemsize, 16]

    def launches(self, problem: _PassProblem, config: Config) -> list[Launch]:
        sizes, given, out = problem.sizes, strided(problem.given), problem.output
        workspace, counters = (pointer("void", problem.scratch_slot(n)) for n in range(2))
        counts = problem.given.shape[0], out.shape[0], problem.width, sizes.vector_workspace
        members = given, pointer("void", out.slot), workspace, counters, *map(i64, counts)
        arguments, types = [problem.structure, compound("Sides", *members)], [given]
        if problem.kind.startswith("substitute"):
            arguments.append(pointer("void", problem.stored.slot))
        else:
            arguments.append(problem.factors)
            types.append(problem.factors)
        if problem.kind == "eliminate_adjoint":
            arguments.append(i64(sizes.empty_rows))
        kernel = Kernel(self.source, instantiate(problem.kind, config["columns"], *types))
        blocks = sizes.fronts * ceil_div(problem.width, config["columns"])
        return [clear(counters, 16), Launch(kernel, blocks, config["threads"], arguments)]


class _Pass(Op[_PassProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _PassProblem:
        *tables, stored, notes, given = (require_tensor(self.operation, x) for x in operands)
        method, sizes, kind = options
        shape = (sizes.rows if kind == "eliminate_adjoint" else sizes.columns, *given.shape[1:])
        return _PassProblem(
            output=to.describe(shape, dense_strides(shape), given.dtype, given.device),
            method=method,
            sizes=sizes,
            tables=tuple(tables),
            stored=stored,
            notes=notes,
            kind=kind,
            given=given,
        )


_factor = _Factor(
    "sparse.splu/factor",
    operands=(*_TABLES, "values", "floors"),
    options=("method", "sizes"),
    variants=(_Strips(),),
)
_pass = _Pass(
    "sparse.splu/solve",
    operands=(*_TABLES, "stored", "notes", "B"),
    options=("method", "sizes", "kind"),
    variants=(_Levels(),),
)


def factor(structure: Structure, values: Tensor, floors: Tensor | None) -> Numbers:
    """It waits for the GPU, to learn whether a pivot failed."""
    operands = (*structure.tables[: len(_TABLES)], values, floors)
    stored, notes, failure = _factor.run(operands, (structure.method, structure.sizes))
    if len(failure):
        structure.raise_failure(failure)
    return Numbers(stored, notes)


def run_pass(structure: Structure, numbers: Numbers, kind: Pass, given: Tensor) -> Tensor:
    """The matrix must have a column."""
    operands = (*structure.tables[: len(_TABLES)], *numbers, given)
    result: Tensor = _pass.run(operands, (structure.method, structure.sizes, kind))
    return result
