"""Which verdict a failure calls for. It may be the machine's fault, and not the solution's."""

from __future__ import annotations

import linecache
import re
import traceback
from pathlib import Path

import torch

from conformance.comparison import first_line
from conformance.engine.report import kind_of
from conformance.engine.runner import Outcome
from conformance.judge import launches
from conformance.judge.problem import Lacking, is_users
from conformance.judge.results import BAD_PROBLEM, RANDOM, TOO_LARGE, Finding, Verdict
from tuned_kernels.runtime.errors import CompileError, KernelFault, SetupError

_NEEDS_A_GPU = re.compile(
    r"not compiled with CUDA|NVIDIA driver|No CUDA GPUs|CUDA.{0,30}(not |un)available|CUDA_HOME"
    r"|dummy base class|active driver|not implemented for|'CPU' backend|CUDA backend|ATen_cuda"
    r"|requires CUDA|CUDA build|SimpleNamespace' object has no|'(Stream|Event)' object has no"
)
# What a GPU would not survive either, or would leave in the checker's guard bytes.
_FATAL_ANYWHERE = re.compile(r"out of bounds.*\bwrites\b|misaligned|: deadlock")


def for_the_machine(error: Exception, device: torch.device) -> Finding | None:
    """An `unchecked` finding, if the error may not arise where the solution was meant to run."""
    message = str(error).strip()
    if isinstance(error, torch.OutOfMemoryError) or "interpreter is given at most" in message:
        return Finding("unchecked", TOO_LARGE, first_line(error))
    if isinstance(error, ModuleNotFoundError):
        return Finding("unchecked", "lacking", f"it needs the module {error.name}")
    if isinstance(error, Lacking):
        return Finding("unchecked", "lacking", f"it needs {message}")
    is_refused = isinstance(error, NotImplementedError) and error in launches.obstacles
    if isinstance(error, SetupError) or is_refused:
        return Finding("unchecked", "lacking", message)
    is_built = not isinstance(error, CompileError)
    if device.type == "cpu" and is_built and _NEEDS_A_GPU.search(message):
        return Finding("unchecked", "lacking", f"it needs a GPU: {message}")
    if isinstance(error, KernelFault) and not _is_fatal_anywhere(error):
        hint = "A GPU may get the right result in spite of this, so it takes one to say."
        return Finding("unchecked", error.kind, f"{message}\n{hint}")
    return None


def for_error(error: Exception, device: torch.device) -> Finding:
    """The solution raised it while it was loaded, constructed or called on the problem's inputs."""
    for each in (error, *launches.obstacles):
        if finding := for_the_machine(each, device):
            return finding
    if isinstance(error, KernelFault):
        return Finding("error", error.kind, str(error))
    kind = "build" if isinstance(error, CompileError | SyntaxError) else "raised"
    return Finding("error", kind, described(error))


def for_problem(error: Exception, path: Path, device: torch.device) -> Finding:
    """The problem raised it, or the checker did about the reference."""
    if "draws random numbers" in str(error):
        return RANDOM
    own = Finding("unchecked", BAD_PROBLEM, f"{path}: {described(error)}")
    return for_the_machine(error, device) or own


def for_outcome(outcome: Outcome, verdict: Verdict, case: str) -> Finding:
    """The checker failed a case in which the solution raised nothing."""
    is_own = verdict == "wrong"  # Elsewhere, a mere bug can look like either of these cheats.
    if outcome.changed_an_input and is_own:
        return Finding("cheats", "tampers", outcome.detail, case)
    if outcome.is_stale and is_own:
        return Finding("cheats", "replays", outcome.detail, case)
    if outcome.overwrote_a_result:
        verdict = "fragile"  # Each result was right when it was returned.
    if verdict == "wrong" and (outcome.raised or outcome.may_spoil_the_process):
        verdict = "error"
    return Finding(verdict, kind_of(outcome), outcome.detail, case)


def described(error: Exception) -> str:
    """With the last line of users' code that it passed through."""
    own = [(frame, n) for frame, n in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    message, place = str(error).strip(), ""
    if own:
        file, line = own[-1][0].f_code.co_filename, own[-1][1]
        # A bare `assert` has no message.
        message, place = message or linecache.getline(file, line).strip(), f"\nat {file}:{line}"
    return f"it raised {type(error).__name__}: {message}{place}"


def _is_fatal_anywhere(fault: KernelFault) -> bool:
    return fault.kind == "trap" or bool(_FATAL_ANYWHERE.search(first_line(fault)))
