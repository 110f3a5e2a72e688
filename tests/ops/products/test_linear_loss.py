"""`linear_cross_entropy` in several chunks, which the spec's sizes never need."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import call_of
from ops_run import ops_run

import tuned_kernels as kernels
from conformance.oracles.one_call import fault_in
from conformance.spec import own_spec
from tuned_kernels.products import linear_loss
from tuned_kernels.runtime.planning.introspection import run_watched
from tuned_kernels.tuning.workload_files import read
from tuner.workloads.catalog import Catalog


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"softcap": 2.0, "label_smoothing": 0.1}),
        (torch.float32, {"reduction": "none"}),
        (torch.bfloat16, {}),
        (torch.float16, {"reduction": "sum"}),
    ],
)
def test_chunks_give_the_same_loss_and_gradients(dtype, options, device, monkeypatch):
    monkeypatch.setattr(linear_loss, "MOST_LOGITS", 8 * 40)
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(x, device=device).to(dtype) for x in [(30, 16), (40, 16), (40,)])
    target = torch.randint(40, (30,), device=device)
    target[:9] = -100
    ours, right = kernels.linear_cross_entropy, own_spec("linear_cross_entropy").reference
    call = x, weight, target, bias
    assert fault_in(partial(ours, **options), partial(right, **options), call) is None
    with ops_run() as ran:
        ours(*call, **options)
    assert ran["linear"] == 4


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 2.0}])
def test_an_odd_vocabulary_gets_aligned_rows(options, device, monkeypatch):
    monkeypatch.setattr(linear_loss, "MOST_LOGITS", 8 * 41)
    monkeypatch.setattr(linear_loss, "LEAST_ALIGNED", 1)
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(x, device=device) for x in [(16, 16), (41, 16), (41,)])
    assert linear_loss._logits(x, weight, None).stride() == (64, 1)
    call = x, weight, torch.randint(41, (16,), device=device), bias
    ours, right = kernels.linear_cross_entropy, own_spec("linear_cross_entropy").reference
    assert fault_in(partial(ours, **options), partial(right, **options), call) is None


def test_a_compiled_step_takes_chunks_too(device, monkeypatch):
    monkeypatch.setattr(linear_loss, "MOST_LOGITS", 8 * 40)
    x, weight = (torch.randn(n, 16, device=device, requires_grad=True) for n in (16, 40))
    target = torch.randint(40, (16,), device=device)
    compiled = torch.compile(kernels.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    losses = compiled(x, weight, target), F.cross_entropy(x @ weight.T, target)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, (x, weight))) for each in losses))


@pytest.mark.parametrize("are_probabilities", [False, True])
def test_chunks_take_class_weights_and_probabilities(are_probabilities, device, monkeypatch):
    monkeypatch.setattr(linear_loss, "MOST_LOGITS", 8 * 40)
    torch.manual_seed(0)
    x, weight, scores = (
        torch.randn(n, device=device) for n in [(2, 15, 16), (40, 16), (2, 15, 40)]
    )
    classes = scores.argmax(-1).masked_fill(scores[..., 0] > 0.5, -100)
    options = {"class_weight": scores[0, 0].abs(), "label_smoothing": 0.1}
    options["target"] = scores.softmax(-1) if are_probabilities else classes
    ours, right = kernels.linear_cross_entropy, own_spec("linear_cross_entropy").reference
    assert fault_in(partial(ours, **options), partial(right, **options), (x, weight)) is None


def test_a_weights_gradient_is_not_totalled_in_a_half_type(device, monkeypatch):
    monkeypatch.setattr(linear_loss, "MOST_LOGITS", 2)
    x = torch.ones(600, 1, dtype=torch.bfloat16, device=device)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.zeros(600, dtype=torch.int64, device=device)
    kernels.linear_cross_entropy(x, weight, target, reduction="sum").backward()
    assert weight.grad.flatten().tolist() == [-300, 300]


def test_with_every_target_ignored_the_gradients_are_pytorchs(device):
    x, weight = (torch.ones(n, 16, device=device, requires_grad=True) for n in (30, 40))
    target = torch.full((30,), -100, device=device)
    losses = kernels.linear_cross_entropy(x, weight, target), F.cross_entropy(x @ weight.T, target)
    got, right = ((loss, torch.autograd.grad(loss, (x, weight))) for loss in losses)
    torch.testing.assert_close(got, right, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "ignored"), [(torch.uint8, -100), (torch.int16, 2**16 + 156), (torch.uint32, -100)]
)
def test_a_mean_counts_the_class_that_the_ignored_index_would_wrap_to(dtype, ignored, device):
    x, weight = (torch.randn(n, 16, device=device) for n in (4, 200))
    target = torch.tensor([156, 3, 156, 7], device=device)
    ours = kernels.linear_cross_entropy(x, weight, target.to(dtype), ignore_index=ignored)
    torch.testing.assert_close(ours, F.cross_entropy(x @ weight.T, target))


@pytest.mark.parametrize("name", ["x", "target"])
def test_a_sparse_operand_is_refused_by_name(name):
    given = {"x": torch.ones(2, 4), "weight": torch.ones(3, 4), "target": torch.tensor([0, 1])}
    with pytest.raises(RuntimeError, match=f"{name} is torch.sparse_coo, and must be a dense"):
        kernels.linear_cross_entropy(**{**given, name: given[name].to_sparse()})


def test_the_losses_of_a_batch_may_be_masked_in_place(device):
    x, weight = (torch.randn(n, device=device, requires_grad=True) for n in [(2, 15, 16), (40, 16)])
    target = torch.randint(40, (15, 2), device=device).T

    def outcome(losses):
        losses *= target > 9
        return losses, torch.autograd.grad(losses.T.square().sum(), (x, weight))

    ours = kernels.linear_cross_entropy(x, weight, target, reduction="none")
    right = F.cross_entropy((x @ weight.T).mT, target, reduction="none").clone()
    torch.testing.assert_close(outcome(ours), outcome(right), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_recorded_training_step_has_every_key_that_it_ran(
    dtype, smoothing, device, tmp_path, monkeypatch
):
    """The tuner replays calls without gradients, so the loss's own call would not do."""
    monkeypatch.setattr(linear_loss, "MOST_LOGITS", 16 * 24)
    x, weight = (torch.randn(n, 16).to(device, dtype).requires_grad_() for n in (32, 24))
    target = torch.randint(24, (32,), device=device)
    loss = partial(kernels.linear_cross_entropy, x, weight, target, label_smoothing=smoothing)
    with kernels.record(tmp_path / "calls.jsonl"):
        _, steps = run_watched(lambda: loss().backward())
    recorded = read(tmp_path / "calls.jsonl", Catalog(None).find)
    assert {call_of(each).key for each in recorded} == {each.call.key for each in steps}
