"""The `bincount` kernels: their problems, search spaces and launch geometry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, Indexer, pointer, u32, u64
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.sorting import RADIX_SOURCES, RadixSort, narrowest_positions

_ATOMIC = Path(__file__).with_name("bincount_atomic.cu")
_SORTED = Path(__file__).with_name("bincount_sorted.cu")
# The bins that a block keeps in shared memory.
PRIVATE_BINS = 8192
_CHUNK = 512  # As in `bincount_sorted.cu`.


@dataclass(frozen=True, kw_only=True)
class SurveyProblem(Problem):
    """The output is the highest element, and then the counts of as many bins as fit in it."""

    input: TensorInfo

    @property
    def pack(self) -> int:
        is_packed = self.input.strides == (1,) and not self.input.phase
        return WIDEST_ACCESS // self.input.dtype.itemsize if is_packed else 1

    def features(self) -> Features:
        traits = {"pack": self.pack, "counts": self.output.numel > 1}
        return Features("survey/1", [self.input.dtype], traits, {"elements": self.input.numel})


@dataclass(frozen=True, kw_only=True)
class BinProblem(Problem):
    """The input's elements are all below `used`, and `survey` has counted the lowest bins."""

    input: TensorInfo
    survey: TensorInfo
    weights: TensorInfo | None
    used: int
    deterministic: bool

    def features(self) -> Features:
        return Features(
            "bincount/1",
            [each.dtype for each in (self.input, self.weights) if each],
            {"deterministic": self.deterministic},
            {"elements": self.input.numel, "bins": self.used},
        )


def _vector(tensor: TensorInfo) -> Argument:
    return Indexer(64).tensor(tensor, tensor.strides)


_STRIDING_SPACE = {"threads": (256, 512, 1024), "blocks_per_sm": (1, 2, 4)}
_STRIDING_DEFAULT = {"threads": 512, "blocks_per_sm": 4}


def _striding(
    expression: str,
    problem: SurveyProblem | BinProblem,
    config: Config,
    arguments: Sequence[Argument],
    shared_bytes: int = 0,
) -> Launch:
    """A launch of a kernel that calls `for_each_element`."""
    input, resident = problem.input, config["blocks_per_sm"] * problem.multiprocessors
    blocks = min(ceil_div(input.numel, 8 * config["threads"]), resident)
    # A block counts in 32 bits.
    blocks = max(blocks, ceil_div(input.numel, 2**31))
    kernel = Kernel(_ATOMIC, expression)
    return Launch(kernel, blocks, config["threads"], [_vector(input), *arguments], shared_bytes)


class Survey(Variant[SurveyProblem]):
    name = "survey"
    source, other_sources = _ATOMIC, (CLEAR,)
    space = _STRIDING_SPACE

    def default(self, problem: SurveyProblem) -> Config:
        return _STRIDING_DEFAULT

    def launches(self, problem: SurveyProblem, config: Config) -> list[Launch]:
        input, output = problem.input, problem.output
        survey, bins = pointer("u64", output.slot), output.numel - 1
        expression = instantiate("survey_bins", config["threads"], problem.pack, _vector(input))
        arguments = [u64(input.numel), u32(bins), survey]
        counting = _striding(expression, problem, config, arguments, 4 * bins)
        highests = config["threads"] // WARP * 8  # One for each warp.
        return [clear(survey, output.span_bytes), counting._replace(static_bytes=highests)]


