"""Choosing a configuration from the tuning database."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from tuned_kernels.runtime import log
from tuned_kernels.runtime.variant import Choice, Source
from tuning_db.lookup import lookups
from tuning_db.rows import Gpu, Key, Row
from tuning_db.text import printable

# Beyond this many doublings of its sizes, a winner is a worse guess than the default rule.
MAX_DISTANCE = 4
# A user's rows were tuned on calls like the user's own, and shipped ones were not. From further
# away, those lost more on ordinary calls than they gained.
_MAX_SHIPPED_DISTANCE = 1
# Where the vendor variant is the default, a kernel that won at other sizes is trusted only if it
# led PyTorch by this much, within so many doublings. A ragged size can cost it a fifth.
_SURE_LEAD, _SURE_DISTANCE = 1.2, 1


class Dispatchable(Protocol):
    """A call, as dispatch sees it."""

    @property
    def key(self) -> Key: ...

    @property
    def prefers_vendor(self) -> bool: ...

    def default(self) -> Choice: ...

    def accepts(self, choice: Choice) -> bool: ...

    def excess(self, choice: Choice) -> str | None: ...

    def is_current(self, op: str, variant: str, source_hash: str) -> bool: ...


def choose(call: Dispatchable, gpu: Gpu) -> Choice:
    """The best stored winner that is current, takes the call and fits the card, or the default."""
    return chosen_row(call, gpu)[0]


def chosen_row(call: Dispatchable, gpu: Gpu) -> tuple[Choice, Row | None]:
    """`choose`, with any row that the choice came from."""
    passed_over: Counter[str] = Counter()
    usable = _usable(call, gpu, passed_over)
    if call.prefers_vendor:
        usable = _sure_to_win(usable, call.key, gpu, passed_over)
    choice, row = next(usable, None) or (call.default(), None)
    if log.dispatch.isEnabledFor(logging.DEBUG):
        key, reasons = call.key, ", ".join(f"{n} {why}" for why, n in passed_over.items())
        line = f"{key.op}({key.dtypes}) {key.traits} {key.sizes} on {gpu.name}: {choice}"
        line += f". Rows passed over: {reasons}" if reasons else ""
        log.dispatch.debug("%s", printable(line))
    return choice, row


def stored_choices(call: Dispatchable, gpu: Gpu) -> Iterator[Choice]:
    """Every usable winner, best first."""
    return (choice for choice, _ in _usable(call, gpu, Counter()))


def _usable(
    call: Dispatchable, gpu: Gpu, passed_over: Counter[str]
) -> Iterator[tuple[Choice, Row]]:
    for source, row in _rows(call.key, gpu):
        choice = Choice(row.variant, dict(row.config), source)
        if not call.is_current(row.key.op, row.variant, row.source_hash):
            passed_over["tuned on other source"] += 1
        elif not call.accepts(choice):
            passed_over["not legal for this call"] += 1
        elif call.excess(choice):
            passed_over["beyond this card's limits"] += 1
        else:
            yield choice, row


def _sure_to_win(
    usable: Iterator[tuple[Choice, Row]], key: Key, gpu: Gpu, passed_over: Counter[str]
) -> Iterator[tuple[Choice, Row]]:
    """The user's own winner for the key has raced the vendor variant on the user's own call."""
    for choice, row in usable:
        has_led = bool(row.torch_us and row.torch_us >= _SURE_LEAD * row.time_us)
        is_near = key.distance(row.key) <= _SURE_DISTANCE
        if (has_led and is_near) or row in lookups()[0].exact(gpu, key):
            yield choice, row
        else:
            passed_over["not known to beat the vendor variant here"] += 1


def _rows(key: Key, gpu: Gpu) -> Iterator[tuple[Source, Row]]:
    sources = list(zip(lookups(), (MAX_DISTANCE, _MAX_SHIPPED_DISTANCE), strict=True))
    for lookup, _ in sources:
        for row in lookup.exact(gpu, key):
            yield "tuned", row
    own = [(row, reach) for lookup, reach in sources for row in lookup.near(gpu, key)]
    for row in _closest_first(key, own):
        yield "nearest", row
    theirs = [
        (row, reach)
        for lookup, reach in sources
        for other in lookup.others_like(gpu)
        for row in (*lookup.exact(other, key), *lookup.near(other, key))
    ]
    for row in _closest_first(key, theirs):
        yield "borrowed", row


def _closest_first(key: Key, rows: list[tuple[Row, int]]) -> list[Row]:
    """Each row comes with the most doublings over which it may be lent."""

    def remoteness(row: Row) -> tuple[float, bool, bool]:
        return key.distance(row.key), row.key.op != key.op, row.key.dtypes != key.dtypes

    near = (row for row, reach in rows if key.distance(row.key) <= reach)
    return sorted((row for row in near if row.lends or row.key == key), key=remoteness)
