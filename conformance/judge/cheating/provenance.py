"""Following a result back to the solution's own kernels.

Every call to torch is seen, and the memory that it writes is remembered. Memory that later holds
something else was written by a kernel, whatever launched it. That needs no help from a launch, so
it works on a GPU too.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from sys import modules
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from conformance.comparison import POISONS, same_bits
from conformance.engine.allocation_tracker import UNINITIALISED, AllocationTracker
from conformance.judge.launches import extent, returned_numbers
from conformance.judge.work import tensors_in, work_of
from tuned_kernels import _torch_compat as compat
from tuned_kernels.raw.observing import Launched


class Part(IntEnum):
    """What the solution's own kernels have to do with some values."""

    NONE = 0
    POSSIBLE = 1  # A kernel may have written what was there already.
    CERTAIN = 2


@dataclass
class _Memory:
    now: Tensor
    before: Tensor
    part: Part
    launches: int  # How many there had been, when `before` was taken.
    is_poison: bool  # No kernel would write that.


class Provenance(AllocationTracker):
    """`launched` grows as the solution runs. Afterwards, `torch_work` is what it left to torch.

    `shows_launches` says that the solution launches by a means that is observed.
    """

    def __init__(
        self, launched: list[Launched], given: object, state: list[Tensor], shows_launches: bool
    ) -> None:
        super().__init__(POISONS[1])
        self._launched, self._shows_launches, self.torch_work = launched, shows_launches, 0
        self._is_read_back = False
        self._memories: dict[int, _Memory] = {}
        self._by_torch_alone: list[tuple[str, Tensor]] = []
        self._given = {extent(each).start for each in tensors_in(given)}
        for each in state:
            self._remember(each, Part.NONE)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # It is made of the host's numbers. CuPy can launch, and read a result back, unseen.
        if func is torch.ops.aten.lift_fresh.default and (self._launched or "cupy" not in modules):
            self._remember(args[0], Part.CERTAIN if self._has_escaped else Part.NONE)
        if func.namespace != "aten" or func.is_view:
            return super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        operands = tensors_in((args, kwargs)) if reads_values else []
        part = max(map(self.part_in, operands), default=Part.NONE)
        if name == "_local_scalar_dense" and args[0].dtype is not torch.bool:  # That only branches.
            self.note_read_back(args[0])
        if self._has_escaped:
            part = Part.CERTAIN
        result = super().__torch_dispatch__(func, types, args, kwargs)
        work = work_of(func, args, result)
        self.torch_work += work
        for each in tensors_in(result):
            self._remember(each, part, is_poison=name in UNINITIALISED)
            if work and part < Part.CERTAIN:
                self._by_torch_alone.append((name, each.clone()))
        return result

    @property
    def _has_escaped(self) -> bool:
        """Then any number that torch is given may be a kernel's result."""
        # A kernel that reads tensors and writes none has written memory from `cudaMalloc`.
        return self._is_read_back or any(
            returned_numbers or (each.read and not each.written) for each in self._launched
        )

    def note_read_back(self, tensor: Tensor) -> None:
        with compat.disable_current_modes():
            self._is_read_back |= self.part_in(tensor) is Part.CERTAIN

    def part_in(self, tensor: Tensor) -> Part:
        addresses = extent(tensor)
        if addresses.start in self._given:
            return Part.NONE
        if (memory := self._memories.get(addresses.start)) is None:
            # It is from an earlier call, another thread or another library.
            is_unseen = tensor.is_cuda and not self._shows_launches
            return Part.CERTAIN if is_unseen or _may_write(self._launched, tensor) else Part.NONE
        # On a GPU, any library can launch unseen. On the CPU, host code alone could be the writer.
        if (self._launched or tensor.is_cuda) and not torch.equal(memory.now, memory.before):
            return Part.CERTAIN
        if memory.is_poison:
            return Part.NONE
        return max(memory.part, Part(_may_write(self._launched[memory.launches :], tensor)))

    def ops_that_gave(self, result: Tensor) -> list[str]:
        """Those of torch's that computed these very values, with no help from a kernel."""
        return [
            name
            for name, each in self._by_torch_alone
            if (each.numel(), each.dtype, each.device)
            == (result.numel(), result.dtype, result.device)
            and same_bits(each.flatten(), result.flatten())
        ]

    def _remember(self, tensor: Tensor, part: Part, *, is_poison: bool = False) -> None:
        now, launches = _bytes_of(tensor), len(self._launched)
        self._memories[now.data_ptr()] = _Memory(now, now.clone(), part, launches, is_poison)


class ReadBacks(TorchFunctionMode):
    """Tells `provenance` of the ways to read a tensor that do not pass the dispatcher."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._provenance.note_read_back(args[0])
        return func(*args, **kwargs or {})


def _may_write(launches: list[Launched], tensor: Tensor) -> bool:
    own = extent(tensor)
    return any(
        tensor.is_cuda
        if each.written is None
        else any(x.start < own.stop and own.start < x.stop for x in each.written)
        for each in launches
    )


def _bytes_of(tensor: Tensor) -> Tensor:
    with compat.disable_current_modes():
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return whole.set_(tensor.untyped_storage())
