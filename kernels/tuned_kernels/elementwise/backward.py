"""The gradients of any elementwise op, one or two in a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from operator import index
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise.derivatives import Derivative
from tuned_kernels.elementwise.headers import with_headers
from tuned_kernels.elementwise.problem import Input, MapProblem, Twin, map_problem
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.elementwise.variants import VARIANTS
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.op import OPS, Op
from tuned_kernels.runtime.operands import (
    Destination,
    Number,
    Operand,
    TensorInfo,
    as_number,
    check_dtype,
    check_result_dtype,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.promotion import promote
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Use
from tuned_kernels.runtime.sources import digest, instantiate

_GRADIENTS = dtypes.with_float8(dtypes.INEXACT)


@lru_cache(maxsize=1024)
def derivatives_of(op: Elementwise, form: str | None) -> dict[int, Derivative]:
    return op.derivatives(form)


class _Backward(Op[MapProblem]):
    @property
    def generated_source(self) -> str:
        ops = (op for op in OPS.values() if isinstance(op, Elementwise) and op.is_built_in)
        forms = (form for op in ops for form in (op.usual, *op.forms.values()))
        return with_headers("; ".join(sorted(c for f in forms for c in f.derivatives.values())))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        name, form, slots, asked = options
        forward, derivatives = self._find(name, form, slots)
        grad, saved = require_tensor(self.name, operands[0]), operands[1:]
        check_dtype(self.name, grad, _GRADIENTS, NotImplementedError)
        reads = sorted(frozenset().union(*(each.reads for each in derivatives)))
        if reads and reads[-1] >= len(saved):
            raise TypeError(f"{self.name}: operands has {len(saved)} items, and {name} takes more")

        # Each takes the name and the slot that it had in the forward op, whose rules need those.
        read = [replace(saved[slot], name=forward.operands[slot], slot=slot) for slot in reads]
        read = [each if grad.device.type == "cpu" else as_number(each) for each in read]
        values = [each for each in read if forward.roles[each.name].is_value]
        dtype = promote(self.name, [grad, *values])
        computed = dtypes.computed_ctype(dtype)
        result = check_result_dtype(self.name, asked or dtype, _GRADIENTS)
        saved_inputs = [forward.saved_input(forward.form(form), each, dtype) for each in read]
        inputs = [Input(grad, dtype, computed)]
        for each in saved_inputs:
            inputs.append(each._replace(operand=replace(each.operand, slot=each.operand.slot + 1)))

        tensors = [each.operand for each in inputs if isinstance(each.operand, TensorInfo)]
        shape, device = (
            layout.broadcast_shape(self.name, tensors),
            common_device(self.name, tensors),
        )
        strides = layout.elementwise_strides(shape, tensors, beside_number=False)
        output, *others = (
            to.other(number).describe(shape, strides, result, device)
            for number in range(len(slots))
        )

        parameters = [f"{each.computed} operand{each.operand.slot}" for each in saved_inputs]
        gradients, functions, statements, own = forward.gradient_code(form, slots, saved_inputs)
        code = f"{statements} return {{{', '.join(f'T({each})' for each in gradients)}}};"
        base = instantiate("Slopes", forward.is_built_in and dtype.itemsize == 2)
        preamble = with_headers(
            f"struct backward_formula : {base} {{ using T = {computed}; {functions} "
            f"static {forward.inlining} {'Both<T>' if others else 'T'} "
            f"apply({', '.join(['T grad', *parameters])}) {{ {code} }} }};"
        )
        problem = map_problem(self.name, "backward_formula", preamble, inputs, result, output)
        label = "/".join(filter(None, (name, form))) if forward.is_built_in else digest(code)[:8]
        return replace(
            problem,
            others=tuple(others),
            twin=Twin(others[0].slot) if others else None,
            form=" ".join(filter(None, [label, *map(str, slots), own])),
        )

    def _find(
        self, name: Any, form: Any, slots: tuple[int, ...]
    ) -> tuple[Elementwise, list[Derivative]]:
        forward = OPS.get(name)
        known = derivatives_of(forward, form) if isinstance(forward, Elementwise) else {}
        if not isinstance(forward, Elementwise) or not known:
            raise ValueError(f"{self.name}: op {name!r} in form {form!r} has no derivatives")
        if len(slots) not in (1, 2) or not set(slots) <= known.keys():
            raise ValueError(
                f"{self.name}: of is {list(slots)}, and must be one or two of {list(known)}"
            )
        return forward, [known[slot] for slot in slots]


_backward = _Backward(
    "pointwise_backward",
    operands=("grad", "*operands"),
    options=("op", "form", "of", "dtype"),
    variants=VARIANTS,
)


def _route(activation: str) -> Aten:
    def translate(grad: Tensor, input: Tensor, approximate: str = "none") -> Use:
        form = None if approximate == "none" else approximate
        return Use("pointwise_backward", (activation, (0,), grad, (input,), form))

    return Aten(f"{activation}_backward", translate, name=f"{activation}_backward")


@operation(aten=[_route("silu"), _route("gelu")], is_internal=True)
def pointwise_backward(
    op: str,
    of: Sequence[int],
    grad: Tensor,
    operands: Sequence[Tensor | Number],
    form: str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """The gradients of the one or two operands in the places `of`, before any sum over a broadcast.

    Any number may stand for an operand on which those do not depend. `dtype` is the gradients',
    where it is to be wider than the operands'.
    """
    # A formula's name may pass to another formula, and plans are kept by their options.
    name = OPS[op].name if op in OPS else op
    return _backward.run((grad, *operands), (name, form, tuple(map(index, of)), dtype))
