"""Large cases in parallel processes share a GPU's memory."""

import multiprocessing

import pytest

from conformance.room import reserved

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
