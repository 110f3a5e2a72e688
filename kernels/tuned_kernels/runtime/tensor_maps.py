"""Kernel arguments that describe a tensor to TMA."""

from __future__ import annotations

from functools import lru_cache

from tuned_kernels.runtime.arguments import Argument, Computed, slot_value
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.operands import TensorInfo

LINE_BYTES = 128
NO_TENSOR_MAP = Argument("TensorMap", (("128s", b""),), 64)


def tensor_map(
    tensor: TensorInfo, sizes: tuple[int, int, int], strides: tuple[int, int], box_lines: int
) -> Argument:
    """Boxes are `box_lines` swizzled lines. `sizes` start with the dimension whose stride is 1."""
    itemsize = tensor.dtype.itemsize
    steps, box = [stride * itemsize for stride in strides], (LINE_BYTES // itemsize, box_lines, 1)

    # A map holds an address. The allocator hands out the same few, and a model has one per layer.
    @lru_cache(maxsize=256)
    def encode(address: int) -> bytes:
        return backend_for(tensor.device).encode_tensor_map(address, itemsize, sizes, steps, box)

    address = slot_value(tensor.slot, tensor.start)
    return Argument("TensorMap", (("128s", Computed.by(encode, address)),), 64)
