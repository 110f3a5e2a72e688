"""Specs for `cross_entropy` and its fused gradient."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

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

_WEIGHTS, _PROBABILITIES = values.between(0.1, 2), values.between(0, 1)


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


def _soft_form(draw: Draw, input: Recipe, target: Recipe, ignored: int) -> tuple[Recipe, int, Any]:
    """Now and then, for our own kernels: probabilities, class weights, a smoothing, or several."""
    forms, options = (*[""] * 9, "s", "w", "p", "sw", "swp", "sp"), dict[str, Any]()
    form = draw.choice("smoothed, weighted, probabilities", forms) if draw.extended else ""
    if "s" in form:
        options["label_smoothing"] = draw.choice("label_smoothing", (0.1, 0.1, 1.0))
    if "w" in form:
        weight = draw.tensor("weight", (_classes(input),), values=_WEIGHTS)
        options["weight"] = replace(weight, frozen=True)
    if "p" in form:
        return draw.tensor("target", input.shape, values=_PROBABILITIES), -100, options
    return target, ignored, options


def _loss_cases(draw: Draw) -> Arguments:
    input, target, ignored = _logits_and_targets(draw)
    target, ignored, options = _soft_form(draw, input, target, ignored)
    if ignored != -100:
        options["ignore_index"] = ignored
    if (reduction := draw.choice("reduction", ("mean", "none", "sum"))) != "mean":
        options["reduction"] = reduction
    if draw.extended and draw.dtype.itemsize == 2 and draw.flag("a wider result", one_in=4):
        options["dtype"] = torch.float32
    return call(input, target, **options)


def _cross_entropy(
    input: Tensor, target: Tensor, weight: Any = None, dtype: Any = None, **options: Any
) -> Tensor:
    """PyTorch's CPU kernel adds halves up in halves."""
    wide = torch.promote_types(input.dtype, torch.float32)
    target = target.to(wide) if target.is_floating_point() else target.long()
    weight = weight if weight is None else weight.to(wide)
    found = F.cross_entropy(input.to(wide), target, weight, **options)
    return found.to(dtype or input.dtype).contiguous()


class _Masses(NamedTuple):
    """A row's loss is the sum of `-log softmax` times the mass of each class.

    Each term is a mask of the classes that it is of, and their masses. A mean divides by `divisor`.
    """

    terms: list[tuple[Tensor, Tensor]]
    divisor: Tensor | int

    @classmethod
    def of(
        cls,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        **_: object,
    ) -> _Masses:
        dim, width, everywhere = (
            int(input.ndim > 1),
            _classes(input),
            torch.ones_like(input, dtype=torch.bool),
        )
        by_class = -1, *[1] * (input.ndim - dim - 1)
        weights = (input.new_ones(width) if weight is None else weight).double().view(by_class)
        kept, evened = weights * (1 - label_smoothing), weights * label_smoothing / width
        if target.is_floating_point():
            return cls([(everywhere, kept * target + evened)], input.numel() // width)
        chosen = _by_row(target.long(), input)
        counts = everywhere & (chosen != ignore_index)
        is_chosen = counts & (torch.arange(width, device=input.device).view(by_class) == chosen)
        spread = [(counts, evened)] if label_smoothing else []
        return cls([(is_chosen, kept), *spread], (weights * is_chosen).sum())

    def times(self, factors: Tensor | float) -> Any:
        return sum(torch.where(mask, masses * factors, 0) for mask, masses in self.terms)

    def reduced(self, factors: Tensor | float, reduction: str = "mean", **_: object) -> Tensor:
        terms = self.times(factors)
        if reduction == "none":
            return terms.sum(int(terms.ndim > 1))
        return terms.sum() / (self.divisor if reduction == "mean" else 1)


def _cross_entropy_in_range(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """Losses of doubles overflow where their mean does not. Those are found at a smaller scale."""
    plain, shrink = _cross_entropy(input, *args, **options), 2.0**-64
    if input.dtype is not torch.float64 or plain.isfinite().all() or not input.numel():
        return plain
    dim = int(input.ndim > 1)
    top = input.amax(dim, keepdim=True)
    logs = input * shrink - top * shrink - (input - top).logsumexp(dim, keepdim=True) * shrink
    scaled = _Masses.of(input, *args, **options).reduced(-logs, **options)
    return torch.where(plain.isfinite(), plain, scaled / shrink)


def _is_plain(target: Tensor, weight: Any = None, label_smoothing: float = 0, **_: object) -> bool:
    return weight is None and not label_smoothing and not target.is_floating_point()


def _loss_allowance(answer: Answer, input: Tensor, *args: Any, **options: Any) -> Tensor:
    width, reduction = _classes(input), options.get("reduction", "mean")
    rows, of_a_row = input.numel() // max(width, 1), growth(width) + drift(width)
    relative = 2 if reduction == "none" else 2 + growth(rows) + drift(rows)
    mass: Any = rows if reduction == "sum" else 1
    if not _is_plain(*args, **options):
        mass = _Masses.of(input, *args, **options).reduced(1.0, **options).nan_to_num(0.0)
        relative += of_a_row
    eps, size = answer.accumulator.eps, answer.exact.abs().nan_to_num(0.0, 0.0)
    return 2 * answer.ulp + of_a_row * mass * eps + relative * eps * size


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


def _fill_targets(input: Any, target: Any, **others: Any) -> dict[str, values.Values]:
    targets = _PROBABILITIES if target.dtype.is_floating_point else values.below(_classes(input))
    return {"target": targets, "count": values.ones, "weight": _WEIGHTS}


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
        "smoothing": Invalid(
            _with_targets(0, label_smoothing=1.5), RuntimeError, names="label_smoothing"
        ),
    },
    huge={"rows": _huge_loss},
    baseline=F.cross_entropy,
    fill=_fill_targets,
    typical=lambda *sizes: call(*_typical_loss(*sizes)),
    light=True,
)


