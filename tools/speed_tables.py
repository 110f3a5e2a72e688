"""Writes the benchmark's tables from the results files: `python -m tools.speed_tables`.

A page asks for one by a comment such as `<!-- h100: FFT; Sparse -->` on the line above it.
"""

import re
from pathlib import Path

from tools.speed_results import by_family, records

PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/results/benchmarks.md")]

_TABLE = re.compile(r"^(<!-- (h\d+): (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)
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
_WORDS = ("case", "call", "target", "variant")


def _time(time_us, decimals=1):
    return f"{time_us:,.{decimals}f}" if time_us else ""


def _variant(choice):
    return choice.partition("(")[0]


def _marked(text, record):
    return f"**{text}, missed**" if record["met"] is False else text


def _row_cells(row):
    is_vendor = _variant(row.get("dispatched_choice", "")) == "vendor"
    return {
        "case": row["name"],
        **{f"{each} µs": _time(row[f"{each}_us"]) for each in ("roof", "eager", "compile", "ours")},
        "of roof": f"{row['roof_us'] / row['ours_us']:.0%}",
        "× eager": f"{row['eager_us'] / row['ours_us']:,.2f}",
        "target": _marked(row["target"], row),
        "variant": f"`{_variant(row['choice'])}`",
        "dispatched µs": _time(is_vendor and row["dispatched_us"]),
    }


def _host_cells(row):
    return {
        "call": row["name"],
        "eager µs": _time(row["eager_us"]),
        "ours µs": _time(row["ours_us"]),
        "ratio": f"{row['ours_us'] / row['eager_us']:.2f}",
        "limit": _marked(f"{row['limit']:.2f}", row),
    }


def _headline_cells(row):
    return {
        "case": _HEADLINES[row["name"]],
        "ours µs": _time(row["ours_us"], 0),
        "eager µs": _time(row["eager_us"], 0),
        "`torch.compile` µs": _time(row["compile_us"], 0),
        "× eager": f"{row['eager_us'] / row['ours_us']:.2f}",
    }


def _build_cells(row, older, narrowed):
    return {
        "case": row["name"],
        "eager µs": _time(row["eager_us"]),
        "NVRTC 13.0 µs": _time(row["ours_us"]),
        "NVRTC 12.6 µs": _time(older["ours_us"]),
        "as an L4 µs": _time(narrowed["ours_us"]),
        "variant": f"`{_variant(narrowed['choice'])}`",
    }


def _cells(card, subject):
    if subject == "host":
        return list(map(_host_cells, records(card, "host")))
    if subject == "products by build":
        builds = "nvrtc-13.0", "nvrtc-12.6", "as-l4"
        return list(map(_build_cells, *(records(f"{card}-products-{each}") for each in builds)))
    if subject == "headlines":
        rows = {row["name"]: row for row in records(card)}
        return [_headline_cells(rows[name]) for name in _HEADLINES]
    families = by_family(card)
    names = families if subject == "all" else subject.split("; ")
    return [_row_cells(row) for name in names for row in families[name]]


def _table(rows):
    """A column that no row fills is left out."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [header, ["---" if name in _WORDS else "---:" for name in header]]
    lines += [[row[name] for name in header] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def filled(text):
    return _TABLE.sub(lambda found: found[1] + _table(_cells(found[2], found[3])), text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
