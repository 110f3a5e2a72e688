"""Recording a call for autograd, and running its rules in the backward pass."""

from __future__ import annotations

from functools import lru_cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.elementwise import cast
from tuned_kernels.gradients.fast_paths import fast_path_for, is_due, note_backward_pass
from tuned_kernels.gradients.steps import backward_of
from tuned_kernels.gradients.tape import Tape, kinds_of
from tuned_kernels.gradients.tensors import refuse_second_gradient
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.observing import restated
from tuned_kernels.runtime.op import Op, Repeats
from tuned_kernels.runtime.operands import Deferred, Out
from tuned_kernels.runtime.planning.call import planner
from tuned_kernels.runtime.public import never_compiled

_SHAPE, _NONE = repeat("shape"), repeat(None)


def differentiate(
    op: Op[Any], operands: tuple[Any, ...], options: tuple[Any, ...], out: Out
) -> Any:
    """A dispatch layer. What it passes on, planning refuses: nothing is detached in silence."""
    if not (torch.is_grad_enabled() and compat.any_requires_grad(*operands, out)):
        return None
    repeats = _repeats(op, operands, options) if out is None else None
    for fast_path in repeats.paths if repeats else ():
        if (result := fast_path(operands, options, None)) is not None:
            op.note_served(fast_path)
            return result
    if op.gradient is NoRules.DISCRETE:
        with torch.no_grad():
            return op.run(operands, options, out)
    needed = tuple([n for n, each in enumerate(operands) if getattr(each, "requires_grad", False)])
    call = op, options, len(operands), needed, out is not None
    try:
        tape = _tape(*call)
    except TypeError:  # A symbolic size, or a bad option, has no hash.
        tape = _tape.__wrapped__(*call)
    if tape is None:
        return None
    if tape.has_conditions:
        steps = [x for x in tape.steps if not x.only_for or x.only_for(operands, options)]
        tape = Tape.of(op, steps, tape.forward, tape.writes)
    if out is not None:
        _check_target(op, out, is_allowed=bool(tape.first) or out is operands[0])
    inputs = (out, *operands) if tape.first else operands
    result = _Recorded.apply(tape, options, *inputs)  # type: ignore[no-untyped-call]
    if repeats and is_due(repeats):
        repeats.paths += filter(None, [fast_path_for(tape, operands, options)])
    return result


def _repeats(op: Op[Any], operands: tuple[Any, ...], options: tuple[Any, ...]) -> Repeats | None:
    """None for a call that is traced or checked."""
    if compat.len_dispatch_stack() or planner.get():
        return None
    try:
        shapes = options, *map(getattr, operands, _SHAPE, _NONE)
        return op.repeats[shapes]
    except KeyError:
        return op.keep(shapes, Repeats())
    except (RuntimeError, TypeError):
        return None  # Planning will name the bad argument.


@lru_cache(maxsize=4096)
def _tape(
    op: Op[Any], options: tuple[Any, ...], count: int, needed: tuple[int, ...], writes: bool
) -> Tape | None:
    """None unless each needed gradient has a rule."""
    makers, forward = backward_of(op)
    steps = [step for make in makers for step in make(op, options, count, needed)]
    covered = {slot for step in steps for slot in step.slots}
    return Tape.of(op, steps, forward, writes) if makers and covered.issuperset(needed) else None


def _check_target(op: Op[Any], out: Any, *, is_allowed: bool) -> None:
    if not is_allowed:
        raise RuntimeError(
            f"{op.operation}: out cannot be given when a tensor requires grad, unless it is the "
            "first argument. Leave it out, or use torch.no_grad()."
        )
    if isinstance(out, Deferred):
        raise RuntimeError(
            f"{op.operation}: {op.out_name} is the logits of a patched model, which this op cannot "
            "write in place. Clone them."
        )
    base = out if compat.base_of(out) is None else compat.base_of(out)
    if base.is_leaf and base.requires_grad:
        raise RuntimeError(
            f"{op.operation}: {op.out_name} is a leaf that requires grad, or a view of one, and "
            "cannot be written in place. Use torch.no_grad()."
        )
    # Autograd would refuse it too, but only after the write.
    if base is not out and compat.get_creation_meta(out).name != "DEFAULT":
        raise RuntimeError(
            f"{op.operation}: {op.out_name} is one of several views that an op returned, or a view "
            "made outside autograd, and cannot be written in place. Clone it."
        )


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, options: tuple[Any, ...], *inputs: Any) -> Any:
        op, operands, out = tape.op, inputs[tape.first :], inputs[0] if tape.writes else None
        kept = [each if slot in tape.reads else None for slot, each in enumerate(operands)]
        # Autograd does not know what a tensor that is made in here depends on.
        ctx.saves_untracked = tape.forward is not None
        if out is not None:
            if any(each is out for each in kept):
                ctx.saves_untracked = out.requires_grad
                with restated(lambda call: call):
                    before = cast(out, out.dtype)
                kept = [before if each is out else each for each in kept]
            ctx.mark_dirty(out)
        if tape.forward:
            results = tape.forward(op, operands, options)
            result = results[0]
        else:
            result = op.run(operands, options, out)
            results = result if isinstance(result, tuple) else (result,)
        if tape.results:
            kept += [each if n in tape.results else None for n, each in enumerate((*results, None))]

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in kept])
        ctx.tape, ctx.options = tape, options
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in kept]
        ctx.kinds = kinds_of(inputs)
        return result

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        tape, needs = ctx.tape, ctx.needs_input_grad[2:]
        note_backward_pass()
        if ctx.saves_untracked and torch.is_grad_enabled():
            refuse_second_gradient(tape.op.operation, " in place" if tape.writes else "")
        pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        kept = [number if tensor is None else tensor for tensor, number in pairs]
        return None, None, *tape.gradients(ctx.kinds, needs, ctx.options, kept, grads)
