"""The C++ types in which reductions and scans of floats stay in range. See `scaled.cuh`."""

from __future__ import annotations

import torch

from tuned_kernels.runtime import dtypes

# The exponents of so many floats cannot overflow 32 bits.
_FEW_FACTORS = 2**21


def float_types(dtype: torch.dtype) -> tuple[str, str]:
    """The C++ type in which floats of `dtype` are computed, and that of its parts."""
    wide = dtypes.accumulator(dtype)
    return dtypes.stored_ctype(wide), dtypes.stored_ctype(wide.to_real())


def can_leave_range(dtype: torch.dtype) -> bool:
    """Whether sums and squares can. In float32, those of float16 and float8 cannot."""
    return dtype not in (torch.float16, *dtypes.FLOAT8)


def scaled_product(dtype: torch.dtype, factors: int) -> tuple[str, int]:
    """The C++ type that holds the product of so many `factors` of `dtype`, and its bytes."""
    wide = dtypes.accumulator(dtype)
    exponent_bytes = 4 if wide.itemsize == 4 and factors <= _FEW_FACTORS else 8
    ctype = f"Scaled<{dtypes.stored_ctype(wide)}, i{8 * exponent_bytes}>"
    return ctype, 2 * max(wide.itemsize, exponent_bytes)
