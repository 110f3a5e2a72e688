"""`rope` and its gradient. A thread turns pairs of elements, one from each half of a row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise.problem import Input, MapProblem, Twin, map_problem
from tuned_kernels.elementwise.variants import VARIANTS
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    WIDEST_ACCESS,
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.public import operation


class _Rotation(Op[MapProblem]):
    def __init__(self, name: str, turned: str, results: str) -> None:
        super().__init__(name, operands=(turned, "cos", "sin"), variants=VARIANTS)
        self._preamble = (
            "struct rotation_formula { template <typename T> static INLINE Both<T> "
            f"apply(T x0, T x1, T cos0, T cos1, T sin0, T sin1) {{ return {{{results}}}; }} }};"
        )

    @property
    def generated_source(self) -> str:
        return self._preamble

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        x, *tables = tensors = [require_tensor(self.name, each) for each in operands]
        for each in tensors:
            check_dtype(self.name, each, dtypes.FLOATS, NotImplementedError)
        self._check_shapes(x, tables)
        strides = layout.preserved_strides(x)
        output = to.describe(x.shape, strides, x.dtype, common_device(self.name, tensors))

        half = x.shape[-1] // 2
        computed = dtypes.computed_ctype(reduce(torch.promote_types, (t.dtype for t in tensors)))
        inputs = [_half(each, half, number, computed) for each in tensors for number in (0, 1)]
        first = replace(output, shape=(*x.shape[:-1], half))
        problem = map_problem(self.name, "rotation_formula", self._preamble, inputs, x.dtype, first)
        return replace(problem, output=output, twin=Twin(output.slot, half * strides[-1]))

    def _check_shapes(self, x: TensorInfo, tables: Sequence[TensorInfo]) -> None:
        if not x.shape or x.shape[-1] % 2:
            raise RuntimeError(
                f"{self.name}: {x.name} has shape {list(x.shape)}, whose last size must be even"
            )
        for each in tables:
            broadcasts = layout.broadcasts_to(each.shape[:-1], x.shape[:-1])
            widths = x.shape[-1], x.shape[-1] // 2
            if not (each.shape and broadcasts and each.shape[-1] in widths):
                raise RuntimeError(
                    f"{self.name}: {each.name} has shape {list(each.shape)}. It must broadcast to "
                    f"{x.name}, of shape {list(x.shape)}, or to half of its last dimension."
                )


def _half(tensor: TensorInfo, half: int, number: int, computed: str) -> Input:
    """A table that is only half as wide serves both halves."""
    offset = number * (tensor.shape[-1] - half) * tensor.strides[-1]
    phase = (tensor.phase + offset * tensor.dtype.itemsize) % WIDEST_ACCESS
    view = replace(tensor, shape=(*tensor.shape[:-1], half), phase=phase)
    return Input(view, tensor.dtype, computed, offset=offset)


_rope = _Rotation("rope", "x", "x0 * cos0 - x1 * sin0, x1 * cos1 + x0 * sin1")
_rope_backward = _Rotation("rope_backward", "grad", "x0 * cos0 + x1 * sin1, x1 * cos1 - x0 * sin0")


@operation(gradient="elementwise.ROPE")
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding by halves: `x * cos + cat((-second half, first half), -1) * sin`.

    `cos` and `sin` broadcast to `x`, or have half its width and serve both halves. They may be of
    a wider dtype. The result has the dtype of `x`, and lies in memory as `x` does.
    """
    return _rope.run((x, cos, sin))


@operation(is_internal=True)
def rope_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of `rope`'s `x`."""
    return _rope_backward.run((grad, cos, sin))
