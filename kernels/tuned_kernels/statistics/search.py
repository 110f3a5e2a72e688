"""`searchsorted`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Number,
    Operand,
    ScalarInfo,
    TensorInfo,
    check_dtype,
    common_device,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.parsing import detached, flag
from tuned_kernels.runtime.promotion import promote, scalar_encoder
from tuned_kernels.runtime.public import operation
from tuned_kernels.statistics.search_variants import Direct, SearchProblem, Tree


class _SearchSorted(Op[SearchProblem]):
    optional = ("sorter",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> SearchProblem:
        sequences, values = require_tensor(self.name, operands[0]), operands[1]
        sorter = optional_tensor(self.name, operands[2])
        device = common_device(self.name, (x for x in operands if isinstance(x, TensorInfo)))
        shape = values.shape if isinstance(values, TensorInfo) else ()
        self._check_shapes(sequences, shape, sorter)
        dtype = promote(self.name, [sequences, values])
        if dtype in dtypes.FLOAT8:
            dtype = torch.float32  # Or a number beyond the range would equal the last element.
        if dtype not in dtypes.REALS:
            raise NotImplementedError(
                f"{self.name}: sorted_sequence and input would be compared as "
                f"{dtypes.name(dtype)}, which must be one of {dtypes.names(dtypes.REALS)}"
            )
        result = torch.int32 if flag(self.name, "out_int32", options[0]) else torch.int64
        if sequences.shape[-1] > torch.iinfo(result).max:
            raise RuntimeError(
                f"{self.name}: out_int32 cannot count the {sequences.shape[-1]} elements of a "
                "sequence"
            )
        to.require_dtype(result)
        encoders = {}
        if isinstance(values, ScalarInfo):
            encoders[values.slot] = scalar_encoder(self.name, values, dtype, must_fit=False)
        return SearchProblem(
            output=to.describe(shape, dense_strides(shape), result, device),
            encoders=encoders,
            sequences=sequences,
            values=values,
            sorter=sorter,
            dtype=dtype,
            right=self._is_right(*options[1:]),
        )

    def _check_shapes(
        self, sequences: TensorInfo, shape: tuple[int, ...], sorter: TensorInfo | None
    ) -> None:
        if not sequences.shape:
            raise RuntimeError(f"{self.name}: sorted_sequence is 0-d, and must have a dimension")
        if (batch := sequences.shape[:-1]) and shape[:-1] != batch:
            raise RuntimeError(
                f"{self.name}: input has shape {list(shape)}, which must match sorted_sequence's "
                f"{list(sequences.shape)} in all but the last dimension"
            )
        if sorter:
            check_dtype(self.name, sorter, (torch.int64,))
            if sorter.shape != sequences.shape:
                raise RuntimeError(
                    f"{self.name}: sorter has shape {list(sorter.shape)}, and must have that of "
                    f"sorted_sequence, {list(sequences.shape)}"
                )

    def _is_right(self, right: object, side: object) -> bool:
        if side not in (None, "left", "right"):
            error = RuntimeError if isinstance(side, str) else TypeError
            raise error(f"{self.name}: side is {side!r}, and must be 'left' or 'right'")
        if flag(self.name, "right", right) and side == "left":
            raise RuntimeError(f"{self.name}: side='left' contradicts right=True")
        return bool(right) or side == "right"


_search = _SearchSorted(
    "searchsorted",
    operands=("sorted_sequence", "input", "sorter"),
    options=("out_int32", "right", "side"),
    variants=(Tree(), Direct()),
)


@operation
def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Where each value would be inserted to keep a sequence sorted, as `torch.searchsorted`.

    A vector serves all of `input`. Otherwise each row of `input` searches its own sequence.
    NaN is the greatest value, as it is for `sort`.
    """
    operands = detached(sorted_sequence), detached(input), sorter
    return _search.run(operands, (out_int32, right, side), out)
