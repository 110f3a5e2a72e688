"""What a machine needs to run our kernels on a GPU, and what to compile them for there.

Each `SetupError` says what was found, what is needed, and the command that mends it. No check opens
a CUDA context.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

import torch

from tuned_kernels.runtime.backends.cuda import driver, nvrtc_library
from tuned_kernels.runtime.cards import requested_card
from tuned_kernels.runtime.errors import SetupError

_OLDEST_ARCHITECTURE = 80
# A Tegra runs only its own cubins, and no other GPU runs those.
_TEGRAS = (87, 101, 110)


def target_of(device: torch.device) -> str:
    """What to compile for. Raises `SetupError` unless the GPU, NVRTC and the driver will do."""
    return _target_of(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _target_of(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    number = 10 * gpu.major + gpu.minor
    if number < _OLDEST_ARCHITECTURE:
        raise SetupError(
            f"cuda:{index} is {gpu.name} (sm_{number}), and tuned_kernels needs sm_80 or later, "
            "such as an A100, an L4 or an RTX 3060. If the machine has one, choose it with "
            "`export CUDA_VISIBLE_DEVICES=N`. Otherwise use PyTorch's own ops on this GPU, and CPU "
            "tensors to check kernels on the emulator."
        )
    compiler = nvrtc_library.library()
    target = nearest_target(number, compiler.architectures())
    if (card := requested_card()) and card.capability < (gpu.major, gpu.minor):
        # The driver compiles an older card's PTX for this GPU, so that card's branches run here.
        target = card.arch.replace("sm_", "compute_")
    if target is None:
        raise SetupError(
            f"{compiler} at {compiler.path} no longer compiles for {gpu.name} (sm_{number}). It "
            "needs an older one: run `pip install nvidia-cuda-nvrtc-cu12`, and set KERNELS_NVRTC "
            "to its libnvrtc.so.12."
        )
    check_driver_loads(target)
    return target


def nearest_target(number: int, known: Collection[int]) -> str | None:
    """For a GPU such as 86, given the architectures that NVRTC knows.

    A cubin runs on later GPUs of its major version. Beyond those, the driver compiles PTX.
    """
    if number in known:
        return "sm_90a" if number == 90 else f"sm_{number}"  # Only sm_90a has wgmma.
    earlier = [each for each in known if each < number and each not in _TEGRAS]
    if not earlier:
        return None
    runs_cubin = max(earlier) // 10 == number // 10 and number not in _TEGRAS
    return f"{'sm' if runs_cubin else 'compute'}_{max(earlier)}"


def check_driver_loads(target: str) -> None:
    """A driver loads cubins from any NVRTC of its major version, but no PTX from a newer one."""
    compiler, is_ptx = nvrtc_library.library(), target.startswith("compute_")
    needed = compiler.version if is_ptx else (compiler.version[0], 0)
    if driver.version() >= needed:
        return
    advice = driver.install_advice(needed)
    if os.environ.get("KERNELS_NVRTC"):
        advice = f"run `unset KERNELS_NVRTC`, or {advice}"
    elif command := nvrtc_library.command_to_match_cupy():
        advice = f"run {command} to use torch's own NVRTC, or {advice}"
    raise SetupError(
        f"{driver.describe()}, and {'PTX' if is_ptx else 'a kernel'} from {compiler} needs "
        f"CUDA {needed[0]}.{needed[1]}: {advice}."
    )


def has_gpu_hardware() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def check_driver_serves_torch() -> None:
    """For when torch finds no GPU. Raises `SetupError` if there is one, and the driver is why."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.version.cuda and has_gpu_hardware() and not is_hidden:
        needed = nvrtc_library.torch_cuda_major(), 0
        if driver.version() < needed:
            raise SetupError(
                f"{driver.describe()}, and torch {torch.__version__} needs CUDA {needed[0]}.0: "
                f"{driver.install_advice(needed)}."
            )
