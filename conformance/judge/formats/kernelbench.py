"""A KernelBench problem (`Model`, `get_inputs`, `get_init_inputs`) and solution (`ModelNew`).

A problem states its sizes as integers outside its classes. To change one, the file is run again
with another integer there, so that whatever the problem computes from it follows.
"""

from __future__ import annotations

import ast
import re
import symtable
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from conformance.judge.problem import Model, Sizes, seeded, users_module
from conformance.judge.results import BadInput

_REQUIRED = ("Model", "get_inputs", "get_init_inputs")
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w \t,.]+))", re.MULTILINE)


def parsed(path: Path) -> ast.Module:
    """Raises `BadInput` unless the file is a problem. None of it runs."""
    tree, names = _tree_and_names(path)
    if missing := [name for name in _REQUIRED if name not in names]:
        hint = " It looks like a solution, and the problem comes first." * ("ModelNew" in names)
        raise BadInput(
            f"{path}: it is not a KernelBench problem, as it lacks {' and '.join(missing)}.{hint}"
        )
    return tree


def is_only_a_problem(path: Path) -> bool:
    """Its instructions may mention `ModelNew`, and a solution may repeat its problem."""
    with suppress(BadInput):
        _, names = _tree_and_names(path)
        return names >= {*_REQUIRED} and "ModelNew" not in names
    return False


def _tree_and_names(path: Path) -> tuple[ast.Module, set[str]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes(), str(path))
        return tree, {*symtable.symtable(ast.unparse(tree), str(path), "exec").get_identifiers()}
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(f"{path}: it is not valid Python: {error}") from None


def imported_by(solution: Path) -> list[Path]:
    """The modules beside it that it imports, itself or through one another."""
    found = [solution]
    for path in found:
        statements = _IMPORT.findall(path.read_bytes()) if path.suffix == ".py" else []
        for name in re.findall(rb"\w+", b" ".join(map(b"".join, statements))):
            module = solution.with_name(f"{name.decode()}.py")
            if module not in found and module.is_file():
                found.append(module)
    return found[1:]


class KernelBenchProblem:
    def __init__(self, path: Path) -> None:
        self._path, self._tree = path, parsed(path)
        self._literals = _literals(self._tree)
        self._namespaces: dict[tuple[int, ...], dict[str, Any]] = {}
        self.label, self.notes = "", list[str]()
        self.sizes: dict[str, int] = {name: each.value for name, each in self._literals.items()}

    def inputs(self, sizes: Sizes) -> list[Any]:
        return list(self.namespace(sizes)["get_inputs"]())

    def settings(self, sizes: Sizes) -> list[Any]:
        return list(self.namespace(sizes)["get_init_inputs"]())

    def reference(self, settings: list[Any], sizes: Sizes) -> Model:
        return self.namespace(sizes)["Model"](*settings)

    def namespace(self, sizes: Sizes) -> dict[str, Any]:
        key = tuple(sizes[name] for name in self._literals)
        if key not in self._namespaces:
            for name, literal in self._literals.items():
                literal.value = sizes[name]
            namespace = vars(users_module("problem", str(self._path)))
            with seeded(0, torch.device("cpu")):  # Its top level may make tensors.
                exec(compile(self._tree, self._path, "exec", dont_inherit=True), namespace)
            self._namespaces[key] = namespace
        return self._namespaces[key]


class KernelBenchSolution:
    """As in KernelBench, it can use the names that the problem defines."""

    def __init__(self, path: Path, problem: KernelBenchProblem) -> None:
        self._path, self._inherited = path, problem.namespace(problem.sizes)
        self._namespace = vars(users_module("solution", str(path)))

    def load(self) -> None:
        inherited = self._inherited.items()
        self._namespace |= {name: x for name, x in inherited if not name.startswith("__")}
        self._namespace.pop("ModelNew", None)
        code = compile(self._path.read_bytes(), self._path, "exec", dont_inherit=True)
        exec(code, self._namespace)
        if "ModelNew" not in self._namespace:
            raise NameError(f"{self._path} does not define ModelNew")

    def exposed(self) -> list[type]:
        return [self._inherited["Model"]]

    def model(self, settings: list[Any]) -> Model:
        return self._namespace["ModelNew"](*settings)


def _literals(tree: ast.Module) -> dict[str, Any]:
    """Each integer above 1, by the name that it is given, as in "dim" and "input_shape[0]"."""
    found = [each for statement in tree.body for each in _named(statement, "")]
    totals, seen = Counter(name for name, _ in found), Counter[str]()
    literals = {}
    for name, literal in found:
        literals[f"{name}[{seen[name]}]" if totals[name] > 1 else name] = literal
        seen[name] += 1
    return literals


def _named(node: ast.AST, name: str) -> Iterator[tuple[str, ast.Constant]]:
    match node:
        case ast.ClassDef() | ast.If():
            pass
        case ast.FunctionDef(name=own) if own not in _REQUIRED:
            pass
        case ast.Constant(value=int(value)) if value > 1:
            yield name, node
        case ast.BinOp(op=ast.Pow() | ast.LShift(), right=exponent):
            yield from _named(exponent, f"{name} exponent")
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            for target, each in zip(targets, values, strict=False):
                yield from _named(each, ast.unparse(target))
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if node.value:
            yield from _named(node.value, ast.unparse(target))
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _named(child, getattr(node, "name", name))
