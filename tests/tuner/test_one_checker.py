"""What `conformance.check` would reject, the tuner does not store."""

import json
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from operator import methodcaller

import pytest
import torch
from tuning import ON_TARGET, TUNER
from zoo import ZOO, tunables
from zoo.usual import usual_call

import tuned_kernels as kernels
from conformance.engine.forcing import ForcedConfig
from conformance.engine.groups import Group, runs_at
from conformance.engine.remote import RemoteRunner
from conformance.engine.report import Report
from conformance.engine.runner import CaseRunner, Outcome
from conformance.engine.worker import Worker
from conformance.pytest_support.suites import Settings
from conformance.subjects import make_subject
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.tuning.recording import entry_for
from tuner.measure import selection
from tuner.measure.check_queue import Check, Urgency
from tuner.measure.client import WorkerClient
from tuner.measure.clock import Clock
from tuner.measure.scopes import Candidate, Scope
from tuner.measure.worker import Final, Measurement
from tuner.search.leases import LocalLeases
from tuner.search.options import Options
from tuner.search.progress import Display
from tuner.search.run import Run
from tuner.workloads import sources
from tuner.workloads.catalog import Catalog
from tuning_db import store

pytestmark = pytest.mark.slow


class FaultsAreFastest(WorkerClient):
    def measure(self, entry, forced, too_slow_us):
        measurement = super().measure(entry, forced, too_slow_us)
        return measurement._replace(time_us=measurement.time_us and self._time(forced))

    def race(self, entry, finalists):
        return Final(list(map(self._time, finalists)), None, None)

    def _time(self, forced):
        return 2.0 if forced.config["setting"] == "honest" else 1.0


class HonestIsTrusted(FaultsAreFastest):
    """A pass takes far longer than a failure, so most honest settings wait for `--depth full`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        start, passed = self.checker.start, Check(lambda check: iter(()))
        passed.is_done = True
        self.checker.start = lambda each, *args: (
            passed if "honest" in each.config else start(each, *args)
        )

    def confirm(self, nearby, forced):
        is_honest = forced.config["setting"] == "honest"
        return Measurement("timed") if is_honest else super().confirm(nearby, forced)


@pytest.fixture(scope="module")
def worker():
    with closing(Worker(__name__)) as started:
        yield started


@pytest.mark.parametrize("name", tunables.GROUPS)
def test_the_honest_setting_beats_each_faster_one_of_the_zoo(name, worker, database, request):
    function, (args, _) = getattr(tunables, name), usual_call(ZOO[name].claims)
    clock, display = Clock.for_budget(time.monotonic(), 900), Display()
    is_whole = name == "argmax_compares_as_float" or Settings.of(request.config).depth == "full"
    kind = FaultsAreFastest if is_whole else HonestIsTrusted
    client = kind(worker, "zoo.tunables", torch.device("cpu"), clock, timeout=60)
    with closing(client):
        run = Run(
            client,
            Options(budget=600, timeout=60, database=database),
            LocalLeases(database),
            clock,
            display,
        )
        run.tune([entry_for(name, function, args, {})])
    (result,) = display.results
    assert result.limit is None
    faults = result.trials.total() - result.trials["timed"] - result.trials["pruned"]
    assert faults - result.trials["declined"] == len(tunables.GROUPS[name])
    assert str(kernels.explain(function, *args)) == "launcher(setting=honest) [tuned]"


LAUNCHER = """
import time, torch, conformance, tuned_kernels as kernels

@kernels.tunable(like="relu", space={{"mode": ["slow", "fast"]}}, dtypes=[torch.float32], {claims})
def my_relu(x, *, mode):
    time.sleep(0.01 * (mode == "slow" and x.shape in ((48, 40), (600_000,))))
    {body}
    return x.relu()
