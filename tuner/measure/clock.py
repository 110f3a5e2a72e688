"""The time that a run has, and how it is shared among the keys."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

# What it takes for the worker to give up its GPU, and for Python to unload torch.
_EXIT_SECONDS = 3.0
# A search gets this long whatever its share, or with many keys none would be searched properly.
_LEAST_SEARCH_SECONDS = 4.0
# The last search leaves its winner's check this long, or half of the time if that is less.
_CHECK_SECONDS = 45.0
_LEAST_HEADROOM = 0.05


class OutOfTime(Exception):
    """The budget is spent, or the user has interrupted."""


@dataclass
class Clock:
    """Work is planned to finish by `end`, and is cut off at `cutoff`."""

    end: float
    cutoff: float

    @classmethod
    def for_budget(cls, start: float, seconds: float) -> Clock:
        end = start + seconds - min(_EXIT_SECONDS, 0.08 * seconds)
        return cls(end, end + 0.04 * seconds)

    @property
    def remaining(self) -> float:
        return self.end - time.monotonic()

    def stop(self) -> None:
        self.end = self.cutoff = time.monotonic()

    def raise_if_cut_off(self) -> None:
        if time.monotonic() >= self.cutoff:
            raise OutOfTime


@dataclass
class Budget:
    """Shares what remains by how much time each key stands to gain: its weight × its headroom."""

    clock: Clock
    headrooms: list[float] = field(default_factory=list)
    finishing_seconds: float = 0.5

    def has_time(self) -> bool:
        return self.clock.remaining > self.finishing_seconds

    def seconds_for(self, weight: float, headroom: float, weight_to_come: float) -> float:
        self.headrooms.append(max(headroom, _LEAST_HEADROOM))
        gain = weight * self.headrooms[-1]
        gain_to_come = weight_to_come * sum(self.headrooms) / len(self.headrooms)
        remaining = self.clock.remaining
        share = remaining * gain / (gain + gain_to_come)
        kept = max(1.5 * self.finishing_seconds, min(2 * remaining / 3, _CHECK_SECONDS))
        return min(max(share, _LEAST_SEARCH_SECONDS), remaining - kept)
