"""What the ops on matrices share: `matmul`'s rules for shapes, and errors that show both sides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tuned_kernels.products.axes import Axes, Loop
from tuned_kernels.products.problem import ARITHMETIC, Product, Ring
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import (
    broadcast_shape,
    broadcast_strides,
    broadcasts_to,
    dense_strides,
)
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, common_device

MULTIPLIED = dtypes.NUMBERS_BUT_BOOL


def shown(*tensors: TensorInfo) -> str:
    return " and ".join(
        f"{each.name} is {dtypes.name(each.dtype)} {list(each.shape)}" for each in tensors
    )


def refusal(op: str, cause: str, *tensors: TensorInfo) -> RuntimeError:
    return RuntimeError(f"{op}: {cause}: {shown(*tensors)}")


def check_dtypes(
    op: str, allowed: tuple[torch.dtype, ...], first: TensorInfo, *others: TensorInfo | None
) -> None:
    """All have one dtype, which is allowed."""
    for other in filter(None, others):
        if other.dtype != first.dtype:
            raise refusal(op, "the dtypes must be the same", first, other)
    if first.dtype not in allowed:
        both = shown(first, *filter(None, others[:1]))
        raise NotImplementedError(f"{op}: the dtype must be one of {dtypes.names(allowed)}: {both}")


def check_ranks(op: str, ranks: Sequence[int], *tensors: TensorInfo) -> None:
    if [len(each.shape) for each in tensors] != list(ranks):
        wanted = " and ".join(map(str, ranks))
        raise refusal(op, f"the operands must have {wanted} dimensions", *tensors)


def arithmetic(dtype: torch.dtype, precision: str = "ieee") -> dict[str, Any]:
    """The fields of a `Product` that multiplies and adds."""
    return {
        "ring": Ring(ARITHMETIC, dtypes.accumulator(dtype)),
        "allows_tf32": dtype is torch.float32 and precision == "tf32",
        "vendor_has_tf32": precision == "tf32",
    }


def contract(
    op: str,
    first: TensorInfo,
    second: TensorInfo,
    to: Destination,
    *,
    kind: type[Product] = Product,
    by_rows: bool = False,
    dtype: torch.dtype | None = None,
    extras: Mapping[str, Operand | None] | None = None,
    **fields: Any,
) -> Product:
    """`first @ second`, or if `by_rows` `first @ second.mT`. `extras` broadcast to the result."""
    if not (first.shape and second.shape):
        raise refusal(op, "each operand needs a dimension", first, second)
    has_m, has_n = len(first.shape) > 1, len(second.shape) > 1
    a = first if has_m else _as_row(first)
    b = _as_row(second) if not has_n else second if by_rows else _transposed(second)
    (m, k), (n, other_k) = a.shape[-2:], b.shape[-2:]
    if k != other_k:
        raise refusal(op, f"the inner sizes {k} and {other_k} differ", first, second)
    try:
        batch = broadcast_shape(op, [replace(each, shape=each.shape[:-2]) for each in (a, b)])
    except RuntimeError:
        raise refusal(op, "the batch dimensions do not broadcast", first, second) from None

    given = {role: each for role, each in (extras or {}).items() if each is not None}
    tensors = {role: each for role, each in given.items() if isinstance(each, TensorInfo)}
    device = common_device(op, [first, second, *tensors.values()])
    shape, dtype = (*batch, *([m] if has_m else []), *([n] if has_n else [])), dtype or first.dtype
    to.require_dtype(dtype)
    output = to.describe(shape, dense_strides(shape), dtype, device)

    strides = {
        "a": list(broadcast_strides(a, (*batch, m, k))),
        "b": list(broadcast_strides(b, (*batch, n, k))),
    }
    strides["a"].insert(-1, 0)
    strides["b"].insert(-2, 0)
    for role, each in {"out": output, **tensors}.items():
        steps = iter(_strides_over(op, each, shape))
        strides[role] = [
            next(steps) if is_there else 0
            for is_there in (*[True] * len(batch), has_m, has_n, False)
        ]
    *batches, down, across, deep = (
        Loop(size, {role: each[number] for role, each in strides.items()})
        for number, size in enumerate((*batch, m, n, k))
    )
    axes = Axes(tuple(reversed(batches)), (down,), (across,), (deep,)).folded()
    return kind(output=output, axes=axes, operands=(first, second), extras=given, **fields)


def _strides_over(op: str, tensor: TensorInfo, shape: Sequence[int]) -> tuple[int, ...]:
    if not broadcasts_to(tensor.shape, shape):
        raise refusal(op, f"{tensor.name} must broadcast to the result's {list(shape)}", tensor)
    return broadcast_strides(tensor, shape)


def _as_row(vector: TensorInfo) -> TensorInfo:
    return replace(vector, shape=(1, *vector.shape), strides=(0, *vector.strides))


def _transposed(tensor: TensorInfo) -> TensorInfo:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (tensor.shape, tensor.strides))
    return replace(tensor, shape=shape, strides=strides)
