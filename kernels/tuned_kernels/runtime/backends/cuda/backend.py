"""Launching on one GPU: on torch's current stream, with torch's allocator."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.arguments import Computed, Variable, lay_out, offsets
from tuned_kernels.runtime.backends.base import Backend, Extent, Wrapped
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.backends.cuda import driver, nvrtc, requirements
from tuned_kernels.runtime.backends.cuda.faults import StoppingFault, awaited_fault
from tuned_kernels.runtime.cards import Card, requested_card
from tuned_kernels.runtime.faults import FaultRecord, is_synchronous
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.sources import Kernel, Launch
from tuning_db.rows import Gpu

_buffer = driver.LaunchBuffer()


class CudaBackend(Backend):
    runs_ptx = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        real, requested = Card.of_device(torch.cuda.get_device_properties(device)), requested_card()
        self.gpu = Gpu(real.name, real.arch, real.multiprocessors)
        self.card = real.narrowed_to(requested) if requested else real
        self.context = driver.Context(device.index)
        self._functions: dict[Kernel, ctypes.c_void_p] = {}
        record = self.context.allocate_mapped(ctypes.sizeof(FaultRecord))
        self.faults = FaultRecord.from_address(record)
        self._stopping = StoppingFault(self.faults, partial(torch.cuda.synchronize, device))

    def check_setup(self) -> None:
        requirements.target_of(self.device)

    @property
    def target(self) -> str:
        return requirements.target_of(self.device)

    @property
    def toolchain(self) -> str:
        return nvrtc.toolchain()

    def build(self, kernels: Iterable[Kernel]) -> None:
        nvrtc.build((each for each in kernels if each not in self._functions), self.target)

    def add_launch(self, function: Function, launch: Launch, extents: Mapping[int, Extent]) -> None:
        fields, size = lay_out(launch.arguments, self._fault_record)
        kernel = self._load(launch.kernel)
        stream = Variable(f"{function.constant(compat.current_raw_stream)}({self.device.index})")
        header = driver.launch_header(
            launch.blocks,
            launch.threads,
            stream,
            size,
            launch.shared_bytes,
            launch.cluster,
            launch.is_dependent
            and self.card.has_dependent_launch
            and driver.captures_dependent_launches(),
        )
        layout, arguments = function.packing(header + fields)
        if launch.shared_bytes:
            self.context.allow_shared(kernel, self.card.shared_bytes)
        function.add("memory, config, extra = {buffer}.parts", buffer=_buffer)
        function.add(f"{{pack_into}}(memory, 0, {arguments})", pack_into=layout.pack_into)
        passed = "config, {kernel}, None, extra"
        if any(each.alignment > WIDEST_ACCESS for each in launch.arguments):
            starts = offsets(launch.arguments)
            function.add("pointers = {buffer}.pointers[{starts}]", buffer=_buffer, starts=starts)
            passed = "config, {kernel}, pointers, None"
        function.add(
            f"if {{launch}}({passed}): {{retry}}({passed})",
            launch=driver.library().cuLaunchKernelEx,
            kernel=ctypes.c_void_p.from_param(kernel.value),  # Or each call would convert it.
            retry=self.context.launch_as_current,
        )
        if launch.ends_wait:
            function.add("{mark}()", mark=awaited_fault.mark)

    def add_allocation(
        self,
        function: Function,
        name: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        # torch's own compiled code allocates this way too. It skips the dispatcher, which halves
        # the cost, so it is not for when a dispatch mode expects to see the allocation.
        function.add(
            f"{name} = {{dispatched}}() if {{modes}}() else {{direct}}()",
            modes=compat.len_dispatch_stack,
            dispatched=partial(
                torch.empty_strided, shape, strides, dtype=dtype, device=self.device
            ),
            direct=partial(compat.empty_strided_cuda, shape, strides, dtype),
        )

    def encode_tensor_map(
        self,
        address: int,
        itemsize: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
    ) -> bytes:
        return self.context.encode_tensor_map(address, itemsize, sizes, strides, box)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def on_device(self, function: Wrapped) -> Wrapped:
        if torch.cuda.device_count() == 1:
            return function
        index, current_device = self.device.index, compat.current_device

        def run(*arguments: Any) -> Any:
            if current_device() == index:
                return function(*arguments)
            with torch.cuda.device(index):
                return function(*arguments)

        return cast(Wrapped, run)

    def synchronize(self) -> None:
        self._stopping.raise_if_recorded()
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                return  # Waiting would abort the capture.
            try:
                torch.cuda.synchronize()
            finally:
                self._stopping.raise_if_recorded()
            awaited_fault.wait()

    def _fault_record(self, is_awaited: bool) -> int | Variable:
        """The address of the record that a launch reports to. A graph's replay is never awaited."""
        self._stopping.watch()
        stopping = ctypes.addressof(self.faults)

        def unless_captured(gpu: int) -> int:
            is_captured = torch.cuda.is_current_stream_capturing()
            return stopping if is_captured else awaited_fault.address_for_launch(gpu)

        if is_awaited or is_synchronous():
            return Computed.by(unless_captured, Variable(self.device.index))
        return stopping

    def _load(self, kernel: Kernel) -> ctypes.c_void_p:
        if kernel not in self._functions:
            symbol, image = nvrtc.load(kernel, self.target)
            self._functions[kernel] = self.context.load_function(image, symbol)
        return self._functions[kernel]
