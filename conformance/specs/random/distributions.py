"""Specs for the distributions of `kernels.random`, which are judged against SciPy's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, distributions

from conformance import shapes, values
from conformance.comparison import require
from conformance.draw import Draw
from conformance.oracles.goodness_of_fit import require_distribution
from conformance.recipes import DEVICE, Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.elementwise.cases import FORMS
from conformance.specs.random.common import ample_shape, drawn_from, holding
from tuned_kernels import _torch_compat as compat

_OUT_OF_RANGE = (ValueError, RuntimeError)
# Either side of 1, where a gamma sampler changes its method.
_SHAPES = (2.5, 0.5, 1, 0.0625, 40, 0.96875)
_SCALES = (1, 0.25, 3)


class Law(NamedTuple):
    """`parameters` gives each one's trial values, and then one that must be refused.

    `scipy(stats, *parameters)` is the frozen distribution, and `torch(*parameters)` PyTorch's.
    """

    parameters: Mapping[str, tuple[Sequence[float], float]]
    scipy: Callable[..., Any]
    torch: Callable[..., distributions.Distribution]
    whole: bool = False

    def frozen(self, *parameters: Any) -> Any:
        import scipy.stats  # It takes a second, and most checks do not need it.

        return self.scipy(scipy.stats, *parameters)

    def require(self, got: Tensor, *parameters: Tensor | float) -> None:
        """Raises `Wrong` unless `got` passes for draws with these parameters."""
        least, most = self.frozen(*(trials[0] for trials, _ in self.parameters.values())).support()
        most = math.inf if self.whole else most
        require((got >= least) & (got <= most), got, f"a number from {least} to {most}")
        if self.whole:
            require(got == got.floor(), got, "a whole number")
        require_distribution(
            got, lambda x, *each: self.frozen(*each).cdf(x), *parameters, whole=self.whole
        )


LAWS = {
    "exponential": Law(
        {"rate": (_SCALES, 0)}, lambda s, rate: s.expon(0, 1 / rate), distributions.Exponential
    ),
    "laplace": Law(
        {"loc": ((0, -3, 0.5), math.inf), "scale": (_SCALES, -1)},
        lambda s, loc, scale: s.laplace(loc, scale),
        distributions.Laplace,
    ),
    "gamma": Law(
        {"concentration": (_SHAPES, 0), "rate": (_SCALES, math.nan)},
        lambda s, shape, rate: s.gamma(shape, 0, 1 / rate),
        distributions.Gamma,
    ),
    "chi2": Law({"df": (_SHAPES, -1)}, lambda s, df: s.chi2(df), distributions.Chi2),
    "beta": Law(
        {"concentration1": (_SHAPES, 0), "concentration0": (_SHAPES, math.inf)},
        lambda s, a, b: s.beta(a, b),
        distributions.Beta,
    ),
    "student_t": Law({"df": (_SHAPES, 0)}, lambda s, df: s.t(df), distributions.StudentT),
    "f": Law(
        {"df1": (_SHAPES, 0), "df2": (_SHAPES, -2)},
        lambda s, top, bottom: s.f(top, bottom),
        distributions.FisherSnedecor,
    ),
    # Either side of a mean of 10, where inversion gives way to rejection.
    "poisson": Law(
        {"rate": ((3, 0, 0.125, 9.75, 10, 100), -1)},
        lambda s, rate: s.poisson(rate),
        distributions.Poisson,
        whole=True,
    ),
    "binomial": Law(
        {"total_count": ((20, 0, 1, 200), 2.5), "probs": ((0.5, 0, 1, 0.03125, 0.875), 1.5)},
        lambda s, count, chance: s.binom(count, chance),
        distributions.Binomial,
        whole=True,
    ),
}
_DEFAULTS = {"loc": 0.0, "scale": 1.0, "rate": 1.0}


def _among(trials: Sequence[float]) -> values.Values:
    def trial_values(fill: values.Fill) -> Tensor:
        return fill.among(torch.tensor(trials, dtype=torch.float64))

    return trial_values


def _declare(name: str, law: Law) -> None:
    def bound(args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        given = {**_DEFAULTS, **named, **dict(zip(law.parameters, args, strict=False))}
        return [given[each] for each in law.parameters]

    def reference(
        *args: Any, size: Any = None, dtype: Any = None, device: Any = None, **named: Any
    ) -> Tensor:
        parameters = bound(args, named)
        tensors = [each for each in parameters if isinstance(each, Tensor)]
        dtype = dtype or (tensors[0].dtype if tensors else None)
        device = device or (tensors[0].device if tensors else None)
        work = torch.float64 if dtype is torch.float64 else torch.float32
        made = [
            torch.as_tensor(each, dtype=work, device=device).resolve_neg() for each in parameters
        ]
        distribution = law.torch(*made, validate_args=False)
        shape = (
            distribution.batch_shape
            if size is None
            else torch.Size(size if isinstance(size, Sequence) else [size])
        )
        return distribution.expand(shape).sample().to(dtype).contiguous()

    def cases(draw: Draw) -> Arguments:
        shape = ample_shape(draw)
        arguments: list[object] = []
        for number, (parameter, (trials, _)) in enumerate(law.parameters.items()):
            forms = ("full", "full", "number", *(FORMS if number else ()))
            if (form := draw.choice(f"{parameter} form", forms)) == "number":
                arguments.append(draw.choice(parameter, trials))
            else:
                own = FORMS[form](shape)
                arguments.append(
                    draw.tensor(parameter, own, values=_among(trials), lead=not number)
                )
        if draw.case[f"{next(iter(law.parameters))} form"] == "number":
            return call(*arguments, size=shape, dtype=draw.dtype, device=DEVICE)
        return call(*arguments)

    def outside(parameter: str, *, as_tensor: bool) -> Invalid:
        def arguments(draw: Draw) -> Arguments:
            given: dict[str, Any] = {
                each: trials[0] for each, (trials, _) in law.parameters.items()
            }
            good, bad = given[parameter], law.parameters[parameter][1]
            given[parameter] = holding(draw, parameter, good, bad) if as_tensor else bad
            return call(**given, device=DEVICE)

        return Invalid(arguments, _OUT_OF_RANGE, names=parameter)

    first, *_, last = (*law.parameters, *law.parameters)
    built_in(
        f"random.{name}",
        reference=reference,
        cases=cases,
        judge=drawn_from(lambda got, *args, **named: law.require(got, *bound(args, named))),
        out=True,
        light=True,
        fill=lambda **named: {each: _among(trials) for each, (trials, _) in law.parameters.items()},
        errors={
            f"bad {first}": outside(first, as_tensor=False),
            f"bad element of {last}": outside(last, as_tensor=True),
        },
    )


for _name, _law in LAWS.items():
    _declare(_name, _law)


def _dirichlet(concentration: Tensor, *, size: Any = None, dtype: Any = None) -> Tensor:
    wide = concentration.to(torch.promote_types(concentration.dtype, torch.float32))
    shares = compat.sample_dirichlet(wide.expand(size or wide.shape).contiguous())
    return shares.to(dtype or concentration.dtype)


def require_dirichlet(got: Tensor, concentration: Tensor, **options: Any) -> None:
    """Rows sum to 1, and a category's share follows a beta distribution."""
    if not got.numel():
        return
    wide, width = concentration.double().expand(got.shape), got.shape[-1]
    limits, totals = torch.finfo(got.dtype), got.double().sum(-1)
    slack = limits.eps * (2 + width * limits.tiny) + 2**-23 * (8 + math.sqrt(width)) * (
        got.itemsize < 8
    )
    require((totals - 1).abs() <= slack + 2**-52 * width, totals, "a sum of 1", name="row sums")
    for column in {0, width // 2, width - 1} if width > 1 else ():
        own = wide[..., column]
        LAWS["beta"].require(got[..., column], own, wide.sum(-1) - own)


def _subnormal(fill: values.Fill) -> Tensor:
    """At most as small as those of float32, at which SciPy still has a distribution function."""
    limits = torch.finfo(torch.float32 if fill.dtype is torch.float64 else fill.dtype)
    return fill.integers(1, 8).double() * (limits.tiny * limits.eps)


def _dirichlet_cases(draw: Draw) -> Arguments:
    shape = draw.choice("shape", {"any": None, "tall": (8000, 3)}) or ample_shape(draw) or (3,)
    is_shared = draw.flag("one concentration for all", one_in=4)
    own = shape[-1:] if is_shared else shape
    kind = _subnormal if draw.extended and draw.flag("subnormal", one_in=4) else _among(_SHAPES)
    concentration = draw.tensor("concentration", own, values=kind, lead=True)
    return call(concentration, size=shape) if is_shared else call(concentration)


built_in(
    "random.dirichlet",
    reference=_dirichlet,
    cases=_dirichlet_cases,
    judge=drawn_from(require_dirichlet),
    light=True,
    fill=lambda **named: {"concentration": _among(_SHAPES)},
    errors={
        "zero": Invalid(
            lambda draw: call(holding(draw, "concentration", 1, 0)),
            _OUT_OF_RANGE,
            names="concentration",
        ),
        "0-d": Invalid(
            lambda draw: call(draw.tensor("concentration", ())), RuntimeError, names="concentration"
        ),
    },
)


def _multinomial_counts(total_count: Any, probs: Tensor, *, size: Any = None) -> Tensor:
    weights = probs.double().resolve_neg().numpy(force=True)
    counts = torch.as_tensor(total_count).long().numpy(force=True)
    batch = None if size is None else tuple(size)[:-1]
    shares = weights / weights.sum(-1, keepdims=True)
    drawn = numpy.random.default_rng(0).multinomial(counts, shares, batch)
    return torch.from_numpy(drawn).to(probs.device)


def require_multinomial(got: Tensor, total_count: Any, probs: Tensor, **options: Any) -> None:
    """Given the counts before it, each is binomial. Those draws are independent of one another."""
    totals = torch.as_tensor(total_count, device=got.device).long().expand(got.shape[:-1])
    require(got.sum(-1) == totals, got.sum(-1), "total_count", name="row sums")
    weights = probs.double().expand(got.shape)
    require((got >= 0) & ((weights > 0) | (got == 0)), got, "a count, and 0 for a weight of 0")
    left, rest = (each.flip(-1).cumsum(-1).flip(-1) for each in (got, weights))
    LAWS["binomial"].require(got.double(), left, (weights / rest).nan_to_num(0.0).clamp(max=1))


def _weights(fill: values.Fill) -> Tensor:
    """Some are zero, but never all."""
    return fill.integers(0, 6) ** 2 / 4 + (fill.columns() == 0)


def _multinomial_counts_cases(draw: Draw) -> Arguments:
    # Either side of the widths at which there is another level of groups.
    width = draw.size("width", (5, 1, 16, 17, 100, 256, 257, 4100), most=8192)
    rows = shapes.size_within(draw, "rows", (1000, 100, 7, 1, 0), 8 * width, least=0)
    if draw.flag("one row for all", one_in=4):
        probs = draw.tensor("probs", (width,), values=_weights, lead=True)
        return call(draw.choice("count", (1000, 0, 3, 10**9)), probs, size=(rows, width))
    probs = draw.tensor("probs", (rows, width), values=_weights, lead=True)
    return call(draw.tensor("total_count", (rows,), torch.int64, _among(_COUNTS)), probs)


def _bad_counts(count: Any, *weights: float, names: str) -> Invalid:
    def arguments(draw: Draw) -> Arguments:
        total = holding(draw, "total_count", *count) if isinstance(count, tuple) else count
        return call(total, holding(draw, "probs", *weights))

    return Invalid(arguments, _OUT_OF_RANGE, names=names)


_COUNTS = (200, 0, 1, 30, 100_000)
built_in(
    "random.multinomial_counts",
    reference=_multinomial_counts,
    cases=_multinomial_counts_cases,
    dtypes=(torch.bfloat16, torch.float32, torch.float64),
    judge=drawn_from(require_multinomial),
    light=True,
    fill=lambda **named: {"total_count": _among(_COUNTS), "probs": _weights},
    errors={
        "negative count": _bad_counts(-1, 1, 1, names="total_count"),
        "half a draw": _bad_counts((3, 2.5), 1, 1, names="total_count"),
        "negative weight": _bad_counts(3, 2, -1, names="probs"),
        "no weight": _bad_counts(3, 0, 0, names="probs"),
        "shapes": Invalid(
            lambda draw: call(holding(draw, "total_count", 1, 2), draw.tensor("probs", (3, 4))),
            RuntimeError,
            names="total_count",
        ),
    },
)
