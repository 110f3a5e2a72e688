"""Faults that keep each element within its bound, and show only in many elements together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from conformance.bounds import Answer
from conformance.comparison import Wrong

_FEWEST_ELEMENTS, _FEWEST_DISTINCT = 64, 400
_MOST_RATIO = 12
# Returns how the exact result moved in each of some runs with rounded steps. It is slow.
Moves = Callable[[], Sequence[Tensor]]


def check_scale(got: Tensor, exact: Tensor, moves: Moves, eps: float, name: str) -> None:
    """Rounding errs either way. So the result must not be, as a whole, too large or too small."""
    if exact.is_complex():
        return
    error = got.to(exact) - exact
    is_counted = error.isfinite() & (exact.abs() >= torch.finfo(got.dtype).tiny / eps)
    if is_counted.count_nonzero() < _FEWEST_ELEMENTS:
        return
    right = exact[is_counted]
    # A few large elements must not decide it, nor those that have cancelled.
    weights = right / right.abs().clamp(min=right.abs().median()).square()

    def bias(errors: Tensor) -> float:
        return float(
            (errors[is_counted].nan_to_num(0.0, 0.0, 0.0) * weights).sum() / (right * weights).sum()
        )

    # A constant that is rounded scales every element alike.
    if abs(found := bias(error)) > 1.5 * eps:
        allowed = 1.5 * eps + 3 * max((abs(bias(each)) for each in moves()), default=0)
        if abs(found) > allowed:
            raise Wrong(
                "values",
                f"the values of the {name} are wrong as a whole: they are {abs(found):.2%} too "
                f"{'large' if found > 0 else 'small'}\nrounding explains up to {allowed:.2%}",
            )


def check_spread(got: Tensor, answer: Answer, moves: Moves, name: str) -> None:
    """The errors' root mean square must be near that of permitted rounding.

    A sum that is kept in a half type has only a few times that, in each element.
    """
    error, ulp = (got.to(answer.exact) - answer.exact).abs(), answer.ulp
    is_counted = error.isfinite()
    if is_counted.count_nonzero() < _FEWEST_ELEMENTS or _rms((error / ulp)[is_counted]) <= 1:
        return
    squares = torch.stack(list(moves())).abs().nan_to_num(torch.inf).square().mean(0)
    row = squares.nan_to_num(0.0, 0.0).mean(-1, keepdim=True)
    expected = (squares + row + ulp.square() / 4).sqrt()
    # Each element is within its own bound. One whose terms have cancelled must not decide this.
    if (ratio := _rms((error / expected)[is_counted].clamp(max=_MOST_RATIO))) > 2:
        raise Wrong(
            "values",
            f"the values of the {name} are wrong as a whole: their errors are at least "
            f"{ratio:.1f} times those of rounding every step\nis a sum kept in half precision?",
        )


def check_rounds_to_nearest(got: Tensor, answer: Answer, name: str) -> None:
    """A store that drops the low bits is within an ulp, and shrinks every value."""
    exact, got = answer.exact, got.to(answer.exact)
    below = (exact.abs() - got.abs()) / answer.ulp
    size = exact.abs()
    is_counted = below.isfinite() & (size >= torch.finfo(answer.dtype).tiny) & (below != 0)
    below = below[is_counted]
    if len(below) < _FEWEST_DISTINCT or ((below > -0.02) & (below < 1.02)).double().mean() < 0.99:
        return
    # A half times one rounded constant has few mantissas, which may all round down by chance.
    mantissas = torch.frexp(size[is_counted]).mantissa
    if (below > 0.55).double().mean() > 0.3 and len(mantissas.unique()) >= _FEWEST_DISTINCT:
        raise Wrong(
            "values",
            f"the values of the {name} are wrong as a whole: they are rounded towards zero\n"
            "does the store drop the low bits, where it should round to nearest?",
        )


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())
