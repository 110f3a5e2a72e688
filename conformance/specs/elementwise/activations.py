"""Specs for activation functions, and for the ops that fuse two steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.bounds import Answer, ulps, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Cases, Invalid, built_in
from conformance.specs.common import dense, huge_by_rows
from conformance.specs.elementwise.cases import (
    NOT_A_TENSOR,
    function_error,
    is_extreme,
    is_not_finite,
    mismatched,
    must_stay_in_range,
    operands_cases,
    promoted,
    result_like,
    unary_cases,
    unary_input,
    unsupported,
)
from tuned_kernels.runtime.dtypes import NUMBERS, REALS

_ERRORS = {"number": NOT_A_TENSOR, "integers": unsupported(torch.int32, "input")}

# For an activation of x and its options, the error beyond that of its last steps.
Slack = Callable[..., Tensor]


def _underflow(answer: Answer, x: Tensor, **options: Any) -> Tensor:
    """An exponential that is subnormal may be taken for zero, before x multiplies it."""
    return answer.accumulator.tiny * x.abs().clamp(1, 1000)


def _cancellation(answer: Answer, x: Tensor, **options: Any) -> Tensor:
    """PyTorch multiplies x by 1 + erf or 1 + tanh, which keeps no bits below those of 1."""
    return 4 * answer.accumulator.eps * x.abs().clamp(max=20) + answer.accumulator.tiny


def _rounded_exponent(answer: Answer, x: Tensor, beta: float = 1, **options: Any) -> Tensor:
    """β·x is rounded unless β is a power of two, and an exponential multiplies that error by it."""
    if abs(math.frexp(beta)[0]) == 0.5:
        return _underflow(answer, x)
    epsilons = (-beta * x).clamp(min=0) / 2
    return _underflow(answer, x) + epsilons * answer.accumulator.eps * answer.exact.abs()


def _with_options(**options: tuple[Any, ...]) -> Cases:
    """Cases that leave out an option where None is drawn for it."""

    def cases(draw: Draw) -> Arguments:
        input = unary_input(draw)
        drawn = {name: draw.choice(name, choices) for name, choices in options.items()}
        return call(input, **{name: value for name, value in drawn.items() if value is not None})

    return cases


def _softplus_cases(draw: Draw) -> Arguments:
    """Ours also meets a threshold that lets the exponential overflow."""
    thresholds = (None, 1, *[math.inf] * draw.extended)
    return _with_options(beta=(None, 2, 0.5), threshold=thresholds)(draw)


def _softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """From 80 on, the result is the input to the last bit of a double."""
    return F.softplus(input, beta, min(threshold, 80))


def _activation(name: str, slack: Slack, rule: str, **fields: Any) -> None:
    def allowance(answer: Answer, input: Tensor, **options: Any) -> Tensor:
        return function_error(answer, 6) + slack(answer, input, **options).nan_to_num(0.0)

    judge = promoted(within(allowance, f"6 ulp, or 1 for halves, + {rule}"))
    usual = {"reference": getattr(F, name), "cases": unary_cases, "errors": _ERRORS}
    built_in(name, **{**usual, **fields}, judge=judge, out=True, light=True)


def _bad_approximation(*names: str) -> Invalid:
    sizes: dict[str, tuple[int, ...]] = dict.fromkeys(names, (2,))
    return Invalid(
        lambda draw: call(*dense(draw, **sizes), approximate="fast"),
        RuntimeError,
        names="approximate",
    )


built_in(
    "relu",
    reference=torch.relu,
    cases=unary_cases,
    dtypes=REALS,
    judge=ulps(0),
    out=True,
    errors={"number": NOT_A_TENSOR, "complex": unsupported(torch.complex64, "input")},
    huge={layout: huge_by_rows(layout=layout) for layout in ("offset", "stepped")},
)
_activation(
    "sigmoid",
    _underflow,
    "underflow",
    reference=torch.sigmoid,
    dtypes=(*REALS, torch.bool),
    errors={"number": NOT_A_TENSOR},
)
_activation("silu", _underflow, "underflow")
_activation(
    "gelu",
    _cancellation,
    "4·eps·|x|",
    cases=_with_options(approximate=(None, "tanh")),
    errors={**_ERRORS, "approximate": _bad_approximation("input")},
)
_activation(
    "leaky_relu", _underflow, "underflow", cases=_with_options(negative_slope=(None, 0.25, -2))
)
_activation("elu", _underflow, "underflow", cases=_with_options(alpha=(None, 0.5, 3)))
_activation(
    "softplus",
    _rounded_exponent,
    "underflow and the rounding of β·x",
    cases=_softplus_cases,
    reference=_softplus,
    baseline=F.softplus,
)


def fused(steps: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`steps` as one op: operands are promoted together, and they all decide the strides."""

    def reference(*operands: Any, **options: Any) -> Tensor:
        like = result_like(*operands)
        tensors = (torch.as_tensor(each, device=like.device).to(like.dtype) for each in operands)
        return like.copy_(steps(*tensors, **options))

    return reference


