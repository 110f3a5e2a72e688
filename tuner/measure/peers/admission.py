"""Which of a row's peers are timed: those that are installed, run, and agree with eager PyTorch."""

from __future__ import annotations

import importlib.util
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from conformance.bounds import Verify, as_outputs
from conformance.comparison import first_line, widened
from conformance.measuring.timing import Work
from conformance.recipes import Arguments
from tuner.benchmarks import COMPILE, CUPY, EAGER, LIGER, Benchmark
from tuner.measure.peers import by_compile, by_cupy, by_liger

MakesWork = Callable[[Arguments], Work]

# The name of each peer's time in a row's record.
FIELDS = {COMPILE: "compile_us", LIGER: "liger_us", CUPY: "cupy_us"}
_LIBRARIES = {LIGER: by_liger, CUPY: by_cupy}
_MOST_ERROR, _COMPARED_AT_ONCE = 0.02, 1 << 25


@dataclass
class Peers:
    """`left_out` gives the reason for each peer that has a form of the row and is not timed."""

    admitted: dict[str, MakesWork] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def missing() -> list[str]:
    return [name for name, x in _LIBRARIES.items() if not importlib.util.find_spec(x.PACKAGE)]


def admit(
    row: Benchmark,
    device: torch.device,
    names: Collection[str],
    judge: Callable[[Arguments], Verify],
) -> Peers:
    """A result that is not close to eager's, such as a random one, must pass the `judge`."""
    peers = Peers()
    if not (candidates := _candidates(row, device, names)):
        return peers
    call = row.call(device)
    expected = as_outputs(row.whole(row.eager)(*call.args, **call.kwargs))
    for name, make in candidates.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                got = _as_tensors(make(row.call(device))())
            if agree(got, expected) or _passes(judge(call), got):
                peers.admitted[name] = make
            else:
                peers.left_out[name] = "its result differs from eager PyTorch's"
            del got
        except Exception as error:
            if "out of memory" in str(error).lower():  # Other workers may have taken it.
                raise torch.OutOfMemoryError(first_line(error)) from None
            peers.left_out[name] = f"{type(error).__name__}: {first_line(error)}"
    return peers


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
    with suppress(Exception):
        verify(got)
        return True
    return False


def _as_tensors(result: object) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else from_dlpack(x) for x in as_outputs(result)]


def _candidates(
    row: Benchmark, device: torch.device, names: Collection[str]
) -> dict[str, MakesWork]:
    found: dict[str, MakesWork] = {}
    if row.beside != EAGER:
        return found
    if COMPILE in names:
        graph = row.whole(by_compile.compiled(row.eager))
        found[COMPILE] = lambda call: partial(graph, *call.args, **call.kwargs)
    for name, library in _LIBRARIES.items():
        if name in names and device.type == "cuda" and name not in missing() and library.takes(row):
            found[name] = partial(library.work, row)
    return found
