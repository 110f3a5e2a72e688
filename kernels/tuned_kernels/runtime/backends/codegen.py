"""Writing a plan's function as straight-line Python.

Loops over operands and launches would cost more than the driver's own launch. Only names and
integers of ours enter the text: every other value is bound as a constant.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import Any

from tuned_kernels.runtime.arguments import Computed, Field, Variable


class Function:
    """The body of a function, by default a plan's, added a statement at a time."""

    def __init__(self, parameters: str = "operands, options, out") -> None:
        self._lines = [f"def run({parameters}):"]
        self._constants: dict[str, object] = {}

    def constant(self, value: object) -> str:
        """A name by which statements can refer to `value`."""
        name = f"constant{len(self._constants)}"
        self._constants[name] = value
        return name

    def add(self, statement: str, **constants: object) -> None:
        """Adds a statement, in which each `{name}` stands for the constant of that name."""
        names = {name: self.constant(value) for name, value in constants.items()}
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

    def build(self) -> Callable[..., Any]:
        scope: dict[str, Any] = dict(self._constants)
        exec(_compile("\n    ".join(self._lines)), scope)
        function: Callable[..., Any] = scope["run"]
        # The interpreter specialises code for one set of globals, so plans must not share it.
        function.__code__ = function.__code__.replace()
        return function


@lru_cache(maxsize=512)
def _compile(source: str) -> CodeType:
    return compile(source, "<tuned_kernels plan>", "exec")
