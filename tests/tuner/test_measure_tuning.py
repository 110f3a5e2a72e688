"""The script that measures what tuning is worth."""

import json

import pytest
import torch
from stored import some_row

from conformance.recipes import call
from tools import measure_tuning, speed_results, speed_tables
from tuner.sweep.calls import SweptCall
from tuning_db.rows import Gpu


def relu(sizes):
    return "relu", call(sizes.randn(1024, dtype=torch.float32))


def relu_of_nothing(sizes):
    return "relu", call("text")


def raced(family, default_us, dispatched_us):
    times = {"default_us": default_us, "dispatched_us": dispatched_us, "tuned_us": 10}
    return {"name": "a call", "family": family, "trials": 9, "default": "a", "tuned": "b", **times}


def test_gains_and_disagreement_come_from_the_rows(capsys):
    other = Gpu("NVIDIA H200", "sm_90", 132)
    changes = {}, {"config": {"threads": 256, "unroll": 2}}, {"variant": "vendor", "time_us": 2.5}
    theirs = [some_row(number, gpu=other, **each) for number, each in enumerate(changes)]
    measure_tuning.print_rows([*map(some_row, range(4)), *theirs])
    printed = capsys.readouterr().out
    assert "H200, 3 keys: tuning gains 1.984× in the geometric mean, 1.250×" in printed
    assert "H200, 2 won by our kernels: tuning gains 1.250×" in printed
    assert "of 3 keys, 2 differ, 1 in the variant" in printed


def test_the_worst_default_comes_first_and_the_means_reach_the_manual(
    tmp_path, monkeypatch, capsys
):
    results = measure_tuning.summed_up([raced("FFT", 10, 12.1), raced("products", 14.4, 10)])
    assert [row["family"] for row in results["rows"]] == ["products", "FFT"]
    measure_tuning.print_races(results | {"unmeasured": {"svd()": "out of time"}})
    printed = capsys.readouterr().out
    assert "svd() was not measured: out of time" in printed
    assert "defaults lose 20.0% (at worst 44.0%) and dispatch 10.0% (at worst 21.0%)" in printed

    (tmp_path / "card-tuning.json").write_text(json.dumps(results))
    monkeypatch.setattr(speed_results, "RESULTS", tmp_path)
    assert "| all | 2 | 20.0% | 44.0% | 1 | 10.0% | 21.0% |" in speed_tables.table("card", "tuning")


@pytest.mark.slow
def test_each_call_is_searched_and_raced_and_one_that_fails_is_named():
    calls = [SweptCall("small", kind, "1") for kind in (relu, relu_of_nothing)]
    device, seen = torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), []
    results = measure_tuning.race(calls, device, 600, lambda row, _: seen.append(row))
    assert seen == results["rows"]
    (row,) = results["rows"]
    assert row["trials"] > 1
    assert min(row["default_us"], row["dispatched_us"], row["tuned_us"]) > 0
    ((name, why),) = results["unmeasured"].items()
    assert name == "relu('text')"
    assert why.startswith("TypeError")
