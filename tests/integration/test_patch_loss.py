"""The logits that a patched model does not compute, unless they are read."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ops_run import ops_run
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuned_kernels as kernels
from tuned_kernels.runtime.op import Op

pytestmark = pytest.mark.slow
WIDTH, CLASSES = 16, 40


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return 2 * logits

    @staticmethod
    def backward(context, grad):
        return 2 * grad


def flat(logits, target, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.reshape(-1), **options)


def written_through_a_view(logits, target):
    rows = logits.view(-1, CLASSES)
    logits[..., 0] = -1e4
    return F.cross_entropy(rows, target.flatten())


def written_after_a_copy(logits, target):
    scaled = logits * 2
    logits.zero_()
    return flat(scaled, target)


def written_between_functions(logits, target):
    before = Doubled.apply(logits)
    logits.mul_(before.sigmoid().mean())
    return flat(before + Doubled.apply(logits), target)


def in_a_checkpoint(logits, target):
    return checkpoint(flat, logits, target, use_reentrant=False) + logits.mean()


FUSED = {
    "plain": flat,
    "as float": lambda x, t: flat(x.float(), t, reduction="sum", ignore_index=3),
    "shifted": lambda x, t: flat(x[..., :-1, :].contiguous(), t[:, 1:]),
    "one sequence": lambda x, t: F.cross_entropy(x[1], t[1], reduction="none").sum(),
    "scaled": lambda x, t: flat(x / 8, t),
    "capped": lambda x, t: flat(torch.tanh(x / 2.0) * 2.0, t),
    "capped otherwise": lambda x, t: flat(3 * (x * 0.5).tanh(), t),
    "smoothed": lambda x, t: nn.CrossEntropyLoss(label_smoothing=0.1)(x.flatten(0, 1), t.flatten()),
    "weighted": lambda x, t: flat(x, t, weight=torch.arange(1.0, 41, device=t.device)),
}
COMPUTED = {
    "our loss": lambda x, t: kernels.cross_entropy(x.view(-1, CLASSES), t.flatten()),
    "our softmax": lambda x, t: flat(kernels.softmax(x, -1) + x, t),
    "our op with no gradient": lambda x, t: flat(x, kernels.argmax(x, -1)),
    "some classes": lambda x, t: flat(x[..., :30], t % 30),
    "pairs of rows": lambda x, t: F.cross_entropy(x.view(-1, 2 * CLASSES), t.flatten()[:5]),
    "negated": lambda x, t: flat(x * -1, t),
    "twice capped": lambda x, t: flat(x.tanh().tanh(), t),
    "probabilities": lambda x, t: F.cross_entropy(x[0], F.one_hot(t[0], CLASSES).float()),
    "classes second": lambda x, t: F.cross_entropy(x.transpose(1, 2), t),
    "masked": lambda x, t: F.cross_entropy(x[t > 9], t[t > 9]),
    "in half": lambda x, t: flat(x.half().float(), t),
    "in another function": lambda x, t: flat(Doubled.apply(x), t),
    "in a list": lambda x, t: torch.cat([x, x]).square().mean(),
    "through a view": written_through_a_view,
    "after a copy": written_after_a_copy,
    "before an ellipsis": lambda x, t: flat(x[:, :, :3, ...], t % 3),
    "in a function and beside it": lambda x, t: flat(Doubled.apply(x) + x.sin(), t),
    "between functions": written_between_functions,
    "in a checkpoint": in_a_checkpoint,
}


@pytest.fixture
def heads(device):
    torch.manual_seed(0)
    own = nn.Linear(WIDTH, CLASSES).to(device)
    patched = copy.deepcopy(own)
    assert kernels.patch(patched, device=device).swapped == {"loss": 1}
    x = torch.randn(2, 5, WIDTH, device=device, requires_grad=True)
    return own, patched, x, torch.randint(CLASSES, (2, 5), device=device)


@pytest.mark.parametrize("name", [*FUSED, *COMPUTED])
def test_any_loss_and_its_gradients_are_the_models_own(heads, name):
    own, patched, x, target = heads

    def outcome(head):
        loss = (FUSED | COMPUTED)[name](head(x), target)
        return loss, torch.autograd.grad(1.5 * loss, [x, *head.parameters()])

    with ops_run() as ran:
        torch.testing.assert_close(outcome(patched), outcome(own), rtol=1e-5, atol=1e-5)
    assert bool(ran["linear"]) == (name in FUSED)


def test_our_ops_refuse_to_write_to_them(heads):
    _, patched, x, _ = heads
    with pytest.raises(RuntimeError, match="logits of a patched model"):
        kernels.relu(patched(x), inplace=True)


def test_the_loss_computes_no_logits_for_the_caller(heads):
    _, patched, x, target = heads
    logits = patched(x)
    flat(logits.float(), target).backward()
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((2, 5, CLASSES), x.dtype, True)
    assert logits.values_.known is None


def test_logits_that_are_read_after_a_step_are_those_of_the_forward_pass(heads):
    own, patched, x, target = heads
    logits, right = patched(x), own(x)
    flat(logits, target).backward()
    torch.optim.SGD(patched.parameters(), lr=1.0).step()
    with torch.no_grad():
        x.zero_()
        assert torch.equal(logits.argmax(-1), right.argmax(-1))
    assert (logits.tolist(), type(logits + 0)) == (right.tolist(), torch.Tensor)


def test_a_second_term_on_the_logits_adds_its_gradient(heads):
    own, patched, x, target = heads

    def gradients(head):
        logits = head(x)
        loss = flat(logits, target) + logits.logsumexp(-1).square().mean()
        return torch.autograd.grad(loss, [x, *head.parameters()])

    torch.testing.assert_close(gradients(patched), gradients(own))


def test_under_autocast_the_dtypes_are_the_models_own(heads, device):
    *both, x, target = heads
    with torch.autocast(device.type, torch.bfloat16):
        own, patched = ((head(x), flat(head(x), target)) for head in both)
    assert (patched[0].dtype, patched[1].dtype) == (torch.bfloat16, own[1].dtype)
    torch.testing.assert_close(patched[1], own[1], rtol=0.01, atol=0)
    assert torch.equal(patched[0], own[0])


def test_without_a_gradient_or_with_a_hook_the_logits_are_plain(heads):
    _, patched, x, _ = heads
    with torch.no_grad():
        assert type(patched(x)) is torch.Tensor
    patched.register_forward_hook(lambda *_: None)
    assert type(patched(x)) is torch.Tensor


def test_the_loss_is_swapped_where_products_may_use_tf32(device, request):
    settings = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "tf32"
    assert kernels.patch(nn.Linear(WIDTH, CLASSES), device=device).swapped == {"loss": 1}


def test_a_write_that_the_logits_cannot_follow_is_an_error(heads):
    _, patched, x, target = heads
    logits = patched(x)
    logits[0].mul_(2)
    with pytest.raises(RuntimeError, match="written in place"):
        flat(Doubled.apply(logits), target).backward()

    logits = patched(x)
    with torch._C.DisableTorchFunctionSubclass():  # As TorchScript calls it.
        logits.mul_(2)
    with pytest.raises(RuntimeError, match="written in place"):
        flat(logits, target)


def test_another_subclass_keeps_its_type_beside_the_logits(heads):
    _, patched, x, _ = heads
    tagged = type("Tagged", (torch.Tensor,), {})
    assert type(patched(x) + x.new_ones(CLASSES).as_subclass(tagged)) is tagged


def test_a_last_layer_inside_a_checkpoint_gives_the_same(heads):
    own, patched, x, _ = heads

    def gradient(head):
        def loss(x):
            return checkpoint(torch.square, head(x), use_reentrant=False).mean()

        return torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)

    torch.testing.assert_close(gradient(patched), gradient(own))


def test_a_parametrised_layer_can_be_copied_and_unpatched(heads):
    own, patched, x, _ = heads
    nn.utils.parametrizations.weight_norm(patched)
    torch.testing.assert_close(copy.deepcopy(patched)(x), own(x))
    kernels.unpatch(patched)
    nn.utils.parametrize.remove_parametrizations(patched, "weight")
    kernels.unpatch(patched)
    assert type(patched) is nn.Linear


def test_a_model_may_decline_to_name_its_last_layer(device):
    class Headless(nn.Module):
        def get_output_embeddings(self):
            raise NotImplementedError

    assert not kernels.patch(Headless(), device=device).swapped


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none"}, {"ignore_index": 3, "label_smoothing": 0.1}]
)
def test_batches_of_near_sizes_share_the_plans_of_the_loss(options, device, monkeypatch):
    own = nn.Sequential(nn.Linear(WIDTH, CLASSES)).to(device)
    kernels.patch(patched := copy.deepcopy(own), device=device)

    def outcome(model, x, target):
        loss = F.cross_entropy(model(x), target, **options)
        return loss, *torch.autograd.grad(loss.square().sum(), [x, *model.parameters()])

    for rows in 130, 201, 255:
        x = torch.randn(rows, WIDTH, device=device, requires_grad=True)
        target = torch.randint(CLASSES, (rows,), device=device)
        both = (outcome(each, x, target) for each in (patched, own))
        torch.testing.assert_close(*both, rtol=1e-4, atol=1e-3)
        monkeypatch.setattr(Op, "_remember", lambda *_: pytest.fail("it made a plan"))
