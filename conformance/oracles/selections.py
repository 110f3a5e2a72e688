"""Steps that pick elements by rank, such as `topk`. Among near ties, any pick is right."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.comparison import require
from tuned_kernels import _torch_compat as compat


@dataclass(frozen=True)
class Selection:
    """One such step of the exact run. `indices` have the rank of `scores`, and pick along `dim`."""

    scores: Tensor
    dim: int | None
    indices: Tensor
    is_sorted: bool

    @classmethod
    def of(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Selection:
        parameters = compat.schema_of(func).arguments
        given = {each.name: each.default_value for each in parameters}
        given |= {each.name: arg for each, arg in zip(parameters, args, strict=False)} | kwargs
        scores, dim, indices = args[0].clone(), given["dim"], indices_in(result).clone()
        if dim is None:
            scores, indices = scores.flatten(), indices.flatten()
        elif indices.ndim < scores.ndim:
            indices = indices.unsqueeze(dim)
        return cls(scores, dim, indices, given.get("sorted", True))

    @property
    def ranks(self) -> Tensor:
        return self.scores.argsort(dim=self.dim or 0, stable=True).argsort(self.dim or 0)

    def picked(self, scores: Tensor, indices: Tensor) -> Tensor:
        return scores.reshape(self.scores.shape).gather(self.dim or 0, indices)

    def redone(self, result: Any, scores: Tensor, indices: Tensor) -> Any:
        """The step's `result`, had it picked `indices`."""
        as_given = indices.reshape(indices_in(result).shape).clone()
        if isinstance(result, Tensor):
            return as_given
        return self.picked(scores, indices).reshape(as_given.shape), as_given

    def permitted(self, got: Tensor, uncertainty: Tensor, name: str) -> Tensor:
        """A kernel's indices in the form of ours. Raises `Wrong` unless a rounding gives them."""
        dim, indices = self.dim or 0, got.to(self.indices).reshape(self.indices.shape)
        size = self.scores.shape[dim]
        require((indices >= 0) & (indices < size), indices, f"an index below {size}", name=name)
        ordered = indices.sort(dim).values
        is_new = ordered.diff(
            dim=dim, prepend=ordered.narrow(dim, 0, min(ordered.shape[dim], 1)) - 1
        )
        require(is_new != 0, ordered, "each index once", name=name)

        theirs, ours = indices, self.indices
        if not self.is_sorted:
            theirs, ours = (
                x.gather(dim, self.picked(self.scores, x).argsort(dim)) for x in (theirs, ours)
            )
        own, best = self.picked(self.scores, theirs), self.picked(self.scores, ours)
        slack = self.picked(uncertainty, theirs) + self.picked(uncertainty, ours)
        # Where a NaN ranks differs between honest kernels.
        has_nan = self.scores.isnan().any(dim, keepdim=True)
        holds = (own == best) | ((own - best).abs() <= slack) | has_nan
        require(
            holds, theirs, "the index of an element that is, or may round to, this rank", name=name
        )
        return indices


def indices_in(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[1]


class Picks:
    """Makes a reference's selections pick as a kernel did, where their indices are results.

    In its first run it only finds which selections those are.
    """

    def __init__(self) -> None:
        self._own: dict[int, Tensor] = {}
        self._picks: dict[int, Tensor] = {}

    def follow(self, expected: Sequence[Tensor], got: Sequence[Tensor]) -> bool:
        """Given the integer results of that run and of the kernel. Says whether any differs."""
        pairs = list(zip(expected, got, strict=False))
        for number, own in self._own.items():
            for right, chosen in pairs:
                is_result = torch.equal(right.flatten().long(), own.flatten())
                if is_result and chosen.shape == right.shape:
                    self._picks[number] = chosen.to(own).reshape(own.shape)
        return any(not torch.equal(each, self._own[n]) for n, each in self._picks.items())

    def __call__(self, number: int, kind: str, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if kind != "selection":
            return result
        selection = Selection.of(func, args, kwargs, result)
        self._own.setdefault(number, selection.indices)
        picks = self._picks.get(number)
        if picks is None or picks.shape != selection.indices.shape:
            return result
        last = selection.scores.shape[selection.dim or 0] - 1
        return selection.redone(result, args[0], picks.clamp(0, last))
