"""Finds the input on which a kernel, ours or anyone's, is wrong.

conformance.check(my_softmax, like="softmax")
test_mine = conformance.suite(my_softmax, like="softmax")
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance import shapes as shapes
    from conformance import values as values
    from conformance.bounds import close as close
    from conformance.bounds import exact as exact
    from conformance.bounds import satisfies as satisfies
    from conformance.bounds import summed as summed
    from conformance.bounds import ulps as ulps
    from conformance.bounds import within as within
    from conformance.checking import arguments as arguments
    from conformance.checking import check as check
    from conformance.comparison import compare as compare
    from conformance.comparison import require as require
    from conformance.draw import Draw as Draw
    from conformance.engine.report import Failure as Failure
    from conformance.engine.report import Finding as Finding
    from conformance.engine.report import Report as Report
    from conformance.oracles.measured import measured as measured
    from conformance.patterns import size as size
    from conformance.patterns import tensor as tensor
    from conformance.pytest_support.suites import suite as suite
    from conformance.recipes import call as call
    from conformance.spec import Invalid as Invalid
    from conformance.spec import Spec as Spec
    from conformance.spec import register as register

# Names load on first use: only `suite` needs pytest, and a worker can start before torch is in.
_HOMES = {
    **dict.fromkeys(("close", "exact", "satisfies", "summed", "ulps", "within"), "bounds"),
    **dict.fromkeys(("arguments", "check"), "checking"),
    **dict.fromkeys(("compare", "require"), "comparison"),
    **dict.fromkeys(("Failure", "Finding", "Report"), "engine.report"),
    **dict.fromkeys(("Invalid", "Spec", "register"), "spec"),
    **{"Draw": "draw", "call": "recipes", "suite": "pytest_support.suites"},
    **{"measured": "oracles.measured", "size": "patterns", "tensor": "patterns"},
    **{"shapes": "shapes", "values": "values"},
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return module if name == _HOMES[name] else getattr(module, name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
