"""Finding the winner for one key: a search, a final, and the checker's verdict."""

from __future__ import annotations

import heapq
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import groupby

from conformance.engine.forcing import ForcedConfig
from tuned_kernels.runtime.backends.building import core_count
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.measure.check_queue import Check, Urgency
from tuner.measure.checker import summary
from tuner.measure.client import WorkerClient
from tuner.measure.scopes import EVERY_CALL, Candidate, Scope
from tuner.measure.worker import Final, Measurement, Nearby, Space
from tuner.search.sampler import LOOKAHEAD, NOT_RUN, Search
from tuner.workloads import entries
from tuning_db import rows
from tuning_db.rows import Row
from tuning_db.searches import Trial
from tuning_db.text import brief

# A first look that is this much slower than the best so far ends a trial.
_PRUNING_FACTOR = 1.15
# A challenger that gains less than this has tied, and a tie keeps the incumbent.
_TIE = 0.01
_FINALISTS = 4
WRONG_AT_AN_EDGE = "wrong at an edge"


@dataclass
class Result:
    """`faults` holds one example of each way in which a candidate failed.

    `limit` is a case that the row cannot serve, given when every candidate failed some such case.
    `reused` counts the trials of earlier runs that this one built on. `saved_us` is what the
    entry's calls gain, together, over the choice that dispatch made before.
    """

    entry: Entry
    op: str
    row: Row | None = None
    trials: Counter[str] = field(default_factory=Counter)
    faults: dict[str, str] = field(default_factory=dict)
    was_removed: bool = False
    limit: str | None = None
    reused: int = 0
    saved_us: float = 0.0

    def note_wrong(self, fault: str) -> None:
        self.trials[WRONG_AT_AN_EDGE] += 1
        self.faults.setdefault(WRONG_AT_AN_EDGE, fault)


