"""An op's spec for float8, which PyTorch stores but can hardly compute in.

A float8 result is right if it is the rounding of a float32 result that the op's own bound allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Inputs, Verify, Written
from conformance.comparison import Wrong, bits
from conformance.recipes import Arguments, Assembled, Recipe
from conformance.spec import Spec, family_of
from tuned_kernels._torch_compat import tree_map
from tuned_kernels.runtime.dtypes import FLOAT8, HALVES

# Cases are drawn in this dtype, which holds every float8 and is promoted much as one.
STAND_IN = torch.bfloat16
_FAMILIES = ("elementwise", "special", "reduce", "scan", "rows", "sorting", "statistics")
_PRODUCTS = ("cdist", "pdist", "conv1d", "conv2d", "conv2d_input", "conv2d_weight")
# The first refuses float8, in which it would have to count. The others return their input.
_LEFT_OUT = ("histc", "real", "conj_physical")


def stores_float8(spec: Spec) -> bool:
    """Whether our op takes float8, though its spec has no cases in that."""
    is_meant = family_of(spec.name) in _FAMILIES or spec.name in _PRODUCTS
    has_own_cases = FLOAT8[0] in spec.dtypes
    return is_meant and STAND_IN in spec.dtypes and not has_own_cases and spec.name not in _LEFT_OUT


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As PyTorch casts from 2.13 on. Before that, what overflowed float8_e4m3fn became NaN."""
    wide, most = tensor.float(), torch.finfo(dtype).max
    return (wide.clamp(-most, most) if dtype is torch.float8_e4m3fn else wide).to(dtype)


def unrounded(got: Tensor, near: Tensor) -> Tensor:
    """Of the float32 values that round to each element of `got`, the nearest to `near`."""
    sizes = torch.arange(128, dtype=torch.uint8).view(got.dtype).float()
    top = int(sizes.isfinite().sum()) - 1
    sizes[top + 1] = 2 * sizes[top] - sizes[top - 1]  # As far as rounding goes, that is infinity.
    ties = (sizes[:-1] + sizes[1:]) / 2
    ties[top + int(got.dtype is torch.float8_e5m2) :] = math.inf
    low, high = torch.cat([sizes[:1], ties]), torch.cat([ties, ties[-1:]])
    # A tie goes to the even neighbour.
    low[1::2], high[1::2] = low[1::2].nextafter(high[1::2]), high[1::2].nextafter(low[1::2])

    own, codes = got.float(), (bits(got) & 127).long()
    toward = torch.where(own.signbit(), -near, near)
    size = toward.clamp(low.to(got.device)[codes], high.to(got.device)[codes])
    return torch.where(own.isnan() | near.isnan(), own, size.copysign(own))


def arguments_in(dtype: torch.dtype, arguments: Arguments) -> Arguments:
    """A case that was drawn in `STAND_IN`, with `dtype` in the place of each half type."""
    made: dict[Recipe, Recipe] = {}

    def narrowed(leaf: Any) -> Any:
        if isinstance(leaf, Assembled):
            return replace(leaf, parts=tuple(map(narrowed, leaf.parts)))
        if isinstance(leaf, Recipe) and leaf.dtype in HALVES:
            # PyTorch cannot resolve a negated view of float8.
            new = replace(leaf, dtype=dtype, values=_for_float8(leaf.values), lazy=False)
            return made.setdefault(leaf, new)
        return dtype if isinstance(leaf, torch.dtype) and leaf in HALVES else leaf

    parts = arguments.args, dict(arguments.kwargs), arguments.mutates
    args, kwargs, mutates = tree_map(narrowed, parts)
    return replace(arguments, args=args, kwargs=kwargs, mutates=mutates)


def _for_float8(kind: values.Values) -> values.Values:
    """The common kinds know any dtype's limits. A spec's own may know only the spec's dtypes."""

    @wraps(kind)
    def in_float8(fill: values.Fill) -> Tensor:
        is_common = kind is vars(values).get(kind.__name__)
        return rounded(kind(fill if is_common else replace(fill, dtype=STAND_IN)), fill.dtype)

    return in_float8


def spec_for(arguments: Arguments, spec: Spec) -> Spec:
    """The spec by which one call of our own op is judged."""
    dtype = next((each.dtype for each in arguments.recipes if each.dtype in FLOAT8), None)
    return spec_in(dtype, spec) if dtype and stores_float8(spec) else spec


def spec_in(dtype: torch.dtype, spec: Spec) -> Spec:
    def narrowed(result: Any) -> Any:
        if isinstance(result, Written):
            return Written({name: narrowed(each) for name, each in result.items()})
        return result.to(dtype) if _is_in(result, [STAND_IN]) else result

    def reference(*args: Any, **kwargs: Any) -> Any:
        """It gives the results' shapes, dtypes and strides."""
        inputs = Inputs(spec.reference, args, kwargs).mapped(_widening(STAND_IN))
        return tree_map(narrowed, spec.reference(*inputs.args, **inputs.kwargs))

    def judge(given: Inputs) -> Verify:
        inputs = replace(given, reference=spec.reference).mapped(_widening(torch.float32))
        if spec.name in _EARLY_ROUNDINGS:
            inputs = replace(inputs, args=_EARLY_ROUNDINGS[spec.name](given, *inputs.args))
        verify_wide = spec.judge(inputs)

        def verify(got: Sequence[Tensor]) -> None:
            with suppress(Wrong):  # Where results may come in any order, only this can pass.
                return verify_wide([x.float() if x.dtype is dtype else x for x in got])
            exact = inputs.wide.native
            wide = [
                unrounded(each, near.to(each.device).float()) if each.dtype is dtype else each
                for each, near in zip(got, exact, strict=True)
            ]
            try:
                verify_wide(wide)
            except Wrong as wrong:
                message = f"taken as the nearest float32 that rounds to it, {wrong.message}"
                raise Wrong(wrong.kind, message) from None

        return verify

    return replace(spec, reference=reference, judge=judge)


def _is_in(leaf: object, dtypes: Sequence[torch.dtype]) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype in dtypes


def _widening(wide: torch.dtype) -> Callable[[Any], Any]:
    def widened(leaf: Any) -> Any:
        if not _is_in(leaf, FLOAT8):
            return wide if isinstance(leaf, torch.dtype) and leaf in FLOAT8 else leaf
        # The layout decides that of the result, so an expanded tensor stays expanded.
        distinct = leaf[tuple(slice(None) if step else slice(1) for step in leaf.stride())]
        return distinct.to(wide).expand(leaf.shape)

    return widened


def _with_the_sum_rounded(given: Inputs, x: Tensor, residual: Tensor, *rest: Any) -> Any:
    if not all(_is_in(each, FLOAT8) for each in given.args[:2]):
        return x, residual, *rest
    return rounded(x + residual, given.args[0].dtype).float(), torch.full_like(x, -0.0), *rest


def _with_both_rounded(given: Inputs, *operands: Any) -> Any:
    result = given.mapped(_widening(STAND_IN))
    if torch.result_type(*result.args) is not STAND_IN:
        return operands
    dtype = next(each.dtype for each in given.args if _is_in(each, FLOAT8))
    return tuple(rounded(torch.as_tensor(each), dtype).float() for each in operands)


# The ops that are defined to round something to float8 before their last step.
_EARLY_ROUNDINGS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add_layer_norm": _with_the_sum_rounded,
    "add_rms_norm": _with_the_sum_rounded,
    "eq": _with_both_rounded,
    "ne": _with_both_rounded,
}
