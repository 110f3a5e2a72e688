"""PyTorch's global settings, which a solution may change for itself but not for the reference."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import NamedTuple

import torch

# In `torch.backends`. The older switches come first, because setting one sets the newer too.
_FLAGS = (
    *(("cudnn", each) for each in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *((each, "fp32_precision") for each in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
)


class Switches(NamedTuple):
    """Those that would change the reference's result or its time."""

    matmul_precision: str | None
    flags: dict[tuple[str, str], object]

    @classmethod
    def now(cls) -> Switches:
        """An older switch for TF32 cannot be read once a newer one disagrees with it."""
        precision, flags = None, {}
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
        for owner, name in _FLAGS:
            with suppress(RuntimeError, AttributeError):
                flags[owner, name] = attrgetter(f"{owner}.{name}")(torch.backends)
        return cls(precision, flags)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = self.now()
        self._set()
        try:
            yield
        finally:
            before._set()

    def _set(self) -> None:
        if self.matmul_precision:
            torch.set_float32_matmul_precision(self.matmul_precision)
        for (owner, name), value in self.flags.items():
            # Importing PyTorch's test utilities forbids setting cuDNN's, even to what they are.
            with suppress(RuntimeError):
                if attrgetter(f"{owner}.{name}")(torch.backends) == value:
                    continue
            setattr(attrgetter(owner)(torch.backends), name, value)
