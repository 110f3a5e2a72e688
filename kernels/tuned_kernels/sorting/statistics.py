"""`median` and `mode`: one element that stands for a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tuned_kernels.layout import full
from tuned_kernels.runtime.arguments import Argument, compound
from tuned_kernels.runtime.dtypes import ORDERED, REALS, WIDE_UNSIGNED, with_float8
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    check_dtype,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import flag
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.sorting.problem import Lines, OrderProblem, describe_results, reduced, spread
from tuned_kernels.sorting.selecting_variants import AcrossGrid, InBlock
from tuned_kernels.sorting.sorting_variants import ByNetwork, ByRadix, RunsByRadix


@dataclass(frozen=True, kw_only=True)
class _MedianProblem(OrderProblem):
    key_prefix = "ranks/1"
    template: ClassVar[str] = "Median"

    @property
    def results(self) -> Argument:
        listing = self._listing()
        return compound(instantiate(self.template, listing), listing)


@dataclass(frozen=True, kw_only=True)
class _ModeProblem(_MedianProblem):
    key_prefix, template = "mode/1", "Mode"


class _Median(Op[OrderProblem]):
    """With no options it is of the whole tensor, and has no indices."""

    problem: ClassVar[type[_MedianProblem]] = _MedianProblem
    dtypes: ClassVar[tuple[torch.dtype, ...]] = with_float8(REALS)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> OrderProblem:
        input = require_tensor(self.operation, operands[0])
        check_dtype(self.operation, input, self.dtypes, NotImplementedError)
        dims: Sequence[int] = range(len(input.shape))
        if options:
            dims = (wrap_dim(self.operation, options[0], input),)
            if input.shape and not input.shape[dims[0]]:
                raise IndexError(
                    f"{self.operation}: dim {options[0]} of input (shape {list(input.shape)}) is "
                    f"empty, and so has no {self.operation}"
                )
        keepdim = bool(options) and flag(self.operation, "keepdim", options[1])
        shape = reduced(input, dims, keepdim=keepdim)
        dtypes = (None, torch.int64) if options else (None,)
        output, *others = describe_results(to, input, shape, dense_strides(shape), dtypes)
        values, *indices = (
            Lines(each, spread(each.strides, input, dims), 0) for each in (output, *others)
        )
        return self.problem(
            output=output,
            others=tuple(others),
            input=input,
            dims=dims,
            values=values,
            indices=indices[0] if indices else None,
        )


class _Mode(_Median):
    problem, dtypes = _ModeProblem, with_float8((*ORDERED, *WIDE_UNSIGNED))


RANK_VARIANTS = (InBlock(), AcrossGrid(), ByNetwork(), ByRadix())
_OPTIONS = ("dim", "keepdim")
_median = _Median("median", operands=("input",), options=_OPTIONS, variants=RANK_VARIANTS)
_mode = _Mode("mode", operands=("input",), options=_OPTIONS, variants=(ByNetwork(), RunsByRadix()))


@operation(gradient="reductions.MEDIAN", aten="median.dim")
def median(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Any:
    """The lower middle value, as `torch.median`: of all of `input`, or with indices along `dim`.

    A NaN makes the median NaN. The index is that of the value's first occurrence.
    """
    if dim is not None:
        return torch.return_types.median(_median.run((input,), (dim, keepdim), out))
    if keepdim or out is not None:
        raise TypeError("median: keepdim and out need a dim")
    if isinstance(input, Tensor) and not input.numel() and input.dtype in _Median.dtypes:
        if not input.is_floating_point():
            raise RuntimeError(
                f"median: input is empty (shape {list(input.shape)}), and so has no median. Only "
                "a float dtype can say so with NaN."
            )
        return full((), math.nan, dtype=input.dtype, device=input.device)
    return _median.run((input,))


@operation(gradient="reductions.AT_INDICES")
def mode(
    input: Tensor, dim: int = -1, keepdim: bool = False, *, out: tuple[Tensor, Tensor] | None = None
) -> torch.return_types.mode:
    """The commonest value along `dim` and an index of it, as `torch.mode`.

    Of several it is the least, and the index is that of its last occurrence.
    """
    return torch.return_types.mode(_mode.run((input,), (dim, keepdim), out))
