"""What a user says about a kernel: the arguments that `check`, `suite` and `tunable` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch

from conformance.bounds import Judge
from conformance.spec import Spec


class Claims(TypedDict, total=False):
    """`check` describes each."""

    like: str | Spec | None
    reference: Callable[..., Any] | None
    shapes: str | Sequence[str] | None
    inputs: Mapping[str, Any] | None
    example: Sequence[Any] | Mapping[str, Any] | torch.Tensor | None
    sizes: Mapping[str, int | Sequence[int]] | None
    mutates: str | Sequence[str] | None
    tf32: bool | None
    dtypes: Sequence[torch.dtype] | None
    only: Callable[..., object] | None
    bound: Judge | None
    repeats: bool | None
    invalid: bool | None
    grad: bool | None
