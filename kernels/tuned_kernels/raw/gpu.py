"""Compiling a user's kernel with NVRTC, and launching it on a GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.raw import nvrtc_headers
from tuned_kernels.raw.launch import Launch
from tuned_kernels.raw.observing import Launched, report_launch
from tuned_kernels.raw.signature import parameters_of
from tuned_kernels.raw.source import Source
from tuned_kernels.runtime import log
from tuned_kernels.runtime.backends import cache as disk
from tuned_kernels.runtime.backends.cuda import nvrtc, nvrtc_library
from tuned_kernels.runtime.backends.cuda.backend import CudaBackend
from tuned_kernels.runtime.sources import digest

_OPTIONS = ("--device-as-default-execution-space", "--generate-line-info")
# The device decides the architecture, a kernel is linked with nothing, and the rest are nvcc's.
_LEFT_OUT = re.compile(
    r"--?(arch|gpu-architecture|gencode|rdc|relocatable-device-code|O\d|g$|W|expt-|extended-lambda)"
)
# NVRTC refuses these annotations, and all its lambdas are device code without them.
_ANNOTATED_LAMBDA = re.compile(r"(?<!\])\](?: *__(?:host|device)__)+")
_QUOTED_INCLUDE = re.compile(r"#\s*include\s*[^<\s]")


class Binary(NamedTuple):
    symbol: bytes
    codes: list[int]
    image: bytes


class GpuKernel:
    def __init__(self, source: Source, backend: CudaBackend) -> None:
        binary, self._name = build(source, backend.target), source.name
        self.parameters, self.card = parameters_of(source, binary.codes), backend.card
        self._backend = backend
        self._function = backend.context.load_function(binary.image, binary.symbol)
        backend.context.allow_shared(self._function, self.card.shared_bytes)
        self._launch = backend.on_device(backend.context.launch)

    def run(self, launch: Launch, arguments: Sequence[Tensor | bytes]) -> None:
        parameters = [
            each if isinstance(each, bytes) else each.data_ptr().to_bytes(8, "little")
            for each in arguments
        ]
        sizes = *launch.grid, *launch.block, launch.shared_bytes
        stream = compat.current_raw_stream(self._backend.device.index)
        self._launch(self._function, sizes, stream, parameters, launch.is_cooperative)
        report_launch(Launched(self._name))


load = cache(GpuKernel)


def build(source: Source, target: str) -> Binary:
    """Through the disk cache, unless the source includes files of the user's, which may change."""
    others = [each for each in source.other_options if not _LEFT_OUT.match(each)]
    folders = [f"-I{each}" for each in nvrtc_headers.folders()]
    options = [*_OPTIONS, *source.compiler_options(), *others, *folders]
    text = _ANNOTATED_LAMBDA.sub("]", source.text(nvrtc_headers.preamble(source.code)))
    headers = nvrtc_headers.standard_headers()
    is_kept = not (source.values_of("-I") or _QUOTED_INCLUDE.search(text))
    inputs = (nvrtc.toolchain(), nvrtc_headers.versions(), *options, *headers.values())
    name = f"{source.function}-{digest(source.name, text, *inputs)}.{target}"
    if not (is_kept and (stored := disk.read(name))):
        log.compiles.debug("%s with %s for %s", source.name, nvrtc.toolchain(), target)
        expressions = source.name, f"kernels_signature::probe<{source.codes_expression}>"
        symbols, image, _ = nvrtc_library.library().compile_all(
            text, source.file, expressions, target, options, headers
        )
        stored = b"\n".join([*symbols, image])
        if is_kept:
            with suppress(OSError):  # It is loaded from memory, so a full disk costs only time.
                disk.store(stored, name)
    symbol, probe, image = stored.split(b"\n", 2)
    return Binary(symbol, list(map(int, re.findall(rb"Ly(\d+)E", probe))), image)
