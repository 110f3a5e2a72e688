"""`linear_cross_entropy`: a model's last projection and its loss, on a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.elementwise import add, cast, div, mul, ne, where
from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.elementwise.variants import UNTILED
from tuned_kernels.indexing import index_select
from tuned_kernels.layout import cat, contiguous, full
from tuned_kernels.products.layers import linear
from tuned_kernels.products.matmuls import addmm, matmul
from tuned_kernels.products.wide_totals import add_product
from tuned_kernels.reduce import sum
from tuned_kernels.rows import cross_entropy, cross_entropy_backward
from tuned_kernels.rows.losses import (
    REDUCTIONS,
    is_plain_loss,
    logits_gradient,
    parsed_smoothing,
)
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.observing import announce, observers, restated
from tuned_kernels.runtime.operands import WIDEST_ACCESS, Out, check_result_dtype
from tuned_kernels.runtime.parsing import integer, real
from tuned_kernels.runtime.planning.introspection import is_tracing
from tuned_kernels.runtime.public import never_compiled, operation
from tuned_kernels.runtime.tensor_maps import LINE_BYTES

_NAME = "linear_cross_entropy"
# The most logits that exist at once. Each chunk costs a pass over the weight's gradient, so they
# should be few.
MOST_LOGITS = 1 << 28
LEAST_ALIGNED = 1 << 20  # Fewer logits are not worth rows that start at aligned addresses.
_NO_GRADIENTS = (False,) * 3


class _Cap(Elementwise):
    is_elementwise = False  # It is only a step, which no formula may call.


_cap = _Cap(
    f"{_NAME}/cap",
    "cap * tanh(logits / cap)",
    forms={"gradient": "grad / (cosh(logits / cap) * cosh(logits / cap))"},
    operands={"logits": Role.TENSOR, "cap": Role.VALUE, "grad": Role.TENSOR},
    dtypes=dtypes.FLOATS,
    variants=UNTILED,
)


class _Loss(NamedTuple):
    ignore_index: int
    reduction: str
    smoothing: float
    cap: float | None
    class_weight: Tensor | None

    def of_rows(self, logits: Tensor, target: Tensor) -> Tensor:
        """The logits are capped already."""
        return cross_entropy(
            logits,
            target,
            self.class_weight,
            ignore_index=self.ignore_index,
            reduction="none",
            label_smoothing=self.smoothing,
            dtype=dtypes.accumulator(logits.dtype),
        )

    def gradient(self, grad: Tensor, logits: Tensor, target: Tensor) -> Tensor:
        """That of the capped logits, in their place, given that of each row's loss."""
        return self._backward(grad, logits, target, _reused(logits))

    def with_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """`gradient` for the sum of the losses, and `of_rows`."""
        wide = dtypes.accumulator(logits.dtype)
        if not is_plain_loss(target, self.class_weight, self.smoothing):
            losses, one = (
                self.of_rows(logits, target),
                full((), 1, dtype=wide, device=logits.device),
            )
            return self.gradient(one, logits, target), losses
        out = None if is_tracing() else (logits, _empty(logits, len(logits), dtype=wide))
        return self._backward(None, logits, target, out)

    def _backward(self, grad: Tensor | None, logits: Tensor, target: Tensor, out: Out) -> Any:
        """`cross_entropy_backward` takes no `out`, so observers are told of its call here."""
        operands = grad, logits, target, None
        options = self.ignore_index, self.class_weight, self.smoothing
        if observers and not is_tracing():
            announce("cross_entropy_backward", cross_entropy_backward, operands + options, {})
        return logits_gradient(operands, *options, out)


def _reused(tensor: Tensor | None) -> Tensor | None:
    """An `out`. A compiled graph would copy the tensor first, so there it is None."""
    return None if is_tracing() else tensor


