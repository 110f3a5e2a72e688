"""How long `wgmma.cu` takes under each cut into tiles: a model of waves and bytes."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import NamedTuple

from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.tensor_maps import LINE_BYTES

SLAB = 64
COLUMNS = (64, 96, 128, 160, 192, 224, 256)
# Slabs, columns and whether warpgroups alternate. The others seldom win.
_TILES = (
    *((1, columns, False) for columns in COLUMNS),
    *((1, columns, True) for columns in COLUMNS[:5]),
    *itertools.product([2], (96, 128), (False, True)),
)


class Work(NamedTuple):
    """What a product's time depends on, beside its cut.

    `lines` are those of L2 that one line of `a` and of `b` touches. `finishing` is the time of its
    epilogue, as a multiple of a plain one's.
    """

    sizes: tuple[int, ...]
    itemsize: int
    operand_bytes: int
    lines: tuple[float, float]
    gathers: tuple[bool, bool]
    finishing: float
    multiprocessors: int
    least_split_depth: int


class Cut(NamedTuple):
    slabs: int
    columns: int
    alternate: bool
    cluster: int
    splits: int


class Rates(NamedTuple):
    """A least-squares fit to an H200's times from a cold cache, in µs.

    Those of a slice or a tile are for one of 128 × 256, or else for 256 lines of 128 bytes.
    """

    launch: float = 5.77
    cluster: float = 0.58
    multiply: float = 0.534
    multiply_float8: float = 0.639
    read_shared: float = 0.115  # A slice's way from shared memory to the tensor cores.
    issue: float = 0.044
    issue_alone: float = 0.0518  # Where no other warpgroup fills the gaps.
    load: float = 0.0296
    load_among_all: float = 0.151  # What is added when every multiprocessor loads.
    multicast: float = 0.393  # The share of a line's time that another block's copy takes.
    straddle: float = 2.3  # The weight of a second line of L2 for one line of a box.
    gather: float = 0.309
    gather_b: float = 0.476
    gather_start: float = 0.124
    finish: float = 1.56
    finish_alternating: float = 1.79
    store_partials: float = 0.999
    stream_megabyte: float = 0.246
    merge: float = 1.77
    merge_million: float = 1.83  # For a million partial totals.
    merge_split: float = 0.0792
    sharpness: float = 3.67  # The powers for `_slowest`: within a slice, and over the whole.
    overlap: float = 10


_H200 = Rates()


def microseconds(work: Work, cut: Cut) -> float:
    """A slice waits for the tensor cores or for its loads, and the whole for those or memory."""
    (batch, m, n, k), (slabs, columns, alternate, cluster, splits) = work.sizes, cut
    rows, rates = SLAB * slabs * (1 if alternate else 2), _H200
    tiles = batch * cluster * ceil_div(m, rows * cluster) * ceil_div(n, columns) * splits
    turns, area = ceil_div(tiles, work.multiprocessors), rows * columns / (128 * 256)

    waits = slabs if work.itemsize == 1 else 1
    multiplying = (rates.multiply if work.itemsize > 1 else rates.multiply_float8) * area
    multiplying += (rates.issue_alone if alternate else rates.issue) * waits
    reading = rates.read_shared * rows * (SLAB + columns) / (SLAB * 256)
    a, b = (1 + rates.straddle * (each - 1) for each in work.lines)
    lines = a * min(rows, m) + b * min(columns, n) * (1 + rates.multicast * (cluster - 1)) / cluster
    crowding = tiles / turns / work.multiprocessors
    loading = lines / 256 * (rates.load + rates.load_among_all * crowding)
    gathered = rates.gather * rows, rates.gather_b * round_up(columns, SLAB)
    gathering = sum(
        x / 256 + rates.gather_start for x in itertools.compress(gathered, work.gathers)
    )
    slices = ceil_div(k * work.itemsize, LINE_BYTES * splits)
    tile = slices * _slowest(rates.sharpness, multiplying, reading, loading, gathering)

    finish = rates.finish_alternating if alternate else rates.finish
    written = rows * round_up(columns, SLAB) / (128 * 256)
    finishing = written * (rates.store_partials if splits > 1 else finish * work.finishing)
    if alternate:
        busy = tile + (turns - 1) * _slowest(rates.sharpness, tile, finishing) + finishing
    else:
        busy = turns * (tile + finishing)
    streaming = rates.stream_megabyte * (work.operand_bytes + batch * m * n * 2) / 1e6
    merging = rates.merge + splits * (rates.merge_split + rates.merge_million * batch * m * n / 1e6)
    fixed = rates.launch + rates.cluster * (cluster > 1) + merging * (splits > 1)
    return fixed + _slowest(rates.overlap, busy, streaming)


@lru_cache(maxsize=64)
def ranked(work: Work) -> list[tuple[float, Cut]]:
    """The likely cuts with their times, the fastest first. Some may not be legal."""
    (batch, m, n, k), cuts = work.sizes, []
    for slabs, columns, alternate in _TILES:
        if work.itemsize == 1 and columns == 96:
            continue  # No such tile has been measured.
        if work.itemsize == 1 and alternate and slabs * columns > 128:
            continue  # Float8 waits for each slice's sum, and no other warpgroup fills that time.
        tiles = batch * ceil_div(m, SLAB * slabs * (1 if alternate else 2)) * ceil_div(n, columns)
        most = min(work.multiprocessors // tiles, k // work.least_split_depth)
        cuts += [Cut(slabs, columns, alternate, cluster, 1) for cluster in (1, 2, 4)]
        wanted = {most, *(2**power for power in range(1, most.bit_length()))}
        cuts += [Cut(slabs, columns, alternate, 1, splits) for splits in wanted if splits > 1]
    return sorted((microseconds(work, cut), cut) for cut in cuts)


def _slowest(power: float, *times: float) -> float:
    """Steps that overlap take a little longer than the slowest, and more so if they are level."""
    return float(sum(each**power for each in times) ** (1 / power))
