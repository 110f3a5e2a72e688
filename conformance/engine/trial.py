"""One case's inputs on a device, and everything that is checked each time a kernel runs on them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import tuned_kernels
from conformance import layouts
from conformance.bounds import Inputs, Verify, as_outputs, named_results, output_name, with_writes
from conformance.comparison import (
    POISONS,
    UNWRITTEN,
    Wrong,
    compare,
    first_line,
    resolved,
    same_bits,
)
from conformance.engine.allocation_tracker import AllocationTracker
from conformance.engine.devices import is_usable
from conformance.engine.guarded_memory import Placed, is_far, shares_storage
from conformance.engine.worker import untimed
from conformance.oracles import float8
from conformance.recipes import Arguments, Recipe
from conformance.spec import ForeignSpec, Spec, written_by
from conformance.values import normal
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import dtypes, sparsity

# What is passed as `out=`. With the last two, an error is as right as the right values.
OUT_KINDS = ("contiguous", "transposed", "sliced", "offset", "resized", "an input", "overlapping")
REFUSED = "the reference, which raised"
WROTE_OUTSIDE = "it wrote outside"
# Larger cases are generated and judged where they run, as the CPU would take minutes.
_LARGE_ELEMENTS = 1 << 21
_SPLIT_ELEMENTS = 1 << 27
# A few milliseconds: longer than any wrapper takes to reach its launch.
_SIDE_STREAM_DELAY_CYCLES = 8_000_000


class BadSpec(Exception):
    """The reference, not the kernel, failed."""


class Trial:
    """`strict` adds the promises that only our own ops make: PyTorch's strides, and no torch.

    `result_elements` tells of a case that is large though its inputs are small, as distances are.
    """

    def __init__(
        self,
        spec: Spec,
        arguments: Arguments,
        device: torch.device,
        *,
        seed: int,
        strict: bool,
        out: str | Recipe | Sequence[Recipe] | None = None,
        result_elements: int = 0,
    ) -> None:
        spec = float8.spec_for(arguments, spec) if strict else spec
        self._spec, self._arguments, self._device, self._strict = spec, arguments, device, strict
        elements = sum(each.numel for each in arguments.recipes)
        is_large = elements and max(elements, result_elements) > _LARGE_ELEMENTS
        self._home = device if is_large else torch.device("cpu")
        self._placed = {each: Placed(each, device, POISONS[seed % 2]) for each in arguments.recipes}
        self.refill(seed)
        self.args, self.kwargs = arguments.made_with(lambda each: self._placed[each].tensor, device)
        # The caller's tensors that the first results are written to.
        self._targets = [self._placed[arguments.mutates].tensor] if arguments.mutates else []
        self._written = written_by(spec, self.args, self.kwargs)
        self._own_outs: list[Placed] = []
        self.may_refuse = False
        if out is not None:
            self._add_out(out)

    @property
    def tensors(self) -> list[Tensor]:
        return [placed.tensor for placed in self._placed.values()]

    @property
    def writes_in_place(self) -> bool:
        return bool(self._written or (self._targets and not self._own_outs))

    def expect(self) -> None:
        """Runs the reference now rather than at the first result. Raises `BadSpec` if it fails."""
        for out, like in zip(self._own_outs, self._expected, strict=False):
            if out.recipe.dtype != like.dtype:
                raise BadSpec(f"out is not of the result's dtype, {dtypes.name(like.dtype)}")
        _ = self._verify

    def refusal(self) -> str | None:
        """Why the reference does not take these arguments, if it does not."""
        versions = list(map(compat.version_of, self._inputs.tensors))
        state = torch.get_rng_state()
        try:
            with untimed():
                _ = self._inputs.named
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = re.sub(r"\d+", "N", first_line(error))[:100]
            return f"{REFUSED} {type(error).__name__}: {reason}"
        if isinstance(self._spec, ForeignSpec):
            self._require_a_pure_reference(versions, state)
            if not self._inputs.named:
                return "the reference, which returned nothing, while mutates= names nothing"
        return None

    def _require_a_pure_reference(self, versions: Sequence[int], state: Tensor) -> None:
        """Given the inputs' versions and the generator's state from before it ran."""
        now = map(compat.version_of, self._inputs.tensors)
        for recipe, before, after in zip(self._placed, versions, now, strict=False):
            if before != after:
                raise ValueError(
                    f"the reference wrote to {recipe.name}. Name what the op writes to in mutates=."
                )
        has_drawn = not torch.equal(state, torch.get_rng_state())
        if has_drawn and not all(map(same_bits, self._expected, replace(self._inputs).native)):
            raise ValueError(
                "the reference draws random numbers, so no kernel can match it. "
                "If it is a module with dropout, call .eval() on it."
            )

    @property
    def out_fits(self) -> bool:
        """False once new values have changed the shape of a result that goes to a fixed `out`."""
        return all(
            out.shape == like.shape
            for out, like in zip(self._targets, self._expected, strict=False)
        )

    def refill(self, seed: int) -> None:
        """New values in the same memory."""
        with untimed():
            for placed in self._placed.values():
                placed.fill(seed, self._home)
        for cached in ("_inputs", "_verify"):
            self.__dict__.pop(cached, None)
        self._verified: Sequence[Tensor] | None = None

    def restore(self) -> None:
        """Undoes whatever a run wrote to its arguments."""
        for placed in self._memory:
            placed.restore()

    def run(
        self, function: Callable[..., Any], *, poison: int | None, side_stream: bool = False
    ) -> Sequence[Tensor]:
        """The outputs, after every check. With no `poison`, the call runs unobserved."""
        try:
            return self._run(function, poison, side_stream)
        except Wrong as wrong:
            if poison != POISONS[0] or wrong.kind != "values" or "got nan" not in wrong.message:
                raise
            # This poison reads as NaN, which a kernel may also compute. The other tells which.
            try:
                self._run(function, POISONS[1], side_stream)
            except Wrong as again:
                if UNWRITTEN in again.message:
                    raise again from None
            raise

    def _run(
        self, function: Callable[..., Any], poison: int | None, side_stream: bool
    ) -> Sequence[Tensor]:
        kwargs, targets = dict(self.kwargs), self._targets
        if "out" in kwargs and not targets:
            targets = [torch.empty_like(each) for each in as_outputs(kwargs["out"])]
            kwargs["out"] = _as_out(targets)
        versions = [None if each.is_inference() else compat.version_of(each) for each in targets]
        tracker = None if poison is None else AllocationTracker(poison)
        try:
            with self._on_side_stream() if side_stream else nullcontext(), tracker or nullcontext():
                result = function(*self.args, **kwargs)
            self.wait()
            self.check_memory(tracker, [*targets, *self._written.values()])
            result = with_writes(result, self._written)
            is_open_about_it = getattr(function, "used_vendor", False)
            if self._strict and tracker and tracker.work and not is_open_about_it:
                raise Wrong("torch", f"torch did some of the work: {', '.join(tracker.work)}")
            outputs = as_outputs(result)
            for written in zip(outputs, targets, versions, strict=False):
                self._check_target(*written)
            outputs = (
                *(each.clone() for each in targets[: len(outputs)]),
                *outputs[len(targets) :],
            )
        except BaseException:
            if is_usable(self._device):
                self.restore()
            raise
        if targets or self._written:
            self.restore()
        self._check_outputs(list(named_results(result)), outputs, wrote_target=bool(targets))
        return outputs

    def wait(self) -> None:
        """Waits for the kernel, and raises what it left behind."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            tuned_kernels.synchronize()

    def check_memory(
        self, tracker: AllocationTracker | None, targets: Sequence[Tensor] = ()
    ) -> None:
        self.check_allocations(tracker)
        for placed in self._memory:
            target = next((each for each in targets if shares_storage(placed.tensor, each)), None)
            if change := placed.change(apart_from=target):
                raise Wrong("memory", change)

    def check_allocations(self, tracker: AllocationTracker | None) -> None:
        for memory, shape in tracker.allocations if tracker else ():
            if breach := memory.breach():
                raise Wrong("memory", f"{WROTE_OUTSIDE} a new tensor of shape {shape}: {breach}")

    @property
    def _memory(self) -> list[Placed]:
        return [*self._placed.values(), *self._own_outs]

    @cached_property
    def _inputs(self) -> Inputs:
        twins = {recipe: placed.on(self._home) for recipe, placed in self._placed.items()}
        args, kwargs = self._arguments.made_with(twins.__getitem__, self._home)
        kwargs.pop("inplace", None)  # A reference changes no input.
        return Inputs(self._spec.reference, args, kwargs, self._strict)

    @property
    def _expected(self) -> tuple[Tensor, ...]:
        """The reference's outputs, whose shapes, dtypes and strides are the right ones."""
        with _blaming_reference():
            return self._inputs.native

    @cached_property
    def _verify(self) -> Verify:
        with _blaming_reference():
            return self._spec.judge(self._inputs)

    def _add_out(self, kind: str | Recipe | Sequence[Recipe]) -> None:
        if kind == "resized":
            empties = [
                torch.empty(0, dtype=like.dtype, device=self._device) for like in self._expected
            ]
            self.kwargs["out"] = _as_out(empties)
            return
        if isinstance(kind, str):
            may_alias = kind not in layouts.LAYOUTS and len(self._expected) == 1
            if may_alias and (alias := self._alias(kind, self._expected[0])) is not None:
                self._targets, self.kwargs["out"], self.may_refuse = [alias], alias, True
                return
            arrange = layouts.LAYOUTS.get(kind, layouts.LAYOUTS["contiguous"]).arrange
            kind = [
                Recipe("out", tuple(like.shape), like.dtype, *arrange(tuple(like.shape)), normal)
                for like in self._expected
            ]
        self._own_outs = [
            Placed(replace(each, name="out"), self._device, POISONS[0]) for each in as_outputs(kind)
        ]
        self._targets = [each.tensor for each in self._own_outs]
        self.kwargs["out"] = _as_out(self._targets)

    def _alias(self, kind: str, like: Tensor) -> Tensor | None:
        """An `out` that is one of the inputs, or that crosses one in another order."""
        for recipe, placed in self._placed.items():
            tensor = placed.tensor
            if recipe.dtype != like.dtype or recipe.lazy or recipe.on_host or is_far(recipe):
                continue
            if kind == "an input" and tensor.shape == like.shape and all(recipe.strides):
                return tensor
            if kind == "overlapping" and tensor.is_contiguous() and like.numel() <= recipe.numel:
                reverse = layouts.dense(like.shape, range(like.ndim)[::-1])
                return tensor.as_strided(like.shape, reverse.strides)
        return None

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The inputs arrive late, on another stream: a launch anywhere else finds zeros."""
        for placed in self._placed.values():
            if placed.tensor.is_cuda:
                placed.blank()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(torch.cuda.Stream(self._device)):
            compat.cuda_sleep(_SIDE_STREAM_DELAY_CYCLES)
            self.restore()
            yield

    def _check_target(self, returned: object, target: Tensor, version: int | None) -> None:
        if not isinstance(returned, Tensor) or returned.data_ptr() != target.data_ptr():
            raise Wrong("out", "it did not return the tensor that it was to write to")
        if self._strict and target.numel() and compat.version_of(target) == version:
            raise Wrong("out", "it wrote to a caller's tensor without raising its version")

    def _check_outputs(
        self, results: Sequence[tuple[str, Any]], outputs: Sequence[Any], *, wrote_target: bool
    ) -> None:
        if self._arguments.split:
            self._check_in_pieces(outputs)
            return
        with _blaming_reference():
            expected = self._inputs.named
        if len(results) != len(expected):
            raise Wrong("form", f"it returned {len(results)} results, not {len(expected)}")
        for (own_name, got), (name, like) in zip(results, expected, strict=True):
            if own_name.partition("[")[2] != name.partition("[")[2]:
                raise Wrong("form", f"it returned a {own_name}, and the reference a {name}")
            if self._is_rounded_as_it_may_be(got):
                like = like.to(got.dtype)
            _check_form(name, got, like, self._device)
            if isinstance(like, Tensor) and not wrote_target:
                for parts in zip(as_outputs(got), as_outputs(like), strict=True):
                    self._check_placement(name, *parts)
        if not (self._verified and all(map(same_bits, outputs, self._verified))):
            self._verify(outputs)
            self._verified = [resolved(output).clone() for output in outputs]

    def _is_rounded_as_it_may_be(self, got: object) -> bool:
        may_round = isinstance(self._spec, ForeignSpec) and self._spec.may_round_result
        return may_round and isinstance(got, Tensor) and got.dtype is self.args[0].dtype

    def _check_placement(self, name: str, got: Tensor, like: Tensor) -> None:
        is_view = any(shares_storage(each, like) for each in self._inputs.tensors)
        aliased = [
            r.name for r, placed in self._placed.items() if shares_storage(placed.tensor, got)
        ]
        if aliased and not is_view:
            raise Wrong("alias", f"the {name} shares memory with {aliased[0]}")
        if not self._strict:
            return
        if is_view and not aliased:
            raise Wrong("alias", f"the {name} is a copy, where PyTorch's is a view")
        steps = zip(got.shape, got.stride(), like.stride(), strict=True)
        if got.numel() and any(size > 1 and ours != theirs for size, ours, theirs in steps):
            raise Wrong(
                "strides",
                f"the {name} has strides {list(got.stride())}, and PyTorch's {list(like.stride())}",
            )

    def _check_in_pieces(self, outputs: Sequence[Tensor]) -> None:
        split, rows = self._arguments.split, self._arguments.split[0].shape[0]
        if any(len(output) != rows for output in outputs):
            raise Wrong("form", f"the result has {len(outputs[0])} rows, and should have {rows}")
        step = max(_SPLIT_ELEMENTS * rows // max(outputs[0].numel(), split[0].numel), 1)
        for start in range(0, rows, step):
            piece = slice(start, start + step)
            tensors = {
                recipe: placed.tensor[piece] if recipe in split else placed.tensor
                for recipe, placed in self._placed.items()
            }
            inputs = Inputs(self._spec.reference, *self._arguments.made_with(tensors.__getitem__))
            for output, like in zip(outputs, inputs.native, strict=True):
                _check_form("result", output[piece], like, self._device)
            try:
                self._spec.judge(inputs)([output[piece] for output in outputs])
            except Wrong as wrong:
                raise Wrong(wrong.kind, f"from row {start:,} on, {wrong.message}") from None


def _as_out(tensors: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _check_form(name: str, got: Any, like: Any, device: torch.device) -> None:
    if not isinstance(got, kind := Tensor if isinstance(like, Tensor) else type(like)):
        raise Wrong("form", f"the {name} is a {type(got).__name__}, not a {kind.__name__.lower()}")
    if kind is not Tensor:
        return
    form = _form(got)
    for what, wanted in (_form(like) | {"device": device}).items():
        if form[what] != wanted:
            raise Wrong("form", f"the {name} has {what} {form[what]}, and the reference's {wanted}")


def _form(tensor: Tensor) -> dict[str, object]:
    form: dict[str, object] = {"shape": list(tensor.shape), "dtype": dtypes.name(tensor.dtype)}
    form |= {"layout": tensor.layout, "device": tensor.device}
    if sparsity.is_sparse(tensor):
        *indices, values = sparsity.parts(tensor)
        form["values of shape"] = list(values.shape)
        form["indices of shapes"] = [list(each.shape) for each in indices]
        form["indices of dtypes"] = dtypes.names(tuple(each.dtype for each in indices))
        form["is_coalesced"] = tensor.is_sparse and tensor.is_coalesced()
    return form


def check_repeat(first: Sequence[Tensor], second: Sequence[Tensor], circumstance: str) -> None:
    for number, pair in enumerate(zip(second, first, strict=True)):
        try:
            if not same_bits(*pair):
                compare(*pair, name=output_name(number, len(first)), rule="the first run's bits")
        except Wrong as wrong:
            raise Wrong("repeat", f"{circumstance}: {wrong.message}") from None


@contextmanager
def _blaming_reference() -> Iterator[None]:
    try:
        with untimed():
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise BadSpec(
            f"the reference, which is called in float64 too, raised {type(error).__name__}: {error}"
        ) from error
