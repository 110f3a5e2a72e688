"""Gradients of the ops on rows. Each is one kernel of `rows/backward.py` or `rows/losses.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tuned_kernels.elementwise import mul
from tuned_kernels.gradients.rules import derivatives, jointly
from tuned_kernels.gradients.tensors import wide
from tuned_kernels.reduce import sum
from tuned_kernels.rows import backward, group_norm
from tuned_kernels.rows.losses import cross_entropy_backward

derivatives("softmax", input=lambda grad, result, dim: backward.softmax_backward(grad, result, dim))
derivatives(
    "log_softmax", input=lambda grad, result, dim: backward.log_softmax_backward(grad, result, dim)
)
derivatives(
    "cross_entropy",
    input=lambda grad, input, target, second_result, ignore_index: cross_entropy_backward(
        grad, input, target, second_result, ignore_index
    ),
)


def _declare_norm(name: str, parameters: Sequence[str]) -> None:
    def gradients(needs: set[str], *arguments: Any) -> Sequence[Tensor]:
        has_parameters = not needs.isdisjoint(parameters)
        found = getattr(backward, f"{name}_backward")(*arguments, parameters=has_parameters)
        return found if has_parameters else [found]

    @jointly(name, of=["input", *parameters])
    def plain(
        needs: set[str], grad: Tensor, input: Tensor, normalized_shape: Any, weight: Any, eps: Any
    ) -> Sequence[Tensor]:
        return gradients(needs, grad, input, normalized_shape, weight, eps)

    @jointly(f"add_{name}", of=["x", "residual", *parameters])
    def after_a_sum(
        needs: set[str],
        grads: Any,
        second_result: Tensor,
        normalized_shape: Any,
        weight: Any,
        eps: Any,
    ) -> Sequence[Tensor]:
        normed, summed = grads
        if normed is None:
            return summed, summed
        found = gradients(needs, normed, second_result, normalized_shape, weight, eps, summed)
        return found[0], *found


_declare_norm("layer_norm", ["weight", "bias"])
_declare_norm("rms_norm", ["weight"])


def _by_channel(terms: Tensor) -> Tensor:
    return sum(terms, [0, *range(2, terms.ndim)])


derivatives(
    "group_norm",
    input=backward.group_norm_backward,
    weight=lambda grad, input, num_groups, eps: _by_channel(
        mul(grad, group_norm(wide(input), num_groups, eps=eps))
    ),
    bias=lambda grad: _by_channel(grad),
)
