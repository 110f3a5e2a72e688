"""Finds the input on which a kernel, ours or anyone's, is wrong.

conformance.check(my_softmax, like="softmax")
test_mine = conformance.suite(my_softmax, like="softmax")
"""

from typing import TYPE_CHECKING, Any

from conformance import shapes, values
from conformance.bounds import exact, satisfies, summed, ulps, within
from conformance.checking import arguments, check
from conformance.comparison import compare, require
from conformance.draw import Draw
from conformance.recipes import call
from conformance.report import Failure, Report
from conformance.spec import Invalid, Spec, register

if TYPE_CHECKING:
    from conformance.suites import suite

__all__ = [
    "Draw",
    "Failure",
    "Invalid",
    "Report",
    "Spec",
    "arguments",
    "call",
    "check",
    "compare",
    "exact",
    "register",
    "require",
    "satisfies",
    "shapes",
    "suite",
    "summed",
    "ulps",
    "values",
    "within",
]


def __getattr__(name: str) -> Any:
    """Only `suite` needs pytest, which is slow to import."""
    if name == "suite":
        from conformance.suites import suite

        return suite
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
