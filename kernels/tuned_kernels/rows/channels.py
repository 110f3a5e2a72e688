"""Batch and group norms that may end in a residual and an activation, and their fused gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.layout import copy_
from tuned_kernels.rows.extents import check_groups, given_tensors
from tuned_kernels.rows.planes import Differentiating, Normalising, Planes, PlanesProblem
from tuned_kernels.runtime import aliasing, dtypes
from tuned_kernels.runtime.layout import preserved_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    check_result_dtype,
)
from tuned_kernels.runtime.parsing import flag, integer, real
from tuned_kernels.runtime.planning.introspection import is_tracing
from tuned_kernels.runtime.public import operation

ACTIVATIONS = ("relu", "relu6", "hardswish", "silu", "gelu", None)
_RUNNING, _STATISTICS = ("running_mean", "running_var"), ("mean", "spread")


class _OnPlanes(Op[PlanesProblem]):
    def __init__(self, name: str, operands: Sequence[str], options: Sequence[str] = ()) -> None:
        options = "num_groups", "training", "eps", "activation", *options
        super().__init__(name, operands=operands, options=options, variants=[Planes()])

    def checked(
        self, operands: Sequence[Operand], options: Sequence[Any]
    ) -> tuple[dict[str, TensorInfo], Any]:
        """The tensors that were given, by name, and how many statistics there are."""
        name, (groups, _, _, activation, *_) = self.name, options
        given = given_tensors(name, operands)
        if activation not in ACTIVATIONS:
            raise ValueError(f"{name}: activation is {activation!r}, and must be in {ACTIVATIONS}")
        shape = given["input"].shape
        if len(shape) < 2 and shape != (0,):  # PyTorch takes that one.
            raise RuntimeError(f"{name}: input has shape {list(shape)}, and needs channels")
        channels = shape[min(len(shape) - 1, 1)]
        if groups is not None:
            check_groups(name, groups, channels, shape)
        count = shape[0] * groups if groups and channels else channels
        wanted = dict.fromkeys(("weight", "bias", *_RUNNING), (channels,))
        wanted |= dict.fromkeys(_STATISTICS, (count,))
        for each in given.values():
            check_dtype(name, each, dtypes.STORED_FLOATS, NotImplementedError)
            if each.shape != (right := wanted.get(each.name, shape)):
                raise RuntimeError(
                    f"{name}: {each.name} has shape {list(each.shape)}, and must have "
                    f"{list(right)}, as input has {list(shape)}"
                )
        return given, count

    def fields(
        self, given: Mapping[str, TensorInfo], options: Sequence[Any], result: torch.dtype
    ) -> dict[str, Any]:
        groups, training, eps, activation, *_ = options
        computed = dtypes.accumulator(dtypes.promoted(given["input"].dtype, result))
        # Beside a normal number, the squares that underflow do not count.
        if not eps >= (least := torch.finfo(computed).tiny if training else 0):
            raise ValueError(f"{self.name}: eps is {eps}, and must be at least {least:.3g}")
        fields = {name: given.get(name) for name in ("input", "weight", "bias")}
        settings = {"groups": groups, "frozen": not training, "eps": eps, "activation": activation}
        return {**fields, **settings, "computed": computed}


class _Norm(_OnPlanes):
    """In training it also returns the means and the standard deviations.

    It updates any running statistics in place. A graph would not see that, so there it `returns`
    their new values last. The momentum is an operand, as it may never repeat.
    """

    optional = ("weight", "bias", "residual", *_RUNNING)

    def __init__(self, name: str) -> None:
        super().__init__(name, ("input", *self.optional, "momentum"), ["dtype", "returns"])

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Normalising:
        (*tensors, momentum), (groups, training, *_, dtype, returns) = operands, options
        given, count = self.checked(tensors, options)
        input, residual, device = given["input"], given.get("residual"), given["input"].device
        dtype = input.dtype if dtype is None else dtype
        check_result_dtype(self.name, dtype, dtypes.STORED_FLOATS)
        dtype = dtypes.promoted(dtype, residual.dtype) if residual else dtype
        fields, statistics = self.fields(given, options, dtype), self._running(given, training)
        if training and not groups and count and input.numel == count:
            raise ValueError(
                f"{self.name}: input has shape {list(input.shape)}, and in training needs more "
                "than one value for each channel"
            )
        old = tuple(statistics) if training and input.numel else ()
        returned = tuple(
            to.other(number).describe((count,), (1,), each.dtype, device)
            for number, each in enumerate(old if returns else (), 3)
        )
        if training:
            wide = fields["computed"]
            statistics = [to.other(n).describe((count,), (1,), wide, device) for n in (1, 2)]
        return Normalising(
            output=to.describe(input.shape, preserved_strides(input), dtype, device),
            others=(*statistics, *returned) if training else (),
            updated=() if returns else old,
            running=old + (returned or old),
            encoders={momentum.slot: float},
            mean=statistics[0],
            spread=statistics[1],
            residual=residual,
            **fields,
        )

    def _running(self, given: Mapping[str, TensorInfo], training: bool) -> list[TensorInfo]:
        running = [given[name] for name in _RUNNING if name in given]
        if len(running) == 1:
            raise ValueError(f"{self.name}: give both running_mean and running_var, or neither")
        if not (running or training):
            raise RuntimeError(f"{self.name}: running_mean and running_var are needed to evaluate")
        for each in running:
            if training and aliasing.overlaps_itself(each):
                raise RuntimeError(
                    f"{self.name}: the elements of {each.name} share one memory location, and "
                    "cannot be updated. Clone it first."
                )
        return running


class _Backward(_OnPlanes):
    optional = ("mean", "spread", "weight", "bias", "saved")

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Differentiating:
        given, count = self.checked(operands, options)
        input, grad, device = given["input"], given["grad"], given["input"].device
        fields, strides = self.fields(given, options, grad.dtype), preserved_strides(input)
        kinds = (given[x].dtype if x in given else fields["computed"] for x in ("weight", "bias"))
        channels = input.shape[1:2] or (0,)
        others = [to.other(n).describe(channels, (1,), x, device) for n, x in enumerate(kinds, 1)]
        if "saved" in given:
            others.append(to.other(3).describe(input.shape, strides, grad.dtype, device))
        measures = not (fields["frozen"] or given.keys() & _STATISTICS)
        for number, name in enumerate(_STATISTICS):
            if measures:
                slot = to.slot + len(others) + 2 + number
                given[name] = TensorInfo(name, slot, fields["computed"], device, (count,), (1,))
            elif name not in given:
                raise TypeError(f"{self.name}: {name} is None. Only in training may both be.")
        return Differentiating(
            output=to.describe(input.shape, strides, input.dtype, device),
            others=tuple(others),
            mean=given["mean"],
            spread=given["spread"],
            grad=grad,
            saved=given.get("saved"),
            measures=measures,
            **fields,
        )


_batch_norm, _batch_norm_act = _Norm("batch_norm"), _Norm("batch_norm_act")
_group_norm_act = _Norm("group_norm_act")
_backward = _Backward("channel_norm_backward", ("grad", "input", *_Backward.optional))


def _by_batch(
    op: _Norm, operands: tuple[Any, ...], training: bool, momentum: float, eps: float, act: Any
) -> Tensor:
    name, running, is_traced = op.name, operands[4:], is_tracing()
    options = None, flag(name, "training", training), real(name, "eps", eps), act, None, is_traced
    found = op.run((*operands, real(name, "momentum", momentum)), options)
    if is_traced and training:
        for old, new in zip(running, found[3:], strict=False):
            copy_(old, new.detach())
    return found[0] if training else found


@operation(gradient="rows.CHANNEL_NORM")
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Brings each channel to mean 0 and variance 1, as `torch.nn.functional.batch_norm`.

    In training it measures the batch, and updates any running statistics in place. Otherwise it
    uses those. The result lies in memory as `input` does.
    """
    operands = input, weight, bias, None, running_mean, running_var
    return _by_batch(_batch_norm, operands, training, momentum, eps, None)