"""


@pytest.fixture
def tune(python, tmp_path, database):
    def tuned(body, claims="", shapes=([48, 40],), status=0):
        (tmp_path / "mine.py").write_text(LAUNCHER.format(body=body, claims=claims))
        tensors = ({"shape": shape, "dtype": "float32"} for shape in shapes)
        lines = (json.dumps({"op": "my_relu", "args": {"x": x}}) for x in tensors)
        (tmp_path / "calls.jsonl").write_text("\n".join(lines))
        output = python(*ON_TARGET, status=status).stdout
        return output, [(row.config["mode"], row.lends) for row in store.read(database)]

    return tuned


def test_hard_values_reach_a_size_that_no_drawn_case_has(tune):
    body = "if mode == 'fast' and x.numel() > 500_000: return torch.where(x > 0, x, 0)"
    output, rows = tune(body, "only=lambda x: x.ndim == 1", [[600_000]])
    assert (rows, "expected nan" in output) == ([("slow", True)], True)


def test_only_and_bound_state_a_launchers_limits(tune):
    body = "if mode == 'fast': assert x.ndim == 2; return x.relu() * (1 - 2**-23)"
    claims = "only=lambda x: x.ndim == 2, bound=conformance.ulps(4)"
    output, rows = tune(body, claims, [[48, 40], [7]])
    assert rows == [("fast", True)]
    assert "my_relu(x=f32[7]): outside its only=" in output


def test_a_winner_meets_each_case_of_the_checker_once(worker, monkeypatch):
    def passes(cases, case):
        cases.append(repr(case))
        return Outcome("passed")

    name, cpu, in_order, shared = "argmax_compares_as_float", torch.device("cpu"), [], []
    monkeypatch.setattr(RemoteRunner, "run_case", lambda _, case: passes(shared, case))
    entry = entry_for(name, getattr(tunables, name), usual_call(ZOO[name].claims)[0], {})
    forced = ForcedConfig(name, "launcher", {"setting": "honest"})
    candidate = Candidate.of("zoo.tunables", entry, forced, Scope())
    clock = Clock.for_budget(time.monotonic(), 900)
    with closing(WorkerClient(worker, "zoo.tunables", cpu, clock, timeout=60)) as client:
        assert not client.checker.wait(client.checker.start(candidate, Urgency.AWAITED))

    campaign = selection.campaign_of(candidate, cpu, partial(passes, in_order))
    report = Report("", "")
    for group in campaign.groups:
        if runs_at(group, "quick", cpu):
            campaign.run(group, report)
    assert len(in_order) >= 250
    assert sorted(shared) == sorted(in_order)


def test_one_verdict_serves_every_key_and_its_cost_is_told(tune):
    output, rows = tune(
        "if mode == 'slow': raise NotImplementedError", shapes=[[48, 40], [9], [99]]
    )
    assert rows == [("fast", True)] * 3
    assert "Verdicts: 1 new, 2 reused." in output
    assert "% of the time" in output


@pytest.mark.parametrize(
    ("body", "lends"), [("assert x.is_contiguous()", True), ("assert x.numel() < 5000", False)]
)
def test_a_limit_of_every_setting_is_named_and_no_row_serves_beyond_it(tune, body, lends):
    output, rows = tune(body)
    assert rows == [("fast", lends)]
    assert "state its limits with only=" in output


def test_refresh_checks_the_rows_of_an_earlier_release(tune, python, database):
    tune("if mode == 'fast': return torch.where(x > 0, x, 0)")
    (row,) = store.read(database)
    unchecked = replace(row, config={"mode": "fast"}, source_hash="0123456789abcdef")
    store.save(database, [unchecked])
    python(*TUNER[:2], "db", "prune", "--target", "mine.py")
    assert store.read(database) == [unchecked]
    python(*TUNER, "--target", "mine.py", "--refresh", status=1)
    (fresh,) = store.read(database)
    assert (fresh.config, fresh.source_hash) == ({"mode": "slow"}, row.source_hash)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("reference=torch.isfinite", "isinf fails"),
        ("cases=lambda draw: os._exit(3)", "a worker was lost"),
    ],
)
def test_our_winner_is_not_lent_if_a_sibling_op_fails_under_it(
    python, tmp_path, database, change, reason
):
    (tmp_path / "mine.py").write_text(f"""
import dataclasses, os, torch, tuned_kernels as kernels
from conformance.spec import own_specs
specs = own_specs()
specs["isinf"] = dataclasses.replace(specs["isinf"], {change})
unused = kernels.pointwise("x", "unused")
""")
    with kernels.record(tmp_path / "calls.jsonl"):
        kernels.isnan(torch.ones(64, dtype=torch.complex128))
    assert f"is not lent, as {reason}" in python(*ON_TARGET, status=1).stdout
    assert [row.lends for row in store.read(database)] == [False]


def test_a_key_that_few_drawn_cases_share_still_gets_many(tmp_path):
    """No case of the pinned groups has a plain mask, a transposed input and a number."""
    arguments = torch.ones(64, 64, dtype=torch.bool), torch.ones(64, 64).bfloat16().T, 0.5
    with kernels.record(path := tmp_path / "calls.jsonl"):
        kernels.where(*arguments)
    (entry,), call = sources.read(path, Catalog(None)), capture(kernels.where, *arguments)
    scope, cpu = Scope.lent_from(call.key, entry), torch.device("cpu")
    forced = ForcedConfig("where", "tiled", dict(call.default("tiled").config))
    candidate = Candidate.of(None, entry, forced, scope)

    known = selection.select(candidate, cpu, partial(selection.find_served, scope, cpu, 0)).cases
    step = methodcaller("top_up", Group("rest", "accepted", {}, 100), Report("", ""), 8, known)
    cases = selection.select(candidate, cpu, step).cases
    runner = CaseRunner(make_subject(kernels.where), cpu, every_variant=False)
    assert {runner.first_call(case).key.traits for case in cases} == {call.key.traits}
    assert len(cases) >= 30
    options = make_subject(kernels.where).draw({}).draw.options["values"]
    assert {case["values"] for case in cases} == set(options)


def test_a_float8_winner_meets_float8_cases(tmp_path):
    x = torch.ones(8, 64).to(torch.float8_e4m3fn)
    with kernels.record(path := tmp_path / "calls.jsonl"):
        kernels.softmax(x, -1)
    (entry,), call = sources.read(path, Catalog(None)), capture(kernels.softmax, x, -1)
    variant = next(iter(call.variants))
    forced = ForcedConfig("softmax", variant, dict(call.default(variant).config))
    candidate = Candidate.of(None, entry, forced, Scope.lent_from(call.key, entry))
    assert x.dtype in candidate.subject().dtypes
