"""The two tiers of tests, and `--family`. CONTRIBUTING.md says when to run which."""

from pathlib import Path

import pytest

pytest_plugins = ["pytest_tuned_kernels", "conformance.pytest_support.options", "pytester"]

ROOT = Path(__file__).parent
FAMILIES = sorted(path.parent.name for path in ROOT.glob("conformance/specs/*/__init__.py"))


def pytest_addoption(parser):
    parser.addoption("--family", choices=FAMILIES, help="run only the tests of one family of ops")


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    ops_seen = set()
    for item in items:
        if group := _parameters(item).get("group"):
            # Of an op's conformance, the quick tier has the first cases and the refusals.
            op = _parameters(item).get("locator")
            is_slow = op in ops_seen and "-invalid-" not in group
            ops_seen.add(op)
        else:
            is_slow = item.path.parent.parent == ROOT / "tests/ops"
        if is_slow:
            item.add_marker(pytest.mark.slow)
    if family := config.getoption("family"):
        config.hook.pytest_deselected(items=[x for x in items if family not in _families(x)])
        items[:] = [item for item in items if family in _families(item)]


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _families(item):
    """By the test's folder, its `family` mark, or a parameter that names an op or a family."""
    from conformance.spec import family_of

    parameters = _parameters(item)
    names = [each for each in parameters.values() if isinstance(each, str)]
    names += parameters["locator"].names if "locator" in parameters else ()
    marked = [each for mark in item.iter_markers("family") for each in mark.args]
    return {item.path.parent.name, parameters.get("family"), *map(family_of, names), *marked}
