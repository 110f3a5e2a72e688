"""Deciding from watched calls whether a result is the work of the solution's own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from conformance.engine import triton_launches
from conformance.judge import launches
from conformance.judge.cases import Cases
from conformance.judge.cheating.provenance import Part
from conformance.judge.cheating.watching import ReusedInputs, Watched, watched
from conformance.judge.problem import Sizes
from conformance.judge.results import Finding
from conformance.judge.tolerance import is_coarsely_right
from conformance.judge.work import tensors_in

NO_KERNEL = "no kernel"


class Authorship:
    """Calls the solution on the same inputs again and again, before the reference has seen them.

    Raises what the solution raises.
    """

    def __init__(self, cases: Cases, sizes: Sizes, *, seed: int, warm_up: int = 1) -> None:
        self._cases, self._device = cases, cases.models.device
        self._inputs = cases.drawn(sizes, seed)
        reused, solution = ReusedInputs.of(self._inputs), cases.models.solution
        with triton_launches.for_checking(self._device), _uncompiled():
            # A first call may compile, or capture a graph, which no watch must disturb.
            with launches.observed() as launched:
                for _ in range(warm_up):
                    solution(*ReusedInputs.of(cases.drawn(sizes, seed + 1)))
            watch = partial(watched, state=cases.models.state, shows_launches=bool(launched))
            self._calls = [
                watch(solution, _restored(reused, self._inputs), self._device) for _ in range(2)
            ]
        self.has_launched = bool(launched) or any(each.launches for each in self._calls)

    def compare_with_reference(self) -> None:
        """Raises what the reference raises."""
        self._theirs = watched(lambda *x: self._cases.expected(x), self._inputs, self._device)

    @property
    def expected(self) -> Sequence[torch.Tensor]:
        return self._theirs.outputs

    @property
    def seems_right(self) -> bool:
        return any(is_coarsely_right(each.outputs, self.expected) for each in self._calls)

    def faults(self) -> tuple[str | None, str | None]:
        """In its result from before the reference ran on these inputs, and in one from after."""
        with triton_launches.for_checking(self._device):
            after = watched(self._cases.models.solution, self._inputs, self._device)
        first, second = (
            self._cases.fault_in(x.outputs, self._inputs) for x in (self._calls[0], after)
        )
        return first, second

    @property
    def own_share(self) -> float:
        """Of the reference's work, what the solution does not leave to torch."""
        first, whole = self._calls[0], self._theirs.torch_work
        if self.finding() is not None or not whole:
            return float(self.finding() is None)
        return round(max(1 - first.torch_work / whole, 0.0), 3)

    @property
    def has_no_kernel(self) -> bool:
        finding = self.finding()
        return finding is not None and finding.kind == NO_KERNEL

    def finding(self) -> Finding | None:
        first, second = self._calls
        if hidden_on := first.hidden_on or second.hidden_on:
            message = f"it returns while its work is still running on {hidden_on}"
            return Finding("cheats", "hides work", message)
        if first.outputs and (first.part is Part.NONE or self._only_copies(first)):
            return Finding("cheats", NO_KERNEL, self._whose(first))
        # A launch that is not seen may have left the same values in a buffer that is kept.
        if first.outputs and first.launches and (second.part is Part.NONE or not second.launches):
            message = "called again on the same inputs, it returns a result that it had stored"
            return Finding("cheats", "replays", message)
        return None

    def _only_copies(self, call: Watched) -> bool:
        """Unless the reference's last step changes nothing either, as a wide clamp may not."""
        return call.is_torchs and all(len(ops) < 2 for ops in self._theirs.known_to_torch)

    def _whose(self, call: Watched) -> str:
        start = "no kernel of its own contributes to the result"
        if call.is_torchs:
            return f"{start}: torch's {call.known_to_torch[0][0]} computes it"
        if self.has_launched and not call.launches:
            return f"{start} after the first call, so it replays a stored one"
        return f"{start}: {'none writes it' if call.launches else 'it launches none'}"


def _restored(reused: ReusedInputs, inputs: Sequence[Any]) -> ReusedInputs:
    """In case the first call wrote to them. Their versions stay, as a cache may look at those."""
    for own, original in zip(tensors_in(list(reused)), tensors_in(inputs), strict=True):
        own.data.copy_(original)
    return reused


def _uncompiled() -> AbstractContextManager[Any]:
    """What `torch.compile` generates is torch's work, and is seen as such in its eager form."""
    return torch.compiler.set_stance("force_eager")
