"""Recording a call for autograd, and running its rules in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.elementwise import cast
from tuned_kernels.gradients.steps import Saved, Step, backward_of
from tuned_kernels.gradients.tensors import fitted, is_empty, refuse_second_gradient, zero
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.observing import restated
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Out
from tuned_kernels.runtime.public import never_compiled

# Their `out` is no operand, and is overwritten.
_OVERWRITING = ("copy_", "fill_")


class _Tape(NamedTuple):
    """If a call `writes`, its first input is the tensor written. `first` is that of an operand.

    The steps read the operands in the slots `reads`, and the `results` of those numbers.
    """

    op: Op[Any]
    steps: Sequence[Step]
    forward: Callable[..., tuple[Any, ...]] | None
    writes: bool
    first: int
    reads: frozenset[int]
    results: frozenset[int]
    has_conditions: bool

    @classmethod
    def of(cls, op: Op[Any], steps: list[Step], forward: Any, writes: bool) -> _Tape:
        reads = frozenset().union(*[step.reads for step in steps])
        results = frozenset().union(*[step.results for step in steps])
        first, has_conditions = int(op.name in _OVERWRITING), any(x.only_for for x in steps)
        return cls(op, steps, forward, writes, first, reads, results, has_conditions)


def differentiate(
    op: Op[Any], operands: tuple[Any, ...], options: tuple[Any, ...], out: Out
) -> Any:
    """A dispatch layer. What it passes on, planning refuses: nothing is detached in silence."""
    if not (torch.is_grad_enabled() and compat.any_requires_grad(*operands, out)):
        return None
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
        tape = _Tape.of(op, steps, tape.forward, tape.writes)
    if out is not None:
        _check_target(op, out, is_allowed=bool(tape.first) or out is operands[0])
    inputs = (out, *operands) if tape.first else operands
    return _Recorded.apply(tape, options, *inputs)  # type: ignore[no-untyped-call]


@lru_cache(maxsize=4096)
def _tape(
    op: Op[Any], options: tuple[Any, ...], count: int, needed: tuple[int, ...], writes: bool
) -> _Tape | None:
    """None unless each needed gradient has a rule."""
    makers, forward = backward_of(op)
    steps = [step for make in makers for step in make(op, options, count, needed)]
    covered = {slot for step in steps for slot in step.slots}
    return _Tape.of(op, steps, forward, writes) if makers and covered.issuperset(needed) else None


def _check_target(op: Op[Any], out: Any, *, is_allowed: bool) -> None:
    if not is_allowed:
        raise RuntimeError(
            f"{op.operation}: out cannot be given when a tensor requires grad, unless it is the "
            "first argument. Leave it out, or use torch.no_grad()."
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
    def forward(ctx: Any, tape: _Tape, options: tuple[Any, ...], *inputs: Any) -> Any:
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
        ctx.kinds = [
            (each.shape, each.dtype, each.device) if isinstance(each, Tensor) else ((), None, None)
            for each in inputs
        ]
        return result

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        tape, kinds, needs = ctx.tape, ctx.kinds, ctx.needs_input_grad[2:]
        if ctx.saves_untracked and torch.is_grad_enabled():
            refuse_second_gradient(tape.op.operation, " in place" if tape.writes else "")
        found: list[Tensor | None] = [None] * len(kinds)
        if [each for each in grads if each is not None and not is_empty(each.shape)]:
            pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            kept = [number if tensor is None else tensor for tensor, number in pairs]
            shapes = [shape for shape, _, _ in kinds[tape.first :]]
            saved = Saved(kept[: len(shapes)], shapes, ctx.options, kept[len(shapes) :], grads)
            # Autocast has had its say, in the dtypes that were saved.
            with compat.DisableAutocast():
                for step in tape.steps:
                    places = [tape.first + slot for slot in step.slots]
                    if not [at for at in places if needs[at] and not is_empty(kinds[at][0])]:
                        continue
                    for place, grad in zip(places, step.run(saved), strict=False):
                        if needs[place] and grad is not None:
                            found[place] = fitted(grad, *kinds[place])
        # Where a view was written, autograd would take None for the gradient of its whole base.
        return (
            None,
            None,
            *[
                zero(*kind) if is_needed and grad is None else grad
                for grad, kind, is_needed in zip(found, kinds, needs, strict=True)
            ],
        )
