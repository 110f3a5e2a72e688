"""Groups of dtypes, and the C++ type of each (see `include/numbers.cuh`)."""

from functools import reduce

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)
REALS = (*FLOATS, *INTEGERS)
INEXACT = (*FLOATS, *COMPLEX)
ORDERED = (*REALS, torch.bool)
NUMBERS = (*REALS, torch.bool, *COMPLEX)
NUMBERS_BUT_BOOL = (*REALS, *COMPLEX)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
STORED_FLOATS = (*FLOATS, *FLOAT8)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
READABLE = (*NUMBERS, *FLOAT8, *WIDE_UNSIGNED)  # With those that are only stored and converted.
INDICES = (torch.int64, torch.int32, torch.int16, torch.uint32, torch.uint8)

_CTYPES = {
    torch.bool: "Bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "Float8E4M3",
    torch.float8_e5m2: "Float8E5M2",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex32: "Complex<Half>",
    torch.complex64: "Complex<float>",
    torch.complex128: "Complex<double>",
}

_NICKNAMES = {
    "bf16": "bfloat16",
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse(text: str) -> torch.dtype | None:
    """The dtype that people mean by "float16", "torch.half" or "fp16", or None."""
    text = text.strip().lower().removeprefix("torch.")
    found = vars(torch).get(_NICKNAMES.get(text, text))
    return found if isinstance(found, torch.dtype) else None


def names(dtypes: tuple[torch.dtype, ...]) -> str:
    return ", ".join(map(name, dtypes))


def is_convertible(dtype: torch.dtype) -> bool:
    """Whether kernels know this dtype's values. Any other is only moved, as bytes."""
    return dtype in _CTYPES


def with_float8(group: tuple[torch.dtype, ...]) -> tuple[torch.dtype, ...]:
    """For a kernel whose loads and stores go through `convert`, which is all that float8 needs."""
    return (*group, *FLOAT8)


def promoted(*dtypes: torch.dtype) -> torch.dtype:
    """`torch.promote_types`, which has no rule for float8. Here that is the narrowest float."""
    narrow = set(dtypes).intersection(FLOAT8)
    others = [each for each in dtypes if each not in narrow]
    if not narrow or any(each.is_floating_point or each.is_complex for each in others):
        return reduce(torch.promote_types, others)
    return narrow.pop() if len(narrow) == 1 else torch.bfloat16


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values are combined: never narrower than a register."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def stored_ctype(dtype: torch.dtype) -> str:
    return _CTYPES.get(dtype) or f"Word<{dtype.itemsize}>"


def computed_ctype(dtype: torch.dtype) -> str:
    """The type in which arithmetic on `dtype` is done."""
    if dtype is torch.bool:
        return "bool"
    return "float" if dtype.is_floating_point and dtype.itemsize < 4 else _CTYPES[dtype]
