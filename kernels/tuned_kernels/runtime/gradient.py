"""How an op's gradient is declared. `gradients/engine.py` runs it.

A rule is a function whose parameters say what it needs, and only that is saved for it:

    an operand or option   by its name; "*tensors" gives `tensors`, a list
    `input_shape`          an operand's shape, and likewise `tensors_shape`
    `result`               the op's first result, and likewise `second_result` and `third_result`
    `grad`, `grads`        the gradient of the first result, or of each, with None for any unused
    `needs`                the names of the operands that need a gradient

It returns a gradient in any dtype, and in any shape that the operand broadcasts to. Rules are made
of our own operations, and of views.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

Condition = Callable[[Sequence[Any]], bool]  # Of a call's options.
CallCondition = Callable[[Sequence[Any], Sequence[Any]], bool]  # Of its operands and options.


class Rule(NamedTuple):
    """`function` gives the gradients `of` some operands, in calls that pass both conditions."""

    of: Sequence[str]
    function: Callable[..., Any]
    when: Condition | None = None
    only_for: CallCondition | None = None


@dataclass(frozen=True)
class Gradient:
    """Rules that between them cover an op's operands. `+` joins two sets.

    Where they need more than the op returns, `forward(op, operands, options)` runs the call. It
    returns the result and a `second_result`, which the caller does not see.
    """

    rules: tuple[Rule, ...]
    forward: Callable[..., tuple[Any, ...]] | None = None

    def __add__(self, other: Gradient) -> Gradient:
        return Gradient(self.rules + other.rules, self.forward or other.forward)


class NoRules(Enum):
    """Why an op needs no rules. An op that declares no gradient refuses a tensor that needs one."""

    DISCRETE = "Its results are integers or bools, so there is no gradient to lose."
    BY_TORCH = "It returns a view, or has a `torch.autograd.Function` of its own."
    COMPOSED = "Autograd follows its steps. Unlike one `BY_TORCH`, its gradient is checked."


# A rule that calls ops of a later family cannot be imported by its op. It is kept in `gradients/`,
# and the op names it: "reductions.SUM" is `SUM` in `gradients/reductions.py`.
DeclaredGradient: TypeAlias = Gradient | NoRules | str


def by_operand(
    *,
    when: Condition | None = None,
    only_for: CallCondition | None = None,
    **functions: Callable[..., Any],
) -> Gradient:
    """A rule for each named operand."""
    return Gradient(tuple(Rule([name], each, when, only_for) for name, each in functions.items()))


def joint_rule(
    function: Callable[..., Any], *, of: Sequence[str], when: Condition | None = None
) -> Gradient:
    """One rule that returns a gradient, or None, for each of several operands."""
    return Gradient((Rule(of, function, when),))
