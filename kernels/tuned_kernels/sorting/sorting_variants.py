"""The variants that sort whole rows. Every order op has them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from tuned_kernels.elementwise.copy import COPY_SOURCES, copy_launches
from tuned_kernels.runtime.arguments import Argument, pointer, u32
from tuned_kernels.runtime.costs import Priced, Prices, Steps, Work
from tuned_kernels.runtime.layout import ceil_div, dense_strides
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config
from tuned_kernels.scan.clear import CLEAR
from tuned_kernels.sorting.network import NETWORK_ITEMS, SORT, Network
from tuned_kernels.sorting.passes import RadixPasses
from tuned_kernels.sorting.problem import Lines, ListingProblem, OrderProblem
from tuned_kernels.sorting.views import Source

_FINISHING_THREADS = 256
_RADIX_TILES = (256, 4), (256, 8), (256, 12), (256, 16), (256, 20), (384, 16), (512, 8), (512, 12)

_NETWORK = Prices(
    4420,
    0,
    0.0484,
    Steps(1320, 92.3, 1.59, 3.98, 6.11),
    Steps(0.839, 0.0692, 0.00779, 0.0142, 0.173),
)
_ONE_TILE = Prices(4460, 0, 0.0354, Steps(457, 0, 96.7, 11.9, 0), Steps(0, 0, 0.359, 0.143, 0.181))
_PASSES = Prices(
    0, 4540, 0.0536, Steps(0, 590, 44, 39.3, 22.3), Steps(0.865, 0.321, 0.284, 0.272, 0.278)
)


class ByNetwork(Priced[OrderProblem]):
    name, fitted = "network", _NETWORK
    source = SORT
    space = {"items": NETWORK_ITEMS, "threads": (64, 128, 256)}

    def takes(self, problem: OrderProblem) -> bool:
        return Network.usual(problem.source).fits

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        return Network(problem.source, **config).fits

    def candidates(self, problem: OrderProblem) -> Iterable[Config]:
        every = ({"items": items, "threads": 128} for items in NETWORK_ITEMS)
        return (config for config in every if self.allows(problem, config))

    def work(self, problem: OrderProblem, config: Config) -> Work:
        return Network(problem.source, **config).work(problem)

    def launches(self, problem: OrderProblem, config: Config) -> list[Launch]:
        return [Network(problem.source, **config).launch(problem.results)]


class ByRadix(Priced[OrderProblem]):
    """It leaves rows that would fill less than half of its smallest tile to the network."""

    name = "radix"
    source = SORT
    other_sources: ClassVar[tuple[Path | str, ...]] = (CLEAR,)
    space = {"threads": (256, 384, 512), "items": (4, 8, 12, 16, 20)}

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        if self._is_short(problem.source):
            return (config["threads"], config["items"]) == RadixPasses.usual_tile(problem.source)
        return self._passes(problem, config).is_legal

    def candidates(self, problem: OrderProblem) -> Iterable[Config]:
        tiles = dict.fromkeys([RadixPasses.usual_tile(problem.source), *_RADIX_TILES])
        # Small blocks pack better, where there are many.
        most = 384 if problem.rows.count > 4 * problem.multiprocessors else 512
        every = ({"threads": x, "items": items} for x, items in tiles if x <= most)
        return (config for config in every if self.allows(problem, config))

    def prices(self, problem: OrderProblem, config: Config) -> Prices:
        if self._is_short(problem.source):
            return _NETWORK
        return _ONE_TILE if problem.rows.width <= config["threads"] * config["items"] else _PASSES

    def work(self, problem: OrderProblem, config: Config) -> Work:
        if self._is_short(problem.source):
            return Network.usual(problem.source).work(problem)
        return self._passes(problem, config).work(problem)

    def scratch(self, problem: OrderProblem, config: Config) -> list[int]:
        size = self._passes(problem, config).workspace_bytes
        return [size] if size else []

    def launches(self, problem: OrderProblem, config: Config) -> list[Launch]:
        if self._is_short(problem.source):
            return [Network.usual(problem.source).launch(problem.results)]
        finish = None if isinstance(problem, ListingProblem) else partial(self._finish, problem)
        passes = self._passes(problem, config)
        return passes.launches(problem.results, problem.scratch_slot(0), finish)

    def _finish(self, problem: OrderProblem, sorted: Argument) -> Sequence[Launch]:
        return [_finishing("finish_sorted", problem, sorted, problem.rows.count)]

    def _is_short(self, source: Source) -> bool:
        return source.width <= 512

    def _passes(self, problem: OrderProblem, config: Config) -> RadixPasses:
        source, is_listing = problem.source, isinstance(problem, ListingProblem)
        values, indices = (
            _as_buffer(lines.tensor, problem) if is_listing and lines else None
            for lines in (problem.values, problem.indices)
        )
        bits, tile = 8 * source.dtype.itemsize, (config["threads"], config["items"])
        # The bits of a zero or a NaN are read again from its place.
        has_places = not is_listing or bool(problem.indices) or source.dtype.is_floating_point
        return RadixPasses(source, bits, *tile, (values, indices), is_listing, has_places)


class Turned(ByRadix):
    """For `sort` along an outer dimension. It sorts a transposed copy, and transposes the results.

    Where they lie, the elements of a row would each cost a sector to read and to write.
    """

    name = "turned"
    other_sources = (CLEAR, *COPY_SOURCES)

    def takes(self, problem: OrderProblem) -> bool:
        return problem.rows.is_outer and not self._is_short(problem.source)

    def suits(self, problem: OrderProblem) -> bool:
        """It must save more than three launches cost."""
        return problem.rows.across[0].size >= 16 and problem.input.numel >= 3 << 17

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        return super().allows(_turned(problem), config)

    def cheapest(self, problem: OrderProblem) -> tuple[float, Config]:
        """Wherever it suits, it wins."""
        return 0, ByRadix().default(_turned(problem))

    def scratch(self, problem: OrderProblem, config: Config) -> list[int]:
        turned = _turned(problem)
        copies = [each.span_bytes for each in (turned.input, *turned.outputs)]
        return copies + super().scratch(turned, config)

    def launches(self, problem: OrderProblem, config: Config) -> list[Launch]:
        turned = _turned(problem)
        launches = [*copy_launches(self.name, problem.input, turned.input)]
        launches += super().launches(turned, config)
        for copy, result in zip(turned.outputs, problem.outputs, strict=True):
            launches += copy_launches(self.name, copy, result)
        return launches


def _turned(problem: OrderProblem) -> OrderProblem:
    """The same sort among scratch buffers with contiguous rows. Its own scratch is the next."""
    (dim,), input = problem.dims, problem.input
    others = sorted(set(range(len(input.shape))) - {dim}, key=input.strides.__getitem__)
    strides = tuple(dense_strides(input.shape, [dim, *others]))
    source, *results = (
        TensorInfo(
            each.name, problem.scratch_slot(n), each.dtype, each.device, input.shape, strides
        )
        for n, each in enumerate((input, *problem.outputs))
    )
    lines = {old: Lines.along(new, dim) for old, new in zip(problem.outputs, results, strict=True)}
    values, indices = (each and lines[each.tensor] for each in (problem.values, problem.indices))
    return replace(
        problem,
        input=source,
        output=results[0],
        others=tuple(results[1:]),
        values=values,
        indices=indices,
    )


class RunsByRadix(ByRadix):
    """For `mode`, where many blocks search a long row once it is sorted."""

    def scratch(self, problem: OrderProblem, config: Config) -> list[int]:
        runs = problem.rows.count * self._shares(problem) * 2 * problem.source.place_bytes
        workspace = super().scratch(problem, config)
        return [*workspace, runs] if workspace else []

    def _finish(self, problem: OrderProblem, sorted: Argument) -> Sequence[Launch]:
        rows, shares = problem.rows.count, self._shares(problem)
        runs = u32(shares), pointer("void", problem.scratch_slot(1))
        return [
            _finishing("find_runs", problem, sorted, rows * shares, *runs),
            _finishing("finish_runs", problem, sorted, rows, *runs),
        ]

    def _shares(self, problem: OrderProblem) -> int:
        return min(ceil_div(problem.rows.width, 8 * _FINISHING_THREADS), 2048)


def _as_buffer(result: TensorInfo, problem: OrderProblem) -> Argument | None:
    """A result's memory, if it has no gaps and room for an element of every row."""
    is_whole = result.span == result.numel == problem.input.numel
    return pointer("void", result.slot) if is_whole else None


def _finishing(
    name: str, problem: OrderProblem, sorted: Argument, blocks: int, *others: Argument
) -> Launch:
    arguments = [problem.source.argument, problem.results, sorted]
    kernel = Kernel(SORT, instantiate(name, _FINISHING_THREADS, *arguments))
    return Launch(kernel, blocks, _FINISHING_THREADS, [*arguments, *others])
