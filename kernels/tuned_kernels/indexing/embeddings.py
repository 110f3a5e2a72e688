"""`embedding`: a gather of rows, which can also run on `index_select`'s cache-aware kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from tuned_kernels.indexing import select_narrow, select_variants
from tuned_kernels.indexing.gather_template import Gather, GatherProblem, Read
from tuned_kernels.indexing.gather_variants import Rows, Strided
from tuned_kernels.indexing.places import slices_along
from tuned_kernels.indexing.select_problem import SelectProblem
from tuned_kernels.indexing.walk import DENSE, FIRST_INDEX
from tuned_kernels.runtime.layout import Dim
from tuned_kernels.runtime.operands import Operand, check_index_dtype, require_tensor
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Use
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config, Variant


class _Selecting(Variant[GatherProblem]):
    """A variant of `index_select`, for an index whose dimensions merge into one."""

    borrowed: ClassVar[Variant[SelectProblem]]

    def __init_subclass__(cls) -> None:
        cls.name, cls.source, cls.space = cls.borrowed.name, cls.borrowed.source, cls.borrowed.space

    def takes(self, problem: GatherProblem) -> bool:
        varies = [bool(dim.strides[FIRST_INDEX]) for dim in problem.walk.dims]
        return varies == [False, True] and self.borrowed.takes(_as_select(problem))

    def suits(self, problem: GatherProblem) -> bool:
        return self.borrowed.suits(_as_select(problem))

    def allows(self, problem: GatherProblem, config: Config) -> bool:
        return self.borrowed.allows(_as_select(problem), config)

    def default(self, problem: GatherProblem) -> Config:
        return self.borrowed.default(_as_select(problem))

    def scratch(self, problem: GatherProblem, config: Config) -> Sequence[int]:
        return self.borrowed.scratch(_as_select(problem), config)

    def launches(self, problem: GatherProblem, config: Config) -> Sequence[Launch]:
        return self.borrowed.launches(_as_select(problem), config)


class _Joined(_Selecting):
    borrowed = select_narrow.Joined()


class _Banded(_Selecting):
    borrowed = select_variants.Banded()


class _Inverted(_Selecting):
    borrowed = select_variants.Inverted()


def _as_select(problem: GatherProblem) -> SelectProblem:
    walk = problem.walk
    (row, picked), (pick,) = walk.dims, walk.places.picks
    return SelectProblem(
        output=problem.output,
        op=walk.op,
        source=walk.indexed,
        index=replace(pick.indices, shape=(picked.size,), strides=picked.strides[FIRST_INDEX:]),
        source_rows=walk.indexed.shape[0],
        picked=Dim(picked.size, (picked.strides[DENSE], walk.indexed.strides[0])),
        unpicked=[Dim(row.size, row.strides[:FIRST_INDEX])],
    )


def _read_rows(op: str, operands: Sequence[Operand], padding_idx: int | None, _: object) -> Read:
    input, weight = (require_tensor(op, operand) for operand in operands)
    if len(weight.shape) != 2:
        raise RuntimeError(f"{op}: weight must be a matrix, and has shape {list(weight.shape)}")
    check_index_dtype(op, input)
    rows = weight.shape[0]
    if padding_idx and not -rows <= padding_idx < rows:
        raise AssertionError(f"{op}: padding_idx is {padding_idx}, and weight has {rows} rows")
    return Read(weight, slices_along(weight, 0, input))


_embedding = Gather(
    "embedding",
    _read_rows,
    operands=("input", "weight"),
    options=("padding_idx", "scale_grad_by_freq"),
    variants=(_Joined(), _Banded(), _Inverted(), Rows(), Strided()),
)


def _as_embedding(weight: Tensor, indices: Tensor, *backward_options: Any) -> Use:
    return Use("embedding", (indices, weight))


@operation(gradient="indexing.EMBEDDING", aten=Aten("embedding", _as_embedding))
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each index in `input`, as `torch.nn.functional.embedding`.

    An index out of range is an `IndexError`. The gradient is dense, whatever
    `sparse` says. `max_norm`, which rewrites `weight`, is refused.
    """
    if max_norm is not None:
        raise NotImplementedError(
            "embedding: max_norm is not implemented. Call torch.embedding_renorm_ on weight first."
        )
    if padding_idx is not None and type(padding_idx) is not int:
        padding_idx = integer("embedding", "padding_idx", padding_idx)
    return _embedding.run((input, weight), (padding_idx, scale_grad_by_freq))
