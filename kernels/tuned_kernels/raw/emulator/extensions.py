"""A torch extension on the emulator: building its two files, and serving its launches."""

from __future__ import annotations

import ctypes
import importlib.util
import json
import re
import sysconfig
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_long, c_uint, c_ulong, c_void_p
from functools import cache, wraps
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from tuned_kernels.raw.emulator import launching, toolchain
from tuned_kernels.raw.emulator.faults import Built
from tuned_kernels.raw.emulator.host_rewriting import RewrittenExtension
from tuned_kernels.raw.launch import checked_launch
from tuned_kernels.raw.source import Source
from tuned_kernels.runtime import log
from tuned_kernels.runtime.backends import cache as disk
from tuned_kernels.runtime.backends.emulator.compiler import workspace
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.errors import CompileError, SetupError
from tuned_kernels.runtime.sources import digest

_TORCH = Path(torch.__file__).parent
_FLAGS = (*toolchain.LIBRARY_FLAGS, "-std=c++20", "-fpermissive", "-Wno-deprecated-declarations")
_LINKER_FLAGS = (
    f"-L{_TORCH / 'lib'}",
    "-lc10",
    "-ltorch_cpu",
    "-ltorch_python",
    "-Wl,--wrap=malloc",
)
# `host.h` has what an extension can use of these.
_HOST_HEADERS = (
    *("ATen/cuda/CUDAContext.h", "ATen/cuda/Exceptions.h", "c10/cuda/CUDAException.h"),
    *("c10/cuda/CUDAGuard.h", "c10/cuda/CUDAStream.h"),
)
# All of torch/extension.h takes three times as long to compile as tensors and bindings do.
_NEEDS_ALL_OF_TORCH = re.compile(
    r"\b(nn|autograd|fft|special|linalg|nested|jit)\s*::|torch::(cuda|save|load|manual_seed)"
)
# Under nvcc, all of torch/extension.h brings these with it, and sources rely on that.
_COMING_WITH_TORCH = ("iostream", "cfloat", "cinttypes", "queue", "span", "stack")
_NEEDS_BINDINGS = re.compile(r"PYBIND11_MODULE|\bpy(bind11)?::")
_TORCH_INCLUDE = re.compile(r'#\s*include\s*[<"]((?:ATen|c10|torch)/(?!cuda/)[\w/]+\.h)[>"]')


class Extension(NamedTuple):
    """Each file is a `Source` named after it. `bindings` follow the host's file."""

    name: str
    host: Source
    device: Source
    bindings: str


class _KnownMemory(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("address", c_void_p), ("size", c_ulong), ("item", c_ulong))


class _HostLaunch(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("kernel", c_void_p), ("parameters", c_void_p)),
        *(("blocks", c_uint * 3), ("threads", c_uint * 3), ("shared_bytes", c_long)),
        *(("memory", POINTER(_KnownMemory)), ("memory_count", c_ulong)),
    )


_Launcher = ctypes.CFUNCTYPE(ctypes.c_bool, POINTER(_HostLaunch))


class _Host(ctypes.Structure):
    _fields_ = (("launch", _Launcher), ("end_call", ctypes.PYFUNCTYPE(None)))


