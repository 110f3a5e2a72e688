"""The order of a workload's keys and of their checks, on a scripted client."""

import time
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from stored import H100, some_row

from conformance.engine.worker import Worker
from tuned_kernels.runtime.backends.building import core_count
from tuned_kernels.runtime.backends.cuda import nvrtc
from tuned_kernels.runtime.variant import Choice
from tuner.measure import clock as clocks
from tuner.measure.client import WorkerClient
from tuner.measure.clock import Clock, OutOfTime
from tuner.measure.worker import Final, KeyInfo, Measurement, Space, TimingWorker
from tuner.search.leases import LocalLeases
from tuner.search.options import Options
from tuner.search.progress import Display
from tuner.search.run import Run
from tuner.usual_calls.writing import entry, single
from tuning_db import store

CHOICES = [Choice("launcher", {"n": n}) for n in reversed(range(10))]


def size_of(call):
    return call.args["input"].shape[0]


class Client:
    """`glances` has each size's time and roof. A check ends only when it is waited for."""

    device, target, lost_seconds = torch.device("cpu"), None, 0.0

    def __init__(self, database, glances, wrong=(), out_of_time_at=None):
        self._database, self._glances, self._wrong = database, glances, wrong
        self._out_of_time_at, self.events = out_of_time_at, []
        self.checker = SimpleNamespace(
            start=lambda candidate, _: SimpleNamespace(failure=None, is_done=False, passed=[{}]),
            wait=lambda _: None,
            accounted=nullcontext,
            count_case=int,
        )

    def sizes(self, kind):
        return list(dict.fromkeys(size for each, size in self.events if each == kind))

    def key_info(self, call):
        key = replace(some_row(size_of(call)).key, kin="launcher/1 mine.relu:4")
        is_tuned = any(row.key == key for row in store.read(self._database))
        return KeyInfo(key, H100, "", is_tuned), True

    def compile(self, kernels):
        (done := Future()).set_result(None)
        return done

    def compile_launches(self, calls, forced):
        pass

    def compile_ahead(self, call, choices):
        self.events.append(("compile", size_of(call)))
        return []

    def glance(self, call):
        self.events.append(("glance", size_of(call)))
        time_us, roof_us = self._glances[size_of(call)] or (None, 0)
        return Measurement("timed" if time_us else "crash", time_us, roof_us=roof_us)

    def open(self, call):
        info, kernels = self.key_info(call)[0], dict.fromkeys(CHOICES, ())
        return [Space(info, kernels, CHOICES[:1], CHOICES[0], {"launcher": "source"}, "", "same")]

    def measure(self, call, forced, too_slow_us):
        if size_of(call) == self._out_of_time_at:
            raise OutOfTime
        self.events.append(("search", size_of(call)))
        return Measurement("timed", 100.0 + 5 * forced.config["n"])

    def race(self, call, finalists):
        return Final([100.0 + 5 * each.config["n"] for each in finalists], None, None)

    def nearby(self, call):
        return [SimpleNamespace(entry=call)], None

    def confirm(self, nearby, forced):
        self.events.append(("check", size_of(nearby.entry)))
        return Measurement("wrong" if forced.config["n"] in self._wrong else "timed")

    def free_memory(self):
        pass


@pytest.fixture
def run(database):
    def once(glances, seconds_per_key=15, counts=(), **script):
        client = Client(database, glances, **script)
        clock = Clock.for_budget(time.monotonic(), seconds_per_key * len(glances))
        calls = [replace(entry("relu", single(n)), count=dict(counts).get(n, 1)) for n in glances]
        options = Options(budget=100, timeout=15, database=database)
        with suppress(OutOfTime):
            Run(client, options, LocalLeases(database), clock, Display()).tune(calls)
        return client

    return once