def _empty(beside: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`new_empty` would copy a lazily negated tensor."""
    return torch.empty(shape, dtype=dtype or beside.dtype, device=beside.device)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else cast(tensor, dtype)


def _chunks(rows: int, weight: Tensor) -> list[slice]:
    classes, most = weight.shape[0], MOST_LOGITS
    if 2 * weight.numel() <= most // 2:  # A pass over its gradient costs little.
        most //= 2
    if rows * classes <= most:
        return [slice(None)]
    count = min(ceil_div(rows * classes, most), rows)
    step = ceil_div(rows, count)
    step = round_up(step, 128) if step > 128 else step  # Whole tiles.
    return [slice(start, start + step) for start in range(0, rows, step)]


def _row_shape(target: Tensor) -> torch.Size:
    return target.shape[:-1] if target.is_floating_point() else target.shape


def _flat(tensor: Tensor, rows: torch.Size) -> Tensor:
    """Its first dimensions, which are `rows`, as one."""
    if len(rows) == 1:
        return tensor
    return contiguous(tensor).view(math.prod(rows), *tensor.shape[len(rows) :])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else cat(parts)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Their rows start at aligned addresses, or each of the three products would be slow."""
    classes, size = weight.shape[0], x.dtype.itemsize
    if is_tracing() or classes * size % WIDEST_ACCESS == 0 or len(x) * classes < LEAST_ALIGNED:
        return linear(x, weight, bias)
    out = _empty(x, len(x), round_up(classes, LINE_BYTES // size))[:, :classes]
    return matmul(x, weight.T, out=out) if bias is None else addmm(bias, x, weight.T, out=out)


def _with_product(total: Tensor | None, a: Tensor, b: Tensor, *, is_whole: bool) -> Tensor:
    """A total of several parts is never kept in a half type."""
    if a.dtype.itemsize == 2 and not is_whole:
        return add_product(a, b, total, out=_reused(total))
    return matmul(a, b) if total is None else addmm(total, a, b, out=_reused(total))


def _passes(
    loss: _Loss, tensors: Sequence[Any], needs: Sequence[bool], grad: Tensor | None = None
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Each chunk's losses, and their sum's gradients for x, weight and bias, as `needs` asks.

    Given the `grad` of each row's loss, it finds only the gradients.
    """
    x, weight, bias, target = tensors
    grad = None if grad is None else _flat(grad, grad.shape)
    target, chunks = _flat(target, _row_shape(target)), _chunks(x.shape[0], weight)
    losses, of_x, of_weight, of_bias = [], [], None, None
    for rows in chunks:
        logits = _logits(x[rows], weight, bias)
        slopes = _cap.run((logits, loss.cap)) if loss.cap else logits
        if not any(needs):
            losses.append(loss.of_rows(slopes, target[rows]))
        elif grad is None:
            slopes, found = loss.with_gradient(slopes, target[rows])
            losses.append(found)
        else:
            slopes = loss.gradient(grad[rows], slopes, target[rows])
        if loss.cap and any(needs):
            slopes = _cap.run((logits, loss.cap, slopes), ("gradient",), _reused(logits))
        if needs[0]:
            of_x.append(matmul(slopes, weight))
        if needs[1]:
            of_weight = _with_product(of_weight, slopes.T, x[rows], is_whole=len(chunks) == 1)
        if needs[2]:
            part = sum(slopes, 0, dtype=dtypes.accumulator(x.dtype))
            of_bias = part if of_bias is None else add(of_bias, part)
        del logits, slopes
    return losses, [_joined(of_x) if of_x else None, of_weight, of_bias]


def _count(loss: _Loss, target: Tensor, dtype: torch.dtype) -> Tensor:
    """The divisor of a mean."""
    if target.is_floating_point():
        return full((), math.prod(target.shape[:-1]), dtype=dtype, device=target.device)
    target = _as(target, torch.int64)  # In a narrower type, `ignore_index` would wrap to a class.
    if loss.class_weight is None:
        return sum(ne(target, loss.ignore_index), dtype=dtype)
    classes = _flat(target, target.shape)
    counts = ne(classes, loss.ignore_index)
    weights = index_select(loss.class_weight, 0, where(counts, classes, 0))
    return sum(where(counts, weights, 0), dtype=dtype)


def _reduced(loss: _Loss, by_chunk: Sequence[Tensor], target: Tensor) -> tuple[Tensor, Any]:
    """The result, and a mean's divisor."""
    losses = _joined(by_chunk)
    if loss.reduction == "none":  # Autograd lets no one write to a view.
        return losses.view(_row_shape(target)).detach(), None
    total = sum(losses)
    if loss.reduction == "sum":
        return total, None
    count = _count(loss, target, total.dtype)
    return div(total, count), count


class _Differentiable(torch.autograd.Function):
    """Where one factor scales them all, the forward pass finds the gradients and saves a product.

    In float16 they could overflow before that factor is known, so the logits are then made again.
    """

    @staticmethod
    def forward(context: Any, loss: _Loss, *tensors: Any) -> Tensor:
        x, _, _, target = tensors
        context.loss, context.dtype = loss, x.dtype
        context.is_early = loss.reduction != "none" and x.dtype is not torch.float16
        needs = context.needs_input_grad[1:4] if context.is_early else _NO_GRADIENTS
        losses, gradients = _passes(loss, tensors, needs)
        result, count = _reduced(loss, losses, target)
        kept = gradients if context.is_early else tensors[:3]
        context.save_for_backward(*kept, target, count, loss.class_weight)
        return result

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{_NAME}: its gradient has no backward, so create_graph=True cannot be used"
            )
        # The class weights are there so that a write is noticed.
        *saved, count, _ = context.saved_tensors
        loss, dtype = context.loss, context.dtype
        *gradients, target = saved
        with compat.DisableAutocast():
            if count is not None:
                grad = where(ne(count, 0), div(grad, count), 0)
            if context.is_early:
                gradients = [x if x is None else _scaled(x, grad, dtype) for x in gradients]
            else:
                by_row, needs = grad.expand(_row_shape(target)), context.needs_input_grad[1:4]
                gradients = _passes(loss, saved, needs, by_row)[1]
            return None, *(x if x is None else _as(x, dtype) for x in gradients), None


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, though a total may be wider than its result."""
    return mul(gradient, factor, out=_empty(factor, *gradient.shape, dtype=dtype))


@operation(gradient=NoRules.COMPOSED)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    class_weight: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias).float(), target, ...)`, in bounded memory.

    It holds at most about 2^28 logits at once. `target` has a class, or probabilities, for each row
    of `x`, which may have any leading dimensions. `class_weight` is the loss's `weight`. A
    `softcap` makes each logit `softcap * tanh(logit / softcap)`. The loss is cast to any `dtype`.
    """
    loss = _parsed(ignore_index, reduction, label_smoothing, softcap, class_weight)
    _check_shapes(x, weight, target, {"bias": bias, "class_weight": class_weight})
    if dtype is not None:
        check_result_dtype(_NAME, dtype, dtypes.FLOATS)
    floats = _in_one_dtype({"x": x, "weight": weight, "bias": bias})
    floats[0] = _flat(floats[0], x.shape[:-1])
    with compat.DisableAutocast():
        if torch.is_grad_enabled() and compat.any_requires_grad(*floats):
            with restated(lambda call: None):  # A replay of the call would find no gradients.
                found = _Differentiable.apply(loss, *floats, target)  # type: ignore[no-untyped-call]
        else:
            found, _ = _reduced(loss, _passes(loss, (*floats, target), _NO_GRADIENTS)[0], target)
        return _as(found, dtype or found.dtype)


def _parsed(
    ignore_index: int, reduction: str, smoothing: float, cap: float | None, class_weight: Any
) -> _Loss:
    if reduction not in REDUCTIONS:
        raise ValueError(f"{_NAME}: reduction is {reduction!r}, and must be in {REDUCTIONS}")
    if cap is not None and not 0 < (cap := real(_NAME, "softcap", cap)) < math.inf:
        raise ValueError(f"{_NAME}: softcap must be positive and finite, and is {cap}")
    ignored = integer(_NAME, "ignore_index", ignore_index)
    return _Loss(ignored, reduction, parsed_smoothing(_NAME, smoothing), cap, class_weight)


def _check_shapes(x: Tensor, weight: Tensor, target: Tensor, by_class: dict[str, Any]) -> None:
    given = {"x": x, "weight": weight, "target": target}
    given |= {name: each for name, each in by_class.items() if each is not None}
    for name, each in given.items():
        if not isinstance(each, Tensor):
            raise TypeError(f"{_NAME}: {name} must be a tensor, not {type(each).__name__}")
        if each.layout is not torch.strided:
            raise RuntimeError(f"{_NAME}: {name} is {each.layout}, and must be a dense tensor")
        if name in ("target", "class_weight") and each.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{_NAME}: {name} requires grad, and it has no backward. Detach it.")
    if not x.ndim or weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise RuntimeError(
            f"{_NAME}: weight has shape {list(weight.shape)}, and must have a row for each class, "
            f"as long as the rows of x, which has shape {list(x.shape)}"
        )
    if target.dtype not in (*dtypes.INDICES, *dtypes.FLOATS):
        raise RuntimeError(
            f"{_NAME}: target is {target.dtype}, and must be classes or probabilities"
        )
    classes, rows = weight.shape[:1], x.shape[:-1]
    shapes = dict.fromkeys(by_class, classes)
    shapes["target"] = rows + classes if target.is_floating_point() else rows
    for name, shape in shapes.items():
        if name in given and given[name].shape != shape:
            raise RuntimeError(
                f"{_NAME}: {name} has shape {list(given[name].shape)}, and must have {list(shape)}"
            )


def _in_one_dtype(floats: dict[str, Any]) -> list[Any]:
    """Autocast lowers them, as it would the operands of `linear`."""
    x = floats["x"]
    if torch.is_autocast_enabled(x.device.type):
        lower = torch.get_autocast_dtype(x.device.type)
        for name, each in floats.items():
            if each is not None and each.is_floating_point() and each.dtype is not torch.float64:
                floats[name] = _as(each, lower)
    dtype = floats["x"].dtype
    for name, each in floats.items():
        if each is not None and (each.dtype is not dtype or dtype not in dtypes.FLOATS):
            raise RuntimeError(
                f"{_NAME}: {name} is {each.dtype}, and x, weight and bias must have one of "
                f"{dtypes.names(dtypes.FLOATS)} in common"
            )
    return list(floats.values())
