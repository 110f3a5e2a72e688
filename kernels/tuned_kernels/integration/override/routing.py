"""`enable` and `disable`: sending a program's plain torch calls to our kernels."""

from __future__ import annotations

import os
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import torch

from tuned_kernels.integration.override.cost_model import may_gain
from tuned_kernels.integration.override.kernel import Override, find_overload
from tuned_kernels.integration.override.meter import Meter
from tuned_kernels.integration.override.routes import Route, routes
from tuned_kernels.runtime import log
from tuned_kernels.runtime.backends.cuda import requirements
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.parsing import Device, device_type, names_among

# By dispatch key and overload. Routings that are on at the same time share them.
_overrides: dict[tuple[str, str], Override] = {}
_changing = threading.RLock()
# The meter removes overrides during a call, which may be of one of them.
_removed_kernels: list[object] = []


def _remove(ops: Collection[str]) -> None:
    log.enable.debug("removed, as they cost more than they saved: %s", ", ".join(sorted(ops)))
    with _changing:
        for place, override in list(_overrides.items()):
            if place[0] in _meters and override.name in ops:
                _removed_kernels.append(_overrides.pop(place).remove())
                for report in override.reports:
                    report.note_removed(override.name)


# By dispatch key. The emulator has none, as it is there to test and not to gain.
_meters = {"CUDA": Meter(_remove)}


class Routing:
    """The overrides that one call of `enable` turned on, and counts of the calls that they saw.

    The overrides stay on until `disable`, or until the end of the `with` block. Print this object
    to see the counts as a table.

    Attributes:
        calls: For each op, the number of calls that our kernels ran.
        declined: For each op and each reason, the number of calls that were left to PyTorch.
        ops: The ops that have an override. Other ops cost nothing extra, and are not counted.
        removed: The ops whose overrides were removed, as they cost more time than they saved.
    """

    def __init__(self, key: str, wanted: Iterable[Route]) -> None:
        self.calls: Counter[str] = Counter()
        self.declined: defaultdict[str, Counter[str]] = defaultdict(Counter)
        found = [(route, each) for route in wanted if (each := find_overload(route, key))]
        self.ops = frozenset(route.name for route, _ in found)
        self.removed: frozenset[str] = frozenset()
        with _changing:
            _removed_kernels.clear()
            if meter := _meters.get(key):
                meter.reset()
            for route, overload in found:
                if (key, route.overload) not in _overrides:
                    _overrides[key, route.overload] = Override(route, overload, key, meter)
                override = _overrides[key, route.overload]
                override.reports += (self,)
                override.decider.forget()

    def note(self, op: str, reason: str | None) -> None:
        if reason is None:
            self.calls[op] += 1
        else:
            self.declined[op][reason] += 1

    def note_removed(self, op: str) -> None:
        self.ops -= {op}
        self.removed |= {op}

    def disable(self) -> None:
        """Gives the ops back to PyTorch. The counts stay."""
        with _changing:
            for place, override in list(_overrides.items()):
                override.reports = tuple(each for each in override.reports if each is not self)
                if not override.reports:
                    _overrides.pop(place).remove()

    def __enter__(self) -> Routing:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __str__(self) -> str:
        lines = [f"{'op':<24}{'routed':>8}{'declined':>10}"]
        for op in sorted({*self.calls, *self.declined}):
            reasons = self.declined.get(op, Counter())
            why = "; ".join(reason for reason, _ in reasons.most_common(2))
            lines.append(f"{op:<24}{self.calls[op]:>8}{reasons.total():>10}  {why}".rstrip())
        if self.removed:
            lines.append(f"removed, as they did not pay: {', '.join(sorted(self.removed))}")
        return "\n".join(lines)


def enable(
    *,
    device: Device = "cuda",
    workload: str | os.PathLike[str] | None = None,
    exclude: Collection[str] = (),
) -> Routing:
    """Runs plain torch calls on our kernels, in every thread, where our kernels are no slower.

        with kernels.enable() as routed:
            model(x)
        print(routed)

    Without `with`, the overrides last until `disable`. Turn them on and off only while no other
    thread is running torch code.

    On a GPU, each kind of large call is timed against PyTorch's when it is first made, and
    overrides that cost the program more time than they save are removed while it runs.

    Args:
        device: `"cuda"`, or `"cpu"` for testing. With `"cpu"`, every CPU call that we support goes
            through the emulator, however slow that is.
        workload: A file that `record` wrote under `enable`. Only the ops of which we would take
            one of its calls are overridden, so that a program with many small calls does not pay
            for overrides that it cannot use.
        exclude: Ops to leave to PyTorch, by the names that a `Routing` gives them, such as "topk".

    Returns:
        A `Routing`, which counts the calls and can be used as a context manager.
    """
    kind, wanted = device_type("enable", device), list(routes())
    excluded = names_among("enable", "exclude", exclude, {each.name for each in wanted})
    if kind == "cuda" and not torch.cuda.is_available():
        requirements.check_driver_serves_torch()
        warnings.warn(
            'enable: there is no GPU, so nothing is routed. See device="cpu".', stacklevel=2
        )
        return Routing("CUDA", ())

    place, wanted = torch.device(kind), [each for each in wanted if each.name not in excluded]
    backend_for(place).check_setup()
    if workload is not None:
        gaining = may_gain(workload, place, takes_all=kind.upper() not in _meters)
        wanted = [each for each in wanted if gaining.intersection(each.operations)]
    return Routing(kind.upper(), wanted)


def forget_decisions() -> None:
    """Makes later calls ask the database again."""
    with _changing:
        for override in _overrides.values():
            override.decider.forget()


def disable() -> None:
    """Undoes every `enable` that is still on."""
    with _changing:
        for routing in {each for override in _overrides.values() for each in override.reports}:
            routing.disable()
