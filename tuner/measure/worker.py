"""Checking and timing candidates. This runs in a worker, which any candidate may bring down."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch

from conformance.comparison import POISONS, Wrong, first_line
from conformance.engine import triton_launches
from conformance.engine.devices import is_usable, toolchain
from conformance.engine.forcing import Declined, ForcedConfig, ForcedFunction
from conformance.engine.memory_budget import release_memory
from conformance.engine.runner import CaseRunner
from conformance.engine.subject import Subject
from conformance.engine.trial import BadSpec, Trial
from conformance.measuring import timing, traffic
from conformance.recipes import Arguments
from tuned_kernels import EmulationWarning, SetupError
from tuned_kernels.products.problem import Product
from tuned_kernels.runtime import sources
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning import dispatch
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import capture, first_call, planned_by
from tuned_kernels.runtime.sources import Kernel
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.measure.conditions import conditions_of
from tuner.measure.launcher_compiles import LauncherCompiles
from tuner.workloads import edges, entries, hard_values
from tuner.workloads.catalog import Target, catalog_of
from tuner.workloads.spelling import declared
from tuning_db.lookup import DatabaseWarning, lookups
from tuning_db.rows import Gpu, Key

Status = Literal["timed", "pruned", "declined", "wrong", "error", "crash", "illegal access", "hang"]

_REPEATS = {"cuda": (3, 9, 25), "cpu": (1, 3, 7)}  # For a first look, a trial, and a final.
_NEIGHBOURS = 3
# Noise is nothing to a run that is so slow, and more runs of it would use up the budget.
_HOPELESS_US = 20_000


class KeyInfo(NamedTuple):
    """One op call of an entry. `sources` changes with any variant's code, space or compiler.

    `space` changes only with a variant's space.
    """

    key: Key
    gpu: Gpu
    sources: str
    is_tuned: bool
    space: str = ""


@dataclass(frozen=True)
class Space:
    """What the search needs to know of one op call. `first` starts with the default."""

    info: KeyInfo
    kernels: dict[Choice, list[Kernel]]
    first: list[Choice]
    incumbent: Choice
    source_hashes: dict[str, str]
    toolchain: str
    conditions: str = ""


class Measurement(NamedTuple):
    status: Status
    time_us: float | None = None
    detail: str = ""
    roof_us: float = 0.0


class Nearby(NamedTuple):
    """A call at or near an entry's size, with one of its `hard_values.variations`."""

    entry: Entry
    variation: int = 0


class Unclaimed(Exception):
    """The call is outside its launcher's `only=` or `dtypes=`, so no winner would serve it."""


class Final(NamedTuple):
    times_us: list[float]
    torch_us: float | None
    roof_us: float | None


