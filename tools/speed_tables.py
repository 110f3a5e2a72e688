"""The benchmark's tables, from the results files."""

from __future__ import annotations

from typing import Any

from tools.speed_results import by_family, records
from tuner.benchmarks import COMPILE
from tuner.measure.benchmark_results import best_peer, summary
from tuner.measure.peers.admission import FIELDS

Record = dict[str, Any]
Cells = dict[str, str]

_HEADLINES = {
    "index_select [100000, 2048] × 500000 float32": "`index_select`, 500,000 rows of 2048 float32",
    "where, transposed x": "`where`, transposed x",
    "add f32": "`add`, float32",
    "softmax [16384, 4096]": "`softmax` [16384, 4096]",
    "cumsum dim 0": "`cumsum`, dim 0",
    "topk 8 of short rows": "`topk`, 8 of short rows",
    "matmul 8192 bfloat16": "`matmul`, 8192 bfloat16",
    "linear + bias + gelu": "`linear_act`, bias and gelu",
    "inv 16×16": "`linalg.inv`, 65,536 of 16 × 16",
}
_WAYS = {
    "patch": "`patch`",
    "enable": "`enable()`",
    "enable+workload": "`enable(workload=)`",
    "compile": "`torch.compile`",
    "patch+compile": "`patch`, compiled",
    "liger": "Liger-Kernel",
}
_TIMES = ("roof", "eager", "compile", "Liger", "CuPy", "ours")
_WORDS = ("step", "case", "call", "target", "variant", "family", "best peer", "our own kernels")


def _time(time_us: float | None, decimals: int = 1) -> str:
    return f"{time_us:,.{decimals}f}" if time_us else ""


def _variant(choice: str) -> str:
    return choice.partition("(")[0]


def _marked(text: str, record: Record) -> str:
    return f"**{text}, missed**" if record["met"] is False else text


def _over_best_peer(row: Record) -> str:
    """Only for a row that has a peer beside its baseline."""
    has_peer = any(row.get(field) for field in FIELDS.values())
    return f"{best_peer(row)[1] / row['ours_us']:,.2f}" if has_peer else ""


def _row_cells(row: Record) -> Cells:
    is_vendor = _variant(row.get("dispatched_choice", "")) == "vendor"
    return {
        "case": row["name"],
        **{f"{each} µs": _time(row.get(f"{each.lower()}_us")) for each in _TIMES},
        "of roof": f"{row['roof_us'] / row['ours_us']:.0%}",
        "× eager": f"{row['eager_us'] / row['ours_us']:,.2f}",
        "× best peer": _over_best_peer(row),
        "target": _marked(row["target"], row),
        "variant": f"`{_variant(row['choice'])}`",
        "dispatched µs": _time(is_vendor and row["dispatched_us"]),
    }


def _host_cells(row: Record) -> Cells:
    return {
        "call": row["name"],
        "eager µs": _time(row["eager_us"]),
        "ours µs": _time(row["ours_us"]),
        "ratio": f"{row['ours_us'] / row['eager_us']:.2f}",
        "limit": _marked(f"{row['limit']:.2f}", row),
    }


def _headline_cells(row: Record) -> Cells:
    peer, peer_us = best_peer(row)
    return {
        "case": _HEADLINES[row["name"]],
        "ours µs": _time(row["ours_us"], 0),
        "eager µs": _time(row["eager_us"], 0),
        "best peer": f"`{peer}`" if peer == COMPILE else peer,
        "its µs": _time(peer_us, 0),
        "× eager": f"{row['eager_us'] / row['ours_us']:.2f}",
        "× best peer": f"{peer_us / row['ours_us']:.2f}",
    }


def _ratio_cells(ratio: Record) -> Cells:
    style = ".0%" if "roof" in ratio["ratio"] else ".2f"
    return {
        "our own kernels": ratio["ratio"],
        "rows": str(ratio["rows"]),
        "geometric mean": format(ratio["mean"], style),
        "median": format(ratio["median"], style),
        "worst": format(ratio["worst"], style),
        "mean as dispatched": format(ratio["dispatched_mean"], style),
    }


def _build_cells(row: Record, older: Record, narrowed: Record) -> Cells:
    return {
        "case": row["name"],
        "eager µs": _time(row["eager_us"]),
        "NVRTC 13.0 µs": _time(row["ours_us"]),
        "NVRTC 12.6 µs": _time(older["ours_us"]),
        "as an L4 µs": _time(narrowed["ours_us"]),
        "variant": f"`{_variant(narrowed['choice'])}`",
    }


def _step_cells(name: str, ways: Record) -> Cells:
    def cell(way: str) -> str:
        if not (each := ways.get(way)):
            return ""
        if "eager_ms" in each:  # It is of another run, and has that run's baseline.
            return f"{each['eager_ms'] / each['ms']:.2f}×"
        return f"{ways['eager']['ms'] / each['ms']:.2f}× ({each['gib']:.1f})"

    eager = "{ms:.1f} ({gib:.1f})".format(**ways["eager"])
    return {"step": name, "eager ms": eager, **{label: cell(way) for way, label in _WAYS.items()}}


def _family_cells(family: Record) -> Cells:
    return {
        "family": family["family"],
        "calls": str(family["calls"]),
        "× eager": f"{family['speedup']:.2f}",
        "over 5% behind": str(family["over_5_percent_behind"]),
        "over 15% behind": str(family["over_15_percent_behind"]),
        "worst": f"{family['worst']:.2f}",
        "by the vendor variant": str(family["by_vendor"]),
    }


def _tuning_cells(family: Record) -> Cells:
    def loss(name: str) -> str:
        return f"{family[name] - 1:.1%}"

    return {
        "family": family["family"],
        "calls": str(family["calls"]),
        "the default loses": loss("default"),
        "its worst": loss("worst_default"),
        "calls over 25%": str(family["defaults_over_25_percent"]),
        "dispatch loses": loss("dispatched"),
        "dispatch's worst": loss("worst_dispatched"),
    }


def _cells(card: str, subject: str) -> list[Cells]:
    if subject == "host":
        return list(map(_host_cells, records(card, "host")))
    if subject == "models":
        return [_step_cells(*step) for step in records(f"{card}-models", "steps").items()]
    if subject == "sweep":
        return list(map(_family_cells, records(f"{card}-sweep", "families")))
    if subject == "summary":
        return list(map(_ratio_cells, summary(records(card))))
    if subject == "missed":
        missed = (row for row in records(card) if row["met"] is False)
        return [_row_cells(row) | {"case": row.get("call", row["name"])} for row in missed]
    if subject == "tuning":
        return list(map(_tuning_cells, records(f"{card}-tuning", "families")))
    if subject == "products by build":
        builds = "nvrtc-13.0", "nvrtc-12.6", "as-l4"
        return list(map(_build_cells, *(records(f"{card}-products-{each}") for each in builds)))
    if subject == "headlines":
        rows = {row["name"]: row for row in records(card)}
        return [_headline_cells(rows[name]) for name in _HEADLINES]
    families = by_family(card)
    names = families if subject == "all" else subject.split("; ")
    return [_row_cells(row) for name in names for row in families[name]]


def _table(rows: list[Cells]) -> str:
    """A column that no row fills is left out."""
    if not rows:
        return "There are none.\n"
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [header, ["---" if name in _WORDS else "---:" for name in header]]
    lines += [[row[name] for name in header] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def table(card: str, subject: str) -> str:
    """`subject` is a list of families such as "FFT; Sparse", or one of the words in `_cells`."""
    return _table(_cells(card, subject))
