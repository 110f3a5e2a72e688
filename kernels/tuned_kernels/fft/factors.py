"""Splitting a length into the factors that passes and steps take."""

from __future__ import annotations

from itertools import count

from tuned_kernels.runtime.layout import ceil_div, power_of_two

# Counts of points. From the second on, a call hides the time that a large kernel takes to fetch.
MANY, VAST = 1 << 19, 1 << 22


def is_large(length: int, points: int) -> bool:
    """Whether a call's arithmetic is worth a further launch, or kernels that few lengths share."""
    return points >= MANY or length > 2048


def primes_of(length: int) -> list[int]:
    """Its prime factors, largest first."""
    found, factor = [], 2
    while length > 1:
        if factor * factor > length:
            factor = length
        if length % factor:
            factor += 1
        else:
            found.append(factor)
            length //= factor
    return found[::-1]


def largest_prime(length: int) -> int:
    return max(primes_of(length), default=1)


def split(length: int, most: int) -> list[int]:
    """A length as few, like factors, largest first. Only a prime may exceed `most`."""
    primes = primes_of(length)
    for parts in count(1):
        factors = [1] * parts
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
        if all(factor <= most or factor in primes for factor in factors):
            break
    return sorted(factors, reverse=True)


def convolution_length(length: int, points: int = 0, *, is_halved: bool = False) -> int:
    """A quick length at which the cyclic convolution of a signal with its chirp is not spoilt.

    The chirp is even, so its two ends may overlap. Half of the results need only half of one side.
    A call of many `points` has more candidates, each of which needs kernels of its own.
    """
    least = length + length // 2 if is_halved else 2 * length - 2
    odds = [1, 3, 5, 7]
    if is_large(length, points):
        odds.append(9)
    if least > 4096 and points >= VAST:  # In a shorter row, 25 would add a pass.
        odds.append(25)
    return min(odd * power_of_two(ceil_div(least, odd)) for odd in odds)
