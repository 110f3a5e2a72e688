"""Where a call's configuration comes from, and that no database can break a call."""

import os
import sqlite3
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from stored import some_row, winner_for

import tuned_kernels as kernels
from tuned_kernels.runtime.planning.call import Call
from tuning_db import exports, lookup, store
from tuning_db.rows import Gpu

X = torch.ones(4096)
STORED = {"threads": 128, "unroll": 2}


def source(x=X):
    return kernels.explain(kernels.relu, x).source


def test_a_missing_database_is_silent_and_stays_missing(database):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert source() == "default"
    assert not list(database.parent.iterdir())


def test_a_row_for_the_key_is_tuned_and_is_what_runs(database):
    store.save(database, [winner_for(kernels.relu, X)])
    choice = kernels.explain(kernels.relu, X)
    assert (choice.variant, choice.config, choice.source) == ("packed", STORED, "tuned")
    assert str(choice) == "packed(threads=128, unroll=2) [tuned]"
    assert source(torch.ones(4000)) == "tuned"
    assert torch.equal(kernels.relu(X), X)


def test_preload_gives_a_running_program_its_new_rows(database, tmp_path, monkeypatch):
    with kernels.record(tmp_path / "calls.jsonl"):
        kernels.relu(X)
    store.save(database, [winner_for(kernels.relu, X)])
    kernels.preload(tmp_path / "calls.jsonl", "cpu")
    planned, plan = [], Call.plan
    monkeypatch.setattr(Call, "plan", lambda *args: planned.append(args[1]) or plan(*args))
    kernels.relu(X)
    assert [choice.source for choice in planned] == ["tuned"]


def test_the_closest_sizes_are_nearest(database):
    far = winner_for(kernels.relu, torch.ones(2**15), config={"threads": 512, "unroll": 1})
    store.save(database, [far, winner_for(kernels.relu, torch.ones(2**11))])
    choice = kernels.explain(kernels.relu, X)
    assert (choice.config, choice.source) == (STORED, "nearest")
    assert source(torch.ones(2**22)) == "default"


def test_a_sibling_of_the_same_element_size_is_nearest(database):
    store.save(database, [winner_for(kernels.relu, X.int())])
    assert (source(), source(X.half())) == ("nearest", "default")


def test_only_the_same_architecture_lends(database):
    row = winner_for(kernels.relu, X)
    store.save(database, [replace(row, gpu=Gpu("NVIDIA H100 PCIe", "sm_90", 114))])
    assert source() == "default"
    store.save(database, [replace(row, gpu=replace(row.gpu, name="a twin"))])
    assert source() == "borrowed"
    store.save(database, [winner_for(kernels.relu, torch.ones(2**11))])
    assert source() == "nearest"


def test_shipped_rows_come_after_the_users(database, tmp_path, monkeypatch):
    (shipped := tmp_path / "shipped").mkdir()
    theirs = winner_for(kernels.relu, X, config={"threads": 512, "unroll": 1})
    (shipped / "emulated.jsonl").write_text(exports.dumps([theirs]))
    monkeypatch.setattr(lookup, "SHIPPED", shipped)
    assert (source(), kernels.explain(kernels.relu, X).config) == ("tuned", theirs.config)
    store.save(database, [winner_for(kernels.relu, X)])
    assert kernels.explain(kernels.relu, X).config == STORED


@pytest.mark.parametrize("lent_as", ["nearest", "borrowed"])
def test_a_shipped_row_is_lent_less_far_than_the_users(database, tmp_path, monkeypatch, lent_as):
    row = winner_for(kernels.relu, X)
    if lent_as == "borrowed":
        row = replace(row, gpu=replace(row.gpu, name="a twin"))
    (shipped := tmp_path / "shipped").mkdir()
    (shipped / "emulated.jsonl").write_text(exports.dumps([row]))
    monkeypatch.setattr(lookup, "SHIPPED", shipped)
    assert [source(X.repeat(times)) for times in (2, 4)] == [lent_as, "default"]
    store.save(database, [row])
    assert [source(X.repeat(times)) for times in (16, 32)] == [lent_as, "default"]


@pytest.mark.parametrize(
    "changes",
    [
        {"source_hash": "an older kernel"},
        {"config": {"threads": 100, "unroll": 2}},
        {"config": {"threads": "128>; system(); //", "unroll": 2}},
        {"config": {"threads": 128.0, "unroll": 2}},
        {"config": {"threads": 128}},
        {"variant": "tiled", "config": {"threads": 256, "tile_x": 64, "tile_y": 64}},
    ],
)
def test_a_row_that_does_not_apply_is_kept_but_not_used(database, changes):
    store.save(database, [winner_for(kernels.relu, X, **changes)])
    assert source() == "default"
    assert len(store.read(database)) == 1


def test_a_winner_is_not_applied_to_another_layout(database):
    store.save(database, [winner_for(kernels.relu, X)])
    assert source(torch.ones(8192)[::2]) == "default"


def test_a_damaged_database_warns_once(database):
    database.write_bytes(b"not a database" * 100)
    with pytest.warns(lookup.DatabaseWarning, match=str(database)) as warned:
        assert [source(torch.ones(size)) for size in (1, 100, 10_000)] == ["default"] * 3
    assert len(warned) == 1


def test_dispatch_needs_no_lock_and_writes_nothing(database):
    store.save(database, [winner_for(kernels.relu, X)])
    writer = sqlite3.connect(database)
    writer.execute("BEGIN EXCLUSIVE")
    with FileLock(f"{database}.lock"):
        before = sorted(database.parent.iterdir())
        database.parent.chmod(0o555)
        try:
            assert source() == "tuned"
            assert sorted(database.parent.iterdir()) == before
        finally:
            database.parent.chmod(0o755)
            writer.close()


def test_threads_read_while_a_writer_works(database):
    store.save(database, [winner_for(kernels.relu, X)])
    with ThreadPoolExecutor(4) as pool:
        writing = pool.submit(lambda: [store.save(database, [some_row(n)]) for n in range(20)])
        assert set(pool.map(lambda _: source(), range(300))) == {"tuned"}
        writing.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_reads_even_if_a_thread_held_the_lock(database):
    store.save(database, [winner_for(kernels.relu, X)])
    assert source() == "tuned"
    with lookup.lookups()[0]._lock:
        if (child := os.fork()) == 0:
            os._exit(source() != "tuned")
    assert os.waitpid(child, 0)[1] == 0


def test_a_lookup_does_the_same_work_however_many_rows_there_are(database):
    """Counted in steps of SQLite's machine, in the worst case: every row is a neighbour."""
    row = winner_for(kernels.relu, X, source_hash="retired")

    def steps_with(count):
        keys = (replace(row.key, op=f"op{n}") for n in range(count))
        store.save(database, (replace(row, key=key) for key in keys))
        source()
        steps = []
        lookup.lookups()[0]._connection.set_progress_handler(lambda: steps.append(1), 10)
        assert source() == "default"
        assert not steps  # The same key again makes no query.
        lookup.lookups()[0]._answers.clear()
        assert source() == "default"
        return len(steps)

    few = steps_with(100)
    assert 0 < steps_with(10_000) <= 1.1 * few


@pytest.mark.gpu
def test_dispatch_does_not_synchronise_during_capture(database):
    x, graph = torch.ones(12345, device="cuda"), torch.cuda.CUDAGraph()
    store.save(database, [winner_for(kernels.relu, x)])
    with torch.cuda.graph(graph):
        y = kernels.relu(x)
    graph.replay()
    assert source(x) == "tuned"
    assert torch.equal(y, x)
