"""A call in the types that a graph can hold: its tensors, symbolic sizes, and text for the rest.

The text is JSON. It means the same in every process, as torch caches compiled graphs on disk.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from tuned_kernels.indexing.keys import Mask

_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)
_BUILDERS: dict[str, Any] = {
    "tuple": tuple,
    "list": list,
    "dict": dict,
    "slice": lambda parts: slice(*parts),
    "complex": lambda parts: complex(*parts),
    "mask": lambda parts: Mask(*parts),
    "ellipsis": lambda parts: ...,
    "device": lambda parts: torch.device(*parts),
    "constant": lambda parts: getattr(torch, *parts),
}


class Form(NamedTuple):
    text: str
    tensors: list[Tensor]
    sizes: list[Any]


def taken_apart(op: str, value: object) -> Form:
    tensors: list[Tensor] = []
    sizes: list[Any] = []

    def spell(part: Any) -> Any:
        match part:
            case None | bool() | int() | float() | str():
                return part
            case Tensor():
                tensors.append(part)
                return ["tensor", len(tensors) - 1]
            case torch.SymInt():
                sizes.append(part)
                return ["size", len(sizes) - 1]
            case torch.SymFloat():
                return float(part)
            case torch.SymBool():
                return bool(part)
            case numpy.generic():
                return spell(part.item())
            case Mask():
                return ["mask", spell(part.shape)]
            case tuple() | list():
                return ["tuple" if isinstance(part, tuple) else "list", *map(spell, part)]
            case dict():
                return ["dict", *map(spell, part.items())]
            case slice():
                return ["slice", *map(spell, (part.start, part.stop, part.step))]
            case complex():
                return ["complex", part.real, part.imag]
            case torch.device():
                return ["device", str(part)]
            case _ if isinstance(part, _CONSTANTS):
                return ["constant", str(part).removeprefix("torch.")]
            case _ if part is ...:
                return ["ellipsis"]
        raise TypeError(f"{op}: a compiled graph cannot hold a {type(part).__name__}")

    return Form(json.dumps(spell(value), separators=(",", ":")), tensors, sizes)


_parsed = lru_cache(maxsize=4096)(json.loads)


def put_together(text: str, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Any:
    def build(part: Any) -> Any:
        if type(part) is not list:
            return part
        if part[0] in ("tensor", "size"):
            return (tensors if part[0] == "tensor" else sizes)[part[1]]
        return _BUILDERS[part[0]]([build(each) for each in part[1:]])

    return build(_parsed(text))
