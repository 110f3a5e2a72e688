"""`enable` and `disable`: sending a program's plain torch calls to our kernels."""

from __future__ import annotations

import os
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import torch

from tuned_kernels.integration.override.cost_model import gains
from tuned_kernels.integration.override.kernel import Override, find_overload
from tuned_kernels.integration.override.routes import Route, routes
from tuned_kernels.runtime.backends.cuda import requirements
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.parsing import Device, device_type, names_among

# By dispatch key and overload. Routings that are on at the same time share them.
_overrides: dict[tuple[str, str], Override] = {}
_changing = threading.RLock()


class Routing:
    """The overrides that one call of `enable` turned on, and counts of the calls that they saw.

    The overrides stay on until `disable`, or until the end of the `with` block. Print this object
    to see the counts as a table.

    Attributes:
        calls: For each op, the number of calls that our kernels ran.
        declined: For each op and each reason, the number of calls that were left to PyTorch.
        ops: The ops that have an override. Other ops cost nothing extra, and are not counted.
    """

    def __init__(self, key: str, wanted: Iterable[Route]) -> None:
        self.calls: Counter[str] = Counter()
        self.declined: defaultdict[str, Counter[str]] = defaultdict(Counter)
        found = [(route, each) for route in wanted if (each := find_overload(route, key))]
        self.ops = frozenset(route.name for route, _ in found)
        with _changing:
            for route, overload in found:
                if (key, route.overload) not in _overrides:
                    _overrides[key, route.overload] = Override(route, overload, key)
                override = _overrides[key, route.overload]
                override.reports += (self,)
                override.decider.forget()

    def note(self, op: str, reason: str | None) -> None:
        if reason is None:
            self.calls[op] += 1
        else:
            self.declined[op][reason] += 1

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

    Args:
        device: `"cuda"`, or `"cpu"` for testing. With `"cpu"`, every CPU call that we support goes
            through the emulator, however slow that is.
        workload: A file that `record` wrote under `enable`. Only the ops that gain on this
            workload are overridden, so that a program with many small calls does not pay for
            overrides that it cannot use.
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
        gain = gains(workload, place)
        if kind == "cuda":
            wanted = [each for each in wanted if any(gain.get(op, 0) > 0 for op in each.operations)]
        else:
            wanted = [each for each in wanted if gain.keys() & each.operations]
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
