"""Copying one operand into a tensor of any dtype and layout, on the elementwise kernels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuned_kernels.elementwise.problem import Input, MapProblem, map_problem
from tuned_kernels.elementwise.variants import VARIANTS
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, check_convertible
from tuned_kernels.runtime.sources import Launch

_PREAMBLE = (
    "struct copy_formula { template <typename T> static INLINE T apply(T value) "
    "{ return value; } };"
)
COPY_SOURCES: tuple[Path | str, ...] = (*(each.source for each in VARIANTS), _PREAMBLE)
# For each element size, the type that carries the bits of all the others.
_CARRIERS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "Complex<double>"}


class Copy(Op[MapProblem]):
    """An op that converts its one operand, a tensor or a number, into its output.

    Between tensors of one dtype it keeps every bit, and shares its kernels with every other copy
    of that element size.
    """

    casts = True

    def __init__(self, name: str, *, operand: str = "input", options: Sequence[str] = ()) -> None:
        super().__init__(name, operands=[operand], options=options, variants=VARIANTS)

    @abstractmethod
    def output(self, source: Operand, options: Sequence[Any], to: Destination) -> TensorInfo:
        """Validates a call, and describes the tensor to write. `source` must broadcast to it."""

    @property
    def generated_source(self) -> str:
        return _PREAMBLE

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        (source,) = operands
        output = self.output(source, options, to)
        check_convertible(self.operation, source, output.dtype)
        return _copy_problem(self.operation, source, output)


def _copy_problem(op: str, source: Operand, output: TensorInfo) -> MapProblem:
    dtype = output.dtype
    inputs = [Input(source, dtype, dtypes.stored_ctype(dtype), must_fit=True)]
    problem = map_problem(op, "copy_formula", _PREAMBLE, inputs, dtype, output)
    is_plain = isinstance(source, TensorInfo) and not (source.is_lazy or output.is_lazy)
    if is_plain and source.dtype == dtype:
        return replace(problem, carrier=_CARRIERS[dtype.itemsize])
    return problem


def copy_launches(op: str, source: TensorInfo, output: TensorInfo) -> Sequence[Launch]:
    """A copy at its default configuration, for a variant that has one among its own launches."""
    problem = _copy_problem(op, source, output)
    variant = next(each for each in VARIANTS if each.takes(problem) and each.suits(problem))
    return variant.launches(problem, variant.default(problem))