class KeyTuning:
    """`trials` starts with the `earlier` ones, which guide the search but never decide it.

    If time `is_short`, seconds count for more than the number of trials.
    """

    def __init__(
        self,
        client: WorkerClient,
        entry: Entry,
        space: Space,
        earlier: Mapping[Choice, Trial] | None = None,
        *,
        is_short: bool = False,
    ) -> None:
        self._client, self._entry, self._space = client, entry, space
        self.trials = dict(earlier or {})
        choices = _promising(space) if is_short else list(space.kernels)
        self.search = Search(choices, space.first)
        # Where every configuration will be tried, an earlier result would change no suggestion.
        is_wide = is_short or self.search.is_exhaustive
        self._lookahead = max(LOOKAHEAD, core_count() - 1) if is_wide else LOOKAHEAD
        self.result = Result(entry, space.info.key.op)
        self.was_cut_short = False
        self._times: dict[Choice, float] = {}
        self._outcome: tuple[list[Choice], Final] | None = None  # The final's ranking, and times.
        self._pending: deque[tuple[Choice, Future[None]]] = deque()
        key = space.info.key
        self._is_launcher, lent = key.kin.startswith("launcher/"), Scope.lent_from(key, entry)
        # Widest first. A narrower one counts only if every candidate fails the wider.
        of_launcher = [EVERY_CALL, lent, lent._replace(sizes=key.sizes)]
        self._scopes = of_launcher if self._is_launcher else [lent]
        # A launcher compiles inside its cases, which would keep every timing waiting for the GPU.
        self._checks_leader = not (is_short or self._is_launcher)
        # Our winner's row is lent only once this check, of its sibling ops, has passed too.
        self.lending: Check | None = None
        self._unconfirmed = {
            choice: trial
            for choice, trial in self.trials.items()
            if choice in space.kernels and choice not in (space.first[0], space.incumbent)
        }
        self.result.reused = len(self._unconfirmed)
        for choice, trial in self._unconfirmed.items():
            time_us = trial.time_us if trial.status != WRONG_AT_AN_EDGE else None
            self.search.restore(choice, trial.status, time_us)
            if time_us is not None:
                self._times[choice] = time_us

    def search_until(self, deadline: float, on_trial: Callable[[int, int], None]) -> None:
        """Neither the first trial nor the time that crashes and hangs cost is held against it."""
        started = time.monotonic()
        self._try_next()
        deadline, lost = deadline + time.monotonic() - started, self._client.lost_seconds
        while self._try_next():
            counted = self.result.trials.total() - self.result.trials["declined"]
            on_trial(counted, self.search.limit)
            if self._checks_leader and self._times and 2 * counted > self.search.limit:
                leader = self._candidate(min(self._times, key=self._handicapped), self._scopes[0])
                self._client.checker.start(leader, Urgency.LEADING)
            is_late = time.monotonic() > deadline + self._client.lost_seconds - lost
            if is_late and self._times and self._space.incumbent not in dict(self._pending):
                break
        self.was_cut_short = bool(self._pending)
        for choice, compiling in self._pending:
            compiling.cancel()
            self.search.tell(choice, NOT_RUN, None)

    def recheck(self) -> None:
        """In place of a search: only the default and the incumbent."""
        for choice in dict.fromkeys((self._space.first[0], self._space.incumbent)):
            self._measure(choice, math.inf)

    def run_final(self) -> None:
        """Races the fastest against the incumbent."""
        self._confirm_leaders()
        if not self._times:
            return
        default, ranked = self._space.first[0], sorted(self._times, key=self._times.__getitem__)
        rivals = [each for each in (self._space.incumbent, default) if each in self._times]
        finalists = list(dict.fromkeys([*ranked[:_FINALISTS], *rivals]))
        final = self._client.race(self._entry, list(map(self._forced, finalists)))
        for choice, time_us in zip(finalists, final.times_us, strict=True):
            self._note_time(choice, "timed", time_us)
        # A time from the search is rough, so it does not overtake the slowest challenger's.
        last = max(self._times[each] for each in ranked[:_FINALISTS])
        ranked.sort(key=lambda x: max(self._handicapped(x), last * (x not in finalists)))
        self._outcome = ranked, final
        self.result.saved_us = self._saved_by(ranked[0])

    @property
    def fastest(self) -> Choice | None:
        """The final's winner, which is not yet checked."""
        return self._outcome[0][0] if self._outcome else None

    def start_check(self) -> None:
        """Of the final's winner, ahead of `decide`."""
        if self.fastest:
            winner = self._candidate(self.fastest, self._scopes[0])
            self._client.checker.start(winner, Urgency.WINNING)

    def decide(self) -> Result:
        """After the final, takes the best that passes the checker."""
        if self._outcome:
            (ranked, final), default = self._outcome, self._space.first[0]
            with self._client.checker.accounted():
                if found := self._first_to_pass(ranked):
                    self.result.row = self._row(*found, self._times.get(default), final)
                self.result.saved_us = self._saved_by(found[0]) if found else 0.0
            self._client.free_memory()
        return self.result

    def _saved_by(self, winner: Choice) -> float:
        before = self._times.get(self._space.incumbent, self._times[winner])
        return self._entry.count * (before - self._times[winner])

    def _confirm_leaders(self) -> None:
        """Measures again those of the fastest whose times are of an earlier run."""
        while leaders := [
            choice
            for choice in heapq.nsmallest(_FINALISTS, self._times, key=self._times.__getitem__)
            if choice in self._unconfirmed
        ]:
            self._measure(leaders[0], math.inf)

    def _first_to_pass(self, ranked: list[Choice]) -> tuple[Choice, bool] | None:
        """The winner, and whether it may be lent at once."""
        checker, (within, beyond) = self._client.checker, self._client.nearby(self._entry)
        faults: dict[Choice, str] = {}
        standing = list(ranked)
        for scope in self._scopes:
            limit, faults = next(iter(faults.values()), None), {}
            for choice in standing[:]:
                if choice in self._unconfirmed and not self._measure(choice, math.inf).time_us:
                    standing.remove(choice)
                    continue
                check = checker.start(candidate := self._candidate(choice, scope), Urgency.AWAITED)
                if fault := self._fault_at(within, choice, unless=check):
                    self._note({choice: fault})
                    standing.remove(choice)
                    continue
                failure = checker.wait(check)
                if candidate.has_rivals and not (failure or check.passed or self._is_launcher):
                    # The spec draws no call with these traits, so any of the variant's will do.
                    candidate = candidate._replace(scope=scope._replace(traits=None))
                    failure = checker.wait(check := checker.start(candidate, Urgency.AWAITED))
                if failure:
                    faults[choice] = f"{choice.label}: {summary(failure)}"
                    continue
                self._note(faults)
                self.result.limit = limit
                if not self._is_launcher:
                    self.lending = checker.start_lending(candidate, check) if check.passed else None
                    return choice, False
                may_lend = beyond is not None and scope.sizes is None
                return choice, may_lend and not self._fault_at(beyond or [], choice)
        self._note(faults)
        return None

    def _note(self, faults: dict[Choice, str]) -> None:
        for choice, fault in faults.items():
            self.result.note_wrong(fault)
            detail = brief(fault.removeprefix(choice.label).lstrip(": "))
            self.trials[choice] = self.trials[choice]._replace(
                status=WRONG_AT_AN_EDGE, detail=detail
            )

    def _note_time(self, choice: Choice, status: str, time_us: float) -> None:
        self._times[choice] = time_us
        self._note_trial(choice, status, _as_stored(time_us), "")

    def _note_trial(self, choice: Choice, status: str, time_us: float | None, detail: str) -> None:
        source = self._space.source_hashes[choice.variant]
        self.trials[choice] = Trial(choice.variant, choice.config, source, status, time_us, detail)

    def _handicapped(self, choice: Choice) -> float:
        return self._times[choice] * (1 - _TIE * (choice == self._space.incumbent))

    def _try_next(self) -> bool:
        # A search in which nothing has passed yet goes on to the end of the space.
        is_desperate = not self._times and not self._pending
        while len(self._pending) < self._lookahead and (
            choice := self.search.ask(past_limit=is_desperate)
        ):
            compiling = self._client.compile(self._space.kernels[choice])
            if self._is_launcher:
                self._client.compile_launches([self._entry], self._forced(choice))
            self._pending.append((choice, compiling))
        if not self._pending:
            return False
        choice, compiling = self._pending.popleft()
        wait([compiling])  # If it failed, the worker meets the same error and reports it.
        measurement = self._measure(
            choice, _PRUNING_FACTOR * min(self._times.values(), default=math.inf)
        )
        self.search.tell(choice, measurement.status, measurement.time_us)
        return True

    def _measure(self, choice: Choice, too_slow_us: float) -> Measurement:
        measurement = self._client.measure(self._entry, self._forced(choice), too_slow_us)
        self.result.trials[measurement.status] += 1
        self._unconfirmed.pop(choice, None)
        if measurement.time_us is not None:
            self._note_time(choice, measurement.status, measurement.time_us)
        else:
            self._times.pop(choice, None)
            self._note_trial(choice, measurement.status, None, brief(measurement.detail))
            self.result.faults.setdefault(
                measurement.status, f"{choice.label}: {measurement.detail}"
            )
        return measurement

    def _fault_at(
        self, calls: list[Nearby], choice: Choice, unless: Check | None = None
    ) -> str | None:
        """A call at which it is wrong moves to the front, for the next choice to meet first."""
        self._compile_for(calls, choice)
        for number, call in enumerate(calls):
            if unless and unless.failure:
                break
            measurement = self._client.confirm(call, self._forced(choice))
            if measurement.status != "declined":
                self._client.checker.count_case()
            if measurement.status not in ("timed", "declined"):
                calls.insert(0, calls.pop(number))
                return f"{choice.label} at {entries.summary(call.entry)}: {measurement.detail}"
        return None

    def _compile_for(self, calls: list[Nearby], choice: Choice) -> None:
        distinct = [entry for entry, _ in groupby(each.entry for each in calls)]
        if self._is_launcher:
            self._client.compile_launches(distinct, self._forced(choice))
        else:
            wait([self._client.compile_for(distinct, self._forced(choice))])

    def _candidate(self, choice: Choice, scope: Scope) -> Candidate:
        return Candidate.of(self._client.target, self._entry, self._forced(choice), scope)

    def _forced(self, choice: Choice) -> ForcedConfig:
        return ForcedConfig(self._space.info.key.op, choice.variant, choice.config)

    def _row(self, choice: Choice, lends: bool, default_us: float | None, final: Final) -> Row:
        def rounded(time: float | None) -> float | None:
            return time and _as_stored(time)

        return Row(
            gpu=self._space.info.gpu,
            key=self._space.info.key,
            variant=choice.variant,
            config=choice.config,
            lends=lends,
            source_hash=self._space.source_hashes[choice.variant],
            toolchain=self._space.toolchain,
            time_us=_as_stored(self._times[choice]),
            default_us=rounded(default_us),
            torch_us=rounded(final.torch_us),
            roof_us=rounded(final.roof_us),
            call=self._entry.to_json(),
            tuned_at=rows.now(),
        )


def _promising(space: Space) -> list[Choice]:
    """Without a portable variant that dispatch passes over, one run of which can take seconds."""
    *_, portable = space.source_hashes
    is_used = portable in (space.first[0].variant, space.incumbent.variant)
    return [each for each in space.kernels if is_used or each.variant != portable]


def _as_stored(time_us: float) -> float:
    """The database takes no time of 0."""
    return max(round(time_us, 2), 0.01)
