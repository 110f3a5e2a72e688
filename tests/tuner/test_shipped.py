"""The winners that ship with the package, and the script that measures their worth."""

import os
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from stored import some_row, winner_for

import tuned_kernels as kernels
from tools import measure_tuning
from tuned_kernels.runtime.op import OPS
from tuner.cli.staleness import staleness
from tuner.usual_calls.writing import entry, single
from tuning_db import exports, lookup
from tuning_db.rows import Gpu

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
            f"not used: {', '.join(sorted(stale))}. docs/guide/database.md says how to renew them.",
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


def test_gains_and_disagreement_come_from_the_rows(capsys):
    other = Gpu("NVIDIA H200", "sm_90", 132)
    changes = {}, {"config": {"threads": 256, "unroll": 2}}, {"variant": "vendor", "time_us": 2.5}
    theirs = [some_row(number, gpu=other, **each) for number, each in enumerate(changes)]
    measure_tuning.print_rows([*map(some_row, range(4)), *theirs])
    printed = capsys.readouterr().out
    assert "H200, 3 keys: tuning gains 1.984× in the geometric mean, 1.250×" in printed
    assert "H200, 2 won by our kernels: tuning gains 1.250×" in printed
    assert "of 3 keys, 2 differ, 1 in the variant" in printed


@pytest.mark.slow
def test_a_lent_winner_is_raced_against_a_tuned_one(ship, tmp_path, capsys):
    ship(winner_for(kernels.relu, X))
    calls = [entry("relu", single(1024))]
    with torch.enable_grad():  # A timing worker turns gradients off.
        (race,) = measure_tuning.races(calls, torch.device("cpu"), tmp_path)
    assert race.source == "nearest"
    assert min(race[1:]) > 0
    measure_tuning.print_races(calls, [race._replace(lent_us=11, default_us=12, tuned_us=10)])
    assert "dispatch loses 10.0% and the defaults 20.0%" in capsys.readouterr().out
