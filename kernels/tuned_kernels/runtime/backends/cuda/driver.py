"""The few calls that we make to the CUDA driver, through ctypes: wrappers cost microseconds.

CUDA 12.0's driver has every call, attribute and constant that is used here.
"""

from __future__ import annotations

import ctypes
import struct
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
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 2, 4, 6  # Attributes of a launch.
_TENSOR_MAP_BYTES, _SWIZZLE_128, _FETCH_128_BYTES, _FETCH_256_BYTES = 128, 3, 2, 3
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 11}  # Of a tensor map, by size: plain bits, or floats as TF32.
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8  # Attributes of a function.
# An invalid image, none for this GPU, no compiler for PTX, too new a PTX, and that compiler off.
_REFUSED_IMAGE = (200, 209, 221, 222, 223)
# The first series of drivers for each major version of CUDA.
_SERIES = {(12, 0): 525, (13, 0): 580}


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SetupError(
            f"CUDA tensors need the NVIDIA driver, and libcuda.so.1 cannot be loaded ({error}): "
            f"{install_advice()}. Start a container with `docker run --gpus all`."
        ) from error


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports. This initialises nothing."""
    number = c_int()
    call("cuDriverGetVersion", byref(number))
    return number.value // 1000, number.value % 1000 // 10


def describe() -> str:
    return "The NVIDIA driver supports CUDA {}.{}".format(*version())


def install_advice(needed: tuple[int, int] | None = None) -> str:
    series = _SERIES.get(needed) if needed else None
    wanted = f"driver {series} or later" if series else "the newest driver"
    return f"install {wanted} (on Ubuntu, `sudo ubuntu-drivers install`)"


def captures_dependent_launches() -> bool:
    """Whether a CUDA graph can hold a launch that may start before the last one ends."""
    return version() >= (12, 3)


def check(status: int, doing: str) -> None:
    if not status:
        return
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    message = f"CUDA error {status} in {doing}: {(text.value or b'').decode()}"
    if status in _REFUSED_IMAGE:
        raise SetupError(
            f"{describe()}, and refused a compiled kernel ({message}). It needs to be as new as "
            f"NVRTC, whose version `python -m tuner doctor` prints: {install_advice()}."
        )
    raise RuntimeError(message)


def call(function: str, *arguments: object) -> None:
    check(getattr(library(), function)(*arguments), function)


class Context:
    """A device's primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        device, self._handle = c_int(), c_void_p()
        call("cuInit", 0)
        call("cuDeviceGet", byref(device), index)
        call("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def launch_as_current(self, *arguments: object) -> None:
        """The second try at a launch: a thread that has not yet used CUDA has no context."""
        call("cuCtxSetCurrent", self._handle)
        call("cuLaunchKernelEx", *arguments)

    def launch(
        self,
        function: c_void_p,
        sizes: Sequence[int],
        stream: int,
        parameters: Sequence[bytes],
        is_cooperative: bool,
    ) -> None:
        """For a launch that no plan holds. `sizes` are the grid's, the block's and shared bytes."""
        attributes = _attributes(1, is_dependent=False, is_cooperative=is_cooperative)
        where = ctypes.addressof(attributes) if attributes else 0
        config = struct.pack("7IQQQ", *sizes, stream, where, len(attributes))
        arguments = config, function, (c_char_p * len(parameters))(*parameters), None
        if library().cuLaunchKernelEx(*arguments):
            self.launch_as_current(*arguments)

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
        # A box's line that straddles two of L2's would make the wider fetch bring up to four.
        fetch = _FETCH_128_BYTES if strides[0] % 128 else _FETCH_256_BYTES
        arguments = (
            *(c_void_p(aligned), _ELEMENT_TYPES[itemsize], 3, c_void_p(address)),
            *(
                (c_uint64 * 3)(*sizes),
                (c_uint64 * 2)(*strides),
                (c_uint32 * 3)(*box),
                (c_uint32 * 3)(1, 1, 1),
            ),
            *(0, _SWIZZLE_128, fetch, 0),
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
    is_dependent: bool = False,
) -> list[Field]:
    """A `CUlaunchConfig` and the size of the parameters, which follow it in a `LaunchBuffer`."""
    if blocks >= 2**31 or parameter_bytes > MAX_PARAMETER_BYTES:
        raise RuntimeError(
            f"a launch of {blocks} blocks with {parameter_bytes} bytes of arguments is too large"
        )
    grid_block_and_shared = (blocks, 1, 1, threads, 1, 1, shared_bytes, 0)
    count = (cluster > 1) + is_dependent
    attributes = ctypes.addressof(_attributes(cluster, is_dependent)) if count else 0, count
    return [
        *(("I", number) for number in grid_block_and_shared),
        ("Q", stream),
        *(("Q", number) for number in attributes),
        ("Q", parameter_bytes),
    ]


@cache
def _attributes(
    cluster: int, is_dependent: bool, is_cooperative: bool = False
) -> ctypes.Array[Any]:
    """`CUlaunchAttribute`s: an id, padding, and 64 bytes of value. The cache keeps them alive."""
    wanted = [
        *([(_COOPERATIVE, 0, 1)] if is_cooperative else []),
        *([(_CLUSTER_DIMENSION, 0, cluster, 1, 1)] if cluster > 1 else []),
        *([(_PROGRAMMATIC_SERIALIZATION, 0, 1)] if is_dependent else []),
    ]
    attribute = ctypes.c_uint32 * 18
    return (attribute * len(wanted))(*(attribute(*each) for each in wanted))


class LaunchBuffer(threading.local):
    """One thread's memory for `cuLaunchKernelEx(config, function, pointers, extra)`.

    With `extra`, the driver copies the parameters as one block. That is right only while none is
    aligned to more than 16 bytes, as the GPU's own block starts at no rounder an address: on sm_90
    a tensor map that comes first lies at offset 48. With `pointers`, the driver puts each parameter
    where the compiled kernel wants it.
    """

    _HEADER_BYTES = 64

    def __init__(self) -> None:
        memory = (ctypes.c_uint64 * ((self._HEADER_BYTES + MAX_PARAMETER_BYTES) // 8))()
        parameters = ctypes.addressof(memory) + self._HEADER_BYTES
        # CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END
        extra = (c_void_p * 5)(1, parameters, 2, parameters - 8, 0)
        self.parts = memoryview(memory).cast("B"), byref(memory), byref(extra)
        self.pointers = _Pointers(parameters)


class _Pointers(dict[tuple[int, ...], object]):
    """By the offsets of a kernel's parameters in the buffer, an array of their addresses."""

    def __init__(self, start: int) -> None:
        self._start = start

    def __missing__(self, offsets: tuple[int, ...]) -> object:
        self[offsets] = byref((c_void_p * len(offsets))(*(self._start + at for at in offsets)))
        return self[offsets]
