"""Recording a call that keeps coming back, with little more Python than its two launches.

All that the engine works out for a call is fixed by the guards of its plan, so it is worked out
once. If the backward pass turns out to be one plan on the saved tensors, that is kept too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.gradients.tape import Tape, kinds_of
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.observing import observers
from tuned_kernels.runtime.op import Op, Repeats
from tuned_kernels.runtime.planning.call import Call, planner
from tuned_kernels.runtime.planning.guards import add_flag_guards, add_guards, unpack_operands
from tuned_kernels.runtime.planning.introspection import Ran, run_watched
from tuned_kernels.runtime.planning.plan import Plan, PlanFunction
from tuned_kernels.runtime.public import never_compiled

# Takes the incoming gradients and the saved tensors. It returns None if they are not as it expects.
_Backward = Callable[..., tuple[Any, ...] | None]
# Layers that share a forward path may be handed gradients of several layouts.
_MOST_ATTEMPTS = 4
# A call gets a fast path when its shapes have come so often. Making one costs two more plans,
# which is about what so many calls would save.
_SIGHTINGS, _MOST_FAST_PATHS = 64, 4
# Shapes that come back after a backward pass will keep coming, so that counts as many sightings.
_SIGHTINGS_IN_A_NEW_STEP = 32
_latest = SimpleNamespace(backward_pass=-1, step_without_gradients=-1)


def note_backward_pass() -> None:
    _latest.backward_pass = compat.current_graph_task()


def note_step_without_gradients() -> None:
    """It counts as a backward pass does. No graph task has a negative number."""
    _latest.backward_pass = _latest.step_without_gradients = _latest.step_without_gradients - 1


def is_due(repeats: Repeats) -> bool:
    """Counts a call that no fast path took, and says whether to try to make one."""
    if repeats.attempts >= _MOST_FAST_PATHS:
        return False
    is_new_step = repeats.backward_pass not in (None, _latest.backward_pass)
    repeats.backward_pass = _latest.backward_pass
    repeats.sightings += _SIGHTINGS_IN_A_NEW_STEP if is_new_step else 1
    if repeats.sightings < _SIGHTINGS:
        return False
    repeats.sightings, repeats.attempts = 0, repeats.attempts + 1
    return True


def fast_path_for(
    tape: Tape, operands: tuple[Any, ...], options: tuple[Any, ...]
) -> PlanFunction | None:
    """It records any call like this one, and returns None for another."""
    if not _may_repeat(tape, operands):
        return None
    with torch.no_grad():
        call = Call(tape.op, operands, options, None)
        plan = call.plan(call.choose())
    if not (record := recorder(tape, call, plan)):
        return None
    function = Function()
    names = unpack_operands(function, len(operands))
    add_guards(function, operands, options, None, records=True)
    function.add(f"return {{record}}({names})", record=record)
    return function.build()


def recorder(tape: Tape, call: Call, plan: Plan) -> Callable[..., Any] | None:
    """Runs and records a call with the operands that it is given. It trusts that they are alike."""
    if _may_repeat(tape, call.operands) and is_whole(call, plan):
        return partial(_apply, _Repeated(tape, call, plan))
    return None


def _may_repeat(tape: Tape, operands: Sequence[Any]) -> bool:
    saves_numbers = any(not isinstance(operands[slot], Tensor | None) for slot in tape.reads)
    return not (tape.forward or tape.writes or saves_numbers)


def is_whole(call: Call, plan: Plan) -> bool:
    """Whether the plan is all that such a call does, now and after a graph's capture."""
    is_plain = type(call.op).run is Op.run and not call.problem.allocate
    return is_plain and not (plan.delegate or call.backend.is_capturing())


