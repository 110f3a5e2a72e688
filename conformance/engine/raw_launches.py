"""Declining the launches of a `RawKernel` that the emulator would spend minutes on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from unittest import mock

from torch import Tensor

from tuned_kernels.raw.emulator.kernels import EmulatedKernel
from tuned_kernels.raw.launch import Launch

# A case is sized by its elements, but a block for each short row makes far more threads.
_MANY_THREADS, _MOST_PER_ELEMENT = 1 << 18, 4
_run = EmulatedKernel.run


def for_checking() -> AbstractContextManager[object]:
    return mock.patch.object(EmulatedKernel, "run", _if_affordable)


def _if_affordable(
    kernel: EmulatedKernel, launch: Launch, arguments: Sequence[Tensor | bytes]
) -> None:
    threads = math.prod((*launch.grid, *launch.block))
    elements = max((each.numel() for each in arguments if isinstance(each, Tensor)), default=0)
    if threads > max(_MANY_THREADS, _MOST_PER_ELEMENT * elements):
        raise NotImplementedError("the launch has too many idle threads for the emulator")
    _run(kernel, launch, arguments)
