"""Specs for `cross_entropy` and its fused gradient."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, drift, growth, ours_against, within
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import ROW_VALUES, dense, huge_matrix, some_values
from tuned_kernels.runtime.dtypes import INDICES


def _classes(input: Any) -> int:
    return int(input.shape[len(input.shape) > 1])


def _targets(classes: int, ignored: int | None) -> values.Values:
    def targets(fill: values.Fill) -> Tensor:
        chosen = values.below(classes)(fill).long()
        return chosen if ignored is None else chosen.masked_fill(fill.one_in(3), ignored)

    return targets


def _logits_and_targets(draw: Draw) -> tuple[Recipe, Recipe, int]:
    *others, width = shapes.shape(draw, (2, 2, 2, 2, 1, 3, 4))
    shape, dim = (*others[:1], max(width, 1), *others[1:]), int(bool(others))
    kind = some_values(draw, (*ROW_VALUES, values.masked), (values.near_top, values.at_any_scale))
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    dtype = draw.choice("target dtype", (*[torch.int64] * 4, *INDICES * draw.extended))
    ignored = draw.choice("ignored", (None, *[-100] * dtype.is_signed, 0))
    target = draw.tensor("target", others, dtype, _targets(shape[dim], ignored))
    return input, target, -100 if ignored is None else ignored


def _loss_cases(draw: Draw) -> Arguments:
    input, target, ignored = _logits_and_targets(draw)
    options: dict[str, Any] = {} if ignored == -100 else {"ignore_index": ignored}
    if (reduction := draw.choice("reduction", ("mean", "none", "sum"))) != "mean":
        options["reduction"] = reduction
    return call(input, target, **options)


def _cross_entropy(input: Tensor, target: Tensor, weight: None = None, **options: Any) -> Tensor:
    """PyTorch's CPU kernel adds halves up in halves."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    return F.cross_entropy(wide, target.long(), **options).to(input.dtype).contiguous()


def _cross_entropy_in_range(
    input: Tensor, target: Tensor, weight: None = None, **options: Any
) -> Tensor:
    """Losses of doubles overflow where their mean does not. Those are found at a smaller scale."""
    plain, shrink = _cross_entropy(input, target, **options), 2.0**-64
    if input.dtype is not torch.float64 or plain.isfinite().all():
        return plain
    dim = int(input.ndim > 1)
    top = input.amax(dim, keepdim=True)
    logs = input * shrink - top * shrink - (input - top).logsumexp(dim, keepdim=True) * shrink
    return torch.where(plain.isinf(), F.nll_loss(logs, target.long(), **options) / shrink, plain)


def _loss_allowance(answer: Answer, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    width, rows = _classes(input), target.numel()
    reduction = options.get("reduction", "mean")
    per_row = (growth(width) + drift(width)) * (rows if reduction == "sum" else 1)
    relative = 2 if reduction == "none" else 2 + growth(rows) + drift(rows)
    eps, size = answer.accumulator.eps, answer.exact.abs().nan_to_num(0.0, 0.0)
    return 2 * answer.ulp + per_row * eps + relative * eps * size


def _with_targets(*targets: int, shape: tuple[int, ...] = (2,), **options: Any) -> Any:
    return lambda draw: call(
        draw.tensor("input", (2, 3), lead=True),
        draw.tensor("target", shape, torch.int64, values.listed(*targets), layout="contiguous"),
        **options,
    )


def _huge_loss(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    classes = values.below(input.shape[1])
    target = draw.tensor("target", input.shape[:1], torch.int64, classes, layout="contiguous")
    return Arguments((input, target), {"reduction": "none"}, split=(input, target))


def _typical_loss(draw: Draw, rows: int, width: int) -> tuple[Recipe, Recipe]:
    target = draw.tensor("target", (rows,), torch.int64, layout="contiguous")
    return *dense(draw, input=(rows, 8 * width)), target  # type: ignore[return-value]


def _fill_targets(input: Any, **others: Any) -> dict[str, values.Values]:
    return {"target": values.below(_classes(input)), "count": values.ones}


built_in(
    "cross_entropy",
    reference=_cross_entropy,
    cases=_loss_cases,
    judge=ours_against(
        _cross_entropy_in_range,
        within(_loss_allowance, "2 ulp + for each row the bound of a sum, and that of their sum"),
    ),
    errors={
        "target shape": Invalid(
            _with_targets(0, shape=(3,)), ValueError, names="target", mentions="3"
        ),
        "class out of range": Invalid(_with_targets(0, 3), IndexError, names="index", mentions="3"),
        "reduction": Invalid(_with_targets(0, reduction="max"), ValueError, names="reduction"),
    },
    huge={"rows": _huge_loss},
    baseline=F.cross_entropy,
    fill=_fill_targets,
    typical=lambda *sizes: call(*_typical_loss(*sizes)),
    light=True,
)


def _loss_gradient_cases(draw: Draw) -> Arguments:
    input, target, ignored = _logits_and_targets(draw)
    grad = draw.tensor("grad", target.shape if draw.flag("a gradient for each row") else ())
    count = None
    if draw.flag("a mean"):
        count = draw.tensor("count", (), torch.float32, values.listed(7), layout="contiguous")
    return call(grad, input, target, count, ignored)


def _by_row(tensor: Tensor, input: Tensor) -> Tensor:
    return tensor.unsqueeze(int(input.ndim > 1)) if tensor.ndim else tensor


def _loss_gradient(
    grad: Tensor, input: Tensor, target: Tensor, count: Any = None, ignore_index: int = -100
) -> Tensor:
    dim, chosen = int(input.ndim > 1), _by_row(target.long(), input)
    classes = torch.arange(_classes(input), device=input.device)
    is_chosen = classes.view(-1, *[1] * (input.ndim - dim - 1)) == chosen
    scale = _by_row(grad, input).double() / (1 if count is None else count)
    found = (input.double().softmax(dim) - is_chosen.double()) * scale
    return found.masked_fill(chosen == ignore_index, 0).to(input.dtype).contiguous()


def _loss_gradient_allowance(
    answer: Answer,
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    count: Any = None,
    ignore_index: int = -100,
) -> Tensor:
    if not input.numel():
        return input
    dim, width = int(input.ndim > 1), _classes(input)
    below_maximum = (input.amax(dim, keepdim=True) - input).nan_to_num(0.0, 0.0)
    epsilons = (growth(width) + drift(width) + 2 * below_maximum) * input.softmax(dim)
    scale = _by_row(grad, input).abs() / (1 if count is None else count)
    limits = answer.accumulator
    return 2 * answer.ulp + (epsilons * limits.eps * scale).nan_to_num(0.0) + limits.tiny


built_in(
    "cross_entropy_backward",
    reference=_loss_gradient,
    cases=_loss_gradient_cases,
    judge=within(_loss_gradient_allowance, "2 ulp + the bound of softmax × |grad|"),
    fill=_fill_targets,
    typical=lambda draw, *sizes: call(*dense(draw, grad=()), *_typical_loss(draw, *sizes)),
    light=True,
)
