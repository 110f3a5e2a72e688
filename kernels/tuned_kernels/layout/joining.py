"""Ops that lay tensors end to end: `cat`, `stack` and `slice_scatter`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from torch import Tensor

from tuned_kernels.elementwise.copy import COPY_SOURCES, copy_launches
from tuned_kernels.layout import rules
from tuned_kernels.layout.assembly import (
    Assembled,
    Assembly,
    AssemblyProblem,
    Region,
    indexer_for,
    result,
)
from tuned_kernels.layout.formats import format_strides, looks_channels_last
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_convertible,
    common_device,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.promotion import kind, promote
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config

# Reading so many elements across their rows costs more than two launches.
_LEAST_TURNED = 1 << 19
_LEAST_TURNED_SIDE = 16


class _Piece(NamedTuple):
    """`length` slices of a tensor, from its slice `first`, with strides in the result's rank."""

    tensor: TensorInfo
    strides: Sequence[int]
    length: int
    first: int = 0


class _Turning(Assembled):
    """Leaves transposed regions to the elementwise kernels, which turn tiles in shared memory."""

    other_sources = COPY_SOURCES

    def _launch(self, problem: AssemblyProblem, region: Region, config: Config) -> Launch:
        if region.transposed is None:
            return super()._launch(problem, region, config)
        target = replace(problem.output, shape=region.transposed.shape).moved(region.origin)
        (launch,) = copy_launches(self.name, region.transposed, target)
        return launch


def _transposed(output: TensorInfo, dim: int, piece: _Piece) -> TensorInfo | None:
    """The piece as a tensor, if its rows run across the output's and it is worth a launch."""
    shape = (*output.shape[:dim], piece.length, *output.shape[dim + 1 :])
    if piece.first or math.prod(shape) < _LEAST_TURNED:
        return None
    own, wanted = (
        {d for d, step in enumerate(strides) if step == 1 and shape[d] >= _LEAST_TURNED_SIDE}
        for strides in (piece.strides, output.strides)
    )
    is_across = own and wanted and own.isdisjoint(wanted)
    return replace(piece.tensor, shape=shape, strides=tuple(piece.strides)) if is_across else None


def _joined(output: TensorInfo, dim: int, pieces: Sequence[_Piece]) -> AssemblyProblem:
    """One launch for each run of pieces that are stored alike and fit in a kernel's parameters."""
    sources = [piece.tensor for piece in pieces]
    rank, indexer = sum(1 for size in output.shape if size > 1), indexer_for(output, *sources)
    regions, start, limit = [], 0, rules.most_pieces(rank, indexer)
    filled = (piece for piece in pieces if piece.length and output.numel)

    def storage(piece: _Piece) -> tuple[bool, object]:
        tensor = piece.tensor
        return _transposed(output, dim, piece) is not None, (tensor.dtype, tensor.conj, tensor.neg)

    for (is_transposed, _), alike in groupby(filled, storage):
        run, most = list(alike), 1 if is_transposed else limit
        for batch in (run[n : n + most] for n in range(0, len(run), most)):
            regions.append(_region(output, dim, start, batch))
            start += regions[-1].shape[dim]
    return AssemblyProblem(output=output, regions=regions, sources=sources)


def _region(output: TensorInfo, dim: int, start: int, pieces: Sequence[_Piece]) -> Region:
    starts = [0, *accumulate(piece.length for piece in pieces)]
    shape = [*output.shape[:dim], starts[-1], *output.shape[dim + 1 :]]
    # Counting the elements within a slice, rather than slices, lets `dim` merge with those inside.
    inner = [d for d, step in enumerate(output.strides) if step < output.strides[dim]]
    inner = sorted((d for d in inner if shape[d] > 1), key=output.strides.__getitem__)
    along = layout.dense_strides(shape, [*inner, dim])

    def sources() -> Iterator[rules.Rule]:
        for (tensor, own, length, first), place in zip(pieces, starts, strict=False):
            strides = list(own)
            if length == 1 and inner:
                strides[dim] = own[inner[-1]] * shape[inner[-1]]  # Any will do, and this merges.
            base = first * own[dim] - place * strides[dim]
            yield rules.strided(tensor, strides, base, output.dtype)

    rule = rules.pieces(rules.Linear(along), [n * along[dim] for n in starts], list(sources()))
    origin = start * output.strides[dim]
    return Region(shape, output.strides, rule, origin, _transposed(output, dim, pieces[0]))


