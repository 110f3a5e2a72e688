"""The database as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from conformance import terminal
from conformance.spec import own_specs
from tuned_kernels.runtime.registry import HOME
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.cli.report_trials import SearchView
from tuner.workloads import entries
from tuning_db.rows import Row, canonical_json
from tuning_db.searches import KeptSearch

_MOST_IN_CHART = 40
_TUNED_COLOUR, _DEFAULT_COLOUR = "#0b6bcb", "#8a94a0"


@dataclass(frozen=True)
class Line:
    """One row, as the page shows it. A ratio is None where one of its times is missing."""

    row: Row

    @property
    def call(self) -> str:
        return _summary(self.row)

    @property
    def winner(self) -> str:
        return Choice(self.row.variant, dict(self.row.config)).label

    @property
    def torch_us(self) -> float | None:
        """For an op that PyTorch lacks, a row of 0.1.0 holds the time of the spec's reference."""
        is_ours = self.row.call.get("module") in (None, HOME)
        spec = own_specs().get(str(self.row.call.get("op"))) if is_ours else None
        return self.row.torch_us if spec is None or spec.has_baseline else None

    @property
    def speedup(self) -> float | None:
        return self._over_ours(self.torch_us)

    @property
    def gain(self) -> float | None:
        return self._over_ours(self.row.default_us)

    @property
    def share_of_roof(self) -> float | None:
        return self._over_ours(self.row.roof_us)

    def _over_ours(self, time_us: float | None) -> float | None:
        return time_us and time_us / self.row.time_us


def render(rows: Sequence[Row], database: Path, searches: Sequence[KeptSearch] = ()) -> str:
    sections = []
    for gpu, of_gpu in groupby(sorted(rows, key=Row.identity), lambda row: row.gpu.name):
        lines = sorted(map(Line, of_gpu), key=lambda line: (line.row.key.op, -line.row.time_us))
        calls = _one_for_each_call(lines)
        sections.append(
            {
                "gpu": gpu,
                "toolchains": sorted({line.row.toolchain for line in lines}),
                "count": len(lines),
                "speedup": _geometric_mean([line.speedup for line in calls]),
                "gain": _geometric_mean([line.gain for line in calls]),
                "share_of_roof": _geometric_mean([line.share_of_roof for line in calls]),
                "chart": _chart(calls),
                "ops": [(op, list(each)) for op, each in groupby(lines, lambda x: x.row.key.op)],
            }
        )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        sections=sections,
        searches=_searches(searches, rows),
        database=database.name,
        most_in_chart=_MOST_IN_CHART,
    )


def _searches(searches: Sequence[KeptSearch], rows: Sequence[Row]) -> list[tuple[str, SearchView]]:
    """Each with its call. A row that was measured on other source is not its winner."""
    by_key, found = {(row.gpu.name, row.key): row for row in rows}, []
    for each in sorted(searches, key=lambda each: (each.gpu.name, *vars(each.key).values())):
        row = by_key.get((each.gpu.name, each.key))
        sources = {(trial.variant, trial.source_hash) for trial in each.trials}
        is_its_own = row and (row.variant, row.source_hash) in sources
        found.append((_summary(each), SearchView(each, row if is_its_own else None)))
    return found


def _summary(tuned: Row | KeptSearch) -> str:
    try:
        return entries.summary(Entry.from_json(dict(tuned.call)), tuned.key.op)
    except ValueError:
        return f"{tuned.key.op} {tuned.key.dtypes} {tuned.key.sizes}"


def _one_for_each_call(lines: Sequence[Line]) -> list[Line]:
    """Each step of an op has a row, with the whole call's time. The latest has every step tuned."""
    by_date = sorted(lines, key=lambda line: line.row.tuned_at)
    return list({canonical_json({**x.row.call, "count": 1}): x for x in by_date}.values())


def _geometric_mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None


def _chart(lines: Sequence[Line]) -> Markup | None:
    """Speed-up over PyTorch, before and after tuning, for the calls that take longest."""
    longest = sorted((line for line in lines if line.speedup), key=lambda line: -line.row.time_us)
    shown = sorted(longest[:_MOST_IN_CHART], key=lambda line: line.speedup or 0)
    if not shown:
        return None
    tuned = [line.speedup or 1 for line in shown]
    default = [after / (line.gain or 1) for line, after in zip(shown, tuned, strict=True)]
    # Text stays text: matplotlib escapes it for SVG, and is told not to read it as mathematics.
    style: Any = {
        "svg.fonttype": "none",
        "text.parse_math": False,
        "font.size": 9,
        "svg.hashsalt": "0",
    }
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(10.5, 0.9 + 0.24 * len(shown)), layout="constrained")
        axes, places = figure.subplots(), range(len(shown))
        axes.axvline(1, color="#333", linewidth=0.8)
        axes.hlines(places, default, tuned, color=_DEFAULT_COLOUR, linewidth=1)
        axes.scatter(
            default, places, color="white", edgecolor=_DEFAULT_COLOUR, label="default", zorder=2
        )
        axes.scatter(tuned, places, color=_TUNED_COLOUR, s=22, label="tuned", zorder=3)
        axes.set_yticks(places, [terminal.shown(line.call)[:80] for line in shown])
        axes.set_ylim(-0.7, len(shown) - 0.3)
        axes.set_xscale("log", base=2)
        is_narrow = max(*tuned, *default, 1) / min(*tuned, *default, 1) < 16
        axes.xaxis.set_major_locator(
            LogLocator(2, (1.0, 1.5) if is_narrow else (1.0,), numticks=10)
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:.3g}×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel("PyTorch's time ÷ ours")
        axes.grid(color="#e8ebee")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return Markup("<svg" + text.getvalue().partition("<svg")[2])
