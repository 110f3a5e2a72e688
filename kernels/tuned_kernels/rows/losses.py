"""`cross_entropy`, and its fused gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.reduce.team import Team
from tuned_kernels.rows.problem import CROSS_ENTROPY, Geometry, RowProblem
from tuned_kernels.rows.variants import variants_in
from tuned_kernels.runtime import dtypes, faults
from tuned_kernels.runtime.arguments import bounds, compound, i64, pointer, u64
from tuned_kernels.runtime.dtypes import accumulator
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    check_index_dtype,
    common_device,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Features

REDUCTIONS = ("mean", "sum", "none")


@dataclass(frozen=True, kw_only=True)
class _Losses(RowProblem):
    def features(self) -> Features:
        """A workload cannot say that autocast widened the loss, so that shares the plain key."""
        return RowProblem.features(replace(self, formula=_loss_in(self.input.dtype)))


def _loss_in(dtype: torch.dtype) -> str:
    return instantiate("Loss", dtype.itemsize == 2)


@dataclass(frozen=True, kw_only=True)
class _TotalLoss(_Losses):
    """The rows' losses go to scratch memory. A mean has their count in `others`."""

    def scratch(self, geometry: Geometry) -> Sequence[int]:
        return [self.rows.count * 2 * self.computed.itemsize]

    def launches(self, geometry: Geometry) -> list[Launch]:
        types = map(dtypes.stored_ctype, (self.computed, self.output.dtype))
        kernel, count = Kernel(self.source, instantiate("total_losses", *types)), self.rows.count
        arguments = [pointer("void", self.scratch_slot(0)), u64(count)]
        arguments += [pointer("void", each.slot) for each in self.outputs]
        if not self.others:
            arguments.append(u64(0))
        total = Team(min(max(count // 4, 2 * WARP), 1024)).launch(kernel, 1, 16, arguments)
        return [*super().launches(geometry), total] if count else [total]


class _OnLogits(Op[RowProblem]):
    optional = ("count",)

    def __init__(self, name: str, operands: Sequence[str], options: Sequence[str]) -> None:
        variants = variants_in(CROSS_ENTROPY)
        super().__init__(name, operands=operands, options=options, variants=variants)

    def fields(self, input: TensorInfo, target: TensorInfo, ignored: int) -> dict[str, Any]:
        """Validates the logits and the targets. Gives the fields of a problem that those decide."""
        name, dim = self.name, _class_dim(input)
        check_dtype(name, input, dtypes.FLOATS, NotImplementedError)
        if target.dtype.is_floating_point and target.shape == input.shape:
            raise NotImplementedError(f"{name}: target holds probabilities, and must hold classes")
        check_index_dtype(name, target)
        if not input.shape or target.shape != input.shape[:dim] + input.shape[dim + 1 :]:
            raise _Mismatch(
                f"{name}: target has shape {list(target.shape)}, and must have that of input, "
                f"{list(input.shape)}, without the classes in dimension {dim}"
            )
        if not -(2**63) <= ignored < 2**63:
            raise ValueError(f"{name}: ignore_index={ignored} does not fit in 64 bits")
        classes = bounds(faults.op_id(name), input.shape[dim]), i64(ignored)
        settings = compound("Classes", *classes)
        return {"source": CROSS_ENTROPY, "dims": (dim,), "settings": settings, "read": (input,)}


class _Mismatch(ValueError, RuntimeError):
    """PyTorch raises one or the other, by the dimension that differs."""


def _class_dim(input: TensorInfo) -> int:
    return int(len(input.shape) > 1)


def _per_row(tensor: TensorInfo, input: TensorInfo) -> TensorInfo:
    """A tensor of the targets' shape, or of none, as it broadcasts to the logits."""
    dim, shape, strides = _class_dim(input), list(tensor.shape), list(tensor.strides)
    if shape:
        shape.insert(dim, 1)
        strides.insert(dim, 0)
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


class _CrossEntropy(_OnLogits):
    """A mean comes with the count of the targets that were not ignored, for its gradient.

    Autocast may ask for the loss in another `dtype`.
    """

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        name, (ignored, reduction, dtype) = self.name, options
        input, target = (require_tensor(name, each) for each in operands)
        if reduction not in REDUCTIONS:
            raise ValueError(f"{name}: reduction is {reduction!r}, and must be in {REDUCTIONS}")
        fields, device = self.fields(input, target, ignored), common_device(name, (input, target))
        shape, wide = target.shape if reduction == "none" else (), accumulator(input.dtype)
        losses = output = to.describe(shape, dense_strides(shape), dtype or input.dtype, device)
        others = (to.other(1).describe((), (), wide, device),) if reduction == "mean" else ()
        if reduction != "none":
            slot, strides = to.slot + 1 + len(others), dense_strides(target.shape)
            losses = TensorInfo("losses", slot, wide.to_complex(), device, target.shape, strides)
        return (_Losses if reduction == "none" else _TotalLoss)(
            output=output,
            others=others,
            formula=_loss_in(output.dtype),
            plain=(_per_row(target, input), None, None, _per_row(losses, input)),
            anchor=input,
            **fields,
        )


class _CrossEntropyBackward(_OnLogits):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        name = self.name
        grad, input, target = (require_tensor(name, each) for each in operands[:3])
        fields, count = self.fields(input, target, *options), optional_tensor(name, operands[3])
        for each in filter(None, (grad, count)):
            check_dtype(name, each, dtypes.FLOATS)
            if each.shape and each.shape != target.shape:
                raise RuntimeError(
                    f"{name}: {each.name} has shape {list(each.shape)}, and must have none, or "
                    f"{list(target.shape)} as target does"
                )
        device = common_device(name, filter(None, (input, target, grad, count)))
        out = to.describe(input.shape, dense_strides(input.shape), input.dtype, device)
        return RowProblem(
            output=out,
            formula=instantiate("LossGradient", input.dtype.itemsize == 2),
            plain=(*(each and _per_row(each, input) for each in (target, grad, count)), out),
            anchor=out,
            **fields,
        )


_forward = _CrossEntropy(
    "cross_entropy", ("input", "target"), ("ignore_index", "reduction", "dtype")
)
_backward = _CrossEntropyBackward(
    "cross_entropy_backward", ("grad", "input", "target", "count"), ("ignore_index",)
)


def losses_in(dtype: torch.dtype, logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Each row's loss, which may be wider than the logits."""
    return _forward.run((logits, target), (ignore_index, "none", dtype))


@operation(gradient="rows.CROSS_ENTROPY")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits against class indices, as `torch.nn.functional.cross_entropy`.

    Half types are computed in float32, so the logits need no cast. A target out of range counts as
    ignored, and raises `IndexError`. A `weight` and `label_smoothing` are refused.
    """
    if weight is not None or label_smoothing:
        name = "label_smoothing" if weight is None else "weight"
        raise NotImplementedError(f"cross_entropy: {name} is not implemented")
    options = integer("cross_entropy", "ignore_index", ignore_index), reduction, None
    result = _forward.run((input, target), options)
    return result[0] if reduction == "mean" else result


@operation(is_internal=True)
def cross_entropy_backward(
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    count: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """The gradient of the logits, given that of each row's loss, or of all. `count` divides it."""
    ignored = integer("cross_entropy_backward", "ignore_index", ignore_index)
    return _backward.run((grad, input, target, count), (ignored,))
