"""Specs for the norms, and for those that first add a residual."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import (
    Answer,
    Inputs,
    Judge,
    Verify,
    drift,
    growth,
    ours_against,
    unit_of,
    within,
)
from conformance.comparison import compare
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Cases, Invalid, StrictGradient, built_in
from conformance.specs.common import RANGE_VALUES, ROW_VALUES, dense, huge_matrix, some_values
from conformance.specs.spread import Spread

_EPSILONS = (1e-6, 1e-5, 1e-2)


def _input(draw: Draw, shape: Sequence[int], name: str = "input") -> Recipe:
    return draw.tensor(name, shape, values=some_values(draw, (*ROW_VALUES, values.tiny)), lead=True)


def _eps(draw: Draw) -> float:
    """With none, nothing hides a variance that underflows."""
    return draw.choice("eps", (*_EPSILONS, *[0.0] * draw.extended))


def _parameters(draw: Draw, shape: Sequence[int], *names: str) -> list[Recipe | None]:
    return [
        None if draw.flag(f"no {name}", one_in=5) else draw.tensor(name, shape) for name in names
    ]


def weight_offset(draw: Draw, weight: Recipe | None) -> dict[str, int]:
    is_offset = draw.extended and weight and draw.flag("a weight offset", one_in=3)
    return {"weight_offset": 1} if is_offset else {}


def _cases(*parameters: str, adds: bool = False, offsets: bool = False) -> Cases:
    def cases(draw: Draw) -> Arguments:
        shape = shapes.shape(draw, shapes.RANKS[:-1])
        extent = shape[-draw.choice("normalized dims", (*[1] * 5, *[2] * (len(shape) > 1))) :]
        inputs = [_input(draw, shape, "x" if adds else "input")]
        inputs += [draw.tensor("residual", shape)] if adds else []
        given = _parameters(draw, extent, *parameters)
        offset = weight_offset(draw, given[0]) if offsets else {}
        return call(*inputs, extent, *given, _eps(draw), **offset)

    return cases


def _errors(parameters: int, inputs: Sequence[str] = ("input",)) -> dict[str, Invalid]:
    def case(draw: Draw, extent: tuple[int], weight: Recipe | None = None) -> Arguments:
        tensors = (draw.tensor(name, (3, 4), lead=True) for name in inputs)
        return call(*tensors, extent, weight, *[None] * (parameters - 1), 1e-6)

    return {
        "normalized_shape": Invalid(
            lambda draw: case(draw, (5,)), RuntimeError, names="normalized_shape", mentions="5"
        ),
        "weight": Invalid(
            lambda draw: case(draw, (4,), draw.tensor("weight", (5,))),
            RuntimeError,
            names="weight",
            mentions="5",
        ),
    }


class Measured(NamedTuple):
    """Rows in their `unit`s, in which doubles neither overflow nor underflow.

    `deviation` is the root of the mean square of `distances`, with eps added under it.
    """

    unit: Tensor
    rows: Tensor
    distances: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, rows: Tensor, eps: float, *, is_centred: bool) -> Measured:
        # The largest lies well above 1, or a small element would underflow before its result.
        unit = (unit_of(rows, -1) * 2.0**-40).clamp(min=torch.finfo(torch.float64).tiny)
        distances = rows = rows.double() / unit
        if is_centred:
            distances = rows - rows[..., :1].detach()
            distances = distances - distances.mean(-1, keepdim=True)
        spread = distances.square().mean(-1, keepdim=True).sqrt()
        return cls(unit, rows, distances, spread.hypot(math.sqrt(eps) / unit))


def _normalised(rows: Tensor, eps: float, *, is_centred: bool = True) -> Tensor:
    measured = Measured.of(rows, eps, is_centred=is_centred)
    return measured.distances / measured.deviation


def _weighted(z: Tensor, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    z = z.reshape(input.shape) * (1 if weight is None else weight)
    return (z if bias is None else z + bias).to(input.dtype)


def _offset(weight: Tensor | None, offset: int) -> Tensor | None:
    return weight.double() + offset if offset and weight is not None else weight


def _rms_norm_in_range(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float = 0,
    weight_offset: int = 0,
) -> Tensor:
    z = _normalised(input.flatten(-len(normalized_shape)), eps, is_centred=False)
    return _weighted(z, input, _offset(weight, weight_offset), None)


def _layer_norm_in_range(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _weighted(_normalised(input.flatten(-len(normalized_shape)), eps), input, weight, bias)


def _groups(input: Tensor, num_groups: int) -> Tensor:
    return input.reshape(len(input), num_groups, math.prod(input.shape[1:]) // num_groups)


def _by_channel(parameter: Tensor | None, input: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.reshape(-1, *[1] * (input.ndim - 2))


def _group_norm_in_range(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    z = _normalised(_groups(input, num_groups), eps)
    return _weighted(z, input, _by_channel(weight, input), _by_channel(bias, input))


def _underflow(answer: Answer, weight: Tensor | None) -> Tensor | float:
    """Many models round the normalised value before they weight it, perhaps to a subnormal."""
    limits = torch.finfo(answer.dtype)
    return limits.tiny * limits.eps * (1.0 if weight is None else weight.abs())


def _rms_norm_allowance(
    answer: Answer,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: int = 0,
) -> Tensor:
    width, weight = math.prod(normalized_shape), _offset(weight, weight_offset)
    relative = (growth(width) + drift(width)) * answer.accumulator.eps
    return (
        2 * answer.ulp + relative * answer.exact.abs().nan_to_num(0.0) + _underflow(answer, weight)
    )


def _centred_error(answer: Answer, rows: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    _, rows, distances, deviation = Measured.of(rows, eps, is_centred=True)
    spread = Spread.of(rows, answer.accumulator)
    relative = spread.variance_error / deviation / deviation + torch.finfo(answer.dtype).eps
    error = (relative * distances.abs() + spread.mean_error) / deviation
    error = error.reshape(answer.exact.shape)
    weighted = error if weight is None else error * weight.abs()
    return answer.ulp + weighted.nan_to_num(0.0, 0.0) + _underflow(answer, weight)


def _layer_norm_allowance(
    answer: Answer,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _centred_error(answer, input.flatten(-len(normalized_shape)), weight, eps)


def _group_norm_allowance(
    answer: Answer,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _centred_error(answer, _groups(input, num_groups), _by_channel(weight, input), eps)


_CENTRED_RULE = (
    "1 ulp + |weight|·(the mean's bound/std + |z|·(the variance's bound/var + dtype eps))"
)
_RMS_NORM = ours_against(
    _rms_norm_in_range, within(_rms_norm_allowance, "2 ulp + (4 + 2√n + n/2)·eps·|result|")
)
_LAYER_NORM = ours_against(_layer_norm_in_range, within(_layer_norm_allowance, _CENTRED_RULE))


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: int = 0,
) -> Tensor:
    """As on a GPU, the result is contiguous."""
    if weight_offset:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        z = _rms_norm(wide, normalized_shape, None, eps)
        return _weighted(z, input, _offset(weight, weight_offset), None).contiguous()
    return F.rms_norm(input, list(normalized_shape), weight, eps).contiguous()


def _with_default_eps(judge: Judge) -> Judge:
    """It follows the dtype, so the reference in double precision must be told it."""

    def told(inputs: Inputs) -> Verify:
        if len(inputs.args) < 4 and inputs.kwargs.get("eps") is None:
            eps = torch.finfo(torch.promote_types(inputs.args[0].dtype, torch.float32)).eps
            inputs = replace(inputs, kwargs={**inputs.kwargs, "eps": eps})
        return judge(inputs)

    return told


def _huge_rms_norm(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    weight = draw.tensor("weight", input.shape[1:], input.dtype, layout="contiguous")
    return Arguments((input, input.shape[1:], weight, 1e-6), split=(input,))


built_in(
    "rms_norm",
    reference=_rms_norm,
    cases=_cases("weight", offsets=True),
    judge=_with_default_eps(_RMS_NORM),
    strict_gradient=StrictGradient(RANGE_VALUES, _rms_norm_in_range),
    errors=_errors(1),
    huge={"rows": _huge_rms_norm},
    baseline=F.rms_norm,
    light=True,
)
built_in(
    "layer_norm",
    reference=F.layer_norm,
    cases=_cases("weight", "bias"),
    judge=_LAYER_NORM,
    strict_gradient=StrictGradient(RANGE_VALUES, _layer_norm_in_range),
    errors=_errors(2),
    light=True,
)


def _group_norm_cases(draw: Draw) -> Arguments:
    batch, channels, *positions = shapes.shape(draw, (3, 3, 4, 4, 2, 5))
    channels = channels or 1
    fitting = [n for n in (2, 1, 3, 4, 8, 32, channels) if channels % n == 0]
    groups = draw.choice("groups", fitting)
    input = _input(draw, (batch, channels, *positions))
    parameters = _parameters(draw, (channels,), "weight", "bias")
    return call(input, groups, *parameters, _eps(draw))


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As on a GPU, the result is contiguous."""
    dense = input.clone(memory_format=torch.contiguous_format)
    return torch.group_norm(dense, num_groups, weight, bias, eps).contiguous()


