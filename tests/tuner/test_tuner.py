"""`python -m tuner`, from the command line to the database."""

import math
import os
import re
import signal
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from stored import H100, some_row
from tuning import (
    ON_TARGET,
    QUICK_ON_TARGET,
    QUICK_TUNER,
    TUNER,
    searchers,
    start_and_stall,
    wait_for,
    write_target,
)

import tuned_kernels as kernels
from conformance.engine.forcing import ForcedConfig
from tuner import machine
from tuner.cli.main import main
from tuner.cli.report import render
from tuner.errors import UsageProblem
from tuner.measure import worker
from tuner.measure.worker import KeyInfo, Nearby, TimingWorker
from tuner.search.planning import Planner
from tuner.usual_calls import usual_calls
from tuner.usual_calls.writing import entry, single
from tuner.workloads import sources
from tuner.workloads.catalog import Catalog
from tuning_db import store

pytestmark = pytest.mark.slow


def test_what_was_recorded_and_tuned_is_a_tuned_hit(python, tmp_path, database):
    x = torch.ones(40, 48)
    with kernels.record(tmp_path / "calls.jsonl"):
        kernels.add(x, x[0], out=torch.empty(40, 48))
    output = python(*TUNER, "--workload", "calls.jsonl").stdout
    assert re.search(r"default µs +tuned µs +PyTorch µs", output)
    assert "0 wrong, 0 wrong at an edge" in output
    assert kernels.explain(kernels.add, x, x[0]).source == "tuned"
    (row,) = store.read(database)
    assert (row.gpu.name, bool(row.toolchain), len(row.source_hash)) == ("emulated", True, 16)
    assert 0 < row.time_us <= row.default_us
    assert "0 tuned, 1 tuned already" in python(*TUNER, "--workload", "calls.jsonl").stdout


def test_a_later_step_is_tuned_only_if_it_has_a_choice(python, tmp_path, database):
    with kernels.record(tmp_path / "calls.jsonl"):
        kernels.sparse.spgemm(*[torch.eye(6).to_sparse_csr()] * 2)
    result = python(*QUICK_TUNER, "--workload", "calls.jsonl")
    steps = {row.key.op.partition("/")[2] for row in store.read(database)}
    assert steps >= {"count_products", "rows"}
    assert not steps & {"find_longest", "close_gaps"}
    assert "Warning" not in result.stderr


def test_an_edge_that_is_no_valid_call_counts_against_no_candidate(python, tmp_path):
    # The key stays the same down to one column, where there is no column 2.
    call = (kernels.index, torch.ones(128, 4), (torch.zeros(128, dtype=torch.int64), 2))
    with kernels.record(tmp_path / "calls.jsonl"):
        call[0](*call[1:])
    assert "0 wrong at an edge" in python(*QUICK_TUNER, "--workload", "calls.jsonl").stdout
    assert kernels.explain(*call).source == "tuned"


def test_a_call_in_place_keeps_its_out_at_each_edge_and_has_a_baseline():
    call = entry("silu", single(16, 32), out=single(16, 32))
    timer = TimingWorker(None, torch.device("cpu"))
    shapes = [[each.shape for each in edge.entry.args.values()] for edge in timer.nearby(call)[0]]
    assert len(set(map(tuple, shapes))) > 1
    assert all(input == out for input, out in shapes)
    default = timer.open(call)[0].first[0]
    finalists = [ForcedConfig("silu", default.variant, default.config)]
    assert timer.race(call, finalists).torch_us > 0


def test_each_kind_of_fault_costs_one_trial(python, tmp_path, database):
    faulty = ["crashes", "hangs", "raises", "declines", "writes nothing", "in place", "one block"]
    write_target(tmp_path, ["slow", *faulty, "good"], [1024])
    output = python(*ON_TARGET, "--timeout", "5").stdout
    assert (
        "1 declined, 2 wrong, 1 wrong at an edge, 1 error, 1 crash, 0 illegal access, 1 hang"
        in output
    )
    assert "SIGSEGV" in output
    (row,) = store.read(database)
    assert (row.config, row.lends) == ({"mode": "good"}, True)
    explain = "import mine, torch; print(mine.kernels.explain(mine.my_relu, torch.ones(1000)))"
    assert python("-c", explain).stdout == "launcher(mode=good) [tuned]\n"


