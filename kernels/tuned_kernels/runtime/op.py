"""An operation's declaration, and the path that every call takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, Generic

import torch
from torch.autograd import forward_ad

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import sources
from tuned_kernels.runtime.backends.base import Backend, backend_for
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    describe,
    require_tensor,
)
from tuned_kernels.runtime.planning import dispatch
from tuned_kernels.runtime.planning.plan import Out, Plan, Runner
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Choice, P, Problem, Variant
from tuning_db.rows import Key

OPS: dict[str, Op[Any]] = {}
# An op's cache holds this many sets of shapes, each with plans for so many layouts and dtypes.
MAX_SHAPES, MAX_PLANS_PER_SHAPES = 2048, 64

# While set, this supplies the plan for every call in place of the cache. See `tracing.py`.
planner: ContextVar[Callable[[Call], Plan] | None] = ContextVar("planner", default=None)

# Under autocast, autograd or a tracer, each of these in turn may take a call over, and returns None
# if it does not. One that takes it makes the call again, in a form that it will pass.
Interposer = Callable[["Op[Any]", tuple[Any, ...], tuple[Any, ...], Out], Any]
interposers: list[Interposer] = []

_current_planner, _forward_ad_level = planner.get, compat.forward_ad_level
_grad_enabled, _any_requires_grad = torch.is_grad_enabled, compat.any_requires_grad
_autocasts, _modes = compat.is_any_autocast_enabled, compat.len_dispatch_stack
_SHAPE, _NONE = repeat("shape"), repeat(None)


class Op(ABC, Generic[P]):
    """An operation, declared once for dispatch, the checker, the tuner and the benchmark.

    `operands` names the parameters whose data is read at each call: tensors and numbers. `options`
    names those that shape the plan, such as `dim`. A last operand named "*tensors" stands for any
    number of them. `variants` are in order of preference, and the last is the portable one, which
    takes every problem.

    An op is named after its public operation. One that only helps `nonzero` is "nonzero/count".
    """

    is_built_in = True
    casts = False  # It converts its operands to its result's dtype, whichever that is.
    optional: Collection[str] = ()  # The operands that may be None.
    out_name = "out"  # What errors call the caller's tensor that the op writes to.

    def __init__(
        self,
        name: str,
        *,
        operands: Sequence[str],
        options: Sequence[str] = (),
        variants: Sequence[Variant[P]],
    ) -> None:
        self.name = name
        self.operation = name.partition("/")[0]  # What errors begin with.
        self.operands = tuple(operands)
        self.options = tuple(options)
        self.variants = {variant.name: variant for variant in variants}
        self._plans: dict[tuple[Any, ...], list[Runner]] = {}
        # A plan that has served two calls in a row is tried before the lookup, which costs more.
        self._hot: Runner | None = None
        self._latest: Runner | None = None
        OPS[name] = self

    @abstractmethod
    def prepare(self, operands: Sequence[Operand], options: Sequence[Any], to: Destination) -> P:
        """Validates a call and reduces it to a canonical problem."""

    @property
    def generated_source(self) -> str:
        """C++ that the op adds to its variants' files."""
        return ""

    def operand_name(self, slot: int) -> str:
        last = len(self.operands) - 1
        if slot >= last and self.operands[last].startswith("*"):
            return f"{self.operands[last][1:]}[{slot - last}]"
        return self.operands[slot]

    def source_hash(self, variant: str) -> str:
        return sources.source_hash(*self.variants[variant].sources, self.generated_source)

    def run(
        self,
        operands: tuple[Any, ...],
        options: tuple[Any, ...] = (),
        out: Out = None,
    ) -> Any:
        """Runs a call. Shapes find a few cached plans, and each tests whether it applies.

        The result is a tensor, or a tuple if the problem has several outputs. So is `out`.
        """
        if _forward_ad_level() >= 0:
            self._refuse_tangents(operands)
        custom, hot = _current_planner(), self._hot
        # Its guards turn away any call that an interposer would take.
        if hot and not custom and (result := hot(operands, options, out)) is not None:
            return result
        if _modes() or _autocasts() or (_grad_enabled() and _any_requires_grad(*operands, out)):
            for interpose in interposers:
                if (result := interpose(self, operands, options, out)) is not None:
                    return result
        if custom:
            return custom(Call(self, operands, options, out)).run(operands, options, out)
        try:
            runners = self._plans[options, *map(getattr, operands, _SHAPE, _NONE)]
        except (KeyError, RuntimeError, TypeError):
            runners = []  # A new shape, or an argument that planning will name as the bad one.
        for runner in runners:
            if (result := runner(operands, options, out)) is not None:
                is_hot = runner is self._latest and not (_modes() or _autocasts())
                self._hot, self._latest = runner if is_hot else None, runner
                return result
        return self._remember(Call(self, operands, options, out))(operands, options, out)

    def forget_plans(self) -> None:
        """Makes later calls ask the database again."""
        self._plans.clear()
        self._hot = self._latest = None

    def _remember(self, call: Call) -> Runner:
        if compat.is_jit_tracing():
            raise RuntimeError(
                f"{self.operation}: torch.jit.trace cannot see a launch. Use torch.export."
            )
        call.backend.check_setup()
        runner = call.plan(call.choose()).guarded(call)
        if len(self._plans) >= MAX_SHAPES:
            # Dropping the oldest half costs a hit nothing, which tracking recency would.
            for old in list(self._plans)[: MAX_SHAPES // 2]:
                self._plans.pop(old, None)
        shapes = (call.options, *map(getattr, call.operands, _SHAPE, _NONE))
        self._plans[shapes] = [runner, *self._plans.get(shapes, ())][:MAX_PLANS_PER_SHAPES]
        return runner

    def _refuse_tangents(self, operands: tuple[Any, ...]) -> None:
        for slot, operand in enumerate(operands):
            if (
                isinstance(operand, torch.Tensor)
                and forward_ad.unpack_dual(operand).tangent is not None
            ):
                raise NotImplementedError(
                    f"{self.operation}: {self.operand_name(slot)} has a tangent, and this op has "
                    "no forward derivative"
                )


@dataclass(frozen=True, eq=False)
class Call:
    """One call of an op, with all that can be worked out from it before it runs."""

    op: Op[Any]
    operands: tuple[Any, ...]
    options: tuple[Any, ...]
    out: Out
    _launches: dict[Choice, Sequence[Launch]] = field(default_factory=dict, init=False, repr=False)

    def variables(self) -> list[tuple[str, Any]]:
        """The operands and any `out`, by slot, each with its name in a plan's function."""
        named = [(f"operand{slot}", operand) for slot, operand in enumerate(self.operands)]
        if isinstance(self.out, tuple | list):
            return [*named, *((f"out[{number}]", each) for number, each in enumerate(self.out))]
        return named if self.out is None else [*named, ("out", self.out)]

    @cached_property
    def inputs(self) -> list[Operand]:
        return [self._describe(*each) for each in enumerate(self.operands)]

    def _describe(self, slot: int, value: object) -> Operand:
        name = self.op.operand_name(slot)
        if value is None and name in self.op.optional:
            return ScalarInfo(name, slot, torch.bool, is_omitted=True)
        return self.describe(name, slot, value)

    def describe(self, name: str, slot: int, value: object) -> Operand:
        return describe(self.op.operation, name, slot, value)

    @cached_property
    def destination(self) -> Destination:
        name, slot = self.op.operation, len(self.operands)
        if self.out is None:
            return Destination(name, slot, None)
        labelled = {self.op.out_name: self.out}
        if isinstance(self.out, tuple | list) and len(self.out) > 1:
            labelled = {f"out[{number}]": each for number, each in enumerate(self.out)}
        first, *others = (
            require_tensor(name, self.describe(label, slot + number, each))
            for number, (label, each) in enumerate(labelled.items())
        )
        return Destination(name, slot, first, tuple(others))

    @cached_property
    def problem(self) -> Problem:
        problem: Problem = self.op.prepare(self.inputs, self.options, self.destination)
        given, wanted = len(self.destination.outs), len(problem.outputs)
        if given not in (0, wanted):
            raise TypeError(f"{self.op.operation}: out has {given} tensors, and must have {wanted}")
        return problem

    @property
    def backend(self) -> Backend:
        return backend_for(self.problem.output.device)

    @cached_property
    def key(self) -> Key:
        return self.problem.features().key(self.op.name)

    @cached_property
    def variants(self) -> dict[str, Variant[Any]]:
        """The variants that take this call, in order of preference."""
        *fast, portable = self.op.variants.values()
        if self.problem.is_empty:
            fast = []
        return {
            each.name: each
            for each in (*fast, portable)
            if each is portable or (each.runs_on(self.backend) and each.takes(self.problem))
        }

    def default(self, variant: str | None = None) -> Choice:
        """The choice that needs no database, or else one variant's own default."""
        *fast, portable = self.variants.values()
        if variant is None:
            variant = next((each for each in fast if each.suits(self.problem)), portable).name
        return Choice(variant, dict(self.variants[variant].default(self.problem)), "default")

    def choices(self) -> list[Choice]:
        """The whole search space: every legal configuration of every variant that applies."""
        return [
            Choice(name, dict(config))
            for name, variant in self.variants.items()
            for config in variant.configs(self.problem)
        ]

    def accepts(self, choice: Choice) -> bool:
        variant = self.variants.get(choice.variant)
        return variant is not None and variant.is_legal(self.problem, choice.config)

    def launches(self, choice: Choice) -> Sequence[Launch]:
        """Those of a choice that it accepts. Dispatch and then the plan ask for the same."""
        if self.problem.is_empty:
            return ()
        if choice not in self._launches:
            variant = self.variants[choice.variant]
            self._launches[choice] = variant.launches(self.problem, choice.config)
        return self._launches[choice]

    def excess(self, choice: Choice) -> str | None:
        """What the launches of a choice that it accepts need and the card lacks, if anything."""
        return next(filter(None, map(self.problem.card.excess, self.launches(choice))), None)

    def is_current(self, op: str, variant: str, source_hash: str) -> bool:
        """Whether a stored row, perhaps a sibling op's, was measured on today's source."""
        known = op in OPS and variant in OPS[op].variants
        # The tuner checks a winner on each built-in sibling, but cannot know a user's formulas.
        was_checked = self.op.is_built_in or op == self.op.name
        return known and was_checked and OPS[op].source_hash(variant) == source_hash

    def choose(self) -> Choice:
        """What dispatch runs."""
        if self.problem.is_empty:
            return self.default()
        return dispatch.choose(self, self.backend.gpu)

    def plan(self, choice: Choice) -> Plan:
        if not self.accepts(choice):
            raise ValueError(f"{self.op.name}: {choice.label} cannot take this call")
        return Plan(self, choice)
