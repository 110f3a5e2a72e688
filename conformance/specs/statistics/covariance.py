"""Specs for `cov` and `corrcoef`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, drift, growth, is_inexact
from conformance.comparison import widened
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import SUM_VALUES, some_values
from conformance.specs.ranges import exponent_of, homogeneous
from conformance.values import Fill
from tuned_kernels.runtime.dtypes import COMPLEX, REALS

_DOUBLE_EPS = torch.finfo(torch.float64).eps
# Around each size of tile, and enough for a square off the diagonal.
_VARIABLES = (3, 1, 2, 4, 5, 16, 17, 33, 64, 65, 130)
_OBSERVATIONS = (40, 0, 1, 2, 31, 33, 127, 129, 512, 513, 2100, 20_011)


def far_off_centre(fill: Fill) -> Tensor:
    """A mean that float32 cannot hold to within a hundredth of the spread."""
    if fill.dtype.itemsize < 4:
        return values.off_centre(fill)
    return 10**7 + values.small_integers(fill).long()


def frequencies(fill: Fill) -> Tensor:
    """Some are zero, but never all."""
    return fill.integers(0, 5) + (fill.columns() == 0)


def importances(fill: Fill) -> Tensor:
    return fill.gaussian().abs() + 0.01


def _observed(draw: Draw) -> Recipe:
    rank = draw.rank((2, 2, 2, 2, 2, 1, 0))
    variables = draw.size("variables", _VARIABLES, most=200) if rank == 2 else 1
    fitting = [each for each in _OBSERVATIONS if each * variables <= shapes.MOST_ELEMENTS // 4]
    shape = variables, draw.size("observations", fitting, least=0, most=max(fitting))
    kind = some_values(draw, (*SUM_VALUES, far_off_centre, far_off_centre))
    return draw.tensor("input", shape[2 - rank :], values=kind, lead=True)


def _cov_cases(draw: Draw) -> Arguments:
    input, options = _observed(draw), dict[str, Any]()
    if (correction := draw.choice("correction", (1, 1, 0, 2, -1))) != 1:
        options["correction"] = correction
    shape = input.shape[-1:]
    if input.numel and draw.flag("fweights", one_in=3):
        dtype = draw.choice("fweights dtype", (torch.int64, torch.int64, torch.int32))
        options["fweights"] = draw.tensor("fweights", shape, dtype, frequencies)
    if input.numel and draw.flag("aweights", one_in=3):
        dtype = draw.choice("aweights dtype", (torch.float32, torch.float32, torch.float64))
        options["aweights"] = draw.tensor("aweights", shape, dtype, importances)
    return call(input, **options)


def _in_double(input: Tensor) -> Tensor:
    return widened(input) if is_inexact(input) else input.double()


def _cov(input: Tensor, **options: Any) -> Tensor:
    """PyTorch overwrites a lone observation that has a weight with zeros, even if it is NaN."""
    result, matrix = torch.cov(input.clone(), **options), torch.atleast_2d(input)
    if matrix.shape[1] != 1:
        return result
    deviations = matrix - matrix
    return result * (1 + deviations * deviations.T).reshape(result.shape)


def _computed_in_double(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch centres integers in float32, so its own result is no reference for them."""

    def reference(input: Tensor, **options: Any) -> Tensor:
        aweights, dtype = options.get("aweights"), input.dtype
        if aweights is not None:
            dtype = torch.result_type(torch.atleast_2d(input), aweights)
            options["aweights"] = aweights.double()
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        result = function(_in_double(input), **options)
        return result.to(torch.get_default_dtype() if is_exact else dtype)

    return reference


def _sum_errors(answer: Answer, input: Tensor, weights: Tensor | float) -> tuple[Tensor, Tensor]:
    """The bound on each sum of centred products, and the sum of their sizes.

    A mean that is off by δ adds only δ² to each term, as the deviations sum to zero.
    """
    matrix = torch.atleast_2d(_in_double(input))
    count, each = matrix.shape[1], torch.ones_like(matrix.real) * weights
    total = each.sum(1, keepdim=True)
    deviations = (matrix - (matrix * each).sum(1, keepdim=True) / total).abs()
    sizes = (deviations * each) @ deviations.T
    shifts = _DOUBLE_EPS * growth(count) * (matrix.abs() * each).sum(1, keepdim=True) / total
    rounding = answer.accumulator.eps * (4 + growth(count)) * sizes
    errors = rounding + total * shifts * shifts.T + count * answer.accumulator.tiny
    return errors.masked_fill(sizes > answer.accumulator.max, torch.inf), sizes


