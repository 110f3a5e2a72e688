"""Finding the winner for one key: a search, a final, and a check at the edges of its bucket."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from conformance.steering import Forced
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.runtime.workload import Entry
from tuner import entries
from tuner.rig import Final, Space, Verdict
from tuner.search import LOOKAHEAD, Search
from tuner.station import Station
from tuning_db import rows
from tuning_db.rows import Row

# A first look that is this much slower than the best so far ends a trial.
_PRUNING_FACTOR = 1.15
# A challenger that gains less than this has tied, and a tie keeps the incumbent.
_TIE = 0.01
_FINALISTS = 4


@dataclass
class Result:
    """`faults` holds one example of each way in which a candidate failed."""

    entry: Entry
    op: str
    row: Row | None = None
    trials: Counter[str] = field(default_factory=Counter)
    faults: dict[str, str] = field(default_factory=dict)
    was_removed: bool = False


class Contest:
    def __init__(self, station: Station, entry: Entry, space: Space) -> None:
        self._station, self._entry, self._space = station, entry, space
        self.search = Search(list(space.kernels), space.first)
        self.result = Result(entry, space.look.key.op)
        self._times: dict[Choice, float] = {}
        self._pending: deque[tuple[Choice, Future[None]]] = deque()

    def try_default(self) -> float:
        """The share of the default's time that lies above the roof: the most there is to gain."""
        self._try_next()
        if not self._times:
            return 1.0
        (time_us,), _, roof_us = self._race(list(self._times), with_peer=False)
        return 1.0 - (roof_us or 0.0) / time_us

    def search_until(self, deadline: float, on_trial: Callable[[int, int], None]) -> None:
        """Time that crashes and hangs cost is not held against the search."""
        lost = self._station.lost_seconds
        while self._try_next():
            on_trial(self.result.trials.total(), self.search.limit)
            is_late = time.monotonic() > deadline + self._station.lost_seconds - lost
            if is_late and self._times and self._space.incumbent not in dict(self._pending):
                break
        for choice, compiling in self._pending:
            compiling.cancel()
            self.search.tell(choice, "out of time", None)

    def recheck(self) -> None:
        """In place of a search: only the default and the incumbent."""
        for choice in dict.fromkeys((self._space.first[0], self._space.incumbent)):
            self._measure(choice, math.inf)

    def decide(self) -> Result:
        """Races the fastest against the incumbent, and takes the best that is right everywhere."""
        default, incumbent = self._space.first[0], self._space.incumbent
        ranked = sorted(self._times, key=self._times.__getitem__)
        must, beyond = self._station.edges(self._entry) if ranked else ([], None)
        while ranked:
            rivals = [each for each in (incumbent, default) if each in self._times]
            finalists = list(dict.fromkeys([*ranked[:_FINALISTS], *rivals]))
            final = self._race(finalists)
            times = dict(zip(finalists, final.times_us, strict=True))
            standing = [each for each in finalists if each in ranked]
            standing.sort(key=lambda each: times[each] * (1 - _TIE * (each == incumbent)))
            challengers = set(ranked[:_FINALISTS])
            for choice in standing:
                if challengers.isdisjoint(ranked):
                    break  # They were all wrong somewhere. The rivals race the next few.
                ranked.remove(choice)
                if self._is_right_at(must, choice, counts=True):
                    lends = beyond is not None and self._is_right_at(beyond, choice, counts=False)
                    self.result.row = self._row(
                        choice, lends, times[choice], times.get(default), final
                    )
                    return self.result
        return self.result

    def _try_next(self) -> bool:
        # A search in which nothing has passed yet goes on to the end of the space.
        is_desperate = not self._times and not self._pending
        while len(self._pending) < LOOKAHEAD and (
            choice := self.search.ask(past_limit=is_desperate)
        ):
            compiling = self._station.compile(self._space.kernels[choice], self._space.look.gpu)
            self._pending.append((choice, compiling))
        if not self._pending:
            return False
        choice, compiling = self._pending.popleft()
        wait([compiling])  # If it failed, the worker meets the same error and reports it.
        verdict = self._measure(
            choice, _PRUNING_FACTOR * min(self._times.values(), default=math.inf)
        )
        self.search.tell(choice, verdict.status, verdict.time_us)
        return True

    def _measure(self, choice: Choice, too_slow_us: float) -> Verdict:
        verdict = self._station.measure(self._entry, self._forced(choice), too_slow_us)
        self.result.trials[verdict.status] += 1
        if verdict.time_us is not None:
            self._times[choice] = verdict.time_us
        else:
            self.result.faults.setdefault(verdict.status, f"{choice.label}: {verdict.detail}")
        return verdict

    def _is_right_at(self, others: list[Entry], choice: Choice, *, counts: bool) -> bool:
        """An entry at which it is wrong moves to the front, for the next choice to meet first."""
        for other in others:
            verdict = self._station.confirm(other, self._forced(choice))
            if verdict.status not in ("timed", "declined"):
                if counts:
                    fault = f"{choice.label} at {entries.summary(other)}: {verdict.detail}"
                    self.result.trials["wrong at an edge"] += 1
                    self.result.faults.setdefault("wrong at an edge", fault)
                others.insert(0, others.pop(others.index(other)))
                return False
        return True

    def _race(self, finalists: Sequence[Choice], *, with_peer: bool = True) -> Final:
        return self._station.race(self._entry, list(map(self._forced, finalists)), with_peer)

    def _forced(self, choice: Choice) -> Forced:
        return Forced(self._space.look.key.op, choice.variant, choice.config)

    def _row(
        self, choice: Choice, lends: bool, time_us: float, default_us: float | None, final: Final
    ) -> Row:
        def rounded(time: float | None) -> float | None:
            return time and max(round(time, 2), 0.01)

        return Row(
            gpu=self._space.look.gpu,
            key=self._space.look.key,
            variant=choice.variant,
            config=choice.config,
            lends=lends,
            source_hash=self._space.source_hashes[choice.variant],
            toolchain=self._space.toolchain,
            time_us=max(round(time_us, 2), 0.01),
            default_us=rounded(default_us),
            torch_us=rounded(final.torch_us),
            roof_us=rounded(final.roof_us),
            call=self._entry.to_json(),
            tuned_at=rows.now(),
        )
