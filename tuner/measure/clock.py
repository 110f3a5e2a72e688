"""The time that a run has, and how it is shared among the keys."""

from __future__ import annotations

import time
from dataclasses import dataclass

# What it takes for the worker to give up its GPU, and for Python to unload torch.
_EXIT_SECONDS = 3.0
# A search gets this long whatever its share, unless the keys that follow would then get nothing.
FULL_SEARCH_SECONDS = 4.0
_LEAST_SEARCH_SECONDS = 0.4
# With this long for each key, the order of the keys and of their checks gains nothing.
_AMPLE_SECONDS = 20.0
# The last search leaves its winner's check this long, or half of the time if that is less.
_CHECK_SECONDS = 45.0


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
    """Shares what remains among the keys, by weight."""

    clock: Clock
    finishing_seconds: float = 0.5

    def has_time(self) -> bool:
        """For one more key."""
        return self.clock.remaining > self.finishing_seconds

    def is_short_for(self, keys: int) -> bool:
        return keys > 1 and self.clock.remaining < keys * _AMPLE_SECONDS

    def seconds_for(self, weight: float, weight_to_come: float, keys_to_come: int) -> float:
        remaining = self.clock.remaining
        share = remaining * weight / (weight + weight_to_come)
        kept = max(1.5 * self.finishing_seconds, min(2 * remaining / 3, _CHECK_SECONDS))
        # What each key could have, once all of them are left the time to finish.
        spare = remaining / (1 + keys_to_come) - self.finishing_seconds
        least = min(max(spare, _LEAST_SEARCH_SECONDS), FULL_SEARCH_SECONDS)
        return min(max(share, least), remaining - kept)
