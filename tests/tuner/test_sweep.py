"""The sweep's calls at their real sizes, and its race at sizes that the emulator can run."""

from collections import Counter

import pytest
import torch
from as_card import as_card
from calls import call_of
from click.testing import CliRunner

import tuned_kernels as kernels
from conformance.recipes import call
from conformance.spec import own_spec
from tuned_kernels.runtime.cards import CARDS
from tuner.cli.main import main
from tuner.measure import sweep
from tuner.sweep.calls import BACKWARD, FAMILIES, SweptCall, draw
from tuner.workloads import entries, sources
from tuner.workloads.catalog import Catalog

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    monkeypatch.setattr(sweep, "release_memory", lambda: None)  # Each takes half a second.


def test_a_seed_decides_the_calls():
    first, again, other = ([each.entry() for each in draw(seed)] for seed in (1, 1, 2))
    assert first == again
    assert sum(each in other for each in first) < 5
    assert list(Counter(each.family for each in draw(3)).values()) == [25, 47, 20, 12, 5, 18, 11]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_every_call_is_one_that_we_and_pytorch_take_and_fits_a_gpu(seed):
    with as_card(CARDS["h100"], runs_ptx=True):
        for each in draw(seed):
            (op, arguments), entry = each.on(torch.device("meta")), each.entry()
            spec = own_spec(op)
            assert spec.has_baseline
            if op != "masked_select":  # The size of its result depends on the data.
                (spec.baseline or spec.reference)(*arguments.args, **arguments.kwargs)
            assert entries.weight(entry) < 3 << 30, entries.summary(entry)
            assert not call_of(entry).problem.is_empty


def test_every_kind_is_drawn_in_each_common_dtype_and_layout():
    drawn = [each for seed in range(4) for each in draw(seed)]
    assert {each.kind for each in drawn} == {k for _, kinds in FAMILIES.values() for k in kinds}
    firsts = [entries.tensors_of(each.entry())[0] for each in drawn]
    assert {torch.float16, torch.bfloat16, torch.float32, torch.float64} < {x.dtype for x in firsts}
    matrices = [each for each in firsts if len(each.shape) == 2]
    assert any(x.strides[0] == 1 < x.strides[1] for x in matrices)
    assert any(x.offset for x in matrices)
    assert 0.1 < sum(x.shape[1] % 8 != 0 for x in matrices) / len(matrices) < 0.5


def small_softmax(s):
    s.dtype = torch.float32
    return "softmax", call(s.dense(4, 9), 1)


SMALL = [SweptCall(family, small_softmax, "0") for family in ("rows", BACKWARD)]


def test_a_call_and_its_backward_pass_are_raced(capsys):
    results = sweep.run(SMALL, CPU, lambda results: None)
    assert results["wrong"] == []
    assert sorted(row["name"] for row in results["rows"]) == [
        "softmax(f32[4,9], 1)",
        "softmax(f32[4,9], 1), backward",
    ]
    assert all(row["choice"].endswith("[default]") for row in results["rows"])
    assert results["families"][-1]["calls"] == 2
    assert "over 5% behind" in capsys.readouterr().out


def test_a_wrong_result_or_gradient_is_not_timed(monkeypatch):
    def softmax(input, dim):
        return kernels.softmax(input, dim) * 1.01

    monkeypatch.setitem(sweep.OPERATIONS, "softmax", softmax)
    results = sweep.run(SMALL, CPU, lambda results: None)
    assert (len(results["wrong"]), results["rows"]) == (2, [])


@pytest.mark.parametrize(("is_usable", "timed"), [(True, [1, 1, 2]), (False, [1, 1])])
def test_an_error_loses_none_of_the_calls_before_it(monkeypatch, is_usable, timed):
    times, saved = [10.0, None, 10.0], []

    def scripted(swept, device):
        row = {"name": "", "family": "rows", "by_vendor": False, "choice": ""}
        return row | {"eager_us": 10.0, "dispatched_us": float(times.pop(0))}

    monkeypatch.setattr(sweep, "measure", scripted)
    monkeypatch.setattr(sweep, "is_usable", lambda device: is_usable or len(times) > 1)
    results = sweep.run(SMALL[:1] * 3, CPU, lambda so_far: saved.append(len(so_far["rows"])))
    assert (saved, len(results["wrong"])) == (timed, 1)


def test_losers_come_first_and_a_difference_under_two_microseconds_is_a_tie(monkeypatch):
    times = iter([(100, 50), (3, 4.5), (100, 110), (10, 40)])

    def scripted(swept, device):
        eager, ours = next(times)
        row = {"name": "", "family": "rows", "by_vendor": False, "choice": ""}
        return row | {"eager_us": eager, "dispatched_us": ours}

    monkeypatch.setattr(sweep, "measure", scripted)
    results = sweep.run(SMALL * 2, CPU, lambda results: None)
    assert [row["dispatched_us"] for row in results["rows"]] == [40, 110, 4.5, 50]
    total = results["families"][-1]
    assert (total["over_5_percent_behind"], total["over_15_percent_behind"]) == (2, 1)
    assert (total["worst"], total["speedup"]) == (0.25, round((2 / 1.1 / 4) ** 0.25, 3))


def test_the_forward_calls_can_be_written_as_a_workload(tmp_path):
    path = tmp_path / "calls.jsonl"
    result = CliRunner().invoke(main, ["bench", "--sweep", "--seed", "5", "--record", str(path)])
    assert (result.exit_code, result.output) == (0, "The seed is 5.\n")
    assert len(sources.read(path, Catalog(None))) == 127


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seed", "1"], "--seed goes with --sweep"),
        (["--sweep", "--target", "mine"], "takes no --target"),
        (["--sweep", "--seed", "1", "--op", "liner"], "Did you mean linear"),
        (["--sweep", "--gpu", "emulated"], "needs a CUDA device"),
    ],
)
def test_wrong_usage_exits_2(options, message):
    result = CliRunner().invoke(main, ["bench", *options])
    assert (result.exit_code, message in result.output) == (2, True)
