"""`load_inline`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from tuned_kernels.raw.emulator import extensions
from tuned_kernels.raw.source import Source
from tuned_kernels.runtime.errors import NotEmulated
from tuned_kernels.runtime.parsing import device_type

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_OPTIONS = {
    *("functions", "extra_cflags", "extra_cuda_cflags", "extra_include_paths", "is_python_module"),
    # These make no difference to the emulator.
    *("extra_ldflags", "build_directory", "verbose", "with_cuda", "with_pytorch_error_handling"),
    *("keep_intermediates", "use_pch", "no_implicit_headers"),
    *("sycl_sources", "extra_sycl_cflags", "with_sycl"),
}
# The options for the host's compiler that change what the source means.
_MEANINGFUL = ("-D", "-U", "-I")


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str],
    cuda_sources: str | Sequence[str] | None = None,
    *,
    device: str | torch.device | None = None,
    **options: Any,
) -> ModuleType:
    """Builds a torch extension, as `torch.utils.cpp_extension.load_inline` does, even with no GPU.

        module = kernels.load_inline("mine", cpp_source, cuda_source, functions=["scale"])

    For the CPU, the extension takes CPU tensors wherever it asks for CUDA ones, and its `<<<...>>>`
    launches run on the emulator, as a `RawKernel`'s do.

    Args:
        name: The extension's name.
        cpp_sources: The host's C++, as one string or several.
        cuda_sources: The CUDA, as one string or several.
        device: `"cuda"` leaves the work to PyTorch, which needs the CUDA toolkit. `"cpu"` builds
            for the emulator. The default is the GPU, if there is one.
        **options: The other arguments of PyTorch's function, such as `functions`.

    Returns:
        The extension's module.
    """
    from torch.utils import cpp_extension  # It imports setuptools.

    default = "cuda" if torch.cuda.is_available() else "cpu"
    kind = device_type("load_inline", str(device or default))
    given = {"name": name, "cpp_sources": cpp_sources, "cuda_sources": cuda_sources} | options
    if kind == "cuda":
        return cpp_extension.load_inline(**given)
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"load_inline has no argument {unknown[0]!r}")
    return extensions.load(_extension(given))


def _extension(given: Mapping[str, Any]) -> extensions.Extension:
    name, functions = given["name"], given.get("functions")
    if not given.get("is_python_module", True) or given.get("sycl_sources"):
        raise NotEmulated(f"{name}: the emulator builds only Python modules of C++ and CUDA")
    listed = functions if isinstance(functions, dict) else {x: x for x in _listed(functions)}
    for each in (name, *listed):
        if not (isinstance(each, str) and _IDENTIFIER.fullmatch(each)):
            raise ValueError(f"load_inline: name and functions must be identifiers, not {each!r}")
    folders = [f"-I{each}" for each in _listed(given.get("extra_include_paths"))]
    host = [each for each in _words(given.get("extra_cflags")) if each.startswith(_MEANINGFUL)]
    device = [each for each in _words(given.get("extra_cuda_cflags")) if not each.startswith("-l")]
    return extensions.Extension(
        name,
        Source("\n".join(_listed(given["cpp_sources"])), name, (*host, *folders)),
        Source("\n".join(_listed(given.get("cuda_sources"))), name, (*device, *folders)),
        "" if functions is None else extensions.bindings_of(listed),
    )


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _words(flags: str | Sequence[str] | None) -> list[str]:
    """As the shell that PyTorch gives them to would split them, with each value joined on."""
    text = " ".join(_listed(flags))
    return shlex.split(re.sub(r"(?<!\S)(-[DUI]|-gencode|-arch|-Xptxas)\s+", r"\1", text))
