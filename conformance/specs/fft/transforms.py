"""Specs for Fourier transforms, and for the shifts of their spectra."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import scipy.fft
import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, StrictGradient, built_in
from conformance.specs.common import HUGE_ROWS, bad_dim, some_values
from conformance.values import Fill

_RULE = "(4 + 2·log2 n)·eps·(the transform's largest result + the norm of its scaled input)"
_REALS = (torch.float32, torch.float64)
_NORMS = (None, None, "backward", "ortho", "forward")
# Each butterfly, a prime that has none, and both sides of what one block holds of each precision.
_LENGTHS = (12, 1, 2, 11, 13, 14, 30, 97, 243, 360, 1001, 1024, 1031)
_LONG_LENGTHS = (6720, 6912, 7001, 13_500, 13_824, 27_000, 27_648)


def _tone(fill: Fill) -> Tensor:
    """All but one frequency of each row must cancel, which takes every root to be right."""
    frequencies = fill.integers(0, fill.width, per_row=True).long()
    angles = (fill.columns() * frequencies % max(fill.width, 1)).double() * 2 * math.pi
    wave = torch.polar(torch.full_like(angles, 9.0), angles / max(fill.width, 1))
    return wave if fill.dtype.is_complex else wave.real


def nearly_overflowing(fill: Fill) -> Tensor:
    """Their mean fits single precision with room to spare, and their sum may not."""
    return (4 + fill.gaussian()) * 1e36 if fill.is_inexact else values.normal(fill)


_VALUES = (
    *(values.normal, values.normal, _tone, values.spike, values.ones, values.off_centre),
    *(values.large, values.some_nan),
)


@dataclass(frozen=True)
class _Transform:
    """One of `torch.fft`'s, with its arguments for one dimension or for several."""

    name: str

    @property
    def is_multiple(self) -> bool:
        return self.name.endswith("2")

    @property
    def has_real_signal(self) -> bool:
        return "rfft" in self.name

    @property
    def by_torch(self) -> Callable[..., Tensor]:
        return getattr(torch.fft, self.name)

    def dims(self, input: Tensor, dim: Any = None, **others: Any) -> list[int]:
        if not self.is_multiple:
            return [(-1 if dim is None else dim) % input.ndim]
        return [each % input.ndim for each in dim or (-2, -1)]

    def lengths(self, input: Tensor, **options: Any) -> dict[int, int]:
        dims = self.dims(input, **options)
        natural = [input.shape[dim] for dim in dims]
        if self.name.startswith("irfft"):
            natural[-1] = 2 * (natural[-1] - 1)
        asked = options.get("s") or [options.get("n") or -1] * len(dims)
        return {d: own if n == -1 else n for d, own, n in zip(dims, natural, asked, strict=True)}

    def reference(self, input: Tensor, **options: Any) -> Tensor:
        """PyTorch's strides differ between back ends, so these are the documented ones."""
        dims = self.dims(input, **options)
        batch = [dim for dim in range(input.ndim) if dim not in dims]
        signals = input.resolve_conj().resolve_neg().contiguous()
        if is_empty := any(input.shape[dim] == 0 for dim in batch):
            signals = input.new_zeros([n if d in dims else 1 for d, n in enumerate(input.shape)])
        result = self._values(signals, **options)
        shape = [n if d in dims else input.shape[d] for d, n in enumerate(result.shape)]

        halved = dims[-1:] if self.has_real_signal else []
        groups, strides = (batch, sorted(set(dims) - set(halved)), halved), input.stride()
        order = [dim for group in groups for dim in sorted(group, key=lambda d: -strides[d])]
        arranged = torch.empty_permuted(shape, order, dtype=result.dtype, device=input.device)
        return arranged if is_empty else arranged.copy_(result)

    def _values(self, input: Tensor, norm: str | None = None, **options: Any) -> Tensor:
        """SciPy's where they can be had: MKL, behind PyTorch, is far off at some lengths."""
        lengths, kind = self.lengths(input, **options), self.name.removesuffix("2")
        *others, last = dims = list(lengths)
        sizes = list(lengths.values())
        if not input.is_cuda:
            dtype = torch.result_type(input, 1.0 if kind == "irfft" else 1j)
            found = getattr(scipy.fft, f"{kind}n")(input.numpy(), sizes, dims, norm)
            return torch.from_numpy(found).to(dtype.to_real() if kind == "irfft" else dtype)
        if kind != "irfft":
            return getattr(torch.fft, f"{kind}n")(input, sizes, dims, norm)
        # cuFFT must not be given the imaginary parts that no real signal has.
        half = torch.fft.ifftn(input, sizes[:-1], others, norm) if others else input + 0j
        n = sizes[-1]
        half.imag.movedim(last, 0)[:: n if n % 2 else n // 2] = 0
        return torch.fft.irfft(half, n, last, norm)

    def allowance(self, answer: Answer, input: Tensor, **options: Any) -> Tensor:
        lengths = self.lengths(input, **options)
        dims, points = list(lengths), math.prod(lengths.values())
        for dim, length in lengths.items():
            used = length // 2 + 1 if self.name.startswith("irfft") and dim == dims[-1] else length
            input = input.narrow(dim, 0, min(input.shape[dim], used))
        norm = options.get("norm") or "backward"
        is_divided = (norm == "backward") == self.name.startswith("i")
        scale = points ** -(0.5 if norm == "ortho" else is_divided)
        size = (input.abs().double() * scale).square().sum(dims, keepdim=True).sqrt()
        size = size + answer.exact.abs().amax(dims, keepdim=True)
        # Which results an infinity or a NaN spares depends on which products are left out.
        allowed = (4 + 2 * math.log2(points)) * answer.accumulator.eps * size
        return allowed.nan_to_num(torch.inf, torch.inf)

    def cases(self, draw: Draw) -> Arguments:
        shape, dim = shapes.shape_and_dim(draw, _RANKS[self.is_multiple])
        dims = [dim]
        if self.is_multiple:
            free = [each for each in range(len(shape)) if each != dim % len(shape)][::-1]
            dims = [*free[: draw.choice("other dims", (1, 1, 1, 0, 2))], dim]
            dims = dims[::-1] if draw.flag("reversed dims", one_in=3) else dims
        lengths = [-1] * len(dims)
        if draw.flag("resized", one_in=3):
            beside = math.prod(shapes.resized(shape, dim, 1))
            options = _LONG_LENGTHS if beside <= 8 and draw.flag("long") else _LENGTHS
            most = max(shapes.MOST_ELEMENTS // max(beside, 1), 1)
            lengths[dims.index(dim)] = draw.size("length", options, most=most)
        for number, each in enumerate(dims):
            if lengths[number] == -1 and (shape[each] < 2 or each != dim):
                change = draw.choice("other lengths", (0, 1, -1) if shape[each] > 1 else (1,))
                lengths[number] = shape[each] + change if change else -1

        keywords: dict[str, Any] = {}
        if set(lengths) != {-1}:
            keywords |= {"s": tuple(lengths)} if self.is_multiple else {"n": lengths[0]}
        if [each % len(shape) - len(shape) for each in dims] != [-2, -1][not self.is_multiple :]:
            keywords["dim"] = tuple(dims) if self.is_multiple else dim
        if norm := draw.choice("norm", _NORMS):
            keywords["norm"] = norm
        is_mean = (norm or "backward") == ("backward" if self.name.startswith("i") else "forward")
        kind = some_values(draw, _VALUES, [nearly_overflowing] * 3 if is_mean else ())
        return call(draw.tensor("input", shape, values=kind, along=dim, lead=True), **keywords)

    def huge(self, draw: Draw) -> Arguments:
        dtype = torch.complex64 if self.name.startswith("irfft") else torch.float32
        width = 2049 if dtype.is_complex else 4096
        input = draw.tensor("input", (HUGE_ROWS, width), dtype, layout="contiguous")
        return Arguments((input,), split=(input,))

    def errors(self) -> dict[str, Invalid]:
        def invalid(
            raises: type[Exception],
            names: str,
            shape: Sequence[int] = (3, 4),
            dtype: torch.dtype | None = None,
            **options: Any,
        ) -> Invalid:
            return Invalid(
                lambda draw: call(draw.tensor("input", shape, dtype, lead=True), **options),
                raises,
                names=names,
            )

        errors = {
            "0-d": invalid(IndexError, "input", ()),
            "no points": invalid(RuntimeError, "input", (3, 0)),
            "bfloat16": invalid(NotImplementedError, "input", dtype=torch.bfloat16),
            "norm": invalid(RuntimeError, "norm", norm="unitary"),
        }
        if self.name.startswith("rfft"):
            errors["complex"] = invalid(RuntimeError, "input", dtype=torch.complex64)
        if not self.is_multiple:
            return errors | {"dim": bad_dim(None), "n": invalid(RuntimeError, "n", n=0)}
        return errors | {
            "dim": invalid(IndexError, "dim", dim=(0, 2)),
            "repeated dim": invalid(RuntimeError, "dim", dim=(1, -1)),
            "s": invalid(RuntimeError, "s", s=(2, 0)),
            "short s": invalid(RuntimeError, "s", s=(2,)),
        }


_RANKS = {False: (2, 2, 2, 1, 3, 3, 4, 6), True: (2, 2, 3, 3, 4, 6)}


for _name in ("fft", "ifft", "rfft", "irfft", "fft2", "ifft2", "rfft2", "irfft2"):
    _each = _Transform(_name)
    _complex = () if _name.startswith("rfft") else (torch.complex64, torch.complex128)
    built_in(
        f"fft.{_name}",
        reference=_each.reference,
        baseline=_each.by_torch,
        cases=_each.cases,
        dtypes=(*_complex, *_REALS, *[torch.int32] * (_name in ("fft", "irfft2"))),
        judge=within(_each.allowance, _RULE),
        out=True,
        light=True,
        errors=_each.errors(),
        strict_gradient=StrictGradient([values.spike], _each.by_torch),
        huge={"rows": _each.huge} if _name in ("fft", "irfft") else {},
    )


def _shift_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw, _RANKS[False])
    input = draw.tensor("input", shape, lead=True)
    dims = draw.choice("dims", {"all": None, "one": dim, "two": (0, dim)})
    return call(input) if dims is None else call(input, dims)


for _name in ("fftshift", "ifftshift"):
    _shift = getattr(torch.fft, _name)
    built_in(
        f"fft.{_name}",
        reference=lambda input, dim=None, shift=_shift: shift(input.contiguous(), dim),
        baseline=_shift,
        cases=_shift_cases,
        dtypes=(torch.float32, torch.bfloat16, torch.uint8, torch.complex64, torch.complex128),
        light=True,
        errors={
            "dim": bad_dim(),
            "0-d": Invalid(
                lambda draw: call(draw.tensor("input", ())), RuntimeError, names="input"
            ),
        },
    )
