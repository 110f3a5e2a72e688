"""The workload format: a call's shapes, strides and dtypes as one line of JSON.

`docs/tuning.md` describes it. Everything here is parsed as data, and none of it is evaluated.
"""

from __future__ import annotations

import difflib
import json
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tuned_kernels.runtime import dtypes, layout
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


class AnyDevice:
    """A `device=` argument. It stands for the device on which the workload is tuned."""


@dataclass(frozen=True)
class Entry:
    """`count` calls of `op`. `module` says whose op it is, where the name alone would not."""

    op: str
    args: Mapping[str, Any]
    count: int = 1
    module: str | None = None
    origin: str = field(default="", compare=False)

    def to_json(self) -> dict[str, Any]:
        module = {"module": self.module} if self.module else {}
        args = {name: encode(value) for name, value in self.args.items()}
        return {"op": self.op, **module, "args": args, "count": self.count}

    @classmethod
    def from_json(cls, record: object, origin: str = "") -> Entry:
        """Raises ValueError, naming the field, unless the record is a whole entry."""
        if not isinstance(record, dict):
            raise ValueError('a line must be an object, such as {"op": "relu", "args": {...}}')
        if record.get("version", VERSION) != VERSION:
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


def encode(value: object) -> Any:
    """An argument as JSON. Raises ValueError for one that a workload cannot hold."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = TensorEntry.of(value)
    match value:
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
        case {"device": "any"} if len(value) == 1:
            return AnyDevice()
        case {"ellipsis": True} if len(value) == 1:
            return ...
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
    strides = layout.dense_strides(shape)
    if record.get("strides") is not None:
        strides = _sizes(record["strides"], '"strides"')
    if len(strides) != len(shape):
        raise ValueError(f'"strides" {list(strides)} do not match "shape" {list(shape)}')
    if math.prod(shape) >= 2**62:
        raise ValueError(f'"shape" {list(shape)} has too many elements for a tensor')
    lazy, on_host = (record.get(name, False) for name in ("lazy", "on_host"))
    if not (isinstance(lazy, bool) and isinstance(on_host, bool)):
        raise ValueError('"lazy" and "on_host" must be true or false')
    offset = _whole(record.get("offset", 0), '"offset"')
    return TensorEntry(shape, _dtype(record["dtype"]), strides, offset, lazy, on_host)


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
    if not isinstance(number := decode(value), int | float):
        raise ValueError(f'"complex" takes two numbers, not {json.dumps(value)}')
    return number


def _dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or (dtype := dtypes.parse(name)) is None:
        raise ValueError(f'{json.dumps(name)} is not a dtype. Write one such as "float16".')
    return dtype