built_in(
    "group_norm",
    reference=_group_norm,
    cases=_group_norm_cases,
    judge=ours_against(_group_norm_in_range, within(_group_norm_allowance, _CENTRED_RULE)),
    strict_gradient=StrictGradient(RANGE_VALUES, _group_norm_in_range),
    errors={
        "num_groups": Invalid(
            lambda draw: call(draw.tensor("input", (2, 6, 4), lead=True), 4),
            RuntimeError,
            names="num_groups",
            mentions="6",
        )
    },
    baseline=F.group_norm,
    typical=lambda draw, rows, width: call(*dense(draw, input=(rows // 192 or 1, 128, width)), 32),
    light=True,
)


def _add_norm(name: str, norm: Callable[..., Tensor], judge: Judge, *parameters: str) -> None:
    def reference(x: Tensor, residual: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        sums = (x + residual).contiguous()
        return norm(sums, *args, **kwargs), sums

    def judge_both(inputs: Inputs) -> Verify:
        rest, sums = inputs.args[2:], inputs.native[1]
        verify = judge(replace(inputs, reference=norm, args=(sums, *rest)))

        def verify_both(got: Sequence[Tensor]) -> None:
            compare(got[1], sums, name="result 1")
            verify(got[:1])

        return verify_both

    mismatch = Invalid(
        lambda draw: call(
            draw.tensor("x", (3, 4), lead=True), draw.tensor("residual", (2, 4)), (4,)
        ),
        RuntimeError,
        names="residual",
    )
    built_in(
        name,
        has_baseline=True,
        reference=reference,
        cases=_cases(*parameters, adds=True, offsets="bias" not in parameters),
        judge=judge_both,
        errors={**_errors(len(parameters), ("x", "residual")), "residual": mismatch},
        light=True,
    )


_add_norm("add_rms_norm", _rms_norm, _with_default_eps(_RMS_NORM), "weight")
_add_norm("add_layer_norm", F.layer_norm, _LAYER_NORM, "weight", "bias")


def _with_statistics(
    name: str, norm: Callable[..., Tensor], judge: Judge, *parameters: str
) -> None:
    is_centred = "bias" in parameters

    def statistics(input: Tensor, extent: Sequence[int], *rest: Any) -> tuple[Tensor, ...]:
        unit, rows, _, deviation = Measured.of(
            input.flatten(-len(extent)), rest[-1], is_centred=is_centred
        )
        mean, inverse = rows.mean(-1, keepdim=True) * unit, 1 / (deviation * unit)
        shape = *rows.shape[:-1], *[1] * len(extent)
        dtype = torch.promote_types(input.dtype, torch.float32)
        return tuple(each.reshape(shape).to(dtype) for each in (*[mean] * is_centred, inverse))

    def allowance(answer: Answer, input: Tensor, extent: Sequence[int], *rest: Any) -> Tensor:
        unit, rows, _, deviation = Measured.of(
            input.flatten(-len(extent)), rest[-1], is_centred=is_centred
        )
        spread = Spread.of(rows, answer.accumulator)
        relative = (growth(rows.shape[-1]) + drift(rows.shape[-1])) * answer.accumulator.eps
        exact = answer.exact.reshape(spread.variance.shape)
        if not is_centred:
            error = relative * exact
        else:
            inverse_error = exact * (spread.variance_error / deviation / deviation)
            error = inverse_error if answer.number else spread.mean_error * unit
        # A row that holds an infinity has no statistics to speak of.
        error = error.nan_to_num(0.0).masked_fill(~rows.isfinite().all(-1, True), torch.inf)
        return 4 * answer.ulp + error.reshape(answer.exact.shape)

    def positional(function: Callable[..., Any], inputs: Inputs) -> Inputs:
        eps = torch.finfo(torch.promote_types(inputs.args[0].dtype, torch.float32)).eps
        named = {**dict.fromkeys(parameters), "eps": 1e-5 if is_centred else None, **inputs.kwargs}
        *args, given = *inputs.args, *list(named.values())[len(inputs.args) - 2 :]
        return Inputs(function, (*args, eps if given is None else given), {}, inputs.strict)

    def reference(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        args = positional(norm, Inputs(norm, args, kwargs)).args
        return norm(*args), *statistics(*args)

    def judge_all(inputs: Inputs) -> Verify:
        of_result = judge(positional(norm, inputs))
        of_others = within(allowance, "the bounds of mean and var")(positional(statistics, inputs))

        def verify(got: Sequence[Tensor]) -> None:
            of_result(got[:1])
            of_others(got[1:])

        return verify

    baseline = F.layer_norm if is_centred else F.rms_norm
    built_in(
        name,
        reference=reference,
        cases=_cases(*parameters),
        judge=judge_all,
        baseline=baseline,
        light=True,
    )


_with_statistics("native_rms_norm", _rms_norm, _RMS_NORM, "weight")
_with_statistics("native_layer_norm", F.layer_norm, _LAYER_NORM, "weight", "bias")
