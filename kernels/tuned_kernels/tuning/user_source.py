"""What the text of a user's Python file says about its names: where each is bound or changed."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import os
import re
import sysconfig
from collections.abc import Iterator, Set
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PACKAGE = Path(__file__).parents[1]
_OURS = (f"{_PACKAGE}/", f"{_PACKAGE.parents[1] / 'conformance'}/")

# Source and settings. Logs and results are left out, as a launcher may write those as it runs.
_READ_SUFFIXES = {".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".inc", ".ptx", ".cubin", ".so"}
_READ_SUFFIXES |= {".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".j2", ".jinja", ".npy"}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', re.MULTILINE)
_ANY_INCLUDE = re.compile(r'#[ \t]*include[ \t]*["<]([^">\n\0]+)[">]')
_FOLDER_OPTION = re.compile(r"^(-I|--include-path)[= ]*")
_READING_METHODS = {"get", "keys", "values", "items", "index", "count", "copy"}
_READING_FUNCTIONS = {"len", "min", "max", "sum", "sorted", "tuple", "list", "dict", "set", "zip"}
_READING_FUNCTIONS |= {"enumerate", "reversed", "any", "all", "isinstance", "print", "str", "repr"}

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def is_users(file: str | None) -> bool:
    is_library = not file or "-packages" in file or file.startswith((*_LIBRARIES, *_OURS))
    return not is_library and Path(str(file)).is_file()


def undecorated(function: FunctionType) -> FunctionType:
    """The function that a decorator such as `torch.no_grad()` has wrapped."""
    inner = inspect.unwrap(function)
    return inner if isinstance(inner, FunctionType) else function


def is_at_a_prompt(function: FunctionType) -> bool:
    """Whether it was defined in a notebook or an interactive session, and so is in no file."""
    return function.__module__ == "__main__" and not Path(function.__code__.co_filename).is_file()


class SourceFile:
    """A file that cannot be read or parsed, such as a prompt's, counts as empty."""

    def __init__(self, file: str, text: str | bytes | None = None) -> None:
        self.file = file
        try:
            self.tree = ast.parse(Path(file).read_bytes() if text is None else text)
        except (OSError, SyntaxError, ValueError):
            self.tree = ast.parse("")
        self._definitions = [node for node in ast.walk(self.tree) if isinstance(node, Definition)]
        self._changed_by_statement = [
            (statement, set(_changed(statement))) for statement in self.tree.body
        ]
        self._changed_by_function = [
            (node, {name for part in _body(node) for name in _changed(part, is_local=True)})
            for node in self._definitions
        ]

    def definitions_of(self, code: CodeType) -> list[Definition]:
        """A line may hold several lambdas, and then each of them counts."""
        return [
            node
            for node in self._definitions
            if getattr(node, "name", "<lambda>") == code.co_name
            and code.co_firstlineno
            == min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        ]

    def statements_changing(self, name: str) -> list[ast.stmt]:
        """The top-level statements that bind the name, or may change its value."""
        return [statement for statement, names in self._changed_by_statement if name in names]

    def functions_changing(self, name: str) -> list[Definition]:
        return [node for node, names in self._changed_by_function if name in names]

    def statements_calling(self, function: str) -> list[ast.stmt]:
        """The top-level statements that run it as the file is imported, if only as a decorator."""
        return [
            statement
            for statement in self.tree.body
            if any(getattr(node, "id", None) == function for node in _at_import(statement))
        ]

    def files_named_in(self, node: ast.AST) -> Iterator[Path]:
        """Source and settings files, by a path from this file's folder or from the current one."""
        literals = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
        texts = [each for each in literals if isinstance(each, str) and 0 < len(each) < 256]
        for text in texts:
            if Path(text).suffix in _READ_SUFFIXES and text not in _written_literals(node):
                # Another literal may be its folder, as in `HERE / "csrc" / "kernel.cu"`.
                bases = Path(self.file).parent, Path()
                found = (base / folder / text for base in bases for folder in ("", *texts))
                with suppress(OSError, ValueError, StopIteration):
                    yield from _with_headers(next(path for path in found if path.is_file()))


