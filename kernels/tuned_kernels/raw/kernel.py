"""`RawKernel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.raw import gpu
from tuned_kernels.raw.emulator import kernels as emulated
from tuned_kernels.raw.launch import Launch, checked_launch
from tuned_kernels.raw.signature import Parameter, bind
from tuned_kernels.raw.source import Source
from tuned_kernels.runtime.backends.cuda.backend import CudaBackend
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.backends.emulator.backend import EmulatorBackend
from tuned_kernels.runtime.cards import Card


class _Loaded(Protocol):
    parameters: list[Parameter]
    card: Card

    def run(self, launch: Launch, arguments: Sequence[Tensor | bytes]) -> None: ...


class RawKernel:
    """A kernel from your own CUDA source, called as a `cupy.RawKernel` is.

        scale = kernels.RawKernel(source, "scale")
        scale((blocks,), (256,), (x, out, 2.0, x.numel()))

    On CUDA tensors it runs on torch's current stream. On CPU tensors it runs on the emulator, which
    raises `KernelFault` at a bad access, a race or a missed barrier. It is compiled at its first
    call on each device.

    Args:
        code: The CUDA source.
        name: The kernel's name. It may have a namespace and template arguments, as in
            `"scale<float, 4>"`, and the kernel need not be `extern "C"`.
        options: NVRTC's options, such as `"-DTILE=32"`, `"-Icsrc"` and `"--use_fast_math"`.
            Those that only nvcc needs, such as `"-O3"` and `"-gencode"`, are left out.
        backend: `"nvrtc"` or `"nvcc"`, as for CuPy. Either way, NVRTC compiles the kernel.
        enable_cooperative_groups: Whether to launch so that the whole grid can synchronise.
    """

    def __init__(
        self,
        code: str,
        name: str,
        options: Sequence[str] = (),
        backend: str = "nvrtc",
        *,
        enable_cooperative_groups: bool = False,
    ) -> None:
        if not isinstance(options, list | tuple):
            raise TypeError(f"RawKernel: options must be a tuple of strings, not {options!r}")
        if backend not in ("nvrtc", "nvcc"):
            raise ValueError(f'RawKernel: backend must be "nvrtc" or "nvcc", not {backend!r}')
        self._source = Source(code, name, tuple(options))
        self.enable_cooperative_groups = bool(enable_cooperative_groups)

    @property
    def code(self) -> str:
        return self._source.code

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def options(self) -> tuple[str, ...]:
        return self._source.options

    def __repr__(self) -> str:
        return f"<RawKernel {self.name}>"

    def __call__(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
    ) -> None:
        """Launches the kernel. A grid of no blocks launches nothing.

        Args:
            grid: The number of blocks, in one to three dimensions.
            block: The number of threads in a block, in one to three dimensions.
            args: A tensor, a CuPy array or None for each pointer, and a number for each number.
            shared_mem: The bytes of dynamic shared memory for each block.
        """
        if is_dynamo_compiling():
            from tuned_kernels.raw.dynamo import between_graphs

            return between_graphs(self, grid, block, args, shared_mem)
        if not isinstance(args, list | tuple):
            raise TypeError(
                f"{self.name}: args must be a tuple of the kernel's arguments, not a "
                f"{type(args).__name__}"
            )
        loaded = self._loaded(self._device_of(args))
        is_cooperative = self.enable_cooperative_groups
        launch = checked_launch(
            self.name, loaded.card, grid, block, shared_mem, is_cooperative=is_cooperative
        )
        arguments = bind(self.name, loaded.parameters, args)
        if all(launch.grid):
            loaded.run(launch, arguments)
        return None

    def compile(self, *, device: str | torch.device | None = None) -> None:
        """Compiles the kernel now, for the GPU if there is one, or else for the emulator."""
        self._loaded(self._device_of(()) if device is None else torch.device(device))

    def _loaded(self, device: torch.device) -> _Loaded:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{self.name} runs on CUDA or CPU tensors, not on {device}")
        backend = backend_for(device)
        if isinstance(backend, CudaBackend):
            return gpu.load(self._source, backend)
        if isinstance(backend, EmulatorBackend):
            backend.warn_once()
        return emulated.load(self._source)

    def _device_of(self, args: Sequence[Any]) -> torch.device:
        devices: dict[torch.device, int] = {}
        for number, each in enumerate(args):
            if isinstance(each, Tensor):
                devices.setdefault(each.device, number)
            elif hasattr(each, "__cuda_array_interface__"):
                devices.setdefault(torch.device("cuda", each.__dlpack_device__()[1]), number)
        if len(devices) > 1:
            places = ", and ".join(f"argument {n} is on {each}" for each, n in devices.items())
            raise ValueError(f"{self.name} needs its tensors on one device, but {places}")
        if devices:
            return next(iter(devices))
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
