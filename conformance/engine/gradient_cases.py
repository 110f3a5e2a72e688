"""Drawing a case of the backward pass: what requires grad, and the gradient that comes in."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from conformance import values
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe
from conformance.spec import StrictGradient
from tuned_kernels._torch_compat import tree_map_only

# "one value" is what the backward pass of `sum` sends: a scalar, expanded to every element.
_INCOMING = ("contiguous", "one value", "transposed", "expanded", "sliced", "stepped", "offset")
_CHOSEN = {"all": slice(None), "the first": slice(1), "the last": slice(-1, None)}


def _fractions(fill: values.Fill) -> Tensor:
    """Within the domain of nearly every function."""
    return fill.gaussian().sigmoid()


def _above_one(fill: values.Fill) -> Tensor:
    return 1 + fill.gaussian().abs() / 2


@dataclass(frozen=True)
class Backward:
    """Which float arguments require grad, which results get a gradient, and how that lies."""

    arguments: slice
    results: slice
    layout: str
    strict: StrictGradient | None

    @classmethod
    def drawn(
        cls, draw: Draw, arguments: Arguments, strict: StrictGradient | None
    ) -> tuple[Backward, Arguments]:
        """Values that are only there to break the forward pass give way to moderate ones.

        Ours also meet ties and zeros, at which another kernel may rightly take another side, and
        the values that are `strict`.
        """
        # A `dtype` may round the input, which the reference in double precision does not.
        strict = strict if draw.extended and "dtype" not in arguments.kwargs else None
        hard = strict.values if strict else ()
        kinds = (values.normal, values.normal, _fractions, _above_one)
        ours = (values.small_integers, *hard) if draw.extended else ()
        kind = draw.choice("gradient values", (*kinds, *ours))
        floats = [r for r in arguments.recipes if r.dtype.is_floating_point or r.dtype.is_complex]

        def moderate(recipe: Recipe) -> Recipe:
            if kind in hard and recipe in floats[:1]:
                return replace(recipe, values=kind)
            is_any = recipe.values.__name__ in (*vars(values), "scattered", "one_special_factor")
            others = values.normal if kind in hard else kind
            return replace(recipe, values=others) if is_any and recipe in floats else recipe

        args, kwargs, mutates = tree_map_only(
            Recipe, moderate, (arguments.args, dict(arguments.kwargs), arguments.mutates)
        )
        parts = ("all", "all", *_CHOSEN)
        backward = cls(
            _CHOSEN[draw.choice("arguments that require grad", parts)],
            _CHOSEN[draw.choice("results with a gradient", parts)],
            draw.choice("incoming gradient", _INCOMING),
            strict,
        )
        return backward, Arguments(args, kwargs, mutates)
