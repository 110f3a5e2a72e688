"""The layers of image models, in both of the layouts that they run in."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from tuned_kernels.tuning.workload import Entry
from tuner.usual_calls.writing import entry, half, indices, single

_BATCH = 64


def calls() -> Iterator[Entry]:
    yield from _with_images(torch.contiguous_format)
    yield from _with_images(torch.channels_last)
    # ConvNeXt-T's first perceptron, whose weights are tiny beside its input.
    x, hidden = half(_BATCH * 56 * 56, 96), half(_BATCH * 56 * 56, 384)
    yield entry("linear_act", x, half(384, 96), half(384), "gelu")
    yield entry("linear", x, half(384, 96), half(384))
    yield entry("linear", hidden, half(96, 384), half(96))
    # ViT-B's, under autocast.
    yield entry("mixed_linear", half(_BATCH * 197, 768), half(3072, 768), single(3072))
    yield entry("cross_entropy", half(1024, 1000), indices(1024))
    for target in (indices(1024), single(1024, 1000)):  # The second is after mixup.
        loss = half(1024, 1000), target
        yield entry("cross_entropy", *loss, label_smoothing=0.1)
        yield entry("cross_entropy_backward", single(), *loss, single(), label_smoothing=0.1)
    yield entry("conv2d", single(_BATCH, 128, 28, 28), single(128, 128, 3, 3), padding=1)
    yield entry("cdist_backward", single(2048, 2048), *single(2, 2048, 128), None, 1.0)
    # Whisper's first layer, over a spectrogram.
    yield entry("conv1d", half(16, 80, 3000), half(768, 80, 3), half(768), padding=1)


def _with_images(layout: torch.memory_format) -> Iterator[Entry]:
    def maps(count: int, channels: int, side: int) -> Tensor:
        return half(count, channels, side, side).contiguous(memory_format=layout)

    # ResNet-50: its stem, and its first and last stages.
    yield entry("conv2d", maps(_BATCH, 3, 224), maps(64, 3, 7), stride=2, padding=3)
    for channels, side in ((64, 56), (512, 7)):
        x = maps(_BATCH, channels, side)
        yield entry("conv2d", x, maps(channels, channels, 3), padding=1)
        yield entry("conv2d", x, maps(4 * channels, channels, 1))
    for channels, side in ((64, 56), (256, 56), (1024, 14), (2048, 7)):
        yield from _batch_norms(maps(_BATCH, channels, side), has_residual=channels > 64)
    yield entry("mean", maps(_BATCH, 2048, 7), (2, 3))
    # ConvNeXt-T: its first and third stages.
    for channels, side in ((96, 56), (384, 14)):
        x, filters, bias = maps(_BATCH, channels, side), maps(channels, 1, 7), half(channels)
        yield entry("conv2d", x, filters, bias, padding=3, groups=channels)
        yield entry("conv2d_weight", x, tuple(filters.shape), x, padding=3, groups=channels)
        yield entry("layer_norm", x.permute(0, 2, 3, 1), (channels,), bias, bias)
    x, filters = maps(_BATCH, 128, 28), maps(128, 128, 3)
    yield entry("conv2d_input", tuple(x.shape), filters, x, padding=1)
    yield entry("conv2d_weight", x, tuple(filters.shape), x, padding=1)
    # ResNeXt's groups, and the gradient of a depthwise layer's input.
    filters = maps(128, 4, 3)
    yield entry("conv2d", x, filters, padding=1, groups=32)
    yield entry("conv2d_input", tuple(x.shape), filters, x, padding=1, groups=32)
    yield entry("conv2d_weight", x, tuple(filters.shape), x, padding=1, groups=32)
    yield entry("conv2d_input", tuple(x.shape), maps(128, 1, 3), x, padding=1, groups=128)
    # A vision transformer's patches.
    yield entry("conv2d", maps(_BATCH, 3, 224), maps(768, 3, 16), half(768), stride=16)
    # A diffusion model's U-Net.
    yield entry("group_norm", maps(8, 320, 64), 32, *half(2, 320))
    x, (weight, bias), (mean, spread) = maps(8, 320, 64), half(2, 320), single(2, 8 * 32)
    yield entry("group_norm_act", x, 32, weight, bias)
    yield entry(
        "channel_norm_backward", x, x, mean, spread, weight, bias, None, 32, activation="silu"
    )


def _batch_norms(x: Tensor, *, has_residual: bool) -> Iterator[Entry]:
    """Under autocast, where the parameters stay in float32."""
    vectors, residual = single(4, x.shape[1]), x if has_residual else None
    for training in (True, False):
        yield entry("batch_norm_act", x, *vectors, training, residual=residual)
    yield entry("channel_norm_backward", x, x, *vectors, residual, activation="relu")
    if has_residual:  # The norm of a shortcut.
        yield entry("batch_norm", x, *vectors, True)
        yield entry("channel_norm_backward", x, x, *vectors)
