"""The README's chart, from the results files."""

import matplotlib
from matplotlib.figure import Figure

from tools.speed_results import RESULTS, by_family
from tuner.benchmarks import EAGER

CHART = RESULTS / "speedups.svg"


def speedups() -> dict[str, list[float]]:
    """Of the rows whose baseline is PyTorch."""
    found = {
        name: [x["eager_us"] / x["ours_us"] for x in rows if x.get("beside", EAGER) == EAGER]
        for name, rows in by_family("h100").items()
    }
    return {name: gains for name, gains in found.items() if gains}


def description() -> str:
    """The figures that the chart shows. The file holds them, so a test can tell if it is old."""
    return "; ".join(
        f"{name}: {' '.join(f'{gain:.2f}' for gain in gains)}" for name, gains in speedups().items()
    )


def draw() -> Figure:
    found = speedups()
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, gains in enumerate(found.values()):
        heights = [place + 0.11 * (number % 5 - 2) for number in range(len(gains))]
        colours = ["#c0392b" if gain < 0.995 else "#1f6fb2" for gain in gains]
        axes.scatter(gains, heights, s=16, c=colours, alpha=0.8, linewidths=0)
    ticks = 1, 2, 5, 10, 30, 100, 1000
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(found)), list(found))
    axes.set_xlabel("Eager PyTorch's time over ours on an H100. A dot is a row, and red is a loss.")
    axes.axvline(1, color="#444444", linewidth=0.8, zorder=0)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def is_current() -> bool:
    return description() in CHART.read_text(encoding="utf-8")


def write() -> None:
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        draw().savefig(CHART, metadata={"Date": None, "Description": description()})
