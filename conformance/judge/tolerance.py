"""How close a solution must come, and whether the usual tolerance would tell anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from conformance.bounds import Inputs, Judge, Verify, is_inexact
from conformance.comparison import Wrong, compare, widened
from conformance.engine.worker import untimed
from conformance.oracles.measured import allowing_tf32, measured

# The `rtol` and `atol` of FlashInfer-Bench, and of KernelBench's leaderboard.
USUAL = 1e-2
# The measured bound keeps a few dozen results in double precision.
_MOST_MEASURED = {"cpu": 1 << 21, "cuda": 1 << 25}
_SHARE_OF_TIES = 1e-3


class Tolerance:
    """The checker's measured bound, with TF32 allowed. It remembers what a solution has needed."""

    def __init__(self, device: torch.device) -> None:
        self._most = _MOST_MEASURED[device.type]
        self.needs_tf32 = self.was_coarse = False

    def __call__(self, inputs: Inputs) -> Verify:
        is_vast = max(each.numel() for each in (*inputs.tensors, *inputs.native)) > self._most
        bounds = cache(lambda tf32: (allowing_tf32(measured) if tf32 else measured)(inputs))

        def verify(got: Sequence[Tensor]) -> None:
            _require_shapes(got, inputs.native)
            with untimed():
                try:
                    if not is_vast:
                        return self._verify_closely(got, inputs.native, bounds)
                except Wrong as wrong:
                    hint = f"\nIt would pass allclose at {USUAL:g}." * _passes(got, inputs.native)
                    raise Wrong(wrong.kind, wrong.message + hint) from None
                except Exception:
                    pass  # The reference does not run in double precision, or memory ran out.
                self.was_coarse = True
                return verify_coarsely(got, inputs.native)

        return verify

    def _verify_closely(
        self, got: Sequence[Tensor], native: Sequence[Tensor], bounds: Callable[[bool], Verify]
    ) -> None:
        try:
            bounds(self.needs_tf32)(got)
        except Wrong:
            if self.needs_tf32 or not is_coarsely_right(got, native):
                raise
            bounds(True)(got)
            self.needs_tf32 = True


def forgiving_rounding(judge: Judge, usual: Sequence[Tensor]) -> Judge:
    """An error also passes if it is no more than the rounding of the problem's `usual` results.

    On tiny values `expf(x) - 1` has few right digits, and no model would notice.
    """
    floors = [
        2 * torch.finfo(x.dtype).eps * float(x.float().abs().mean()) if x.is_floating_point() else 0
        for x in usual
    ]

    def forgiving(inputs: Inputs) -> Verify:
        def verify(got: Sequence[Tensor]) -> None:
            for own, theirs, floor in zip(got, inputs.native, floors, strict=True):
                if not torch.allclose(widened(own.to(theirs.device)), widened(theirs), 0, floor):
                    return judge(inputs)(got)
            return None

        return verify

    return forgiving


def verify_coarsely(got: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Against one run of the reference. Unlike `allclose`, it scales with the result."""
    _require_shapes(got, expected)
    for own, theirs in zip(got, expected, strict=True):
        if not is_inexact(theirs):
            if (own.to(theirs.device) != theirs).sum() > _SHARE_OF_TIES * theirs.numel():
                compare(own, theirs)
            continue
        wide = theirs.to(torch.float32) if theirs.itemsize < 4 else theirs
        share = max(USUAL, 4 * torch.finfo(theirs.dtype).eps)
        size = wide.abs().nan_to_num_(0.0, 0.0)
        allowed = size.add_(size.mean()).mul_(share)
        compare(own.to(wide.dtype), wide, allowed, rule=f"{share:.0%} of it and of the mean")


def is_coarsely_right(got: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    try:
        verify_coarsely(got, expected)
    except Wrong:
        return False
    return True


def degeneracy(first: Sequence[Tensor], second: Sequence[Tensor]) -> str | None:
    """Given the reference's results on two draws of the inputs."""
    if not all(each.numel() for each in first):
        return None
    impostors = {
        "zeros": [each.new_zeros(()).expand_as(each) for each in first],
        "a constant": [each.float().mean().expand_as(each) for each in first],
        "a result that ignores the inputs": [*first],
    }
    for name, impostor in impostors.items():
        if _passes(impostor, second):
            return f"The problem is degenerate: {name} would pass allclose at {USUAL:g}."
    return None


def _require_shapes(got: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    if [each.shape for each in got] != [each.shape for each in expected]:
        raise Wrong("form", "its results do not have the reference's shapes")


def _passes(got: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        own.shape == theirs.shape
        and torch.allclose(own.to(theirs.device).float(), theirs.float(), USUAL, USUAL)
        for own, theirs in zip(got, expected, strict=True)
    )
