"""The disk cache of built kernels.

Files are named by a digest of their inputs and appear by rename, so any number of processes can
share a folder without locks. Each ends with its names and a checksum. One that is damaged, or that
another user could have written, counts as missing.
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import stat
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from tuned_kernels.runtime.backends import cache_folders
from tuned_kernels.runtime.errors import SetupError
from tuning_db import files

Result = TypeVar("Result")

_DEFAULT_MEBIBYTES = 2048
# The folder may hold other things, and only these are ever evicted.
_ENTRY = re.compile(r".+[-_][0-9a-f]{32}\.(so|py|(sm|compute)_\w+)")
# A file this new is about to be loaded, so it is not evicted.
_FRESH_SECONDS = 60
# A file's time says when it was last used, to within this.
_TOUCH_SECONDS = 3600

# The names in each file that has been verified. Many kernels are links to one library.
_verified: dict[tuple[int, ...], frozenset[str]] = {}
# What this process may still store before it measures the folder again.
_bytes_until_eviction = 0


def has(name: str) -> bool:
    return bool(_use(name, lambda path, file: True))


def read(name: str) -> bytes | None:
    return _use(name, lambda path, file: _unsealed(file)[0])


def load_library(name: str) -> ctypes.CDLL | None:
    def load(path: Path, file: BinaryIO) -> ctypes.CDLL | None:
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            if not path.exists():
                return None
            raise SetupError(
                f"{path.resolve()} cannot be loaded: {error}. If its file system is mounted "
                "noexec, set KERNELS_CACHE to a folder on another."
            ) from error

    return _use(name, load)


def store(data: bytes, *names: str) -> None:
    """Enters `data` under each of `names`. Raises OSError if no folder can take it."""
    bound = _bound()
    body = b"%s\n%s" % (data, " ".join(names).encode())
    sealed = b"%s%08x" % (body, zlib.crc32(body))

    def enter(folder: Path, cleanup: ExitStack) -> None:
        global _bytes_until_eviction
        # There is no need to sync, as a file that a power cut has spoiled fails its checksum.
        files.replace(folder / names[0], sealed, 0o644)
        for name in names[1:]:
            try:
                files.link(folder / names[0], folder / name)
            except OSError:  # Not every file system has hard links.
                files.replace(folder / name, sealed, 0o644)
        _bytes_until_eviction -= len(sealed)
        if _bytes_until_eviction < 0:
            _bytes_until_eviction = bound // 64
            _evict(folder, bound)

    with ExitStack() as cleanup:
        cache_folders.write(enter, cleanup)


@contextmanager
def workspace() -> Iterator[Path]:
    """A private folder to build in. If the process is killed, a later eviction removes it."""

    def make(folder: Path, cleanup: ExitStack) -> Path:
        (path := files.draft_in(folder)).mkdir(0o700)
        cleanup.callback(shutil.rmtree, path, ignore_errors=True)
        return path

    with ExitStack() as cleanup:
        yield cache_folders.write(make, cleanup)


def _use(name: str, action: Callable[[Path, BinaryIO], Result]) -> Result | None:
    """What `action` makes of the first sound file of this name."""
    for folder in cache_folders.readable():
        with suppress(OSError), open(folder / name, "rb", opener=_open_plainly) as file:
            if _is_sound(file, name):
                return action(folder / name, file)
    return None


def _open_plainly(path: str, flags: int) -> int:
    """Follows no link, and does not wait if the file is a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_sound(file: BinaryIO, name: str) -> bool:
    status = os.fstat(file.fileno())
    if not (stat.S_ISREG(status.st_mode) and cache_folders.is_trusted(status)):
        return False
    stamp = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    if stamp not in _verified:
        _verified[stamp] = _unsealed(file)[1]
    if name not in _verified[stamp]:
        return False
    if abs(time.time() - status.st_mtime) > _TOUCH_SECONDS:
        with suppress(OSError):
            os.utime(file.fileno())
    return True


def _unsealed(file: BinaryIO) -> tuple[bytes, frozenset[str]]:
    """What was stored, and under which names. Nothing, if the file is damaged."""
    file.seek(0)
    sealed = file.read()
    body, checksum = sealed[:-8], sealed[-8:]
    if checksum != b"%08x" % zlib.crc32(body):
        return b"", frozenset()
    data, _, names = body.rpartition(b"\n")
    return data, frozenset(names.decode().split())


def _bound() -> int:
    text = os.environ.get("KERNELS_CACHE_MB") or str(_DEFAULT_MEBIBYTES)
    if not (text.isdecimal() and int(text)):
        raise SetupError(f"KERNELS_CACHE_MB must be a whole number from 1 up, not {text!r}")
    return int(text) << 20


def _evict(folder: Path, bound: int) -> None:
    """Removes the files that were used longest ago. A process that has loaded one keeps it."""
    files.remove_abandoned_drafts(folder)
    links = defaultdict[tuple[float, int, int], list[str]](list)
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if _ENTRY.fullmatch(entry.name):
                    status = entry.stat(follow_symlinks=False)
                    links[status.st_mtime, status.st_ino, status.st_size].append(entry.name)
    total = sum(size for _, _, size in links)
    goal = bound if total <= bound else bound * 7 // 8
    for (used, _, size), names in sorted(links.items()):
        if total > goal and abs(time.time() - used) > _FRESH_SECONDS:
            total -= size
            for name in names:
                with suppress(OSError):
                    (folder / name).unlink()