def test_a_slow_reference_at_an_edge_is_no_hang(python, tmp_path, database):
    write_target(tmp_path, ["good"], [1024])
    with (tmp_path / "mine.py").open("a") as target:
        target.write("""
import dataclasses
from conformance.spec import own_specs
def slow_relu(input, waits=[6]):
    if 1400 < input.numel() < 1450 and input.ndim == 1 and waits:
        time.sleep(waits.pop())
        pathlib.Path("waited").touch()
    return input.relu()
own_specs()["relu"] = dataclasses.replace(own_specs()["relu"], reference=slow_relu)
""")
    output = python(*QUICK_ON_TARGET, "--timeout", "5").stdout
    assert ("0 wrong at an edge" in output, (tmp_path / "waited").exists()) == (True, True)
    assert store.read(database)[0].config == {"mode": "good"}


@pytest.mark.gpu
def test_an_illegal_access_costs_one_trial(python, tmp_path, database):
    write_target(tmp_path, ["slow", "crashes", "good"], [1024])
    poison = "x[torch.tensor([10**9], device=x.device)].item()"
    target = tmp_path / "mine.py"
    target.write_text(target.read_text().replace("ctypes.string_at(0)", poison))
    output = python(*(each for each in ON_TARGET if each not in ("--gpu", "emulated"))).stdout
    assert "0 crash, 1 illegal access" in output
    assert store.read(database)[0].config == {"mode": "good"}


def test_a_winner_that_is_wrong_beyond_its_bucket_is_not_lent(python, tmp_path, database):
    write_target(tmp_path, ["slow", "large blocks"], [40_000])
    python(*QUICK_ON_TARGET)
    assert [(row.config, row.lends) for row in store.read(database)] == [
        ({"mode": "large blocks"}, False)
    ]


def test_a_key_with_no_right_configuration_exits_1(python, tmp_path, database):
    write_target(tmp_path, ["writes nothing"], [1024])
    assert "never written" in python(*ON_TARGET, status=1).stdout
    assert store.read(database) == []


def test_a_target_needs_no_workload(python, tmp_path, database):
    write_target(tmp_path, ["good"], [])
    python(*QUICK_TUNER, "--target", "mine")
    assert {row.key.dtypes for row in store.read(database)} == {"float32", "float16", "bfloat16"}


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_loses_no_finished_key_and_resumes(python, tmp_path, database, stop, status):
    write_target(tmp_path, ["slow", "good"], [100, 10_000])
    process = start_and_stall(
        tmp_path, *QUICK_ON_TARGET, environment={**os.environ, "STALL_AT": "100"}
    )
    process.send_signal(stop)
    output, _ = process.communicate()
    assert process.returncode == status
    assert stop == signal.SIGKILL or "1 are left" in output
    assert [row.call["args"]["x"]["shape"] for row in store.read(database)] == [[10_000]]
    wait_for(lambda: not Path("/proc", (tmp_path / "stalled").read_text() or "0", "cwd").exists())

    assert "1 tuned, 1 tuned already" in python(*QUICK_ON_TARGET).stdout
    assert len(searchers(tmp_path, 10_000)) == 1


def test_the_budget_ends_a_run_even_in_a_trial_that_hangs(python, tmp_path, database):
    write_target(tmp_path, ["slow"], [100])
    python(*ON_TARGET, "--budget", "12", "--timeout", "400", STALL_AT="100")
    assert store.read(database) == []


