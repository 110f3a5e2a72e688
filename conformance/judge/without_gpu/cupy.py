"""As much of CuPy as it takes to hand torch's tensors to a `RawKernel`, which is then ours."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor
from torch.utils import dlpack

import tuned_kernels
from conformance.judge.launches import noting_obstacles

# The tensors whose `data_ptr()` the solution took, since a kernel may be given only that.
addressed: list[Tensor] = []
_FROM_NUMPY = ("dtype", "bool_", "float16", "float32", "float64", "intp", "uintp")
_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow", "neg", "abs", "getitem")
_OTHER_METHODS = ("lt", "le", "gt", "ge", "iter", "int", "float", "setitem")


@noting_obstacles
def _refuse(name: str, *args: object) -> NoReturn:
    raise NotImplementedError(f"{name} needs a GPU")


class Array:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)
        self.size, self.ndim = tensor.numel(), tensor.ndim

    @property
    def dtype(self) -> numpy.dtype[Any]:
        return numpy.dtype(str(self.tensor.dtype).removeprefix("torch."))

    @property
    def data(self) -> SimpleNamespace:
        addressed.append(self.tensor)
        return SimpleNamespace(ptr=self.tensor.data_ptr())

    def __len__(self) -> int:
        return len(self.tensor)

    def reshape(self, *shape: Any) -> Array:
        return Array(self.tensor.reshape(*shape))

    def ravel(self) -> Array:
        return self.reshape(-1)

    def toDlpack(self) -> object:
        return self.tensor.__dlpack__()

    def __dlpack__(self, **options: Any) -> object:
        return self.toDlpack()

    def __dlpack_device__(self) -> object:
        return self.tensor.__dlpack_device__()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"cupy.ndarray.{name}")


for _name in (*_OPERATORS, *(f"r{each}" for each in _OPERATORS[:6]), *_OTHER_METHODS):
    setattr(Array, f"__{_name}__", partial(_refuse, "computing with CuPy's arrays"))


class RawKernel:
    def __init__(self, code: str, name: str, options: Sequence[str] = (), *_: Any, **how: Any):
        is_cooperative = how.get("enable_cooperative_groups", False)
        self._kernel = tuned_kernels.RawKernel(
            code, name, options, enable_cooperative_groups=is_cooperative
        )

    def compile(self, log_stream: object = None) -> None:
        self._kernel.compile(device="cpu")

    def __call__(
        self, grid: Any, block: Any, args: Sequence[Any], shared_mem: int = 0, stream: object = None
    ) -> None:
        self._kernel(grid, block, [*map(_as_argument, args)], shared_mem)


class RawModule:
    def __init__(self, *, code: str, options: Sequence[str] = (), **how: Any) -> None:
        self.get_function = partial(RawKernel, code, options=options, **how)


def _as_argument(given: object) -> object:
    if isinstance(given, Array):
        return given.tensor
    for tensor in reversed(addressed) if isinstance(given, int | numpy.integer) else ():
        memory, size = tensor.untyped_storage(), tensor.itemsize
        if memory.data_ptr() and 0 <= (at := int(given) - memory.data_ptr()) < memory.nbytes():  # type: ignore[call-overload]
            return tensor.detach().as_strided([(memory.nbytes() - at) // size], [1], at // size)
    return given


def _as_array(given: Any, dtype: Any = None) -> Array:
    if isinstance(given, Array):
        given = given.tensor
    elif type(given).__name__ == "PyCapsule":
        given = dlpack.from_dlpack(given)
    return Array(torch.as_tensor(given, dtype=_torch_dtype(dtype)).detach())


def _torch_dtype(dtype: Any) -> torch.dtype | None:
    return None if dtype is None else getattr(torch, numpy.dtype(dtype).name)


def _new(make: Callable[..., Tensor], shape: Any, dtype: Any = float, order: str = "C") -> Array:
    if order != "C":
        _refuse(f"an array in the order {order!r}")
    return Array(make(shape, dtype=_torch_dtype(dtype)))


def _like(make: Callable[..., Tensor], other: Array, dtype: Any = None) -> Array:
    return Array(make(other.tensor, dtype=_torch_dtype(dtype)))


class _Context(nullcontext[None]):
    """A device or a stream. CuPy's streams wait for the default one, and it for them."""

    ptr = id = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def synchronize(self) -> None:
        pass

    use = synchronize

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"the {name} of CuPy's device or stream")


def install() -> None:
    """For the rest of this process, `import cupy` gives the stand-in."""
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    stream = type("Stream", (_Context,), {"null": _Context()})
    cuda = _module(
        "cupy.cuda",
        **dict.fromkeys(("Device", "ExternalStream", "get_current_stream"), _Context),
        Stream=stream,
        runtime=_module("cupy.cuda.runtime", deviceSynchronize=lambda: None),
    )
    _module(
        "cupy",
        **{name: getattr(numpy, name) for name in (*_FROM_NUMPY, *integers)},
        **dict.fromkeys(("asarray", "from_dlpack", "fromDlpack"), _as_array),
        **{name: partial(_new, getattr(torch, name)) for name in ("empty", "zeros")},
        **{name: partial(_like, getattr(torch, name)) for name in ("empty_like", "zeros_like")},
        ascontiguousarray=lambda given, dtype=None: Array(
            _as_array(given, dtype).tensor.contiguous()
        ),
        RawKernel=RawKernel,
        RawModule=RawModule,
        ndarray=Array,
        cuda=cuda,
    )


def _if_it_takes(name: str, function: Callable[..., Array], /, *args: Any, **kwargs: Any) -> Array:
    """CuPy's own function has more parameters."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        _refuse(f"{name} with these arguments")
    return function(*args, **kwargs)


def _module(name: str, **members: Any) -> ModuleType:
    def missing(member: str) -> NoReturn:
        if member.startswith("_"):
            raise AttributeError(member)
        _refuse(f"{name}.{member}")

    for member, each in members.items():
        if name == "cupy" and callable(each) and not isinstance(each, type):
            members[member] = partial(_if_it_takes, f"{name}.{member}", each)
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __getattr__=missing, __path__=[], __spec__=ModuleSpec(name, None))
    return module
