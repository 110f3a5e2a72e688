"""Where the compile cache is: only ever in a folder that no other user can write.

A folder is opened, checked, and then reached through its descriptor. So whoever can write a folder
above it cannot put another in its place between the check and the loading of code.
"""

from __future__ import annotations

import atexit
import errno
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

# The temporary folder that stands in for a cache that cannot be written.
_temporary: dict[Path, Path] = {}


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user, or root, can have written the file or folder."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and not is_shared


def readable() -> Iterator[Path]:
    """The folders to look in. Each path is good until the next is asked for."""
    wanted = location()
    for path in filter(None, (wanted, _temporary.get(wanted))):
        with ExitStack() as cleanup:
            try:
                folder = _enter(path, cleanup, create=False)
            except OSError:
                continue
            yield folder


def write(action: Callable[[Path, ExitStack], Result], cleanup: ExitStack) -> Result:
    """Runs `action` in the cache's folder, or in a temporary one if it raises OSError there."""
    wanted = location()
    try:
        return action(_enter(wanted, cleanup, create=True), cleanup)
    except OSError as error:
        if wanted not in _temporary:
            made = Path(tempfile.mkdtemp(prefix="tuned-kernels-"))
            atexit.register(_remove, made, os.getpid())
            if _temporary.setdefault(wanted, made) == made:
                warnings.warn(
                    f"The compile cache {wanted} cannot be written ({error.strerror}), so new "
                    "kernels last only for this run. Set KERNELS_CACHE to a folder of your own.",
                    stacklevel=2,
                )
    return action(_enter(_temporary[wanted], cleanup, create=True), cleanup)


def location() -> Path:
    if named := os.environ.get("KERNELS_CACHE"):
        return Path(named).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("tuned-kernels")


def _enter(path: Path, cleanup: ExitStack, *, create: bool) -> Path:
    """`path`, or this user's own folder within it if others can write there."""
    for flags in (0, os.O_NOFOLLOW):
        if create:
            path.mkdir(0o700 if flags else 0o755, parents=True, exist_ok=True)
        number = os.open(path, os.O_RDONLY | os.O_DIRECTORY | flags)
        cleanup.callback(os.close, number)
        path = Path(f"/proc/self/fd/{number}")
        if is_trusted(os.fstat(number)):
            return path
        path /= f"tuned-kernels-{os.geteuid()}"
    raise PermissionError(errno.EACCES, "other users can write there")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
