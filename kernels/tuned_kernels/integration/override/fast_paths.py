"""Straight-line functions that spare a routed call most of its Python.

In a model the host's caches are cold, and each layer of Python costs several times what it does in
a loop. Both functions here take the `args` and `kwargs` that the dispatcher passes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.planning.call import Call, planner
from tuned_kernels.runtime.planning.guards import Guarded, add_flag_guards, add_tensor_guard
from tuned_kernels.runtime.planning.introspection import run_watched
from tuned_kernels.runtime.planning.plan import Plan

FastPath = Callable[[Sequence[Any], Mapping[str, Any]], Any]


def guard_for(args: Sequence[Any], kwargs: Mapping[str, Any]) -> FastPath:
    """Says whether one decision does for this call and another. A float's value does not count."""
    function = _guarded(args, kwargs)
    function.add("return True")
    return function.build()


def _guarded(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    function = Function("args, kwargs")
    if kwargs:
        function.add("if kwargs.keys() != {names}: return None", names=set(kwargs))
    else:
        function.add("if kwargs: return None")
    for name, value in _parts(function, args, kwargs):
        if isinstance(value, Tensor):
            add_tensor_guard(function, Guarded(name, value, "address"))
            continue
        function.add(f"if type({name}) is not {{kind}}: return None", kind=type(value))
        if _is_opened(value):
            function.add(f"if len({name}) != {len(value)}: return None")
        elif not isinstance(value, float | complex | None):
            function.add(f"if {name} != {{value}}: return None", value=value)
    return function


def may_have_fast_path(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether an op's operands are the very tensors of the arguments, and it writes to none."""
    values = [value for _, value in _parts(Function(), args, kwargs)]
    given = [each for each in values if isinstance(each, Tensor)]
    operands = {id(each) for each in call.operands if isinstance(each, Tensor)}
    return (
        call.out is None
        and sorted(map(id, given)) == sorted(operands)
        and all(each.ndim for each in given)  # An operation may read a 0-d one as a number.
        and not any(isinstance(each, complex) for each in values)
    )


def run_and_learn(
    run: Callable[[], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, FastPath | None]:
    """The result of `run`, and if all that it did was to run one plan, a fast path to that plan.

    The fast path returns None for a call that may need another plan: it is not like
    this one, or its floats differ, or PyTorch's flags do.
    """
    result, steps = run_watched(run)
    if len(steps) == 1:
        call, plan, made = steps[0]
        results = [result] if isinstance(result, Tensor) else result
        is_untouched = [*map(id, results)] == [*map(id, steps[0].untouched)]
        is_untouched &= isinstance(result, Tensor) == isinstance(made, Tensor)
        if is_untouched and may_have_fast_path(call, args, kwargs):
            return result, _fast_path(call, plan, args, kwargs)
    return result, None


def _fast_path(call: Call, plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any]) -> FastPath:
    function, names = _guarded(args, kwargs), {}
    add_flag_guards(function, call.op.options)
    for read in (torch.get_default_dtype, planner.get):
        function.add("if {read}() != {value}: return None", read=read, value=read())
    for name, value in _parts(function, args, kwargs):
        if isinstance(value, Tensor):
            names[id(value)] = name
        elif isinstance(value, float):  # As text, -0.0 is not 0.0, and a NaN is itself.
            function.add(f"if {name}.hex() != {{text}}: return None", text=value.hex())
    operands = "".join(
        f"{names.get(id(each)) or function.constant(each)}, " for each in call.operands
    )
    function.add(f"operands, options, out = ({operands}), {{options}}, None", options=call.options)
    return plan.appended_to(function)


def _parts(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Each argument as an expression of `function`'s, with its value. A list precedes its items."""

    def opened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        yield name, value
        for number, each in enumerate(value if _is_opened(value) else ()):
            yield from opened(f"{name}[{number}]", each)

    yield from opened("args", args)
    for keyword, value in kwargs.items():
        yield from opened(f"kwargs[{function.constant(keyword)}]", value)


def _is_opened(value: Any) -> bool:
    """A list of sizes is compared whole."""
    return type(value) is tuple or (type(value) is list and any(type(n) is not int for n in value))
