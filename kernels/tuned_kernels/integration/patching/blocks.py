"""Replacing steps of a module that calls others: a gate, a norm and its sum, or a convolution.

Its other children are still called as modules, so their hooks, adapters and shards work as before.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching import activations, grouped_conv1d, norms
from tuned_kernels.integration.patching.activations import GATED_MLP, Activation
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.grouped_conv1d import GROUPED_CONV1D
from tuned_kernels.integration.patching.norms import ADD_NORM, NormSwap
from tuned_kernels.integration.patching.outside import Untraceable
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import (
    LeftAlone,
    ResultDtypes,
    Swap,
    autocast_dtype,
    original_class,
    own_forward,
    takes,
)
from tuned_kernels.integration.patching.tracing import (
    Child,
    Trace,
    trace,
    with_tensors,
)

_PRODUCTS, _SUMS = (operator.mul, torch.mul, "mul"), (operator.add, torch.add, "add")
_ACTIVATION_NAMES = ("silu", "gelu", "relu", "sigmoid")


class Replacements:
    """Puts functions of ours in the place of a trace's nodes. This changes its graph."""

    def __init__(self, traced: Trace) -> None:
        self.traced = traced
        self.functions: list[Callable[..., Tensor]] = []
        self.kinds: list[str] = []
        with traced.graph.inserting_before(next(iter(traced.graph.nodes))):
            self._given = traced.graph.placeholder("fused")

    def add(
        self, kind: str, nodes: Sequence[fx.Node], function: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        """The call gives the result of the first of `nodes`. The others only led up to that one.

        If one of them calls a child, the child is passed before `args`.
        """
        graph = self.traced.graph
        with graph.inserting_before(nodes[0]):
            called = [x.target for x in nodes if x.op == "call_module"]
            children = [graph.create_node("get_attr", each) for each in called]
            chosen = graph.call_function(operator.getitem, (self._given, len(self.functions)))
            call = graph.call_method("__call__", (chosen, *children, *args), kwargs)
        self.functions.append(function)
        self.kinds.append(kind)
        nodes[0].replace_all_uses_with(call)
        for each in nodes:
            graph.erase_node(each)


class BlockSwap(Swap):
    """`forward` is the module's own, as traced, but for the fused steps. It takes them first."""

    def __init__(self, replacements: Replacements) -> None:
        traced, self._fused = replacements.traced, replacements.functions
        self._settings, self._arity = traced.settings, traced.arity
        self.kinds = tuple(replacements.kinds)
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


def recognise(
    module: nn.Module,
    traced: Trace,
    probe: Probe,
    swaps: Mapping[nn.Module, Swap],
    exclude: Collection[str],
) -> BlockSwap | None:
    """`swaps` has those of its children."""
    fused = Replacements(traced)
    for node in list(traced.graph.nodes):
        if GATED_MLP not in exclude and (found := _gate_at(node, module, probe)):
            gate, activated, other = found
            fused.add(GATED_MLP, [node, activated], gate, activated.args[0], other)
        elif ADD_NORM not in exclude and node.op == "call_module" and _is_pair(node.args, _SUMS):
            child, (total,) = module.get_submodule(str(node.target)), node.args
            if isinstance(swap := swaps.get(child), NormSwap) and not node.kwargs:
                norms.confirm_sum(child, swap.norm, probe)
                fused.add(ADD_NORM, [node, total], _norm_of_a_sum, *total.args)
        if GROUPED_CONV1D not in exclude and (convolve := _convolution_at(node, module, probe)):
            fused.add(GROUPED_CONV1D, [node], convolve, *node.args)
    return BlockSwap(fused) if fused.functions else None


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
