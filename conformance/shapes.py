"""The sizes that kernels get wrong, and shapes drawn from them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from conformance.draw import Draw
from conformance.layouts import Shape

RANKS = (2, 2, 2, 2, 1, 1, 3, 3, 4, 4, 5, 6, 0)
# Around each vector width, the warp, and each common block size.
WIDTHS = (
    *(64, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 96, 127, 128, 129, 136),
    *(255, 256, 257, 511, 512, 513, 768, 1000, 1023, 1024, 1025, 2047, 2048, 2049),
)
# Beyond what one block holds, and beyond what half precision can count.
LONG_WIDTHS = (4096, 4097, 5000, 8193, 16384, 32769, 65537, 100_003)
OTHER_SIZES = (4, 1, 2, 3, 5, 8, 16, 17, 33, 40, 64, 136)
# Several tiles in each of two dimensions at once. Many tiled kernels take only round sizes.
BROAD_SIZES = (256, 256, 384, 257)
# More than a grid's second and third dimensions can hold.
MANY_ROWS = 70_001

EXTENTS = (*["small"] * 14, *["long"] * 4, "broad", "tall", "empty")
WIDTHS_BY_EXTENT = {"long": LONG_WIDTHS, "broad": BROAD_SIZES, "tall": (2, 1, 3, 4)}
# Ordinary cases stay below the first. Nothing, however its sizes are mixed, passes the second.
USUAL_ELEMENTS, MOST_ELEMENTS = 12_000, 400_000


def shape(draw: Draw, ranks: Sequence[int] = RANKS) -> Shape:
    """A shape whose last dimension is the feature "width"."""
    return _sizes(draw, draw.rank(ranks), -1, empty_width=True)


def shape_and_dim(
    draw: Draw, ranks: Sequence[int] = RANKS, *, empty_width: bool = True
) -> tuple[Shape, int]:
    """A shape, and the dimension that an op works along, whose size is the feature "width"."""
    rank = draw.rank(ranks)
    dim = draw.choice("dim", (*[-1] * max(rank, 1), *range(max(rank, 1)), *range(-rank, -1)))
    return _sizes(draw, rank, dim, empty_width=empty_width), dim


def size_within(draw: Draw, name: str, options: Sequence[int], beside: int, least: int = 1) -> int:
    """A size that keeps a tensor small, when its other dimensions hold `beside` elements."""
    beside = max(beside, 1)
    limit = max(USUAL_ELEMENTS // beside, 2 if beside <= MANY_ROWS else 1)
    fitting = [size for size in options if size <= limit]
    return draw.size(
        name, fitting or [min(options)], least=least, most=max(MOST_ELEMENTS // beside, 1)
    )


def _sizes(draw: Draw, rank: int, dim: int, *, empty_width: bool) -> Shape:
    if rank == 0:
        return ()
    extent = draw.choice("extent", EXTENTS)
    names = ["width", *["rows", *(f"size {number}" for number in range(3, rank + 1))][: rank - 1]]
    may_be_empty = names if empty_width else names[1:]
    empty = draw.choice("empty size", may_be_empty) if extent == "empty" and may_be_empty else None

    sizes: list[int] = []
    for name in names:
        if name == empty:
            sizes.append(0)
        elif name == "width":
            sizes.append(draw.size(name, WIDTHS_BY_EXTENT.get(extent, WIDTHS), most=MOST_ELEMENTS))
        elif (extent, name) == ("broad", "rows"):
            sizes.append(draw.size(name, BROAD_SIZES, most=MOST_ELEMENTS // sizes[0]))
        else:
            options = (MANY_ROWS,) if (extent, name) == ("tall", "rows") else OTHER_SIZES
            sizes.append(size_within(draw, name, options, math.prod(filter(None, sizes))))
    width, *others = sizes
    others.reverse()
    others.insert(dim % rank, width)
    return tuple(others)


def resized(shape: Shape, dim: int, size: int) -> Shape:
    """`shape` with another size in one dimension. A 0-d shape has none to change."""
    return tuple(size if n == dim % len(shape) else old for n, old in enumerate(shape))


def size_at(shape: Shape, dim: int) -> int:
    return shape[dim] if shape else 1
