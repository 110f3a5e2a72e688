"""The kernels that no usual call reaches compile well too: those of float8 and batched layers."""

import pytest
import torch
from as_card import as_card
from compile_matrix import TARGETS, Job, compilers
from test_nvrtc import complaints

import tuned_kernels as kernels
from conformance.pytest_support.suites import Settings
from tuned_kernels.products.convolution_gradients import conv2d_input, conv2d_weight
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.planning.introspection import capture

pytestmark = pytest.mark.slow


def empty(*shape, dtype=torch.float8_e4m3fn):
    return torch.empty(shape, dtype=dtype)


def calls():
    x, image, halves = empty(4096, 4096), empty(8, 64, 56, 56), empty(4096, dtype=torch.bfloat16)
    last, filters = image.contiguous(memory_format=torch.channels_last), empty(64, 64, 3, 3)
    batch, scale = empty(8, 512, 512), empty(8, 1, 1, dtype=torch.float32)
    weights = batch.bfloat16()
    return {
        "depthwise": (kernels.conv2d, last, empty(64, 1, 3, 3), None, 1, 1, 1, 64),
        "add": (kernels.add, x, x),
        "gelu": (kernels.gelu, x.view(torch.float8_e5m2)),
        "sum": (kernels.sum, x, 1),
        "sum of columns": (kernels.sum, x, 0),
        "var": (kernels.var, x, 1),
        "max": (kernels.max, x, 1),
        "logsumexp": (kernels.logsumexp, x, 1),
        "cumsum": (kernels.cumsum, x, 1),
        "cumsum of columns": (kernels.cumsum, x, 0),
        "cumprod": (kernels.cumprod, x, 1),
        "softmax": (kernels.softmax, x, 1),
        "layer_norm": (kernels.layer_norm, x, (4096,), halves, halves),
        "cross_entropy": (kernels.cross_entropy, x, empty(4096, dtype=torch.int64)),
        "batch_norm": (kernels.batch_norm, last, None, None, None, None, True),
        "sort": (kernels.sort, x),
        "topk": (kernels.topk, x, 8),
        "cdist": (kernels.cdist, x, x),
        "conv2d": (kernels.conv2d, last, filters, None, 1, 1),
        "depthwise planes": (
            kernels.conv2d,
            empty(8, 64, 7, 7),
            empty(64, 1, 3, 3),
            None,
            1,
            1,
            1,
            64,
        ),
        "conv2d_input": (conv2d_input, image.shape, filters, image, 1, 1),
        "conv2d_weight": (conv2d_weight, image, filters.shape, image, 1, 1),
        "depthwise filters": (conv2d_weight, image, (64, 1, 3, 3), image, 1, 1, 1, 64),
        "scaled_mm": (kernels.scaled_mm, batch, batch.mT, scale, scale),
        "gelu_tanh": (kernels.linear_act, weights, weights, weights[:, 0], "gelu_tanh"),
    }


def test_they_compile_with_no_loss_of_speed(request):
    """The default depth takes one call, whose kernel has all the code that is for float8 alone."""
    is_full, jobs = Settings.of(request.config).depth == "full", {}
    with as_card(CARDS["h100"], runs_ptx=True):
        for name, (function, *arguments) in calls().items():
            if is_full or name == "depthwise":
                call = capture(function, *arguments)
                for variant in ["depthwise"] if "depthwise" in name else call.variants:
                    for launch in call.launches(call.default(variant)):
                        jobs[launch.kernel] = Job(
                            name, variant, launch.kernel, compilers()[-1], TARGETS["h100"]
                        )
    assert jobs
    assert [f"{job}: {line}" for job in jobs.values() for line in complaints(job)] == []
