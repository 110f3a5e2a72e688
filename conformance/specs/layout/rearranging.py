"""Specs for ops that join, reorder, repeat, pad or mask a tensor. All are exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Cases, Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, bad_dim, by_bits, huge_by_rows, huge_matrix
from conformance.specs.layout.common import fill_value, moved, plain
from tuned_kernels.runtime.dtypes import NUMBERS

_RANKS = shapes.RANKS[:-1]  # All but 0.


def _moves(name: str, move: Callable[..., Tensor], **fields: Any) -> None:
    """A spec for an op that moves the elements of its first argument, whatever their dtype."""

    def reference(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return by_bits(lambda source: move(source, *args, **kwargs), input)

    defaults = {"reference": reference, "baseline": move, "dtypes": EVERY_DTYPE, "light": True}
    built_in(name, **{**defaults, **fields})


def _refused(
    shape: Shape, *args: Any, names: str, raises: type[Exception] = RuntimeError, **kwargs: Any
) -> Invalid:
    return Invalid(lambda draw: call(plain(draw, *shape), *args, **kwargs), raises, names=names)


def _dims(draw: Draw, rank: int) -> list[int]:
    dims = list(range(rank))
    choices = {"last": [-1], "first": [0], "all": dims[::-1], "every other": dims[::2]}
    return draw.choice("dims", choices) if rank else []


def _joiner(join: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reference(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return by_bits(lambda *each: join(each, dim), *tensors)

    return reference


def _joined(draw: Draw, shape: Shape, shape_of: Callable[[int], Shape]) -> list[Recipe]:
    """More tensors than one launch takes, at times. Only the second may have its own dtype."""
    count = draw.choice("tensors", (2, 2, 3, 1, 5, 70))
    count = count if count * math.prod(shape) < 100_000 else min(count, 2)
    tensors = [moved(draw, shape, "tensor0")]
    for number in range(1, count):
        dtype = None
        if number == 1 and draw.dtype in NUMBERS and draw.flag("mixed dtypes", one_in=4):
            dtype = draw.choice("other dtype", NUMBERS)
        layout = None if number < 3 else "contiguous"
        tensors.append(draw.tensor(f"tensor{number}", shape_of(number), dtype, layout=layout))
    return tensors


def _cat_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw, _RANKS)
    size = shape[dim]
    lengths = draw.choice(
        "lengths", {"equal": [size], "uneven": [size, size // 2 + 1, 1], "with empty": [0, size, 0]}
    )
    tensors = _joined(draw, shape, lambda n: shapes.resized(shape, dim, lengths[n % len(lengths)]))
    if draw.flag("an empty vector", one_in=10):
        tensors.insert(0, plain(draw, 0, name="empty"))
    return call(tensors, dim)


def _stack_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    dim = draw.choice("dim", (0, *range(-len(shape) - 1, len(shape) + 1)))
    return call(_joined(draw, shape, lambda number: shape), dim)


def _join_errors(if_empty: type[Exception], joined: Shape) -> dict[str, Invalid]:
    def pair(draw: Draw, other: Shape = (2, 3)) -> list[Recipe]:
        return [plain(draw, 2, 3, name="first"), plain(draw, *other, name="second")]

    return {
        "no tensors": Invalid(lambda draw: call([]), if_empty, names="tensors"),
        "shapes": Invalid(lambda draw: call(pair(draw, (2, 4))), RuntimeError, names="tensors"),
        "ranks": Invalid(lambda draw: call(pair(draw, (6,))), RuntimeError, names="tensors"),
        "number": Invalid(lambda draw: call([*pair(draw), 1.0]), TypeError, names="tensors"),
        "dim": Invalid(lambda draw: call(pair(draw), 3), IndexError, names="dim"),
        "out of a lower kind": Invalid(
            lambda draw: call(pair(draw), out=plain(draw, *joined, name="out", dtype=torch.bool)),
            TypeError,
            names="out",
        ),
    }


def _huge_cat(draw: Draw) -> Arguments:
    wide = huge_matrix(draw, "wide")
    narrow = plain(draw, wide.shape[0], 5, name="narrow", dtype=wide.dtype)
    return Arguments(([narrow, wide], 1), split=(wide, narrow))


_moves(
    "cat",
    torch.cat,
    reference=_joiner(torch.cat),
    cases=_cat_cases,
    out=True,
    errors={
        **_join_errors(ValueError, (4, 3)),
        "0-d": Invalid(lambda draw: call([plain(draw)]), RuntimeError, names="tensors"),
    },
    huge={"misaligned rows": _huge_cat},
)
_moves(
    "stack",
    torch.stack,
    reference=_joiner(torch.stack),
    cases=_stack_cases,
    out=True,
    errors=_join_errors(RuntimeError, (2, 2, 3)),
)


def _slice_scatter_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw, _RANKS)
    size = shape[dim]
    start = draw.choice("start", {"none": None, "third": size // 3, "1": 1, "-2": -2, "end": size})
    end = draw.choice("end", {"none": None, "-1": -1, "half": size // 2, "beyond": size + 9})
    step = draw.choice("step", (1, 1, 2, 3))
    length = len(range(size)[start:end:step])
    src = moved(draw, shapes.resized(shape, dim, length), "src", lead=False)
    input = moved(draw, shape)
    if draw.layout == "far" and not draw.extended:
        input = plain(draw, *shape)  # PyTorch would copy all the gigabytes between its rows.
    return call(input, src, dim, start, end, step)


def _slice_scatter(input: Tensor, src: Tensor, *where: Any, **named: Any) -> Tensor:
    """On a clone, as PyTorch's result has all the gaps of its input."""
    return by_bits(lambda a, b: torch.slice_scatter(a.clone(), b, *where, **named), input, src)


