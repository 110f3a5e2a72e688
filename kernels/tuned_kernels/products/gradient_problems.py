"""A convolution's two gradients, as problems."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tuned_kernels.products.filtering import Sweep, filter_trait
from tuned_kernels.products.phases import Walk
from tuned_kernels.products.problem import Product
from tuned_kernels.runtime.arguments import Indexer
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.variant import Delegate, Features, Problem
from tuned_kernels.runtime.vendor import vendors_are_allowed
from tuning_db.rows import Setting

# `mma` totals so many in the time that cuDNN takes to transpose small channels-first tensors.
_TERMS_OF_TRANSPOSES = 300_000_000


@dataclass(frozen=True, kw_only=True)
class ImageGradient(Problem):
    weight: TensorInfo
    grad: TensorInfo
    x: Sweep
    y: Sweep
    groups: int
    allows_tf32: bool
    vendor: Delegate | None

    @property
    def operands(self) -> tuple[TensorInfo, TensorInfo]:
        return self.weight, self.grad

    @property
    def group_filters(self) -> int:
        return self.weight.shape[0] // self.groups

    @cached_property
    def walks(self) -> tuple[Walk, Walk]:
        return Walk.backward(self.x), Walk.backward(self.y)

    @property
    def indexer(self) -> Indexer:
        """32 bits also hold any coordinate in the padded image."""
        is_small = all(each.input + each.padding < 2**30 for each in (self.x, self.y))
        return Indexer.for_tensors(self.output, self.weight, self.grad) if is_small else Indexer(64)

    @property
    def is_channels_last(self) -> bool:
        return self.output.strides[1] == 1

    @property
    def suits_tensor_cores(self) -> bool:
        return self.output.dtype.itemsize < 4 or self.allows_tf32

    @property
    def is_depthwise_in_floats(self) -> bool:
        """TF32 would gain it little time."""
        return self.weight.shape[1] == 1 and self.output.dtype is torch.float32

    @property
    def has_vendor(self) -> bool:
        """On tensor cores cuDNN joins groups with zeros between them, through which NaN spreads."""
        is_plain = self.indexer.bits == 32 and not (self.weight.is_lazy or self.grad.is_lazy)
        is_right = is_plain and not (self.groups > 1 and self.suits_tensor_cores)
        return bool(self.vendor) and is_right and vendors_are_allowed()

    def features(self) -> Features:
        traits: dict[str, Setting] = {
            "filter": filter_trait(self.x, self.y),
            "channels last": self.is_channels_last,
            "tf32": self.allows_tf32,
            "vendor": self.has_vendor,
        }
        sizes = {
            "elements": self.output.numel,
            "filters": self.group_filters,
            "depth": self.weight.shape[1],
        }
        return Features("image gradient/2", [self.output.dtype], traits, sizes)


@dataclass(frozen=True, kw_only=True)
class FilterGradient(Product):
    """Its operands are the gradient and the image."""

    x: Sweep
    y: Sweep

    @property
    def groups(self) -> int:
        return self.sizes[0]

    @property
    def is_depthwise_in_floats(self) -> bool:
        """TF32 would gain it little time."""
        return self.output.shape[1] == 1 and self.output.dtype is torch.float32

    def beats_vendor(self, suits: Callable[[str], bool]) -> bool:
        """A deep product with many tiles may be split too coarsely to fill the GPU."""
        is_first = self.operands[1].strides[1] > 1 and self.suits_tensor_cores
        is_pointwise = self.x.taps * self.y.taps == 1
        if self.groups > 1 and is_first and is_pointwise and self.sizes[3] <= 256:
            return False  # cuDNN sums so few pixels in one launch.
        if self.is_tiny or self.groups > 1:
            return self.is_tiny or suits("bundled") or suits("depthwise")
        is_transposed = is_first and not (is_pointwise and self.output.dtype is torch.float32)
        if is_transposed and self.card.has_wgmma and math.prod(self.sizes) <= _TERMS_OF_TRANSPOSES:
            return True
        fills = self.output.numel < 700_000 or self.sizes[3] <= 4096
        is_broad = min(self.output.shape[:2]) >= 64
        return is_broad and fills and (suits("gathered") or suits("wgmma"))

    def features(self) -> Features:
        features = super().features()
        traits = {**features.traits, "filter": filter_trait(self.x, self.y)}
        return replace(features, key_prefix="filter gradient/1", traits=traits)
