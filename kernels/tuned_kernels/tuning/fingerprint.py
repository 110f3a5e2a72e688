"""A hash of all that a Python launcher reads from its user's files, so an edit retires its rows.

It must be the same in the tuner and in the user's program, whenever it is taken. So a name counts
by the statements that make its value, and by the value itself only if no function changes that.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import dis
import hashlib
import importlib.util
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from tuned_kernels.runtime.sources import digest
from tuned_kernels.tuning.user_source import (
    Definition,
    SourceFile,
    headers_included,
    imported_from,
    imported_modules,
    is_at_a_prompt,
    is_users,
    names_read,
    undecorated,
)

_SCALARS = (int, float, complex, str, bytes, type(None), torch.dtype)
_CONTAINERS = (tuple, list, dict, set, frozenset)
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_WHERE_IT_RUNS = {"__name__", "__file__", "__package__", "__spec__", "__builtins__"}


def fingerprint(function: FunctionType, claims: Mapping[str, object]) -> str:
    """Comments, the function's own decorators and the names of files do not count."""
    reader = _Reader(undecorated(function))
    stated = (part for name in sorted(claims) for part in (name, *reader.claim(claims[name])))
    return digest(*reader.function(function), *stated, *reader.headers())[:16]


class _Scope(NamedTuple):
    source: SourceFile
    values: Mapping[str, Any]


