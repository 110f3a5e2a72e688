"""Drawing a case. Every decision has a name, so a case can be rerun, changed and explained."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from conformance import layouts
from conformance.layouts import LAYOUTS, NEAR_LAYOUTS
from conformance.recipes import Recipe
from conformance.values import INDEX_SPREADS, Values, below, normal
from tuned_kernels.runtime import dtypes

T = TypeVar("T")

# The value of each feature, as a Python literal. A feature that is left out takes its first option.
Case = dict[str, Any]
# Chooses among a feature's options, given the features that were drawn before it.
Picker = Callable[["Draw", str, Sequence[Any]], Any]


def first_option(draw: Draw, name: str, labels: Sequence[Any]) -> Any:
    return labels[0]


class Draw:
    """What a spec's `cases` function asks for each feature of a case.

    `dtype` and `layout` are those of the lead tensor. `extended` says that the kernel is ours,
    which takes some arguments that PyTorch does not.
    """

    def __init__(
        self,
        given: Case,
        dtypes: Sequence[torch.dtype],
        *,
        extended: bool,
        pick: Picker = first_option,
    ) -> None:
        self.case: Case = {}
        self.options: dict[str, list[Any]] = {}
        self.least_sizes: dict[str, int] = {}
        self.dtypes, self.extended = tuple(dtypes), extended
        self._given, self._pick = given, pick
        self.dtype = self.choice("dtype", self.dtypes)
        self.layout = self.choice("layout", tuple(LAYOUTS))

    def choice(self, name: str, options: Sequence[T] | Mapping[Any, T]) -> T:
        """One of `options`, of which the first is the simplest. One that is repeated is likelier.

        A case holds the option's label: its name, its literal value, or its key in a mapping.
        """
        if isinstance(options, Mapping):
            labels, values = list(options), list(options.values())
        else:
            labels, values = [_label(option) for option in options], list(options)
        spellings = list(map(repr, labels))  # 1, 1.0 and True are three options.
        if name not in self.case:
            label = self._given[name] if name in self._given else self._pick(self, name, labels)
            self.case[name] = label if repr(label) in spellings else labels[0]
            self.options[name] = labels
        chosen = repr(self.case[name])  # A feature may be asked for again, with other options.
        return values[spellings.index(chosen) if chosen in spellings else 0]

    def size(self, name: str, options: Sequence[int], *, least: int = 1, most: int = 2**62) -> int:
        """One of `options`. Shrinking may make it any number from `least` to `most`."""
        if name not in self.case:
            self.least_sizes[name], self.options[name] = least, list(options)
            size = self._given[name] if name in self._given else self._pick(self, name, options)
            self.case[name] = max(min(size, most), least)
        return int(self.case[name])

    def flag(self, name: str, *, one_in: int = 2) -> bool:
        return self.choice(name, (*[False] * (one_in - 1), True))

    def rank(self, options: Sequence[int]) -> int:
        """One of the ranks at which the lead tensor's layout means something."""
        suited = [rank for rank in options if rank >= LAYOUTS[self.layout].min_rank]
        return self.choice("rank", suited or options)

    def tensor(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        values: Values = normal,
        *,
        along: int = -1,
        lead: bool = False,
        layout: str | None = None,
    ) -> Recipe:
        """A tensor of the case's dtype unless one is given. Its layout is drawn unless one is."""
        shape, dtype = tuple(shape), dtype or self.dtype
        layout = layout or (self.layout if lead else self._other_layout(name))
        if layout == "expanded":
            geometry = layouts.expand(shape, last=self.flag(f"{name} repeats its last dimension"))
        else:
            geometry = LAYOUTS[layout].arrange(shape)
        lazy = layout == "lazy" and dtype in (*dtypes.FLOATS, *dtypes.COMPLEX)
        # A single element is contiguous, and so stays negated in a kernel that copies all else.
        lazy &= self.extended or dtype.is_complex or math.prod(shape) > 1
        return Recipe(name, shape, dtype, *geometry, values, along, lazy)

    def index(
        self,
        name: str,
        shape: Sequence[int],
        limit: int,
        *,
        torch_takes: Sequence[torch.dtype] = (torch.int64, torch.int32),
        along: int = -1,
    ) -> Recipe:
        """Indices below `limit`, in any dtype that the kernel is meant to take."""
        dtype = self.choice(f"{name} dtype", dtypes.INDICES if self.extended else torch_takes)
        values = below(limit, self.choice(f"{name} values", INDEX_SPREADS))
        return self.tensor(name, shape, dtype, values, along=along)

    def _other_layout(self, name: str) -> str:
        others = self.choice("other layouts", ("contiguous", "alike", "mixed"))
        if others == "mixed":
            return self.choice(f"{name} layout", NEAR_LAYOUTS)
        return self.layout if others == "alike" and self.layout != "far" else "contiguous"


def _label(option: object) -> object:
    if isinstance(option, torch.dtype):
        return dtypes.name(option)
    return getattr(option, "__name__", option)


class Pairwise:
    """Picks the option that has least often met the features already drawn.

    Most faults need one or two features to show, and this meets every pair in far fewer cases
    than their product has.
    """

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self._met: dict[tuple[str, str], Counter[tuple[str, str]]] = {}

    def __call__(self, draw: Draw, name: str, labels: Sequence[Any]) -> Any:
        drawn = [("", ""), *((feature, repr(label)) for feature, label in draw.case.items())]
        weights = Counter(map(repr, labels))

        def crowding(label: Any) -> float:
            met = self._met.setdefault((name, repr(label)), Counter())
            meetings = sum(met.get(each, 0) for each in drawn) / len(drawn)
            return (meetings + self._random.random()) / weights[repr(label)]

        label = min({repr(label): label for label in labels}.values(), key=crowding)
        self._met[name, repr(label)].update(drawn)
        return label
