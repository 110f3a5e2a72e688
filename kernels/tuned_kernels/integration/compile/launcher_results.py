"""What a tunable launcher's call returns and writes to, found on tensors without data."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial, partialmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.compile.call_encoding import Form, put_together
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.launcher import Launcher
from tuned_kernels.tuning.only import signature_of
from tuned_kernels.tuning.registry import USERS_SPECS

# The methods that launch a kernel, by module and class. Neither can take a tensor without data.
_LAUNCHES = (
    ("triton.runtime.jit", "JITFunction", "run"),
    ("tuned_kernels", "RawKernel", "__call__"),
)


class Outcome(NamedTuple):
    """`written` are places among `inputs`, which stand for the call's tensors."""

    inputs: list[Tensor]
    result: Any
    written: list[int]


def outcome_of(launcher: Launcher, form: Form) -> Outcome:
    """The reference is asked first, as running it has no side effects.

    It does not say what a launcher that writes to its arguments returns, so that one is run first.
    Nor does it say whether a launcher keeps the order of a transposed input, as torch's ops do.
    """
    ways = [_by_reference, _by_dry_run]
    problems, found = [], None
    mode = compat.get_dispatch_mode(compat.DispatchModeKey.FAKE) or compat.fake_tensor_mode()()
    for way in ways[::-1] if _written_places(launcher) else ways:
        # A size that a launcher reads from a tensor is no part of the graph.
        unread = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
        with compat.disable_current_modes(), mode, unread, torch.no_grad():
            inputs = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                for x in form.tensors
            ]
            args, kwargs = put_together(form.text, inputs, form.sizes)
            try:
                result, written = way(launcher, args, kwargs)
            except Exception as error:
                problems.append(f"{type(error).__name__}: {error}")
                continue
        places = [n for n, each in enumerate(inputs) if any(each is x for x in written)]
        found = Outcome(inputs, result, places)
        if way is _by_dry_run or all(each.is_contiguous() for each in tensors_of(result)):
            break
    if found:
        return found
    raise RuntimeError(
        f"{launcher.name} cannot be compiled, as neither it nor its reference runs on tensors "
        f"without data. Wrap it in torch.library.custom_op. They raised {'; and '.join(problems)}"
    )


def _by_reference(launcher: Launcher, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
    named = _named(launcher, args, kwargs)
    like = launcher.claims.get("like")
    spec = USERS_SPECS.get(like) if isinstance(like, str) else like
    reference = launcher.claims.get("reference") or getattr(spec, "reference", None)
    reference = reference or OPERATIONS.get(str(like))
    if reference is None or named.arguments.get("out") is not None:
        raise LookupError("the reference does not describe this call")
    result = reference(*named.args, **named.kwargs)
    written = _stated_writes(launcher, named)
    if written and [x.shape for x in tensors_of(result)] == [x.shape for x in written]:
        result = None  # Those are the new values.
    is_in_place = launcher.name.endswith("_") or named.arguments.get("inplace")
    return (named.args[0], [named.args[0]]) if is_in_place and not written else (result, written)


def _by_dry_run(launcher: Launcher, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
    inputs = tensors_of((args, kwargs))
    versions = list(map(compat.version_of, inputs))
    with _launches_skipped() as launched:
        result = _under_any_configuration(launcher, args, kwargs)
    named = _named(launcher, args, kwargs)
    stated = _stated_writes(launcher, named) + tensors_of(named.arguments.get("out"))
    written = [x for x, old in zip(inputs, versions, strict=True) if compat.version_of(x) != old]
    written += stated
    if launched:  # A kernel's writes cannot be seen. It made what is returned, or else anything.
        written += (returned := tensors_of(result))
        if not stated and all(any(each is x for x in inputs) for each in returned):
            written += inputs
    return result, written


def _under_any_configuration(launcher: Launcher, args: Any, kwargs: Any) -> Any:
    with suppress(NotImplementedError):
        return launcher.run_with_settings(args, kwargs)
    for config in launcher.space.configs:
        with suppress(NotImplementedError):
            return launcher.call(*args, **{**config, **kwargs})
    raise NotImplementedError("it declines the call under every configuration")


def _named(launcher: Launcher, args: Any, kwargs: Any) -> Any:
    own = {name: each for name, each in kwargs.items() if name not in launcher.space.values}
    return launcher.bound(args, tuple(own.items()))


def _written_places(launcher: Launcher) -> Sequence[int | str]:
    claims, mutates = launcher.claims, launcher.claims.get("mutates", ())
    signature = signature_of(claims["reference"]) if mutates and "reference" in claims else None
    listings = [list(claims.get("inputs", ())), list(signature.parameters if signature else ())]
    return [
        next((each.index(name) for each in listings if name in each), name)
        for name in ([mutates] if isinstance(mutates, str) else mutates)
    ]


def _stated_writes(launcher: Launcher, named: Any) -> list[Tensor]:
    given = dict(enumerate(named.arguments.values())) | named.arguments
    return tensors_of([given.get(place) for place in _written_places(launcher)])


def tensors_of(value: object) -> list[Tensor]:
    return [each for each in compat.tree_leaves(value) if isinstance(each, Tensor)]


@contextmanager
def _launches_skipped() -> Iterator[list[object]]:
    """Yields the kernels that were to be launched. Other threads' real launches go ahead."""
    launched: list[object] = []

    def launch(kernel: object, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if compat.get_dispatch_mode(compat.DispatchModeKey.FAKE) is None:
            return real(kernel, *args, **kwargs)
        return launched.append(kernel)

    with ExitStack() as patches:
        for module, name, method in _LAUNCHES:
            if owner := getattr(sys.modules.get(module), name, None):
                patches.callback(partial(setattr, owner, method, real := getattr(owner, method)))
                setattr(owner, method, partialmethod(launch, real))
        yield launched
