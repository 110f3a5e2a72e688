"""Autograd for the ops that move, combine or add up entries, on the terms of `gradients.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.layout import full
from tuned_kernels.runtime.public import never_compiled
from tuned_kernels.runtime.sparsity import is_sparse
from tuned_kernels.sparse.entries import Entries, entries_for
from tuned_kernels.sparse.gradients import needs_gradient, refuse_second_gradient
from tuned_kernels.sparse.matrix import COO, CSC, Form, Matrix, Pattern
from tuned_kernels.sparse.sampling import as_dtype, places_of_gradient
from tuned_kernels.sparse.scattering import densified

Make = Callable[[], Tensor]


def by_entries(
    op: str,
    make: Make,
    combine: Callable[..., Tensor] | None,
    *operands: Any,
    is_transposed: bool = False,
) -> Tensor:
    """`make()`, a sparse matrix whose every value is `combine` of the operands' at its place.

    With no `combine`, it is the one operand's value.
    """
    if not needs_gradient(*operands):
        return make()
    rule = _Rule(op, combine, is_transposed)
    return _ByEntries.apply(make, rule, *operands)  # type: ignore[no-untyped-call]


def summarised(op: str, make: Make, spread: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """`make()`, which is dense. `spread` makes its gradient broadcast to the matrix."""
    if not needs_gradient(input):
        return make()
    return _Summarised.apply(op, make, spread, input)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Rule:
    op: str
    combine: Callable[..., Tensor] | None
    is_transposed: bool

    def gradients(
        self, result: Tensor, grad: Tensor, operands: list[Any], wanted: list[int]
    ) -> list[Tensor]:
        """The dense op's own rule runs on the values at the result's places."""
        places = self._entries(result, self.is_transposed)
        found = [self._values_at(places, grad, self.is_transposed)]
        if self.combine:
            values = [self._values_at(places, each) for each in operands]
            for number in wanted:
                values[number] = values[number].detach().requires_grad_()
            with torch.enable_grad():
                combined = self.combine(*values)
            found = [*torch.autograd.grad(combined, [values[n] for n in wanted], found)]
        pairs = zip(wanted, found, strict=True)
        return [self._placed(operands[number], places, each) for number, each in pairs]

    def _entries(self, sparse: Tensor, is_transposed: bool) -> Entries:
        matrix = Matrix.of(self.op, "input", sparse)
        return Entries.of(matrix.transposed() if is_transposed else matrix)

    def _values_at(self, places: Entries, operand: Any, is_transposed: bool = False) -> Any:
        if is_sparse(operand):
            return _wide(self._entries(operand, is_transposed).values_at(places.keys))
        if not getattr(operand, "ndim", 0):
            return operand
        dense = operand.T if is_transposed else operand.expand(places.shape)
        return _wide(places.with_values_from(dense).values)

    def _placed(self, operand: Tensor, places: Entries, values: Tensor) -> Tensor:
        """An operand's gradient, from its values at `places`."""
        if not operand.ndim:
            return values
        form = Form(self.op, "input", COO, *places.shape)
        # The copy resolves any lazy flag.
        found = places._replace(values=cast(values, values.dtype)).as_coordinates(form)
        if not is_sparse(operand):
            return as_dtype(_summed_to(found, operand.shape), operand.dtype)
        entries = entries_for(operand.layout, found)
        return _on_pattern(self.op, operand, lambda own: entries.values_at(own.keys))


def _wide(values: Tensor) -> Tensor:
    """So that a gradient of a half type is rounded once."""
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return cast(values, torch.float32) if is_half else values


def _summed_to(matrix: Matrix, shape: torch.Size) -> Tensor:
    """A dense tensor that was broadcast takes all the entries of a line in one place."""
    (form, *indices), sizes = matrix.pattern, (1, *shape)[-2:]
    rows, columns = (
        full(each.shape, 0, dtype=each.dtype, device=each.device) if size == 1 else each
        for each, size in zip(indices, sizes, strict=True)
    )
    pattern = Pattern(form._replace(rows=sizes[0], columns=sizes[1]), rows, columns)
    return densified(Matrix(pattern, matrix.values)).view(shape)


def _on_pattern(op: str, input: Tensor, values_for: Callable[[Entries], Tensor]) -> Tensor:
    matrix = Matrix.of(op, "input", input)
    places = places_of_gradient(input, matrix)
    values = as_dtype(values_for(places), input.dtype)
    return places._replace(values=values).tensor(matrix.form, matrix.index_dtype)


class _ByEntries(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, make: Make, rule: _Rule, *operands: Any) -> Tensor:
        result, context.rule = make(), rule
        context.numbers = [None if isinstance(each, Tensor) else each for each in operands]
        context.save_for_backward(result, *(x if isinstance(x, Tensor) else None for x in operands))
        return result

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_gradient(context.rule.op)
        result, *tensors = context.saved_tensors
        operands = [x if n is None else n for x, n in zip(tensors, context.numbers, strict=True)]
        wanted = [number for number, needs in enumerate(context.needs_input_grad[2:]) if needs]
        found = iter(context.rule.gradients(result, grad, operands, wanted))
        return tuple(next(found) if needs else None for needs in context.needs_input_grad)


class _Summarised(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, op: str, make: Make, spread: Callable[[Tensor], Tensor], input: Tensor
    ) -> Tensor:
        context.op, context.spread = op, spread
        context.save_for_backward(input)
        # A view of the padded memory could not be written under autograd.
        return make().detach()

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_gradient(context.op)
        (input,) = context.saved_tensors
        dense = context.spread(grad).expand(input.shape)
        dense = dense.T if input.layout == CSC else dense
        found = _on_pattern(context.op, input, lambda own: own.with_values_from(dense).values)
        return None, None, None, found
