"""A user's formula as a list of our own operations. None of its text goes any further."""

from __future__ import annotations

import ast
import difflib
import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias, TypeVar

from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.registry import OPERATIONS

MAX_LENGTH = 10_000  # In characters.
MAX_DEPTH = 500  # In operations.
MAX_BRACKETS = 150  # One inside another. Python's parser gives up at about 190.
# Integers are exact below this. See `exact.cuh`.
WHOLE_LIMIT = 2**126

Value = TypeVar("Value")


class Step(NamedTuple):
    """A call of the operation `function` on earlier nodes, by their places, and `coefficients`."""

    function: str
    arguments: tuple[int, ...]
    coefficients: tuple[float, ...] = ()


# A string is the name of an operand.
Leaf: TypeAlias = str | int | float
Node: TypeAlias = Step | Leaf


@dataclass(frozen=True)
class Formula:
    """All that the op `name` is made from, and all that the checker needs to judge it.

    `nodes` holds each distinct subexpression once, after its arguments. The last is the result.
    """

    name: str
    text: str
    operands: tuple[str, ...]
    nodes: tuple[Node, ...]

    @property
    def is_predicate(self) -> bool:
        """Whether the last operation's result, and so the formula's, is bool."""
        return isinstance(last := self.nodes[-1], Step) and last.function in PREDICATES


COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
PREDICATES = {
    *COMPARISONS,
    *("isnan", "isinf", "logical_and", "logical_or", "logical_xor", "logical_not"),
}
# On integers these are integer arithmetic.
INTEGER_FUNCTIONS = {
    *("add", "sub", "mul", "remainder", "pow", "neg", "abs", "sign", "square", "relu"),
    *("where", "maximum", "minimum", "clamp", "floor", "ceil", "round", "trunc"),
    *("relu_mul", "mul_add", "add_mul"),
}
_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"},
    **{ast.Mod: "remainder", ast.Pow: "pow", ast.USub: "neg", ast.Not: "logical_not"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "logical_and", ast.Or: "logical_or"},
}
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
# These need more than real values, or take their operands in another order than their callers.
_UNCALLABLE = {"complex", "conj_physical", "masked_fill", "rsub"}
_TOO_DEEP = (
    f"pointwise: formula is nested too deep. The limit is {MAX_DEPTH} operations, and "
    f"{MAX_BRACKETS} brackets."
)
_MOST_QUOTED = 120


def callable_ops() -> dict[str, Elementwise]:
    """The ops that a formula may call."""
    return {
        name: op
        for name, op in OPS.items()
        if isinstance(op, Elementwise)
        and op.is_built_in
        and op.is_elementwise
        and name not in _UNCALLABLE
    }


def parameters(op: Elementwise) -> list[str]:
    """The operands of an op's usual formula."""
    mentioned = re.findall(r"\w+", op.usual.code)
    return [name for name in op.roles if name in mentioned]


def arguments_of(node: Node) -> tuple[int, ...]:
    return node.arguments if isinstance(node, Step) else ()


def evaluate(
    nodes: Sequence[Node],
    of_leaf: Callable[[Leaf], Value],
    of_step: Callable[[Step, list[Value]], Value],
) -> Value:
    """The last node's value. Each node is worked out once, and dropped after its last use."""
    last_use = {each: place for place, node in enumerate(nodes) for each in arguments_of(node)}
    values: dict[int, Value] = {}
    for place, node in enumerate(nodes):
        if isinstance(node, Step):
            values[place] = of_step(node, [values[each] for each in node.arguments])
            for each in {each for each in node.arguments if last_use[each] == place}:
                del values[each]
        else:
            values[place] = of_leaf(node)
    return values[len(nodes) - 1]


def parse(text: str) -> tuple[tuple[Node, ...], tuple[str, ...]]:
    """A formula's nodes, and its operands in the order in which the text first names them."""
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"pointwise: formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}"
        )
    parser = _Parser(text.strip())
    nodes = parser.nodes()
    if not parser.names:
        raise ValueError(f"pointwise: formula {_shortened(text)!r} has no operand")
    in_order = sorted(parser.names, key=lambda name: (name.lineno, name.col_offset))
    return nodes, tuple(dict.fromkeys(name.id for name in in_order))


