"""The calls that the tuner makes of a launcher, under each kind of claim."""

import json

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

import conformance
import tuned_kernels as kernels
from conformance import tensor
from conformance.engine.forcing import ForcedConfig
from conformance.measuring import timing
from conformance.spec import find_spec
from tuned_kernels.tuning.recording import entry_for
from tuner.cli.main import main
from tuner.measure import launcher_compiles
from tuner.measure.worker import TimingWorker
from tuner.workloads import sources
from tuner.workloads.catalog import catalog_of

CPU = torch.device("cpu")


def tunable(**claims):
    return kernels.tunable(space={"block": [1, 2]}, **claims)


@tunable(like="softmax")
def cast_softmax(x, dim=-1, dtype=None, is_verbose=False, *, block):
    return torch.softmax(x, dim, dtype=dtype)


@tunable(
    reference=lambda table, ids, scale: table[ids] * scale,
    inputs={"table": "v d", "ids": tensor("b n", below="v"), "scale": [0.5, 1.0]},
    sizes={"d": (64, 72, 128)},
    dtypes=[torch.float32],
)
def lookup(weights, rows, factor=0.5, *, block):
    assert weights.shape[1] in (64, 72, 128)
    return F.embedding(rows, weights) * factor


def gated(x, weight):
    first, second = x.chunk(2, -1)
    return first * second * weight


@tunable(reference=gated, example=(torch.randn(6, 40), torch.randn(20)))
def gate(x, weight, *, block):
    assert x.shape[1] == 2 * len(weight)
    return gated(x, weight)


@tunable(
    reference=lambda x, at, out: out.index_copy_(0, at, x),
    inputs={"x": "k", "at": tensor("k", below="n", distinct=True), "out": "n"},
    mutates="out",
)
def put_(x, at, out, *, block):
    assert len(at.unique()) == len(at)
    out[at] = x
    return out


@tunable(reference=lambda x, n: x.sum(1), inputs={"x": "m n", "n": conformance.size("n")})
def row_sums(x, n, *, block):
    assert n == x.shape[1]
    return x.sum(1)


@tunable(reference=nn.Linear(8, 4), example=(torch.randn(5, 8),))
def linear(x, weight, bias, *, block):
    return F.linear(x, weight, bias)


@tunable(reference=nn.GELU(), shapes="... n")
def gelu(x, *, block):
    return F.gelu(x)


def _negation_cases(draw):
    return conformance.call(draw.tensor("x", [draw.size("n", (1, 100))], lead=True))


@tunable(like=conformance.Spec("negation", reference=torch.neg, cases=_negation_cases))
def negate(x, *, block):
    return -x


@tunable(like="attention", dtypes=[torch.float32])
def attend(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, block):
    return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal)


@tunable(like="paged_attention", dtypes=[torch.float32])
def paged(q, k_cache, v_cache, cache_seqlens=None, block_table=None, *, block):
    assert block_table.min() >= 0
    named = {"cache_seqlens": cache_seqlens, "block_table": block_table}
    return find_spec("paged_attention").reference(q, k_cache, v_cache, **named)


@tunable(like="varlen_attention", dtypes=[torch.float32])
def varlen(q, k, v, starts_q, starts_k, longest_q, longest_k, *, block):
    assert starts_q.diff().max() <= longest_q
    return find_spec("varlen_attention").reference(
        q, k, v, starts_q, starts_k, longest_q, longest_k
    )


RIGHT = [name for name, each in vars().items() if hasattr(each, "like")]


@tunable(reference=lambda x: x.nothing, shapes="n", dtypes=[torch.float32])
def uncheckable(x, *, block):
    return x


@pytest.fixture
def timer():
    with torch.no_grad():  # As in a worker.
        yield TimingWorker(__name__, CPU)


def statuses(timer, entry):
    """Of a trial, and of each call that a winner must pass to be stored."""
    timer.open(entry)
    forced = ForcedConfig(entry.op, "launcher", {"block": 2})
    found = [timer.admit(entry, forced)]
    return found + [timer.confirm(each, forced) for each in timer.nearby(entry)[0]]


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_with_no_workload_a_right_launcher_is_right_at_its_call_and_its_edges(timer, name):
    entry = sources.chosen(None, [name], catalog_of(__name__), CPU)[0]
    found = statuses(timer, entry)
    assert {each.detail for each in found if each.status not in ("timed", "declined")} == set()
    assert sum(each.status == "timed" for each in found) > 3


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (cast_softmax, [torch.ones(8, 16).half()], {"dtype": torch.float32}),
        (cast_softmax, [torch.ones(8, 16), 0, torch.float16], {}),
        (attend, [torch.ones(1, 1, 4, 8)] * 3, {"is_causal": True}),
        (linear, [torch.ones(9, 8), torch.ones(4, 8), torch.ones(4)], {}),
    ],
)
def test_options_reach_the_reference_as_it_takes_them(timer, function, args, kwargs):
    entry = entry_for(function.__name__, function, args, kwargs)
    first, *others = (each.status for each in statuses(timer, entry))
    assert (first, {*others, "declined"}) == ("timed", {"timed", "declined"})


