"""Timing a routed call's kernels, in a way that the program cannot tell from its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tuned_kernels import _torch_compat as compat

_RUNS = 3
# The GPU spins for about half a millisecond, so that the runs are queued before the first starts.
_LEAD_CYCLES = 1_000_000


def may_time() -> bool:
    """Replicas that chose different kernels would drift apart, and a capture forbids a wait."""
    has_replicas = torch.distributed.is_available() and torch.distributed.is_initialized()
    if torch.are_deterministic_algorithms_enabled() or has_replicas:
        return False
    return not (torch.cuda.is_initialized() and compat.is_stream_capturing())


def repeatable(
    overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments, with a copy of each that is written. None if the op draws random numbers."""
    if torch.Tag.nondeterministic_seeded in overload.tags:
        return None
    given, named = list(args), dict(kwargs)
    for place, argument in enumerate(compat.schema_of(overload).arguments):
        if argument.alias_info and argument.alias_info.is_write:
            if place < len(given):
                given[place] = compat.tree_map_only(torch.Tensor, _copy, given[place])
            elif (name := argument.name) in named:
                named[name] = compat.tree_map_only(torch.Tensor, _copy, named[name])
    return given, named


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def kernel_us(run: Callable[[], object], device: torch.device) -> float:
    """The GPU's time for `run`, without the host's. It waits for the current stream."""
    run()  # It may compile, or search for an algorithm.
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        compat.cuda_sleep(_LEAD_CYCLES)
        start.record()
        for _ in range(_RUNS):
            run()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) * 1e3 / _RUNS


def mark(args: Sequence[Any]) -> Callable[[], bool]:
    """A test of whether the stream of a call has finished all that it has been given so far."""
    tensors = (each for each in compat.tree_leaves(args) if isinstance(each, torch.Tensor))
    device = next((each.device for each in tensors if each.is_cuda), None)
    return torch.cuda.current_stream(device).record_event().query
