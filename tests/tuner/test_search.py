"""The search, the final and the budget, on scripted times."""

import itertools
import math
import random
import time
from collections import deque
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import torch
from stored import H100, some_row

from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.gpu_names import answers_to
from tuner.measure.clock import Budget, Clock
from tuner.measure.worker import Final, KeyInfo, Measurement, Nearby, Space
from tuner.search import replay
from tuner.search.key_tuning import KeyTuning
from tuner.search.sampler import LOOKAHEAD, Search

TABLES = replay.read_tables(Path(__file__).parents[2] / "docs/results/search-tables.jsonl")


def blocks(count):
    return [Choice("only", {"block": 2**n}) for n in range(count)]


def tiles():
    """A rugged space of 5,120, in which one is within 2% of the best. Sizes that divide 64 win."""
    noise, times = random.Random(0), {}
    sizes, flags = (1, 2, 4, 8), (False, True)
    for x, y, z, w, shared, layout in itertools.product(
        range(8, 72, 8), sizes, sizes, sizes, flags, "abcde"
    ):
        misfit = abs(math.log2(x * y / 128)) + abs(math.log2(z / 4)) + abs(math.log2(w * y / 8))
        cost = (1 + misfit / 4) * (1.2 if 64 % x else 1) * (1 if shared == (z > 2) else 1.5)
        cost *= (1 if layout == "d" else 1.15) * (1 if y == 4 else 1.1) * noise.uniform(1, 1.05)
        config = {"x": x, "y": y, "z": z, "w": w, "shared": shared, "layout": layout}
        times[Choice("only", config)] = cost
    return replay.Table("tiles", times, [])


TILES = tiles()


def outcomes(search, measure):
    """Each choice with its status and time, asked for ahead as the tuner does."""
    pending = deque()
    while True:
        while len(pending) < LOOKAHEAD and (choice := search.ask()):
            pending.append(choice)
        if not pending:
            return
        status, time_us = measure(choice := pending.popleft())
        search.tell(choice, status, time_us)
        yield choice, status, time_us


def finds_the_best_tile(search, measure, trials):
    best = min(TILES.times, key=TILES.times.get)
    return any(each[0] == best for each in itertools.islice(outcomes(search, measure), trials))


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


@pytest.mark.parametrize("seed", range(5))
def test_the_best_of_thousands_is_found_in_150_trials(seed):
    assert replay.excess_after(TILES, replay.searched(TILES, seed, from_defaults=False), 150) == 0


def test_a_seed_decides_the_order():
    def order(seed):
        return list(itertools.islice(replay.searched(TABLES[0], seed, from_defaults=False), 30))

    assert order(0) == order(0) != order(1)


@pytest.mark.parametrize("seed", range(3))
def test_scattered_failures_and_rough_times_do_not_mislead(seed):
    chance = random.Random(seed)

    def measure(choice):
        if (time_us := TILES.times[choice]) < 1.1:
            return "timed", time_us
        if chance.random() < 0.3:
            return "wrong", None
        return "pruned", time_us * chance.uniform(1, 1.1)

    assert finds_the_best_tile(Search(list(TILES.times), [], seed), measure, 200)


def test_the_search_learns_where_trials_fail():
    def measure(choice):
        fails = choice.config["x"] * choice.config["y"] > 128
        return ("crash", None) if fails else ("timed", TILES.times[choice])

    assert sum(measure(each)[1] is None for each in TILES.times) > 0.3 * len(TILES.times)
    tried = itertools.islice(outcomes(Search(list(TILES.times), []), measure), 100)
    assert sum(status == "crash" for _, status, _ in tried) < 20


def test_restored_trials_guide_the_search():
    search = Search(list(TILES.times), [])
    slower = sorted(TILES.times, key=TILES.times.get)[1:]
    for choice in random.Random(0).sample(slower, 400):
        search.restore(choice, "timed", TILES.times[choice])
    assert finds_the_best_tile(search, lambda choice: ("timed", TILES.times[choice]), 25)


@pytest.mark.parametrize("outcome", [("timed", 1.0), ("timed", 0.0), ("error", None)])
def test_a_search_that_learns_nothing_reaches_its_limit(outcome):
    search = Search(blocks(200), [])
    assert len(list(outcomes(search, lambda choice: outcome))) == search.limit == 40


