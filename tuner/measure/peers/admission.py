"""Which of a row's peers are timed: those that are installed, run, and agree with eager PyTorch."""

from __future__ import annotations

import importlib.util
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from conformance.bounds import Verify, as_outputs
from conformance.comparison import widened
from conformance.measuring.timing import Work
from conformance.recipes import Arguments
from tuner.benchmarks import COMPILE, CUPY, EAGER, LIGER, Benchmark
from tuner.measure.peers import by_compile, by_cupy, by_liger

MakesWork = Callable[[Arguments], Work]

# The name of each peer's time in a row's record.
FIELDS = {COMPILE: "compile_us", LIGER: "liger_us", CUPY: "cupy_us"}
_LIBRARIES = {LIGER: by_liger, CUPY: by_cupy}
_MOST_ERROR, _COMPARED_AT_ONCE = 0.02, 1 << 25


class Disagrees(Exception):
    """A peer ran, and its result is not the row's."""


def missing() -> list[str]:
    return [name for name, x in _LIBRARIES.items() if not importlib.util.find_spec(x.PACKAGE)]


def offered(row: Benchmark, device: torch.device) -> list[str]:
    """The peers that have a form of the row. A library's crash would undo a compile before it."""
    if row.beside != EAGER:
        return []
    usable = [name for name in _LIBRARIES if device.type == "cuda" and name not in missing()]
    return [*(name for name in usable if _LIBRARIES[name].takes(row)), COMPILE]


def admit(
    row: Benchmark, device: torch.device, name: str, judge: Callable[[Arguments], Verify]
) -> MakesWork:
    """A result that is not close to eager's, such as a random one, must pass the `judge`.

    Raises `Disagrees`, or whatever the peer raises.
    """
    call = row.call(device)
    expected = as_outputs(row.whole(row.eager)(*call.args, **call.kwargs))
    with warnings.catch_warnings(action="ignore"):
        make = _compiled(row) if name == COMPILE else partial(_LIBRARIES[name].work, row)
        got = _as_tensors(make(row.call(device))())
    if not (agree(got, expected) or _passes(judge(call), got)):
        raise Disagrees("its result differs from eager PyTorch's")
    return make


def agree(got: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Integers are equal. Floats share half of their digits in the norm, and are within 2%."""
    shapes = [[each.shape for each in results] for results in (got, expected)]
    return shapes[0] == shapes[1] and all(map(_is_close, got, expected))


def _is_close(got: Tensor, expected: Tensor) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()):
        return bool((got == expected).all())
    error = size = 0.0
    pieces = (each.detach().flatten().split(_COMPARED_AT_ONCE) for each in (got, expected))
    for pair in zip(*pieces, strict=True):
        ours, theirs = map(widened, pair)
        is_same = (ours == theirs) | ours.isnan() & theirs.isnan()
        error += float((ours - theirs).where(~is_same, 0).abs().square().sum())
        size += float(theirs.abs().nan_to_num(0, 0).square().sum())
    most = min(math.sqrt(torch.finfo(got.dtype).eps), _MOST_ERROR)
    return error <= most**2 * size


def _passes(verify: Verify, got: Sequence[Tensor]) -> bool:
    try:
        verify(got)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    return True


def _as_tensors(result: object) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else from_dlpack(x) for x in as_outputs(result)]


def _compiled(row: Benchmark) -> MakesWork:
    graph = row.whole(by_compile.compiled(row.eager))
    return lambda call: partial(graph, *call.args, **call.kwargs)
