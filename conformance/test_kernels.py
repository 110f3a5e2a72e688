"""The suite that `pytest conformance` runs: our kernels, or those of `--target`."""

from __future__ import annotations

import pytest

from conformance.engine.groups import groups, runs_at
from conformance.engine.remote import Locator
from conformance.pytest_support.selection import selected_kernels, subject_of
from conformance.pytest_support.suites import Settings, option, run_group
from conformance.spec import own_specs
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.registry import OPERATIONS


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    if "group" in metafunc.fixturenames:
        settings, tests = Settings.of(config), []
        for name, locator in selected_kernels(config).items():
            subject = subject_of(locator)
            for group in groups(subject, settings.depth, every_variant=True):
                if runs_at(group, settings.depth, settings.device):
                    test_id = name + group.id.removeprefix(subject.spec.name)
                    tests.append(pytest.param(locator, group.id, id=test_id))
        metafunc.parametrize(("locator", "group"), tests)


def test_kernel(request: pytest.FixtureRequest, locator: Locator, group: str) -> None:
    __tracebackhide__ = True
    run_group(request, locator, group, Settings.of(request.config))


def test_every_op_has_a_spec(request: pytest.FixtureRequest) -> None:
    if option(request.config, "target"):
        pytest.skip("it is about our own kernels")
    declared = {name.partition("/")[0] for name, op in OPS.items() if op.is_built_in}
    public = {name for name, function in OPERATIONS.items() if not hasattr(function, "like")}
    missing = {*declared, *public} - own_specs().keys()
    assert not missing, f"these ops have no spec under conformance/specs: {sorted(missing)}"
