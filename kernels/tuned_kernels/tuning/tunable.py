"""`@tunable`: the search, checks, storage and dispatch of our ops, for any Python launcher."""

from __future__ import annotations

import inspect
import math
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from tuned_kernels._torch_compat import keystr, tree_leaves_with_path, tree_map
from tuned_kernels.runtime import dtypes, layout, observing, sparsity
from tuned_kernels.runtime.op import MAX_SHAPES, Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo
from tuned_kernels.runtime.planning.call import Call, planner
from tuned_kernels.runtime.planning.plan import Plan, PlanFunction
from tuned_kernels.runtime.variant import Choice, Config, Features, Problem, Variant
from tuned_kernels.tuning.fingerprint import fingerprint
from tuned_kernels.tuning.only import Only
from tuned_kernels.tuning.recording import outline
from tuned_kernels.tuning.workload import TensorEntry
from tuning_db.lookup import DatabaseWarning
from tuning_db.rows import Setting

_MOST_CONFIGS = 100_000
_OF_ARGUMENTS = ("inputs", "example", "sizes")
# Starts the source hash of a winner that has passed the checker's cases. Those of 0.1.0 had not.
CHECKED = "checked-"


def tunable(
    *,
    space: Mapping[str, Iterable[Setting]],
    like: Any = None,
    reference: Callable[..., Any] | None = None,
    shapes: str | Sequence[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    example: Any = None,
    sizes: Mapping[str, Any] | None = None,
    mutates: str | Sequence[str] | None = None,
    tf32: bool | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    only: Callable[..., object] | None = None,
    bound: Callable[..., Any] | None = None,
    repeats: bool | None = None,
    invalid: bool | None = None,
    grad: bool | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a launcher take its tuned parameters from the database.

        @kernels.tunable(like="softmax", space={"block": [256, 1024]})
        def my_softmax(x, dim, *, block): ...

    Callers leave the tuned parameters out, and `python -m tuner --target MODULE` finds their best
    values. If there is no stored winner, each parameter takes the first of its values. The launcher
    may decline a configuration by raising `NotImplementedError`.

    The arguments after `space` say what the launcher computes and which calls it takes, as they do
    in `conformance.check`. A winner must pass that check before it is stored.

    Args:
        space: The values to try for each tuned parameter. They may be integers, finite floats,
            booleans, strings or None.
        like: The name of a spec, or a `conformance.Spec`.
        reference: For an op with no spec, a function that computes the op with PyTorch.
        shapes: With `reference`, a pattern for each tensor argument, such as `("... m n", "n")`.
        inputs: With `reference`, a pattern or a list of options for each argument, by name.
        example: With `reference`, the arguments of one call.
        sizes: The values that a named size may have.
        mutates: The names of the reference's parameters that the launcher writes to.
        tf32: Whether a float32 product may use TF32.
        dtypes: The dtypes that the launcher takes.
        only: A function that is given a call's arguments, and says whether the launcher takes
            them. Any other call is not tuned, and runs with the first value of each parameter.
        bound: How close results must come, in place of the spec's bound.
        repeats: Whether two runs must agree bit for bit. By default the spec decides.
        invalid: Whether to also check that invalid calls are refused.
        grad: Whether to also check the backward pass.

    Returns:
        A decorator for the launcher.
    """
    given = {"like": like, "reference": reference, "shapes": shapes, "dtypes": dtypes, "only": only}
    given |= {"bound": bound, "repeats": repeats, "invalid": invalid, "grad": grad}
    given |= {
        "inputs": inputs,
        "example": example,
        "sizes": sizes,
        "mutates": mutates,
        "tf32": tf32,
    }
    claims = _checked_claims({name: value for name, value in given.items() if value is not None})
    settings = _checked_space(space)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(function, FunctionType):
            raise TypeError(f"tunable: decorate a Python function, not a {type(function).__name__}")
        launcher = Launcher(function, settings, claims)

        @wraps(function)
        def tuned(*args: Any, **kwargs: Any) -> Any:
            if not settings.keys().isdisjoint(kwargs):
                return launcher.run_with_settings(args, kwargs)
            if observing.observers:
                return observing.observed(launcher.name, tuned, launcher.launch, args, kwargs)
            return launcher.launch(*args, **kwargs)

        attributes = {"like": like, "claims": claims, "launcher": launcher, "home": launcher.home}
        vars(tuned).update(attributes, __signature__=launcher.signature)
        return tuned

    return decorate


def _checked_claims(claims: dict[str, Any]) -> dict[str, Any]:
    """What can be told without the checker, which a program that only dispatches never loads."""
    like = claims.get("like")
    if "reference" not in claims and not (isinstance(like, str) or hasattr(like, "cases")):
        raise TypeError(
            f'tunable: like must be the name of a spec, such as "softmax", not {like!r}'
        )
    for name in ("reference", "only", "bound"):
        if name in claims and not callable(claims[name]):
            raise TypeError(f"tunable: {name} must be callable, not {type(claims[name]).__name__}")
    return claims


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


def _checked_space(space: object) -> dict[str, tuple[Setting, ...]]:
    if not isinstance(space, Mapping) or not space:
        raise TypeError(
            'tunable: space must map parameters to values, such as {"block": [64, 128]}'
        )
    settings = {}
    for name, values in space.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"tunable: space[{name!r}] must be a list of values, not {values!r}")
        settings[name] = tuple({repr(value): value for value in values}.values())
        if not settings[name]:
            raise ValueError(f"tunable: space[{name!r}] is empty")
        for value in settings[name]:
            is_finite = type(value) is float and math.isfinite(value)
            if not (is_finite or value is None or type(value) in (bool, int, str)):
                raise TypeError(
                    f"tunable: space[{name!r}] holds {value!r}, and the database can store only "
                    "integers, finite floats, booleans, strings and None"
                )
    if (size := math.prod(map(len, settings.values()))) > _MOST_CONFIGS:
        raise ValueError(f"tunable: space has {size:,} configurations, above {_MOST_CONFIGS:,}")
    return settings


@dataclass(frozen=True, kw_only=True)
class _Arguments(Problem):
    """Nothing is known of what a launcher cares about, so the key holds all that it can see."""

    key_prefix: str
    named: Mapping[str, Any]

    def features(self) -> Features:
        types: list[torch.dtype | None] = []
        traits: dict[str, Setting] = {}
        sizes: dict[str, int] = {}
        for name, value in self.named.items():
            if isinstance(value, tuple | list) and all(self._is_a_size(each) for each in value):
                traits[name] = f"{len(value)} sizes"
            else:
                traits[name] = _describe(value)
        for name, tensor in _tensors_in(self.named).items():
            types.append(tensor.dtype)
            if sparsity.is_sparse(tensor):
                *_, indices, values = sparsity.parts(tensor)
                traits[name] = f"{sparsity.layout_name(tensor.layout)} by {indices.dtype}"
                sizes[f"{name}.entries"] = len(values)
            else:
                traits[name] = _arrangement(TensorEntry.of(tensor))
            sizes |= {f"{name}.{dim}": size for dim, size in enumerate(tensor.shape)}
        return Features(self.key_prefix, types, traits, sizes)

    def _is_a_size(self, value: object) -> bool:
        """As in `normalized_shape`, which must not make each width a key of its own."""
        shapes = (each.shape for each in _tensors_in(self.named).values())
        return type(value) is int and value > 8 and any(value in shape for shape in shapes)


def _tensors_in(named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        name + keystr(path): leaf
        for name, value in named.items()
        for path, leaf in tree_leaves_with_path(value)
        if isinstance(leaf, torch.Tensor)
    }


def _arrangement(tensor: TensorEntry) -> str:
    """What a winner is never lent across. Being right for one row says nothing of two."""
    order = sorted(range(len(tensor.shape)), key=lambda dim: (tensor.strides[dim], -dim))
    if layout.same_layout(tensor.shape, tensor.strides, layout.dense_strides(tensor.shape)):
        words = ["contiguous"]
    else:
        is_dense = layout.same_layout(
            tensor.shape, tensor.strides, layout.dense_strides(tensor.shape, order)
        )
        steps = ",".join(str(stride) if stride < 2 else "n" for stride in tensor.strides)
        words = [f"{'dense' if is_dense else 'strided'} [{steps}]"]
    words += [f"size{dim}={size}" for dim, size in enumerate(tensor.shape) if size < 2]
    if tensor.offset:
        words.append("misaligned")
    if tensor.lazy:
        words.append("lazy")
    return " ".join([dtypes.name(tensor.dtype), *words])


def _describe(value: object) -> Setting:
    if isinstance(value, tuple | list):
        return f"({', '.join(str(_describe(each)) for each in value)})"
    if value is None or isinstance(value, int | str):
        return value
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__


class _Settings(Variant[_Arguments]):
    name = "launcher"

    def __init__(self, space: Mapping[str, tuple[Setting, ...]], source: Path) -> None:
        vars(self).update(space=space, source=source)

    def default(self, problem: _Arguments) -> Config:
        return {name: values[0] for name, values in self.space.items()}

    def launches(self, problem: _Arguments, config: Config) -> Sequence[Any]:
        return ()  # The launcher makes its own.


class Launcher(Op[_Arguments]):
    """A user's function as an op. It stays out of `OPS`, where its name could hide one of ours."""

    is_built_in = False

    def __init__(
        self,
        function: FunctionType,
        space: Mapping[str, tuple[Setting, ...]],
        claims: Mapping[str, Any],
    ) -> None:
        self.function, self._claims = function, claims
        self._only = Only(claims["only"]) if "only" in claims else None
        self._has_warned = False
        self.name = self.operation = function.__name__
        source = Path(function.__code__.co_filename)
        # The file's name is the same whether it is imported or run as a script.
        self.home = source.parent.name if source.stem == "__init__" else source.stem
        self.key_prefix = f"launcher/1 {self.home}.{self.name}"
        self.variants = {_Settings.name: _Settings(space, source)}
        self._functions: dict[Any, PlanFunction] = {}

        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            for name in space.keys() - signature.parameters.keys():
                raise TypeError(f"tunable: space has {name!r}, and {self.name} takes no such thing")
        kept = [each for each in parameters if each.name not in space]
        self.signature = signature.replace(parameters=[p for p in kept if p.kind != p.VAR_KEYWORD])

    @property
    def toolchain(self) -> str:
        modules = (sys.modules.get(name) for name in ("torch", "triton", "cupy"))
        return ", ".join(f"{each.__name__} {each.__version__}" for each in modules if each)

    def source_hash(self, variant: str) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return CHECKED + fingerprint(self.function, _outlined(self._claims))

    def takes(self, args: Sequence[Any], options: Sequence[Any]) -> bool:
        """Outside `only`, no winner has been checked."""
        return self._only is None or self._only.of_bound(self._bound(args, options))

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
                f"--target {shlex.quote(self.function.__code__.co_filename)}",
                DatabaseWarning,
                stacklevel=1,
            )

    def _bound(self, args: Sequence[Any], options: Sequence[Any]) -> inspect.BoundArguments:
        bound = self.signature.bind(*args, **dict(options))
        bound.apply_defaults()
        return bound

    def prepare(
        self, operands: Sequence[Any], options: Sequence[Any], to: Destination
    ) -> _Arguments:
        bound = self._bound(operands, options)
        tensors = _tensors_in(bound.arguments).values()
        if not tensors:
            raise TypeError(f"{self.name}: a tunable launcher needs a tensor among its arguments")
        first = max(tensors, key=lambda tensor: tensor.is_cuda)
        shape = tuple(first.shape)
        placeholder = TensorInfo(
            "out", 0, first.dtype, first.device, shape, layout.dense_strides(shape)
        )
        return _Arguments(output=placeholder, key_prefix=self.key_prefix, named=bound.arguments)

    def launch(self, *args: Any, **kwargs: Any) -> Any:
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
        """A call that gives some parameters itself. The rest take their first values."""
        space = self.variants[_Settings.name].space
        return self.function(*args, **{name: values[0] for name, values in space.items()} | kwargs)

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
        self._function, self._default = call.op.function, call.default()

    @cached_property
    def run(self) -> PlanFunction:
        def run(args: tuple[Any, ...], options: tuple[Any, ...], out: object) -> Any:
            try:
                return self._function(*args, **dict(options), **self.choice.config)
            except NotImplementedError:
                if self.choice.source == "forced" or self.choice == self._default:
                    raise
            return self._function(*args, **dict(options), **self._default.config)

        return run
