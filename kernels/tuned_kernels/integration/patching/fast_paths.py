"""Straight-line functions that take a swap from its tensors to its launches.

In a model the host's caches are cold, and a swap's tests and an op's Python then cost more than
the launch does. What they decide depends only on what one guard can compare, so it is decided once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels._torch_compat import tree_leaves
from tuned_kernels.gradients.fast_paths import is_due, is_watched, is_whole, recorder
from tuned_kernels.integration.patching.outside import PLAIN
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.observing import observers
from tuned_kernels.runtime.op import MAX_SHAPES, OPS, Repeats
from tuned_kernels.runtime.planning.call import planner
from tuned_kernels.runtime.planning.guards import add_flag_guards, add_guards, unpack_operands
from tuned_kernels.runtime.planning.introspection import Ran, run_watched
from tuned_kernels.runtime.planning.plan import PlanFunction


class FastPaths:
    """Stands for `run(context, operands, options)`, which gives a tensor, a tuple of them or None.

    Which ops `run` calls may depend on the operands' metadata, the options and PyTorch's modes,
    but on no value and not on the context. It may do nothing else but compute its result. All the
    layers that are alike share one of these.
    """

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        self._run = run
        self._repeats: dict[torch.Size, Repeats] = {}

    def __call__(
        self, context: Any, operands: tuple[Any, ...], options: tuple[Any, ...] = ()
    ) -> Any:
        x = operands[0]
        if type(x) is not Tensor or x.is_nested or observers or planner.get():
            return self._run(context, operands, options)
        repeats = self._repeats.get(x.shape) or self._first_seen(x.shape)
        for path in repeats.paths:
            if (result := path(operands, options, None)) is not None:
                return result
        if is_watched() or not is_due(repeats):
            return self._run(context, operands, options)
        result, steps = run_watched(partial(self._run, context, operands, options))
        if result is not None and (found := _path(operands, options, steps, result)):
            for step in steps:
                OPS[step.call.op.name].keep(id(repeats), repeats)
            repeats.paths.append(found)
        return result

    def _first_seen(self, shape: torch.Size) -> Repeats:
        if len(self._repeats) >= MAX_SHAPES:
            self._repeats.clear()
        return self._repeats.setdefault(shape, Repeats())


def _path(
    operands: tuple[Any, ...], options: tuple[Any, ...], steps: Sequence[Ran], result: Any
) -> PlanFunction | None:
    """None unless the steps read only the operands and one another's results, and gave `result`."""
    given = {f"operand{n}": x for n, x in enumerate(operands) if isinstance(x, Tensor)}
    if len({each.data_ptr() for each in given.values()}) < len(given):
        return None  # An alias would be taken for its twin.
    if not all(isinstance(each, PLAIN) for each in options):
        return None
    function = Function()
    unpack_operands(function, len(operands))
    add_guards(function, operands, options, None, records=torch.is_grad_enabled())
    if torch.is_autocast_enabled(device := operands[0].device.type):
        read = partial(torch.get_autocast_dtype, device)
        function.add("if {read}() is not {dtype}: return None", read=read, dtype=read())
    for step in steps:  # No guard may fail once a step has run, as it may update statistics.
        add_flag_guards(function, step.call.op.options)
    names = {id(each): name for name, each in given.items()}
    for number, step in enumerate(steps):
        if not (call := _call(function, step, names, given)):
            return None
        function.add(f"made{number} = {call}")
        for place, each in enumerate(step.untouched):
            names[id(each)] = f"made{number}" + (f"[{place}]" if step.call.problem.others else "")
            given[names[id(each)]] = each
    if not steps or any(id(each) not in names for each in tree_leaves(result)):
        return None
    comma = "," if isinstance(result, tuple) else ""
    function.add("return " + "".join(names[id(x)] + comma for x in tree_leaves(result)))
    return function.build()


def _call(
    function: Function, step: Ran, names: dict[int, str], given: dict[str, Tensor]
) -> str | None:
    """An expression that repeats the step."""
    call, plan, made = step
    nodes, operands = [x.grad_fn for x in tree_leaves(made) if x.grad_fn], ""
    for each in call.operands:
        name = names.get(id(each)) if isinstance(each, Tensor) else function.constant(each)
        if not name and (name := _base_of(each, given)) and nodes:  # A plan needs only its address.
            view = f"{name}.as_strided({(*each.shape,)}, {each.stride()})"
            name = names[id(each)] = f"view{len(names)}"
            function.add(f"{name} = {view}")
        if not name:
            return None
        operands += f"{name}, "
    if call.out is not None or not is_whole(call, plan):
        return None
    if not nodes:
        options = function.constant(call.options)
        return f"{function.constant(plan.run)}(({operands}), {options}, None)"
    tape = getattr(nodes[0], "tape", None)
    record = tape and tape.op is call.op and recorder(tape, call, plan)
    return f"{function.constant(record)}({operands})" if record else None


def _base_of(view: Tensor, given: dict[str, Tensor]) -> str | None:
    """The given or made tensor that starts where it does, if that needs no gradient."""
    for name, each in given.items():
        is_alias = (each.data_ptr(), each.dtype) == (view.data_ptr(), view.dtype)
        if is_alias and each.numel() and not (each.requires_grad and torch.is_grad_enabled()):
            return name
    return None
