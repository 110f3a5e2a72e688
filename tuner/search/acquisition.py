"""Which configuration to try next. A configuration is known here only by its row in `Features`."""

from __future__ import annotations

import numpy as np
from scipy import special, stats

from tuner.search.gaussian_process import Features, Floats, GaussianProcess, Indices

_RANDOM_TRIALS = 6
# Only some of a large space is scored: up to `_POOL` configurations that differ from one of the
# `_LEADERS` fastest in one parameter, as many that differ in two, and as many from anywhere.
_LEADERS, _POOL = 8, 400


class Acquisition:
    """Picks by expected improvement, discounted where trials tend to fail."""

    def __init__(self, features: Features, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._columns = np.ascontiguousarray(features.codes.T, dtype=np.int32)
        self.is_untried = np.ones(len(features.codes), dtype=bool)
        self._pending: list[int] = []
        self._times: dict[int, float] = {}
        self._has_failed: dict[int, bool] = {}
        # Failures have a model of their own. Counted as slow, one would taint its fast neighbours.
        self._of_times, self._of_failures = GaussianProcess(features), GaussianProcess(features)
        self._differences: dict[int, Indices] = {}

    def start(self, row: int) -> None:
        self.is_untried[row] = False
        self._pending.append(row)

    def finish(self, row: int, time_us: float | None) -> None:
        """A trial without a time has failed."""
        self._pending.remove(row)
        self._has_failed[row] = time_us is None
        if time_us is not None:
            self._times[row] = time_us

    def abandon(self, row: int) -> None:
        self._pending.remove(row)

    def pick(self) -> int:
        untried = np.flatnonzero(self.is_untried)
        rows, times = np.array(list(self._times)), np.array(list(self._times.values()))
        if len(self.is_untried) - len(untried) < _RANDOM_TRIALS or len(np.unique(times)) < 2:
            return int(self._random.choice(untried))
        candidates = self._candidates(untried, rows[np.argsort(times, kind="stable")[:_LEADERS]])
        gains = self._expected_improvement(rows, times, candidates)
        if len(self._has_failed) > len(self._times):
            # Squared, since the gain is overrated just where failures keep times from being known.
            gains *= self._chance_of_passing(candidates) ** 2
        return int(candidates[gains.argmax()])

    def _candidates(self, untried: Indices, leaders: Indices) -> Indices:
        """In a random order, which breaks ties."""
        self._differences = {row: self._differences_from(row) for row in leaders.tolist()}
        nearest = np.minimum.reduce(list(self._differences.values()))[untried]
        pools = [
            self._random.choice(pool, min(len(pool), _POOL), replace=False)
            for pool in (untried[nearest == 1], untried[nearest == 2], untried)
        ]
        return self._random.permutation(np.unique(np.concatenate(pools)))

    def _differences_from(self, row: int) -> Indices:
        """In how many parameters each configuration differs from this one."""
        if row in self._differences:
            return self._differences[row]
        counts: Indices = np.count_nonzero(self._columns != self._columns[:, [row]], axis=0)
        return counts

    def _expected_improvement(self, rows: Indices, times: Floats, candidates: Indices) -> Floats:
        # Ranks, so that neither a very slow trial nor a pruned one's rough time distorts the fit.
        scores = special.ndtri((stats.rankdata(times) - 0.5) / len(times))
        pending = np.array(self._pending, dtype=np.intp)
        means, deviations, _ = self._of_times.predict(
            rows, scores, np.append(pending, candidates), pending
        )
        # What a pending trial is expected to reach is no longer there to gain.
        best = means[: len(pending)].min(initial=scores.min())
        leads = (best - means) / deviations
        density = np.exp(-(leads**2) / 2) / np.sqrt(2 * np.pi)
        gains: Floats = deviations * (leads * special.ndtr(leads) + density)
        return gains[len(pending) :]

    def _chance_of_passing(self, candidates: Indices) -> Floats:
        rows = np.array(list(self._has_failed))
        signs = np.where(list(self._has_failed.values()), 1.0, -1.0)
        means, deviations, noise = self._of_failures.predict(rows, signs, candidates, rows[:0])
        chances: Floats = special.ndtr(-means / np.hypot(deviations, noise))
        return chances
