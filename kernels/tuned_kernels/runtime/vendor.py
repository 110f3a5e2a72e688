"""The one kind of variant that is not our kernel: NVIDIA's library, called through torch.

It is never a default. It takes part in tuning, so that tuned dispatch cannot lose to it.
"""

from __future__ import annotations

import os
from pathlib import Path

from tuned_kernels.runtime.backend import Backend
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config, P, Variant


def vendors_are_allowed() -> bool:
    return os.environ.get("KERNELS_NO_VENDOR", "0") in ("", "0")


class Vendor(Variant[P]):
    """A subclass says what it `takes`, and gives the `delegate`."""

    name = "vendor"
    source = Path(__file__)
    space = {}

    def runs_on(self, backend: Backend) -> bool:
        return backend.device.type == "cuda" and vendors_are_allowed()

    def suits(self, problem: P) -> bool:
        return False

    def default(self, problem: P) -> Config:
        return {}

    def launches(self, problem: P, config: Config) -> list[Launch]:
        return []
