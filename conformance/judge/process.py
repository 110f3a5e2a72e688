"""What a solution's own process is asked to do."""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from conformance.judge import launches
from conformance.judge.examination import Examination
from conformance.judge.results import Result, Settings, Stop, Task
from conformance.judge.sizes import Cost
from conformance.judge.without_gpu import cupy, tensors, torch_cuda
from tuned_kernels.runtime.errors import EmulationWarning

LOG = "output"
# It loads Dynamo, which takes seconds. The process that forks this one then spends them once.
torch.compiler.set_stance("default")
_examination: Examination
# A worker's `sys.path` is set anew for each call, and a solution may add to it.
_search_path: list[str] = []


def isolate(gpu: str | None, folder: Path) -> int:
    """Returns this process's id, which is also that of a group with all that it starts."""
    os.setpgid(0, 0)
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    with suppress(OSError):  # If the machine runs out of memory, this is the process to end.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with (folder / LOG).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    return os.getpid()


def begin(task: Task, settings: Settings, budget: Cost, folder: Path) -> None:
    global _examination
    warnings.simplefilter("ignore", EmulationWarning)
    torch.set_grad_enabled(False)
    # On some CPUs oneDNN's results are wrong, and a solution's switches can lower its precision.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    if settings.device == "cpu":
        torch.set_num_threads(1)  # Each core has a solution of its own.
        torch_cuda.install()
        cupy.install()
        tensors.install()
        torch.compiler.set_stance("force_eager")  # Dynamo would see that there is no GPU.
    launches.install(torch.device(settings.device))
    _search_path[:] = [*sys.path, str(task.solution.absolute().parent)]
    _examination = Examination(task, settings, budget, folder / "sources")


def run_stage(name: str) -> Result:
    sys.path[:] = _search_path
    with suppress(Stop):
        getattr(_examination, name)()
    _search_path[:] = sys.path
    _examination.end_stage()
    return _examination.result
