"""Ops that keep a band of diagonals: `triu`, `tril`, `diag` and `diagflat`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tuned_kernels.layout import rules
from tuned_kernels.layout.assembly import Assembly, AssemblyProblem, by_rule, result
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten


def band(output: TensorInfo, lowest: int, highest: int, inner: rules.Rule) -> rules.Rule:
    """`inner` on the diagonals from `lowest` to `highest` of each matrix, and zeros elsewhere."""
    *batch, rows, columns = output.shape
    lowest, highest = (max(min(each, columns), -rows) for each in (lowest, highest))
    above_lowest = rules.Linear((*[0] * len(batch), -1, 1), -lowest)
    diagonals = rules.axis(above_lowest, max(highest - lowest + 1, 0))
    return rules.framed([diagonals], inner, rules.zeros(output.dtype))


class _Triangle(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (diagonal,) = require_tensor(self.name, *operands), options
        if len(input.shape) < 2:
            raise RuntimeError(
                f"{self.name}: input must have at least 2 dimensions, and has shape "
                f"{list(input.shape)}"
            )
        output = result(to, input.shape, input.dtype, input.device)
        rows, columns = input.shape[-2:]
        lowest, highest = (diagonal, columns) if self.name == "triu" else (-rows, diagonal)
        kept = band(output, lowest, highest, rules.strided(input, input.strides))
        problem = by_rule(output, kept, input)
        if layout.same_layout(input.shape, input.strides, output.strides):
            return replace(problem, in_place=frozenset({input.slot}))
        return problem


class _DiagFlat(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (diagonal,) = require_tensor(self.name, *operands), options
        size = input.numel + abs(diagonal)
        output = result(to, (size, size), input.dtype, input.device)
        source, _ = rules.flattened(input, rules.Linear((1, 0), min(diagonal, 0)))
        return by_rule(output, band(output, diagonal, diagonal, source), input)


class _Diag(_DiagFlat):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (diagonal,) = require_tensor(self.name, *operands), options
        if len(input.shape) == 1:
            return super().prepare(operands, options, to)
        if len(input.shape) != 2:
            raise RuntimeError(
                f"{self.name}: input must be a vector or a matrix, and has shape "
                f"{list(input.shape)}"
            )
        (rows, columns), (down, across) = input.shape, input.strides
        row, column = max(-diagonal, 0), max(diagonal, 0)
        length = max(min(rows - row, columns - column), 0)
        output = result(to, (length,), input.dtype, input.device)
        source = rules.strided(input, [down + across], row * down + column * across)
        return by_rule(output, source, input)


_triu = _Triangle("triu", operands=("input",), options=("diagonal",))
_tril = _Triangle("tril", operands=("input",), options=("diagonal",))
_diag = _Diag("diag", operands=("input",), options=("diagonal",))
_diagflat = _DiagFlat("diagflat", operands=("input",), options=("offset",))


def _of_triu(grad: Tensor, diagonal: int) -> Tensor:
    return triu(grad, diagonal)


@operation(gradient=by_operand(input=_of_triu), aten=Aten("triu", in_place=True))
def triu(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Each matrix of `input` with zeros below `diagonal`, as `torch.triu`."""
    return _triu.run((input,), (integer("triu", "diagonal", diagonal),), out)


def _of_tril(grad: Tensor, diagonal: int) -> Tensor:
    return tril(grad, diagonal)


@operation(gradient=by_operand(input=_of_tril), aten=Aten("tril", in_place=True))
def tril(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Each matrix of `input` with zeros above `diagonal`, as `torch.tril`."""
    return _tril.run((input,), (integer("tril", "diagonal", diagonal),), out)


@operation(gradient="layout.DIAG")
def diag(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """A matrix with a vector on `diagonal`, or that diagonal of a matrix, as `torch.diag`."""
    return _diag.run((input,), (integer("diag", "diagonal", diagonal),), out)


@operation(gradient="layout.DIAGFLAT")
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """A matrix with the flattened `input` on the diagonal `offset`, as `torch.diagflat`."""
    return _diagflat.run((input,), (integer("diagflat", "offset", offset),))
