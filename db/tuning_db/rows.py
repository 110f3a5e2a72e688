"""What the database holds."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, TypeAlias

Setting: TypeAlias = bool | int | float | str | None
Config: TypeAlias = Mapping[str, Setting]


@dataclass(frozen=True)
class Gpu:
    """A model of GPU. Rows are kept per `name`, and lent only within one `arch`."""

    name: str
    arch: str
    multiprocessors: int


@dataclass(frozen=True)
class Key:
    """A class of calls that share one winner.

    `kin` names the kernel template, its version and the element sizes: sibling ops agree on it.
    `traits` and `sizes` are canonical JSON objects, so a new family needs no new columns.
    """

    op: str
    dtypes: str
    kin: str
    traits: str
    sizes: str

    def octaves(self) -> Mapping[str, float]:
        """The base-2 logarithm of each size."""
        return _octaves(self.sizes)

    def magnitude(self) -> int:
        """One number that is close for keys of close sizes, for an index to order them by."""
        return round(sum(self.octaves().values()))

    def distance(self, other: Key) -> float:
        """How many doublings and halvings lead from these sizes to the other's."""
        mine, theirs = self.octaves(), other.octaves()
        if mine.keys() != theirs.keys():
            return math.inf
        return sum(abs(mine[name] - theirs[name]) for name in mine)


@lru_cache(maxsize=4096)
def _octaves(sizes: str) -> Mapping[str, float]:
    return {name: math.log2(size) for name, size in json.loads(sizes).items()}


@dataclass(frozen=True)
class Row:
    """The winner for one key on one GPU. `call` is the workload entry that it was tuned on.

    A row that `lends` may serve neighbouring keys as well. A time is None if it could not be taken.
    """

    gpu: Gpu
    key: Key
    variant: str
    config: Config
    lends: bool
    source_hash: str
    toolchain: str
    time_us: float
    default_us: float | None
    torch_us: float | None
    roof_us: float | None
    call: Mapping[str, Any]
    tuned_at: str

    def identity(self) -> tuple[str, ...]:
        """A database holds one row for each of these."""
        return self.gpu.name, *vars(self.key).values()

    def flat(self) -> dict[str, Any]:
        """The row as one JSON object, as `db show --json` prints it."""
        record = dict(vars(self))
        gpu, key = dict(vars(record.pop("gpu"))), dict(vars(record.pop("key")))
        key.update(traits=json.loads(self.key.traits), sizes=json.loads(self.key.sizes))
        return {"gpu": gpu.pop("name"), **gpu, **key, **record}

    @classmethod
    def from_flat(cls, record: Mapping[str, Any]) -> Row:
        """The inverse of `flat`. Raises ValueError, naming the field, unless it is a whole row."""
        for name, kinds in _FIELD_TYPES.items():
            if name not in record:
                raise ValueError(f"{name!r} is missing")
            value = record[name]
            is_bad_integer = isinstance(value, int) and (isinstance(value, bool) or value >> 63)
            is_bad_text = isinstance(value, str) and _SURROGATE.search(value)
            if (
                not isinstance(value, kinds)
                or is_bad_text
                or (is_bad_integer and kinds is not bool)
            ):
                raise ValueError(f"{name!r} cannot be {value!r}")
        if not all(type(size) is int and size > 0 for size in record["sizes"].values()):
            raise ValueError(f"'sizes' must be positive integers, not {record['sizes']!r}")
        if not all(isinstance(value, Setting) for value in record["config"].values()):
            raise ValueError(f"'config' must hold plain values, not {record['config']!r}")
        times = {name: record[name] and float(record[name]) for name in _TIMES}
        for name, time in times.items():
            if time is not None and not 0 < time < math.inf:
                raise ValueError(f"{name!r} must be a positive time, not {time!r}")
        record = {**record, **times, "tuned_at": _parse_time(record["tuned_at"])}
        traits, sizes = canonical_json(record["traits"]), canonical_json(record["sizes"])
        return cls(
            Gpu(record["gpu"], record["arch"], record["multiprocessors"]),
            Key(record["op"], record["dtypes"], record["kin"], traits, sizes),
            *(record[field.name] for field in fields(cls)[2:]),
        )


_TIMES = ("time_us", "default_us", "torch_us", "roof_us")
_FIELD_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("gpu", "arch", "op", "dtypes", "kin", "variant"), str),
    **dict.fromkeys(("source_hash", "toolchain", "tuned_at"), str),
    **dict.fromkeys(("traits", "sizes", "config", "call"), dict),
    **dict.fromkeys(_TIMES, (int, float, type(None))),
    "time_us": (int, float),
    "multiprocessors": int,
    "lends": bool,
}
# JSON can spell half of a UTF-16 pair, which SQLite cannot store.
_SURROGATE = re.compile("[\ud800-\udfff]")


def _parse_time(text: str) -> str:
    with suppress(ValueError, OverflowError):
        if (time := datetime.fromisoformat(text.strip().upper())).tzinfo:
            return _timestamp(time)
    raise ValueError(
        f"'tuned_at' must be an ISO 8601 time with its zone, such as {now()!r}, not {text!r}"
    )


def _timestamp(time: datetime) -> str:
    """One fixed form, so that the order of the texts is the order of the times."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def now(ahead: timedelta = timedelta()) -> str:
    return _timestamp(datetime.now(UTC) + ahead)


def canonical_json(value: object) -> str:
    """JSON that is the same text whenever the values are equal."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
