"""The one kind of variant that is not our kernel: NVIDIA's library, called through torch.

It is the default wherever our kernel is not known to be as fast, and it takes part in tuning.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tuned_kernels.runtime.backends.base import Backend
from tuned_kernels.runtime.layout import same_layout
from tuned_kernels.runtime.parsing import is_switched_on
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config, Delegate, P, Variant


class _Delegating(threading.local):
    """While a vendor variant calls torch, `enable` leaves that thread's calls to PyTorch."""

    is_under_way = False

    def __call__(self, delegate: Delegate, operands: tuple[Any, ...], out: Any) -> Any:
        was_under_way, self.is_under_way = self.is_under_way, True
        try:
            return delegate(operands, out)
        finally:
            self.is_under_way = was_under_way

    @contextmanager
    def to_pytorch(self) -> Iterator[None]:
        """The same for a block, where the host's time matters less."""
        was_under_way, self.is_under_way = self.is_under_way, True
        try:
            yield
        finally:
            self.is_under_way = was_under_way


delegating = _Delegating()


def vendors_are_allowed() -> bool:
    return not is_switched_on("KERNELS_NO_VENDOR")


def with_strides(result: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The layout of torch's result may depend on which library it chose."""
    if result.is_conj() or not same_layout(result.shape, result.stride(), strides):
        return result.new_empty_strided(result.shape, strides).copy_(result)
    return result


class Vendor(Variant[P]):
    """A subclass says what it `takes` and `suits`, and gives the `delegate`."""

    name = "vendor"
    space = {}

    @property
    def sources(self) -> tuple[()]:
        return ()

    def runs_on(self, backend: Backend) -> bool:
        """A library allocates at its first call, which would end the capture of a CUDA graph."""
        is_usable = backend.device.type == "cuda" and vendors_are_allowed()
        return is_usable and not backend.is_capturing()

    def default(self, problem: P) -> Config:
        return {}

    def launches(self, problem: P, config: Config) -> list[Launch]:
        return []
