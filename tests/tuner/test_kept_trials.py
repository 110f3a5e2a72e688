"""Trials that outlast a run, on a client whose times and faults are scripted."""

import re
import shutil
import sqlite3
import time
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from stored import H100, some_row

from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.tunable import tunable
from tuned_kernels.tuning.workload import Entry
from tuner.cli.main import main
from tuner.measure import conditions
from tuner.measure.clock import Clock, OutOfTime
from tuner.measure.worker import Final, KeyInfo, Measurement, Space
from tuner.search import kept_trials
from tuner.search.leases import LocalLeases
from tuner.search.options import Options
from tuner.search.progress import Display
from tuner.search.run import Run
from tuner.usual_calls.writing import entry, single
from tuning_db import exports, store

FORMATS = Path(__file__).parents[1] / "formats"
ENTRY = entry("relu", single(64))
KEY = replace(some_row().key, kin="launcher/1 mine.relu:4")


class Client:
    """Configuration `n` takes 100 + n µs, unless `faults` or `wrong_at_an_edge` has it."""

    device, target, lost_seconds = torch.device("cpu"), None, 0.0

    def __init__(self, database, size=30, faults=(), wrong_at_an_edge=(), lasts=None, **changes):
        self._database, self._faults, self._wrong = database, dict(faults), wrong_at_an_edge
        self._choices = [Choice("launcher", {"n": n}) for n in reversed(range(size))]
        self._lasts, self._changes = lasts, changes
        self.measured, self.raced, self.checked = [], [], []
        passed = SimpleNamespace(failure=None, is_done=True, passed=[{}])
        self.checker = SimpleNamespace(
            start=lambda *_: passed, wait=lambda _: None, accounted=nullcontext, count_case=int
        )

    def key_info(self, entry):
        source = self._changes.get("source_hashes", {"launcher": "source"})["launcher"]
        is_tuned = any(row.source_hash == source for row in store.read(self._database))
        return KeyInfo(KEY, H100, "", is_tuned, space=str(len(self._choices))), True

    def open(self, entry):
        rows = store.read(self._database)
        first = [self._choices[0], *(Choice(row.variant, row.config) for row in rows)]
        kernels, info = dict.fromkeys(self._choices, ()), self.key_info(entry)[0]
        space = Space(info, kernels, first, first[-1], {"launcher": "source"}, "", "conditions")
        return [replace(space, **self._changes)]

    def compile(self, kernels):
        (done := Future()).set_result(None)
        return done

    def measure(self, entry, forced, too_slow_us):
        if len(self.measured) == self._lasts:
            raise OutOfTime
        self.measured.append(n := forced.config["n"])
        return Measurement(self._faults[n], None, WHY) if n in self._faults else timed(n)

    def race(self, entry, finalists):
        self.raced = [each.config["n"] for each in finalists]
        return Final([timed(n).time_us for n in self.raced], None, None)

    def nearby(self, entry):
        return [SimpleNamespace(entry=entry)], None

    def compile_launches(self, calls, forced):
        pass

    def confirm(self, nearby, forced):
        self.checked.append(n := forced.config["n"])
        return Measurement("wrong", None, "at the edge") if n in self._wrong else timed(n)

    def free_memory(self):
        pass


WHY = "<script>'); DROP TABLE searches; --"


def timed(n):
    return Measurement("timed", 100.0 + 2 * n)


@pytest.fixture
def run(database):
    def once(budget=1000, timeout=15, **script):
        client, clock = Client(database, **script), Clock.for_budget(time.monotonic(), 9999)
        options = Options(budget=budget, timeout=timeout, database=database)
        with suppress(OutOfTime):
            Run(client, options, LocalLeases(database), clock, Display()).tune([ENTRY])
        return client

    return once


def winner(database):
    return [row.config["n"] for row in store.read(database)]


def test_only_a_larger_budget_goes_on_and_only_with_what_is_untried(run, database):
    first = run().measured
    assert (len(first), run().measured, run(budget=999).measured) == (24, [], [])
    second = run(budget=2000)
    assert set(first + second.measured) == set(range(30))
    assert len(second.measured) <= 6 + 2 + 4  # The default, the incumbent and the finalists too.
    assert set(second.raced) <= set(second.measured)
    assert (winner(database), second.checked) == ([0], [0])
    assert run(budget=4000).measured == []


def test_a_wider_space_goes_on_whatever_the_budget(run):
    run(size=20)
    assert set(run(size=22).measured) == {21, 20, 0, 1, 2, 3}


def test_a_run_that_ends_before_its_winner_keeps_its_trials(run, database):
    first = run(size=20, lasts=12).measured
    assert winner(database) == []
    assert len(set(first) & set(run(size=20, budget=10).measured)) <= 1 + 4
    assert winner(database) == [0]


