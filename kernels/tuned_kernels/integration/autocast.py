"""Autocast. Which ops it casts differs by device and release, so PyTorch's dispatcher is asked."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import tree_map
from tuned_kernels.elementwise import add, cast
from tuned_kernels.products import linear, linear_act
from tuned_kernels.rows import layer_norm, rms_norm
from tuned_kernels.runtime.declaration import Declaration
from tuned_kernels.runtime.observing import Arguments, restated
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Out
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.registry import OPERATIONS

# Of the ops that autocast has a rule for, these run in its dtype, and these in their widest
# operand's. All others run in float32.
_LOWERED = {"matmul", "mm", "bmm", "mv", "addmm", "linear", "conv1d", "conv2d"}
_PROMOTED = {"atan2", "dot", "index_put", "scatter_add", "cat", "stack", "index_copy"}
# The ops of PyTorch whose rules ours follow, where those have other names.
_TWINS = {
    "linear_act": ["linear"],
    "linear_residual": ["linear"],
    "add_layer_norm": ["layer_norm"],
    "add_rms_norm": ["rms_norm"],
    "group_norm_act": ["group_norm"],
    "square": ["pow"],
    "cross_entropy": ["cross_entropy_loss", "nll_loss"],
    "cross_entropy/soft": ["cross_entropy_loss", "nll_loss"],
    "exclusive_cumsum": ["cumsum"],
    "trace": ["trace", "sum"],
    "cov": ["mm"],
    "corrcoef": ["mm"],
}
_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU"}


def _linear_and_add(x: Tensor, weight: Tensor, residual: Any, bias: Any, precision: str) -> Any:
    if getattr(residual, "dtype", None) is torch.get_autocast_dtype(x.device.type):
        return None
    if weight.ndim > 2:
        return lambda: add(linear_act(x, weight, bias, None), residual)
    return lambda: add(linear(x, weight, bias), residual)


def _add_and_norm(norm: Callable[..., Tensor], count: int) -> Callable[..., Any]:
    """The norm has `count` parameters."""

    def unfused(x: Tensor, residual: Tensor, *others: Any) -> Any:
        parameters, (shape, eps, *offset) = others[:count], others[count:]
        named = {"weight_offset": offset[0]} if offset else {}
        if any(getattr(each, "dtype", None) is torch.float32 for each in (x, residual)):
            return None
        return lambda: (norm(sums := add(x, residual), shape, *parameters, eps, **named), sums)

    return unfused


# Where autocast would give a fused op's steps different dtypes, these give a function that runs
# them one by one.
_UNFUSED: dict[str, Callable[..., Any]] = {
    "linear_residual": _linear_and_add,
    "add_layer_norm": _add_and_norm(layer_norm, 2),
    "add_rms_norm": _add_and_norm(rms_norm, 1),
}


def autocast(op: Op[Any], operands: tuple[Any, ...], options: tuple[Any, ...], out: Out) -> Any:
    """A dispatch layer. As in PyTorch, it leaves float64 alone, and any call with `out=`."""
    if out is not None or not op.is_built_in or not compat.is_any_autocast_enabled():
        return None
    first = next(filter(_is_cast, operands), None)
    if first is None or (twin := _twin(op.name, first.device.type)) is None:
        return None
    floats = [each for each in operands if _is_cast(each)]
    if op.name in _UNFUSED and (unfused := _UNFUSED[op.name](*operands, *options)):
        with restated(lambda call: None):
            return unfused()

    dtype, lower = torch.float32, torch.get_autocast_dtype(floats[0].device.type)
    if twin in _LOWERED or (twin in _PROMOTED and all(each.dtype is lower for each in floats)):
        dtype = lower
    casts: dict[int, Tensor] = {}
    asked: dict[str, torch.dtype] = {}

    def as_cast(call: Arguments) -> Arguments:
        args, kwargs = tree_map(lambda each: casts.get(id(each), each), (call[0], dict(call[1])))
        return args, kwargs | (asked if _takes_dtype(op) else {})

    with restated(as_cast):
        if "dtype" not in op.options or twin in ("cdist", "pdist"):
            casts.update(
                (id(each), cast(each, dtype)) for each in floats if each.dtype is not dtype
            )
            operands = tuple([casts.get(id(each), each) for each in operands])
            options = tuple([dtype if isinstance(each, torch.dtype) else each for each in options])
        elif options[place := op.options.index("dtype")] is None:
            asked["dtype"] = dtype  # The kernel converts as it reads.
            options = (*options[:place], dtype, *options[place + 1 :])
    with compat.DisableAutocast():
        return op.run(operands, options, out)


def also_under_autocast(call: Call) -> list[Call]:
    """With a recorded call, any other that it stands for: not every operation takes a `dtype`."""
    op, first = call.op, next(iter(call.operands), None)
    is_half = isinstance(first, Tensor) and first.dtype in (torch.float16, torch.bfloat16)
    if not (is_half and call.out is None and op.is_built_in and "dtype" in op.options):
        return [call]
    place = op.options.index("dtype")
    if not _twin(op.name, call.backend.device.type) or _takes_dtype(op) or call.options[place]:
        return [call]
    options = *call.options[:place], torch.float32, *call.options[place + 1 :]
    return [call, Call(op, call.operands, options, None)]


def _takes_dtype(op: Declaration[Any]) -> bool:
    return "dtype" in inspect.signature(OPERATIONS[op.operation]).parameters


def _is_cast(operand: object) -> bool:
    return (
        isinstance(operand, Tensor)
        and operand.is_floating_point()
        and operand.dtype is not torch.float64
        and operand.device.type in _KEYS
        and torch.is_autocast_enabled(operand.device.type)
    )


@cache
def _twin(name: str, device_type: str) -> str | None:
    """The op of PyTorch's that this one follows, if autocast has a rule for it."""
    plain = name.removeprefix("special.").replace(".", "_")
    for twin in _TWINS.get(name, [plain]):
        packet = getattr(torch.ops.aten, twin, None)
        for overload in packet.overloads() if packet else ():
            registered = getattr(packet, overload).name()
            if compat.has_kernel(registered) and compat.has_kernel_for_key(
                registered, _KEYS[device_type]
            ):
                return twin
    return None
