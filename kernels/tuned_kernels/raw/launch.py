"""The sizes of one launch, checked against CUDA's limits."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tuned_kernels.runtime.cards import Card

_MOST_GRID, _MOST_BLOCK = (2**31 - 1, 65_535, 65_535), (1024, 1024, 64)


class Launch(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    is_cooperative: bool


def checked_launch(
    kernel: str, card: Card, grid: Any, block: Any, shared_mem: Any, *, is_cooperative: bool
) -> Launch:
    blocks = _sizes(f"{kernel}: grid", grid, 0, _MOST_GRID)
    threads = _sizes(f"{kernel}: block", block, 1, _MOST_BLOCK)
    if math.prod(threads) > card.max_threads:
        raise ValueError(
            f"{kernel}: block is {block}, and may have at most {card.max_threads} threads"
        )
    try:
        shared_bytes = operator.index(shared_mem or 0)
    except TypeError:
        raise TypeError(f"{kernel}: shared_mem must be an integer, not {shared_mem!r}") from None
    if not 0 <= shared_bytes <= card.shared_bytes:
        raise ValueError(
            f"{kernel}: shared_mem is {shared_bytes:,}, and a block on {card.name} may have from 0 "
            f"to {card.shared_bytes:,} bytes"
        )
    return Launch(blocks, threads, shared_bytes, is_cooperative)


def _sizes(blame: str, given: Any, least: int, most: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3:
        raise TypeError(f"{blame} must be a tuple of one to three integers, not {given!r}")
    for axis, size, limit in zip("xyz", sizes, most, strict=False):
        if not least <= size <= limit:
            raise ValueError(
                f"{blame} is {given}, and its {axis} must be from {least} to {limit:,}"
            )
    return (*sizes, 1, 1)[:3]
