"""An optimizer's step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Inputs, Verify
from conformance.draw import Draw
from conformance.inference.adapters import returning_writes
from conformance.oracles.measured import measured
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Writes
from conformance.specs.foreign.common import (
    FINITE_VALUES,
    at_least_single,
    foreign,
    values_by_name,
)

_ADAMW_WRITES: Writes = {0: "param", 2: "exp_avg", 3: "exp_avg_sq"}


def _adamw_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> tuple[Tensor, ...]:
    p, g, m, v = map(at_least_single, (param, grad, exp_avg, exp_avg_sq))
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps)
    return p * (1 - lr * weight_decay) - lr * update, m, v


def _with_state_in_its_own_dtype(inputs: Inputs) -> Verify:
    """Averages are kept in float32 because a half type would stall them."""
    verify = measured(inputs)
    if inputs.args[2].dtype is inputs.args[0].dtype:
        return verify
    single = inputs.with_floats(Tensor.float)
    verify_state = measured(single)

    def both(got: Sequence[Tensor]) -> None:
        verify(got)
        verify_state([single.native[0], *got[1:]])

    return both


def _adamw_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw, (2, 1, 1, 2, 3, 4))
    kinds = values_by_name(draw, ("grad", "param", "exp_avg"), (*FINITE_VALUES, values.some_nan))
    kinds["exp_avg_sq"] = values.between(0, math.inf)
    step = draw.choice("step", (2, 1, 10, 1000, 100_000))
    if step == 1:
        kinds["exp_avg"] = kinds["exp_avg_sq"] = values.listed(0)
    # The state of half-precision weights is often kept in float32.
    state = torch.float32 if draw.flag("state in float32", one_in=3) else None

    def written(name: str, dtype: torch.dtype | None = None) -> Recipe:
        recipe = draw.tensor(name, shape, dtype, kinds[name], lead=name == "param")
        if all(recipe.strides):
            return replace(recipe, lazy=False)
        return draw.tensor(name, shape, dtype, kinds[name], layout="contiguous")

    return call(
        written("param"),
        draw.tensor("grad", shape, values=kinds["grad"]),
        written("exp_avg", state),
        written("exp_avg_sq", state),
        step,
        lr=draw.choice("lr", (0.5, 1e-3)),
        beta1=draw.choice("beta1", (0.9, 0.5)),
        beta2=draw.choice("beta2", (0.95, 0.999)),
        eps=draw.choice("eps", (1e-6, 1e-8, 1e-3)),
        weight_decay=draw.choice("weight_decay", (0.0, 0.1)),
    )


foreign(
    "adamw_step",
    reference=returning_writes(_adamw_step, _ADAMW_WRITES),
    cases=_adamw_cases,
    fill=lambda **_: {"exp_avg_sq": values.between(0, math.inf)},
    judge=_with_state_in_its_own_dtype,
    writes=_ADAMW_WRITES,
)