def _loss_gradient_cases(draw: Draw) -> Arguments:
    input, target, ignored = _logits_and_targets(draw)
    if draw.extended and draw.flag("with the losses", one_in=4):
        return call(None, input, target, None, ignored)
    grad = draw.tensor("grad", target.shape if draw.flag("a gradient for each row") else ())
    count = None
    if draw.flag("a mean"):
        count = draw.tensor("count", (), torch.float32, values.listed(7), layout="contiguous")
    target, ignored, options = _soft_form(draw, input, target, ignored)
    return call(grad, input, target, count, ignored, **options)


def _by_row(tensor: Tensor, input: Tensor) -> Tensor:
    return tensor.unsqueeze(int(input.ndim > 1)) if tensor.ndim else tensor


def _one(input: Tensor) -> Tensor:
    return torch.ones((), dtype=torch.float64, device=input.device)


def _by_itself(ignore_index: int) -> dict[str, Any]:
    return {"ignore_index": ignore_index, "reduction": "none"}


def _loss_gradient(
    grad: Tensor | None,
    input: Tensor,
    target: Tensor,
    count: Any = None,
    ignore_index: int = -100,
    **options: Any,
) -> Any:
    if grad is None:
        wide = torch.promote_types(input.dtype, torch.float32)
        losses = _cross_entropy(input, target, None, wide, **_by_itself(ignore_index))
        return _loss_gradient(_one(input), input, target, None, ignore_index), losses
    dim, masses = (
        int(input.ndim > 1),
        _Masses.of(input, target, ignore_index=ignore_index, **options).times(1.0),
    )
    scale = _by_row(grad, input).double() / (1 if count is None else count)
    found = (input.double().softmax(dim) * masses.sum(dim, keepdim=True) - masses) * scale
    if not target.is_floating_point():
        found = found.masked_fill(_by_row(target.long(), input) == ignore_index, 0)
    return found.to(input.dtype).contiguous()


def _loss_gradient_allowance(
    answer: Answer,
    grad: Tensor | None,
    input: Tensor,
    target: Tensor,
    count: Any = None,
    ignore_index: int = -100,
    **options: Any,
) -> Tensor:
    if answer.number:
        return _loss_allowance(answer, input, target, **_by_itself(ignore_index))
    if not input.numel():
        return input
    grad = _one(input) if grad is None else grad
    dim, width = int(input.ndim > 1), _classes(input)
    below_maximum = (input.amax(dim, keepdim=True) - input).nan_to_num(0.0, 0.0)
    shares = input.softmax(dim)  # Each multiplies its distance first, as twice that may overflow.
    epsilons = (growth(width) + drift(width)) * shares + 2 * (below_maximum * shares)
    scale = _by_row(grad, input).abs() / (1 if count is None else count)
    limits = answer.accumulator
    if not _is_plain(target, **options):  # The masses are rounded, and so is their sum.
        masses = _Masses.of(input, target, ignore_index=ignore_index, **options).times(1.0)
        epsilons = 2 * epsilons * masses.sum(dim, keepdim=True) + 4 * masses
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
