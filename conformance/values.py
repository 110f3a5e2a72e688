"""The kinds of value that inputs are filled with.

A kind takes a `Fill` and returns a tensor of its shape, which is then cast to its dtype. The last
dimension is the one that the op works along.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fill:
    """A tensor to be filled, and seeded randomness of its shape."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    generator: torch.Generator

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    def gaussian(self) -> Tensor:
        dtype = self.dtype if self.dtype.itemsize >= 4 and self.is_inexact else torch.float32
        return self._empty(self.shape, dtype).normal_(generator=self.generator)

    def integers(self, low: int, high: int, *, per_row: bool = False) -> Tensor:
        """From `low` up to, but not including, `high`."""
        dtype = torch.int16 if max(-low, high) < 2**15 else torch.int64
        shape = (*self.shape[:-1], 1) if per_row and self.shape else self.shape
        return self._empty(shape, dtype).random_(low, max(high, low + 1), generator=self.generator)

    def one_in(self, count: int, *, per_row: bool = False) -> Tensor:
        return self.integers(0, count, per_row=per_row) == 0

    def columns(self) -> Tensor:
        """Each element's place in its row."""
        columns = torch.arange(self.width, device=self.generator.device)
        return columns.expand(self.shape) if self.shape else columns[0]

    def one_per_row(self) -> Tensor:
        """A mask that favours the ends of a row, which is where kernels drop elements."""
        place = self.integers(-self.width, 2 * self.width, per_row=True).long()
        last = torch.where(self.one_in(4, per_row=True), 0, self.width - 1)
        return self.columns() == torch.where((place < 0) | (place >= self.width), last, place)

    def among(self, table: Tensor) -> Tensor:
        return table.to(self.generator.device)[self.integers(0, len(table)).long()]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.generator.device)


Values = Callable[[Fill], Tensor]


def normal(fill: Fill) -> Tensor:
    if fill.is_inexact:
        return fill.gaussian()
    if fill.dtype is torch.bool:
        return fill.integers(0, 2)
    return fill.integers(-100 if fill.dtype.is_signed else 0, 101)


def special(fill: Fill) -> Tensor:
    """NaN, infinities, zeros, subnormals and the dtype's limits, among ordinary numbers."""
    if fill.dtype is torch.bool:
        return normal(fill)
    if fill.dtype.is_complex:
        parts = Fill(fill.shape, fill.dtype.to_real(), fill.generator)
        return torch.complex(special(parts), special(parts)).to(fill.dtype)
    if fill.is_inexact:
        real = torch.finfo(fill.dtype)
        sizes = [math.nan, math.inf, 0.0, 1.0, real.max, real.tiny, real.tiny * real.eps]
        table = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)
    else:
        limits = torch.iinfo(fill.dtype)
        ends = (limits.min, limits.min + 1, limits.max - 1, limits.max, -1, 0, 1)
        table = torch.tensor([(end + 2**63) % 2**64 - 2**63 for end in ends])
    return torch.where(fill.one_in(2), fill.among(table), normal(fill))


def small_integers(fill: Fill) -> Tensor:
    """Sums of these are exact in any order, and ties among them are many."""
    return fill.integers(-3 if fill.dtype.is_signed else 0, 4)


def ones(fill: Fill) -> Tensor:
    """A sum that is kept in half precision stops growing, and every maximum is a tie."""
    return fill.integers(1, 2)


def spike(fill: Fill) -> Tensor:
    """Zeros but for one element in each row, so that the answer rests on that one alone."""
    return fill.one_per_row() * fill.integers(16, 64)


def large(fill: Fill) -> Tensor:
    """Their exponentials overflow, as do their squares and sums in float16."""
    if not fill.is_inexact:
        return special(fill)
    scale = 12_000.0 if fill.dtype is torch.float16 else 1e12
    values = fill.gaussian()
    return scale * (values if values.is_complex() else values.clamp(-5, 5))


