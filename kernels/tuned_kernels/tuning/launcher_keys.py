"""The key of a launcher's call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tuned_kernels._torch_compat import keystr, tree_leaves_with_path
from tuned_kernels.runtime import dtypes, layout, sparsity
from tuned_kernels.runtime.variant import Features, Problem
from tuned_kernels.tuning.workload import TensorEntry
from tuning_db.rows import Setting


@dataclass(frozen=True, kw_only=True)
class Arguments(Problem):
    """Nothing is known of what a launcher cares about, so the key holds all that it can see."""

    key_prefix: str
    named: Mapping[str, Any]

    def features(self) -> Features:
        types: list[torch.dtype | None] = []
        traits: dict[str, Setting] = {}
        sizes: dict[str, int] = {}
        for name, value in self.named.items():
            if isinstance(value, tuple | list) and all(self._is_a_size(each) for each in value):
                traits[name] = f"{len(value)} sizes"
            else:
                traits[name] = _describe(value)
        for name, tensor in tensors_in(self.named).items():
            types.append(tensor.dtype)
            if sparsity.is_sparse(tensor):
                *_, indices, values = sparsity.parts(tensor)
                traits[name] = f"{sparsity.layout_name(tensor.layout)} by {indices.dtype}"
                sizes[f"{name}.entries"] = len(values)
            else:
                traits[name] = _arrangement(TensorEntry.of(tensor))
            sizes |= {f"{name}.{dim}": size for dim, size in enumerate(tensor.shape)}
        return Features(self.key_prefix, types, traits, sizes)

    def _is_a_size(self, value: object) -> bool:
        """As in `normalized_shape`, which must not make each width a key of its own."""
        shapes = (each.shape for each in tensors_in(self.named).values())
        return type(value) is int and value > 8 and any(value in shape for shape in shapes)


def tensors_in(named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        name + keystr(path): leaf
        for name, value in named.items()
        for path, leaf in tree_leaves_with_path(value)
        if isinstance(leaf, torch.Tensor)
    }


def _arrangement(tensor: TensorEntry) -> str:
    """What a winner is never lent across. Being right for one row says nothing of two."""
    order = sorted(range(len(tensor.shape)), key=lambda dim: (tensor.strides[dim], -dim))
    if layout.same_layout(tensor.shape, tensor.strides, layout.dense_strides(tensor.shape)):
        words = ["contiguous"]
    else:
        is_dense = layout.same_layout(
            tensor.shape, tensor.strides, layout.dense_strides(tensor.shape, order)
        )
        steps = ",".join(str(stride) if stride < 2 else "n" for stride in tensor.strides)
        words = [f"{'dense' if is_dense else 'strided'} [{steps}]"]
    words += [f"size{dim}={size}" for dim, size in enumerate(tensor.shape) if size < 2]
    if tensor.offset:
        words.append("misaligned")
    if tensor.lazy:
        words.append("lazy")
    return " ".join([dtypes.name(tensor.dtype), *words])


def _describe(value: object) -> Setting:
    if isinstance(value, tuple | list):
        return f"({', '.join(str(_describe(each)) for each in value)})"
    if value is None or isinstance(value, int | str):
        return value
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__
