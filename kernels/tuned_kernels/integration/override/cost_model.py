"""Which calls on a GPU may be worth taking from PyTorch, as far as is known with no timing."""

from __future__ import annotations

import os

import torch

from tuned_kernels.integration.dry_run import dry_run
from tuned_kernels.products.problem import Product
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.planning import dispatch
from tuned_kernels.runtime.planning.call import Call

SMALL = "it is too small to repay a call through Python"
SLOWER = "PyTorch's kernel measured faster"
# A call is small unless it is given a tensor of so many bytes, and writes or reads as many.
LEAST_BYTES = 1 << 20
NOISE = 1.02
# A winner loses a little at the sizes that it is lent to, so it must have led PyTorch by this much.
_LENT_LEAD = 1.05


def reason_to_decline(call: Call) -> str | None:
    problem = call.problem
    sizes = [each.span_bytes for each in problem.outputs]
    if not call.op.touches_part:
        sizes += [each.span_bytes for each in call.inputs if isinstance(each, TensorInfo)]
    # An override looks no further than the arguments, however large the result would be.
    given = [
        each for each in (*call.inputs, *call.destination.outs) if isinstance(each, TensorInfo)
    ]
    largest = max((each.numel * each.dtype.itemsize for each in given), default=0)
    if problem.is_empty or min(max(sizes), largest) < LEAST_BYTES:
        return SMALL

    choice, row = dispatch.chosen_row(call, call.backend.gpu)
    if choice.variant == "vendor":
        return "dispatch chose PyTorch's kernel"
    if row and row.torch_us and choice.source == "tuned":
        return SLOWER if row.time_us > row.torch_us * NOISE else None
    # Only depthwise convolutions are sure to beat NVIDIA's libraries without tuning.
    if isinstance(problem, Product) and "depthwise" not in call.variants:
        lead = row.torch_us / row.time_us if row and row.torch_us else 0
        if lead < _LENT_LEAD or choice.source != "nearest":
            return "it is a product that has not been tuned"
    return None


def may_gain(path: str | os.PathLike[str], device: torch.device, *, takes_all: bool) -> set[str]:
    """The operations of which a workload has a call that we would take."""
    return {
        entry.op
        for entry, calls in dry_run("enable", path, device)
        if calls and (takes_all or not reason_to_decline(calls[0]))
    }
