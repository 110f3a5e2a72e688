"""The kernel template of the ops whose rows wait for one another. See `sweep.cuh`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime.arguments import Argument, compound, pointer, u64
from tuned_kernels.runtime.layout import ceil_div, dense_strides, power_of_two
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.sources import WARP, Kernel, Launch
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.sparse.entries import bits_for
from tuned_kernels.sparse.matrix import Form, Matrix

THREADS = 128


@dataclass(frozen=True, kw_only=True)
class SweepProblem(Problem):
    """The result has the shape of the last of `tensors`. The second output is `failure`."""

    form: Form
    tensors: tuple[TensorInfo, ...]
    flags: tuple[bool, ...]

    @property
    def rows(self) -> Argument:
        return self.form.argument(*self.tensors[:2])

    @property
    def width(self) -> int:
        return (*self.output.shape, 1)[1]

    @property
    def mean(self) -> int:
        return self.tensors[2].numel // max(self.form.rows, 1)

    def features(self) -> Features:
        sizes = {"rows": self.form.rows, "mean": self.mean, "width": self.width}
        return Features("sparse-sweep/1", [self.output.dtype, self.tensors[0].dtype], {}, sizes)


class Sweeping(Variant[SweepProblem]):
    name = "sweep"
    other_sources = (CLEAR,)
    space = {"lanes": (1, 2, 4, 8, 16, 32), "pause": (0, 100, 400, 1600)}

    @abstractmethod
    def cells(self, problem: SweepProblem) -> int: ...

    @abstractmethod
    def kernel(self, problem: SweepProblem, sweep: Argument) -> tuple[str, list[Argument]]:
        """The instantiation, and its arguments."""

    def default(self, problem: SweepProblem) -> Config:
        """Few lanes keep many rows in flight, which is what a long chain of short rows needs."""
        return {"lanes": min(power_of_two(problem.mean // 6), WARP), "pause": 0}

    def scratch(self, problem: SweepProblem, config: Config) -> list[int]:
        return [8 * (1 + self.cells(problem))]

    def launches(self, problem: SweepProblem, config: Config) -> list[Launch]:
        workspace = pointer("u64", problem.scratch_slot(0))
        failure, lanes = pointer("i64", problem.others[0].slot), config["lanes"]
        clears = [clear(workspace, *self.scratch(problem, config)), clear(failure, 8)]
        sweep = compound("Sweep", workspace, failure, u64(config["pause"]), u64(bits_for(lanes)))
        name, arguments = self.kernel(problem, sweep)
        warps = ceil_div(problem.form.rows * lanes, WARP) * problem.width
        blocks = ceil_div(warps * WARP, THREADS)
        return [*clears, Launch(Kernel(self.source, name), blocks, THREADS, arguments)]


class Sweep(Op[SweepProblem]):
    """Takes a square CSR matrix, and perhaps a right-hand side, which the caller has checked."""

    def __init__(self, name: str, variant: Sweeping) -> None:
        super().__init__(
            name, operands=("*tensors",), options=("form", "flags"), variants=(variant,)
        )

    def __call__(
        self, rows: Matrix, *others: Tensor, flags: tuple[bool, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        form, pointers, indices = rows.pattern
        return self.run((pointers, indices, rows.values, *others), (form, flags))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> SweepProblem:
        tensors, (form, flags) = tuple(require_tensor(self.name, x) for x in operands), options
        shape, dtype, device = tensors[-1].shape, tensors[-1].dtype, tensors[-1].device
        has_work = form.rows and 0 not in shape[1:]
        return SweepProblem(
            output=to.describe(shape, dense_strides(shape), dtype, device),
            others=(to.other(1).describe([1 if has_work else 0], [1], torch.int64, device),),
            form=form,
            tensors=tensors,
            flags=flags,
        )


def raise_failure(form: Form, failure: Tensor, fault: str = "is zero") -> None:
    """Waits for the GPU."""
    if from_end := int(failure.item()) if len(failure) else 0:
        raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
            f"{form.op}: the pivot in row {form.rows - from_end} of {form.name} {fault}"
        )
