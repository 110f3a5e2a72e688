"""Running g++ for the emulator: its flags, its preprocessor, its errors and the runtime library."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from tuned_kernels.runtime.backends import cache as disk
from tuned_kernels.runtime.backends.emulator.compiler import (
    command,
    from_cache,
    toolchain,
    workspace,
)
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.errors import CompileError, NotEmulated, SetupError
from tuned_kernels.runtime.sources import digest

HEADERS = Path(__file__).parent / "include"
BUILT = "library.so"
LIBRARY_FLAGS = ("-shared", "-fPIC", "-pipe", "-U_FORTIFY_SOURCE", "-fvisibility=hidden")
_WRAPPED = (
    *("printf", "memcpy", "memset", "__assert_fail"),
    *(name + end for name in ("modf", "frexp", "remquo", "fmax", "fmin") for end in ("", "f")),
)
WRAPPING_FLAGS = tuple(f"-Wl,--wrap={each}" for each in _WRAPPED)
_KERNEL_FLAGS = (
    # -Og inlines, but neither adds an access that the source lacks nor moves one.
    *("-Og", "-g1", "-gdwarf-4", "-fno-plt", "-fno-stack-protector", "-fno-threadsafe-statics"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
    "-fno-reorder-blocks",  # Lanes reconverge by the order of the code.
    *(f"-fno-builtin-{each}" for each in _WRAPPED),
    "-fsanitize=thread,alignment,bounds,object-size,return,unreachable",
    # With -fwrapv, the only signed overflow is a division's, which the CPU traps.
    "-fsanitize=signed-integer-overflow,integer-divide-by-zero,float-cast-overflow,shift-exponent",
    *("--param=tsan-distinguish-volatile=1", "-Werror=frame-larger-than=524288"),
    *("-Wno-narrowing", "-Wno-attributes", "-Wno-unused-result", "-fno-diagnostics-show-caret"),
)

_RUNTIME = Path(__file__).parent / "runtime"
# Fortified longjmp refuses to jump between stacks, and so do shadow stacks.
_RUNTIME_FLAGS = ("-std=c++17", "-O2", "-fno-exceptions", "-fcf-protection=none", "-w")
_OLDEST_GCC = 11
# The prelude has all that a kernel can use of these.
_EMPTY_HEADERS = (
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"),
    *("device_functions.h", "vector_types.h", "vector_functions.h", "math_functions.h"),
    *("device_atomic_functions.h", "sm_61_intrinsics.h"),
)
_LIBCUXX = (
    *("array", "cassert", "cfloat", "climits", "cmath", "cstddef", "cstdint", "limits"),
    *("algorithm", "cstdlib", "functional", "numeric", "tuple", "type_traits", "utility"),
)
# These change only the speed or the messages, or permit less accuracy.
_IGNORED_OPTIONS = re.compile(
    r"--?(use_fast_math|fmad|ftz|prec-|maxrregcount|lineinfo|generate-line-info|[Ggw]$|device-debug"
    r"|disable-warnings|restrict|extra-device-vectorization|default-device|device-as-default|arch"
    r"|gpu-architecture|gencode|dopt|Xptxas|ptxas-options|diag-|device-int128|O\d|expt-|W"
    r"|extended-lambda|rdc|relocatable-device-code)"
)
# A header, or a name of CUDA's, that the compiler did not find.
_LACKING = re.compile(
    r"fatal error: (cu|thrust|nv|sm_|texture|surface|cooperative|ATen/cuda|c10/cuda|THC)"
    r"|'(cu[A-Za-z]{2,}[A-Z]|CUDA|__|tex\d|surf\d|clock)\w*' "
    r"(was not declared|has not been declared|does not name|is not a member)"
    r"|static assertion failed: the emulator"
    r"|is not a member of '(cg|cooperative_groups|\w*::wmma|at::cuda|c10::cuda)"
)


def kernel_flags() -> list[str]:
    """A local that is never set then holds -1.7e38, and not a zero that would hide the fault."""
    flags = list(_KERNEL_FLAGS)
    if _gcc_release() >= 12:
        flags.append("-ftrivial-auto-var-init=pattern")
    return flags


def require_known_options(name: str, options: Sequence[str]) -> None:
    for option in options:
        if not _IGNORED_OPTIONS.match(option):
            raise NotEmulated(f"{name}: the emulator does not know the option {option}")


def architecture_flag(card: Card) -> str:
    return "-D__CUDA_ARCH__={}{}0".format(*card.capability)


def our_includes(code: str) -> str:
    """Those of our headers that the code names, to go before its macros could break them."""
    named = re.findall(r'#\s*include\s*[<"]([\w/]+\.h)[>"]', code)
    return "\n".join(f"#include <{each}>" for each in named if (HEADERS / each).is_file())


def preprocess(name: str, text: str, flags: Sequence[str], headers: Mapping[str, str]) -> str:
    """`headers` are the texts of more files, by name."""
    files = dict.fromkeys(_EMPTY_HEADERS, "") | dict(headers)
    for each in _LIBCUXX:
        files[f"cuda/std/{each}"] = (
            f"#include <{each}>\nnamespace cuda {{ namespace std = ::std; }}"
        )
    arguments = ["-E", "-ftrack-macro-expansion=0", "-fno-working-directory"]
    arguments += ["-isystem", str(HEADERS), "-isystem", "generated", "-iquote", str(Path.cwd())]
    with workspace() as folder:
        for path, content in files.items():
            (folder / "generated" / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / "generated" / path).write_text(content, encoding="utf-8")
        return run(name, [*arguments, *flags, "-x", "c++", "-"], folder, text)


def run(name: str, arguments: Sequence[str], folder: Path, text: str = "") -> str:
    """The compiler's output. Its errors are raised, under the `name` of what it builds."""
    result = subprocess.run(
        [*command(), *arguments],
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        cwd=folder,
        env=os.environ | {"LC_ALL": "C"},  # Its messages are parsed.
    )
    if not result.returncode:
        return result.stdout
    first = next((line for line in result.stderr.splitlines() if "error: " in line), "")
    use = re.search(r"^(\S+): +required from here", result.stderr, re.MULTILINE)
    if use and first.startswith(str(HEADERS)):  # In a template of ours, so name the user's line.
        first = f"{use[1]}: {first[first.index('error: ') :]}"
    if _LACKING.search(first):
        raise NotEmulated(f"{name}: the emulator lacks this part of CUDA: {first}")
    raise CompileError(f"{name} does not compile for the emulator: {first}\n{result.stderr}")


