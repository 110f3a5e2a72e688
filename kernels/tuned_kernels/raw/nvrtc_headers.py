"""The headers that ordinary CUDA includes. NVRTC has none, and there may be no CUDA toolkit."""

from __future__ import annotations

import importlib.util
import re
from functools import cache
from pathlib import Path

# NVRTC declares what these would, printf, assert and the math functions among it.
_BUILT_IN = (
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"),
    *("assert.h", "cassert", "stdio.h", "cstdio", "string.h", "cstring"),
    *("stdbool.h", "initializer_list", "new"),
    # These are for host code, so they can only be unused.
    *("iostream", "string", "vector", "chrono", "ctime", "time.h", "random", "memory"),
    *("stdexcept", "sstream", "fstream", "iomanip"),
)
# libcu++ has these, in the namespace cuda::std.
_IN_LIBCUXX = (
    *("array", "cfloat", "climits", "cmath", "cstddef", "cstdint", "limits", "tuple"),
    *("algorithm", "cstdlib", "functional", "numeric", "type_traits", "utility"),
)
_C_NAMES = {"float.h": "cfloat", "limits.h": "climits", "math.h": "cmath", "stddef.h": "cstddef"}
_C_NAMES |= {"stdint.h": "cstdint", "stdlib.h": "cstdlib"}
_C_NAMES |= {"inttypes.h": "cstdint", "cinttypes": "cstdint"}
_FORWARDING = """#if __has_include(<cuda/std/{0}>)
#include <cuda/std/{0}>
namespace cuda::std {{}}
namespace std {{ using namespace cuda::std; }}
#endif"""
_INTEGERS = {"uint": "unsigned", "ushort": "unsigned short", "ulong": "unsigned long"}
for _bits, _type in (
    (8, "char"),
    (16, "short"),
    (32, "int"),
    (64, "long long"),
    ("ptr", "long long"),
):
    _INTEGERS |= {f"int{_bits}_t": f"signed {_type}", f"uint{_bits}_t": f"unsigned {_type}"}
_DEFINED = re.compile(r"\b(?:char|short|int|long|unsigned|using|define)\s+(\w+)")
_CONSTANTS = {
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "HUGE_VALF": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VAL": "double(HUGE_VALF)",
    "M_1_PI": "0.3183098861837907",
    "M_PI_4": "0.7853981633974483",
    "M_LN10": "2.302585092994046",
    "M_LOG10E": "0.4342944819032518",
    "M_E": "2.718281828459045",
    "M_LN2": "0.6931471805599453",
    "M_LOG2E": "1.4426950408889634",
    "M_PI": "3.141592653589793",
    "M_PI_2": "1.5707963267948966",
    "M_2_PI": "0.6366197723675814",
    "M_2_SQRTPI": "1.1283791670955126",
    "M_SQRT2": "1.4142135623730951",
    "M_SQRT1_2": "0.7071067811865476",
}


@cache
def standard_headers() -> dict[str, str]:
    """The text of each, by its name."""
    texts = dict.fromkeys(_BUILT_IN, "")
    texts |= {name: f"#include <{same}>" for name, same in _C_NAMES.items()}
    for name in _IN_LIBCUXX:
        texts[name] = _FORWARDING.format(name)
    return texts


def preamble(code: str) -> str:
    """What nvcc has with no #include, and NVRTC lacks. Source for NVRTC may define the types."""
    lines = [f"#define {name} {value}" for name, value in _CONSTANTS.items()]
    lacking = (_INTEGERS.keys() & re.findall(r"\w+", code)) - set(_DEFINED.findall(code))
    if lacking and not _INTEGERS.keys() & _DEFINED.findall(code):
        lines.append("#include <cstdint>")  # Any later header must agree on these types.
        lacking = {name for name in lacking if not name.endswith("_t")}
    lines += [f"typedef {_INTEGERS[name]} {name};" for name in sorted(lacking)]
    if re.search(r"(?<!:)\bstd::", code):
        lines += ["#include <cmath>", "#include <type_traits>", "#include <utility>"]
    if re.search(r"\bU?(INT|L?LONG|SHRT|CHAR)_M(IN|AX)\b", code):
        lines.append("#include <climits>")
    return "\n".join(lines)


@cache
def folders() -> list[Path]:
    """CUDA's runtime headers, then CuPy's copy of libcu++ and CUB, then Triton's copy of the
    compiler's headers. `mma.h` needs those, and only the compiler's own package has them too."""
    from cuda import pathfinder  # type: ignore[import-untyped]

    runtime = pathfinder.find_nvidia_header_directory("cudart")
    cccl = (f"_core/include/cupy/_cccl/{each}" for each in ("libcudacxx", "cub", "thrust"))
    found = [Path(runtime)] if runtime else []
    found += _within("cupy", *cccl, "_core/include") + _within("triton", "backends/nvidia/include")
    return [each for each in found if each.is_dir()]


def versions() -> str:
    """Changes when a package that holds headers is installed again."""
    return " ".join(str(each.stat().st_mtime_ns) for each in folders())


def _within(package: str, *paths: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(spec.origin).parent / each for each in paths] if spec and spec.origin else []
