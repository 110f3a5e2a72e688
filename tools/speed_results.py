"""The benchmark's results files, from which the manual's tables and chart are made."""

import json
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "docs/results"

FAMILIES: dict[str, tuple[str, ...]] = {
    "Elementwise, layout, indexing": (),  # Whatever the others do not name.
    "Reductions and scans": ("sum", "argmax", "var", "dot", "cumsum"),
    "Softmax and norms": (
        "softmax",
        "layer_norm",
        "rms_norm",
        "add_rms_norm",
        "batch_norm",
        "batch_norm_act",
        "group_norm_act",
    ),
    "Sorting and selection": ("sort", "topk", "median"),
    "Products": (
        "matmul",
        "linear",
        "linear_act",
        "bmm",
        "scaled_mm",
        "conv2d",
        "conv2d_weight",
        "cdist",
    ),
    "Training ops": ("cross_entropy", "linear_cross_entropy", "rope", "backward"),
    "Random numbers": ("randn", "dropout", "randperm", "multinomial"),
    "FFT": ("fft",),
    "Linear algebra": ("linalg",),
    "Sparse": ("sparse",),
    "Special functions": ("special",),
}


def records(card: str, part: str = "rows") -> Any:
    """The times on the GPU, or with "host", the costs to the host."""
    return json.loads((RESULTS / f"{card}.json").read_text(encoding="utf-8"))[part]


def by_family(card: str) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {name: [] for name in FAMILIES}
    for row in records(card):
        word = "backward" if row["op"].endswith("_backward") else row["op"].partition(".")[0]
        named = (name for name, words in FAMILIES.items() if word in words)
        found[next(named, next(iter(FAMILIES)))].append(row)
    return found
