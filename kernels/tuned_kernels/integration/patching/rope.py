"""The rotary embedding, which an attention layer applies by calling a function of its module."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels import elementwise
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.functions import copied, redecorated
from tuned_kernels.integration.patching.outside import Untraceable, are_unchanged, visible_globals
from tuned_kernels.integration.patching.probing import Probe, resembles
from tuned_kernels.integration.patching.swaps import (
    LeftAlone,
    ResultDtypes,
    Swap,
    autocast_dtype,
    in_dtype,
    may_be_bypassed,
    own_forward,
    takes,
)
from tuned_kernels.integration.patching.tracing import record, required_arguments

ROPE = "rope"
_DEPTH = 16


class Form(NamedTuple):
    """Tables get a dimension for the heads at `heads`. They turn `turned` times their own width.

    If `is_partial`, that is less than a head's depth, and the rest of it passes through. If
    `is_halved`, only their first half is read, which has an entry for each pair. If
    `is_contiguous`, so are the results, which otherwise lie as the inputs do.
    """

    heads: int
    turned: int
    is_halved: bool
    is_partial: bool
    interleaved: bool
    is_contiguous: bool = False

    def fits(self, x: Tensor, table: Tensor) -> bool:
        width, depth = self.turned * table.shape[-1], x.shape[-1]
        pairs = zip(table.unsqueeze(self.heads).shape[:-1], x.shape, strict=False)
        broadcasts = all(size in (1, own) for size, own in pairs)
        is_as_wide = 0 < width < depth if self.is_partial else width == depth
        return broadcasts and is_as_wide and not width % 2

    def apply_to_all(self, turn: Callable[..., Tensor], *args: Tensor) -> Any:
        """`turn` is called as `rope` is."""
        *turned, cos, sin = args
        width = self.turned * cos.shape[-1]
        tables = [each.detach().unsqueeze(self.heads) for each in (cos, sin)]
        if self.is_halved:
            tables = [each[..., : width // 2] for each in tables]
        rotary_dim = width if self.is_partial else None
        results = tuple(
            turn(x, *tables, interleaved=self.interleaved, rotary_dim=rotary_dim) for x in turned
        )
        if self.is_contiguous:
            results = tuple(each.contiguous() for each in results)
        return results if results[1:] else results[0]


_FORMS = [
    Form(heads, *tables, is_partial, interleaved)
    for heads in (1, 2)
    for tables in ((1, False), (2, False), (1, True))
    for is_partial, interleaved in itertools.product((False, True), (False, True))
]


class _Rotation:
    """Stands for the global `name` of a module, for as long as that is `function`."""

    def __init__(self, names: dict[str, Any], name: str, forms: list[Form], device: str) -> None:
        self._names, self._name, self._function = names, name, names[name]
        self._forms, self._device, self._dtypes = forms, device, ResultDtypes()
        self._arity, self._order = len(_arguments(self._function)), _ordering(self._function)
        self._globals = visible_globals(getattr(self._function, "forward", self._function))
        self._fast = FastPaths(self._run)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._names[self._name]
        is_plain = function is self._function and len(args) == self._arity and not kwargs
        is_plain = is_plain and (type(function) is FunctionType or may_be_bypassed(function))
        result = self._fast(function, args) if is_plain and are_unchanged(self._globals) else None
        return function(*args, **kwargs) if result is None else result

    def _run(self, function: Any, args: Sequence[Tensor], _: object) -> Any:
        if not (form := self._form_of(*args)):
            return None
        key = autocast_dtype(self._device), form, *[each.dtype for each in args]
        corners = (each[(slice(1),) * (each.ndim - 1)] for each in args)
        dtype = self._dtypes.of(key, lambda: function(*corners))
        with compat.DisableAutocast():
            return form.apply_to_all(partial(in_dtype, dtype, elementwise.rope), *self._order(args))

    def _form_of(self, *args: Tensor) -> Form | None:
        *turned, cos, sin = args
        if not takes(self._device, *args) or cos.requires_grad or sin.requires_grad:
            return None
        if cos.ndim != 3 or cos.shape != sin.shape:
            return None
        if any(x.ndim != 4 or x.dtype is not turned[0].dtype for x in turned):
            return None
        return next((form for form in self._forms if all(form.fits(x, cos) for x in turned)), None)


class RopeSwap(Swap):
    kinds = (ROPE,)
    takes_every_call = True

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(module, *args, **kwargs)


def recognise(module: nn.Module, probe: Probe) -> RopeSwap | None:
    forward = own_forward(module)
    return probe.once((ROPE, forward), partial(_swap_for, forward, probe))


def _swap_for(forward: Any, probe: Probe) -> RopeSwap | None:
    if not isinstance(inner := inspect.unwrap(forward), FunctionType):
        return None
    instructions, names = list(dis.get_instructions(inner)), inner.__globals__
    used = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    candidates = sorted(name for name in used if _takes_tables(names.get(name)))
    if not candidates:
        return None
    if any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in instructions):
        raise LeftAlone(ROPE, "the layer that applies it writes to a global")
    rotations, refusals = {}, []
    for name in candidates:
        try:
            rotations[name] = _Rotation(names, name, _forms_of(names[name], probe), probe.device)
        except LeftAlone as refusal:
            refusals.append(refusal)
    if not rotations:
        raise refusals[0]
    if not (changed := redecorated(forward, copied(inner, globals=_Overlay(names, rotations)))):
        raise LeftAlone(ROPE, "the layer that applies it has a decorator that hides it")
    return RopeSwap(changed)


def _takes_tables(function: object) -> bool:
    """Only a function that says it takes a cosine and a sine is called to see what it does."""
    if not isinstance(function, FunctionType | nn.Module):
        return False
    names = [each.lower() for each in _arguments(function)]
    if len(names) not in (3, 4):
        return False
    return any("cos" in a and "sin" in b for a, b in (names[-2:], names[:-3:-1]))


def _ordering(function: Callable[..., Any]) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """From its arguments to those with the cosine before the sine, and back."""
    if "sin" in _arguments(function)[-1].lower():
        return tuple
    return lambda args: (*args[:-2], args[-1], args[-2])


def _arguments(function: Callable[..., Any]) -> list[str]:
    """`transformers` may wrap the function in a module."""
    return required_arguments(function.forward if isinstance(function, nn.Module) else function)


def _forms_of(function: Callable[..., Any], probe: Probe) -> list[Form]:
    count, tracer = len(_arguments(function)), fx.proxy.GraphAppendingTracer(fx.Graph())
    try:  # A function that can be traced does the same at every size.
        inputs = [tracer.create_proxy("placeholder", f"x{n}", (), {}) for n in range(count)]
        record(tracer, partial(function, *inputs))
    except Untraceable as reason:
        raise LeftAlone(ROPE, str(reason)) from None

    def own(*args: Tensor) -> Any:
        return function(*_ordering(function)((*args[:-2], args[-2].detach(), args[-1].detach())))

    def calls(form: Form) -> Iterator[list[Tensor]]:
        for depth, scale in ((_DEPTH, 1.0), (3 * _DEPTH, 1e4)):
            width = (_DEPTH // 2 if form.is_partial else depth) // form.turned
            shape = (2, 3, 5, depth) if form.heads == 1 else (2, 5, 3, depth)
            turned = [scale * probe.randn(*shape) for _ in range(count - 2)]
            yield [*turned, probe.randn(2, 5, width), probe.randn(2, 5, width)]

    forms = [x for x in _FORMS if resembles(partial(x.apply_to_all, _by_torch), own, calls(x))]
    if not forms:
        raise LeftAlone(ROPE, "it turns neither the halves of a head nor its neighbouring elements")

    def with_layout(form: Form) -> Form:
        """A `view` of the result may rely on it."""
        *turned, cos, sin = next(calls(form))
        results = own(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in turned), cos, sin)
        return form._replace(
            is_contiguous=any(x.is_contiguous() for x in compat.tree_leaves(results))
        )

    for form in forms:
        probe.confirm(ROPE, partial(form.apply_to_all, elementwise.rope), own, calls(form))
    return list(map(with_layout, forms))


def _by_torch(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, rotary_dim: int | None
) -> Tensor:
    x, rest = x.tensor_split([rotary_dim or x.shape[-1]], -1)
    dim, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x.unflatten(-1, pairs).unbind(dim)
    if cos.shape[-1] < x.shape[-1]:
        cos, sin = (torch.stack([each, each], dim).flatten(-2) for each in (cos, sin))
    return torch.cat([x * cos + torch.stack([-second, first], dim).flatten(-2) * sin, rest], -1)


class _Overlay(dict[str, Any]):
    """A function's globals, with a few replaced. Any other is looked up when it is used."""

    def __init__(self, names: dict[str, Any], replaced: dict[str, Any]) -> None:
        # The interpreter reads the likes of `__name__` without asking `__missing__`.
        super().__init__({n: x for n, x in names.items() if n.startswith("__")}, **replaced)
        self._names = names

    def __missing__(self, name: str) -> Any:
        return self._names[name]
