"""`rope` and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tuned_kernels.elementwise.problem import Input, MapProblem, Sweep, Twin, map_problem
from tuned_kernels.elementwise.variants import UNTILED, VARIANTS
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.arguments import Argument, compound
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    WIDEST_ACCESS,
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.parsing import flag, integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import instantiate

_TURNED = Path(__file__).with_name("rotary.cuh").read_text(encoding="utf-8")


def _checked(
    op: str, operands: Sequence[Operand], rotary_dim: int | None
) -> tuple[list[TensorInfo], str]:
    """The tensors, and the C++ type that they are computed in."""
    x, *tables = tensors = [require_tensor(op, each) for each in operands]
    common_device(op, tensors)
    for each in tensors:
        check_dtype(op, each, dtypes.STORED_FLOATS, NotImplementedError)
    if not x.shape or (rotary_dim is None and x.shape[-1] % 2):
        raise RuntimeError(
            f"{op}: {x.name} has shape {list(x.shape)}, whose last size must be even"
        )
    if rotary_dim is not None and (rotary_dim % 2 or not 0 < rotary_dim <= x.shape[-1]):
        raise ValueError(
            f"{op}: rotary_dim is {rotary_dim}, and must be even, positive and at most the last "
            f"size of {x.name}, which has shape {list(x.shape)}"
        )
    width = rotary_dim or x.shape[-1]
    for each in tables:
        broadcasts = layout.broadcasts_to(each.shape[:-1], x.shape[:-1])
        if not (each.shape and broadcasts and each.shape[-1] in (width, width // 2)):
            raise RuntimeError(
                f"{op}: {each.name} has shape {list(each.shape)}. It must broadcast to {x.name}, "
                f"of shape {list(x.shape)}, but for a last size of {width} or {width // 2}."
            )
    return tensors, dtypes.computed_ctype(dtypes.promoted(*(each.dtype for each in tensors)))


class _Rotation(Op[MapProblem]):
    """Of whole rows by halves. A thread turns pairs of elements, one from each half."""

    def __init__(self, name: str, turned: str, results: str) -> None:
        super().__init__(name, operands=(turned, "cos", "sin"), variants=VARIANTS)
        self._preamble = (
            "struct rotation_formula { template <typename T> static INLINE Both<T> "
            f"apply(T x0, T x1, T cos0, T cos1, T sin0, T sin1) {{ return {{{results}}}; }} }};"
        )

    @property
    def generated_source(self) -> str:
        return self._preamble

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        tensors, computed = _checked(self.name, operands, None)
        x, half = tensors[0], tensors[0].shape[-1] // 2
        strides = layout.preserved_strides(x)
        output = to.describe(x.shape, strides, x.dtype, x.device)
        inputs = [_half(each, half, number, computed) for each in tensors for number in (0, 1)]
        first = replace(output, shape=(*x.shape[:-1], half))
        problem = map_problem(self.name, "rotation_formula", self._preamble, inputs, x.dtype, first)
        return replace(problem, output=output, twin=Twin(output.slot, half * strides[-1]))


def _half(tensor: TensorInfo, half: int, number: int, computed: str) -> Input:
    """A table that is only half as wide serves both halves."""
    offset = number * (tensor.shape[-1] - half) * tensor.strides[-1]
    phase = (tensor.phase + offset * tensor.dtype.itemsize) % WIDEST_ACCESS
    view = replace(tensor, shape=(*tensor.shape[:-1], half), phase=phase)
    return Input(view, tensor.dtype, computed, offset=offset)


@dataclass(frozen=True, kw_only=True)
class _Turning(MapProblem):
    """Dimension 0 is a row. Each input but the first is a `Turned` of `rotary.cuh`, with a role."""

    pairs: int
    interleaved: bool
    roles: Sequence[tuple[str, str]]

    def arguments(self, sweep: Sweep) -> list[Argument]:
        output, x, *others = super().arguments(sweep)
        pairs, turned = self.indexer.offset(self.pairs), []
        for number, (each, (part, pick)) in enumerate(zip(others, self.roles, strict=True), 2):
            settings = self.interleaved, self._is_aligned(number, sweep.pack)
            ctype = instantiate("Turned", each, f"Part::{part}", f"Pick::{pick}", *settings, pairs)
            turned.append(compound(ctype, each, pairs))
        return [output, x, *turned]

    def _is_aligned(self, number: int, pack: int) -> bool:
        run = 2 * self.pairs if self.interleaved else self.pairs
        starts = [phase for n in (0, number) for phase in self._row_phases(n, self.dims[1:], pack)]
        return self.dims[0].strides[number] == 1 and not run % pack and not any(starts)


class _OtherRotation(Op[MapProblem]):
    """Of neighbours, or of the start of each row. A thread reads each element and its partner."""

    def __init__(self, name: str, turned: str, *, is_inverse: bool) -> None:
        operands, options = (turned, "cos", "sin"), ("interleaved", "rotary_dim")
        super().__init__(name, operands=operands, options=options, variants=UNTILED)
        self._is_inverse = is_inverse

    @property
    def generated_source(self) -> str:
        return _TURNED

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        interleaved, rotary_dim = options
        (x, cos, sin), computed = _checked(self.operation, operands, rotary_dim)
        shape, width = x.shape, rotary_dim or x.shape[-1]
        is_whole = width == shape[-1]
        strides = layout.preserved_strides(x) if is_whole else layout.dense_strides(shape)
        output = to.describe(shape, strides, x.dtype, x.device)
        tensors = output, x, x, cos, sin
        outer = layout.make_dims(shape, *(layout.broadcast_strides(t, shape) for t in tensors))[:-1]
        row = layout.Dim(shape[-1], tuple(each.strides[-1] for each in tensors))
        roles = [("x_negated_second" if self._is_inverse else "x_negated_first", "partner")]
        for table, pick in ((cos, "own"), (sin, "partner" if self._is_inverse else "own")):
            roles.append((table.name, pick if table.shape[-1] == width else "pair"))
        return _Turning(
            output=output,
            formula="turned_formula",
            preamble=_TURNED,
            dtype=x.dtype,
            inputs=[Input(each, each.dtype, computed) for each in tensors[1:]],
            dims=[row, *layout.merge_dims(outer)],
            form="neighbours" if interleaved else "halves",
            pairs=width // 2,
            interleaved=interleaved,
            roles=roles,
        )


_FORWARD = (
    _Rotation("rope", "x", "x0 * cos0 - x1 * sin0, x1 * cos1 + x0 * sin1"),
    _OtherRotation("rope/other", "x", is_inverse=False),
)
_BACKWARD = (
    _Rotation("rope_backward", "grad", "x0 * cos0 + x1 * sin1, x1 * cos1 - x0 * sin0"),
    _OtherRotation("rope_backward/other", "grad", is_inverse=True),
)


def _run(ops: Sequence[Op[Any]], operands: tuple[Any, ...], interleaved: Any, width: Any) -> Tensor:
    if interleaved is False and width is None:
        return ops[0].run(operands)
    name = ops[0].name
    width = width if width is None else integer(name, "rotary_dim", width)
    return ops[1].run(operands, (flag(name, "interleaved", interleaved), width))


@operation(gradient={"rope": "elementwise.ROPE", "rope/other": "elementwise.OTHER_ROPE"})
def rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, rotary_dim: int | None = None
) -> Tensor:
    """The rotary embedding by halves: `x * cos + cat((-second half, first half), -1) * sin`.

    If `interleaved`, neighbours are paired instead. With a `rotary_dim`, only so many elements at
    the start of each row are turned, and the rest are copied.

    `cos` and `sin` broadcast to the turned part, or have half its width and an entry for each pair.
    They may be of a wider dtype. The result has the dtype of `x`. It lies in memory as `x` does,
    unless part of it is copied: it is then contiguous.
    """
    return _run(_FORWARD, (x, cos, sin), interleaved, rotary_dim)


@operation(is_internal=True)
def rope_backward(
    grad: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> Tensor:
    """The gradient of `rope`'s `x`."""
    return _run(_BACKWARD, (grad, cos, sin), interleaved, rotary_dim)
