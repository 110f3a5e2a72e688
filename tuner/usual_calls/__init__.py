"""The calls that the built-in workload tunes first, and whose winners ship with the package.

Dispatch lends a user's winner over four doublings of its sizes, so those here are about that far
apart. A shipped one reaches only one doubling.
"""

from __future__ import annotations

from tuned_kernels.tuning.workload import Entry
from tuner.benchmarks import all_benchmarks
from tuner.usual_calls import language, others, vision


def usual_calls() -> list[Entry]:
    """The benchmark's rows, the layers of real models, and a call for each variant beyond those."""
    rows = (row.entry() for row in all_benchmarks())
    return [*rows, *language.calls(), *vision.calls(), *others.calls()]
