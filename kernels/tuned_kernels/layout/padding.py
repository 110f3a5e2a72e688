"""`pad`, in each of its modes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from tuned_kernels.layout import rules
from tuned_kernels.layout.assembly import Assembly, AssemblyProblem, by_rule, result
from tuned_kernels.layout.formats import format_strides, looks_channels_last
from tuned_kernels.runtime.layout import preserved_strides
from tuned_kernels.runtime.operands import (
    Destination,
    Number,
    Operand,
    ScalarInfo,
    TensorInfo,
    require_tensor,
)
from tuned_kernels.runtime.parsing import integers, number, number_encoder
from tuned_kernels.runtime.promotion import scalar_argument
from tuned_kernels.runtime.public import operation

_MODES = ("constant", "reflect", "replicate", "circular")


class _Margins(NamedTuple):
    """One dimension's size, and what is added at each end. A negative margin crops."""

    size: int
    before: int
    after: int

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def kept(self) -> int:
        return self.size + min(self.before, 0) + min(self.after, 0)

    @property
    def widest(self) -> int:
        return max(self.before, self.after)

    def fault(self, mode: str) -> str | None:
        if (self.padded if mode in ("reflect", "replicate") else self.kept) < 0:
            return "crops more than it has"
        if mode == "reflect" and self.widest >= max(self.size, 1):
            return "must be less than that to reflect"
        if mode == "circular" and self.widest > self.kept:
            return "would wrap round more than once"
        if mode == "replicate" and self.widest > 0 == self.size:
            return "finds no edge to replicate"
        return None

    def window(self, mode: str) -> tuple[int, int]:
        """The coordinate of the first output, and the size of what coordinates refer to."""
        if mode == "circular":
            return -max(self.before, 0), self.kept  # It wraps round what cropping leaves.
        if mode == "replicate":  # However far outside, a coordinate means the same.
            return max(min(-self.before, self.size), -self.padded), self.size
        return -self.before, self.size


class _Pad(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (pad, mode) = require_tensor(self.name, operands[0]), options
        margins = self._margins(input, pad, mode)
        shape = [each.padded for each in margins]
        strides = _framed_strides(input, shape, pad) if mode == "constant" else None
        output = result(to, shape, input.dtype, input.device, strides)

        axes, base = [], 0
        for dim, (each, step) in enumerate(zip(margins, input.strides, strict=True)):
            first, size = each.window(mode)
            base += step * (-each.before if mode == "circular" else first)
            if each.widest > 0:
                axes.append(rules.axis(rules.Linear.coordinate(dim, len(shape), first), size, step))
        source = rules.strided(input, input.strides, base)
        if mode != "constant":
            return by_rule(output, rules.folded(mode, axes, source), input)
        if len(operands) == 1:
            return by_rule(output, rules.framed(axes, source, rules.zeros(input.dtype)), input)
        value = operands[1]
        assert isinstance(value, ScalarInfo)
        encoders = {value.slot: number_encoder(self.name, value, input.dtype)}
        frame = rules.constant(scalar_argument(value, input.dtype), input.dtype)
        return replace(by_rule(output, rules.framed(axes, source, frame), input), encoders=encoders)

    def _margins(self, input: TensorInfo, pad: Sequence[int], mode: object) -> list[_Margins]:
        if mode not in _MODES:
            raise NotImplementedError(f"{self.name}: mode {mode!r} is none of {', '.join(_MODES)}")
        if len(pad) % 2 or len(pad) > 2 * len(input.shape):
            raise RuntimeError(
                f"{self.name}: pad {list(pad)} must be pairs, at most one for each dimension of "
                f"input, which has shape {list(input.shape)}"
            )
        ends = [*pad, *[0] * (2 * len(input.shape) - len(pad))]
        margins = list(map(_Margins, input.shape, ends[-2::-2], ends[::-2]))
        for dim, each in enumerate(margins):
            if fault := each.fault(str(mode)):
                raise RuntimeError(
                    f"{self.name}: dimension {dim} of input has size {each.size}, and its pad "
                    f"({each.before}, {each.after}) {fault}"
                )
        return margins


def _framed_strides(input: TensorInfo, shape: Sequence[int], pad: Sequence[int]) -> Sequence[int]:
    """Mere cropping gives a clone of a view. Otherwise only channels last is kept."""
    if max(pad, default=0) <= 0:
        return preserved_strides(replace(input, shape=tuple(shape)))
    return format_strides(shape, channels_last=looks_channels_last(input.shape, input.strides))


_pad = _Pad("pad", operands=("input", "value"), options=("pad", "mode"))


@operation(gradient="layout.PAD")
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """`input` with margins added or cropped, as `torch.nn.functional.pad`.

    `pad` holds a (before, after) pair for each dimension, from the last backwards. `mode` is
    "constant", "reflect", "replicate" or "circular". Each takes any rank and any dtype.
    """
    options = (integers("pad", "pad", pad), mode)
    if value is not None:
        value = number("pad", "value", value)
        if mode == "constant":
            return _pad.run((input, value), options)
        if value:
            raise RuntimeError(f"pad: value is for the constant mode, not for {mode!r}")
    return _pad.run((input,), options)
