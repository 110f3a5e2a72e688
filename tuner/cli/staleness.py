"""Which stored rows dispatch no longer uses, as their kernel or its space has changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tuned_kernels.runtime.op import OPS
from tuned_kernels.tuning.launcher import CHECKED, Launcher
from tuner.workloads.catalog import Catalog
from tuner.workloads.spelling import declared
from tuning_db.rows import Row


def staleness(target: str | None = None, *, keep_unchecked: bool = False) -> Callable[[Row], bool]:
    """A row of an op that is not at hand may be another program's, or a newer release's.

    With `keep_unchecked`, a tunable's row that only waits for `--refresh` is not stale.
    """
    functions = map(declared, Catalog(target).theirs.values())
    launchers = [each.launcher for each in functions if hasattr(each, "launcher")]

    def is_stale(row: Row) -> bool:
        op: Any = OPS.get(row.key.op)
        if row.key.kin.startswith("launcher/"):
            op = next(
                (each for each in launchers if row.key.kin.startswith(f"{each.key_prefix}:")), None
            )
        if op is None:
            return False
        variant = op.variants.get(row.variant)
        is_legal = variant is not None and variant.offers(row.config)
        if keep_unchecked and isinstance(op, Launcher) and not row.source_hash.startswith(CHECKED):
            return not is_legal
        return not is_legal or op.source_hash(row.variant) != row.source_hash

    return is_stale
