"""How a Triton kernel is launched while it is checked: interpreted on the CPU, and never timed.

Triton has no switch for either that works once a kernel is defined, so its classes are patched.
"""

from __future__ import annotations

import copy
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partialmethod
from types import MethodType
from typing import Any
from unittest import mock

import numpy
import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import dtypes

# The interpreter runs a launch's programs one by one, at about a millisecond each.
MOST_PROGRAMS = 32


def is_imported() -> bool:
    return "triton.runtime.jit" in sys.modules


@contextmanager
def for_checking(device: torch.device) -> Iterator[None]:
    with ExitStack() as patches:
        if is_imported():
            for owner, name, replacement in _replacements(device.type == "cpu"):
                patches.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield


@cache
def _replacements(interprets: bool) -> list[tuple[object, str, Any]]:
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    replacements = [(Autotuner, "run", partialmethod(_with_one_configuration, Autotuner.run))]
    if not interprets:
        return replacements
    interpreted, executor = cache(interpreter.InterpretedFunction), interpreter.GridExecutor
    convert = interpreter._implicit_cvt

    def converted(argument: object) -> object:
        """It would leave a float as Python's, which has more bits and no methods."""
        if type(argument) is float:
            handle = interpreter.TensorHandle(numpy.array([argument], numpy.float32), tl.float32)
            return tl.tensor(handle, tl.float32)
        return convert(argument)

    def launched(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return interpreted(kernel.fn).run(*args, **kwargs)

    def called(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return interpreted(kernel.fn).rewrite()(*args, **kwargs)

    def bound(kernel: Any, tensor: object, owner: object) -> Any:
        """A tensor's methods, such as `x.sum()`, are Triton functions too."""
        return kernel if tensor is None else MethodType(kernel, tensor)

    return [
        *replacements,
        (executor, "__call__", partialmethod(_if_it_can_be_interpreted, executor.__call__)),
        (interpreter, "_implicit_cvt", converted),
        (interpreter, "_convert_float", _refuse_to_convert),
        (JITFunction, "run", launched),
        (JITFunction, "__call__", called),
        (JITFunction, "__get__", bound),
    ]


def _refuse_to_convert(*args: Any) -> None:
    raise NotImplementedError("Triton's interpreter rounds wrongly to bfloat16 and float8")


def _if_it_can_be_interpreted(
    executor: Any, launch: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    import triton.language as tl
    from triton.runtime import interpreter

    for each in compat.tree_leaves((args, kwargs)):
        # It adds their bits as integers, or rounds to them wrongly.
        if isinstance(each, torch.Tensor) and each.dtype in (torch.bfloat16, *dtypes.FLOAT8):
            raise NotImplementedError(f"Triton's interpreter lacks {dtypes.name(each.dtype)}")
    grid = executor.grid
    if callable(grid):
        grid = grid({**dict(zip(executor.arg_names, args, strict=False)), **kwargs})
    if math.prod(grid) > MOST_PROGRAMS:
        raise NotImplementedError(f"Triton's interpreter is given at most {MOST_PROGRAMS} programs")
    executor.grid = tuple(grid)
    # The launch patches the language as the kernel imports it, and this as its library does.
    library = interpreter._patch_lang(tl.standard.sum.fn)
    try:
        with compat.disable_current_modes():
            launch(executor, *args, **kwargs)
    except interpreter.InterpreterError as error:
        if re.search("NoneType|None of type", str(error)):
            raise NotImplementedError(
                "Triton's interpreter met a None, which is what libdevice returns there"
            ) from None
        raise (error.__cause__ or error) from None
    finally:
        library.restore()


def _with_one_configuration(
    tuner: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Any configuration may win, so each key gets another. Timing them all would take minutes."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    single = copy.copy(tuner)
    single.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(single.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
    given = {**single.nargs, **kwargs}
    keyed = (each for name, each in given.items() if name in tuner.keys or torch.is_tensor(each))
    key = [getattr(each, "dtype", each) for each in keyed]
    first = zlib.crc32(repr(key).encode()) % len(configs)
    *others, last = configs[first:] + configs[:first]
    for config in others:
        single.configs = [config]
        try:
            return run(single, *args, **kwargs)
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            continue  # The autotuner passes over these too.
    single.configs = [last]
    return run(single, *args, **kwargs)
