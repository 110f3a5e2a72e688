"""Gradients of the ops on rows. Nearly all are one fused op of that family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter, Signature
from itertools import product, starmap
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import div, mul
from tuned_kernels.gradients.tensors import as_dtype, wide
from tuned_kernels.layout import copy_, full
from tuned_kernels.reduce import sum
from tuned_kernels.rows import backward, group_norm, log_softmax
from tuned_kernels.rows.channels import ACTIVATIONS, channel_norm_backward
from tuned_kernels.rows.losses import cross_entropy_backward
from tuned_kernels.runtime.dtypes import HALVES, promoted
from tuned_kernels.runtime.gradient import Gradient, Rule, by_operand, joint_rule


def _is_narrow(operands: Sequence[Any], options: Sequence[Any]) -> bool:
    return bool((options[1] or operands[0].dtype).itemsize < 4)


def _of_softmax(differentiate: Callable[..., Tensor]) -> Gradient:
    """A half type or float8 has too few digits for the gradient, so then the input is saved."""
    of_result = by_operand(
        only_for=lambda *call: not _is_narrow(*call),
        input=lambda grad, result, dim: differentiate(grad, result, dim),
    )
    return of_result + by_operand(
        only_for=_is_narrow,
        input=lambda grad, input, dim: differentiate(
            grad, as_dtype(input, grad.dtype), dim, from_input=True
        ),
    )


SOFTMAX = _of_softmax(backward.softmax_backward)
LOG_SOFTMAX = _of_softmax(backward.log_softmax_backward)
CROSS_ENTROPY = by_operand(
    input=lambda grad, input, target, second_result, ignore_index: cross_entropy_backward(
        grad, input, target, second_result, ignore_index
    )
)


def _of_soft_loss(
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Any,
    second_result: Any,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    return cross_entropy_backward(
        grad, input, target, second_result, ignore_index, weight, label_smoothing
    )


def _of_probabilities(
    grad: Tensor, input: Tensor, weight: Any, second_result: Any, label_smoothing: float
) -> Tensor:
    dim = int(input.ndim > 1)
    scale = mul(wide(grad.unsqueeze(dim) if grad.ndim else grad), label_smoothing - 1)
    scale = scale if second_result is None else div(scale, second_result)
    found = mul(log_softmax(wide(input), dim), scale)
    return found if weight is None else mul(found, weight[:, *[None] * (input.ndim - dim - 1)])


SOFT_CROSS_ENTROPY = by_operand(input=_of_soft_loss, target=_of_probabilities)


def _as_wide_as(bias: Tensor, weight: Tensor | None, input: Tensor) -> Tensor | None:
    """The kernel gives the bias's gradient in the weight's dtype, or else in the input's."""
    given = (input if weight is None else weight).dtype
    if (dtype := promoted(given, bias.dtype)) is given:
        return weight
    if weight is None:
        return full(bias.shape, 1, dtype=dtype, device=bias.device)
    return as_dtype(weight, dtype)


def _half_of(x: Any, residual: Any) -> torch.dtype | None:
    """The dtype of a half `x` that is added to float32, as under autocast."""
    dtype, other = (getattr(each, "dtype", None) for each in (x, residual))
    return dtype if dtype in HALVES and other is torch.float32 else None


