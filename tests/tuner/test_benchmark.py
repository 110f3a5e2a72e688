"""The benchmark: its rows, their checks, their peers and their summary."""

import importlib
import json
import os
import pickle
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from calls import call_of
from click.testing import CliRunner

import tuned_kernels as kernels
from conformance.bounds import as_outputs
from conformance.engine.worker import Hung
from conformance.recipes import call
from conformance.spec import find_spec
from tools import speed_results, speed_tables
from tuner.benchmarks import (
    COMPILE,
    EAGER,
    LIGER,
    Benchmark,
    HostCost,
    Neighbours,
    Tensors,
    all_benchmarks,
    all_host_costs,
)
from tuner.cli.main import main
from tuner.measure import benchmark, benchmark_results, benchmark_run, benchmark_worker, host_costs
from tuner.measure.peers import admission, by_compile, by_cupy
from tuner.workloads import entries, sources
from tuner.workloads.catalog import Catalog

CPU, META = torch.device("cpu"), torch.device("meta")
RELU = Benchmark("relu", "relu", lambda t: call(t.randn(8, 8)))
ROWS = {row.name: row for row in all_benchmarks()}


@pytest.fixture(autouse=True)
def _known_roof(monkeypatch):
    monkeypatch.setattr(benchmark.timing, "roof_bytes_per_us", lambda device: 100.0)


class InThisProcess:
    """Stands in for the pool of workers, and for its one worker."""

    def __init__(self, lock):
        self.lock, self.workers = lock, [self]

    def drain(self, tasks, run):
        for task in tasks:
            run(self, task)

    def call(self, serve, step, row, *args, timeout):
        return step(pickle.loads(row), *args)

    def close(self):
        benchmark_worker._admitted.clear()


@pytest.fixture
def run(monkeypatch, tmp_path):
    """`bench --json` on the given rows. Returns the exit status and the file's contents."""
    monkeypatch.setattr(benchmark_run, "WorkerPool", lambda *_: InThisProcess(tmp_path / "lock"))
    monkeypatch.setattr(by_compile, "among_workers", nullcontext)
    monkeypatch.setattr(benchmark, "choose_device", lambda gpu: CPU)

    def run(*rows, on_host=()):
        monkeypatch.setattr(benchmark_run, "calls_of", lambda *_: benchmark_run.Rows(rows, on_host))
        result = CliRunner().invoke(main, ["bench", "--json", str(tmp_path / "results.json")])
        return result.exit_code, json.loads((tmp_path / "results.json").read_text())

    return run


def measure(row):
    benchmark.check(row, CPU)
    return benchmark.time_row(row, CPU, {}, 100.0)


def test_every_row_can_be_built_and_has_a_name_of_its_own():
    assert len(ROWS) == len(all_benchmarks())
    for row in (*all_benchmarks(), *all_host_costs()):
        assert row.baseline or find_spec(row.op).has_baseline
        assert row.inputs(Tensors(META)).args


@pytest.mark.parametrize("options", [[], ["--neighbours", "--seed", "3"]])
def test_the_rows_can_be_written_as_a_workload(tmp_path, options):
    path = tmp_path / "calls.jsonl"
    assert CliRunner().invoke(main, ["bench", "--record", str(path), *options]).exit_code == 0
    found = sources.read(path, Catalog(None))
    assert [entry.op for entry in found] == [row.op for row in all_benchmarks()]
    assert (found[0].args == all_benchmarks()[0].entry().args) == (not options)


def test_a_neighbour_is_near_and_keeps_its_alignment():
    for seed in range(50):
        t = Neighbours(META, str(seed), None, 8)
        odd, even, small = t.randn(4095, 4096, 49).shape
        assert (odd % 8, even % 8, small) == (7, 0, 49)
        assert 0 < abs(even - 4096) <= 0.2 * 4096
        assert t.randn(4096, even).shape == (even, even)


@pytest.mark.slow
def test_every_row_is_another_valid_call_at_neighbouring_sizes():
    for row in all_benchmarks():
        near = row.at_neighbouring_sizes(1)
        assert entries.summary(near.entry()) != entries.summary(row.entry()), row.name
        assert near.entry() == row.at_neighbouring_sizes(1).entry()
        if near.op.startswith(("linalg.", "sparse.")) or near.beside != EAGER:
            assert call_of(near.entry())
        elif near.op not in ("masked_select", "bincount"):  # Their sizes depend on their values.
            given = near.call(META)
            assert all(each.numel() for each in as_outputs(near.eager(*given.args, **given.kwargs)))


