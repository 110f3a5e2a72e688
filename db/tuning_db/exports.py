"""Rows as text: a header line, and then one JSON object for each row, in a fixed order."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from tuning_db.rows import Row
from tuning_db.schema import DatabaseError

_FORMAT, VERSION = "tuned-kernels export", 1


def dumps(rows: Iterable[Row]) -> str:
    """The same rows give the same text, and a changed row changes one line."""
    records = [row.flat() for row in sorted(rows, key=Row.identity)]
    lines = map(_line, [{"format": _FORMAT, "version": VERSION}, *records])
    return "".join(lines)


def _line(record: dict[str, object]) -> str:
    ordered = {
        name: json.loads(json.dumps(value, sort_keys=True)) for name, value in record.items()
    }
    return json.dumps(ordered) + "\n"


def read(path: Path) -> list[Row]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise DatabaseError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeError:
        text = ""
    if text.lstrip().startswith("["):
        return _read_list(path, text)
    lines = [(n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    _check_header(path, lines[0][1] if lines else "")
    rows = []
    for number, line in lines[1:]:
        try:
            rows.append(Row.from_flat(json.loads(line)))
        except (ValueError, TypeError, RecursionError) as error:
            raise DatabaseError(f"{path} is damaged at line {number}: {error}") from error
    return rows


def _read_list(path: Path, text: str) -> list[Row]:
    """What `--json` prints."""
    try:
        return list(map(Row.from_flat, json.loads(text)))
    except (ValueError, TypeError, RecursionError) as error:
        raise DatabaseError(f"{path} is damaged or is not a list of rows: {error}") from error


def _check_header(path: Path, line: str) -> None:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise DatabaseError(f"{path} is neither a tuning database nor an export of one")
    if header.get("version") != VERSION:
        raise DatabaseError(
            f"{path} has format version {header.get('version')!r}, and this release reads up to "
            f"{VERSION}: upgrade tuned-kernels"
        )