def test_keys_are_searched_by_the_time_above_the_roof_and_not_by_their_bytes(run):
    glances = {4_000_000: (100, 99), 2_000_000: (90, 50), 1000: (10, 1), 100: (500, 1)}
    client = run(glances, counts={1000: 10})
    assert client.sizes("search") == [100, 1000, 2_000_000, 4_000_000]
    kinds = [kind for kind, _ in client.events]
    assert kinds[:8] == ["compile"] * 4 + ["glance"] * 4


def test_a_key_that_fails_its_first_timing_is_still_searched(run, database):
    assert set(run({10: (5, 1), 20: None, 30: (9, 1)}).sizes("search")) == {10, 20, 30}
    assert len(store.read(database)) == 3


def test_with_ample_time_each_key_is_finished_before_the_next(run):
    client = run(dict.fromkeys((30, 20, 10)), seconds_per_key=1000)
    assert client.sizes("glance") == []
    assert list(dict.fromkeys(client.events)) == [
        (kind, size) for size in (30, 20, 10) for kind in ("search", "check")
    ]


def test_winners_are_checked_by_what_they_gain_and_none_escapes(run, database):
    glances = {30: (900, 0), 20: (20, 0), 10: (1, 0)}
    client = run(glances, counts={20: 3, 10: 5}, wrong={0})
    assert client.sizes("search") == [30, 20, 10]
    assert client.events.index(("check", 10)) > client.events.index(("search", 10))
    assert client.sizes("check") == [10, 20, 30]
    assert [row.config for row in store.read(database)] == [{"n": 1}] * 3


def test_when_half_the_time_is_gone_only_large_gains_hold_up_the_search(run, monkeypatch):
    measure, spent = Client.measure, set()

    def slowly(client, call, *rest):
        spent.add(size_of(call))
        return measure(client, call, *rest)

    monkeypatch.setattr(Client, "measure", slowly)
    monkeypatch.setattr(Clock, "remaining", property(lambda _: 45 - 13 * len(spent)))
    client = run({30: (9000, 0), 20: (2, 0), 10: (1, 0)}, counts={20: 1000})
    assert [each for each in dict.fromkeys(client.events) if each[0] in ("search", "check")] == [
        *(("search", 30), ("search", 20), ("check", 20)),
        *(("search", 10), ("check", 30), ("check", 10)),
    ]


def test_a_winner_whose_check_was_cut_off_is_not_stored_and_keeps_its_trials(run, database):
    glances = {30: (30, 0), 20: (20, 0), 10: (10, 0)}
    run(glances, out_of_time_at=10)
    assert store.read(database) == []
    assert [len(each.trials) for each in store.read_searches(database)] == [10, 10]
    again = run(glances)  # The leases are free, too.
    assert len(store.read(database)) == 3
    assert again.events.count(("search", 30)) < 10


def test_a_search_that_had_too_little_time_goes_on_at_the_same_budget(run, monkeypatch):
    glances = {20: (20, 0), 10: (10, 0)}
    with monkeypatch.context() as hurried:
        hurried.setattr(clocks.Budget, "seconds_for", lambda *_: 0.0)
        assert run(glances).events.count(("search", 20)) == 2
    assert run(glances).sizes("search") == [20, 10]
    assert run(glances).sizes("search") == []


def test_a_worker_times_a_call_as_it_is_dispatched():
    call, timer = entry("relu", single(64)), TimingWorker(None, torch.device("cpu"))
    assert timer.glance(call).time_us > 0
    (space,) = timer.open(call)
    assert timer.first_kernels(call, 1) == [space.kernels[space.incumbent]]


def test_a_batch_of_compiles_ends_with_the_budget(monkeypatch):
    clock, built = Clock.for_budget(time.monotonic(), 100), []
    monkeypatch.setattr(nvrtc, "load", lambda kernel, _: (built.append(kernel), clock.stop()))
    with closing(Worker("json")) as worker:
        client = WorkerClient(worker, None, torch.device("cpu"), clock, timeout=1)
        with closing(client):
            client._build(range(1000), "sm_90")
    assert 1 <= len(built) <= core_count()
