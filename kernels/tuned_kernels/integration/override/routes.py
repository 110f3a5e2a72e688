"""Which of PyTorch's own ops we can run, and as which call of ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.runtime import dtypes


class Unsupported(Exception):
    """A call that none of ours is like. Its text is the reason that a report gives."""


class Use(NamedTuple):
    """A call of one of our operations. `finish` makes PyTorch's result of ours."""

    operation: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = {}
    finish: Callable[[Any], Any] | None = None


class Route(NamedTuple):
    """`name` is what reports call it. `operations` are those that `translate` may use."""

    name: str
    overload: str
    translate: Callable[..., Use]
    operations: tuple[str, ...]


_UNARY = (
    *("neg", "abs", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "exp2", "expm1", "log", "log2"),
    *("log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "floor", "ceil", "round", "trunc", "sigmoid", "relu", "silu"),
)
# These have a twin that works in place, with an underscore.
_POINTWISE = (
    *_UNARY,
    *("gelu", "leaky_relu", "maximum", "minimum", "atan2", "triu", "tril"),
    *("clamp", "clamp.Tensor"),
    *("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "div.Tensor_mode"),
    *("remainder.Tensor", "masked_fill.Scalar", "scatter_add", "index_add"),
)
# PyTorch passes the arguments of all these as our operation of the same name takes them.
_ALIKE = (
    *_POINTWISE,
    *(f"{n}.{kind}" for n in ("eq", "ne", "lt", "le", "gt", "ge") for kind in ("Tensor", "Scalar")),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "softplus", "where.self", "isnan"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
    *("cat", "flip", "index_select", "gather", "index_copy", "masked_select", "nonzero"),
    *("sum.dim_IntList", "mean.dim", "prod.dim_int", "amax", "amin", "argmax", "argmin"),
    *("max", "min", "max.dim", "min.dim", "var.correction", "std.correction"),
    *(f"{name}{kind}" for name in ("any", "all") for kind in ("", ".dim", ".dims")),
    *("cumsum", "cumprod", "sort.stable", "topk", "median.dim"),
    *("mm", "bmm", "mv", "addmm", "dot"),
)


def _alike(name: str, *args: Any, **kwargs: Any) -> Use:
    if name == "remainder" or kwargs.get("rounding_mode"):
        _leave_integer_divisors(*args[:2])
    return Use(name, args, kwargs)


def _in_place(name: str, target: Tensor, *args: Any, **kwargs: Any) -> Use:
    """PyTorch has raised the version where it wants to, so we write through another handle."""
    handle = target.data
    return _alike(name, handle, *args, **kwargs, out=handle)._replace(finish=lambda result: target)


def _leave_integer_divisors(input: Any, other: Any) -> None:
    """On a GPU, PyTorch lets `where(b != 0, a % b, 0)` pass, where our kernel stops at a zero."""
    is_on_gpu = isinstance(other, Tensor) and other.is_cuda
    if is_on_gpu and not torch.result_type(input, other).is_floating_point:
        raise Unsupported("its divisor is a tensor of integers")


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Use:
    if not isinstance(source, Tensor):
        raise Unsupported("its source is a number")
    if source.device != target.device:
        raise Unsupported("it copies between devices")
    if source.dtype != target.dtype and (target.dtype in dtypes.FLOAT8 or source.is_complex()):
        raise Unsupported("PyTorch has rules of its own for this conversion")
    return Use("copy_", (target.data, source), {}, lambda result: target)


def _softmax(name: str, input: Tensor, dim: int, half_to_float: bool) -> Use:
    return Use(name, (input, dim, torch.float32) if half_to_float else (input, dim))


def _softmax_backward(name: str, grad: Tensor, output: Tensor, dim: int, dtype: Any) -> Use:
    if dtype != output.dtype:
        raise Unsupported("its forward op changed the dtype")
    return Use(name, (grad, output, dim))


def _layer_norm(input: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Use:
    def finish(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """On the CPU, PyTorch keeps the statistics in the parameters' dtype."""
        like = next((each for each in (weight, bias) if each is not None), input)
        is_kept = results[1].dtype is like.dtype
        return results[0], *(each if is_kept else cast(each, like.dtype) for each in results[1:])

    args = input, shape, weight, bias, eps
    return Use("native_layer_norm", args, {}, None if input.is_cuda else finish)


def _activation_backward(name: str, grad: Tensor, input: Tensor, approximate: str = "none") -> Use:
    form = None if approximate == "none" else approximate
    return Use("pointwise_backward", (name, (0,), grad, (input,), form))


def _convolution(input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Use:
    stride, padding, dilation, transposed, _, groups = options
    if transposed or weight.ndim not in (3, 4):
        raise Unsupported("it is transposed, or in three dimensions")
    return Use(f"conv{weight.ndim - 2}d", (input, weight, bias, stride, padding, dilation, groups))


def _index(input: Tensor, indices: Sequence[Tensor | None]) -> Use:
    if any(each is not None and not each.ndim for each in indices):
        raise Unsupported("an index is 0-d")
    return Use("index", (input, tuple(slice(None) if each is None else each for each in indices)))


def routes() -> Iterator[Route]:
    """Not every release of PyTorch has each of these, on each device."""
    for overload in _ALIKE:
        name, dot, kind = overload.partition(".")
        yield Route(name, overload, partial(_alike, name), (name,))
        if overload in _POINTWISE:
            yield Route(name, f"{name}_{dot}{kind}", partial(_in_place, name), (name,))
    for name in ("softmax", "log_softmax"):
        backward = f"{name}_backward"
        yield Route(name, f"_{name}", partial(_softmax, name), (name,))
        yield Route(
            backward, f"_{backward}_data", partial(_softmax_backward, backward), (backward,)
        )
    for name in ("silu", "gelu"):
        translate = partial(_activation_backward, name)
        yield Route(f"{name}_backward", f"{name}_backward", translate, ("pointwise_backward",))
    yield Route("copy_", "copy_", _copy, ("copy_",))
    yield Route("index", "index.Tensor", _index, ("index",))
    yield Route("convolution", "convolution", _convolution, ("conv1d", "conv2d"))
    yield Route("layer_norm", "native_layer_norm", _layer_norm, ("native_layer_norm",))
    yield Route(
        "rms_norm", "_fused_rms_norm", partial(_alike, "native_rms_norm"), ("native_rms_norm",)
    )
    yield Route(
        "embedding",
        "embedding",
        lambda weight, indices, *backward_options: Use("embedding", (indices, weight)),
        ("embedding",),
    )
