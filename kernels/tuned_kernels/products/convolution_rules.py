"""Validating a convolution's arguments, for it and for its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from tuned_kernels.products.filtering import Sweep
from tuned_kernels.products.template import check_dtypes, refusal
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.flags import conv_precision
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.parsing import integer, integers

Sizes: TypeAlias = int | Sequence[int]
CONVOLVED = dtypes.with_float8(dtypes.INEXACT)
OPTIONS = "stride", "padding", "dilation", "groups", "conv_precision"


def options_of(name: str, stride: Any, padding: Any, dilation: Any, groups: Any) -> tuple[Any, ...]:
    padding = padding if isinstance(padding, str) else integers(name, "padding", padding)
    stride, dilation = integers(name, "stride", stride), integers(name, "dilation", dilation)
    return stride, padding, dilation, integer(name, "groups", groups), conv_precision()


def check_operands(
    name: str,
    rank: int,
    input: TensorInfo,
    weight: TensorInfo,
    bias: TensorInfo | None,
    groups: int,
) -> None:
    if len(weight.shape) != rank + 2 or len(input.shape) - rank not in (1, 2):
        cause = f"weight needs {rank + 2} dimensions, and input as many or one fewer"
        raise refusal(name, cause, input, weight)
    check_dtypes(name, CONVOLVED, input, weight, bias)
    channels, (filters, depth) = input.shape[-rank - 1], weight.shape[:2]
    if groups < 1 or filters < groups or filters % groups or channels != depth * groups:
        cause = f"groups={groups} must divide the filters, and the channels into sets of {depth}"
        raise refusal(name, cause, input, weight)
    if bias and bias.shape != (filters,):
        raise refusal(name, "bias must have an element for each filter", weight, bias)


def sweeps_of(
    name: str, input: TensorInfo, weight: TensorInfo, strides: Any, padding: Any, dilations: Any
) -> list[Sweep]:
    """For x and then y."""
    rank, sweeps = len(weight.shape) - 2, []
    each = partial(_each, name, rank)
    strides, dilations = each("stride", strides, 1), each("dilation", dilations, 1)
    if isinstance(padding, str) and (
        padding not in ("valid", "same") or (padding == "same" and max(strides) > 1)
    ):
        raise RuntimeError(
            f"{name}: padding is {padding!r}, and must be sizes, 'valid', or at stride 1 'same'"
        )
    paddings = each("padding", (0,) if isinstance(padding, str) else padding, 0)
    for dim in range(-1, -1 - rank, -1):
        size, taps = input.shape[dim], weight.shape[dim]
        reach = (taps - 1) * dilations[dim]
        added = reach if padding == "same" else 2 * paddings[dim]
        if taps < 1 or reach >= size + added:
            raise refusal(
                name,
                "the filter must not be empty, or larger than the padded input",
                input,
                weight,
            )
        output = (size + added - reach - 1) // strides[dim] + 1
        sweeps.append(Sweep(size, output, taps, strides[dim], dilations[dim], added // 2))
    return [*sweeps, Sweep(1, 1, 1, 1, 1, 0)][:2]


def _each(op: str, rank: int, name: str, sizes: tuple[int, ...], least: int) -> tuple[int, ...]:
    if len(sizes) not in (1, rank) or not least <= min(sizes) <= max(sizes) < 2**30:
        raise RuntimeError(
            f"{op}: {name} is {list(sizes)}, and must be a number from {least} to 2^30, "
            "or one for each dimension of the filter"
        )
    return sizes * (rank // len(sizes))
