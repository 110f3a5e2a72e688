"""What a compiled graph knows by name."""

from __future__ import annotations

from collections import Counter
from typing import Any
from weakref import WeakValueDictionary

from tuned_kernels.tuning.launcher import Launcher

TUNABLES: WeakValueDictionary[str, Launcher] = WeakValueDictionary()
# Those that were given to `conformance.register`.
USERS_SPECS: dict[str, Any] = {}
_namesakes = Counter[str]()


def enrol(launcher: Launcher) -> str:
    """Returns a name that no other has, and that is the same in each run of a program."""
    name = f"{launcher.home}.{launcher.name}"
    _namesakes[name] += 1
    TUNABLES[unique := f"{name}#{_namesakes[name]}"] = launcher
    return unique
