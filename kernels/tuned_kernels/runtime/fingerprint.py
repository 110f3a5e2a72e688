"""A hash of the code that a Python launcher runs, so that an edit retires its tuned rows."""

from __future__ import annotations

import ast
import hashlib
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tuned_kernels.runtime.sources import digest

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OURS = str(Path(__file__).parents[1])


def fingerprint(function: FunctionType) -> str:
    """Covers the function and what it names in the user's own files: functions, Triton and CuPy
    kernels, modules, strings and upper-case constants. Comments and its decorators do not count.
    """
    return digest(*_function_texts(function, set(), is_root=True))[:16]


def _function_texts(function: FunctionType, seen: set[int], *, is_root: bool) -> Iterator[str]:
    seen.add(id(function))
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        if is_root and isinstance(definition, ast.FunctionDef):
            definition.decorator_list = []
        yield ast.unparse(definition)
    except (OSError, SyntaxError):  # It was typed at a prompt, or is a part of a line.
        yield from (f"{code.co_code.hex()} {_literals(code)}" for code in _codes(function.__code__))

    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        scope[name] = cell.cell_contents
    codes = _codes(function.__code__)
    names = {name for code in codes for name in (*code.co_names, *code.co_freevars)}
    for name in sorted(names & scope.keys() - {"__name__", "__file__"}):
        yield from _value_texts(name, scope[name], function, seen)


def _value_texts(name: str, value: Any, user: FunctionType, seen: set[int]) -> Iterator[str]:
    if isinstance(value, ModuleType):
        if _is_users(file := getattr(value, "__file__", None)):
            yield hashlib.sha256(Path(str(file)).read_bytes()).hexdigest()
        return
    if isinstance(value, str) or (name.isupper() and isinstance(value, int | float)):
        yield repr(value)
    elif isinstance(code := getattr(value, "code", None), str):  # A CuPy kernel.
        yield code
    # Triton keeps the Python function in `fn`, and other decorators in `__wrapped__`.
    while inner := getattr(value, "fn", None) or getattr(value, "__wrapped__", None):
        if not callable(inner) and not hasattr(inner, "fn"):
            break
        value = inner
    if isinstance(value, FunctionType) and id(value) not in seen:
        file = value.__code__.co_filename
        if file == user.__code__.co_filename or _is_users(file):
            yield from _function_texts(value, seen, is_root=False)


def _is_users(file: str | None) -> bool:
    is_library = not file or "-packages" in file or file.startswith((*_LIBRARIES, _OURS))
    return not is_library and Path(str(file)).is_file()


def _codes(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(nested for each in inner for nested in _codes(each))]


def _literals(code: CodeType) -> list[object]:
    return [each for each in code.co_consts if isinstance(each, int | float | str)]
