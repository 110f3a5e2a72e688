"""Reading and validating FlashInfer Trace's definitions, workloads and solutions. Nothing runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from conformance.judge.results import BadInput
from tuning_db import json_records

Json = dict[str, Any]
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer"}
_INPUT_FIELDS: dict[str, dict[str, Any]] = {
    "random": {},
    "scalar": {"value": int | float},
    "safetensors": {"path": str, "tensor_key": str},
}


class Workload(NamedTuple):
    """The paths of its stored inputs are relative to `root`."""

    label: str
    axes: dict[str, int]
    inputs: dict[str, Json]
    root: Path


def records_in(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with the place to blame."""
    try:
        for record in json_records.records(json_records.decode(json_records.read_bytes(path))):
            if record.problem:
                raise ValueError(f"{record.where}: {record.problem}")
            yield f"{path}: {record.where}", record.value
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def only_record(path: Path) -> Any:
    found = [value for _, value in records_in(path)]
    if len(found) != 1:
        raise BadInput(f"{path}: it holds {len(found)} JSON values, and should hold one object")
    return found[0]


def definition(path: Path) -> Json:
    record, blame = only_record(path), f"{path}: it is not a FlashInfer Trace definition"
    _require(record, blame, name=str, axes=dict, inputs=dict, outputs=dict, reference=str)
    for name, axis in record["axes"].items():
        _require(axis, f"{path}: axis {name!r}", type=str)
        if axis["type"] != "var":
            _require(axis, f"{path}: axis {name!r}", value=int)
    for name, tensor in (*record["inputs"].items(), *record["outputs"].items()):
        _require(tensor, f"{path}: tensor {name!r}", dtype=str)
        shape = tensor.get("shape") or []
        if not (isinstance(shape, list) and all(str(each) in record["axes"] for each in shape)):
            raise BadInput(f"{path}: the shape of {name!r} is {shape!r}, and should list axes")
    return record


def solution(path: Path) -> Json:
    record, blame = only_record(path), f"{path}: it is not a FlashInfer Trace solution"
    _require(record, blame, definition=str, spec=dict, sources=list)
    _require(record["spec"], f"{path}: spec", language=str, entry_point=str)
    for source in record["sources"]:
        _require(source, f"{path}: sources", path=str, content=str)
        own = PurePosixPath(source["path"])
        if own.is_absolute() or ".." in own.parts or not own.parts:
            raise BadInput(f"{path}: the source {source['path']!r} is not within its own folder")
    file, _, function = (entry := record["spec"]["entry_point"]).partition("::")
    if not function or file not in (each["path"] for each in record["sources"]):
        raise BadInput(f"{path}: entry_point is {entry!r}, and should be SOURCE::FUNCTION")
    return record


def workload_files(path: Path, name: str) -> list[Path]:
    """Those beside a definition, or in the `workloads` folder of its data set."""
    folder = _root(path, "definitions") / "workloads"
    stems = {path.stem, name}
    found = [each for each in sorted(folder.rglob("*.jsonl")) if each.stem in stems]
    beside = (each for each in sorted(path.parent.glob("*.jsonl")) if _holds_workloads(each))
    return found or list(beside)


def workloads(files: Iterable[Path], of: Json) -> list[Workload]:
    """Without repeats, as a file of traces has each workload once for every solution."""
    variable = {name: int for name, axis in of["axes"].items() if axis["type"] == "var"}
    found = {}
    for path in files:
        for place, record in records_in(path):
            _require(record, place)
            if (named := record.get("definition", of["name"])) != of["name"]:
                if path.stem == of["name"]:  # Any other file may mix several definitions.
                    raise BadInput(f"{place}: definition is {named!r}, and not {path.stem!r}")
                continue
            _require(own := record.get("workload", record), place, axes=dict, inputs=dict)
            _require(own["axes"], f"{place}: axes", **variable)
            for name, given in own["inputs"].items():
                _require(given, f"{place}: input {name!r}", type=str)
                if given["type"] not in _INPUT_FIELDS:
                    kinds = ", ".join(_INPUT_FIELDS)
                    raise BadInput(f"{place}: the type of {name!r} should be one of {kinds}")
                _require(given, f"{place}: input {name!r}", **_INPUT_FIELDS[given["type"]])
            axes = {name: own["axes"][name] for name in variable}
            label = "workload " + ", ".join(f"{name}={size}" for name, size in axes.items())
            workload = Workload(label.strip(), axes, own["inputs"], _root(path, "workloads"))
            found[repr(workload)] = workload
    return list(found.values())


def _holds_workloads(path: Path) -> bool:
    with path.open("rb") as file:
        first = json_records.first_value(file.read(1 << 20))
    return isinstance(first, dict) and bool(first.keys() & {"workload", "axes"})


def _root(path: Path, folder: str) -> Path:
    parents = path.absolute().parents
    return next((each.parent for each in parents if each.name == folder), parents[0])


def _require(record: object, blame: str, /, **fields: Any) -> None:
    if not isinstance(record, dict):
        raise BadInput(f"{blame}: it should be an object, not {str(record)[:40]!r}")
    for name, kind in fields.items():
        if name not in record:
            raise BadInput(f"{blame}: {name!r} is missing")
        if not isinstance(record[name], kind):
            raise BadInput(f"{blame}: {name!r} should be {_KINDS.get(kind, 'a number')}")
