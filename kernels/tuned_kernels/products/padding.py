"""The variant that first copies an operand which TMA cannot read into rows that it can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tuned_kernels.elementwise.copy import COPY_SOURCES, copy_launches
from tuned_kernels.products.axes import Axes, Loop
from tuned_kernels.products.hopper_variant import ByWgmma, is_readable
from tuned_kernels.products.problem import Product
from tuned_kernels.products.tiled_variants import ByMma
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import round_up
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.tensor_maps import LINE_BYTES
from tuned_kernels.runtime.variant import Config, Variant

_WGMMA, _MMA = ByWgmma(), ByMma()


class Padding(NamedTuple):
    """`problem` is the product of the `copies`, each a source and its place in scratch memory.

    The first scratch buffer is left to the product's own splits.
    """

    problem: Product
    copies: list[tuple[TensorInfo, TensorInfo]]

    @classmethod
    def of(cls, problem: Product) -> Padding:
        axes, operands = problem.axes, list(problem.operands)
        copies: list[tuple[TensorInfo, TensorInfo]] = []
        for number, (role, across) in enumerate((("a", "m"), ("b", "n"))):
            side = problem.roles[role]
            if not is_readable(side):
                # Only halves can be turned later, so the others get the depth innermost.
                by_depth = side.is_by_column or side.tensor.dtype.itemsize != 2
                order = ("k", across) if by_depth else (across, "k")
                axes, shape, old, new = _repacked(axes, role, order, side.tensor.dtype.itemsize)
                source, slot = side.tensor, problem.scratch_slot(1 + len(copies))
                copy = TensorInfo(source.name, slot, source.dtype, source.device, shape, new)
                copies.append((replace(source, shape=shape, strides=old), copy))
                operands[number] = copy
        return cls(replace(problem, axes=axes, operands=(operands[0], operands[1])), copies)

    def launches(self) -> list[Launch]:
        return [each for pair in self.copies for each in copy_launches("matmul", *pair)]

    def scratch(self, of_product: Sequence[int]) -> list[int]:
        # A load of a pack may reach to the end of the last row.
        sizes = (round_up(copy.span_bytes, LINE_BYTES) for _, copy in self.copies)
        return [*(of_product or [0]), *sizes]


def _repacked(
    axes: Axes, role: str, order: Sequence[str], itemsize: int
) -> tuple[Axes, tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The axes with the role's new strides, and its shape with the old strides and the new."""
    dims, step, changed = [], 1, {}
    for name in (*order, "batch"):
        loops = []
        for loop in getattr(axes, name):
            old = loop.strides.get(role, 0)
            if old or name != "batch":
                dims.append((loop.size, old, step))
                loop, step = Loop(loop.size, {**loop.strides, role: step}), step * loop.size
            loops.append(loop)
        changed[name], step = tuple(loops), round_up(step, LINE_BYTES // itemsize)
    shape, old_strides, new_strides = zip(*reversed(dims), strict=True)
    return axes._replace(**changed), shape, old_strides, new_strides


def _copying_us(source: TensorInfo, copy: TensorInfo) -> float:
    """On an H200. Only one matrix of long rows is copied at about the memory's speed."""
    row_bytes = copy.shape[-1] * copy.dtype.itemsize
    is_scattered = row_bytes < 64 or 1 < source.strides[-1] <= 4  # As a convolution's pixels are.
    is_plain = sum(size > 1 for size in copy.shape) <= 2 and row_bytes >= 1024
    return 2 + copy.span_bytes / (0.55e6 if is_scattered else 1.8e6 if is_plain else 1.3e6)


class Padded(Variant[Product]):
    """`wgmma`, after the copies."""

    name = "padded"
    source = ByWgmma.source
    other_sources = (*ByWgmma.other_sources, *COPY_SOURCES)
    space = ByWgmma.space
    needs_ptx = True

    def supports(self, card: Card) -> bool:
        return _WGMMA.supports(card)

    def takes(self, problem: Product) -> bool:
        """No copy may be much larger than its operand, as an image's overlapping view is."""
        if problem.border or not problem.suits_wgmma or min(problem.sizes[1:]) <= 1:
            return False
        padding = Padding.of(problem)
        is_lean = all(
            copy.span <= 4 * problem.operands[source.slot != problem.operands[0].slot].numel
            for source, copy in padding.copies
        )
        return bool(padding.copies) and is_lean and _WGMMA.takes(padding.problem)

    def suits(self, problem: Product) -> bool:
        is_useful = _WGMMA.suits(Padding.of(problem).problem)
        return is_useful and self.microseconds(problem) < _MMA.fastest(problem)[0]

    def microseconds(self, problem: Product) -> float:
        padded, copies = Padding.of(problem)
        return sum(_copying_us(*pair) for pair in copies) + _WGMMA.fastest(padded)[0]

    def allows(self, problem: Product, config: Config) -> bool:
        return _WGMMA.allows(Padding.of(problem).problem, config)

    def default(self, problem: Product) -> Config:
        return _WGMMA.default(Padding.of(problem).problem)

    def scratch(self, problem: Product, config: Config) -> Sequence[int]:
        padding = Padding.of(problem)
        return padding.scratch(_WGMMA.scratch(padding.problem, config))

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        padding = Padding.of(problem)
        first, *merging = _WGMMA.launches(padding.problem, config)
        return [*padding.launches(), first._replace(is_dependent=True), *merging]
