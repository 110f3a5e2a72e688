"""Where honest kernels part ways on NaN and infinity, so that a reference's way binds nobody."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.bounds import Inputs
from conformance.oracles.perturbation import PRODUCTS
from tuned_kernels import _torch_compat as compat

_aten = torch.ops.aten


class _Convention(compat.ModeWithoutDynamo):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_applied = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if (changed := self.changed(func.overloadpacket, args, result)) is None:
            return result
        self.has_applied = True
        return changed

    def changed(self, op: Any, args: Sequence[Any], result: Any) -> Tensor | None:
        raise NotImplementedError


class _RowWithNoScore(_Convention):
    """A fused softmax takes a row with no finite score for one that is all masked."""

    def changed(self, op: Any, args: Sequence[Any], result: Any) -> Tensor | None:
        if op not in (_aten._softmax, _aten._safe_softmax):
            return None
        return result.masked_fill_(~args[0].isfinite().any(args[1], keepdim=True), 0)


class _MaskIsAdded(_Convention):
    """PyTorch's attention masks by adding -inf, which does not hide a NaN or +inf."""

    def changed(self, op: Any, args: Sequence[Any], result: Any) -> Tensor | None:
        if op is _aten.masked_fill and isinstance(args[2], float) and args[2] == -math.inf:
            return result.masked_fill_(~(args[0] < math.inf), math.nan)
        if op is _aten.where and len(args) == 3 and all(map(torch.is_tensor, args)):
            for fill, kept in (args[1:], args[:0:-1]):
                if fill.numel() == 1 and fill == -math.inf:
                    return result.masked_fill_(~(kept < math.inf), math.nan)
        return None


class _InfiniteFactor(_Convention):
    """A kernel pads its tiles with zeros. An infinite weight that meets those makes NaN."""

    def changed(self, op: Any, args: Sequence[Any], result: Any) -> Tensor | None:
        factors = args[1:3] if op in (_aten.addmm, _aten.baddbmm) else args[:2]
        if op is _aten.mul and all(map(torch.is_tensor, factors)):
            factors = [each for each in factors if each.shape != result.shape]
        elif op not in PRODUCTS:
            return None
        if any(each.isinf().any() for each in factors):
            return result.masked_fill_(result.isinf(), math.nan)
        return None


def has_an_infinite_factor(inputs: Inputs) -> bool:
    return _results_by(_InfiniteFactor(), inputs) is not None


def by_other_conventions(inputs: Inputs) -> Iterator[Sequence[Tensor]]:
    """The results in double precision by each convention that the reference could differ from."""
    for convention in (_RowWithNoScore(), _MaskIsAdded(), _InfiniteFactor()):
        if (results := _results_by(convention, inputs)) is not None:
            yield results


def _results_by(convention: _Convention, inputs: Inputs) -> Sequence[Tensor] | None:
    dense = (each for each in inputs.wide.tensors if each.layout == torch.strided)
    if all(each.isfinite().all() for each in dense):
        return None
    fresh = inputs.wide.mapped(lambda leaf: leaf)
    with sdpa_kernel(SDPBackend.MATH), convention:
        results = fresh.native
    return results if convention.has_applied else None
