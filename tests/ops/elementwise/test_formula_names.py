"""Two formulas with one name, as when a notebook's cell is edited and run again."""

import json

import pytest
import torch

import tuned_kernels as kernels
from conformance.engine.forcing import ForcedConfig
from conformance.subjects import make_subject
from tuned_kernels.elementwise.backward import pointwise_backward
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.tuning.workload import Entry
from tuner.measure.scopes import EVERY_CALL, Candidate
from tuner.workloads.catalog import Catalog


@pytest.fixture
def x(device):
    return torch.ones(4, device=device, requires_grad=True)


def pair():
    return kernels.pointwise("2 * x", "scale"), kernels.pointwise("3 * x", "scale")


def value_and_slope(function, x):
    result = function(x)
    return result[0].item(), torch.autograd.grad(result.sum(), x)[0][0].item()


def test_each_keeps_its_value_and_its_gradient(x):
    double = kernels.pointwise("2 * x", "scale")
    before = double(x)
    assert pointwise_backward("scale", (0,), x.detach(), (0,))[0] == 2
    triple = kernels.pointwise("3 * x", "scale")
    assert torch.autograd.grad(before.sum(), x)[0][0] == 2
    assert [value_and_slope(each, x) for each in (double, triple)] == [(2, 2), (3, 3)]
    assert pointwise_backward("scale", (0,), x.detach(), (0,))[0] == 3
    assert all(make_subject(each).is_ours for each in (double, triple))


def test_each_is_itself_in_a_compiled_graph(x):
    compiled = torch.compile(lambda function, x: function(x), fullgraph=True, backend="aot_eager")
    found = [value_and_slope(lambda x, f=each: compiled(f, x), x) for each in pair()]
    assert found == [(2, 2), (3, 3)]


def test_an_exported_graph_names_the_formula_and_not_just_its_name(x, monkeypatch):
    """Inductor's cache on disk goes by the graph's text too."""

    class Scale(torch.nn.Module):
        forward = staticmethod(kernels.pointwise("2 * x", "scale"))

    exported, op = torch.export.export(Scale(), (x.detach(),)), OPS["scale"]
    kernels.pointwise("3 * x", "scale")
    assert value_and_slope(exported.module(), x) == (2, 2)
    assert op.name != OPS["scale"].name
    assert op.name in exported.graph_module.code
    monkeypatch.delitem(OPS, op.name)
    with pytest.raises(RuntimeError, match="make it again first"):
        exported.module()(x.detach())


def test_each_has_rows_of_its_own(x):
    first, second = (capture(each, x.detach()) for each in pair())
    assert first.key != second.key
    own, other = (each.op.source_hash("packed") for each in (first, second))
    assert first.is_current(first.key.op, "packed", own)
    assert not first.is_current(first.key.op, "packed", other)


def test_the_tuner_finds_each_from_a_recording(x, tmp_path):
    module, path = tmp_path / "two_scales.py", tmp_path / "calls.jsonl"
    module.write_text(
        "from tuned_kernels import pointwise\n"
        "f, g = pointwise('2 * x', 'scale'), pointwise('3 * x', 'scale')"
    )
    with kernels.record(path):
        for text in ("2 * x", "3 * x"):
            value_and_slope(kernels.pointwise(text, "scale"), x)
    catalog, lines = Catalog(str(module)), map(json.loads, path.read_text().splitlines())
    names = [line["args"].get("op", line["op"]) for line in lines]
    functions = [catalog.find(Entry(name, {})).function for name in names[::2]]
    assert [each(x)[0] for each in functions] == [2, 3]
    assert names[1] != names[3]
    forced = ForcedConfig(capture(functions[0], x.detach()).op.name, "packed", {})
    candidate = Candidate.of(str(module), Entry(names[0], {}), forced, EVERY_CALL)
    assert candidate.subject().function is functions[0]


def test_the_same_formula_again_is_the_same_op():
    assert kernels.pointwise("2 * x", "scale") is kernels.pointwise("2*x  # again", "scale")


def test_default_names_are_those_that_workloads_hold():
    assert (
        kernels.pointwise("a * elu(b, 0.5) - 2 if 0 < a < 1 else -pi").__name__
        == "pointwise_e20f67ce"
    )
