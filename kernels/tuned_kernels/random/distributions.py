"""Named distributions. Their parameters have the names that `torch.distributions` gives them.

Each parameter is a number or a tensor. They broadcast together, and to `size` if that is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Generator, Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.random.domains import Domain
from tuned_kernels.random.seeds import next_seed
from tuned_kernels.random.template import OWN_STREAM, Sample, Sampler, device_of
from tuned_kernels.rows import softmax
from tuned_kernels.runtime.dtypes import FLOATS
from tuned_kernels.runtime.operands import check_result_dtype
from tuned_kernels.runtime.parsing import Device, device_for, dtype_for, integers
from tuned_kernels.runtime.public import Namespace
from tuned_kernels.runtime.sources import flatten

Parameter: TypeAlias = Tensor | float
Size: TypeAlias = Sequence[int] | int | None

operation = Namespace("random").operation
_POSITIVE = Domain.positive
_SMALL_SHAPES = Path(__file__).with_name("small_shapes.cuh")


class _Distribution(Sample):
    def __init__(self, name: str, sampler: Sampler | str, /, **parameters: Domain) -> None:
        """A string is the formula of a sampler that has a stream of its own."""
        own = Sampler(OWN_STREAM, sampler) if isinstance(sampler, str) else sampler
        header = f"\n{flatten(_SMALL_SHAPES)}\n" if "SmallShapes" in own.formula else ""
        super().__init__(f"random.{name}", own, parameters, header=header)

    def __call__(
        self,
        parameters: tuple[Parameter, ...],
        size: Size,
        generator: Generator | None,
        dtype: torch.dtype | None,
        device: Device | None,
        out: Tensor | None = None,
    ) -> Tensor:
        op, beside = self.operation, out
        for each in parameters:
            if isinstance(each, Tensor) and (each.ndim or not each.is_cpu or beside is None):
                beside = each
        place = device_for(op, device, beside)
        options = size if size is None else integers(op, "size", size), dtype, place
        return self.run((*next_seed(op, generator, place), *parameters), options, out)


_exponential = _Distribution(
    "exponential", Sampler("bits(stream)", "exponential(noise) / rate"), rate=_POSITIVE
)
_laplace = _Distribution(
    "laplace",
    Sampler("bits(stream)", "Ranged::mul_add(noise % 2 ? scale : -scale, exponential(noise), loc)"),
    loc=Domain.finite,
    scale=_POSITIVE,
)
_gamma = _Distribution(
    "gamma", "Gammas<T>::gamma(noise, concentration, rate)", concentration=_POSITIVE, rate=_POSITIVE
)
_chi2 = _Distribution("chi2", "Gammas<T>::gamma(noise, df / 2, 0.5)", df=_POSITIVE)
_beta = _Distribution(
    "beta",
    "Gammas<T>::beta(noise, concentration1, concentration0)",
    concentration1=_POSITIVE,
    concentration0=_POSITIVE,
)
_student_t = _Distribution("student_t", "SmallShapes<T>::student_t(noise, df)", df=_POSITIVE)
_f = _Distribution("f", "SmallShapes<T>::f(noise, df1, df2)", df1=_POSITIVE, df2=_POSITIVE)
_log_gamma = _Distribution(
    "dirichlet", "SmallShapes<T>::log_gamma(noise, concentration)", concentration=_POSITIVE
)
_poisson = _Distribution(
    "poisson",
    Sampler(OWN_STREAM, "Counts<T>::poisson(noise, rate)", is_precise=True),
    rate=Domain.not_negative,
)
_binomial = _Distribution(
    "binomial",
    Sampler(OWN_STREAM, "Counts<T>::binomial(noise, total_count, probs)", is_precise=True),
    total_count=Domain.count,
    probs=Domain.probability,
)


@operation
def exponential(
    rate: Parameter = 1.0,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Waiting times whose mean is `1 / rate`."""
    return _exponential((rate,), size, generator, dtype, device, out)


@operation
def laplace(
    loc: Parameter = 0.0,
    scale: Parameter = 1.0,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws with a density proportional to `exp(-|x - loc| / scale)`."""
    return _laplace((loc, scale), size, generator, dtype, device, out)


@operation
def gamma(
    concentration: Parameter,
    rate: Parameter = 1.0,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws with a density proportional to `x ** (concentration - 1) * exp(-rate * x)`."""
    return _gamma((concentration, rate), size, generator, dtype, device, out)


@operation
def chi2(
    df: Parameter,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Chi-squared draws with `df` degrees of freedom."""
    return _chi2((df,), size, generator, dtype, device, out)


@operation
def beta(
    concentration1: Parameter,
    concentration0: Parameter,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws from 0 to 1 whose mean is `concentration1 / (concentration1 + concentration0)`."""
    return _beta((concentration1, concentration0), size, generator, dtype, device, out)


@operation
def student_t(
    df: Parameter,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws from Student's t distribution with `df` degrees of freedom."""
    return _student_t((df,), size, generator, dtype, device, out)


@operation
def f(
    df1: Parameter,
    df2: Parameter,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws from the F distribution: `chi2(df1) / df1` over `chi2(df2) / df2`."""
    return _f((df1, df2), size, generator, dtype, device, out)


@operation
def poisson(
    rate: Parameter,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Counts of events whose mean is `rate`. They are floats, as those of `torch.poisson` are."""
    return _poisson((rate,), size, generator, dtype, device, out)


@operation
def binomial(
    total_count: Parameter,
    probs: Parameter,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Counts, as floats, of the successes in `total_count` trials of probability `probs`."""
    return _binomial((total_count, probs), size, generator, dtype, device, out)


@operation
def dirichlet(
    concentration: Tensor,
    *,
    size: Size = None,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Vectors along the last dimension that sum to 1. `size`, if given, includes that dimension.

    They are the softmax of the logarithms of gamma draws, as the draws may all underflow.
    """
    op = _log_gamma.operation
    device = device_of(op, concentration, FLOATS, "concentration")
    if not concentration.ndim:
        raise RuntimeError(f"{op}: concentration is 0-d, and must have a dimension of categories")
    dtype = check_result_dtype(op, dtype_for(op, dtype, None, concentration.dtype), FLOATS)
    real = torch.float64 if torch.float64 in (dtype, concentration.dtype) else torch.float32
    shares = softmax(_log_gamma((concentration,), size, generator, real, device), -1)
    return shares if dtype is real else cast(shares, dtype)