class TimingWorker:
    """Owns the tensors of one entry at a time."""

    def __init__(self, target: Target | None, device: torch.device) -> None:
        self._catalog, self._device = catalog_of(target), device
        self._open: tuple[Entry, Trial] | None = None
        self._admitted: timing.Work | None = None
        self._compiles = LauncherCompiles(device)

    def key_info(self, entry: Entry) -> tuple[KeyInfo | None, bool]:
        """The entry's first op call, unless it has no work, and whether it is the only one."""
        call = self._first_call(entry)
        if call is None or call.problem.is_empty:
            return None, True
        is_composed = call.op.name != entry.op or any(
            name.startswith(f"{entry.op}/") for name in OPS
        )
        return key_info_of(call), not is_composed or not call.op.is_built_in

    def open(self, entry: Entry) -> list[Space]:
        """Builds the entry's tensors, and describes each distinct op call that it makes."""
        trial, subject = self._trial(entry), self._catalog.find(entry)
        function = subject.function
        if not is_claimed(subject, trial):
            raise Unclaimed
        if self.key_info(entry)[1]:
            calls = [capture(function, *trial.args, **trial.kwargs)]
        else:
            forcing = ForcedFunction(function)
            forcing(*trial.args, **trial.kwargs)
            trial.restore()
            calls = [call for call, _ in forcing.planned if not call.problem.is_empty]
        trial.expect()
        steps = list({call.key: call for call in calls}.values())
        return [space_of(call, conditions_of(entry, call, steps)) for call in steps]

    def first_kernels(self, entry: Entry, choices: int) -> list[list[Kernel]]:
        """The kernels of the choice that dispatch makes, and of the next that a search will try."""
        with suppress(Exception):  # The search says what is wrong with a call.
            if call := self._first_call(entry):
                incumbent, first = _first_choices(call)
                chosen = islice(dict.fromkeys([incumbent, *first]), choices)
                return [call.plan(each).kernels for each in chosen]
        return []

    def kernels_of(self, calls: Sequence[Entry], forced: ForcedConfig) -> list[Kernel]:
        """Those with which each of these calls of an op of ours starts."""
        kernels: list[Kernel] = []
        for entry in calls:
            with suppress(Exception):  # Its trial says what is wrong.
                if call := self._first_call(entry):
                    choice = forced.choice if forced.takes(call) else call.choose()
                    kernels += call.plan(choice).kernels
        return kernels

    def compile_launches(self, calls: Sequence[Entry], forced: ForcedConfig) -> Measurement:
        """Starts on the Triton and `RawKernel` kernels that a launcher needs for these calls."""
        self._compiles.start(self._catalog.find(calls[0]), calls, forced)
        return Measurement("declined" if is_usable(self._device) else "illegal access")

    def glance(self, entry: Entry) -> Measurement:
        """Times the call as it is dispatched. Nothing is stored, so nothing need be checked."""

        def time() -> Measurement:
            trial, subject = self._trial(entry), self._catalog.find(entry)
            if not is_claimed(subject, trial):
                return Measurement("declined")
            work = partial(subject.function, *trial.args, **trial.kwargs)
            roof_us = max(self._roof_us(subject, trial, work()), self._arithmetic_us(entry))
            (time_us,) = self._time(trial, [work], _REPEATS[self._device.type][0], warm_up=False)
            return Measurement("timed", time_us, roof_us=roof_us)

        try:
            return self._guarded(time)
        except (BadSpec, torch.OutOfMemoryError) as error:
            return Measurement("declined", detail=first_line(error))
        finally:
            self._release()  # `_trial` would take its tensors for those of an entry that is open.

    def admit(self, entry: Entry, forced: ForcedConfig) -> Measurement:
        """One run on poisoned memory, so that a candidate that is plainly wrong is not timed."""

        def check() -> Measurement:
            self._compiles.wait(forced)
            self._admitted = self._checked(entry, self._trial(entry), forced)
            return Measurement("timed")

        return self._guarded(check)

    def measure(self, entry: Entry, too_slow_us: float) -> Measurement:
        """Times the candidate that was last admitted."""
        trial, (glance, repeats, _) = self._trial(entry), _REPEATS[self._device.type]
        assert self._admitted
        works = [self._admitted]

        def time() -> Measurement:
            (rough,) = self._time(trial, works, 1, warm_up=False)
            if rough < too_slow_us + _HOPELESS_US:
                (rough,) = self._time(trial, works, glance, warm_up=False)
            if rough > too_slow_us:
                return Measurement("pruned", rough)
            return Measurement("timed", self._time(trial, works, repeats)[0])

        return self._guarded(time)

    def race(self, entry: Entry, finalists: Sequence[ForcedConfig]) -> Final:
        """Times candidates that passed, and PyTorch, by turns."""
        trial, subject = self._trial(entry), self._catalog.find(entry)
        works = [self._checked(entry, trial, forced) for forced in finalists]
        roof = self._roof_us(subject, trial, works[0]())
        baseline = subject.spec.baseline or subject.spec.reference
        baselines: list[timing.Work] = (
            list(islice(baselines_of(baseline, trial), 1)) if subject.spec.has_baseline else []
        )
        glance = self._time(trial, baselines, 1, warm_up=False)
        repeats = _REPEATS[self._device.type][2]
        if glance and glance[0] > _HOPELESS_US:
            times = self._time(trial, works, repeats) + glance
        else:
            times = self._time(trial, works + baselines, repeats)
        count = len(finalists)
        return Final(times[:count], next(iter(times[count:]), None), roof or None)

    def nearby(self, entry: Entry) -> tuple[list[Nearby], list[Nearby] | None]:
        """Where, beside the drawn cases, a winner must be right: to be stored, and to be lent.

        Our variants say what sizes they take, so they need no trial beyond the bucket.
        """

        def key_of(other: Entry) -> Key | None:
            with suppress(Exception):
                call = self._first_call(other)
                return call.key if call and (_out_fits(call) or other is entry) else None
            return None

        key, subject = key_of(entry), self._catalog.find(entry)
        count = len(hard_values.variations(subject, entries.to_arguments(entry, subject)[0]))
        within = [Nearby(entry, number) for number in range(count)]
        within += map(Nearby, edges.bucket_edges(entry, subject, lambda x: key_of(x) == key))
        is_launcher = hasattr(declared(subject), "launcher")
        beyond = edges.beyond_bucket(entry, subject) if is_launcher else []
        if beyond is None:
            return within, None
        return within, [Nearby(far, n) for turn, far in enumerate(beyond) for n in (0, turn + 1)]

    def confirm(self, nearby: Nearby, forced: ForcedConfig) -> Measurement:
        """Every run and check that the checker gives a case of its own."""
        self._release()
        self._compiles.wait(forced)
        subject = replace(self._catalog.find(nearby.entry), only=None, forced=forced)
        try:
            arguments, trial = self._build(*nearby)
            if not is_claimed(subject, trial):
                return Measurement("declined")
            trial.expect()  # Or the kernel would be blamed for refusing an invalid call.
            drawn = replace(subject.draw({}), arguments=arguments)
            runner = CaseRunner(subject, self._device, every_variant=False)
            outcome = runner.run_trial(drawn, trial, self._device)
        except BadSpec as error:  # Sizes that depend on each other: this is no valid call.
            return Measurement("declined", detail=str(error))
        if outcome.kind == torch.OutOfMemoryError.__name__:
            raise torch.OutOfMemoryError(outcome.detail)
        if outcome.status != "failed":
            return Measurement("timed" if outcome.status == "passed" else "declined")
        kinds = [each.values.__name__.replace("_", " ") for each in arguments.recipes]
        detail = "; ".join([*outcome.detail.splitlines(), f"values: {', '.join(kinds)}"])
        return Measurement("illegal access" if outcome.fatal else "wrong", detail=detail)

    def free_memory(self) -> None:
        """Gives the GPU's memory back, to the next call and to the other workers."""
        self._release()
        release_memory()

    def _release(self) -> None:
        self._open = self._admitted = None

    def _first_call(self, entry: Entry) -> Call | None:
        subject = self._catalog.find(entry)
        args, kwargs = entries.blank(
            *entries.to_arguments(entry, subject, filled=False), self._device
        )
        return first_call(subject.function, *args, **kwargs)

    def _roof_us(self, subject: Subject, trial: Trial, result: object) -> float:
        if self._device.type != "cuda":
            return 0.0
        size = traffic.least_bytes(subject.spec.name, trial.args, trial.kwargs, result)
        return size / timing.roof_bytes_per_us(self._device)

    def _arithmetic_us(self, entry: Entry) -> float:
        """A large product is far above the memory roof, and yet has little to gain."""
        problem = getattr(self._first_call(entry), "problem", None)
        if self._device.type != "cuda" or not isinstance(problem, Product):
            return 0.0
        dtype = torch.bfloat16 if problem.suits_tensor_cores else torch.float32
        return math.prod(problem.sizes) / timing.roof_terms_per_us(self._device, dtype)

    def _trial(self, entry: Entry) -> Trial:
        if self._open is None or self._open[0] != entry:
            self._release()  # Its memory is free before more is taken.
            self._open = entry, self._build(entry)[1]
        return self._open[1]

    def _build(self, entry: Entry, variation: int = 0) -> tuple[Arguments, Trial]:
        subject = self._catalog.find(entry)
        arguments, out = entries.to_arguments(entry, subject)
        if variation:
            varied = hard_values.variations(subject, arguments)
            arguments = varied[variation % len(varied)]
        return arguments, Trial(
            subject.spec,
            arguments,
            self._device,
            seed=0,
            strict=subject.is_ours,
            out=out,
            result_elements=self._result_elements(entry),
        )

    def _result_elements(self, entry: Entry) -> int:
        with suppress(Exception):  # The trial says better what is wrong with a call.
            if call := self._first_call(entry):
                return call.problem.output.numel
        return 0

    def _checked(self, entry: Entry, trial: Trial, forced: ForcedConfig) -> timing.Work:
        """Checks a candidate, and returns a function that runs the very plans that passed."""
        function = self._catalog.find(entry).function
        forcing = ForcedFunction(function, forced)
        trial.run(forcing, poison=POISONS[0])
        plans = [plan for _, plan in forcing.planned]

        def work() -> object:
            remaining = iter(plans)
            with planned_by(lambda call: next(remaining)):
                return function(*trial.args, **trial.kwargs)

        return work

    def _time(
        self, trial: Trial, works: Sequence[timing.Work], repeats: int, *, warm_up: bool = True
    ) -> list[float]:
        before = trial.restore if trial.writes_in_place else None
        times = timing.median_us(works, self._device, repeats, before, warm_up=warm_up)
        trial.restore()
        return times

    def _guarded(self, attempt: Callable[[], Measurement]) -> Measurement:
        try:
            return attempt()
        except (Declined, NotImplementedError) as error:
            return Measurement("declined", detail=str(error))
        except Wrong as wrong:
            return Measurement("wrong", detail=wrong.message.replace("\n", "; "))
        except (BadSpec, SetupError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            status: Status = "error" if is_usable(self._device) else "illegal access"
            return Measurement(status, detail=f"{type(error).__name__}: {first_line(error)}")


def is_claimed(subject: Subject, trial: Trial) -> bool:
    if not (launcher := getattr(declared(subject), "launcher", None)):
        return True
    is_limited = "dtypes" in launcher.claims
    if is_limited and not any(each.dtype in subject.dtypes for each in trial.tensors):
        return False
    call = capture(subject.function, *trial.args, **trial.kwargs)
    return launcher.takes(call.operands, call.options)


def space_of(call: Call, conditions: str = "") -> Space:
    incumbent, first = _first_choices(call)
    return Space(
        info=key_info_of(call),
        kernels={choice: call.plan(choice).kernels for choice in call.choices()},
        first=first,
        incumbent=incumbent,
        source_hashes={name: call.op.source_hash(name) for name in call.variants},
        toolchain=_toolchain(call),
        conditions=conditions,
    )


def key_info_of(call: Call) -> KeyInfo:
    gpu, key = call.backend.gpu, call.key
    is_tuned = any(
        call.is_current(key.op, row.variant, row.source_hash)
        and call.accepts(Choice(row.variant, dict(row.config)))
        for row in lookups()[0].exact(gpu, key)
    )
    variants = call.op.variants
    parts = (f"{call.op.source_hash(name)} {variants[name].space_text}" for name in variants)
    space = sources.digest(*(f"{name} {each.space_text}" for name, each in variants.items()))
    return KeyInfo(key, gpu, sources.digest(_toolchain(call), *parts), is_tuned, space[:16])


def baselines_of(function: Callable[..., Any], trial: Trial) -> Iterator[partial[Any]]:
    """PyTorch's forms of the call, closest first. We take some arguments that it does not."""
    without_out = {name: value for name, value in trial.kwargs.items() if name != "out"}
    for kwargs in (trial.kwargs, without_out):
        baseline = partial(function, *trial.args, **kwargs)
        with suppress(RuntimeError, TypeError):
            baseline()
            yield baseline


def _first_choices(call: Call) -> tuple[Choice, list[Choice]]:
    """The incumbent, and the choices that a search begins with, the default first."""
    gpu = call.backend.gpu
    retired = [Choice(row.variant, dict(row.config)) for row in lookups()[0].exact(gpu, call.key)]
    incumbent = next(filter(call.accepts, retired), None) or call.choose()
    neighbours = islice(dict.fromkeys(dispatch.stored_choices(call, gpu)), _NEIGHBOURS)
    first = [call.default(), incumbent, *neighbours, *map(call.default, call.variants)]
    return incumbent, list(dict.fromkeys(first))


def _out_fits(call: Call) -> bool:
    pairs = zip(call.destination.outs, call.problem.outputs, strict=False)
    return all(out.shape == result.shape for out, result in pairs)


def _toolchain(call: Call) -> str:
    return getattr(call.op, "toolchain", None) or toolchain(call.problem.output.device)


@cache
def _timing_worker(target: Target | None, device: torch.device) -> TimingWorker:
    """The settings are the whole process's, which only a worker may change."""
    timer = TimingWorker(target, device)
    warnings.simplefilter("ignore", EmulationWarning)
    warnings.simplefilter("ignore", DatabaseWarning)
    warnings.filterwarnings("ignore", "Sparse (invariant checks|CS. tensor support)")
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return timer


def serve(target: Target | None, device: torch.device, method: str, *args: Any) -> Any:
    """The worker's entry point."""
    timer = _timing_worker(target, device)
    step = partial(getattr(timer, method), *args)
    # On the CPU, Triton kernels are interpreted, as they are for the checker.
    with triton_launches.for_checking(device) if device.type == "cpu" else nullcontext():
        with suppress(torch.OutOfMemoryError):
            return step()
        timer.free_memory()
        return step()
