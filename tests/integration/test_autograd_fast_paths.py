"""A call that keeps coming back is recorded by a fast path, which changes no gradient."""

import json

import pytest
import torch
from calls import tensors_in, trials
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import tuned_kernels as kernels
from tuned_kernels.gradients import engine, fast_paths, has_checked_gradient
from tuned_kernels.gradients.tape import Tape
from tuned_kernels.runtime.registry import OPERATIONS


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.setattr(fast_paths, "_SIGHTINGS", 1)


def _gradients(function, tensors, grad=None, **options):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    grad = torch.ones_like(result) if grad is None else grad
    return result, *torch.autograd.grad(result, leaves, grad, **options)


def _warmed(function, tensors):
    for _ in range(2):
        _gradients(function, tensors)


def _norm(x, weight):
    return kernels.rms_norm(x, (8,), weight)


def _torchs_norm(x, weight):
    return torch.rms_norm(x, (8,), weight)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(filter(has_checked_gradient, OPERATIONS)))
def test_every_op_gets_the_same_gradients_when_it_repeats(name, device):
    (trial,) = trials(name, device, grad=True)

    def step():
        leaves = []

        def fresh(tensor):
            if tensor.layout != torch.strided or not tensor.is_floating_point():
                return tensor
            if name.startswith("special.gammainc") and tensor is trial.args[0]:
                return tensor
            leaves.append(tensor.detach().clone().requires_grad_())
            return leaves[-1].clone()

        args, kwargs = tree_map_only(torch.Tensor, fresh, (trial.args, trial.kwargs))
        torch.manual_seed(0)
        results = [x for x in tensors_in(OPERATIONS[name](*args, **kwargs)) if x.requires_grad]
        grads = [torch.randn_like(each) for each in results[:1]]
        return torch.autograd.grad(results[:1], leaves, grads, allow_unused=True) if grads else ()

    first = step()
    for _ in range(2):
        torch.testing.assert_close(step(), first, equal_nan=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(_norm, _torchs_norm), (kernels.silu_mul, lambda a, b: torch.nn.functional.silu(a) * b)],
)
def test_a_repeated_call_runs_no_rule_on_its_own_tensors(ours, theirs, device, monkeypatch):
    shapes = (4, 8), (8,) if ours is _norm else (4, 8)
    _warmed(ours, [torch.randn(each, device=device) for each in shapes])
    monkeypatch.setattr(Tape, "gradients", lambda *_: pytest.fail("it ran the rules"))
    monkeypatch.setattr(engine, "_tape", lambda *_: pytest.fail("it took no fast path"))
    tensors, grad = [torch.randn(x, device=device) for x in shapes], torch.randn(4, 8).to(device)
    torch.testing.assert_close(_gradients(ours, tensors, grad), _gradients(theirs, tensors, grad))


def _norm_of_mixed_sum(x, residual, weight, bias):
    return kernels.add_layer_norm(x, residual, (8,), weight, bias)[0]


def test_a_norm_of_a_mixed_sum_runs_no_rule(device, monkeypatch):
    def drawn():
        x, residual, weight, bias = (torch.randn(x, device=device) for x in [(4, 8)] * 2 + [8] * 2)
        return x.bfloat16(), residual, weight, bias

    def theirs(x, residual, weight, bias):
        return torch.layer_norm(x + residual, (8,), weight, bias)

    _warmed(_norm_of_mixed_sum, drawn())
    monkeypatch.setattr(Tape, "gradients", lambda *_: pytest.fail("it ran the rules"))
    tensors, grad = drawn(), torch.randn(4, 8, device=device)
    torch.testing.assert_close(
        *(_gradients(x, tensors, grad) for x in (_norm_of_mixed_sum, theirs))
    )


def test_a_backward_pass_that_ends_in_a_cast_runs_no_rule(device, monkeypatch):
    def drawn():
        a, b = torch.randn(2, 4, 8, device=device)
        return a.bfloat16(), b.clone()

    _warmed(kernels.mul, drawn())
    monkeypatch.setattr(Tape, "gradients", lambda *_: pytest.fail("it ran the rules"))
    tensors, grad = drawn(), torch.randn(4, 8, device=device)
    torch.testing.assert_close(*(_gradients(x, tensors, grad) for x in (kernels.mul, torch.mul)))


def test_shapes_get_a_fast_path_by_their_third_step_and_not_by_a_first(device, monkeypatch):
    made = []
    monkeypatch.setattr(fast_paths, "_SIGHTINGS", 64)
    monkeypatch.setattr(engine, "fast_path_for", lambda _, given, __: made.append(len(given[0])))
    for rows in (21, 22, 23, 24, 24, 24):
        x = torch.randn(rows, 8, device=device, requires_grad=True)
        sum(kernels.silu_mul(x, x).sum() for _ in range(12)).backward()
    assert made == [24]


def test_a_fast_path_serves_no_call_that_differs(device):
    x, weight = torch.randn(4, 8, device=device), torch.randn(8, device=device)
    _warmed(_norm, (x, weight))
    for tensors, grad in (
        ((x.T.contiguous().T, weight), None),
        ((x.double(), weight.double()), None),
        ((x, weight), torch.randn(8, 4, device=device).T),
        ((x, weight), weight.expand(4, 8)),
    ):
        got, expected = (_gradients(each, tensors, grad) for each in (_norm, _torchs_norm))
        torch.testing.assert_close(got, expected)
    frozen = (
        _gradients(lambda x, norm=norm: norm(x, weight), [x]) for norm in (_norm, _torchs_norm)
    )
    torch.testing.assert_close(*frozen)
    with torch.no_grad():
        assert not _norm(x.requires_grad_(), weight.requires_grad_()).requires_grad


def test_one_tensor_in_two_places_does_not_decide_for_two(device):
    a, b = torch.randn(2, 4, 8, device=device)
    _warmed(lambda x: kernels.mul(x, x), [a])
    torch.testing.assert_close(_gradients(kernels.mul, (a, b)), (a * b, b, a))


def test_it_keeps_autograd_s_other_promises(device, tmp_path):
    a, b = torch.randn(2, 4, 8, device=device)
    _warmed(kernels.mul, (a, b))
    with pytest.raises(RuntimeError, match="has no backward"):
        _gradients(kernels.mul, (a, b), create_graph=True)
    _warmed(lambda x: kernels.softmax(x, 0) + kernels.sum(x), [a])
    grad = b.clone().requires_grad_()
    assert _gradients(lambda x: kernels.sum(x).expand(4, 8), [a], grad, create_graph=True)[
        1
    ].grad_fn

    def recomputed(*tensors):
        return checkpoint(kernels.mul, *tensors, use_reentrant=False)

    torch.testing.assert_close(_gradients(recomputed, (a, b)), (a * b, b, a))
    with kernels.record(path := tmp_path / "calls.jsonl"):
        _gradients(kernels.mul, (a, b))
    assert len([json.loads(line) for line in path.read_text().splitlines()]) == 2

    x, y = (each.clone().requires_grad_().clone() for each in (a, b))
    product = kernels.mul(x, y)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_second_layout_of_gradient_gets_a_path_of_its_own(device, monkeypatch):
    tensors = [torch.randn(4, 8, device=device) for _ in range(2)]
    grad = torch.randn(8, 4, device=device).T
    _warmed(kernels.silu_mul, tensors)
    right = _gradients(kernels.silu_mul, tensors, grad)
    monkeypatch.setattr(Tape, "gradients", lambda *_: pytest.fail("it ran the rules"))
    torch.testing.assert_close(_gradients(kernels.silu_mul, tensors, grad), right)
