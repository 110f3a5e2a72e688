"""Our ops in a graph, for torch.compile, torch.export and any other tracer.

A call becomes a node `tuned_kernels::run`, or with `out=` a `tuned_kernels::run_into`. Eager calls
never come this way, as the dispatcher would cost more than their launch.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.compile.call_encoding import put_together, taken_apart
from tuned_kernels.integration.compile.fake_shapes import outputs_of
from tuned_kernels.runtime.observing import observers
from tuned_kernels.runtime.op import OPS, Op
from tuned_kernels.runtime.operands import Out
from tuned_kernels.runtime.planning.introspection import is_tracing
from tuned_kernels.runtime.registry import DECLARED, OPERATIONS

_CALL = "str op, str form, Tensor[] tensors, SymInt[] sizes"
# Marks the name of a whole operation, in place of an op's.
_WHOLE = "kernels."

_library = torch.library.Library("tuned_kernels", "DEF")
# The strides that a node is traced with decide those of its result.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"run({_CALL}) -> Tensor[]", tags=_TAGS)
_library.define(f"run_into({_CALL}, Tensor(a!)[] outs) -> ()", tags=_TAGS)
_library.define(
    f"run_and_wait({_CALL}) -> Tensor[]",
    tags=(*_TAGS, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe),
)
_nodes = torch.ops.tuned_kernels


def trace(op: Op[Any], operands: tuple[Any, ...], options: tuple[Any, ...], out: Out) -> Any:
    """A dispatch layer."""
    if not is_tracing():
        return None
    _refuse_gradients(op.operation, (*operands, out))
    form = taken_apart(op.operation, (operands, options))
    if not form.tensors:  # Functionalisation would lose the result of a node that has no tensor.
        form.tensors.append(torch.empty(0, device=outputs_of(op, operands, options, out)[0][-1]))
    if out is None:
        return _unlisted(_nodes.run(op.name, *form))
    outs = _listed(out)
    for tensor, (shape, *_) in zip(outs, outputs_of(op, operands, options, out), strict=True):
        if tensor.shape != tuple(shape):
            raise RuntimeError(
                f"{op.operation}: out has shape {list(tensor.shape)} and the result {list(shape)}, "
                "and in a compiled graph out cannot be resized"
            )
    _nodes.run_into(op.name, *form, outs)
    return _unlisted(outs)


def trace_whole(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Makes one node of an operation that declares a `Fake`. Otherwise it returns None."""
    fake = DECLARED[name].fake if name in DECLARED else None
    if not (fake and is_tracing()) or (fake.when and not fake.when(*args, **kwargs)):
        return None
    node = _nodes.run_and_wait if fake.waits else _nodes.run

    def add_node(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("out") is not None:
            raise NotImplementedError(f"{name}: out cannot be given in a compiled graph")
        form = taken_apart(name, (args, kwargs))
        _refuse_gradients(name, form.tensors)
        return _unlisted(node(_WHOLE + name, *form))

    return fake.wrapper(add_node, *args, **kwargs) if fake.wrapper else add_node(*args, **kwargs)


def _refuse_gradients(op: str, values: Sequence[Any]) -> None:
    if torch.is_grad_enabled() and compat.any_requires_grad(*values):
        raise RuntimeError(
            f"{op}: a tensor requires grad, and this op has no backward. Detach it, or use "
            "torch.no_grad()."
        )


def _op(name: str) -> Op[Any]:
    """A saved graph may be loaded by a program that has not made the same formulas."""
    if name not in OPS:
        raise RuntimeError(
            f"the graph calls {name}, which is not defined here. If kernels.pointwise made it, "
            "make it again first, with the same formula and name."
        )
    return OPS[name]


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _unlisted(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _warn_of_recording() -> None:
    """A node is a call of an op, and a workload holds calls of public operations."""
    warnings.warn(
        "record: calls in a compiled graph are left out. Record a step without torch.compile.",
        stacklevel=1,
    )


def _run(op: str, *form: Any) -> list[Tensor]:
    if observers:
        _warn_of_recording()
    first, second = put_together(*form)
    if op.startswith(_WHOLE):
        function = OPERATIONS[op.removeprefix(_WHOLE)].__wrapped__  # type: ignore[attr-defined]
        return _listed(function(*first, **second))
    return _listed(_op(op).run(first, second))


def _run_plainly(op: str, *form: Any) -> list[Tensor]:
    """Autocast and autograd had their say when the call was traced."""
    with torch.no_grad(), compat.DisableAutocast():
        return _run(op, *form)


def _run_into(op: str, text: str, tensors: Any, sizes: Any, outs: Sequence[Tensor]) -> None:
    if observers:
        _warn_of_recording()
    operands, options = put_together(text, tensors, sizes)
    # Grad stays as it is: an exported graph may be run on tensors that require it.
    _op(op).run(operands, options, _unlisted(outs))


def _fake(op: str, *form: Any) -> list[Tensor]:
    first, second = put_together(*form)
    if op.startswith(_WHOLE):
        fake = DECLARED[op.removeprefix(_WHOLE)].fake
        assert fake
        assert fake.results
        return _listed(fake.results(*first, **second))
    return [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype, device in outputs_of(_op(op), first, second)
    ]


def _with_autograd(node: Any) -> Callable[..., list[Tensor]]:
    """An exported graph may be run on tensors that require grad."""

    def kernel(op: str, text: str, tensors: Sequence[Tensor], sizes: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and compat.any_requires_grad(*tensors):
            with compat.DisableAutocast():
                return _run(op, text, tensors, sizes)
        with compat.AutoDispatchBelowAutograd():
            return node(op, text, tensors, sizes)

    return kernel


def _register() -> None:
    for name in ("run", "run_and_wait"):
        _library.impl(name, _run_plainly, "CompositeExplicitAutograd")
        _library.impl(name, _with_autograd(getattr(_nodes, name).default), "Autograd")
        torch.library.register_fake(f"tuned_kernels::{name}", _fake, lib=_library)
    _library.impl("run_into", _run_into, "CompositeExplicitAutograd")
    torch.library.register_fake("tuned_kernels::run_into", lambda *call: None, lib=_library)


_register()
