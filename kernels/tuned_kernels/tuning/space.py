"""A launcher's configurations: every combination of some lists, or a list of configurations."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import numpy

from tuned_kernels.runtime import sources
from tuned_kernels.runtime.variant import in_lists, spelling
from tuned_kernels.tuning import triton_configs
from tuned_kernels.tuning.only import signature_of
from tuning_db.rows import Config, Setting

MOST_CONFIGS = 100_000
# How often `where` may be asked in one pass over a space, and how often while decorating.
MOST_QUESTIONS, _QUESTIONS_AT_ONCE = 20_000_000, 10_000

Where = Callable[..., object] | Sequence[Callable[..., object]] | None
Stated = dict[str, tuple[Setting, ...]] | list[Any]


class _TooManyQuestions(ValueError):
    pass


class _Constraint(NamedTuple):
    predicate: Callable[..., object]
    names: tuple[str, ...]

    def holds(self, config: Config) -> bool:
        given = {name: config[name] for name in self.names}
        try:
            return bool(self.predicate(**given))
        except Exception as error:
            raise ValueError(
                f"tunable: for {given}, where raised {type(error).__name__}: {error}"
            ) from error


class Space:
    """`values` has all that each parameter takes. With no `listed`, they combine freely."""

    def __init__(self, space: Stated, where: Where, launcher: Callable[..., Any]) -> None:
        self.listed: list[Config] | None = None
        if isinstance(space, dict):
            self.values = space
        else:
            self.listed = _completed_list(space, launcher)
            self.values = {
                name: _distinct(config[name] for config in self.listed) for name in self.listed[0]
            }
        for name in self.values:
            if not _takes(launcher, name):
                raise TypeError(
                    f"tunable: space has {name!r}, and {launcher.__name__} takes no such thing"
                )
        self._constraints = _checked_constraints(where, tuple(self.values))
        self._completions: dict[object, Config] = {}
        size = len(self.listed) if self.listed else math.prod(map(len, self.values.values()))
        if size > MOST_CONFIGS and not self._constraints:
            raise ValueError(
                f"tunable: space has {size:,} configurations, above {MOST_CONFIGS:,}. "
                "Shorten it, or rule some out with where=."
            )
        with suppress(_TooManyQuestions):  # A default that lies deep is found when it is needed.
            self.default = self._first(_QUESTIONS_AT_ONCE)

    @property
    def is_product(self) -> bool:
        return self.listed is None and not self._constraints

    @cached_property
    def default(self) -> Config:
        """The first legal configuration."""
        return self._first(MOST_QUESTIONS)

    @cached_property
    def configs(self) -> list[Config]:
        found = list(islice(self._legal({}, MOST_QUESTIONS), MOST_CONFIGS + 1)) or [self.default]
        if len(found) > MOST_CONFIGS:
            raise ValueError(
                f"tunable: where leaves more than {MOST_CONFIGS:,} configurations of the space"
            )
        return found

    @cached_property
    def digest(self) -> str:
        return sources.digest(repr(self.configs))

    def __contains__(self, config: Config) -> bool:
        is_listed = spelling(config) in self._spellings if self.listed else True
        is_offered = is_listed and in_lists(self.values, config)
        return is_offered and all(each.holds(config) for each in self._constraints)

    def completed(self, given: Config) -> Config:
        """The first legal configuration with these values, or else the default with them."""
        if len(given) == len(self.values):
            return given
        if self.is_product or not given:
            return {**self.default, **given}
        if (key := spelling(given)) not in self._completions:
            found = next(self._legal(given, MOST_QUESTIONS), None)
            self._completions[key] = found or {**self.default, **given}
        return self._completions[key]

    @cached_property
    def _spellings(self) -> set[object]:
        return set(map(spelling, self.listed or ()))

    def _first(self, questions: int) -> Config:
        if (config := next(self._legal({}, questions), None)) is None:
            raise ValueError("tunable: where is false for every configuration of the space")
        return config

    def _legal(self, given: Config, questions: int) -> Iterator[Config]:
        """In the space's order, those that have the `given` values."""
        if self.listed is None:
            values = self.values | {name: (value,) for name, value in given.items()}
            return _combinations(values, self._constraints, questions)
        agreeing = (each for each in self.listed if spelling(given) <= spelling(each))
        return (x for x in agreeing if all(each.holds(x) for each in self._constraints))


