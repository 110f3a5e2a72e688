"""The layers of language models: as plain torch code calls them, and as fused ops."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from tuned_kernels.tuning.workload import Entry
from tuner.usual_calls.writing import entry, half, indices, single, tensor

# One sequence's decode step, a batch's, a prompt, and a training batch.
_DECODE, _BATCHED, _PROMPT, _TRAINING = 1, 32, 512, 8192


def calls() -> Iterator[Entry]:
    for tokens in (_DECODE, _BATCHED, _PROMPT, _TRAINING):
        yield from _llama(tokens)
    for tokens in (_DECODE, _PROMPT, _TRAINING):
        yield from _gpt2(tokens)
    for tokens in (_PROMPT, _TRAINING):
        yield from _unfused(tokens)
    for sequences in (_DECODE, _BATCHED):
        yield from _sampling(single(sequences, 128_256))
    yield from _training(_TRAINING)
    yield from _patched_training(_TRAINING)


def _llama(tokens: int) -> Iterator[Entry]:
    """Llama 3 with 8 billion parameters."""
    width, inner = 4096, 14336
    x, hidden = half(tokens, width), half(tokens, inner)
    yield entry("embedding", indices(tokens), half(128_256, width))
    yield entry("rms_norm", x, (width,), half(width))
    yield entry("add_rms_norm", x, x, (width,), half(width))
    heads = half(1, tokens, 32, 128).transpose(1, 2)
    yield entry("rope", heads, *half(2, tokens, 128))
    yield entry("rope", heads, *half(2, tokens, 128), interleaved=True)
    yield entry("rope", heads, *half(2, tokens, 64), rotary_dim=64)
    yield entry("linear", x, half(width, width))
    yield entry("linear", x, half(inner, width))
    yield entry("silu_mul", hidden, hidden)
    yield entry("linear", hidden, half(width, inner))
    if tokens < _PROMPT:
        yield entry("linear", x, half(128_256, width))
    else:
        eighths = (tensor(torch.float8_e4m3fn, rows, width) for rows in (tokens, inner))
        yield entry("scaled_mm", next(eighths), next(eighths).T, single(), single())


def _gpt2(tokens: int) -> Iterator[Entry]:
    """GPT-2, whose sizes are BERT's too."""
    width, inner, length = 768, 3072, min(tokens, 1024)
    x, hidden, affine = half(tokens, width), half(tokens, inner), half(2, width)
    yield entry("layer_norm", x, (width,), *affine)
    yield entry("linear", x, half(inner, width), half(inner))
    yield entry("addmm", half(inner), x, half(width, inner))
    yield entry("gelu", hidden)
    if tokens < _TRAINING:
        yield entry("linear", x, half(50_257, width))
    if tokens > _DECODE:
        heads = 12 * tokens // length
        queries, scores = half(heads, length, 64), half(heads, length, length)
        yield entry("mul", hidden, 0.5)
        yield entry("addmm", half(width), hidden, half(inner, width))
        yield entry("add_layer_norm", x, x, (width,), *affine)
        yield entry("linear_act", x, half(inner, width), half(inner), "gelu")
        if tokens == _PROMPT:
            yield entry("linear_act", x, half(inner, width), half(inner), "gelu_tanh")
        yield entry("linear_residual", hidden, half(width, inner), x, half(width))
        yield entry("bmm", queries, queries.mT)
        yield entry("softmax", scores, -1)
        yield entry("bmm", scores, queries)


def _unfused(tokens: int) -> Iterator[Entry]:
    """The steps into which `transformers` takes a Llama's norm and rotation apart."""
    x, wide = half(tokens, 4096), single(tokens, 4096)
    heads, table = half(1, tokens, 32, 128).transpose(1, 2), half(1, 1, tokens, 128)
    yield entry("cast", x, torch.float32)
    yield entry("pow", wide, 2)
    yield entry("mean", wide, -1, True)
    yield entry("mul", wide, single(tokens, 1))
    yield entry("cast", wide, torch.bfloat16)
    yield entry("mul", half(4096), x)
    yield entry("mul", heads, table)
    yield entry("neg", heads[..., 64:])
    yield entry("cat", [half(1, 32, tokens, 64), heads[..., :64]], -1)


