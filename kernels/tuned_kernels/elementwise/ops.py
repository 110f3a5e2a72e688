"""The pointwise ops. Each is a C++ formula of its operands, on the skeleton in `skeleton.py`."""

from __future__ import annotations

from torch import Tensor

from tuned_kernels.elementwise.skeleton import Pointwise, Role
from tuned_kernels.runtime.dtypes import NUMBERS, REALS
from tuned_kernels.runtime.operands import Number
from tuned_kernels.runtime.public import operation

_add = Pointwise(
    "add",
    ("input + other", "input + alpha * other"),
    operands={"input": Role.VALUE, "other": Role.VALUE, "alpha": Role.COEFFICIENT},
    dtypes=NUMBERS,
)
_relu = Pointwise("relu", "input < 0 ? 0 : input", operands={"input": Role.TENSOR}, dtypes=REALS)
_where = Pointwise(
    "where",
    "condition ? input : other",
    operands={"condition": Role.CONDITION, "input": Role.VALUE, "other": Role.VALUE},
    dtypes=None,
)


@operation
def add(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input + alpha * other`, as `torch.add`."""
    if type(alpha) is int and alpha == 1:
        return _add.run((input, other), (), out)
    return _add.run((input, other, alpha), (), out)


@operation
def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`max(input, 0)`, as `torch.nn.functional.relu`. NaN stays NaN."""
    if inplace:
        if out is not None:
            raise TypeError("relu: give inplace=True or out, not both")
        out = input
    return _relu.run((input,), (), out)


@operation
def where(
    condition: Tensor, input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input` where `condition` is non-zero and `other` elsewhere, as `torch.where`.

    Unlike PyTorch's, `condition` may have any number dtype.
    """
    return _where.run((condition, input, other), (), out)
