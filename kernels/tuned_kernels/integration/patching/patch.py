"""`patch` and `unpatch`."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching import (
    activations,
    around_norms,
    blocks,
    channel_norms,
    depthwise,
    experts,
    grouped_conv1d,
    installing,
    linears,
    loss,
    norms,
    rope,
    tracing,
)
from tuned_kernels.integration.patching.meter import Meter
from tuned_kernels.integration.patching.outside import Untraceable
from tuned_kernels.integration.patching.pending import BATCH_NORM, GROUP_NORM
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import LeftAlone, Swap
from tuned_kernels.integration.patching.trials import Level
from tuned_kernels.runtime.backends.cuda import requirements
from tuned_kernels.runtime.parsing import device_type, names_among

KINDS = (
    *(norms.RMS_NORM, norms.LAYER_NORM, norms.ADD_NORM),
    *(BATCH_NORM, GROUP_NORM, around_norms.NORM_ACT, around_norms.RESIDUAL),
    *(activations.ACTIVATION, activations.GATED_MLP, rope.ROPE, loss.LOSS),
    *(linears.LINEAR, linears.LINEAR_ACT, experts.EXPERTS, depthwise.DEPTHWISE),
    grouped_conv1d.GROUPED_CONV1D,
)
_OF_SEVERAL_KERNELS = activations.ACTIVATION, activations.GATED_MLP, rope.ROPE, experts.EXPERTS


class Patched:
    """What one call of `patch` did. Print it for a table.

    Attributes:
        swapped: For each kind of layer, how many were swapped.
        left: For each kind of layer and each reason, how many were left alone.
    """

    def __init__(self) -> None:
        self.swapped: Counter[str] = Counter()
        self.left: dict[str, Counter[str]] = defaultdict(Counter)
        self._meter: Meter | None = None

    @property
    def is_measuring(self) -> bool:
        """Whether calls like the model's latest are still being timed, to see which swaps pay."""
        return bool(self._meter and self._meter.is_measuring)

    def __repr__(self) -> str:
        lines = [f"{'layer':<12}{'swapped':>9}{'left':>6}"]
        for kind in sorted({*self.swapped, *self.left}):
            reasons = self.left.get(kind, Counter())
            counts = f"{kind:<12}{self.swapped[kind]:>9}{reasons.total():>6}"
            lines.append(f"{counts}  {'; '.join(reasons)}".rstrip())
        return "\n".join(lines)


