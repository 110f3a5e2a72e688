"""The winners that ship with the package."""

import os
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from stored import winner_for

import tuned_kernels as kernels
from tuned_kernels.runtime.op import OPS
from tuner.cli.staleness import staleness
from tuning_db import exports, lookup

X = torch.ones(4096)


@pytest.fixture
def ship(tmp_path, monkeypatch):
    (folder := tmp_path / "shipped").mkdir()
    monkeypatch.setattr(lookup, "SHIPPED", folder)
    return lambda *rows: (folder / "emulated.jsonl").write_text(exports.dumps(rows))


def warn_of_stale_rows():
    is_stale, rows = staleness(), lookup.shipped_rows()
    stale = Counter(row.key.op for row in rows if row.key.op not in OPS or is_stale(row))
    if stale:
        warnings.warn(
            f"{stale.total()} of {len(rows)} shipped rows no longer match their source, and are "
            f"not used: {', '.join(sorted(stale))}. docs/internals/releasing.md has the remedy.",
            stacklevel=1,
        )


def test_the_shipped_rows_load_and_are_one_for_each_gpu_and_key():
    rows = lookup.shipped_rows()
    assert len({row.identity() for row in rows}) == len(rows)
    warn_of_stale_rows()  # Only a GPU can renew them, so this fails no change.


def test_a_row_whose_source_has_changed_or_gone_gives_a_warning(ship):
    current = winner_for(kernels.relu, X)
    ship(current)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn_of_stale_rows()
    gone = replace(current, key=replace(current.key, op="gone"))
    ship(current, winner_for(kernels.gelu, X, source_hash="an older kernel"), gone)
    with pytest.warns(UserWarning, match="2 of 3 shipped rows .* gelu, gone"):
        warn_of_stale_rows()


def test_rows_are_found_where_a_folder_has_no_size(ship, monkeypatch):
    def stat(path, **options):
        status = os.stat(path, **options)  # noqa: PTH116
        return os.stat_result((*status[:6], 0, *status[7:])) if path == lookup.SHIPPED else status

    ship(winner_for(kernels.relu, X))
    monkeypatch.setattr(Path, "stat", stat)
    assert kernels.explain(kernels.relu, X).source == "tuned"
