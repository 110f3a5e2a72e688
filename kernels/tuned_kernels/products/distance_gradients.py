"""The gradient of the usual distances, for one of their two sets of points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.products.axes import Axes, Loop, Matrices
from tuned_kernels.products.problem import Product
from tuned_kernels.products.template import arithmetic, check_dtypes, refusal
from tuned_kernels.products.tiling import SPLITS, Tiled, Tiling
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, Indexer
from tuned_kernels.runtime.layout import dense_strides, power_of_two
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    common_device,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.parsing import real
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features

_THREADS, _ROWS, _PAIRS, _RUN = 128, 64, 16, 4  # As in `distance_gradients.cu`.


@dataclass(frozen=True, kw_only=True)
class _Derivatives(Product):
    """Its operands are the gradient and the other points."""

    own: TensorInfo
    distances: TensorInfo | None
    derivative: str

    @property
    def _is_turned(self) -> bool:
        return False

    @property
    def indexer(self) -> Indexer:
        more = Indexer.for_tensors(*filter(None, (self.own, self.distances)))
        return Indexer(max(super().indexer.bits, more.bits))

    def features(self) -> Features:
        return Features(
            "distance gradient/1",
            [self.output.dtype],
            {"derivative": self.derivative, "turned": not self.sides[0].is_by_column},
            dict(zip(Axes._fields, self.sizes, strict=True)),
        )


class _InTiles(Tiled):
    """So many `lanes` share a point, with four of its coordinates each."""

    name = "tiles"
    source = Path(__file__).with_name("distance_gradients.cu")
    space = {"lanes": (2, 4, 8), "splits": SPLITS}
    blocks_per_core = 6
    least_split_depth = 2 * _PAIRS

    def tiling(self, problem: Product, config: Config) -> Tiling:
        return Tiling(problem, _ROWS, _RUN * config["lanes"], _PAIRS, config["splits"])

    def fits(self, problem: Product, config: Config) -> bool:
        return bool(config["lanes"] <= max(power_of_two(problem.sizes[2]) // _RUN, 2))

    def default(self, problem: Product) -> Config:
        return self.configs(problem)[-1]

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        assert isinstance(problem, _Derivatives)
        tiling, indexer, (grad, other) = (
            self.tiling(problem, config),
            problem.indexer,
            problem.sides,
        )
        (batch, m, n, k), distances = problem.axes, problem.distances
        typed = [
            problem.sizes_argument,
            grad.elements(indexer),
            Matrices.of(distances, "d", (batch, m, k)).elements(indexer) if distances else ABSENT,
            Matrices.of(problem.own, "own", (batch, m, n)).elements(indexer),
            other.elements(indexer),
            problem.sink(tiling.splits),
        ]
        settings = f"Derivative::{problem.derivative}", config["lanes"], grad.is_by_column
        value = dtypes.stored_ctype(problem.ring.value)
        kernel = Kernel(self.source, instantiate("total_derivatives", value, *settings, *typed))
        tiles = indexer.shape([tiling.splits, tiling.across, tiling.down, problem.sizes[0]])
        arguments = [*typed, tiles, indexer.offset(tiling.split_depth)]
        return [Launch(kernel, tiling.count, _THREADS, arguments), *problem.merging(tiling.splits)]


class _Backward(Op[Product]):
    optional = ("distances",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, (p,), distances = self.name, options, optional_tensor(self.name, operands[3])
        grad, own, other = (require_tensor(name, each) for each in operands[:3])
        check_dtypes(name, (torch.float32, torch.float64), grad, own, other, distances)
        device = common_device(name, filter(None, (grad, own, other, distances)))
        if p not in (1, 2):
            raise ValueError(f"{name}: p is {p}, and must be 1 or 2")
        if min(len(each.shape) for each in (grad, own, other)) < 2:
            raise refusal(name, "each operand needs two dimensions", grad, own, other)
        (*batch, m, k), n = grad.shape, own.shape[-1]
        if (own.shape, other.shape) != ((*batch, m, n), (*batch, k, n)):
            raise refusal(name, "grad needs an element for each pair of points", grad, own, other)
        if distances and distances.shape != grad.shape:
            raise refusal(name, "the shapes must be the same", grad, distances)
        out = to.describe(own.shape, dense_strides(own.shape), own.dtype, device)
        roles = {"a": grad, "d": distances or grad, "own": own, "out": out, "b": other}

        def loop(size: int, **dims: int) -> Loop:
            return Loop(size, {role: roles[role].strides[dim] for role, dim in dims.items()})

        axes = Axes(
            tuple(loop(size, **dict.fromkeys(roles, dim)) for dim, size in enumerate(batch))[::-1],
            (loop(m, a=-2, d=-2, own=-2, out=-2),),
            (loop(n, own=-1, out=-1, b=-1),),
            (loop(k, a=-1, d=-1, b=-2),),
        )
        return _Derivatives(
            output=out,
            axes=axes,
            operands=(grad, other),
            own=own,
            distances=distances if p == 2 else None,
            derivative="sign" if p == 1 else "direction" if distances else "difference",
            **arithmetic(own.dtype),
        )


_backward = _Backward(
    "cdist_backward",
    operands=("grad", "x1", "x2", "distances"),
    options=("p",),
    variants=(_InTiles(),),
)


@operation(is_internal=True)
def cdist_backward(
    grad: Tensor, x1: Tensor, x2: Tensor, distances: Tensor | None = None, p: float = 2.0
) -> Tensor:
    """The gradient of `cdist(x1, x2, p)` for `x1`, where `p` is 1 or 2.

    At 2 it needs the `distances`. Without them, it is the gradient of half their squares.
    """
    return _backward.run((grad, x1, x2, distances), (real(_backward.name, "p", p),))
