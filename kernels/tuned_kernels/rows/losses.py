"""`cross_entropy`, and its fused gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.reduce.template import with_ones
from tuned_kernels.rows.extents import given_tensors
from tuned_kernels.rows.loss_problem import LogitRows, Losses, TotalLoss, loss_formula
from tuned_kernels.rows.problem import CROSS_ENTROPY, SOFT_TARGETS, RowProblem
from tuned_kernels.rows.variants import variants_in
from tuned_kernels.runtime import dtypes, faults
from tuned_kernels.runtime.arguments import bounds, compound, i64
from tuned_kernels.runtime.dtypes import accumulator
from tuned_kernels.runtime.layout import dense_strides, lie_alike
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    Out,
    TensorInfo,
    check_dtype,
    check_index_dtype,
    check_result_dtype,
)
from tuned_kernels.runtime.parsing import integer, real
from tuned_kernels.runtime.public import operation

REDUCTIONS = ("mean", "sum", "none")
_LOSS_AND_GRADIENT = Path(__file__).with_name("loss_and_gradient.cu")


class _OnLogits(Op[RowProblem]):
    """An op named ".../soft" ends in class weights and a smoothing, and takes probabilities."""

    optional = ("count", "weight")

    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        options: Sequence[str],
        source: Path = CROSS_ENTROPY,
    ) -> None:
        self._is_soft = name.endswith("/soft")
        self._source = SOFT_TARGETS if self._is_soft else source
        if self._is_soft:
            operands, options = (*operands, "weight"), (*options, "label_smoothing")
        super().__init__(
            name, operands=operands, options=options, variants=variants_in(self._source)
        )

    def fields(
        self, operands: Sequence[Operand], options: Sequence[Any]
    ) -> tuple[dict[str, TensorInfo], dict[str, Any]]:
        """The validated tensors by name, and the fields of a problem that both directions share.

        The target is renamed "index" or "probabilities".
        """
        name, ignored = self.operation, options[0]
        given = given_tensors(name, operands)
        input, target, weight = given["input"], given.pop("target"), given.get("weight")
        given[self._kind_of(target, input, ignored)], dim = target, _class_dim(input)
        for role, each in given.items():
            if role != "index":
                check_dtype(name, each, dtypes.STORED_FLOATS, NotImplementedError)
        if weight and weight.shape != input.shape[dim : dim + 1]:
            raise RuntimeError(
                f"{name}: weight has shape {list(weight.shape)}, and must have an element for each "
                f"of the {input.shape[dim]} classes"
            )
        if not -(2**63) <= ignored < 2**63:
            raise ValueError(f"{name}: ignore_index={ignored} does not fit in 64 bits")
        read: tuple[TensorInfo | None, ...] = (input,)
        if self._is_soft:
            read += given.get("probabilities"), weight and _per_class(weight, input)
        classes = bounds(faults.op_id(name), input.shape[dim]), i64(ignored)
        return given, {
            "source": self._source,
            "dims": (dim,),
            "settings": compound("Classes", *classes),
            "read": read,
            "copies": 2 if any(read[1:]) else 1,  # Their loads need registers too.
            "smoothing": options[-1] if self._is_soft else None,
        }

    def _kind_of(self, target: TensorInfo, input: TensorInfo, ignored: int) -> str:
        name, dim = self.operation, _class_dim(input)
        if input.shape and target.dtype.is_floating_point and target.shape == input.shape:
            if ignored >= 0:
                raise RuntimeError(
                    f"{name}: ignore_index is {ignored}, and probabilities have none"
                )
            return "probabilities"
        check_index_dtype(name, target)
        if not input.shape or target.shape != _row_shape(input):
            raise _Mismatch(
                f"{name}: target has shape {list(target.shape)}, and must have that of input, "
                f"{list(input.shape)}, without the classes in dimension {dim}"
            )
        return "index"


class _Mismatch(ValueError, RuntimeError):
    """PyTorch raises one or the other."""


def _class_dim(input: TensorInfo) -> int:
    return int(len(input.shape) > 1)


def _row_shape(input: TensorInfo) -> tuple[int, ...]:
    dim = _class_dim(input)
    return input.shape[:dim] + input.shape[dim + 1 :]


def _per_row(tensor: TensorInfo | None, input: TensorInfo) -> TensorInfo | None:
    """A tensor with an element for each row, or with one, as it broadcasts to the logits."""
    if tensor is None or not tensor.shape:
        return tensor
    return with_ones(tensor, [_class_dim(input)])


def _per_class(weight: TensorInfo, input: TensorInfo) -> TensorInfo:
    ones = (1,) * (len(input.shape) - _class_dim(input) - 1)
    return replace(weight, shape=(*weight.shape, *ones), strides=(*weight.strides, *ones))


class _CrossEntropy(_OnLogits):
    """A mean comes with its divisor, for its gradient."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        name, (_, reduction, dtype, *_) = self.operation, options
        given, fields = self.fields(operands, options)
        if reduction not in REDUCTIONS:
            raise ValueError(f"{name}: reduction is {reduction!r}, and must be in {REDUCTIONS}")
        input, rows, device = given["input"], _row_shape(given["input"]), given["input"].device
        natural = dtypes.promoted(input.dtype, given.get("probabilities", input).dtype)
        dtype = natural if dtype is None else dtype
        check_result_dtype(name, dtype, dtypes.STORED_FLOATS)
        shape, wide = rows if reduction == "none" else (), accumulator(input.dtype)
        losses = output = to.describe(shape, dense_strides(shape), dtype, device)
        others = (to.other(1).describe((), (), wide, device),) if reduction == "mean" else ()
        if reduction != "none":
            slot = to.slot + 1 + len(others)
            losses = TensorInfo(
                "losses", slot, wide.to_complex(), device, rows, dense_strides(rows)
            )
        return (Losses if reduction == "none" else TotalLoss)(
            output=output,
            others=others,
            formula=loss_formula("Loss", fields["smoothing"], input.dtype, output.dtype),
            plain=(_per_row(given.get("index"), input), None, None, _per_row(losses, input)),
            anchor=input,
            **fields,
        )