@operation(gradient="rows.CHANNEL_NORM")
def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = "relu",
) -> Tensor:
    """`activation(batch_norm(input, ...) + residual)`, rounded once.

    `activation` is "relu", "relu6", "hardswish", "silu", "gelu" or None. A `residual` has the shape
    of `input`.
    """
    operands = input, weight, bias, residual, running_mean, running_var
    return _by_batch(_batch_norm_act, operands, training, momentum, eps, activation)


@operation(gradient="rows.CHANNEL_NORM")
def group_norm_act(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = "silu",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(group_norm(input, ...) + residual)`, with the activations of `batch_norm_act`.

    The norm's result has any given `dtype`, and lies in memory as `input` does.
    """
    name = _group_norm_act.name
    options = integer(name, "num_groups", num_groups), True, real(name, "eps", eps)
    operands = input, weight, bias, residual, None, None, 0.0
    return _group_norm_act.run(operands, (*options, activation, dtype, False))[0]


@operation(is_internal=True)
def channel_norm_backward(
    grad: Tensor,
    input: Tensor,
    mean: Tensor | None,
    spread: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    saved: Tensor | None = None,
    num_groups: int | None = None,
    training: bool = True,
    eps: float = 1e-5,
    activation: str | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of the input, the weight and the bias of a batch norm, or of a group norm.

    `spread` is the standard deviation in training, and otherwise the running variance. In training,
    if it and `mean` are None, they are measured again. `saved` is a residual, or for "relu" the
    result. With it, the residual's gradient comes fourth.
    """
    name = _backward.name
    groups = num_groups if num_groups is None else integer(name, "num_groups", num_groups)
    options = groups, flag(name, "training", training), real(name, "eps", eps), activation
    return _backward.run((grad, input, mean, spread, weight, bias, saved), options)
