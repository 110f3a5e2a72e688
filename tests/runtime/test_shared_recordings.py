"""What `record` leaves when processes share its path, or when it has nothing to write."""

import json
import multiprocessing
import os
import signal
import time

import pytest
import torch
from processes import in_child, names_in, start, status_of

import tuned_kernels as kernels
from tuned_kernels.tuning import runs
from tuning_db import json_records

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path, monkeypatch):
    for name in sum(runs._RANK_VARIABLES, ()):
        monkeypatch.delenv(name, raising=False)
    call(1)  # So that no child has to build the kernel.
    (tmp_path / "out").mkdir()
    return tmp_path / "out/calls.jsonl"


@pytest.fixture
def _attributes(path):
    try:
        os.setxattr(path.parent, "user.test", b"")
    except OSError:
        pytest.skip("needs a file system with extended attributes")


def call(size):
    kernels.relu(torch.ones(size))


def record(path, *sizes):
    with kernels.record(path):
        for size in sizes:
            call(size)


def counts(path):
    lines = list(map(json.loads, path.read_text().splitlines()))
    found = {each["args"]["input"]["shape"][0]: each["count"] for each in lines}
    assert len(found) == len(lines)
    return found


def program(function, *args, **environment):
    """Starts a child that takes itself for a new interpreter, without the cost of one."""

    def run():
        os.environ.update(environment)
        runs._importer = os.getpid()
        function(*args)

    return start(run)


def run_program(function, *args, **environment):
    assert status_of(program(function, *args, **environment)) == 0


def test_blocks_that_overlap_leave_the_calls_of_all(path):
    def rank(size):
        with kernels.record(path):
            call(size), call(100)
            barrier.wait()

    run_program(record, path, 99)
    barrier = FORK.Barrier(4)
    assert list(map(status_of, [program(rank, size) for size in (2, 3, 4, 5)])) == [0] * 4
    assert counts(path) == {2: 1, 3: 1, 4: 1, 5: 1, 100: 4}
    assert names_in(path.parent) == [path.name]


def late_and_early(path, **environment):
    """One process is alive, and not yet in its block, while another records."""
    go = FORK.Event()
    late = program(lambda: (go.wait(), record(path, 3)), **environment)
    time.sleep(0.05)  # A process's start is known only to a clock tick.
    run_program(record, path, 2)
    go.set()
    assert status_of(late) == 0


@pytest.mark.usefixtures("_attributes")
def test_processes_that_were_started_together_share_a_run(path):
    late_and_early(path)
    assert counts(path) == {2: 1, 3: 1}


@pytest.mark.parametrize(("rank", "size"), runs._RANK_VARIABLES)
def test_a_late_rank_needs_no_extended_attribute(path, rank, size, monkeypatch):
    monkeypatch.setattr(os, "setxattr", lambda *args: None)
    late_and_early(path, **{rank: "1", size: "2"})
    assert counts(path) == {2: 1, 3: 1}


@pytest.mark.usefixtures("_attributes")
def test_ranks_may_run_in_turn_and_the_next_launch_starts_afresh(path):
    for sizes in ((2, 3), (4, 5)):
        for rank, size in enumerate(sizes):
            run_program(record, path, size, RANK=str(rank), WORLD_SIZE="2")
        assert counts(path) == dict.fromkeys(sizes, 1)


def test_a_later_run_replaces_the_file(path):
    run_program(record, path, 2)
    run_program(record, path, 3)
    assert counts(path) == {3: 1}
    record(path, 4)  # This process is older than both, but was not started with them.
    assert counts(path) == {4: 1}


def test_a_second_block_replaces_only_its_own_processs_calls(path):
    with kernels.record(path):
        run_program(record, path.with_name("other"), 2)
        path.with_name("other").replace(path)
        call(3)
    record(path, 4)
    assert counts(path) == {4: 1, 2: 1}


@pytest.mark.usefixtures("_attributes")
def test_children_that_record_in_turn_are_one_run(path):
    in_child(record, path, 2)
    in_child(record, path, 3)
    assert counts(path) == {2: 1, 3: 1}


def test_the_calls_of_children_forked_within_the_block_are_kept(path):
    with kernels.record(path):
        call(2)
        with FORK.Pool(2) as pool:  # Its workers are terminated.
            pool.map(call, [3] * 10)
        in_child(lambda: [call(4) for _ in range(1000)])
    found = counts(path)
    assert 984 <= found.pop(4) <= 1000
    assert found == {2: 1, 3: 10}


def test_a_child_that_ends_the_block_too_repeats_no_call(path):
    block = kernels.record(path)
    with block:
        call(2)
        in_child(lambda: (call(3), block.__exit__(None, None, None)))
    assert counts(path) == {2: 1, 3: 1}


def test_with_no_call_the_old_file_stays_and_a_warning_says_why(path):
    record(path, 2)
    with pytest.warns(UserWarning, match=r"only under kernels.enable"), kernels.record(path):
        torch.ones(3).relu()
    failure = pytest.warns(UserWarning, match="KeyError ended the block before any call")
    with failure, pytest.raises(KeyError), kernels.record(path):
        raise KeyError
    assert counts(path) == {2: 1}


def test_with_no_call_and_no_old_file_there_is_an_empty_one(path):
    with pytest.warns(UserWarning, match="no call was written"):
        record(path)
    assert path.read_text() == ""


def test_sigterm_within_the_block_leaves_the_old_file_and_no_litter(path):
    def terminated():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with kernels.record(path):
            call(3)
            signal.raise_signal(signal.SIGTERM)

    record(path, 2)
    in_child(terminated, status=-signal.SIGTERM)
    assert (names_in(path.parent), counts(path)) == ([path.name], {2: 1})


def test_a_recording_keeps_within_the_limit_that_its_reader_has(path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORDS", 2)
    with pytest.warns(UserWarning, match="beyond the 2 most frequent"):
        record(path, 2, 3, 3, 4, 4)
    assert counts(path) == {3: 2, 4: 2}
