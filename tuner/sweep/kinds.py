"""The kinds of call in a sweep. Each draws an op's name and its arguments."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from conformance.recipes import Arguments, call
from tuner.sweep.sizes import Sizes

Drawn = tuple[str, Arguments]
Kind = Callable[[Sizes], Drawn]


def unary(s: Sizes) -> Drawn:
    return s.one_of("relu", "gelu", "silu", "sigmoid", "tanh", "exp", "neg"), call(s.matrix())


def binary(s: Sizes) -> Drawn:
    x = s.matrix()
    other = s.one_of(x.shape, x.shape, x.shape[1:], (len(x), 1))
    return s.one_of("add", "sub", "mul", "div", "maximum", "lt"), call(x, s.dense(*other))


def gate(s: Sizes) -> Drawn:
    width = s.inner_width()
    shape = s.rows_of(width), width
    return s.one_of("silu_mul", "gelu_mul"), call(s.matrix(shape), s.dense(*shape))


def where(s: Sizes) -> Drawn:
    x = s.matrix()
    return "where", call(s.mask(*s.one_of(x.shape, x.shape[1:])), x, s.dense(*x.shape))


def cast(s: Sizes) -> Drawn:
    return "cast", call(s.matrix(), torch.bfloat16 if s.dtype is torch.float32 else torch.float32)


def permute(s: Sizes) -> Drawn:
    heads, depth = s.one_of(8, 12, 16, 32), s.one_of(64, 80, 128)
    tokens = max(s.rows_of(2 * heads * depth), 2)
    order = s.one_of((0, 2, 1, 3), (0, 2, 3, 1))
    return "contiguous", call(s.dense(2, tokens, heads, depth).permute(order))


def join(s: Sizes) -> Drawn:
    shape = s.shape()
    return "cat", call([s.matrix(shape) for _ in range(s.one_of(2, 3))], s.one_of(0, 1))


def rearrange(s: Sizes) -> Drawn:
    x = s.images()
    padded, rolled = call(x, (1, 1, 1, 1)), call(x, (-3, -3), (2, 3))
    return s.one_of(("pad", padded), ("roll", rolled), ("flip", call(x, (3,))))


def embedding(s: Sizes) -> Drawn:
    words, width = s.vocabulary(), min(s.width(), 4096)
    return "embedding", call(s.indices(words, s.rows_of(width)), s.dense(words, width))


def select(s: Sizes) -> Drawn:
    x, dim = s.matrix(), s.one_of(0, 0, 1)
    size = x.shape[dim]
    return "index_select", call(x, dim, s.indices(size, max(size // s.one_of(1, 2, 8), 1)))


def gather(s: Sizes) -> Drawn:
    x = s.matrix()
    rows, width = x.shape
    return "gather", call(x, 1, s.indices(width, rows, s.one_of(1, 8, width)))


def scatter(s: Sizes) -> Drawn:
    x = s.dense(*s.shape())
    return "index_add", call(x, 0, s.indices(len(x), len(x)), s.dense(*x.shape))


def mask(s: Sizes) -> Drawn:
    x = s.matrix()
    if s.chance(0.5):
        return "masked_fill", call(x, s.mask(*x.shape), 0.0)
    return "masked_select", call(x, s.mask(*x.shape))


def reduce(s: Sizes) -> Drawn:
    op = s.one_of("sum", "sum", "mean", "amax", "argmax", "logsumexp")
    return op, call(s.matrix(), s.one_of(0, 1, 1))


def pool(s: Sizes) -> Drawn:
    return s.one_of("sum", "mean", "var"), call(s.images(), s.one_of((2, 3), (0, 2, 3)))


def softmax(s: Sizes) -> Drawn:
    return s.one_of("softmax", "softmax", "log_softmax"), call(s.matrix(), s.one_of(1, 1, 1, 0))


def norm(s: Sizes) -> Drawn:
    width = s.width()
    x = s.dense(s.rows_of(width), width)
    if s.chance(0.5):
        return "rms_norm", call(x, (width,), s.dense(width))
    return "layer_norm", call(x, (width,), s.dense(width), s.dense(width))


def group_norm(s: Sizes) -> Drawn:
    x = s.images()
    return "group_norm", call(x, 32, s.dense(x.shape[1]), s.dense(x.shape[1]))


def loss(s: Sizes) -> Drawn:
    words = s.vocabulary()
    rows = s.rows_of(words)
    return "cross_entropy", call(s.dense(rows, words), s.indices(words, rows))


def scan(s: Sizes) -> Drawn:
    return "cumsum", call(s.matrix(), s.one_of(0, 1, 1))


def order(s: Sizes) -> Drawn:
    x = s.matrix()
    if s.chance(0.5):
        return "topk", call(x, min(s.one_of(2, 8, 50), x.shape[1]))
    return s.one_of("sort", "median"), call(x, 1)


def linear(s: Sizes) -> Drawn:
    tokens, sides = s.round_between(1, 16384), (s.width(), s.one_of(s.width(), s.inner_width()))
    depth, width = sides if s.chance(0.6) else sides[::-1]
    bias = [s.dense(width)] if s.chance(0.4) else []
    return "linear", call(s.dense(tokens, depth), s.dense(width, depth), *bias)


def square_product(s: Sizes) -> Drawn:
    s.dtype = s.one_of(s.dtype, s.dtype, s.dtype, torch.float64, torch.complex64)
    side = s.one_of(s.round_between(256, 4096), 8 * s.between(32, 512))
    return "matmul", call(s.matrix((side, side)), s.matrix((side, side)))


def attention_product(s: Sizes) -> Drawn:
    tokens, depth = s.one_of(49, 197, s.round_between(128, 1024)), s.one_of(32, 64, 128)
    heads = min(s.rows_of(tokens * tokens), 4096)
    keys = s.dense(heads, tokens, depth)
    if s.chance(0.5):
        return "bmm", call(s.dense(*keys.shape), keys.mT)
    return "bmm", call(s.dense(heads, tokens, tokens), keys)


def distances(s: Sizes) -> Drawn:
    s.dtype, depth = torch.float32, s.one_of(3, 64, 128)
    points = [s.dense(s.round_between(128, 2048), depth) for _ in range(2)]
    return "cdist", call(*points, p=s.one_of(1.0, 2.0, 2.0))


def _filters(s: Sizes, x: Tensor, *shape: int) -> Tensor:
    """In the layout of the images, as a model's are."""
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    return s.dense(*shape).to(memory_format=layout)


