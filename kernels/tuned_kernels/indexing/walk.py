"""Going through a tensor's places, as the arguments of a kernel (see `lookup.cuh`)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tuned_kernels.indexing.places import Places
from tuned_kernels.runtime import arguments, dtypes, faults, layout
from tuned_kernels.runtime.arguments import Argument, Indexer, Variable, slot_value
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.layout import Dim
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.runtime.variant import Features

# Where a `Dim` holds each stride. Those of the indices follow.
DENSE, INDEXED, FIRST_INDEX = range(3)
_LONGEST_STAGED_BYTES = 64 << 10


@dataclass(frozen=True)
class Walk:
    """Pairs the `places` of `indexed` with the elements of `dense`, which has their shape.

    `dense` is a gather's result or a scatter's source, and None where that is a number. `dims` run
    from the innermost outwards. They count items, each of `pack` neighbouring elements.
    """

    op: str
    places: Places
    indexed: TensorInfo
    dense: TensorInfo | None
    dims: Sequence[Dim]
    pack: int = 1
    least_bits: int = 32  # Of an offset.

    @classmethod
    def of(
        cls,
        op: str,
        places: Places,
        indexed: TensorInfo,
        dense: TensorInfo | None,
        order: Sequence[int],
    ) -> Walk:
        """The walk in the memory order of a tensor whose strides are `order`."""
        dims = layout.make_dims(
            places.shape,
            order,
            dense.strides if dense else [0] * len(places.shape),
            places.strides_in(indexed),
            *(pick.strides for pick in places.picks),
        )
        merged = [Dim(size, strides[1:]) for size, strides in layout.merge_dims(dims)]
        single = Dim(1, (0,) * (FIRST_INDEX + len(places.picks)))
        return cls(op, places, indexed, dense, merged or [single])

    @property
    def count(self) -> int:
        return math.prod(dim.size for dim in self.dims)

    @property
    def item_bytes(self) -> int:
        return self.pack * self.indexed.dtype.itemsize

    @property
    def shifts(self) -> list[int]:
        """Slices and integers move the first place by multiples of these numbers of elements."""
        return [self._start, *(self.indexed.strides[dim] for dim in self.places.fixed)]

    @property
    def picked_row(self) -> tuple[int, int]:
        """The size and stride of the dimension that the first index picks from."""
        dim = self.places.picks[0].dim
        return self.indexed.shape[dim], self.indexed.strides[dim]

    @property
    def can_stage_rows(self) -> bool:
        """Whether the innermost dimension picks from one row that fits in shared memory.

        A block stays within a row, so rows of a few picks would leave it all but idle.
        """
        inner = self.dims[0]
        if len(self.places.picks) != 1 or inner.strides[INDEXED] or inner.size < 32:
            return False
        room = min(backend_for(self.indexed.device).card.shared_bytes, _LONGEST_STAGED_BYTES)
        return self.picked_row[0] * self.item_bytes <= room

    @cached_property
    def packed(self) -> Walk:
        """The same walk in the widest items that its rows can be cut into."""
        (row, *outer), indexed, dense = self.dims, self.indexed, self.dense
        is_row = row.strides == (int(dense is not None), 1, *[0] * len(self.places.picks))
        if not is_row or self._is_lazy:
            return self
        steps = [
            *(row.size, *self.shifts, *(indexed.strides[pick.dim] for pick in self.places.picks)),
            *(stride for dim in outer for stride in dim.strides[:FIRST_INDEX]),
        ]
        starts = (each.phase // each.dtype.itemsize for each in (indexed, dense) if each)
        pack = math.gcd(WIDEST_ACCESS // indexed.dtype.itemsize, *starts, *steps)
        dims = [Dim(row.size // pack, row.strides)]
        for size, (of_dense, of_indexed, *of_indices) in outer:
            dims.append(Dim(size, (of_dense // pack, of_indexed // pack, *of_indices)))
        return replace(self, dims=dims, pack=pack)

    @cached_property
    def indexer(self) -> Indexer:
        tensors = [self.indexed, *(pick.indices for pick in self.places.picks)]
        if self.places.count >= 2**31 or self.least_bits == 64:
            return Indexer(64)
        return Indexer.for_tensors(*tensors, *filter(None, [self.dense]))

    @property
    def item(self) -> str:
        """The C++ type in which items are moved."""
        if self._is_lazy:
            return dtypes.stored_ctype(self.indexed.dtype)
        return f"Word<{self.item_bytes}>"

    def shape(self) -> Argument:
        return self.indexer.shape([dim.size for dim in self.dims])

    def dense_view(self) -> Argument:
        assert self.dense is not None
        return self.indexer.tensor(self.dense, self._strides(DENSE), self.item)

    def indexed_view(self) -> Argument:
        tensor = self.indexed
        view = self.indexer.tensor(tensor, self._strides(INDEXED), self.item)
        fixed = (f"{slot_value(n)} * {tensor.strides[dim]}" for dim, n in self.places.fixed.items())
        return _advanced(view, tensor, " + ".join([str(self._start), *fixed]))

    def lookups(self) -> list[Argument]:
        found = []
        for number, (dim, index, _, start) in enumerate(self.places.picks, start=FIRST_INDEX):
            view = _advanced(self.indexer.tensor(index, self._strides(number)), index, str(start))
            bounds = arguments.bounds(faults.op_id(self.op), self.indexed.shape[dim])
            step = arguments.i64(self.indexed.strides[dim] // self.pack)
            ctype = instantiate("Lookup", view, self.places.wraps)
            found.append(arguments.compound(ctype, bounds, step, view))
        return found

    def features(self, key_prefix: str, **traits: str) -> Features:
        picks, row = self.places.picks, self.dims[0]
        moves_rows = row.strides[INDEXED] > 0 and not any(row.strides[FIRST_INDEX:])
        width = row.size if moves_rows else 1
        choices = math.prod(self.indexed.shape[pick.dim] for pick in picks)
        return Features(
            key_prefix,
            [self.indexed.dtype, *(pick.indices.dtype for pick in picks)],
            {"word": self.packed.item_bytes, "inner": "row" if moves_rows else "index", **traits},
            {"width": width, "choices": choices, "picks": self.count // max(width, 1)},
        )

    @property
    def _is_lazy(self) -> bool:
        return self.indexed.is_lazy or bool(self.dense and self.dense.is_lazy)

    @property
    def _start(self) -> int:
        return sum(start * self.indexed.strides[dim] for dim, start in self.places.starts.items())

    def _strides(self, number: int) -> list[int]:
        return [dim.strides[number] for dim in self.dims]


def _advanced(view: Argument, tensor: TensorInfo, elements: str) -> Argument:
    """`view`, begun further into `tensor`. `elements` is an expression in the plan's variables."""
    if elements == "0":
        return view
    address = Variable(f"{slot_value(tensor.slot)} + ({elements}) * {tensor.dtype.itemsize}")
    return replace(view, fields=(("Q", address), *view.fields[1:]))
