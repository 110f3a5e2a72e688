"""Tracking a kernel's calls to torch, so that its allocations get poison and guards."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from conformance.comparison import bits
from conformance.engine.guarded_memory import Guarded
from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import tree_leaves

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_INITIALISED = {"clone", "zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full"}
# Besides allocating and making views, an op of ours may resize `out` and read a size back.
_NO_WORK = {"resize_", "as_strided_", "_local_scalar_dense", "promote_types", "_unsafe_view"}
# These only wrap a sparse tensor's parts, and read none of them.
_NO_WORK |= {"_sparse_coo_tensor_with_dims_and_tensors", "sparse_compressed_tensor", "is_coalesced"}
_BELOW_MODES = compat.keyset_full_after(compat.DispatchKey.Python)


class AllocationTracker(compat.ModeWithoutDynamo):
    """Afterwards, `allocations` holds the guarded memory, and `work` the ops that computed."""

    def __init__(self, poison: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._poison = poison
        self.allocations: list[tuple[Guarded, str]] = []
        self.work: list[str] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a compiled kernel would be checked in its eager form.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if not (name in UNINITIALISED or name in _NO_WORK or func.is_view):
            self.work.append(str(func))
        if func.namespace not in ("aten", "prim", "prims", "profiler"):
            return self._look_inside(func, args, kwargs)
        if name == "resize_" and math.prod(args[1]) > args[0].numel():
            self._release(args[0])
        result = func(*args, **kwargs)
        if name in UNINITIALISED or name in _INITIALISED:
            return self._guard(result, keep_values=name in _INITIALISED)
        return result

    def _look_inside(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a custom op with this mode still on, to see the allocations within it."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not tensors:
            return func(*args, **kwargs)
        keys = compat.dispatch_keys(max(tensors, key=lambda tensor: tensor.is_cuda))
        with self:
            return func.redispatch(keys & _BELOW_MODES, *args, **kwargs)

    def _guard(self, tensor: Tensor, *, keep_values: bool) -> Tensor:
        is_plain = tensor.layout == torch.strided and tensor.device.type in ("cpu", "cuda")
        if not is_plain or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            return tensor
        memory = Guarded(tensor.untyped_storage().nbytes(), tensor.device, self._poison)
        guarded = memory.view(tensor.dtype, tensor.shape, tensor.stride())
        if keep_values:
            bits(guarded).copy_(bits(tensor))
        self.allocations.append((memory, f"{list(tensor.shape)}"))
        return guarded

    def _release(self, tensor: Tensor) -> None:
        """Moves a tensor to memory that can grow."""
        if not tensor.untyped_storage().resizable():
            copy = tensor.clone()
            tensor.set_(copy.untyped_storage(), 0, copy.shape, copy.stride())
