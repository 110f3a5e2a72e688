"""To users' code, CPU tensors look like CUDA tensors. All other code sees them as they are."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from conformance.judge.problem import is_users
from conformance.judge.without_gpu import cupy

_AS_ON_A_GPU = {
    "is_cuda": True,
    "is_cpu": False,
    "device": torch.device("cuda", 0),
    "get_device": 0,
}


class AsIfOnGpu(TorchFunctionMode):
    """Whatever is sent to a GPU goes `home` instead."""

    def __init__(self, home: torch.device) -> None:
        self._home = home

    def __exit__(self, *error: object) -> None:
        cupy.addressed.clear()
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        if func is torch.device:
            return func(*args, **kwargs)
        if name in _AS_ON_A_GPU and is_users(sys._getframe(1)):
            return _AS_ON_A_GPU[name]
        if name == "data_ptr" and is_users(sys._getframe(1)):
            cupy.addressed.append(args[0])
        if func in (Tensor.cuda, Tensor.pin_memory):
            return args[0].to(self._home)
        if func is Tensor.record_stream:
            return None
        if type(kwargs.get("device")) is int:
            kwargs = {**kwargs, "device": self._home}
        return func(*map(self._moved, args), **{n: self._moved(x) for n, x in kwargs.items()})

    def _moved(self, argument: object) -> object:
        if isinstance(argument, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(argument)):
            return self._home
        return argument.tensor if isinstance(argument, cupy.Array) else argument
