"""Declaring an elementwise op: PyTorch's rules for its arguments, and its formula as C++."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tuned_kernels.elementwise.derivatives import FROM_DERIVATIVES, Derivative
from tuned_kernels.elementwise.divisors import with_divisors_checked
from tuned_kernels.elementwise.headers import with_headers
from tuned_kernels.elementwise.problem import Input, MapProblem, map_problem
from tuned_kernels.elementwise.rules import ARITHMETIC, Role, Rules, to_bool
from tuned_kernels.elementwise.variants import VARIANTS
from tuned_kernels.runtime import dtypes as types
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    TensorInfo,
    as_number,
    check_convertible,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.promotion import kind, promote
from tuned_kernels.runtime.sources import instantiate, source_hash
from tuned_kernels.runtime.variant import Variant


class Form(NamedTuple):
    """A formula, with the dtypes that it takes and its rules for them.

    `by_dtype` has other code for some of the dtypes. Its digest is part of those calls' keys, so an
    edit to it leaves the tuned rows of the other dtypes current. So is that of the
    `complex_derivatives`, which stand in for `derivatives` where the operands are complex.
    """

    code: str
    dtypes: tuple[torch.dtype, ...] | None
    rules: Rules = ARITHMETIC
    by_dtype: Mapping[torch.dtype, str] = {}
    derivatives: Mapping[str, str] = {}
    complex_derivatives: Mapping[str, str] = {}


class Definition(NamedTuple):
    """The name of the struct whose `apply` computes a formula, and its C++.

    If that returns `Divided`, every element divides an integer by the operands in `divisors`.
    """

    name: str
    code: str
    divisors: Collection[int] | None = None


class GradientCode(NamedTuple):
    """C++ for some gradients: the `functions` that it calls, `statements`, and the `results`."""

    results: Sequence[str]
    functions: str = ""
    statements: str = ""
    label: str = ""  # For the key, where the code is not part of the op's source.


class Elementwise(Op[MapProblem]):
    """An op that is a C++ expression in the names of its `operands`, whose type is `T`.

    The formula may call the functions in `math.cuh` and `ranged.cuh`. `dtypes` are those that the
    op computes in, with halves widened to float. If both halves are among them, so is float8. None
    means that it only moves values: it takes every dtype, and keeps every bit.

    A call with the name of one of `forms` as its option runs that formula instead. It passes as
    many of the operands, from the first on, as the formula needs.

    `derivatives` are by operand, and `form_derivatives` first by form. See `derivatives.py`.
    """

    is_elementwise = True  # If not, it runs on views of its operands, and no formula may call it.
    inlining = "INLINE"  # Of its formula and its gradients in a kernel.

    def __init__(
        self,
        name: str,
        formula: str,
        *,
        operands: Mapping[str, Role],
        dtypes: tuple[torch.dtype, ...] | None,
        rules: Rules = ARITHMETIC,
        forms: Mapping[str, str | Form] | None = None,
        by_dtype: Mapping[torch.dtype, str] | None = None,
        derivatives: Mapping[str, str] | None = None,
        complex_derivatives: Mapping[str, str] | None = None,
        form_derivatives: Mapping[str, Mapping[str, str]] | None = None,
        variants: Sequence[Variant[MapProblem]] = VARIANTS,
    ) -> None:
        super().__init__(name, operands=list(operands), options=["form"], variants=variants)
        self.roles = operands
        self.usual = Form(
            formula, dtypes, rules, by_dtype or {}, derivatives or {}, complex_derivatives or {}
        )
        self.forms: dict[str, Form] = {}
        for key, form in (forms or {}).items():
            whole = Form(form, dtypes, rules) if isinstance(form, str) else form
            self.forms[key] = whole._replace(derivatives=(form_derivatives or {}).get(key, {}))
        if derivatives:
            self.gradient = FROM_DERIVATIVES
        elif rules.result is to_bool:
            self.gradient = NoRules.DISCRETE

    @property
    def generated_source(self) -> str:
        return with_headers("; ".join(form.code for form in (self.usual, *self.forms.values())))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        form = self.form(*options)
        operands, device = self._place(operands, to)
        values = [each for each in operands if self.roles[each.name].is_value]
        dtype = form.rules.lift(self.promoted(values))
        self._check_dtypes(form, operands, dtype)
        result = form.rules.result(dtype)
        self._check_out(form, result, to)

        tensors = [each for each in operands if isinstance(each, TensorInfo)]
        shape = layout.broadcast_shape(self.operation, tensors)
        output = to.describe(shape, self.strides(shape, operands), result, device)
        inputs = [self.input(form, each, dtype) for each in operands]
        own_code = form.by_dtype.get(torch.float32 if dtype in types.FLOAT8 else dtype)
        formula, code, divisors = self.definition(
            form._replace(code=own_code or form.code), inputs, dtype
        )
        problem = map_problem(self.operation, formula, with_headers(code), inputs, result, output)
        if divisors is not None:
            problem = with_divisors_checked(self.operation, problem, divisors)
        labels = [*options, source_hash(with_headers(own_code))[:8]] if own_code else options
        return replace(problem, form=" ".join(labels)) if labels else problem

    def form(self, name: str | None = None) -> Form:
        return self.forms[name] if name else self.usual

    def derivatives(self, form: str | None) -> dict[int, Derivative]:
        """By the operand's slot. One that has no derivative is left out."""
        known = self.form(form).derivatives if not form or form in self.forms else {}
        return self._by_slot(known)

    def _by_slot(self, known: Mapping[str, str]) -> dict[int, Derivative]:
        slots = {name: slot for slot, name in enumerate(self.operands)}
        pattern = re.compile(rf"\b({'|'.join(slots)})\b")
        return {
            slots[name]: Derivative(
                pattern.sub(lambda match: f"operand{slots[match[0]]}", code),
                frozenset(slots[each] for each in pattern.findall(code)),
            )
            for name, code in known.items()
        }

    def saved_input(self, form: Form, operand: Operand, dtype: torch.dtype) -> Input:
        """An operand as the derivatives see it."""
        is_condition = self.roles[operand.name] is Role.CONDITION
        seen = "bool" if is_condition else types.computed_ctype(dtype)
        return Input(operand, self.input(form, operand, dtype).dtype, seen)

    def gradient_code(
        self, form: str | None, slots: Sequence[int], saved: Sequence[Input]
    ) -> GradientCode:
        """The gradients of the operands in `slots`, in `grad`, `operand0`, `operand1` and so on."""
        own = self.form(form).complex_derivatives
        if own and any(each.dtype.is_complex for each in saved):
            results = [self._by_slot(own)[slot].code for slot in slots]
            return GradientCode(results, label=source_hash(with_headers("; ".join(results)))[:8])
        derivatives = self.derivatives(form)
        return GradientCode([derivatives[slot].code for slot in slots])

    def promoted(self, values: Sequence[Operand]) -> torch.dtype:
        return promote(self.operation, values) if values else torch.bool

    def strides(self, shape: Sequence[int], operands: Sequence[Operand]) -> tuple[int, ...]:
        """Those of a new result."""
        tensors = [each for each in operands if isinstance(each, TensorInfo)]
        numbers = (each for each in operands if isinstance(each, ScalarInfo))
        has_number = any(self.roles[each.name].is_value for each in numbers)
        return layout.elementwise_strides(shape, tensors, beside_number=has_number)

    def definition(self, form: Form, inputs: Sequence[Input], dtype: torch.dtype) -> Definition:
        name, base = f"{self.operation}_formula", instantiate("Math", dtype in types.HALVES)
        parameters = ", ".join(f"{each.computed} {each.operand.name}" for each in inputs)
        return Definition(
            name,
            f"struct {name} : {base} {{ using T = {_computed(form, dtype)}; "
            f"static INLINE auto apply({parameters}) {{ return {form.code}; }} }};",
        )

    def _place(
        self, operands: Sequence[Operand], to: Destination
    ) -> tuple[list[Operand], torch.device]:
        """The call's device. Beside GPU tensors, or as a coefficient, a 0-d CPU one is a number."""
        on_gpu = any(
            isinstance(each, TensorInfo) and each.device.type != "cpu" for each in operands
        )
        placed: list[Operand] = []
        for operand in operands:
            role = self.roles[operand.name]
            if role in (Role.TENSOR, Role.CONDITION):
                require_tensor(self.operation, operand)
            if on_gpu or role is Role.COEFFICIENT:
                operand = as_number(operand)
            if role is Role.COEFFICIENT and isinstance(operand, TensorInfo):
                raise TypeError(f"{self.operation}: {operand.name} must be a number, not a tensor")
            placed.append(operand)
        if tensors := [each for each in placed if isinstance(each, TensorInfo)]:
            return placed, common_device(self.operation, tensors)
        return placed, to.out.device if to.out else torch.device("cpu")

    def _check_dtypes(self, form: Form, operands: Sequence[Operand], dtype: torch.dtype) -> None:
        common = types.name(dtype)
        taken = form.dtypes
        if taken is not None and set(types.HALVES) <= set(taken):
            taken = types.with_float8(taken)
        if taken is not None and dtype not in taken:
            subject = " and ".join(each.name for each in operands if self.roles[each.name].is_value)
            raise NotImplementedError(
                f"{self.operation}: not implemented for {common}, the dtype of {subject}. It takes "
                f"{types.names(taken)}."
            )
        for each in operands:
            role, own = self.roles[each.name], types.name(each.dtype)
            check_convertible(self.operation, each, torch.bool if role is Role.CONDITION else dtype)
            if role is Role.COEFFICIENT and not _may_scale(each.dtype, dtype):
                raise RuntimeError(
                    f"{self.operation}: a {own} {each.name} cannot scale {common} values"
                )
            if role.is_value and each.dtype is torch.bool and not form.rules.takes_bools:
                raise RuntimeError(
                    f"{self.operation}: {each.name} is a bool. Cast it, or use logical_xor or "
                    "logical_not."
                )

    def _check_out(self, form: Form, result: torch.dtype, to: Destination) -> None:
        if form.dtypes is None or not form.rules.casts_out:
            to.require_dtype(result)
        given = to.out.dtype if to.out else result
        if given != result and (kind(given) < kind(result) or not types.is_convertible(given)):
            raise RuntimeError(
                f"{self.operation}: the {types.name(result)} result cannot be cast to out, "
                f"which is {types.name(given)}"
            )

    def input(self, form: Form, operand: Operand, dtype: torch.dtype) -> Input:
        role = self.roles[operand.name]
        if role is Role.CONDITION:
            return Input(operand, torch.bool, "bool")
        is_scale = form.rules.scales and operand.slot == 1
        is_number = isinstance(as_number(operand) if is_scale else operand, ScalarInfo)
        stays_wide = is_number and not form.rules.rounds_numbers
        rounded = torch.float64 if stays_wide and dtype in types.HALVES else dtype
        if dtype in types.FLOAT8 and form.dtypes is not None and not form.rules.rounds_to_float8:
            rounded = torch.float32  # A scale or a limit would keep few digits, or saturate.
        must_fit = role in (Role.LIMITED, Role.COEFFICIENT)
        return Input(operand, rounded, _computed(form, dtype), must_fit=must_fit)


def _computed(form: Form, dtype: torch.dtype) -> str:
    return (types.stored_ctype if form.dtypes is None else types.computed_ctype)(dtype)


def _may_scale(coefficient: torch.dtype, values: torch.dtype) -> bool:
    if coefficient is torch.bool:
        return values is torch.bool
    return kind(coefficient) <= max(kind(values), 1)
