"""Writing a plan's function as straight-line Python.

Loops over operands and launches would cost more than the driver's own launch. Only names and
integers of ours enter the text: every other value is bound as a constant.
"""

from __future__ import annotations

import linecache
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import Any

from tuned_kernels.runtime.arguments import Computed, Field, Variable
from tuned_kernels.runtime.backends import cache, cache_folders
from tuned_kernels.runtime.sources import digest


class Function:
    """The body of a function, by default a plan's, added a statement at a time."""

    def __init__(self, parameters: str = "operands, options, out") -> None:
        self._lines = [f"def plan({parameters}):"]
        self._constants: dict[str, object] = {}

    def constant(self, value: object, label: str = "constant") -> str:
        """A name by which statements can refer to `value`."""
        name = f"{label}_{len(self._constants)}"
        self._constants[name] = value
        return name

    def add(self, statement: str, **constants: object) -> None:
        """Adds a statement, in which each `{name}` stands for the constant of that name."""
        names = {name: self.constant(value, name) for name, value in constants.items()}
        self._lines.append(statement.format_map(names))

    def packing(self, fields: Sequence[Field]) -> tuple[struct.Struct, str]:
        """A format for the fields, and its argument list. Constants are packed ahead of time."""
        codes = "="
        arguments: list[str] = []
        for varies, run in groupby(fields, lambda field: isinstance(field[1], Variable)):
            run_codes, values = zip(*run, strict=True)
            if varies:
                codes += "".join(run_codes)
                arguments += map(self._spell, values)
            else:
                packed = struct.pack("=" + "".join(run_codes), *values)
                codes += f"{len(packed)}s"
                arguments.append(self.constant(packed))
        return struct.Struct(codes), ", ".join(arguments)

    def _spell(self, variable: Variable) -> str:
        if isinstance(variable, Computed):
            return f"{self.constant(variable.function)}({variable})"
        return variable

    @property
    def source(self) -> str:
        """A `try` costs nothing until something is raised."""
        head, *body = self._lines
        lines = [head, "    try:", *(f"        {line}" for line in body)]
        return "\n".join(
            [*lines, "    except Exception:", "        save_source()", "        raise\n"]
        )

    def constants(self) -> Mapping[str, object]:
        return self._constants

    def build(self) -> Callable[..., Any]:
        code, save_source = _compile(self.source)
        scope: dict[str, Any] = {**self._constants, "save_source": save_source}
        exec(code, scope)
        function: Callable[..., Any] = scope["plan"]
        # The interpreter specialises code for one set of globals, so plans must not share it.
        function.__code__ = function.__code__.replace()
        return function


@lru_cache(maxsize=512)
def _compile(source: str) -> tuple[CodeType, Callable[[], None]]:
    """With a function that lets a traceback show the source.

    Before Python 3.13, that of an uncaught error shows only lines of real files. The file is
    written when it is needed, as most plans never raise.
    """
    name = f"plan-{digest(source)}.py"
    folders = (folder.resolve() for folder in cache_folders.readable())
    path = str(next(folders, cache_folders.location()) / name)

    def save() -> None:
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        with suppress(Exception):  # The error on its way up matters more.
            if not cache.has(name):
                cache.store(source.encode(), name)

    return compile(source, path, "exec"), save
