"""Which kernels `pytest conformance` checks, and how, as its options say."""

from __future__ import annotations

from functools import cache

import pytest

from conformance.engine.remote import Locator
from conformance.engine.subject import Subject
from conformance.pytest_support.suites import option
from conformance.pytest_support.targets import kernels_in, our_kernels
from conformance.spec import known_specs, suggest


def selected_kernels(config: pytest.Config) -> dict[str, Locator]:
    """Ours, or else those of `--target`, narrowed by `--op`. Raises ValueError at a bad name."""
    target, wanted = option(config, "target"), option(config, "op")
    try:
        kernels = kernels_in(target) if target else our_kernels()
    except ValueError as error:
        raise ValueError(f"--target: {error}") from error
    names = {name: {name, subject_of(locator).spec.name} for name, locator in kernels.items()}
    known = set().union(*names.values())
    for name in wanted or ():
        if name not in known and name in known_specs() and not target:
            raise ValueError(
                f"--op {name}: we have no kernel for that spec. Give yours by --target."
            )
        if name not in known:
            raise ValueError(f"--op {name}: there is no such kernel. {suggest(name, known)}")
    return {name: kernels[name] for name in kernels if not wanted or names[name] & set(wanted)}


@cache
def subject_of(locator: Locator) -> Subject:
    return locator.find(*locator.names)
