"""`linear_cross_entropy`: a model's last projection and its loss, on a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.elementwise import add, cast, div, mul, mul_add, ne, sub, where
from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.elementwise.variants import UNTILED
from tuned_kernels.layout import cat, contiguous, full
from tuned_kernels.products.layers import linear
from tuned_kernels.products.matmuls import matmul
from tuned_kernels.reduce import mean, sum
from tuned_kernels.rows import cross_entropy_backward, log_softmax, softmax
from tuned_kernels.rows.losses import REDUCTIONS, losses_in
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.parsing import integer, real
from tuned_kernels.runtime.public import never_compiled, operation

_NAME = "linear_cross_entropy"
# The most logits that exist at once. Each chunk costs a pass over the weight's gradient, so they
# should be few.
MOST_LOGITS = 1 << 28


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

    def of_rows(self, logits: Tensor, target: Tensor) -> Tensor:
        """The logits are capped already."""
        wide = dtypes.accumulator(logits.dtype)
        losses = losses_in(wide, logits, target, self.ignore_index)
        if not self.smoothing:
            return losses
        uniform = mul(mean(log_softmax(logits, 1, dtype=wide), 1), -self.smoothing)
        return where(ne(target, self.ignore_index), mul_add(losses, 1 - self.smoothing, uniform), 0)

    def gradient(self, grad: Tensor, logits: Tensor, target: Tensor) -> Tensor:
        """That of the capped logits, given that of each row's loss."""
        if not self.smoothing:
            return cross_entropy_backward(grad, logits, target, None, self.ignore_index)
        wide = _as(logits, dtypes.accumulator(logits.dtype))
        sharp = cross_entropy_backward(grad, wide, target, None, self.ignore_index)
        uniform = mul(
            sub(softmax(wide, 1), 1 / logits.shape[1]), mul(grad, self.smoothing)[:, None]
        )
        both = mul_add(sharp, 1 - self.smoothing, uniform)
        return _as(where(ne(target, self.ignore_index)[:, None], both, 0), logits.dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else cast(tensor, dtype)


def _chunks(rows: int, classes: int) -> list[slice]:
    if rows * classes <= MOST_LOGITS:
        return [slice(None)]
    count = min(ceil_div(rows * classes, MOST_LOGITS), rows)
    step = ceil_div(rows, count)
    step = round_up(step, 128) if step > 128 else step  # Whole tiles.
    return [slice(start, start + step) for start in range(0, rows, step)]


def _flat(by_row: Tensor) -> Tensor:
    return by_row if by_row.ndim == 1 else contiguous(by_row).view(by_row.numel())


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else cat(parts)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    """A total of several parts is never kept in a half type."""
    if total is None:
        return part
    total = _as(total, dtypes.accumulator(total.dtype))
    return add(total, part, out=total)


def _passes(
    loss: _Loss,
    tensors: Sequence[Any],
    grad: Tensor | None,
    needs: Sequence[bool],
    *,
    finds_losses: bool = True,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Each chunk's losses. With a `grad` for each row, also the gradients of x, weight and bias."""
    x, weight, bias, target = tensors
    target, grad = _flat(target), None if grad is None else _flat(grad)
    losses, of_x, of_weight, of_bias = [], [], None, None
    for rows in _chunks(x.shape[0], weight.shape[0]):
        logits = linear(x[rows], weight, bias)
        capped = _cap.run((logits, loss.cap)) if loss.cap else logits
        if finds_losses:
            losses.append(loss.of_rows(capped, target[rows]))
        if grad is not None:
            slopes = loss.gradient(grad[rows], capped, target[rows])
            slopes = _cap.run((logits, loss.cap, slopes), ("gradient",)) if loss.cap else slopes
            del logits, capped
            if needs[0]:
                of_x.append(matmul(slopes, weight))
            if needs[1]:
                of_weight = _added(of_weight, matmul(slopes.T, x[rows]))
            if needs[2]:
                of_bias = _added(of_bias, sum(slopes, 0, dtype=dtypes.accumulator(x.dtype)))
            del slopes
    return losses, [_joined(of_x) if of_x else None, of_weight, of_bias]


def _count(loss: _Loss, target: Tensor, dtype: torch.dtype) -> Tensor:
    return sum(ne(target, loss.ignore_index), dtype=dtype)


def _reduced(loss: _Loss, by_chunk: Sequence[Tensor], target: Tensor) -> Tensor:
    losses = _joined(by_chunk)
    if loss.reduction == "none":
        return losses.view(target.shape).detach()  # Autograd would let no one write to a view.
    total = sum(losses)
    return total if loss.reduction == "sum" else div(total, _count(loss, target, total.dtype))


class _Differentiable(torch.autograd.Function):
    """Where one factor scales them all, the forward pass finds the gradients and saves a product.

    In float16 they could overflow before that factor is known, so the logits are then made again.
    """

    @staticmethod
    def forward(context: Any, loss: _Loss, *tensors: Any) -> Tensor:
        x, _, _, target = tensors
        context.loss, context.dtype = loss, x.dtype
        context.is_early = loss.reduction != "none" and x.dtype is not torch.float16
        wide = dtypes.accumulator(x.dtype)
        ones = full(target.shape, 1, dtype=wide, device=x.device) if context.is_early else None
        losses, gradients = _passes(loss, tensors, ones, context.needs_input_grad[1:])
        context.save_for_backward(*(gradients if context.is_early else tensors[:3]), target)
        return _reduced(loss, losses, target)

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{_NAME}: its gradient has no backward, so create_graph=True cannot be used"
            )
        loss, dtype, saved = context.loss, context.dtype, context.saved_tensors
        *gradients, target = saved
        with compat.DisableAutocast():
            if loss.reduction == "mean":
                count = _count(loss, target, grad.dtype)
                grad = where(ne(count, 0), div(grad, count), 0)
            if context.is_early:
                gradients = [x if x is None else _scaled(x, grad, dtype) for x in gradients]
            else:
                by_row, needs = grad.expand(target.shape), context.needs_input_grad[1:]
                gradients = _passes(loss, saved, by_row, needs, finds_losses=False)[1]
            return None, *(x if x is None else _as(x, dtype) for x in gradients), None


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, though a total may be wider than its result."""
    return mul(gradient, factor, out=torch.empty(gradient.shape, dtype=dtype, device=factor.device))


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
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias).float(), target, ...)`, in bounded memory.

    It holds at most about 2^28 logits at once. `target` has a class for each row of `x`, which may
    have any leading dimensions. A `softcap` makes each logit `softcap * tanh(logit / softcap)`.
    """
    loss = _parsed(ignore_index, reduction, label_smoothing, softcap)
    _check_shapes(x, weight, target, bias)
    floats = _in_one_dtype({"x": x, "weight": weight, "bias": bias})
    if x.ndim != 2:
        floats[0] = contiguous(floats[0]).view(target.numel(), x.shape[-1])
    with compat.DisableAutocast():
        if torch.is_grad_enabled() and compat.any_requires_grad(*floats):
            return _Differentiable.apply(loss, *floats, target)  # type: ignore[no-untyped-call]
        return _reduced(loss, _passes(loss, (*floats, target), None, ())[0], target)


def _parsed(ignore_index: int, reduction: str, smoothing: float, cap: float | None) -> _Loss:
    if reduction not in REDUCTIONS:
        raise ValueError(f"{_NAME}: reduction is {reduction!r}, and must be in {REDUCTIONS}")
    if not 0 <= (smoothing := real(_NAME, "label_smoothing", smoothing)) <= 1:
        raise ValueError(f"{_NAME}: label_smoothing must be from 0 to 1, and is {smoothing}")
    if cap is not None and not 0 < (cap := real(_NAME, "softcap", cap)) < math.inf:
        raise ValueError(f"{_NAME}: softcap must be positive and finite, and is {cap}")
    return _Loss(integer(_NAME, "ignore_index", ignore_index), reduction, smoothing, cap)


def _check_shapes(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    for name, each in {"x": x, "weight": weight, "target": target, "bias": bias}.items():
        if not isinstance(each, Tensor) and (name, each) != ("bias", None):
            raise TypeError(f"{_NAME}: {name} must be a tensor, not {type(each).__name__}")
    if not x.ndim or weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise RuntimeError(
            f"{_NAME}: weight has shape {list(weight.shape)}, and must have a row for each class, "
            f"as long as the rows of x, which has shape {list(x.shape)}"
        )
    for name, each, shape in (("target", target, x.shape[:-1]), ("bias", bias, weight.shape[:1])):
        if each is not None and each.shape != shape:
            raise RuntimeError(
                f"{_NAME}: {name} has shape {list(each.shape)}, and must have {list(shape)}"
            )
    if target.dtype not in dtypes.INDICES:
        raise RuntimeError(f"{_NAME}: target is {target.dtype}, and must hold class indices")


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