def test_a_result_is_checked_before_it_is_timed(monkeypatch):
    record = measure(RELU)
    assert record["choice"].endswith("[default]")
    monkeypatch.setitem(benchmark.OPERATIONS, "relu", lambda x: kernels.relu(x) + 1)
    with pytest.raises(benchmark.Wrong):
        measure(RELU)


def test_what_a_call_writes_to_its_arguments_is_checked(monkeypatch):
    (tiny,) = (each for each in all_host_costs() if each.op == "batch_norm")
    row = Benchmark("batch_norm", "batch_norm", tiny.inputs)
    assert measure(row)["ours_us"] > 0

    def keeps_no_statistics(input, mean, variance, *others):
        return kernels.batch_norm(input, mean.clone(), variance.clone(), *others)

    monkeypatch.setitem(benchmark.OPERATIONS, "batch_norm", keeps_no_statistics)
    with pytest.raises(benchmark.Wrong, match="of the result 1 are wrong"):
        measure(row)


@pytest.mark.slow
def test_the_gradients_of_a_row_with_a_backward_pass_are_checked(monkeypatch):
    def inputs(t):
        return call(t.randn(72, 16), t.randn(64, 16) / 4, t.indices(64, 72))

    row = replace(ROWS["linear_cross_entropy and its backward"], inputs=inputs)
    record = measure(row)
    assert (record["target"], record["met"]) == ("1.25× Liger-Kernel in 2.5 GiB", None)

    def halves_a_gradient(x, *others):
        return kernels.linear_cross_entropy(x / 2 + x.detach() / 2, *others)

    monkeypatch.setitem(benchmark.OPERATIONS, row.op, halves_a_gradient)
    with pytest.raises(benchmark.Wrong, match="gradient of argument 0"):
        measure(row)


def refuse(*args, why="no lowering", **kwargs):
    raise RuntimeError(why)


def fails_once_admitted():
    peers = iter([torch.relu])
    return lambda x: next(peers, refuse)(x)


def lacks_memory_once():
    peers = iter([partial(refuse, why="CUDA out of memory")])
    return lambda x: next(peers, torch.relu)(x)


@pytest.mark.parametrize(
    ("peer", "why"),
    [
        (torch.relu, None),
        (torch.abs, "its result differs from eager PyTorch's"),
        (refuse, "RuntimeError: no lowering"),
        (fails_once_admitted(), "RuntimeError: no lowering"),
        (lacks_memory_once(), None),
        (partial(refuse, why="out of memory"), "RuntimeError: out of memory"),
    ],
)
def test_a_peer_is_timed_only_if_it_runs_and_agrees(monkeypatch, run, peer, why):
    monkeypatch.setattr(torch, "compile", lambda function, **options: peer)
    status, results = run(RELU)
    (record,) = results["rows"]
    assert (status, "unfinished" in results, record["left_out"].get(COMPILE)) == (0, False, why)
    assert (record["compile_us"] is None, record["ours_us"] > 0) == (bool(why), True)


def test_a_run_that_is_stopped_while_peers_compile_has_saved_every_row(monkeypatch, run):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=KeyboardInterrupt))
    _, results = run(RELU, replace(RELU, name="another"))
    assert [row["name"] for row in results["rows"]] == ["relu", "another"]
    assert (results["unfinished"], results["summary"][0]["rows"]) == (True, 2)


def test_a_graph_is_compiled_for_the_threads_that_it_is_timed_with(monkeypatch, run):
    """Dynamo guards on their number."""
    threads = set()

    def peer(x):
        threads.add(torch.get_num_threads())
        return x.relu()

    monkeypatch.setattr(torch, "compile", lambda function, **options: peer)
    torch.set_num_threads(2)
    try:
        run(RELU)
    finally:
        torch.set_num_threads(1)
    assert threads == {2}


def test_a_check_that_hung_is_not_run_again(monkeypatch, run):
    monkeypatch.setattr(benchmark, "check", check := mock.Mock(side_effect=Hung("no answer")))
    status, results = run(RELU)
    assert (status, results["wrong"], check.call_count) == (1, ["relu"], 1)


def test_a_host_cost_that_fails_loses_no_other(monkeypatch, run):
    monkeypatch.setattr(benchmark.timing, "host_us", lambda *_, **__: [1.0, 1.0])
    monkeypatch.setattr(host_costs, "two_shapes_us", refuse)
    broken, tiny = HostCost("broken", "relu", refuse), HostCost("relu", "relu", RELU.inputs)
    status, results = run(on_host=[broken, tiny])
    assert (status, len(results["wrong"]), [x["name"] for x in results["host"]]) == (1, 2, ["relu"])


