"""Logits that are computed only if something other than `cross_entropy` reads them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import graph

from tuned_kernels import _torch_compat as compat
from tuned_kernels.products import linear_cross_entropy
from tuned_kernels.runtime.operands import Deferred

_PROPERTIES = "shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_cuda"
_METHODS = "size", "dim", "numel", "stride", "is_floating_point", "is_contiguous", "__len__"
_DESCRIPTIVE = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_COPIES = {Tensor.contiguous, Tensor.float, Tensor.to}
_TIMES = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_OVER = {Tensor.div, Tensor.__truediv__, torch.div}
_TANH = {Tensor.tanh, torch.tanh}
# The loss is given whole tiles of rows, so that batches of many sizes share a few plans.
_ROW_MULTIPLE = 128
_WRITTEN = (
    "patch: the logits were written in place, in a way that their deferred form cannot follow. "
    'Clone them before the write, or pass exclude={"loss"}.'
)


class _Formula(NamedTuple):
    """`scale * linear(x, weight, bias)`, or with a `cap`, that times the tanh of it."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> _Formula:
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def loss(self, target: Tensor, **options: Any) -> Tensor:
        x, bias, factor = self.x, self.bias, self.scale * (self.cap or 1)
        if not math.isclose(factor, 1, rel_tol=1e-15):
            x, bias = x * factor, None if bias is None else bias * factor
        rows = len(target)
        spare = -rows % _ROW_MULTIPLE if rows > _ROW_MULTIPLE else 0
        if spare:
            x = F.pad(x, (0, 0, 0, spare))
            target = F.pad(target, (0, spare), value=options["ignore_index"])
        loss = linear_cross_entropy(x, self.weight, target, bias, softcap=self.cap, **options)
        return loss[:rows] if spare and loss.ndim else loss


class _Values:
    """How PyTorch would compute some logits, from the `parent`'s. `like` has their geometry."""

    def __init__(
        self, compute: Callable[..., Tensor], like: Tensor, parent: _Values | None
    ) -> None:
        self._compute, self.like, self._parent = compute, like, parent
        self._children: weakref.WeakSet[_Values] = weakref.WeakSet()
        self.known: Tensor | None = None
        self.linked: object = None  # The `history` that the deferred tensor's gradient follows.
        if parent:
            parent._children.add(self)

    def computed(self, *, afresh: bool = False) -> Tensor:
        if self.known is not None and not afresh:
            return self.known
        with compat.DisableAutocast():
            return self._compute(self._parent and self._parent.computed(afresh=afresh))

    def history(self) -> object:
        """It changes with each write that autograd records."""
        if self.known is None:
            return None
        base = compat.base_of(self.known)
        return (self.known if base is None else base).grad_fn

    def require_linked(self) -> None:
        if self.history() is not self.linked:
            raise RuntimeError(_WRITTEN)

    def kept(self) -> Tensor:
        """The caller may write to them, so all that derive from the same logits are made first."""
        if self.known is None:
            root = self
            while root._parent:
                root = root._parent
            # They were made outside any hooks, so those of a later checkpoint must not see this.
            unhooked = graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            hooks = unhooked if compat.saved_tensors_hooks() else nullcontext()
            with torch.inference_mode(False), torch.enable_grad(), hooks:
                root._keep()
        assert self.known is not None
        return self.known

    def _keep(self) -> None:
        self.known = self.computed()
        self.linked = self.history()
        for child in self._children:
            child._keep()


class DeferredLogits(Deferred):
    """It holds no memory. Most functions get the real logits in its place, with their graph."""

    formula: _Formula
    values_: _Values
    sources: Sequence[Tensor]
    writes = 0  # Those that went to the real logits.

    def computed(self) -> Tensor:
        _require_unwritten([self])
        return self.values_.kept()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        own = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, cls)]
        _require_unwritten(own)
        if len(own) == 1 and args and args[0] is own[0] and own[0].values_.known is None:
            if func in _DESCRIPTIVE:
                with compat.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            step = _loss if func is F.cross_entropy else _deferred_step
            if (
                not compat.saved_tensors_hooks()
                and (result := step(func, *args, **kwargs)) is not None
            ):
                return result
        if not own:  # It is in a container that is unknown.
            with compat.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        args, kwargs = compat.tree_map_only(cls, lambda x: x.values_.kept(), (args, kwargs))
        before = [each.values_.history() for each in own]
        result = func(*args, **kwargs or {})
        for each, history in zip(own, before, strict=True):
            if each.values_.history() is not history:
                with compat.DisableTorchFunctionSubclass():
                    _Relinked.apply(each, each.values_.known)  # type: ignore[no-untyped-call]
                each.values_.linked, each.writes = each.values_.history(), each.writes + 1
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """For calls from C++. They are below autograd, which has seen `_Linked`."""
        _require_unwritten([x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, cls)])
        args, kwargs = compat.tree_map_only(cls, lambda x: x.values_.computed(), (args, kwargs))
        return func(*args, **kwargs or {})


