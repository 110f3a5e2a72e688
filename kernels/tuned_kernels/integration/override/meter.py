"""Finding, while a program runs, the overrides that cost it more time than they save.

An override adds to the host's time and takes from the GPU's, and the two work at once. So a saving
counts in full while the GPU has a queue, and the added time counts once the GPU has run dry.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.override import timing

# What an override adds to a call in a model, taken or declined. Python cannot time most of it.
OVERRIDE_US = 20.0
# The stream is polled once in so many calls, and the overrides are judged once in a window.
_POLL_CALLS, WINDOW_CALLS = 8, 512
# The GPU has a queue if it was so many calls behind the host, at so many polls in a row.
_QUEUE_CALLS, _BUSY_POLLS = 2, 4
# Where the GPU has run dry, even the host's spare time is not free: this share of it is waited for.
_EXPOSED = 0.25
# Overrides stay while they lose less than this share of a window's time.
_TOLERATED = 0.01
# After so many calls with no backward pass, none is expected.
_LONGEST_FORWARD = 10_000


class Cost(NamedTuple):
    """Of one call: what it adds on the host, PyTorch's time on the GPU, and how much we save."""

    op: str
    added_us: float = OVERRIDE_US
    torch_us: float = 0.0
    saved_us: float = 0.0


@dataclass
class Window:
    """A run of calls. The starved ones were made soon after the GPU had no queue."""

    starved: list[Cost] = field(default_factory=list)
    queued: list[Cost] = field(default_factory=list)
    starved_us: float = 0.0
    total_us: float = 0.0
    # By op, the time that went to shapes that were still new after the warm-up.
    deciding_us: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    is_warm_up: bool = False

    def gains(self) -> dict[str, float]:
        """By op, the time that its override saved, or else cost.

        The starved calls take as long as the slower of the host and the GPU. Ops get the host's
        spare time in the order of what they save for the time that they add.
        """
        added: defaultdict[str, float] = defaultdict(float)
        saved: defaultdict[str, float] = defaultdict(float)
        found = defaultdict(float, {op: -us for op, us in self.deciding_us.items()})
        for cost in self.queued:
            found[cost.op] += cost.saved_us
        for cost in self.starved:
            added[cost.op] += cost.added_us
            saved[cost.op] += cost.saved_us
        host_us = self.starved_us - sum(added.values()) - sum(self.deciding_us.values())
        gpu_us = sum(cost.torch_us for cost in self.starved)
        for op in sorted(added, key=lambda op: saved[op] / (added[op] + 1), reverse=True):
            routed = host_us + added[op], gpu_us - saved[op]
            found[op] += max(host_us, gpu_us) - max(routed) - _EXPOSED * added[op]
            if found[op] > 0:
                host_us, gpu_us = routed
        return found


class Meter:
    """Is told of each overridden call, and calls `remove` with the ops that have not paid."""

    def __init__(self, remove: Callable[[Collection[str]], None]) -> None:
        self._remove = remove
        self.reset()

    def reset(self) -> None:
        self._window = Window()
        self._calls: list[Cost] = []
        self._polled_at, self._busy_polls = perf_counter(), 0
        self._has_caught_up: Callable[[], bool] = lambda: True
        # A gain is kept as credit, so a short slow phase does not end a long fast one's gain.
        self._balances: defaultdict[str, float] = defaultdict(float)
        self._losers: set[str] = set()
        self._thread: int | None = None
        self._has_threads = self._trains = False
        self._since_backward = 1

    def note_decision(self, op: str, us: float, *, is_warm_up: bool) -> None:
        self._window.is_warm_up |= is_warm_up
        self._window.deciding_us[op] += us

    def arrive(self, args: Sequence[Any]) -> None:
        """A call is about to launch."""
        in_backward = compat.current_graph_task() >= 0
        if not in_backward and get_ident() != self._thread:
            # PyTorch's table of kernels may not change while another thread reads it.
            self._has_threads |= self._thread is not None
            self._thread = get_ident()
        if self._has_threads:
            return
        self._trains = self._trains or in_backward or torch.is_grad_enabled()
        self._since_backward = 0 if in_backward else self._since_backward + 1
        if self._losers and self._is_between_steps() and timing.may_time():
            losers, self._losers, self._window = self._losers, set(), Window()
            self._remove(losers)
        if len(self._calls) >= _POLL_CALLS:
            self._poll()
        elif len(self._calls) == _POLL_CALLS - _QUEUE_CALLS and timing.may_time():
            self._has_caught_up = timing.mark(args)

    def note(self, cost: Cost) -> None:
        if not self._has_threads:
            self._calls.append(cost)

    def _is_between_steps(self) -> bool:
        """Checkpointing should recompute with the kernels that the forward pass ran."""
        calls = self._since_backward
        return not self._trains or calls == 1 or calls > _LONGEST_FORWARD

    def _poll(self) -> None:
        window, calls, now = self._window, self._calls, perf_counter()
        us, self._polled_at, self._calls = (now - self._polled_at) * 1e6, now, []
        if not timing.may_time():
            self._window = Window()
            return
        window.total_us += us
        if self._busy_polls < _BUSY_POLLS:
            window.starved += calls
            window.starved_us += us
        else:
            window.queued += calls
        self._busy_polls = 0 if self._has_caught_up() else self._busy_polls + 1
        if len(window.starved) + len(window.queued) >= WINDOW_CALLS:
            self._window = Window()
            if not window.is_warm_up:
                self._judge(window)

    def _judge(self, window: Window) -> None:
        gains = window.gains()
        for op, gain in gains.items():
            self._balances[op] += gain
        losers = {op for op, gain in gains.items() if max(gain, self._balances[op]) < 0}
        if -sum(gains[op] for op in losers) > _TOLERATED * window.total_us:
            self._losers |= losers
