"""The short options of `pytest conformance` and `python -m conformance`.

They are not in the installed plugin, because many projects have a `--device` of their own.
"""

from __future__ import annotations

import pytest

import pytest_tuned_kernels
from conformance.engine.devices import WrongMachine, toolchain
from conformance.pytest_support.selection import selected_kernels
from conformance.pytest_support.suites import Settings, option
from tuned_kernels import SetupError


def pytest_addoption(parser: pytest.Parser) -> None:
    names = pytest_tuned_kernels.SHORT_OPTIONS
    pytest_tuned_kernels.add_options(parser, prefix="--", names=names)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Wrong usage, or the wrong machine, ends the run before any test or worker starts."""
    try:
        settings = Settings.of(session.config)
        selected_kernels(session.config)
        if not option(session.config, "target"):
            toolchain(settings.device)
    except (ValueError, WrongMachine, SetupError) as error:
        pytest.exit(str(error), returncode=2)
