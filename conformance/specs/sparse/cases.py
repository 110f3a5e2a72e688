"""The sparse matrices that specs draw: valid ones of every kind, and ones that must be refused."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from conformance import matrices, values
from conformance.draw import Draw
from conformance.matrices import Pattern, Places
from conformance.recipes import Arguments, Assembled
from conformance.spec import Invalid
from conformance.values import Values
from tuned_kernels.runtime.sparsity import INDEX_DTYPES, LAYOUTS
from tuned_kernels.tuning.workload import SparseEntry

Shape = tuple[int, int]

# Small integers have explicit zeros among them.
VALUES = (values.normal, values.small_integers, values.special)
FINITE = (values.normal, values.small_integers, values.ones)
SUMMED = (*FINITE, values.some_infinite, values.some_nan)
ROWS = (7, 1, 2, 33, 64, 130, 257, 600, 0)
# The last is more than a tile of any product, and than the sort takes in one kernel.
COLUMNS = (9, 1, 3, 32, 65, 100, 300, 1100, 0, 5000)

_FORMATS = ("csr", "csr", "coo", "csc")
PATTERNS = (
    "random",
    "random",
    "band",
    "empty rows",
    "power law",
    "huge row",
    "huge column",
    "none",
)
_MOST_ENTRIES = 2500


def shape(draw: Draw, rows: Sequence[int] = ROWS, columns: Sequence[int] = COLUMNS) -> Shape:
    return side(draw, "rows", rows), side(draw, "columns", columns)


def side(draw: Draw, name: str, options: Sequence[int]) -> int:
    return draw.size(name, options, least=0, most=max(options))


def pattern(
    draw: Draw,
    name: str,
    size: Shape,
    *,
    dtype: torch.dtype | None = None,
    patterns: Sequence[str] = PATTERNS,
    symmetric: bool = False,
    full_rank: bool = False,
) -> Pattern:
    """A `symmetric` one has its whole diagonal, and one of `full_rank` its `transversal`.

    Only our kernels take CSR or CSC out of order.
    """
    layout = LAYOUTS[draw.choice(f"{name} format", _FORMATS)]
    is_coo = layout == torch.sparse_coo
    index_dtype = torch.int64 if is_coo else draw.choice("index dtype", INDEX_DTYPES[::-1])
    orders = ("sorted", "unsorted", "repeated") if is_coo or draw.extended else ("sorted",)
    order, kind = draw.choice(f"{name} order", orders), draw.choice(f"{name} pattern", patterns)
    length = draw.size(f"{name} row length", (3, 1, 8, 20, 70), most=100)
    places = _places(name, size, kind, length, order, symmetric, full_rank)
    places = places if is_coo else places.sorted()
    coalesced = is_coo and order == "sorted"
    entry = SparseEntry(
        layout, size, dtype or draw.dtype, len(places.rows), index_dtype, 0, 0, coalesced
    )
    return Pattern(
        f"{kind}, {order}", entry, lambda device: Places(*(x.to(device) for x in places))
    )


def filled(draw: Draw, name: str, where: Pattern, kind: Values) -> Assembled:
    """The case's layout is that of the values, and if it is a simple one of the indices too."""
    # A sparse tensor keeps no lazy flag, and expanded values could be of no kind but ones.
    layout = "stepped" if draw.layout in ("lazy", "expanded") else draw.layout
    is_simple = layout in ("transposed", "sliced", "stepped", "offset")
    index_layout = layout if is_simple and draw.extended else "contiguous"
    value_layout = (
        layout if draw.extended and (layout != "far" or name != "other") else "contiguous"
    )
    return matrices.matrix(name, where, kind, index_layout=index_layout, value_layout=value_layout)


def matrix(
    draw: Draw,
    name: str,
    size: Shape,
    kinds: Sequence[Values] = VALUES,
    *,
    repeated: Sequence[Values] = (values.small_integers,),
    dtype: torch.dtype | None = None,
    patterns: Sequence[str] = PATTERNS,
) -> Assembled:
    """Where entries share a place, their values are of one of the kinds in `repeated`."""
    where = pattern(draw, name, size, dtype=dtype, patterns=patterns)
    kinds = repeated if where.name.endswith("repeated") else kinds
    return filled(draw, name, where, draw.choice(f"{name} values", kinds))


