"""Specs for the generators and sequences of `kernels.random`.

NumPy and SciPy are the references where they have one. The others are written out here, a step
after another, and `tests/ops/random/test_random.py` holds them to their published vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import shapes
from conformance.bounds import Answer, Inputs, Verify, exact, within
from conformance.comparison import compare, require
from conformance.draw import Draw
from conformance.oracles.goodness_of_fit import require_distribution
from conformance.recipes import DEVICE, Arguments, call
from conformance.spec import Cases, built_in
from conformance.specs.common import refused
from conformance.specs.random.common import drawn_from, require_shuffle

Size = Sequence[int] | int
_WORDS = (torch.uint64, torch.uint32)
_FLOATS = (torch.float32, torch.float64)
_THREEFRY_TURNS = {
    32: ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)),
    64: ((14, 16), (52, 57), (23, 40), (5, 37), (25, 33), (46, 12), (58, 22), (32, 32)),
}


def _filled(size: Size, words: Callable[[int], Any], dtype: torch.dtype, device: Any) -> Tensor:
    shape = tuple(size) if isinstance(size, Sequence) else (size,)
    count, kind = math.prod(shape), f"u{dtype.itemsize}"
    flat = numpy.array(words(count), dtype=kind).reshape(-1)[:count]
    return torch.from_numpy(flat).reshape(shape).to(device)


def _split(number: int, bits: int, count: int) -> list[int]:
    return [number >> bits * place & 2**bits - 1 for place in range(count)]


def _counters(first: int, words: int, bits: int) -> list[Any]:
    """Enough successive counters for so many words, as four arrays."""
    carry, parts = numpy.arange(-(-words // 4), dtype=numpy.uint64), []
    for part in _split(first, 32, bits // 8):
        carry = carry + numpy.uint64(part)
        parts.append(carry.astype(numpy.uint32))
        carry >>= 32
    return list(numpy.stack(parts, 1).view(f"u{bits // 8}").T.copy())


def _turned(word: Any, distance: int, bits: int = 64) -> Any:
    return (word << distance | word >> bits - distance) & 2**bits - 1


def _philox(
    size: Size, key: int, counter: int = 0, *, dtype: torch.dtype = torch.uint64, device: Any = None
) -> Tensor:
    def narrow(count: int) -> Any:
        a, b, c, d = (each.astype(numpy.uint64) for each in _counters(counter, count, 32))
        for turn in range(10):
            low, high = key + turn * 0x9E3779B9, (key >> 32) + turn * 0xBB67AE85
            first, second = a * 0xD2511F53, c * 0xCD9E8D57
            mixed = second >> 32 ^ b ^ low % 2**32, second, first >> 32 ^ d ^ high % 2**32, first
            a, b, c, d = (each % 2**32 for each in mixed)
        return numpy.stack([a, b, c, d], 1)

    if dtype is torch.uint32:
        return _filled(size, narrow, dtype, device)
    wide = numpy.random.Philox(key=key, counter=(counter - 1) % 2**256)
    return _filled(size, wide.random_raw, dtype, device)


def _threefry(
    size: Size, key: int, counter: int = 0, *, dtype: torch.dtype = torch.uint64, device: Any = None
) -> Tensor:
    bits = 8 * dtype.itemsize
    keys = _split(key, bits, 4)
    keys.append(0x1BD11BDAA9FC1A22 >> 64 - bits ^ keys[0] ^ keys[1] ^ keys[2] ^ keys[3])

    def words(count: int) -> Any:
        a, b, c, d = _counters(counter, count, bits)
        for turn in range(21):
            if turn % 4 == 0:
                a, b, c, d = (x + keys[(turn // 4 + i) % 5] for i, x in enumerate((a, b, c, d)))
                d += turn // 4
            if turn < 20:
                (first, second), a, c = _THREEFRY_TURNS[bits][turn % 8], a + b, c + d
                d, b = _turned(b, first, bits) ^ a, _turned(d, second, bits) ^ c
        return numpy.stack([a, b, c, d], 1)

    return _filled(size, words, dtype, device)


def _pcg64(size: Size, seed: int, skip: int = 0, *, device: Any = None) -> Tensor:
    return _filled(size, numpy.random.PCG64(seed).advance(skip).random_raw, torch.uint64, device)


def _splitmix64(state: int) -> Iterator[int]:
    while True:
        word = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            word = (word ^ word >> shift) * factor % 2**64
        yield word


def xoshiro_states(state: Sequence[int]) -> Iterator[tuple[int, ...]]:
    a, b, c, d = state
    while True:
        yield a, b, c, d
        a, b, c, d = a ^ b ^ d, a ^ b ^ c, a ^ c ^ b << 17 & 2**64 - 1, _turned(b ^ d, 45)


def _xoshiro256(size: Size, seed: Any, skip: int = 0, *, device: Any = None) -> Tensor:
    start = seed if isinstance(seed, Sequence) else list(islice(_splitmix64(seed), 4))

    def words(count: int) -> list[int]:
        states = islice(xoshiro_states(start), skip, skip + count)
        return [_turned(state[1] * 5 % 2**64, 7) * 9 % 2**64 for state in states]

    return _filled(size, words, torch.uint64, device)


def _with_floats(words: Callable[..., Tensor], *, has_narrow_words: bool) -> Callable[..., Tensor]:
    def reference(*args: Any, dtype: Any = None, distribution: Any = None, **named: Any) -> Tensor:
        import scipy.special  # It takes a while, and most checks do not need it.

        dtype = dtype or (torch.get_default_dtype() if distribution else torch.uint64)
        is_narrow = has_narrow_words and dtype.itemsize == 4
        made = words(*args, **named, **{"dtype": torch.uint32} if is_narrow else {})
        if dtype not in _FLOATS:
            return made
        bits = 53 if dtype is torch.float64 else 32 if distribution == "normal" else 24
        cells = (made.numpy(force=True).reshape(-1) >> 8 * made.itemsize - bits).astype("i8")
        found = cells / 2**bits
        if distribution == "normal":
            tails = (numpy.minimum(cells, 2**bits - 1 - cells) + 0.5) / 2**bits
            found = numpy.copysign(scipy.special.ndtri(tails), found - 0.5)
        return torch.from_numpy(found).reshape(made.shape).to(made.device, dtype)

    return reference


def _judge_words(inputs: Inputs) -> Verify:
    """At the result's own dtype, since that decides which words it is made from."""
    if inputs.kwargs.get("distribution") != "normal":
        return exact(inputs)
    (expected,) = inputs.native
    allowed = 6 * torch.finfo(expected.dtype).eps * expected.double().abs()
    return lambda got: compare(got[0], expected.double(), allowed, rule="6 eps")


