"""`kernels.pointwise`: a user's own fused op."""

from __future__ import annotations

import inspect
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import expression
from tuned_kernels.elementwise.declare import named
from tuned_kernels.elementwise.expression import Apply, Formula, Node
from tuned_kernels.elementwise.problem import Input
from tuned_kernels.elementwise.rules import FLOATING, Role, to_bool
from tuned_kernels.elementwise.skeleton import Form, Pointwise
from tuned_kernels.elementwise.slopes import SLOPES, ZERO
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.operands import Operand
from tuned_kernels.runtime.public import OPERATIONS, operation
from tuned_kernels.runtime.sources import digest

# So many views of the highest rank that is common still fit in a kernel's 4 KiB of parameters.
_MAX_OPERANDS = 16


def pointwise(
    formula: str, name: str | None = None, *, operands: Sequence[str] | None = None
) -> Callable[..., Tensor]:
    """Makes one kernel of a formula, with broadcasting, any layouts, `out=` and tuning.

        gate = kernels.pointwise("a * sigmoid(b) + c", "gate")
        gate(x, y, c=0.5)

    formula: a Python expression in operands, numbers, operators and our pointwise operations.
    name: what errors, workloads and the database call the op. The default is made from the formula.
    operands: the order of the op's parameters. The default is that of their first appearance.

    Operands are tensors or numbers. The result has their promoted float dtype, unless the formula
    ends in a comparison. It is computed in float32 or float64, and rounded once.
    """
    if not isinstance(formula, str):
        raise TypeError(f"pointwise: formula must be a string, not {type(formula).__name__}")
    root, found = expression.parse(formula)
    ordered = _ordered(found, operands)
    name = f"pointwise_{digest(_spell(root, ordered))[:8]}" if name is None else _unclaimed(name)
    parsed = Formula(name, formula, ordered, root)
    op, signature, count = _Custom(parsed), _signature(ordered), len(ordered)

    def function(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != count:
            try:
                args = signature.bind(*args, **kwargs).args
            except TypeError as error:
                raise TypeError(f"{name}: {error}. It takes {', '.join(ordered)}.") from None
        return op.run(args, (), out)

    vars(function).update(__signature__=signature, like=parsed)
    public = operation(named(function, name, f"`{formula}`, in one kernel."))
    # As for a namedtuple: pickle looks the op up by its name in the module that made it.
    public.__module__ = sys._getframe(1).f_globals.get("__name__", "__main__")
    return public


class _Custom(Pointwise):
    is_built_in = False

    def __init__(self, formula: Formula) -> None:
        super().__init__(
            formula.name,
            _spell(formula.root, formula.operands),
            operands=dict.fromkeys(formula.operands, Role.VALUE),
            dtypes=dtypes.FLOATS,
            rules=replace(FLOATING, result=to_bool) if formula.is_predicate else FLOATING,
        )
        nodes, ops = expression.walk(formula.root), expression.callable_ops()
        called = sorted({node.function for node in nodes if isinstance(node, Apply)})
        self._root = formula.root
        self._functions = " ".join(
            _as_function(ops[n], f"op_{n}", ops[n].usual.code) for n in called
        )
        self.slope_functions = self._functions + " ".join(
            _as_function(ops[name], f"slope_{name}_{operand}", code, "T grad")
            for name in called
            for operand, code in SLOPES.get(name, {}).items()
        )

    def slopes(self, form: str | None) -> dict[int, str]:
        """By the chain rule, a term for each place where the formula names the operand."""
        terms = list(_terms(self._root, "grad", self.operands))
        return {
            slot: " + ".join(code for name, code in terms if name == operand) or ZERO
            for slot, operand in enumerate(self.operands)
        }

    @property
    def generated_source(self) -> str:
        return self._functions + self.usual.code

    def input(self, form: Form, operand: Operand, dtype: torch.dtype) -> Input:
        """Not by way of a half type, in which a position such as 257 would be lost."""
        return super().input(form, operand, torch.promote_types(dtype, torch.float32))

    def definition(
        self, form: Form, inputs: Sequence[Input], dtype: torch.dtype
    ) -> tuple[str, str]:
        """Never the rough functions: a later step may cancel all but their last bits."""
        parameters = ", ".join(f"T operand{slot}" for slot in range(len(inputs)))
        return "custom_formula", (
            f"struct custom_formula : Math<> {{ using T = {dtypes.computed_ctype(dtype)}; "
            f"{self._functions} static INLINE T apply({parameters}) {{ return {form.code}; }} }};"
        )


def _as_function(op: Pointwise, name: str, code: str, *first: str) -> str:
    parameters = (
        f"{'bool' if op.roles[each] is Role.CONDITION else 'T'} {each}"
        for each in expression.parameters(op)
    )
    return f"static INLINE T {name}({', '.join([*first, *parameters])}) {{ return {code}; }}"


def _terms(node: Node, grad: str, operands: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each operand under `node` with C++ for its gradient there, given that of the node's."""
    if isinstance(node, str):
        yield node, grad
    elif isinstance(node, Apply):
        op, slopes = expression.callable_ops()[node.function], SLOPES.get(node.function, {})
        spelled = ", ".join(
            _spell(each, operands) for each in (*node.arguments, *node.coefficients)
        )
        for name, argument in zip(expression.parameters(op), node.arguments, strict=False):
            if slopes.get(name, ZERO) != ZERO:
                yield from _terms(argument, f"slope_{op.name}_{name}({grad}, {spelled})", operands)


def _spell(node: Node, operands: Sequence[str]) -> str:
    """A tree as C++. Operands go by their place, and numbers by their bits."""
    if isinstance(node, Apply):
        arguments = (_spell(each, operands) for each in (*node.arguments, *node.coefficients))
        return f"op_{node.function}({', '.join(arguments)})"
    if isinstance(node, str):
        return f"operand{operands.index(node)}"
    return f"T(bit_cast<double>(0x{struct.pack('>d', node).hex()}ull))"


def _ordered(found: tuple[str, ...], wanted: Sequence[str] | None) -> tuple[str, ...]:
    if "out" in found:
        raise ValueError("pointwise: the formula names an operand out, which is the op's own out=")
    if len(found) > _MAX_OPERANDS:
        raise ValueError(f"pointwise: formula has {len(found)} operands, more than {_MAX_OPERANDS}")
    if wanted is None:
        return found
    if not isinstance(wanted, list | tuple):
        raise TypeError(f"pointwise: operands must be a list of names, not {wanted!r}")
    if sorted(wanted, key=str) != sorted(found):
        raise ValueError(
            f"pointwise: operands is {list(wanted)}, and must list each of {list(found)} once"
        )
    return tuple(wanted)


def _unclaimed(name: object) -> str:
    """A user's op may be defined again, as a notebook's cell is run again. Ours may not."""
    if not isinstance(name, str):
        raise TypeError(f"pointwise: name must be a string, not {type(name).__name__}")
    if not name.isidentifier():
        raise ValueError(f"pointwise: name {name!r} is not an identifier")
    if (name in OPERATIONS or name in OPS) and not isinstance(OPS.get(name), _Custom):
        raise ValueError(f"pointwise: name {name!r} belongs to another operation")
    return name


def _signature(operands: Sequence[str]) -> inspect.Signature:
    parameter = inspect.Parameter
    positional = (parameter(name, parameter.POSITIONAL_OR_KEYWORD) for name in operands)
    return inspect.Signature([*positional, parameter("out", parameter.KEYWORD_ONLY, default=None)])
