"""How far a reference's result moves with the errors of single precision, sums in any order too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.bounds import Answer, drift, growth, is_inexact
from conformance.comparison import finite_or_zero, widened
from conformance.oracles.perturbation import NORMS, SUMS
from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import TorchDispatchMode, tree_map

_aten = torch.ops.aten
_WITH_A_SUM_INSIDE = (*NORMS, _aten._log_softmax)


class _ScaledSums(TorchDispatchMode):
    """Scales every sum. No change to a norm's input has the effect that rounding its mean has."""

    def __init__(self, factor: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._factor, self.has_scaled = factor, False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.overloadpacket in _WITH_A_SUM_INSIDE:
            with self:
                return compat.decomposition_table()[func](*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func.overloadpacket not in SUMS:
            return result
        self.has_scaled = True
        return tree_map(lambda each: each.mul_(self._factor) if is_inexact(each) else each, result)


def _with_sums_moved(answer: Answer) -> Iterator[Tensor]:
    for sign in (1, -1):
        with _ScaledSums(1 + sign * answer.accumulator.eps) as mode:
            rerun = answer.rerun(lambda tensor: tensor)
        if not mode.has_scaled:
            return
        yield rerun


def least_allowance(answer: Answer) -> Tensor:
    """2 ulp of each element, and of its row's mean."""
    typical = torch.finfo(answer.dtype).eps * row_mean(finite_or_zero(answer.exact.abs()))
    return 2 * (answer.ulp + typical) + answer.accumulator.tiny


def allowance(answer: Answer, perturbations: int = 3) -> Tensor:
    """Nothing is known of the op's conditioning, so it is measured on this very input."""
    eps, device = answer.accumulator.eps, answer.exact.device
    # The host would take seconds to draw for a large case.
    generator = torch.Generator(device).manual_seed(0)

    def jostled(tensor: Tensor) -> Tensor:
        drawn = torch.randint(2, tensor.shape, generator=generator, device=device)
        signs = drawn.to(tensor.device) * 2 - 1
        return tensor + tensor.nan_to_num(0.0, 0.0, 0.0) * signs * eps

    reruns = [answer.rerun(jostled) for _ in range(perturbations)]
    reruns += _with_sums_moved(answer)
    reruns = [widened(each) for each in reruns]
    # Such as an infinite weight times what may round to zero from either side.
    is_open = (kinds(torch.stack(reruns)) != kinds(answer.exact)).any(0)
    if answer.dtype.itemsize <= 4:
        single = answer.inputs.with_floats(lambda x: x if x.is_complex() else x.float())
        reruns.append(widened(single.native[answer.number]))
    noise = torch.stack([finite_or_zero((rerun - answer.exact).abs()) for rerun in reruns]).amax(0)
    longest = max((size for tensor in answer.inputs.tensors for size in tensor.shape), default=1)
    magnitude = finite_or_zero(answer.exact.abs())
    # The copies in an expanded dimension are like terms, wherever in the op they are summed.
    steps = (zip(tensor.shape, tensor.stride(), strict=True) for tensor in answer.inputs.tensors)
    copies = max((size for each in steps for size, stride in each if not stride), default=0)
    sums = growth(longest) * (noise + row_mean(noise)) + drift(copies) * noise
    sums += drift(longest) * eps * magnitude
    return (least_allowance(answer) + sums).masked_fill(is_open, torch.inf)


def kinds(tensor: Tensor) -> Tensor:
    """One number for all that is finite, and one each for NaN and the two infinities."""
    return tensor.masked_fill(tensor.isfinite(), 0).nan_to_num(1, 2, 3)


def row_mean(tensor: Tensor) -> Tensor:
    return tensor.mean(-1, keepdim=True) if tensor.ndim else tensor