def link(name: str, arguments: Sequence[str], folder: Path, text: str = "") -> bytes:
    """A library that needs the runtime."""
    (folder / runtime_name()).write_bytes(from_cache(disk.read, runtime_name(), build_runtime))
    run(name, [*arguments, runtime_name(), *WRAPPING_FLAGS, "-o", BUILT], folder, text)
    return (folder / BUILT).read_bytes()


@cache
def _gcc_release() -> int:
    version = subprocess.run([*command(), "-dumpversion"], capture_output=True, text=True).stdout
    major = re.match(r"\d+", version)
    if "clang" in toolchain() or not major or int(major[0]) < _OLDEST_GCC:
        raise SetupError(
            f"your own CUDA on CPU tensors needs g++ {_OLDEST_GCC} or later, and the compiler is "
            f"{toolchain() or command()[0]}: install g++ (`apt install g++`) or set CXX."
        )
    return int(major[0])


@cache
def runtime_name() -> str:
    _gcc_release()  # It refuses any other compiler.
    files = [*sorted(_RUNTIME.iterdir()), HEADERS / "emulator/calls.h"]
    texts = (each.read_text(encoding="utf-8") for each in files)
    return f"runtime-{digest(toolchain(), os.uname().machine, *_RUNTIME_FLAGS, *texts)}.so"


def build_runtime() -> None:
    flags = [*LIBRARY_FLAGS, *_RUNTIME_FLAGS, f"-Wl,-soname,{runtime_name()}"]
    with workspace() as folder:
        try:
            run("the runtime", [*flags, str(_RUNTIME / "exports.cpp"), "-o", BUILT], folder)
        except CompileError as error:
            raise SetupError(f"{toolchain()} cannot build the emulator: {error}") from error
        disk.store((folder / BUILT).read_bytes(), runtime_name())
