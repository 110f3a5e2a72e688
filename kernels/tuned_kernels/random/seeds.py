"""Taking each call's seed from torch's generator. `Seed` in `philox.cuh` receives it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Generator, Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.arguments import Argument, slot_value
from tuned_kernels.runtime.operands import Operand, TensorInfo
from tuned_kernels.runtime.planning.introspection import is_tracing
from tuned_kernels.runtime.promotion import Encoder

# Philox's key, and the call's number. They are the first two operands of every random op.
Seed: TypeAlias = tuple[int | Tensor, int]
OPERANDS = ("key", "call")

_WORDS_PER_BLOCK = 4  # A CUDA generator's offset counts 32-bit words.
_advancing = threading.Lock()


def next_seed(op: str, generator: Generator | None, device: torch.device) -> Seed:
    """Advances `generator`, or else the device's default one."""
    if generator is not None:
        _check(op, generator, device)
    if is_tracing():
        return _drawn_key(generator, device), 0
    if device.index is None:
        with compat.DisableTorchDispatch():  # The key is a number, and no tensor of the user's.
            return int(_drawn_key(generator, device)), 0
    if generator is None:
        if not torch.cuda.default_generators:
            torch.cuda.init()
        generator = torch.cuda.default_generators[device.index]
    if compat.is_stream_capturing():
        # An offset would be fixed in the graph. Only torch's own kernels see each replay's.
        return _drawn_key(generator, device), 0
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + _WORDS_PER_BLOCK)
    return generator.initial_seed(), offset // _WORDS_PER_BLOCK


def _drawn_key(generator: Generator | None, device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (1,), generator=generator, device=device)


def _check(op: str, generator: object, device: torch.device) -> None:
    if not isinstance(generator, Generator):
        kind = type(generator).__name__
        raise TypeError(f"{op}: generator must be a torch.Generator, not {kind}")
    if generator.device.type != device.type:
        raise RuntimeError(f"{op}: generator is on {generator.device}, and the result on {device}")


def seed_argument(key: Operand) -> Argument:
    key_value, call = slot_value(key.slot), slot_value(key.slot + 1)
    fields = (key_value, 0, call) if isinstance(key, TensorInfo) else (0, key_value, call)
    return Argument("Seed", tuple(("Q", value) for value in fields))


def seed_encoders(seed: Sequence[Operand]) -> dict[int, Encoder]:
    return {each.slot: _unsigned for each in seed if not isinstance(each, TensorInfo)}


_unsigned: Encoder = (2**64 - 1).__and__
