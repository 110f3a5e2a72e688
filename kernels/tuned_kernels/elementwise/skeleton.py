"""The declaration of a pointwise op: PyTorch's rules for its arguments, and its formula as C++."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch

from tuned_kernels.elementwise.problem import Input, MapProblem, map_problem
from tuned_kernels.elementwise.variants import VARIANTS
from tuned_kernels.runtime import dtypes as types
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    TensorInfo,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.promotion import kind, promote


class Role(Enum):
    """What an operand may be, and what the formula sees of it."""

    VALUE = auto()  # A tensor or a number, promoted with the other values.
    TENSOR = auto()  # A value that must be a tensor.
    CONDITION = auto()  # A tensor of any number dtype, seen as a bool.
    COEFFICIENT = auto()  # A number that takes no part in promotion.


class Pointwise(Op[MapProblem]):
    """An op that is a C++ expression in the names of its `operands`.

    Where trailing operands are optional, there is a formula for each number of them. `dtypes` are
    the promoted dtypes that the op computes in, with halves widened to float. None means that it
    only moves values: it takes every dtype, and keeps every bit.
    """

    def __init__(
        self,
        name: str,
        formula: str | Sequence[str],
        *,
        operands: Mapping[str, Role],
        dtypes: tuple[torch.dtype, ...] | None,
    ) -> None:
        super().__init__(name, operands=list(operands), variants=VARIANTS)
        self._formulas = [formula] if isinstance(formula, str) else formula
        self._roles = operands
        self._dtypes = dtypes

    @property
    def generated_source(self) -> str:
        overloads = []
        for formula in self._formulas:
            mentioned = re.findall(r"\w+", formula)
            parameters = ", ".join(
                f"{'bool' if role is Role.CONDITION else 'T'} {name}"
                for name, role in self._roles.items()
                if name in mentioned
            )
            overloads.append(
                f"template <typename T> static INLINE auto apply({parameters}) "
                f"{{ return {formula}; }}"
            )
        return f"struct {self.name}_formula {{ {' '.join(overloads)} }};"

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        operands, device = self._place(operands, to)
        values = [each for each in operands if self._roles[each.name] in (Role.VALUE, Role.TENSOR)]
        dtype = promote(self.name, values)
        self._check_dtypes(operands, values, dtype, to.out)

        tensors = [each for each in operands if isinstance(each, TensorInfo)]
        shape = layout.broadcast_shape(self.name, tensors)
        has_number = any(isinstance(each, ScalarInfo) for each in values)
        strides = layout.pointwise_strides(shape, tensors, beside_number=has_number)
        output = to.describe(shape, strides, dtype, device)
        inputs = [self._input(each, dtype) for each in operands]
        formula = f"{self.name}_formula"
        return map_problem(self.name, formula, self.generated_source, inputs, dtype, output)

    def _place(
        self, operands: Sequence[Operand], to: Destination
    ) -> tuple[list[Operand], torch.device]:
        """The call's device. Beside GPU tensors, or as a coefficient, a 0-d CPU one is a number."""
        on_gpu = any(
            isinstance(each, TensorInfo) and each.device.type != "cpu" for each in operands
        )
        placed: list[Operand] = []
        for operand in operands:
            role = self._roles[operand.name]
            if role in (Role.TENSOR, Role.CONDITION):
                require_tensor(self.name, operand)
            if isinstance(operand, TensorInfo):
                is_number = not operand.shape and operand.device.type == "cpu"
                if is_number and (on_gpu or role is Role.COEFFICIENT):
                    operand = ScalarInfo(operand.name, operand.slot, operand.dtype, is_tensor=True)
                elif role is Role.COEFFICIENT:
                    raise TypeError(f"{self.name}: {operand.name} must be a number, not a tensor")
            placed.append(operand)
        if tensors := [each for each in placed if isinstance(each, TensorInfo)]:
            return placed, common_device(self.name, tensors)
        return placed, to.out.device if to.out else torch.device("cpu")

    def _check_dtypes(
        self,
        operands: Sequence[Operand],
        values: Sequence[Operand],
        dtype: torch.dtype,
        out: TensorInfo | None,
    ) -> None:
        result = types.name(dtype)
        if self._dtypes is not None and dtype not in self._dtypes:
            subject = " and ".join(each.name for each in values)
            raise NotImplementedError(
                f"{self.name}: not implemented for {result}, the dtype of {subject}. It takes "
                f"{types.names(self._dtypes)}."
            )
        for each in operands:
            role, own = self._roles[each.name], types.name(each.dtype)
            wanted = torch.bool if role is Role.CONDITION else dtype
            if each.dtype != wanted and not all(map(types.is_convertible, (each.dtype, wanted))):
                raise NotImplementedError(
                    f"{self.name}: {each.name} cannot be converted from {own} to "
                    f"{types.name(wanted)}"
                )
            if role is Role.COEFFICIENT and not _may_scale(each.dtype, dtype):
                raise RuntimeError(f"{self.name}: a {own} {each.name} cannot scale {result} values")
        if out is not None and out.dtype != dtype:
            if self._dtypes is None:
                raise RuntimeError(
                    f"{self.name}: out is {types.name(out.dtype)}, and must be {result}"
                )
            if kind(out.dtype) < kind(dtype) or not types.is_convertible(out.dtype):
                raise RuntimeError(
                    f"{self.name}: the {result} result cannot be cast to out, which is "
                    f"{types.name(out.dtype)}"
                )

    def _must_fit(self, number: Operand) -> bool:
        """PyTorch wraps or rounds a number in arithmetic, and refuses overflow elsewhere."""
        return self._dtypes is None or self._roles[number.name] is Role.COEFFICIENT

    def _input(self, operand: Operand, dtype: torch.dtype) -> Input:
        if self._roles[operand.name] is Role.CONDITION:
            return Input(operand, torch.bool, "bool")
        moves = self._dtypes is None
        computed = (types.stored_ctype if moves else types.computed_ctype)(dtype)
        return Input(operand, dtype, computed, self._must_fit(operand))


def _may_scale(coefficient: torch.dtype, values: torch.dtype) -> bool:
    if coefficient is torch.bool:
        return values is torch.bool
    return kind(coefficient) <= max(kind(values), 1)