def _of_norm(
    differentiate: Callable[..., Any], parameters: Sequence[str]
) -> tuple[Gradient, Gradient]:
    """The gradient of the norm, and that of the norm which first adds a residual."""

    def gradients(
        bias: Any,
        needs: set[str],
        offset: Any,
        grad: Tensor,
        input: Tensor,
        shape: Any,
        weight: Any,
        *rest: Any,
        **options: Any,
    ) -> Sequence[Tensor]:
        has_parameters = not needs.isdisjoint(parameters)
        weight = _as_wide_as(bias, weight, input) if "bias" in needs else weight
        options |= {"weight_offset": offset} if offset else {}
        found = differentiate(
            grad, input, shape, weight, *rest, parameters=has_parameters, **options
        )
        return found if isinstance(found, tuple) else [found]

    def plain(
        bias: Any,
        needs: set[str],
        grad: Tensor,
        input: Tensor,
        normalized_shape: Any,
        weight: Any,
        eps: Any,
        weight_offset: Any,
    ) -> Sequence[Tensor]:
        return gradients(bias, needs, weight_offset, grad, input, normalized_shape, weight, eps)

    def after_a_sum(
        half: torch.dtype | None,
        bias: Any,
        needs: set[str],
        grads: Any,
        second_result: Tensor,
        normalized_shape: Any,
        weight: Any,
        eps: Any,
        weight_offset: Any,
    ) -> Sequence[Tensor]:
        normed, summed = grads
        if normed is None:
            return summed, summed
        given = weight_offset, normed, second_result, normalized_shape, weight, eps, summed
        if half is None or "x" not in needs:
            found = gradients(bias, needs, *given)
            return found[0], *found
        *others, of_x = gradients(bias, needs, *given, also_in=half)
        return of_x, *others

    def rule_after_a_sum(half: torch.dtype | None) -> Rule:
        of, function = ["x", "residual", *parameters], partial(after_a_sum, half, *no_bias)
        return Rule(of, function, only_for=lambda operands, _: _half_of(*operands[:2]) is half)

    no_bias = () if "bias" in parameters else (None,)
    return (
        joint_rule(partial(plain, *no_bias), of=["input", *parameters]),
        Gradient(tuple(map(rule_after_a_sum, (None, *HALVES)))),
    )


LAYER_NORM, ADD_LAYER_NORM = _of_norm(backward.layer_norm_backward, ["weight", "bias"])
RMS_NORM, ADD_RMS_NORM = _of_norm(backward.rms_norm_backward, ["weight"])


def _by_channel(terms: Tensor, parameter: Tensor) -> Tensor:
    dtype = promoted(terms.dtype, parameter.dtype)
    return sum(terms, [0, *range(2, terms.ndim)], dtype=None if dtype is terms.dtype else dtype)


def _of_group_norm(
    needs: set[str], grad: Tensor, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: Any
) -> Sequence[Tensor | None]:
    """The kernel on planes totals each channel as it goes, but needs an `eps` that is normal."""
    if "weight" in needs and eps >= torch.finfo(torch.float32).tiny:
        vectors = None, None, weight, bias
        return _of_channel_norm((num_groups, True, eps, None), grad, input, None, vectors)[:3]
    steps: dict[str, Callable[[], Tensor]] = {
        "input": lambda: backward.group_norm_backward(grad, input, num_groups, weight, eps),
        "weight": lambda: _by_channel(
            mul(grad, group_norm(wide(input), num_groups, eps=eps)), weight
        ),
        "bias": lambda: _by_channel(grad, bias),
    }
    return [step() if name in needs else None for name, step in steps.items()]


GROUP_NORM = joint_rule(_of_group_norm, of=["input", "weight", "bias"])


def _of_channel_norm(
    options: Sequence[Any],
    grad: Tensor,
    input: Tensor,
    residual_shape: Any,
    vectors: Sequence[Any],
    saved: Tensor | None = None,
) -> Sequence[Tensor]:
    inner = 1 if input.stride(1) == 1 else -1
    if input.stride(inner) == 1 and grad.stride(inner) != 1:  # Or both would be read singly.
        grad = copy_(torch.empty_like(input, dtype=grad.dtype), grad)
    saved = saved if residual_shape else None
    others: list[Any] = [*vectors, saved, *options]
    found = channel_norm_backward(grad, input, *others)
    return (*found, grad) if saved is None else found


def _channel_norm_rule(training: bool, activation: str | None) -> Rule:
    """Its parameters, and so what is saved, depend on the call's options."""
    statistics = ("second_result", "third_result") if training else ("running_mean", "running_var")
    names = ["num_groups", "training", "eps", "activation", "grad", "input", "residual_shape"]
    names += [*statistics, "weight", "bias"]
    if activation:
        names.append("result" if activation == "relu" else "residual")

    def rule(*given: Any) -> Sequence[Tensor]:
        grad, input, residual_shape = given[4:7]
        return _of_channel_norm(given[:4], grad, input, residual_shape, given[7:11], *given[11:])

    vars(rule)["__signature__"] = Signature(
        [Parameter(x, Parameter.POSITIONAL_ONLY) for x in names]
    )
    of = "input", "weight", "bias", "residual"
    return Rule(of, rule, lambda options: (options[1], options[3]) == (training, activation))


CHANNEL_NORM = Gradient(tuple(starmap(_channel_norm_rule, product((False, True), ACTIVATIONS))))
