"""RMS and layer norms over the last dimension, however they are written."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels import layout, rows
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.probing import SCALES, Probe, resembles
from tuned_kernels.integration.patching.swaps import (
    LeftAlone,
    ResultDtypes,
    Swap,
    autocast_dtype,
    in_dtype,
    is_large,
    original_class,
    own_forward,
    swap_in_reach,
    takes,
)
from tuned_kernels.integration.patching.tracing import Trace, with_tensors
from tuned_kernels.integration.patching.trials import Level

RMS_NORM, LAYER_NORM, ADD_NORM = "rms_norm", "layer_norm", "add_norm"
_STEPS_OF_A_NORM = {"rsqrt", "sqrt", "layer_norm", "rms_norm", "norm", "normalize", "std", "var"}
# A norm that names its dimension by a positive number is over the last one at only one rank.
_LEADING_SHAPES = ((3, 2), (5,), (2, 1, 3), (2, 3))


class Norm(NamedTuple):
    """`names` are those of the weight and the bias, as far as it has them."""

    is_centred: bool
    width: int
    eps: float | None
    offset: int
    names: tuple[str, ...]

    def by_torch(self, x: Tensor, *parameters: Tensor) -> Tensor:
        norm: Any = F.layer_norm if self.is_centred else F.rms_norm
        return norm(x, (self.width,), *self._affine(parameters), eps=self.eps)

    def by_kernel(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return self._run(rows.layer_norm if self.is_centred else rows.rms_norm, (x,), parameters)

    def with_sum(self, a: Tensor, b: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        norm = rows.add_layer_norm if self.is_centred else rows.add_rms_norm
        return self._run(norm, (a, b), parameters)

    def _run(self, norm: Any, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Any:
        if self.is_centred:
            return norm(*inputs, (self.width,), *self._affine(parameters), eps=self.eps)
        return norm(*inputs, (self.width,), *parameters, eps=self.eps, weight_offset=self.offset)

    def _affine(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.offset:
            return parameters
        weight, *bias = parameters  # In a half type, adding 1 would round its digits away.
        return weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.offset, *bias


class NormSwap(Swap):
    def __init__(self, norm: Norm, trace: Trace, device: str) -> None:
        self.norm, self._settings, self._device = norm, trace.settings, device
        self._is_one_kernel = len(trace.steps) == 1
        self._always_gives_rows = trace.steps == ["layer_norm"]
        self.kinds = (LAYER_NORM if norm.is_centred else RMS_NORM,)
        self.level = Level.ALL if self._is_one_kernel else Level.SEVERAL_KERNELS
        self._dtypes = ResultDtypes()
        self._alone, self._after_sum = FastPaths(self._run), FastPaths(self._run_after_sum)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if kwargs or len(args) != 1 or (self._is_one_kernel and not is_large(self._device, *args)):
            return None
        if not self._settings.hold_for(module):
            return None
        return self._alone(module, (*args, *map(getattr, repeat(module), self.norm.names)))

    def with_sum(self, module: nn.Module, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
        if self._is_one_kernel and not (is_large(self._device, a) or is_large(self._device, b)):
            return None
        if not self._settings.hold_for(module):
            return None
        return self._after_sum(module, (a, b, *map(getattr, repeat(module), self.norm.names)))

    def _run(self, module: nn.Module, operands: Sequence[Tensor], _: object) -> Tensor | None:
        x, *parameters = operands
        if not (dtype := self._result_dtype(module, x, parameters)):
            return None
        with compat.DisableAutocast():
            if self._always_gives_rows and not _is_row_major(x):
                x = layout.contiguous(x)
            return in_dtype(dtype, self.norm.by_kernel, x, *parameters)

    def _run_after_sum(
        self, module: nn.Module, operands: Sequence[Tensor], _: object
    ) -> tuple[Tensor, Tensor] | None:
        a, b, *parameters = operands
        if not (takes(self._device, a, b) and a.shape == b.shape):
            return None
        are_rows = _is_row_major(a, b)
        if not (are_rows or (self._always_gives_rows and any(map(_is_row_major, (a, b))))):
            return None
        widest = a if a.itemsize >= b.itemsize else b
        dtype = self._result_dtype(module, widest, parameters)
        if not dtype is widest.dtype is torch.promote_types(a.dtype, b.dtype):
            return None
        with compat.DisableAutocast():
            if not are_rows:  # A transposed sum would make every later layer copy it.
                a, b = layout.contiguous(a), layout.contiguous(b)
            return self.norm.with_sum(a, b, *parameters)

    def _result_dtype(
        self, module: nn.Module, x: Tensor, parameters: Sequence[Tensor]
    ) -> torch.dtype | None:
        """None unless the call is one that was checked."""
        shape = (self.norm.width,)
        if not (takes(self._device, x, *parameters) and 1 < x.ndim < 5 and x.shape[-1:] == shape):
            return None
        if not (self._always_gives_rows or _is_row_major(x)):
            return None
        if any(each.shape != shape for each in parameters):
            return None
        key = autocast_dtype(self._device), x.dtype, *[each.dtype for each in parameters]
        return self._dtypes.of(key, lambda: own_forward(module)(module, x.new_ones(1, *shape)))


def norm_and_sum(norm: nn.Module, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
    """`norm(a + b)` and `a + b`, if the norm is swapped and takes them."""
    swap = swap_in_reach(norm)
    return swap.with_sum(norm, a, b) if type(swap) is NormSwap else None


def _is_row_major(*tensors: Tensor) -> bool:
    """Our result is contiguous. A norm that is written out would keep another order."""
    for each in tensors:
        if not each.is_contiguous():
            steps = [step for size, step in zip(each.shape, each.stride(), strict=True) if size > 1]
            if steps != sorted(steps, reverse=True):
                return False
    return True


def recognise(module: nn.Module, trace: Trace, probe: Probe) -> NormSwap | None:
    if not (trace.is_leaf and (_STEPS_OF_A_NORM & {*trace.steps} or is_named_a_norm(module))):
        return None
    if trace.reads_its_mode:
        raise LeftAlone(kind_by_name(module), "it may differ between training and evaluation")
    shapes = [tuple(getattr(module, name).shape) for name in trace.tensors]
    key = original_class(module), trace.settings, trace.tensors, *shapes
    identify = partial(_identify, module, trace, shapes, probe)
    return probe.once(key, lambda: NormSwap(identify(), trace, probe.device))


def is_named_a_norm(module: nn.Module) -> bool:
    """A name decides only what is reported."""
    return "norm" in type(module).__name__.lower()


def kind_by_name(module: nn.Module) -> str:
    name = type(module).__name__.lower()
    return next((f"{x}_norm" for x in ("rms", "batch", "group") if x in name), LAYER_NORM)


def confirm_sum(module: nn.Module, norm: Norm, probe: Probe) -> None:
    def own(a: Tensor, b: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        return _own(module, norm.names, total := a + b, *parameters), total

    calls = ([x, probe.randn(*x.shape), *rest] for x, *rest in _calls(norm, probe))
    key = ADD_NORM, original_class(module), norm
    probe.once(
        key, partial(probe.confirm, ADD_NORM, norm.with_sum, own, itertools.islice(calls, 1))
    )


def _identify(module: nn.Module, trace: Trace, shapes: list[Any], probe: Probe) -> Norm:
    stated = [value for _, value in trace.settings.values if isinstance(value, tuple)]
    extents = {*(shapes or stated)}
    if len(extents) == 1 and len(extent := extents.pop()) == 1 and len(shapes) <= 2:
        for norm in _candidates(trace, extent[0]):
            own = partial(_own, module, norm.names)
            if resembles(norm.by_torch, own, _calls(norm, probe, torch.finfo(torch.float64).eps)):
                kind = LAYER_NORM if norm.is_centred else RMS_NORM
                probe.confirm(kind, norm.by_kernel, own, _calls(norm, probe))
                return norm
    raise LeftAlone(kind_by_name(module), "it is no RMS or layer norm of the last dimension")


def _candidates(trace: Trace, width: int) -> Iterator[Norm]:
    epsilons = [*(each for each in trace.numbers if 0 <= each < 1), None]
    orders = itertools.permutations(trace.tensors)
    for names, is_centred, offset, eps in itertools.product(
        orders, (False, True), (0, 1), epsilons
    ):
        is_possible = eps is not None if is_centred else len(names) < 2
        if is_possible and (names or not offset):
            yield Norm(is_centred, width, eps, offset, names)


def _calls(norm: Norm, probe: Probe, default_eps: float = 1.0) -> Iterator[list[Tensor]]:
    """One has a mean square near the epsilon, where the place of that in the formula shows.

    PyTorch's default depends on the dtype, so a bound from float64 cannot judge a call near it.
    """
    for leading, scale in zip(_LEADING_SHAPES, SCALES, strict=True):
        scale = (norm.eps or default_eps) ** 0.5 if scale < 1 else scale
        x = (probe.randn(*leading, norm.width) + 0.5) * scale
        yield [x, *(probe.randn(norm.width) for _ in norm.names)]


def _own(module: nn.Module, names: Sequence[str], x: Tensor, *parameters: Tensor) -> Tensor:
    return with_tensors(module, dict(zip(names, parameters, strict=True)))(x)
