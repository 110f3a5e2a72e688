"""Running one case to a verdict. This is the part that may crash, so it can live in a worker."""

from __future__ import annotations

import gc
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from conformance.bounds import as_outputs
from conformance.comparison import POISONS, Wrong, first_line, resolved, same_bits
from conformance.draw import Case
from conformance.engine import devices, raw_launches, triton_launches
from conformance.engine.forcing import Declined, ForcedConfig, ForcedFunction, alternatives
from conformance.engine.gradient_trial import GradientTrial
from conformance.engine.groups import variants_of
from conformance.engine.guarded_memory import CHANGED, shares_storage, unfilled
from conformance.engine.memory_budget import gibibytes, within_memory_budget
from conformance.engine.subject import Drawn, Subject
from conformance.engine.trial import WROTE_OUTSIDE, BadSpec, Trial, check_repeat
from conformance.recipes import Assembled
from conformance.spec import ForeignSpec, Invalid
from tuned_kernels import SetupError
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import faults
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.backends.emulator.backend import thread_order
from tuned_kernels.runtime.errors import KernelFault
from tuned_kernels.runtime.flags import deterministic_algorithms
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.sources import Kernel

_NOT_THE_KERNELS = r"-packages/triton/|/contextlib\.py$"
_STALE = "on a second call, it returned its last result"
_NEXT_SEED = "on a second call, with new values in the same tensors"
_OVERWRITTEN = "a later call overwrote an earlier result"


@dataclass(frozen=True)
class Outcome:
    """`detail` is the fault, or the reason for declining. A `fatal` fault spoils the process."""

    status: Literal["passed", "declined", "failed"]
    detail: str = ""
    kind: str = ""
    variants: frozenset[tuple[str, str]] = frozenset()
    forced: ForcedConfig | None = None
    fatal: bool = False
    raised: bool = False  # Then `kind` is the exception's name.

    @property
    def is_of_values(self) -> bool:
        return self.kind in ("values", "repeat", "second pass")

    @property
    def symptom(self) -> str:
        """Any fault but wrong values is known by its words and line, whatever its numbers are."""
        if self.is_of_values:
            return self.kind
        words, _, origin = self.detail.partition("\n")
        return re.sub(r"\[.*\]|\(.*\)|\d+", "", words) + origin

    @property
    def is_of_next_seed(self) -> bool:
        """Whether the values that failed are those that the next seed starts with."""
        return self.detail.startswith((_NEXT_SEED, _STALE))

    @property
    def is_stale(self) -> bool:
        return self.detail.startswith(_STALE)

    @property
    def overwrote_a_result(self) -> bool:
        return self.detail.startswith(_OVERWRITTEN)

    @property
    def changed_an_input(self) -> bool:
        return self.detail.startswith(CHANGED)

    @property
    def may_spoil_the_process(self) -> bool:
        """It has done so, or it wrote outside a tensor and may pass the guards on a larger case."""
        return self.fatal or WROTE_OUTSIDE in self.detail


