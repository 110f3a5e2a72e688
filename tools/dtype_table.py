"""Writes `docs/dtypes.md` from the specs: `python -m tools.dtype_table`."""

from collections import defaultdict
from pathlib import Path

import torch

from conformance.spec import find_spec
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.registry import OPERATIONS

PAGE = Path(__file__).parents[1] / "docs/dtypes.md"

_COLUMNS = {
    "float16": (torch.float16,),
    "bfloat16": (torch.bfloat16,),
    "float32": (torch.float32,),
    "float64": (torch.float64,),
    "float8": dtypes.FLOAT8,
    "complex": (*dtypes.COMPLEX, torch.complex32),
    "integers": (*dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED),
    "bool": (torch.bool,),
}
_USUAL = {"complex": dtypes.COMPLEX, "integers": dtypes.INTEGERS}
_INTRODUCTION = """\
# Ops and dtypes

A mark means that `pytest conformance` checks the op in that dtype: that of its main argument, or of
its result if it takes no tensor. *Complex* is complex64 and complex128, and *integers* are uint8
and int8 to int64. *Float8* is e4m3fn and e5m2. An op may take more than are checked, as its own
page says. `python -m tools.dtype_table` writes this page from the specs.

"""


def _cell(column, checked):
    taken = [each for each in _COLUMNS[column] if each in checked]
    usual = _USUAL.get(column, _COLUMNS[column])
    if not set(usual) <= set(taken):
        return dtypes.names(tuple(taken))
    extra = tuple(each for each in taken if each not in usual)
    return "✓" + f" and {dtypes.names(extra)}" * bool(extra)


def page():
    alike = defaultdict(list)
    for name in sorted(OPERATIONS):
        checked = find_spec(name).dtypes
        assert set(checked) <= {each for column in _COLUMNS.values() for each in column}, name
        alike[tuple(_cell(column, checked) for column in _COLUMNS)].append(f"`{name}`")
    header = ["ops", *_COLUMNS]
    rows = [header, ["---"] * len(header)]
    rows += [[" ".join(names), *cells] for cells, names in alike.items()]
    return _INTRODUCTION + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