def test_settings_of_any_type_stay_apart_in_the_study(tmp_path):
    settings = [1, 1.0, True, "1", None, (1, 2), (1.0, 2), -3, 0.5, math.inf, 10**400]
    choices = [Choice("mixed", {"x": each}) for each in settings]
    choices += [
        Choice("mixed", {}),
        Choice("other", {"x": 1, "y": 0.5}),
        Choice("other", {"y": 2.5}),
    ]
    search = Search(choices, [])
    tried = list(outcomes(search, lambda choice: ("timed", 1.0 + choices.index(choice))))
    assert sorted(time_us for _, _, time_us in tried) == list(range(1, len(choices) + 1))
    stored = optuna.create_study(storage=f"sqlite:///{tmp_path}/studies.db")
    stored.add_trials(search.study.trials)
    for (choice, _, _), trial in zip(tried, stored.trials, strict=True):
        assert trial.params.keys() == {"(variant)", *choice.config}
        assert "x" not in choice.config or trial.params["x"] == repr(choice.config["x"])


def test_the_search_leaves_the_threads_of_torch_as_they_were():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        list(outcomes(Search(blocks(20), []), lambda choice: ("timed", choice.config["block"])))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_replay_says_how_far_off_each_seed_ends(capsys):
    choices = blocks(10)
    table = replay.Table("ten", dict(zip(choices, range(10, 20), strict=True)), choices[:2:-1])
    replay.print_comparison([table], seeds=2)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["ten", "2", "0", "80.0%", "80.0%", "80.0%"] in rows


def test_a_declined_trial_does_not_count_towards_the_limit():
    def measure(choice):
        block = choice.config["block"]
        return ("declined", None) if block % 25 else ("timed", block)

    search = Search([Choice("only", {"block": n}) for n in range(1, 201)], [])
    assert sum(status == "timed" for _, status, _ in outcomes(search, measure)) == 8


def test_a_rerun_goes_further_than_the_trials_that_it_restores():
    choices = blocks(50)
    search, asked = Search(choices, first=[choices[0], choices[30]]), []
    for choice in [*choices[:20], choices[0], Choice("gone", {})]:
        search.restore(choice, "timed", 2.0)
    search.restore(choices[30], "out of time", None)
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

    def race(self, entry, finalists):
        return Final([self.final[each.config["block"]] for each in finalists], 20.0, None)

    def nearby(self, entry):
        return [Nearby(entry)], []

    def free_memory(self):
        pass

    def compile_for(self, calls, forced):
        return self.compile([])

    def confirm(self, entry, forced):
        return Measurement("wrong" if forced.config["block"] in self.wrong else "timed")


def winning_block(client):
    choices = blocks(len(client.trial))
    info = KeyInfo(some_row().key, H100, "", is_tuned=False)
    space = Space(info, {each: [] for each in choices}, choices[:1], choices[0], {"only": ""}, "")
    tuning = KeyTuning(client, Entry("relu", {}), space)
    tuning.search_until(time.monotonic() + 100, lambda trial, trials: None)
    tuning.run_final()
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
    def seconds(weight, keys_to_come):
        end = time.monotonic() + 1000
        return Budget(Clock(end, cutoff=end)).seconds_for(weight, 10, keys_to_come)

    assert seconds(10, 5) == pytest.approx(500, abs=1)
    assert seconds(1, 5) < seconds(10, 5) < seconds(40, 5) < 1000
    assert seconds(1e-6, 5) == 4
    assert seconds(1e-6, 499) == pytest.approx(1.5, abs=0.1)  # The others need their turn.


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


def test_a_short_search_leaves_out_a_portable_variant_that_is_not_in_use():
    fast, portable = Choice("fast", {}), Choice("portable", {})
    info, hashes = KeyInfo(some_row().key, H100, "", is_tuned=False), {"fast": "", "portable": ""}

    def limit(incumbent, **how):
        space = Space(info, {fast: [], portable: []}, [fast, portable], incumbent, hashes, "")
        return KeyTuning(None, Entry("relu", {}), space, **how).search.limit

    assert [limit(fast), limit(fast, is_short=True), limit(portable, is_short=True)] == [2, 1, 2]
