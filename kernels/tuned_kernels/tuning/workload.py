"""The workload format: a call's shapes, strides and dtypes as one line of JSON.

`docs/reference/formats.md` describes it. It is parsed as data, and never evaluated.
"""

from __future__ import annotations

import difflib
import json
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from tuned_kernels.runtime import dtypes, layout, sparsity
from tuned_kernels.runtime.operands import WIDEST_ACCESS

VERSION = 1


@dataclass(frozen=True)
class TensorEntry:
    """A tensor without its data. `lazy` is a conjugated or negated view."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int = 0
    lazy: bool = False
    on_host: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorEntry:
        """Of the offset, only what decides the alignment is kept."""
        size = tensor.dtype.itemsize
        start = tensor.storage_offset() * size if tensor.is_meta else tensor.data_ptr()
        return cls(
            tuple(tensor.shape),
            tensor.dtype,
            tensor.stride(),
            start % WIDEST_ACCESS // size,
            tensor.is_conj() or tensor.is_neg(),
            tensor.is_cpu and not tensor.ndim,
        )


@dataclass(frozen=True)
class SparseEntry:
    """A sparse matrix without its indices or values. Only COO is ever `coalesced`."""

    layout: torch.layout
    shape: tuple[int, ...]
    dtype: torch.dtype
    entries: int
    index_dtype: torch.dtype = torch.int64
    longest_row: int = 0
    longest_column: int = 0
    coalesced: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> SparseEntry:
        """It waits for the GPU. While a graph is being captured, rows count as even."""
        *indices, values = sparsity.parts(tensor)
        if tensor.ndim != 2 or values.ndim != 1:
            raise ValueError("a workload cannot hold a sparse tensor that is not a matrix")
        longest = [0, 0]
        if len(values) and not (values.is_cuda and torch.cuda.is_current_stream_capturing()):
            if tensor.layout == torch.sparse_coo:
                lengths = [each.unique(return_counts=True)[1] for each in indices[0]]
            else:
                lengths = [indices[0].diff(), indices[1].unique(return_counts=True)[1]]
            longest = [int(each.max()) for each in lengths]
        rows, columns = longest[::-1] if tensor.layout == torch.sparse_csc else longest
        sizes = tuple(tensor.shape), tensor.dtype, len(values), indices[0].dtype, rows, columns
        return cls(tensor.layout, *sizes, tensor.is_sparse and tensor.is_coalesced()).fitted()

    def fitted(self) -> SparseEntry:
        """With the longest row and column no shorter than the mean, nor longer than the whole."""
        row, column = (
            min(max(longest, layout.ceil_div(self.entries, max(count, 1))), self.entries)
            for longest, count in zip(
                (self.longest_row, self.longest_column), self.shape, strict=True
            )
        )
        return replace(self, longest_row=row, longest_column=column)


class AnyDevice:
    """A `device=` argument. It stands for the device on which the workload is tuned."""


@dataclass(frozen=True)
class Entry:
    """`count` calls of `op`. `module` says whose op it is, where the name alone would not."""

    op: str
    args: Mapping[str, Any]
    count: int = 1
    module: str | None = None
    origin: str = ""

    def __eq__(self, other: object) -> bool:
        """By their records, so that an entry with a device or a NaN equals its own copy."""
        return isinstance(other, Entry) and self.to_json() == other.to_json()

    def to_json(self) -> dict[str, Any]:
        module = {"module": self.module} if self.module else {}
        args = {name: encode(value) for name, value in self.args.items()}
        return {"op": self.op, **module, "args": args, "count": self.count}

    @classmethod
    def from_json(cls, record: object, origin: str = "") -> Entry:
        """Raises ValueError, naming the field, unless the record is a whole entry."""
        if not isinstance(record, dict):
            raise ValueError('a call must be an object, such as {"op": "relu", "args": {...}}')
        if _whole(record.get("version", VERSION), '"version"', least=1) != VERSION:
            raise ValueError(f"format version {record['version']!r} needs a newer tuned-kernels")
        _check_fields(record, ("op", "args"), ("count", "module", "version"))
        op, args, count = record["op"], record["args"], record.get("count", 1)
        if not isinstance(op, str) or not isinstance(record.get("module", ""), str):
            raise ValueError('"op" and "module" must be strings')
        if not isinstance(args, dict):
            raise ValueError('"args" must be an object that gives each argument by name')
        decoded = {}
        for name, value in args.items():
            try:
                decoded[name] = decode(value)
            except ValueError as error:
                raise ValueError(f"argument {name!r}: {error}") from None
        op = op.strip().removeprefix("kernels.").removeprefix("torch.")
        return cls(op, decoded, _whole(count, '"count"', least=1), record.get("module"), origin)


def file_text(entries: Iterable[Entry]) -> str:
    return "".join(json.dumps(entry.to_json()) + "\n" for entry in entries)


def encode(value: object) -> Any:
    """An argument as JSON. Raises ValueError for one that a workload cannot hold."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = TensorEntry.of(value)
    elif isinstance(value, torch.Tensor) and sparsity.is_sparse(value):
        value = SparseEntry.of(value)
    match value:
        case SparseEntry():
            return _encode_sparse(value)
        case TensorEntry():
            return _encode_tensor(value)
        case None | bool() | str():
            return value
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        case numbers.Complex():
            return {"complex": [encode(value.real), encode(value.imag)]}
        case tuple():
            return list(map(encode, value))
        case list():
            return {"list": list(map(encode, value))}
        case slice():
            return {"slice": list(map(encode, (value.start, value.stop, value.step)))}
        case torch.dtype():
            return {"dtype": dtypes.name(value)}
        case torch.memory_format():
            return {"memory_format": str(value).removeprefix("torch.")}
        case torch.device() | AnyDevice():
            return {"device": "any"}
        case _ if value is ...:
            return {"ellipsis": True}
    raise ValueError(f"a workload cannot hold a {type(value).__name__}")


