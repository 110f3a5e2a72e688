"""Headers that only some formulas need. They go before the formula, and not into every kernel."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from tuned_kernels.runtime.sources import flatten

_HERE = Path(__file__).parent
_MATH = _HERE.parent / "runtime" / "include" / "math.cuh"
# By the name of the struct that each defines.
_OF_REALS = {
    "Divided": "divided.cuh",
    "Exact": "exact.cuh",
    "Normal": "normal.cuh",
    "Ranged": "ranged.cuh",
}
_OPTIONAL = {**_OF_REALS, "Analytic": "analytic.cuh"}


@cache
def beyond_math(header: Path) -> str:
    """The text of a header that begins by including `math.cuh`, which the kernel has already."""
    return flatten(header).removeprefix(flatten(_MATH))


def every_header() -> str:
    """Those that a user's formula, which is real, may need."""
    return with_headers(" ".join(_OF_REALS))


def with_headers(code: str) -> str:
    """`code`, after each optional header whose struct it names."""
    named = (file for name, file in _OPTIONAL.items() if re.search(rf"\b{name}\b", code))
    return "".join(f"{beyond_math(_HERE / file)}\n" for file in named) + code
