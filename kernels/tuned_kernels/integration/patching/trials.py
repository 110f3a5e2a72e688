"""Choosing how many of a model's swaps to run, from the times of the program's own steps.

A swap that saves time on the GPU may add some on the host. If the step waits on the host, it is
then slower, and whether it does depends on the machine as much as on the model.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from enum import IntEnum
from statistics import median
from typing import Any

# Plans and fast paths are made in the first calls, so only the later ones are watched.
_WARM_CALLS, _WATCHED_CALLS = 4, 4
# The levels take turns, as the host's speed drifts. A turn's first call runs behind the queue
# that the other level left, and is not counted.
_ROUNDS, _CALLS_IN_A_TURN = 5, 3
# The GPU was the limit if it took so much longer over a forward pass than the host did.
_LAG = 1.1
_TIE = 1.01


class Level(IntEnum):
    """Each runs the swaps of those below it too."""

    LOSS = 0  # It saves memory that the program may need.
    SEVERAL_KERNELS = 1  # They also save the host time, unless each step needs new plans.
    ALL = 2


@dataclass
class Step:
    """One call of the model. Its marks are CUDA events, and the next call gives it its `end`."""

    shape: object
    device: Any
    start: Any
    forward_end: Any = None
    forward_host_ms: float = 0.0
    had_queue: bool = False  # The GPU had not come to the call when the host returned from it.
    end: Any = None

    @property
    def is_over(self) -> bool:
        return bool(self.end and all(x.query() for x in (self.start, self.forward_end, self.end)))

    @property
    def kept_gpu_busy(self) -> bool:
        gpu_ms = self.start.elapsed_time(self.forward_end)
        return self.had_queue or gpu_ms > _LAG * self.forward_host_ms


# It yields the level for each call, is sent that call's step, and returns the level to keep.
Trial = Generator[Level, Step, Level]


def trial(levels: Collection[Level], has_room: Callable[[], bool]) -> Trial:
    """For a model with swaps of those `levels`. Fewer swaps need `room` for more activations."""
    steps = yield from _steps(Level.ALL, _WARM_CALLS + _WATCHED_CALLS)
    rivals = [Level.SEVERAL_KERNELS] if Level.ALL in levels else []
    if Level.SEVERAL_KERNELS in levels and 2 * len({x.shape for x in steps}) > len(steps):
        rivals.append(Level.LOSS)
    best, watched = Level.ALL, steps[_WARM_CALLS:]
    if rivals:
        yield from _until_over(best, watched)
        if 2 * sum(each.kept_gpu_busy for each in watched) <= len(watched) and has_room():
            for rival in rivals:
                best = yield from _faster(best, rival)
    return best


def _faster(fuller: Level, leaner: Level) -> Trial:
    turns = []
    for level in (leaner, fuller) * _ROUNDS:
        turns.append((yield from _steps(level, _CALLS_IN_A_TURN))[1:])
    yield from _until_over(fuller, [each for turn in turns for each in turn])
    times = [sum(each.start.elapsed_time(each.end) for each in turn) for turn in turns]
    excess = median(a - _TIE * b for a, b in zip(times[1::2], times[::2], strict=True))
    return leaner if excess > 0 else fuller


def _steps(level: Level, count: int) -> Generator[Level, Step, list[Step]]:
    steps: list[Step] = []
    while len(steps) < count:
        steps.append((yield level))
    return steps


def _until_over(level: Level, steps: Collection[Step]) -> Generator[Level, Step, None]:
    """The host never waits for a mark."""
    while not all(each.is_over for each in steps):
        yield level
