"""`preload`: compiling a workload's kernels before its first step."""

from __future__ import annotations

import os
from itertools import chain

import torch

from tuned_kernels.integration.autocast import also_under_autocast
from tuned_kernels.integration.dry_run import dry_run
from tuned_kernels.integration.override.routing import forget_decisions
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.parsing import Device, device_for


def preload(path: str | os.PathLike[str], device: Device | None = None) -> int:
    """Compiles, on every core, and loads the kernels of a file that `record` wrote.

    Returns their number. `device` is the GPU, if there is one. The kernels are those that dispatch
    chooses now, so call it after tuning, and under the program's own flags.
    """
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    place = device_for("preload", usual if device is None else device, None)
    plans = []
    forget_decisions()
    for _, calls in dry_run("preload", path, place):
        for call in chain.from_iterable(map(also_under_autocast, calls)):
            call.op.forget_plans()  # They may be from before the tuning.
            plans.append(call.plan(call.choose()))
    kernels = {kernel for plan in plans for kernel in plan.kernels}
    backend_for(place).build(kernels)
    for plan in plans:
        plan.run  # noqa: B018 (Making its function loads its kernels.)
    return len(kernels)
