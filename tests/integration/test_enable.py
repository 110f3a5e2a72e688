"""`enable` routes plain torch calls, declines the rest, and can be undone."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from calls import trials
from torch.utils.flop_counter import FlopCounterMode

import tuned_kernels as kernels
from tuned_kernels.integration.dry_run import dry_run
from tuned_kernels.integration.override import cost_model, decisions, routing, timing
from tuned_kernels.integration.override.meter import Meter
from tuned_kernels.integration.override.routes import routes
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.flags import deterministic_algorithms
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.planning import dispatch
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning import recording


@pytest.fixture(autouse=True)
def _left_off():
    yield
    kernels.disable()


@pytest.fixture
def eager(device, monkeypatch):
    """Takes every call that it can, on either device."""
    monkeypatch.setattr(routing, "_meters", {})
    return lambda **options: kernels.enable(device=device, **options)


_BY_ONE_NAME = sorted(
    {each.name for each in routes() if each.operations == (each.name,)}
    - {"copy_", "index", "softmax_backward", "log_softmax_backward"}
)


@pytest.mark.parametrize("name", _BY_ONE_NAME)
@pytest.mark.slow
def test_pytorch_s_function_is_routed_and_passes_our_spec(device, eager, name):
    function = getattr(torch, name, None) if name != "embedding" else None
    for number, trial in enumerate(trials(name, device, 3, dtype="float32", decimals=0)):
        trial.expect()

        def routed_call(*args, **kwargs):
            with eager() as routed:
                result = (function or getattr(F, name))(*args, **kwargs)
            assert routed.calls, routed
            return result

        try:
            (function or getattr(F, name))(*trial.args, **trial.kwargs)
        except (RuntimeError, TypeError, IndexError):
            assert number  # A later case may have an argument that only we take.
            continue
        trial.restore()
        trial.run(routed_call, poison=None)


def test_it_is_undone_by_the_block_s_end_or_by_disable(device, eager):
    x = torch.ones(3, device=device)
    with pytest.raises(ZeroDivisionError), eager() as block:
        (x + x).numel() / 0
    process = eager()
    with eager() as inner:
        x + x
    x + x
    kernels.disable()
    x + x
    assert [each.calls["add"] for each in (block, inner, process)] == [1, 1, 2]
    assert "tuned_kernels" not in torch._C._dispatch_dump("aten::add.Tensor")


def test_an_excluded_op_is_left_to_pytorch(device, eager):
    x = torch.ones(3, device=device)
    with eager(exclude={"add"}) as routed:
        x + x * x
    assert ("add" in routed.ops, routed.calls) == (False, {"mul": 1})
    with pytest.raises(
        ValueError, match=r"exclude has the unknown name 'top_k'\. Did you mean topk"
    ):
        eager(exclude=["top_k"])


def test_other_threads_are_routed(device, eager):
    x = torch.ones(3, device=device)
    with eager() as routed:
        (thread := threading.Thread(target=x.exp)).start()
        thread.join()
    assert routed.calls == {"exp": 1}


def test_a_declined_call_gets_pytorch_s_result_and_a_reason(device, eager):
    z = torch.tensor([1 + 2j, 3j], device=device)
    halves = torch.tensor([1 + 2j], dtype=torch.complex64, device=device)
    with eager() as routed:
        got = z.sin(), z.rsqrt(), F.conv_transpose1d(halves.real[None], halves.imag[None, None])
    torch.testing.assert_close(got[:2], (z.sin(), z.rsqrt()))
    assert got[2].item() == 2
    assert "complex64" in next(iter(routed.declined["sin"]))
    assert "transposed" in str(routed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.bool])
def test_python_numbers_keep_their_promotion_when_declined(device, monkeypatch, dtype):
    def steps(x):
        return x * 2, x + 1.5, 3 * x, x / 7, x.clone().mul_(True), torch.mul(x[0], 0.1)

    monkeypatch.setattr(
        "tuned_kernels.integration.override.decisions.first_call", lambda *args, **kwargs: None
    )
    x = torch.arange(3, device=device).to(dtype)
    with kernels.enable(device=device) as routed:
        got = steps(x)
    torch.testing.assert_close(got, steps(x), rtol=0, atol=0)
    assert routed.declined["mul"].total() == 4
    assert not routed.calls


def test_a_bad_call_raises_pytorch_s_error_and_changes_nothing(device, eager):
    x = torch.ones(4, device=device)
    with eager():
        with pytest.raises(RuntimeError, match="must match the size"):
            x + x[:3]
        with pytest.raises(RuntimeError, match="single memory location"):
            x[1:].add_(x[:-1])
        with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
            x.add_(torch.ones(2, 4, device=device))
    assert x.tolist() == [1] * 4


def test_in_place_ops_raise_the_version_once_and_keep_autograd_s_checks(device, eager):
    x = torch.ones(3, device=device, requires_grad=True)
    with eager() as routed:
        y = x.exp()
        assert y.mul_(2) is y
        assert y._version == routed.calls["mul"] == 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        with torch.inference_mode():
            assert torch.ones(3, device=device).add_(1).tolist() == [2] * 3
    assert routed.calls["add"] == 1


def test_autocast_forward_gradients_and_vmap_are_unchanged(device, eager):
    def steps(x):
        with torch.autocast(device.type, torch.bfloat16):
            cast = (x @ x).softmax(0)
        return cast, torch.func.jvp(torch.exp, (x,), (x,)), torch.vmap(torch.exp)(x)

    x = torch.rand(4, 4, device=device)
    with eager() as routed:
        got = steps(x)
    torch.testing.assert_close(got, steps(x), rtol=2e-2, atol=1e-2)
    assert routed.calls["mm"] == 1


@pytest.mark.slow
def test_a_recorded_step_is_preloaded_and_limits_what_is_registered(python, tmp_path):
    script = """
