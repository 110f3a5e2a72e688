"""How an operation looks to torch.compile's first stage: one call, whose Python it does not read.

The next stage runs that call on tensors without data, and `integration/compile/` takes over.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tuned_kernels.runtime.observing import being_traced, observed, observers
from tuned_kernels.runtime.registry import OPERATIONS, tracing_layers


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def traced(name: str, /, *args: Any, **kwargs: Any) -> Any:
    with being_traced():
        for layer in tracing_layers:
            if (result := layer(name, args, kwargs)) is not None:
                return result
        return OPERATIONS[name].__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]


@torch.compiler.disable(reason="a graph cannot hold a sparse tensor")  # type: ignore[untyped-decorator]
def untraced(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs between two graphs."""
    function = OPERATIONS[name].__wrapped__  # type: ignore[attr-defined]
    if observers:
        return observed(name, function, function, args, kwargs)
    return function(*args, **kwargs)


@torch.compiler.disable(reason="a graph cannot hold a sparse tensor")  # type: ignore[untyped-decorator]
def untraced_method(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)
