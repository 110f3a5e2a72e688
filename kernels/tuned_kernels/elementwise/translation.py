"""A user's formula and its gradients as C++, with a statement for each node."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tuned_kernels.elementwise import expression
from tuned_kernels.elementwise.derivatives import SAME, ZERO, Derivative
from tuned_kernels.elementwise.expression import (
    INTEGER_FUNCTIONS,
    PREDICATES,
    Formula,
    Step,
    arguments_of,
)
from tuned_kernels.elementwise.node_types import Value, of_literal, of_operand, of_step, spelled
from tuned_kernels.elementwise.problem import Input
from tuned_kernels.elementwise.rules import Role

# By an argument's position: when the step uses it, given the truth of the first argument.
_GUARDS = {"where": {1: "{}", 2: "!{}"}, "logical_and": {1: "{}"}, "logical_or": {1: "!{}"}}
# A kernel holds up to 64 copies of what is inline, and the compiler's time grows as the square of
# the whole. So past these counts of steps, the formula, its long functions or `Exact`'s are called.
_MOST_INLINE, _MOST_INLINE_LONG, _MOST_INLINE_EXACT = 100, 16, 3
_SHORT = {*INTEGER_FUNCTIONS, *PREDICATES} - {"pow", "remainder"}


class Body(NamedTuple):
    """`statements` lead to `results`. Every element divides an integer by the `divisors`' slots.

    If the formula divides no integers, `divisors` is None. Otherwise `is_by_zero` is a variable.
    """

    statements: str
    results: Sequence[str]
    divisors: Collection[int] | None = None


class Translation:
    """Operands go by their slots, as `operand0` and so on."""

    def __init__(self, formula: Formula) -> None:
        self.nodes, self._ops = formula.nodes, expression.callable_ops()
        self.slots = {name: slot for slot, name in enumerate(formula.operands)}
        steps = [node.function for node in self.nodes if isinstance(node, Step)]
        self._has_many_long = sum(each not in _SHORT for each in steps) > _MOST_INLINE_LONG
        self.inlining = "OUTLINE" if len(steps) > _MOST_INLINE else "INLINE"
        self.parameters = {
            name: expression.parameters(self._ops[name]) for name in sorted(set(steps))
        }

    def functions(self, *, with_derivatives: bool = False) -> str:
        """Each op that the formula calls, as a function template."""
        defined = [
            self._function(name, f"op_{name}", self._ops[name].usual.code)
            for name in self.parameters
        ]
        for name in self.parameters if with_derivatives else ():
            defined += [
                self._function(name, f"slope_{name}_{parameter}", code, "T grad")
                for parameter, code in self._ops[name].usual.derivatives.items()
            ]
        return " ".join(defined)

    def forward(self, inputs: Sequence[Input]) -> Body:
        program = _Program(self, inputs, range(len(self.nodes)))
        divisors = program.check_divisors()
        return Body(program.text, [program.values[len(self.nodes) - 1].converted("T")], divisors)

    def derivatives(self) -> dict[int, Derivative]:
        """Which operands each operand's gradient reads. `backward` gives its code."""
        found = {}
        for name, slot in self.slots.items():
            path = self._path([slot])
            read = (self.nodes[place] for place in self._read_along(path))
            reads = frozenset(self.slots[node] for node in read if isinstance(node, str))
            code = SAME if self.nodes[-1] == name else f"d{self.nodes.index(name)}"
            found[slot] = Derivative(code if len(self.nodes) - 1 in path else ZERO, reads)
        return found

    def backward(self, inputs: Sequence[Input], slots: Sequence[int]) -> Body:
        """In reverse mode. A branch that was not taken adds nothing, not even a NaN."""
        path, last = self._path(slots), len(self.nodes) - 1
        program = _Program(self, inputs, sorted(self._read_along(path)))
        uses = program.uses(lambda place: self._carrying(place, path) if place in path else ())
        program.add(f"const T d{last} = grad;")
        declared = {last}
        for place in sorted(path, reverse=True):
            step = self.nodes[place]
            for position in self._carrying(place, path):
                assert isinstance(step, Step)
                argument, name = step.arguments[position], self.parameters[step.function][position]
                arguments = program.derivative_arguments(step, self._read_by(step, position))
                term = f"slope_{step.function}_{name}<T>(d{place}, {arguments})"
                term = f"{uses[place]} ? {term} : 0" if uses[place] else term
                program.add(
                    f"d{argument} += {term};"
                    if argument in declared
                    else f"T d{argument} = {term};"
                )
                declared.add(argument)
        names = list(self.slots)
        places = [self.nodes.index(names[slot]) for slot in slots]
        return Body(program.text, [f"d{each}" if each in declared else ZERO for each in places])

    def is_condition(self, function: str, position: int) -> bool:
        return self._ops[function].roles[self.parameters[function][position]] is Role.CONDITION

    def _function(self, op: str, name: str, code: str, *first: str) -> str:
        parameters = (
            f"{'bool' if self.is_condition(op, position) else 'T'} {each}"
            for position, each in enumerate(self.parameters[op])
        )
        inlining = "OUTLINE" if self._has_many_long and op not in _SHORT else "INLINE"
        listed = ", ".join([*first, *parameters])
        return f"template <typename T> static {inlining} T {name}({listed}) {{ return {code}; }}"

    def _derivative(self, step: Step, position: int) -> str:
        derivatives = self._ops[step.function].usual.derivatives
        return derivatives.get(self.parameters[step.function][position], ZERO)

    def _carrying(self, place: int, among: Collection[int]) -> list[int]:
        """The positions of a node's arguments that are `among` some, and get a gradient from it."""
        step = self.nodes[place]
        if not isinstance(step, Step):
            return []
        arguments = enumerate(step.arguments)
        return [n for n, each in arguments if each in among and self._derivative(step, n) != ZERO]

    def _path(self, slots: Collection[int]) -> set[int]:
        """The nodes through which a gradient passes from the result to some operands."""
        leading: set[int] = set()
        for place, node in enumerate(self.nodes):
            if (isinstance(node, str) and self.slots[node] in slots) or self._carrying(
                place, leading
            ):
                leading.add(place)
        path = {len(self.nodes) - 1} & leading
        for place in reversed(range(len(self.nodes))):
            if place in path:
                arguments = arguments_of(self.nodes[place])
                path.update(arguments[n] for n in self._carrying(place, leading))
        return path

    def _read_by(self, step: Step, position: int) -> list[int]:
        """The positions of the arguments that one derivative depends on."""
        words, names = (
            re.findall(r"\w+", self._derivative(step, position)),
            self.parameters[step.function],
        )
        return [n for n in range(len(step.arguments)) if names[n] in words]

    def _read_along(self, path: Collection[int]) -> set[int]:
        """The nodes that must be computed again for the derivatives on a path."""
        read: set[int] = set()
        for place in reversed(range(len(self.nodes))):
            if not isinstance(step := self.nodes[place], Step):
                continue
            if place in read:
                read.update(step.arguments)
            for position in self._carrying(place, path) if place in path else ():
                read.update(step.arguments[n] for n in self._read_by(step, position))
        return read


