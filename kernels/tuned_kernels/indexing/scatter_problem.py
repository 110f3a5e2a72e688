"""A scatter in canonical form, and its values as kernel arguments (see `scatter_values.cuh`)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from tuned_kernels.indexing.places import Places, with_a_dim
from tuned_kernels.indexing.walk import Walk
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.arguments import Argument, compound
from tuned_kernels.runtime.operands import Operand, ScalarInfo, TensorInfo
from tuned_kernels.runtime.promotion import kind, scalar_argument
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.runtime.variant import Features, Problem

Rule = Literal["assign", "sum", "prod", "mean", "amax", "amin"]


@dataclass(frozen=True, kw_only=True)
class ScatterProblem(Problem):
    """The output begins as a copy of `initial`, or else as it is. See `Update` for the rest."""

    op: str
    initial: TensorInfo | None
    places: Places
    source: Operand
    factor: ScalarInfo | None
    rule: Rule
    include_self: bool
    deterministic: bool

    @property
    def target(self) -> TensorInfo:
        return with_a_dim(self.output)

    @property
    def source_tensor(self) -> TensorInfo | None:
        return self.source if isinstance(self.source, TensorInfo) else None

    @property
    def needs_order(self) -> bool:
        """Whether atomics will not do: timing would show where it must not, or none fits."""
        dtype = self.output.dtype
        if self.rule == "assign":
            return self.deterministic and self.source_tensor is not None
        is_too_wide = (self.rule, dtype) == ("prod", torch.complex128)
        # Bytes are swapped in aligned pairs, and the last one's partner may be nobody's memory.
        is_unpaired = (self.output.phase + self.output.span_bytes) % 2 == 1
        return is_too_wide or is_unpaired or (self.deterministic and kind(dtype) >= 2)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """Strides for the places, in the memory order of the tensors that are accessed."""
        places, source = self.places, self.source_tensor
        every = [places.strides_in(self.target), *([source.strides] if source else [])]
        every += [tuple(pick.strides) for pick in places.picks]
        views = [replace(self.target, shape=places.shape, strides=strides) for strides in every]
        return layout.pointwise_strides(places.shape, views, beside_number=True)

    @cached_property
    def walk(self) -> Walk:
        return Walk.of(self.op, self.places, self.target, self.source_tensor, self.order)

    def features(self) -> Features:
        how = "ordered" if self.needs_order else "any order"
        return self.walk.features("scatter/1", rule=self.rule, order=how)

    def values(self, walk: Walk) -> Argument:
        """The source, as the items of `walk`."""
        dtype = self.output.dtype
        if isinstance(self.source, ScalarInfo):
            return from_number(walk, scalar_argument(self.source, dtype))
        view = walk.dense_view()
        source = replace(view, ctype=instantiate("FromTensor", view))
        if self.factor is None:
            return source
        factor = scalar_argument(self.factor, dtype)
        ctype = instantiate("Scaled", source, *_element_types(dtype), factor)
        return compound(ctype, factor, source)


def from_number(walk: Walk, number: Argument) -> Argument:
    stored = dtypes.stored_ctype(walk.indexed.dtype)
    return replace(number, ctype=instantiate("FromNumber", walk.item, stored, number))


def combiner(rule: Rule, walk: Walk) -> str:
    """An assignment only moves items, so its kernels serve every dtype."""
    types = (walk.item,) * 2 if rule == "assign" else _element_types(walk.indexed.dtype)
    return instantiate("Combine", f"Rule::{rule}", *types)


def _element_types(dtype: torch.dtype) -> tuple[str, str]:
    return dtypes.stored_ctype(dtype), dtypes.computed_ctype(dtype)
