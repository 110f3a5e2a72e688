"""Layer, RMS and group norms, and the two that first add a residual."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.layout import contiguous
from tuned_kernels.rows.extents import Extent, channel_groups, given_floats, last_dims
from tuned_kernels.rows.problem import NORMALISE, NormInputs, RowProblem
from tuned_kernels.rows.slabs import Slabs
from tuned_kernels.rows.variants import variants_in
from tuned_kernels.runtime.arguments import Argument, f64
from tuned_kernels.runtime.dtypes import accumulator, promoted
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand
from tuned_kernels.runtime.parsing import integer, integers, real
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Use

LEAST_TURNED = 1 << 19  # Elements. For fewer, a second launch would cost more than it saves.


def parsed_eps(op: str, eps: Any) -> float | None:
    """Only the RMS norms have a default."""
    return eps if type(eps) is float or (eps is None and "rms" in op) else real(op, "eps", eps)


def eps_argument(eps: float | None, dtype: torch.dtype) -> Argument:
    return f64(torch.finfo(accumulator(dtype)).eps if eps is None else eps)


def offset_option(op: str, weight: Any, offset: Any) -> tuple[int, ...]:
    """The last option of an RMS norm, which is left out if it is 0."""
    if offset == 0:
        return ()
    if offset != 1:
        raise ValueError(f"{op}: weight_offset is {offset!r}, and must be 0 or 1")
    if weight is None:
        raise ValueError(f"{op}: weight_offset is 1, and there is no weight to add it to")
    return (1,)


class _Norm(Op[RowProblem]):
    """Its first option says what a row is. It also returns those `statistics` of each row."""

    optional = ("weight", "bias")

    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        extent: Extent = last_dims,
        statistics: Sequence[str] = (),
    ) -> None:
        options = (
            "normalized_shape" if extent is last_dims else "num_groups",
            "eps",
            "weight_offset",
        )
        variants = [*([Slabs(NORMALISE)] if extent is last_dims else []), *variants_in(NORMALISE)]
        super().__init__(name, operands=operands, options=options, variants=variants)
        self._extent, self._statistics = extent, statistics

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        name, (extent, eps, *offset) = self.name, options
        given = given_floats(name, operands, self.operands[0])
        input, residual = given[self.operands[0]], given.get("residual")
        dims, view, run = self._extent(name, input, given, extent)
        dtype = promoted(input.dtype, (residual or input).dtype)
        per_row = [1 if dim in dims else size for dim, size in enumerate(input.shape)]
        wanted = dict.fromkeys(("out", *(["sums"] if residual else [])), (input.shape, dtype))
        wanted |= dict.fromkeys(self._statistics, (tuple(per_row), accumulator(dtype)))
        outputs = {
            role: to.other(number).describe(shape, dense_strides(shape), kind, input.device)
            for number, (role, (shape, kind)) in enumerate(wanted.items())
        }
        read = NormInputs(input, residual, given.get("weight"), given.get("bias"))
        plain = map(outputs.get, ("out", "sums", "mean", "inverse deviation"))
        out, *others = outputs.values()
        return RowProblem(
            output=out,
            others=tuple(others),
            source=NORMALISE,
            formula=f"Norm<{int('rms' not in name)}>",
            dims=dims,
            settings=eps_argument(eps, dtype),
            read=tuple(each and view(each) for each in read),
            plain=tuple(each and view(each) for each in plain),
            anchor=view(out),
            run=run,
            offset_by_one=read.weight if offset else None,
        )

    def __call__(self, operands: tuple[Any, ...], extent: Any, eps: Any, offset: Any = 0) -> Any:
        options = extent, eps if type(eps) is float else parsed_eps(self.name, eps)
        if offset == 0:
            return self.run(operands, options)
        return self.run(operands, (*options, *offset_option(self.name, operands[-1], offset)))


_layer_norm = _Norm("layer_norm", ("input", "weight", "bias"))
_rms_norm = _Norm("rms_norm", ("input", "weight"))
_group_norm = _Norm("group_norm", ("input", "weight", "bias"), channel_groups)
_add_layer_norm = _Norm("add_layer_norm", ("x", "residual", "weight", "bias"))
_add_rms_norm = _Norm("add_rms_norm", ("x", "residual", "weight"))
_native_layer_norm = _Norm(
    "native_layer_norm", ("input", "weight", "bias"), statistics=("mean", "inverse deviation")
)
_native_rms_norm = _Norm("native_rms_norm", ("input", "weight"), statistics=("inverse deviation",))


@operation(gradient="rows.LAYER_NORM")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings the last dimensions to mean 0 and variance 1, as `F.layer_norm`."""
    extent = integers("layer_norm", "normalized_shape", normalized_shape)
    return _layer_norm((input, weight, bias), extent, eps)


@operation(gradient="rows.RMS_NORM")
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: int = 0,
) -> Tensor:
    """Divides the last dimensions by their root mean square, as `F.rms_norm`.

    With a `weight_offset` of 1, the result is multiplied by `1 + weight`.
    """
    extent = integers("rms_norm", "normalized_shape", normalized_shape)
    return _rms_norm((input, weight), extent, eps, weight_offset)


def _is_worth_turning(input: Any) -> bool:
    """With the channels innermost, a group is a few bytes here and there, and slow to gather.

    A backward pass would otherwise have to copy its gradient, so then any size will do.
    """
    is_image = type(input) is Tensor and input.layout is torch.strided and input.ndim > 2
    if not (is_image and input.stride(1) == 1):
        return False
    return input.numel() >= LEAST_TURNED or (input.requires_grad and torch.is_grad_enabled())


@operation(gradient="rows.GROUP_NORM")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings each group of a sample's channels to mean 0 and variance 1, as `F.group_norm`."""
    groups = integer("group_norm", "num_groups", num_groups)
    if _is_worth_turning(input):
        input = contiguous(input)
    return _group_norm((input, weight, bias), groups, eps)


@operation(gradient="rows.ADD_LAYER_NORM")
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(x + residual, ...), x + residual)` in one pass."""
    extent = integers("add_layer_norm", "normalized_shape", normalized_shape)
    return _add_layer_norm((x, residual, weight, bias), extent, eps)


@operation(gradient="rows.ADD_RMS_NORM")
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: int = 0,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, ...), x + residual)` in one pass."""
    extent = integers("add_rms_norm", "normalized_shape", normalized_shape)
    return _add_rms_norm((x, residual, weight), extent, eps, weight_offset)


def _as_layer_norm(input: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Use:
    def finish(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """On the CPU, PyTorch keeps the statistics in the parameters' dtype."""
        like = next((each for each in (weight, bias) if each is not None), input)
        is_kept = results[1].dtype is like.dtype
        return results[0], *(each if is_kept else cast(each, like.dtype) for each in results[1:])

    args = input, shape, weight, bias, eps
    return Use("native_layer_norm", args, {}, None if input.is_cuda else finish)


@operation(aten=Aten("native_layer_norm", _as_layer_norm, name="layer_norm"), is_internal=True)
def native_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """`layer_norm`, with each row's mean and inverse deviation, for PyTorch's backward pass."""
    extent = integers("native_layer_norm", "normalized_shape", normalized_shape)
    return _native_layer_norm((input, weight, bias), extent, eps)


@operation(aten=Aten("_fused_rms_norm", name="rms_norm"), is_internal=True)
def native_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm`, with each row's inverse root mean square, for PyTorch's backward pass."""
    extent = integers("native_rms_norm", "normalized_shape", normalized_shape)
    return _native_rms_norm((input, weight), extent, eps)
