"""Compiling a launcher's next candidates side by side, which it would compile one in each trial."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from unittest import mock

import torch

from conformance.engine import triton_launches
from conformance.engine.allocation_tracker import AllocationTracker
from conformance.engine.forcing import ForcedConfig, ForcedFunction
from conformance.engine.subject import Subject
from conformance.engine.triton_compiles import Compiles, Job, Listing, roughly_filled
from tuned_kernels import RawKernel
from tuned_kernels.raw import gpu
from tuned_kernels.raw.source import Source
from tuned_kernels.runtime.backends.cuda import requirements
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.workloads import entries


class LauncherCompiles:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started: dict[Choice, Compiles] = {}

    def start(self, subject: Subject, calls: Sequence[Entry], forced: ForcedConfig) -> None:
        triton, raw = listed(subject, calls, forced, self._device)
        builds = [partial(gpu.build, x, requirements.target_of(self._device)) for x in raw]
        self.wait(forced)
        self._started[forced.choice] = Compiles([*triton, *builds])

    def wait(self, forced: ForcedConfig) -> None:
        if compiles := self._started.pop(forced.choice, None):
            compiles.wait()


def listed(
    subject: Subject, calls: Sequence[Entry], forced: ForcedConfig, device: torch.device
) -> tuple[list[Job], list[Source]]:
    """The Triton compiles and the `RawKernel` sources of a dry run, in which neither launches."""
    triton, raw = Listing(), dict[Source, None]()

    def note(kernel: RawKernel, *args: object, **kwargs: object) -> None:
        raw[Source(kernel.code, kernel.name, kernel.options)] = None

    for entry in calls:
        with suppress(Exception):  # Its trial says what is wrong.
            arguments, _ = entries.to_arguments(entry, subject)
            args, kwargs = arguments.made_with(partial(roughly_filled, device=device), device)
            # Either way, what a kernel would have written holds zeros.
            has_triton = triton_launches.is_imported()
            dry = triton.in_place_of_launches() if has_triton else AllocationTracker(0)
            with dry, mock.patch.object(RawKernel, "__call__", note):
                ForcedFunction(subject.function, forced)(*args, **kwargs)
    return triton.jobs, list(raw)
