"""The norms' gradients over many rows, of which each crew takes several."""

import pytest
import torch
from as_card import as_card
from ops_run import ops_run
from variants import results_under

import tuned_kernels as kernels
from conformance.bounds import Inputs, as_outputs
from conformance.spec import own_spec
from tuned_kernels.rows import layer_norm_backward, rms_norm_backward
from tuned_kernels.runtime.backends.emulator.backend import thread_order
from tuned_kernels.runtime.cards import CARDS

NORMS = pytest.mark.parametrize("op", [layer_norm_backward, rms_norm_backward])


def arguments(rows, width, device, eps=1e-5):
    torch.manual_seed(0)
    grad, x, added = (torch.randn(rows, width, device=device) for _ in range(3))
    return grad, x, (width,), torch.randn(width, device=device), eps, added


def check(op, *args):
    assert kernels.explain(op, *args).variant == "pipelined"
    spec = own_spec(op.__name__)
    spec.judge(Inputs(spec.reference, args, {}, strict=True))(as_outputs(op(*args)))


@NORMS
@pytest.mark.parametrize(
    ("rows", "width"),
    [(1700, 4), (700, 100), (70, 512), (37, 1100), (17, 8192), (700, 33), (70, 1101)],
)
def test_a_crew_may_be_a_thread_or_a_block(op, rows, width, device):
    with thread_order(reverse=True):
        check(op, *arguments(rows, width, device))


@NORMS
@pytest.mark.parametrize("width", [40, 1100, 1101])
@pytest.mark.parametrize(("scale", "eps"), [(1e30, 1e-5), (1e-30, 0.0)])
def test_awkward_rows_among_ordinary_ones(op, width, scale, eps, device):
    """Each is judged alone, as the largest would hide the errors of the others."""
    grad, x, shape, weight, _, added = arguments(20, width, device)
    x[1] *= scale
    x[7] += 2**20
    x[9, 0] = 1e4
    grad[12] *= 1e34
    grad[19] *= 1e-33
    added.zero_()
    got = op(grad, x, shape, weight, eps, added)[0].double()
    wide = grad.double(), x.double(), shape, weight.double(), eps
    right = own_spec(op.__name__).reference(*wide)[0]
    assert ((got - right).norm(dim=1) <= 1e-6 * right.norm(dim=1)).all()


def test_the_stages_do_not_change_a_bit(device):
    def stages(call):
        own = (each for each in call.choices() if each.variant == "pipelined")
        return [each for each in own if each.config["threads"] == 512]

    first, *others = results_under(stages, rms_norm_backward, *arguments(70, 512, device)).values()
    assert others
    for each in others:
        torch.testing.assert_close(each, first, rtol=0, atol=0)


def test_a_larger_block_makes_a_second_crew(device):
    grad, x, shape, weight, eps, _ = arguments(300, 4200, device)
    x[1] += 100  # It is measured again from its mean.
    call = grad.bfloat16(), x.bfloat16(), shape, weight.bfloat16(), eps
    assert kernels.explain(layer_norm_backward, *call).config["threads"] == 640
    check(layer_norm_backward, *call)


def test_each_multiprocessor_leaves_its_totals():
    with as_card(CARDS["h100"]):
        check(layer_norm_backward, *arguments(1100, 96, "cpu"))
        check(layer_norm_backward, *arguments(140, 4099, "cpu"))


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("has_weight", [False, True])
def test_a_half_term_of_a_float32_sum_needs_no_cast(rows, has_weight, device):
    grad, residual, shape, weight, _, x = arguments(rows, 64, device)
    x, residual = x.bfloat16().requires_grad_(), residual.requires_grad_()
    results = kernels.add_layer_norm(x, residual, shape, weight.requires_grad_(has_weight))
    with ops_run() as ran:
        torch.autograd.backward(results, (grad, grad.sin()))
    assert ran == {"layer_norm_backward": 1}
    assert torch.equal(x.grad, residual.grad.bfloat16())
    right = layer_norm_backward(grad, results[1].detach(), shape, weight.detach(), added=grad.sin())
    torch.testing.assert_close(residual.grad, right[0])
    torch.testing.assert_close(weight.grad, right[1] if has_weight else None)
