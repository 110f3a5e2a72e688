"""A kernel under test, with the spec that it is held to and the cases that it claims."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from conformance.draw import Case, Draw, Picker, first_option
from conformance.engine.forcing import ForcedConfig
from conformance.engine.gradient_cases import Backward
from conformance.engine.reproducer import Reproducer
from conformance.engine.trial import OUT_KINDS
from conformance.oracles import float8
from conformance.recipes import Arguments
from conformance.spec import Invalid, Spec, suggest
from tuned_kernels.runtime import dtypes as types
from tuned_kernels.runtime.registry import is_operation
from tuned_kernels.tuning.only import Only, signature_of

# Parts of a case that are not drawn: which values, which sort of case, and which variant.
CARRIED = ("seed", "invalid", "huge", "grad", "forced", "dispatched", "unsampled", "calls")


@dataclass(frozen=True)
class Drawn:
    """A case with every feature settled."""

    draw: Draw
    case: Case
    arguments: Arguments
    out: str | None = None
    stream: str = "default"
    deterministic: bool = False
    invalid: Invalid | None = None
    backward: Backward | None = None


@dataclass(frozen=True, eq=False)
class Subject:
    """`reproducer` holds the source text of whatever `check` needs to find this subject again.

    With `forced`, every case runs under that one configuration.
    """

    function: Callable[..., Any]
    spec: Spec
    dtypes: Sequence[torch.dtype]
    only: Callable[..., object] | None = None
    invalid: bool = False
    reproducer: Reproducer | None = None
    grad: bool = False
    forced: ForcedConfig | None = None

    @property
    def as_given(self) -> Callable[..., Any]:
        """`function` also uses the result, if the spec says how."""
        return vars(self.function)["__wrapped__"] if self.spec.used else self.function

    @cached_property
    def is_ours(self) -> bool:
        return is_operation(self.as_given, self.spec.name)

    @property
    def name(self) -> str:
        """That of an op of ours includes its namespace."""
        own = getattr(self.function, "__name__", self.spec.name)
        return self.spec.name if self.is_ours else str(own)

    @cached_property
    def float8_dtypes(self) -> tuple[torch.dtype, ...]:
        """Those that our op takes besides its spec's. A case or a claim must ask for them."""
        return types.FLOAT8 if self.is_ours and float8.stores_float8(self.spec) else ()

    def draw(self, given: Case, pick: Picker = first_option) -> Drawn:
        # float32 is the simplest: a fault that survives shrinking to it is not about precision.
        dtypes = sorted(self.dtypes, key=lambda dtype: dtype is not torch.float32)
        dtypes += [
            x for x in self.float8_dtypes if types.name(x) == given.get("dtype") and x not in dtypes
        ]
        draw = Draw(given, dtypes, extended=self.is_ours, pick=pick)
        if (narrow := draw.dtype) not in self.float8_dtypes:
            return self._drawn(draw, given)
        draw.dtype, draw.dtypes = float8.STAND_IN, tuple(self.spec.dtypes)
        drawn = self._drawn(draw, given)
        return replace(drawn, arguments=float8.arguments_in(narrow, drawn.arguments))

    def _drawn(self, draw: Draw, given: Case) -> Drawn:
        carried = {name: given[name] for name in CARRIED if name in given}
        if self.forced:
            carried["forced"] = tuple(self.forced)
        if "invalid" in given:
            invalid = self.spec.errors[given["invalid"]]
            arguments = invalid.arguments(draw)
            return Drawn(draw, {**draw.case, **carried}, arguments, invalid=invalid)
        if "huge" in given:
            arguments = self.spec.huge[given["huge"]](draw)
            return Drawn(draw, {**draw.case, **carried}, arguments)

        if given.get("grad"):
            arguments = (self.spec.gradient_cases or self.spec.cases)(draw)
            backward, arguments = Backward.drawn(draw, arguments, self.spec.strict_gradient)
            return Drawn(draw, {**draw.case, **carried}, arguments, backward=backward)
        arguments = self.spec.cases(draw)
        takes_out = self.spec.out and not arguments.mutates and self._takes_out
        takes_out &= arguments.takes_out
        out = draw.choice("out", (*[None] * 14, *OUT_KINDS)) if takes_out else None
        stream = draw.choice("stream", (*["default"] * 10, "side", "another GPU's"))
        deterministic = self.is_ours and not self.spec.repeats and draw.flag("deterministic")
        return Drawn(draw, {**draw.case, **carried}, arguments, out, stream, deterministic)

    def parse_case(self, case: Case) -> Drawn:
        """A case from the user. With a slip in it, another case would pass in its place."""
        if not isinstance(case, dict):
            raise TypeError(f"case must be a dict, as a failure prints it, not {case!r}")
        drawn = self.draw(case)
        for name, label in case.items():
            if name not in drawn.case:
                hint = suggest(str(name), drawn.case)
                raise ValueError(f"case: this case has no feature {name!r}. {hint}")
            if repr(label) != repr(drawn.case[name]):
                is_size = name in drawn.draw.least_sizes
                options = [drawn.case[name]] if is_size else drawn.draw.options[name]
                hint = suggest(repr(label), set(map(repr, options)))
                raise ValueError(f"case: {name!r} cannot be {label!r} here. {hint}")
        return drawn

    def why_uncallable(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """A kernel declines the arguments that it has no parameters for."""
        if signature := signature_of(self.function):
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                return f"its signature: {error}"
        return None

    def claims(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return self._only is None or self._only(args, kwargs)

    @cached_property
    def _only(self) -> Only | None:
        return None if self.only is None else Only(self.only)

    @cached_property
    def _takes_out(self) -> bool:
        signature = signature_of(self.function)
        if signature is None:
            return False
        return "out" in signature.parameters
