"""`rand`, `randn`, `randint`, `randperm` and `bernoulli`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Generator, Tensor

from tuned_kernels.random.domains import Domain
from tuned_kernels.random.problem import SampleProblem
from tuned_kernels.random.seeds import next_seed
from tuned_kernels.random.template import OWN_STREAM, Sample, Sampler, device_of
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.dtypes import FLOATS, INEXACT, ORDERED, REALS, WIDE_UNSIGNED
from tuned_kernels.runtime.operands import Destination, Operand
from tuned_kernels.runtime.parsing import Device, detached, device_for, dtype_for, integer, integers
from tuned_kernels.runtime.public import operation

_WHOLE = (*REALS, torch.bool, *WIDE_UNSIGNED)


class _Standard(Sample):
    """A distribution with no parameters, which has a form for complex numbers."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> SampleProblem:
        is_complex = self.result_dtype(options[1], (), to).is_complex
        return super().prepare(operands, (*options, "complex" if is_complex else None), to)


_rand = _Standard(
    "rand",
    Sampler("uniforms(stream)", "rounded_down<Stored>(noise)"),
    forms={"complex": Sampler("as_complex(uniforms(stream))")},
    dtypes=INEXACT,
)
_randn = _Standard(
    "randn",
    Sampler("normals(stream)"),
    forms={
        "complex": Sampler(
            "as_complex(normals(stream))", "N{noise.re * T(ROOT_HALF), noise.im * T(ROOT_HALF)}"
        )
    },
    dtypes=INEXACT,
)
_randint = Sample(
    "randint",
    Sampler("stream.next<u64>()", "i64(low + up_to(noise, most))"),
    {"low": int, "most": int},
    forms={"wide": Sampler(OWN_STREAM, "i64(low + up_to(noise, most))")},
    dtypes=_WHOLE,
)
_randperm = Sample(
    "randperm",
    Sampler(OWN_STREAM, "i64(permuted(noise.other(0), noise.number, n))"),
    {"n": int},
    dtypes=(*REALS, *WIDE_UNSIGNED),
)
_bernoulli = Sample(
    "bernoulli",
    Sampler("bits(stream)", "happens(noise, input)"),
    {"input": Domain.probability},
    dtypes=ORDERED,
)
_fixed_bernoulli = Sample(
    "bernoulli/fixed",
    Sampler("bits(stream)", "happens(noise, p)"),
    {"p": Domain.probability},
    dtypes=ORDERED,
)


def _size(op: str, sizes: tuple[Any, ...], size: Any) -> tuple[int, ...]:
    """From `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    if (size is None) is not bool(sizes):
        raise TypeError(f"{op}: size must be given once, as integers or as a sequence of them")
    return integers(op, "size", (sizes[0] if len(sizes) == 1 else sizes) if sizes else size)


@operation
def rand(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """Uniform numbers in [0, 1), as `torch.rand`."""
    shape, place = _size("rand", sizes, size), device_for("rand", device, out)
    return _rand.run(next_seed("rand", generator, place), (shape, dtype, place), out)


@operation
def randn(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """Normal numbers of mean 0 and variance 1, as `torch.randn`."""
    shape, place = _size("randn", sizes, size), device_for("randn", device, out)
    return _randn.run(next_seed("randn", generator, place), (shape, dtype, place), out)


@cache
def _exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """`dtype` holds every integer between these. A dtype that is refused later has them all."""
    if dtype in FLOATS:
        return -int(2 / torch.finfo(dtype).eps), int(2 / torch.finfo(dtype).eps)
    if dtype is torch.bool:
        return 0, 1
    limits = torch.iinfo(dtype if dtype in _WHOLE else torch.int64)
    return limits.min, limits.max


def _require_fit(op: str, name: str, given: int, value: int, dtype: torch.dtype) -> None:
    least, most = _exact_range(dtype)
    if not least <= value <= most:
        raise RuntimeError(
            f"{op}: {name} is {given}, and {dtypes.name(dtype)} holds every integer only from "
            f"{least} to {most}"
        )


@operation
def randint(
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """Uniform integers from `low` up to, but not including, `high`, as `torch.randint`.

    A lone bound is `high`, as in `randint(10, (2, 3))`.
    """
    op, bounds, sizes = "randint", (low, high), size
    if size is None:
        bounds, sizes = (0, low), high  # type: ignore[assignment]
    elif high is None:
        bounds = 0, low
    if not isinstance(sizes, tuple | list):
        raise TypeError(f"{op}: size must be a sequence of integers, not {sizes!r}")
    first, end = integer(op, "low", bounds[0]), integer(op, "high", bounds[1])
    if first >= end:
        raise RuntimeError(f"{op}: low must be less than high, and they are {first} and {end}")
    dtype, place = dtype_for(op, dtype, out, torch.int64), device_for(op, device, out)
    _require_fit(op, "low", first, first, dtype)
    _require_fit(op, "high", end, end - 1, dtype)
    options = integers(op, "size", sizes), dtype, place, "wide" if end - first > 2**32 else None
    return _randint.run((*next_seed(op, generator, place), first, end - 1 - first), options, out)


@operation
def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """The integers from 0 to `n - 1` in a random order, as `torch.randperm`."""
    op = "randperm"
    count = integer(op, "n", n)
    if count < 0:
        raise RuntimeError(f"{op}: n must not be negative, and is {count}")
    dtype, place = dtype_for(op, dtype, out, torch.int64), device_for(op, device, out)
    _require_fit(op, "n", count, max(count - 1, 0), dtype)
    return _randperm.run((*next_seed(op, generator, place), count), ((count,), dtype, place), out)


@operation
def bernoulli(
    input: Tensor,
    p: float | None = None,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """1 with the probability in `input`, and else 0, as `torch.bernoulli`.

    With `p`, that is every element's probability, and `input` gives only the shape and the dtype.
    """
    op = "bernoulli"
    device = device_of(op, input, FLOATS if p is None else ORDERED)
    seed, dtype = next_seed(op, generator, device), input.dtype if out is None else None
    if p is None:
        return _bernoulli.run((*seed, detached(input)), (None, dtype, device), out)
    return _fixed_bernoulli.run((*seed, p), (input.shape, dtype, device), out)