def _sampling(logits: torch.Tensor) -> Iterator[Entry]:
    yield entry("argmax", logits, -1)
    yield entry("softmax", logits, -1)
    yield entry("topk", logits, 50)
    yield entry("sort", logits)
    yield entry("cumsum", logits, -1)
    yield entry("multinomial", logits, 1)


def _training(tokens: int) -> Iterator[Entry]:
    for width, inner, words in ((768, 3072, 50_257), (4096, 14336, 128_256)):
        x, hidden, gain = half(tokens, width), half(tokens, inner), half(width)
        logits, targets = half(tokens // 4, words), indices(tokens // 4)
        yield entry("cross_entropy", logits, targets)
        yield entry("cross_entropy_backward", half(), logits, targets)
        yield entry("matmul", hidden, half(inner, width))
        yield entry("matmul", hidden.T, x)
        yield entry("sum", hidden, 0)
        yield entry("layer_norm_backward", x, x, (width,), gain)
        yield entry("rms_norm_backward", x, x, (width,), gain)
        yield entry("index_add", single(32_000, width), 0, indices(tokens), single(tokens, width))
    yield entry("index_add", half(1024, 768), 0, indices(16), half(16, 768))
    x, hidden, scores = half(tokens, 768), half(tokens, 3072), half(96, 1024, 1024)
    yield entry("activation_backward", hidden, hidden, "gelu")
    yield entry("pointwise_backward", "silu", (0,), hidden, [hidden])
    yield entry("softmax_backward", scores, scores, -1)
    yield entry("softmax_backward", over_prompt := half(64, 4096, 77), over_prompt, -1)
    yield entry("dropout", x, 0.1)
    # Weights, losses and an optimiser's state stay in float32 under mixed precision.
    weight, logits = single(3072, 768), single(tokens // 4, 32_000)
    yield entry("layer_norm", single(tokens, 768), (768,), *single(2, 768))
    yield entry("linear", single(tokens, 768), weight, single(3072))
    yield entry("log_softmax", logits, -1)
    yield entry("log_softmax_backward", logits, logits, -1)
    yield entry("log_softmax", similarities := single(4096, 4096), 0)  # A contrastive loss.
    yield entry("log_softmax_backward", similarities, similarities, 0)
    yield entry("mul", weight, 0.9)
    yield entry("add", weight, weight)
    yield entry("sum", weight)


def _patched_training(tokens: int) -> Iterator[Entry]:
    """What `patch` adds to a step: the loss in chunks, fused gradients, autocast and experts."""
    for width, words in ((768, 50_304), (2048, 128_256)):
        x, logits = half(tokens // 4, width), half(tokens // 4, words)
        yield entry("cross_entropy_backward", None, logits, indices(tokens // 4))
        yield entry("matmul", logits, half(words, width))
        yield entry("add_product", logits.T, x, single(words, width))
    heads, hidden = half(1, tokens, 32, 128).transpose(1, 2), half(tokens, 14336)
    yield entry("rope_backward", heads, *half(2, tokens, 128))
    yield entry("pointwise_backward", "silu_mul", (0, 1), hidden, [hidden, hidden])
    # Qwen3 has a norm for each head.
    heads, gain = half(tokens, 32, 128), half(128)
    yield entry("rms_norm", heads, (128,), gain)
    yield entry("rms_norm_backward", heads, heads, (128,), gain)
    # BERT under autocast, whose residual and parameters stay in float32.
    x, hidden, residual = half(tokens, 768), half(tokens, 3072), single(tokens, 768)
    gain, bias = single(2, 768)
    yield entry("add_layer_norm", x, residual, (768,), gain, bias)
    yield entry("layer_norm_backward", residual, residual, (768,), gain, also_in=x.dtype)
    yield entry("mixed_linear", hidden, half(3072, 768).T, None, torch.float32)
    yield entry("mixed_linear", hidden.T, x.T, None, torch.float32)
    yield entry("sum", hidden, 0, dtype=torch.float32)
    yield entry("sum", half(tokens, 2, 4096), 1)  # The results of each token's two experts.
