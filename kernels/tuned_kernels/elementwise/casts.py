"""Conversion between dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise.copy import Copy
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.public import operation


class _Cast(Copy):
    def output(self, source: Operand, options: Sequence[Any], to: Destination) -> TensorInfo:
        x, (dtype,) = require_tensor(self.name, source), options
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"{self.name}: dtype must be a torch.dtype, not {dtype!r}")
        to.require_dtype(dtype)
        return to.describe(x.shape, layout.preserved_strides(x), dtype, x.device)


_cast = _Cast("cast", operand="x", options=["dtype"])


@operation(gradient=by_operand(x=lambda grad: grad))
def cast(x: Tensor, dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    """A copy of `x` in `dtype`, as `x.to(dtype, copy=True)`.

    Floats round to nearest even. float8_e4m3fn has no infinity, and saturates at ±448.
    """
    return _cast.run((x,), (dtype,), out)
