"""A scatter in canonical form, and its values as kernel arguments (see `scatter_values.cuh`)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from tuned_kernels.indexing.places import Places, with_a_dim
from tuned_kernels.indexing.walk import Walk
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.arguments import Argument, compound, f64
from tuned_kernels.runtime.operands import Operand, ScalarInfo, TensorInfo
from tuned_kernels.runtime.promotion import kind, scalar_argument
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.runtime.variant import Features, Problem

Rule = Literal["assign", "sum", "prod", "mean", "amax", "amin"]
# A float32 sum of ones stops growing here.
_MOST_SINGLE_TERMS = 2**24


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
    def total_dtype(self) -> torch.dtype:
        """The dtype in which the values of one place are combined."""
        dtype, places = self.output.dtype, self.places
        if self.rule not in ("sum", "mean", "prod") or kind(dtype) < 2:
            return dtype
        may_meet = (size for size, run in zip(places.shape, places.runs, strict=True) if not run)
        is_long = math.prod(may_meet) > _MOST_SINGLE_TERMS
        return torch.promote_types(dtype, torch.float64 if is_long else torch.float32)

    @property
    def is_widened(self) -> bool:
        return self.total_dtype != self.output.dtype

    @property
    def needs_order(self) -> bool:
        """Whether atomics will not do: timing would show where it must not, or none fits."""
        is_inexact = kind(self.output.dtype) >= 2
        if self.rule == "assign":
            return self.deterministic and self.source_tensor is not None
        # A partial result may leave the dtype's range where the whole does not.
        needs_range = self.rule == "mean" or (self.rule == "prod" and is_inexact)
        # Bytes are swapped in aligned pairs, and the last one's partner may be nobody's memory.
        is_unpaired = (self.output.phase + self.output.span_bytes) % 2 == 1
        return needs_range or is_unpaired or (self.deterministic and is_inexact)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """Strides for the places, in the memory order of the tensors that are accessed."""
        places, source = self.places, self.source_tensor
        every = [places.strides_in(self.target), *([source.strides] if source else [])]
        every += [tuple(pick.strides) for pick in places.picks]
        views = [replace(self.target, shape=places.shape, strides=strides) for strides in every]
        return layout.elementwise_strides(places.shape, views, beside_number=True)

    @cached_property
    def walk(self) -> Walk:
        return Walk.of(self.op, self.places, self.target, self.source_tensor, self.order)

    def features(self) -> Features:
        how = "ordered" if self.needs_order else "any order"
        return self.walk.features("scatter/1", rule=self.rule, order=how)

    def values(self, walk: Walk) -> Argument:
        """The source, as the items of `walk`. A widened problem's are of its `total_dtype`."""
        dtype, total = self.output.dtype, self.total_dtype
        if isinstance(self.source, ScalarInfo):
            source = from_number(walk, scalar_argument(self.source, dtype))
        else:
            view = walk.dense_view()
            source = replace(view, ctype=instantiate("FromTensor", view))
        if self.factor is None and not self.is_widened:
            return source
        factor = f64(1) if self.factor is None else scalar_argument(self.factor, dtype)
        types = dtypes.stored_ctype(dtype), dtypes.computed_ctype(total), dtypes.stored_ctype(total)
        return compound(instantiate("Multiplied", source, *types, factor), factor, source)


def from_number(walk: Walk, number: Argument) -> Argument:
    stored = dtypes.stored_ctype(walk.indexed.dtype)
    return replace(number, ctype=instantiate("FromNumber", walk.item, stored, number))


def combiner(rule: Rule, walk: Walk, total: torch.dtype | None = None) -> str:
    return instantiate("Combine", f"Rule::{rule}", *element_types(rule, walk, total))


def element_types(rule: Rule, walk: Walk, total: torch.dtype | None = None) -> tuple[str, str]:
    """As stored, and as combined. An assignment only moves items, and so serves every dtype."""
    if rule == "assign":
        return walk.item, walk.item
    dtype = walk.indexed.dtype
    return dtypes.stored_ctype(dtype), dtypes.computed_ctype(total or dtype)