def _scattered(*where: int | None) -> Cases:
    return lambda draw: call(plain(draw, 3, 4), plain(draw, 1, 4, name="src"), *where)


_moves(
    "slice_scatter",
    torch.slice_scatter,
    reference=_slice_scatter,
    cases=_slice_scatter_cases,
    errors={
        "shapes": Invalid(_scattered(0, 0, 2), RuntimeError, names="src"),
        "step": Invalid(_scattered(0, 0, 1, 0), RuntimeError, names="step"),
        "dim": Invalid(_scattered(2), IndexError, names="dim"),
    },
)


def _flip_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    return call(moved(draw, shape), _dims(draw, len(shape)))


_moves(
    "flip",
    torch.flip,
    cases=_flip_cases,
    errors={
        "dim": _refused((3, 4), [2], names="dim", raises=IndexError),
        "dim twice": _refused((3, 4), [1, -1], names="dims"),
    },
    huge={"rows": huge_by_rows([1], layout="offset")},
)


def _roll_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    input, shift = moved(draw, shape), draw.choice("shift", (1, -1, 0, 3, 16, -37, 100_000))
    if not shape or draw.flag("flattened", one_in=4):
        return call(input, shift)
    dims = _dims(draw, len(shape))
    dims += dims[:1] * draw.flag("a dimension twice", one_in=6)
    return call(input, [shift + number for number in range(len(dims))], dims)


