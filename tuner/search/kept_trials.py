"""Which trials of earlier runs a search may build on, and when a tuned key is searched again."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path

from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.measure.worker import KeyInfo, Space
from tuning_db import store
from tuning_db.searches import RIGHT, KeptSearch, Trial

# Saving copies the database, so a search that is killed loses the trials of this long.
_SAVING_SECONDS = 10.0


class KeptTrials:
    """`budget` and `timeout` are this run's."""

    def __init__(self, database: Path, budget: float, timeout: float) -> None:
        self._database, self._budget, self._timeout = database, budget, timeout
        self._saved_at = time.monotonic()

    def is_done(self, info: KeyInfo) -> bool:
        """Whether the key has a winner that this run could not improve on."""
        if not info.is_tuned:
            return False
        kept = store.find_search(self._database, info.gpu, info.key)
        if kept is None:
            return True  # Its winner came from elsewhere.
        if kept.budget is None or kept.space != info.space:
            return False
        return not kept.untried or self._budget <= kept.budget

    def reusable(self, space: Space) -> dict[Choice, Trial]:
        """Those of the same call, source, GPU and compilers."""
        kept = store.find_search(self._database, space.info.gpu, space.info.key)
        if kept is None or kept.conditions != space.conditions:
            return {}
        current = {
            Choice(each.variant, dict(each.config)): each
            for each in kept.trials
            if each.source_hash == space.source_hashes.get(each.variant)
            and not (each.status == "hang" and self._timeout > kept.timeout)
        }
        # Where nothing was right, the machine may have been at fault, and may be mended now.
        return current if any(each.status in RIGHT for each in current.values()) else {}

    def record(
        self, entry: Entry, space: Space, trials: Mapping[Choice, Trial], *, is_finished: bool
    ) -> KeptSearch:
        return KeptSearch(
            gpu=space.info.gpu,
            key=space.info.key,
            call=entry.to_json(),
            conditions=space.conditions,
            space=space.info.space,
            budget=float(self._budget) if is_finished else None,
            timeout=float(self._timeout),
            untried=sum(choice not in trials for choice in space.kernels),
            trials=tuple(trials.values()),
        )

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._saved_at + _SAVING_SECONDS

    def save_unfinished(self, *searches: tuple[Entry, Space, Mapping[Choice, Trial]]) -> None:
        if records := [self.record(*each, is_finished=False) for each in searches if each[2]]:
            store.save(self._database, [], records)
        self._saved_at = time.monotonic()
