"""`fftshift` and `ifftshift`, which are rolls by half of each size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tuned_kernels.layout.assembly import AssemblyProblem
from tuned_kernels.layout.reordering import Roll
from tuned_kernels.runtime.operands import Destination, Operand, require_tensor, wrap_dim
from tuned_kernels.runtime.parsing import integers
from tuned_kernels.runtime.public import Namespace

operation = Namespace("fft").operation


class _Shift(Roll):
    def __init__(self, name: str, direction: int) -> None:
        super().__init__(name, operands=("input",), options=("dim",))
        self._direction = direction

    def __call__(self, input: Tensor, dim: int | Sequence[int] | None) -> Tensor:
        return self.run((input,), (dim if dim is None else integers(self.name, "dim", dim),))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (dims,) = require_tensor(self.name, *operands), options
        dims = range(len(input.shape)) if dims is None else dims
        if not dims:
            raise RuntimeError(
                f"{self.name}: dim names no dimension of input of shape {list(input.shape)}"
            )
        sizes = [(input.shape or (1,))[wrap_dim(self.name, dim, input)] for dim in dims]
        return super().prepare(operands, ([self._direction * (n // 2) for n in sizes], dims), to)


_fftshift, _ifftshift = _Shift("fft.fftshift", 1), _Shift("fft.ifftshift", -1)


@operation(gradient="fourier.FFTSHIFT")
def fftshift(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """A spectrum with frequency zero moved to the middle of `dim`, as `torch.fft.fftshift`."""
    return _fftshift(input, dim)


@operation(gradient="fourier.IFFTSHIFT")
def ifftshift(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """The inverse of `fftshift`, from which it differs at odd sizes, as `torch.fft.ifftshift`."""
    return _ifftshift(input, dim)
