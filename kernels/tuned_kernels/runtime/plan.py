"""A plan: everything about a call that its metadata fixes, bound so that a launch is quick."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import torch

from tuned_kernels.runtime.arguments import Variable
from tuned_kernels.runtime.backend import Extent
from tuned_kernels.runtime.codegen import Function
from tuned_kernels.runtime.guards import add_guards
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.overlap import overlap
from tuned_kernels.runtime.sources import Kernel, Launch
from tuned_kernels.runtime.variant import Choice

if TYPE_CHECKING:
    from tuned_kernels.runtime.op import Call

# Takes a call's operands, options and `out`, and returns its result.
Runner = Callable[[tuple[Any, ...], tuple[Any, ...], torch.Tensor | None], torch.Tensor]


class Plan:
    """Holds no tensor. Nothing is compiled or loaded until a runner is asked for."""

    def __init__(self, call: Call, choice: Choice) -> None:
        self.choice = choice
        self.backend = call.backend
        self._op, self._problem = call.op, call.problem
        self._given_out = call.destination.out
        self._inputs = [
            each
            for each in call.inputs
            if isinstance(each, TensorInfo) and each.slot not in self._problem.encoders
        ]
        self.launches: Sequence[Launch] = ()
        self._scratch: Sequence[int] = ()
        if not self._problem.is_empty:
            variant = call.variants[choice.variant]
            self.launches = variant.launches(self._problem, choice.config)
            self._scratch = variant.scratch(self._problem)

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches]

    @cached_property
    def run(self) -> Runner:
        """Runs any call like the one that was planned, and trusts that it is one."""
        function = self._start()
        for each in self._inputs:
            function.add(f"slot{each.slot} = operand{each.slot}.data_ptr()")
        if self._given_out:
            function.add(f"slot{self._given_out.slot} = out.data_ptr()")
        return self._finish(function)

    def guarded(self, call: Call) -> Runner:
        """A runner for the cache: it returns None unless its call is like `call`."""
        function = self._start()
        add_guards(function, call)
        return self._finish(function)

    def _start(self) -> Function:
        function = Function()
        count = self._problem.output.slot
        function.add(f"if len(operands) != {count}: return None")
        names = "".join(f"operand{slot}, " for slot in range(count))
        function.add(f"({names}) = operands")
        return function

    def _finish(self, function: Function) -> Runner:
        backend, output = self.backend, self._problem.output
        function.add("if {faults}.ready: {wait}()", faults=backend.faults, wait=backend.synchronize)
        for slot, encode in self._problem.encoders.items():
            function.add(f"slot{slot} = {{encode}}(operand{slot})", encode=encode)

        if self._given_out is None:
            if allocate := self._problem.allocate:
                function.add("out = {allocate}(operands)", allocate=allocate)
            else:
                backend.add_allocation(function, "out", output.shape, output.strides, output.dtype)
            function.add(f"slot{output.slot} = out.data_ptr()")
        elif self._given_out.shape != output.shape:
            function.add("return {rerun}(operands, options, out)", rerun=self._resize_and_rerun)
            return function.build()
        else:
            self._add_overlap_checks(function)
            function.add("{bump_version}((out,))", bump_version=torch._C._increment_version)

        extents = {each.slot: Extent(each.span_bytes, writable=False) for each in self._inputs}
        written = Variable("out.nbytes") if self._problem.allocate else output.span_bytes
        extents[output.slot] = Extent(written, writable=True)
        for number, size in enumerate(self._scratch):
            # Freed on return, which is safe: torch reuses memory in stream order.
            slot = self._problem.scratch_slot(number)
            backend.add_allocation(function, f"scratch{number}", (size,), (1,), torch.uint8)
            function.add(f"slot{slot} = scratch{number}.data_ptr()")
            extents[slot] = Extent(size, writable=True)

        backend.build(self.kernels)
        for launch in self.launches:
            backend.add_launch(function, launch, extents)
        if os.environ.get("KERNELS_SYNC", "0") not in ("", "0"):
            function.add("{wait}()", wait=backend.synchronize)
        function.add("return out")
        return backend.on_device(function.build())

    def _add_overlap_checks(self, function: Function) -> None:
        """Overlap depends on addresses, so it is the one check that each `out=` call repeats."""
        name, output, in_place = self._op.operation, self._problem.output, self._problem.in_place
        inputs = {each.slot: each for each in self._inputs}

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
        self, operands: tuple[Any, ...], options: tuple[Any, ...], out: torch.Tensor
    ) -> torch.Tensor:
        name, output = self._op.operation, self._problem.output
        mismatch = f"{name}: out has shape {list(out.shape)} and the result {list(output.shape)}"
        for each in self._inputs:
            if operands[each.slot].untyped_storage() is out.untyped_storage():
                raise RuntimeError(
                    f"{mismatch}, and out cannot be resized: it shares memory with {each.name}"
                )
        if out.numel():
            warnings.warn(f"{mismatch}, so out is resized", UserWarning, stacklevel=5)
        out.resize_(output.shape).as_strided_(output.shape, output.strides)
        return self._op.run(operands, options, out)
