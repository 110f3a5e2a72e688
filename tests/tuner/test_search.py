"""The search, the final and the budget, on scripted times."""

import time
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from stored import H100, some_row

from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.gpu_names import answers_to
from tuner.measure.clock import Budget, Clock
from tuner.measure.worker import Final, KeyInfo, Measurement, Nearby, Space
from tuner.search import replay
from tuner.search.key_tuning import KeyTuning
from tuner.search.sampler import Search

TABLES = replay.read_tables(Path(__file__).parents[2] / "docs/results/search-tables.jsonl")


def blocks(count):
    return [Choice("only", {"block": 2**n}) for n in range(count)]


def test_no_configuration_is_illegal_or_tried_twice():
    table = TABLES[0]
    order = list(replay.searched(table, seed=0, from_defaults=True))
    assert order[: len(table.first)] == table.first
    assert len(order) == len(table.times)
    assert set(order) == table.times.keys()


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_the_search_comes_within_2_percent_in_a_fifth_of_the_trials(table):
    assert len(table.times) >= 200
    for seed in range(20):
        order = replay.searched(table, seed, from_defaults=True)
        assert replay.trials_needed(table, order) <= len(table.times) // 5


@pytest.mark.parametrize("count", [1, 2, 24])
def test_a_small_space_is_enumerated(count):
    search, asked = Search(blocks(count), []), []
    while choice := search.ask():
        asked.append(choice)
        search.tell(choice, "timed", 1.0)
    assert sorted(asked, key=blocks(count).index) == blocks(count)


def test_the_study_records_what_was_really_timed():
    search = Search(blocks(20), [])
    while choice := search.ask():
        search.tell(choice, "timed", choice.config["block"])
    assert all(trial.value == trial.params["block"] for trial in search.study.trials)


def test_a_declined_trial_does_not_count_towards_the_limit():
    choices = [Choice("only", {"block": n}) for n in range(1, 201)]
    search, timed = Search(choices, []), []
    while choice := search.ask():
        if choice.config["block"] % 25:
            search.tell(choice, "declined", None)
        else:
            search.tell(choice, "timed", 1.0)
            timed.append(choice)
    assert len(timed) == 8


def test_a_rerun_goes_further_than_the_trials_that_it_restores():
    choices = blocks(50)
    search, asked = Search(choices, first=[choices[0], choices[30]]), []
    for choice in [*choices[:20], choices[0], Choice("gone", {})]:
        search.restore(choice, "timed", 2.0)
    while choice := search.ask():
        asked.append(choice)
        search.tell(choice, "timed", 1.0)
    assert asked[0] == choices[30]
    assert len(asked) == search.limit
    assert set(asked).isdisjoint(choices[:20])
    assert [trial.value for trial in search.study.trials] == [2.0] * 20 + [1.0] * search.limit


class PassingChecker:
    accounted = staticmethod(nullcontext)

    def start(self, candidate, how):
        return SimpleNamespace(failure=None, passed=[{}])

    start_lending = start

    def wait(self, check):
        return None

    def count_case(self):
        pass


class ScriptedClient:
    """`trial` and `final` give each block's time. Blocks in `wrong` fail at an edge."""

    lost_seconds, target, checker = 0.0, None, PassingChecker()

    def __init__(self, trial, final, wrong=()):
        self.trial, self.final, self.wrong = trial, final, wrong

    def compile(self, kernels):
        (done := Future()).set_result(None)
        return done

    def measure(self, entry, forced, too_slow_us):
        time_us = self.trial[forced.config["block"]]
        return Measurement("pruned" if time_us > too_slow_us else "timed", time_us)

    def race(self, entry, finalists, with_baseline):
        return Final([self.final[each.config["block"]] for each in finalists], 20.0, None)

    def nearby(self, entry):
        return [Nearby(entry)], []

    def free_memory(self):
        pass

    def confirm(self, entry, forced):
        return Measurement("wrong" if forced.config["block"] in self.wrong else "timed")


def winning_block(client):
    choices = blocks(len(client.trial))
    info = KeyInfo(some_row().key, H100, "", is_tuned=False)
    space = Space(info, {each: [] for each in choices}, choices[:1], choices[0], {"only": ""}, "")
    tuning = KeyTuning(client, Entry("relu", {}), space)
    tuning.search_until(time.monotonic() + 100, lambda trial, trials: None)
    row = tuning.decide().row
    return row and row.config["block"]


def test_a_lucky_trial_loses_the_final():
    assert winning_block(ScriptedClient({1: 10, 2: 5, 4: 8}, {1: 10, 2: 11, 4: 8})) == 4


def test_a_tie_keeps_the_incumbent():
    assert winning_block(ScriptedClient({1: 10, 2: 5}, {1: 10, 2: 9.95})) == 1


def test_a_winner_that_is_wrong_at_an_edge_gives_way_to_the_next_fastest():
    times = {1: 10.0, **{2**n: float(n) for n in range(1, 8)}}
    assert winning_block(ScriptedClient(times, times, wrong={2, 4, 8, 16, 32})) == 64
    assert winning_block(ScriptedClient(times, times, wrong=times)) is None


def test_the_budget_goes_where_there_is_most_to_gain():
    def seconds(weight, headroom):
        end = time.monotonic() + 1000
        budget = Budget(Clock(end, cutoff=end), headrooms=[0.2] * 50)
        return budget.seconds_for(weight, headroom, weight_to_come=10)

    assert seconds(10, 0.2) == pytest.approx(500, abs=1)
    assert seconds(1, 0.2) < seconds(10, 0.05) < seconds(10, 0.2) < seconds(10, 0.8) < 1000


@pytest.mark.parametrize("seconds", [5, 25, 300, 3600])
def test_work_ends_within_a_tenth_of_the_budget(seconds):
    clock = Clock.for_budget(0, seconds)
    assert 0.9 * seconds < clock.end < clock.cutoff < 1.05 * seconds


def test_one_gpu_has_many_names():
    for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H100 NVL"):
        assert answers_to(name, "h100")
        assert answers_to(name, name)
    assert answers_to("NVIDIA GeForce RTX 4090", "rtx4090")
    assert not answers_to("NVIDIA H100 NVL", "h100-pcie")
    assert not answers_to("NVIDIA A100-SXM4-80GB", "a10")
    assert not answers_to("NVIDIA GH200 480GB", "h200")
