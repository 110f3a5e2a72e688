"""`kernels.pointwise`: a user's own fused op."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import expression
from tuned_kernels.elementwise.declare import named
from tuned_kernels.elementwise.derivatives import FROM_DERIVATIVES, Derivative
from tuned_kernels.elementwise.expression import Formula, Leaf, Node, Step
from tuned_kernels.elementwise.headers import every_header
from tuned_kernels.elementwise.node_types import double
from tuned_kernels.elementwise.problem import INT128, Input
from tuned_kernels.elementwise.rules import FLOATING, Role, to_bool
from tuned_kernels.elementwise.template import Definition, Elementwise, Form, GradientCode
from tuned_kernels.elementwise.translation import Translation
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.operands import Operand, ScalarInfo
from tuned_kernels.runtime.promotion import kind
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.sources import digest

# So many views of the highest rank that is common still fit in a kernel's 4 KiB of parameters.
_MAX_OPERANDS = 16
# Spelled out in full, nested comparisons such as `0 < x < 1` would double at each level.
_LONGEST_SPELLING = 2**14


def pointwise(
    formula: str, name: str | None = None, *, operands: Sequence[str] | None = None
) -> Callable[..., Tensor]:
    """Makes a fused elementwise op from a formula. The op runs as one kernel.

        gate = kernels.pointwise("a * sigmoid(b) + c", "gate")
        gate(x, y, c=0.5)

    The op broadcasts, takes any layouts and `out=`, and can be tuned. Its operands may be tensors
    or numbers. The result has the operands' promoted float dtype, unless the formula ends in a
    comparison. The formula is computed in float32 or float64, and is rounded once at the end. Steps
    on integers are exact.

    Args:
        formula: A Python expression made of operand names, numbers, operators and our elementwise
            operations.
        name: The op's name in errors, workloads and the database. The default name is derived from
            the formula.
        operands: The operand names, in the order in which the op takes them. The default is the
            order in which they first appear in the formula.

    Returns:
        The op, as a function of its operands.
    """
    if not isinstance(formula, str):
        raise TypeError(f"pointwise: formula must be a string, not {type(formula).__name__}")
    nodes, found = expression.parse(formula)
    ordered = _ordered(found, operands)
    name = _default_name(nodes, ordered) if name is None else _unclaimed(name)
    # Graphs, gradients and tuned rows know the op by this, so they outlast the name's reuse.
    full_name = f"{name}/{digest(repr((ordered, nodes)))[:12]}"
    public = OPERATIONS.get(full_name) or _declare(
        full_name, Formula(name, formula, ordered, nodes)
    )
    OPS[name], OPERATIONS[name] = OPS[full_name], public
    # As for a namedtuple: pickle looks the op up by its name in a module that made it.
    if getattr(sys.modules.get(public.__module__), name, None) is not public:
        public.__module__ = sys._getframe(1).f_globals.get("__name__", "__main__")
    return public


def _declare(full_name: str, formula: Formula) -> Callable[..., Tensor]:
    name, operands = formula.name, formula.operands
    op, signature, count = _Custom(full_name, formula), _signature(operands), len(operands)

    def function(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != count:
            try:
                args = signature.bind(*args, **kwargs).args
            except TypeError as error:
                raise TypeError(f"{name}: {error}. It takes {', '.join(operands)}.") from None
        return op.run(args, (), out)

    vars(function).update(__signature__=signature, like=formula)
    doc = f"`{formula.text}`, in one kernel."
    return operation(named(function, name, doc), full_name=full_name)


class _Custom(Elementwise):
    is_built_in = False

    def __init__(self, full_name: str, formula: Formula) -> None:
        super().__init__(
            full_name,
            repr(formula.nodes),
            operands=dict.fromkeys(formula.operands, Role.VALUE),
            dtypes=dtypes.FLOATS,
            rules=replace(FLOATING, result=to_bool) if formula.is_predicate else FLOATING,
        )
        self.gradient = FROM_DERIVATIVES
        self._translation = Translation(formula)
        self.inlining = self._translation.inlining

    @property
    def generated_source(self) -> str:
        return every_header() + self._translation.functions() + self.usual.code

    def input(self, form: Form, operand: Operand, dtype: torch.dtype) -> Input:
        """Integers and numbers come as they are, and no operand by way of a half type."""
        if kind(operand.dtype) < 2:
            return Input(operand, operand.dtype, INT128)
        if isinstance(operand, ScalarInfo) and not operand.is_tensor:
            return Input(operand, torch.float64, "double")
        return super().input(form, operand, dtypes.promoted(dtype, torch.float32))

    def definition(self, form: Form, inputs: Sequence[Input], dtype: torch.dtype) -> Definition:
        """Never the rough functions: a later step may cancel all but their last bits."""
        parameters = ", ".join(f"{each.computed} operand{each.operand.slot}" for each in inputs)
        statements, (result,), divisors = self._translation.forward(inputs)
        result = result if divisors is None else f"Divided<T>{{{result}, is_by_zero}}"
        return Definition(
            "custom_formula",
            f"struct custom_formula : Math<> {{ using T = {dtypes.computed_ctype(dtype)}; "
            f"{self._translation.functions()} "
            f"static {self.inlining} auto apply({parameters}) "
            f"{{ {statements} return {result}; }} }};",
            divisors,
        )

    def derivatives(self, form: str | None) -> dict[int, Derivative]:
        return self._translation.derivatives()

    def saved_input(self, form: Form, operand: Operand, dtype: torch.dtype) -> Input:
        return self.input(form, operand, dtype)

    def gradient_code(
        self, form: str | None, slots: Sequence[int], saved: Sequence[Input]
    ) -> GradientCode:
        statements, gradients, _ = self._translation.backward(saved, slots)
        return GradientCode(
            gradients, self._translation.functions(with_derivatives=True), statements
        )


def _default_name(nodes: Sequence[Node], operands: Sequence[str]) -> str:
    """From the formula as nested calls. Workloads hold these names, so the spelling is fixed."""

    def of_leaf(leaf: Leaf) -> str:
        return f"operand{operands.index(leaf)}" if isinstance(leaf, str) else f"T({double(leaf)})"

    def of_step(step: Step, arguments: list[str]) -> str:
        call = f"op_{step.function}({', '.join([*arguments, *map(of_leaf, step.coefficients)])})"
        return call if len(call) <= _LONGEST_SPELLING else digest(call)

    return f"pointwise_{digest(expression.evaluate(nodes, of_leaf, of_step))[:8]}"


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
