"""Special functions of 2^24 float32 values, beside CuPy's.

One that CuPy lacks has no target, and is timed beside a copy of an input. SciPy would take minutes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.recipes import Arguments, call
from tuner.benchmarks import A_COPY, CUPY, Benchmark, Inputs, Tensors

_COUNT = 1 << 24
# A range of floats, or of whole numbers.
Spread = tuple[float, float] | range


def _drawn(t: Tensors, spread: Spread) -> Tensor:
    made = t.empty(_COUNT, dtype=torch.float32)
    if isinstance(spread, range):
        return made.random_(spread.start, spread.stop)
    return made.uniform_(*spread)


def _by_cupy(name: str) -> Callable[..., Any]:
    def baseline(*arguments: Tensor | int) -> Any:
        import cupy
        import cupyx.scipy.special

        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            arrays = (cupy.asarray(x) if isinstance(x, Tensor) else x for x in arguments)
            return getattr(cupyx.scipy.special, name)(*arrays)

    return baseline


def _spread(*spreads: Spread) -> Inputs:
    return lambda t: call(*(_drawn(t, each) for each in spreads))


def _harmonics(t: Tensors) -> Arguments:
    degrees = t.indices(17, _COUNT, dtype=torch.int32)
    orders = t.indices(1 << 20, _COUNT, dtype=torch.int32) % (2 * degrees + 1) - degrees
    return call(degrees, orders, _drawn(t, (0, 3.14)), _drawn(t, (0, 6.28)))


def _row(name: str, inputs: Inputs, *, cupy: bool = False, case: str = "") -> Benchmark:
    beside = CUPY if cupy else A_COPY
    return Benchmark(
        f"{name}{case}, beside {beside}",
        f"special.{name}",
        inputs,
        speedup=1 if cupy else None,
        baseline=_by_cupy(name) if cupy else lambda *given: given[0].clone(),
        beside=beside,
        checks_every=127,
    )


_SHAPES, _SHARES, _COSINES = (0.5, 20), (0.001, 0.999), (-0.99, 0.99)
ROWS = [
    _row("gammaincinv", _spread(_SHAPES, _SHARES), cupy=True),
    _row("betaincinv", _spread(_SHAPES, _SHAPES, _SHARES), cupy=True),
    _row("ellipk", _spread(_COSINES), cupy=True),
    _row("lpmv", _spread(range(4), range(4, 25), _COSINES), cupy=True),
    _row("lpmv", lambda t: call(2, 12, _drawn(t, _COSINES)), cupy=True, case=" of one degree"),
    _row("sph_harm_y", _harmonics, cupy=True),
    _row("ellipe", _spread(_COSINES)),
    _row("fresnel", _spread((-8, 8))),
    _row("airy", _spread((-10, 10))),
    _row("eval_legendre", _spread(range(25), _COSINES)),
    _row("hyp1f1", _spread((-3, 3), (0.5, 4), (-10, 10))),
    _row("hyp2f1", _spread((-3, 3), (-3, 3), (0.5, 4), (-1, 0.9))),
]
