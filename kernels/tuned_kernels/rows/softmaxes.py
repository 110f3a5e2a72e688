"""`softmax` and `log_softmax`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.rows.problem import NORMALISE, NormInputs, RowProblem
from tuned_kernels.rows.slabs import Slabs
from tuned_kernels.rows.turned import Turned
from tuned_kernels.rows.variants import variants_in
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import f64
from tuned_kernels.runtime.layout import dense_strides, lie_alike
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    check_convertible,
    check_dtype,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import dtype_for
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Use


class _Softmax(Op[RowProblem]):
    casts = True

    def __init__(self, name: str) -> None:
        general = variants_in(NORMALISE)
        variants = [Slabs(NORMALISE), Turned(general), *general]
        super().__init__(name, operands=("input",), options=("dim", "dtype"), variants=variants)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        name, input, (dim, asked) = self.name, require_tensor(self.name, *operands), options
        dim, dtype = wrap_dim(name, dim, input), dtype_for(name, asked, None, input.dtype)
        cast = input if asked is None else replace(input, name="dtype", dtype=dtype)
        check_dtype(name, cast, dtypes.STORED_FLOATS, NotImplementedError)
        check_convertible(name, input, dtype)
        to.require_dtype(dtype)
        output = to.describe(input.shape, dense_strides(input.shape), dtype, input.device)
        return RowProblem(
            output=output,
            # A row is written only once all its statistics are known.
            in_place=frozenset({input.slot} if lie_alike(input, output) else ()),
            formula=f"Softmax<{int(name == 'log_softmax')}, {int(dtype.itemsize == 2)}>",
            source=NORMALISE,
            dims=(dim,),
            settings=f64(0),
            read=NormInputs(input),
            plain=(output, None, None, None),
            anchor=output,
        )


_softmax, _log_softmax = _Softmax("softmax"), _Softmax("log_softmax")


def _route(name: str) -> Aten:
    def translate(input: Tensor, dim: int, half_to_float: bool) -> Use:
        return Use(name, (input, dim, torch.float32) if half_to_float else (input, dim))

    return Aten(f"_{name}", translate)


@operation(gradient="rows.SOFTMAX", aten=_route("softmax"))
def softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`exp(input)` over its sum along `dim`, as `torch.softmax`."""
    return _softmax.run((input,), (dim, dtype), out)


@operation(gradient="rows.LOG_SOFTMAX", aten=_route("log_softmax"))
def log_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The logarithm of `softmax`, without its underflow, as `torch.log_softmax`."""
    return _log_softmax.run((input,), (dim, dtype), out)
