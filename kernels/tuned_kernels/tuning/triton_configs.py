"""Reading a `triton.Config` by its attributes, as the runtime does not import Triton."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tuning_db.rows import Setting

# What Triton launches with unless it is told otherwise.
_DEFAULTS: dict[str, Setting] = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}
_REFUSED = {
    "pre_hook": "Do its work in the launcher, where it is timed and checked too.",
    "ir_override": "Tune the file's name as a parameter, and pass it on in the launcher.",
}


def is_config(item: object) -> bool:
    return hasattr(item, "kwargs") and hasattr(item, "num_warps")


def options_to_pass(
    items: Sequence[Any], launcher: Callable[..., Any], takes: Callable[[str], bool]
) -> dict[str, Setting]:
    """The launch options that the launcher is given, each with Triton's default."""
    configs = {number: each for number, each in enumerate(items) if is_config(each)}
    named, passed = inspect.signature(launcher).parameters, {}
    for name, default in _DEFAULTS.items() if configs else ():
        setting = [n for n, each in configs.items() if _option(each, name) != default]
        if setting and not takes(name):
            raise TypeError(
                f"tunable: space[{setting[0]}] sets {name}={_option(configs[setting[0]], name)}, "
                f"which would be lost, as {launcher.__name__} takes no {name}. Add that parameter, "
                "or **meta, and pass it to the kernel."
            )
        if takes(name) and (setting or name in named or default is not None):
            passed[name] = default
    return passed


def refuse_hooks(place: str, config: Any) -> None:
    for name, advice in _REFUSED.items():
        if getattr(config, name, None) is not None:
            raise ValueError(
                f"tunable: {place} sets {name}, which only triton.autotune can apply. {advice}"
            )


def as_dict(config: Any, options: Iterable[str]) -> dict[str, Any]:
    return {**config.kwargs, **{name: _option(config, name) for name in options}}


def _option(config: Any, name: str) -> Any:
    """None leaves the choice to Triton, or to the configuration's own keywords."""
    value = getattr(config, name, None)
    return config.kwargs.get(name, _DEFAULTS[name]) if value is None else value