def _roll(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Contiguous, as on CUDA. PyTorch's CPU kernel keeps channels last at times."""
    return by_bits(lambda source: torch.roll(source, *args, **kwargs), input).contiguous()


_moves(
    "roll",
    torch.roll,
    reference=_roll,
    cases=_roll_cases,
    errors={
        "dim": bad_dim(1),
        "more shifts than dims": _refused((3, 4), [1, 2], [0], names="shifts"),
    },
    huge={"rows": huge_by_rows(5, 1)},
)


def _tile_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    counts = draw.choice("counts", ((2,), (3, 1), (2, 3), (1, 2, 1, 1, 2), (), (0, 2), (1, 1)))
    return call(moved(draw, shape), counts)


_moves(
    "tile", torch.tile, cases=_tile_cases, errors={"negative": _refused((3,), [-1], names="dims")}
)


def _repeat_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw)
    input, along = moved(draw, shape), dim if shape and draw.flag("along a dimension") else None
    slices = math.prod(shape) if along is None else shape[dim]
    form = draw.choice("repeats", ("number", "number", "vector", "vector", "0-d", "alone"))
    if form == "number":
        return call(
            input, draw.choice("count", (2, 1, 3, 0, 16 if input.numel < 9999 else 4)), along
        )
    pattern = draw.choice("counts", ((2, 0, 1), (1,), (0, 0, 0, 0, 0, 0, 9), (3, 1), (0,)))
    repeats = draw.index("repeats", () if form == "0-d" else (slices,), 1)
    if form == "0-d" or not all(repeats.strides):
        pattern = pattern[:1]
    repeats = replace(repeats, values=values.listed(*pattern))
    total = sum(pattern) * (slices // len(pattern)) + sum(pattern[: slices % len(pattern)])
    known = {"output_size": total} if draw.flag("output_size") else {}
    return call(repeats, **known) if form == "alone" else call(input, repeats, along, **known)


def _repeat_interleave(input: Tensor, repeats: Any = None, dim: Any = None, **size: int) -> Tensor:
    if repeats is None:
        return torch.repeat_interleave(input.long(), **size).to(input.dtype)
    repeats = repeats.long() if isinstance(repeats, Tensor) else repeats
    return by_bits(lambda source: source.repeat_interleave(repeats, dim, **size), input)


def _repeated(*counts: int, dtype: torch.dtype = torch.int64, **size: int) -> Cases:
    def cases(draw: Draw) -> Arguments:
        repeats = plain(draw, len(counts), name="repeats", dtype=dtype)
        return call(plain(draw, 3, 8), replace(repeats, values=values.listed(*counts)), 0, **size)

    return cases


def _repeats_within(**arguments: Any) -> dict[str, values.Values]:
    """Repeats that come to any `output_size`, as evenly as they can."""
    total = arguments.get("output_size")
    name = "input" if arguments.get("repeats") is None else "repeats"

    def even_shares(fill: values.Fill) -> Tensor:
        if total is None:
            return fill.integers(0, 4)
        slices = arguments[name].numel
        if slices == 1 and name == "repeats":  # One count stands for every slice.
            input, dim = arguments["input"], arguments.get("dim")
            slices = input.numel if dim is None else input.shape[dim]
        return (fill.columns() + total) // max(slices, 1)

    return {name: even_shares}


_moves(
    "repeat_interleave",
    torch.repeat_interleave,
    reference=_repeat_interleave,
    cases=_repeat_cases,
    fill=_repeats_within,
    errors={
        "dim": bad_dim(2),
        "negative number": _refused((3,), -1, names="repeats"),
        "output_size of a number": _refused((3,), 2, output_size=5, names="output_size"),
        "negative count": Invalid(_repeated(2, -1, 2), RuntimeError, names="repeats"),
        "too few counts": Invalid(_repeated(2, 1), RuntimeError, names="repeats"),
        "float counts": Invalid(
            _repeated(1, 1, 1, dtype=torch.float32), NotImplementedError, names="repeats"
        ),
        "output_size too small": Invalid(
            _repeated(2, 1, 2, output_size=4), RuntimeError, names="index"
        ),
        "output_size too large": Invalid(
            _repeated(2, 1, 2, output_size=6), RuntimeError, names="index"
        ),
        "negative count within output_size": Invalid(
            _repeated(2, -1, 2, output_size=3), RuntimeError, names="index"
        ),
    },
)

_MARGINS = ((1, 1), (0, 3), (16, 0), (2, 5), (-1, 2), (3, -2), (-1, -1), (0, 0), (40, 41))


def _pad_cases(draw: Draw) -> Arguments:
    mode = draw.choice("mode", ("constant", "constant", "reflect", "replicate", "circular"))
    if mode == "constant":
        shape = shapes.shape(draw, _RANKS)
        padded = draw.choice("padded dimensions", range(1, min(len(shape), 3) + 1))
    else:
        # PyTorch pads up to three dimensions in these modes, after the channels and any batch.
        shape = tuple(max(size, 1) for size in shapes.shape(draw, (2, 3, 3, 4, 4, 5)))
        counts = [n for n in (len(shape) - 2, len(shape) - 1) if 1 <= n <= 3]
        padded = draw.choice("padded dimensions", counts)
    pad: list[int] = []
    for number, size in enumerate(shape[: -padded - 1 : -1]):
        wanted = draw.choice(f"margins {number}", _MARGINS[: None if size > 8 * number else -1])
        cropped = [max(end, -(max(size - 1, 0) // 2)) for end in wanted]
        kept = size + sum(min(end, 0) for end in cropped)
        widest = {"reflect": size - 1, "circular": kept}.get(mode, 41 if number == 0 else 3)
        pad += [min(end, widest, 41 if math.prod(shape) < 20_000 else 2) for end in cropped]
    if mode == "constant" and draw.flag("a value"):
        value = fill_value(draw)
        return call(moved(draw, shape), pad, value=value.real)
    return call(moved(draw, shape), pad, mode)


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """As on CUDA, only the constant mode keeps channels last."""
    if value is not None:
        return F.pad(input, pad, mode, value)
    numbers = input.view(torch.uint8) if input.dtype is torch.bool else input
    padded = by_bits(lambda source: F.pad(source, pad, mode), numbers)
    padded = padded.view(torch.bool) if input.dtype is torch.bool else padded
    return padded if mode == "constant" else padded.contiguous()


_moves(
    "pad",
    F.pad,
    reference=_pad,
    cases=_pad_cases,
    errors={
        "odd length": _refused((3, 4), [1], names="pad"),
        "too many pairs": _refused((4,), [1, 1, 1, 1], names="pad"),
        "cropping too much": _refused((3, 4), [-3, -2], names="pad"),
        "reflecting too far": _refused((3, 4), [4, 0], "reflect", names="pad"),
        "wrapping twice": _refused((3, 4), [5, 0], "circular", names="pad"),
        "no edge": _refused((3, 0), [1, 1], "replicate", names="pad"),
        "mode": _refused((3, 4), [1, 1], "mirror", names="mode", raises=NotImplementedError),
        "value for reflect": _refused((3, 4), [1, 1], "reflect", 1.0, names="value"),
    },
    huge={"constant": huge_by_rows([3, -1])},
)


def _diagonal(draw: Draw) -> int:
    return draw.choice("diagonal", (0, 0, 1, -1, 5, -17, 40))


def _triangle_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw, (2, 2, 2, 3, 4, 5))
    far = draw.choice("far diagonal", (*[0] * 10, 2**40, -(2**40)))
    return call(moved(draw, shape), far or _diagonal(draw))


for _triangle in (torch.triu, torch.tril):
    _moves(
        _triangle.__name__,
        _triangle,
        cases=_triangle_cases,
        out=True,
        errors={
            "vector": _refused((3,), names="input"),
            "out of another dtype": Invalid(
                lambda draw: call(
                    plain(draw, 2, 2), out=plain(draw, 2, 2, name="out", dtype=torch.complex32)
                ),
                RuntimeError,
                names="out",
            ),
        },
    )


def _diag_cases(draw: Draw) -> Arguments:
    if draw.flag("from a matrix"):
        return call(moved(draw, shapes.shape(draw, (2,))), _diagonal(draw))
    length = draw.size("length", (16, 0, 1, 3, 33, 64, 130), least=0, most=500)
    return call(moved(draw, (length,)), _diagonal(draw))


def _diagflat_cases(draw: Draw) -> Arguments:
    shape = draw.choice(
        "shape", ((16,), (), (4, 4), (33,), (5, 13), (2, 3, 7), (0, 3), (2, 3, 4, 5))
    )
    return call(moved(draw, shape), _diagonal(draw))


_moves(
    "diag",
    torch.diag,
    cases=_diag_cases,
    out=True,
    errors={"three dimensions": _refused((2, 2, 2), names="input")},
)
_moves(
    "diagflat",
    torch.diagflat,
    cases=_diagflat_cases,
    errors={"float offset": _refused((2,), 0.5, names="offset", raises=TypeError)},
)
