"""The disk cache of built kernels.

Files are named by a digest of their inputs and appear by rename, so any number of processes can
share the folder without locks.
"""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path


def find(name: str) -> Path | None:
    """The cached file of this name, if there is one."""
    wanted = _wanted_folder()
    if (wanted / name).exists():
        return wanted / name
    fallback = _writable(wanted) / name
    return fallback if fallback.exists() else None


@contextmanager
def workspace() -> Iterator[Path]:
    """A folder to build in, from which `publish` can move files without copying them."""
    folder = _writable(_wanted_folder())
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as path:
        yield Path(path)


def publish(built: Path, *names: str) -> None:
    """Enters a file from a `workspace` into the cache, under each of `names`."""
    for name in names:
        alias = built.with_name(f"{name}.part")
        try:
            alias.hardlink_to(built)
        except OSError:
            shutil.copy(built, alias)
        alias.replace(built.parent.parent / name)


def _wanted_folder() -> Path:
    if named := os.environ.get("KERNELS_CACHE"):
        return Path(named).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("tuned-kernels")


@cache
def _writable(wanted: Path) -> Path:
    """`wanted`, or a private temporary folder if that cannot be written."""
    try:
        wanted.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=wanted).close()
    except OSError:
        private = Path(tempfile.mkdtemp(prefix="tuned-kernels-"))
        atexit.register(_remove, private, os.getpid())
        return private
    return wanted


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
