"""The products' vendor variant: cuBLAS, through torch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from tuned_kernels.runtime.variant import Delegate

_HALF_SUM_FLAGS = {
    torch.float16: "allow_fp16_reduced_precision_reduction",
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
}
_flags_lock = threading.Lock()


def by_cublas(function: Callable[..., Any], dtype: torch.dtype) -> Delegate:
    """Calls `function` with the operands, and with `out=` if there is one.

    By default torch lets cuBLAS add partial products in the half type, which our bounds forbid.
    """
    settings, flag = torch.backends.cuda.matmul, _HALF_SUM_FLAGS.get(dtype)

    def call(operands: tuple[Any, ...], out: Any) -> Any:
        return function(*operands) if out is None else function(*operands, out=out)

    def call_with_float_sums(operands: tuple[Any, ...], out: Any) -> Any:
        assert flag
        with _flags_lock:
            if not getattr(settings, flag):
                return call(operands, out)
            setattr(settings, flag, False)
            try:
                return call(operands, out)
            finally:
                setattr(settings, flag, True)

    return call_with_float_sums if flag else call