def test_a_peer_with_other_random_numbers_is_judged_by_the_spec(monkeypatch):
    row = Benchmark("randperm", "randperm", lambda t: call(64, device=t.device))
    generator = torch.Generator().manual_seed(1)
    values = torch.randperm(64, generator=generator)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_, **__: values)
    benchmark.admit_peer(row, CPU, COMPILE)
    values.fill_(1)
    with pytest.raises(admission.Disagrees):
        benchmark.admit_peer(row, CPU, COMPILE)


def test_agreement_allows_rounding_and_equal_infinities():
    x = torch.tensor([1.0, 2.0, -torch.inf, torch.nan])
    assert admission.agree([x * (1 + 1e-6)], [x])
    for other in (x * 1.01, x.nan_to_num(), x.where(x != 1, torch.nan), x[:2]):
        assert not admission.agree([other], [x])
    assert not admission.agree([torch.tensor([10**6])], [torch.tensor([10**6 + 1])])


@pytest.mark.parametrize(
    "name", ["gather dim 1", "A[B, 2]", "index_add", "sort rows", "fft 1024, dim 0", "cumsum dim 0"]
)
def test_cupys_forms_agree_when_numpy_stands_in(monkeypatch, name):
    class Small(Tensors):
        def size(self, usual):
            return min(usual, 12)

    monkeypatch.setitem(sys.modules, "cupy", np)
    row = ROWS[name]
    given = row.inputs(Small(CPU))
    got = [torch.from_numpy(each) for each in as_outputs(by_cupy.work(row, given)())]
    assert by_cupy.takes(row)
    assert admission.agree(got, as_outputs(row.eager(*given.args, **given.kwargs)))


def test_a_target_may_name_a_peer_and_a_limit_on_memory():
    row = replace(RELU, speedup=1.25, over=LIGER, most_gib=2.5)
    times = {"ours": 8.0, EAGER: 100.0, LIGER: 10.0}
    assert benchmark.is_met(row, times, 2.5) is True
    assert benchmark.is_met(row, times, 2.6) is False
    assert benchmark.is_met(row, times | {LIGER: 9.0}, 2.5) is False
    assert benchmark.is_met(row, {"ours": 8.0, EAGER: 100.0}, 2.5) is None


def test_each_mean_is_over_the_rows_that_have_its_baseline(tmp_path, monkeypatch):
    def row(eager_us, target="", **more):
        times = {"roof_us": 9.0, "eager_us": eager_us, "ours_us": 10.0, "dispatched_us": 5.0}
        return times | {"target": target} | more

    rows = [
        row(20.0, "85% of roof", compile_us=15.0, cupy_us=5.0),
        row(80.0, liger_us=20.0),
        row(270.0, beside="SciPy"),
        row(1.0, beside="a copy"),
    ]
    assert benchmark_results.best_peer(rows[0]) == ("CuPy", 5.0)
    found = [(x["rows"], x["mean"], x["dispatched_mean"]) for x in benchmark_results.summary(rows)]
    assert found == [(2, 4.0, 8.0), (3, 3.0, 6.0), (1, 0.9, 1.8)]
    (tmp_path / "card.json").write_text(json.dumps({"rows": rows}))
    monkeypatch.setattr(speed_results, "RESULTS", tmp_path)
    assert "| × the best peer | 3 | 3.00 | 2.00 | 0.50 |" in speed_tables.table("card", "summary")


@pytest.mark.slow
def test_workers_time_each_row_and_a_failure_costs_one_row(capsys):
    broken = Benchmark("broken", "relu", lambda t: call("text"))
    crashes = Benchmark("crashes", "relu", lambda t: os._exit(3))

    def inputs(t):
        assert importlib.import_module("torch._inductor.config").compile_threads == 1
        return call(t.randn(8, 8))

    rows = benchmark_run.Rows([broken, crashes, Benchmark("relu", "relu", inputs)])
    results = benchmark_run.run(rows, CPU, lambda _: None, with_compile=True, compile_seconds=0)
    assert results["wrong"] == ["broken", "crashes"]
    assert [row["name"] for row in results["rows"]] == ["relu"]
    printed = capsys.readouterr().out
    assert "broken was not timed, as it raised TypeError" in printed
    assert "relu: torch.compile was left out: the time for compiling ran out" in printed
