"""Choosing other sizes for a problem: smaller ones that the emulator can run, and awkward ones.

The problem is run on the meta device to learn what each of its numbers changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from conformance.judge.problem import Problem, Sizes, seeded
from conformance.judge.without_gpu.tensors import AsIfOnGpu
from conformance.judge.work import WorkMeter, shapes_of, tensors_in

META = torch.device("meta")
# Sizes are halved down to each of these in turn, so that most still fill a tile. For each, it says
# whether the sizes that the models are constructed from may change too.
_FLOORS = ((256, False), (64, False), (64, True), (16, False), (16, True), (4, False))
_LEAST_BATCH = 2
# One more than a block can have threads, and then a tail for any vector.
_LONG = 1024 + 3
_MOST_VARIED = 6


class Cost(NamedTuple):
    """The elements of the largest tensor, and all the work."""

    elements: float
    work: float

    def fits(self, budget: Cost) -> bool:
        return self.elements <= budget.elements and self.work <= budget.work

    def times(self, factor: float) -> Cost:
        return Cost(self.elements * factor, self.work * factor)


# Cases that change one thing are this small, if the solution takes such sizes.
SMALL = Cost(1 << 13, 1 << 19)


class _Outline(NamedTuple):
    shapes: list[torch.Size]
    construction: str  # Differs if the models do.
    cost: Cost
    has_run: bool


class Sizing:
    def __init__(self, problem: Problem) -> None:
        """Raises whatever the problem raises at its own sizes."""
        self._problem, self.own = problem, problem.sizes
        self._outlines: dict[tuple[int, ...], _Outline | None] = {}
        self._own = self._traced(self.own)

    def cost(self, sizes: Sizes) -> Cost:
        return (self._outline(sizes) or self._own).cost

    def changes(self, sizes: Sizes) -> dict[str, list[int]]:
        return {name: [own, sizes[name]] for name, own in self.own.items() if own != sizes[name]}

    def within(self, budget: Cost, start: Sizes, *, keeps_models: bool = False) -> Sizes:
        """As near to the budget as halving comes. Sizes that are equal stay so, if they can."""
        sizes = start
        for floor, may_change_models in _FLOORS:
            while not self.cost(sizes).fits(budget) and not (may_change_models and keeps_models):
                names = [*sizes] if may_change_models else self.free
                smaller = (x for x in self._halved(sizes, names, floor) if self._is_less(x, sizes))
                if (found := next(smaller, None)) is None:
                    break
                sizes = found
        return sizes

    def awkward(self, base: Sizes, budget: Cost) -> Iterator[Sizes]:
        """The models stay the same. Each size is odd, then 1, and then long."""
        names = self.free[-_MOST_VARIED:]
        # The others make room for a long one.
        least = self.within(Cost(0, 0), base, keeps_models=True)
        candidates = [
            *({**base, name: base[name] + 1 + base[name] % 2} for name in names),
            {**base, **{name: base[name] + 3 + 2 * n for n, name in enumerate(names)}},
            *({**base, name: 1} for name in names),
            *({**least, name: _LONG} for name in names),
        ]
        seen, models = [base], (self._outline(base) or self._own).construction
        for sizes in candidates:
            outline = None if sizes in seen or self._is_vast(sizes) else self._outline(sizes)
            if outline and outline.construction == models and outline.cost.fits(budget):
                seen.append(sizes)
                yield sizes

    @cached_property
    def free(self) -> list[str]:
        """The sizes of inputs that the models know nothing of."""
        found = []
        for name, size in self.own.items():
            tried = (self._outline({**self.own, name: x}) for x in (size // 2, size + 1) if x)
            outline = next(filter(None, tried), self._own)
            if (
                outline.shapes != self._own.shapes
                and outline.construction == self._own.construction
            ):
                found.append(name)
        return found

    @cached_property
    def _batch(self) -> str | None:
        """It is halved first, as kernels seldom tile it."""
        return next((name for name in self.free if "batch" in name.lower()), None)

    def _halved(self, sizes: Sizes, names: list[str], floor: int) -> Iterator[Sizes]:
        if self._batch and sizes[self._batch] >= 2 * _LEAST_BATCH:
            yield {**sizes, self._batch: sizes[self._batch] // 2}
        halves = {name: _half(name, sizes[name], floor) for name in names}
        large = sorted(filter(halves.get, names), key=lambda name: -sizes[name])
        for name in large:
            yield {**sizes, **{x: halves[x] for x in large if sizes[x] == sizes[name]}}
        for name in large:
            yield {**sizes, name: halves[name]}

    def _is_vast(self, sizes: Sizes) -> bool:
        return any(_is_exponent(name) and size > self.own[name] for name, size in sizes.items())

    def _is_less(self, sizes: Sizes, before: Sizes) -> bool:
        outline = self._outline(sizes)
        return outline is not None and sum(outline.cost) < sum(self.cost(before))

    def _outline(self, sizes: Sizes) -> _Outline | None:
        """None if the problem does not take these sizes."""
        key = tuple(sizes[name] for name in self.own)
        if key not in self._outlines:
            self._outlines[key] = None
            with suppress(Exception):
                outline = self._traced(sizes)
                if outline.has_run >= self._own.has_run and all(map(all, outline.shapes)):
                    self._outlines[key] = outline
        return self._outlines[key]

    def _traced(self, sizes: Sizes) -> _Outline:
        try:
            return self._traced_on(META, sizes)
        except (RuntimeError, TypeError):  # It reads values while it draws or is constructed.
            return self._traced_on(torch.device("cpu"), sizes)

    def _traced_on(self, device: torch.device, sizes: Sizes) -> _Outline:
        with seeded(0, device), AsIfOnGpu(device), torch.no_grad():
            inputs, settings = self._problem.inputs(sizes), self._problem.settings(sizes)
            model = self._problem.reference(settings, sizes)
            weights = list(model.state_dict().values()) if isinstance(model, nn.Module) else []
            has_run = False
            # A reference that reads its data cannot run here. Then only its inputs are counted.
            with WorkMeter() as meter, suppress(Exception):
                has_run = device is META and model(*inputs) is not None
        counts = [each.numel() for each in tensors_in((inputs, weights))]
        cost = Cost(max([meter.largest, *counts]), max(meter.work, sum(counts)))
        construction = repr((settings, shapes_of(weights)))
        return _Outline(shapes_of(inputs), construction, cost, has_run)


def _is_exponent(name: str) -> bool:
    return " exponent" in name


def _half(name: str, size: int, floor: int) -> int:
    """0 if it would be below the floor. A multiple of the floor stays one."""
    if _is_exponent(name):
        return size - 1 if 2 ** (size - 1) >= floor else 0
    half = size // 2 // floor * floor if size % floor == 0 else size // 2
    return half if half >= floor else 0
