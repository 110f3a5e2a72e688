"""The table of kernel × dtype that ends a run, from the records that its tests leave."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import pytest

_ABBREVIATIONS = (("bfloat", "bf"), ("float8_", ""), ("float", "f"), ("uint", "u"), ("int", "i"))
_ORDER = (
    *("float16", "bfloat16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32"),
    *("int64", "complex64", "complex128"),
)


@dataclass
class _Row:
    checked: Counter[str] = field(default_factory=Counter)
    failed: set[str] = field(default_factory=set)
    variants: set[str] = field(default_factory=set)
    unrunnable: set[str] = field(default_factory=set)
    lacking: set[str] = field(default_factory=set)
    declined: int = 0

    def cell(self, dtype: str) -> str:
        return "FAIL" if dtype in self.failed else str(self.checked[dtype] or "-")


class Summary:
    """Silent in a run that has no conformance tests."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = defaultdict(_Row)
        self._back_ends: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, text in report.user_properties if report.when == "call" else ():
            if name == "tuned-kernels":
                record = json.loads(str(text))
                row = self._rows[record["kernel"]]
                row.checked.update(record["checked"])
                row.failed.update(filter(None, [record["failed"]]))
                row.variants.update(record["variants"])
                row.unrunnable.update(record["unrunnable"])
                row.lacking.update(record["lacking"])
                row.declined += record["declined"]
                self._back_ends.add(record["back_end"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._checked_nothing and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._rows:
            return
        terminalreporter.section("conformance: cases passed")
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for name, *counts, variants in table:
            cells = (cell.rjust(width) for cell, width in zip(counts, widths[1:], strict=False))
            terminalreporter.line("  ".join([name.ljust(widths[0]), *cells, variants]).rstrip())
        terminalreporter.line(f"back end: {', '.join(sorted(self._back_ends))}")
        if self._checked_nothing:
            terminalreporter.line("every case was declined, so nothing was checked", red=True)

    @property
    def _checked_nothing(self) -> bool:
        return bool(self._rows) and not any(
            row.checked or row.failed for row in self._rows.values()
        )

    def _table(self) -> list[list[str]]:
        seen = {dtype for row in self._rows.values() for dtype in (*row.checked, *row.failed)}
        unusual = sorted(seen - {*_ORDER, "other"})
        dtypes = [dtype for dtype in (*_ORDER, *unusual, "other") if dtype in seen]
        has_variants = any(row.variants for row in self._rows.values())
        table = [
            ["", *map(_abbreviate, dtypes), "declined", "variants run" if has_variants else ""]
        ]
        for name, row in sorted(self._rows.items()):
            variants = ", ".join(sorted(row.variants))
            if row.lacking:
                variants += f" (not on this card: {', '.join(sorted(row.lacking))})"
            if row.unrunnable:
                variants += f" (not run here: {', '.join(sorted(row.unrunnable))})"
            table.append([name, *map(row.cell, dtypes), str(row.declined), variants])
        return table


def _abbreviate(dtype: str) -> str:
    for long, short in (*_ABBREVIATIONS, ("complex", "c")):
        dtype = dtype.replace(long, short)
    return dtype
