"""To users' code, CPU tensors look like CUDA tensors. All other code sees them as they are."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from conformance.judge.launches import obstacles
from conformance.judge.problem import Lacking, is_users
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
        if name in _AS_ON_A_GPU and _is_asked_by_users():
            return _AS_ON_A_GPU[name]
        if name == "data_ptr" and _is_asked_by_users():
            cupy.addressed.append(args[0])
        if func is Tensor.type and len(args) == 1 and not kwargs and _is_asked_by_users():
            return func(*args).replace("torch.", "torch.cuda.")
        if func in (Tensor.cuda, Tensor.pin_memory):
            return args[0].to(self._home)
        if func is Tensor.record_stream:
            return None
        if type(kwargs.get("device")) is int:
            kwargs = {**kwargs, "device": self._home}
        if _is_a_custom_op(func):
            func = partial(_in_a_custom_op, func)
        return func(*map(self._moved, args), **{n: self._moved(x) for n, x in kwargs.items()})

    def _moved(self, argument: object) -> object:
        if isinstance(argument, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(argument)):
            return self._home
        return argument.tensor if isinstance(argument, cupy.Array) else argument


def install() -> None:
    """For the rest of this process. A new thread would not inherit the mode."""
    run = threading.Thread.run

    def run_as_if_on_gpu(self: threading.Thread) -> None:
        with AsIfOnGpu(torch.device("cpu")):
            run(self)

    threading.Thread.run = run_as_if_on_gpu  # type: ignore[method-assign]


def _is_asked_by_users() -> bool:
    """Through any other modes, such as that of `with torch.device(...)`."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:
        frame = frame.f_back
    return is_users(frame)


def _is_a_custom_op(func: object) -> bool:
    return str(getattr(func, "__module__", "")).startswith("torch._ops.") and not re.match(
        r"(aten|prims?|profiler)\.", str(func)
    )


def _in_a_custom_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    """torch turns this mode off there, so the op's own code finds CPU tensors."""
    try:
        return op(*args, **kwargs)
    except Exception as error:
        if error not in obstacles:
            reason = f"a GPU for the custom op {op}, which raised {error!r} on CPU tensors"
            obstacles.append(Lacking(reason))
        raise
