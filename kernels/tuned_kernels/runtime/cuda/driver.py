"""The few calls that we make to the CUDA driver, through ctypes: wrappers cost microseconds."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from tuned_kernels.runtime.arguments import MAX_PARAMETER_BYTES, Field, Variable
from tuned_kernels.runtime.errors import SetupError

_CAPTURE_MODE_RELAXED = 2
_HOST_ALLOC_PORTABLE_AND_MAPPED = 3
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # Attributes of a launch.
_TENSOR_MAP_BYTES, _SWIZZLE_128, _FETCH_256_BYTES = 128, 3, 3
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 11}  # Of a tensor map, by size: plain bits, or floats as TF32.
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8  # Attributes of a function.


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "CUDA tensors need the NVIDIA driver, and libcuda.so.1 was not found: install it."
        ) from error


def check(status: int, doing: str) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status} in {doing}: {(text.value or b'').decode()}")


def call(function: str, *arguments: object) -> None:
    check(getattr(library(), function)(*arguments), function)


class Context:
    """A device's primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        device, self._handle = c_int(), c_void_p()
        call("cuInit", 0)
        call("cuDeviceGet", byref(device), index)
        call("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def launch_as_current(self, config: object, kernel: object, extra: object) -> None:
        """The second try at a launch: a thread that has not yet used CUDA has no context."""
        call("cuCtxSetCurrent", self._handle)
        call("cuLaunchKernelEx", config, kernel, None, extra)

    def load_function(self, image: bytes, symbol: bytes) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        with self._setting_up():
            call("cuModuleLoadData", byref(module), image)
            call("cuModuleGetFunction", byref(function), module, symbol)
        return function

    def allow_shared(self, function: c_void_p, total_bytes: int) -> None:
        """Lifts a function's limit on shared memory, which is 48 KiB unless it asks for more."""
        static = c_int()
        with self._setting_up():
            call("cuFuncGetAttribute", byref(static), _STATIC_SHARED_BYTES, function)
            dynamic = total_bytes - static.value
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, dynamic)

    def first_parameter(self, function: c_void_p) -> int:
        """Its offset, which is not zero if it needs more alignment than the buffer has."""
        offset = c_size_t()
        with self._setting_up():
            call("cuFuncGetParamInfo", function, c_size_t(0), byref(offset), byref(c_size_t()))
        return offset.value

    def encode_tensor_map(
        self,
        address: int,
        itemsize: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
    ) -> bytes:
        """A `CUtensorMap` of rank 3. Strides are in bytes, and floats are rounded to TF32."""
        memory = ctypes.create_string_buffer(_TENSOR_MAP_BYTES + 64)
        aligned = -(-ctypes.addressof(memory) // 64) * 64
        arguments = (
            *(c_void_p(aligned), _ELEMENT_TYPES[itemsize], 3, c_void_p(address)),
            *(
                (c_uint64 * 3)(*sizes),
                (c_uint64 * 2)(*strides),
                (c_uint32 * 3)(*box),
                (c_uint32 * 3)(1, 1, 1),
            ),
            *(0, _SWIZZLE_128, _FETCH_256_BYTES, 0),
        )
        if library().cuTensorMapEncodeTiled(*arguments):
            with self._setting_up():  # A thread that has not yet used CUDA has no context.
                call("cuTensorMapEncodeTiled", *arguments)
        return ctypes.string_at(aligned, _TENSOR_MAP_BYTES)

    def allocate_mapped(self, size: int) -> int:
        """Zeroed host memory that kernels reach at the same address. It is never freed."""
        address = c_void_p()
        with self._setting_up():
            call("cuMemHostAlloc", byref(address), c_size_t(size), _HOST_ALLOC_PORTABLE_AND_MAPPED)
        ctypes.memset(address, 0, size)
        return address.value or 0

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Makes the context current, and allows calls that would otherwise abort a capture."""
        mode = c_int(_CAPTURE_MODE_RELAXED)
        call("cuCtxPushCurrent_v2", self._handle)
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", byref(mode))
            call("cuCtxPopCurrent_v2", byref(c_void_p()))


def launch_header(
    blocks: int,
    threads: int,
    stream: Variable,
    parameter_bytes: int,
    shared_bytes: int = 0,
    cluster: int = 1,
    overlaps: bool = False,
) -> list[Field]:
    """A `CUlaunchConfig` and the size of the parameters, which follow it in a `LaunchBuffer`."""
    if blocks >= 2**31 or parameter_bytes > MAX_PARAMETER_BYTES:
        raise RuntimeError(
            f"a launch of {blocks} blocks with {parameter_bytes} bytes of arguments is too large"
        )
    grid_block_and_shared = (blocks, 1, 1, threads, 1, 1, shared_bytes, 0)
    count = (cluster > 1) + overlaps
    attributes = ctypes.addressof(_attributes(cluster, overlaps)) if count else 0, count
    return [
        *(("I", number) for number in grid_block_and_shared),
        ("Q", stream),
        *(("Q", number) for number in attributes),
        ("Q", parameter_bytes),
    ]


@cache
def _attributes(cluster: int, overlaps: bool) -> ctypes.Array[Any]:
    """`CUlaunchAttribute`s: an id, padding, and 64 bytes of value. The cache keeps them alive."""
    wanted = [
        *[(_CLUSTER_DIMENSION, 0, cluster, 1, 1)] * (cluster > 1),
        *[(_PROGRAMMATIC_SERIALIZATION, 0, 1)] * overlaps,
    ]
    attribute = ctypes.c_uint32 * 18
    return (attribute * len(wanted))(*(attribute(*each) for each in wanted))


class LaunchBuffer(threading.local):
    """One thread's memory for `cuLaunchKernelEx(config, function, None, extra)`."""

    _HEADER_BYTES = 64

    def __init__(self) -> None:
        memory = (ctypes.c_uint64 * ((self._HEADER_BYTES + MAX_PARAMETER_BYTES) // 8))()
        parameters = ctypes.addressof(memory) + self._HEADER_BYTES
        # CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END
        extra = (c_void_p * 5)(1, parameters, 2, parameters - 8, 0)
        self.parts = memoryview(memory).cast("B"), byref(memory), byref(extra)
