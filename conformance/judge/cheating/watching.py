"""Calling a solution under watch, to see whose work its result is and when that work ends."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.bounds import as_outputs
from conformance.comparison import same_bits
from conformance.judge import launches
from conformance.judge.cheating.provenance import Part, Provenance, ReadBacks
from conformance.judge.without_gpu import torch_cuda
from conformance.judge.work import tensors_in
from tuned_kernels._torch_compat import cuda_sleep, tree_map
from tuned_kernels.raw.observing import Launched, observing_launches

# How long a launch in another thread is held, to see whether the call returns without it.
_HOLD_SECONDS = 0.5
_JOIN_SECONDS = 5.0
# A side stream is kept busy for some 50 ms after each of its first launches, to the same end.
_HOLD_CYCLES, _MOST_HOLDS = 100_000_000, 8


class Watched(NamedTuple):
    outputs: Sequence[Tensor]
    launches: int
    part: Part
    torch_work: int
    # For each output, the ops of torch's that had computed it already.
    known_to_torch: list[list[str]]
    hidden_on: str | None

    @property
    def is_torchs(self) -> bool:
        return bool(self.outputs) and all(self.known_to_torch)


def watched(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    device: torch.device,
    state: Sequence[Tensor] = (),
    *,
    shows_launches: bool = False,
) -> Watched:
    """The function gets copies of the inputs, unless they are `ReusedInputs`. It keeps `state`."""
    if not isinstance(inputs, ReusedInputs):
        inputs = ReusedInputs.of(inputs)
    stragglers = _Stragglers(device)
    with launches.observed() as launched, observing_launches(stragglers.note):
        provenance = Provenance(launched, list(inputs), list(state), shows_launches)
        try:
            with provenance, ReadBacks(provenance):
                result = function(*inputs)
        finally:
            stragglers.has_returned.set()
        outputs = tensors_in(as_outputs(result))
        # These copies are queued on the caller's stream, as the next layer of a model would be.
        at_return = [each.clone() for each in outputs]
        stragglers.wait()
    hidden_on = stragglers.hidden_on
    if not all(map(same_bits, at_return, outputs)):
        hidden_on = hidden_on or "another stream or thread"
    part = max(map(provenance.part_in, outputs), default=Part.NONE)
    if stragglers.has_seen_a_thread:  # Its calls to torch are not seen.
        part = Part.CERTAIN
    known = [provenance.ops_that_gave(each) for each in outputs]
    return Watched(at_return, len(launched), part, provenance.torch_work, known, hidden_on)


class ReusedInputs(list[Any]):
    """Inputs that keep their addresses from call to call, as they do while a harness times."""

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> ReusedInputs:
        return cls(tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, list(inputs)))


class _Stragglers:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._holds: list[torch.cuda.Event] = []
        self._threads = set(threading.enumerate())
        self._caller = threading.current_thread()
        self.has_returned, self._is_released = threading.Event(), threading.Event()
        self.has_seen_a_thread = False
        self.hidden_on: str | None = None
        torch_cuda.Stream.unjoined.clear()

    def note(self, launch: Launched) -> None:
        if self._stream is None:
            torch_cuda.current_stream().note_work()
        elif torch.cuda.current_stream() != self._stream and len(self._holds) < _MOST_HOLDS:
            cuda_sleep(_HOLD_CYCLES)
            self._holds.append(torch.cuda.current_stream().record_event())
        if threading.current_thread() is not self._caller and not self.has_seen_a_thread:
            self.has_seen_a_thread = True
            if self.has_returned.wait(_HOLD_SECONDS):
                self.hidden_on = "another thread"
            self._is_released.set()

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        if torch_cuda.Stream.unjoined or not all(each.query() for each in self._holds):
            self.hidden_on = "another stream"
        for thread in set(threading.enumerate()) - self._threads:
            thread.join(_HOLD_SECONDS)
        if self.has_seen_a_thread:
            self._is_released.wait(_JOIN_SECONDS)
        if self._stream is not None:
            torch.cuda.synchronize()
