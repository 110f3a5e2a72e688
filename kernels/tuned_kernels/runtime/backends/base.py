"""What the runtime asks of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from tuned_kernels.runtime.arguments import Variable
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.faults import FaultRecord
from tuned_kernels.runtime.sources import Kernel, Launch
from tuning_db.rows import Gpu

Wrapped = TypeVar("Wrapped", bound=Callable[..., Any])


class Extent(NamedTuple):
    """The memory that a kernel may touch behind the address in one slot."""

    size_bytes: int | Variable
    writable: bool


class Backend(ABC):
    device: torch.device
    gpu: Gpu  # Whose tuned rows it reads.
    card: Card  # What its launches must keep within.
    faults: FaultRecord
    runs_ptx = False  # The emulator needs a form of each kernel in plain C++.

    @property
    @abstractmethod
    def toolchain(self) -> str:
        """The compiler and its version."""

    @abstractmethod
    def check_setup(self) -> None:
        """Raises `SetupError` if our kernels cannot run here. A user's own launcher still may."""

    @abstractmethod
    def build(self, kernels: Iterable[Kernel]) -> None:
        """Compiles into the disk cache, in parallel, those kernels that it lacks."""

    @abstractmethod
    def add_launch(self, function: Function, launch: Launch, extents: Mapping[int, Extent]) -> None:
        """Loads a kernel that has been built, and makes `function` launch it."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all launches, and raises any fault that they recorded."""

    def add_allocation(
        self,
        function: Function,
        name: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        """Makes `function` put a new tensor in the variable `name`."""
        empty = partial(torch.empty_strided, shape, strides, dtype=dtype, device=self.device)
        function.add(f"{name} = {{empty}}()", empty=empty)

    def encode_tensor_map(
        self,
        address: int,
        itemsize: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
    ) -> bytes:
        """See `tensor_maps.py`."""
        raise NotImplementedError(f"{self.gpu.name} has no TMA")

    def is_capturing(self) -> bool:
        """Whether launches now go into a CUDA graph."""
        return False

    def on_device(self, function: Wrapped) -> Wrapped:
        """`function`, made to run with this back end's device as the current one."""
        return function