def decode(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(decode, value))
        case {"float": "inf" | "-inf" | "nan" as text} if len(value) == 1:
            return float(text)
        case {"complex": [real, imaginary]} if len(value) == 1:
            return complex(_real(real), _real(imaginary))
        case {"list": list() as items} if len(value) == 1:
            return list(map(decode, items))
        case {"slice": [int() | None, int() | None, int() | None] as parts} if len(value) == 1:
            return slice(*parts)
        case {"dtype": name} if len(value) == 1:
            return _dtype(name)
        case {"memory_format": name} if len(value) == 1:
            return _memory_format(name)
        case {"device": "any"} if len(value) == 1:
            return AnyDevice()
        case {"ellipsis": True} if len(value) == 1:
            return ...
        case {"sparse": _}:
            return _decode_sparse(value)
        case dict():
            return _decode_tensor(value)
    return value


def _encode_tensor(tensor: TensorEntry) -> dict[str, Any]:
    record: dict[str, Any] = {"shape": list(tensor.shape), "dtype": dtypes.name(tensor.dtype)}
    if tensor.strides != layout.dense_strides(tensor.shape):
        record["strides"] = list(tensor.strides)
    optional = {"offset": tensor.offset, "lazy": tensor.lazy, "on_host": tensor.on_host}
    return record | {name: value for name, value in optional.items() if value}


def _decode_tensor(record: dict[str, Any]) -> TensorEntry:
    _check_fields(record, ("shape", "dtype"), ("strides", "offset", "lazy", "on_host"))
    shape = _sizes(record["shape"], '"shape"')
    # Bits are counted first, as the product of very many sizes takes quadratic time.
    if sum(size.bit_length() - 1 for size in shape if size) > 62 or math.prod(shape) >= 2**62:
        raise ValueError(f'"shape" {list(shape)} has too many elements for a tensor')
    strides = layout.dense_strides(shape)
    if record.get("strides") is not None:
        strides = _sizes(record["strides"], '"strides"')
    if len(strides) != len(shape):
        raise ValueError(f'"strides" {list(strides)} do not match "shape" {list(shape)}')
    lazy, on_host = (record.get(name, False) for name in ("lazy", "on_host"))
    if not (isinstance(lazy, bool) and isinstance(on_host, bool)):
        raise ValueError('"lazy" and "on_host" must be true or false')
    offset = _whole(record.get("offset", 0), '"offset"')
    return TensorEntry(shape, _dtype(record["dtype"]), strides, offset, lazy, on_host)


