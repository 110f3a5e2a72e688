"""Every public operation, by the name that specs, workloads and benchmarks call it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tuned_kernels.runtime.fake import Fake
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.route import Aten


class Declared(NamedTuple):
    """What `operation` was told of a function, beside the gradient, which its op holds."""

    routes: tuple[Aten, ...] = ()
    fake: Fake | None = None
    is_internal: bool = False
    needs_no_rules: NoRules | None = None


HOME = "tuned_kernels"
OPERATIONS: dict[str, Callable[..., Any]] = {}
DECLARED: dict[str, Declared] = {}
_namesakes: dict[str, set[str]] = {}
# While a call is traced, each is given the operation's name, `args` and `kwargs`. It returns the
# call's results, or None to let the call go on to its ops.
tracing_layers: list[Callable[[str, Sequence[Any], dict[str, Any]], Any]] = []


def register(name: str, function: Callable[..., Any], declared: Declared) -> None:
    OPERATIONS[name], DECLARED[name] = function, declared
    if "/" in name:
        _namesakes.setdefault(name.partition("/")[0], set()).add(name)


def short_name(name: str) -> str:
    """What a workload calls an operation: by its full name only if another shares its name."""
    plain = name.partition("/")[0]
    return plain if len(_namesakes.get(plain, ())) == 1 else name


def is_operation(function: object, name: str) -> bool:
    """Whether `function` was declared under this name, which may have passed to another since."""
    return any(function is OPERATIONS.get(each) for each in (name, *_namesakes.get(name, ())))
