"""Checking the positions of a 2:4 matrix, which a product does only once for each tensor."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import faults
from tuned_kernels.runtime.arguments import bounds
from tuned_kernels.runtime.planning.introspection import is_tracing, planned_by
from tuned_kernels.sparse.steps import New, Step

_MOST_VIEWS_PER_STORAGE = 1024
_valid: WeakKeyDictionary[torch.UntypedStorage, set[Hashable]] = WeakKeyDictionary()
_check = Step("sparse.to_dense_24/check_positions", "positions.cu")


@cache
def _fault_id(op: str) -> int:
    def describe(number: int, width: int) -> Exception:
        return ValueError(
            f"{op}: input.positions{list(divmod(number, width))} names one place twice, or two in "
            "falling order. Pass the positions that prune_24 returned."
        )

    return faults.fault_id(describe)


def check(op: str, positions: Tensor) -> None:
    """A fault is reported as a bad index is. A traced call is checked when its graph runs."""
    if not is_tracing():
        count, width = positions.numel(), positions.shape[1]
        _check(count, (positions, width, bounds(_fault_id(op), width)), New(torch.bool, (count,)))


def check_once(op: str, positions: Tensor) -> None:
    """The same, unless these positions have passed and have not been written since."""
    if is_tracing() or _view(positions) in _valid.get(positions.untyped_storage(), ()):
        return
    with planned_by(None):  # `explain` and the tuner are to see the same calls every time.
        check(op, positions)
    trust(positions)


def trust(positions: Tensor) -> None:
    """What a graph's capture launches has not run, and so proves nothing."""
    if is_tracing() or (positions.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    views = _valid.setdefault(positions.untyped_storage(), set())
    if len(views) >= _MOST_VIEWS_PER_STORAGE:
        views.clear()
    views.add(_view(positions))


def _view(positions: Tensor) -> Hashable:
    version = None if positions.is_inference() else compat.version_of(positions)
    return positions.storage_offset(), positions.shape, positions.stride(), version
