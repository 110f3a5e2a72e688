"""The last projection fused with its loss. Other people's kernels are held to this spec too."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import summed
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.foreign.common import (
    at_least_single,
    foreign,
    options,
    size_up_to,
    values_by_name,
)
from conformance.specs.products.common import mismatch, on_dense, operands

_CLASSES = (64, 2, 3, 17, 100, 128, 257, 1000, 1024, 4097, 32_769, 50_257)
_WEIGHTS, _PROBABILITIES = values.between(0.1, 2), values.between(0, 1)


def _reference(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    class_weight: Tensor | None = None,
    dtype: torch.dtype | None = None,
    **how: Any,
) -> Tensor:
    logits = input @ weight.T
    logits = logits if bias is None else logits + bias
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    rows, logits = logits.shape[:-1], at_least_single(logits).flatten(0, -2)
    if class_weight is not None:
        how["weight"] = class_weight.to(logits.dtype)
    target = (
        target.reshape_as(logits).to(logits.dtype)
        if target.is_floating_point()
        else target.flatten()
    )
    losses = F.cross_entropy(logits, target, **how).to(dtype or logits.dtype)
    return losses.view(rows) if losses.ndim else losses


def _cases(draw: Draw) -> Arguments:
    # Our op's steps meet large sizes under their own names.
    classes = size_up_to(draw, "classes", _CLASSES, 300 if draw.extended else 100_000, least=2)
    width = size_up_to(draw, "width", (64, 1, 4, 8, 17, 32, 128, 136, 512), 250_000 // classes)
    most = 10_000 if draw.extended else 120_000
    tokens = size_up_to(draw, "tokens", (*shapes.OTHER_SIZES, 257), most // max(classes, width))
    kinds = values_by_name(draw, ("input", "weight"))
    kwargs = options(
        draw,
        ignore_index=(-100, -100, -100, 0),
        label_smoothing=(0.0, 0.0, 0.1),
        reduction=("mean", "mean", "sum", "none"),
    )
    targets = values.below(classes, draw.choice("target values", values.INDEX_SPREADS))
    if draw.flag("some targets are ignored"):
        targets = values.padded(targets, kwargs.get("ignore_index", -100))
    if draw.flag("bias", one_in=4):
        kwargs["bias"] = draw.tensor("bias", (classes,))
    rows: tuple[int, ...] = (tokens,)
    if draw.extended:
        kwargs |= options(draw, softcap=(None, None, 30.0, 0.5))
        rows = (2, tokens) if draw.flag("batched", one_in=4) else rows
    target = draw.tensor("target", rows, torch.int64, targets)
    if draw.extended and draw.flag("class weights", one_in=4):
        weights = draw.tensor("class_weight", (classes,), values=_WEIGHTS)
        kwargs["class_weight"] = replace(weights, frozen=True)
    if draw.extended and "ignore_index" not in kwargs and draw.flag("probabilities", one_in=4):
        target = draw.tensor("target", (*rows, classes), values=_PROBABILITIES)
        target = replace(target, frozen=True)
    return call(
        draw.tensor("input", (*rows, width), values=kinds["input"], lead=True),
        draw.tensor("weight", (classes, width), values=kinds["weight"]),
        target,
        **kwargs,
    )


def _invalid(
    names: str, raises: type[Exception], width: int = 4, rows: int = 3, **how: Any
) -> Invalid:
    def arguments(draw: Draw) -> Arguments:
        target = draw.tensor("target", (rows,), torch.int64, values.below(5))
        return call(draw.tensor("input", (3, 4)), draw.tensor("weight", (5, width)), target, **how)

    return Invalid(arguments, raises, names=names)


def _typical(draw: Draw, rows: int, width: int) -> Arguments:
    target = draw.tensor("target", (rows,), torch.int64, values.below(width))
    depth = max(width // 8, 1)
    return call(draw.tensor("input", (rows, depth)), draw.tensor("weight", (width, depth)), target)


def _fill(weight: Any, target: Any, **_: Any) -> dict[str, values.Values]:
    targets = _PROBABILITIES if target.dtype.is_floating_point else values.below(weight.shape[0])
    return {"target": targets, "class_weight": _WEIGHTS}


foreign(
    "linear_cross_entropy",
    reference=_reference,
    cases=_cases,
    errors={
        "other width": _invalid("weight", RuntimeError, width=6),
        "too few targets": _invalid("target", RuntimeError, rows=2),
        "unknown reduction": _invalid("reduction", ValueError, reduction="total"),
        "smoothing over 1": _invalid("label_smoothing", ValueError, label_smoothing=2.0),
    },
    fill=_fill,
    typical=_typical,
    may_round_result=True,
    has_baseline=True,
    light=True,
)


def _add_product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    product = at_least_single(a) @ at_least_single(b)
    return product if total is None else product + total


def _add_product_cases(draw: Draw) -> Arguments:
    a, b, kind = operands(draw, ("a", "b"), ["matrices"])
    if draw.flag("no total", one_in=4):
        return call(a, b)
    return call(a, b, draw.tensor("total", (a.shape[0], b.shape[1]), torch.float32, kind))


built_in(
    "add_product",
    reference=on_dense(_add_product),
    cases=_add_product_cases,
    dtypes=(torch.bfloat16, torch.float16),
    judge=summed(lambda a, *_, **__: a.shape[1] + 1),
    out=True,
    errors={"shapes": mismatch(("a", "b"), (2, 3), (4, 5))},
    light=True,
)
