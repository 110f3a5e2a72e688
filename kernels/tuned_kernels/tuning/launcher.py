"""A user's launcher as an op, which dispatch, the checker and the tuner treat as one of ours."""

from __future__ import annotations

import inspect
import shlex
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from tuned_kernels._torch_compat import tree_map
from tuned_kernels.runtime import layout, observing
from tuned_kernels.runtime.op import MAX_SHAPES, Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo
from tuned_kernels.runtime.planning.call import Call, planner
from tuned_kernels.runtime.planning.plan import Plan, PlanFunction
from tuned_kernels.runtime.variant import Choice, Config, Variant, spelling
from tuned_kernels.tuning.fingerprint import fingerprint
from tuned_kernels.tuning.launcher_keys import Arguments, tensors_in
from tuned_kernels.tuning.only import Only
from tuned_kernels.tuning.recording import outline
from tuned_kernels.tuning.space import Space
from tuned_kernels.tuning.user_source import is_at_a_prompt, undecorated
from tuning_db.lookup import DatabaseWarning

_OF_ARGUMENTS = ("inputs", "example", "sizes")
# Starts the source hash of a winner that has passed the checker's cases. Those of 0.1.0 had not.
CHECKED = "checked-"


class _Settings(Variant[Arguments]):
    name = "launcher"

    def __init__(self, space: Space, source: Path) -> None:
        self._space = space
        vars(self).update(space=space.values, source=source)

    @property
    def space_text(self) -> str:
        return super().space_text if self._space.is_product else self._space.digest

    def offers(self, config: Config) -> bool:
        return config in self._space

    def configs(self, problem: Arguments) -> list[Config]:
        return list(self._space.configs)

    def default(self, problem: Arguments) -> Config:
        return self._space.default

    def launches(self, problem: Arguments, config: Config) -> Sequence[Any]:
        return ()  # The launcher makes its own.


