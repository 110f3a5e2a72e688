"""`index_select`: PyTorch's rules for its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tuned_kernels.indexing.select_narrow import Joined, Staged
from tuned_kernels.indexing.select_problem import SelectProblem
from tuned_kernels.indexing.select_turned import Turned
from tuned_kernels.indexing.select_variants import Banded, Inverted, Rows, Strided
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.errors import IndexOutOfRange
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_index_dtype,
    check_same_dtype,
    common_device,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.public import operation


class _IndexSelect(Op[SelectProblem]):
    touches_part = True

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> SelectProblem:
        source, index = (require_tensor(self.name, operand) for operand in operands)
        device = common_device(self.name, (source, index))
        dim = wrap_dim(self.name, options[0], source)
        self._check(source, dim, index, to.out)

        shape = [index.numel if d == dim else size for d, size in enumerate(source.shape)]
        output = to.describe(shape, layout.dense_strides(shape), source.dtype, device)
        dims = layout.make_dims(shape, output.strides, source.strides) or [layout.Dim(1, (0, 0))]
        picked = dims.pop(dim)
        return SelectProblem(
            output=output,
            op=self.name,
            source=source,
            index=index,
            source_rows=source.shape[dim] if source.shape else 1,
            picked=picked,
            unpicked=layout.merge_dims(dims),
        )

    def _check(
        self, source: TensorInfo, dim: int, index: TensorInfo, out: TensorInfo | None
    ) -> None:
        if len(index.shape) > 1:
            raise IndexError(
                f"{self.name}: index must be a vector, and has shape {list(index.shape)}"
            )
        check_index_dtype(self.name, index)
        if not source.shape and index.numel != 1:
            raise RuntimeError(
                f"{self.name}: a 0-d input takes an index of one element, not {index.numel}"
            )
        if source.shape and source.shape[dim] == 0 and index.numel:
            raise IndexOutOfRange(
                f"{self.name}: every index is out of range, as dimension {dim} of input has size 0"
            )
        check_same_dtype(self.name, out, source)


_index_select = _IndexSelect(
    "index_select",
    operands=("input", "index"),
    options=("dim",),
    variants=(Staged(), Turned(), Joined(), Banded(), Inverted(), Rows(), Strided()),
)


@operation(gradient="indexing.INDEX_SELECT", aten="index_select")
def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The slices of `input` along `dim` at the positions in `index`, as `torch.index_select`.

    `index` may be int64, int32, int16, uint32 or uint8. A position out of range is an
    `IndexError`, which on a GPU stops the stream.
    """
    return _index_select.run((input, index), (dim,), out)