class _Parser:
    """It never recurses, so the depth of the caller's own stack does not matter."""

    def __init__(self, text: str) -> None:
        self.names: list[ast.Name] = []
        self._text, self._ops = text, callable_ops()
        self._nodes: list[Node] = []
        self._places: dict[str, int] = {}

    def nodes(self) -> tuple[Node, ...]:
        root = self._syntax()
        outermost_first, pending = [], [(root, 0)]
        while pending:
            syntax, depth = pending.pop()
            if depth > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            outermost_first.append((syntax, children := self._children(syntax)))
            pending += [(child, depth + 1) for child in children]
        made: dict[ast.expr, Node] = {}
        for syntax, children in reversed(outermost_first):
            made[syntax] = self._node(syntax, [made.pop(child) for child in children])
        self._place(made[root])
        return tuple(self._nodes)

    def _syntax(self) -> ast.expr:
        brackets = re.findall(r"[][(){}]", re.sub(r"#.*", "", self._text))
        if MAX_BRACKETS + 1 in accumulate(1 if each in "([{" else -1 for each in brackets):
            raise ValueError(_TOO_DEEP)
        try:
            return ast.parse(self._text, mode="eval").body
        except (RecursionError, MemoryError):  # Python's parser raises either for deep nesting.
            raise ValueError(_TOO_DEEP) from None
        except (SyntaxError, ValueError) as error:
            reason = getattr(error, "msg", str(error))
            raise ValueError(
                f"pointwise: formula {_shortened(self._text)!r} is not an expression: {reason}"
            ) from None

    def _children(self, syntax: ast.expr) -> Sequence[ast.expr]:
        match syntax:
            case ast.Constant(value=int() | float()) | ast.Name():
                return []
            case ast.UnaryOp(operand=operand):
                return [operand]
            case ast.BinOp(left=left, right=right):
                return [left, right]
            case ast.BoolOp(values=values):
                return values
            case ast.Compare(left=left, comparators=others):
                return [left, *others]
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return [test, body, otherwise]
            case ast.Call(func=ast.Name(), args=arguments, keywords=[]):
                return arguments
        raise self._refusal(
            syntax, "is not a name, a real number, an operator or a call without keywords"
        )

    def _node(self, syntax: ast.expr, children: list[Node]) -> Node:
        match syntax:
            case ast.Constant(value=int() as number) if number < WHOLE_LIMIT:
                return int(number)
            case ast.Constant(value=int() | float() as number):
                return float(number) if number <= sys.float_info.max else math.inf
            case ast.Name(id=name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.Name(id=name):
                self.names.append(syntax)
                return name
            case ast.UnaryOp(op=ast.UAdd()):
                return children[0]
            case ast.UnaryOp(op=ast.USub()) if isinstance(children[0], int | float):
                return -children[0]
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=2)):
                return self._step("square", children[0])
            case ast.UnaryOp(op=operator) | ast.BinOp(op=operator):
                return self._step(self._function(operator, syntax), *children)
            case ast.BoolOp(op=operator):
                return self._chain(self._function(operator, syntax), children)
            case ast.Compare(ops=operators):
                links = zip(operators, pairwise(children), strict=True)
                tests = [self._step(self._function(each, syntax), *pair) for each, pair in links]
                return self._chain("logical_and", tests)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, children, syntax)
        return self._step("where", *children)

    def _place(self, node: Node) -> int:
        """By its spelling, as 0, 0.0 and -0.0 are equal and a NaN is not equal to itself."""
        place = self._places.setdefault(repr(node), len(self._nodes))
        if place == len(self._nodes):
            self._nodes.append(node)
        return place

    def _step(self, function: str, *arguments: Node) -> Step:
        return Step(function, tuple(map(self._place, arguments)))

    def _chain(self, function: str, nodes: Sequence[Node]) -> Node:
        return reduce(lambda left, right: self._step(function, left, right), nodes)

    def _call(self, name: str, arguments: Sequence[Node], syntax: ast.expr) -> Step:
        if name not in self._ops:
            nearest = ", ".join(difflib.get_close_matches(name, self._ops) or sorted(self._ops))
            raise self._refusal(syntax, f"calls an unknown function. Choose from {nearest}.")
        op = self._ops[name]
        names = parameters(op)
        count = sum(op.roles[each] is not Role.COEFFICIENT for each in names)
        if not count <= len(arguments) <= len(names):
            raise self._refusal(syntax, f"does not match {name}({', '.join(names)})")
        given = [float(each) for each in arguments[count:] if isinstance(each, int | float)]
        if count + len(given) < len(arguments):
            raise self._refusal(syntax, f"needs a written number for {' and '.join(names[count:])}")
        defaults = (
            float(inspect.signature(OPERATIONS[name]).parameters[each].default)
            for each in names[len(arguments) :]
        )
        return self._step(name, *arguments[:count])._replace(coefficients=(*given, *defaults))

    def _function(self, operator: ast.AST, syntax: ast.expr) -> str:
        if type(operator) not in _OPERATORS:
            raise self._refusal(
                syntax, "uses an operator other than + - * / % **, a comparison, and, or and not"
            )
        return _OPERATORS[type(operator)]

    def _refusal(self, syntax: ast.expr, fault: str) -> ValueError:
        written = _shortened(ast.get_source_segment(self._text, syntax) or self._text)
        return ValueError(f"pointwise: in the formula, `{written}` {fault}")


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_QUOTED else f"{text[:_MOST_QUOTED]}..."
