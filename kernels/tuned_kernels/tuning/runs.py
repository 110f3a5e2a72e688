"""Telling whether a recording on disk was written by another process of this run.

A recording's extended attribute says who wrote it, so that its lines stay plain JSON. Where the
file system keeps none, only its time is known. `docs/guide/tuning.md` states the rule.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

_ATTRIBUTE = "user.tuned_kernels.run"
# A rank's number and the number of ranks, as torchrun, srun, Open MPI and MPICH give them.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
# So many bits fit in an attribute.
_MOST_RANKS = 4096

_importer, _imported_at = os.getpid(), time.time()


class Writers(NamedTuple):
    """Who wrote a file: the last process's program and parent, and each rank as a bit."""

    program: str = ""
    parent: str = ""
    ranks: int = 0

    @classmethod
    def here(cls) -> Writers:
        """A child that was forked, or started by `multiprocessing`, is part of its creator."""
        creator = multiprocessing.parent_process()
        is_fork = _importer != os.getpid()
        program = _importer if is_fork or not creator else creator.pid
        rank = _rank()
        ranks = 0 if rank is None else 1 << rank % _MOST_RANKS
        return cls(_identity(program), _identity(os.getppid()), ranks)

    @classmethod
    def of(cls, path: Path) -> Writers:
        """No one, if the file has no such attribute or was edited since."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            checksum, program, parent, ranks = json.loads(os.getxattr(path, _ATTRIBUTE))
            if checksum == zlib.crc32(path.read_bytes()):
                return cls(program, parent, int(ranks, 16))
        return cls()

    def attributes(self, data: bytes) -> dict[str, bytes]:
        note = [zlib.crc32(data), self.program, self.parent, f"{self.ranks:x}"]
        return {_ATTRIBUTE: json.dumps(note).encode()}

    def share_a_run_with(self, earlier: Writers, written_at: float) -> bool:
        """`self` is this process, and `earlier` wrote the file at that time."""
        if self.program == earlier.program:
            return True
        is_sibling = bool(self.parent) and self.parent == earlier.parent
        if written_at >= _started_at():
            return is_sibling or bool(self.ranks)
        # A rank that is in the file already shows that the launch has been repeated.
        return is_sibling and bool(self.ranks and earlier.ranks) and not self.ranks & earlier.ranks


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() if torch.distributed.get_world_size() > 1 else None
    for rank, size in _RANK_VARIABLES:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size) != "1":
            return int(os.environ[rank])
    return None


def _start_ticks(pid: int | None) -> int:
    """When a process started, in clock ticks since the boot, or 0 if that is not known."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    return 0


def _identity(pid: int | None) -> str:
    """A name that no other process has had, on any machine."""
    return f"{os.uname().nodename} {pid} {_start_ticks(pid)}" if pid else ""


def _started_at() -> float:
    if not (ticks := _start_ticks(os.getpid())):
        return _imported_at
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    return time.time() - age
