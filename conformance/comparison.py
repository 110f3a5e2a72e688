"""Comparing a result with the expected one, and saying exactly how it differs."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.runtime import sparsity

# Large results are compared a piece at a time, to bound the temporaries.
_PIECE = 1 << 25
# As floats, the first reads as NaN and the second as a huge finite number.
POISONS = (0xFF, 0x7B)
UNWRITTEN = " (the poison: it was never written)"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Wrong(Exception):
    """A fault in the kernel under test. Shrinking keeps to faults of the same `kind`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message


def widened(tensor: Tensor) -> Tensor:
    """A float or complex tensor in double precision. Any other is exact as it is."""
    if sparsity.is_sparse(tensor):
        return sparsity.with_values(tensor, widened)
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def compare(
    got: Tensor,
    expected: Tensor,
    allowed: Tensor | None = None,
    *,
    name: str = "result",
    rule: str = "exact",
) -> None:
    """Raises `Wrong` unless each element is within `allowed` of the expected one.

    With no allowance the bits must match, though one NaN is as good as another. An infinite
    allowance leaves an element open. `rule` says where the allowance comes from.
    """
    got, expected = resolved(got).to(expected.device), resolved(expected)
    tensors = [got, expected, *([] if allowed is None else [allowed.expand(got.shape)])]
    pieces = zip(*(tensor.reshape(-1).split(_PIECE) for tensor in tensors), strict=True)
    test = _identical if allowed is None else _close
    good = torch.cat([test(*piece) for piece in pieces]).reshape(got.shape)
    if good.all():
        return
    first = first_false(good)
    bound = rule if allowed is None else f"{tensors[2][first].item():.3g} ({rule})"
    unwritten = UNWRITTEN if _is_poison(got[first]) else ""
    raise Wrong(
        "values",
        f"{_share(good)} of the {name} are wrong\n"
        f"first, at {list(first)}: got {_show(got[first])}{unwritten}, "
        f"expected {_show(expected[first])}, bound {bound}",
    )


def require(holds: Tensor, got: Tensor, claim: str, *, name: str = "result") -> None:
    """Raises `Wrong` unless `claim` holds for each element of `got`."""
    if not holds.all():
        first = first_false(holds)
        raise Wrong(
            "values",
            f"{_share(holds)} of the {name} are wrong\n"
            f"first, at {list(first)}: got {_show(got[first])}, expected {claim}",
        )


def first_false(mask: Tensor) -> tuple[int, ...]:
    flat, place = int(mask.reshape(-1).to(torch.uint8).argmin()), []
    for size in reversed(mask.shape):
        flat, position = divmod(flat, size)
        place.append(position)
    return tuple(reversed(place))


def _identical(got: Tensor, expected: Tensor) -> Tensor:
    if got.is_complex():
        return _identical(got.real, expected.real) & _identical(got.imag, expected.imag)
    same = bits(got) == bits(expected)
    if got.is_floating_point() and not same.all():
        same |= got.float().isnan() & expected.float().isnan()
    return same


def _close(got: Tensor, exact: Tensor, allowed: Tensor) -> Tensor:
    if got.is_complex():
        # Which part of a complex product overflows first depends on the formula.
        parts = _close(got.real, exact.real, allowed) & _close(got.imag, exact.imag, allowed)
        return parts | ~exact.isfinite() & ~got.isfinite()
    largest, got = torch.finfo(got.dtype).max, got.double()
    overflows = got.isinf() & (exact * got.sign() + allowed > largest)
    near = ((got - exact).abs() <= allowed) | overflows
    return torch.where(exact.isfinite(), near, equal_or_nan(got, exact)) | allowed.isinf()


def _is_poison(element: Tensor) -> bool:
    """In a byte or an integer, poison is too like an ordinary value to tell. So is the NaN one."""
    if element.dtype.itemsize == 1 or not (element.is_floating_point() or element.is_complex()):
        return False
    raw = element.reshape(1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return bool((raw == POISONS[1]).all())


def _share(good: Tensor) -> str:
    total = good.numel()
    bad = total - int(good.count_nonzero())
    return f"{bad:,} of {total:,} elements ({100 * bad / total:.3g}%)"


def _show(element: Tensor) -> str:
    if element.dtype is torch.bool and (byte := int(bits(element))) > 1:
        return f"the byte {byte:#x}"
    value = element.item()
    digits = 17 if element.dtype.itemsize >= 8 else 9
    return f"{value:.{digits}g}" if isinstance(value, float | complex) else str(value)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers. A complex tensor gains a last dimension of two."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.dtype.itemsize])


def resolved(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg()


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bits(resolved(first)), bits(resolved(second)))


def equal_or_nan(first: Tensor, second: Tensor) -> Tensor:
    """Where the two are equal, or both are NaN."""
    return (first == second) | first.isnan() & second.isnan()


def finite_or_zero(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)
