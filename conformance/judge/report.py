"""Results as a table and as a page. Names and messages are users' text, and stay text in both."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from conformance import terminal
from conformance.judge.results import VERDICTS, Result
from tuning_db import files
from tuning_db.text import brief

_GENERATOR = b'<meta name="generator" content="python -m conformance judge">'
PAGE = files.Kind("a page of the judge's", lambda head: _GENERATOR in head[:1000])


def counts(results: Sequence[Result]) -> dict[str, int]:
    counted = Counter(each.verdict for each in results)
    return {verdict: counted[verdict] for verdict in reversed(VERDICTS)}


def remarks(result: Result) -> list[str]:
    """All that a result says besides its findings, as sentences."""
    found = list(result.notes)
    if result.reduced:
        sizes = ", ".join(f"{name} {own} to {new}" for name, (own, new) in result.reduced.items())
        found.append(f"It was judged at reduced sizes: {sizes}.")
    if result.needs_tf32:
        found.append("It needs the allowance for TF32.")
    if result.under_roof:
        found.append("Its time is under the memory roof, so do not trust its speed-up.")
    return found


def figures(result: Result) -> list[str]:
    """The share in its own kernels, and its speed-ups over eager and over `torch.compile`."""
    ratios = (result.speedup, result.speedup_over_compile)
    flag = " (under the roof)" if result.under_roof else ""
    share = "-" if result.own_share is None else f"{result.own_share:.0%}"
    return [share, *("-" if each is None else f"{each:.2f}×{flag}" for each in ratios)]


def print_table(results: Sequence[Result]) -> None:
    """A single result is printed in full."""
    console = terminal.console()
    headings = ("own kernels", "over eager", "over compile")
    columns = [n for n in range(3) if any(figures(each)[n] != "-" for each in results)]
    numbers = [headings[n] for n in columns]
    table = terminal.table(
        "solution", "verdict", numbers=numbers, then=["why"] * (len(results) > 1)
    )
    for each in results:
        why = brief(each.worst.headline if each.worst else " ".join(remarks(each)), 140)
        cells = [figures(each)[n] for n in columns] + [why] * (len(results) > 1)
        table.add_row(brief(each.solution), each.verdict, *cells)
    console.print(table)
    if len(results) > 1:
        console.print(", ".join(f"{n} {verdict}" for verdict, n in counts(results).items() if n))
        return
    (only,) = results
    for finding in only.findings:
        details = textwrap.indent(finding.message.partition("\n")[2], "  ")
        console.print(f"{finding.verdict}: {finding.headline}\n{details}".strip(), soft_wrap=True)
    for remark in remarks(only):
        console.print(remark, soft_wrap=True)
    console.print(f"It passed {only.passed} cases and refused {only.refused}, on {only.device}.")


def write_page(path: Path, results: Sequence[Result]) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=terminal.shown
    )
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        results=sorted(results, key=lambda each: VERDICTS.index(each.verdict)),
        counts=counts(results),
        devices=sorted({each.device for each in results}),
        figures=figures,
        remarks=remarks,
    )
    files.write(path, page.encode(), PAGE)
