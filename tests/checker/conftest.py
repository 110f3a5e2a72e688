import pytest

from conformance.engine import groups
from conformance.pytest_support.suites import Settings


def pytest_generate_tests(metafunc):
    is_marked = any(
        mark.args[0] == "seed" for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "seed" in metafunc.fixturenames and not is_marked:
        is_full = Settings.of(metafunc.config).depth == "full"
        metafunc.parametrize("seed", range(20 if is_full else 1))


@pytest.fixture
def share(request, monkeypatch):
    """The share of a check's cases that an honest kernel meets. `--depth full` draws them all."""
    if Settings.of(request.config).depth == "full":
        return 1
    for name in ("_CASES_PER_CHECK", "_GRADIENT_CASES_PER_CHECK"):
        monkeypatch.setattr(groups, name, getattr(groups, name) // 4)
    return 1 / 4
