"""A sparse matrix as kernels see it: dense parts, and a form that says how to read them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes, sparsity
from tuned_kernels.runtime.arguments import Argument, bounds, compound, pointer, u64
from tuned_kernels.runtime.faults import op_id
from tuned_kernels.runtime.operands import TensorInfo, describe
from tuned_kernels.runtime.public import Namespace
from tuned_kernels.runtime.sources import instantiate

operation = Namespace("sparse", is_traceable=False).operation

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_TRANSPOSED = {COO: COO, CSR: CSC, CSC: CSR}


class Form(NamedTuple):
    """All of a matrix but its data. Errors name it as argument `name` of `op`."""

    op: str
    name: str
    layout: torch.layout
    rows: int
    columns: int

    def argument(self, major: TensorInfo, minor: TensorInfo) -> Argument:
        """`Compressed` or `Coordinates` of `matrix.cuh`."""
        index, vectors = dtypes.stored_ctype(minor.dtype), (vector(major), vector(minor))
        indices = op_id(f"{self.op}: the indices of {self.name}")
        if self.layout == COO:
            limits = bounds(indices, self.rows), bounds(indices, self.columns)
            return compound(instantiate("Coordinates", index), *vectors, *limits)
        rule = f"{self.op}: the pointers of {self.name} must rise from 0 to its number of entries"
        limits = (
            bounds(op_id(rule), minor.numel + 1),
            bounds(indices, self.columns if self.layout == CSR else self.rows),
        )
        return compound(
            instantiate("Compressed", index), *vectors, *limits, u64(self.layout == CSC)
        )


class Pattern(NamedTuple):
    """Where the entries lie. `major` is the pointers, or for COO the rows."""

    form: Form
    major: Tensor
    minor: Tensor

    @property
    def threads(self) -> int:
        """How many must call `place` of `matrix.cuh`."""
        return max(self.major.numel(), self.minor.numel())


class Matrix(NamedTuple):
    """Entries may be in any order, and those that share a place add up."""

    pattern: Pattern
    values: Tensor
    is_coalesced: bool = False

    @classmethod
    def of(
        cls,
        op: str,
        name: str,
        tensor: Any,
        takes: tuple[torch.dtype, ...] = dtypes.NUMBERS,
        *,
        has_gradient: bool = False,
    ) -> Matrix:
        """Checks all that can be checked without reading the device's memory."""
        if not sparsity.is_sparse(tensor):
            raise TypeError(f"{op}: {name} must be a COO, CSR or CSC tensor, not {_kind(tensor)}")
        if tensor.requires_grad and torch.is_grad_enabled() and not has_gradient:
            raise RuntimeError(
                f"{op}: {name} requires grad, and this op has no backward. Detach it, or use "
                "torch.no_grad()."
            )
        layout, parts = tensor.layout, sparsity.parts(tensor)
        values = parts[-1]
        if not (values.is_cuda or values.is_cpu):
            describe(op, name, 0, values)
        if layout is COO:
            form = _checked_form(op, name, layout, tensor.shape, values.shape)
            major, minor = parts[0].unbind()
        else:
            major, minor, _ = parts
            shapes = tensor.shape, values.shape, major.shape, minor.shape
            form = _checked_form(op, name, layout, *shapes, major.dtype, minor.dtype)
        check_takes(op, name, values.dtype, takes)
        return cls(Pattern(form, major, minor), values, layout is COO and tensor.is_coalesced())

    @property
    def form(self) -> Form:
        return self.pattern.form

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.form[3:]

    @property
    def index_dtype(self) -> torch.dtype:
        return self.pattern.minor.dtype

    def transposed(self) -> Matrix:
        """A view."""
        (op, name, layout, rows, columns), major, minor = self.pattern
        form = Form(op, name, _TRANSPOSED[layout], columns, rows)
        indices = (minor, major) if layout == COO else (major, minor)
        return Matrix(Pattern(form, *indices), self.values)

    def require_square(self) -> None:
        op, name, _, rows, columns = self.form
        if rows != columns:
            raise RuntimeError(f"{op}: {name} must be square, and has shape {[rows, columns]}")

    def check_partner(self, name: str, other: Tensor, *, same_dtype: bool = True) -> None:
        """`other` is a dense operand, or the values of a sparse one."""
        values = self.values
        if other.device != values.device:
            raise RuntimeError(
                f"{self.form.op}: {self.form.name} is on {values.device} and {name} is on "
                f"{other.device}. Move them to one device."
            )
        if same_dtype and other.dtype is not values.dtype:
            raise RuntimeError(
                f"{self.form.op}: {name} is {dtypes.name(other.dtype)}, and must be "
                f"{dtypes.name(values.dtype)} as {self.form.name} is"
            )


@lru_cache(maxsize=1024)
def _checked_form(
    op: str, name: str, layout: torch.layout, shape: torch.Size, values: torch.Size, *parts: Any
) -> Form:
    """`values` is their shape. A compressed matrix has `parts`, as `_check_parts` takes them."""
    if len(shape) != 2 or len(values) != 1:
        raise RuntimeError(
            f"{op}: {name} must be a matrix with no batch or dense dimensions, and has shape "
            f"{list(shape)} and values of shape {list(values)}"
        )
    form = Form(op, name, layout, *shape)
    if parts:
        _check_parts(form, values[0], *parts)
    return form


def _check_parts(
    form: Form, count: int, pointers: torch.Size, indices: torch.Size, *kinds: torch.dtype
) -> None:
    """torch's constructors check none of this unless they are asked to."""
    op, name, layout, rows, columns = form
    lines = rows if layout == CSR else columns
    if pointers != (lines + 1,) or indices != (count,) or (count and not lines):
        raise RuntimeError(
            f"{op}: {name} has shape {[rows, columns]}, which does not fit its {pointers.numel()} "
            f"pointers, {indices.numel()} indices and {count} values"
        )
    if len(set(kinds)) > 1 or kinds[0] not in sparsity.INDEX_DTYPES:
        raise RuntimeError(
            f"{op}: the pointers and indices of {name} are {dtypes.names(kinds)}, and must both "
            "be int32 or int64"
        )


def _kind(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return "a dense one" if value.layout == torch.strided else f"a {value.layout} one"


def check_takes(op: str, name: str, dtype: torch.dtype, takes: tuple[torch.dtype, ...]) -> None:
    if dtype not in takes:
        raise RuntimeError(
            f"{op}: {name} is {dtypes.name(dtype)}, and must be one of {dtypes.names(takes)}"
        )


def check_dense(op: str, name: str, tensor: Tensor, ranks: tuple[int, ...]) -> None:
    """For a tensor that goes to another op's kernel, whose errors would not name it."""
    check_rank(op, name, tensor, ranks)
    describe(op, name, 0, tensor)


def check_rank(op: str, name: str, tensor: Tensor, ranks: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.ndim not in ranks:
        raise RuntimeError(
            f"{op}: {name} has shape {list(tensor.shape)}, and must have "
            f"{' or '.join(map(str, ranks))} dimensions"
        )


def vector(tensor: TensorInfo) -> Argument:
    """`Vector` of `matrix.cuh`. The parts of a sparse tensor are never lazy views."""
    assert not tensor.is_lazy
    element = dtypes.stored_ctype(tensor.dtype)
    members = pointer(element, tensor.slot), u64(tensor.strides[0]), u64(tensor.numel)
    return compound(instantiate("Vector", element), *members)
