"""The ops that complete a model, and the fused gradients, beside autograd's steps."""

from __future__ import annotations

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.recipes import Arguments, call
from tuner.benchmarks import LIGER, Benchmark, Form, HostCost, Tensors

_ROWS, _WIDTH, _WORDS = 16384, 4096, 32000
_CHECKED_EVERY = 17
_aten = torch.ops.aten
_AHEAD = partial(Benchmark, speedup=1)
_OF_IMAGES = partial(_AHEAD, varies=64)


@cache
def saved_statistics(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """They stand in for the mean and the inverse deviation that a forward pass would have saved."""
    return torch.ones(2, *shape, dtype=dtype, device=device)


def _loss(t: Tensors, rows: int = _ROWS, words: int = _WORDS) -> tuple[Tensor, Tensor]:
    return t.randn(rows, words), t.indices(words, rows)


def _heads(t: Tensors, batch: int = 8, tokens: int = 2048) -> Arguments:
    """As in a model, a row's two halves turn by the same angles."""
    tables = t.randn(2, tokens, 64).repeat(1, 1, 2)
    return call(t.randn(batch, tokens, 16, 128).transpose(1, 2), *tables)


def _last_layer(t: Tensors, width: int = 2048, words: int = 128_256) -> Arguments:
    weight = t.randn(words, width) / width**0.5
    return call(t.randn(8192, width), weight, t.indices(words, 8192))


def _some_rows(op: Form, reference: Form, given: Arguments) -> tuple[Form, Form, Arguments]:
    """The reference's gradients would fill most GPUs, so some rows of each are checked.

    The op still runs at its whole size, with the other tokens' targets ignored.
    """
    x, weight, target = given.args
    some = slice(None, None, _CHECKED_EVERY)

    def among(rows: Tensor, others: Tensor) -> Tensor:
        return others.to(rows.dtype).slice_scatter(rows, step=_CHECKED_EVERY)

    padded = among(target[some], torch.full_like(target, -100))
    return (
        lambda tokens, words: op(among(tokens, x), among(words, weight), padded),
        lambda tokens, words: reference(tokens, among(words, weight), target[some]),
        call(x[some], weight[some]),
    )


def _matrices(t: Tensors, count: int) -> list[Tensor]:
    return [t.randn(_ROWS, _WIDTH) for _ in range(count)]


def _loss_gradient(grad: Tensor, input: Tensor, target: Tensor) -> Tensor:
    """The logits stand in for the log-probabilities that PyTorch would have saved."""
    of_logs = _aten.nll_loss_backward(grad, input, target, None, 2, -100, grad)
    return _aten._log_softmax_backward_data(of_logs, input, 1, input.dtype)


def _gate_gradients(op: str, of: object, grad: Tensor, operands: list[Tensor]) -> object:
    """One operand stands in for the activation that PyTorch would have saved."""
    return _aten.silu_backward(grad * operands[1], operands[0]), grad * operands[0]


def _norm_gradients(grad: Tensor, input: Tensor, shape: tuple[int], weight: Tensor) -> object:
    statistics = saved_statistics((len(input), 1), torch.float32, input.device)
    wanted = [True] * 3
    return _aten.native_layer_norm_backward(grad, input, shape, *statistics, weight, weight, wanted)


def _images(t: Tensors) -> Tensor:
    return t.randn(64, 56, 56, 256).permute(0, 3, 1, 2)


def _by_channel(t: Tensors, channels: int = 256) -> list[Tensor]:
    """A mean, a spread, a weight and a bias, in float32 as under autocast."""
    return [t.randn(channels, dtype=torch.float32).abs() for _ in range(4)]


def _batch_norm_gradients(grad: Tensor, input: Tensor, *vectors: Tensor) -> object:
    """The deviation stands in for its inverse, which PyTorch would have saved."""
    mean, spread, weight, _ = vectors
    wanted = [True] * 3
    return _aten.native_batch_norm_backward(
        grad, input, weight, None, None, mean, spread, True, 1e-5, wanted
    )


def _groups(t: Tensors) -> Arguments:
    """With no statistics, which `group_norm` does not save."""
    images = (t.randn(8, 320, 64, 64) for _ in range(2))
    return call(*images, None, None, t.randn(320), t.randn(320), num_groups=32)


def _group_norm_gradients(grad: Tensor, input: Tensor, *others: Tensor, num_groups: int) -> object:
    batch, channels, height, width = input.shape
    statistics = saved_statistics((batch, num_groups), input.dtype, input.device)
    sizes = batch, channels, height * width
    return _aten.native_group_norm_backward(
        grad, input, *statistics, others[2], *sizes, num_groups, [True] * 3
    )


ROWS = [
    _OF_IMAGES(
        "batch_norm", "batch_norm", lambda t: call(_images(t), *_by_channel(t), True), speedup=2.3
    ),
    _OF_IMAGES(
        "batch_norm backward",
        "channel_norm_backward",
        lambda t: call(_images(t), _images(t), *_by_channel(t)),
        speedup=1.5,
        baseline=_batch_norm_gradients,
    ),
    _OF_IMAGES(
        "batch_norm_act",
        "batch_norm_act",
        lambda t: call(_images(t), *_by_channel(t), True, residual=_images(t)),
    ),
    _OF_IMAGES("group_norm_act", "group_norm_act", lambda t: call(t.randn(8, 320, 64, 64), 32)),
    _OF_IMAGES(
        "group_norm backward",
        "channel_norm_backward",
        _groups,
        speedup=1.5,
        baseline=_group_norm_gradients,
    ),
    _AHEAD("cross_entropy", "cross_entropy", lambda t: call(*_loss(t)), baseline=F.cross_entropy),
    _AHEAD(
        "cross_entropy backward",
        "cross_entropy_backward",
        lambda t: call(t.randn(), *_loss(t)),
        baseline=_loss_gradient,
    ),
    Benchmark(
        "linear_cross_entropy and its backward",
        "linear_cross_entropy",
        _last_layer,
        with_backward=True,
        speedup=1.25,
        over=LIGER,
        most_gib=2.5,
        sampled=_some_rows,
    ),
    _AHEAD("rope", "rope", _heads),
    _AHEAD(
        "softmax backward",
        "softmax_backward",
        lambda t: call(*_matrices(t, 1), _matrices(t, 1)[0].softmax(-1), -1),
    ),
    Benchmark(
        "layer_norm backward",
        "layer_norm_backward",
        lambda t: call(*_matrices(t, 2), (t.size(_WIDTH),), t.randn(_WIDTH)),
        roof=0.85,
        baseline=_norm_gradients,
    ),
    _AHEAD(
        "silu_mul backward",
        "pointwise_backward",
        lambda t: call("silu_mul", (0, 1), *_matrices(t, 1), _matrices(t, 2)),
        baseline=_gate_gradients,
    ),
    HostCost("cross_entropy", "cross_entropy", lambda t: call(*_loss(t, 8, 8))),
    HostCost("batch_norm", "batch_norm", lambda t: call(t.randn(8, 8), *_by_channel(t, 8), True)),
    HostCost("rope", "rope", lambda t: _heads(t, 1, 1)),
]
