"""The swap of a model's own `forward`, which runs a trial for each size of input and applies it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.gradients.fast_paths import note_step_without_gradients
from tuned_kernels.integration.override.timing import may_time
from tuned_kernels.integration.patching.installing import run_up_to
from tuned_kernels.integration.patching.swaps import Swap, own_forward
from tuned_kernels.integration.patching.trials import Level, Step, Trial, trial
from tuned_kernels.runtime import log

# A decision lasts so many calls at first, and twice as many each time that it is renewed.
_LIFETIME = 1024
# Fewer swaps are tried only if the GPU could hold so many times the program's peak.
_HEADROOM = 3


class _Choice:
    """The level for calls of one size."""

    def __init__(self, started: Trial, lifetime: int) -> None:
        self.trial: Trial | None = started
        self.level, self.lifetime, self.calls = next(started), lifetime, 0

    def note(self, step: Step) -> None:
        assert self.trial
        try:
            self.level = self.trial.send(step)
        except StopIteration as decision:
            self.level, self.trial = decision.value, None
            log.patch.debug("on inputs like %s, swaps run up to %s", step.shape, self.level.name)


class Meter(Swap):
    """`inner` is any swap that the model's own `forward` has."""

    kinds, level, takes_every_call = (), Level.LOSS, True

    def __init__(self, inner: Swap | None, levels: Collection[Level]) -> None:
        self._inner, self._levels, self._running = inner, levels, Level.ALL
        self._model: weakref.ref[nn.Module] | None = None
        self._choices: dict[object, _Choice] = {}
        self._latest: _Choice | None = None
        self._open_step: Step | None = None
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> Meter:
        twin = Meter(self._inner, self._levels)
        twin.replaced, twin._running = self.replaced, self._running
        return twin

    @property
    def is_measuring(self) -> bool:
        return bool(self._latest and self._latest.trial)

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._model = self._model or weakref.ref(model)
        x = _first_tensor(args, kwargs)
        is_a_step = self._model() is model and compat.current_graph_task() < 0
        if not (is_a_step and x is not None and _is_on_gpu(x) and self._lock.acquire(False)):
            return self._forward(model, args, kwargs)
        try:
            return self._measured(model, x, args, kwargs)
        finally:
            self._lock.release()

    def _forward(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (inner := self._inner) and (
            inner.level <= self._running or compat.saved_tensors_hooks()
        ):
            result = inner(model, *args, **kwargs)
            if result is not None or inner.takes_every_call:
                return result
        return own_forward(model)(model, *args, **kwargs)

    def _measured(
        self, model: nn.Module, x: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        choice = self._latest = self._choice_for(x) if may_time() else None
        previous, self._open_step = self._open_step, None
        if previous and choice:
            previous.end = _mark(previous.device)
        elif previous:
            self._choices.clear()  # Its trial would wait for that step's end.
        level = choice.level if choice else Level.ALL
        if level is not self._running:
            run_up_to(model, level)
            self._running = level
        if not (choice and choice.trial):
            return self._forward(model, args, kwargs)
        if not torch.is_grad_enabled():  # Or the trial would end before the fast paths were made.
            note_step_without_gradients()
        step, started = Step(x.shape, x.device, _mark(x.device)), perf_counter()
        result = self._forward(model, args, kwargs)
        step.forward_host_ms, step.forward_end = 1e3 * (perf_counter() - started), _mark(x.device)
        step.had_queue, self._open_step = not step.start.query(), step
        choice.note(step)
        return result

    def _choice_for(self, x: Tensor) -> _Choice:
        key = x.numel().bit_length(), torch.is_grad_enabled(), x.device
        choice = self._choices.get(key)
        if choice is None or choice.calls > choice.lifetime:
            started = trial(self._levels, partial(_has_room, x.device))
            lifetime = 2 * choice.lifetime if choice else _LIFETIME
            choice = self._choices[key] = _Choice(started, lifetime)
        choice.calls += 1
        return choice


def _first_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    for given in (*args, *kwargs.values()):
        for each in (
            (given,) if given is None or type(given) is Tensor else compat.tree_leaves(given)
        ):
            if type(each) is Tensor and not each.is_nested:
                return each
    return None


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _mark(device: torch.device) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _has_room(device: torch.device) -> bool:
    room = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return _HEADROOM * torch.cuda.max_memory_allocated(device) < room
