"""`python -m conformance`: the suite, from an installed package and in any folder; or the judge."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

_EXIT_STATUS: dict[int, int] = {
    pytest.ExitCode.USAGE_ERROR: 2,
    pytest.ExitCode.NO_TESTS_COLLECTED: 1,
}


def main(arguments: Sequence[str]) -> int:
    if list(arguments[:1]) == ["judge"]:
        from conformance.judge.command import judge

        return judge.main(arguments[1:], "python -m conformance judge")
    here = Path(__file__).parent
    status = pytest.main(
        [
            # The folder that the user is in may have a pytest configuration of its own.
            *("-c", os.devnull, "--rootdir", str(here), "--noconftest"),
            *("-o", f"cache_dir={Path.cwd() / '.pytest_cache'}"),
            # pytest would warn that this package was imported before it started.
            *("-W", "ignore::pytest.PytestAssertRewriteWarning"),
            *("-p", "pytest_tuned_kernels", "-p", "conformance.pytest_support.options"),
            str(here / "test_kernels.py"),
            *arguments,
        ]
    )
    return _EXIT_STATUS.get(status, int(status))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
