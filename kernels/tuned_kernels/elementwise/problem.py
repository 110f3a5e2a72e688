"""An elementwise call in canonical form, and how its tensors lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.arguments import Argument, Indexer, compound, pointer, slot_value
from tuned_kernels.runtime.layout import Dim
from tuned_kernels.runtime.operands import WIDEST_ACCESS, Operand, ScalarInfo, TensorInfo
from tuned_kernels.runtime.promotion import Encoder, scalar_argument, scalar_encoder, wide_encoder
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.runtime.variant import Features, Problem

# `Access` in `operands.cuh`.
Access = Literal["aligned", "shifted", "broadcast", "stepped", "transposed"]
# It holds every integer that an operand may be, signed or not. A number is passed as one.
INT128 = "__int128"


class Input(NamedTuple):
    """An operand, the dtype that it is rounded to, and the C++ type that the formula sees.

    A number that `must_fit` is refused if it overflows the dtype. Any other wraps or rounds. A
    tensor starts `offset` elements after the address in its slot.
    """

    operand: Operand
    dtype: torch.dtype
    computed: str
    must_fit: bool = False
    offset: int = 0


class Twin(NamedTuple):
    """A formula's second output. It lies as the first does, from `offset` elements into `slot`."""

    slot: int
    offset: int = 0


class Sweep(NamedTuple):
    """An order of dimensions, a pack size, and how each input tensor is then read."""

    dims: Sequence[Dim]
    pack: int
    accesses: Sequence[Access]


@dataclass(frozen=True, kw_only=True)
class MapProblem(Problem):
    """`dims` are merged, innermost first, and hold strides in the order of `tensors`.

    With a `carrier`, a C++ type of the elements' size, every tensor is moved as that type.
    `form` names the formula, where it is not the op's usual one. `fault` is where a formula that
    returns `Divided` reports.
    """

    formula: str
    preamble: str
    dtype: torch.dtype
    inputs: Sequence[Input]
    dims: Sequence[Dim]
    carrier: str | None = None
    form: str | None = None
    twin: Twin | None = None
    fault: Argument | None = None

    @cached_property
    def tensors(self) -> list[TensorInfo]:
        """The output, and then the inputs that are tensors."""
        operands = (each.operand for each in self.inputs)
        return [self.output, *(each for each in operands if isinstance(each, TensorInfo))]

    @cached_property
    def indexer(self) -> Indexer:
        return Indexer.for_tensors(*self.tensors)

    @cached_property
    def widest_pack(self) -> int:
        widest = WIDEST_ACCESS // max(tensor.dtype.itemsize for tensor in self.tensors)
        return math.gcd(widest, self.twin.offset if self.twin else 0)

    @cached_property
    def by_elements(self) -> Sweep:
        return Sweep(self.dims, 1, ["stepped"] * (len(self.tensors) - 1))

    @cached_property
    def by_rows(self) -> Sweep | None:
        """Packs along the output's rows, if those are contiguous."""
        if self.dims[0].strides[0] != 1:
            return None
        pack, of_output = self.widest_pack, self._row_phases(0, self.dims[1:], self.widest_pack)
        accesses: list[Access] = []
        for number, stride in enumerate(self.dims[0].strides[1:], start=1):
            if stride == 1:
                in_step = self._row_phases(number, self.dims[1:], pack) == of_output
                accesses.append("aligned" if in_step else "shifted")
            else:
                accesses.append("stepped" if stride else "broadcast")
        return Sweep(self.dims, pack, accesses)

    @cached_property
    def rows_start_aligned(self) -> bool:
        return not any(self._row_phases(0, self.dims[1:], self.widest_pack))

    @cached_property
    def by_tiles(self) -> Sweep | None:
        """Tiles, if the output has contiguous rows and some input is contiguous across them."""
        x, *outer = self.dims
        inputs = range(1, len(self.tensors))
        y = next((dim for n in inputs for dim in outer if x.strides[n] > dim.strides[n] == 1), None)
        if y is None or x.strides[0] != 1:
            return None
        batch = [dim for dim in outer if dim is not y]
        transposed = [n for n in inputs if x.strides[n] > y.strides[n] == 1]

        def is_aligned(number: int, pack: int) -> bool:
            across = x if number in transposed else y
            return not any(self._row_phases(number, [across, *batch], pack))

        pack = self.widest_pack
        while (
            x.size % pack or y.size % pack or not all(is_aligned(n, pack) for n in (0, *transposed))
        ):
            pack //= 2

        def access(number: int) -> Access:
            if number in transposed:
                return "transposed"
            if x.strides[number] == 1 and is_aligned(number, pack):
                return "aligned"
            return "stepped" if x.strides[number] else "broadcast"

        return Sweep([x, y, *batch], pack, [access(number) for number in inputs])

    def _row_phases(self, number: int, outer: Sequence[Dim], pack: int) -> list[int]:
        """How far into a pack one tensor starts, and how far each outer step moves that."""
        tensor = self.tensors[number]
        start = tensor.phase // tensor.dtype.itemsize
        return [step % pack for step in (start, *(dim.strides[number] for dim in outer))]

    def features(self) -> Features:
        sweep = self.by_tiles or self.by_rows or self.by_elements
        accesses = iter(sweep.accesses)
        operands = [each.operand for each in self.inputs]
        reads = [next(accesses) if isinstance(each, TensorInfo) else "number" for each in operands]
        sizes = {"elements": self.output.numel}
        traits: dict[str, str | int] = {"inputs": ",".join(reads), "pack": sweep.pack}
        if self.form:
            traits["form"] = self.form
        if len(sweep.dims) > 1:
            sizes["width"] = sweep.dims[0].size
            traits["rows"] = "aligned" if self.rows_start_aligned else "ragged"
        if self.by_tiles:
            sizes["height"] = sweep.dims[1].size
        stored = [each.dtype if isinstance(each, TensorInfo) else None for each in operands]
        return Features("pointwise/1", [*stored, self.output.dtype], traits, sizes)

    def arguments(self, sweep: Sweep) -> list[Argument]:
        """The `Output`, and an `Input` or `Scalar` for each operand, as in `operands.cuh`."""
        views = (
            self.indexer.tensor(tensor, [dim.strides[number] for dim in sweep.dims], self.carrier)
            for number, tensor in enumerate(self.tensors)
        )
        accesses = iter(sweep.accesses)
        arguments = [self._output(next(views))]
        for operand, dtype, computed, _, offset in self.inputs:
            if isinstance(operand, TensorInfo):
                types = [self.carrier or each for each in (dtypes.stored_ctype(dtype), computed)]
                view = _moved(next(views), operand, offset)
                arguments.append(_wrap("Input", view, *types, f"Access::{next(accesses)}"))
            elif computed == INT128:
                passed = Argument(INT128, (("16s", slot_value(operand.slot)),), 16)
                arguments.append(_wrap("Scalar", passed, INT128, INT128))
            else:
                passed = scalar_argument(operand, dtype)
                arguments.append(_wrap("Scalar", passed, dtypes.stored_ctype(dtype), computed))
        return arguments

    def _output(self, view: Argument) -> Argument:
        result = self.carrier or dtypes.stored_ctype(self.dtype)
        if self.fault:
            return compound(instantiate("DividedOutput", view, result), view, self.fault)
        if self.twin is None:
            return _wrap("Output", view, result)
        second = pointer("void", self.twin.slot, self.twin.offset * self.output.dtype.itemsize)
        return compound(instantiate("TwoOutputs", view, result), view, second)