def _combinations(
    values: Mapping[str, Sequence[Setting]], constraints: Sequence[_Constraint], questions: int
) -> Iterator[Config]:
    """Each constraint is asked as soon as its parameters have values, to cut whole branches off."""
    names, asked, config = list(values), count(1), dict[str, Setting]()
    due = [
        [each for each in constraints if max(map(names.index, each.names)) == depth]
        for depth in range(len(names))
    ]
    constrained = {name for each in constraints for name in each.names}

    def is_legal(depth: int) -> bool:
        for each in due[depth]:
            if next(asked) > questions:
                raise _TooManyQuestions(
                    f"tunable: where was asked about more than {questions:,} combinations. "
                    "Give it as a list of constraints that each name fewer parameters."
                )
            if not each.holds(config):
                return False
        return True

    def extended(depth: int) -> Iterator[Config]:
        if depth == len(names):
            yield dict(config)
            return
        name, is_fruitful = names[depth], False
        for value in values[name]:
            config[name] = value
            for whole in extended(depth + 1) if is_legal(depth) else ():
                is_fruitful = True
                yield whole
            if not (is_fruitful or name in constrained):
                return  # No constraint sees this parameter, so its other values fare no better.

    return extended(0)


def checked_space(space: object) -> Stated:
    """As far as that can be done without the launcher."""
    if isinstance(space, Mapping):
        if space:
            return {name: _checked_values(name, each) for name, each in space.items()}
    elif isinstance(space, Iterable) and not isinstance(space, str) and (items := list(space)):
        for number, item in enumerate(items):
            if triton_configs.is_config(item):
                triton_configs.refuse_hooks(f"space[{number}]", item)
            elif not isinstance(item, Mapping):
                raise TypeError(
                    f"tunable: space[{number}] must be a dict or a triton.Config, not {item!r}"
                )
        return items
    raise TypeError(
        'tunable: space must map parameters to values, such as {"block": [64, 128]}, or list '
        f'configurations, such as [{{"block": 64}}, {{"block": 128}}], not {space!r}'
    )


def _checked_values(name: str, values: object) -> tuple[Setting, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"tunable: space[{name!r}] must be a list of values, not {values!r}")
    if isinstance(values, Set) and any(each is None or type(each) is str for each in values):
        values = sorted(values, key=repr)  # Or each process would have another default.
    if not (settings := _distinct(map(_plain, values))):
        raise ValueError(f"tunable: space[{name!r}] is empty")
    for value in settings:
        _require_storable(f"space[{name!r}]", value)
    return settings


def _completed_list(items: list[Any], launcher: Callable[..., Any]) -> list[Config]:
    """Each configuration gets every parameter, from the defaults if it leaves one out."""
    parameters = inspect.signature(launcher).parameters
    options = triton_configs.options_to_pass(items, launcher, lambda name: _takes(launcher, name))
    configs = [
        triton_configs.as_dict(x, options) if triton_configs.is_config(x) else x for x in items
    ]
    if not (names := list(dict.fromkeys(name for each in configs for name in each))):
        raise ValueError("tunable: the configurations in space have no parameter to tune")
    defaults = options | {n: p.default for n, p in parameters.items() if p.default is not p.empty}
    whole: dict[object, Config] = {}
    for number, config in enumerate(configs):
        for name in names:
            if name not in config and name not in defaults and _takes(launcher, name):
                raise TypeError(
                    f"tunable: space[{number}] lacks {name!r}, and {launcher.__name__} has no "
                    "default for it"
                )
        filled = {name: _plain(config.get(name, defaults.get(name))) for name in names}
        for name, value in filled.items():
            _require_storable(f"space[{number}][{name!r}]", value)
        whole.setdefault(spelling(filled), filled)
    return list(whole.values())


def _checked_constraints(where: Where, names: tuple[str, ...]) -> list[_Constraint]:
    found = []
    for each in where if isinstance(where, list | tuple) else [] if where is None else [where]:
        if not (callable(each) and (signature := signature_of(each))):
            raise TypeError(
                "tunable: where must be a function of tuned parameters, such as "
                f"lambda bm, bn: bm * bn <= 16384, or a list of them, not {each!r}"
            )
        named: list[str] = []
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named = list(names)
            elif name in names and parameter.kind is not parameter.POSITIONAL_ONLY:
                named.append(name)
            elif parameter.default is parameter.empty:
                raise TypeError(
                    f"tunable: where takes {name!r}, and is given only tuned parameters, by name: "
                    f"{', '.join(names)}. To rule a configuration out for some arguments, raise "
                    "NotImplementedError in the launcher."
                )
        if not named:
            raise TypeError(f"tunable: where names none of the parameters {', '.join(names)}")
        found.append(_Constraint(each, tuple(named)))
    return found


def _takes(launcher: Callable[..., Any], name: object) -> bool:
    parameters = inspect.signature(launcher).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return name in parameters or (takes_any and isinstance(name, str))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, numpy.generic) else value


def _distinct(values: Iterable[Any]) -> tuple[Setting, ...]:
    return tuple({repr(value): value for value in values}.values())


def _require_storable(place: str, value: object) -> None:
    is_finite = type(value) is float and math.isfinite(value)
    if not (is_finite or value is None or type(value) in (bool, int, str)):
        raise TypeError(
            f"tunable: {place} holds {value!r}, and the database can store only integers, finite "
            "floats, booleans, strings and None"
        )
