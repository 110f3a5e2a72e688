"""The host's share of xoshiro256**: seeding, and the polynomials over GF(2) by which it jumps.

A state is one integer, with the generator's first word lowest. A polynomial's bits are its terms.
"""

from __future__ import annotations

from functools import lru_cache, reduce
from itertools import accumulate

import numpy

from tuned_kernels.random.tables import Table

# The characteristic polynomial of one step.
_MODULUS = 0x1_0003C03C3F3ECB19_04B4EDCF26259F85_0280002BCEFD1A5E_9D116F2BB0F0F001
_WORD = 2**64 - 1


def joined(words: tuple[int, ...]) -> int:
    return sum(word << 64 * place for place, word in enumerate(words))


def seeded(seed: int) -> int:
    """Four words of SplitMix64, as the generator's authors advise."""
    words = []
    for step in range(1, 5):
        word = seed + step * 0x9E3779B97F4A7C15 & _WORD
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
        words.append(word ^ word >> 31)
    return joined(tuple(words))


@lru_cache(maxsize=256)
def advanced(state: int, steps: int) -> int:
    total, terms = 0, _power_of_x(steps)
    while terms:
        total ^= state * (terms & 1)
        a, b, c, d = (state >> shift & _WORD for shift in range(0, 256, 64))
        c, d = c ^ a, d ^ b
        state, terms = (
            joined((a ^ d, b ^ c, c ^ b << 17 & _WORD, d << 45 & _WORD | d >> 19)),
            terms >> 1,
        )
    return total


def jumps(places: int) -> Table:
    """For each place and hexadecimal digit, the polynomial of that many steps."""
    polynomials, unit = [], 0b10
    for _ in range(places):
        *digits, unit = accumulate([unit] * 16, _product, initial=1)
        polynomials += digits
    data = b"".join(each.to_bytes(32, "little") for each in polynomials)
    return numpy.frombuffer(data, dtype=numpy.uint32).copy()


def _power_of_x(exponent: int) -> int:
    return reduce(lambda power, bit: _product(power, power << int(bit)), f"{exponent:b}", 1)


def _product(first: int, second: int) -> int:
    product = 0
    for bit in f"{second:b}":
        product = product << 1 ^ first * (bit == "1")
        product ^= _MODULUS * (product >> 256)
    return product
