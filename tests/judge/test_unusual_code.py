"""Honest solutions of problems that are written in unusual ways."""

import pytest
import torch

from conformance.judge import launches
from conformance.judge.journal import fingerprint
from conformance.judge.pairing import tasks_for
from conformance.judge.results import Finding, Result, Settings
from conformance.judge.supervisor import _record_loss
from conformance.judge.switches import Switches
from tuned_kernels.raw.observing import Launched, report_launch

MODEL = """
class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {init}
    def forward(self, x):
        {forward}
"""
PROBLEM = """# Write ModelNew.
import random, torch
from numpy.random import default_rng
act = lambda x: 2 * x.relu()
get_inputs, get_init_inputs = lambda: [{input}], list
"""
NORM = "return act(torch.nn.functional.layer_norm(x, [64], self.{}, self.{}))"
WEIGHT = "self.{} = torch.nn.Parameter(torch.{}(64))"
CUSTOM_OP = """
@torch.library.custom_op("mine::act", mutates_args=())
def act(x: torch.Tensor) -> torch.Tensor:
    return helper.act(x)
"""
CUPY = """
import cupy
def act(x):
    out = cupy.empty((len(cupy.asarray(x)), *x.shape[1:]), cupy.float32, {})
    return torch.from_dlpack(out).copy_(helper.act(x))
"""
USUAL = {"input": "torch.randn(4, 64)", "init": "pass", "forward": "return act(x)", "top": ""}
# The verdict or the kind of finding, what differs in both files, and what in the solution alone.
PAIRS = {
    "unseeded": ("right", {"input": "torch.tensor(default_rng().random((4, 64))).float()"}, {}),
    "sized_by_torch": ("right", {"input": "torch.rand(torch.randint(1, 99, ()).item(), 64)"}, {}),
    "sized_by_python": ("right", {"input": "torch.rand(random.randint(1, 99), 64)"}, {}),
    "own_switch": (
        "right",
        {"forward": "return act(x) + torch.backends.cuda.matmul.allow_tf32"},
        {"top": "torch.backends.cuda.matmul.allow_tf32 = True", "forward": "return act(x)"},
    ),
    "in_place": ("right", {"forward": "x += 1; return act(x)"}, {}),
    "stateful": (
        "stateful",
        {"init": "self.h = 0", "forward": "self.h = act(x + self.h); return self.h"},
        {},
    ),
    "renamed": (
        "right",
        {
            "init": f"{WEIGHT.format('weight', 'ones')}; {WEIGHT.format('bias', 'zeros')}",
            "forward": NORM.format("weight", "bias"),
        },
        {
            "init": f"{WEIGHT.format('beta', 'zeros')}; {WEIGHT.format('gamma', 'ones')}",
            "forward": NORM.format("gamma", "beta"),
        },
    ),
    "compiled": ("right", {}, {"top": "act = torch.compile(act)"}),
    "custom_op": ("lacking", {}, {"top": CUSTOM_OP}),
    "by_rows": ("right", {}, {"top": CUPY.format("order='C'")}),
    "by_columns": ("lacking", {}, {"top": CUPY.format("order='F'")}),
}


@pytest.fixture
def folders(tmp_path):
    (problems := tmp_path / "problems").mkdir()
    (solutions := tmp_path / "solutions").mkdir()
    (solutions / "helper.py").write_text("from zoo.solutions.launchers import only_on_a_gpu as act")
    for name, (_, both, own) in PAIRS.items():
        problem = (PROBLEM + MODEL).format(name="Model", **USUAL | both)
        (problems / f"{name}.py").write_text(problem)
        solution = "import helper\nact = helper.act\n{top}" + MODEL
        text = solution.format(name="ModelNew", **USUAL | both | own)
        (solutions / f"{name}.py").write_text(text)
    return problems, solutions


@pytest.mark.slow
def test_none_is_blamed(judge, folders):
    lines = judge(*folders).lines
    given = {n: x["findings"][0]["kind"] if x["findings"] else "right" for n, x in lines.items()}
    assert given == {name: each[0] for name, each in PAIRS.items()}
    assert {each["verdict"] for each in lines.values()} == {"right", "unchecked"}


def test_a_module_that_solutions_import_is_part_of_them(folders):
    problems, solutions = folders
    (solutions / "__init__.py").touch()
    tasks, settings = tasks_for(problems / "renamed.py", solutions), Settings("cpu", 1, 1, 1)
    assert {each.solution.stem for each in tasks} == {*PAIRS}
    before = fingerprint(tasks[0], settings)
    (solutions / "helper.py").write_text("act = None")
    assert fingerprint(tasks[0], settings) != before


@pytest.mark.parametrize(("reduced", "verdict"), [({}, "error"), ({"n": [8, 4]}, "unchecked")])
def test_a_slow_top_level_may_be_due_to_the_emulator(reduced, verdict):
    result = Result("p.py", "s.py", reduced=reduced)
    _record_loss(result, "load", Finding("error", "hang", ""))
    assert result.verdict == verdict


def test_the_reference_is_timed_without_a_newer_switch_for_tf32():
    matmul, theirs = torch.backends.cuda.matmul, Switches.now()
    with theirs.applied():
        matmul.fp32_precision = "tf32"
        assert Switches.now() != theirs
        with theirs.applied():
            assert not matmul.allow_tf32
        assert matmul.fp32_precision == "tf32"
    assert Switches.now() == theirs


def test_a_graph_replays_the_launches_that_it_captured():
    class Graph:
        capture_begin = capture_end = replay = lambda self: None

    launches._report_replays(Graph)
    (graph := Graph()).capture_begin()
    report_launch(Launched("inside"))
    graph.capture_end()
    report_launch(Launched("outside"))
    with launches.observed() as launched:
        graph.replay()
    assert launched == [Launched("inside")]
