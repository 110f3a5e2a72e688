"""A driver with only what CUDA 12.0's has, and a machine around it, for tests without a GPU.

Its signatures and constants are those of that release's `cuda.h`. It runs no kernel, but notes the
bytes that each would find in its parameters.
"""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace
from typing import NamedTuple

import binaries
import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.backends import devices
from tuned_kernels.runtime.backends.cuda import backend as cuda_backend
from tuned_kernels.runtime.backends.cuda import driver, nvrtc, requirements

COOPERATIVE, CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 2, 4, 6
_INVALID_VALUE, _INVALID_CONTEXT = 1, 201
_LAST_LAUNCH_ATTRIBUTE, _LAST_FUNCTION_ATTRIBUTE, _LAST_ELEMENT_TYPE = 10, 15, 12

_HANDLE = POINTER(c_void_p)


class _Attribute(Structure):
    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class _Config(Structure):
    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)),
        *(("stream", c_void_p), ("attributes", POINTER(_Attribute)), ("count", c_uint)),
    )


SIGNATURES = {
    "cuCtxPopCurrent_v2": (_HANDLE,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuFuncGetAttribute": (POINTER(c_int), c_int, c_void_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuLaunchKernelEx": (POINTER(_Config), c_void_p, _HANDLE, _HANDLE),
    "cuMemHostAlloc": (_HANDLE, c_size_t, c_uint),
    "cuModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "cuModuleLoadData": (_HANDLE, c_void_p),
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
}


class Launched(NamedTuple):
    symbol: bytes
    image: bytes
    parameters: list[bytes]
    attributes: dict[int, int]
    sizes: tuple[int, ...]


def tensor_map_of(address):
    return bytes(c_uint64(address)) * 16


class FakeDriver:
    """`exports` stands for the library. A call that is not defined here only succeeds."""

    def __init__(self, version):
        self.version, self.launched, self.load_status, self.has_context = version, [], 0, True
        self._images, self._functions = [], []
        self.exports = SimpleNamespace(**{name: self._export(name) for name in SIGNATURES})

    def _export(self, name):
        def body(*arguments):
            return getattr(self, name, lambda *_: 0)(*arguments) or 0

        callback = ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])(body)
        untyped = ctypes.cast(callback, ctypes.CFUNCTYPE(c_int))
        untyped.argtypes = None  # As in a library that ctypes has loaded.
        return untyped

    def cuDriverGetVersion(self, version):
        version[0] = 1000 * self.version[0] + 10 * self.version[1]

    def cuGetErrorString(self, status, text):
        text[0] = b"the driver's words"

    def cuCtxSetCurrent(self, context):
        self.has_context = True

    def cuMemHostAlloc(self, address, size, flags):
        _MAPPED.append(ctypes.create_string_buffer(size))
        address[0] = ctypes.addressof(_MAPPED[-1])

    def cuModuleLoadData(self, module, image):
        self._images.append(binaries.image_at(image))
        module[0] = len(self._images)
        return self.load_status

    def cuModuleGetFunction(self, function, module, symbol):
        self._functions.append((symbol, self._images[module - 1]))
        function[0] = len(self._functions)

    def cuFuncSetAttribute(self, function, attribute, value):
        return _INVALID_VALUE * (attribute > _LAST_FUNCTION_ATTRIBUTE)

    def cuTensorMapEncodeTiled(self, map, element_type, rank, address, *_):
        ctypes.memmove(map, tensor_map_of(address), 128)
        return _INVALID_VALUE * (map % 64 > 0 or element_type > _LAST_ELEMENT_TYPE)

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        if not self.has_context:
            return _INVALID_CONTEXT
        symbol, image = self._functions[function - 1]
        places = binaries.parameters(image, symbol)
        attributes = {each.id: each.value[0] for each in config[0].attributes[: config[0].count]}
        if bool(pointers) == bool(extra) or max(attributes, default=0) > _LAST_LAUNCH_ATTRIBUTE:
            return _INVALID_VALUE
        if extra:
            if c_size_t.from_address(extra[3]).value != sum(places[-1]):
                return _INVALID_VALUE
            starts = [extra[1] + offset for offset, _ in places]
        else:
            starts = pointers[: len(places)]
        found = [ctypes.string_at(at, size) for at, (_, size) in zip(starts, places, strict=True)]
        sizes = (*config[0].grid, *config[0].block, config[0].shared_bytes)
        self.launched.append(Launched(symbol, image, found, attributes, sizes))
        return 0


_MAPPED = []  # A driver's mapped memory is never freed.


def install(monkeypatch, capability=(9, 0), version=None, name="a test card"):
    """Makes torch report one GPU, and sends CPU tensors to the CUDA back end. Returns the driver.

    Its `version` is by default the oldest that serves the installed NVRTC.
    """
    fake = FakeDriver(version or (nvrtc.library().version[0], 0))
    properties = SimpleNamespace(
        **{"name": name, "major": capability[0], "minor": capability[1]},
        multi_processor_count=132,
        L2_cache_size=50 << 20,
        shared_memory_per_block_optin=(227 if capability >= (8, 0) else 64) << 10,
        max_threads_per_multi_processor=2048,
    )
    for function, result in {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "is_current_stream_capturing": False,
        "get_device_name": name,
        "get_device_properties": properties,
    }.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, result=result: result)
    monkeypatch.setattr(compat, "current_raw_stream", lambda index: 0)
    monkeypatch.setattr(cuda_backend.StoppingFault, "watch", lambda self: None)
    monkeypatch.setattr(driver, "library", lambda: fake.exports)
    monkeypatch.setattr(requirements, "_target_of", requirements._target_of.__wrapped__)
    monkeypatch.setattr(
        compat,
        "empty_strided_cuda",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
    )
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(devices, "_backends", {gpu: (made := cuda_backend.CudaBackend(gpu))})
    devices._backends[torch.device("cpu")] = made
    return fake