import os, sys, torch, tuned_kernels as kernels
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(65536 if device == "cuda" else 4, 1024, device=device, requires_grad=True)
matrix = torch.ones(8, 8, device=device).triu().to_sparse_csr()
def step():
    ones = kernels.nonzero(x).new_ones(1).float().expand_as(x)
    kernels.silu_mul(x, x.T.contiguous().T).backward(ones)
    kernels.sparse.spmv(matrix, x.detach()[0, :8])
if sys.argv[1] == "record":
    with kernels.record("calls.jsonl"), kernels.enable(device=device):
        step()
else:
    print(kernels.preload("calls.jsonl"))
    before = sorted(os.listdir(os.environ["KERNELS_CACHE"]))
    with kernels.enable(device=device, workload="calls.jsonl") as routed:
        step()
    assert sorted(os.listdir(os.environ["KERNELS_CACHE"])) == before
    print(*sorted(routed.ops))
"""
    python("-c", script, "record")
    count, ops = python(
        "-c", script, "run", KERNELS_CACHE=str(tmp_path / "cold")
    ).stdout.splitlines()
    assert int(count) >= 5
    assert "copy_" in ops.split()
    assert "mm" not in ops.split()


@pytest.mark.parametrize(
    "function", [kernels.preload, lambda path: kernels.enable(device="cpu", workload=path)]
)
def test_a_bad_workload_names_its_line(function, tmp_path):
    path = tmp_path / "calls.jsonl"
    with pytest.raises(FileNotFoundError, match="cannot be read"):
        function(path)
    path.write_text('\n{"op": "rellu", "args": {}}\n')
    with pytest.raises(ValueError, match="line 2: there is no op 'rellu'"):
        function(path)
    tensor = {"shape": [2], "dtype": "bool"}
    path.write_text(json.dumps({"op": "relu", "args": {"input": tensor}}))
    with pytest.raises(ValueError, match="line 1: relu: not implemented for bool"):
        function(path)


def test_a_bad_device_is_refused():
    with pytest.raises(ValueError, match="device must be"):
        kernels.enable(device="gpu")


@pytest.mark.parametrize(
    ("op", "side", "variant", "times", "reason"),
    [
        ("add", 16, None, None, "too small"),
        ("add", 1024, None, None, None),
        ("add", 1024, "packed", (9.0, 10.0), None),
        ("add", 1024, "packed", (11.0, 10.0), "measured faster"),
        ("mm", 1024, None, None, "not been tuned"),
        ("mm", 1024, "vendor", (10.0, 10.0), "dispatch chose"),
        ("mm", 1024, "registers", (9.0, 10.0), None),
    ],
)
def test_a_call_is_taken_only_where_we_are_not_slower(
    monkeypatch, op, side, variant, times, reason
):
    if variant:
        row = SimpleNamespace(time_us=times[0], torch_us=times[1])
        monkeypatch.setattr(
            dispatch, "chosen_row", lambda *call: (Choice(variant, {}, "tuned"), row)
        )
    found = cost_model.reason_to_decline(capture(getattr(kernels, op), *torch.empty(2, side, side)))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("source", "time_us", "is_taken"),
    [("nearest", 9.0, True), ("nearest", 9.8, False), ("borrowed", 9.0, False)],
)
def test_an_untuned_product_is_taken_if_a_neighbour_won_clearly(
    monkeypatch, source, time_us, is_taken
):
    lent = Choice("registers", {}, source), SimpleNamespace(time_us=time_us, torch_us=10.0)
    monkeypatch.setattr(dispatch, "chosen_row", lambda *call: lent)
    reason = cost_model.reason_to_decline(capture(kernels.mm, *torch.empty(2, 1024, 1024)))
    assert (reason is None) == is_taken


def test_a_workload_gains_only_by_ops_that_have_a_large_call(tmp_path):
    def line(op, side):
        args = {"input": {"shape": [side, side], "dtype": "float32"}, "dim": 1}
        return json.dumps({"op": op, "args": args}) + "\n"

    (path := tmp_path / "calls.jsonl").write_text(line("softmax", 4096) + line("log_softmax", 8))
    assert cost_model.may_gain(path, torch.device("cpu"), takes_all=False) == {"softmax"}


@pytest.mark.gpu
def test_a_vendor_variant_goes_to_pytorch_s_own_kernel(eager, monkeypatch):
    monkeypatch.setattr(dispatch, "choose", lambda call, gpu: Choice("vendor", {}))
    x = torch.randn(64, 64, device="cuda")
    with eager() as routed:
        got = kernels.mm(x, x)
    assert not routed.calls
    assert torch.equal(got, x @ x)


@pytest.fixture
def declining(device, monkeypatch):
    """Declines every call as too small, as a GPU does most."""
    monkeypatch.setattr(routing, "_meters", {device.type.upper(): Meter(routing._remove)})
    monkeypatch.setattr(timing, "may_time", lambda: False)
    return lambda: kernels.enable(device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.uint8, torch.int64])
def test_every_op_that_is_given_a_number_can_be_declined(device, declining, dtype):
    def steps(x):
        remainders = x % 2, x % 2.1, 7 % x, x[0] % 2.1, x % -3, x.clone().remainder_(2)
        copied = torch.zeros(2, dtype=torch.uint64).copy_(2**63 + 1)
        return *remainders, x.long() * (2**63 + 1), copied, x.take_along_dim(x.long() - 1)

    x = torch.arange(1, 4, device=device).to(dtype)
    with declining() as routed:
        got = steps(x)
    torch.testing.assert_close(got, steps(x), rtol=0, atol=0)
    assert routed.declined["remainder"].total() >= 6


def _recorded(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_recorder_is_not_told_of_its_own_declined_calls(
    device, declining, monkeypatch, tmp_path
):
    # With a lock that can be taken twice, a fault fails the test and does not hang it.
    locks = SimpleNamespace(Lock=threading.RLock, get_ident=threading.get_ident)
    monkeypatch.setattr(recording, "threading", locks)
    matrix, x = torch.eye(3, device=device).to_sparse_csr(), torch.ones(3, device=device)
    with kernels.record(path := tmp_path / "calls.jsonl"), declining():
        kernels.sparse.spmv(matrix, x)
    assert [each["op"] for each in _recorded(path)] == ["sparse.spmv"]


def _loss_under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return kernels.cross_entropy(x.bfloat16(), x[:, 0].long())


@pytest.mark.parametrize(
    "step",
    [
        lambda x: [kernels.pow(x, exponent) for exponent in (2.0, 0.5, 0.3)],
        lambda x: [kernels.addmm(x, x, x, beta=beta) for beta in (0.0, 0.5)],
        lambda x: [kernels.mul(x.bool(), one) for one in (1, True)],
        lambda x: kernels.silu(x.requires_grad_() * 2, inplace=True),
        _loss_under_autocast,
    ],
)
def test_preload_builds_every_kernel_that_the_step_does(device, monkeypatch, tmp_path, step):
    backend, built, path = backend_for(device), [], tmp_path / "calls.jsonl"
    build = backend.build
    monkeypatch.setattr(backend, "build", lambda wanted: built.extend(wanted) or build(wanted))
    with kernels.record(path):
        step(torch.ones(4, 4, device=device))
    needed = set(built)
    built.clear()
    with kernels.record(again := tmp_path / "again.jsonl"), torch.autocast(device.type):
        kernels.preload(path, device)
    assert needed <= set(built)
    assert not _recorded(again)


def test_preload_reads_no_unwritten_result(device, tmp_path):
    with kernels.record(path := tmp_path / "calls.jsonl"):
        kernels.histc(torch.arange(4.0, device=device))  # It reads its input's range back.
    with deterministic_algorithms():  # New tensors hold NaN.
        ((_, calls),) = dry_run("preload", path, device)
    assert [call.op.operation for call in calls] == ["amin", "amax", "histc"]


def test_a_large_result_of_small_arguments_is_not_counted_on():
    call = capture(kernels.mul, torch.empty(1024, 1), torch.empty(1024))
    assert cost_model.reason_to_decline(call) == cost_model.SMALL


def test_a_call_with_a_tangent_does_not_decide_for_later_ones(device, eager):
    x = torch.ones(3, device=device)
    with eager() as routed:
        with torch.autograd.forward_ad.dual_level():
            torch.autograd.forward_ad.make_dual(x, x).exp()
        before = routed.calls["exp"]
        x.exp()
    assert routed.calls["exp"] == before + 1


def _without_operations(monkeypatch):
    """Only a fast path can run now: any other goes through `run` of its op."""
    monkeypatch.setattr(Op, "run", lambda *call: pytest.fail("it took no fast path"))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: torch.add(x, y.T, alpha=2.5),
        lambda x, y: torch.addmm(x[0], y, x.T),
        lambda x, y: torch.cat([x, y], 1),
        lambda x, y: torch.native_layer_norm(x, [4], y[0], None, 1e-5),
        lambda x, y: F.conv2d(x[None, None], y[None, None], padding=1),
        lambda x, y: tuple(x.max(1)),
    ],
)
def test_a_repeated_call_takes_a_fast_path_on_its_own_tensors(device, eager, monkeypatch, step):
    first, second = torch.randint(-9, 9, (2, 2, 4, 4), device=device).float()
    with eager():
        step(*first)
        _without_operations(monkeypatch)
        got = step(*second)
    torch.testing.assert_close(got, step(*second))


def test_a_call_takes_a_fast_path_under_autocast_and_autograd(device, eager, monkeypatch):
    x = torch.ones(4, 4, device=device, requires_grad=True)
    with eager(), torch.autocast(device.type, torch.bfloat16):
        x.sin()
        _without_operations(monkeypatch)
        got = x.sin()
    torch.testing.assert_close(torch.autograd.grad(got.sum(), x)[0], x.cos())


def test_a_fast_path_serves_no_call_that_differs(device, eager):
    def steps(x, y):
        results = [x * x, x * y, y * x, x * y.T, x * y.double(), x[:, 1:] * 2, x[:, :3] * 2]
        results += [1 / (x * factor) for factor in (0.0, -0.0, 2.0, 2, True)]
        results += [x**exponent for exponent in (2.0, 0.5, 0.3, torch.tensor(2.0))]
        results += [torch.addmm(y / 0, x, y, beta=beta) for beta in (0.0, 0.5, 0.0)]
        results += [x.sum(dims) for dims in ([0], [1], [0, 1])]
        return results + [F.gelu(x, approximate=form) for form in ("none", "tanh", "none")]

    x, y = 1 + torch.rand(2, 4, 4, device=device)
    with eager():
        got = steps(x, y), steps(y, x)
    torch.testing.assert_close(got, (steps(x, y), steps(y, x)))


def test_lazy_views_are_told_apart_under_a_dispatch_mode(device, eager):
    def steps(x, y):
        return x.T @ y, x.mH @ y, x.real.clone(), torch._neg_view(x.real).clone()

    x, y = torch.randn(2, 4, 4, dtype=torch.complex64, device=device)
    with eager(), FlopCounterMode(display=False):
        got = steps(x, y)
    torch.testing.assert_close(got, steps(x, y))


def test_many_shapes_get_fast_paths_and_a_changing_integer_does_not(device, eager, monkeypatch):
    x = torch.ones(80, device=device)
    with eager():
        assert [(x + number)[0] for number in range(20)] == list(range(1, 21))
        (fast_paths,) = routing._overrides[
            device.type.upper(), "add.Tensor"
        ].decider.fast_paths.values()
        assert len(fast_paths) < 10
        joins = [(x[:length], x) for length in range(1, 80)]
        list(map(torch.cat, joins))
        _without_operations(monkeypatch)
        assert [len(torch.cat(each)) for each in joins] == list(range(81, 160))


def test_a_fast_path_follows_pytorch_s_flags(device, eager):
    (x, y), counts = 1 + torch.rand(2, 64, 64, device=device), torch.arange(3, device=device)
    settings = torch.backends.cuda.matmul
    with eager():
        exact, single = x @ y, counts.sqrt()
        before, settings.fp32_precision = settings.fp32_precision, "tf32"
        try:
            assert torch.equal(x @ y, rounded := kernels.mm(x, y))
            torch.set_default_dtype(torch.float64)
            assert counts.sqrt().dtype == torch.float64 != single.dtype
        finally:
            settings.fp32_precision = before
            torch.set_default_dtype(torch.float32)
    assert not torch.equal(rounded, exact)


def test_preload_makes_routed_calls_ask_the_database_again(
    device, declining, monkeypatch, tmp_path
):
    x = torch.ones(3, device=device)
    with kernels.record(path := tmp_path / "calls.jsonl"):
        kernels.exp(x)
    monkeypatch.setattr("tuned_kernels.integration.override.kernel._has_large", lambda args: True)
    monkeypatch.setattr(decisions, "reason_to_decline", lambda call: None)
    with declining() as routed:
        x.exp()
        monkeypatch.setattr(decisions, "reason_to_decline", lambda call: "it is slower")
        x.exp()
        kernels.preload(path, device)
        x.exp()
    assert (routed.calls["exp"], routed.declined["exp"].total()) == (2, 1)
