"""The checker's bounds on one given call, where drawing cases would take too long."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.bounds import Inputs, as_outputs, is_inexact
from conformance.comparison import Wrong, compare, widened
from conformance.oracles.gradient_bounds import GRADIENT_RULE, gradient_allowances
from conformance.oracles.measured import measured

Function = Callable[..., Any]


def fault_in(function: Function, reference: Function, args: Sequence[Any]) -> str | None:
    """How the results, or else the gradients, differ from the reference's, if they do."""
    try:
        with torch.no_grad():
            inputs, got = Inputs(reference, tuple(args), {}), as_outputs(function(*args))
            if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in inputs.native]:
                return "its result has another shape or dtype"
            measured(inputs)(got)
        verify_gradients(reference, args, backward_pass(function, args)())
    except Wrong as wrong:
        return wrong.message.partition("\n")[0]
    return None


def backward_pass(
    function: Function, args: Sequence[Any], change: Callable[[Tensor], Tensor] = Tensor.detach
) -> Callable[[], Sequence[Tensor]]:
    """Runs the forward pass now, on changed floats. The result runs the backward pass alone."""
    changed = [change(x).detach().requires_grad_() if is_inexact(x) else x for x in args]
    with torch.enable_grad():
        results = as_outputs(function(*changed))
    first = next(filter(is_inexact, args))
    noise = torch.Generator(first.device).manual_seed(1)
    incoming = [
        change(torch.randn(each.shape, generator=noise, device=first.device).to(first.dtype))
        for each in results
    ]
    leaves = list(filter(is_inexact, changed))
    return partial(torch.autograd.grad, results, leaves, incoming, True, materialize_grads=True)


def verify_gradients(
    reference: Function, args: Sequence[Any], got: Sequence[Tensor], *, tf32: bool = False
) -> None:
    """`got` are those of a `backward_pass`. Raises `Wrong`."""

    def gradients(change: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        return backward_pass(reference, args, lambda tensor: change(widened(tensor)))()

    exact, involved = gradients(Tensor.detach), list(filter(is_inexact, args))
    dtypes = [each.dtype for each in got]
    allowances = gradient_allowances(gradients, exact, dtypes, involved, tf32=tf32)
    for number, judged in enumerate(zip(got, exact, allowances, strict=True)):
        compare(*judged, name=f"gradient of argument {number}", rule=GRADIENT_RULE)
