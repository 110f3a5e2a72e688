"""Tables in the terminal. Users' text is never read as markup, nor as a control sequence."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuning_db.text import printable


def shown(message: object) -> str:
    """A message of one or more lines, with any control character in it written as text."""
    return printable(str(message), keep="\n\t")


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes through here, those in a table's cells too."""
        return super().render_str(shown(text), **options)


def console() -> Console:
    # In a pipe or a log, a table is as wide as it needs to be.
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else 250
    return _Console(markup=False, highlight=False, emoji=False, width=width)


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
