"""The headers that ordinary CUDA includes. NVRTC has none, and there may be no CUDA toolkit."""

from __future__ import annotations

import importlib.util
import re
from functools import cache
from pathlib import Path

# NVRTC declares what these would, printf, assert and the math functions among it.
_BUILT_IN = (
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"),
    *("assert.h", "cassert", "stdio.h", "cstdio", "string.h", "cstring", "iostream"),
)
# libcu++ has these, in the namespace cuda::std.
_IN_LIBCUXX = (
    *("array", "cfloat", "climits", "cmath", "cstddef", "cstdint", "limits", "tuple"),
    *("algorithm", "cstdlib", "type_traits", "utility"),
)
_C_NAMES = {"float.h": "cfloat", "limits.h": "climits", "math.h": "cmath", "stddef.h": "cstddef"}
_C_NAMES |= {"stdint.h": "cstdint", "stdlib.h": "cstdlib"}
_FORWARDING = """#if __has_include(<cuda/std/{0}>)
#include <cuda/std/{0}>
namespace cuda::std {{}}
namespace std {{ using namespace cuda::std; }}
#endif"""
_DEFINITION = re.compile(r"\bu?int(\d+|ptr)_t\s*[;=]")
_CONSTANTS = {
    "INFINITY": "__builtin_huge_valf()",
    "NAN": '__builtin_nanf("")',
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
    if re.search(r"\bu?int(\d+|ptr)_t\b", code) and not _DEFINITION.search(code):
        lines.append("#include <cstdint>")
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
