"""`make generate`: writes the package's exports, and the manual's tables and chart.

A page asks for a table by a pair of comments, and what stands between them is replaced:

    <!-- generated: operations, scan -->
    <!-- end -->

The first word names a function of `fact_tables.py` or `speed_tables.py`. Any others are
its arguments.
"""

from __future__ import annotations

import re
from pathlib import Path

from conformance.spec import own_specs
from tools import exports, fact_tables, speed_chart, speed_tables
from tuned_kernels.runtime.registry import OPERATIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

_REQUEST = re.compile(r"^(<!-- generated: (.+?) -->\n).*?^(?=<!-- end -->$)", re.M | re.S)
_TABLES = {**fact_tables.TABLES, "speed": speed_tables.table}


def filled(text: str) -> str:
    def fill(found: re.Match[str]) -> str:
        name, *arguments = found[2].split(", ", 2)
        return f"{found[1]}\n{_TABLES[name](*arguments)}\n"

    return _REQUEST.sub(fill, text)


def outdated() -> dict[Path, str]:
    """The files that differ from what they should be, each with its right text."""
    wanted = exports.files()  # First, as it imports any op that is not yet exported.
    if unspecified := sorted(OPERATIONS.keys() - own_specs().keys()):
        raise SystemExit(f"Write a spec under conformance/specs/ for {', '.join(unspecified)}.")
    wanted |= {page: filled(page.read_text(encoding="utf-8")) for page in PAGES}
    return {path: text for path, text in wanted.items() if path.read_text(encoding="utf-8") != text}


if __name__ == "__main__":
    for path, text in outdated().items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path.relative_to(ROOT)}")
    if not speed_chart.is_current():
        speed_chart.write()
