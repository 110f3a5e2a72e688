"""Large cases in parallel processes share a GPU's memory."""

import multiprocessing
from contextlib import contextmanager

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import tuned_kernels as kernels
from conformance.engine import runner
from conformance.engine.memory_budget import release_memory, reserved
from conformance.subjects import make_subject

CAPACITY = 10
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def holder(tmp_path):
    """Starts a process that asks for some units, and sets its `holds` once it has them."""
    processes = []

    def hold(units, holds):
        with reserved(tmp_path / "ledger", units, CAPACITY):
            holds.set()
            FORK.Event().wait()

    def start(units):
        holds = FORK.Event()
        processes.append(process := FORK.Process(target=hold, args=(units, holds)))
        process.holds = holds
        process.start()
        return process

    yield start
    for process in processes:
        process.kill()
        process.join()


def test_those_that_fit_hold_together_and_the_next_waits_for_one_to_end(holder):
    first, second = holder(4), holder(6)
    assert first.holds.wait(60)
    assert second.holds.wait(60)
    third = holder(1)
    assert not third.holds.wait(0.3)
    second.kill()
    assert third.holds.wait(60)


def test_more_than_there_is_gets_all_of_it(holder):
    assert holder(CAPACITY + 5).holds.wait(60)
    assert not holder(1).holds.wait(0.3)


@pytest.mark.parametrize("takes_it", [True, False])
def test_a_case_holds_no_memory_once_its_room_is_given_back(monkeypatch, takes_it):
    storages, were_freed = [], []

    def only(input, *args, **kwargs):
        storages.append(StorageWeakRef(input.untyped_storage()))
        return takes_it

    @contextmanager
    def within_memory_budget(recipes, device):
        yield
        release_memory()
        were_freed.extend(each.expired() for each in storages)

    monkeypatch.setattr(runner, "within_memory_budget", within_memory_budget)
    subject = make_subject(kernels.relu, only=only)
    runner.CaseRunner(subject, torch.device("cpu"), every_variant=False).run_case({})
    assert were_freed == ([True, True] if takes_it else [True])