def convolution(s: Sizes) -> Drawn:
    x, side, groups = s.images(), s.one_of(1, 3, 3), s.one_of(1, 1, 1, 32)
    channels = x.shape[1]
    weight = _filters(s, x, channels * s.one_of(1, 2), channels // groups, side, side)
    return "conv2d", call(x, weight, stride=s.one_of(1, 1, 2), padding=side // 2, groups=groups)


def depthwise(s: Sizes) -> Drawn:
    x, side = s.images(), s.one_of(3, 5, 7)
    channels = x.shape[1]
    return "conv2d", call(x, s.dense(channels, 1, side, side), padding=side // 2, groups=channels)


def audio_convolution(s: Sizes) -> Drawn:
    channels, length = s.one_of(80, 384, 512), s.one_of(3000, s.round_between(256, 8192))
    x = s.dense(min(s.rows_of(channels * length), 64), channels, length)
    return "conv1d", call(x, s.dense(s.one_of(384, 512), channels, 3), stride=s.one_of(1, 2))


def transform(s: Sizes) -> Drawn:
    op = s.one_of("fft.fft", "fft.rfft", "fft.irfft")
    s.dtype = torch.float32 if op == "fft.rfft" else torch.complex64
    length = s.one_of(400, 1000, s.round_between(64, 1 << 16), s.round_between(64, 1 << 16))
    return op, call(s.dense(s.rows_of(length), length))


def image_transform(s: Sizes) -> Drawn:
    op, side = s.one_of("fft.fft2", "fft.rfft2"), s.one_of(224, s.round_between(32, 2048))
    s.dtype = torch.float32 if op == "fft.rfft2" else torch.complex64
    return op, call(s.dense(s.rows_of(side * side), side, side))


def _matrices(s: Sizes, *, is_positive_definite: bool = False) -> Tensor:
    """Many small ones, a few of middling size, or one large one."""
    s.dtype = s.one_of(torch.float32, torch.float32, torch.float64)
    small, middling = s.one_of(3, 4, 8, 16, 32), s.round_between(48, 256)
    count, side = s.one_of(
        (s.round_between(256, 16384), small),
        (s.round_between(4, 128), middling),
        (1, s.round_between(512, 2048)),
    )
    a = s.dense(count, side, side)
    if not is_positive_definite:
        return a
    return a @ a.mT / side + torch.eye(side, dtype=s.dtype, device=s.device)


def factorisation(s: Sizes) -> Drawn:
    op = s.one_of("cholesky", "lu_factor", "qr", "inv", "slogdet")
    return f"linalg.{op}", call(_matrices(s, is_positive_definite=op == "cholesky"))


def solve(s: Sizes) -> Drawn:
    a = _matrices(s, is_positive_definite=True)
    sides = s.dense(*a.shape[:2], s.one_of(1, 8, a.shape[1]))
    if s.chance(0.5):
        return "linalg.solve", call(a, sides)
    return "linalg.solve_triangular", call(a.tril(), sides, upper=False)


def spectrum(s: Sizes) -> Drawn:
    if s.chance(0.5):
        return "linalg.eigh", call(_matrices(s, is_positive_definite=True))
    return "linalg.svd", call(_matrices(s))
