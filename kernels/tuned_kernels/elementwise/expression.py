"""A user's formula as a tree of our own operations. None of its text goes any further."""

from __future__ import annotations

import ast
import difflib
import inspect
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.skeleton import Pointwise
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.public import OPERATIONS


class Apply(NamedTuple):
    """A call of the operation `function`. Its `coefficients` follow its other arguments."""

    function: str
    arguments: tuple[Node, ...]
    coefficients: tuple[float, ...] = ()


# A string is the name of an operand.
Node: TypeAlias = Apply | str | float


@dataclass(frozen=True)
class Formula:
    """All that the op `name` is made from, and all that the checker needs to judge it."""

    name: str
    text: str
    operands: tuple[str, ...]
    root: Node

    @property
    def is_predicate(self) -> bool:
        """Whether the last operation's result, and so the formula's, is bool."""
        return isinstance(self.root, Apply) and self.root.function in _PREDICATES


_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"},
    **{ast.Mod: "remainder", ast.Pow: "pow", ast.USub: "neg", ast.Not: "logical_not"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "logical_and", ast.Or: "logical_or"},
}
_PREDICATES = {
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
}
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
# These need more than real values, or take their operands in another order than their callers.
_UNCALLABLE = {"complex", "conj_physical", "masked_fill", "rsub"}
# Deeper than anything written by hand, and well within the limits of Python and the compilers.
_MAX_DEPTH = 100


def callable_ops() -> dict[str, Pointwise]:
    """The ops that a formula may call."""
    return {
        name: op
        for name, op in OPS.items()
        if isinstance(op, Pointwise)
        and op.is_built_in
        and op.is_elementwise
        and name not in _UNCALLABLE
    }


def parameters(op: Pointwise) -> list[str]:
    """The operands of an op's usual formula."""
    mentioned = re.findall(r"\w+", op.usual.code)
    return [name for name in op.roles if name in mentioned]


def walk(node: Node) -> Iterator[Node]:
    yield node
    for argument in node.arguments if isinstance(node, Apply) else ():
        yield from walk(argument)


def parse(text: str) -> tuple[Node, tuple[str, ...]]:
    """A formula's tree, and its operands in the order in which the text first names them."""
    try:
        syntax = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = getattr(error, "msg", "it is too deeply nested")
        raise ValueError(f"pointwise: formula {text!r} is not an expression: {reason}") from None
    parser = _Parser()
    root = parser.node(syntax, 0)
    if not parser.names:
        raise ValueError(f"pointwise: formula {text!r} has no operand")
    in_order = sorted(parser.names, key=lambda name: (name.lineno, name.col_offset))
    return root, tuple(dict.fromkeys(name.id for name in in_order))


class _Parser:
    def __init__(self) -> None:
        self.names: list[ast.Name] = []
        self._ops = callable_ops()

    def node(self, syntax: ast.expr, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise ValueError(f"pointwise: formula is nested more than {_MAX_DEPTH} deep")

        def nodes(*children: ast.expr) -> tuple[Node, ...]:
            return tuple(self.node(child, depth + 1) for child in children)

        match syntax:
            case ast.Constant(value=int() | float() as number):
                return float(number) if number <= sys.float_info.max else math.inf
            case ast.Name(id=name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.Name(id=name):
                self.names.append(syntax)
                return name
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return nodes(operand)[0]
            case ast.UnaryOp(op=operator, operand=operand):
                function, (inner,) = _function(operator, syntax), nodes(operand)
                if function == "neg" and isinstance(inner, float):
                    return -inner
                return Apply(function, (inner,))
            case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=2)):
                return Apply("square", nodes(left))
            case ast.BinOp(left=left, op=operator, right=right):
                return Apply(_function(operator, syntax), nodes(left, right))
            case ast.BoolOp(op=operator, values=values):
                return _chain(_function(operator, syntax), nodes(*values))
            case ast.Compare(left=left, ops=operators, comparators=others):
                links = zip(operators, pairwise(nodes(left, *others)), strict=True)
                tests = [Apply(_function(operator, syntax), pair) for operator, pair in links]
                return _chain("logical_and", tests)
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return Apply("where", nodes(test, body, otherwise))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self._call(name, nodes(*arguments), syntax)
        raise _refusal(
            syntax, "is not a name, a real number, an operator or a call without keywords"
        )

    def _call(self, name: str, arguments: tuple[Node, ...], syntax: ast.expr) -> Apply:
        if name not in self._ops:
            nearest = difflib.get_close_matches(name, self._ops) or sorted(self._ops)
            raise _refusal(syntax, f"calls an unknown function. Choose from {', '.join(nearest)}.")
        op = self._ops[name]
        names = parameters(op)
        count = sum(op.roles[each] is not Role.COEFFICIENT for each in names)
        if not count <= len(arguments) <= len(names):
            raise _refusal(syntax, f"does not match {name}({', '.join(names)})")
        given = [each for each in arguments[count:] if isinstance(each, float)]
        if count + len(given) < len(arguments):
            raise _refusal(syntax, f"needs a written number for {' and '.join(names[count:])}")
        signature = inspect.signature(OPERATIONS[name]).parameters
        defaults = (float(signature[each].default) for each in names[len(arguments) :])
        return Apply(name, arguments[:count], (*given, *defaults))


def _function(operator: ast.AST, syntax: ast.expr) -> str:
    if type(operator) not in _OPERATORS:
        raise _refusal(
            syntax, "uses an operator other than + - * / % **, a comparison, and, or and not"
        )
    return _OPERATORS[type(operator)]


def _chain(function: str, nodes: Sequence[Node]) -> Node:
    return reduce(lambda left, right: Apply(function, (left, right)), nodes)


def _refusal(syntax: ast.expr, fault: str) -> ValueError:
    return ValueError(f"pointwise: in the formula, `{ast.unparse(syntax)}` {fault}")
