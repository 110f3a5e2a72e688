"""Specs for the hypergeometric and Legendre functions, and the spherical harmonics.

SciPy is reliable only for modest arguments, so these cases keep to them.
`tests/ops/special/test_hypergeometric.py` covers the rest of each domain, against mpmath.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Answer, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import built_in
from conformance.specs.elementwise.cases import function_error, mismatched, unsupported
from conformance.specs.special.common import at_doubles, by_scipy, small_matrix_shape
from tuned_kernels.runtime.dtypes import FLOATS

_SCIPY_ERROR = 1e-11
_RULE = f"2 ulp, or 1 for halves, + {_SCIPY_ERROR:g}·the function's size nearby"


def quarters(fill: values.Fill) -> Tensor:
    """Some give polynomials, and many differ by whole numbers."""
    return fill.integers(-12, 13) / 4


def positive_quarters(fill: values.Fill) -> Tensor:
    return fill.integers(1, 17) / 4


def degrees(fill: values.Fill) -> Tensor:
    return fill.integers(0, 25)


def real_degrees(fill: values.Fill) -> Tensor:
    return torch.where(fill.one_in(4), positive_quarters(fill), degrees(fill))


def orders(fill: values.Fill) -> Tensor:
    return fill.integers(0, 4)


def signed_orders(fill: values.Fill) -> Tensor:
    return fill.integers(-8, 9)


def _like(*arguments: Any) -> Tensor:
    """A tensor with the dtype and the strides of an elementwise result."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    dtype = reduce(torch.div, tensors[1:], tensors[0] / 1).dtype
    stand_ins = (
        torch.empty_strided(each.shape, each.stride(), dtype=dtype, device=each.device)
        for each in tensors
    )
    return reduce(torch.mul, stand_ins)


def _sph_harm_y(n: Tensor, m: Tensor, theta: Tensor, phi: Tensor) -> Tensor:
    return by_scipy("sph_harm_y", n.long(), m.long(), theta, phi)


def _declare(
    name: str,
    parameters: Mapping[str, values.Values],
    variables: Mapping[str, values.Values],
    function: Callable[..., Tensor] | None = None,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64),
) -> None:
    evaluate, names = function or partial(by_scipy, name), [*parameters, *variables]

    def reference(*args: Any, **named: Any) -> Tensor:
        arguments = [*args, *(named[each] for each in names[len(args) :])]
        like = _like(*arguments)
        found = at_doubles(evaluate, like, *arguments)
        dtype = torch.promote_types(like.dtype, torch.complex64) if found.is_complex() else None
        return torch.empty_like(like, dtype=dtype).copy_(found)

    def allowance(answer: Answer, *args: Any, **named: Any) -> Tensor:
        arguments = [*args, *(named[each] for each in names[len(args) :])]
        arguments[len(parameters)] = arguments[len(parameters)] * 0.97 - 0.01
        nearby = answer.exact.abs() + at_doubles(evaluate, answer.exact, *arguments).abs()
        return function_error(answer, 2) + _SCIPY_ERROR * nearby.nan_to_num(0.0, 0.0)

    def cases(draw: Draw) -> Arguments:
        shape = small_matrix_shape(draw)
        (lead, kind), *others = variables.items()
        return call(
            *(draw.tensor(each, shape[1:], values=own) for each, own in parameters.items()),
            draw.tensor(lead, shape, values=kind, lead=True),
            *(draw.tensor(each, shape[1:], values=own) for each, own in others),
        )

    built_in(
        f"special.{name}",
        reference=reference,
        cases=cases,
        dtypes=dtypes,
        judge=within(allowance, _RULE),
        out=True,
        light=True,
        fill=lambda **named: {**parameters, **variables},
        errors={"shapes": mismatched(*names), "complex": unsupported(torch.complex64, *names)},
    )


_COSINES = {"x": values.between(-0.99, 0.99)}
_declare("hyp1f1", {"a": quarters, "b": positive_quarters}, {"x": values.between(-80, 80)})
_declare(
    "hyp2f1",
    {"a": quarters, "b": quarters, "c": positive_quarters},
    {"x": values.between(-4, 0.99)},
)
_declare("eval_legendre", {"n": real_degrees}, _COSINES)
_declare("lpmv", {"m": orders, "v": real_degrees}, _COSINES)
_declare(
    "sph_harm_y",
    {"n": degrees, "m": signed_orders},
    {"theta": values.between(0, 3.14), "phi": values.between(-7, 7)},
    _sph_harm_y,
    FLOATS,  # The others load and store halves in the same way, and are slow to compile.
)
