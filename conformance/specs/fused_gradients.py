"""The reference and the bound that the specs of fused gradients share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from conformance.bounds import Inputs, Verify, open_on_overflow
from conformance.comparison import compare, widened
from conformance.oracles.gradient_bounds import GRADIENT_RULE, gradient_allowances


def by_autograd(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [widened(each).detach().requires_grad_() for each in inputs]
        # A copy, as autograd may hand back `grad` itself, which would count as a view.
        return list(torch.autograd.grad(function(*leaves), leaves, widened(grad).clone()))


def by_rounding(inputs: Inputs, totals: Sequence[Tensor] = ()) -> Verify:
    """The bound of any gradient: see `oracles/gradient_bounds.py`.

    The results after the first may be sums over the rows, whose `totals` are Σ|terms|.
    """

    def reference(change: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        return inputs.wide.with_floats(change).native

    exact, dtypes = inputs.wide.native, [each.dtype for each in inputs.native]
    allowances = gradient_allowances(reference, exact, dtypes, [*inputs.tensors, *inputs.native])
    accumulator = torch.finfo(torch.promote_types(dtypes[0], torch.float32))
    for number, total in enumerate(totals[: len(allowances) - 1], start=1):
        allowances[number] = open_on_overflow(allowances[number], total, accumulator)

    def verify(got: Sequence[Tensor]) -> None:
        for number, compared in enumerate(zip(got, exact, allowances, strict=True)):
            compare(*compared, name=f"result {number}", rule=GRADIENT_RULE)

    return verify