class _Program:
    """The statements that compute some nodes, for operands of known types."""

    def __init__(
        self, formula: Translation, inputs: Sequence[Input], places: Iterable[int]
    ) -> None:
        self._formula, given = formula, {each.operand.name: each for each in inputs}
        self._statements: list[str] = []
        self.values: dict[int, Value] = {}
        exact_steps = 0
        for place in places:
            node = formula.nodes[place]
            if isinstance(node, Step):
                inlines = exact_steps < _MOST_INLINE_EXACT
                value = of_step(node, self._arguments(node), inlines_exact=inlines)
                exact_steps += value.ctype == "Exact"
                if value.literal is None:
                    self.add(f"const {value.ctype} v{place} = {value.code};")
                    value = value._replace(code=f"v{place}")
            elif isinstance(node, str):
                value = of_operand(given[node], formula.slots[node])
            else:
                value = of_literal(node)
            self.values[place] = value

    @property
    def text(self) -> str:
        return " ".join(self._statements)

    def add(self, statement: str) -> None:
        self._statements.append(statement)

    def derivative_arguments(self, step: Step, read: Collection[int]) -> str:
        """Zeros stand for the arguments that are not `read`."""
        return spelled(step, self._arguments(step, read), "T")

    def _arguments(self, step: Step, read: Collection[int] | None = None) -> list[Value]:
        found = []
        for position, place in enumerate(step.arguments):
            value = self.values[place] if read is None or position in read else of_literal(0)
            found.append(
                value._replace(is_condition=self._formula.is_condition(step.function, position))
            )
        return found

    def uses(self, followed: Callable[[int], Iterable[int]]) -> Mapping[int, str]:
        """C++ for whether the result rests on each node, or "" if it always does.

        As in Python, a choice rests on one branch, and `and` and `or` may stop at their left side.
        Only the arguments in the `followed` positions count.
        """
        nodes = self._formula.nodes
        uses = {len(nodes) - 1: ""}
        for place, step in reversed(list(enumerate(nodes))):
            if place not in uses or not isinstance(step, Step):
                continue
            for position in followed(place):
                argument, guard = (
                    step.arguments[position],
                    _GUARDS.get(step.function, {}).get(position),
                )
                guard = guard and guard.format(self.values[step.arguments[0]].converted("bool"))
                if not (test := " && ".join(filter(None, (uses[place], guard)))):
                    uses[argument] = ""
                elif argument not in uses:
                    uses[argument] = f"uses{argument}"
                    self.add(f"bool uses{argument} = {test};")
                elif uses[argument]:
                    self.add(f"uses{argument} |= {test};")
        return uses

    def check_divisors(self) -> set[int] | None:
        """Declares `is_by_zero`, and returns `Body.divisors`."""
        nodes, slots = self._formula.nodes, self._formula.slots
        divisions = list(self._integer_divisions())
        if not divisions:
            return None
        uses = self.uses(lambda place: range(len(arguments_of(nodes[place]))))
        self.add("bool is_by_zero = false;")
        for place, divisor in divisions:
            tests = uses[place], f"!{self.values[divisor].converted('bool')}"
            self.add(f"is_by_zero |= {' && '.join(filter(None, tests))};")
        certain = (nodes[divisor] for place, divisor in divisions if not uses[place])
        return {slots[each] for each in certain if isinstance(each, str)}

    def _integer_divisions(self) -> Iterator[tuple[int, int]]:
        """The place of each, and of its divisor, unless that is a literal other than 0."""
        for place, step in enumerate(self._formula.nodes):
            is_division = isinstance(step, Step) and step.function == "remainder"
            if is_division and self.values[place].is_integer:
                _, divisor = arguments_of(step)
                if not self.values[divisor].literal:
                    yield place, divisor
