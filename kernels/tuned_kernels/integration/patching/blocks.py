"""Replacing steps of a module that calls others: a gate, a norm and its sum, or a convolution.

Its other children are still called as modules, so their hooks, adapters and shards work as before.
"""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching import activations, grouped_conv1d, norms
from tuned_kernels.integration.patching.activations import GATED_MLP, Activation
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.grouped_conv1d import GROUPED_CONV1D
from tuned_kernels.integration.patching.norms import ADD_NORM, NormSwap
from tuned_kernels.integration.patching.outside import Untraceable, package_of
from tuned_kernels.integration.patching.probing import Probe, ResultDtypes
from tuned_kernels.integration.patching.swaps import (
    LeftAlone,
    Swap,
    autocast_dtype,
    original_class,
    own_forward,
    takes,
)
from tuned_kernels.integration.patching.tracing import (
    Child,
    Trace,
    required_arguments,
    trace,
    with_tensors,
)

_PRODUCTS, _SUMS = (operator.mul, torch.mul, "mul"), (operator.add, torch.add, "add")
_ACTIVATION_NAMES = ("silu", "gelu", "relu", "sigmoid")
# Parts of the names of the instructions whose effects a trace would miss.
_UNTRACED = ("JUMP", "WITH", "DEREF", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_ATTR", "IS_OP")
# These names of torch's reach beyond tensors.
_EFFECTS = ("cuda", "distributed", "profiler", "random", "manual_seed", "item", "tolist")


class BlockSwap(Swap):
    """`forward` is the module's own, as traced, but for the fused steps. It takes them first."""

    def __init__(self, traced: Trace, fused: list[Callable[..., Tensor]], kinds: list[str]) -> None:
        self._settings, self._arity, self._fused = traced.settings, traced.arity, fused
        self.kinds = tuple(kinds)
        code = traced.graph.python_code("self")
        names = dict(code.globals)
        exec(code.src, names)  # Its names are identifiers of the module's own source.
        self._forward = names["forward"]

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._arity or not self._settings.hold_for(module):
            return None
        return self._forward(module, self._fused, *args)


class _Gate:
    """`own(a) * b`. If `own` is a module, it must still be of that class, with those settings."""

    def __init__(self, activation: Activation, device: str, child: Child | None) -> None:
        self._activation, self._device, self._child = activation, device, child
        self._dtypes, self._fast = ResultDtypes(), FastPaths(self._run)

    def __call__(self, own: Any, a: Tensor, b: Tensor) -> Tensor:
        is_unchanged = self._child is None or self._child.is_like(own)
        result = self._fast(own, (a, b)) if is_unchanged else None
        return own(a) * b if result is None else result

    def _run(self, own: Any, factors: tuple[Tensor, Tensor], _: object) -> Tensor | None:
        a, b = factors
        if not (takes(self._device, a, b) and a.dtype is b.dtype and a.shape == b.shape):
            return None
        unswapped = partial(own_forward(own), own) if self._child else own
        key = autocast_dtype(self._device), a.dtype
        if self._dtypes.of(key, lambda: unswapped(a.new_ones(1))) is not a.dtype:
            return None
        with compat.DisableAutocast():
            return self._activation.as_gate(a, b)


def _norm_of_a_sum(norm: nn.Module, a: Tensor, b: Tensor) -> Tensor:
    both = norms.norm_and_sum(norm, a, b)
    return both[0] if both else norm(a + b)


def is_straight(module: nn.Module) -> bool:
    """Whether its `forward` only calls torch and its children, in one order, and writes nothing.

    A trace is then all that it does.
    """
    forward = own_forward(module)
    if not isinstance(forward, FunctionType):
        return False
    if len(required_arguments(forward)) != forward.__code__.co_argcount:
        return False
    for each in dis.get_instructions(forward):
        is_in_place = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
        if is_in_place or any(part in each.opname for part in _UNTRACED):
            return False
        if each.opname == "LOAD_GLOBAL" and not _is_torchs(forward.__globals__.get(each.argval)):
            return False
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and not _is_pure(module, each.argval):
            return False
    return True


def _is_torchs(value: Any) -> bool:
    return package_of(value) in ("torch", "math")


def _is_pure(module: nn.Module, name: str) -> bool:
    """Not a write in place, a question about torch's modes, or a function of the user's."""
    if name.endswith("_") or name.startswith(("is_", "get_", "set_")) or name in _EFFECTS:
        return False
    member = vars(module).get(name, getattr(type(module), name, None))
    is_code = callable(member) or isinstance(member, property)
    return not is_code or _is_torchs(member)


def recognise(
    module: nn.Module,
    traced: Trace,
    probe: Probe,
    swaps: Mapping[nn.Module, Swap],
    exclude: Collection[str],
) -> BlockSwap | None:
    """`swaps` has those of its children."""
    graph, kinds = traced.graph, []
    fused: list[Callable[..., Tensor]] = []
    with graph.inserting_before(next(iter(graph.nodes))):
        given = graph.placeholder("fused")

    def replace(nodes: list[fx.Node], function: Any, child: fx.Node, *operands: Any) -> None:
        with graph.inserting_before(nodes[0]):
            first = (
                [graph.create_node("get_attr", child.target)] if child.op == "call_module" else []
            )
            chosen = graph.call_function(operator.getitem, (given, len(fused)))
            call = graph.call_method("__call__", (chosen, *first, *operands))
        fused.append(function)
        nodes[0].replace_all_uses_with(call)
        for each in nodes:
            graph.erase_node(each)

    for node in list(graph.nodes):
        if GATED_MLP not in exclude and (found := _gate_at(node, module, probe)):
            gate, activated, other = found
            replace([node, activated], gate, activated, activated.args[0], other)
            kinds.append(GATED_MLP)
        elif ADD_NORM not in exclude and node.op == "call_module" and _is_pair(node.args, _SUMS):
            child, (total,) = module.get_submodule(str(node.target)), node.args
            if isinstance(swap := swaps.get(child), NormSwap) and not node.kwargs:
                norms.confirm_sum(child, swap.norm, probe)
                replace([node, total], _norm_of_a_sum, node, *total.args)
                kinds.append(ADD_NORM)
        if GROUPED_CONV1D not in exclude and (convolve := _convolution_at(node, module, probe)):
            replace([node], convolve, node, *node.args)
            kinds.append(GROUPED_CONV1D)
    return BlockSwap(traced, fused, kinds) if fused else None


def _convolution_at(node: fx.Node, module: nn.Module, probe: Probe) -> Callable[..., Any] | None:
    if node.op != "call_module" or len(node.args) != 1 or node.kwargs:
        return None
    return grouped_conv1d.recognise(module.get_submodule(str(node.target)), probe)


def _is_pair(args: Any, targets: Collection[Any]) -> bool:
    """Whether `args` is the sum or product of two values, which only the next step uses."""
    if len(args) != 1 or not isinstance(node := args[0], fx.Node):
        return False
    return _combines(node, targets) and len(node.users) == 1 and node.next in node.users


def _combines(node: fx.Node, targets: Collection[Any]) -> bool:
    is_call = node.op in ("call_function", "call_method") and node.target in targets
    return is_call and not node.kwargs and [type(each) for each in node.args] == [fx.Node] * 2


def _gate_at(node: fx.Node, module: nn.Module, probe: Probe) -> tuple[Any, fx.Node, Any] | None:
    """The gate, the step that it takes in, and the other factor."""
    if not _combines(node, _PRODUCTS):
        return None
    factors: Any = node.args
    for step, other in (factors, factors[::-1]):
        is_unary = len(step.all_input_nodes) == 1 and step.args[:1] == (*step.all_input_nodes,)
        # The activation will run later, so nothing else may be able to change its input.
        if not (is_unary and step is not other and len(step.users) == len(step.args[0].users) == 1):
            continue
        if gate := _gate_of(step, module, probe):
            return gate, step, other
    return None


def _gate_of(step: fx.Node, module: nn.Module, probe: Probe) -> Callable[..., Tensor] | None:
    name = str(getattr(step.target, "__name__", step.target))
    if step.op == "call_module" and len(step.args) == 1 and not step.kwargs:
        with suppress(Untraceable):
            if activations.is_pointwise(traced := trace(child := module.get_submodule(name))):
                own, key = with_tensors(child, {}), activations.key_of(child, traced)
                return _confirmed_gate(
                    key, own, probe, Child(original_class(child), traced.settings)
                )
    elif step.op != "call_module" and name in _ACTIVATION_NAMES:
        function = getattr(Tensor, name) if step.op == "call_method" else step.target
        own = partial(_call_with, function, step.args[1:], dict(step.kwargs))
        return partial(_confirmed_gate(repr(own.args), own, probe, None), own)
    return None


def _confirmed_gate(key: Any, own: activations.Unary, probe: Probe, child: Child | None) -> _Gate:
    if not (activation := activations.identify(key, own, probe)):
        raise LeftAlone(GATED_MLP, "its gate is not SiLU, GELU, ReLU or a sigmoid, out of place")
    activations.confirm_gate(key, activation, own, probe)
    return probe.once((_Gate, key, child), partial(_Gate, activation, probe.device, child))


def _call_with(function: Any, args: Any, kwargs: Any, x: Tensor) -> Tensor:
    return function(x, *args, **kwargs)
