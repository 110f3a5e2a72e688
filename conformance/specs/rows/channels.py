"""Specs for the batch norms, the group norm with an activation, and their fused gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, ours_against, with_writes, within
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import ForeignSpec, Invalid, built_in
from conformance.specs.common import RANGE_VALUES, ROW_VALUES, dense, some_values
from conformance.specs.fused_gradients import by_rounding
from conformance.specs.rows.norms import Measured
from conformance.specs.spread import Spread

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    None: lambda y: y,
    **{name: getattr(F, name) for name in ("silu", "relu6", "hardswish", "gelu")},
}
_RUNNING = ("running_mean", "running_var")
_POSITIVE = values.between(0.25, 4)
_RANKS = (4, 4, 2, 3, 5)


@dataclass(frozen=True)
class _Call:
    """The arguments of any of these norms."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    residual: Tensor | None = None
    activation: str | None = None
    groups: int | None = None
    dtype: torch.dtype | None = None

    @property
    def running(self) -> dict[str, Tensor]:
        return {name: each for name in _RUNNING if (each := getattr(self, name)) is not None}

    @property
    def result_dtype(self) -> torch.dtype:
        dtype = self.dtype or self.input.dtype
        return dtype if self.residual is None else torch.promote_types(dtype, self.residual.dtype)

    def rows(self, tensor: Tensor) -> Tensor:
        """One for each mean."""
        batch, channels, positions = *tensor.shape[:2], math.prod(tensor.shape[2:])
        if self.groups:
            return tensor.reshape(batch * self.groups, channels // self.groups * positions)
        return tensor.transpose(0, 1).reshape(channels, batch * positions)

    def from_rows(self, rows: Tensor) -> Tensor:
        batch, channels, *positions = self.input.shape
        if self.groups:
            return rows.reshape(self.input.shape)
        return rows.reshape(channels, batch, *positions).transpose(0, 1)

    def by_channel(self, vector: Tensor | None, neutral: float) -> Any:
        return neutral if vector is None else vector.reshape(-1, *[1] * (self.input.ndim - 2))

    def terms(self, z: Tensor) -> list[Any]:
        """Those whose sum is the activation's input."""
        residual = 0.0 if self.residual is None else self.residual
        return [z * self.by_channel(self.weight, 1.0), self.by_channel(self.bias, 0.0), residual]

    def finished(self, y: Any, running: dict[str, Tensor]) -> object:
        result = torch.empty_like(-self.input.detach(), dtype=self.result_dtype)
        result.copy_(_ACTIVATIONS[self.activation](y))
        return with_writes(result, {n: running[n].to(x.dtype) for n, x in self.running.items()})


def _of_batch_norm_act(*args: Any, activation: str | None = "relu", **kwargs: Any) -> _Call:
    return _Call(*args, activation=activation, **kwargs)  # type: ignore[misc]


def _of_group_norm_act(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = "silu",
    **others: Any,
) -> _Call:
    given = _Call(input, None, None, weight, bias, True, eps=eps, activation=activation, **others)
    return replace(given, groups=num_groups)


def _in_steps(given: _Call) -> object:
    """PyTorch's fused kernel for the CPU adds in one chain, which in float64 drifts too far."""
    rows = given.rows(given.input.to(torch.promote_types(given.result_dtype, torch.float32)))
    running = {name: each.to(rows.dtype, copy=True) for name, each in given.running.items()}
    if given.training:
        mean = rows.mean(-1)
        variance, count = (rows - mean[:, None]).square().mean(-1), rows.shape[-1]
        if running and count:
            running["running_mean"].lerp_(mean.detach(), given.momentum)
            running["running_var"].lerp_(variance.detach() * count / (count - 1), given.momentum)
    else:
        mean, variance = running.values()
    z = given.from_rows((rows - mean[:, None]) * (variance[:, None] + given.eps).rsqrt())
    return given.finished(sum(given.terms(z)), running)


def _normalised(given: _Call) -> tuple[Tensor, Measured | None]:
    if not given.training:
        mean, variance = (given.by_channel(each.double(), 0) for each in given.running.values())
        return (given.input - mean) / (variance + given.eps).sqrt(), None
    measured = Measured.of(given.rows(given.input), given.eps, is_centred=True)
    return given.from_rows(measured.distances / measured.deviation), measured


def _blended(given: _Call, measured: Measured, mean: Tensor, variance: Tensor) -> list[Tensor]:
    """What a batch's statistics, which are in the rows' units, add to the running ones."""
    unit, count = measured.unit, measured.rows.shape[-1]
    unbiased = variance * (given.momentum * count / max(count - 1, 1))
    return [(mean * given.momentum * unit)[:, 0], (unbiased * unit * unit)[:, 0]]


def _in_range(given: _Call) -> object:
    (z, measured), running = _normalised(given), given.running
    if measured and running and z.numel():
        moments = measured.rows.mean(-1, True), measured.distances.square().mean(-1, True)
        added = zip(_RUNNING, _blended(given, measured, *moments), strict=True)
        running = {name: running[name].double() * (1 - given.momentum) + x for name, x in added}
    return given.finished(sum(given.terms(z)), running)


def _allowance(answer: Answer, given: _Call) -> Tensor:
    z, measured = _normalised(given)
    if not z.numel() or (answer.number and not measured):
        return torch.zeros_like(answer.exact)
    limits = torch.finfo(torch.promote_types(answer.inputs.native[0].dtype, torch.float32))
    error = torch.finfo(answer.dtype).eps * z.abs() + limits.tiny * limits.eps
    if measured:
        spread, deviation = Spread.of(measured.rows, limits), measured.deviation
        if answer.number:
            errors = _blended(given, measured, spread.mean_error, spread.variance_error)
            old = given.running[_RUNNING[answer.number - 1]].abs()
            allowed = answer.ulp + errors[answer.number - 1].abs() + limits.tiny + limits.eps * old
            # A channel that holds an infinity has no statistics to speak of.
            return allowed.masked_fill(~measured.rows.isfinite().all(-1), torch.inf)
        relative = spread.variance_error / deviation / deviation
        error += given.from_rows(
            (relative * measured.distances.abs() + spread.mean_error) / deviation
        )
    elif (mean := given.running_mean) is not None and (variance := given.running_var) is not None:
        error += limits.eps * given.by_channel(mean.abs() / (variance + given.eps).sqrt(), 0)
    error = error * abs(given.by_channel(given.weight, 1.0))
    error += 4 * limits.eps * sum(map(abs, given.terms(z)))
    steepest = 1 if given.activation in (None, "relu", "relu6") else 1.5
    return answer.ulp + steepest * error.nan_to_num(0.0, 0.0)


@cache
def _in_each_channel(kind: values.Values) -> values.Values:
    """What a kind does to a row, such as giving it a large mean, it does to a channel."""

    @wraps(kind)
    def filled(fill: values.Fill) -> Tensor:
        batch, channels, *positions = fill.shape
        rows = kind(replace(fill, shape=(channels, batch * math.prod(positions))))
        return rows.reshape(channels, batch, *positions).transpose(0, 1)

    return filled


def _shape(draw: Draw) -> tuple[int, ...]:
    batch, channels, *positions = shapes.shape(draw, _RANKS)
    return 2 if batch * math.prod(positions) == 1 else batch, channels or 1, *positions


def _input(draw: Draw, shape: tuple[int, ...], *, training: bool) -> Recipe:
    kind = some_values(draw, (*ROW_VALUES, values.tiny), RANGE_VALUES if training else ())
    return draw.tensor("input", shape, values=_in_each_channel(kind), lead=True)


def _vector(draw: Draw, name: str, size: int, kind: values.Values = values.normal) -> Recipe:
    """Under autocast, they stay in float32."""
    is_wider = draw.dtype.itemsize == 2 and draw.flag("float32 parameters")
    return draw.tensor(name, (size,), torch.float32 if is_wider else draw.dtype, kind)


def _affine(draw: Draw, channels: int) -> list[Recipe | None]:
    absent = draw.choice("parameters left out", (*[""] * 4, "weight bias", "bias", "weight"))
    return [None if x in absent else _vector(draw, x, channels) for x in ("weight", "bias")]


def _groups(draw: Draw, channels: int) -> int:
    return draw.choice("groups", [n for n in (2, 1, 3, 8, channels) if channels % n == 0])


def _ending(draw: Draw, shape: tuple[int, ...]) -> dict[str, Any]:
    ending: dict[str, Any] = {"activation": draw.choice("activation", list(_ACTIVATIONS))}
    if draw.flag("residual"):
        is_wider = draw.extended and draw.dtype.itemsize == 2 and draw.flag("wider", one_in=4)
        ending["residual"] = draw.tensor("residual", shape, torch.float32 if is_wider else None)
    return ending


def _batch_cases(draw: Draw, *, has_ending: bool) -> Arguments:
    shape, mode = _shape(draw), draw.choice("mode", ("untracked", "evaluation", "training"))
    running: list[Recipe | None] = [None, None]
    if mode != "untracked":
        pair = map(partial(_vector, draw), _RUNNING, [shape[1]] * 2, (values.normal, _POSITIVE))
        # A tensor that is written cannot repeat an element.
        running = [replace(x, frozen=True, strides=(x.strides[0] or 1,)) for x in pair]
    training, settings = mode != "evaluation", draw.choice("settings", ((), (0.5, 1e-2)))
    args = _input(draw, shape, training=training), *running, *_affine(draw, shape[1]), training
    return call(*args, *settings, **_ending(draw, shape) if has_ending else {})


def _group_cases(draw: Draw) -> Arguments:
    shape, asked = _shape(draw), {}
    if draw.extended and draw.dtype.itemsize == 2 and draw.flag("a wider result", one_in=3):
        asked["dtype"] = torch.float32
    args = _input(draw, shape, training=True), _groups(draw, shape[1]), *_affine(draw, shape[1])
    return call(*args, **_ending(draw, shape), **asked)


def _refused(
    names: str, raises: type[Exception], *args: Any, input: Any = (4, 3), **options: Any
) -> Invalid:
    """A tuple stands for a tensor of that shape."""

    def made(draw: Draw, name: str, value: Any) -> Any:
        return draw.tensor(name, value, layout="contiguous") if type(value) is tuple else value

    def arguments(draw: Draw) -> Arguments:
        given = (made(draw, f"argument {n}", x) for n, x in enumerate((input, *args)))
        return call(*given, **{name: made(draw, name, x) for name, x in options.items()})

    return Invalid(arguments, raises, names=names)


def _image(rows: int, width: int) -> tuple[int, ...]:
    return rows // 192 or 2, 128, width


def _typical_batch(draw: Draw, rows: int, width: int) -> Arguments:
    return call(*dense(draw, input=_image(rows, width)), None, None, training=True)


def _fill(**_: Any) -> dict[str, values.Values]:
    return dict.fromkeys(("running_var", "spread"), _POSITIVE)


def _by_torch(given: _Call) -> Tensor:
    """As a user of PyTorch would write them."""
    vectors = given.running_mean, given.running_var, given.weight, given.bias
    if given.groups:
        y = F.group_norm(given.input, given.groups, *vectors[2:], given.eps)
    else:
        y = F.batch_norm(given.input, *vectors, given.training, given.momentum, given.eps)
    return _ACTIVATIONS[given.activation](y if given.residual is None else y + given.residual)


def _norm(name: str, parse: Callable[..., _Call], **fields: Any) -> None:
    def parsing(function: Callable[[_Call], Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(parse(*args, **kwargs))

    bound = within(
        lambda answer, *args, **kwargs: _allowance(answer, parse(*args, **kwargs)),
        "1 ulp + the bounds of the mean and the variance + 4 eps·Σ|terms|",
    )
    judge = ours_against(parsing(_in_range), bound)
    reference, baseline = parsing(_in_steps), parsing(_by_torch)
    built_in(name, reference=reference, judge=judge, baseline=baseline, light=True, **fields)


_batch_norm = partial(
    _norm, kind=ForeignSpec, writes=dict(enumerate(_RUNNING, 1)), fill=_fill, typical=_typical_batch
)
_batch_norm(
    "batch_norm",
    _Call,
    cases=partial(_batch_cases, has_ending=False),
    errors={
        "no statistics": _refused("running_mean", RuntimeError, None, None),
        "one statistic": _refused("running_var", ValueError, (3,), None, training=True),
        "weight": _refused("weight", RuntimeError, (3,), (3,), (5,)),
        "one value": _refused("input", ValueError, None, None, input=(1, 3), training=True),
        "eps": _refused("eps", ValueError, None, None, training=True, eps=0.0),
    },
)
_batch_norm(
    "batch_norm_act",
    _of_batch_norm_act,
    cases=partial(_batch_cases, has_ending=True),
    errors={
        "activation": _refused("activation", ValueError, (3,), (3,), activation="mish"),
        "residual": _refused("residual", RuntimeError, (3,), (3,), residual=(2, 3)),
    },
)
_norm(
    "group_norm_act",
    _of_group_norm_act,
    cases=_group_cases,
    errors={"num_groups": _refused("num_groups", RuntimeError, 2)},
    typical=lambda draw, *sizes: call(*dense(draw, input=_image(*sizes)), 32),
)


def _backward_cases(draw: Draw) -> Arguments:
    shape, mode = _shape(draw), draw.choice("mode", ("training", "groups", "evaluation"))
    groups = _groups(draw, shape[1]) if mode == "groups" else None
    count, wide = (
        shape[0] * groups if groups else shape[1],
        torch.promote_types(draw.dtype, torch.float32),
    )
    is_given = mode == "evaluation" or not draw.flag("measured again", one_in=3)
    return call(
        draw.tensor("grad", shape),
        draw.tensor("input", shape, lead=True),
        draw.tensor("mean", (count,), wide) if is_given else None,
        draw.tensor("spread", (count,), wide, _POSITIVE) if is_given else None,
        *_affine(draw, shape[1]),
        draw.tensor("saved", shape) if draw.flag("residual") else None,
        groups,
        mode != "evaluation",
        activation=draw.choice("activation", list(_ACTIVATIONS)),
    )


def _backward(
    grad: Tensor,
    input: Tensor,
    mean: Tensor | None,
    spread: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    saved: Tensor | None = None,
    num_groups: int | None = None,
    training: bool = True,
    eps: float = 1e-5,
    activation: str | None = None,
) -> tuple[Tensor, ...]:
    """The statistics need not be the input's own, so the formula is written out."""
    given = _Call(input, None, None, weight, bias, residual=saved, groups=num_groups)
    if mean is None or spread is None:
        mean = (rows := given.rows(input.double())).mean(-1)
        variance = (rows - mean[:, None]).square().mean(-1)
    else:
        variance = spread.double().square() if training else spread.double()
    inverse = (variance + eps).rsqrt()[:, None]
    z = (given.rows(input.double()) - mean[:, None]) * inverse
    y: Any = sum(given.terms(given.from_rows(z)))
    with torch.enable_grad():
        y = (saved.double() if saved is not None and activation == "relu" else y).detach()
        (through,) = torch.autograd.grad(
            _ACTIVATIONS[activation](y.requires_grad_()), y, grad.double()
        )
    g = given.rows(through * given.by_channel(weight, 1.0))
    if training:
        g = g - g.mean(-1, True) - z * (g * z).mean(-1, True)

    def like_input(found: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(-input, dtype=dtype).copy_(found)

    def total(terms: Tensor, parameter: Tensor | None) -> Tensor:
        wide = torch.promote_types(torch.result_type(input, grad), torch.float32)
        return terms.sum([0, *range(2, input.ndim)]).to(getattr(parameter, "dtype", wide))

    found = like_input(given.from_rows(g * inverse), input.dtype)
    totals = total(through * given.from_rows(z), weight), total(through, bias)
    return found, *totals, *([] if saved is None else [like_input(through, grad.dtype)])


built_in(
    "channel_norm_backward",
    reference=_backward,
    cases=_backward_cases,
    judge=by_rounding,
    errors={"mean": _refused("mean", RuntimeError, (4, 3), (2,), (3,))},
    fill=_fill,
    typical=lambda draw, *sizes: call(
        *dense(draw, grad=_image(*sizes), input=_image(*sizes), mean=(128,), spread=(128,))
    ),
    light=True,
)