def test_refresh_checks_winners_again_without_a_search(python, tmp_path, database):
    write_target(tmp_path, ["slow", "good", "declines"], [1024])
    python(*QUICK_ON_TARGET)
    (row,) = store.read(database)
    store.save(database, [replace(row, source_hash="older", toolchain="older")])
    (tmp_path / "log").unlink()
    refresh = (*QUICK_TUNER, "--target", "mine.py", "--refresh")

    python(*refresh)
    (fresh,) = store.read(database)
    assert (fresh.config, fresh.source_hash, fresh.toolchain) == (
        row.config,
        row.source_hash,
        row.toolchain,
    )
    assert "declines" not in (tmp_path / "log").read_text()

    assert "Not refreshed, 1 of emulated's rows" in python(*QUICK_TUNER, "--refresh").stdout

    python(*refresh, status=1, BREAK="1")
    assert store.read(database)[0].config == {"mode": "slow"}


@pytest.mark.parametrize(("fault", "kept"), [("raise NotImplementedError", 1), ("1 / 0", 0)])
def test_refresh_removes_a_row_only_for_a_fault(python, tmp_path, database, fault, kept):
    write_target(tmp_path, ["good"], [100])
    python(*QUICK_ON_TARGET)
    target = tmp_path / "mine.py"
    target.write_text(target.read_text().replace("out = torch.empty_like(x)", fault))
    output = python(*QUICK_TUNER, "--target", "mine.py", "--refresh", status=1 - kept).stdout
    assert (len(store.read(database)), "its row is removed" in output) == (kept, not kept)


@pytest.mark.parametrize("command", [["db", "export"], ["report"]], ids=str)
def test_a_missing_database_does_not_empty_the_output(tmp_path, command):
    (output := tmp_path / "kept").write_text("rows")
    result = CliRunner().invoke(main, [*command, "-o", str(output)])
    assert (result.exit_code, output.read_text()) == (2, "rows")


def test_several_gpus_work_side_by_side(python, tmp_path, database):
    write_target(tmp_path, ["slow", "good"], sizes := [4**n for n in range(3, 9)])
    two_devices = (
        "import torch; from tuner import machine; from tuner.cli.main import main\n"
        "machine.find_devices = lambda name: [torch.device('cpu')] * 2; main()"
    )
    output = python("-c", two_devices, *ON_TARGET[2:]).stdout
    assert "Keys: 6 tuned." in output
    workers = [searchers(tmp_path, size) for size in sizes]
    assert [len(each) for each in workers] == [1] * 6
    assert len(set().union(*workers)) == 2


def test_a_line_that_is_no_valid_call_stops_the_run_before_any_tuning(python, tmp_path, database):
    tensor = '{"shape": [%d], "dtype": "float32"}'
    line = '{"op": "add", "args": {"input": %s, "other": %s}}\n'
    lines = [line % (tensor % 3000, tensor % 3000), line % (tensor % 3, tensor % 4)]
    (tmp_path / "calls.jsonl").write_text("".join(lines))
    result = python(*TUNER, "--workload", "calls.jsonl", status=2)
    assert "calls.jsonl, line 2: add: shapes [3] (input) and [4] (other)" in result.stderr
    assert store.read(database) == []


def test_no_gpu_exits_2_and_offers_the_emulator(python):
    result = python("-m", "tuner", "--gpu", "h100", status=2, CUDA_VISIBLE_DEVICES="")
    assert re.fullmatch(r"--gpu h100: .* no CUDA device.* --gpu emulated .*\n", result.stderr)


def test_another_gpu_is_named(monkeypatch):
    monkeypatch.setattr(machine, "installed_gpus", lambda: ["NVIDIA A100", "NVIDIA H100 NVL"])
    assert machine.find_devices("H100") == [torch.device("cuda", 1)]
    with pytest.raises(UsageProblem, match=r"NVIDIA A100 and NVIDIA H100 NVL.*--gpu emulated"):
        machine.find_devices("h200")