class Launcher(Op[Arguments]):
    """A user's function as an op. It stays out of `OPS`, where its name could hide one of ours."""

    is_built_in = False
    public: Callable[..., Any]  # The decorated function, which observers are told of.

    def __init__(self, function: FunctionType, space: Space, claims: Mapping[str, Any]) -> None:
        self.function, self.space, self.claims = function, space, claims
        self._only = Only(claims["only"]) if "only" in claims else None
        self._has_warned = False
        self.name = self.operation = function.__name__
        self._file = source = Path(undecorated(function).__code__.co_filename)
        # The file's name is the same whether it is imported or run as a script.
        self.home = source.parent.name if source.stem == "__init__" else source.stem
        if is_at_a_prompt(undecorated(function)):
            self.home = "__main__"  # A notebook's cell has another name each time that it runs.
        self.key_prefix = f"launcher/1 {self.home}.{self.name}"
        self.variants = {_Settings.name: _Settings(space, source)}
        self._functions: dict[Any, PlanFunction] = {}

        signature = inspect.signature(function)
        kept = [each for each in signature.parameters.values() if each.name not in space.values]
        self.signature = signature.replace(parameters=[p for p in kept if p.kind != p.VAR_KEYWORD])
        placed = [n for n, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._gap = next((at for at, n in enumerate(placed) if n in space.values), len(placed))
        self._after_gap = [name for name in placed[self._gap :] if name not in space.values]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Callers leave the tuned parameters out, so the arguments after one must go by name."""
        if not self._after_gap:
            return self.function(*args, **kwargs)
        named = dict(zip(self._after_gap, args[self._gap :], strict=False))
        return self.function(*args[: self._gap], *args[self._gap + len(named) :], **named, **kwargs)

    @property
    def toolchain(self) -> str:
        modules = (sys.modules.get(name) for name in ("torch", "triton", "cupy"))
        return ", ".join(f"{each.__name__} {each.__version__}" for each in modules if each)

    def source_hash(self, variant: str) -> str:
        return self.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        return CHECKED + fingerprint(self.function, _outlined(self.claims))

    def look_again(self) -> None:
        """In a notebook, a later cell may have changed what the launcher uses."""
        vars(self).pop("fingerprint", None)
        self.forget_plans()

    def takes(self, args: Sequence[Any], options: Sequence[Any]) -> bool:
        """Outside `only`, no winner has been checked."""
        return self._only is None or self._only.of_bound(self.bound(args, options))

    def is_current(self, op: str, variant: str, source_hash: str) -> bool:
        if not source_hash.startswith(CHECKED):
            self._warn_of_unchecked_rows()
        return source_hash == self.source_hash(variant)

    def _warn_of_unchecked_rows(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.name} has stored winners that never met the checker's cases, so they are "
                "not used. To check them and use them again, run: python -m tuner --refresh "
                f"--target {shlex.quote(str(self._file))}",
                DatabaseWarning,
                stacklevel=1,
            )

    def bound(self, args: Sequence[Any], options: Sequence[Any]) -> inspect.BoundArguments:
        try:
            bound = self.signature.bind(*args, **dict(options))
        except TypeError as error:
            raise TypeError(
                f"{self.name}: {error}. It takes ({', '.join(self.signature.parameters)}), and "
                f"only by name its tuned parameters ({', '.join(self.space.values)})."
            ) from None
        bound.apply_defaults()
        return bound

    def prepare(
        self, operands: Sequence[Any], options: Sequence[Any], to: Destination
    ) -> Arguments:
        bound = self.bound(operands, options)
        tensors = tensors_in(bound.arguments).values()
        if not tensors:
            raise TypeError(f"{self.name}: a tunable launcher needs a tensor among its arguments")
        first = max(tensors, key=lambda tensor: tensor.is_cuda)
        shape = tuple(first.shape)
        placeholder = TensorInfo(
            "out", 0, first.dtype, first.device, shape, layout.dense_strides(shape)
        )
        return Arguments(output=placeholder, key_prefix=self.key_prefix, named=bound.arguments)

    def eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs and not self.space.values.keys().isdisjoint(kwargs):
            return self.run_with_settings(args, kwargs)
        if observing.observers:
            return observing.observed(self.name, self.public, self.launch, args, kwargs)
        return self.launch(*args, **kwargs)

    def launch(self, /, *args: Any, **kwargs: Any) -> Any:
        options = tuple(kwargs.items())
        if custom := planner.get():
            return custom(_LauncherCall(self, args, options, None)).run(args, options, None)
        if self._only and not self.takes(args, options):  # It may look at what no key holds.
            return self.run_with_settings(args, kwargs)
        key = outline(args), outline(options)
        if (function := self._functions.get(key)) is None:
            if len(self._functions) >= MAX_SHAPES:
                self._functions.clear()
            call = _LauncherCall(self, args, options, None)
            function = self._functions[key] = call.plan(call.choose()).run
        return function(args, options, None)

    def run_with_settings(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that skips the database, and may give some of the tuned parameters itself."""
        given = {name: value for name, value in kwargs.items() if name in self.space.values}
        return self.call(*args, **{**self.space.completed(given), **kwargs})

    def forget_plans(self) -> None:
        self._functions.clear()


class _LauncherCall(Call):
    op: Launcher

    @cached_property
    def inputs(self) -> list[Operand]:
        return list(self.operands)  # A launcher has its own rules, so nothing is refused here.

    def choose(self) -> Choice:
        return super().choose() if self.op.takes(self.operands, self.options) else self.default()

    def plan(self, choice: Choice) -> Plan:
        if not self.accepts(choice):
            raise ValueError(f"{self.op.name}: {choice.label} is outside its space")
        return _LauncherPlan(self, choice)


class _LauncherPlan(Plan):
    def __init__(self, call: Call, choice: Choice) -> None:
        assert isinstance(call.op, Launcher)
        self.choice, self.launches = choice, ()
        self._function, self._space = call.op.call, call.op.space

    @cached_property
    def run(self) -> PlanFunction:
        def run(args: tuple[Any, ...], options: tuple[Any, ...], out: object) -> Any:
            try:
                return self._function(*args, **dict(options), **self.choice.config)
            except NotImplementedError:
                is_default = spelling(self.choice.config) == spelling(self._space.default)
                if self.choice.source == "forced" or is_default:
                    raise
            return self._function(*args, **dict(options), **self._space.default)

        return run


def _outlined(claims: Mapping[str, Any]) -> dict[str, Any]:
    """Claims of the arguments count by their text, and a tensor by its shape, dtype and signs."""

    def outlined(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            # A few random values would have other signs in each process.
            many = leaf.float() if leaf.is_floating_point() and leaf.numel() >= 16 else None
            signs = many is not None and [bool(x.all()) for x in (many >= 0, many <= 0)]
            return f"{leaf.dtype} {list(leaf.shape)} {signs}"
        return getattr(leaf, "__name__", type(leaf).__name__) if callable(leaf) else leaf

    texts = {
        name: repr(tree_map(outlined, claims[name])) for name in _OF_ARGUMENTS if name in claims
    }
    return {**claims, **texts}
