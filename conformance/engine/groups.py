"""How a subject's cases are divided into groups, each of which is one test, and how many it has."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from conformance.draw import Case
from conformance.engine.subject import Subject
from conformance.engine.templates import fully_crossed
from conformance.layouts import LAYOUTS
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.op import OPS

DEPTHS = ("quick", "full")

# Every kernel takes contiguous tensors, and a far one costs gigabytes of a GPU.
_SHARES = {"contiguous": 4.0, "far": 0.25}
_CASES_PER_CHECK = 360
# In our own suite, a case runs under several variants, and each is a new kernel to compile.
_OUR_CASES_PER_SHARE = 1
_FULL_DEPTH_FACTOR = 3
_MANY_CALLS = 140  # More than a signed byte counts.
_GRADIENT_CASES_PER_CHECK = 120
# At the default depth, these answer for float8 in their kernel templates.
_FLOAT8_TEMPLATES = (
    *("add", "sum", "cumsum", "softmax", "cross_entropy", "batch_norm"),
    *("sort", "topk", "searchsorted", "unique", "cov", "cdist", "conv2d"),
)


@dataclass(frozen=True)
class Group:
    """`count` cases that have the features in `pins`.

    An "accepted" group pins nothing and goes wherever the kernel lets it. A "variants" group draws
    until each variant has run.
    """

    id: str
    sort: Literal["layout", "invalid", "huge", "accepted", "variants", "gradient"]
    pins: Case
    count: int


def groups(subject: Subject, depth: str, *, every_variant: bool) -> list[Group]:
    name, found = subject.spec.name, []
    is_our_suite = subject.is_ours and every_variant
    for pins, count in _layouts(subject, depth, is_our_suite):
        found.append(Group(f"{name}-{pins['dtype']}-{pins['layout']}", "layout", pins, count))
    for sort, labels in (
        ("invalid", subject.spec.errors if subject.invalid else ()),
        ("huge", subject.spec.huge),
    ):
        for label in labels:
            pins = {sort: label, "layout": "contiguous"}
            group_id = f"{name}-{sort}-{label.replace(' ', '_')}"
            found.append(Group(group_id, "huge" if sort == "huge" else "invalid", pins, 1))
    if not is_our_suite:
        pins = {"dtype": dtypes.name(subject.dtypes[0]), "layout": "contiguous", "extent": "small"}
        found.append(Group(f"{name}-many_calls", "layout", {**pins, "calls": _MANY_CALLS}, 1))
        found.append(Group(f"{name}-accepted", "accepted", {}, 100))
    elif variants_of(name):
        found.append(Group(f"{name}-variants", "variants", {}, 400))
    found += _gradients(subject, depth, is_our_suite)
    return [*found, *_in_float8(subject, depth)] if is_our_suite else found


def runs_at(group: Group, depth: str, device: torch.device) -> bool:
    return group.sort != "huge" or (depth, device.type) == ("full", "cuda")


def variants_of(name: str, device: torch.device | None = None) -> set[tuple[str, str]]:
    """The variants that a spec answers for: its op's, and those of helper ops named `name/...`.

    With a `device`, only those that can run there.
    """
    ops = (op for op in OPS.values() if op.name.partition("/")[0] == name)
    return {
        (op.name, variant.name)
        for op in ops
        for variant in op.variants.values()
        if device is None or variant.runs_on(backend_for(device))
    }


def _layouts(subject: Subject, depth: str, is_our_suite: bool) -> Iterator[tuple[Case, int]]:
    ordered = sorted(subject.dtypes, key=lambda dtype: dtype is not torch.float32)
    names = list(map(dtypes.name, ordered))
    is_light = is_our_suite and subject.spec.light
    if is_light and depth == "quick":
        own = list(_of_a_sibling(subject.spec.name, names))
        if subject.spec.name not in fully_crossed():
            yield from own
            return
        for dtype, layout in itertools.product(names, LAYOUTS):
            # A sampled configuration is a kernel that no other case shares.
            cell: Case = {"dtype": dtype, "layout": layout}
            yield cell if (cell, 1) in own else {**cell, "unsampled": True}, 1
        return
    shares = {layout: _SHARES.get(layout, 1.0) for layout in LAYOUTS}
    unit = _CASES_PER_CHECK / len(names) / sum(shares.values())
    unit = _OUR_CASES_PER_SHARE if is_our_suite else unit
    factor = _FULL_DEPTH_FACTOR if depth == "full" else 1
    for dtype, (layout, share) in itertools.product(names, shares.items()):
        count = math.ceil(share if is_light else unit * share * factor)
        yield {"dtype": dtype, "layout": layout}, count


def _of_a_sibling(name: str, dtype_names: Sequence[str]) -> Iterator[tuple[Case, int]]:
    """Siblings take the other layouts between them, each with every other dtype."""
    others = list(LAYOUTS)[1:]
    for number, dtype in enumerate(dtype_names):
        # The other layouts meet the other variants.
        yield {"dtype": dtype, "layout": "contiguous", "dispatched": True}, 1
        turn = zlib.crc32(name.encode()) + number
        if number == 0 or turn % 2:
            yield {"dtype": dtype, "layout": others[turn % len(others)]}, 1


def _in_float8(subject: Subject, depth: str) -> Iterator[Group]:
    """The two formats take the layouts in turn. PyTorch cannot read a negated float8."""
    name, formats = subject.spec.name, list(map(dtypes.name, subject.float8_dtypes))
    layouts = [each for each in LAYOUTS if each != "lazy"]
    turn, count = zlib.crc32(name.encode()), 1
    if depth != "full":
        layouts = layouts[: name in _FLOAT8_TEMPLATES]
    elif name in _FLOAT8_TEMPLATES or name in fully_crossed():
        count = 2
    else:
        layouts = [layouts[0], layouts[1 + turn % len(layouts[1:])]]
    for number, layout in enumerate(layouts if formats else ()):
        pins = {
            "dtype": formats[(turn + number) % 2],
            "layout": layout,
            "unsampled": depth != "full",
        }
        yield Group(f"{name}-{pins['dtype']}-{layout}", "layout", pins, count)


def _gradients(subject: Subject, depth: str, is_our_suite: bool) -> Iterator[Group]:
    """Our own suite takes float32 and one other dtype, unless it is at full depth."""
    inexact = [each for each in (*dtypes.FLOATS, *dtypes.COMPLEX) if each in subject.dtypes]
    inexact.sort(key=lambda dtype: dtype is not torch.float32)
    name, pins = subject.spec.name, {"grad": True}
    count = _GRADIENT_CASES_PER_CHECK // max(len(inexact), 1)
    count *= _FULL_DEPTH_FACTOR if depth == "full" else 1
    if is_our_suite:
        # Each of the kernels that it runs meets every variant under its own name.
        count, pins = 6 if depth == "full" else 1, {**pins, "dispatched": True}
        if depth != "full" and inexact[1:]:
            inexact = [inexact[0], inexact[1 + zlib.crc32(name.encode()) % len(inexact[1:])]]
    for dtype in map(dtypes.name, inexact if subject.grad else ()):
        yield Group(f"{name}-{dtype}-gradient", "gradient", {"dtype": dtype, **pins}, count)
