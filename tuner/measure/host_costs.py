"""What a call costs the host, beside eager PyTorch's."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import tuned_kernels as kernels
from conformance.measuring import timing
from tuned_kernels.runtime.registry import OPERATIONS
from tuner.benchmarks import HostCost, Tensors
from tuner.measure.benchmark import Record


def measure(row: HostCost, device: torch.device) -> Record:
    call = row.inputs(Tensors(device))
    works = [partial(each, *call.args, **call.kwargs) for each in (OPERATIONS[row.op], row.eager)]
    if row.with_backward:
        leaves = [each.requires_grad_() for each in call.args if isinstance(each, Tensor)]
        grad = torch.ones_like(works[0]())
        works = [partial(_both_passes, each, leaves, grad) for each in works]
    ours_us, eager_us = timing.host_us(works, device)
    return {
        "name": row.name,
        "eager_us": round(eager_us, 1),
        "ours_us": round(ours_us, 1),
        "limit": row.limit,
        "met": ours_us <= row.limit * eager_us,
    }


def _both_passes(forward: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor) -> object:
    return torch.autograd.grad(forward(), leaves, grad)


def two_shapes_us(device: torch.device) -> dict[str, float]:
    """The host's time for a call when the op's last plan is never the one that it needs."""
    first, second = (torch.zeros(rows, 8, device=device) for rows in (8, 9))
    works = [
        lambda add=add: (add(first, first), add(second, second)) for add in (kernels.add, torch.add)
    ]
    ours, eager = timing.host_us(works, device, calls=100)
    return {"ours": round(ours / 2, 1), "eager": round(eager / 2, 1)}


def new_shape_us(device: torch.device) -> float:
    """The host's time for a call that needs a plan but no kernel, as each new length does."""
    bias = torch.zeros(64, device=device)
    inputs = [torch.zeros(length, 64, device=device) for length in range(1000, 1201)]
    kernels.add(inputs.pop(), bias)
    started = time.perf_counter()
    for each in inputs:
        kernels.add(each, bias)
    return round(1e6 * (time.perf_counter() - started) / len(inputs))
