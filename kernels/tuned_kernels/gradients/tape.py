"""What autograd keeps of a call, and finding its gradients from that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.gradients.steps import Saved, Step
from tuned_kernels.gradients.tensors import fitted, is_empty, zero
from tuned_kernels.runtime.op import Op

# Their `out` is no operand, and is overwritten.
_OVERWRITING = ("copy_", "fill_")
# The shape, dtype and device of an input. A number has none.
Kind = tuple[Sequence[int], Any, Any]


def kinds_of(inputs: Sequence[Any]) -> list[Kind]:
    return [
        (each.shape, each.dtype, each.device) if isinstance(each, Tensor) else ((), None, None)
        for each in inputs
    ]


class Tape(NamedTuple):
    """If a call `writes`, its first input is the tensor written. `first` is that of an operand.

    The steps read the operands in the slots `reads`, and the `results` of those numbers.
    """

    op: Op[Any]
    steps: Sequence[Step]
    forward: Callable[..., tuple[Any, ...]] | None
    writes: bool
    first: int
    reads: frozenset[int]
    results: frozenset[int]
    has_conditions: bool

    @classmethod
    def of(cls, op: Op[Any], steps: list[Step], forward: Any, writes: bool) -> Tape:
        reads = frozenset().union(*[step.reads for step in steps])
        results = frozenset().union(*[step.results for step in steps])
        first, has_conditions = int(op.name in _OVERWRITING), any(x.only_for for x in steps)
        return cls(op, steps, forward, writes, first, reads, results, has_conditions)

    def gradients(
        self,
        kinds: Sequence[Kind],
        needs: Sequence[bool],
        options: Sequence[Any],
        kept: Sequence[Any],
        grads: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """One for each input. `kept` has a place for each operand, and then for each result."""
        found: list[Tensor | None] = [None] * len(kinds)
        if [each for each in grads if each is not None and not is_empty(each.shape)]:
            shapes = [shape for shape, _, _ in kinds[self.first :]]
            saved = Saved(kept[: len(shapes)], shapes, options, kept[len(shapes) :], grads)
            # Autocast has had its say, in the dtypes that were saved.
            with compat.DisableAutocast():
                for step in self.steps:
                    places = [self.first + slot for slot in step.slots]
                    if not [at for at in places if needs[at] and not is_empty(kinds[at][0])]:
                        continue
                    for place, grad in zip(places, step.run(saved), strict=False):
                        if needs[place] and grad is not None:
                            found[place] = fitted(grad, *kinds[place])
        # Where a view was written, autograd would take None for the gradient of its whole base.
        return [
            zero(*kind) if is_needed and grad is None else grad
            for grad, kind, is_needed in zip(found, kinds, needs, strict=True)
        ]