class _Server:
    """Runs the launches of one library. An exception cannot cross C++, so it waits here."""

    def __init__(self, built: Built, card: Card) -> None:
        self._built, self._card = built, card
        self._error: BaseException | None = None
        self._host = _Host.in_dll(built.library, "emulator_host")
        self._host.launch = self._callback = _Launcher(self._try_launch)

    def serving(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with launching.lock:
                try:
                    return function(*args, **kwargs)
                finally:
                    self._host.end_call()
                    error, self._error = self._error, None
                    if error:
                        raise error from None

        return call

    def _try_launch(self, pointer: Any) -> bool:
        try:
            self._launch(pointer.contents)
        except BaseException as error:
            self._error = error
        return self._error is None

    def _launch(self, asked: _HostLaunch) -> None:
        name, sizes = asked.name.decode(), (tuple(asked.blocks), tuple(asked.threads))
        if not all(asked.blocks):
            return
        launch = checked_launch(name, self._card, *sizes, asked.shared_bytes, is_cooperative=False)
        with launching.launching(name, self._built, self._card) as opened:
            for each in asked.memory[: asked.memory_count]:
                if each.address:
                    opened.add_buffer(each.name.decode(), each.address, each.size, each.item)
            opened.run(asked.kernel, asked.parameters, launch)


def load(extension: Extension) -> ModuleType:
    return _load(extension, launching.emulated_card())


@cache
def _load(extension: Extension, card: Card) -> ModuleType:
    # Python keeps one module of a name, and a user may edit the source and load it again.
    unique = f"{extension.name}_{digest(repr(extension), card.name)[:12]}"
    try:
        built = _build(extension, unique, card)
    except SetupError as error:
        if match := re.search(r"undefined symbol: (\w+)", str(error)):
            raise CompileError(
                f"{extension.name} declares a function that it does not define: {match[1]}"
            ) from None
        raise
    loader = ExtensionFileLoader(unique, built.library._name)
    spec = importlib.util.spec_from_loader(unique, loader)
    assert spec is not None
    with launching.lock:
        loader.exec_module(module := importlib.util.module_from_spec(spec))
    server = _Server(built, card)
    for name, value in list(vars(module).items()):
        if isinstance(value, BuiltinFunctionType):
            setattr(module, name, server.serving(value))
    module.emulator_server = server  # type: ignore[attr-defined]
    return module


def _build(extension: Extension, unique: str, card: Card) -> Built:
    name, runtime = extension.name, toolchain.runtime_name()
    toolchain.require_known_options(name, extension.device.other_options)
    common = [*_FLAGS, *_torch_flags(), f"-DTORCH_EXTENSION_NAME={unique}"]
    flags = {"main.cpp": common, "cuda.cu": [*common, *toolchain.kernel_flags()]}
    sources = {"main.cpp": extension.host, "cuda.cu": extension.device}
    endings = {"main.cpp": extension.bindings, "cuda.cu": ""}

    def rewritten(file: str) -> RewrittenExtension:
        text = _text(file, sources[file], endings[file], card)
        _, *options = sources[file].compiler_options()  # torch's headers set the standard.
        headers = dict.fromkeys(_HOST_HEADERS, "")
        if not _NEEDS_ALL_OF_TORCH.search(sources[file].code):
            headers["torch/extension.h"] = headers["torch/torch.h"] = ""
        return RewrittenExtension(toolchain.preprocess(name, text, flags[file] + options, headers))

    with ThreadPoolExecutor() as pool:
        files = dict(zip(sources, pool.map(rewritten, sources), strict=True))
    inputs = [runtime, *flags["cuda.cu"], *_LINKER_FLAGS, *(each.text for each in files.values())]
    stored = f"{name}-{digest(*inputs)}.so"

    def make() -> None:
        log.compiles.debug("%s with g++ for the emulator", name)
        with workspace() as folder, ThreadPoolExecutor() as pool:

            def compiled(file: str) -> str:
                arguments = [*flags[file], "-c", "-x", "c++-cpp-output", "-", "-o", f"{file}.o"]
                toolchain.run(name, arguments, folder, files[file].text)
                return f"{file}.o"

            # The linker keeps the first copy of an inline function, and a kernel needs the checked.
            objects = pool.map(compiled, ("cuda.cu", "main.cpp"))
            disk.store(toolchain.link(name, ["-shared", *objects, *_LINKER_FLAGS], folder), stored)

    return Built(
        *launching.load(stored, make), files["cuda.cu"], {"cuda.cu": extension.device.code}
    )


def _text(file: str, source: Source, ending: str, card: Card) -> str:
    """torch's headers come first, so that they take this for host code."""
    included = ["torch/types.h", "torch/utils.h", "ATen/Dispatch.h", "ATen/AccumulateType.h"]
    if ending or _NEEDS_BINDINGS.search(source.code):
        included += ["torch/csrc/Exceptions.h", "torch/csrc/utils/pybind.h"]
    included += ["torch/extension.h", *_TORCH_INCLUDE.findall(source.code), *_COMING_WITH_TORCH]
    lines = [f"#include <{each}>" for each in included]
    if file.endswith(".cu"):
        lines.append("#define __CUDA_ARCH__ {}{}0".format(*card.capability))
    lines += ["#include <emulator/prelude.h>", "#include <emulator/host.h>"]
    lines += [toolchain.our_includes(source.code), source.users_text(file)]
    return "\n".join([*lines, '#line 1 "functions"', ending])


def _torch_flags() -> list[str]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise SetupError(
            f"load_inline needs Python's headers, and {python} has none: install them "
            "(`apt install python3-dev`)."
        )
    folders: Sequence[Path] = _TORCH / "include", _TORCH / "include/torch/csrc/api/include", python
    return [f"-isystem{each}" for each in folders] + ["-DTORCH_API_INCLUDE_EXTENSION_H"]


def bindings_of(functions: dict[str, str]) -> str:
    """A module of the functions, given their docstrings."""
    docs = {name: json.dumps(doc, ensure_ascii=False) for name, doc in functions.items()}
    lines = (f'm.def("{x}", torch::wrap_pybind_function({x}), {doc});' for x, doc in docs.items())
    return "\n".join(["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"])
