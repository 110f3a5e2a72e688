"""`cumsum`, `cumprod` and `exclusive_cumsum`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import dense_strides, lie_alike
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    check_dtype,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import dtype_for
from tuned_kernels.runtime.promotion import kind
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.scan.tiling import Terms
from tuned_kernels.scan.variants import (
    ChainedColumns,
    ChainedRows,
    ScanProblem,
    WalkedColumns,
    WalkedRows,
)

_RESULTS = dtypes.with_float8(dtypes.NUMBERS_BUT_BOOL)


class _Scan(Op[ScanProblem]):
    casts = True

    def __init__(self, name: str, combines: str, *, exclusive: bool = False) -> None:
        variants = WalkedRows(), ChainedRows(), ChainedColumns(), WalkedColumns()
        super().__init__(name, operands=("input",), options=("dim", "dtype"), variants=variants)
        self._combines, self._exclusive = combines, exclusive

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> ScanProblem:
        input = require_tensor(self.name, operands[0])
        check_dtype(self.name, input, dtypes.READABLE, NotImplementedError)
        dim = wrap_dim(self.name, options[0], input)
        natural = input.dtype if kind(input.dtype) > 1 else torch.int64
        dtype = dtype_for(self.name, options[1], to.out, natural)
        to.require_dtype(dtype)
        if dtype not in _RESULTS:
            raise NotImplementedError(
                f"{self.name}: the result's dtype would be {dtypes.name(dtype)}, and must be one "
                f"of {dtypes.names(_RESULTS)}"
            )
        output = to.describe(input.shape, dense_strides(input.shape), dtype, input.device)
        rows = Rows.of([output, input], [dim])
        return ScanProblem(
            output=output,
            in_place=frozenset([input.slot] if lie_alike(input, output) else []),
            input=input,
            rows=rows,
            terms=Terms(self._combines, input.dtype, dtype, self._exclusive, rows.width),
        )


_cumsum = _Scan("cumsum", "Sum")
_cumprod = _Scan("cumprod", "Product")
_exclusive_cumsum = _Scan("exclusive_cumsum", "Sum", exclusive=True)


@operation(gradient="reductions.CUMSUM", aten="cumsum")
def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """The sum of each element and those before it along `dim`, as `torch.cumsum`.

    Half types accumulate in float32. Results repeat bit for bit, and `out` may be `input`.
    """
    return _cumsum.run((input,), (dim, dtype), out)


@operation(gradient="reductions.CUMPROD", aten="cumprod")
def cumprod(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """The product of each element and those before it along `dim`, as `torch.cumprod`.

    Half types accumulate in float32. Results repeat bit for bit, and `out` may be `input`.
    """
    return _cumprod.run((input,), (dim, dtype), out)


@operation(gradient="reductions.EXCLUSIVE_CUMSUM")
def exclusive_cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """The sum of the elements before each one along `dim`: `[2, 0, 3]` gives `[0, 2, 2]`.

    In all else it is like `cumsum`.
    """
    return _exclusive_cumsum.run((input,), (dim, dtype), out)
