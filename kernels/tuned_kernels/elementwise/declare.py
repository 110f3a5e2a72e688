"""Public functions for the ops that differ in nothing but their formula and their dtypes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar, Unpack

import torch
from torch import Tensor

from tuned_kernels.elementwise.rules import ARITHMETIC, FLOATING, Role, Rules
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.runtime.dtypes import FLOATS
from tuned_kernels.runtime.operands import Number
from tuned_kernels.runtime.public import Options, operation

Function = TypeVar("Function", bound=Callable[..., Any])


class Unary(Protocol):
    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(
        self, input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
    ) -> Tensor: ...


def unary(
    name: str,
    formula: str,
    doc: str,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    rules: Rules = FLOATING,
    role: Role = Role.TENSOR,
    *,
    derivative: str | None = None,
    **options: Unpack[Options],
) -> Unary:
    """The operation `name(input, *, out=None)`. `options` are those of `operation`."""
    derivatives = {"input": derivative} if derivative else None
    op = Elementwise(
        name, formula, operands={"input": role}, dtypes=dtypes, rules=rules, derivatives=derivatives
    )
    return operation(of_one_operand(op, name, doc), **options)


def of_one_operand(op: Elementwise, name: str, doc: str) -> Unary:
    """The function that runs `op`, which is yet to be made an operation."""

    def function(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        return op.run((input,), (), out)

    return named(function, name, doc)


def binary(
    name: str,
    formula: str,
    doc: str,
    dtypes: tuple[torch.dtype, ...],
    rules: Rules = ARITHMETIC,
    roles: tuple[Role, Role] = (Role.VALUE, Role.VALUE),
    *,
    derivatives: Mapping[str, str] | None = None,
    **options: Unpack[Options],
) -> Binary:
    """The operation `name(input, other, *, out=None)`."""
    operands = dict(zip(("input", "other"), roles, strict=True))
    op = Elementwise(
        name, formula, operands=operands, dtypes=dtypes, rules=rules, derivatives=derivatives
    )

    def function(
        input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
    ) -> Tensor:
        return op.run((input, other), (), out)

    return operation(named(function, name, doc), **options)


def named(function: Function, name: str, doc: str) -> Function:
    """Makes `help` and `pickle` see a function that was defined in the package by this name."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "tuned_kernels", doc
    return function