def transversal(short: Tensor, longer: int) -> Tensor:
    """A line of the longer side for each of the shorter, and seldom the one of the same number."""
    return (longer // 3 - short) % max(longer, 1)


@lru_cache(maxsize=256)
def _places(
    name: str, size: Shape, kind: str, length: int, order: str, symmetric: bool, full_rank: bool
) -> Places:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {size} {length}".encode()))
    keys = _keys(size, kind, length, generator) if min(size) else torch.arange(0)
    width = max(size[1], 1)
    if symmetric:
        keys = torch.cat(
            (keys, keys % width * width + keys // width, torch.arange(size[0]) * (width + 1))
        )
    if full_rank:
        short = torch.arange(min(size))
        rows, columns = (transversal(short, max(size)), short)[:: 1 if size[0] >= size[1] else -1]
        keys = torch.cat((keys, rows * width + columns))
    keys = keys.unique()
    if order == "repeated":  # More of one place than a thread adds up alone, and a few of others.
        mirrored = keys // width + keys % width
        keys = keys.repeat_interleave(1 + mirrored % 3 + 40 * (mirrored == mirrored[:1].sum()))
    if order != "sorted":
        keys = keys[torch.randperm(len(keys), generator=generator)]
    return Places(keys // width, keys % width)


def _keys(size: Shape, kind: str, length: int, generator: torch.Generator) -> Tensor:
    """Places as `row * columns + column`."""
    (rows, columns), count = size, min(size[0] * length, _MOST_ENTRIES) * (kind != "none")
    row, column = (torch.randint(each, (count,), generator=generator) for each in size)
    if kind == "band":
        row, turn = torch.arange(count) % rows, torch.arange(count) // rows
        column = (row + turn - count // rows // 2).clamp(0, columns - 1)
    elif kind == "empty rows":  # At both ends, and between.
        row = rows // 3 + row // 6 * 2
    elif kind == "power law":
        row = (rows * torch.rand(count, generator=generator) ** 4).long()
    whole = {
        "huge row": rows // 2 * columns + torch.arange(columns),
        "huge column": torch.arange(rows) * columns + columns // 2,
    }
    return torch.cat((row * columns + column, whole.get(kind, row[:0])))


def typical(draw: Draw, name: str, rows: int, columns: int, length: int = 8) -> Assembled:
    """Even rows in CSR, for the built-in workload."""
    entry = SparseEntry(torch.sparse_csr, (rows, columns), draw.dtype, rows * length).fitted()
    return matrices.matrix(name, matrices.like(entry))


def listed(
    draw: Draw,
    name: str,
    layout: str,
    *indices: Sequence[int],
    entries: Sequence[float] = (4, 1, 4, 4),
) -> Assembled:
    """A matrix of shape [3, 3] with these very indices and entries."""
    entry = SparseEntry(LAYOUTS[layout], (3, 3), draw.dtype, len(entries))
    shapes = [(2, len(entries))] if layout == "coo" else [(len(each),) for each in indices]
    labels = ("pointers", "indices")[-len(indices) :]
    parts = [
        draw.tensor(f"{name}.{label}", size, torch.int64, values.listed(*each), layout="contiguous")
        for label, size, each in zip(labels, shapes, indices, strict=True)
    ]
    stored = values.listed(*entries)
    last = draw.tensor(f"{name}.values", (len(entries),), values=stored, layout="contiguous")
    return matrices.assembled(entry, *parts, last)


def valid(draw: Draw, name: str) -> Assembled:
    return listed(draw, name, "csr", (0, 1, 3, 4), (0, 0, 1, 2))


def bad_matrices(name: str, using: Callable[[Draw, Assembled], Arguments]) -> dict[str, Invalid]:
    """Calls whose argument `name`, of shape [3, 3], has a pointer or an index out of range."""
    broken: dict[str, tuple[str, *tuple[Sequence[int], ...]]] = {
        "column too large": ("csr", (0, 1, 3, 4), (0, 0, 1, 3)),
        "negative row": ("coo", (0, 1, -1, 2, 0, 0, 1, 2)),
        "pointer too large": ("csr", (0, 1, 2**40, 4), (0, 0, 1, 2)),
        "falling pointers": ("csc", (0, 3, 1, 4), (0, 0, 1, 2)),
    }

    def case(layout: str, *indices: Sequence[int]) -> Invalid:
        return Invalid(
            lambda draw: using(draw, listed(draw, name, layout, *indices)),
            (IndexError, RuntimeError),
            names=name,
        )

    return {f"{label} in {name}": case(*parts) for label, parts in broken.items()}
