"""Reductions that find the largest or smallest element, or its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import maximum, minimum
from tuned_kernels.reduce.problem import Reducer
from tuned_kernels.reduce.template import Dims, Reduce, folded, frozen
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.operands import Destination, TensorInfo, check_dtype, wrap_dim
from tuned_kernels.runtime.parsing import detached
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.rows import Rows


class _Extreme(Reduce):
    def __init__(self, name: str, *, values: bool = True, indexed: bool = False) -> None:
        super().__init__(name, indexed=indexed, whole=name.endswith("/whole"))
        self._has_values, self._largest = values, int("max" in name)

    def dims(self, dim: Any, input: TensorInfo) -> list[int]:
        if self.is_indexed and dim is not None:
            wrap_dim(self.operation, dim, input)  # One column is found, so a tuple will not do.
        dims = super().dims(dim, input)
        if not all(input.shape[each] for each in dims):
            is_whole = dim in (None, ())
            raise (RuntimeError if is_whole and self._has_values else IndexError)(
                f"{self.operation}: input of shape {list(input.shape)} has no element to return"
                + (". Give a dim that is not empty." if is_whole else f" along dim {dim}")
            )
        return dims

    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        (input,) = rows.tensors
        taken = dtypes.ORDERED if self._has_values else dtypes.REALS
        check_dtype(self.operation, input, dtypes.with_float8(taken))
        if not self.is_indexed:
            return folded(f"Extreme<{self._largest}>", input.dtype)
        wide = dtypes.accumulator(input.dtype)
        ctype = f"Best<{self._largest}, {dtypes.stored_ctype(wide)}, {{offset}}>"
        return Reducer(ctype, 2 * wide.itemsize, input.dtype, effort=2)

    def result_dtypes(self, rows: Rows, reducer: Reducer, to: Destination) -> Sequence[torch.dtype]:
        values = [reducer.via] if self._has_values else []
        return [*values, torch.int64] if self.is_indexed else values


class _ThreeForms:
    """`max` or `min`: of all elements, along a dimension, or of two tensors."""

    def __init__(self, name: str, of_two: Callable[..., Tensor]) -> None:
        self._name, self._of_two, self._pair = name, of_two, getattr(torch.return_types, name)
        self._along, self._of_all = _Extreme(name, indexed=True), _Extreme(f"{name}/whole")

    def __call__(self, input: Tensor, dim: Any, keepdim: bool, other: Any, out: Any) -> Any:
        if other is None and dim is None:
            return self._of_all.run((input,), (None, keepdim), out)
        if other is None and not isinstance(dim, Tensor):
            return self._pair(self._along.run((input,), (dim, keepdim), out))
        if keepdim:
            raise TypeError(f"{self._name}: keepdim needs an integer dim, and not a second tensor")
        if dim is not None and other is not None:
            raise TypeError(f"{self._name}: give dim or other, but not both")
        return self._of_two(input, dim if other is None else other, out=out)


_amax, _amin = _Extreme("amax"), _Extreme("amin")
_argmax, _argmin = (_Extreme(name, values=False, indexed=True) for name in ("argmax", "argmin"))
_max, _min = _ThreeForms("max", maximum), _ThreeForms("min", minimum)


@operation(gradient="reductions.SHARED_BY_TIES", aten="amax")
def amax(
    input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The largest element over `dim`, or NaN if there is one, as `torch.amax`."""
    return _amax.run((input,), (frozen("amax", dim), keepdim), out)


@operation(aten="argmax")
def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The place of the first largest element, or of the first NaN, as `torch.argmax`."""
    return _argmax.run((detached(input),), (dim, keepdim), out)


@operation(
    gradient={"max": "reductions.AT_INDICES", "max/whole": "reductions.SHARED_BY_TIES"},
    aten=["max", "max.dim"],
)
def max(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
    out: Any = None,
) -> Any:
    """As `torch.max`: the largest element, or `(values, indices)` along `dim`.

    With a second tensor it is `maximum`.
    """
    return _max(input, dim, keepdim, other, out)


@operation(gradient="reductions.SHARED_BY_TIES", aten="amin")
def amin(
    input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The smallest element over `dim`, or NaN if there is one, as `torch.amin`."""
    return _amin.run((input,), (frozen("amin", dim), keepdim), out)


@operation(aten="argmin")
def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The place of the first smallest element, or of the first NaN, as `torch.argmin`."""
    return _argmin.run((detached(input),), (dim, keepdim), out)


@operation(
    gradient={"min": "reductions.AT_INDICES", "min/whole": "reductions.SHARED_BY_TIES"},
    aten=["min", "min.dim"],
)
def min(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
    out: Any = None,
) -> Any:
    """As `torch.min`: the smallest element, or `(values, indices)` along `dim`.

    With a second tensor it is `minimum`.
    """
    return _min(input, dim, keepdim, other, out)
