"""The benchmark's records in sum, and as tables in the terminal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import geometric_mean, median

from conformance import terminal
from tuner.benchmarks import A_COPY, EAGER
from tuner.measure.benchmark import Record
from tuner.measure.peers.admission import FIELDS


def best_peer(row: Record) -> tuple[str, float]:
    """The name and the time of the fastest other way to run the row, its baseline included."""
    times = {row.get("beside", EAGER): row["eager_us"]}
    times |= {name: row[field] for name, field in FIELDS.items() if row.get(field)}
    return min(times.items(), key=lambda each: each[1])


def summary(rows: Sequence[Record]) -> list[Record]:
    """Each ratio over the rows that have it. A copy is no peer, and SciPy is not PyTorch."""

    def ratio(name: str, among: Sequence[Record], time_us: Callable[[Record], float]) -> Record:
        ours = [time_us(row) / row["ours_us"] for row in among]
        dispatched = [time_us(row) / row["dispatched_us"] for row in among]
        return {
            "ratio": name,
            "rows": len(among),
            "mean": round(geometric_mean(ours), 3),
            "median": round(median(ours), 3),
            "worst": round(min(ours), 3),
            "dispatched_mean": round(geometric_mean(dispatched), 3),
        }

    of_pytorch = [row for row in rows if row.get("beside", EAGER) == EAGER]
    with_peers = [row for row in rows if row.get("beside") != A_COPY]
    bound = [row for row in rows if row["target"].endswith("of roof")]
    ratios: list[tuple[str, list[Record], Callable[[Record], float]]] = [
        ("× eager", of_pytorch, lambda row: row["eager_us"]),
        ("× the best peer", with_peers, lambda row: best_peer(row)[1]),
        ("of roof, where memory bounds the row", bound, lambda row: row["roof_us"]),
    ]
    return [ratio(*each) for each in ratios if each[1]]


def print_all(results: Record) -> None:
    console, rows = terminal.console(), results["rows"]
    console.print(_device_table(rows))
    for row in rows:
        for peer, why in row["left_out"].items():
            console.print(f"{row['name']}: {peer} was left out: {why}")
    console.print(_summary_table(results["summary"]))
    verdicts = [row["met"] for row in rows if row["met"] is not None]
    console.print(f"{sum(verdicts)} of {len(verdicts)} targets are met.")
    if "host" in results:
        console.print(_host_table(results["host"]))
    if "new_shape_us" not in results:
        return
    console.print(
        "With two shapes by turns, add costs the host {ours} µs, and eager's {eager}.".format(
            **results["two_shapes_us"]
        )
    )
    console.print(f"The first call at a new shape costs the host {results['new_shape_us']:.0f} µs.")


def _device_table(rows: Sequence[Record]) -> object:
    ways = ("roof", "eager", "compile", "Liger", "CuPy", "dispatched", "ours")
    numbers = (*(f"{way} µs" for way in ways), "of roof", "× eager", "× best")
    table = terminal.table("case", numbers=numbers, then=("target", "met", "choice"))
    for row in rows:
        times, ours_us = (row[f"{way.lower()}_us"] for way in ways), row["ours_us"]
        gains = (f"{each / ours_us:.2f}" for each in (row["eager_us"], best_peer(row)[1]))
        figures = *map(terminal.number, times), f"{row['roof_us'] / ours_us:.0%}", *gains
        verdict = {True: "yes", False: "NO", None: ""}[row["met"]]
        verdict += f", in {row['gib']} GiB" if "gib" in row else ""
        table.add_row(row["name"], *figures, row["target"], verdict, row["choice"])
    return table


def _summary_table(ratios: Sequence[Record]) -> object:
    numbers = ("rows", "geometric mean", "median", "worst", "mean as dispatched")
    table = terminal.table("ours", numbers=numbers)
    for each in ratios:
        table.add_row(*(f"{x:.2f}" if isinstance(x, float) else str(x) for x in each.values()))
    return table


def _host_table(rows: Sequence[Record]) -> object:
    numbers = ("eager µs", "ours µs", "ratio", "limit")
    table = terminal.table("host cost", numbers=numbers, then=["met"])
    for each in rows:
        ratios = f"{each['ours_us'] / each['eager_us']:.2f}", f"{each['limit']:.2f}"
        times = map(terminal.number, (each["eager_us"], each["ours_us"]))
        table.add_row(each["name"], *times, *ratios, "yes" if each["met"] else "NO")
    return table
