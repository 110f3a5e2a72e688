"""Liger-Kernel's forms of our ops, for the calls that the benchmark makes."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.measuring.timing import Work
from conformance.recipes import Arguments
from tuner.benchmarks import Benchmark
from tuner.benchmarks.models import saved_statistics

PACKAGE = "liger_kernel"
_LAYER_NORM_EPS, _RMS_NORM_EPS = 1e-5, torch.finfo(torch.float32).eps


def _module(name: str) -> Any:
    return importlib.import_module(f"{PACKAGE}.{name}")


def _api() -> Any:
    return _module("transformers.functional")


def _silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """Of the two halves of one tensor."""
    whole = gate.as_strided((len(gate), gate.shape[1] + up.shape[1]), gate.stride())
    return _module("ops").LigerFusedGateUpSiLUMulFunction.apply(whole)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Liger turns queries and keys together, in place."""
    _api().liger_rope(*x.chunk(2), cos, sin)
    return x


def _softmax_backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    block, warps = _module("ops.utils").calculate_settings(output.shape[-1])
    return _module("ops.softmax")._softmax_backward(grad, output, block, warps, False)


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: object, weight: Tensor) -> object:
    statistics = saved_statistics((len(x),), torch.float32, x.device)
    return _module("ops.layer_norm").layer_norm_backward(grad, x, weight, weight, *statistics)


_FORMS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, dim: _api().liger_softmax(x),
    "layer_norm": lambda x, _, *rest: _api().liger_layer_norm(x, *rest, _LAYER_NORM_EPS),
    "rms_norm": lambda x, _, weight: _api().liger_rms_norm(x, weight, _RMS_NORM_EPS),
    "add_rms_norm": lambda x, residual, _, weight: _api().liger_fused_add_rms_norm(
        x, residual, weight, _RMS_NORM_EPS
    ),
    "cross_entropy": lambda *args: _api().liger_cross_entropy(*args),
    "linear_cross_entropy": lambda *args: _api().liger_fused_linear_cross_entropy(*args),
    "silu_mul": _silu_mul,
    "rope": _rope,
    "softmax_backward": _softmax_backward,
    "layer_norm_backward": _layer_norm_backward,
    "pointwise_backward": lambda op, of, grad, operands: _module("ops.swiglu").swiglu_backward(
        *operands, grad
    ),
}


def takes(row: Benchmark) -> bool:
    return row.op in _FORMS


def work(row: Benchmark, call: Arguments) -> Work:
    """It may write to the call's tensors."""
    return partial(row.whole(_FORMS[row.op]), *call.args, **call.kwargs)
