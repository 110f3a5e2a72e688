"""The fused gradients of softmax, the norms and a layer's activation.

Autograd and `enable` call them. They are operations so that they are recorded, checked and tuned.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.rows.column_totals import WithParameters
from tuned_kernels.rows.extents import Extent, channel_groups, given_floats, last_dims
from tuned_kernels.rows.norms import eps_argument, offset_option, parsed_eps
from tuned_kernels.rows.pipelined import Pipelined
from tuned_kernels.rows.problem import DIFFERENTIATE, GradientInputs, RowProblem
from tuned_kernels.rows.slabs import Slabs
from tuned_kernels.rows.turned import Turned
from tuned_kernels.rows.variants import variants_in
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import f64
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, check_result_dtype, wrap_dim
from tuned_kernels.runtime.parsing import flag, integer, integers
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Unsupported, Use
from tuned_kernels.runtime.sources import instantiate

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "gelu", "silu")


class _SoftmaxBackward(Op[RowProblem]):
    def __init__(self, name: str) -> None:
        general = variants_in(DIFFERENTIATE)
        options, variants = ("dim", "from_input"), [Slabs(DIFFERENTIATE), Turned(general), *general]
        super().__init__(name, operands=("grad", "output"), options=options, variants=variants)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        grad, saved = given_floats(self.name, operands, "output").values()
        out = to.describe(saved.shape, dense_strides(saved.shape), saved.dtype, saved.device)
        from_input = flag(self.name, "from_input", options[1])
        name = "SoftmaxGradientFromInput" if from_input else "SoftmaxGradient"
        return RowProblem(
            output=out,
            source=DIFFERENTIATE,
            formula=instantiate(name, "log" in self.name, out.dtype.itemsize == 2),
            recomputes=from_input,
            dims=(wrap_dim(self.name, options[0], saved),),
            settings=f64(0),
            read=GradientInputs(saved, grad),
            plain=(out, None),
            anchor=out,
            copies=2,
        )


class _NormBackward(Op[RowProblem]):
    """With `parameters`, it also returns the gradients of so many of the weight and the bias."""

    optional = ("weight", "added")

    def __init__(self, name: str, extent: Extent = last_dims) -> None:
        own = [Pipelined()] if extent is last_dims else []
        super().__init__(
            name,
            operands=("grad", "input", "weight", "added"),
            options=("extent", "eps", "parameters", "also_in", "weight_offset"),
            variants=[*own, *variants_in(DIFFERENTIATE)],
        )
        self._extent, self._is_centred = extent, "rms" not in name

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        name, (extent, eps, parameters, also_in, *offset) = self.name, options
        given = given_floats(name, operands, "input")
        input, device = given["input"], given["input"].device
        dims, view, run = self._extent(name, input, given, extent)
        out = to.describe(input.shape, dense_strides(input.shape), input.dtype, device)
        dtype = given.get("weight", input).dtype
        totals = tuple(
            to.other(1 + number).describe(extent, dense_strides(extent), dtype, device)
            for number in range(1 + self._is_centred if parameters else 0)
        )
        read = GradientInputs(*map(given.get, ("input", "grad", "weight", "added")))
        rounded = None
        if also_in is not None:
            check_result_dtype(name, also_in, dtypes.HALVES)
            if input.dtype is not torch.float32:
                raise RuntimeError(
                    f"{name}: input is {dtypes.name(input.dtype)}, and with also_in must be float32"
                )
            rounded = to.other(1 + len(totals)).describe(out.shape, out.strides, also_in, device)
        kind = partial(WithParameters, totals=totals) if totals else RowProblem
        return kind(
            output=out,
            others=(*totals, rounded) if rounded else totals,
            source=DIFFERENTIATE,
            formula=instantiate("NormGradient", self._is_centred),
            dims=dims,
            settings=eps_argument(eps, input.dtype),
            read=tuple(each and view(each) for each in read),
            plain=(view(out), rounded and view(rounded)),
            anchor=view(out),
            run=run,
            copies=2,
            in_order=bool(totals),
            offset_by_one=read.weight if offset else None,
        )

    def __call__(self, operands: tuple[Any, ...], shape: Any, eps: Any, *options: Any) -> Any:
        extent = integers(self.name, "normalized_shape", shape)
        return self.run(operands, (extent, parsed_eps(self.name, eps), *options))


class _ActivationBackward(Op[RowProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> RowProblem:
        name, (activation,) = self.name, options
        grad, saved = given_floats(name, operands, "saved").values()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"{name}: activation is {activation!r}, and must be in {_ACTIVATIONS}")
        if not saved.shape:
            raise RuntimeError(f"{name}: saved is 0-d, and needs a dimension of features")
        shape, dtype, device = saved.shape, saved.dtype, saved.device
        out = to.describe(shape, dense_strides(shape), dtype, device)
        totals = (to.other(1).describe(shape[-1:], (1,), dtype, device),)
        return WithParameters(
            output=out,
            others=totals,
            totals=totals,
            source=DIFFERENTIATE,
            formula=instantiate(
                "ActivationGradient", f"Activated::{activation}", dtype.itemsize == 2
            ),
            dims=(len(shape) - 1,),
            settings=f64(0),
            read=GradientInputs(saved, grad),
            plain=(out, None),
            anchor=out,
            copies=2,
            # In ragged rows a column's total passes from warp to warp. That needs a barrier
            # between rows, which a norm's statistics give and an activation does not.
            can_peel=False,
        )


_activation = _ActivationBackward(
    "activation_backward",
    operands=("grad", "saved"),
    options=("activation",),
    variants=[each for each in variants_in(DIFFERENTIATE) if each.name != "cluster"],
)
_softmax, _log_softmax = map(_SoftmaxBackward, ("softmax_backward", "log_softmax_backward"))
_layer_norm, _rms_norm = map(_NormBackward, ("layer_norm_backward", "rms_norm_backward"))
_group_norm = _NormBackward("group_norm_backward", channel_groups)


def _route(name: str) -> Aten:
    def translate(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Use:
        if dtype != output.dtype:
            raise Unsupported("its forward op changed the dtype")
        return Use(name, (grad, output, dim))

    return Aten(f"_{name}_data", translate)


@operation(aten=_route("softmax_backward"), is_internal=True)
def softmax_backward(grad: Tensor, output: Tensor, dim: int, *, from_input: bool = False) -> Tensor:
    """The gradient of `softmax`'s input, from its `output`.

    With `from_input`, that tensor is the input instead, and the output is found again unrounded.
    """
    return _softmax.run((grad, output), (dim, from_input))


@operation(aten=_route("log_softmax_backward"), is_internal=True)
def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, *, from_input: bool = False
) -> Tensor:
    """The gradient of `log_softmax`'s input. The arguments are those of `softmax_backward`."""
    return _log_softmax.run((grad, output), (dim, from_input))


