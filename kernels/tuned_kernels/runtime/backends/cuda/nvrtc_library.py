"""Finding NVRTC, and calling it. CuPy finds it, unless KERNELS_NVRTC names its file."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from tuned_kernels.runtime.errors import CompileError, SetupError

OLDEST = (12, 6)
_BUILTINS_ARE_MISSING = 7  # NVRTC_ERROR_BUILTIN_OPERATION_FAILURE


class Compiled(NamedTuple):
    symbol: bytes
    image: bytes  # A cubin, or for a `compute_` target, PTX and a closing zero.
    log: str


class Library:
    """One build of NVRTC. Several can be loaded at once."""

    def __init__(self, name: str) -> None:
        """`name` is a path, or the name of a library that is loaded. Raises OSError."""
        self._library = ctypes.CDLL(name)
        if not hasattr(self._library, "nvrtcVersion"):
            raise OSError("it is some other library")
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = major.value, minor.value
        self.path = _file_of(self._library.nvrtcVersion)
        # NVRTC opens this by its bare name, and some builds do not look in their own folder.
        builtins = self.path.with_name("libnvrtc-builtins.so.{}.{}".format(*self.version))
        if builtins.exists():
            ctypes.CDLL(str(builtins))

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def architectures(self) -> list[int]:
        """Those that it compiles for, such as 80 for sm_80."""
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        numbers = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", numbers)
        return list(numbers)

    def compile(
        self, source: str, file_name: str, expression: str, target: str, options: Sequence[str]
    ) -> Compiled:
        (symbol,), image, log = self.compile_all(source, file_name, [expression], target, options)
        return Compiled(symbol, image, log)

    def compile_all(
        self,
        source: str,
        file_name: str,
        expressions: Sequence[str],
        target: str,
        options: Sequence[str],
        headers: Mapping[str, str] | None = None,
    ) -> tuple[list[bytes], bytes, str]:
        """As `compile`, with a symbol for each expression. `headers` gives files' texts by name."""
        program, names, headers = c_void_p(), [each.encode() for each in expressions], headers or {}
        words = [each.encode() for each in (f"--gpu-architecture={target}", *options)]
        texts = source.encode(), file_name.encode()
        listed = [
            (c_char_p * len(headers))(*map(str.encode, each)) if headers else None
            for each in (headers.values(), headers)
        ]
        self._call("nvrtcCreateProgram", byref(program), *texts, len(headers), *listed)
        try:
            for name in names:
                self._call("nvrtcAddNameExpression", program, name)
            array = (c_char_p * len(words))(*words)
            status = self._library.nvrtcCompileProgram(program, len(words), array)
            log = self._get("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if status == _BUILTINS_ARE_MISSING:
                raise SetupError(
                    f"{self} at {self.path} needs libnvrtc-builtins beside it, and cannot open "
                    f"that: run {install_command('--force-reinstall')}."
                )
            if status:
                cause = log or self._error(status)
                raise CompileError(f"{expressions[0]} does not compile for {target}:\n{cause}")
            image = self._get("PTX" if target.startswith("compute_") else "CUBIN", program)
            return [self._symbol(program, name) for name in names], image, log
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _symbol(self, program: c_void_p, expression: bytes) -> bytes:
        symbol = c_char_p()
        self._call("nvrtcGetLoweredName", program, expression, byref(symbol))
        return symbol.value or b""

    def _get(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CompileError(f"{function} failed: {self._error(status)}")

    def _error(self, status: int) -> str:
        return self._library.nvrtcGetErrorString(status).decode()


def _file_of(function: object) -> Path:
    found = (c_char_p * 4)()  # A `Dl_info`, which starts with the file's name.
    ctypes.CDLL("libdl.so.2").dladdr(function, found)
    return Path(os.fsdecode(found[0] or b"")).absolute()


@cache
def library() -> Library:
    """The NVRTC that compiles our kernels. Raises `SetupError` if there is none that can."""
    found, named = find(), os.environ.get("KERNELS_NVRTC")
    if found.version < OLDEST:
        advice = "point KERNELS_NVRTC at a newer one" if named else f"run {install_command()}"
        raise SetupError(
            f"{found} was found at {found.path}, and CUDA tensors need "
            f"{OLDEST[0]}.{OLDEST[1]} or later: {advice}."
        )
    return found


def find() -> Library:
    """The NVRTC that is named or installed, however old."""
    named = os.environ.get("KERNELS_NVRTC")
    return _named(named) if named else _found_by_cupy()


def _named(path: str) -> Library:
    try:
        return Library(str(Path(path).expanduser().absolute()))
    except OSError as error:
        raise SetupError(
            f"KERNELS_NVRTC={path} cannot be loaded as NVRTC: {error}. Give the path of a "
            "libnvrtc.so file, or run `unset KERNELS_NVRTC`."
        ) from error


def _found_by_cupy() -> Library:
    try:
        from cupy_backends.cuda.libs import nvrtc

        major, _ = nvrtc.getVersion()  # This loads it, so its bare name then means that file.
        return Library(f"libnvrtc.so.{major}")
    except Exception as error:  # Each release of CuPy fails in its own way.
        raise SetupError(_why_cupy_fails(error)) from error


def _why_cupy_fails(error: Exception) -> str:
    builds, major = cupy_builds(), torch_cuda_major()
    if not builds:
        return (
            f"CUDA tensors need CuPy, which is not installed: install the cu{major} extra of "
            f"tuned-kernels, or run `pip install cupy-cuda{major}x`."
        )
    found = " and ".join(f"{name} {version}" for name, version in builds.items())
    if command := command_to_match_cupy():
        return (
            f"Found {found}, and torch {torch.__version__} needs cupy-cuda{major}x and no other "
            f"build of CuPy: run {command}."
        )
    cause = str(error).strip().partition("\n")[0]
    return (
        f"{found} cannot load NVRTC {major}, which CUDA tensors need ({cause}): run "
        f"{install_command()}."
    )


def torch_cuda_major() -> int:
    """A build of torch without CUDA counts as one for CUDA 12."""
    return int((torch.version.cuda or "12").partition(".")[0])


def cupy_builds() -> dict[str, str]:
    """The version of each distribution that provides CuPy."""
    found = {}
    for name in ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def command_to_match_cupy() -> str | None:
    """If a build for another CUDA than torch's is there. Builds share files, so all must go."""
    builds, wanted = cupy_builds(), f"cupy-cuda{torch_cuda_major()}x"
    if builds.keys() <= {wanted} or builds.keys() == {"cupy"}:
        return None
    return f"`pip uninstall -y {' '.join(builds)} && pip install {wanted}`"


def install_command(option: str = "--upgrade") -> str:
    """What installs the newest NVRTC for torch's CUDA."""
    major = torch_cuda_major()
    wheel = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
    return f"`pip install {option} {wheel}`"
