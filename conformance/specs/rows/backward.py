"""Specs for the fused gradients that autograd and `enable` call.

These check each kernel over its shapes and variants, and let it be tuned. That they add up to the
forward op's gradient is checked under that op's name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, drift, growth
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import dense, some_values
from conformance.specs.fused_gradients import by_autograd, by_rounding
from conformance.specs.ranges import linear_in_first
from conformance.specs.rows.norms import weight_offset
from conformance.specs.rows.softmaxes import softmax_error

_MODERATE = (values.normal, values.small_integers)


def _mismatch(saved: str, *rest: Any) -> dict[str, Invalid]:
    return {
        "shapes": Invalid(
            lambda draw: call(*dense(draw, grad=(2, 3), **{saved: (2, 4)}), *rest),
            RuntimeError,
            names="grad",
        )
    }


def _softmax_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw)
    kind = some_values(draw, (*_MODERATE, values.spike, values.some_nan), (values.near_top,))
    grad = draw.tensor("grad", shape, values=kind, along=dim)
    options = {"from_input": True} if draw.extended and draw.flag("from input") else {}
    return call(grad, draw.tensor("output", shape, lead=True), dim, **options)


def _softmax_backward(name: str, terms: Callable[..., tuple[Tensor, Tensor, Tensor]]) -> None:
    """The gradient is `own - factor * sum(summed)`, for the `terms` own, factor and summed."""

    forward = getattr(torch, name.removesuffix("_backward"))

    def reference(grad: Tensor, output: Tensor, dim: int, from_input: bool = False) -> Tensor:
        result = forward(output.double(), dim) if from_input else output.double()
        own, factor, summed = terms(grad.double(), result)
        return (own - factor * summed.sum(dim, keepdim=True)).to(output.dtype).contiguous()

    def allowance(
        answer: Answer, grad: Tensor, output: Tensor, dim: int, from_input: bool = False
    ) -> Tensor:
        own, factor, summed = terms(grad, forward(output, dim) if from_input else output)
        width = shapes.size_at(tuple(output.shape), dim)
        total = (growth(width) + 2 * output.abs()) * summed.abs().sum(dim, keepdim=True)
        total = total + drift(width) * summed.sum(dim, keepdim=True).abs()
        epsilons = (2 * own.abs() + factor.abs() * total).nan_to_num(0.0, 0.0)
        allowed = 2 * answer.ulp + answer.accumulator.eps * epsilons
        if from_input:
            sizes = own.abs() + 2 * factor.abs() * summed.abs().sum(dim, keepdim=True)
            allowed += (softmax_error(answer, output, dim) * sizes).nan_to_num(0.0, 0.0)
        return allowed

    baseline = getattr(torch, f"_{name}_data")
    built_in(
        name,
        reference=reference,
        cases=_softmax_cases,
        judge=linear_in_first(allowance, "2 ulp + the bound of a sum"),
        errors=_mismatch("output", -1),
        baseline=lambda grad, output, dim: baseline(grad, output, dim, output.dtype),
        light=True,
    )


_softmax_backward("softmax_backward", lambda grad, y: (grad * y, y, grad * y))
_softmax_backward("log_softmax_backward", lambda grad, y: (grad, y.exp(), grad))


def _norm_cases(draw: Draw, *, offsets: bool) -> Arguments:
    shape = shapes.shape(draw, shapes.RANKS[:-1])
    extent = shape[-draw.choice("normalized dims", (*[1] * 5, *[2] * (len(shape) > 1))) :]
    kind = some_values(draw, (*_MODERATE, values.tiny, values.spike), (values.near_limit,))
    is_huge = draw.extended and draw.flag("a huge gradient", one_in=4)
    weight = None if draw.flag("no weight", one_in=5) else draw.tensor("weight", extent)
    rounds = draw.dtype is torch.float32 and draw.flag("also in a half type", one_in=4)
    return call(
        draw.tensor("grad", shape, values=values.near_limit if is_huge else values.normal),
        draw.tensor("input", shape, values=kind, lead=True),
        extent,
        weight,
        1e-5,
        draw.tensor("added", shape) if draw.flag("added", one_in=3) else None,
        not draw.flag("no parameters", one_in=3),
        **{"also_in": torch.bfloat16} if rounds else {},
        **weight_offset(draw, weight) if offsets else {},
    )


def _norm_backward(name: str, *, is_centred: bool) -> None:
    usual_eps = 1e-5 if is_centred else None

    def normalised(x: Tensor, rank: int, eps: float | None) -> Tensor:
        dims = tuple(range(-rank, 0))
        x = x - x.mean(dims, keepdim=True) if is_centred else x
        variance = x.square().mean(dims, keepdim=True)
        return x * (variance + (2.0**-23 if eps is None else eps)).rsqrt()

    def reference(
        grad: Tensor,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = usual_eps,
        added: Tensor | None = None,
        parameters: bool = True,
        also_in: torch.dtype | None = None,
        weight_offset: int = 0,
    ) -> tuple[Tensor, ...]:
        def norm(x: Tensor, weight: Tensor, bias: Tensor | float = 0) -> Tensor:
            return normalised(x, len(normalized_shape), eps) * (weight + weight_offset) + bias

        scale = input.new_ones(normalized_shape) if weight is None else weight
        first, *others = by_autograd(norm, grad, input, scale, *[scale * 0] * is_centred)
        first = (first if added is None else first + added).to(input.dtype).contiguous()
        totals = (each.to(scale.dtype).contiguous() for each in others if parameters)
        return first, *totals, *([first.to(also_in, copy=True)] if also_in else [])

    def totals(
        grad: Tensor,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = usual_eps,
        added: Tensor | None = None,
        parameters: bool = True,
        **_: object,
    ) -> list[Tensor]:
        terms = grad * normalised(input, len(normalized_shape), eps), grad
        count = 1 + is_centred if parameters else 0
        return [each.abs().sum_to_size(normalized_shape) for each in terms[:count]]

    built_in(
        name,
        reference=reference,
        cases=lambda draw: _norm_cases(draw, offsets=not is_centred),
        judge=lambda x: by_rounding(x, totals(*x.wide.args, **x.wide.kwargs)),
        errors=_mismatch("input", (4,)),
        light=True,
    )


_norm_backward("layer_norm_backward", is_centred=True)
_norm_backward("rms_norm_backward", is_centred=False)


def _group_cases(draw: Draw) -> Arguments:
    batch, channels, *positions = shapes.shape(draw, (3, 4, 2))
    shape = batch, channels or 1, *positions
    groups = draw.choice("groups", [n for n in (2, 1, 3, 8, shape[1]) if shape[1] % n == 0])
    weight = None if draw.flag("no weight", one_in=5) else draw.tensor("weight", shape[1:2])
    return call(draw.tensor("grad", shape), draw.tensor("input", shape, lead=True), groups, weight)


def _group_norm_backward(
    grad: Tensor, input: Tensor, num_groups: int, weight: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    def norm(x: Tensor) -> Tensor:
        rows = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
        rows = rows - rows.mean(-1, keepdim=True)
        z = (rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()).view(x.shape)
        return z if weight is None else z * weight.view(-1, *[1] * (x.ndim - 2))

    return by_autograd(norm, grad, input)[0].to(input.dtype).contiguous()


built_in(
    "group_norm_backward",
    reference=_group_norm_backward,
    cases=_group_cases,
    judge=by_rounding,
    typical=lambda draw, rows, width: call(
        *dense(draw, **dict.fromkeys(("grad", "input"), (rows // 192 or 1, 128, width))), 32
    ),
    light=True,
)

_THROUGH: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": lambda grad, x: by_autograd(F.gelu, grad, x)[0],
    "silu": lambda grad, x: by_autograd(F.silu, grad, x)[0],
    "relu": lambda grad, y: grad.masked_fill(y <= 0, 0),
    "sigmoid": lambda grad, y: grad * y * (1 - y),
    "tanh": lambda grad, y: grad * (1 - y * y),
}


def _activation_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw, shapes.RANKS[:-1])
    saved = draw.tensor("saved", shape, values=draw.choice("values", _MODERATE), lead=True)
    return call(draw.tensor("grad", shape), saved, draw.choice("activation", list(_THROUGH)))


def _activation_backward(grad: Tensor, saved: Tensor, activation: str) -> tuple[Tensor, ...]:
    through = _THROUGH[activation](grad.double(), saved.double())
    totals = through.sum_to_size(through.shape[-1:])
    return tuple(each.to(saved.dtype).contiguous() for each in (through, totals))


built_in(
    "activation_backward",
    reference=_activation_backward,
    cases=_activation_cases,
    judge=by_rounding,
    errors=_mismatch("saved", "relu"),
    light=True,
)
