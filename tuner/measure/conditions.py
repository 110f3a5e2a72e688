"""What a trial's time depends on, beside its configuration and its own source."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata

import torch

from conformance.engine.devices import toolchain
from tuned_kernels import SetupError
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.sources import digest
from tuned_kernels.tuning.workload import Entry
from tuning_db.rows import canonical_json

_COMPILERS = ("triton", "pytorch-triton", "cupy", "cupy-cuda12x", "cupy-cuda13x")


def conditions_of(entry: Entry, call: Call, steps: Sequence[Call]) -> str:
    """A trial times the whole entry, at its exact sizes and with all its `steps`."""
    others = (x.op.source_hash(name) for x in steps if x is not call for name in x.variants)
    arguments = canonical_json(entry.to_json()["args"])
    compilers = _compilers(call.problem.output.device)
    return digest(repr(call.backend.gpu), *compilers, entry.op, arguments, *others)[:16]


@cache
def _compilers(device: torch.device) -> list[str]:
    """All that are installed, as a launcher may import its own only when it runs."""
    found = [str(torch.__version__)]
    with suppress(SetupError):  # A Triton launcher needs no compiler of ours.
        found.append(toolchain(device))
    for name in _COMPILERS:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found
