"""Keys, as in `x[key]`: splitting one at each call into a pattern and operands, and joining it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.indexing.masks import nonzero
from tuned_kernels.runtime.planning.introspection import is_tracing

# All of a key that shapes a plan. An entry is None, `...`, a bool, a slice's three bounds, or one
# of the kinds below, each of which has an operand: a new integer needs no new plan.
Pattern: TypeAlias = tuple[Any, ...]
INTEGER, TENSOR = "integer", "tensor"
UNREAD = "0-d"  # An integer in a tensor that a tracer cannot read.
WHOLE = (None, None, None)
_MASKS = (torch.bool, torch.uint8)
_SEQUENCES = (list, tuple, range, numpy.ndarray)
_NOT_NUMBERS = (Tensor, slice, *_SEQUENCES)
_LONGEST_LIST_OF_ENTRIES = 31


class Mask(NamedTuple):
    """Its operand is the table of its true elements' coordinates."""

    shape: tuple[int, ...]


def split_key(op: str, x: Tensor, key: Any) -> tuple[Pattern, list[Any], bool]:
    """The key's pattern, its operands, and whether it names a view of the tensor."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: x must be a tensor, not {type(x).__name__}")
    pattern: list[Any] = []
    operands: list[Any] = []
    is_view = True
    for entry in key if isinstance(key, tuple) or _lists_entries(key) else (key,):
        kind = type(entry)
        if kind is slice:
            is_whole = entry.start is entry.stop is entry.step is None
            pattern.append(WHOLE if is_whole else _slice_bounds(op, entry))
            continue
        if entry is None or entry is ...:
            pattern.append(entry)
            continue
        if kind is not int and not (kind is Tensor and entry.ndim and not entry.is_cpu):
            entry = _plain_entry(op, entry, x.device)
            kind = type(entry)
        if kind is int or kind is torch.SymInt:
            pattern.append(INTEGER)
            operands.append(entry)
            continue
        is_view = False
        if kind is bool:
            pattern.append(entry)
        elif entry.dtype in _MASKS:
            pattern.append(Mask(tuple(entry.shape)))
            operands.append(nonzero(entry))
        else:
            pattern.append(TENSOR if entry.ndim else UNREAD)
            operands.append(entry)
    if len(operands) > 1 and is_tracing():
        _match_counts(pattern, operands)
    return tuple(pattern), operands, is_view


def _match_counts(pattern: Sequence[Any], operands: Sequence[Any]) -> None:
    """A tracer cannot ask whether a mask's count is 1, so it must match the other indices."""
    kinds = list(zip((e for e in pattern if isinstance(e, str | Mask)), operands, strict=True))
    counts = [table.shape[0] for kind, table in kinds if isinstance(kind, Mask)]
    sizes = [index.shape[-1] for kind, index in kinds if kind == TENSOR]
    others = [*counts[1:], *(size for size in sizes if size != 1)] if counts else []
    for count in counts if others else ():
        if isinstance(count, torch.SymInt):  # The result may go by another size's name.
            count.node.shape_env.ignorable_fresh_unbacked_symbols.append(count.node.expr)
    for other in others:
        compat.check_symbolic(counts[0] == other)


def joined_key(pattern: Pattern, operands: Sequence[Any]) -> tuple[Any, ...]:
    """A key that names the places of one that was split, with coordinates for its masks."""
    key: list[Any] = []
    remaining = iter(operands)
    for entry in pattern:
        if isinstance(entry, Mask):
            key += next(remaining).unbind(1)
        elif isinstance(entry, tuple):
            key.append(slice(*entry))
        else:
            key.append(next(remaining) if isinstance(entry, str) else entry)
    return tuple(key)


def _lists_entries(key: Any) -> bool:
    """PyTorch takes a short list for a tuple, unless it holds nothing but numbers."""
    return (
        isinstance(key, list)
        and len(key) <= _LONGEST_LIST_OF_ENTRIES
        and any(each is None or each is ... or isinstance(each, _NOT_NUMBERS) for each in key)
    )


def _slice_bounds(op: str, entry: slice) -> tuple[int | None, ...]:
    try:
        bounds = entry.start, entry.stop, entry.step
        return tuple([None if each is None else operator.index(each) for each in bounds])
    except TypeError:
        raise TypeError(f"{op}: key has {entry}, whose bounds must be integers or None") from None


def _plain_entry(op: str, entry: Any, device: torch.device) -> Any:
    """An integer, a bool, or a tensor that is not left behind on the CPU."""
    if isinstance(entry, torch.SymInt):
        return entry
    if isinstance(entry, bool | numpy.bool_):
        return bool(entry)
    if isinstance(entry, _SEQUENCES):
        try:
            entry = torch.as_tensor(entry)
        except (RuntimeError, TypeError, ValueError) as error:
            raise type(error)(f"{op}: key has a sequence that is no index: {error}") from None
        if not entry.numel() and entry.is_floating_point():
            entry = entry.long()
    if isinstance(entry, Tensor):
        if entry.ndim or (is_tracing() and entry.dtype not in _MASKS):
            return entry.to(device) if entry.is_cpu and device.type != "cpu" else entry
        if entry.dtype in _MASKS:
            return bool(entry)
    try:
        return operator.index(entry)
    except TypeError:
        raise IndexError(
            f"{op}: key has {entry!r}, and may hold integers, slices, None, ..., integer tensors "
            "and masks"
        ) from None
