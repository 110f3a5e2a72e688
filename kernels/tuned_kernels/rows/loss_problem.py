"""Cross entropy in canonical form, and its launches. See `cross_entropy.cu`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tuned_kernels.reduce.team import Team
from tuned_kernels.rows.problem import Geometry, RowProblem
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, compound, f64, pointer, u64
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Features


@dataclass(frozen=True, kw_only=True)
class LogitRows(RowProblem):
    """With a `smoothing`, if only 0, it also reads any probabilities and class weights."""

    smoothing: float | None

    def launches(self, geometry: Geometry) -> list[Launch]:
        return [
            self.launch("cross_entropy_rows", geometry, (), [self.lookahead(self.input, geometry)])
        ]

    def tensor_arguments(self) -> list[Argument]:
        if self.smoothing is None:
            return super().tensor_arguments()
        logits, probabilities, weight, index, *others = super().tensor_arguments()
        parts = index, probabilities, weight
        labels = instantiate("Labels", bool(self.smoothing), *parts)
        return [logits, compound(labels, *parts, f64(self.smoothing)), *others]


@dataclass(frozen=True, kw_only=True)
class Losses(LogitRows):
    def features(self) -> Features:
        """A wider result costs no more, so it shares the plain key."""
        formula = loss_formula("Loss", self.smoothing, self.input.dtype)
        return RowProblem.features(replace(self, formula=formula))


def loss_formula(name: str, smoothing: float | None, *kinds: torch.dtype) -> str:
    is_rough = all(each.itemsize == 2 for each in kinds)
    return instantiate(name if smoothing is None else f"Soft{name}", is_rough)


@dataclass(frozen=True, kw_only=True)
class TotalLoss(Losses):
    """The rows' losses go to scratch memory. A mean has its divisor in `others`."""

    def scratch(self, geometry: Geometry) -> Sequence[int]:
        return [self.rows.count * 2 * self.computed.itemsize]

    def launches(self, geometry: Geometry) -> list[Launch]:
        types = map(dtypes.stored_ctype, (self.computed, self.output.dtype))
        kernel, count = Kernel(self.source, instantiate("total_losses", *types)), self.rows.count
        added = count if self.rows.width else 0  # With no classes, PyTorch's mean is NaN.
        arguments = [pointer("void", self.scratch_slot(0)), u64(added)]
        arguments += [pointer("void", each.slot) for each in self.outputs]
        if not self.others:
            arguments.append(u64(0))
        total = Team(min(max(count // 4, 2 * WARP), 1024)).launch(kernel, 1, 16, arguments)
        total = total._replace(is_dependent=True)
        return [*super().launches(geometry), total] if count else [total]