def _kind(draw: Draw) -> dict[str, Any]:
    is_normal = draw.dtype in _FLOATS and draw.flag("normal")
    return {
        "dtype": draw.dtype,
        "device": DEVICE,
        **({"distribution": "normal"} if is_normal else {}),
    }


def _counter_cases(key_words: int) -> Cases:
    def cases(draw: Draw) -> Arguments:
        bits = 8 * draw.dtype.itemsize
        key = draw.choice("key", {"small": 1, "full": 3**200 % 2 ** (key_words * bits)})
        starts = {"0": 0, "before a carry": 2**64 - 3, "before the end": 2 ** (4 * bits) - 2}
        counter = draw.choice("counter", starts)
        return call(shapes.shape(draw), key, counter, **_kind(draw))

    return cases


def _seeded_cases(seeds: dict[str, Any], *skips: int) -> Cases:
    return lambda draw: call(
        shapes.shape(draw),
        draw.choice("seed value", seeds),
        draw.choice("skip", skips),
        **_kind(draw),
    )


for _name, _reference, _key_words in (("philox", _philox, 2), ("threefry", _threefry, 4)):
    built_in(
        f"random.{_name}",
        reference=_with_floats(_reference, has_narrow_words=True),
        cases=_counter_cases(_key_words),
        dtypes=(*_WORDS, *_FLOATS),
        judge=_judge_words,
        light=True,
        errors={
            "long key": refused(3, 2**256, names="key", raises=ValueError),
            "halves": refused(3, 1, dtype=torch.float16, names="dtype", raises=NotImplementedError),
            "normal words": refused(
                3,
                1,
                dtype=torch.uint64,
                distribution="normal",
                names="dtype",
                raises=NotImplementedError,
            ),
            "unknown distribution": refused(
                3, 1, distribution="gamma", names="distribution", raises=ValueError
            ),
        },
    )
