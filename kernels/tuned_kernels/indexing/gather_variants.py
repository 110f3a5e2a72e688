"""The gather kernels: their search spaces, defaults and launch geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from tuned_kernels.indexing.gather_template import GatherProblem
from tuned_kernels.indexing.walk import INDEXED, Walk
from tuned_kernels.runtime.arguments import u32
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_HERE = Path(__file__).parent
# How much of a source stays in an H100's L2 while indices and results stream past.
_CACHED_BYTES = 16 << 20


class _Flat(Variant[GatherProblem]):
    source = _HERE / "gather_flat.cu"

    def _launch(self, walk: Walk, config: Config) -> list[Launch]:
        threads, unroll, bands = config["threads"], config["unroll"], config.get("bands", 1)
        shape, tensors = walk.shape(), (walk.dense_view(), walk.indexed_view(), *walk.lookups())
        expression = instantiate(
            "gather_flat", threads, unroll, config.get("stream", True), shape, *tensors
        )
        band = walk.indexer.offset(ceil_div(walk.indexed.span, walk.pack * bands))
        blocks = ceil_div(walk.count, threads * unroll)
        return [
            Launch(
                Kernel(self.source, expression),
                blocks,
                threads,
                [shape, u32(bands), band, *tensors],
            )
        ]


def _flat_default(problem: GatherProblem, walk: Walk, *, unroll: int) -> Config:
    """Until the card is filled twice over, each item may as well have a thread of its own."""
    is_small = walk.count <= 2 * problem.card.wave_threads
    return {"threads": 256, "unroll": 1 if is_small else unroll, "stream": True}


class Strided(_Flat):
    name = "strided"
    space = {"threads": (128, 256, 512), "unroll": (1, 2, 4, 8), "stream": (False, True)}

    def default(self, problem: GatherProblem) -> Config:
        return _flat_default(problem, problem.walk, unroll=4)

    def launches(self, problem: GatherProblem, config: Config) -> list[Launch]:
        return self._launch(problem.walk, config)


class Rows(_Flat):
    name = "rows"
    space = Strided.space

    def takes(self, problem: GatherProblem) -> bool:
        return problem.walk.packed.pack > 1

    def default(self, problem: GatherProblem) -> Config:
        return _flat_default(problem, problem.walk.packed, unroll=2)

    def launches(self, problem: GatherProblem, config: Config) -> list[Launch]:
        return self._launch(problem.walk.packed, config)


class Swept(_Flat):
    """For single elements from all over a source that is a few times larger than L2."""

    name = "swept"
    space = {
        "threads": (128, 256, 512),
        "unroll": (16, 24, 32, 48),
        "bands": (8, 12, 16, 24, 32, 64),
    }

    def takes(self, problem: GatherProblem) -> bool:
        """A thread's offsets and elements must fit in its registers."""
        walk = problem.walk
        is_small = walk.item_bytes <= 8 and walk.indexer.bits == 32
        return is_small and [dim.strides[INDEXED] for dim in walk.dims] == [0]

    def suits(self, problem: GatherProblem) -> bool:
        size, cached = problem.walk.indexed.span_bytes, problem.card.cached_bytes(_CACHED_BYTES)
        return 2 * cached < size <= 16 * cached and problem.walk.count >= size // 32

    def default(self, problem: GatherProblem) -> Config:
        return {"threads": 256, "unroll": 48, "bands": 16}

    def launches(self, problem: GatherProblem, config: Config) -> list[Launch]:
        return self._launch(problem.walk, config)


class Staged(Variant[GatherProblem]):
    name = "staged"
    source = _HERE / "gather_staged.cu"
    space = {"threads": (128, 256, 512, 1024), "unroll": (2, 4, 8)}

    def takes(self, problem: GatherProblem) -> bool:
        return problem.walk.can_stage_rows

    def suits(self, problem: GatherProblem) -> bool:
        """A short row stays in L1 unaided, and a sparsely picked one is not worth reading whole."""
        walk = problem.walk
        size, step = walk.picked_row
        is_long = size * walk.item_bytes > 4096
        fills_gpu = 3 * walk.count >= problem.multiprocessors * min(walk.dims[0].size, 4 * size)
        return step == 1 and is_long and fills_gpu and walk.dims[0].size >= max(size // 4, 1024)

    def default(self, problem: GatherProblem) -> Config:
        """Where few blocks fit in a multiprocessor, or there are few, each needs more threads."""
        walk = problem.walk
        is_few = walk.count < 2 * problem.multiprocessors * walk.dims[0].size
        resident = problem.card.resident_blocks(walk.picked_row[0] * walk.item_bytes)
        threads = 1024 if is_few or resident < 4 else 512 if resident < 16 else 256
        return {"threads": threads, "unroll": 4}

    def launches(self, problem: GatherProblem, config: Config) -> Sequence[Launch]:
        walk, threads, unroll = problem.walk, config["threads"], config["unroll"]
        size, picks, *outer = walk.picked_row[0], *(dim.size for dim in walk.dims)
        # A block serves several picks for each element that it stages, where there are so many.
        share = round_up(4 * size, threads * unroll)
        sizes = [ceil_div(picks, share), *outer]
        tiles = walk.indexer.shape(sizes)
        tensors = (walk.dense_view(), walk.indexed_view(), *walk.lookups())
        chunk = f"Word<{_chunk_bytes(walk)}>"
        expression = instantiate("gather_staged", threads, unroll, chunk, tiles, *tensors)
        arguments = [tiles, *map(walk.indexer.offset, (picks, share)), *tensors]
        kernel = Kernel(self.source, expression)
        return [Launch(kernel, math.prod(sizes), threads, arguments, size * walk.item_bytes)]


def _chunk_bytes(walk: Walk) -> int:
    """The widest access by which every row can be staged."""
    size, step = walk.picked_row
    if step != 1:
        return walk.item_bytes
    steps = (size, *walk.shifts, *(dim.strides[INDEXED] for dim in walk.dims))
    return math.gcd(WIDEST_ACCESS, walk.indexed.phase, *(each * walk.item_bytes for each in steps))
