"""A convolution's padded images as one line of positions, along which each tap is a shift.

Position `(image * rows + y) * pitch + x` stands for the result at x and y, and for none where those
lie beyond the output. A band is some taps that read one such line of the input. With a stride they
must have the same remainder, and they must be near enough to share most of what they read.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tuned_kernels.products.filtering import Sweep


class Run(NamedTuple):
    """A band along one dimension: where in the input it starts, and each of its taps' shift."""

    origin: int
    shifts: dict[int, int]

    @property
    def reach(self) -> int:
        return max(self.shifts.values())


class Band(NamedTuple):
    """`shifts` are those of its taps, by their x and y in the filter."""

    x: int
    y: int
    shifts: dict[tuple[int, int], int]

    @property
    def reach(self) -> int:
        return max(self.shifts.values())


class Raster(NamedTuple):
    pitch: int
    rows: int
    bands: list[Band]

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, x: Sweep, y: Sweep, most_reach: int) -> Raster:
        """No tap is shifted by more than `most_reach`."""
        across = _runs(x, min(most_reach, x.output))
        pitch = _period(x, across)
        room = most_reach - max(run.reach for run in across)
        down = _runs(y, min(room // pitch, y.output))
        bands = [
            Band(
                left.origin,
                top.origin,
                {
                    (i, j): lines * pitch + shift
                    for j, lines in top.shifts.items()
                    for i, shift in left.shifts.items()
                },
            )
            for top, left in itertools.product(down, across)
        ]
        return cls(pitch, _period(y, down), bands)

    @property
    def reach(self) -> int:
        return max(band.reach for band in self.bands)


def _runs(sweep: Sweep, most_reach: int) -> list[Run]:
    runs: list[Run] = []
    for tap in range(sweep.taps):
        place = tap * sweep.dilation - sweep.padding
        for run in runs:
            shift, remainder = divmod(place - run.origin, sweep.stride)
            if not remainder and shift <= most_reach:
                run.shifts[tap] = shift
                break
        else:
            runs.append(Run(place, {tap: 0}))
    return runs


def _period(sweep: Sweep, runs: Sequence[Run]) -> int:
    """A line may run on into the next, where it should find padding and that has padding too."""

    def serves(run: Run, period: int) -> bool:
        beyond = sweep.output - 1 + run.reach - period
        starts_outside = run.origin + period * sweep.stride >= sweep.input
        return beyond < 0 or (starts_outside and run.origin + beyond * sweep.stride < 0)

    periods = itertools.count(sweep.output)
    return next(each for each in periods if all(serves(run, each) for run in runs))
