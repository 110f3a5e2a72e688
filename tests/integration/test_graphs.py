"""CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import DENSE_OPERATIONS, trials

import tuned_kernels as kernels
from conformance.bounds import as_outputs
from tuned_kernels.runtime.registry import OPERATIONS

# Data decides the size of their results, or for `histc` its range.
_WAITING = {"nonzero", "masked_select", "unique", "bincount", "histc"}
# Their simplest case reads something back, and this one does not.
_FEATURES = {}


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted({*DENSE_OPERATIONS} - _WAITING))
def test_a_replayed_graph_passes_the_spec_on_new_values(name):
    (trial,) = trials(name, "cuda", **_FEATURES.get(name, {}))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Even the first call, which loads the kernel, can be captured.
        results = OPERATIONS[name](*trial.args, **trial.kwargs)
    trial.refill(1)
    for result in as_outputs(results):
        if all(result.untyped_storage() is not x.untyped_storage() for x in trial.tensors):
            result.zero_()
    trial.run(lambda *args, **kwargs: graph.replay() or results, poison=None)


@pytest.mark.gpu
def test_a_training_step_is_captured():
    x, weight = torch.randn(2, 64, 64, device="cuda")
    weight, target = weight.requires_grad_(), torch.randint(64, (64,), device="cuda")

    def step():
        loss = kernels.cross_entropy(kernels.linear_act(kernels.rms_norm(x, (64,)), weight), target)
        return torch.autograd.grad(loss, weight)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_threads_on_their_own_streams_get_their_own_gradients(device):
    def work(number):
        with (
            torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else torch.enable_grad()
        ):
            for step in range(25):
                x = torch.randn(3 + number, 40 + step % 3, device=device, requires_grad=True)
                got, right = (
                    torch.autograd.grad(module.softmax(module.mul(x, x), 1)[:, 0].sum(), x)
                    for module in (kernels, torch)
                )
                torch.testing.assert_close(got, right)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
