"""A plan: everything about a call that its metadata fixes, bound so that a launch is quick."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.aliasing import overlap
from tuned_kernels.runtime.arguments import Variable
from tuned_kernels.runtime.backends.base import Extent
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.backends.dump import dump_if_asked
from tuned_kernels.runtime.declaration import Declaration
from tuned_kernels.runtime.faults import is_synchronous
from tuned_kernels.runtime.operands import Operand, Out, TensorInfo
from tuned_kernels.runtime.planning.guards import add_guards, unpack_operands
from tuned_kernels.runtime.promotion import drops_imaginary, warn_of_imaginary
from tuned_kernels.runtime.sources import Kernel, Launch
from tuned_kernels.runtime.variant import Choice, Delegate, Problem
from tuned_kernels.runtime.vendor import delegating

# Takes a call's operands, options and `out`, and returns its result.
PlanFunction = Callable[[tuple[Any, ...], tuple[Any, ...], Out], Any]


class Plan:
    """Holds no tensor. Nothing is compiled or loaded until its function is asked for."""

    delegate: Delegate | None = None  # What a vendor variant runs in place of launches.

    def __init__(
        self,
        op: Declaration[Any],
        problem: Problem,
        inputs: Sequence[Operand],
        given_outs: Sequence[TensorInfo],
        choice: Choice,
        launches: Sequence[Launch],
    ) -> None:
        self.choice, self.launches, self.backend = choice, launches, problem.backend
        self._op, self._problem, self._given_outs = op, problem, given_outs
        self._warns = op.casts and drops_imaginary(inputs, problem.output.dtype)
        tensors = (each for each in inputs if isinstance(each, TensorInfo))
        self._inputs = [each for each in tensors if each.slot not in problem.encoders]
        self._scratch: Sequence[int] = ()
        if not problem.is_empty:
            variant = op.variants[choice.variant]
            self._scratch = variant.scratch(problem, choice.config)
            self.delegate = variant.delegate(problem)
            for each in launches:  # Or an edit to that file would retire no tuned row.
                assert each.kernel.source in variant.sources, f"undeclared: {each.kernel.source}"

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches]

    @cached_property
    def run(self) -> PlanFunction:
        """Runs any call like the one that was planned, and trusts that it is one."""
        return self.appended_to(Function())

    def appended_to(self, function: Function) -> Callable[..., Any]:
        """`function`, ending in `run`'s statements. It must have `run`'s three variables."""
        unpack_operands(function, self._problem.output.slot)
        for each in self._inputs:
            function.add(f"slot{each.slot} = operand{each.slot}.data_ptr()")
        for number, each in enumerate(self._given_outs):
            tensor = f"out[{number}]" if self._problem.others else "out"
            function.add(f"slot{each.slot} = {tensor}.data_ptr()")
        return self._finish(function)

    def guarded(
        self, operands: tuple[Any, ...], options: tuple[Any, ...], out: Out
    ) -> PlanFunction:
        """A function for the cache: it returns None unless its call is like this one."""
        function = Function()
        unpack_operands(function, self._problem.output.slot)
        add_guards(function, operands, options, out)
        if self._op.variants[self.choice.variant].waits:
            function.add("if {capturing}(): return None", capturing=compat.is_stream_capturing)
        return self._finish(function)

    def _finish(self, function: Function) -> PlanFunction:
        backend, outputs = self.backend, self._problem.outputs
        function.add("if {faults}.ready: {wait}()", faults=backend.faults, wait=backend.synchronize)
        if self.delegate and not self._given_outs:
            function.add(
                "return {by}({delegate}, operands, None)", by=delegating, delegate=self.delegate
            )
            return function.build()
        for slot, encode in self._problem.encoders.items():
            function.add(f"slot{slot} = {{encode}}(operand{slot})", encode=encode)

        names = [f"result{number}" for number in range(len(outputs))]
        results = ", ".join(names)
        if not self._given_outs:
            for name, each in zip(names, outputs, strict=True):
                if allocate := self._problem.allocate:
                    function.add(f"{name} = {{allocate}}(operands)", allocate=allocate)
                else:
                    backend.add_allocation(function, name, each.shape, each.strides, each.dtype)
                function.add(f"slot{each.slot} = {name}.data_ptr()")
        elif [each.shape for each in self._given_outs] != [each.shape for each in outputs]:
            function.add("return {rerun}(operands, options, out)", rerun=self._resize_and_rerun)
            return function.build()
        else:
            function.add(f"{results} = out")
            for number, each in enumerate(outputs):
                self._add_overlap_checks(function, each, [*self._inputs, *outputs[:number]])
            function.add(f"{{bump}}(({results},))", bump=compat.increment_version)

        extents = {each.slot: Extent(each.span_bytes, writable=False) for each in self._inputs}
        if updated := self._problem.updated:
            for number, each in enumerate(updated):
                others = [x for x in self._inputs if x not in updated[number:]]
                self._add_overlap_checks(function, each, others)
                extents[each.slot] = Extent(each.span_bytes, writable=True)
            tensors = "".join(f"operand{each.slot}, " for each in updated)
            function.add(f"{{bump}}(({tensors}))", bump=compat.increment_version)
        for name, each in zip(names, outputs, strict=True):
            written = Variable(f"{name}.nbytes") if self._problem.allocate else each.span_bytes
            extents[each.slot] = Extent(written, writable=True)
        for number, size in enumerate(self._scratch):
            # Freed on return, which is safe: torch reuses memory in stream order.
            slot = self._problem.scratch_slot(number)
            backend.add_allocation(function, f"scratch{number}", (size,), (1,), torch.uint8)
            function.add(f"slot{slot} = scratch{number}.data_ptr()")
            extents[slot] = Extent(size, writable=True)

        if self.delegate:
            function.add("{by}({delegate}, operands, out)", by=delegating, delegate=self.delegate)
        if self._warns:
            function.add("{warn}()", warn=warn_of_imaginary)
        backend.build(self.kernels)
        for launch in self.launches:
            backend.add_launch(function, launch, extents)
        if is_synchronous():
            function.add("{wait}()", wait=backend.synchronize)
        function.add(f"return {results}")
        dump_if_asked(f"{self._op.name} {self.choice}", function, self.launches, backend)
        return backend.on_device(function.build())

    def _add_overlap_checks(
        self, function: Function, output: TensorInfo, others: Sequence[TensorInfo]
    ) -> None:
        """Overlap depends on addresses, so it is the one check that each `out=` call repeats."""
        name, inputs = self._op.operation, {each.slot: each for each in others}
        in_place = self._problem.in_place if output is self._problem.output else frozenset()

        @lru_cache(maxsize=16)
        def check(slot: int, distance: int) -> None:
            if not (distance == 0 and slot in in_place) and overlap(output, inputs[slot], distance):
                raise RuntimeError(
                    f"{name}: {output.name} overlaps {inputs[slot].name} in memory, so the result "
                    "would depend on the order of writes. Clone one of them."
                )

        for slot, tensor in inputs.items():
            distance = f"slot{slot} - slot{output.slot}"
            function.add(
                f"if {{before}} < {distance} < {{after}}: {{check}}({slot}, {distance})",
                before=-tensor.span_bytes,
                after=output.span_bytes,
                check=check,
            )

    def _resize_and_rerun(
        self, operands: tuple[Any, ...], options: tuple[Any, ...], out: Any
    ) -> Any:
        given = out if self._problem.others else (out,)
        for tensor, output in zip(given, self._problem.outputs, strict=True):
            if tensor.shape != output.shape:
                self._resize(tensor, output, operands)
        return self._op.run(operands, options, out)

    def _resize(self, out: torch.Tensor, output: TensorInfo, operands: tuple[Any, ...]) -> None:
        name = self._op.operation
        mismatch = f"{name}: out has shape {list(out.shape)} and the result {list(output.shape)}"
        for each in self._inputs:
            if operands[each.slot].untyped_storage() is out.untyped_storage():
                raise RuntimeError(
                    f"{mismatch}, and out cannot be resized: it shares memory with {each.name}"
                )
        if out.numel():
            warnings.warn(f"{mismatch}, so out is resized", UserWarning, stacklevel=6)
        out.resize_(output.shape).as_strided_(output.shape, output.strides)
