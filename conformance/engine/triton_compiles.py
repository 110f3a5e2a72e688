"""Compiling the Triton kernels of a check side by side, ahead of the cases that need them.

Nearly every case is a new specialisation. A dry run, in which no Triton kernel is launched, lists
them. Forked processes then compile them into Triton's own cache while the check goes on. The tuner
compiles a launcher's next candidates in the same way.
"""

from __future__ import annotations

import gc
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch

from conformance.bounds import as_outputs, with_writes
from conformance.draw import Case
from conformance.engine import devices, triton_launches
from conformance.engine.allocation_tracker import AllocationTracker
from conformance.engine.campaign import Campaign
from conformance.engine.gradient_trial import has_gradient
from conformance.engine.groups import Group
from conformance.engine.guarded_memory import Placed, is_far, unfilled
from conformance.engine.report import Failure, Report
from conformance.engine.runner import CaseRunner, Outcome
from conformance.engine.subject import Drawn, Subject
from conformance.recipes import Recipe
from conformance.spec import written_by

# A kernel that has launched nothing in so many calls is taken not to use Triton.
_CALLS_WITHOUT_A_LAUNCH = 8
_MOST_WORKERS = 32

Job = Callable[[], object]


class _NotTriton(Exception):
    pass


class Compiles:
    """Starts the jobs in forked processes, as many at a time as there are cores to spare."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        count = min(_spare_cores(), len(jobs))
        self._workers = [_forked(jobs[number::count]) for number in range(count)]

    def wait(self) -> None:
        while self._workers:
            os.waitpid(self._workers.pop(), 0)

    def stop(self) -> None:
        for each in self._workers:
            os.kill(each, signal.SIGKILL)  # Triton's cache is written by renames.
        self.wait()


class Listing:
    """The specialisations that were asked for and that this process has not compiled."""

    def __init__(self) -> None:
        self.has_launched = False
        self._jobs: dict[tuple[int, str], Job] = {}

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    @contextmanager
    def in_place_of_launches(self) -> Iterator[None]:
        from triton.runtime.jit import JITFunction

        run = JITFunction.run

        def not_launched(kernel: Any, /, *args: Any, warmup: bool, **kwargs: Any) -> None:
            self.has_launched = True
            run(kernel, *args, warmup=True, **kwargs)

        with (
            mock.patch.object(JITFunction, "run", not_launched),
            mock.patch.object(JITFunction, "_do_compile", lambda *args: self._note(*args)),
            AllocationTracker(0),  # What a kernel would have written holds zeros.
        ):
            yield

    def _note(self, kernel: Any, key: str, signature: Any, device: int, *rest: Any) -> None:
        constants, options, attributes, _ = rest
        source = kernel.ASTSource(kernel, signature, constants, attributes)
        target = kernel.device_caches[device][2]
        self._jobs.setdefault((id(kernel), key), partial(_compile, source, target, options))


@contextmanager
def compiling_ahead(
    campaign: Campaign, groups: Sequence[Group], device: torch.device
) -> Iterator[None]:
    is_compiled = device.type == "cuda" and triton_launches.is_imported()
    is_useful = is_compiled and not campaign.subject.is_ours and _spare_cores() > 0
    compiles = Compiles(_needed(campaign, groups, device) if is_useful else [])
    try:
        yield
    finally:
        compiles.stop()


def _spare_cores() -> int:
    return min(len(os.sched_getaffinity(0)) - 1, _MOST_WORKERS)


def _needed(campaign: Campaign, groups: Sequence[Group], device: torch.device) -> list[Job]:
    runner = _DryRunner(campaign.subject, device)
    dry, report = campaign.with_runner(runner), Report("", "")
    with suppress(_NotTriton, Failure):
        for group in groups:
            if group.sort not in ("invalid", "huge"):
                dry.run(group, report)
    return runner.listing.jobs


class _DryRunner(CaseRunner):
    """It calls the kernel and judges nothing."""

    def __init__(self, subject: Subject, device: torch.device) -> None:
        super().__init__(subject, device, every_variant=False)
        self.listing, self._calls = Listing(), 0

    def _build_and_judge(self, drawn: Drawn, device: torch.device) -> Outcome:
        if self._calls >= _CALLS_WITHOUT_A_LAUNCH and not self.listing.has_launched:
            raise _NotTriton
        try:
            if not any(map(is_far, drawn.arguments.recipes)):
                return self._call(drawn, device)
        except NotImplementedError:
            return Outcome("declined")
        except Exception:
            if not devices.is_usable(device):
                raise _NotTriton from None  # The first real case will report it.
        return Outcome("passed")

    def _call(self, drawn: Drawn, device: torch.device) -> Outcome:
        tensors = {each: roughly_filled(each, device) for each in drawn.arguments.recipes}
        floats = [x for recipe, x in tensors.items() if has_gradient(x) and not recipe.frozen]
        leaves = floats[drawn.backward.arguments] if drawn.backward else []
        args, kwargs = drawn.arguments.made_with(tensors.__getitem__, device)
        if not self._subject.claims(args, kwargs):
            return Outcome("declined")
        self._calls += 1
        with self.listing.in_place_of_launches(), torch.set_grad_enabled(bool(leaves)):
            for each in leaves:
                each.requires_grad_()
            result = self._subject.function(*args, **kwargs)
            if drawn.backward:
                written = written_by(self._subject.spec, args, kwargs)
                results = list(filter(has_gradient, as_outputs(with_writes(result, written))))
                results = [x for x in results[drawn.backward.results] if x.requires_grad]
                incoming = [drawn.backward.incoming_like(each) for each in results]
                with torch.autograd.set_multithreading_enabled(False):
                    grads = [unfilled(each, device) for each in incoming]
                    torch.autograd.grad(results, leaves, grads, allow_unused=True)
        return Outcome("passed")

    def prepare(self, cases: Sequence[Case]) -> None:
        """Our own kernels are compiled when the real cases come to them."""


def roughly_filled(recipe: Recipe, device: torch.device) -> torch.Tensor:
    """A launcher may read lengths or indices, and so those have their values."""
    if recipe.dtype.is_floating_point or recipe.dtype.is_complex:
        tensor = unfilled(recipe, device)
        tensor.as_strided([recipe.extent], [1], 0).zero_()
        return tensor
    placed = Placed(recipe, device, 0)
    placed.fill(0, torch.device("cpu"))
    return placed.tensor


def _compile(source: Any, target: Any, options: Any) -> None:
    import triton

    compiled = triton.compile(source, target=target, options=vars(options))
    # Some releases also build a launcher in C for each signature.
    triton.runtime.driver.active.launcher_cls(source, compiled.metadata)


def _forked(jobs: Sequence[Job]) -> int:
    """The child never touches the GPU. If it fails or hangs, the check compiles for itself."""
    with warnings.catch_warnings(action="ignore"):
        if process := os.fork():
            return process
    try:
        gc.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for job in jobs:
            with suppress(Exception):
                job()
    finally:
        os._exit(0)
