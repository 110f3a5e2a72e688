"""`repeat_interleave`, with one count for all slices or a count for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.layout import rules
from tuned_kernels.layout.assembly import Assembly, AssemblyProblem, Region, by_rule, result
from tuned_kernels.layout.tally import Tally
from tuned_kernels.runtime import arguments, faults, layout
from tuned_kernels.runtime.fake import Fake, unknown_size
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_index_dtype,
    common_device,
    describe,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import detached, integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.scan import Offsets

_OP = "repeat_interleave"


def _axis(input: TensorInfo, dim: object) -> int:
    if not input.shape:
        raise IndexError(f"{_OP}: input is 0-d, and has no dim {dim}")
    return wrap_dim(_OP, dim, input)


def _check_total(total: int, output_size: int | None) -> None:
    if output_size not in (None, total):
        raise RuntimeError(f"{_OP}: output_size is {output_size}, and the repeats come to {total}")


class _RepeatEvenly(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        input, (repeats, dim, output_size) = require_tensor(_OP, *operands), options
        if repeats < 0:
            raise RuntimeError(f"{_OP}: repeats must not be negative, and is {repeats}")
        if dim is None:
            cut, shape = len(input.shape), [input.numel * repeats]
        else:
            cut, shape = _axis(input, dim) + 1, list(input.shape)
            shape[cut - 1] *= repeats
        _check_total(shape[0 if dim is None else cut - 1], output_size)
        # The result is a view of `input` expanded along a new dimension.
        split = (*input.shape[:cut], repeats, *input.shape[cut:])
        source = rules.strided(input, (*input.strides[:cut], 0, *input.strides[cut:]))
        region = Region(split, layout.dense_strides(split), source)
        output = result(to, shape, input.dtype, input.device)
        return AssemblyProblem(output=output, regions=[region], sources=[input])


class _Stretch(Assembly):
    """Takes where each slice starts, the total of the repeats, and the input if there is one.

    With no input, slice n holds the number n, in `dtype`.
    """

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        starts, total, *inputs = (require_tensor(_OP, operand) for operand in operands)
        (size, dim, dtype), origin = options, rules.Linear((0,))
        shape, along = [size], rules.Linear((1,))
        if not inputs:
            source, step = rules.ramp(arguments.i64(0), arguments.i64(1), origin, dtype), 1
        elif dim is None:
            source, step = rules.flattened(inputs[0], origin)
        else:
            (input,) = inputs
            shape = [size if d == dim else own for d, own in enumerate(input.shape)]
            along, step = rules.Linear.coordinate(dim, len(shape)), input.strides[dim]
            source = rules.strided(input, [s * (d != dim) for d, s in enumerate(input.strides)])
        expected = arguments.bounds(faults.op_id(_OP), size)
        rule = rules.stretched(along, starts, total, expected, source, step)
        return by_rule(result(to, shape, dtype, starts.device), rule, starts, *inputs)


_evenly = _RepeatEvenly(_OP, operands=("input",), options=("repeats", "dim", "output_size"))
_total = Tally(f"{_OP}/total", "repeats", "TotalLength")
_starts = Offsets(f"{_OP}/starts")
_stretch = _Stretch(
    f"{_OP}/stretch", operands=("starts", "total", "input"), options=("size", "dim", "dtype")
)


def _fake(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Tensor:
    size = unknown_size() if output_size is None else output_size
    if repeats is None or dim is None:
        return input.new_empty(size)
    return input.new_empty(
        [size if n == dim % input.ndim else s for n, s in enumerate(input.shape)]
    )


def _has_counts(input: Tensor, repeats: Any = None, *others: Any, **options: Any) -> bool:
    return isinstance(repeats, Tensor | None)


@operation(
    gradient={_OP: "layout.REPEAT_INTERLEAVE", _stretch.name: "layout.STRETCH"},
    fake=Fake(_fake, when=_has_counts),
)
def repeat_interleave(
    input: Tensor,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Each slice of `input` along `dim`, or each element, repeated, as `torch.repeat_interleave`.

    Given only a vector of repeats, it repeats their positions. The sum of a tensor of repeats is
    read back, which waits for the device, unless `output_size` gives it. Repeats that are then
    negative, or have another sum, are reported as a bad index is.
    """
    size = None if output_size is None else integer(_OP, "output_size", output_size)
    if repeats is None:
        counts = _counts(input)
        if len(counts.shape) != 1:
            raise RuntimeError(f"{_OP}: with no input, repeats must be a vector, not 0-d")
        return _by_counts(input, (), size, None, counts.dtype)
    if not isinstance(repeats, Tensor):
        return _evenly.run((input,), (integer(_OP, "repeats", repeats), dim, size))

    source = require_tensor(_OP, describe(_OP, "input", 0, detached(input)))
    counts = _counts(repeats)
    common_device(_OP, (source, counts))
    dim = None if dim is None else _axis(source, dim)
    slices = source.numel if dim is None else source.shape[dim]
    if counts.numel not in (1, slices):
        raise RuntimeError(
            f"{_OP}: repeats has {counts.numel} entries, and must have one, or one for each of "
            f"the {slices} slices of input"
        )
    return _by_counts(repeats.expand(slices), (input,), size, dim, source.dtype)


def _counts(repeats: object) -> TensorInfo:
    counts = require_tensor(_OP, describe(_OP, "repeats", 0, repeats))
    if len(counts.shape) > 1:
        raise RuntimeError(f"{_OP}: repeats must be a vector, and has shape {list(counts.shape)}")
    check_index_dtype(_OP, counts, NotImplementedError)
    return counts


def _by_counts(
    repeats: Tensor,
    inputs: tuple[Tensor, ...],
    size: int | None,
    dim: int | None,
    dtype: torch.dtype,
) -> Tensor:
    starts = _starts(repeats)
    total = _total.run((repeats,)) if len(repeats) else starts[0]
    # Where there is nothing to read or to write, the kernel cannot be left to check the size.
    if size is None or size <= 0 or not len(repeats):
        found = int(total)
        if found < 0:
            raise RuntimeError(f"{_OP}: repeats must not be negative, and holds {found}")
        _check_total(found, size)
        size = found
    return _stretch.run((starts, total, *inputs), (size, dim, dtype))