def _encode_sparse(matrix: SparseEntry) -> dict[str, Any]:
    return {
        "sparse": sparsity.layout_name(matrix.layout),
        "shape": list(matrix.shape),
        "dtype": dtypes.name(matrix.dtype),
        "entries": matrix.entries,
        "index_dtype": dtypes.name(matrix.index_dtype),
        "longest_row": matrix.longest_row,
        "longest_column": matrix.longest_column,
        **({"coalesced": True} if matrix.coalesced else {}),
    }


def _decode_sparse(record: dict[str, Any]) -> SparseEntry:
    lengths = ("longest_row", "longest_column")
    _check_fields(
        record, ("sparse", "shape", "dtype", "entries"), ("index_dtype", *lengths, "coalesced")
    )
    if (kind := sparsity.LAYOUTS.get(str(record["sparse"]).lower())) is None:
        raise ValueError(
            f'"sparse" must be "coo", "csr" or "csc", not {json.dumps(record["sparse"])}'
        )
    shape, entries = _sizes(record["shape"], '"shape"'), _whole(record["entries"], '"entries"')
    if len(shape) != 2 or math.prod(shape) >= 2**63 or (entries and 0 in shape):
        raise ValueError(f'"shape" {list(shape)} is not that of a matrix with {entries} entries')
    is_coo, index_dtype = kind == torch.sparse_coo, _dtype(record.get("index_dtype", "int64"))
    if index_dtype not in sparsity.INDEX_DTYPES[is_coo:]:
        raise ValueError('"index_dtype" must be int64, or for CSR and CSC int32')
    if not isinstance(coalesced := record.get("coalesced", False), bool):
        raise ValueError('"coalesced" must be true or false')
    row, column = (_whole(record.get(name, 0), f'"{name}"') for name in lengths)
    dtype = _dtype(record["dtype"])
    return SparseEntry(
        kind, shape, dtype, entries, index_dtype, row, column, coalesced and is_coo
    ).fitted()


def _check_fields(
    record: Mapping[str, Any], required: Collection[str], optional: Collection[str]
) -> None:
    known = [*required, *optional]
    for name in record:
        if name not in known:
            nearest = difflib.get_close_matches(name.lower(), known, 1)
            hint = f'Did you mean "{nearest[0]}"?' if nearest else f"Use {', '.join(known)}."
            raise ValueError(f"there is no field {json.dumps(name)}. {hint}")
    for name in required:
        if name not in record:
            raise ValueError(f'"{name}" is missing')


def _sizes(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list):
        raise ValueError(f"{what} must be a list of integers, not {json.dumps(value)}")
    return tuple(_whole(size, f"each of {what}") for size in value)


def _whole(value: object, what: str, least: int = 0) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # 1e6 is how people write a million.
    if type(value) is not int or not least <= value < 2**62:
        raise ValueError(f"{what} must be an integer from {least} up, not {json.dumps(value)}")
    return value


def _real(value: object) -> float:
    if isinstance(number := decode(value), int | float):
        with suppress(OverflowError):
            return float(number)
    raise ValueError(f'"complex" takes two numbers, not {json.dumps(value)}')


def _dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or (dtype := dtypes.parse(name)) is None:
        raise ValueError(f'{json.dumps(name)} is not a dtype. Write one such as "float16".')
    return dtype


def _memory_format(name: object) -> torch.memory_format:
    found = vars(torch).get(str(name).removeprefix("torch."))
    if not isinstance(found, torch.memory_format):
        raise ValueError(
            f'{json.dumps(name)} is no memory format. Write one such as "channels_last".'
        )
    return found
