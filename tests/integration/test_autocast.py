"""Under autocast, each result has the dtype that PyTorch gives it."""

import pytest
import torch
import torch.nn.functional as F
from calls import DENSE_OPERATIONS, tensors_in, traced_on_fakes, trials

import tuned_kernels as kernels
from conformance.spec import find_spec
from tuned_kernels.runtime.planning.introspection import capture

pytestmark = pytest.mark.slow

_TWINS = {
    name: twin
    for name in DENSE_OPERATIONS
    if (twin := getattr(F, name, None) or getattr(torch, name, None))
    and not name.startswith("native_")
    and torch.bfloat16 in find_spec(name).dtypes
}


@pytest.mark.parametrize("name", _TWINS)
def test_dtypes_are_pytorch_s(device, name):
    for dtype in ("bfloat16", "float32"):
        (trial,) = trials(name, device, dtype=dtype)
        with torch.autocast(device.type, torch.bfloat16):
            try:
                right = tensors_in(_TWINS[name](*trial.args, **trial.kwargs))
            except (RuntimeError, TypeError):
                assert dtype == "bfloat16"  # PyTorch lacks the op in halves.
                continue
            got = tensors_in(traced_on_fakes(name, trial)[0])  # It saves compiling each op.
        assert [each.dtype for each in got] == [each.dtype for each in right]


def test_fused_ops_act_as_their_steps_do_and_weights_get_their_own_dtype(device):
    def steps(x, weight, gain):
        hidden = F.linear(F.relu(F.linear(x, weight)), weight) + x
        return F.cross_entropy(F.layer_norm(hidden + x, (8,), gain), target), hidden

    def fused(x, weight, gain):
        hidden = kernels.linear_residual(kernels.linear_act(x, weight, None, "relu"), weight, x)
        normed, _ = kernels.add_layer_norm(hidden, x, (8,), gain)
        return kernels.cross_entropy(normed, target), hidden

    torch.manual_seed(0)
    leaves = [torch.randn(s, device=device, requires_grad=True) for s in ((4, 8), (8, 8), (8,))]
    target = torch.randint(8, (4,), device=device)
    with torch.autocast(device.type, torch.bfloat16):
        got, right = fused(*leaves), steps(*leaves)
    torch.testing.assert_close(got, right, rtol=2e-2, atol=2e-2)
    gradients = (torch.autograd.grad(each[0], leaves) for each in (got, right))
    torch.testing.assert_close(*gradients, rtol=5e-2, atol=2e-2)


def test_a_plan_in_constant_use_still_sees_autocast(device):
    x = torch.randn(4, 4, device=device)
    for is_on in [*[False] * 4, *[True] * 4, False]:
        with torch.autocast(device.type, torch.bfloat16, enabled=is_on):
            assert kernels.mm(x, x).dtype is (torch.bfloat16 if is_on else torch.float32)


def test_a_recorded_call_has_no_argument_that_its_operation_lacks(device, tmp_path):
    x = torch.randn(4, 4, device=device, dtype=torch.bfloat16)
    with kernels.record(tmp_path / "calls.jsonl"), torch.autocast(device.type, torch.bfloat16):
        assert kernels.trace(x).dtype is torch.float32
    assert kernels.preload(tmp_path / "calls.jsonl", device)


def test_the_workload_holds_the_dtypes_that_ran(device, tmp_path):
    x = torch.randn(4, 4, device=device)
    with kernels.record(tmp_path / "calls.jsonl"), torch.autocast(device.type, torch.bfloat16):
        kernels.mm(x, x)
    casts, product = (tmp_path / "calls.jsonl").read_text().splitlines()
    assert '"cast"' in casts
    assert '"mm"' in product
    assert "float32" not in product


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_has_the_key_that_its_recorded_call_is_tuned_under(device, reduction):
    x = torch.ones(4, 8, device=device, dtype=torch.bfloat16)
    call = kernels.cross_entropy, x, x[:, 0].long()
    with torch.autocast(device.type, torch.bfloat16):
        key = capture(*call, reduction=reduction).key
    assert key == capture(*call, reduction=reduction).key


def test_a_batch_of_layers_adds_a_float32_residual(device):
    torch.manual_seed(0)
    x, weight, residual = torch.randn(3, 2, 8, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        got, right = kernels.linear_residual(x, weight, residual), x @ weight.mT + residual
    torch.testing.assert_close(got, right, rtol=2e-2, atol=2e-2)