def test_trials_are_saved_while_the_search_goes_on(run, database, monkeypatch):
    monkeypatch.setattr(kept_trials, "_SAVING_SECONDS", -1)
    monkeypatch.setattr(Client, "nearby", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(size=5)
    assert [(len(x.trials), x.budget) for x in store.read_searches(database)] == [(5, None)]


@pytest.mark.parametrize(
    "change", [{"source_hashes": {"launcher": "edited"}}, {"conditions": "another compiler"}]
)
def test_trials_under_other_conditions_are_not_reused(run, change):
    run(size=20)
    assert len(run(size=21, **change).measured) == 21


def test_the_conditions_are_the_exact_call_the_gpu_and_the_compilers(monkeypatch):
    def of(size=64, count=1):
        call = capture(tunable(like="relu", space={"a": [1]})(lambda x, a: x), torch.ones(size))
        conditions._compilers.cache_clear()
        return conditions.conditions_of(Entry("f", {"x": single(size)}, count), call, [call])

    found = [of(), of(size=65)]
    assert of(count=9) == found[0]
    with monkeypatch.context() as patch:
        patch.setattr(conditions.metadata, "version", lambda name: "99")
        found.append(of())
        patch.setattr(conditions, "toolchain", lambda device: "another")
        found.append(of())
        patch.setattr(conditions, "repr", lambda gpu: "another", raising=False)
        found.append(of())
    assert (len(set(found)), of()) == (5, found[0])


def test_an_earlier_time_never_wins_unless_it_is_right_now(run, database):
    run(size=20)
    later = run(size=21, faults={0: "crash", 1: "wrong"}, wrong_at_an_edge=range(2, 9))
    assert winner(database) == [9]
    assert 9 in later.measured
    assert set(run(size=22).measured) == {21, 9, 10, 11, 12}


def test_a_hang_is_tried_again_under_a_longer_timeout(run):
    run(size=10, faults={7: "hang", 6: "crash"})
    assert {6, 7} & set(run(size=11).measured) == set()
    assert {6, 7} & set(run(size=12, timeout=60).measured) == {7}


def test_where_nothing_was_right_everything_is_tried_again(run, database):
    run(size=5, faults=dict.fromkeys(range(5), "error"))
    assert (winner(database), len(run(size=5).measured), winner(database)) == ([], 5, [0])


def test_a_sparse_space_is_searched_whole_and_its_declined_default_never_wins(run, database):
    client = run(size=200, faults={n: "declined" for n in range(200) if n % 25 != 3})
    assert (len(client.measured), winner(database)) == (200, [3])
    assert store.read(database)[0].default_us is None


def test_the_report_plots_each_parameter_and_says_why_trials_failed(run, tmp_path):
    run(size=8, faults={5: "crash", 4: "crash", 3: "declined"}, wrong_at_an_edge=[0])
    assert CliRunner().invoke(main, ["report", "-o", str(tmp_path / "page")]).exit_code == 0
    page = (tmp_path / "page").read_text()
    marks = re.findall(r'class="(timed|winner)" cx="(\d+)" cy="(\d+)"', page)
    points = sorted((int(x), -int(y), kind) for kind, x, y in marks)
    assert [kind for *_, kind in points] == ["winner", "timed", "timed", "timed"]
    assert points == sorted(points, key=lambda point: point[1])  # Slower is higher.
    assert page.count('<path class="rejected"') == 4
    assert re.search(r"<td>crash</td>\s*<td[^>]*>2</td>.*?&lt;script&gt;", page, re.S)
    assert ("at the edge" in page, "<script" in page) == (True, False)


def test_pruning_everything_forgets_the_trials(run, database):
    for faults in ({}, dict.fromkeys(range(5), "wrong")):
        run(size=5, faults=faults)
        CliRunner().invoke(main, ["db", "prune", "--all", "--dry-run"])
        assert store.read_searches(database)
        CliRunner().invoke(main, ["db", "prune", "--all"])
        assert not store.read_searches(database)


@pytest.mark.parametrize(
    "damage",
    ["trials = '[1]'", "trials = '{'", "untried = 'x'", "trials = replace(trials, '100.0', '-1')"],
)
def test_a_damaged_search_is_done_again(run, database, damage):
    run(size=8)
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(f"UPDATE searches SET {damage}")
    store.save(database, [replace(store.read(database)[0], source_hash="older")])
    assert len(run(size=8).measured) == 8


def test_a_database_of_version_1_gains_trials_and_stays_of_version_1(run, database):
    shutil.copy(FORMATS / "database-1.db", database)
    assert store.read_searches(database) == []
    shutil.copy(FORMATS / "database-1-with-searches.db", database)
    (search,) = store.read_searches(database)
    assert [each.status for each in search.trials] == ["timed", "crash", "timed"]
    shutil.copy(FORMATS / "database-1.db", database)
    store.save(database, [], [search])
    assert store.read(database) == exports.read(FORMATS / "export-1.jsonl")
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
