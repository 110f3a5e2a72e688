"""The one kind of variant that is not our kernel: NVIDIA's library, called through torch.

It is never a default. It takes part in tuning, so that tuned dispatch cannot lose to it.
"""

from __future__ import annotations

import threading
from typing import Any

from tuned_kernels.runtime.backends.base import Backend
from tuned_kernels.runtime.parsing import is_switched_on
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config, Delegate, P, Variant


class _Delegating(threading.local):
    """While a vendor variant calls torch, `enable` leaves that thread's calls to PyTorch."""

    is_under_way = False

    def __call__(self, delegate: Delegate, operands: tuple[Any, ...], out: Any) -> Any:
        self.is_under_way = True
        try:
            return delegate(operands, out)
        finally:
            self.is_under_way = False


delegating = _Delegating()


def vendors_are_allowed() -> bool:
    return not is_switched_on("KERNELS_NO_VENDOR")


class Vendor(Variant[P]):
    """A subclass says what it `takes`, and gives the `delegate`."""

    name = "vendor"
    space = {}

    @property
    def sources(self) -> tuple[()]:
        return ()

    def runs_on(self, backend: Backend) -> bool:
        return backend.device.type == "cuda" and vendors_are_allowed()

    def suits(self, problem: P) -> bool:
        return False

    def default(self, problem: P) -> Config:
        return {}

    def launches(self, problem: P, config: Config) -> list[Launch]:
        return []