def patch(
    model: nn.Module, *, exclude: Collection[str] = (), device: str | torch.device = "cuda"
) -> Patched:
    """Makes this model's norms, MLPs, rotary embeddings and loss run our fused ops.

        print(kernels.patch(model))
        model(tokens, labels=tokens).loss.backward()

    A layer is recognised by what it computes, and is swapped only if our op passes the checker's
    bounds against the layer's own forward and backward passes. The model's parameters, and every
    other model, stay as they are. A second call replaces the swaps of the first.

    Args:
        model: The model, on any device.
        exclude: Kinds of layer to leave alone: "rms_norm", "layer_norm", "add_norm", "batch_norm",
            "group_norm", "norm_act", "residual", "activation", "gated_mlp", "linear", "linear_act",
            "experts", "depthwise", "grouped_conv1d", "rope" or "loss".
        device: `"cuda"`, or `"cpu"` for testing. Tensors on other devices take the layers' own
            code. With `"cpu"`, CPU tensors go through the emulator, however slow that is.

    Returns:
        A `Patched`, which counts the layers that were swapped and those that were left alone.
    """
    _require_a_module("patch", model)
    exclude = names_among("patch", "exclude", exclude, KINDS)
    kind = device_type("patch", device)
    if kind == "cuda" and not torch.cuda.is_available():
        requirements.check_driver_serves_torch()
        warnings.warn(
            'patch: there is no GPU, so no swap will run. See device="cpu".', stacklevel=2
        )

    report, probe, head = Patched(), Probe(kind), loss.head_of(model)
    found: dict[nn.Module, Swap] = {}
    rewriter = around_norms.ForwardRewriter(probe, found, exclude)
    with torch.inference_mode(False), compat.DisableAutocast(), torch.random.fork_rng([]):
        for module in _children_first(model):
            try:
                if swap := _swap_for(module, module is head, probe, found, exclude, rewriter):
                    found[module] = swap
                    report.swapped.update(swap.kinds)
            except LeftAlone as refusal:
                if refusal.kind not in exclude:
                    report.left[refusal.kind][str(refusal)] += 1
    levels = _assign_levels(found.values())
    if levels - {Level.LOSS} and not installing.why_not_installable(model):
        found[model] = report._meter = Meter(found.get(model), levels)
    unpatch(model)
    for module, swap in found.items():
        installing.install(module, swap)
    report.left = dict(report.left)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every layer of the model its own code back."""
    _require_a_module("unpatch", model)
    for module in model.modules():
        installing.uninstall(module)


def _require_a_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, not {type(model).__name__}")


def _assign_levels(found: Collection[Swap]) -> set[Level]:
    """A row norm knows its own, and a sum before one shares it."""
    of_norms = [each.level for each in found if isinstance(each, norms.NormSwap)]
    by_kind = dict.fromkeys(_OF_SEVERAL_KERNELS, Level.SEVERAL_KERNELS)
    by_kind |= {loss.LOSS: Level.LOSS, norms.ADD_NORM: max(of_norms, default=Level.ALL)}
    for swap in found:
        if not isinstance(swap, norms.NormSwap):
            swap.level = max((by_kind.get(x, Level.ALL) for x in swap.kinds), default=Level.ALL)
    return {each.level for each in found}


def _children_first(model: nn.Module) -> list[nn.Module]:
    modules = [x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule)]
    modules.reverse()
    return sorted(modules, key=lambda module: next(module.children(), None) is not None)


def _swap_for(
    module: nn.Module,
    is_head: bool,
    probe: Probe,
    found: Mapping[nn.Module, Swap],
    exclude: Collection[str],
    rewriter: around_norms.ForwardRewriter,
) -> Swap | None:
    swap: Swap | None = None
    is_a_norm = next(module.children(), None) is None and norms.is_named_a_norm(module)
    if is_head and loss.LOSS not in exclude:
        swap = loss.recognise(module, probe)
    elif is_a_norm and (kind := norms.kind_by_name(module)) in (BATCH_NORM, GROUP_NORM):
        if not (swap := rewriter.recognise(module)):
            raise LeftAlone(kind, f"no call of F.{kind} was found in its forward's source")
    elif isinstance(module, nn.Linear) and linears.is_linear(module) and not is_head:
        swap = None if linears.LINEAR in exclude else linears.recognise(module, probe)
    elif depthwise.is_depthwise(module):
        swap = None if depthwise.DEPTHWISE in exclude else depthwise.recognise(module, probe)
    elif not is_head:
        swap = None if experts.EXPERTS in exclude else experts.recognise(module, probe)
        swap = swap or _by_its_trace(module, probe, found, exclude)
        swap = swap or (None if rope.ROPE in exclude else rope.recognise(module, probe))
        swap = swap or rewriter.recognise(module)
    if swap is None or any(kind in exclude for kind in swap.kinds):
        return None
    if (reason := installing.why_not_installable(module)) and swap.kinds:
        raise LeftAlone(swap.kinds[0], reason)
    return None if reason else swap


def _by_its_trace(
    module: nn.Module, probe: Probe, found: Mapping[nn.Module, Swap], exclude: Collection[str]
) -> Swap | None:
    is_leaf, is_straight = next(module.children(), None) is None, tracing.is_straight(module)
    is_a_norm = is_leaf and norms.is_named_a_norm(module)
    if not (is_leaf or is_straight):
        return None
    try:
        traced = tracing.trace(module)
    except Untraceable as reason:
        if is_a_norm:
            raise LeftAlone(norms.kind_by_name(module), str(reason)) from None
        return None
    swap: Swap | None = channel_norms.recognise(traced, probe)
    swap = swap or norms.recognise(module, traced, probe)
    swap = swap or activations.recognise(module, traced, probe)
    return swap or (
        blocks.recognise(module, traced, probe, found, exclude) if is_straight else None
    )
