"""`KERNELS_DUMP=FOLDER`: writing out all that was generated and compiled for a call."""

from __future__ import annotations

import os
import re
import reprlib
import shutil
import site
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tuned_kernels.runtime.backends.base import Backend
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.backends.cuda import nvrtc, nvrtc_library, requirements
from tuned_kernels.runtime.errors import SetupError
from tuned_kernels.runtime.parsing import is_switched_on
from tuned_kernels.runtime.sources import Kernel, Launch, digest

# Where pip puts nvdisasm: with Triton, which a CUDA build of torch installs, or by itself.
_DISASSEMBLERS = ("nvidia/*/bin/nvdisasm", "triton/backends/nvidia/bin/nvdisasm")
_RESOURCES = re.compile(r"Used \d+ registers.*|\d+ bytes stack frame.*")


def dump_if_asked(
    title: str, function: Function, launches: Sequence[Launch], backend: Backend
) -> None:
    """Each plan gets a folder. `title` is its op and its choice."""
    if not is_switched_on("KERNELS_DUMP"):
        return
    root = os.environ["KERNELS_DUMP"]
    files, summary = {"plan.py": _plan_text(function)}, [title]
    for number, launch in enumerate(launches):
        stem = f"{number}-{launch.kernel.name}"
        texts, notes = _compiled(launch.kernel, backend)
        files |= {f"{stem}.{suffix}": text for suffix, text in texts.items()}
        summary += ["", f"{stem}: {launch.kernel.expression}", _geometry(launch), *notes]
    files["summary.txt"] = "\n".join(summary) + "\n"
    label = re.sub(r"\W+", "-", title.partition("(")[0])[:100]
    folder = Path(root, f"{label}-{digest(function.source, *summary)[:8]}")
    try:
        folder = folder.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"KERNELS_DUMP={root} cannot be written: {error}. Name a folder of your own."
        ) from error


def _plan_text(function: Function) -> str:
    short = reprlib.Repr()
    short.maxother = short.maxstring = 80
    bound = (f"# {name} = {short.repr(value)}" for name, value in function.constants().items())
    return function.source + "\n" + "".join(" ".join(line.split()) + "\n" for line in bound)


def _geometry(launch: Launch) -> str:
    return (
        f"{launch.blocks} blocks of {launch.threads} threads, in clusters of {launch.cluster}, "
        f"with {launch.shared_bytes} bytes of dynamic shared memory"
    )


def _compiled(kernel: Kernel, backend: Backend) -> tuple[dict[str, str], list[str]]:
    """Texts by their suffix, and lines for the summary. The emulator's are for its card."""
    texts = {"cu": f"{nvrtc.source_of(kernel)}\n// The kernel is {kernel.expression}\n"}
    try:
        compiler = nvrtc_library.library()
    except SetupError as error:
        return texts, [f"There is no PTX or SASS. {error}"]
    if backend.device.type == "cuda":
        target: str | None = requirements.target_of(backend.device)
    else:
        major, minor = backend.card.capability
        target = requirements.nearest_target(10 * major + minor, compiler.architectures())
    assert target  # Every NVRTC that we accept knows sm_80.
    virtual = target.replace("sm_", "compute_")
    texts["ptx"] = nvrtc.compile_with(compiler, kernel, virtual).image.rstrip(b"\0").decode()
    notes = [f"{compiler} for {target}"]
    if target == virtual:
        return texts, [*notes, "There is no SASS, as the driver compiles this target's PTX."]
    compiled = nvrtc.compile_verbosely(compiler, kernel, target)
    notes += _RESOURCES.findall(compiled.log)
    try:
        texts["sass"] = _disassembled(compiled.image)
    except SetupError as error:
        notes.append(f"There is no SASS. {error}")
    return texts, notes


def _disassembled(cubin: bytes) -> str:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    installed = (p for pattern in _DISASSEMBLERS for at in folders for p in Path(at).glob(pattern))
    advice = "Run `pip install --upgrade nvidia-cuda-nvdisasm`."
    if not (program := next(installed, None) or shutil.which("nvdisasm")):
        raise SetupError(f"nvdisasm was not found. {advice}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(program), "--print-code", "--print-line-info", file.name]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SetupError(f"{result.stderr.strip()}. {advice}")
    return result.stdout