def _require_unwritten(deferred: Sequence[DeferredLogits]) -> None:
    """A write from C++, as in TorchScript, does not reach the real logits and their graph."""
    with compat.DisableTorchFunctionSubclass():
        if any(compat.version_of(each) > each.writes for each in deferred):
            raise RuntimeError(_WRITTEN)


class _Relinked(torch.autograd.Function):
    """After a write to the real logits, a gradient must pass through that write."""

    @staticmethod
    def forward(context: Any, logits: DeferredLogits, real: Tensor) -> Tensor:
        context.values = logits.values_
        context.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, Tensor]:
        context.values.require_linked()
        return None, grad


class _Linked(torch.autograd.Function):
    """Gives the logits a gradient where no Python sees them, as in another `autograd.Function`."""

    @staticmethod
    def forward(context: Any, values: _Values, *sources: Tensor) -> Tensor:
        context.values, context.sources, like = values, sources, values.like
        context.set_materialize_grads(False)
        return compat.make_wrapper_subclass(
            DeferredLogits, like.shape, like.stride(), dtype=like.dtype, device=sources[0].device
        )

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(context.sources))
        context.values.require_linked()
        wanted = [each for each in context.sources if each.requires_grad]
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():  # This pass may have freed the graph of any that are kept.
            logits = context.values.computed(afresh=True)
        found = iter(torch.autograd.grad(logits, wanted, grad, True, create_graph=is_recorded))
        return None, *(next(found) if each.requires_grad else None for each in context.sources)


def deferred_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The operands are copied, as the logits may be read after an optimizer has changed them."""
    sources = [each.to(dtype, copy=True) for each in (x, weight, bias) if each is not None]
    like = torch.empty(*x.shape[:-1], len(weight), dtype=dtype, device="meta")
    formula = _Formula(sources[0], sources[1], None if bias is None else sources[2])
    return _made(formula, _Values(lambda _: F.linear(*sources), like, None), sources)


def _made(formula: _Formula, values: _Values, sources: Sequence[Tensor]) -> Tensor:
    logits = _Linked.apply(values, *sources)  # type: ignore[no-untyped-call]
    logits.formula, logits.values_, logits.sources = formula, values, sources
    return logits


def _deferred_step(func: Any, logits: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    """The steps that lie between a model's last layer and its loss."""
    if not torch.is_grad_enabled() or any(map(torch.is_tensor, compat.tree_leaves((args, kwargs)))):
        return None
    formula = _formula_after(func, logits, args, kwargs)
    if formula is None:
        return None
    values = logits.values_
    like = func(values.like, *args, **kwargs)
    if like is values.like:
        return logits
    step = _Values(lambda parent: func(parent, *args, **kwargs), like, values)
    return _made(formula, step, logits.sources)


def _formula_after(
    func: Any, logits: DeferredLogits, args: Sequence[Any], kwargs: dict[str, Any]
) -> _Formula | None:
    formula, like = logits.formula, logits.values_.like
    if func in _TIMES | _OVER:
        if kwargs or len(args) != 1 or type(args[0]) not in (int, float):
            return None
        is_moderate = 1e-3 < args[0] < 1e3  # It will scale `x`, which must stay in range.
        return formula.times(1 / args[0] if func in _OVER else args[0]) if is_moderate else None
    if func in _TANH:
        return formula._replace(cap=1.0) if formula.cap is None and not kwargs else None
    if func in _COPIES:
        options = [*args, *kwargs.values()]
        wide = torch.promote_types(like.dtype, torch.float32)
        keeps_digits = func is not Tensor.float or wide is torch.float32
        return formula if keeps_digits and all(each is wide for each in options) else None
    if func in _RESHAPES and not any(isinstance(each, torch.dtype) for each in args):
        shape = func(like, *args, **kwargs).shape
        if shape[-1:] == like.shape[-1:]:
            return formula._replace(x=formula.x.reshape(*shape[:-1], formula.x.shape[-1]))
    if func is Tensor.__getitem__ and _picks_whole_rows(args[0], like.ndim):
        return formula._replace(x=formula.x[args[0]])
    return None


def _picks_whole_rows(key: Any, rank: int) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    if not all(type(each) in (int, slice, type(...)) for each in parts):
        return False
    while parts[-1:] == (...,):
        parts = parts[:-1]
    reaches_the_last = ... in parts or len(parts) >= rank
    return not reaches_the_last or parts[-1] == slice(None)


def _loss(
    func: Any, logits: DeferredLogits, target: Tensor, *args: Any, **options: Any
) -> Tensor | None:
    """`F.cross_entropy` passes every option by name."""
    refused = [options.pop(name, None) for name in ("size_average", "reduce")]
    weight = options["class_weight"] = options.pop("weight", None)
    like, formula = logits.values_.like, logits.formula
    is_classes = type(target) is Tensor and target.dtype is torch.int64
    if args or any(each is not None for each in refused) or not is_classes or like.ndim != 2:
        return None
    if target.shape != like.shape[:1] or target.device != formula.x.device:
        return None
    if weight is not None and (type(weight) is not Tensor or weight.requires_grad):
        return None
    is_widened = torch.is_autocast_enabled(target.device.type)
    with compat.DisableAutocast():
        loss = formula.loss(target, **options)
        return loss if is_widened else loss.to(like.dtype)