def test_the_console_script_works_beside_a_tuner_of_the_users(python, tmp_path):
    (tmp_path / "tuner.py").write_text("raise SystemExit('not ours')")
    script = "import sys, tuned_kernels_cli; sys.exit(tuned_kernels_cli.main())"
    assert python("-P", "-c", script, "tuner", "db", "show", "--json").stdout == "[]\n"


def test_the_report_is_one_page_in_which_text_stays_text(database, tmp_path):
    hostile = "<script>alert(1)</script> $x^"
    call = {"op": hostile, "args": {}}
    store.save(database, [some_row(), some_row(1, call=call, config={"mode": hostile})])
    result = CliRunner().invoke(main, ["report", "-o", str(tmp_path / "page.html")])
    assert result.exit_code == 0, result.output
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    for figure in ("relu(f32[1])", "packed(threads=128, unroll=2)", "2×", "1.25×", "90%"):
        assert figure in page


def test_the_report_shows_arguments_in_the_ops_order(database):
    tensor = {"shape": [4], "dtype": "int64"}
    call = {"op": "index_select", "args": {"dim": 0, "index": tensor, "input": tensor}}
    assert "index_select(int64[4], 0, int64[4])" in render([some_row(call=call)], database)


def test_the_report_has_only_pytorchs_times_as_such_and_counts_a_call_once(database):
    steps = [some_row(n, call={"op": "nonzero", "args": {}}, torch_us=80.0) for n in (1, 2)]
    by_reference = some_row(3, call={"op": "random.xoshiro256", "args": {}}, torch_us=1.13e6)
    page = render([some_row(), *steps, by_reference], database)
    assert "<b>4×</b> speed-up over PyTorch" in page
    assert "1,130,000" not in page


def test_an_edge_that_does_not_fit_beside_its_entry_is_checked_alone(monkeypatch):
    alive = weakref.WeakSet()

    class Crowded(worker.Trial):
        def __init__(self, *args, **kwargs):
            if alive:
                raise torch.OutOfMemoryError
            super().__init__(*args, **kwargs)
            alive.add(self)

    monkeypatch.setattr(worker, "Trial", Crowded)
    serve = partial(worker.serve, None, torch.device("cpu"))
    call, edge = entry("relu", single(64)), entry("relu", single(80))
    with torch.enable_grad():  # A timing worker turns gradients off.
        (space,) = serve("open", call)
        forced = ForcedConfig("relu", space.incumbent.variant, space.incumbent.config)
        assert serve("confirm", Nearby(edge), forced).status == "timed"
        assert serve("admit", call, forced).status == "timed"
        assert serve("measure", call, math.inf).status == "timed"


def test_the_usual_calls_are_printed_as_a_workload(python, tmp_path):
    (path := tmp_path / "usual.jsonl").write_text(python("-m", "tuner.usual_calls").stdout)
    assert len(sources.read(path, Catalog(None))) == len(usual_calls())


@pytest.mark.gpu
def test_a_large_result_of_small_inputs_is_judged_on_the_gpu():
    tuning = TimingWorker(None, torch.device("cuda", 0))
    trials = [tuning._build(entry("pdist", single(count, 4)))[1] for count in (32, 4096)]
    assert [trial._inputs.args[0].device.type for trial in trials] == ["cpu", "cuda"]


def test_the_heaviest_keys_of_a_vast_workload_are_found_first():
    def key_info(call):
        asked.append(call)
        key = some_row(call.args["input"].shape[0].bit_length()).key
        return KeyInfo(key, H100, "", is_tuned=False), True

    asked, workload = [], [entry("relu", single(size)) for size in range(1, 30_001)]
    planner = Planner(workload, key_info)
    first = planner.next_tasks(seconds=0)
    assert (len(asked), planner.unseen) == (200, 29_800)
    assert [task.entry.args["input"].shape[0].bit_length() for task in first[:3]] == [15, 14, 13]
    assert len(first + planner.next_tasks(seconds=math.inf)) == 15
    assert planner.unseen == 0
