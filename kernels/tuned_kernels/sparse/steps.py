"""The kernel template of the kernels that give each item a thread, and have nothing to tune."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, i64, pointer
from tuned_kernels.runtime.layout import ceil_div, dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.sparse.matrix import Form, Pattern, vector

HERE = Path(__file__).parent
_TENSOR = "tensor"
_Kind = Form | Argument | str | int | None


class New(NamedTuple):
    """A result. One that `is_cleared` starts as zeros, and is a whole number of 8-byte words."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    is_cleared: bool = False


# A number that threads raise with atomics, for the host to read.
TALLY = New(torch.int64, (1,), is_cleared=True)


def strided(tensor: TensorInfo) -> Argument:
    """A `Tensor` of rank 2, indexed by {row, column}. A vector is one column."""
    return Indexer(64).tensor(tensor, (*tensor.strides, 0)[:2])


def summed_as(dtype: torch.dtype) -> str:
    """The C++ type in which values of `dtype` are added up."""
    return dtypes.stored_ctype(dtypes.accumulator(dtype))


@dataclass(frozen=True, kw_only=True)
class StepProblem(Problem):
    kernel: str
    items: int
    arguments: tuple[Argument, ...]
    cleared: tuple[TensorInfo, ...]

    def features(self) -> Features:
        return Features("sparse-step/1", [self.output.dtype], {}, {"items": self.items})


class _Flat(Variant[StepProblem]):
    name = "flat"
    other_sources = (CLEAR,)
    space = {"threads": (256,)}

    def default(self, problem: StepProblem) -> Config:
        return {"threads": 256}

    def launches(self, problem: StepProblem, config: Config) -> list[Launch]:
        threads, kernel = config["threads"], Kernel(self.source, problem.kernel)
        blocks = max(ceil_div(problem.items, threads), 1)
        clears = [clear(pointer("void", each.slot), each.span_bytes) for each in problem.cleared]
        return [*clears, Launch(kernel, blocks, threads, problem.arguments)]


class Step(Op[StepProblem]):
    """Runs the kernel that the op is named after, from `source`, with a thread for each item.

    The kernel takes the arguments and then the results: an integer as `i64`, None as `Absent`, a
    vector as `Vector`, a matrix as `Tensor`, a `Pattern` as `Compressed` or `Coordinates`, and an
    `Argument` as it is. Its template takes `types`, and then the type of each of those that is no
    integer. The caller has checked them all.
    """

    def __init__(self, name: str, source: str) -> None:
        variant = type("Flat", (_Flat,), {"source": HERE / source})()
        options = ("items", "arguments", "results", "types")
        super().__init__(name, operands=("*tensors",), options=options, variants=(variant,))

    def __call__(
        self,
        items: int,
        arguments: Sequence[Tensor | Pattern | Argument | int | None],
        *results: New,
        types: tuple[str, ...] = (),
    ) -> Any:
        operands: list[Tensor] = []
        kinds: list[_Kind] = []
        for each in arguments:
            if isinstance(each, Pattern):
                operands += each[1:]
                kinds.append(each.form)
            elif isinstance(each, Tensor):
                operands.append(each)
                kinds.append(_TENSOR)
            else:
                kinds.append(each)
        return self.run(tuple(operands), (items, tuple(kinds), results, types))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> StepProblem:
        items, kinds, results, types = options
        tensors = [require_tensor(self.operation, each) for each in operands]
        outputs = [
            to.other(number).describe(shape, dense_strides(shape), dtype, tensors[0].device)
            for number, (dtype, shape, _) in enumerate(results)
        ]
        remaining = iter([*tensors, *outputs])
        arguments = [_argument(kind, remaining) for kind in (*kinds, *[_TENSOR] * len(outputs))]
        typed = (each for each in arguments if each.ctype != "i64")
        return StepProblem(
            output=outputs[0],
            others=tuple(outputs[1:]),
            kernel=instantiate(self.name.partition("/")[2], *types, *typed),
            items=items,
            arguments=tuple(arguments),
            cleared=tuple(out for out, new in zip(outputs, results, strict=True) if new.is_cleared),
        )


def _argument(kind: _Kind, tensors: Iterator[TensorInfo]) -> Argument:
    if kind is None:
        return ABSENT
    if isinstance(kind, Argument):
        return kind
    if isinstance(kind, int):
        return i64(kind)
    if isinstance(kind, Form):
        return kind.argument(next(tensors), next(tensors))
    tensor = next(tensors)
    return vector(tensor) if len(tensor.shape) == 1 else strided(tensor)
