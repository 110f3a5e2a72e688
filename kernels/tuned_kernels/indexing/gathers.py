"""`gather`, `gather_nd` and `index`: the rules for their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tuned_kernels.indexing.gather_template import Gather, Read
from tuned_kernels.indexing.gather_variants import Rows, Staged, Strided, Swept
from tuned_kernels.indexing.key_reader import KeyReader
from tuned_kernels.indexing.keys import Pattern, split_key
from tuned_kernels.indexing.places import Pick, Places, Run, elements_along
from tuned_kernels.runtime.operands import Operand, check_index_dtype, require_tensor, wrap_dim
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Unsupported, Use

_VARIANTS = (Staged(), Swept(), Rows(), Strided())


def _read_along(op: str, operands: Sequence[Operand], dim: object) -> Read:
    input, index = (require_tensor(op, operand) for operand in operands)
    return Read(input, elements_along(op, input, wrap_dim(op, dim, input), index))


_gather = Gather(
    "gather", _read_along, operands=("input", "index"), options=("dim",), variants=_VARIANTS
)


@operation(gradient="indexing.GATHER", aten="gather")
def gather(
    input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None
) -> Tensor:
    """The elements of `input` whose positions in `dim` are in `index`, as `torch.gather`.

    A position out of range is an `IndexError`. The gradient is dense, whatever
    `sparse_grad` says.
    """
    return _gather.run((input, index), (dim,), out)


def _read_coordinates(op: str, operands: Sequence[Operand], batch_dims: int) -> Read:
    input, index = (require_tensor(op, operand) for operand in operands)
    check_index_dtype(op, index)
    shapes = f"index has shape {list(index.shape)} and input {list(input.shape)}"
    if not 0 <= batch_dims < len(index.shape):
        raise IndexError(
            f"{op}: batch_dims is {batch_dims}, and must be at least 0 and leave index, of shape "
            f"{list(index.shape)}, a last dimension for the coordinates"
        )
    if input.shape[:batch_dims] != index.shape[:batch_dims]:
        raise RuntimeError(f"{op}: {shapes}, which must agree in their first {batch_dims} sizes")
    *entries, depth = index.shape
    if batch_dims + depth > len(input.shape):
        raise IndexError(f"{op}: {shapes}, which has no room for {depth} coordinates")

    sliced = range(batch_dims + depth, len(input.shape))
    strides = (*index.strides[:-1], *[0] * len(sliced))
    places = Places(
        (*entries, *input.shape[sliced.start :]),
        [*map(Run, range(batch_dims)), *[None] * (len(entries) - batch_dims), *map(Run, sliced)],
        [Pick(batch_dims + n, index, strides, n * index.strides[-1]) for n in range(depth)],
        wraps=True,
    )
    return Read(input, places)


_gather_nd = Gather(
    "gather_nd",
    _read_coordinates,
    operands=("input", "index"),
    options=("batch_dims",),
    variants=_VARIANTS,
)


@operation(gradient="indexing.GATHER_ND")
def gather_nd(input: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices of `input` at the coordinates in `index`'s last dimension, as ONNX's GatherND.

    With no batch, that is `input[index.unbind(-1)]`, made contiguous. The first `batch_dims`
    dimensions are common to both tensors. A negative coordinate counts from the end.
    """
    if type(batch_dims) is not int:
        batch_dims = int(integer("gather_nd", "batch_dims", batch_dims))
    return _gather_nd.run((input, index), (batch_dims,))


def _read_key(op: str, operands: Sequence[Operand], pattern: Pattern) -> Read:
    x = require_tensor(op, operands[0])
    key = KeyReader(op, x, pattern, operands[1:])
    return Read(x, key.places, key.result_strides(), key.encoders)


_index = Gather(
    "index", _read_key, operands=("x", "*key"), options=("pattern",), variants=_VARIANTS
)


def _as_index(input: Tensor, indices: Sequence[Tensor | None]) -> Use:
    if any(each is not None and not each.ndim for each in indices):
        raise Unsupported("an index is 0-d")
    return Use("index", (input, tuple(slice(None) if each is None else each for each in indices)))


@operation(gradient="indexing.INDEX", aten=Aten("index.Tensor", _as_index))
def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, in one kernel once any masks have been turned into coordinates.

    `key` is any mix of integers, slices, None, `...`, index tensors and masks. With no tensor in
    it, the result is a view. A negative index counts from the end, and one out of range is an
    `IndexError`.
    """
    pattern, operands, is_view = split_key("index", x, key)
    if not is_view:
        return _index.run((x, *operands), (pattern,))
    try:
        return x[key]
    except (IndexError, ValueError) as error:
        raise type(error)(f"index: key does not fit x: {error}") from None
