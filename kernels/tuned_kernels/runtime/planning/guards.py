"""The test that a cached plan applies to a call. It covers all that the plan was made from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import flags
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.operands import WIDEST_ACCESS, Out


class Guarded(NamedTuple):
    """A variable, the tensor that it must be like, and the variable that gets its address."""

    name: str
    like: torch.Tensor
    address: str


def unpack_operands(function: Function, count: int) -> str:
    """Gives each operand a name, or returns None for another number of them. Lists the names."""
    names = "".join(f"operand{slot}, " for slot in range(count))
    function.add(f"if len(operands) != {count}: return None")
    function.add(f"({names}) = operands")
    return names


def add_guards(
    function: Function,
    operands: tuple[Any, ...],
    options: tuple[Any, ...],
    out: Out,
    *,
    records: bool = False,
) -> None:
    """Makes `function` return None for any call that needs another plan than this one does.

    Each tensor's address is left in its slot. A function that `records` the call for autograd
    takes only one that needs a gradient, and any other function takes none that does.
    """
    if out is None:
        function.add("if out is not None: return None")
    elif isinstance(out, tuple | list):
        function.add(
            f"if type(out) is not {{kind}} or len(out) != {len(out)}: return None",
            kind=type(out),
        )
    # It is the dtype of a Python float, and of a float function of integers.
    function.add(
        "if {default_dtype}() is not {dtype}: return None",
        default_dtype=torch.get_default_dtype,
        dtype=torch.get_default_dtype(),
    )
    function.add(f"if len(options) != {len(options)}: return None")
    for number, option in enumerate(options):
        given = f"options[{number}]"
        differs = f"{given} != {{value}}" if option == option else f"{given} == {given}"  # NaN.
        function.add(
            f"if type({given}) is not {{kind}} or {differs}: return None",
            kind=type(option),
            value=option,
        )
    tensors = []
    for slot, (name, value) in enumerate(_variables(operands, out)):
        if isinstance(value, torch.Tensor):
            tensors.append(Guarded(name, value, f"slot{slot}"))
        else:
            function.add(f"if type({name}) is not {{kind}}: return None", kind=type(value))
    if not tensors:
        # A tensor's guard would notice a tracer.
        modes = compat.len_dispatch_stack
        function.add("if {modes}() != {count}: return None", modes=modes, count=modes())
    elif len({id(each.like) for each in tensors}) == len(tensors):
        add_tensor_guard(function, *tensors)
    else:
        for each in tensors:
            add_tensor_guard(function, each)
    if any(each.like.requires_grad for each in tensors):
        function.add(f"if {{mode}}() is not {records}: return None", mode=torch.is_grad_enabled)


def add_flag_guards(function: Function, options: Sequence[str]) -> None:
    """An operation reads these settings of PyTorch's, and a fast path skips the operation."""
    for read in (flags.BY_OPTION[name] for name in options if name in flags.BY_OPTION):
        function.add("if {read}() != {value}: return None", read=read, value=read())


def _variables(operands: tuple[Any, ...], out: Out) -> list[tuple[str, Any]]:
    """The operands and any `out`, by slot, each with its name in a plan's function."""
    named = [(f"operand{slot}", operand) for slot, operand in enumerate(operands)]
    if isinstance(out, tuple | list):
        return [*named, *((f"out[{number}]", each) for number, each in enumerate(out))]
    return named if out is None else [*named, ("out", out)]


def add_tensor_guard(function: Function, *tensors: Guarded) -> None:
    """Makes `function` return None unless it has such tensors, and none of them twice."""
    names, likes, _ = zip(*tensors, strict=True)
    # torch.compile's own guard. One call compares class, dtype, device, shape, strides,
    # requires_grad and the dispatch keys, which hold the layout.
    guard = compat.TensorGuards(*likes, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    function.add(f"if not {{matches}}({', '.join(names)}): return None", matches=guard.check)
    for name, like, address in tensors:
        if _may_hide_flags(like):
            for flag in ("is_neg", "is_conj")[: 1 + like.is_complex()]:
                function.add(f"if {name}.{flag}() is not {getattr(like, flag)()}: return None")
        function.add(f"{address} = {name}.data_ptr()")
        if like.numel():
            function.add(
                f"if {address} % {WIDEST_ACCESS} != {{phase}} or not {address}: return None",
                phase=like.data_ptr() % WIDEST_ACCESS,
            )


def _may_hide_flags(like: torch.Tensor) -> bool:
    """Whether a guard made now could pass under a dispatch mode, which hides the lazy flags' keys.

    The mode hides autograd's key too, so a guard that expects that one cannot.
    """
    return like.is_inference() or compat.is_key_excluded(compat.DispatchKey.AutogradFunctionality)