class _Atomic(Variant[BinProblem]):
    source = _ATOMIC
    space = _STRIDING_SPACE

    def takes(self, problem: BinProblem) -> bool:
        return not problem.deterministic

    def default(self, problem: BinProblem) -> Config:
        return _STRIDING_DEFAULT

    def _begin(self, problem: BinProblem, known: int) -> Launch:
        output, threads = problem.output, 256
        kernel = Kernel(self.source, instantiate("begin_bins", threads, _bin_ctype(problem)))
        counted = pointer("u64", problem.survey.slot, 8)
        arguments = [pointer("void", output.slot), u64(output.numel), counted, u64(known)]
        return Launch(kernel, ceil_div(output.numel, threads), threads, arguments)

    def _add(
        self, problem: BinProblem, config: Config, *extra: Argument, shared_bytes: int = 0
    ) -> Launch:
        input = problem.input
        weights = _vector(problem.weights) if problem.weights else replace(u64(0), ctype="Ones")
        types = _bin_ctype(problem), _vector(input), weights
        expression = instantiate(f"add_to_{self.name}_bins", config["threads"], *types)
        out = pointer("void", problem.output.slot)
        arguments = [weights, u64(input.numel), out, u64(problem.used), *extra]
        return _striding(expression, problem, config, arguments, shared_bytes)


def _bin_ctype(problem: BinProblem) -> str:
    """CUDA's 64-bit atomic addition is unsigned."""
    return dtypes.stored_ctype(problem.output.dtype) if problem.weights else "u64"


class Global(_Atomic):
    name = "global"

    def launches(self, problem: BinProblem, config: Config) -> list[Launch]:
        known = max(problem.survey.numel - 1, 0)
        rest = [self._add(problem, config, u64(known))] if problem.used > known else []
        return [self._begin(problem, known), *rest]


class Private(_Atomic):
    name = "private"

    def takes(self, problem: BinProblem) -> bool:
        return super().takes(problem) and problem.used <= PRIVATE_BINS

    def launches(self, problem: BinProblem, config: Config) -> list[Launch]:
        add = self._add(problem, config, shared_bytes=self._shared_bytes(problem))
        return [self._begin(problem, known=0), add]

    def _shared_bytes(self, problem: BinProblem) -> int:
        return problem.used * problem.output.dtype.itemsize


class Sorted(Variant[BinProblem]):
    name = "sorted"
    source, other_sources = _SORTED, RADIX_SOURCES
    space = {"threads": (128, 256)}

    def default(self, problem: BinProblem) -> Config:
        return {"threads": 256}

    def scratch(self, problem: BinProblem, config: Config) -> list[int]:
        sort = self._sort(problem)
        lists = (sort.count * dtype.itemsize for dtype in (sort.dtype, sort.position_dtype))
        chunk_bytes = ceil_div(sort.count, _CHUNK) * problem.output.dtype.itemsize
        return [*lists, chunk_bytes, sort.workspace_bytes]

    def launches(self, problem: BinProblem, config: Config) -> list[Launch]:
        assert problem.weights is not None
        sort, weights, threads = self._sort(problem), _vector(problem.weights), config["threads"]
        keys, positions, chunks = (pointer("void", problem.scratch_slot(n)) for n in range(3))
        input, out = (pointer("void", each.slot) for each in (problem.input, problem.output))
        launches = sort.launches(input, keys, positions, problem.scratch_slot(3))

        stored = map(dtypes.stored_ctype, (problem.output.dtype, sort.dtype, sort.position_dtype))
        types, arguments = [*stored, weights], [keys, positions, u64(sort.count), weights, chunks]
        if blocks := ceil_div(sort.count // _CHUNK, threads // 32):
            kernel = Kernel(self.source, instantiate("sum_chunks", threads, *types))
            launches.append(Launch(kernel, blocks, threads, arguments))
        # Not a tuned setting, as it decides the order of additions.
        bins = problem.output.numel
        lanes = 32 if sort.count >= 32 * bins else 1
        kernel = Kernel(self.source, instantiate("sum_bins", threads, lanes, *types))
        blocks = ceil_div(bins * lanes, threads)
        return [*launches, Launch(kernel, blocks, threads, [*arguments, out, u64(bins)])]

    def _sort(self, problem: BinProblem) -> RadixSort:
        (count,), (stride,) = problem.input.shape, problem.input.strides
        bits = (problem.used - 1).bit_length()
        positions = narrowest_positions(count)
        return RadixSort(problem.card, count, problem.input.dtype, bits, stride, positions)
