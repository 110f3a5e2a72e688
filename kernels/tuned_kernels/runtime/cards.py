"""What a GPU offers a launch. Variants decide from this, and never from a launch that failed."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields, replace
from typing import Any

from tuned_kernels.runtime.errors import SetupError
from tuned_kernels.runtime.layout import round_up
from tuned_kernels.runtime.sources import Launch

# What a kernel may declare `__shared__`. The compiler enforces it, on every card.
MAX_STATIC_SHARED_BYTES = 48 << 10
# What the driver keeps of a multiprocessor's shared memory for each resident block.
RESERVED_SHARED_BYTES = 1 << 10

_HOPPER = 9, 0
# These have clusters, TMA and dependent launch. Any other architecture gets the forms of sm_80:
# sm_110, whose few multiprocessors may not hold a cluster of 8, and those that are yet to come.
_WITH_CLUSTERS = (_HOPPER, (10, 0), (10, 3), (12, 0), (12, 1))
_PORTABLE_CLUSTER = 8
_FEWEST_FOR_CLUSTERS = 16  # Multiprocessors. A part of a GPU that has fewer gets no clusters.
_MEASURED_L2_BYTES = 50 << 20


@dataclass(frozen=True)
class Card:
    """Every field but the name is a limit, or a feature that a lesser card lacks.

    All have the warp-wide `mma` instructions of sm_80, dense and 2:4 sparse.
    """

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int  # For one block, static and dynamic together.
    multiprocessor_shared_bytes: int
    multiprocessor_threads: int
    max_cluster: int
    has_wgmma: bool
    has_tma: bool
    has_dependent_launch: bool
    registers: int = 1 << 16  # In a multiprocessor, and for a block. Launch bounds keep to it.
    max_threads: int = 1024
    max_blocks: int = 2**31 - 1

    @classmethod
    def of(
        cls,
        name: str,
        capability: tuple[int, int],
        multiprocessors: int,
        l2_bytes: int,
        shared_bytes: int,
        multiprocessor_threads: int,
    ) -> Card:
        """A card with the features of its architecture."""
        is_recent = capability in _WITH_CLUSTERS
        has_clusters = is_recent and multiprocessors >= _FEWEST_FOR_CLUSTERS
        return cls(
            name=name,
            capability=capability,
            multiprocessors=multiprocessors,
            l2_bytes=l2_bytes,
            shared_bytes=shared_bytes,
            multiprocessor_shared_bytes=shared_bytes + RESERVED_SHARED_BYTES,
            multiprocessor_threads=multiprocessor_threads,
            max_cluster=_PORTABLE_CLUSTER if has_clusters else 1,
            has_wgmma=capability == _HOPPER and has_clusters,
            has_tma=is_recent,
            has_dependent_launch=is_recent,
        )

    @classmethod
    def of_device(cls, properties: Any) -> Card:
        """From what `torch.cuda.get_device_properties` returns."""
        return cls.of(
            properties.name,
            (properties.major, properties.minor),
            properties.multi_processor_count,
            properties.L2_cache_size,
            properties.shared_memory_per_block_optin,
            properties.max_threads_per_multi_processor,
        )

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    def narrowed_to(self, other: Card) -> Card:
        """This card with all its multiprocessors, but with nothing else that `other` lacks."""
        limits = {each.name for each in fields(self)} - {"name", "multiprocessors"}
        least = {name: min(getattr(self, name), getattr(other, name)) for name in limits}
        return replace(self, name=f"{self.name} as {other.name}", **least)

    @property
    def wave_threads(self) -> int:
        """How many threads can run at once."""
        return self.multiprocessors * self.multiprocessor_threads

    def resident_blocks(self, shared_bytes: int) -> int:
        """How many blocks with so much shared memory a multiprocessor has room for."""
        return self.multiprocessor_shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)

    def cached_bytes(self, on_an_h100: int) -> int:
        """How much can be expected to stay in L2, given what was measured to stay in an H100's.

        A larger cache is not counted on, as nothing was measured to gain from one.
        """
        return on_an_h100 * min(self.l2_bytes, _MEASURED_L2_BYTES) // _MEASURED_L2_BYTES

    def has_room(self, dynamic_bytes: int, static_bytes: int = 0) -> bool:
        """Whether a block can have so much shared memory."""
        return _total(dynamic_bytes, static_bytes) <= self.shared_bytes

    def excess(self, launch: Launch) -> str | None:
        """What a launch needs that this card lacks, if anything."""
        shared_bytes = _total(launch.shared_bytes, launch.static_bytes)
        for needed, most, what in (
            (launch.threads, self.max_threads, "threads in a block"),
            (shared_bytes, self.shared_bytes, "bytes of shared memory for a block"),
            (launch.cluster, self.max_cluster, "blocks in a cluster"),
            (launch.blocks, self.max_blocks, "blocks in a grid"),
        ):
            if needed > most:
                return f"{launch.kernel.name} needs {needed:,} {what}, and {self.name} has {most:,}"
        return None


def _total(dynamic_bytes: int, static_bytes: int) -> int:
    """The dynamic part follows the static one, and is aligned."""
    return round_up(static_bytes, 16) + dynamic_bytes


# docs/reference/limits.md names the sources of these figures.
CARDS = {
    name: Card.of(name, capability, multiprocessors, l2_mib << 20, shared_kib << 10, threads)
    for name, capability, multiprocessors, l2_mib, shared_kib, threads in (
        ("a100", (8, 0), 108, 40, 163, 2048),
        ("rtx3090", (8, 6), 82, 6, 99, 1536),
        ("l4", (8, 9), 58, 48, 99, 1536),
        ("rtx4090", (8, 9), 128, 72, 99, 1536),
        ("h100", (9, 0), 132, 50, 227, 2048),
        ("b200", (10, 0), 148, 126, 227, 2048),
        ("rtx5090", (12, 0), 170, 96, 99, 1536),
    )
}


def card_named(name: str, given_as: str) -> Card:
    """`given_as` is the option or variable that an error blames."""
    if name.lower() not in CARDS:
        raise SetupError(f"{given_as} must be one of {', '.join(CARDS)}, not {name!r}")
    return CARDS[name.lower()]


def requested_card() -> Card | None:
    """The card that `KERNELS_CARD` names, if it is set."""
    name = os.environ.get("KERNELS_CARD")
    return card_named(name, "KERNELS_CARD") if name else None