def _cov_allowance(
    answer: Answer,
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    count = torch.atleast_1d(input).shape[-1]
    ones = torch.ones(count, dtype=torch.float64, device=input.device)
    importance = ones if aweights is None else aweights
    weights = importance * (ones if fweights is None else fweights)
    freedom = weights.sum() - correction * (weights * importance).sum() / weights.sum()
    # The degrees of freedom are a difference, whose relative error grows as it nears zero.
    doubt = _DOUBLE_EPS * growth(count) * weights.sum() / freedom.abs()
    errors = _sum_errors(answer, input, weights)[0].reshape(answer.exact.shape) / freedom.abs()
    errors += (answer.accumulator.eps * drift(count) + doubt) * answer.exact.abs()
    allowed = answer.ulp + errors.nan_to_num(0.0, torch.inf)
    return allowed.masked_fill((doubt > 1) & (aweights is not None), torch.inf)


def _corrcoef_allowance(answer: Answer, input: Tensor) -> Tensor:
    """The errors of a covariance and of two deviations. A constant row's is 0/0, and left open."""
    errors, sizes = _sum_errors(answer, input, 1.0)
    count, spreads = torch.atleast_1d(input).shape[-1], sizes.diagonal().sqrt()
    relative = errors / spreads.outer(spreads)
    relative = relative + (relative.diagonal()[:, None] + relative.diagonal()) / 2
    relative = relative.reshape(answer.exact.shape).nan_to_num(0.0, torch.inf)
    drifted = 2 * answer.accumulator.eps * drift(count) * answer.exact.abs().nan_to_num(0.0)
    return (answer.ulp + relative + drifted).masked_fill(relative >= 0.5, torch.inf)


def _exponents(degree: int, input: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Of each variable, and of a result that grows as each of two to the power `degree`."""
    exponents = exponent_of(input, -1)
    return exponents, degree * (exponents.reshape(-1, 1) + exponents.flatten())


def _weighted(name: str, dtype: torch.dtype, *weights: float) -> Invalid:
    def case(draw: Draw) -> Arguments:
        given = draw.tensor(name, [len(weights)], dtype, values.listed(*weights), layout="offset")
        return call(draw.tensor("input", (2, 3), lead=True), **{name: given})

    return Invalid(case, RuntimeError, names=name)


_ERRORS = {
    "three dimensions": Invalid(
        lambda draw: call(draw.tensor("input", (2, 3, 4), lead=True)), RuntimeError, names="input"
    ),
    "bool input": Invalid(
        lambda draw: call(draw.tensor("input", (2, 3), torch.bool, lead=True)),
        RuntimeError,
        names="input",
    ),
}

built_in(
    "cov",
    reference=_computed_in_double(_cov),
    baseline=torch.cov,
    cases=_cov_cases,
    dtypes=(*REALS, *COMPLEX),
    judge=homogeneous(
        _cov_allowance, "that of a sum, over the centred products", partial(_exponents, 1)
    ),
    light=True,
    fill=lambda **arguments: {"fweights": frequencies, "aweights": importances},
    errors={
        **_ERRORS,
        "float fweights": _weighted("fweights", torch.float32, 1, 1, 1),
        "integer aweights": _weighted("aweights", torch.int64, 1, 1, 1),
        "too few fweights": _weighted("fweights", torch.int64, 1, 1),
        "negative fweights": _weighted("fweights", torch.int64, 2, -1, 2),
        "negative aweights": _weighted("aweights", torch.float32, 2, 2, -1),
        "no weight at all": _weighted("fweights", torch.int64, 0, 0, 0),
    },
)
built_in(
    "corrcoef",
    reference=_computed_in_double(torch.corrcoef),
    baseline=torch.corrcoef,
    cases=lambda draw: call(_observed(draw)),
    dtypes=(*REALS, *COMPLEX),
    judge=homogeneous(
        _corrcoef_allowance,
        "those of the three covariances that it is made of",
        partial(_exponents, 0),
    ),
    light=True,
    errors=_ERRORS,
)
