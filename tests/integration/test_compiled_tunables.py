"""A tunable launcher under `torch.compile(fullgraph=True)`."""

import ctypes

import pytest
import torch
import triton
import triton.language as tl
from stored import winner_for

import conformance
import tuned_kernels as kernels
from conformance.engine import triton_launches
from tuning_db import store

pytestmark = pytest.mark.slow
SPACE = {"block": [16, 32]}


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def copied_by_address(tensor):
    """As a CuPy launcher is, this is beyond any tracer."""
    source, copy = tensor.contiguous(), torch.empty(tensor.shape)
    ctypes.memmove(copy.data_ptr(), source.data_ptr(), source.nbytes)
    return copy


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_each_call_of_one_graph_gets_its_own_winner(backend, database):
    ran = []

    @kernels.tunable(like="softmax", space=SPACE)
    def launcher(x, dim=-1, *, block):
        ran.append(block)
        return copied_by_address(x.softmax(dim))

    tuned, other = torch.randn(5, 64), torch.randn(900, 7)
    store.save(database, [winner_for(launcher, tuned, variant="launcher", config={"block": 32})])
    graph = compiled(lambda x: launcher(x + 1) * 2 + launcher(x, block=99), backend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (tuned, other):
            torch.testing.assert_close(graph(x), 3 * x.softmax(-1))
    assert ran == [32, 99, 16, 99]


def test_results_are_laid_out_as_the_graph_expects():
    @kernels.tunable(reference=lambda x: (x + 0, x + 0), shapes="m n", space=SPACE)
    def twice(x, *, block):
        return (copy := x.T.contiguous().T), copy

    x = torch.randn(3, 4)
    first, second = compiled(lambda x: [each.view(-1).add_(1) for each in twice(x)])(x)
    torch.testing.assert_close([first, second], [x.view(-1) + 1] * 2)


def test_a_contiguous_result_of_a_transposed_input_can_be_viewed():
    @kernels.tunable(reference=lambda x: 2 * x, shapes="m n", space=SPACE)
    def doubled(x, *, block):
        return 2 * x.contiguous()

    x = torch.randn(3, 4).T
    torch.testing.assert_close(compiled(lambda x: doubled(x).view(-1))(x), 2 * x.flatten())


@triton.jit
def doubling(x, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < size), mask=at < size)


@pytest.mark.parametrize("returns", ["nothing", "out", "more"])
def test_a_triton_launchers_writes_are_seen(returns):
    @kernels.tunable(
        reference=lambda x, out: out.copy_(2 * x),
        inputs={"x": "n", "out": "n"},
        mutates="out",
        space=SPACE,
    )
    def double(source, target, *, block):
        doubling[(triton.cdiv(len(source), block),)](source, target, len(source), BLOCK=block)
        return {"nothing": None, "out": target, "more": source + 1}[returns]

    def program(x, out):
        result = double(x, out)
        return out + 1, result

    x, out = torch.randn(40), torch.zeros(40)
    with triton_launches.for_checking(torch.device("cpu")):
        graph = compiled(program)
        expected = 2 * x + 1, {"nothing": None, "out": 2 * x, "more": x + 1}[returns]
        torch.testing.assert_close((graph(x, out), out), (expected, 2 * x))


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return copied_by_address(x.detach() * 3)

    @staticmethod
    def backward(ctx, grad):
        return copied_by_address(grad * 7)  # Not the reference's, to tell whose ran.


def tripling(function):
    return kernels.tunable(reference=lambda x: 3 * x, shapes="n", space=SPACE)(function)


def test_the_backward_pass_is_the_launchers_own():
    launcher, x = tripling(lambda x, *, block: Tripled.apply(x)), torch.ones(4, requires_grad=True)
    compiled(lambda x: (2 * launcher(x)).sum())(x).backward()
    assert x.grad.tolist() == [14] * 4


def test_a_gradient_is_never_lost_in_silence():
    x, three = torch.ones(4, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        compiled(tripling(lambda x, *, block: 3 * x.detach()))(x).sum().backward()
    with pytest.raises(RuntimeError, match="not among its arguments"):
        compiled(tripling(lambda x, *, block: three * x))(x.detach())


def test_a_result_that_is_unlike_the_references_is_refused():
    with pytest.raises(RuntimeError, match="must return what its reference does"):
        compiled(tripling(lambda x, *, block: 3 * x.double()))(torch.ones(4))


def test_a_spec_is_found_by_its_name(monkeypatch):
    spec = conformance.Spec("relu", reference=lambda x: x[0], cases=print)
    monkeypatch.setitem(conformance.spec._registered, "relu", spec)
    first = kernels.tunable(like="relu", space=SPACE)(lambda x, *, block: copied_by_address(x[0]))
    attend = kernels.tunable(like="attention", space=SPACE)(lambda q, k, v, *, block: q @ k.mT @ v)
    x = torch.randn(2, 3, 4)
    got = compiled(lambda x: first(attend(x, x, x)))(x)
    torch.testing.assert_close(got, (x @ x.mT @ x)[0])


@pytest.mark.parametrize("returns", [False, True])
def test_a_kernels_unstated_writes_are_seen_beside_a_visible_one(returns):
    source = "__global__ void k(float* m) { m[threadIdx.x] += 1; }"

    @kernels.tunable(like="adamw_step", space=SPACE)
    def step(param, grad, exp_avg, exp_avg_sq, *, block):
        kernels.RawKernel(source, "k")(1, 4, (exp_avg,))
        if returns:
            return param
        param.zero_()
        return None

    def change(*tensors):
        old = tensors[2] * 2
        step(*tensors)
        return tensors[2] * 2 - old

    assert compiled(change, "inductor")(*(torch.ones(4) for _ in range(4))).tolist() == [2] * 4


def test_a_launcher_may_read_sizes_from_a_tensor():
    @kernels.tunable(like="grouped_mm", space=SPACE)
    def grouped(mat_a, mat_b, *, offs, block):
        out, ends = mat_a.new_empty(len(mat_a), mat_b.shape[2]), offs.tolist()
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            out[start:end] = mat_a[start:end] @ mat_b[group]
        return out

    a, b, offs = torch.randn(5, 3), torch.randn(2, 3, 4), torch.tensor([2, 5], dtype=torch.int32)
    got = compiled(lambda *x: grouped(*x, offs=offs))(a, b)
    torch.testing.assert_close(got, torch.cat([a[:2] @ b[0], a[2:] @ b[1]]))
