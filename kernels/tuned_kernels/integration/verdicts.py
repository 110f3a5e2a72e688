"""Whether a call on a GPU is worth taking from PyTorch, and what a workload would gain."""

from __future__ import annotations

import os
from collections import Counter
from typing import NamedTuple

import torch

from tuned_kernels.integration.rehearsal import rehearsed
from tuned_kernels.products.problem import Product
from tuned_kernels.runtime import dispatch
from tuned_kernels.runtime.op import Call
from tuned_kernels.runtime.operands import TensorInfo

SMALL = "it is too small to repay a call through Python"
# A call is small unless it writes, or reads, a tensor of so many bytes.
LEAST_BYTES = 1 << 20
# What a registered op adds to the host's time for each call, whether taken or declined.
_DETOUR_US = 7.0
# While the GPU works for longer than this, the host gets ahead and its time does not count.
_HOST_BOUND_US = 20.0
# Without a measurement, these estimate PyTorch's time and the part of it that we save.
_BYTES_PER_US, _USUAL_SAVING = 2e6, 0.2
_NOISE = 1.02


class Verdict(NamedTuple):
    """A `reason` is one to decline. The times are estimates."""

    reason: str | None
    torch_us: float
    saved_us: float = 0.0


def verdict_on(call: Call) -> Verdict:
    problem = call.problem
    sizes = [each.span_bytes for each in problem.outputs]
    # A gather reads no more than it writes, however large its source.
    if not any(word in call.op.operation for word in ("index", "gather", "embedding")):
        sizes += [each.span_bytes for each in call.inputs if isinstance(each, TensorInfo)]
    estimate = sum(sizes) / _BYTES_PER_US
    if problem.is_empty or max(sizes) < LEAST_BYTES:
        return Verdict(SMALL, estimate)

    choice, row = dispatch.chosen_row(call, call.backend.gpu)
    if choice.variant == "vendor":
        return Verdict("tuning chose PyTorch's kernel", estimate)
    if row and row.torch_us and choice.source == "tuned":
        if row.time_us > row.torch_us * _NOISE:
            return Verdict("PyTorch's kernel measured faster", row.torch_us)
        return Verdict(None, row.torch_us, max(row.torch_us - row.time_us, 0))
    # Only depthwise convolutions are sure to beat NVIDIA's libraries without tuning.
    if isinstance(problem, Product) and "depthwise" not in call.variants:
        return Verdict("it is a product that has not been tuned", estimate)
    return Verdict(None, estimate, estimate * _USUAL_SAVING)


def gains(path: str | os.PathLike[str], device: torch.device) -> Counter[str]:
    """By operation, the microseconds that routing it would save over a workload, or else cost."""
    found: Counter[str] = Counter()
    for entry, calls in rehearsed("enable", path, device):
        for verdict in map(verdict_on, calls[:1]):
            detour = _DETOUR_US * (verdict.torch_us < _HOST_BOUND_US)
            found[entry.op] += round(entry.count * (verdict.saved_us - detour))
    return found
