"""A pattern's analysis, from the device to the host and back, and the patterns that it refuses."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial

import numpy
import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.sparse.entries import Entries
from tuned_kernels.sparse.matrix import Form
from tuned_kernels.sparse.multifrontal.analysis import PANEL, Sizes, Tables, analyse
from tuned_kernels.sparse.multifrontal.ordering import Integers, Places, matched_rows

# COLAMD's workspace, of some words for each entry and row, is indexed by 32-bit integers.
_MOST_ENTRIES_AND_ROWS = 1 << 27
_NO_SIZES = Sizes._make([0] * len(Sizes._fields))


@dataclass(frozen=True)
class Method:
    """`name` is that of its C++. It keeps `notes` numbers for each column that it eliminates."""

    name: str
    notes: int
    is_orthogonal: bool

    def note_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self.is_orthogonal else torch.int32


ELIMINATION = Method("Elimination", 2, is_orthogonal=False)
REFLECTION = Method("Reflection", PANEL, is_orthogonal=True)


@dataclass(frozen=True, eq=False)
class Structure:
    """The analysis of the entries with these `keys`, which stay on the host.

    Errors speak of the matrix of `form`, which is its transpose if `is_transposed`.
    """

    form: Form
    is_transposed: bool
    method: Method
    keys: Integers
    sizes: Sizes
    tables: Tables[Tensor]

    @classmethod
    def of(cls, form: Form, is_transposed: bool, method: Method, entries: Entries) -> Structure:
        (rows, columns), values = entries.shape, entries.values
        if len(values) + rows > _MOST_ENTRIES_AND_ROWS:
            raise RuntimeError(
                f"{form.op}: {form.name} has {len(values):,} entries and a side of {rows:,}, and "
                f"their sum must be at most {_MOST_ENTRIES_AND_ROWS:,}"
            )
        keys, bits = keys_on_host(entries), entries.column_bits
        if not columns:
            sizes, tables = _NO_SIZES, Tables(*[keys] * len(Tables._fields))
        else:
            places = Places(entries.shape, keys >> bits, keys & (1 << bits) - 1)
            matched = matched_rows(places)
            if matched.min() < 0:
                cause = "for any values in its pattern: no pivot is left for"
                raise _deficient(form, is_transposed, method, cause, int(matched.argmin()))
            admit = partial(_require_memory, form, method, values)
            sizes, tables = analyse(
                places, matched, stretches=not method.is_orthogonal, admit=admit
            )
        moved = Tables(*(_on_device(each, values.device) for each in tables))
        return cls(form, is_transposed, method, keys, sizes, moved)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.form[3:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    def raise_failure(self, failure: Tensor) -> None:
        """See `factor.cu`. It waits for the GPU."""
        if from_end := int(failure.item()):
            column = int(self.tables.column_order[-from_end].item())
            cause = (
                "to within rtol: the others span"
                if self.method.is_orthogonal
                else "in its values: the pivot is zero in"
            )
            known = column if column < self.shape[1] else None
            raise _deficient(self.form, self.is_transposed, self.method, cause, known)


def _deficient(
    form: Form, is_transposed: bool, method: Method, cause: str, column: int | None
) -> Exception:
    fault = "rank-deficient" if method.is_orthogonal else "singular"
    line = "row" if is_transposed else "column"
    place = "one of its long rows" if column is None else f"{line} {column}"
    return torch.linalg.LinAlgError(f"{form.op}: {form.name} is {fault} {cause} {place}")  # type: ignore[attr-defined]


def _require_memory(form: Form, method: Method, values: Tensor, sizes: Sizes) -> None:
    needed = (sizes.stored + sizes.matrix_workspace) * values.itemsize
    needed += sizes.steps * method.notes * method.note_dtype(values.dtype).itemsize
    if needed > (free := free_bytes(values.device)):
        raise torch.OutOfMemoryError(
            f"{form.op}: the factors of {form.name} would fill in to {sizes.stored:,} numbers and "
            f"need {needed / 2**30:,.1f} GiB, and {values.device} has {free / 2**30:,.1f} GiB. "
            "An iterative solver, such as sparse.gmres, needs no fill."
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


# These two only carry data between the host and the device, so no mode of torch's need see them.
def keys_on_host(entries: Entries) -> Integers:
    with compat.DisableTorchDispatch():
        return entries.keys.cpu().numpy().view(numpy.int64)


def _on_device(array: Integers, device: torch.device) -> Tensor:
    with compat.DisableTorchDispatch():
        return torch.from_numpy(array).to(device)
