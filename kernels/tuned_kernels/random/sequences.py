"""Points that fill the unit cube more evenly than random ones do."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Generator, Tensor

from tuned_kernels.random import tables
from tuned_kernels.random.listing import Lister, Listing, ListingProblem
from tuned_kernels.random.seeds import next_seed
from tuned_kernels.random.template import OWN_STREAM, Sample, Sampler
from tuned_kernels.runtime.arguments import Argument, Indexer, pointer, u32
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.operands import require_tensor
from tuned_kernels.runtime.parsing import Device, device_for, dtype_for, flag, integer
from tuned_kernels.runtime.public import Namespace

operation = Namespace("random").operation
_DTYPES = (torch.float32, torch.float64)  # A half type would merge the points.
_SPAN = 32  # `SPAN` in `sequences.cu`.


class _Points(Lister):
    name = "points"
    source = Path(__file__).with_name("sequences.cu")
    busy_threads = 2048

    def __init__(self, sequence: str) -> None:
        self._sequence = sequence

    def expression(self, problem: ListingProblem) -> str:
        return f"list_points<{self._sequence}, {problem.ctype}>"

    def arguments(self, problem: ListingProblem) -> list[Argument]:
        table, dims = require_tensor(self._sequence, problem.operands[1]), problem.output.shape[1]
        row_length = u32(table.shape[1])
        return [Indexer(64).divisor(dims), problem.number(0, 8), pointer("u32", 1), row_length]

    def count(self, problem: ListingProblem) -> int:
        return problem.output.shape[0]

    def threads_needed(self, problem: ListingProblem, rounds: int) -> int:
        points, dims = problem.output.shape
        return ceil_div(points, _SPAN * rounds) * _SPAN * dims


class _Sequence(Listing):
    """It has `2**bits` points in up to `dimensions`, and `table(d)` gives its constants."""

    def __init__(
        self, sequence: str, table: Callable[[int], tables.Table], bits: int, dimensions: int
    ) -> None:
        super().__init__(sequence.lower(), ("skip", "table"), _Points(sequence), _DTYPES)
        self._table, self._bits, self._dimensions = table, bits, dimensions

    def __call__(
        self, n: int, d: int, skip: int, dtype: torch.dtype | None, device: Device | None
    ) -> Tensor:
        op = self.name
        n, d, skip = _count(op, "n", n), _count(op, "d", d), _count(op, "skip", skip)
        if d > self._dimensions:
            raise ValueError(f"{op}: d must be at most {self._dimensions}, and is {d}")
        if skip + n > 2**self._bits:
            raise ValueError(f"{op}: skip + n must be at most 2**{self._bits}, and is {skip + n}")
        place = device_for(op, device, None)
        table = tables.on_device(self._table, min(power_of_two(d), self._dimensions), place)
        dtype = dtype_for(op, dtype, None, torch.get_default_dtype())
        return self.run((skip, table), ((n, d), dtype, place))


def _count(op: str, name: str, value: int) -> int:
    if (count := integer(op, name, value)) < 0:
        raise ValueError(f"{op}: {name} must not be negative, and is {count}")
    return count


_sobol = _Sequence("Sobol", tables.sobol_directions, tables.SOBOL_BITS, tables.SOBOL_DIMENSIONS)
_halton = _Sequence("Halton", tables.primes, 32, tables.HALTON_DIMENSIONS)
_latin_hypercube = Sample(
    "random.latin_hypercube",
    Sampler(OWN_STREAM, "stratified<Stored>(noise, n, d, scramble)"),
    {"n": int, "d": int, "scramble": int},
    dtypes=_DTYPES,
)


@operation
def sobol(
    n: int, d: int, *, skip: int = 0, dtype: torch.dtype | None = None, device: Device | None = None
) -> Tensor:
    """`n` points of the unscrambled Sobol sequence in `d` dimensions, after the first `skip`."""
    return _sobol(n, d, skip, dtype, device)


@operation
def halton(
    n: int, d: int, *, skip: int = 0, dtype: torch.dtype | None = None, device: Device | None = None
) -> Tensor:
    """`n` points of the unscrambled Halton sequence in `d` dimensions, after the first `skip`."""
    return _halton(n, d, skip, dtype, device)


@operation
def latin_hypercube(
    n: int,
    d: int,
    *,
    scramble: bool = True,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """`n` random points in `d` dimensions, with one in each of `n` equal strata of every dimension.

    A point lies anywhere in its cell, or without `scramble` at the centre.
    """
    op = _latin_hypercube.name
    n, d, place = _count(op, "n", n), _count(op, "d", d), device_for(op, device, None)
    dtype = dtype_for(op, dtype, None, torch.get_default_dtype())
    if dtype is torch.float32 and n > 2**24:
        raise ValueError(f"{op}: n is {n}, and float32 tells only 2**24 strata apart. Use float64.")
    operands = *next_seed(op, generator, place), n, d, int(flag(op, "scramble", scramble))
    return _latin_hypercube.run(operands, ((n, d), dtype, place))
