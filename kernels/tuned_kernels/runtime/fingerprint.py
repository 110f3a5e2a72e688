"""A hash of the code that a Python launcher runs, so that an edit retires its tuned rows."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tuned_kernels.runtime.sources import digest

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OURS = str(Path(__file__).parents[1])


def fingerprint(function: FunctionType) -> str:
    """Covers the function and what it names in the user's own files: functions, classes, Triton
    and CuPy kernels, modules and top-level assignments. Comments and its decorators do not count.
    """
    return digest(*_Reader(function).function(function))[:16]


class _Reader:
    """Yields the text of everything that can be reached by name, each thing once."""

    def __init__(self, root: FunctionType) -> None:
        self._root = root
        self._seen: set[object] = set()
        self._parse = cache(_parse)

    def function(self, function: FunctionType) -> Iterator[str]:
        if not self._is_new(function):
            return
        codes, file = _codes(function.__code__), function.__code__.co_filename
        names = {name for code in codes for name in (*code.co_names, *code.co_freevars)}
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        except (OSError, SyntaxError):  # It was typed at a prompt, or is a part of a line.
            yield from (f"{code.co_code.hex()} {_literals(code)}" for code in codes)
        else:
            if isinstance(definition, ast.FunctionDef):
                names |= _names_in(definition.args, ast.Load)
                if function is self._root:
                    definition.decorator_list = []
            yield ast.unparse(definition)
            yield from map(_module_text, _imported_files(definition, function))

        scope = dict(function.__globals__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            scope[name] = cell.cell_contents
        yield from self._named(names, scope, file)

    def _named(self, names: Iterable[str], scope: Mapping[str, Any], file: str) -> Iterator[str]:
        wanted = sorted(set(names) & scope.keys() - {"__name__", "__file__"})
        for name in wanted:
            yield from self._value(name, scope[name], file)
        # A table may fill as the program runs, so it counts by the statement that made it.
        for statement in self._parse(file).body if wanted else ():
            is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
            if is_assignment and not _names_in(statement, ast.Store).isdisjoint(wanted):
                text = ast.unparse(statement)
                if self._is_new((file, text)):
                    yield text
                    yield from self._named(_names_in(statement, ast.Load), scope, file)

    def _value(self, name: str, value: Any, user_file: str) -> Iterator[str]:
        if isinstance(value, ModuleType):
            if _is_users(file := getattr(value, "__file__", None)):
                yield _module_text(str(file))
            return
        if isinstance(value, str) or (name.isupper() and isinstance(value, int | float)):
            yield repr(value)
        elif isinstance(code := getattr(value, "code", None), str):  # A CuPy kernel.
            yield code
        elif isinstance(value, type) and self._is_new(value):
            for member in (each for base in value.__mro__ for each in vars(base).values()):
                if isinstance(member, FunctionType | staticmethod | classmethod):
                    yield from self._value("", member, user_file)
        # Triton keeps the Python function in `fn`, and other decorators in `__wrapped__`.
        while inner := getattr(value, "fn", None) or getattr(value, "__wrapped__", None):
            if not callable(inner) and not hasattr(inner, "fn"):
                break
            value = inner
        if isinstance(value, FunctionType):
            file = value.__code__.co_filename
            if file == user_file or _is_users(file):
                yield from self.function(value)

    def _is_new(self, thing: object) -> bool:
        is_new = thing not in self._seen
        self._seen.add(thing)
        return is_new


def _imported_files(definition: ast.AST, function: FunctionType) -> Iterator[str]:
    """The user's modules that a function imports for itself."""
    modules = []
    for node in ast.walk(definition):
        if isinstance(node, ast.Import):
            modules += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append("." * node.level + (node.module or ""))
    for module in modules:
        with suppress(ImportError, ValueError):
            name = importlib.util.resolve_name(module, function.__globals__.get("__package__"))
            # Finding a submodule imports its package, which is not worth doing for a library.
            if _is_users(_origin(name.partition(".")[0])) and (file := _origin(name)):
                yield file


def _origin(module: str) -> str | None:
    return getattr(importlib.util.find_spec(module), "origin", None)


def _module_text(file: str) -> str:
    is_python = file.endswith(".py")
    return ast.unparse(_parse(file)) if is_python else Path(file).read_bytes().decode("latin-1")


def _parse(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError):
        return ast.parse("")


def _names_in(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _is_users(file: str | None) -> bool:
    is_library = not file or "-packages" in file or file.startswith((*_LIBRARIES, _OURS))
    return not is_library and Path(str(file)).is_file()


def _codes(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(nested for each in inner for nested in _codes(each))]


def _literals(code: CodeType) -> list[object]:
    return [each for each in code.co_consts if isinstance(each, int | float | str)]
