"""Tables in the terminal. Users' text is printed as it is, and never read as markup."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def console() -> Console:
    # In a pipe or a log, a table is as wide as it needs to be.
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else 250
    return Console(markup=False, highlight=False, emoji=False, width=width)


def table(*texts: str, numbers: Sequence[str] = (), then: Sequence[str] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in (*texts, *numbers, *then):
        if heading in numbers:
            made.add_column(heading, justify="right", no_wrap=True)
        else:
            made.add_column(heading, overflow="fold")
    return made


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"
