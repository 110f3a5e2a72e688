"""Source text for a check's arguments, so that a failure can end with lines to paste."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

from torch import Tensor

from tuned_kernels._torch_compat import tree_leaves

# These are written in full, as a user's kernel often has the name of its reference.
_LIBRARIES = {
    "conformance": ("import conformance", "conformance"),
    "tuned_kernels": ("import tuned_kernels as kernels", "kernels"),
    "torch": ("import torch", "torch"),
    "torch.nn.functional": ("import torch", "torch.nn.functional"),
}


@dataclass(frozen=True)
class Reproducer:
    """Lines that make some names known, and the arguments of `check` in terms of those names."""

    imports: tuple[str, ...]
    arguments: tuple[str, ...]


def imports_for(literal: object) -> list[str]:
    """Those that its `repr` needs, as infinity and NaN print as names."""
    has_names = any(isinstance(x, float) and not math.isfinite(x) for x in tree_leaves(literal))
    return ["from math import inf, nan"] if has_names else []


class ReproducerWriter:
    """Writes objects as the names that a pasted snippet can use."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self._taken: dict[str, object] = {}

    def literal(self, value: object, fallback: str) -> str:
        """Its `repr`, unless it holds a function or a tensor, which no text would rebuild."""
        if any(callable(each) or isinstance(each, Tensor) for each in tree_leaves(value)):
            return self.name(value, fallback)
        self.imports += imports_for(value)
        return repr(value)

    def name(self, value: object, fallback: str) -> str:
        if isinstance(text := getattr(value, "source_text", None), str):
            return text
        if isinstance(owner := getattr(value, "__self__", None), type):
            return f"{self.name(owner, fallback)}.{getattr(value, '__name__', '')}"
        name, module = getattr(value, "__name__", ""), getattr(value, "__module__", None) or ""
        for home, (statement, prefix) in _LIBRARIES.items():
            if getattr(sys.modules.get(home), name, None) is value:
                self.imports.append(statement)
                return f"{prefix}.{name}"
        is_free = name.isidentifier() and self._taken.setdefault(name, value) is value
        alias = name if is_free else fallback
        if getattr(sys.modules.get(module), name, None) is not value:
            self.imports.append(f"# {alias} is as you defined it")
        elif module != "__main__" or not is_free:
            self.imports.append(
                f"from {module} import {name}" + (f" as {alias}" if not is_free else "")
            )
        return alias