def near_limit(fill: Fill) -> Tensor:
    """Sums and squares of these overflow float32. In float64 the reference must survive them."""
    if not fill.dtype.is_floating_point:
        return large(fill)
    return fill.gaussian().clamp(-2, 2) * (min(torch.finfo(fill.dtype).max, 1e100) / 2)


def near_top(fill: Fill) -> Tensor:
    """Up to the dtype's own largest number, so sums and differences overflow, in float64 too."""
    if not fill.is_inexact:
        return special(fill)
    return _within_one(fill) * torch.finfo(fill.dtype).max


def near_bottom(fill: Fill) -> Tensor:
    """Just above the dtype's smallest normal number, so products and squares underflow."""
    if not fill.is_inexact:
        return small_integers(fill)
    return _within_one(fill) * (64 * torch.finfo(fill.dtype).tiny)


def at_any_scale(fill: Fill) -> Tensor:
    """Ordinary rows, each times a power of two of its own from anywhere in the dtype's range."""
    return _scattered(fill, per_row=True)


def widely_spread(fill: Fill) -> Tensor:
    """Each element has a size of its own, from anywhere in the dtype's range."""
    return _scattered(fill, per_row=False)


def _scattered(fill: Fill, *, per_row: bool) -> Tensor:
    if not fill.is_inexact:
        return special(fill)
    limits = torch.finfo(fill.dtype)
    lowest, highest = (math.frexp(each)[1] for each in (limits.tiny, limits.max))
    return _within_one(fill) * fill.integers(lowest, highest, per_row=per_row).double().exp2()


def _within_one(fill: Fill) -> Tensor:
    """In double precision. A complex number's modulus is within one too."""
    numbers = fill.gaussian()
    numbers = numbers.to(torch.promote_types(numbers.dtype, torch.float64))
    return numbers / (numbers.abs() + 0.5)


def off_centre(fill: Fill) -> Tensor:
    """A mean far from zero, of either sign, with a spread that the dtype still resolves."""
    if not fill.is_inexact:
        return normal(fill)
    mean = {torch.bfloat16: 100.0, torch.float16: 500.0}.get(fill.dtype, 3000.0)
    return 2 * fill.gaussian() + torch.where(fill.one_in(2, per_row=True), mean, -mean)


def tiny(fill: Fill) -> Tensor:
    """Small enough that an epsilon in the wrong place shows."""
    return 1e-3 * fill.gaussian() if fill.is_inexact else small_integers(fill)


def masked(fill: Fill) -> Tensor:
    """Rows that begin, or end, with a run of -inf. Some hold nothing else."""
    if not fill.dtype.is_floating_point:
        return normal(fill)
    cut = fill.integers(0, fill.width + 1, per_row=True)
    hidden = (fill.columns() < cut) ^ fill.one_in(2, per_row=True) | fill.one_in(5, per_row=True)
    return fill.gaussian().masked_fill(hidden, -math.inf)


def some_nan(fill: Fill) -> Tensor:
    """A NaN in about half of the rows."""
    return _sprinkle(fill, math.nan)


def some_infinite(fill: Fill) -> Tensor:
    """An infinity in about half of the rows."""
    return _sprinkle(fill, math.inf, -math.inf)


def _sprinkle(fill: Fill, *numbers: float) -> Tensor:
    if not fill.dtype.is_floating_point:
        return normal(fill)
    chosen = fill.one_per_row() & fill.one_in(2, per_row=True)
    return torch.where(chosen, fill.among(torch.tensor(numbers)), fill.gaussian())


def below(limit: int, spread: str = "random") -> Values:
    """Indices into a dimension of size `limit`, as far as their dtype can count."""

    def indices(fill: Fill) -> Tensor:
        top = min(limit, torch.iinfo(fill.dtype).max + 1)
        if spread == "random":
            return fill.integers(0, top)
        if spread == "ends":
            return fill.integers(0, 2).long() * max(top - 1, 0)
        return (
            fill.columns() % max(top, 1) if spread == "ascending" else fill.integers(top - 1, top)
        )

    indices.__name__ = f"{spread} indices below {limit}"
    return indices