def map_problem(
    op: str,
    formula: str,
    preamble: str,
    inputs: Sequence[Input],
    dtype: torch.dtype,
    output: TensorInfo,
) -> MapProblem:
    """`output = formula(*inputs)`, rounded to `dtype` first. The inputs broadcast to `output`."""
    shape = output.shape
    tensors = [each.operand for each in inputs if isinstance(each.operand, TensorInfo)]
    expanded = [layout.broadcast_strides(tensor, shape) for tensor in tensors]
    dims = layout.merge_dims(layout.make_dims(shape, output.strides, *expanded))
    return MapProblem(
        output=output,
        encoders={
            each.operand.slot: _encoder(op, each.operand, each)
            for each in inputs
            if isinstance(each.operand, ScalarInfo)
        },
        in_place=frozenset(
            tensor.slot
            for tensor, steps in zip(tensors, expanded, strict=True)
            if tensor.dtype.itemsize == output.dtype.itemsize
            and layout.same_layout(shape, steps, output.strides)
        ),
        formula=formula,
        preamble=preamble,
        dtype=dtype,
        inputs=inputs,
        dims=dims or [Dim(1, (1,) * (1 + len(tensors)))],
    )


def _encoder(op: str, number: ScalarInfo, input: Input) -> Encoder:
    if input.computed == INT128:
        return wide_encoder(op, number)
    return scalar_encoder(op, number, input.dtype, must_fit=input.must_fit)


def _moved(view: Argument, tensor: TensorInfo, elements: int) -> Argument:
    address = pointer("void", tensor.slot, tensor.moved(elements).start)
    return replace(view, fields=(*address.fields, *view.fields[1:]))


def _wrap(template: str, member: Argument, *parameters: str) -> Argument:
    """A struct whose only member is `member`."""
    return replace(member, ctype=instantiate(template, member, *parameters))
