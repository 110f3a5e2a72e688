"""A spec for an op that we do not know: the user's reference, and patterns for its arguments."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.draw import Draw
from conformance.inference.costs import Cost, measure_costs
from conformance.inference.sizes import Allowed, SizeDrawer, checked_sizes
from conformance.patterns import LEADING, Pattern, Size, evaluate, names_in, tensor
from conformance.recipes import Arguments, Recipe
from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import tree_leaves, tree_map

# References often compute in float32 whatever they are given, so they cannot judge float64.
DEFAULT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HARD_VALUES = (
    *(values.normal, values.normal, values.small_integers, values.ones, values.spike),
    *(values.large, values.off_centre, values.tiny, values.masked, values.some_nan),
    *(values.steep, values.zero_rows),
)
# A tensor that is written needs memory of its own for each element.
_UNWRITABLE = ("expanded", "lazy", "far")


@dataclass(frozen=True)
class Options:
    listed: Sequence[Any]

    def __repr__(self) -> str:
        return repr(list(self.listed))


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor that always has these values, in the case's dtype if they are floats.

    A module's parameter is often all ones or zeros at first, and so it `varies` about them.
    """

    values: Tensor
    has_own_dtype: bool = False
    frozen: bool = False
    varies: bool = False

    def __repr__(self) -> str:
        dtype = f", dtype={self.values.dtype}" if self.has_own_dtype else ""
        return f"torch.tensor({self.values.tolist()}{dtype})"


def described(argument: str, name: str, given: object) -> object:
    """One value of `inputs=` or `shapes=`, as a `Pattern`, as `Options`, or as itself."""
    try:
        if isinstance(given, str):
            return tensor(given)
    except ValueError as error:
        hint = f" To pass that string itself, write [{given!r}]." if argument == "inputs" else ""
        raise ValueError(f"{argument}: {error}.{hint}") from None
    if argument == "shapes" and not isinstance(given, Pattern):
        raise TypeError(f'shapes: each pattern must be a string such as "m n", not {given!r}')
    if type(given) is tuple:
        return tuple(x if isinstance(x, list) else described(argument, name, x) for x in given)
    if isinstance(given, list):
        if not given:
            raise ValueError(f"inputs: {name!r} is an empty list, so it has no option to draw")
        return Options(given)
    return Given(given.detach().cpu()) if isinstance(given, Tensor) else given


def as_written(argument: object) -> str:
    """The text that `described` would turn into it."""
    if isinstance(argument, Pattern) and argument == Pattern(argument.shape):
        return f'"{argument.shape}"'
    return repr([argument] if isinstance(argument, list | str) else argument)


