"""Drawing the sizes, dtypes and layouts that real programs use."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tuner.benchmarks import Tensors

T = TypeVar("T")

# Of public language and vision models: hidden sizes, the MLPs' inner sizes, and vocabularies.
_WIDTHS = (384, 512, 768, 896, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 8192)
_INNER_WIDTHS = (1536, 3072, 3420, 4864, 5632, 8960, 11008, 13824, 14336, 18944)
_VOCABULARIES = (1000, 30_522, 32_000, 50_257, 128_256, 151_936)
# Attention's heads and windows, a vision transformer's tokens, and a router's experts.
_SHORT_WIDTHS = (8, 49, 64, 77, 96, 128, 197, 257)
# The channels and the side of a stage of an image model.
_STAGES = ((64, 56), (96, 56), (128, 28), (192, 28), (256, 14), (320, 32), (384, 14), (512, 7))
_FLOATS = {torch.bfloat16: 5, torch.float16: 2, torch.float32: 4}
_LEAST_ELEMENTS, _MOST_ELEMENTS = 1 << 12, 1 << 26


class Sizes(Tensors):
    """One call's choices, and its tensors. The same seed gives the same call on any device."""

    def __init__(self, seed: str, device: torch.device) -> None:
        super().__init__(device)
        self._random = random.Random(seed)
        (self.dtype,) = self._random.choices(list(_FLOATS), list(_FLOATS.values()))
        self.elements = self.between(_LEAST_ELEMENTS, _MOST_ELEMENTS)

    def one_of(self, *options: T) -> T:
        return self._random.choice(options)

    def chance(self, share: float) -> bool:
        return self._random.random() < share

    def between(self, least: int, most: int) -> int:
        """Uniform in the logarithm, so that small sizes are as common as large ones."""
        return round(math.exp(self._random.uniform(math.log(least), math.log(most))))

    def near(self, size: int) -> int:
        """Mostly the size itself, and otherwise a neighbour that fills no tile."""
        if self.chance(0.7):
            return size
        return max(size + self.one_of(-1, 1, 8 * self._random.randint(1, 1 + size // 64)), 1)

    def round_between(self, least: int, most: int) -> int:
        """Near a power of two, or near half as much again."""
        power = 1 << self.between(least, most).bit_length() - 1
        return self.near(min(self.one_of(power, power + power // 2), most))

    def width(self) -> int:
        return self.near(self.one_of(*_WIDTHS))

    def inner_width(self) -> int:
        return self.near(self.one_of(*_INNER_WIDTHS))

    def vocabulary(self) -> int:
        return self.one_of(*_VOCABULARIES)

    def rows_of(self, width: int) -> int:
        """So many that they hold about this call's `elements`."""
        rows = max(self.elements // width, 1)
        return self.near(1 << rows.bit_length() - 1)

    def shape(self) -> tuple[int, int]:
        """Rows of any usual length."""
        short = self.one_of(*_SHORT_WIDTHS)
        width = self.one_of(
            short, self.width(), self.width(), self.inner_width(), self.vocabulary()
        )
        return self.rows_of(width), width

    def dense(self, *shape: int) -> Tensor:
        return self.randn(*shape, dtype=self.dtype)

    def matrix(self, shape: Sequence[int] | None = None) -> Tensor:
        """Mostly contiguous. Otherwise transposed, or half of a wider one, as `chunk` gives."""
        rows, width = shape or self.shape()
        if self.chance(0.7):
            return self.dense(rows, width)
        if self.chance(0.5):
            return self.dense(width, rows).T
        return self.dense(rows, 2 * width)[:, width:]

    def images(self) -> Tensor:
        channels, side = self.one_of(*_STAGES)
        side = side if self.chance(0.8) else side + 1
        batch = min(self.rows_of(channels * side * side), 128)
        if self.chance(0.5):
            return self.dense(batch, channels, side, side)
        return self.dense(batch, side, side, channels).permute(0, 3, 1, 2)