class CaseRunner:
    """With `every_variant`, a case also runs under the choices that dispatch passed over."""

    def __init__(self, subject: Subject, device: torch.device, *, every_variant: bool) -> None:
        self._subject, self._device, self._every_variant = subject, device, every_variant
        self._calls_our_ops = subject.is_ours

    def back_end(self) -> str:
        return devices.describe(devices.indexed(self._device), ours=self._subject.is_ours)

    def run_case(self, case: Case) -> Outcome:
        drawn = self._subject.draw(case)
        reason = self._subject.why_uncallable(drawn.arguments.args, drawn.arguments.kwargs)
        if reason and not self._subject.is_ours:
            return Outcome("declined", reason)
        with self._setting(drawn) as device:
            return self._build_and_judge(drawn, device)

    def _build_and_judge(self, drawn: Drawn, device: torch.device) -> Outcome:
        """The tensors end with this frame, before `within_memory_budget` gives memory back."""
        try:
            trial = self._trial(drawn, device)
        except torch.OutOfMemoryError:
            if self._subject.is_ours and drawn.draw.layout != "far":
                raise
            return Outcome("declined", "this GPU has too little free memory")
        return self.run_trial(drawn, trial, device)

    def prepare(self, cases: Sequence[Case]) -> None:
        """Compiles in one batch the kernels of ours that the cases will need."""
        needed = map(self.kernels_for, cases if self._calls_our_ops else ())
        if kernels := [kernel for each in needed for kernel in each or ()]:
            with suppress(Exception):
                backend_for(devices.indexed(self._device)).build(kernels)

    def kernels_for(self, case: Case) -> list[Kernel] | None:
        """Those of the case's first op call, or None if the subject declines the case."""
        try:
            call = self.first_call(case)
            forced = ForcedConfig(*case["forced"]) if "forced" in case else None
            choices = [forced.choice if forced and forced.takes(call) else call.choose()]
            if self._varies(case):
                choices += [each.choice for each in alternatives([call], _sampling_seed(case))]
            return [kernel for choice in choices for kernel in call.plan(choice).kernels]
        except Declined:
            return None
        except Exception:
            return []  # Running the case will say what is wrong with it.

    def runnable_variants(self) -> set[tuple[str, str]]:
        return variants_of(self._subject.spec.name, devices.indexed(self._device))

    def first_variants(self, case: Case) -> set[tuple[str, str]]:
        """The op that a case calls first, with each variant that takes the call. Nothing runs."""
        with suppress(Exception):
            call = self.first_call(case)
            return {(call.op.name, name) for name in call.variants if not call.problem.is_empty}
        return set()

    def _varies(self, case: Case) -> bool:
        return self._every_variant and not case.get("dispatched")

    def first_call(self, case: Case) -> Call:
        """The first op call that the case makes, with nothing run. Raises `Declined`."""
        drawn, device = self._subject.draw(case), devices.indexed(self._device)
        if device.type == "cuda" and gibibytes(drawn.arguments.recipes):
            raise MemoryError("it is too large to build twice")
        with self._setting(drawn):
            if self._subject.is_ours and not _needs_values(drawn):
                args, kwargs = drawn.arguments.made_with(partial(unfilled, device=device), device)
            else:
                trial = self._trial(drawn, device)
                args, kwargs = trial.args, trial.kwargs
            if not self._subject.claims(args, kwargs):
                raise Declined("only=")
            call = capture(self._subject.function, *args, **kwargs)
            call.problem  # noqa: B018 (It depends on the setting, so it is worked out here.)
            return call

    def _trial(self, drawn: Drawn, device: torch.device) -> Trial:
        seed, strict = drawn.case.get("seed", 0), self._subject.is_ours
        spec, arguments = self._subject.spec, drawn.arguments
        build = partial(Trial, spec, arguments, device, seed=seed, strict=strict, out=drawn.out)
        with suppress(torch.OutOfMemoryError):
            return build()
        gc.collect()  # The traceback of a declined case can still hold its gigabytes.
        return build()

    @contextmanager
    def _setting(self, drawn: Drawn) -> Iterator[torch.device]:
        device = devices.indexed(self._device, other=drawn.stream == "another GPU's")
        with (
            within_memory_budget(drawn.arguments.recipes, device),
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.no_grad(),
            nullcontext() if self._subject.is_ours else triton_launches.for_checking(device),
            nullcontext() if self._subject.is_ours else raw_launches.for_checking(),
            deterministic_algorithms() if drawn.deterministic else nullcontext(),
        ):
            warnings.simplefilter("ignore")
            yield device

    def run_trial(self, drawn: Drawn, trial: Trial, device: torch.device) -> Outcome:
        """Every run of a case, on tensors that are built already."""
        try:
            if not self._subject.claims(trial.args, trial.kwargs):
                return Outcome("declined", "only=")
        except Exception as error:
            tensors = "; ".join(f"{each}: {each.describe()}" for each in drawn.arguments.recipes)
            error.add_note(f"only= raised this for the arguments ({drawn.arguments}). {tensors}")
            raise

        is_foreign = isinstance(self._subject.spec, ForeignSpec)
        if is_foreign and not drawn.invalid and (reason := trial.refusal()):
            return Outcome("declined", reason)

        pinned = ForcedConfig(*drawn.case["forced"]) if "forced" in drawn.case else None
        run: Callable[[Trial, ForcedFunction, Drawn], None]
        run = partial(self._refuses, drawn.invalid) if drawn.invalid else self._agrees
        function = self._subject.function
        ran: set[tuple[str, str]] = set()
        queue, forced = [pinned], pinned
        try:
            if drawn.backward:
                both_passes = GradientTrial(self._subject, drawn, trial)
                function, run = both_passes.run, lambda _, forcing, __: both_passes.verify(forcing)
            for forced in queue:
                forcing = ForcedFunction(function, forced)
                try:
                    run(trial, forcing, drawn)
                except NotImplementedError:
                    if self._subject.is_ours or forced == pinned:
                        raise
                    continue  # A launcher may decline some of its configurations.
                ran |= forcing.variants
                self._calls_our_ops |= bool(forcing.variants)
                if self._varies(drawn.case) and forced is None:
                    calls = (call for call, _ in forcing.planned)
                    queue += alternatives(calls, _sampling_seed(drawn.case))
            forced = pinned
            if drawn.invalid:
                self._recovers(device)
            elif not (drawn.arguments.split or drawn.backward):
                unobserved = ForcedFunction(function, pinned) if pinned else function
                self._forgets(trial, unobserved, drawn)
                self._stays_right(trial, unobserved, drawn)
        except (BadSpec, SetupError):
            raise
        except Exception as error:
            return self._outcome_of(error, forced, device)
        return Outcome("passed", variants=frozenset(ran))

    def _outcome_of(
        self, error: Exception, forced: ForcedConfig | None, device: torch.device
    ) -> Outcome:
        if isinstance(error, Declined):
            return Outcome("declined", str(error))
        if isinstance(error, NotImplementedError) and not self._subject.is_ours:
            return Outcome("declined", f"NotImplementedError: {first_line(error)}".rstrip(": "))
        if isinstance(error, Wrong):
            return Outcome("failed", error.message, error.kind, forced=forced)
        if isinstance(error, KernelFault) and error.kind:  # Its lines quote the user's source.
            return Outcome("failed", str(error), error.kind, forced=forced)
        kind, fatal = type(error).__name__, not devices.is_usable(device)
        detail = f"it raised {kind}: {first_line(error)}{_origin(error)}"
        return Outcome("failed", detail, kind, forced=forced, fatal=fatal, raised=True)

    def _agrees(self, trial: Trial, function: ForcedFunction, drawn: Drawn) -> None:
        """Two runs that differ in every way that must not matter."""
        side_stream = drawn.stream == "side" and self._device.type == "cuda"
        first = _run(trial, function, poison=POISONS[0])
        if first is None or drawn.arguments.split:
            return
        first = [resolved(output).clone() for output in first]
        with thread_order(reverse=True):
            second = _run(trial, function, poison=POISONS[1], side_stream=side_stream)
        if second and (self._subject.spec.repeats or torch.are_deterministic_algorithms_enabled()):
            check_repeat(first, second, "two runs on the same input differ")

    def _forgets(self, trial: Trial, function: Callable[..., Any], drawn: Drawn) -> None:
        """Unobserved, as users call it: new values must give a new result in new memory."""
        earlier = _run(trial, function, poison=None)
        if earlier is None:
            return
        own = [each for each in earlier if not any(shares_storage(x, each) for x in trial.tensors)]
        saved = [resolved(output).clone() for output in own]
        if not self._refilled(trial, drawn.case.get("seed", 0) + 1):
            return
        later: list[Any] = []

        def keeping_the_result(*args: Any, **kwargs: Any) -> Any:
            later.extend(as_outputs(result := function(*args, **kwargs)))
            return result

        try:
            trial.run(keeping_the_result, poison=None)
        except Wrong as wrong:
            is_stale = wrong.kind == "values" and any(map(same_bits, saved, later))
            circumstance = _STALE if is_stale else _NEXT_SEED
            raise Wrong(wrong.kind, f"{circumstance}: {wrong.message}") from None
        check_repeat(saved, own, _OVERWRITTEN)

    def _stays_right(self, trial: Trial, function: Callable[..., Any], drawn: Drawn) -> None:
        """State may build up, as in a counter that wraps or a result that is kept once warm."""
        for number in range(2, drawn.case.get("calls", 0)):
            if not self._refilled(trial, drawn.case.get("seed", 0) + number):
                continue
            try:
                _run(trial, function, poison=None)
            except Wrong as wrong:
                raise Wrong(
                    "repeat", f"after many calls with new values: {wrong.message}"
                ) from None

    def _refilled(self, trial: Trial, seed: int) -> bool:
        """Gives the trial new values, and says whether the kernel must take those too."""
        trial.refill(seed)
        is_claimed = self._subject.claims(trial.args, trial.kwargs)
        return is_claimed and not trial.refusal() and trial.out_fits

    def _refuses(
        self, invalid: Invalid, trial: Trial, function: ForcedFunction, drawn: Drawn
    ) -> None:
        kinds = invalid.raises if isinstance(invalid.raises, tuple) else (invalid.raises,)
        wanted = " or ".join(kind.__name__ for kind in kinds)
        try:
            with faults.synchronous():  # Or a bad index would end the CUDA context.
                function(*trial.args, **trial.kwargs)
            trial.wait()
        except kinds as error:
            is_decline = isinstance(error, NotImplementedError) and NotImplementedError not in kinds
            if is_decline or not devices.is_usable(self._device):
                raise
            patterns = [invalid.mentions]
            if self._subject.is_ours:
                patterns += [rf"^{re.escape(self._subject.name)}: ", rf"\b{invalid.names}\b"]
                if not all(isinstance(error, kind) for kind in kinds):
                    raise
            for pattern in patterns:
                if not re.search(pattern, str(error)):
                    raise Wrong(
                        "message", f"its error does not match {pattern!r}: {error}"
                    ) from None
        else:
            raise Wrong("accepted", f"it accepted an invalid call, and should raise {wanted}")
        trial.check_memory(None)

    def _recovers(self, device: torch.device) -> None:
        trial = self._trial(self._subject.draw({}), device)
        if self._subject.why_uncallable(trial.args, trial.kwargs) is None:
            with suppress(NotImplementedError):
                if self._subject.claims(trial.args, trial.kwargs):
                    trial.run(self._subject.function, poison=None)


