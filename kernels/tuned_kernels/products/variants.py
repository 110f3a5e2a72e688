"""The variants that need no tiles, and the order of preference among all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuned_kernels.products.few_rows import FewRows
from tuned_kernels.products.hopper_variant import ByWgmma, Gathered
from tuned_kernels.products.padding import Padded
from tuned_kernels.products.problem import DIRECT, Product
from tuned_kernels.products.tiled_variants import ByDmma, ByMma, InRegisters
from tuned_kernels.reduce.team import Team
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.sources import WARP, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Delegate, Variant
from tuned_kernels.runtime.vendor import Vendor


class WithVector(Variant[Product]):
    """Up to `threads` share a result. The depth is split to reach `per_core` blocks on each."""

    name = "gemv"
    source = Path(__file__).with_name("gemv.cu")
    other_sources = (DIRECT,)
    space = {"threads": (32, 128, 256, 512), "unroll": (2, 4, 8), "per_core": (1, 2, 4)}

    def takes(self, problem: Product) -> bool:
        return problem.sizes[1] == 1 and not problem.condensed

    def suits(self, problem: Product) -> bool:
        return problem.sizes[3] >= 16

    def default(self, problem: Product) -> Config:
        batch, _, n, _ = problem.sizes
        is_many = problem.sides[1].is_by_column and batch * n >= 16 * problem.multiprocessors
        return {"threads": 128 if is_many else 512, "unroll": 4, "per_core": 2}

    def scratch(self, problem: Product, config: Config) -> Sequence[int]:
        return problem.partial_bytes(self._team(problem, config).blocks)

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        team, (width, run) = self._team(problem, config), self._access(problem)
        (batch, _, n, _), typed = problem.sizes, problem.arguments(team.blocks)
        expression = instantiate("product_with_vector", width, run, config["unroll"], *typed)
        arguments = [*typed, problem.indexer.shape([n // width, batch])]
        kernel, state_bytes = (
            problem.kernel(self.source, expression),
            width * problem.ring.state_bytes,
        )
        first = team.launch(kernel, batch * n // width, state_bytes, arguments)
        return [first, *problem.merging(team.blocks)]

    @staticmethod
    def _access(problem: Product) -> tuple[int, int]:
        """The columns and the depths in one read of `b`."""
        a, b = problem.sides
        if b.is_by_column:
            return 1, b.pack if a.alignment(by_column=True) == b.pack else 1
        return min(b.pack, 32 // problem.ring.state_bytes), 1

    def _team(self, problem: Product, config: Config) -> Team:
        (batch, _, n, k), (width, run) = problem.sizes, self._access(problem)
        lanes, spread = max(k // (run * config["unroll"]), 1), 1
        if not problem.sides[1].is_by_column:
            spread = min(power_of_two(n // width), 8 if width > 1 and lanes > 1 else WARP)
        team = Team(min(lanes, config["threads"] // spread), spread)
        blocks = config["per_core"] * problem.multiprocessors // team.grid(batch * n // width)
        return replace(team, blocks=max(min(blocks, lanes // (2 * team.lanes)), 1))


class ByVendor(Vendor[Product]):
    def __init__(self, rivals: Sequence[Variant[Any]]) -> None:
        self._rivals = {each.name: each for each in rivals}

    @property
    def sources(self) -> tuple[Path | str, ...]:  # type: ignore[override]
        """Those of its rivals. A stored win says nothing about kernels that it never raced."""
        return tuple(each.source for each in self._rivals.values())

    def takes(self, problem: Product) -> bool:
        return problem.has_vendor

    def suits(self, problem: Product) -> bool:
        def suits(name: str) -> bool:
            rival = self._rivals.get(name)
            if rival is None or not rival.runs_on(problem.backend):
                return False
            return rival.takes(problem) and rival.suits(problem)

        return not problem.beats_vendor(suits)

    def delegate(self, problem: Product) -> Delegate | None:
        return problem.vendor


class Direct(Variant[Product]):
    name = "direct"
    source = DIRECT
    space = {"threads": (128, 256), "unroll": (2, 4, 8)}

    def default(self, problem: Product) -> Config:
        return {"threads": 256, "unroll": 4}

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        (batch, m, n, _), typed = problem.sizes, problem.arguments()
        run = math.gcd(problem.sides[1].alignment(by_column=False), 4)
        kernel = problem.kernel(
            self.source, instantiate("product_directly", run, config["unroll"], *typed)
        )
        arguments = [*typed, problem.indexer.shape([n // run, m, batch])]
        threads = config["threads"]
        return [Launch(kernel, ceil_div(batch * m * n // run, threads), threads, arguments)]


def with_vendor(
    variants: Sequence[Variant[Any]], vendor: type[ByVendor] = ByVendor
) -> tuple[Variant[Any], ...]:
    """The portable variant stays the last."""
    return *variants[:-1], vendor(variants), variants[-1]


GEMV, WGMMA, MMA, REGISTERS = WithVector(), ByWgmma(), ByMma(), InRegisters()
PADDED, DIRECTLY, FEW_ROWS, GATHERED = Padded(), Direct(), FewRows(), Gathered()
GENERAL_VARIANTS = (PADDED, MMA, REGISTERS, DIRECTLY)
MATMUL_VARIANTS = with_vendor((FEW_ROWS, GEMV, WGMMA, PADDED, MMA, ByDmma(), REGISTERS, DIRECTLY))
VENDOR = MATMUL_VARIANTS[-2]
ARITHMETIC_VARIANTS = tuple(each for each in MATMUL_VARIANTS if not isinstance(each, ByDmma))


def built_from(name: str, *variants: Variant[Product]) -> list[Variant[Product]]:
    """The same variants, from a file that includes their kernels and adds rings of its own.

    An edit to such a ring then retires no tuned row of a matrix product.
    """
    file = Path(__file__).with_name(name)

    class Rebuilt:
        source, other_sources = file, ()

        def launches(self, problem: Product, config: Config) -> list[Launch]:
            every: Sequence[Launch] = super().launches(problem, config)  # type: ignore[misc]
            return [each._replace(kernel=each.kernel._replace(source=file)) for each in every]

    return [type(type(each).__name__, (Rebuilt, type(each)), {})() for each in variants]
