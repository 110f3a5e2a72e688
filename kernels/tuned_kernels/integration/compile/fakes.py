"""Tracing the operations that read data back before they know what to launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.indexing import index
from tuned_kernels.integration.compile.custom_op import FAKES, traced_whole
from tuned_kernels.runtime.parsing import detached
from tuned_kernels.runtime.planning.introspection import is_tracing
from tuned_kernels.runtime.registry import STAND_INS
from tuned_kernels.sparse.pruned import Pruned, positions_shape


def whole(
    name: str,
    fake: Callable[..., Any],
    when: Callable[..., bool] = lambda *args, **kwargs: True,
    node: str = "run_and_wait",
) -> None:
    """Calls that pass `when` become one node. `fake` makes empty tensors like their results."""
    FAKES[name] = fake
    STAND_INS[name] = lambda *args, **kwargs: (
        traced_whole(name, args, kwargs, node) if when(*args, **kwargs) else None
    )


def _unknown_size(**limits: int) -> Any:
    return torch.library.get_ctx().new_dynamic_size(**limits)


def _nonzero(input: Tensor, *, out: Tensor | None = None, as_tuple: bool = False) -> Any:
    input = input[None] if as_tuple and not input.ndim else input
    table = traced_whole("nonzero", [detached(input)], {"out": out})
    return table.unbind(1) if as_tuple and table is not None else table


def _masked_select(input: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Any:
    """As `index`, it has a gradient."""
    if not is_tracing():
        return None
    if out is not None:
        raise NotImplementedError("masked_select: out cannot be given in a compiled graph")
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_select: mask is {mask.dtype}, and must be bool")
    return index(*(each[None] for each in torch.broadcast_tensors(input, mask)))


def _fake_bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None:
        return input.new_empty(_unknown_size(), dtype=torch.int64)
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    return weights.new_empty(_unknown_size(), dtype=dtype)


def _fake_repeats(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Tensor:
    size = _unknown_size() if output_size is None else output_size
    if repeats is None or dim is None:
        return input.new_empty(size)
    return input.new_empty(
        [size if n == dim % input.ndim else s for n, s in enumerate(input.shape)]
    )


def _fake_unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Tensor]:
    count, slices = _unknown_size(), input.flatten() if dim is None else input.movedim(dim, 0)
    distinct = input.new_empty(count, *slices.shape[1:]).movedim(0, dim or 0)
    shapes = [input.shape if dim is None else slices.shape[:1]] * return_inverse
    shapes += [torch.Size([count])] * return_counts
    return [distinct, *(input.new_empty(shape, dtype=torch.int64) for shape in shapes)]


def _fake_cov(input: Tensor, **options: Any) -> Tensor:
    rows = input.shape[0] if input.ndim == 2 else 1
    weights = options.get("aweights")
    dtype = torch.result_type(input, 1.0 if weights is None else weights)
    return input.new_empty((rows, rows) if rows != 1 else (), dtype=dtype)


def _prune_24(input: Tensor) -> Pruned | None:
    parts = traced_whole("sparse.prune_24", [input], {}, "run")
    return parts and Pruned(*parts)


STAND_INS.update(nonzero=_nonzero, masked_select=_masked_select)
STAND_INS["sparse.prune_24"] = _prune_24
FAKES["sparse.prune_24"] = lambda input: (
    input.new_empty(input.shape[0], input.shape[1] // 2),
    input.new_empty(positions_shape(*input.shape), dtype=torch.int32),
)
whole(
    "sparse.to_dense_24",
    lambda input: input[0].new_empty(input[0].shape[0], 2 * input[0].shape[1]),
    node="run",
)
FAKES["nonzero"] = lambda input, out: (
    input.new_empty(input.ndim, _unknown_size(), dtype=torch.int64).T
)
whole("bincount", _fake_bincount)
whole("unique", _fake_unique)
whole("histc", lambda input, bins=100, *range, **options: input.new_empty(bins))
whole(
    "one_hot",
    lambda tensor, num_classes=-1: tensor.new_empty(
        *tensor.shape, _unknown_size(min=1), dtype=torch.int64
    ),
    when=lambda tensor, num_classes=-1: num_classes == -1,
)
whole(
    "repeat_interleave",
    _fake_repeats,
    when=lambda input, repeats=None, *args, **kwargs: isinstance(repeats, Tensor | None),
)
whole(
    "cov",
    _fake_cov,
    when=lambda input, correction=1, fweights=None, aweights=None: (
        fweights is not None or aweights is not None
    ),
)
