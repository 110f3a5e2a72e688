"""Splitting a length into the factors that passes and steps take."""

from __future__ import annotations

from itertools import count

from tuned_kernels.runtime.layout import ceil_div, power_of_two

# Those that have a butterfly. A length with any other factor needs Bluestein's algorithm.
PRIMES = (13, 11, 7, 5, 3, 2)


def small_primes(length: int) -> tuple[list[int], int]:
    """The factors of `length` among `PRIMES`, largest first, and what is left of it."""
    found = []
    for prime in PRIMES:
        while length % prime == 0:
            found.append(prime)
            length //= prime
    return found, length


def is_smooth(length: int) -> bool:
    return small_primes(length)[1] == 1


def split(length: int, most: int) -> list[int]:
    """A smooth length as few, like factors, largest first. Only a prime may exceed `most`."""
    primes, _ = small_primes(length)
    for parts in count(1):
        factors = [1] * parts
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
        if all(factor <= most or factor in primes for factor in factors):
            break
    return sorted(factors, reverse=True)


def convolution_length(length: int) -> int:
    """A quick length at which a cyclic convolution of two such signals does not wrap round."""
    return min(odd * power_of_two(ceil_div(2 * length - 1, odd)) for odd in (1, 3, 5, 7))
