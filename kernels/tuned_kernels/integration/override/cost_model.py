"""Whether a call on a GPU is worth taking from PyTorch, and what a workload would gain."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from tuned_kernels.elementwise.problem import MapProblem
from tuned_kernels.integration.dry_run import dry_run
from tuned_kernels.integration.override.routes import routes
from tuned_kernels.products.problem import Product
from tuned_kernels.rows.problem import RowProblem
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.planning import dispatch
from tuned_kernels.runtime.planning.call import Call

SMALL = "it is too small to repay a call through Python"
# A call is small unless it is given a tensor of so many bytes, and writes or reads as many.
LEAST_BYTES = 1 << 20
# The host's time for a call in a model, and what a registered op adds to it, taken or declined.
# A product that we take adds nothing, as cuBLAS and cuDNN cost the host as much as an override.
CALL_US, OVERRIDE_US = 26.0, 20.0
# Without a measurement, our kernels are taken to move memory, and multiply, at these rates.
BYTES_PER_US, PRODUCTS_PER_US = 2.6e6, 4e8
_NOISE = 1.02
# A winner loses a little at the sizes that it is lent to, so it must have led PyTorch by this much.
_LENT_LEAD = 1.05


class Estimate(NamedTuple):
    """A `reason` is one to decline. The times are estimates."""

    reason: str | None
    torch_us: float
    saved_us: float = 0.0


def estimate_for(call: Call) -> Estimate:
    problem = call.problem
    sizes = [each.span_bytes for each in problem.outputs]
    if not call.op.touches_part:
        sizes += [each.span_bytes for each in call.inputs if isinstance(each, TensorInfo)]
    products = math.prod(problem.sizes) if isinstance(problem, Product) else 0
    estimate = max(sum(sizes) / BYTES_PER_US, products / PRODUCTS_PER_US)
    # An override looks no further than the arguments, however large the result would be.
    given = [
        each for each in (*call.inputs, *call.destination.outs) if isinstance(each, TensorInfo)
    ]
    largest = max((each.numel * each.dtype.itemsize for each in given), default=0)
    if problem.is_empty or min(max(sizes), largest) < LEAST_BYTES:
        return Estimate(SMALL, estimate)

    choice, row = dispatch.chosen_row(call, call.backend.gpu)
    if choice.variant == "vendor":
        return Estimate("dispatch chose PyTorch's kernel", estimate)
    if row and row.torch_us and choice.source == "tuned":
        if row.time_us > row.torch_us * _NOISE:
            return Estimate("PyTorch's kernel measured faster", row.torch_us)
        return Estimate(None, row.torch_us, max(row.torch_us - row.time_us, 0))
    lead = _usual_lead(call)
    # Only depthwise convolutions are sure to beat NVIDIA's libraries without tuning.
    if isinstance(problem, Product) and "depthwise" not in call.variants:
        lead = row.torch_us / row.time_us if row and row.torch_us else 0
        if lead < _LENT_LEAD or choice.source != "nearest":
            return Estimate("it is a product that has not been tuned", estimate)
    return Estimate(None, estimate * lead, estimate * (lead - 1))


def _usual_lead(call: Call) -> float:
    """PyTorch's time over ours, as the benchmark finds it for calls of this kind."""
    problem, output = call.problem, call.problem.output
    if isinstance(problem, Product):
        return 4.0
    if isinstance(problem, RowProblem):
        return 2.5
    if isinstance(problem, MapProblem):
        tensors = [each for each in call.inputs if isinstance(each, TensorInfo)]
        kinds = {(each.shape, each.strides, each.dtype) for each in (output, *tensors)}
        return 1.05 if len(kinds) == 1 else 2.0  # PyTorch vectorises only the first.
    return 1.25


def gains(path: str | os.PathLike[str], device: torch.device) -> dict[str, int]:
    """By operation, the microseconds that routing it would save over a workload, or else cost.

    The host and the GPU work at once, so a step takes as long as the slower. Operations get the
    host's spare time in the order of what they save for each call.
    """
    counts: Counter[str] = Counter()
    saved: defaultdict[str, float] = defaultdict(float)
    added: defaultdict[str, float] = defaultdict(float)
    routable = {operation for route in routes() for operation in route.operations}
    host_us = gpu_us = 0.0
    for entry, calls in dry_run("enable", path, device):
        for call in calls[:1]:
            estimated = estimate_for(call)
            host_us += entry.count * CALL_US
            gpu_us += entry.count * estimated.torch_us
            if entry.op in routable:
                counts[entry.op] += entry.count
                saved[entry.op] += entry.count * estimated.saved_us
                if estimated.reason or not isinstance(call.problem, Product):
                    added[entry.op] += entry.count * OVERRIDE_US
            else:  # The program calls it by our name, so it has the saving and needs no override.
                gpu_us -= entry.count * estimated.saved_us
    now, found = (host_us, gpu_us), {}
    for op in sorted(counts, key=lambda op: saved[op] / counts[op], reverse=True):
        routed = now[0] + added[op], now[1] - saved[op]
        found[op] = round(max(now) - max(routed))
        now = routed if found[op] > 0 else now
    return found
