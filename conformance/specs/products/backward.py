"""Specs for the gradients of convolutions and distances, which autograd calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as nn_grad

from conformance import shapes, values
from conformance.bounds import SUM_RULE, Answer, drift, growth, within
from conformance.comparison import widened
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import dense
from conformance.specs.products.common import product_error
from conformance.specs.products.convolutions import convolution_cases, precision
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS


def _convolution_cases(draw: Draw, *, of_image: bool) -> Arguments:
    input, weight, _, *options = convolution_cases(2, draw).args
    shape = input.shape if len(input.shape) == 4 else (1, *input.shape)
    image, filters = (torch.empty(each, device="meta") for each in (shape, weight.shape))
    result = (shape[0], weight.shape[0], *shape[2:])
    if options[1] != "same":
        result = F.conv2d(image, filters, None, *options).shape
    grad = draw.tensor("grad_output", tuple(result), values=input.values, lead=True)
    if of_image:
        return call(shape, weight, grad, *options)
    return call(draw.tensor("input", shape, values=weight.values), weight.shape, grad, *options)


def _by_autograd(input: Any, weight: Any, grad_output: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """One of the first two is a shape, and gets the gradient."""
    given, size = (weight, input) if isinstance(weight, Tensor) else (input, weight)
    grad = widened(grad_output).contiguous()
    with torch.enable_grad():
        leaf, other = grad.new_zeros(size, requires_grad=True), widened(given).contiguous()
        result = F.conv2d(
            *((leaf, other) if given is weight else (other, leaf)), None, *args, **kwargs
        )
        is_followed = grad.requires_grad or other.requires_grad
        (found,) = torch.autograd.grad(result, leaf, grad, create_graph=is_followed)
    formats = map(compat.suggest_memory_format(), (given, grad_output))
    layout = torch.channels_last if torch.channels_last in formats else torch.contiguous_format
    return found.to(given.dtype).contiguous(memory_format=layout)


def _of_image(
    input_size: Sequence[int], weight: Tensor, grad_output: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    return _by_autograd(input_size, weight, grad_output, *args, **kwargs)


def _image_allowance(answer: Answer, input_size: Any, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    return product_error(answer, weight[:, 0].numel(), precision())


def _filter_allowance(
    answer: Answer, input: Tensor, weight_size: Any, grad_output: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The padding may be zeros that multiply a NaN, or terms that are left out."""
    allowed = product_error(answer, grad_output[:, 0].numel(), precision())
    if not answer.exact.isnan().any():
        return allowed
    marks = [(~each.isfinite()).double() for each in (input, grad_output)]
    pairs = (marks[0], torch.ones_like(marks[1])), (torch.ones_like(marks[0]), marks[1])
    reached = sum(_by_autograd(x, weight_size, grad, *args, **kwargs) for x, grad in pairs)
    return allowed.masked_fill(answer.exact.isnan() & (reached == 0), torch.inf)


def _layer(draw: Draw, rows: int, width: int, *, of_image: bool) -> Arguments:
    """A residual network's."""
    image, filters = (rows // 96 or 1, width // 16, 28, 28), (width // 16, width // 16, 3, 3)
    if of_image:
        return call(image, *dense(draw, weight=filters, grad_output=image), padding=1)
    input, grad = dense(draw, input=image, grad_output=image)
    return call(input, filters, grad, padding=1)


def _wrong_gradient(draw: Draw, *, of_image: bool) -> Arguments:
    given, grad = dense(draw, given=(1, 1, 3, 3), grad_output=(1, 1, 2, 2))
    return call(*((given.shape, given) if of_image else (given, given.shape)), grad)


for _name, _reference, _allowance in (
    ("conv2d_input", _of_image, _image_allowance),
    ("conv2d_weight", _by_autograd, _filter_allowance),
):
    _of_the_image = _name == "conv2d_input"
    built_in(
        _name,
        reference=_reference,
        cases=partial(_convolution_cases, of_image=_of_the_image),
        dtypes=(*FLOATS, *COMPLEX),
        judge=within(_allowance, SUM_RULE),
        errors={
            "shape": Invalid(
                partial(_wrong_gradient, of_image=_of_the_image), RuntimeError, names="grad_output"
            )
        },
        baseline=getattr(nn_grad, _name),
        typical=partial(_layer, of_image=_of_the_image),
        light=True,
    )


def _distance_cases(draw: Draw) -> Arguments:
    batch = draw.choice("batches", {"none": (), "some": (2,)})
    width = draw.size("width", (16, 1, 3, 33, 130, 0), least=0, most=130)
    own = shapes.size_within(draw, "x1 points", (20, 1, 7, 65, 0), width * 8, least=0)
    others = shapes.size_within(draw, "x2 points", (20, 1, 17, 130, 0), width * 8, least=0)
    kind = draw.choice("values", (values.normal, values.small_integers, values.off_centre))
    derivative = draw.choice("derivative", ("direction", "sign", "difference"))
    pairs = *batch, own, others
    return call(
        draw.tensor("grad", pairs, lead=True),
        draw.tensor("x1", (*batch, own, width), values=kind),
        draw.tensor("x2", (*batch, others, width), values=kind),
        draw.tensor("distances", pairs, values=lengths) if derivative == "direction" else None,
        1.0 if derivative == "sign" else 2.0,
    )


def lengths(fill: values.Fill) -> Tensor:
    """Some are 0, as between a point and itself."""
    return (1 + fill.gaussian().abs()) * ~fill.one_in(8)


def _terms(
    grad: Tensor, x1: Tensor, x2: Tensor, distances: Tensor | None = None, p: float = 2.0
) -> Tensor:
    differences, grad = x1.double()[..., None, :] - x2.double()[..., None, :, :], grad.double()
    if p == 2 and distances is not None:
        grad = (grad / distances).masked_fill(distances == 0, 0)
    return grad[..., None] * (differences.sign() if p == 1 else differences)


def _distance_allowance(answer: Answer, grad: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    count, total = grad.shape[-1], _terms(grad, *args, **kwargs).abs().sum(-2)
    epsilons = (2 + growth(count)) * total + drift(count) * answer.exact.abs()
    return answer.ulp + answer.accumulator.eps * epsilons


def _points(draw: Draw, rows: int, width: int) -> Arguments:
    return call(*dense(draw, grad=(rows // 4, 256), x1=(rows // 4, 64), x2=(256, 64)), None, 1.0)


built_in(
    "cdist_backward",
    reference=lambda grad, x1, x2, distances=None, p=2.0: (
        _terms(grad, x1, x2, distances, p).sum(-2).to(grad.dtype).contiguous()
    ),
    cases=_distance_cases,
    dtypes=(torch.float32, torch.float64),
    judge=within(_distance_allowance, "1 ulp + the bound of a sum, whose terms are each 2 eps off"),
    errors={
        "pairs": Invalid(
            lambda draw: call(*dense(draw, grad=(2, 3), x1=(2, 4), x2=(4, 4))),
            RuntimeError,
            names="grad",
        )
    },
    typical=_points,
    light=True,
)
