"""Checking a kernel's backward pass against autograd on its reference, in double precision."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.bounds import Inputs, as_outputs, is_inexact, with_writes
from conformance.comparison import POISONS, Wrong, first_line, resolved, widened
from conformance.engine import sparse_gradients
from conformance.engine.allocation_tracker import AllocationTracker
from conformance.engine.forcing import Declined, ForcedFunction
from conformance.engine.guarded_memory import Placed
from conformance.engine.subject import Drawn, Subject
from conformance.engine.trial import Trial
from conformance.oracles.conventions import has_an_infinite_factor
from conformance.oracles.gradient_judge import GradientJudge
from conformance.oracles.perturbation import Perturbed
from conformance.oracles.selections import Picks
from conformance.recipes import Recipe
from conformance.spec import ForeignSpec, written_by
from tuned_kernels import _torch_compat as compat

# Beside views, torch may move a 0-d gradient to the CPU, where its operand stood for a number.
_NO_WORK = ("aten.detach", "aten.zeros.", "aten._to_copy")
_REFUSALS_TO_REPEAT = "retain_graph|second time|twice|only once|modified by an inplace operation"


class GradientTrial:
    """`run` is both passes, for `ForcedFunction` to wrap. `verify` judges them."""

    def __init__(self, subject: Subject, drawn: Drawn, trial: Trial) -> None:
        assert drawn.backward
        spec, arguments, seed = subject.spec, drawn.arguments, drawn.case.get("seed", 0)
        self._subject, self._backward, self._trial = subject, (backward := drawn.backward), trial
        self._by_recipe = dict(zip(arguments.recipes, trial.tensors, strict=True))
        self._arguments = arguments
        self._recipes = [r for r, each in self._by_recipe.items() if has_gradient(each)]
        self._recipes = [each for each in self._recipes if not each.frozen]
        self._recipes = self._recipes[backward.arguments]
        # Copies are made here, as the bound would count them among the reference's steps.
        self._on_cpu = {recipe: _copied(each) for recipe, each in self._by_recipe.items()}
        self._inputs = Inputs(spec.reference, *self._made(self._on_cpu.__getitem__))
        results = list(filter(has_gradient, self._inputs.native))[backward.results]
        if not (self._recipes and results):
            raise Declined("it has no float argument, or no float result")
        if not subject.is_ours and has_an_infinite_factor(self._inputs):
            raise Declined("an infinite factor, which has no gradient")
        device = max(trial.tensors, key=lambda each: each.is_cuda).device
        self._incoming = [self._place(each, device, seed + n) for n, each in enumerate(results)]
        self._incoming_on_cpu = [_copied(each.tensor) for each in self._incoming]
        self._change_of_incoming: str | None = None
        self._tracker = AllocationTracker(POISONS[seed % 2])
        self._indices: Sequence[Tensor] = ()
        self._own_indices: Sequence[Tensor] = ()
        self._results: Sequence[Tensor] = ()
        self._picks = Picks()
        has_indices = not all(map(is_inexact, self._inputs.native))
        self._follows_picks = has_indices and isinstance(spec, ForeignSpec)

    def run(self) -> list[Sequence[Tensor | None]]:
        """The gradients from each backward pass."""
        with torch.enable_grad(), _in_this_thread_and_exactly():
            leaves = {r: self._by_recipe[r].detach().requires_grad_() for r in self._recipes}
            given = {**self._by_recipe, **leaves}
            writes = written_by(self._subject.spec, self._arguments.args, self._arguments.kwargs)
            for written in filter(None, (self._arguments.mutates, *writes.values())):
                given[written] = given[written].clone()  # A leaf may not be written.
            join = partial(sparse_gradients.as_sparse, strict=self._subject.is_ours)
            args, kwargs = self._made(given.__getitem__, join, in_place=True)
            with self._tracker:
                result = sparse_gradients.values_of(self._subject.function(*args, **kwargs))
                with compat.disable_current_modes():  # These copies are not the kernel's work.
                    result = with_writes(result, written_by(self._subject.spec, args, kwargs))
                results = as_outputs(result)
                self._results = results
                self._indices = [each for each in results if not is_inexact(each)]
                results = tuple(filter(has_gradient, results))[self._backward.results]
                incoming = [each.tensor for each in self._incoming]
                backward = partial(_gradients, results, [*leaves.values()], incoming)
                found = [backward()] if self._backward.passes == 1 else self._twice(backward)
        self._trial.wait()
        return found

    def _twice(self, backward: Callable[..., Sequence[Tensor | None]]) -> list[Any]:
        """A kernel may refuse to keep its graph, as a compiled one does, but not be wrong."""
        try:
            first = backward(retain_graph=True)
            with compat.disable_current_modes():
                first = [each if each is None else each.clone() for each in first]
                self._change_of_incoming = self._changed_incoming()
                for placed in self._incoming:
                    placed.restore()
            return [first, backward()]
        except RuntimeError as error:
            if self._subject.is_ours or not re.search(_REFUSALS_TO_REPEAT, str(error)):
                raise
            raise Declined("it refuses a second backward pass") from None

    def verify(self, forcing: ForcedFunction) -> None:
        try:
            exact = self._reference(lambda tensor: tensor)
        except (RuntimeError, NotImplementedError) as error:
            raise Declined(f"its reference has no gradient: {first_line(error)}") from None
        try:
            passes = forcing()
        except RuntimeError as error:
            if self._subject.is_ours and "has no backward" in str(error):
                raise Declined("this form of the op has no backward, and says so") from None
            raise
        chosen = [each.cpu() for each in self._indices]
        spec = self._subject.spec
        if spec.picked or spec.aligned or self._picks.follow(self._own_indices, chosen):
            exact = self._reference(lambda tensor: tensor)  # Now that the results are known.
        self._trial.check_allocations(self._tracker)
        work = [each for each in self._tracker.work if not each.startswith(_NO_WORK)]
        if self._subject.is_ours and work and forcing.variants and not forcing.used_vendor:
            raise Wrong("torch", f"torch did some of the work: {', '.join(work)}")

        judge = GradientJudge(
            self._reference,
            None if self._subject.is_ours else partial(self._reference, None),
            exact,
            [recipe.dtype for recipe in self._recipes],
            [*self._inputs.tensors, *self._inputs.native],
            in_halves=self._backward.strict is None,
            tf32=getattr(self._subject.spec.judge, "allows_tf32", False),
        )
        # Values come first, or a kernel that always reuses a buffer would have none of them judged.
        names = [recipe.name for recipe in self._recipes]
        judge.verify(passes[0], names)
        try:
            for again in passes[1:]:
                judge.verify(again, names)
        except Wrong as wrong:
            raise Wrong("second pass", f"in a second backward pass, {wrong.message}") from None
        self._trial.check_memory(None)
        if change := self._change_of_incoming or self._changed_incoming():
            raise Wrong("memory", change)

    def _changed_incoming(self) -> str | None:
        return next(filter(None, (each.change(apart_from=None) for each in self._incoming)), None)

    def _reference(self, change: Callable[[Tensor], Tensor] | None) -> list[Tensor]:
        """The gradients, for inputs and incoming gradients that went through `change`.

        With none, they are computed in the case's own dtypes.
        """

        def changed(tensor: Tensor) -> Tensor:
            return change(widened(tensor)) if change and is_inexact(tensor) else tensor

        def made(recipe: Recipe) -> Tensor:
            leaf = changed(self._on_cpu[recipe]).detach()
            return leaves.setdefault(recipe, leaf.requires_grad_(recipe in self._recipes))

        leaves: dict[Recipe, Tensor] = {}
        incoming = list(map(changed, self._incoming_on_cpu))
        strict = self._backward.strict
        reference = (strict and strict.reference) or self._subject.spec.reference
        reference = self._subject.spec.dense_reference or reference
        if (picked := self._subject.spec.picked) and self._indices:
            reference = partial(picked, self._indices[0].cpu())
        if aligned := self._subject.spec.aligned:
            # Before the op has run, the reference's own signs will do.
            known = self._results or self._inputs.native
            reference = partial(aligned, [_copied(each.detach()) for each in known])
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            inputs = Inputs(reference, *self._made(made, sparse_gradients.as_dense))
            with Perturbed(self._picks) if self._follows_picks else nullcontext():
                outputs = (inputs.wide if change else inputs).native
            if self._subject.spec.dense_reference:
                outputs = sparse_gradients.at_places_of(self._inputs.results, outputs)
            self._own_indices = [each for each in outputs if not is_inexact(each)]
            floats = list(filter(has_gradient, outputs))
            results = floats[self._backward.results]
            if not self._subject.is_ours:
                # An autograd function gets zeros for an unused result, and 0 × NaN is NaN.
                unused = [each for each in floats if not any(each is x for x in results)]
                results, incoming = results + unused, incoming + list(map(torch.zeros_like, unused))
            wanted = [leaves[recipe] for recipe in self._recipes]
            found = _gradients(results, wanted, incoming)
        return [torch.zeros_like(x) if g is None else g for g, x in zip(found, wanted, strict=True)]

    def _made(
        self,
        make: Callable[[Recipe], Tensor],
        join: sparse_gradients.Join | None = None,
        *,
        in_place: bool = False,
    ) -> Any:
        arguments = self._arguments
        if join and self._subject.spec.dense_reference:
            arguments = sparse_gradients.joined(arguments, join)
        args, kwargs = arguments.made_with(make)
        if not in_place:
            kwargs.pop("inplace", None)
        return args, kwargs

    def _place(self, result: Tensor, device: torch.device, seed: int) -> Placed:
        placed = Placed(self._backward.incoming_like(result), device, POISONS[0])
        placed.fill(seed, torch.device("cpu"))
        return placed


def _copied(tensor: Tensor) -> Tensor:
    """On the CPU, where the kernel cannot spoil it."""
    return resolved(tensor).to("cpu", copy=True)


def has_gradient(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.dtype.itemsize > 1


def _gradients(
    results: Sequence[Tensor],
    leaves: Sequence[Tensor],
    incoming: Sequence[Tensor],
    *,
    retain_graph: bool = False,
) -> Sequence[Tensor | None]:
    pairs = [pair for pair in zip(results, incoming, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(leaves)
    attached, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(attached, leaves, grads, retain_graph, allow_unused=True)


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