class _Reader:
    """Yields the text of everything that can be reached by name, each thing once."""

    def __init__(self, root: FunctionType) -> None:
        self._root = root
        self._seen: dict[object, object] = {}
        self._source = cache(_source)
        self._is_at_a_prompt = is_at_a_prompt(root)
        self._strings, self._files, self._folders = set[str](), set[Path](), {Path()}

    def headers(self) -> list[str]:
        """Those of all that has been read. A source and its `-I` may be in different statements."""
        found = headers_included(self._strings, self._files, self._folders)
        return sorted(map(_file_digest, found))

    def function(self, function: FunctionType) -> Iterator[str]:
        if not self._is_new(function):
            return
        values = dict(function.__globals__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It is not yet assigned.
                values[name] = cell.cell_contents
        scope = _Scope(self._source(function.__code__.co_filename), values)
        codes = _codes(function.__code__)
        attributes = {name for code in codes for name in code.co_names}
        names = {*function.__code__.co_freevars, *_names(codes, *_LOADS)}
        definitions = scope.source.definitions_of(function.__code__)
        for definition in definitions:
            if function is self._root and not isinstance(definition, ast.Lambda):
                definition = copy.copy(definition)
                definition.decorator_list = []
            for part in (definition.args, *getattr(definition, "decorator_list", ())):
                names |= names_read(part)
            yield from self._text(definition, scope)
            for module in imported_modules(definition, values.get("__package__")):
                yield from self._unimported(module)
        if not definitions:  # It was typed at a prompt.
            yield from (f"{code.co_code.hex()} {code.co_names} {_literals(code)}" for code in codes)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield from self._value(default, attributes, is_settled=_is_immutable(default))
        yield from self._named(names, scope, attributes)

    def claim(self, value: object) -> Iterator[str]:
        """A claim may be made by a library's function from its arguments, as `ulps(4)` is."""
        if isinstance(value, FunctionType) and not self._is_users(value):
            if self._is_new(value):
                yield value.__name__
                for cell in value.__closure__ or ():
                    yield from self.claim(cell.cell_contents)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            for field in dataclasses.fields(value):
                yield from self.claim(getattr(value, field.name))
        else:
            yield getattr(value, "__name__", "")
            yield from self._value(value, set(), is_settled=True)

    def _named(
        self, names: Iterable[str], scope: _Scope, attributes: set[str], *, by_value: bool = True
    ) -> Iterator[str]:
        for name in sorted(set(names) & scope.values.keys() - _WHERE_IT_RUNS):
            value = scope.values[name]
            if isinstance(value, ModuleType):
                yield from self._module(value, attributes)
                continue
            homes = list(self._homes(name, scope))
            is_immutable = _is_immutable(value) or callable(value)
            changers = [
                (function, home)
                for alias, home in homes
                for function in home.source.functions_changing(alias)
                if not is_immutable or _rebinds(function, alias)
            ]
            yield from self._value(value, attributes, is_settled=by_value and not changers)
            for alias, home in homes:
                for statement in home.source.statements_changing(alias):
                    if not (is_immutable and isinstance(statement, ast.Expr)):
                        yield from self._statement(statement, home)
            # A table may be filled at import by a function, such as a decorator that registers.
            for function, home in changers:
                filler = getattr(function, "name", "")
                if filler and not hasattr(home.values.get(filler), "launcher"):
                    for statement in home.source.statements_calling(filler):
                        yield from self._statement(statement, home)

    def _homes(self, name: str, scope: _Scope) -> Iterator[tuple[str, _Scope]]:
        """The name in this file, and in each of the user's files that it was imported through."""
        homes, visited = [(name, scope)], set()
        for name, scope in homes:
            if (name, scope.source.file) in visited:
                continue
            visited.add((name, scope.source.file))
            yield name, scope
            statements = [s for each in (name, "*") for s in scope.source.statements_changing(each)]
            for node in (node for each in statements for node in ast.walk(each)):
                if isinstance(node, ast.ImportFrom):
                    with suppress(ImportError, ValueError, KeyError):
                        module = sys.modules[imported_from(node, scope.values.get("__package__"))]
                        homes += [
                            (name if each.name == "*" else each.name, self._scope_of(module))
                            for each in node.names
                            if (each.asname or each.name) in (name, "*")
                            and is_users(getattr(module, "__file__", None))
                        ]

    def _statement(self, statement: ast.stmt, scope: _Scope) -> Iterator[str]:
        if isinstance(statement, ast.Import | ast.ImportFrom) or not self._is_new(statement):
            return
        yield from self._text(statement, scope)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        codes = _codes(compile(ast.Module([statement], []), "", "exec", flags))
        attributes = {name for code in codes for name in code.co_names}
        # It ran at import, and the names that it read may have had other values since.
        names = _names(codes, *_LOADS) - _names(codes[:1], "STORE_NAME")
        yield from self._named(names, scope, attributes, by_value=False)

    def _text(self, node: ast.AST, scope: _Scope) -> Iterator[str]:
        yield ast.unparse(node)
        yield from map(_file_digest, files := list(scope.source.files_named_in(node)))
        literals = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
        self._strings.update(each for each in literals if isinstance(each, str))
        self._files.update(files)
        self._folders.add(Path(scope.source.file).parent)

    def _value(self, value: Any, attributes: set[str], *, is_settled: bool) -> Iterator[str]:
        if isinstance(value, _SCALARS):
            if is_settled:
                yield repr(value)
                self._strings.update([value] if isinstance(value, str) else ())
        elif isinstance(value, _CONTAINERS):
            if is_settled and (isinstance(value, tuple) or self._is_new(value)):
                items = value.items() if isinstance(value, dict) else value
                parts = ["\0".join(self._value(x, attributes, is_settled=True)) for x in items]
                yield digest(*(sorted(parts) if isinstance(value, set | frozenset) else parts))
        elif isinstance(value, ModuleType):
            yield from self._module(value, attributes)
        elif isinstance(value, FunctionType) and self._is_users(value):
            yield from self.function(value)
        elif self._is_new(value):
            for part in (*_parts(value), *self._build_settings(value)):
                yield from self._value(part, attributes, is_settled=_is_immutable(part))

    def _build_settings(self, value: Any) -> list[object]:
        """Those of a `RawKernel`. In a file, CuPy's count by the statement that sets them."""
        package = type(value).__module__.partition(".")[0]
        is_followed = package == "tuned_kernels" or (package == "cupy" and self._is_at_a_prompt)
        if is_followed and {"code", "name", "options"} <= set(dir(value)):
            return [value.name, tuple(value.options)]
        return []

    def _module(self, module: ModuleType, attributes: set[str]) -> Iterator[str]:
        """All its text, and whatever lies behind those of its names that are used."""
        if not is_users(file := getattr(module, "__file__", None)):
            if file is None and self._is_new((module.__name__, frozenset(attributes))):
                members = (vars(module).get(name) for name in sorted(attributes))
                for member in members:  # A folder with no `__init__.py` may hold the user's files.
                    if isinstance(member, ModuleType):
                        yield from self._module(member, attributes)
        elif not str(file).endswith(".py"):
            yield _file_digest(Path(str(file)))
        elif self._is_new((file, frozenset(attributes))):
            yield ast.unparse(self._scope_of(module).source.tree)
            yield from self._named(attributes, self._scope_of(module), attributes)

    def _unimported(self, module: str) -> Iterator[str]:
        """A module that a function imports for itself, with all that that one imports."""
        with suppress(ImportError, ValueError, AttributeError):
            # Finding a submodule imports its package, which is not worth doing for a library.
            top = importlib.util.find_spec(module.partition(".")[0])
            is_folder = top is not None and top.origin is None
            spec = top and (is_folder or is_users(top.origin)) and importlib.util.find_spec(module)
            if spec and spec.origin and is_users(spec.origin) and self._is_new(spec.origin):
                if not spec.origin.endswith(".py"):
                    yield _file_digest(Path(spec.origin))
                    return
                source = self._source(spec.origin)
                yield from self._text(source.tree, _Scope(source, {}))
                for each in imported_modules(source.tree, spec.parent):
                    yield from self._unimported(each)

    def _scope_of(self, module: ModuleType) -> _Scope:
        return _Scope(self._source(str(module.__file__)), vars(module))

    def _is_users(self, function: FunctionType) -> bool:
        file = function.__code__.co_filename
        if self._is_at_a_prompt and function.__globals__ is self._root.__globals__:
            return True  # It is from another cell of the notebook.
        return file == self._root.__code__.co_filename or is_users(file)

    def _is_new(self, thing: object) -> bool:
        key = thing if isinstance(thing, str | tuple) else id(thing)
        is_new = key not in self._seen
        self._seen[key] = thing  # While it lives, no other has its id.
        return is_new


def _parts(value: Any) -> list[Any]:
    """The code that an object holds. Its other state may change as the program runs."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget] if value.fget else []
    if isinstance(value, type):
        members = (each for base in value.__mro__ for each in vars(base).values())
        kinds = FunctionType, staticmethod, classmethod, property
        return [each for each in members if isinstance(each, kinds)]
    # Triton keeps its function in `fn`, decorators in `__wrapped__`, and CuPy its text in `code`.
    held = [name for name in ("fn", "__wrapped__", "code") if name in dir(value)]
    found = [getattr(value, name, None) for name in held]
    return [type(value), *(each for each in found if each is not None)]


def _source(file: str) -> SourceFile:
    """A notebook's cell is in no file, but Python keeps its lines."""
    return SourceFile(file, None if Path(file).is_file() else "".join(linecache.getlines(file)))


def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_immutable(value: object) -> bool:
    is_frozen = isinstance(value, tuple | frozenset) and all(map(_is_immutable, value))
    return is_frozen or isinstance(value, _SCALARS)


def _rebinds(function: Definition, name: str) -> bool:
    declarations = (n for n in ast.walk(function) if isinstance(n, ast.Global | ast.Nonlocal))
    return any(name in each.names for each in declarations)


def _names(codes: Iterable[CodeType], *operations: str) -> set[str]:
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in operations}


def _codes(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(nested for each in inner for nested in _codes(each))]


def _literals(code: CodeType) -> list[object]:
    return [each for each in code.co_consts if _is_immutable(each) and type(each) is not frozenset]
