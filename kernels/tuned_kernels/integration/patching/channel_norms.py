"""A layer norm of an image's channels, which its layer first moves to the last dimension."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels import layout, rows
from tuned_kernels.integration.patching.blocks import BlockSwap, Replacements
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.norms import LAYER_NORM
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import (
    ResultDtypes,
    autocast_dtype,
    in_dtype,
    is_large,
    takes,
)
from tuned_kernels.integration.patching.tracing import Trace

_MOVES = {"permute", "transpose", "movedim"}


class _LayerNorm:
    """Stands for `F.layer_norm`."""

    def __init__(self, device: str) -> None:
        self._device, self._dtypes, self._fast = device, ResultDtypes(), FastPaths(self._run)

    def __call__(
        self, x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> Tensor:
        if is_large(self._device, x) and x.shape[-1:] == normalized_shape and x.numel():
            result = self._fast(None, (x, weight, bias), (eps,))
            if result is not None:
                return result
        return F.layer_norm(x, normalized_shape, weight, bias, eps)

    def _run(self, _: object, operands: Sequence[Any], options: Sequence[Any]) -> Tensor | None:
        x, *affine = operands
        if not takes(self._device, *(given := [each for each in operands if each is not None])):
            return None
        shape, key = x.shape[-1:], (autocast_dtype(self._device), *(a.dtype for a in given))
        dtype = self._dtypes.of(key, lambda: F.layer_norm(x.new_ones(shape), shape, *affine))
        with compat.DisableAutocast():
            return in_dtype(dtype, rows.layer_norm, layout.contiguous(x), shape, *affine, *options)


def recognise(traced: Trace, probe: Probe) -> BlockSwap | None:
    """The moves stay as they were traced."""
    graph, others = traced.graph, [each for each in traced.steps if each not in _MOVES]
    nodes = [each for each in graph.nodes if each.target is F.layer_norm]
    if traced.has_with or not (traced.is_leaf and nodes and len(others) == 1 < len(traced.steps)):
        return None
    norm, (node,) = probe.once(_LayerNorm, partial(_confirmed, probe)), nodes
    fused = Replacements(traced)
    fused.add(LAYER_NORM, [node], norm, *node.args, **node.kwargs)
    return BlockSwap(fused)


def _confirmed(probe: Probe) -> _LayerNorm:
    def run(norm: Any, x: Tensor, *affine: Tensor) -> Tensor:
        return norm(x, x.shape[-1:], *affine)

    call = [probe.randn(*each) for each in ((2, 3, 32), (32,), (32,))]
    probe.confirm(LAYER_NORM, partial(run, rows.layer_norm), partial(run, F.layer_norm), [call])
    return _LayerNorm(probe.device)
