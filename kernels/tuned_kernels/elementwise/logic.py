"""Comparisons, tests and logical operators, whose results are bool."""

from __future__ import annotations

from tuned_kernels.elementwise.declare import Binary, binary, unary
from tuned_kernels.elementwise.rules import EQUALITY, PREDICATE, Role
from tuned_kernels.runtime.dtypes import NUMBERS, ORDERED


def _comparison(name: str, operator: str) -> Binary:
    formula = f"input {operator} other"
    dtypes, rules = (NUMBERS, EQUALITY) if operator in ("==", "!=") else (ORDERED, PREDICATE)
    doc = f"`{formula}`, as `torch.{name}`."
    roles = (Role.TENSOR, Role.VALUE)
    return binary(
        name, formula, doc, dtypes, rules, roles, aten=[f"{name}.Tensor", f"{name}.Scalar"]
    )


def _connective(name: str, operator: str, meaning: str) -> Binary:
    doc = f"Whether {meaning} non-zero, as `torch.{name}`."
    roles = (Role.CONDITION, Role.CONDITION)
    return binary(name, f"input {operator} other", doc, NUMBERS, PREDICATE, roles, aten=name)


eq = _comparison("eq", "==")
ne = _comparison("ne", "!=")
lt = _comparison("lt", "<")
le = _comparison("le", "<=")
gt = _comparison("gt", ">")
ge = _comparison("ge", ">=")

logical_and = _connective("logical_and", "&", "both operands are")
logical_or = _connective("logical_or", "|", "either operand is")
logical_xor = _connective("logical_xor", "^", "exactly one operand is")
logical_not = unary(
    "logical_not",
    "!input",
    "Whether `input` is zero, as `torch.logical_not`.",
    NUMBERS,
    PREDICATE,
    Role.CONDITION,
    aten="logical_not",
)

isnan = unary(
    "isnan",
    "input != input",
    "Whether `input` is NaN, as `torch.isnan`.",
    NUMBERS,
    PREDICATE,
    aten="isnan",
)
isinf = unary(
    "isinf",
    "is_infinite(input)",
    "Whether `input` is infinite, as `torch.isinf`.",
    NUMBERS,
    PREDICATE,
)
