"""What conformance's gradient cases do not show: writes in place, higher orders, and refusals."""

import pytest
import torch
import torch.nn.functional as F

import conformance
import tuned_kernels as kernels
from tuned_kernels.gradients import has_gradient
from tuned_kernels.runtime.registry import DECLARED, OPERATIONS


def _leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def test_writes_to_a_view_keep_the_gradient_of_the_rest(device):
    def steps(x, y, copy, silu):
        z = x * 2
        copy(z[0], y)
        silu(z[1:], inplace=True)
        return z

    leaves = _leaf(3, 4, device=device), _leaf(4, device=device)
    got, right = (
        torch.autograd.grad(steps(*leaves, *each).square().sum(), leaves)
        for each in ((kernels.copy_, kernels.silu), (torch.Tensor.copy_, F.silu))
    )
    torch.testing.assert_close(got, right)


def test_a_leaf_is_not_written_and_out_is_refused(device):
    x = _leaf(3, device=device)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="relu: out is a leaf"):
        kernels.relu(x[:2], inplace=True)
    with pytest.raises(RuntimeError, match="exp: out cannot be given"):
        kernels.exp(x, out=torch.empty_like(before))
    assert torch.equal(x, before)


def test_a_saved_tensor_that_was_changed_is_noticed(device):
    y = kernels.softmax(_leaf(3, device=device), 0)
    kernels.mul(y, 2, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_only_what_a_gradient_needs_is_saved(device):
    saved, x, weight = [], _leaf(4, 4, device=device), torch.randn(4, 4, device=device).double()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        kernels.sum(kernels.mul(kernels.add(kernels.linear(x, weight), x), 2.0))
    assert [each.data_ptr() for each in saved] == [weight.data_ptr()]


def test_a_second_gradient_is_right_or_refused(device):
    leaves = _leaf(2, 3, device=device), _leaf(3, 2, device=device)
    assert torch.autograd.gradgradcheck(lambda a, b: kernels.mean(kernels.mm(a, b), 0), leaves)
    with pytest.raises(
        RuntimeError, match=r"pointwise_backward: .* no backward, so create_graph=True cannot"
    ):
        torch.autograd.grad(kernels.sin(leaves[0]).sum(), leaves[0], create_graph=True)


def test_results_that_are_not_floats_take_tensors_that_require_grad(device):
    x = _leaf(3, device=device)
    for result in (kernels.gt(x, 0), kernels.cast(x, torch.int32), kernels.isnan(x)):
        assert not result.requires_grad


def test_the_families_that_models_use_all_have_gradients():
    modules = ("elementwise", "indexing", "reduce", "rows", "products")
    without = {
        name
        for module in modules
        for name in getattr(kernels, module).__all__
        if name in OPERATIONS and not (has_gradient(name) or DECLARED[name].is_internal)
    }
    no_floats = {
        *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "any", "all", "argmax", "argmin"),
        *("logical_and", "logical_or", "logical_xor", "logical_not", "nonzero", "count_nonzero"),
    }
    none_in_pytorch = {"bincount", "scaled_mm"}
    assert without == no_floats | none_in_pytorch


def test_a_formula_is_differentiated_by_the_chain_rule():
    gate = kernels.pointwise("a * tanh(a * b) + (elu(c, 0.5) if a > b else floor(c))", "chained")
    report = conformance.check(gate, dtypes=[torch.float32], grad=True, case={"grad": True})
    assert report.gradients == 1


def _softmax_with(backward):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, dim):
            ctx.save_for_backward(y := torch.softmax(x, dim))
            ctx.dim = dim
            return y

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors, ctx.dim), None

    return lambda x, dim: Softmax.apply(x, dim)


def _right(grad, y, dim):
    wide = torch.promote_types(y.dtype, torch.float32)
    grad, y = grad.to(wide), y.to(wide)
    return y * (grad - (grad * y).sum(dim, keepdim=True))


def _as_if_contiguous(grad, y, dim):
    memory = torch.zeros(grad.numel() + 1, dtype=grad.dtype)
    stored = torch.empty(0, dtype=grad.dtype).set_(grad.untyped_storage())[grad.storage_offset() :]
    memory[: len(stored)] = stored[: len(memory)]
    return _right(memory[:-1].view(grad.shape), y, dim)


def _overwriting(grad, y, dim):
    return grad.copy_(_right(grad, y, dim)) if grad.is_contiguous() else _right(grad, y, dim)


def _without_the_last(grad, y, dim):
    terms = torch.atleast_1d(grad * y).movedim(dim, -1)
    terms = terms[..., :-1] if terms.shape[-1] % 32 == 1 and terms.shape[-1] > 32 else terms
    return y * (grad - terms.sum(-1, keepdim=True).movedim(-1, dim)).view(y.shape)


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (_softmax_with(_as_if_contiguous), "passes when incoming gradient is contiguous"),
        (_softmax_with(_overwriting), "it changed the incoming gradient"),
        (_softmax_with(_without_the_last), "gradient of input are wrong"),
        (_softmax_with(lambda *saved: _right(*saved).half()), "gradient of input are wrong"),
        (lambda x, dim: torch.softmax(x.detach(), dim), "it was detached"),
    ],
)
@pytest.mark.slow
def test_a_faulty_backward_pass_is_found(function, fault):
    options = {"like": "softmax", "dtypes": [torch.float32], "device": "cpu"}
    with pytest.raises(conformance.Failure, match=fault) as caught:
        conformance.check(function, grad=True, **options)
    with pytest.raises(conformance.Failure):
        conformance.check(function, case=caught.value.case, **options)


@pytest.mark.parametrize(
    ("function", "like"), [(_softmax_with(_right), "softmax"), (torch.matmul, "matmul")]
)
@pytest.mark.slow
def test_a_right_backward_pass_raises_no_alarm(function, like):
    dtypes = [torch.float32, torch.bfloat16]
    report = conformance.check(function, like=like, dtypes=dtypes, device="cpu", grad=True)
    assert report.gradients >= 100


@pytest.mark.parametrize(
    "function",
    [
        lambda x: kernels.linear_act(x, x, None, "gelu"),
        lambda x: kernels.silu(x * 2, inplace=True),
        lambda x: kernels.prod(x.triu(), 1),
        lambda x: kernels.scatter_reduce(x, 0, torch.zeros_like(x).long(), x.triu(), "prod"),
        lambda x: kernels.cdist(x, x + 1),
        kernels.pdist,
    ],
)
def test_a_second_gradient_that_would_lack_a_term_is_refused(device, function):
    x = _leaf(2, 2, device=device)
    with pytest.raises(RuntimeError, match="its gradient has no backward"):
        torch.autograd.grad(function(x).sum(), x, create_graph=True)


def test_a_view_that_autograd_cannot_follow_is_refused_before_it_is_written(device):
    x = _leaf(4, device=device).exp()
    with pytest.raises(RuntimeError, match="silu: out is one of several views"):
        kernels.silu(x.neg_().chunk(2)[0], inplace=True)
    assert x._version == 1


@pytest.mark.filterwarnings("ignore:var")
def test_a_variance_with_too_few_elements_has_pytorchs_gradient(device):
    x = torch.tensor([[1.0, 2.0]], device=device, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(var(x, 1, correction=2.5), x) for var in (kernels.var, torch.var)
    )
    torch.testing.assert_close(ours, theirs)
