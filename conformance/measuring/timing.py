"""How every time in the project is measured."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from tuned_kernels import _torch_compat as compat

Work = Callable[[], object]

_EVICTION_BYTES = 256 << 20
_ROOF_BYTES, _ROOF_SIDE = 1 << 30, 4096
# About 150 µs: time for the host to queue the timed call while the GPU is still busy.
_SPIN_CYCLES = 300_000


def median_us(
    works: Sequence[Work],
    device: torch.device,
    repeats: int,
    before: Work | None = None,
    *,
    warm_up: bool = True,
    calls: int = 1,
) -> list[float]:
    """The median time of each work. They take turns, so that drift affects them alike.

    `before` runs ahead of each measurement, and is not timed. The host is given the time to make
    so many `calls` before the GPU starts on a work.
    """
    for work in works if warm_up else ():
        work()
    measure = partial(_time_on_gpu, calls) if device.type == "cuda" else _time_on_host
    times = measure([*works] * repeats, device, before or (lambda: None))
    return [statistics.median(times[number :: len(works)]) for number in range(len(works))]


def _time_on_gpu(
    calls: int, works: Sequence[Work], device: torch.device, before: Work
) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in works]
    with torch.cuda.device(device):
        for work, (start, end) in zip(works, events, strict=True):
            before()
            # Evicting by a write would leave dirty lines, whose write-back the work would pay for.
            _eviction_buffer(device).sum()
            compat.cuda_sleep(calls * _SPIN_CYCLES)
            start.record()
            work()
            end.record()
        torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in events]


def _time_on_host(works: Sequence[Work], device: torch.device, before: Work) -> list[float]:
    times = []
    for work in works:
        before()
        start = time.perf_counter()
        work()
        times.append(1e6 * (time.perf_counter() - start))
    return times


@cache
def _eviction_buffer(device: torch.device) -> torch.Tensor:
    return torch.rand(_EVICTION_BYTES // 4, device=device)


@cache
def roof_bytes_per_us(device: torch.device) -> float:
    """The rate of a large `copy_`, counting the bytes read and the bytes written."""
    size = _ROOF_BYTES if device.type == "cuda" else _ROOF_BYTES // 16
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * size / median_us([lambda: target.copy_(source)], device, 9)[0]


def host_us(works: Sequence[Work], device: torch.device, calls: int = 200) -> list[float]:
    """What one call of each work costs the host: the median of 25 interleaved bursts.

    A burst is too short to fill the launch queue, so the host never waits for the GPU in it.
    """
    times: list[list[float]] = [[] for _ in works]
    for _ in range(25):
        for work, bursts in zip(works, times, strict=True):
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            start = time.perf_counter()
            for _ in range(calls):
                work()
            bursts.append(1e6 * (time.perf_counter() - start) / calls)
    return [statistics.median(bursts) for bursts in times]


@cache
def roof_terms_per_us(device: torch.device, dtype: torch.dtype) -> float:
    """The rate at which PyTorch multiplies and adds in a large product."""
    matrix = torch.randn(_ROOF_SIDE, _ROOF_SIDE, device=device).to(dtype)
    return _ROOF_SIDE**3 / median_us([lambda: matrix @ matrix.T], device, 3)[0]