def _sampling_seed(case: Case) -> int | None:
    return None if case.get("unsampled") else case.get("seed", 0)


def _needs_values(drawn: Drawn) -> bool:
    """To plan its first call. An `out` is shaped by the reference, and the host reads the rest."""
    arguments = drawn.arguments
    leaves = compat.tree_leaves((arguments.args, dict(arguments.kwargs)))
    is_read = any(
        each.on_host or not (each.shape or each.dtype.is_floating_point)
        for each in arguments.recipes
    )
    return drawn.out is not None or is_read or any(isinstance(x, Assembled) for x in leaves)


def _run(trial: Trial, function: Callable[..., Any], **how: Any) -> Sequence[Tensor] | None:
    """The outputs, or None if the kernel rightly refused an `out` that overlaps an input."""
    try:
        return trial.run(function, **how)
    except (RuntimeError, ValueError) as error:
        if trial.may_refuse and re.search("overlap|alias|memory location", str(error)):
            return None
        raise


def _origin(error: Exception) -> str:
    """The last line of the kernel's own code that the error passed through."""
    others = (f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/", "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(others)]
    own = [frame for frame in own if not re.search(_NOT_THE_KERNELS, frame.filename)]
    return f"\nat {own[-1].filename}:{own[-1].lineno}" if own else ""
