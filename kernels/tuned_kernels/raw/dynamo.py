"""A launch in code that torch.compile reads. Importing this loads torch's compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_WHY = "a graph cannot hold a RawKernel's launch, unless its launcher is under @kernels.tunable"


@torch.compiler.disable(reason=_WHY)  # type: ignore[untyped-decorator]
def between_graphs(kernel: Callable[..., None], /, *args: Any) -> None:
    kernel(*args)
