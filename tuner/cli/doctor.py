"""`python -m tuner doctor`: what this machine has, and whether a kernel runs on it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

import tuned_kernels as kernels
from conformance import terminal
from conformance.engine.devices import choose_device
from tuned_kernels.runtime.backends import cache, cache_folders
from tuned_kernels.runtime.backends.cuda import driver, nvrtc_library, requirements
from tuned_kernels.runtime.backends.emulator import compiler
from tuned_kernels.runtime.cards import Card
from tuning_db import schema, store


def diagnose(database: Path) -> int:
    """Prints a line for each part, then the advice for each problem. Returns the exit status."""
    problems: list[str] = []

    def show(part: str, find: Callable[[], str], *, is_needed: bool = False) -> None:
        try:
            found = find()
        except (RuntimeError, OSError, schema.DatabaseError) as error:
            found = "failed: see below" if is_needed else "none that can be used"
            if is_needed:
                problems.append(str(error))
        print(terminal.shown(f"{part:<10}{found}"), flush=True)

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", index) for index in range(count)]
    for gpu in gpus:
        show("card", partial(_card, gpu), is_needed=True)
    if not gpus:
        show("card", _no_card, is_needed=True)
    show("driver", lambda: "for CUDA {}.{}".format(*driver.version()))
    show("NVRTC", _nvrtc)
    show("CuPy", _cupy)
    show("torch", _torch)
    show("compiler", compiler.toolchain)
    show("cache", lambda: str(cache_folders.location()))
    show("database", partial(_database, database), is_needed=True)
    for device in gpus or [torch.device("cpu")]:
        show("kernel", partial(_run_a_kernel, device), is_needed=True)
    for problem in dict.fromkeys(problems):
        print(terminal.shown(f"\n{problem}"))
    return int(bool(problems))


def _card(device: torch.device) -> str:
    card = Card.of_device(torch.cuda.get_device_properties(device))
    return (
        f"{device} is {card.name}: {card.arch}, {card.multiprocessors} multiprocessors, "
        f"{card.shared_bytes >> 10} KiB of shared memory for a block"
    )


def _no_card() -> str:
    choose_device(None)  # It raises if there is a GPU that torch cannot use.
    return "none"


def _nvrtc() -> str:
    found = nvrtc_library.find()
    return "{}.{}, {}".format(*found.version, found.path)


def _cupy() -> str:
    builds = nvrtc_library.cupy_builds()
    return ", ".join(f"{name} {version}" for name, version in builds.items()) or "none"


def _torch() -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{torch.__version__}, {build}"


def _database(path: Path) -> str:
    if not path.exists():
        return f"{path}, not yet made"
    count = len(store.read(path))
    return f"{path}, {count} {'row' if count == 1 else 'rows'}"


def _run_a_kernel(device: torch.device) -> str:
    place = "the emulator"
    if device.type == "cuda":
        place = f"{device}, compiled for {requirements.target_of(device)}"
    with _empty_cache(), warnings.catch_warnings():
        warnings.simplefilter("ignore", kernels.EmulationWarning)
        found = kernels.relu(torch.tensor([-1.0, 2.0]).to(device)).tolist()
    if found != [0.0, 2.0]:
        raise RuntimeError(f"relu of [-1.0, 2.0] gave {found} on {place}")
    return f"relu ran on {place}"


@contextmanager
def _empty_cache() -> Iterator[None]:
    """A kernel that was built earlier would hide a broken compiler."""
    before = os.environ.get("KERNELS_CACHE", "")
    with cache.workspace() as folder:  # It is inside the cache, so that is tried too.
        os.environ["KERNELS_CACHE"] = str(folder)
        try:
            yield
        finally:
            os.environ["KERNELS_CACHE"] = before
