"""Which back end serves a device."""

from __future__ import annotations

import threading

import torch

from tuned_kernels.runtime.backends.base import Backend

_backends: dict[torch.device, Backend] = {}
_creating = threading.Lock()


def backend_for(device: torch.device) -> Backend:
    """The CUDA back end for a GPU, and the emulator for the CPU."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if device not in _backends:
        with _creating:
            if device not in _backends:
                _backends[device] = _create(device)
    return _backends[device]


def _create(device: torch.device) -> Backend:
    if device.type == "cuda":
        from tuned_kernels.runtime.backends.cuda.backend import CudaBackend

        return CudaBackend(device)
    from tuned_kernels.runtime.backends.emulator.backend import EmulatorBackend

    return EmulatorBackend()


def synchronize() -> None:
    """Waits for every kernel launched so far, and raises the error of a bad index that one met."""
    for backend in list(_backends.values()):
        backend.synchronize()
