"""What a forward and a backward pass through our autograd cost the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from conformance.recipes import call
from tuner.benchmarks import HostCost, Inputs


def _both_passes(op: str, inputs: Inputs, baseline: Callable[..., Any]) -> HostCost:
    return HostCost(f"{op} and its backward", op, inputs, baseline=baseline, with_backward=True)


ROWS = [
    _both_passes("rms_norm", lambda t: call(t.randn(8, 64), (64,), t.randn(64)), F.rms_norm),
    _both_passes(
        "layer_norm", lambda t: call(t.randn(8, 64), (64,), t.randn(64), t.randn(64)), F.layer_norm
    ),
    _both_passes(
        "silu_mul", lambda t: call(t.randn(8, 64), t.randn(8, 64)), lambda a, b: F.silu(a) * b
    ),
]
