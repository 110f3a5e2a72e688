"""What the specs of special functions share: SciPy as a reference, and room for its error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Cases, built_in
from conformance.specs.elementwise.cases import function_error, promoted, scattered
from tuned_kernels.runtime.dtypes import FLOATS

NUMBERS = {"3": 3, "0.5": 0.5, "1": 1}
# SciPy gives 0 for some results below this, as a factor of them has underflowed.
_SCIPY_UNDERFLOW = 1e-290
Slack = Callable[..., Tensor | float]


def by_scipy(name: str, *arguments: Tensor) -> Tensor:
    import scipy.special  # It takes a while, and most checks do not need it.

    with numpy.errstate(all="ignore"):
        result = getattr(scipy.special, name)(*(each.numpy(force=True) for each in arguments))
    return torch.as_tensor(numpy.asarray(result), device=arguments[0].device)


def in_double(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function` in double precision, with the dtype and strides of an elementwise result."""
    operation = (torch.sqrt, torch.div, torch.addcmul)[len(arguments) - 1]
    like = operation(*arguments)
    if any(each.dtype != like.dtype for each in arguments if isinstance(each, Tensor)):
        # On the CPU, PyTorch converts an operand by a copy, which may have other strides.
        like = operation(*(_placeholder(each, like.dtype) for each in arguments))
    return like.copy_(at_doubles(function, like, *arguments))


def _placeholder(value: Any, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=dtype, device=value.device)


def cases_around(*points: float) -> Cases:
    def landmarks(fill: values.Fill) -> Tensor:
        """On and beside the poles, zeros and seams."""
        if not fill.is_inexact:
            return values.small_integers(fill)
        offsets = fill.gaussian() * 2.0 ** fill.integers(-30, -3).float() * fill.one_in(2)
        return fill.among(torch.tensor(points, dtype=torch.float64)) + offsets

    def cases(draw: Draw) -> Arguments:
        kind = draw.choice("values", (scattered, landmarks, values.special))
        return call(draw.tensor("input", shapes.shape(draw), values=kind, lead=True))

    return cases


def declare(
    name: str,
    reference: Callable[..., Tensor],
    slack: Slack | Sequence[Slack],
    rule: str,
    relative: Slack | None = None,
    **fields: Any,
) -> None:
    """`slack(exact, *arguments)` is the error allowed beyond 10 ulp, in epsilons.

    `relative(*arguments)` is more, in epsilons of the result, for one that may be near overflow.
    A function of several results may have a slack for each. It has one argument, and no `out`.
    """

    def allowance(answer: Answer, *arguments: Any) -> Tensor:
        exact = answer.exact
        wide = [torch.as_tensor(each, dtype=exact.dtype, device=exact.device) for each in arguments]
        own = slack if callable(slack) else slack[answer.number]
        extra = torch.as_tensor(own(exact, *wide)).nan_to_num(0.0)
        eps = answer.accumulator.eps
        share = (eps * relative(*wide) * exact.abs()).nan_to_num(0.0) if relative else 0
        return function_error(answer, 10) + eps * extra + share + _SCIPY_UNDERFLOW

    fields = {"dtypes": FLOATS, "out": True, **fields}
    judge = within(allowance, f"10 ulp, or 1 for halves{rule}")
    built_in(
        f"special.{name}",
        reference=reference,
        baseline=getattr(torch.special, name, None),
        judge=promoted(judge) if fields["out"] else judge,
        light=True,
        **fields,
    )


def shape_parameters(fill: values.Fill) -> Tensor:
    """From a thousandth to a thousand, evenly in their logarithm."""
    return 2.0 ** (fill.integers(-1000, 1000) / 100)


def shares(fill: values.Fill) -> Tensor:
    return torch.sigmoid(fill.gaussian() * 2.0 ** fill.integers(-4, 4).float())


def small_matrix_shape(draw: Draw) -> tuple[int, int]:
    """For a function of which each element is slow, in the reference too."""
    width = draw.size("width", (5, 1, 64, 129, 1000), most=4096)
    return shapes.size_within(draw, "rows", (3, 1, 0, 32, 70), 4 * width, least=0), width


def at_doubles(function: Callable[..., Tensor], like: Tensor, *arguments: Any) -> Tensor:
    """`function` of the arguments as broadcast doubles, on the device of `like`."""
    wide = (torch.as_tensor(each, dtype=torch.float64, device=like.device) for each in arguments)
    return function(*torch.broadcast_tensors(*wide))
