"""Making a changed copy of a `forward`, under copies of its decorators."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

_DEFINITIONS = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


def copied(function: Any, **changes: Any) -> FunctionType:
    """With another `code`, `globals` or `closure`."""
    parts = {"code": function.__code__, "globals": function.__globals__}
    parts |= {"argdefs": function.__defaults__, "closure": function.__closure__}
    twin = FunctionType(name=function.__name__, **parts | changes)
    twin.__kwdefaults__ = dict(function.__kwdefaults__ or {})
    return twin


def redecorated(function: Any, innermost: Callable[..., Any]) -> Callable[..., Any] | None:
    """`innermost` under the decorators of `function`. None if one hides what it wraps."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return innermost
    closure = getattr(function, "__closure__", None) or ()
    holders = [cell for cell in closure if cell == CellType(inner)]
    if not holders or (changed := redecorated(inner, innermost)) is None:
        return None
    rebound = CellType(changed)
    return copied(function, closure=tuple(rebound if x in holders else x for x in closure))


class Source:
    """A function's `definition`, which is None unless its file still compiles to that function."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self._code = function, (code := function.__code__)
        self.definition: ast.FunctionDef | None = None
        try:
            file = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        except (SyntaxError, ValueError):
            return
        # Imports and the class around it affect how it is compiled. Other definitions do not.
        file.body = [x for x in file.body if not isinstance(x, _DEFINITIONS) or self._is_in(x)]
        self._file = file
        for node in ast.walk(file):
            is_function = isinstance(node, ast.FunctionDef) and node.name == code.co_name
            if is_function and _first_line(node) == code.co_firstlineno:
                self.definition = node if self._compiled() == code else None  # type: ignore[assignment]

    def with_body(self, body: list[ast.stmt], name: str, value: object) -> FunctionType:
        """The function, with another body that may read `value` as `name`."""
        node = self.definition
        assert node
        kept = node.body, node.args.kwonlyargs, node.args.kw_defaults
        node.body, node.args.kwonlyargs = body, [*kept[1], ast.arg(name)]
        node.args.kw_defaults = [*kept[2], None]
        try:
            ast.fix_missing_locations(node)
            code = self._compiled()
        finally:
            node.body, node.args.kwonlyargs, node.args.kw_defaults = kept
        twin = copied(self._function, code=code)
        twin.__kwdefaults__ = {**(twin.__kwdefaults__ or {}), name: value}
        return twin

    def _is_in(self, node: Any) -> bool:
        return bool(_first_line(node) <= self._code.co_firstlineno <= node.end_lineno)

    def _compiled(self) -> CodeType | None:
        module = compile(self._file, self._code.co_filename, "exec", dont_inherit=True)
        wanted = self._code.co_name, self._code.co_firstlineno
        return next((x for x in nested(module) if (x.co_name, x.co_firstlineno) == wanted), None)


def _first_line(definition: Any) -> int:
    return int(min(each.lineno for each in (definition, *definition.decorator_list)))


def nested(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from nested(each)
