"""The declaration of a scatter: an op that copies a tensor and updates some places of the copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from tuned_kernels.indexing.places import Places, with_a_dim
from tuned_kernels.indexing.scatter_problem import Rule, ScatterProblem
from tuned_kernels.indexing.scatter_variants import Matched, Rows, Sorted, Staged, Strided, Widened
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.flags import is_deterministic
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    TensorInfo,
    check_same_dtype,
    common_device,
)
from tuned_kernels.runtime.promotion import Encoder, scalar_encoder

_DTYPES = {
    "sum": dtypes.NUMBERS,
    "prod": dtypes.NUMBERS,
    "mean": dtypes.NUMBERS_BUT_BOOL,
    "amax": dtypes.ORDERED,
    "amin": dtypes.ORDERED,
}


@dataclass(frozen=True)
class Update:
    """What a call asks for. The result is contiguous unless it has `strides`.

    `source` is a number, or a tensor that has a stride for each dimension of the places. It is
    multiplied by any `factor`. Without `include_self`, a place that is named drops its old value.
    A number that `must_fit` is refused if it overflows the dtype.
    """

    input: TensorInfo
    places: Places
    source: Operand
    rule: Rule = "assign"
    include_self: bool = True
    factor: ScalarInfo | None = None
    strides: Sequence[int] | None = None
    encoders: Mapping[int, Encoder] = field(default_factory=dict)
    must_fit: bool = True


class Scatter(Op[ScatterProblem]):
    """`interpret(name, operands, *options)` validates a call and says what it updates."""

    def __init__(
        self,
        name: str,
        interpret: Callable[..., Update],
        *,
        operands: Sequence[str],
        options: Sequence[str],
        adds: bool = True,
        touches_part: bool = False,
    ) -> None:
        options = (*options, "deterministic", "in_place")
        widened = [Widened()] if adds else []
        matched = [Matched()] if adds and touches_part else []  # Those ops pick whole slices.
        variants = (Staged(), Rows(), Strided(), *matched, *widened, Sorted())
        super().__init__(name, operands=operands, options=options, variants=variants)
        self._interpret, self.touches_part = interpret, touches_part

    def __call__(self, operands: tuple[Any, ...], *options: Any, out: Tensor | None) -> Tensor:
        """torch's flag is an option, so that no cached plan outlives a change of it."""
        return self.run(operands, (*options, is_deterministic(), out is operands[0]), out)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> ScatterProblem:
        *own_options, deterministic, in_place = options
        update = self._interpret(self.name, operands, *own_options)
        input, places, source = update.input, update.places, update.source
        tensors = [input, *(pick.indices for pick in places.picks)]
        if isinstance(source, TensorInfo):
            check_same_dtype(self.name, source, input)
            tensors.append(source)
            source = replace(source, shape=places.shape)
        device = common_device(self.name, tensors)
        places.check(self.name, with_a_dim(input))
        self._check_types(update, to.out)

        strides = update.strides or layout.dense_strides(input.shape)
        output = to.describe(input.shape, strides, input.dtype, device)
        encoders = {
            each.slot: scalar_encoder(self.name, each, input.dtype, must_fit=update.must_fit)
            for each in (source, update.factor)
            if isinstance(each, ScalarInfo)
        }
        is_same_view = layout.same_layout(input.shape, input.strides, output.strides)
        return ScatterProblem(
            output=output,
            encoders={**update.encoders, **encoders},
            in_place=frozenset([input.slot] if is_same_view else []),
            op=self.name,
            initial=None if in_place else input,
            places=places,
            source=source,
            factor=update.factor,
            rule=update.rule,
            include_self=update.include_self and update.rule != "assign",
            deterministic=deterministic,
        )

    def _check_types(self, update: Update, out: TensorInfo | None) -> None:
        dtype, name = update.input.dtype, dtypes.name(update.input.dtype)
        if update.rule != "assign" and dtype not in _DTYPES[update.rule]:
            raise NotImplementedError(
                f"{self.name}: {update.rule} is not implemented for {name}, the dtype of "
                f"{update.input.name}. It takes {dtypes.names(_DTYPES[update.rule])}."
            )
        for number in (update.source, update.factor):
            if isinstance(number, ScalarInfo) and (
                not dtypes.is_convertible(dtype) or number.dtype.is_complex > dtype.is_complex
            ):
                raise RuntimeError(f"{self.name}: {number.name} cannot be converted to {name}")
        check_same_dtype(self.name, out, update.input)
        if out is not None and out.is_lazy:
            raise RuntimeError(
                f"{self.name}: out is a conjugated or negated view, which cannot be updated "
                "atomically. Resolve it first."
            )