class _Repeated:
    """What all calls under one guard share. `places` are those in `kept` of the saved tensors."""

    def __init__(self, tape: Tape, call: Call, plan: Plan) -> None:
        operands, count = call.operands, len(call.operands)
        self.tape, self.options, self.kinds = tape, call.options, kinds_of(operands)
        self.places = [slot for slot in sorted(tape.reads) if operands[slot] is not None]
        self.places += [count + n for n in sorted(tape.results) if n < len(call.problem.outputs)]
        self.run, self.has_several_results = plan.run, bool(call.problem.others)
        self.backward_paths: list[_Backward] = []
        self._attempts = 0

    def by_the_rules(
        self, needs: Sequence[bool], saved: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        kept: list[Tensor | None] = [None] * (len(self.kinds) + len(grads) + 1)
        for place, tensor in zip(self.places, saved, strict=True):
            kept[place] = tensor
        run = partial(self.tape.gradients, self.kinds, needs, self.options, kept, grads)
        if self._attempts >= _MOST_ATTEMPTS or torch.is_grad_enabled() or is_watched():
            return run()
        self._attempts += 1
        found, steps = run_watched(run)
        self.backward_paths += filter(None, [_backward_path(steps, grads, saved, found)])
        return found


def is_watched() -> bool:
    return bool(observers or planner.get() or compat.len_dispatch_stack())


def _backward_path(
    steps: Sequence[Ran],
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    found: Sequence[Tensor | None],
) -> _Backward | None:
    """None unless one plan read the `grads` and `saved` tensors, and any others cast its results.

    A number among its operands might come from data, so only a placeholder may be one.
    """
    given = [*grads, *saved]
    names = {id(each): f"given{n}" for n, each in enumerate(given) if each is not None}
    if len(names) != sum(each is not None for each in given) or not steps:
        return None
    # The forward guards fix what the saved tensors are like, and the plan's must fix the rest.
    are_guarded = {id(x) for x in grads if x is not None} <= set(map(id, steps[0].call.operands))
    if not are_guarded or any(each.call.op.name != "cast" for each in steps[1:]):
        return None

    function = Function(", ".join(f"given{n}" for n in range(len(given))))
    for number, each in enumerate(given):
        if each is None:
            function.add(f"if given{number} is not None: return None")
    for number, step in enumerate(steps):
        if not _add_step(function, step, f"made{number}", names):
            return None
    if any(each is not None and id(each) not in names for each in found):
        return None
    function.add(f"return None, {', '.join(names.get(id(each), 'None') for each in found)}")
    return function.build()


def _add_step(function: Function, step: Ran, made: str, names: dict[int, str]) -> bool:
    """False unless its operands have `names`, which its results then get."""
    call, plan, _ = step
    is_known = all(isinstance(x, bool | None) or id(x) in names for x in call.operands)
    if call.out is not None or not is_known or not is_whole(call, plan):
        return False
    add_flag_guards(function, call.op.options)
    operands = "".join(f"{names.get(id(each)) or repr(each)}, " for each in call.operands)
    function.add(
        f"{made} = {{run}}(({operands}), {{options}}, None)",
        run=plan.guarded(call.operands, call.options, None),
        options=call.options,
    )
    function.add(f"if {made} is None: return None")
    for number, each in enumerate(step.untouched):
        names[id(each)] = f"{made}[{number}]" if call.problem.others else made
    return True


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, repeated: _Repeated, *operands: Any) -> Any:
        result = repeated.run(operands, repeated.options, None)
        every = operands + result if repeated.has_several_results else (*operands, result)
        ctx.save_for_backward(*map(every.__getitem__, repeated.places))
        ctx.set_materialize_grads(False)
        ctx.repeated = repeated
        return result

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        repeated, saved = ctx.repeated, ctx.saved_tensors
        if not (torch.is_grad_enabled() or observers or planner.get()):
            for path in repeated.backward_paths:
                if found := path(*grads, *saved):
                    return found
        return None, *repeated.by_the_rules(ctx.needs_input_grad[1:], saved, grads)


# The Python above this only serves `torch.func`, whose tensors fail the guards.
_apply = super(torch.autograd.Function, _Recorded).apply
