"""The mix of a sweep: how many calls each family has, and of what kinds."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import torch

from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry
from tuner.sweep import kinds as k
from tuner.sweep.sizes import Sizes

BACKWARD = "backward passes"

FAMILIES: dict[str, tuple[int, Sequence[k.Kind]]] = {
    "elementwise and layout": (
        25,
        (k.unary, k.binary, k.binary, k.gate, k.where, k.cast, k.permute, k.join, k.rearrange),
    ),
    "indexing, reductions, rows, sorting": (
        47,
        (
            *(k.embedding, k.select, k.gather, k.scatter, k.mask, k.reduce, k.reduce, k.pool),
            *(k.softmax, k.softmax, k.norm, k.group_norm, k.loss, k.scan, k.order, k.order),
        ),
    ),
    "products": (
        20,
        (k.linear, k.linear, k.linear, k.square_product, k.attention_product, k.distances),
    ),
    "convolutions": (12, (k.convolution,) * 4 + (k.depthwise, k.audio_convolution)),
    "FFT": (5, (k.transform, k.transform, k.image_transform)),
    "linear algebra": (18, (k.factorisation, k.factorisation, k.solve, k.spectrum)),
    BACKWARD: (
        11,
        (
            *(k.gate, k.embedding, k.softmax, k.norm, k.group_norm, k.loss, k.linear),
            *(k.attention_product, k.distances, k.convolution, k.depthwise),
        ),
    ),
}


class SweptCall(NamedTuple):
    family: str
    kind: k.Kind
    seed: str

    def on(self, device: torch.device) -> k.Drawn:
        return self.kind(Sizes(self.seed, device))

    def entry(self) -> Entry:
        """The forward call, with no memory."""
        op, call = self.on(torch.device("meta"))
        return entry_for(op, OPERATIONS[op], call.args, call.kwargs)


def draw(seed: int) -> list[SweptCall]:
    """A family's kinds take turns, in an order that the seed decides."""
    calls = []
    for family, (count, kinds) in FAMILIES.items():
        shuffled = random.Random(f"{seed} {family}").sample(kinds, len(kinds))
        for number, kind in enumerate(islice(cycle(shuffled), count)):
            calls.append(SweptCall(family, kind, f"{seed} {family} {number}"))
    return calls
