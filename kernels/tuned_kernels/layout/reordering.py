"""Ops that reorder or repeat a tensor as a whole: `flip`, `roll` and `tile`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from tuned_kernels.layout import rules
from tuned_kernels.layout.assembly import Assembly, AssemblyProblem, Region, by_rule, result
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.runtime.operands import Destination, Operand, require_tensor, wrap_dim
from tuned_kernels.runtime.parsing import integers
from tuned_kernels.runtime.public import operation


class _Flip(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input = require_tensor(self.name, *operands)
        dims = [wrap_dim(self.name, dim, input) for dim in options[0]]
        if len(set(dims)) < len(dims):
            raise RuntimeError(f"{self.name}: dims {list(options[0])} name one dimension twice")
        strides = [-step if dim in dims else step for dim, step in enumerate(input.strides)]
        base = sum((1 - n) * step for n, step in zip(input.shape, strides, strict=True) if step < 0)
        output = result(to, input.shape, input.dtype, input.device, layout.preserved_strides(input))
        return by_rule(output, rules.strided(input, strides, base), input)


class Roll(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (shifts, dims) = require_tensor(self.name, *operands), options
        if len(shifts) != max(len(dims), 1):
            raise RuntimeError(
                f"{self.name}: shifts {list(shifts)} must have one entry for each of dims "
                f"{list(dims)}, or a single one if there are no dims"
            )
        if dims and not input.shape:
            raise IndexError(f"{self.name}: input is 0-d, and has none of dims {list(dims)}")
        output = result(to, input.shape, input.dtype, input.device)
        if not dims:
            index = rules.Linear(output.strides, -(shifts[0] % max(input.numel, 1)))
            source, step = rules.flattened(input, index)
            axes = [rules.axis(index, input.numel, step)]
            return by_rule(output, rules.folded("circular", axes, source), input)

        totals: Counter[int] = Counter()
        for dim, shift in zip(dims, shifts, strict=True):
            totals[wrap_dim(self.name, dim, input)] += shift
        axes, base = [], 0
        for dim, total in totals.items():
            size, step = input.shape[dim], input.strides[dim]
            if shift := total % max(size, 1):
                coordinate = rules.Linear.coordinate(dim, len(input.shape), -shift)
                axes.append(rules.axis(coordinate, size, step))
                base -= shift * step
        source = rules.strided(input, input.strides, base)
        return by_rule(output, rules.folded("circular", axes, source), input)


class _Tile(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (counts,) = require_tensor(self.name, *operands), options
        if min(counts, default=0) < 0:
            raise RuntimeError(f"{self.name}: dims {list(counts)} has a negative count")
        rank = max(len(counts), len(input.shape))
        counts, sizes, steps = (
            (filler,) * (rank - len(each)) + each
            for each, filler in ((counts, 1), (input.shape, 1), (input.strides, 0))
        )
        shape = [count * size for count, size in zip(counts, sizes, strict=True)]
        output = result(to, shape, input.dtype, input.device)
        # Each dimension is split in two: which copy, and where in it.
        split = list(chain(*zip(counts, sizes, strict=True)))
        source = rules.strided(input, list(chain(*((0, step) for step in steps))))
        region = Region(split, layout.dense_strides(split), source)
        return AssemblyProblem(output=output, regions=[region], sources=[input])


_flip = _Flip("flip", operands=("input",), options=("dims",))
_roll = Roll("roll", operands=("input",), options=("shifts", "dims"))
_tile = _Tile("tile", operands=("input",), options=("dims",))


def _of_flip(grad: Tensor, dims: Sequence[int]) -> Tensor:
    return flip(grad, dims)


@operation(gradient=by_operand(input=_of_flip), aten="flip")
def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """A copy of `input` in reverse order along each of `dims`, as `torch.flip`."""
    return _flip.run((input,), (integers("flip", "dims", dims),))


def _of_roll(grad: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    return roll(grad, [-n for n in shifts], dims or None)


@operation(gradient=by_operand(input=_of_roll))
def roll(
    input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Tensor:
    """`input` rotated by `shifts` along `dims`, or as if flattened, as `torch.roll`."""
    along = () if dims is None else integers("roll", "dims", dims)
    return _roll.run((input,), (integers("roll", "shifts", shifts), along))


@operation(gradient="layout.TILE")
def tile(input: Tensor, dims: Sequence[int]) -> Tensor:
    """`input` repeated `dims[d]` times along each of its last dimensions, as `torch.tile`."""
    return _tile.run((input,), (integers("tile", "dims", dims),))
