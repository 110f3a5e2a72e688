"""PyTorch's global settings, each of which reaches an op as an option of the same name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tuned_kernels import _torch_compat as compat

# "tf32" once the user has allowed that in any of several ways.
matmul_precision = partial(compat.get_fp32_precision, "cuda", "matmul")
conv_precision = partial(compat.get_fp32_precision, "cuda", "conv")
is_deterministic = compat.get_deterministic_algorithms

BY_OPTION: dict[str, Callable[[], object]] = {
    "precision": matmul_precision,
    "conv_precision": conv_precision,
    "deterministic": is_deterministic,
}


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Turns them on for a while. PyTorch then also fills new tensors, those of floats with NaN."""
    if is_deterministic():
        yield
        return
    compat.set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        compat.set_deterministic_algorithms(False)
