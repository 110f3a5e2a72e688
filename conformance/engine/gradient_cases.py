"""Drawing a case of the backward pass: what requires grad, and the gradient that comes in."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from conformance import layouts, values
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe
from conformance.spec import StrictGradient
from tuned_kernels._torch_compat import tree_map_only

# "one value" is what the backward pass of `sum` sends: a scalar, expanded to every element.
_INCOMING = ("contiguous", "one value", "transposed", "expanded", "sliced", "stepped", "offset")
_CHOSEN = {"all": slice(None), "the first": slice(1), "the last": slice(-1, None)}
_CHOSEN["all but the first"] = slice(1, None)
_HARD_VALUES = (values.steep, values.masked, values.zero_rows, values.off_centre, values.tiny)


def _fractions(fill: values.Fill) -> Tensor:
    """Within the domain of nearly every function."""
    return fill.gaussian().sigmoid()


def _above_one(fill: values.Fill) -> Tensor:
    return 1 + fill.gaussian().abs() / 2


@dataclass(frozen=True)
class Backward:
    """Which float arguments require grad, which results get a gradient, and how that lies.

    With two `passes`, the graph is kept and is run again.
    """

    arguments: slice
    results: slice
    layout: str
    strict: StrictGradient | None
    passes: int

    @classmethod
    def drawn(
        cls, draw: Draw, arguments: Arguments, strict: StrictGradient | None
    ) -> tuple[Backward, Arguments]:
        """One tensor may get hard values, and the others get moderate ones.

        For our own ops the hard values are those that are `strict`, and they also meet ties.
        """
        # A `dtype` may round the input, which the reference in double precision does not.
        strict = strict if draw.extended and "dtype" not in arguments.kwargs else None
        hard = (strict.values if strict else ()) if draw.extended else _HARD_VALUES
        kinds = (values.normal, values.normal, _fractions, _above_one)
        ties = (values.small_integers,) if draw.extended else ()
        kind = draw.choice("gradient values", (*kinds, *ties, *hard))
        floats = [r for r in arguments.recipes if r.dtype.is_floating_point or r.dtype.is_complex]
        free = [each for each in floats if _may_hold_anything(each)]
        chosen = floats[:1] if draw.extended else free[:1]
        if kind in hard and not draw.extended and free[1:]:
            chosen = [draw.choice("tensor that has them", {each.name: each for each in free})]

        def filled(recipe: Recipe) -> Recipe:
            if kind in hard and recipe in chosen:
                return replace(recipe, values=kind)
            others = values.normal if kind in hard else kind
            return replace(recipe, values=others) if recipe in free else recipe

        args, kwargs, mutates = tree_map_only(
            Recipe, filled, (arguments.args, dict(arguments.kwargs), arguments.mutates)
        )
        parts = ["all", "all", *_CHOSEN]
        trained = parts if floats[2:] else parts[:-1]
        backward = cls(
            _CHOSEN[draw.choice("arguments that require grad", trained)],
            _CHOSEN[draw.choice("results with a gradient", parts[:-1])],
            draw.choice("incoming gradient", _INCOMING),
            strict,
            draw.choice("backward passes", (1, 1, 1, 2)),
        )
        return backward, Arguments(args, kwargs, mutates)

    def incoming_like(self, result: Tensor) -> Recipe:
        shape = tuple(result.shape)
        if self.layout == "one value":
            geometry = layouts.Geometry((0,) * len(shape))
        else:
            geometry = layouts.LAYOUTS[self.layout].arrange(shape)
        return Recipe("the incoming gradient", shape, result.dtype, *geometry, values.normal)


def _may_hold_anything(recipe: Recipe) -> bool:
    """Other values were made for the op's domain, as those of a definite matrix are."""
    name = recipe.values.__name__
    return recipe.dtype.itemsize > 1 and name in (*vars(values), "scattered", "one_special_factor")
