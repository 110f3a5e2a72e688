"""`tune`: the tuner for one call, from Python. It is loaded only when it is needed."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.only import signature_of

_BUDGET, _TIMEOUT = 300.0, 15.0


def tune(
    function: Callable[..., Any],
    /,
    *args: Any,
    budget: float | None = None,
    timeout: float | None = None,
    **kwargs: Any,
) -> Choice:
    """Tunes the call `function(*args, **kwargs)` now, and stores the winner.

        winner = kernels.tune(my_softmax, x, -1, budget=60)
        my_softmax(x, -1)  # Runs with winner.config.

    It searches and checks as `python -m tuner` does, in worker processes, on the device that the
    tensors are on. It reads their shapes, strides and dtypes, and neither reads nor changes their
    data. A call that is tuned already returns at once, unless the space has changed, or the budget
    is larger and configurations remain untried.

    Args:
        function: A tunable launcher or one of our operations. If it has a `budget` or a `timeout`
            of its own, pass that by position, or bind it with `functools.partial`.
        *args: The call's positional arguments.
        budget: The most seconds to spend, checks included. The default is 300.
        timeout: After how many seconds a trial has hung. The default is 15.
        **kwargs: The call's keyword arguments.

    Returns:
        The winner, as `explain` describes it: `.config` has the value of each tuned parameter.

    Raises:
        RuntimeError: If no winner was stored. The message says why.
    """
    if isinstance(function, partial):
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    if not callable(function):
        raise TypeError(f"tune: function must be callable, not {type(function).__name__}")
    signature = signature_of(function)
    own = list(signature.parameters.values()) if signature else []
    placed = [each for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD][: len(args)]
    unbound = {each.name for each in own if each not in placed} - kwargs.keys()
    for name, seconds in (("budget", budget), ("timeout", timeout)):
        if seconds is None:
            continue
        if name in unbound:
            raise TypeError(
                f"tune: {name}= may be meant for the tuner or for {function.__name__}. Bind the "
                f"function's own first, as in functools.partial({function.__name__}, {name}=...)."
            )
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
            raise ValueError(f"tune: {name} must be a positive number of seconds, not {seconds!r}")
    if (found := importlib.util.find_spec("tuner")) and found.submodule_search_locations is None:
        raise RuntimeError(f"tune: {found.origin} hides our package `tuner`. Rename that file.")
    from tuner.search.one_call import tune_call

    return tune_call(function, args, kwargs, budget or _BUDGET, timeout or _TIMEOUT)