INDEX_SPREADS = ("random", "random", "random", "ends", "ascending", "equal")


def listed(*numbers: complex) -> Values:
    """These very numbers, repeated as often as the shape needs."""

    def repeated(fill: Fill) -> Tensor:
        table = torch.tensor(numbers, dtype=fill.dtype, device=fill.generator.device)
        count = math.prod(fill.shape)
        return table.repeat(count // len(numbers) + 1)[:count].reshape(fill.shape)

    repeated.__name__ = str(list(numbers))
    return repeated


def steep(fill: Fill) -> Tensor:
    """Around where an exponential overflows or underflows in float32."""
    return 60 * fill.gaussian() if fill.is_inexact else normal(fill)


def zero_rows(fill: Fill) -> Tensor:
    """Some rows are all zeros, and others begin or end with a run of them."""
    cut = 32 * fill.integers(0, fill.width // 32 + 1, per_row=True).long()
    is_zero = (fill.columns() < cut) ^ fill.one_in(2, per_row=True) | fill.one_in(3, per_row=True)
    return normal(fill).masked_fill(is_zero, 0)


def between(low: float, high: float) -> Values:
    """From `low` to `high`. Each end that is finite occurs, as nearly as the dtype allows."""

    def within(fill: Fill) -> Tensor:
        least: float
        most: float
        if not fill.dtype.is_floating_point:
            limits = torch.iinfo(torch.uint8 if fill.dtype is torch.bool else fill.dtype)
            least, most = math.ceil(max(low, limits.min)), math.floor(min(high, limits.max))
            inner = fill.integers(least, min(most + 1, 2**63 - 1)).long()
        else:
            least = _nearest_inside(low, high, fill.dtype)
            most = _nearest_inside(high, low, fill.dtype)
            spread = fill.gaussian().double()
            if math.isfinite(high - low):
                inner = low + (high - low) * torch.special.ndtr(spread)
            elif math.isfinite(low) or math.isfinite(high):
                inner = low + spread.abs() if math.isfinite(low) else high - spread.abs()
            else:
                inner = spread
            inner = inner.clamp(least, most)
        for end, stated in ((least, low), (most, high)):
            inner = inner.masked_fill(fill.one_in(16), end) if math.isfinite(stated) else inner
        return inner

    within.__name__ = f"between {low:g} and {high:g}"
    return within


def _nearest_inside(end: float, other: float, dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    end = min(max(end, limits.min), limits.max)
    rounded = torch.tensor(end, dtype=torch.float64).to(dtype).item()
    if (rounded - end) * (other - end) >= 0:
        return rounded
    step = max(2.0 ** math.frexp(end)[1] / 2, limits.tiny) * limits.eps
    return rounded + math.copysign(step, other - end)


def offsets(total: int) -> Values:
    """Rising from 0 to `total`. Some neighbours are equal, as for an empty sequence."""

    def rising(fill: Fill) -> Tensor:
        inner = fill.integers(0, total + 1).long().sort(-1).values
        ends = torch.where(fill.columns() == fill.width - 1, total, inner)
        return ends.masked_fill(fill.columns() == 0, 0)

    rising.__name__ = f"offsets up to {total}"
    return rising


def padded(kind: Values, padding: int) -> Values:
    def with_padding(fill: Fill) -> Tensor:
        return kind(fill).long().masked_fill(fill.one_in(4), padding)

    with_padding.__name__ = f"{kind.__name__}, and {padding}"
    return with_padding


def distinct(limit: int) -> Values:
    """Indices below `limit`, each at most once. There must be no more elements than that."""

    def shuffled(fill: Fill) -> Tensor:
        order = torch.randperm(limit, generator=fill.generator, device=fill.generator.device)
        return order[: math.prod(fill.shape)].reshape(fill.shape)

    shuffled.__name__ = f"distinct indices below {limit}"
    return shuffled