def _gelu_mul_cases(draw: Draw) -> Arguments:
    arguments = operands_cases("ab", draw)
    return call(*arguments.args, approximate="tanh") if draw.flag("tanh") else arguments


def _gated(name: str, gate: Callable[..., Tensor], slack: Slack, **fields: Any) -> None:
    def steps(a: Tensor, b: Any, **options: Any) -> Tensor:
        return gate(a, **options) * b

    def allowance(answer: Answer, a: Tensor, b: Any, **options: Any) -> Tensor:
        """The gate may be rounded to the dtype first, as it is without fusion."""
        limits = torch.finfo(answer.dtype)
        lost = (slack(answer, a) + limits.tiny * limits.eps) * abs(b)
        # An infinite b is met by a gate that may have underflowed, or not.
        is_open = lost.isinf() & (gate(a, **options).abs() <= slack(answer, a) + limits.tiny)
        allowed = answer.ulp + function_error(answer, 8) + lost.nan_to_num(0.0, 0.0)
        return allowed.masked_fill(is_open, torch.inf)

    usual = {"cases": partial(operands_cases, "ab"), "errors": {"shapes": mismatched("a", "b")}}
    judge = promoted(within(allowance, "the gate's bound times |b|, and one more rounding"))
    fields = {**usual, **fields}
    built_in(
        name, reference=fused(steps), baseline=steps, judge=judge, out=True, light=True, **fields
    )


_gated("silu_mul", F.silu, _underflow)
_gated("sigmoid_mul", torch.sigmoid, _underflow)
_gated("relu_mul", torch.relu, lambda answer, a: torch.zeros_like(a), dtypes=REALS)
_gated(
    "gelu_mul",
    F.gelu,
    _cancellation,
    cases=_gelu_mul_cases,
    errors={"shapes": mismatched("a", "b"), "approximate": _bad_approximation("a", "b")},
)


def _two_steps(
    name: str, steps: Callable[..., Tensor], first: Callable[..., Any], gain: Callable[..., Any]
) -> None:
    """`first` is the first step, and `gain` what the second multiplies its error by."""

    def allowance(answer: Answer, a: Any, b: Any, c: Any) -> Tensor:
        limits, zeros = torch.finfo(answer.dtype), torch.zeros_like(answer.ulp)
        size = abs(first(a, b)) + zeros
        carried = limits.eps * (size + limits.tiny) * gain(c)
        overflows = (size > limits.max) & (abs(a) <= limits.max) & (abs(b) <= limits.max)
        if must_stay_in_range(answer):
            overflows = overflows & is_not_finite(answer, c)
        if answer.dtype.is_complex:
            overflows, carried = is_extreme(answer, a, b, c), 4 * carried
        return (answer.ulp + carried.nan_to_num(0.0, 0.0)).masked_fill(overflows, torch.inf)

    built_in(
        name,
        reference=fused(steps),
        baseline=steps,
        cases=partial(operands_cases, "abc"),
        dtypes=NUMBERS,
        judge=promoted(within(allowance, "1 ulp, plus the rounding of the first step")),
        errors={"shapes": mismatched("a", "b", "c")},
        out=True,
        light=True,
    )


_two_steps("mul_add", lambda a, b, c: a * b + c, lambda a, b: a * b, lambda c: 1)
_two_steps("add_mul", lambda a, b, c: (a + b) * c, lambda a, b: a + b, abs)
