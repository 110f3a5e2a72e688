"""Which of this machine's GPUs a `--gpu` name means."""

from __future__ import annotations

import torch

from tuned_kernels.runtime.backends.cuda import requirements
from tuner.errors import UsageProblem
from tuner.gpu_names import answers_to

_TRY_EMULATED = "Use --gpu emulated to try the tuner without one."


def find_devices(wanted: str | None) -> list[torch.device]:
    """Every GPU that answers to the name, or with no name, every GPU."""
    if wanted is not None and wanted.lower() == "emulated":
        return [torch.device("cpu")]
    prefix = f"--gpu {wanted}: " if wanted is not None else ""
    names = installed_gpus()
    if not names:
        build = "" if torch.version.cuda else f" that torch {torch.__version__} can use"
        raise UsageProblem(f"{prefix}this machine has no CUDA device{build}. {_TRY_EMULATED}")
    matching = [n for n, name in enumerate(names) if wanted is None or answers_to(name, wanted)]
    if not matching:
        found = " and ".join(dict.fromkeys(names))
        raise UsageProblem(f"{prefix}this machine has no such GPU, but {found}. {_TRY_EMULATED}")
    return [torch.device("cuda", index) for index in matching]


def installed_gpus() -> list[str]:
    """Raises `SetupError` if the driver keeps them from torch."""
    if not torch.cuda.is_available():
        requirements.check_driver_serves_torch()
        return []
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