class _Join(Assembly):
    variant = _Turning

    def __init__(self, name: str) -> None:
        super().__init__(name, operands=("*tensors",), options=("dim",))

    def _destination(
        self,
        to: Destination,
        tensors: Sequence[TensorInfo],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> TensorInfo:
        """Each input is converted straight to the dtype of any `out`."""
        device, dtype = common_device(self.name, tensors), promote(self.name, tensors)
        if to.out is not None:
            if kind(to.out.dtype) < kind(dtype):
                raise TypeError(
                    f"{self.name}: the {dtypes.name(dtype)} result cannot be cast to out, which "
                    f"is {dtypes.name(to.out.dtype)}"
                )
            dtype = to.out.dtype
        for tensor in tensors:
            check_convertible(self.name, tensor, dtype)
        return result(to, shape, dtype, device, strides)

    def _mismatch(self, first: TensorInfo, other: TensorInfo, rule: str) -> RuntimeError:
        return RuntimeError(
            f"{self.name}: {first.name} has shape {list(first.shape)} and {other.name} has "
            f"{list(other.shape)}, and they must be {rule}"
        )


def _cat_strides(shape: Sequence[int], views: Sequence[tuple[Sequence[int], ...]]) -> list[int]:
    """Channels last if every (shape, strides) in `views` is."""
    channels_last = all(looks_channels_last(*view) for view in views)
    return list(format_strides(shape, channels_last=channels_last))


class _Cat(_Join):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        tensors = [require_tensor(self.name, operand) for operand in operands]
        if scalar := next((tensor for tensor in tensors if not tensor.shape), None):
            raise RuntimeError(f"{self.name}: {scalar.name} is 0-d, and has no dimension to join")
        # As in PyTorch, an empty vector goes with tensors of any shape.
        shaped = [tensor for tensor in tensors if tensor.shape != (0,)]
        dim = wrap_dim(self.name, options[0], shaped[0]) if shaped else 0
        shape = list(shaped[0].shape) if shaped else [0]
        for other in shaped[1:]:
            if len(other.shape) != len(shape) or _without(other.shape, dim) != _without(shape, dim):
                raise self._mismatch(shaped[0], other, f"equal except in dimension {dim}")
            shape[dim] += other.shape[dim]
        strides = _cat_strides(shape, [(tensor.shape, tensor.strides) for tensor in tensors])
        output = self._destination(to, tensors, shape, strides)
        return _joined(output, dim, [_Piece(t, t.strides, t.shape[dim]) for t in shaped])


class _Stack(_Join):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        first, *others = tensors = [require_tensor(self.name, operand) for operand in operands]
        dim, rank = int(options[0]), len(first.shape)  # A tracer may have made it a symbol.
        if not -rank - 1 <= dim <= rank:
            raise IndexError(
                f"{self.name}: dim {dim} is out of range [{-rank - 1}, {rank}] for tensors of "
                f"shape {list(first.shape)}"
            )
        for other in others:
            if other.shape != first.shape:
                raise self._mismatch(first, other, "equal")
        dim %= rank + 1
        shape = _inserted(first.shape, dim, len(tensors))
        pieces = [_Piece(tensor, _inserted(tensor.strides, dim, 1), 1) for tensor in tensors]
        # PyTorch's result is a view of a `cat`: along the next dimension, if there is one.
        if dim == rank:
            views = [((*first.shape, 1), piece.strides) for piece in pieces]
            strides = _cat_strides(shape, views)
        else:
            joined = [*shape[:dim], math.prod(shape[dim : dim + 2]), *shape[dim + 2 :]]
            strides = _cat_strides(joined, [(tensor.shape, tensor.strides) for tensor in tensors])
            strides.insert(dim, strides[dim] * first.shape[dim])
        return _joined(self._destination(to, tensors, shape, strides), dim, pieces)


def _without(values: Sequence[int], place: int) -> list[int]:
    return [*values[:place], *values[place + 1 :]]


def _inserted(values: Sequence[int], place: int, value: int) -> list[int]:
    return [*values[:place], value, *values[place:]]


class _SliceScatter(Assembly):
    casts, variant = True, _Turning

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, src = (require_tensor(self.name, operand) for operand in operands)
        device = common_device(self.name, (input, src))
        if not input.shape:
            raise IndexError(f"{self.name}: input is 0-d, and has no dim to slice")
        dim, (start, end, step) = wrap_dim(self.name, options[0], input), options[1:]
        if step <= 0:
            raise RuntimeError(f"{self.name}: step must be positive, and is {step}")
        size = input.shape[dim]
        first, count = layout.sliced(size, start, end, step)
        shape = (*input.shape[:dim], count, *input.shape[dim + 1 :])
        if src.shape != shape:
            raise RuntimeError(
                f"{self.name}: src has shape {list(src.shape)}, and the slice of input has "
                f"{list(shape)}"
            )
        check_convertible(self.name, src, input.dtype)
        output = result(to, input.shape, input.dtype, device, layout.preserved_strides(input))
        if step == 1 or count <= 1:
            rest = first + count
            before, after = (
                _Piece(input, input.strides, length, origin)
                for length, origin in ((first, 0), (size - rest, rest))
            )
            return _joined(output, dim, [before, _Piece(src, src.strides, count), after])
        strides = [stride * (step if d == dim else 1) for d, stride in enumerate(output.strides)]
        replaced = rules.strided(src, src.strides, dtype=input.dtype)
        regions = [
            Region.whole(output, rules.strided(input, input.strides)),
            Region(shape, strides, replaced, first * output.strides[dim]),
        ]
        return AssemblyProblem(output=output, regions=regions, sources=(input, src))


_cat, _stack = _Cat("cat"), _Stack("stack")
_slice_scatter = _SliceScatter(
    "slice_scatter", operands=("input", "src"), options=("dim", "start", "end", "step")
)


def _listed(op: str, tensors: object, if_empty: type[Exception]) -> tuple[Tensor, ...]:
    if not isinstance(tensors, (tuple, list)):
        raise TypeError(f"{op}: tensors must be a tuple or a list, not {type(tensors).__name__}")
    if not tensors:
        raise if_empty(f"{op}: tensors is empty")
    return tuple(tensors)


@operation(gradient="layout.CAT", aten="cat")
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """The tensors joined along `dim`, in their promoted dtype, as `torch.cat`."""
    return _cat.run(_listed("cat", tensors, ValueError), (integer("cat", "dim", dim),), out)


@operation(gradient=by_operand(tensors=lambda grad, dim: grad.unbind(dim)))
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Tensors of one shape joined along a new dimension `dim`, as `torch.stack`."""
    return _stack.run(_listed("stack", tensors, RuntimeError), (integer("stack", "dim", dim),), out)


@operation(gradient="layout.SLICE_SCATTER")
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `src` in place of `start:end:step` along `dim`, as `torch.slice_scatter`.

    The result is dense, where PyTorch's keeps any gaps that `input` has.
    """
    op = "slice_scatter"
    start = None if start is None else integer(op, "start", start)
    end = None if end is None else integer(op, "end", end)
    return _slice_scatter.run((input, src), (dim, start, end, integer(op, "step", step)), out)
