"""The pytest plugin: `--conformance-*` options, and a summary of what was checked.

Every pytest run on the machine loads this, so it imports nothing of ours or of torch's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pytest

from pytest_tuned_kernels.summary import Summary

OPTIONS: dict[str, dict[str, Any]] = {
    "op": {"action": "append", "metavar": "NAME", "help": "check only this op (may be repeated)"},
    "device": {
        "metavar": "cuda|cpu",
        "help": "where cases run (default: the GPU, if there is one)",
    },
    "emulate": {
        "metavar": "CARD",
        "help": "run on the emulator, within this card's limits (a100, l4, ...)",
    },
    "depth": {"metavar": "quick|full", "help": "full draws more cases, and huge ones on a GPU"},
    "target": {"metavar": "MODULE", "help": "check this module's kernels rather than ours"},
    "seed": {"type": int, "metavar": "N", "help": "which cases are drawn (default: 0)"},
    "timeout": {"type": float, "metavar": "SECONDS", "help": "when a case has hung (default: 60)"},
    "in-process": {"action": "store_true", "help": "use no worker, so that a debugger can stop"},
}
# These also have a form without the prefix, in this repository and in `python -m conformance`.
SHORT_OPTIONS = ("op", "device", "emulate", "depth", "target")


def add_options(parser: pytest.Parser, prefix: str, names: Iterable[str]) -> None:
    group = parser.getgroup("tuned-kernels", "kernel conformance")
    for name in names:
        destination = f"conformance_{name.replace('-', '_')}"
        group.addoption(prefix + name, dest=destination, **OPTIONS[name])


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser, "--conformance-", OPTIONS)


def pytest_configure(config: pytest.Config) -> None:
    if card := config.getoption("conformance_emulate"):
        environment = pytest.MonkeyPatch()
        environment.setenv("KERNELS_CARD", card)  # Every worker process inherits it.
        config.add_cleanup(environment.undo)
    if not hasattr(config, "workerinput"):  # Under xdist, only the controller sees every report.
        config.pluginmanager.register(Summary(), "tuned-kernels-summary")