@operation(is_internal=True)
def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float = 1e-5,
    added: Tensor | None = None,
    parameters: bool = True,
    *,
    also_in: torch.dtype | None = None,
) -> Any:
    """The input's gradient plus `added`, and with `parameters` the weight's and the bias's too.

    With a half type as `also_in`, the first result comes again at the end, rounded to that type.
    """
    return _layer_norm((grad, input, weight, added), normalized_shape, eps, parameters, also_in)


@operation(is_internal=True)
def rms_norm_backward(
    grad: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    added: Tensor | None = None,
    parameters: bool = True,
    *,
    also_in: torch.dtype | None = None,
    weight_offset: int = 0,
) -> Any:
    """As `layer_norm_backward`, with no bias."""
    offset = offset_option(_rms_norm.name, weight, weight_offset)
    options = parameters, also_in, *offset
    return _rms_norm((grad, input, weight, added), normalized_shape, eps, *options)


@operation(is_internal=True)
def group_norm_backward(
    grad: Tensor, input: Tensor, num_groups: int, weight: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """The gradient of `group_norm`'s input."""
    name = _group_norm.name
    options = integer(name, "num_groups", num_groups), parsed_eps(name, eps), False, None
    return _group_norm.run((grad, input, weight, None), options)


@operation(is_internal=True)
def activation_backward(grad: Tensor, saved: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradient before `linear_act`'s activation, and its sum over the rows: the bias's.

    `saved` is the activation's input for "gelu" and "silu", and its result for the others.
    """
    return _activation.run((grad, saved), (activation,))
