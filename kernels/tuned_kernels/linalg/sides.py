"""The right-hand sides of a system, and the solution that goes with them."""

from __future__ import annotations

from typing import NamedTuple

from tuned_kernels.linalg.matrices import LONGEST_SIDE, Matrices, common_batch, result
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_same_dtype,
    common_device,
    require_tensor,
)


class System(NamedTuple):
    """`a x = b`. A system `x a = b` is held as its transpose."""

    a: Matrices
    b: Matrices
    x: Matrices
    output: TensorInfo


def system(
    op: str,
    matrix: TensorInfo,
    operand: Operand,
    to: Destination,
    *,
    left: bool = True,
    takes_vectors: bool = True,
    by_columns: bool | None = None,
    equations: int | None = None,
) -> System:
    """`equations` is the count of rows that `matrix` stands for, if that is not its own.

    By default a solution lies by columns unless it is a batch of vectors.
    """
    sides, a = require_tensor(op, operand), Matrices.of(matrix).transposed(not left)
    check_same_dtype(op, sides, matrix)
    common_device(op, (matrix, sides))
    equations = a.rows if equations is None else equations
    if len(sides.shape) < (least := 1 if takes_vectors else 2):
        raise RuntimeError(
            f"{op}: {sides.name} has shape {list(sides.shape)}, and must have at least {least} "
            f"dimension{'s' if least > 1 else ''}"
        )
    is_vector = takes_vectors and (len(sides.shape) == 1 or sides.shape == (*a.batch, equations))
    dims = 1 if is_vector else 2
    b = Matrices.of(sides, dims).transposed(not left)
    if b.rows != equations:
        raise RuntimeError(
            f"{op}: {matrix.name} of shape {list(matrix.shape)} and {sides.name} of shape "
            f"{list(sides.shape)} do not fit the equation {'AX' if left else 'XA'} = B: "
            f"{sides.name} must have {equations} {'rows' if left else 'columns'}"
        )
    if b.columns > LONGEST_SIDE:
        raise RuntimeError(f"{op}: {sides.name} has {b.columns} right-hand sides, and at most 2^30")
    shape = ((a.columns, b.columns) if left else (b.columns, a.columns))[:dims]
    shape = *common_batch(op, a, b), *shape
    by_columns = not is_vector if by_columns is None else by_columns and len(shape) > 1
    output = result(to, matrix, shape, by_columns=by_columns)
    return System(a, b, Matrices.of(output, dims).transposed(not left), output)