class Signature:
    """Draws calls. `arguments` are by name, and those in `keywords` are passed by it.

    `written` names the tensors that the op writes to.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        arguments: Mapping[str, Any],
        sizes: object = None,
        written: Sequence[str] = (),
        keywords: Sequence[str] = (),
        probe_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.arguments, self._reference = arguments, reference
        self._written, self.keywords, self._probe_dtype = written, keywords, probe_dtype
        leaves = tree_leaves(dict(arguments))
        options = tree_leaves([each.listed for each in leaves if isinstance(each, Options)])
        leaves += options
        self.patterns = [each for each in leaves if isinstance(each, Pattern)]
        self._plain = [each for each in self.patterns if _takes_hard_values(each)]
        # The last dimension of the first argument is where kernels loop, so it gets the most sizes.
        first, *others = [each.expressions for each in self.patterns] or [[]]
        expressions = [*reversed(first), *(size for each in others for size in each)]
        self.names = list(dict.fromkeys(name for each in expressions for name in names_in(each)))
        for each in leaves:
            if isinstance(each, Size) and not set(names_in(each.expression)) <= set(self.names):
                raise ValueError(f"inputs: {each} names a size that no tensor has")
        for each in options:
            if isinstance(each, str) and each.split() and set(each.split()) <= set(self.names):
                raise ValueError(
                    f"inputs: a string in a list is passed as it is. For a tensor, write "
                    f'conformance.tensor("{each}").'
                )
        self.allowed = checked_sizes({} if sizes is None else sizes, self.names)
        limits = (each.below for each in self.patterns if isinstance(each.below, str))
        for name in (name for each in limits for name in names_in(each)):
            self.allowed.setdefault(name, range(1, 2**31))  # No index is below 0.

    @property
    def positional(self) -> list[str]:
        return [name for name in self.arguments if name not in self.keywords]

    def nearest_allowed(self, name: str, size: int) -> int:
        allowed = self.allowed.get(name, (size,))
        if isinstance(allowed, range):
            return min(max(size, allowed[0]), allowed[-1])
        return min(allowed, key=lambda each: abs(each - size))

    def cases(self, draw: Draw) -> Arguments:
        return self._call(draw, *self._sizes(draw))

    def with_room_for_distinct_indices(self, sizes: Mapping[str, int]) -> dict[str, int]:
        fitted = dict(sizes)
        for pattern in (each for each in self.patterns if each.distinct):
            assert pattern.below is not None
            names = [name for each in pattern.sizes for name in names_in(each)]
            while math.prod(evaluate(x, fitted) for x in pattern.sizes) > evaluate(
                pattern.below, fitted
            ):
                largest = max(names, key=fitted.__getitem__, default=None)
                if largest and fitted[largest] > 1:
                    fitted[largest] = fitted[largest] * 3 // 4
                elif pattern.below in fitted:
                    fitted[str(pattern.below)] += 1
                else:
                    raise ValueError(f"inputs: {pattern} has more elements than indices")
        return fitted

    def run_reference(self, sizes: Mapping[str, int]) -> object:
        """On the simplest values, at these sizes."""
        draw = Draw({}, [self._probe_dtype], extended=False)
        args, kwargs = self._call(draw, sizes, [sizes.get(LEADING, 1)]).made_with(_filled)
        return self._reference(*args, **kwargs)

    @cached_property
    def _sizes(self) -> SizeDrawer:
        names = list(self.names)
        if any(LEADING in each.sizes for each in self.patterns):
            names.append(LEADING)
        trials = [
            {name: _two_values(self.allowed.get(name), size) for name in names}
            for size in ((8, 32, 128) if len(names) < 4 else (4, 8, 16))
        ]
        outermost = next((size for each in self.patterns for size in each.sizes), None)
        costs = [*map(_cost_of, self.patterns), *measure_costs(self.run_reference, trials)]
        return SizeDrawer(names, self.allowed, costs, outermost)

    def _call(self, draw: Draw, sizes: Mapping[str, int], leading: Sequence[int]) -> Arguments:
        sizes = self.with_room_for_distinct_indices(sizes)
        kind = draw.choice("values", HARD_VALUES)
        hard = draw.choice("argument with those values", (0, *range(len(self._plain))))
        tensors: Counter[str] = Counter()

        def made(name: str, leaf: object) -> object:
            if isinstance(leaf, Options):
                chosen = draw.choice(name, {_label(each): each for each in leaf.listed})
                return tree_map(lambda each: made(name, each), chosen)
            if isinstance(leaf, Size):
                return evaluate(leaf.expression, sizes)
            if not isinstance(leaf, Pattern | Given):
                return leaf
            label = f"{name}[{tensors[name]}]" if tensors[name] else name
            is_lead, tensors[name] = not tensors.total(), tensors[name] + 1
            if isinstance(leaf, Given):
                return given_recipe(draw, label, leaf)
            shape = leaf.shape_at(sizes, leading)
            is_hard = kind is values.small_integers or any(
                leaf is x for x in self._plain[hard : hard + 1]
            )
            own = values_of(draw, label, leaf, sizes) or (kind if is_hard else values.normal)
            recipe = draw.tensor(label, shape, leaf.dtype, own, lead=is_lead)
            is_repeated = (
                not all(recipe.strides) or recipe.lazy or (is_lead and draw.layout in _UNWRITABLE)
            )
            if is_repeated and (name in self._written or leaf.offsets_to or leaf.distinct):
                return draw.tensor(label, shape, leaf.dtype, own, layout="contiguous")
            return recipe

        drawn = {n: tree_map(lambda x, n=n: made(n, x), each) for n, each in self.arguments.items()}
        kwargs = {name: drawn.pop(name) for name in self.keywords}
        return Arguments(tuple(drawn.values()), kwargs)


def _takes_hard_values(pattern: Pattern) -> bool:
    is_float = pattern.dtype is None or (
        pattern.dtype.is_floating_point and pattern.dtype.itemsize > 1
    )
    return is_float and pattern.between is None


def values_of(
    draw: Draw, name: str, pattern: Pattern, sizes: Mapping[str, int]
) -> values.Values | None:
    if pattern.between:
        return values.between(*pattern.between)
    if pattern.offsets_to:
        return values.offsets(evaluate(pattern.offsets_to, sizes))
    if pattern.below is None:
        return None if _takes_hard_values(pattern) else values.normal
    spread = draw.choice(f"{name} values", values.INDEX_SPREADS)
    limit = evaluate(pattern.below, sizes)
    indices = values.distinct(limit) if pattern.distinct else values.below(limit, spread)
    return indices if pattern.padding is None else values.padded(indices, pattern.padding)


def given_recipe(draw: Draw, name: str, given: Given) -> Recipe:
    def as_given(fill: values.Fill) -> Tensor:
        return given.values.to(fill.generator.device)

    def near_the_given(fill: values.Fill) -> Tensor:
        own = as_given(fill).float()
        spread = float(own.std()) if own.numel() > 1 else 0.0
        return own + fill.gaussian() * (spread or 1.0) / 2

    kind = as_given
    if given.varies and given.values.is_floating_point():
        kind = draw.choice("parameters", (as_given, near_the_given))
    takes_dtype = given.values.is_floating_point() and not given.has_own_dtype
    dtype = None if takes_dtype else given.values.dtype
    recipe = draw.tensor(name, given.values.shape, dtype, kind, layout="contiguous")
    return replace(recipe, frozen=given.frozen)


def _label(option: object) -> object:
    """A case holds it, and is printed as Python."""
    return option if isinstance(option, bool | int | float | str | None) else repr(option)


def _filled(recipe: Recipe) -> Tensor:
    with compat.disable_current_modes():  # It is no part of the reference's cost.
        fill = values.Fill(recipe.shape, recipe.dtype, torch.Generator().manual_seed(0))
        return recipe.values(fill).to(recipe.dtype).contiguous()


def _two_values(allowed: Allowed | None, size: int) -> tuple[int, int]:
    if allowed is None:
        return size, 2 * size
    if isinstance(allowed, range):
        first = max(min(size, allowed[-1] // 2), allowed[0], 1)
        return first, max(min(2 * first, allowed[-1]), first)
    first, *others = sorted(set(filter(None, allowed))) or [1]
    return first, next(iter(others), first)


def _cost_of(pattern: Pattern) -> Cost:
    """Its elements, as if each size were the product of its names and a constant."""
    sizes = [each for each in pattern.sizes if each != LEADING]
    powers = Counter(name for each in sizes for name in names_in(each))
    large = dict.fromkeys(powers, 1024)
    elements = math.prod(max(evaluate(each, large), 1) for each in sizes)
    factor = max(
        elements / 1024 ** powers.total(), math.prod(int(x) for x in sizes if x.isdigit()), 1
    )
    return Cost(factor, {**powers, LEADING: pattern.sizes.count(LEADING)})
