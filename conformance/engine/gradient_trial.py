"""Checking a kernel's backward pass against autograd on its reference, in double precision."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import layouts, values
from conformance.bounds import Inputs, as_outputs, is_inexact
from conformance.comparison import POISONS, Wrong, compare, resolved, widened
from conformance.engine.allocation_tracker import AllocationTracker
from conformance.engine.forcing import Declined, ForcedFunction
from conformance.engine.guarded_memory import Placed
from conformance.engine.subject import Drawn, Subject
from conformance.engine.trial import Trial
from conformance.oracles.gradient_bounds import GRADIENT_RULE, gradient_allowances
from conformance.recipes import Recipe

# Beside views, torch may move a 0-d gradient to the CPU, where its operand stood for a number.
_NO_WORK = ("aten.detach", "aten.zeros.", "aten._to_copy")


class GradientTrial:
    """`run` is both passes, for `ForcedFunction` to wrap. `verify` judges them."""

    def __init__(self, subject: Subject, drawn: Drawn, trial: Trial) -> None:
        assert drawn.backward
        spec, arguments, seed = subject.spec, drawn.arguments, drawn.case.get("seed", 0)
        self._subject, self._backward, self._trial = subject, (backward := drawn.backward), trial
        self._by_recipe = dict(zip(arguments.recipes, trial.tensors, strict=True))
        self._arguments = arguments
        self._recipes = [r for r, each in self._by_recipe.items() if _has_gradient(each)]
        self._recipes = self._recipes[backward.arguments]
        # Copies are made here, as the bound would count them among the reference's steps.
        self._on_cpu = {recipe: resolved(each).cpu() for recipe, each in self._by_recipe.items()}
        self._inputs = Inputs(spec.reference, *self._made(self._on_cpu.__getitem__))
        results = list(filter(is_inexact, self._inputs.native))[backward.results]
        if not (self._recipes and results):
            raise Declined("it has no float argument, or no float result")
        device = max(trial.tensors, key=lambda each: each.is_cuda).device
        self._incoming = [self._place(each, device, seed + n) for n, each in enumerate(results)]
        self._incoming_on_cpu = [each.tensor.cpu() for each in self._incoming]
        self._tracker = AllocationTracker(POISONS[seed % 2])
        self._indices: Sequence[Tensor] = ()

    def run(self) -> Sequence[Tensor | None]:
        with torch.enable_grad(), _in_this_thread_and_exactly():
            leaves = {r: self._by_recipe[r].detach().requires_grad_() for r in self._recipes}
            given = {**self._by_recipe, **leaves}
            if written := self._arguments.mutates:
                given[written] = given[written].clone()  # A leaf may not be written.
            args, kwargs = self._made(given.__getitem__, in_place=True)
            with self._tracker:
                results = as_outputs(self._subject.function(*args, **kwargs))
                self._indices = [each for each in results if not is_inexact(each)]
                results = tuple(filter(is_inexact, results))
                incoming = [each.tensor for each in self._incoming]
                found = _gradients(results[self._backward.results], [*leaves.values()], incoming)
        self._trial.wait()
        return found

    def verify(self, forcing: ForcedFunction) -> None:
        try:
            exact = self._reference(lambda tensor: tensor)
        except (RuntimeError, NotImplementedError) as error:
            raise Declined(f"its reference has no gradient: {error}") from None
        try:
            got = forcing()
        except RuntimeError as error:
            if self._subject.is_ours and "has no backward" in str(error):
                raise Declined("this form of the op has no backward, and says so") from None
            raise
        if self._subject.spec.picked:
            exact = self._reference(lambda tensor: tensor)  # Now that the indices are known.
        self._trial.check_memory(self._tracker)
        for placed in self._incoming:
            if change := placed.change(apart_from=None):
                raise Wrong("memory", change)
        work = [each for each in self._tracker.work if not each.startswith(_NO_WORK)]
        if self._subject.is_ours and work and forcing.variants and not forcing.used_vendor:
            raise Wrong("torch", f"torch did some of the work: {', '.join(work)}")

        involved = [*self._inputs.tensors, *self._inputs.native]
        dtypes = [recipe.dtype for recipe in self._recipes]
        in_halves = self._backward.strict is None
        allowances = gradient_allowances(self._reference, exact, dtypes, involved, in_halves)
        for recipe, own, right, allowed in zip(self._recipes, got, exact, allowances, strict=True):
            if own is None and right.nan_to_num(0.0).any():
                raise Wrong("gradient", f"no gradient reaches {recipe.name}: it was detached")
            if own is not None:
                compare(own, right, allowed, name=f"gradient of {recipe.name}", rule=GRADIENT_RULE)

    def _reference(self, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The gradients, for inputs and incoming gradients that went through `change`."""

        def made(recipe: Recipe) -> Tensor:
            wide = widened(self._on_cpu[recipe])
            wide = change(wide).detach() if is_inexact(wide) else wide
            return leaves.setdefault(recipe, wide.requires_grad_(recipe in self._recipes))

        leaves: dict[Recipe, Tensor] = {}
        incoming = [change(widened(each)) for each in self._incoming_on_cpu]
        strict = self._backward.strict
        reference = (strict and strict.reference) or self._subject.spec.reference
        if (picked := self._subject.spec.picked) and self._indices:
            reference = partial(picked, self._indices[0].cpu())
        with torch.enable_grad():
            outputs = Inputs(reference, *self._made(made)).wide.native
            results = [each for each in outputs if is_inexact(each)][self._backward.results]
            wanted = [leaves[recipe] for recipe in self._recipes]
            found = _gradients(results, wanted, incoming)
        return [torch.zeros_like(x) if g is None else g for g, x in zip(found, wanted, strict=True)]

    def _made(self, make: Callable[[Recipe], Tensor], *, in_place: bool = False) -> Any:
        args, kwargs = self._arguments.made_with(make)
        if not in_place:
            kwargs.pop("inplace", None)
        return args, kwargs

    def _place(self, result: Tensor, device: torch.device, seed: int) -> Placed:
        shape, layout = tuple(result.shape), self._backward.layout
        is_scalar = layout == "one value"
        geometry = ((0,) * len(shape), 0) if is_scalar else layouts.LAYOUTS[layout].arrange(shape)
        recipe = Recipe("the incoming gradient", shape, result.dtype, *geometry, values.normal)
        placed = Placed(recipe, device, POISONS[0])
        placed.fill(seed, torch.device("cpu"))
        return placed


def _has_gradient(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.dtype.itemsize > 1


def _gradients(
    results: Sequence[Tensor], leaves: Sequence[Tensor], incoming: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    pairs = [pair for pair in zip(results, incoming, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(leaves)
    attached, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(attached, leaves, grads, allow_unused=True)


@contextmanager
def _in_this_thread_and_exactly() -> Iterator[None]:
    """Autograd's threads would miss a forced configuration, and convolutions default to TF32."""
    settings: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        settings.fp32_precision = before
