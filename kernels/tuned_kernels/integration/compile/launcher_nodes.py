"""A tunable launcher in a graph: one node, which calls it as eager code would.

So dispatch sees the real tensors, whatever sizes the graph was traced with, and the launcher may
use anything, as no tracer reads it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.compile.call_encoding import Form, put_together, taken_apart
from tuned_kernels.integration.compile.launcher_results import outcome_of, tensors_of
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.planning.introspection import is_tracing
from tuned_kernels.tuning.registry import TUNABLES

_CALL = "str text, Tensor[] tensors, SymInt[] sizes"
_TAGS = (torch.Tag.needs_exact_strides,)
_library = torch.library.Library("tuned_kernels", "FRAGMENT")
_library.define(f"launch({_CALL}) -> Tensor[]", tags=_TAGS)
_library.define(f"launch_into({_CALL}, Tensor(a!)[] written) -> ()", tags=_TAGS)
_library.define(f"launch_backward({_CALL}, Tensor[] grads) -> Tensor[]", tags=_TAGS)
_nodes = torch.ops.tuned_kernels


class _Node(NamedTuple):
    """A graph holds it as JSON. With the `fingerprint`, an edit also retires cached graphs.

    `results` has the place, dtype and order in memory of each new tensor among those returned.
    `written` and `differentiated` are places among the call's tensors.
    """

    name: str
    fingerprint: str
    form: str
    results: list[tuple[int, str, list[int]]]
    written: list[int]
    differentiated: list[int]
    has_grad_mode: bool
    autocast: tuple[str, str] | None

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        if self.name not in TUNABLES:
            raise RuntimeError(
                f"the graph calls the tunable {self.name}, which is not defined here"
            )
        args, kwargs = put_together(self.form, tensors, sizes)
        device, dtype = self.autocast or (None, "")
        with (
            torch.set_grad_enabled(self.has_grad_mode),
            torch.autocast(device, getattr(torch, dtype)) if device else nullcontext(),
        ):
            returned = tensors_of(TUNABLES[self.name].eagerly(args, kwargs))
        found = [(str(x.dtype), x.ndim) for x in returned]
        wanted = [(dtype, len(order)) for _, dtype, order in self.results]
        if [found[n] for n, _, _ in self.results if n < len(found)] != wanted:
            raise RuntimeError(
                f"{self.name} returned tensors of the dtypes and ranks {found}, and was compiled "
                f"for {wanted}. It must return what its reference does."
            )
        return [returned[place] for place, _, _ in self.results]


_parsed = lru_cache(maxsize=1024)(lambda text: _Node(*json.loads(text)))


def trace_launcher(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any] | None:
    """A tracing layer. The result is in a tuple, as it may be None."""
    if (launcher := TUNABLES.get(name)) is None:
        return None
    if not is_tracing():
        return (launcher.eagerly(tuple(args), kwargs),)
    form = taken_apart(launcher.name, (args, kwargs))
    inputs, result, written = outcome_of(launcher, form)
    tensors = {id(twin): each for twin, each in zip(inputs, form.tensors, strict=True)}
    new = {n: each for n, each in enumerate(tensors_of(result)) if id(each) not in tensors}
    has_grad_mode, device = torch.is_grad_enabled(), form.tensors[0].device.type
    differentiated = [n for n, x in enumerate(form.tensors) if has_grad_mode and x.requires_grad]
    if differentiated and written:
        raise NotImplementedError(
            f"{launcher.name} writes to its arguments, so a compiled graph cannot differentiate "
            "it. Call it under torch.no_grad()."
        )
    dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    autocast = (device, dtype) if torch.is_autocast_enabled(device) else None
    results = [(place, str(each.dtype), _order(each)) for place, each in new.items()]
    how = results, written, differentiated, has_grad_mode, autocast
    node = json.dumps(_Node(name, launcher.fingerprint, form.text, *how))
    tensors |= zip(map(id, new.values()), _add_node(node, form), strict=True)
    return (compat.tree_map_only(Tensor, lambda each: tensors[id(each)], result),)


def _add_node(text: str, form: Form) -> Sequence[Tensor]:
    node = _parsed(text)
    if node.written and not node.results:
        read = [each for n, each in enumerate(form.tensors) if n not in node.written]
        _nodes.launch_into(text, read, form.sizes, [form.tensors[n] for n in node.written])
        return ()
    if node.differentiated:
        return _Differentiable.apply(text, form.sizes, *form.tensors)  # type: ignore[no-untyped-call]
    # Functionalisation takes no node that both writes and returns a list, so this one has copies.
    made = _nodes.launch(text, form.tensors, form.sizes)
    for place, copy in zip(node.written, made[len(node.results) :], strict=True):
        form.tensors[place].copy_(copy)
    return made[: len(node.results)]


class _Differentiable(torch.autograd.Function):
    """What the launcher saves for its backward pass cannot be in a graph, so it is run again."""

    @staticmethod
    def forward(ctx: Any, text: str, sizes: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.text, ctx.sizes = text, sizes
        ctx.save_for_backward(*tensors)
        return tuple(_nodes.launch(text, tensors, sizes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = _nodes.launch_backward(ctx.text, ctx.saved_tensors, ctx.sizes, grads)
        by_place = dict(zip(_parsed(ctx.text).differentiated, found, strict=True))
        return None, None, *map(by_place.get, range(len(ctx.saved_tensors)))


def _launch(text: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    node = _parsed(text)
    own = [x.detach().clone() if n in node.written else x.detach() for n, x in enumerate(tensors)]
    results = node.run(own, sizes)
    if any(each.requires_grad for each in results):
        raise RuntimeError(
            f"{node.name} uses a tensor that requires grad and is not among its arguments, so a "
            "compiled graph would lose its gradient. Pass it as an argument."
        )
    laid_out = map(_in_order, results, (order for _, _, order in node.results))
    return _unshared([*laid_out, *(own[n].contiguous() for n in node.written)], tensors)


def _launch_into(text: str, read: Sequence[Tensor], sizes: Any, written: Sequence[Tensor]) -> None:
    node, tensors = _parsed(text), list(read)
    for place, each in zip(node.written, written, strict=True):
        tensors.insert(place, each)
    node.run(tensors, sizes)


def _launch_backward(text: str, tensors: Any, sizes: Any, grads: Sequence[Tensor]) -> list[Tensor]:
    node = _parsed(text)
    own = [x.detach().requires_grad_(n in node.differentiated) for n, x in enumerate(tensors)]
    pairs = [
        each for each in zip(node.run(own, sizes), grads, strict=True) if each[0].requires_grad
    ]
    if not pairs:
        raise RuntimeError(
            f"{node.name} has no backward pass. Give it one with torch.autograd.Function, or "
            "detach its arguments."
        )
    results, incoming = zip(*pairs, strict=True)
    leaves = [own[n] for n in node.differentiated]
    found = torch.autograd.grad(results, leaves, incoming, materialize_grads=True)
    return _unshared([each.detach().contiguous() for each in found], [*tensors, *grads])


def _fake_launch(text: str, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    node = _parsed(text)
    form = Form(node.form, list(tensors), list(sizes))
    returned = tensors_of(outcome_of(TUNABLES[node.name], form).result)
    results = [
        _in_order(returned[n].new_empty(returned[n].shape, dtype=dtypes.parse(dtype)), order)
        for n, dtype, order in node.results
    ]
    return [*results, *(tensors[n].new_empty(tensors[n].shape) for n in node.written)]


def _fake_backward(text: str, tensors: Sequence[Tensor], sizes: Any, grads: Any) -> list[Tensor]:
    return [tensors[n].new_empty(tensors[n].shape) for n in _parsed(text).differentiated]


def _order(tensor: Tensor) -> list[int]:
    """Its dimensions, the outermost first."""
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    dense = tensor.resolve_conj().resolve_neg().permute(order).contiguous()
    return dense.permute(sorted(range(len(order)), key=order.__getitem__))


def _unshared(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """A graph takes each result for new, aligned memory, and may write over it."""
    taken, found = {each.untyped_storage().data_ptr() for each in inputs}, []
    for each in results:
        address = each.untyped_storage().data_ptr()
        found.append(each.clone() if address in taken or each.storage_offset() else each)
        taken.add(address)
    return found


def _keeping_autograd(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Below its own key, autograd would record nothing of what the launcher does."""

    def at_autograd(*call: Any) -> Any:
        if not is_tracing():
            return kernel(*call)
        with compat.AutoDispatchBelowAutograd():
            return getattr(_nodes, name)(*call)

    return at_autograd


def _register(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, _keeping_autograd(name, kernel), "Autograd")
    torch.library.register_fake(f"tuned_kernels::{name}", fake, lib=_library)


_register("launch", _launch, _fake_launch)
_register("launch_into", _launch_into, lambda *call: None)
_register("launch_backward", _launch_backward, _fake_backward)
