"""Writes the imports and `__all__` of the package and of each family, from the declarations.

They are plain imports, so that editors and mypy see every name. Imports of anything other than an
operation are written by hand, and are kept.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tuned_kernels
from tuned_kernels.runtime.registry import DECLARED, OPERATIONS

PACKAGE = Path(tuned_kernels.__file__).parent
_NOTICE = "# `make generate` adds the imports of new operations, and writes `__all__`."


class Home(NamedTuple):
    """Where an operation is declared."""

    family: str
    module: str
    attribute: str


def families() -> list[str]:
    """The folders that hold kernels."""
    return sorted({path.parent.name for path in PACKAGE.glob("*/*.cu*")})


@cache
def homes() -> dict[str, Home]:
    """By operation. It imports every module of each family, so a new one is found too."""
    found = {}
    for family in families():
        for each in pkgutil.iter_modules([str(PACKAGE / family)], f"tuned_kernels.{family}."):
            module = importlib.import_module(each.name)
            names = {id(function): name for name, function in OPERATIONS.items()}
            imported = {name for _, name in _imports(inspect.getsource(module))}
            for attribute, value in vars(module).items():
                if id(value) in names and attribute not in imported:
                    found[names[id(value)]] = Home(family, each.name, attribute)
    return found


def files() -> dict[Path, str]:
    """Each `__init__.py`, as it should be."""
    exported = [
        (f"tuned_kernels.{home.family}", home.attribute)
        for name, home in homes().items()
        if "." not in name and not DECLARED[name].is_internal
    ]
    wanted = {PACKAGE: exported}
    for family in families():
        # A namespace is itself public, so it leaves out what is internal.
        shown = (
            x for name, x in homes().items() if "." not in name or not DECLARED[name].is_internal
        )
        own = (home for home in shown if home.family == family)
        wanted[PACKAGE / family] = [(home.module, home.attribute) for home in own]
    paths = {folder / "__init__.py": imports for folder, imports in wanted.items()}
    return {path: _rewritten(path, imports) for path, imports in paths.items()}


def _imports(source: str) -> Iterator[tuple[str, str]]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module or "", each.asname or each.name) for each in node.names)


def _rewritten(path: Path, operations: list[tuple[str, str]]) -> str:
    source = path.read_text(encoding="utf-8")
    declared = list(OPERATIONS.values())
    others = [
        (module, name)
        for module, name in _imports(source)
        if getattr(sys.modules[module], name) not in declared
    ]
    imports = [*others, *operations]
    lines = [ast.get_source_segment(source, ast.parse(source).body[0]), "", _NOTICE]
    lines += [f"from {module} import {name}" for module, name in imports]
    lines += ["", f"__all__ = {[name for _, name in imports]}", ""]
    text = "\n".join(map(str, lines))
    for command in (["format"], ["check", "--select=I,RUF022", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", f"--stdin-filename={path}"]
        text = subprocess.check_output(ruff, input=text, text=True)
    return text
