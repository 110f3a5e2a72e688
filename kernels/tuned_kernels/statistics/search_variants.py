"""The `searchsorted` kernels: their problem, search spaces and launch geometry."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from tuned_kernels.runtime import dtypes, faults
from tuned_kernels.runtime.arguments import Argument, Indexer, bounds, compound, u32, u64
from tuned_kernels.runtime.layout import ceil_div, make_dims, merge_dims
from tuned_kernels.runtime.operands import Operand, TensorInfo
from tuned_kernels.runtime.promotion import scalar_argument
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant

_SOURCE = Path(__file__).with_name("search.cu")
_THREADS, _TREE_THREADS = 256, 512
# So many values for each block pay for its tree.
_VALUES_PER_TREE = 8 * _TREE_THREADS


@dataclass(frozen=True, kw_only=True)
class SearchProblem(Problem):
    """`sequences` and `values` are compared as `dtype`."""

    sequences: TensorInfo
    values: Operand
    sorter: TensorInfo | None
    dtype: torch.dtype
    right: bool

    @property
    def length(self) -> int:
        return self.sequences.shape[-1]

    @cached_property
    def rows(self) -> Rows:
        """A row is the values that search one sequence."""
        dims = range(len(self.output.shape))
        tensors = (self.output, self.values, *map(self._starts, (self.sequences, self.sorter)))
        given = [each for each in tensors if isinstance(each, TensorInfo)]
        return Rows.of(given, dims[-1:] if len(self.sequences.shape) > 1 else dims, in_order=False)

    def features(self) -> Features:
        sizes = {"rows": self.rows.count, "values": self.rows.width, "length": self.length}
        return Features("search/1", [self.dtype], {"sorter": self.sorter is not None}, sizes)

    def launches(
        self, template: str, blocks: int, threads: int, *extra: Argument, shared_bytes: int = 0
    ) -> list[Launch]:
        rows, index = self.rows, u32 if self.length < 2**32 else u64
        tensors = [*rows.shapes(), rows.argument(self.output), self._values]
        tensors += [rows.argument(self._starts(each)) for each in (self.sequences, self.sorter)]
        steps = (u64(each.strides[-1] if each else 0) for each in (self.sequences, self.sorter))
        search = compound("Search", *steps, index(self.length), index(self.right))
        types = dtypes.stored_ctype(self.dtype), dtypes.computed_ctype(self.dtype), index(0)
        kernel = Kernel(_SOURCE, instantiate(template, threads, *types, *tensors))
        launch = Launch(kernel, blocks, threads, [*tensors, search, *extra], shared_bytes)
        return [*self._check_sorter(), launch]

    @property
    def _values(self) -> Argument:
        if isinstance(self.values, TensorInfo):
            return self.rows.argument(self.values)
        number = scalar_argument(self.values, self.dtype)
        return compound(instantiate("Lone", number), number)

    def _starts(self, tensor: TensorInfo | None) -> TensorInfo | None:
        """Where each sequence begins, as a tensor that broadcasts to the output."""
        if tensor is None:
            return None
        if len(tensor.shape) == 1:
            return replace(tensor, shape=(), strides=())
        return replace(tensor, shape=(*tensor.shape[:-1], 1))

    def _check_sorter(self) -> list[Launch]:
        if self.sorter is None or not self.sorter.numel:
            return []
        sorter, indexer = self.sorter, Indexer(64)
        dims = merge_dims(make_dims(sorter.shape, sorter.strides))
        shape = indexer.shape([dim.size for dim in dims])
        indices = indexer.tensor(sorter, [dim.strides[0] for dim in dims])
        kernel = Kernel(_SOURCE, instantiate("check_sorter", _THREADS, shape, indices))
        arguments = [shape, indices, bounds(faults.op_id("searchsorted"), self.length)]
        return [Launch(kernel, ceil_div(sorter.numel, _THREADS), _THREADS, arguments)]


class Tree(Variant[SearchProblem]):
    name = "tree"
    source = _SOURCE
    space = {"levels": (8, 10, 12), "blocks_per_sm": (2, 4, 8)}

    def takes(self, problem: SearchProblem) -> bool:
        return problem.rows.width >= _TREE_THREADS

    def suits(self, problem: SearchProblem) -> bool:
        """One thread takes several values in turn, so a small call is quicker without."""
        return problem.output.numel >= 64 * _VALUES_PER_TREE and problem.length > 32

    def default(self, problem: SearchProblem) -> Config:
        levels = 12 if problem.rows.width >= 4 * _VALUES_PER_TREE else 8
        return {"levels": levels, "blocks_per_sm": 4}

    def launches(self, problem: SearchProblem, config: Config) -> list[Launch]:
        rows = problem.rows
        levels = min(config["levels"], (problem.length + 1).bit_length() - 1)
        wanted = ceil_div(config["blocks_per_sm"] * problem.multiprocessors, rows.count)
        per_row = min(wanted, ceil_div(rows.width, _VALUES_PER_TREE))
        return problem.launches(
            *("search_tree", rows.count * per_row, _TREE_THREADS, u32(levels), u32(per_row)),
            shared_bytes=max(problem.dtype.itemsize, 4) << levels,
        )


class Direct(Variant[SearchProblem]):
    name = "direct"
    source = _SOURCE
    space = {"threads": (128, 256)}

    def default(self, problem: SearchProblem) -> Config:
        return {"threads": _THREADS}

    def launches(self, problem: SearchProblem, config: Config) -> list[Launch]:
        threads, width = config["threads"], problem.rows.indexer.divisor(problem.rows.width)
        blocks = ceil_div(problem.output.numel, threads)
        return problem.launches("search_directly", blocks, threads, width)
