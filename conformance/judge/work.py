"""An estimate of how much work a call to torch is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten.mv: 0, _aten.addmm: 1, _aten.baddbmm: 1}
# These allocate, fill or copy, as the wrapper of any kernel does.
_NO_ARITHMETIC = {
    *("empty", "empty_strided", "zeros", "ones", "full", "zero", "fill", "scalar_tensor", "arange"),
    *("clone", "copy", "to_copy", "lift_fresh", "unsafe_view", "local_scalar_dense", "resize"),
    *("set", "is_pinned", "record_stream"),
}


def tensors_in(tree: object) -> list[Tensor]:
    leaves = compat.tree_leaves(tree)
    return [each for each in leaves if isinstance(each, Tensor) and each.layout == torch.strided]


def shapes_of(tree: object) -> list[torch.Size]:
    return [each.shape for each in tensors_in(tree)]


def work_of(func: Any, args: Sequence[Any], result: object) -> int:
    """The elements that an op reads and writes, and the multiplications of a product."""
    name = func.overloadpacket.__name__.strip("_").removeprefix("new_").removesuffix("_like")
    if func.is_view or name in _NO_ARITHMETIC:
        return 0
    outputs = tensors_in(result)
    work = sum(each.numel() for each in (*tensors_in(args), *outputs))
    if (left := _PRODUCTS.get(func.overloadpacket)) is not None:
        return work + outputs[0].numel() * args[left].shape[-1]
    if func.overloadpacket is _aten.convolution:
        is_transposed = args[6]
        places = (args[0] if is_transposed else outputs[0]).numel()
        return work + places * math.prod(args[1].shape[1:])
    if "scaled_dot_product" in name:
        return work + 2 * args[0].numel() * args[1].shape[-2]
    return work


class WorkMeter(compat.ModeWithoutDynamo):
    """Afterwards, `largest` is the most elements that any result had."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work = self.largest = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.work += work_of(func, args, result)
        if not func.is_view:
            self.largest = max([self.largest, *(each.numel() for each in tensors_in(result))])
        return result