class _CrossEntropyBackward(_OnLogits):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        given, fields = self.fields(operands, options)
        input, by_row = given["input"], list(map(given.get, ("index", "grad", "count")))
        for each in filter(None, by_row):
            if each.shape and each.shape != _row_shape(input):
                raise RuntimeError(
                    f"{self.operation}: {each.name} has shape {list(each.shape)}, and must have "
                    f"none, or {list(_row_shape(input))} as the losses do"
                )
        out = to.describe(input.shape, dense_strides(input.shape), input.dtype, input.device)
        return LogitRows(
            output=out,
            formula=loss_formula("LossGradient", fields["smoothing"], input.dtype),
            plain=(*(_per_row(each, input) for each in by_row), out),
            anchor=out,
            in_place=_overwritten(input, out),
            **fields,
        )


class _LossesAndGradient(_OnLogits):
    """The gradient of the sum of the rows' losses, and those losses."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        given, fields = self.fields(operands, options)
        input, rows, device = given["input"], _row_shape(given["input"]), given["input"].device
        out = to.describe(input.shape, dense_strides(input.shape), input.dtype, device)
        losses = to.other(1).describe(rows, dense_strides(rows), accumulator(input.dtype), device)
        return LogitRows(
            output=out,
            others=(losses,),
            formula=loss_formula("LossAndGradient", None, input.dtype),
            plain=(_per_row(given["index"], input), _per_row(losses, input), None, out),
            anchor=out,
            in_place=_overwritten(input, out),
            **fields,
        )


def _overwritten(input: TensorInfo, out: TensorInfo) -> frozenset[int]:
    return frozenset([input.slot] if lie_alike(input, out) else [])


_forward, _soft_forward = (
    _CrossEntropy(name, ("input", "target"), ("ignore_index", "reduction", "dtype"))
    for name in ("cross_entropy", "cross_entropy/soft")
)
_backward, _soft_backward = (
    _CrossEntropyBackward(name, ("grad", "input", "target", "count"), ("ignore_index",))
    for name in ("cross_entropy_backward", "cross_entropy_backward/soft")
)
_with_losses = _LossesAndGradient(
    "cross_entropy_backward/with_losses", ("input", "target"), ("ignore_index",), _LOSS_AND_GRADIENT
)


def parsed_smoothing(op: str, smoothing: Any) -> float:
    if not 0 <= (smoothing := real(op, "label_smoothing", smoothing)) <= 1:
        raise _Mismatch(f"{op}: label_smoothing must be from 0 to 1, and is {smoothing}")
    return smoothing


def is_plain_loss(target: Any, weight: Any, smoothing: Any) -> bool:
    return (
        weight is None
        and smoothing == 0
        and getattr(target, "dtype", None) not in dtypes.STORED_FLOATS
    )


def _as_wide_as(target: Any, logits: Any) -> Any:
    """The kernel computes as the logits need, and probabilities in float64 need more."""
    is_wider = getattr(target, "dtype", None) is torch.float64
    is_narrow = getattr(logits, "dtype", None) in set(dtypes.STORED_FLOATS) - {torch.float64}
    return cast(logits, torch.float64) if is_wider and is_narrow else logits


@operation(
    gradient={
        "cross_entropy": "rows.CROSS_ENTROPY",
        "cross_entropy/soft": "rows.SOFT_CROSS_ENTROPY",
    }
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The loss of logits against classes or probabilities, as `F.cross_entropy`.

    Half types are computed in float32, and `dtype=torch.float32` returns the loss in that, so the
    logits need no cast. A class out of range counts as ignored, and raises `IndexError`.
    """
    options = integer("cross_entropy", "ignore_index", ignore_index), reduction, dtype
    if is_plain_loss(target, weight, label_smoothing):
        result = _forward.run((input, target), options)
    else:
        smoothing = parsed_smoothing("cross_entropy", label_smoothing)
        result = _soft_forward.run(
            (_as_wide_as(target, input), target, weight), (*options, smoothing)
        )
    return result[0] if reduction == "mean" else result


@operation(is_internal=True)
def cross_entropy_backward(
    grad: Tensor | None,
    input: Tensor,
    target: Tensor,
    count: Tensor | None = None,
    ignore_index: int = -100,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Any:
    """The gradient of the logits, given that of each row's loss, or of all. `count` divides it.

    For plain classes, `grad` and `count` may both be None. It then gives the gradient of the sum of
    the losses, and those losses in float32 or wider.
    """
    return logits_gradient((grad, input, target, count), ignore_index, weight, label_smoothing)


def logits_gradient(
    operands: tuple[Any, ...], ignore_index: int, weight: Any, smoothing: float, out: Out = None
) -> Any:
    """`cross_entropy_backward`, where `out` may be the logits."""
    name, (grad, input, target, count) = "cross_entropy_backward", operands
    ignored = integer(name, "ignore_index", ignore_index)
    if is_plain_loss(target, weight, smoothing):
        if grad is None and count is None:
            return _with_losses.run((input, target), (ignored,), out)
        return _backward.run(operands, (ignored,), out)
    options = ignored, parsed_smoothing(name, smoothing)
    return _soft_backward.run((*operands, weight), options, out)
