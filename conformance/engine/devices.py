"""Choosing where cases run."""

from __future__ import annotations

import torch

from tuned_kernels.runtime.backends.cuda import nvrtc, requirements
from tuned_kernels.runtime.backends.emulator import compiler
from tuned_kernels.runtime.cards import requested_card


class WrongMachine(RuntimeError):
    """The run cannot use the device that was asked for, or that is there."""


def choose_device(wanted: str | torch.device | None) -> torch.device:
    """The GPU wherever there is one: the CPU has to be asked for. Opens no CUDA context."""
    if wanted is None:
        if torch.cuda.is_available():
            return torch.device("cuda")
        requirements.check_driver_serves_torch()
        if requirements.has_gpu_hardware():
            raise WrongMachine(
                f"this machine has a GPU, but {_why_no_cuda()}. Fix that, or ask for the device "
                '"cpu" to check without it.'
            )
        return torch.device("cpu")
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f'device must be "cuda" or "cpu", not {wanted!r}')
    if device.type == "cuda" and not torch.cuda.is_available():
        requirements.check_driver_serves_torch()
        raise WrongMachine(f'device {device}: {_why_no_cuda()}. Use "cpu" to check without a GPU.')
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise WrongMachine(f"device {device}: there are {torch.cuda.device_count()} GPUs")
    return device


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} is a build without CUDA "
            "(`pip install --force-reinstall torch` installs one with it)"
        )
    return "torch finds no CUDA device (see the driver and CUDA_VISIBLE_DEVICES)"


def indexed(device: torch.device, *, other: bool = False) -> torch.device:
    """The device as its tensors name it. With `other`, the next GPU, if there are several."""
    if device.type != "cuda":
        return torch.device("cpu")
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", (index + other) % torch.cuda.device_count())


def describe(device: torch.device, *, ours: bool) -> str:
    """The back end, for a summary. Raises `SetupError` if our kernels cannot run there."""
    if device.type == "cpu":
        return f"the emulator ({toolchain(device)}){_limits()}" if ours else "the CPU"
    place = f"CUDA on {torch.cuda.get_device_name(device)}"
    return f"{place} ({toolchain(device)}){_limits()}" if ours else place


def _limits() -> str:
    if not (card := requested_card()):
        return ""
    clusters = f"clusters of {card.max_cluster}" if card.max_cluster > 1 else "no clusters"
    shared = f"{card.shared_bytes >> 10} KiB of shared memory for a block"
    return f", within the limits of {card.name} ({card.arch}, {shared}, {clusters})"


def toolchain(device: torch.device) -> str:
    """Our kernels' compiler for the device, or a `SetupError`. Opens no CUDA context."""
    if device.type != "cuda":
        return compiler.toolchain()
    requirements.target_of(device)
    return nvrtc.toolchain()


def is_usable(device: torch.device) -> bool:
    """False once an illegal access has poisoned the CUDA context."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
