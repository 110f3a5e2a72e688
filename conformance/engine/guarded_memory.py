"""Tensors between guard bytes, built in place so that no move to a device changes their layout."""

from __future__ import annotations

import mmap
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.comparison import POISONS, bits, resolved
from conformance.recipes import Recipe
from conformance.values import Fill
from tuned_kernels import _torch_compat as compat

# Wide enough to absorb a whole unmasked block, which would otherwise crash the process.
GUARD_BYTES = 16 << 10

CHANGED = "it changed"
_MAP_NORESERVE = 0x4000
# Many large tensors would grow the heap beyond the machine's memory, and then no fork succeeds.
_MAPPED_BYTES = 1 << 20


def shares_storage(first: Tensor, second: Tensor) -> bool:
    if not (first.layout == second.layout == torch.strided and first.numel() and second.numel()):
        return False
    memory = first.untyped_storage()
    return 0 <= second.data_ptr() - memory.data_ptr() < memory.nbytes()


class Guarded:
    """`size` bytes with a guard on either side. All of it starts as `poison`."""

    def __init__(self, size: int, device: torch.device, poison: int) -> None:
        self.size, self.poison = size, poison
        self.buffer = torch.full(
            (size + 2 * GUARD_BYTES,), poison, dtype=torch.uint8, device=device
        )

    def view(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> Tensor:
        """A tensor whose storage is the bytes between the guards, and no more."""
        storage = self.buffer.untyped_storage()[GUARD_BYTES : GUARD_BYTES + self.size]
        tensor = torch.empty(0, dtype=dtype, device=self.buffer.device)
        return tensor.set_(storage, offset, tuple(shape), tuple(strides))

    def breach(self) -> str | None:
        """Where a guard was first written, if one was."""
        end = GUARD_BYTES + self.size
        guards = torch.cat((self.buffer[:GUARD_BYTES], self.buffer[end:])) != self.poison
        if not guards.any():
            return None
        first = int(guards.nonzero()[0]) - GUARD_BYTES
        return f"{-first} bytes before its start" if first < 0 else f"{first} bytes past its end"


def is_far(recipe: Recipe) -> bool:
    """Whether the tensor is a few elements in a vast storage, of which only they are touched."""
    return recipe.extent > 2**30 and recipe.extent > 64 * recipe.numel


def footprint(recipe: Recipe) -> int:
    """The bytes of a device's memory that a `Placed` takes."""
    return 2 * recipe.extent * recipe.dtype.itemsize


class Placed:
    """A recipe made real, with a copy of its memory against which any change shows."""

    def __init__(self, recipe: Recipe, device: torch.device, poison: int) -> None:
        self.recipe = recipe
        device = torch.device("cpu") if recipe.on_host else device
        geometry = recipe.shape, recipe.strides, recipe.offset
        # A gap in an index reads as -1, so a kernel that uses it stays within a guard.
        self._poison = poison if recipe.dtype.is_floating_point else POISONS[0]
        if is_far(recipe):
            plain = _far_tensor(recipe, device)
            self._memory = bits(plain)
        else:
            memory = Guarded(recipe.extent * recipe.dtype.itemsize, device, self._poison)
            plain = memory.view(recipe.dtype, *geometry)
            self._memory = memory.buffer
        repeats = zip(recipe.shape, recipe.strides, strict=True)
        distinct = [size if stride else min(size, 1) for size, stride in repeats]
        self._distinct = plain.as_strided(distinct, recipe.strides)
        self.tensor = _transformed(plain, recipe)
        self._saved = self._memory.clone()

    def fill(self, seed: int, generate_on: torch.device) -> None:
        """Gives the tensor new values, and saves them as the ones that must not change."""
        recipe, rows = self.recipe, self._distinct.movedim(self.recipe.along, -1)
        generator = torch.Generator(generate_on)
        generator.manual_seed(zlib.crc32(f"{seed} {recipe.name}".encode()))
        if rows.numel():
            values = recipe.values(Fill(tuple(rows.shape), recipe.dtype, generator))
            bits(rows).copy_(bits(resolved(_transformed(values.to(recipe.dtype), recipe))))
        self._saved.copy_(self._memory)
        torch.autograd.graph.increment_version(self.tensor)

    def on(self, device: torch.device) -> Tensor:
        """The saved values, in the same layout, on any device."""
        if self.tensor.device == device or self.recipe.on_host:
            return self.tensor
        twin = Placed(self.recipe, device, self._poison)
        twin._memory.copy_(self._saved)
        return twin.tensor

    def blank(self) -> None:
        bits(self._distinct).zero_()

    def restore(self) -> None:
        self._memory.copy_(self._saved)

    def change(self, *, apart_from: Tensor | None = None) -> str | None:
        """What has changed since `fill`, leaving aside the elements of one view of the memory."""
        if torch.equal(self._memory, self._saved):
            return None
        name, is_target = self.recipe.name, False
        if apart_from is not None:
            is_target = shares_storage(self.tensor, apart_from)
        if is_far(self.recipe):
            return None if is_target else f"{CHANGED} {name}"
        changed = self._memory != self._saved
        if apart_from is not None and is_target:
            self._bytes_of(apart_from, changed).fill_(False)
        if self._bytes_of(self.tensor, changed).any():
            return f"{CHANGED} {name}"
        return f"it wrote beside the elements of {name}" if changed.any() else None

    def _bytes_of(self, view: Tensor, mask: Tensor) -> Tensor:
        size = view.dtype.itemsize
        strides = [*(stride * size for stride in view.stride()), 1]
        return mask.as_strided(
            (*view.shape, size), strides, GUARD_BYTES + view.storage_offset() * size
        )


def unfilled(recipe: Recipe, device: torch.device) -> Tensor:
    """A tensor laid out as a `Placed` one is, on memory that is never written."""
    device = torch.device("cpu") if recipe.on_host else device
    if is_far(recipe) and device.type == "cpu":
        return _transformed(_far_tensor(recipe, device), recipe)
    size = recipe.extent * recipe.dtype.itemsize
    if device.type == "cpu" and size >= _MAPPED_BYTES:
        memory = _unreserved(size).view(recipe.dtype)
    else:
        memory = torch.empty(recipe.extent, dtype=recipe.dtype, device=device)
    return _transformed(memory.as_strided(recipe.shape, recipe.strides, recipe.offset), recipe)


def _transformed(tensor: Tensor, recipe: Recipe) -> Tensor:
    if not recipe.lazy:
        return tensor
    return tensor.conj() if tensor.is_complex() else compat.neg_view(tensor)


def _unreserved(size: int) -> Tensor:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, size, flags), dtype=torch.uint8)


def _far_tensor(recipe: Recipe, device: torch.device) -> Tensor:
    """As much memory lies before the tensor as in it, so a wrapped offset reads and is wrong."""
    size = -(-recipe.extent * recipe.dtype.itemsize // GUARD_BYTES) * GUARD_BYTES
    if device.type == "cpu":
        buffer = _unreserved(2 * size + GUARD_BYTES)
    else:
        buffer = torch.empty(2 * size + GUARD_BYTES, dtype=torch.uint8, device=device)
    tensor = torch.empty(0, dtype=recipe.dtype, device=device)
    return tensor.set_(buffer.untyped_storage()[size:], recipe.offset, recipe.shape, recipe.strides)
