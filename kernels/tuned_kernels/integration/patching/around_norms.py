"""Norms and linear layers with the residual or activation after them, and sums before a norm."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import rows
from tuned_kernels.integration.patching import activations, linears, norms
from tuned_kernels.integration.patching.activations import Unary
from tuned_kernels.integration.patching.functions import Source, redecorated
from tuned_kernels.integration.patching.linears import LINEAR, LINEAR_ACT
from tuned_kernels.integration.patching.norms import ADD_NORM, NormSwap
from tuned_kernels.integration.patching.outside import Untraceable
from tuned_kernels.integration.patching.pending import (
    ACTIVATIONS,
    BATCH_NORM,
    IDENTITY,
    NORMS,
    DeferringSwap,
    KnownActivation,
    Steps,
)
from tuned_kernels.integration.patching.probing import Probe, resembles
from tuned_kernels.integration.patching.rewriting import (
    ACTIVATION,
    MODULE,
    ROW_NORM,
    STEPS,
    Fusion,
    Rewritten,
    Role,
    Rules,
    Tail,
    rewritten,
)
from tuned_kernels.integration.patching.swaps import ResultDtypes, Swap, original_class, own_forward
from tuned_kernels.integration.patching.tracing import trace, with_tensors

NORM_ACT, RESIDUAL = "norm_act", "residual"


class RewrittenSwap(DeferringSwap):
    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def deferred(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(module, *args, **kwargs)


class SequenceSwap(DeferringSwap):
    """`linears` are the places of the linear layers that an activation follows."""

    def __init__(self, steps: Steps, linears: Collection[int]) -> None:
        self._steps, self._linears = steps, linears

    def deferred(self, module: Any, /, input: Any) -> Any:
        steps = self._steps
        for place, child in enumerate(module):
            if place in self._linears:
                input = steps.projected(child, steps.settled(input))
            else:
                input = steps.through(child, input)
        return input


class ForwardRewriter:
    """For one call of `patch`. `swaps` has those of each module's children by then."""

    def __init__(
        self, probe: Probe, swaps: Mapping[nn.Module, Swap], exclude: Collection[str]
    ) -> None:
        self._probe, self._swaps, self._exclude = probe, swaps, exclude
        self._steps = Steps(probe.device, linears.of_model(probe))

    def recognise(self, module: nn.Module) -> DeferringSwap | None:
        forward = own_forward(module)
        if not isinstance(inner := inspect.unwrap(forward), FunctionType):
            return None
        is_sequence, names = forward is nn.Sequential.forward, inner.__code__.co_names
        every = module.named_modules(remove_duplicate=False)
        children = {n: x for n, x in every if n and "." not in n and (is_sequence or n in names)}
        has_norms = any(map(self._norm_role, children, children.values()))
        has_norms = has_norms or bool({*NORMS.values()} & {*names})
        if not (has_norms or any(map(linears.is_linear, children.values()))):
            return None
        roles = {name: self._role(name, child) for name, child in children.items()}
        swap: DeferringSwap
        if is_sequence:
            found, places = _in_sequence(list(roles.values()))
            swap = SequenceSwap(self._steps, places)
        else:
            held = ((name, self._function_role(vars(module).get(name))) for name in names)
            roles |= {name: role for name, role in held if role and role.activation}
            may_activate = any(x.activation for x in roles.values()) or {*linears.ACTIVATIONS} & {
                *names
            }
            if not (has_norms or may_activate):
                return None
            buffers = dict(module.named_buffers(remove_duplicate=False))
            may_reorder = len(buffers) == len({*buffers.values()})
            statistics = frozenset(name.rpartition(".")[2] for name in buffers)
            how = forward, tuple(roles.items()), may_reorder, statistics
            if not (made := self._probe.once(how, partial(self._rewritten, *how))):
                return None
            found, swap = made[0], RewrittenSwap(made[1])
        swap.kinds, swap.tails = self._confirmed(found, children), found.tails
        return swap if swap.kinds or swap.tails else None

    def _rewritten(
        self,
        forward: Any,
        roles: Sequence[tuple[str, Role]],
        may_reorder: bool,
        buffers: Collection[str],
    ) -> tuple[Rewritten, Callable[..., Any]] | None:
        inner = inspect.unwrap(forward)
        code, source = inner.__code__, self._probe.once((Source, inner), partial(Source, inner))
        by_name, variables = dict(roles), {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

        def resolved(node: ast.expr) -> object:
            if isinstance(node, ast.Name) and node.id not in variables:
                return inner.__globals__.get(node.id)
            if isinstance(node, ast.Attribute) and isinstance(
                home := resolved(node.value), ModuleType
            ):
                return vars(home).get(node.attr)
            return None

        def role_of(node: ast.expr) -> Role | None:
            match node:
                case ast.Attribute(ast.Name(owner), name) if owner in code.co_varnames[:1]:
                    return by_name.get(name)
            return self._function_role(resolved(node))

        adds_residuals = RESIDUAL not in self._exclude
        may_return = inner is forward  # A decorator would see a pending result.
        rules = Rules(role_of, code.co_cellvars, buffers, adds_residuals, may_return, may_reorder)
        found = source.definition and rewritten(source.definition, rules)
        if not found or not (found.norms or found.fusions or found.tails):
            return None
        changed = redecorated(forward, source.with_body(found.body, STEPS, self._steps))
        return (found, changed) if changed else None

    def _function_role(self, function: object) -> Role | None:
        for known, name in (NORMS | ACTIVATIONS).items():
            if known is function and name not in self._exclude:
                return Role(name) if known in NORMS else self._activation_role(name, None)
        return None

    def _activation_role(self, activation: str, child: str | None) -> Role | None:
        follows = {*NORMS.values()} if NORM_ACT not in self._exclude else set()
        if activation in linears.ACTIVATIONS and LINEAR_ACT not in self._exclude:
            follows.add(LINEAR)
        role = Role(ACTIVATION, child, activation=activation, follows=frozenset(follows))
        return role if follows else None

    def _norm_role(self, name: str, child: nn.Module) -> Role | None:
        swap = self._swaps.get(child)
        if isinstance(swap, NormSwap) and ADD_NORM not in self._exclude:
            return Role(ROW_NORM, name)
        if isinstance(swap, DeferringSwap) and swap.tails:
            return Role(MODULE, name, swap.tails)
        return None

    def _role(self, name: str, child: nn.Module) -> Role:
        if role := self._norm_role(name, child):
            return role
        if linears.is_linear(child):
            return Role(LINEAR, name)
        found = self._activation_of(child)
        if found == IDENTITY:
            return Role(IDENTITY, name)
        return (self._activation_role(found, name) if found else None) or Role(MODULE, name)

    def _activation_of(self, child: nn.Module) -> str | None:
        if next(child.children(), None) is not None or next(child.parameters(), None) is not None:
            return None
        with suppress(Untraceable):
            if activations.is_pointwise(traced := trace(child)):
                key, own = activations.key_of(child, traced), _out_of_place(child)
                name = self._probe.once(
                    (NORM_ACT, key), partial(self._identified, own, traced.steps)
                )
                known = self._steps.known.setdefault(original_class(child), [])
                if name and traced.settings not in [each.settings for each in known]:
                    known.append(KnownActivation(name, traced.settings, ResultDtypes()))
                return name
        return None

    def _identified(self, own: Unary, steps: Sequence[str]) -> str | None:
        calls = list(activations.sample_calls(self._probe, 1))
        if not steps:
            return IDENTITY if resembles(Tensor.clone, own, calls) else None
        names = dict.fromkeys(ACTIVATIONS.values())
        return next((name for name in names if resembles(getattr(F, name), own, calls)), None)

    def _confirmed(self, found: Rewritten, children: Mapping[str, nn.Module]) -> tuple[str, ...]:
        """The kinds of swap that it makes. Raises `LeftAlone`."""
        kinds = list(dict.fromkeys(found.norms))
        for kind in kinds:
            self._confirm(kind, (kind, False), None, None)
        for role, tails in found.fusions:
            child = children.get(role.child or "") if role else None
            if child is not None and isinstance(swap := self._swaps.get(child), NormSwap):
                norms.confirm_sum(child, swap.norm, self._probe)
                kinds.append(ADD_NORM)
                continue
            is_linear = role and all(kind == LINEAR for kind, _ in tails)
            kinds.append(LINEAR_ACT if is_linear else NORM_ACT if role else RESIDUAL)
            for tail in sorted(tails):  # Their order decides the values that each is checked on.
                self._confirm(kinds[-1], tail, role and role.activation, child)
        return tuple(kinds)

    def _confirm(self, kind: str, tail: Tail, name: str | None, child: nn.Module | None) -> None:
        own, key = getattr(F, name) if name else Tensor.clone, None
        if child is not None:
            own, key = _out_of_place(child), activations.key_of(child, trace(child))
        check = partial(_confirm, self._probe, kind, tail, name, own)
        if tail[0] == LINEAR:
            check = partial(linears.confirm, self._probe, name, own)
        self._probe.once((tail, name, key), check)


def _out_of_place(activation: nn.Module) -> Unary:
    own = with_tensors(activation, {})
    return lambda x: own(x.clone())


def _in_sequence(roles: Sequence[Role]) -> tuple[Rewritten, set[int]]:
    """With the places of the linear layers that are fused."""
    fusions, tails, places = [], frozenset[Tail](), set()
    for place, role in enumerate(roles):
        if tails and {kind for kind, _ in tails} <= role.follows:
            fusions.append(Fusion(role, tails))
        elif place and roles[place - 1].kind == LINEAR and LINEAR in role.follows:
            fusions.append(Fusion(role, frozenset({(LINEAR, True)})))
            places.add(place - 1)
        tails = tails if role.kind == IDENTITY else role.tails
    return Rewritten([], [], fusions, tails), places


def _confirm(probe: Probe, kind: str, tail: Tail, name: str | None, activation: Unary) -> None:
    """Holds the fused op to the steps that it replaces, with the statistics that they leave."""
    norm, has_residual = tail

    def run(is_ours: bool, training: bool, x: Tensor, *others: Tensor) -> Any:
        weight, bias, residual = (*others, None)[:3]
        running = [torch.linspace(0.5, end, x.shape[1]).to(x) for end in (-1, 2)]
        args: Any = (*running, weight, bias, training) if norm == BATCH_NORM else (2, weight, bias)
        if is_ours:
            y = getattr(rows, f"{norm}_act")(x, *args, residual=residual, activation=name)
        else:
            y = getattr(F, norm)(x, *args)
            y = activation(y if residual is None else y + residual)
        return y, *(each * others[0] for each in running)

    for training in (True, False) if norm == BATCH_NORM else (True,):
        call = [2 * probe.randn(3, 4, 2, 4) + 1, probe.randn(4), probe.randn(4)]
        call += [probe.randn(3, 4, 2, 4)] if has_residual else []
        probe.confirm(kind, partial(run, True, training), partial(run, False, training), [call])
