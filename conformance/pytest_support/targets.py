"""Finding kernels by name, in this process or in a worker: ours, a module's, or a suite's."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import ModuleType

from conformance.engine.remote import Locator
from conformance.engine.reproducer import Reproducer
from conformance.engine.subject import Subject
from conformance.spec import known_specs
from conformance.subjects import make_subject
from tuned_kernels.runtime.registry import DECLARED, OPERATIONS


def our_kernels() -> dict[str, Locator]:
    return {name: Locator(_find_ours, (name,)) for name in known_specs() if name in OPERATIONS}


def kernels_in(target: str) -> dict[str, Locator]:
    """A module's suites, its tunable launchers, and its functions that are named after a spec."""
    module = load_target(target)
    found = {
        name: locate(module, name)
        for name, value in vars(module).items()
        if callable(value)
        and (name in known_specs() or hasattr(value, "like") or hasattr(value, "subject"))
        and not isinstance(value, type)
    }
    if not found:
        raise ValueError(
            f"{target} has nothing to check. Name a function after a spec, such as softmax, or "
            "use @kernels.tunable or conformance.suite."
        )
    return found


def locate(module: ModuleType, name: str) -> Locator:
    return Locator(
        _find_in_module, (module.__name__, getattr(module, "__file__", None) or "", name)
    )


def load_target(target: str) -> ModuleType:
    """Imports a module by its dotted name, or from the path of its file."""
    is_file = target.endswith(".py")
    path = Path(target).absolute()
    if is_file and not path.is_file():
        raise ValueError(f"there is no file {target}")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return load_module(path.stem, str(path)) if is_file else importlib.import_module(target)
    except Exception as error:
        raise ValueError(f"{target} cannot be imported: {type(error).__name__}: {error}") from error


def load_module(name: str, file: str) -> ModuleType:
    """The module in `file`: by its name, unless that means another module here."""
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        found = None
    if not file or (found and found.origin and Path(found.origin) == Path(file)):
        return importlib.import_module(name)
    name = f"{name}_target" if found else name
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _find_ours(name: str) -> Subject:
    if DECLARED[name].is_internal:  # The package does not export it.
        module, own = OPERATIONS[name].__module__, name.rpartition(".")[2]
        reproducer = Reproducer((f"from {module} import {own}",), (own,))
    else:
        reproducer = Reproducer(("import tuned_kernels as kernels",), (f"kernels.{name}",))
    return replace(make_subject(OPERATIONS[name]), reproducer=reproducer)


def _find_in_module(module_name: str, file: str, name: str) -> Subject:
    found = reduce(getattr, name.split("."), load_module(module_name, file))
    assert callable(found)
    is_described = hasattr(found, "like") or hasattr(found, "subject")
    subject = make_subject(found, like=None if is_described else name)
    imports = (f"from {module_name} import {name.partition('.')[0]}",)
    arguments = (name,) if is_described else (name, f'like="{name}"')
    return replace(subject, reproducer=Reproducer(imports, arguments))
