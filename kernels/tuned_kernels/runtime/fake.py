"""Fake implementations for the operations that read data back, which a tracer does not have.

Any other operation needs none: its op's `prepare` is run on symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Fake(NamedTuple):
    """Makes a whole operation one node of a graph. Each function takes the call's arguments.

    results: returns empty tensors like the node's results.
    when: whether a call needs the node. Others are traced op by op.
    wrapper: is traced in the operation's place. It first takes a function that adds the node.
    waits: whether the node waits for the GPU, so that no CUDA graph can hold it.
    """

    results: Callable[..., Any] | None = None
    when: Callable[..., bool] | None = None
    wrapper: Callable[..., Any] | None = None
    waits: bool = True


def unknown_size(**limits: int) -> Any:
    """A size that the data decides."""
    return torch.library.get_ctx().new_dynamic_size(**limits)