built_in(
    "random.pcg64",
    reference=_with_floats(_pcg64, has_narrow_words=False),
    cases=_seeded_cases({"small": 1, "large": 3**70}, 0, 5, 2**100),
    dtypes=(torch.uint64, *_FLOATS),
    judge=_judge_words,
    light=True,
    errors={"negative seed": refused(3, -1, names="seed", raises=ValueError)},
)
built_in(
    "random.xoshiro256",
    reference=_with_floats(_xoshiro256, has_narrow_words=False),
    cases=_seeded_cases({"word": 1, "state": (3**40, 0, 5, 2**64 - 1)}, 0, 5, 1000),
    dtypes=(torch.uint64, *_FLOATS),
    judge=_judge_words,
    light=True,
    errors={"zero state": refused(3, (0, 0, 0, 0), names="seed", raises=ValueError)},
)


def _points(draw: Draw) -> tuple[int, int]:
    d = draw.size("d", (3, 1, 2, 7, 32, 33, 200, 0), least=0, most=200)
    return shapes.size_within(
        draw, "n", (*shapes.WIDTHS, 0, *shapes.LONG_WIDTHS), d // 4, least=0
    ), d


def _sequence_cases(draw: Draw) -> Arguments:
    skip = draw.choice("skip", (0, 1, 1000))
    return call(*_points(draw), skip=skip, dtype=draw.dtype, device=DEVICE)


def _by_scipy(engine: str) -> Callable[..., Tensor]:
    def reference(
        n: int, d: int, *, skip: int = 0, dtype: Any = None, device: Any = None
    ) -> Tensor:
        from scipy.stats import qmc  # It takes a second, and most checks do not need it.

        result = torch.empty(n, d, dtype=dtype, device=device)
        if not result.numel():
            return result
        # SciPy warns of a Sobol sequence that is not a power of two long.
        count = 1 << (skip + n - 1).bit_length()
        points = getattr(qmc, engine)(d, scramble=False).random(count)
        return result.copy_(torch.from_numpy(points[skip : skip + n]))

    return reference


def _halton_allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    """SciPy rounds at each digit."""
    return answer.ulp * (8 if answer.dtype is torch.float64 else 1)


def _sobol_allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    return answer.ulp * (answer.dtype is torch.float32)


for _name, _judge in (
    ("Sobol", within(_sobol_allowance, "exact, or 1 ulp in float32")),
    ("Halton", within(_halton_allowance, "8 ulp, or 1 in float32")),
):
    built_in(
        f"random.{_name.lower()}",
        reference=_by_scipy(_name),
        cases=_sequence_cases,
        dtypes=(torch.float32, torch.float64),
        judge=_judge,
        light=True,
        errors={
            "too many dimensions": refused(2, 10**6, names="d", raises=ValueError),
            "past the end": refused(2, 2, skip=2**32, names="skip", raises=ValueError),
        },
    )


def _latin_hypercube(
    n: int, d: int, *, scramble: bool = True, dtype: Any = None, device: Any = None
) -> Tensor:
    strata = torch.rand(n, d, device=device).argsort(0)
    within_cell = torch.rand(n, d, dtype=torch.float64, device=device) if scramble else 0.5
    return ((strata + within_cell) / n).to(dtype or torch.get_default_dtype()).contiguous()


def _is_latin(got: Tensor, n: int, d: int, *, scramble: bool = True, **options: Any) -> None:
    scaled = got.double() * n
    require_shuffle(scaled.floor().long(), name="sorted strata")
    if scramble:
        require_distribution(scaled.frac(), lambda x: x.clip(0, 1))
    else:
        is_central = (scaled.frac() - 0.5).abs() <= n * torch.finfo(got.dtype).eps
        require(is_central, got, "the centre of a stratum")


built_in(
    "random.latin_hypercube",
    reference=_latin_hypercube,
    cases=lambda draw: call(
        *_points(draw), scramble=not draw.flag("centred", one_in=3), dtype=draw.dtype, device=DEVICE
    ),
    dtypes=(torch.float32, torch.float64),
    judge=drawn_from(_is_latin),
    light=True,
    errors={
        "negative": refused(-1, 2, names="n", raises=ValueError),
        "too many strata": refused(2**24 + 1, 1, dtype=torch.float32, names="n", raises=ValueError),
    },
)
