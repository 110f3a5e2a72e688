"""torch.compile and torch.export trace through our ops, with sizes that stay symbolic."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from calls import DENSE_OPERATIONS, tensors_in, traced_on_fakes, trials
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map_only

import tuned_kernels as kernels
from conformance.bounds import as_outputs
from conformance.pytest_support.suites import Settings
from tuned_kernels.runtime.planning.dynamo import traced
from tuned_kernels.runtime.registry import OPERATIONS

pytestmark = pytest.mark.slow

# An argument of theirs states a size, or the result's rank or side depends on one.
_GIVEN_SIZES = (
    *("_norm", "_norm_backward", "conv1d", "conv2d", "conv2d_input", "conv2d_weight"),
    *("gather_nd", "squareform", "_banded"),
)
# A graph's dtypes are fixed, and a negative eigenvalue would make these results complex.
_FEATURES = {name: {"negative": False} for name in ("linalg.sqrtm", "linalg.logm")}


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch._dynamo.reset()


@pytest.mark.parametrize("name", DENSE_OPERATIONS)
def test_a_traced_call_describes_its_results(name):
    for trial in trials(name, "cpu", 4, **_FEATURES.get(name, {})):
        fakes, fixed = traced_on_fakes(name, trial)
        # The bounds of a slice in a key are compared with a size, which can leave it one value.
        has_bounds = any(isinstance(x, slice) and x != slice(None) for x in tree_leaves(trial.args))
        has_a_size = bool({"size", "rotary_dim"} & trial.kwargs.keys())
        assert not fixed or has_bounds or has_a_size or name.endswith(_GIVEN_SIZES)
        expected = trial.args[:1] if name.endswith("_") else trial._expected
        expected = expected[: len(expected) - len(trial._written)]
        for fake, right in zip(as_outputs(fakes), expected, strict=True):
            assert (fake.dtype, fake.ndim) == (right.dtype, right.ndim)
            if not has_free_unbacked_symbols(fake):
                assert fake.shape == right.shape
                steps = zip(right.shape, fake.stride(), right.stride(), strict=True)
                assert all(a == b for size, a, b in steps if size > 1 and right.numel())


@pytest.mark.parametrize("name", DENSE_OPERATIONS)
def test_every_operation_passes_its_spec_when_compiled(device, name, request):
    count = 2 if Settings.of(request.config).depth == "full" else 1
    for trial in trials(name, device, count, **_FEATURES.get(name, {})):
        function = torch.compile(
            OPERATIONS[name], fullgraph=True, dynamic=True, backend="aot_eager"
        )
        # As a symbol, a float loses the sign of its zero, in PyTorch's own ops too.
        with torch._dynamo.config.patch(specialize_float="-0.0" in map(repr, trial.args)):
            trial.run(function, poison=None)


def _block(x, weight, gain, cos, sin, index):
    normed, summed = kernels.add_rms_norm(x, x, x.shape[-1:], gain)
    hidden = kernels.linear_act(kernels.rope(normed, cos, sin), weight)
    hidden = kernels.softmax(kernels.silu_mul(hidden, summed), -1)
    hidden = kernels.cat([hidden, kernels.index_select(summed, 1, index)], 1)
    scale = kernels.full((x.shape[0], 1), 0.5, device=x.device)
    target = kernels.argmax(hidden, -1)
    loss = kernels.cross_entropy(hidden.flatten(0, 1), target.flatten())
    return kernels.add(loss, kernels.mean(kernels.mul(kernels.max(hidden, 1).values, scale)))


def _block_inputs(batch, length, device):
    shapes = (batch, length, 16), (16, 16), (16,)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    tables = [torch.randn(length, 16, device=device) for _ in range(2)]
    return *leaves, *tables, torch.randint(length, (length + 2,), device=device)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_size_forward_and_backward(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(_block, fullgraph=True, dynamic=True, backend=counter)
    for sizes in ((3, 5), (4, 9), (7, 2), (2, 33)):
        inputs = _block_inputs(*sizes, device)
        got, right = (
            (loss := each(*inputs), torch.autograd.grad(loss, inputs[:3]))
            for each in (compiled, _block)
        )
        torch.testing.assert_close(got, right)
    assert counter.frame_count == 1


def test_inductor_keeps_the_strides_that_a_call_was_traced_with(device):
    def function(x):
        return kernels.add(kernels.relu(x.T), 1.5)

    x = torch.randn(5, 7, device=device)
    got = torch.compile(function, fullgraph=True, dynamic=True)(x)
    torch.testing.assert_close(got, x.T.relu() + 1.5, check_stride=True)


def test_writes_to_a_caller_s_tensors_survive(device):
    def function(x, out, index):
        kernels.relu(x, inplace=True)
        kernels.index_add(x, 0, index, kernels.neg(x[:2]), out=x)
        kernels.fill_(out, 2)
        return kernels.mul(x, out, out=out)

    given = torch.randn(4, 3, device=device), torch.empty(4, 3, device=device)
    index, copies = torch.tensor([3, 2], device=device), [each.clone() for each in given]
    got = torch.compile(function, fullgraph=True, backend="aot_eager")(*given, index)
    torch.testing.assert_close((got, given), (function(*copies, index), copies))


def test_sizes_that_data_decides_pass_through_later_ops(device):
    def function(x):
        picked = kernels.masked_select(x, kernels.gt(x, 0))
        rows = kernels.index(x, kernels.lt(x[:, 0], 0))
        return kernels.exp(picked), kernels.softmax(rows, 1), kernels.nonzero(kernels.relu(x))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(6, 4), torch.randn(9, 5), torch.zeros(3, 2)):
        x = x.to(device).requires_grad_()
        got, right = compiled(x), function(x)
        torch.testing.assert_close(got, right)
        torch.testing.assert_close(
            *(torch.autograd.grad(each[0].sum(), x) for each in (got, right))
        )


def test_a_formula_and_autocast_are_traced(device):
    gate = kernels.pointwise("a * sigmoid(b)", "compiled_gate")

    def function(x, weight):
        with torch.autocast(device.type, torch.bfloat16):
            return gate(kernels.linear(x, weight), 0.25)

    inputs = torch.randn(2, 8, 8, device=device)
    got = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    assert got.dtype is torch.bfloat16
    assert torch.equal(got, function(*inputs))


def test_an_op_on_a_sparse_matrix_runs_between_graphs(device):
    dense, x = torch.randn(4, 4, device=device).relu(), torch.randn(4, device=device)
    matrix, counter = dense.to_sparse_csr(), CompileCounterWithBackend("aot_eager")
    got = torch.compile(lambda x: kernels.sparse.spmv(matrix, x * 2) + 1, backend=counter)(x)
    torch.testing.assert_close(got, dense @ (x * 2) + 1)
    assert counter.frame_count <= 2


def test_more_operations_can_be_compiled_than_a_function_has_graphs():
    x = torch.rand(3)
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in ("relu", "neg", "exp"):
            compiled = torch.compile(getattr(kernels, name), fullgraph=True, backend="eager")
            torch.testing.assert_close(compiled(x), getattr(torch, name)(x))


def test_a_bad_call_is_refused_while_it_is_traced():
    with pytest.raises(RuntimeError, match=r"add: shapes .* do not broadcast"):
        torch.compile(kernels.add, fullgraph=True, backend="eager")(torch.ones(2), torch.ones(3))
    with pytest.raises(RuntimeError, match=r"ellipk: .* no backward"):
        torch.compile(kernels.special.ellipk, fullgraph=True, backend="eager")(
            torch.ones(2, requires_grad=True)
        )


def test_an_exported_module_runs_and_trains(device):
    class Module(torch.nn.Module):
        def forward(self, x):
            return kernels.log_softmax(x, -1)

    rows = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(
        Module(), (torch.randn(3, 8, device=device),), dynamic_shapes=rows
    )
    x = torch.randn(5, 8, device=device, requires_grad=True)
    got, right = (
        torch.autograd.grad(y[:, 0].sum(), x) for y in (exported.module()(x), F.log_softmax(x, -1))
    )
    torch.testing.assert_close(got, right)


_NODES = {
    "run": lambda x: kernels.layer_norm(x, x.shape[-1:]),
    "run_into": lambda x: kernels.exp(x.detach(), out=torch.empty_like(x)),
    "run_and_wait": lambda x: traced("nonzero", x),
}


@pytest.mark.parametrize("name", _NODES)
def test_opcheck_passes(device, name):
    graph = make_fx(_NODES[name])(x := torch.randn(3, 8, device=device))
    (node,) = graph.graph.find_nodes(
        op="call_function", target=getattr(torch.ops.tuned_kernels, name).default
    )
    args = tree_map_only(
        torch.fx.Node, lambda _: x.clone().requires_grad_(name == "run"), node.args
    )
    args = tuple(list(each) if isinstance(each, list) else each for each in args)
    assert tensors_in(args)
    torch.library.opcheck(node.target, args)


def test_what_torch_calls_back_between_graphs_is_not_compiled(device):
    def function(x, loss):
        loss.backward()
        return x + 1 if x.sum() > 0 else x - 1

    counts = []
    for module, routing in ((torch, nullcontext), (kernels, lambda: kernels.enable(device=device))):
        torch._dynamo.reset()
        x, counter = torch.ones(3, device=device), CompileCounterWithBackend("eager")
        loss = module.sum(module.exp(leaf := torch.zeros_like(x, requires_grad=True)))
        with routing():
            got = torch.compile(function, backend=counter)(x, loss)
        torch.testing.assert_close((got, leaf.grad), (x + 1, x))
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]


def test_an_exported_write_in_place_has_its_gradient(device):
    class Module(torch.nn.Module):
        def forward(self, x, silu=kernels.silu):
            y = silu(x * 2, inplace=True)
            silu(y[1:], inplace=True)
            return y

    x = torch.randn(4, device=device, requires_grad=True)
    exported = torch.export.export(Module(), (x.detach(),)).module()
    got, right = (torch.autograd.grad(y.sum(), x) for y in (exported(x), Module()(x, F.silu)))
    torch.testing.assert_close(got, right)


def test_record_sees_calls_between_graphs_and_warns_of_those_within(device, tmp_path):
    matrix, x = torch.eye(4, device=device).to_sparse_csr(), torch.ones(4, device=device)
    step = torch.compile(lambda x: kernels.sparse.spmv(matrix, kernels.exp(x)), backend="aot_eager")
    step(x)
    with pytest.warns(UserWarning, match="compiled graph"), kernels.record(tmp_path / "calls"):
        step(x)
    assert "spmv" in (tmp_path / "calls").read_text()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_s_tracer_is_refused(device):
    x = torch.ones(3, device=device)
    for _ in range(3):
        kernels.exp(x)
    with pytest.raises(RuntimeError, match=r"exp: torch\.jit\.trace cannot"):
        torch.jit.trace(lambda x: kernels.exp(x), x)
