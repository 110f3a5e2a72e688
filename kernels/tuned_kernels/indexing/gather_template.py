"""The declaration of a gather: an op that copies some places of a tensor into its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuned_kernels.indexing.places import Places, with_a_dim
from tuned_kernels.indexing.walk import Walk
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_same_dtype,
    common_device,
)
from tuned_kernels.runtime.promotion import Encoder
from tuned_kernels.runtime.variant import Features, Problem, Variant


@dataclass(frozen=True)
class Read:
    """What a call asks for. The result is contiguous unless it has `strides`."""

    source: TensorInfo
    places: Places
    strides: Sequence[int] | None = None
    encoders: Mapping[int, Encoder] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class GatherProblem(Problem):
    walk: Walk

    def features(self) -> Features:
        return self.walk.features("gather/1")


class Gather(Op[GatherProblem]):
    """`interpret(name, operands, *options)` validates a call and says what it reads."""

    touches_part = True

    def __init__(
        self,
        name: str,
        interpret: Callable[..., Read],
        *,
        operands: Sequence[str],
        options: Sequence[str] = (),
        variants: Sequence[Variant[GatherProblem]],
    ) -> None:
        super().__init__(name, operands=operands, options=options, variants=variants)
        self._interpret = interpret

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> GatherProblem:
        read = self._interpret(self.name, operands, *options)
        source, places = with_a_dim(read.source), read.places
        device = common_device(self.name, [source, *(pick.indices for pick in places.picks)])
        places.check(self.name, source)
        check_same_dtype(self.name, to.out, source)
        strides = read.strides or layout.dense_strides(places.shape)
        output = to.describe(places.shape, strides, source.dtype, device)
        walk = Walk.of(self.name, places, source, output, order=output.strides)
        return GatherProblem(output=output, encoders=read.encoders, walk=walk)
