"""Drawing the named sizes of a call, within a budget of memory and time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from conformance import shapes
from conformance.draw import Draw
from conformance.inference.costs import Cost
from conformance.patterns import LEADING

# A range, or the only values that a size may have.
Allowed = range | tuple[int, ...]
# Where there are many sizes to vary, most tensors stay below this many elements.
_USUAL_WITH_MANY_SIZES = 40_000
_ANY = range(1, 2**62)


def checked_sizes(sizes: object, names: Sequence[str]) -> dict[str, Allowed]:
    if not isinstance(sizes, Mapping):
        raise TypeError(f'sizes must be a dict such as {{"d": (64, 128)}}, not {sizes!r}')
    checked: dict[str, Allowed] = {}
    for name, given in sizes.items():
        if name not in names:
            raise ValueError(f"sizes: there is no size {name!r}. The sizes are {', '.join(names)}.")
        listed = (given,) if type(given) is int else given
        ends = (listed[0], listed[-1]) if isinstance(listed, range) and listed else listed
        if not (isinstance(listed, range | tuple | list) and listed) or not all(
            type(each) is int and each >= 0 for each in ends
        ):
            raise ValueError(
                f"sizes: {name!r} must be a size, a list of sizes or a range of them, not {given!r}"
            )
        checked[name] = listed if isinstance(listed, range) else tuple(listed)
        if isinstance(listed, range) and listed.step != 1:
            checked[name] = _spread_over(listed)
    return checked


def _spread_over(allowed: range) -> tuple[int, ...]:
    """A range with a step may be vast, and shrinking must keep to the step."""
    ordered = allowed if allowed.step > 0 else allowed[::-1]
    places = {0, 1, 2, 3, 4, 6, 7, 8, 15, 16, 31, 32, 63, 64, 127, 128, len(ordered) - 1}
    return tuple(ordered[n] for n in sorted(places) if n < len(ordered))


class SizeDrawer:
    """`names` begin with the size along which kernels most often loop. `LEADING` may be last.

    Only the `outermost` size is ever 0: no op means much with no features, or with no heads.
    """

    def __init__(
        self,
        names: Sequence[str],
        allowed: Mapping[str, Allowed],
        costs: Sequence[Cost],
        outermost: str | None,
    ) -> None:
        self._has_leading, self._costs = LEADING in names, costs
        self._allowed = {name: allowed.get(name, _ANY) for name in names if name != LEADING}
        self._outermost = outermost
        self._free = [name for name, each in self._allowed.items() if isinstance(each, range)]
        self._usual = shapes.USUAL_ELEMENTS if len(self._allowed) < 4 else _USUAL_WITH_MANY_SIZES

    def __call__(self, draw: Draw) -> tuple[dict[str, int], list[int]]:
        """Each name's size, and the sizes that "..." stands for."""
        extent = draw.choice("extent", shapes.EXTENTS)
        # A size that is not yet drawn counts as the least that it may be.
        sizes = {
            name: each[0] if isinstance(each, range) else min(each)
            for name, each in self._allowed.items()
        }
        sizes[LEADING] = 1
        free = list(self._free)
        if len(free) > 1:
            free.insert(0, free.pop(free.index(draw.choice("widest", [free[0], *free]))))
        for name, allowed in self._allowed.items():
            if not isinstance(allowed, range):
                most = self._most(name, sizes, shapes.MOST_ELEMENTS)
                fitting = [each for each in allowed if each <= most] or [min(allowed)]
                sizes[name] = draw.choice(f"size {name}", fitting)

        broad: Sequence[str] = ()
        if extent == "broad" and len(free) > 1:
            pairs = {f"{a} and {b}": (a, b) for a, b in itertools.combinations(self._free, 2)}
            broad = draw.choice("broad sizes", pairs)
        for name in broad:
            sizes[name] = self._draw(draw, name, sizes, shapes.BROAD_SIZES, shapes.MOST_ELEMENTS)
        for number, name in enumerate(free):
            if name in broad:
                continue
            if extent == "empty" and self._may_be_empty(name):
                sizes[name] = 0
            elif number == 0:
                options = shapes.WIDTHS_BY_EXTENT.get(extent, shapes.WIDTHS)
                sizes[name] = self._draw(draw, name, sizes, options, shapes.MOST_ELEMENTS)
            elif (number, extent) == (1, "tall"):
                sizes[name] = self._draw(
                    draw, name, sizes, [shapes.MANY_ROWS], shapes.MOST_ELEMENTS
                )
            else:
                sizes[name] = self._draw(draw, name, sizes, shapes.OTHER_SIZES, self._usual)

        leading: list[int] = []
        for number in range(
            draw.choice("leading dimensions", (1, 0, 2, 3)) if self._has_leading else 0
        ):
            usual, most = (
                self._most(LEADING, sizes, each) // math.prod(leading)
                for each in (self._usual, shapes.MOST_ELEMENTS)
            )
            fitting = [each for each in shapes.OTHER_SIZES if each <= max(usual, 2)]
            leading.append(draw.size(f"leading {number}", fitting, most=max(most, 1)))
        if leading and extent == "empty":
            leading[0] = 0
        return sizes, leading

    def _may_be_empty(self, name: str) -> bool:
        allowed = self._allowed[name]
        is_of_rows = name == self._outermost and len(self._allowed) > 1
        return (is_of_rows and allowed is _ANY) or 0 in allowed

    def _draw(
        self, draw: Draw, name: str, sizes: Mapping[str, int], options: Sequence[int], budget: int
    ) -> int:
        allowed = self._allowed[name]
        least = max(allowed[0], 1)
        most = max(min(self._most(name, sizes, shapes.MOST_ELEMENTS), allowed[-1]), least)
        usual = min(max(self._most(name, sizes, budget), 2), most)
        fitting = [each for each in options if least <= each <= usual]
        if budget == shapes.MOST_ELEMENTS and usual < max(options):
            fitting.append(usual)
        return draw.size(
            f"size {name}",
            fitting or [least],
            least=min(least, allowed[-1]),
            most=min(most, allowed[-1]),
        )

    def _most(self, name: str, sizes: Mapping[str, int], budget: int) -> int:
        return int(min([budget, *(each.most(name, sizes, budget) for each in self._costs)]) + 1e-6)