def test_sizes_are_varied_as_the_claims_tie_and_limit_them(timer):
    def shapes(function, *args):
        within, beyond = timer.nearby(entry_for(function.__name__, function, args, {}))
        return {
            tuple(x.shape for x in each.entry.args.values() if x != 0.5) for each in within + beyond
        }

    assert shapes(gate, torch.ones(1, 128), torch.ones(64)) >= {((1, 180), (90,)), ((1, 6), (3,))}
    tables = shapes(lookup, torch.ones(50, 64), torch.zeros(4, 9, dtype=torch.int64))
    assert {table[1] for table, _ in tables} == {64, 72, 128}


def bench(*arguments, status=0):
    result = CliRunner().invoke(main, ["bench", "--no-compile", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def _known_roof(monkeypatch):
    monkeypatch.setattr(timing, "roof_bytes_per_us", lambda device: 100.0)


@pytest.mark.usefixtures("_known_roof")
def test_bench_races_a_target_against_its_reference_and_the_roof(tmp_path):
    with kernels.record(calls := tmp_path / "calls.jsonl"):
        put_(torch.ones(100), torch.arange(100), torch.ones(200))
    file = tmp_path / "results.json"
    output = bench("--gpu", "emulated", "--target", __name__, "--workload", calls, "--json", file)
    (row,) = json.loads(file.read_text())["rows"]
    assert (row["roof_us"], row["choice"]) == (28.0, "launcher(block=1) [default]")
    assert min(row["eager_us"], row["ours_us"]) > 0
    assert "put_(x=f32[100], at=int64[100], out=f32[200])" in output


@pytest.mark.usefixtures("_known_roof")
def test_bench_times_no_kernel_that_is_wrong(monkeypatch):
    monkeypatch.setattr(gate.launcher, "function", lambda x, weight, block: gated(x, -weight))
    output = bench("--gpu", "emulated", "--target", __name__, "--op", "gate", status=1)
    assert "was not timed, as it is wrong" in output
    assert "[default]" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workload", "calls.jsonl"], "--workload goes with --target"),
        (["--target", __name__, "--record", "calls.jsonl"], "use kernels.record"),
        (["--target", __name__, "--gpu", "emulated", "--op", "gait"], "Did you mean gate"),
        (["--gpu", "emulated"], "bench needs a CUDA device"),
    ],
)
def test_bench_refuses_what_it_cannot_do(arguments, message):
    assert message in bench(*arguments, status=2)


@pytest.mark.slow
def test_a_recorded_call_with_indices_is_tuned_and_an_uncheckable_one_fails_the_run(
    python, tmp_path
):
    call = lookup, torch.ones(50, 64), torch.zeros(4, 9, dtype=torch.int64)
    with kernels.record(tmp_path / "calls.jsonl"):
        call[0](*call[1:])
        uncheckable(torch.ones(3))
    options = "--gpu", "emulated", "--target", __file__, "--workload", "calls.jsonl"
    output = python("-m", "tuner", *options, status=1).stdout
    assert ("0 wrong at an edge" in output, "1 tuned, 1 not checkable" in output) == (True, True)
    assert kernels.explain(*call).source == "tuned"


@tunable(reference=torch.neg, inputs={"x": "n"})
def raw_negate(x, *, block):
    out = torch.empty_like(x)
    for name in ("first", "second"):
        kernels.RawKernel("It does not compile.", name, (f"-DBLOCK={block}",))(1, 1, (x, out))
    return out


def test_a_dry_run_lists_a_candidate_s_raw_kernels_once_and_compiles_none():
    calls = [entry_for("raw_negate", raw_negate, (torch.ones(size),), {}) for size in (5, 6)]
    subject = catalog_of(__name__).find(calls[0])
    forced = ForcedConfig("raw_negate", "launcher", {"block": 2})
    _, raw = launcher_compiles.listed(subject, calls, forced, CPU)
    assert [(x.name, *x.options) for x in raw] == [("first", "-DBLOCK=2"), ("second", "-DBLOCK=2")]
