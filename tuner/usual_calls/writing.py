"""Short ways to write a call down. Its tensors have no memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry

ANY_DEVICE = torch.device("meta")


def entry(name: str, /, *args: Any, **kwargs: Any) -> Entry:
    return entry_for(name, OPERATIONS[name], args, kwargs)


def tensor(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=ANY_DEVICE)


def half(*shape: int) -> Tensor:
    """bfloat16. Its winners serve float16 too, which has the same size."""
    return tensor(torch.bfloat16, *shape)


def single(*shape: int) -> Tensor:
    return tensor(torch.float32, *shape)


def indices(*shape: int) -> Tensor:
    return tensor(torch.int64, *shape)