def headers_included(texts: Set[str], files: Set[Path], bases: Set[Path]) -> set[Path]:
    """By source that is in a string or a file. Any of the strings may be a folder, as for `-I`."""
    names = (_FOLDER_OPTION.sub("", each) for each in texts if len(each) < 256)
    folders = [base / name for name in {"", *names} for base in bases]
    sources = [*((each, []) for each in texts), *map(_with_its_folder, files)]
    found = set[Path]()
    for text, own in sources:
        for name in _ANY_INCLUDE.findall(text):
            # Unlike Path.is_file, this does not raise at a string that is no valid path.
            paths = filter(os.path.isfile, (folder / name for folder in (*own, *folders)))
            new = {each.resolve() for each in paths} - found - files
            found |= new
            sources += map(_with_its_folder, new)
    return found


def _with_its_folder(file: Path) -> tuple[str, list[Path]]:
    return file.read_text(encoding="utf-8", errors="replace"), [file.parent]


def _with_headers(source: Path) -> list[Path]:
    files = [source.resolve()]
    for file in files:
        named = (file.parent / os.fsdecode(name) for name in _INCLUDE.findall(file.read_bytes()))
        headers = dict.fromkeys(each.resolve() for each in named if each.is_file())
        files += [each for each in headers if each not in files]
    return files


def imported_modules(node: ast.AST, package: str | None) -> Iterator[str]:
    """The full name of each module that the statements within `node` may import."""
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            yield from (alias.name for alias in each.names)
        elif isinstance(each, ast.ImportFrom):
            with suppress(ImportError, ValueError):
                yield (module := imported_from(each, package))
                yield from (f"{module}.{alias.name}" for alias in each.names)


def imported_from(statement: ast.ImportFrom, package: str | None) -> str:
    return importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)


def names_read(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _body(node: Definition) -> list[ast.stmt] | list[ast.expr]:
    return [node.body] if isinstance(node, ast.Lambda) else node.body


def _at_import(node: ast.AST) -> Iterator[ast.AST]:
    """`ast.walk`, without the bodies of functions."""
    yield node
    skipped = _body(node) if isinstance(node, Definition) else []
    for child in ast.iter_child_nodes(node):
        if not any(child is each for each in skipped):
            yield from _at_import(child)


def _changed(statement: ast.AST, *, is_local: bool = False) -> Iterator[str]:
    """The outer names that a statement may bind or mutate. A function binds its own by default."""
    for node in _at_import(statement):
        targets: list[ast.expr] = []
        match node:
            case ast.Global() | ast.Nonlocal():
                yield from node.names
            case ast.Name(ctx=ast.Store() | ast.Del()) if not is_local:
                yield node.id
            case ast.ClassDef() if not is_local:
                yield node.name
            case ast.alias() if not is_local:
                yield node.asname or node.name.partition(".")[0]
            case ast.Subscript() | ast.Attribute() if not isinstance(node.ctx, ast.Load):
                targets = [node]
            case ast.Call(func=ast.Attribute(attr=method)) if method in _READING_METHODS:
                pass
            case ast.Call(func=ast.Name(id=function)) if function in _READING_FUNCTIONS:
                pass
            case ast.Call() if is_local:
                targets = _given_to(node)
            case ast.Expr(value=ast.Call() as call) if not is_local:
                targets = _given_to(call)
        yield from filter(None, map(_root, targets))


def _given_to(call: ast.Call) -> list[ast.expr]:
    """What a call could mutate: its method's owner, and the names that it is given whole."""
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    owner = [call.func] if isinstance(call.func, ast.Attribute) else []
    return [*owner, *(each for each in given if isinstance(each, ast.Name))]


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _written_literals(node: ast.AST) -> set[object]:
    """Those within a call such as `open(path, "w")` or `path.write_text(...)`."""
    found: set[object] = set()
    for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        literals = {each.value for each in ast.walk(call) if isinstance(each, ast.Constant)}
        modes = {str(each).rstrip("bt+") for each in literals}
        if name.startswith(("write", "save")) or (name == "open" and modes & {"w", "a", "x"}):
            found |= literals
    return found
