"""A product in canonical form, and the kernel arguments that all its variants share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from tuned_kernels.products.axes import Axes, Border, Matrices, count, merged
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, compound, f64, pointer, u32
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.operands import WIDEST_ACCESS, Operand, ScalarInfo, TensorInfo
from tuned_kernels.runtime.promotion import scalar_argument
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate, source_hash
from tuned_kernels.runtime.variant import Delegate, Features, Problem
from tuned_kernels.runtime.vendor import vendors_are_allowed
from tuning_db.rows import Setting

DIRECT = Path(__file__).with_name("direct.cu")
EXTRAS = ("alpha", "scale", "beta", "bias", "residual")
_GUARDED_BYTES = Path(__file__).with_name("guarded_bytes.cuh").read_text(encoding="utf-8")
_TANH_GELU = Path(__file__).with_name("tanh_gelu.cuh").read_text(encoding="utf-8")
_TINY_TERMS = 1 << 20
_MERGED_AT_ONCE, _MOST_SHARES = 16, 16  # As in `merge_splits`.


class Ring(NamedTuple):
    """A type of `rings.cuh`, less its last parameter: the `value` that it computes in."""

    template: str
    value: torch.dtype
    parameter: float = 0.0
    values_in_state: int = 1
    takes_powers: bool = False

    @property
    def state_bytes(self) -> int:
        return self.values_in_state * self.value.itemsize

    @property
    def argument(self) -> Argument:
        ctype = self.template.format(dtypes.stored_ctype(self.value))
        return compound(ctype, f64(self.parameter))


ARITHMETIC = "Semiring<Sum, Product, {}>"


@dataclass(frozen=True, kw_only=True)
class Product(Problem):
    """`operands` are those of the roles "a" and "b", and `extras` those of `Epilogue`.

    A `border` belongs to the role "b". A `condensed` result is the part above the diagonal.
    """

    axes: Axes
    operands: tuple[TensorInfo, TensorInfo]
    ring: Ring
    extras: Mapping[str, Operand] = field(default_factory=dict)
    activation: str = "none"
    border: Border | None = None
    condensed: bool = False
    allows_tf32: bool = False
    vendor: Delegate | None = None
    vendor_has_tf32: bool = False  # It may have in complex64, where our kernels have not.

    @cached_property
    def _is_turned(self) -> bool:
        """Kernels write along n, and take a lone vector as a row. Else they compute b × a."""
        m, n = self.axes.m, self.axes.n
        if self.condensed or 1 in (count(m), count(n)):
            return count(m) > 1 and count(n) == 1
        return merged(m, "out")[0].strides < merged(n, "out")[0].strides

    @cached_property
    def _turned(self) -> Axes:
        axes = self.axes
        return axes._replace(m=axes.n, n=axes.m) if self._is_turned else axes

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Those of batch, m, n and k."""
        return tuple(map(count, self._turned))

    @cached_property
    def sides(self) -> tuple[Matrices, Matrices]:
        """The kernels' `a` and `b`."""
        (batch, m, n, k), (first, second) = self.axes, self.operands
        a = Matrices.of(first, "a", (batch, m, k))
        b = Matrices.of(second, "b", (batch, n, k), self.border)
        return (b, a) if self._is_turned else (a, b)

    @cached_property
    def roles(self) -> dict[str, Matrices]:
        """The `sides` by their roles."""
        return dict(zip("ba" if self._is_turned else "ab", self.sides, strict=True))

    @cached_property
    def out(self) -> Matrices:
        return Matrices.of(self.output, "out", self._turned[:3])

    def along(self, role: str) -> Matrices:
        """One of the `extras` that is a tensor, as it lies over the result."""
        extra = self.extras[role]
        assert isinstance(extra, TensorInfo)
        return Matrices.of(extra, role, self._turned[:3])

    @property
    def out_pack(self) -> int:
        widest = min(WIDEST_ACCESS // self.output.dtype.itemsize, 4)
        return 1 if self.condensed else math.gcd(self.out.alignment(by_column=True), widest)

    @property
    def is_arithmetic(self) -> bool:
        return self.ring.template == ARITHMETIC

    @property
    def suits_tensor_cores(self) -> bool:
        dtype = self.operands[0].dtype
        is_narrow = dtype.is_floating_point and dtype.itemsize < 4
        return self.is_arithmetic and (is_narrow or self.allows_tf32)

    @property
    def suits_wgmma(self) -> bool:
        """It adds float8 products in 14 bits, which only `scaled_mm` allows."""
        return self.suits_tensor_cores and self.output.dtype not in dtypes.FLOAT8

    @cached_property
    def indexer(self) -> Indexer:
        """32 bits also hold any result's number, and any coordinate in a padded image."""
        batch, m, n, k = self.sizes
        reach = sum((*self.border.padding, *self.border.size)) if self.border else 0
        extras = (each for each in self.extras.values() if isinstance(each, TensorInfo))
        is_small = batch * m * n < 2**31 and max(m, n, k, reach) < 2**30
        return (
            Indexer.for_tensors(self.output, *self.operands, *extras) if is_small else Indexer(64)
        )

    @property
    def _own_sink(self) -> str:
        """C++ for a sink that is not in `sinks.cuh`. Its digest is part of the key."""
        return _TANH_GELU if self.activation == "gelu_tanh" else ""

    def features(self) -> Features:
        a, b = (f"{'k' if each.is_by_column else 'rows'} by {each.pack}" for each in self.sides)
        traits: dict[str, Setting] = {
            "ring": self.ring.template.format("T"),
            "a": a,
            "b": b,
            "out": 0 if self.condensed else self.out_pack,
            "epilogue": " ".join([*self.extras, self.activation]),
            "tf32": self.allows_tf32,
            "vendor": self.has_vendor,
        }
        if self._own_sink:
            traits["sink"] = source_hash(self._own_sink)[:8]
        kinds = [*(each.dtype for each in self.operands), self.output.dtype]
        sizes = dict(zip(Axes._fields, self.sizes, strict=True))
        return Features("product/1", kinds, traits, sizes)

    @property
    def has_vendor(self) -> bool:
        """cuBLAS fails on vast strides, and PyTorch would copy a lazy view. It gives no float8."""
        is_plain = self.indexer.bits == 32 and not any(each.is_lazy for each in self.operands)
        is_inexact = self.output.dtype in dtypes.INEXACT
        is_right = is_plain and is_inexact and not self._vendor_rounds_twice
        return bool(self.vendor) and is_right and vendors_are_allowed()

    @property
    def _vendor_rounds_twice(self) -> bool:
        """cuBLAS's kernels for halves add a bias to the rounded product, except its newest."""
        is_half = self.operands[0].dtype.itemsize == self.output.dtype.itemsize == 2
        return is_half and "bias" in self.extras and (1 in self.sizes[1:] or not self.is_aligned)

    @property
    def is_aligned(self) -> bool:
        """Whether the lines of the operands and of the result are whole, aligned words."""
        return all(each.pack > 1 for each in (*self.sides, self.out))

    @property
    def is_tiny(self) -> bool:
        """Any kernel then takes about as long as its launch, and ours cost the host less."""
        _, m, _, k = self.sizes
        # A tile waits for one slice of the depth after another, and those of halves are deeper.
        most_depth = 512 if m == 1 else 256 if self.operands[0].dtype.itemsize <= 2 else 64
        return math.prod(self.sizes) <= _TINY_TERMS and k <= most_depth

    @property
    def is_worth_gathering(self) -> bool:
        """Whether no other variant is known to be faster than `gathered`."""
        return self.sizes[0] == 1

    def beats_vendor(self, suits: Callable[[str], bool]) -> bool:
        """Whether our default is known to be as fast, from sweeps on Hopper.

        `suits` says whether the variant of some name would be chosen. cuBLAS has only old kernels
        for halves in unaligned rows, and its float32 tiles are mostly empty in a batch of small
        matrices.
        """
        (batch, m, n, k), (a, b) = self.sizes, self.sides
        if self.is_tiny or not self.card.has_wgmma:
            return self.is_tiny
        if a.tensor.dtype.itemsize == 1:
            return min(m, n, k) >= 512 and suits("wgmma")
        is_layer = batch == 1 and a.is_by_column and b.is_by_column
        # To add a bias, cuBLAS chooses among fewer kernels, which split a long depth poorly.
        has_bias = is_layer and "bias" in self.extras
        if a.tensor.dtype.itemsize == 2:
            is_short = m <= 64 and n * k <= 1 << 24
            is_deep = has_bias and 64 < m <= 1024 and n <= 1024 and k >= 12288
            is_ours = is_layer and (m == 1 or ((is_short or is_deep) and suits("wgmma")))
            if is_ours or suits("few_rows"):
                return True
            a_run, b_run, out_run = (x.alignment(x.is_by_column) for x in (a, b, self.out))
            if m == 1 or (batch == 1 and k <= 32 and out_run < 8):
                return False  # The second is bound by its narrow stores.
            return min(a_run, b_run, out_run) < (8 if suits("wgmma") or suits("padded") else 2)
        if self.ring.value is torch.complex64:
            is_broad = min(m, n, k) >= 256 and k <= 4 * min(m, n)
            return is_broad and not self.vendor_has_tf32 and suits("dmma")
        if self.ring.value is not torch.float32:
            return False
        if has_bias and not self.allows_tf32:
            is_narrow = 12 <= m <= 384 and n <= 1280 and k >= 1536
            return m == 1 or is_narrow or (32 <= m <= 64 and k >= 512)
        return batch > 1 and max(m, n, k) <= 64

    @property
    def sizes_argument(self) -> Argument:
        return compound(f"Sizes<u{self.indexer.bits}>", *map(self.indexer.offset, self.sizes))

    def kernel(self, source: Path, expression: str, preamble: str = "") -> Kernel:
        """With the C++ that only some products need."""
        if self.output.dtype in dtypes.FLOAT8:
            preamble += _GUARDED_BYTES
        return Kernel(source, expression, preamble + self._own_sink)

    def arguments(self, splits: int = 1) -> list[Argument]:
        """What most kernels begin with: the sizes, `a`, `b`, the ring and the sink."""
        sides = (each.operand(self.indexer) for each in self.sides)
        return [self.sizes_argument, *sides, self.ring.argument, self.sink(splits)]

    def sink(self, splits: int = 1) -> Argument:
        ring = self.ring.argument
        if splits > 1:
            pack = math.gcd(self.sizes[2], WIDEST_ACCESS // self.ring.state_bytes)
            ctype = instantiate("Partials", pack, f"{ring.ctype}::State")
            return compound(ctype, pointer("void", self.scratch_slot(0)))
        if self.condensed:
            members = [ring, self.indexer.tensor(self.output, self.output.strides)]
            return compound(instantiate("Condensed", *members), *members)
        members = [ring, self.out.elements(self.indexer), *map(self._extra, EXTRAS)]
        activation = "Activation::" + ("none" if self._own_sink else self.activation)
        ctype = instantiate("Epilogue", self.out_pack, activation, *members)
        if self._own_sink:
            ctype = instantiate("WithTanhGelu", self.out_pack, ctype)
        return compound(ctype, *members)

    def partial_bytes(self, splits: int) -> list[int]:
        return [splits * math.prod(self.sizes[:3]) * self.ring.state_bytes] if splits > 1 else []

    def merging(self, splits: int) -> list[Launch]:
        """The launch that follows a kernel which has split the depth."""
        if splits == 1:
            return []
        typed = [self.sizes_argument, self.ring.argument, self.sink()]
        (batch, m, n, _), widest = self.sizes, WIDEST_ACCESS // self.ring.state_bytes
        run = 1 if n % widest else widest
        runs = self.indexer.shape([n // run, m, batch])
        share = max(ceil_div(splits, _MOST_SHARES), _MERGED_AT_ONCE)
        shares = ceil_div(splits, share)
        lanes = 4 * WARP if shares == 1 else WARP
        arguments = [*typed, runs, pointer("void", self.scratch_slot(0))]
        arguments += map(u32, (splits, share, lanes))
        kernel = self.kernel(DIRECT, instantiate("merge_splits", run, *typed))
        blocks, threads = ceil_div(batch * m * n // run, lanes), lanes * shares
        shared_bytes = threads * WIDEST_ACCESS if shares > 1 else 0
        return [Launch(kernel, blocks, threads, arguments, shared_bytes, is_dependent=True)]

    def _extra(self, role: str) -> Argument:
        extra = self.extras.get(role)
        if extra is None:
            return ABSENT
        if isinstance(extra, ScalarInfo):
            number = scalar_argument(extra, self.ring.value)
            return compound(instantiate("Number", number), number)
        return self.along(role).broadcast(self.indexer, self.out_pack)
