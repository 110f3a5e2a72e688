"""A problem's inputs as cases of the checker's, each of which changes one thing at most."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance import layouts, values
from conformance.bounds import Inputs, Judge, as_outputs
from conformance.comparison import Wrong
from conformance.engine.runner import CaseRunner, Outcome
from conformance.engine.subject import Subject
from conformance.engine.trial import BadSpec
from conformance.engine.worker import untimed
from conformance.judge.models import Models, running_on
from conformance.judge.problem import Problem, Sizes, seeded
from conformance.judge.tolerance import Tolerance, forgiving_rounding
from conformance.judge.work import shapes_of, tensors_in
from conformance.recipes import Arguments, Recipe
from conformance.spec import ForeignSpec
from tuned_kernels import _torch_compat as compat

# Each is as aligned as a new tensor is, so that a vector load meets no other fault than strides.
LAYOUTS = ("transposed", "stepped", "channels_last")
# All are finite: no problem says what a NaN or an infinity should give.
VALUES = (
    *(values.normal, values.steep, values.off_centre),
    *(values.tiny, values.small_integers, values.zero_rows),
)
_DRAWS = {"randn", "rand", "randn_like", "rand_like", "normal", "normal_", "uniform_"}
_KEEPS_NO_STRUCTURE = {"_to_copy", "clone", "detach", "mul", "div", "add", "sub"}


class Case(NamedTuple):
    sizes: Sizes
    layout: str | None = None
    values: values.Values | None = None


class _Unstructured(compat.ModeWithoutDynamo):
    """Finds the tensors that are plain noise. A solution may rely on any other's structure."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: dict[int, Tensor] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        operands = [id(each) in self.found for each in tensors_in(args)]
        if name in _DRAWS or (name in _KEEPS_NO_STRUCTURE and operands == [True]):
            self.found[id(result)] = result
        elif compat.schema_of(func).is_mutable:
            for each in tensors_in(result):
                self.found.pop(id(each if (base := compat.base_of(each)) is None else base), None)
        return result


class Cases:
    def __init__(self, problem: Problem, models: Models, tolerance: Tolerance, seed: int) -> None:
        self.problem, self.models, self._tolerance, self._seed = problem, models, tolerance, seed
        self._written: set[int] = set()  # The inputs that the reference itself writes to.
        self._has_run = False

    def drawn(self, sizes: Sizes, seed: int = 0) -> list[Any]:
        """As the problem draws them, on the device."""
        device = self.models.device
        with seeded(self._seed + seed, device), running_on(device):
            inputs = self.problem.inputs(sizes)
        return compat.tree_map(lambda x: x.detach().to(device) if torch.is_tensor(x) else x, inputs)

    def redrawn(self, sizes: Sizes, seed: int, shapes: list[torch.Size]) -> list[Any]:
        """In the first draw's `shapes`. A problem that draws its shapes gives that draw again."""
        for each in (seed, 0):
            if shapes_of(inputs := self.drawn(sizes, each)) == shapes:
                return inputs
        raise BadSpec("it draws the shapes of its inputs from a generator that no seed reaches")

    def expected(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        """One run of the reference, which also shows which inputs it writes to."""
        copies = compat.tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, inputs)
        outputs = as_outputs(self.models.expected(*copies, *self._weights()))
        self._written |= {n for n, x in enumerate(tensors_in(copies)) if compat.version_of(x)}
        self._has_run = True
        return outputs

    def fault_in(self, outputs: Sequence[Tensor], inputs: Sequence[Any]) -> str | None:
        """For a call that the checker did not make."""
        if not self._has_run:
            self.expected(inputs)
        try:
            self._tolerance(Inputs(self._reference, (*inputs, *self._weights()), {}))(outputs)
        except Wrong as wrong:
            return wrong.message
        return None

    def run(self, case: Case) -> Outcome | None:
        """None if the case would be no different from the plain one, or has no finite answer."""
        with _Unstructured() as noise:
            inputs = self.drawn(case.sizes)
        if not self._has_run:
            with untimed():
                self.expected(inputs)
        tensors, draws = tensors_in(inputs), _Draws(self, case.sizes, shapes_of(inputs))
        recipes, is_changed = {}, not (case.layout or case.values)
        for number, each in enumerate(tensors):
            shape, kind = tuple(each.shape), draws.values_of(number)
            strides = torch.empty_like(each, device="meta").stride()
            if case.layout and each.ndim >= max(layouts.LAYOUTS[case.layout].min_rank, 1):
                strides, is_changed = layouts.LAYOUTS[case.layout].arrange(shape).strides, True
            is_plain = id(each) in noise.found and each.is_floating_point() and each.itemsize > 1
            if case.values and is_plain and not is_changed:
                kind, is_changed = case.values, True
            recipes[id(each)] = Recipe(f"input {number}", shape, each.dtype, strides, 0, kind)
        if not is_changed:
            return None
        args = compat.tree_map(lambda each: recipes.get(id(each), each), inputs)
        judge: Judge = self._tolerance
        if case.values:
            judge = forgiving_rounding(judge, self.expected(inputs))
        del inputs, tensors, noise
        return self._checked(args, judge, needs_finite=case.values is not None)

    def _checked(self, args: Sequence[Any], judge: Judge, *, needs_finite: bool) -> Outcome | None:
        weights = [_constant(name, each.values) for name, each in self.models.weights.items()]
        arguments, count = Arguments((*args, *weights)), len(args)

        def solution(*given: Any) -> Any:
            return self.models.solution(*self._sparing(given[:count]))

        def has_an_answer(*given: Any) -> bool:
            return all(x.double().isfinite().all() for x in self.expected(given[:count]))

        spec = ForeignSpec(
            "solution",
            reference=self._reference,
            cases=lambda _: arguments,
            judge=judge,
            repeats=False,  # Many solutions add with atomics.
        )
        subject = Subject(solution, spec, [torch.float32], has_an_answer if needs_finite else None)
        runner = CaseRunner(subject, self.models.device, every_variant=False)
        self.models.raised = None
        outcome = runner.run_case({"seed": self._seed})
        return None if outcome.detail == "only=" else outcome

    def _weights(self) -> list[Tensor]:
        return [each.values.to(self.models.device) for each in self.models.weights.values()]

    def _reference(self, *inputs_and_weights: Any) -> Any:
        return self.models.expected(*self._sparing(inputs_and_weights))

    def _sparing(self, args: Sequence[Any]) -> Sequence[Any]:
        """Either side may write to an input that the reference writes to, so each gets a copy."""
        written = {id(x) for number, x in enumerate(tensors_in(args)) if number in self._written}
        return compat.tree_map(lambda x: x.clone() if id(x) in written else x, args)


class _Draws:
    """The checker fills tensors one by one, and a problem draws its own together."""

    def __init__(self, cases: Cases, sizes: Sizes, shapes: list[torch.Size]) -> None:
        self._draw = partial(cases.redrawn, sizes, shapes=shapes)
        self._left: dict[int, Tensor] = {}

    def values_of(self, number: int) -> values.Values:
        def as_the_problem_draws_them(fill: values.Fill) -> Tensor:
            if number not in self._left:
                inputs = self._draw(fill.generator.initial_seed())
                self._left = dict(enumerate(tensors_in(inputs)))
            return self._left.pop(number)

        return as_the_problem_draws_them


def _constant(name: str, weight: Tensor) -> Recipe:
    shape = tuple(weight.shape)
    return Recipe(name, shape, weight.dtype, *layouts.dense(shape), lambda _: weight)
