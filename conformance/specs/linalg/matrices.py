"""What the specs of linear algebra share: kinds of matrix, batches of them, and their checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import shapes
from conformance.bounds import Inputs, Judge, Verify, drift, growth
from conformance.comparison import compare, require, resolved, widened
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Cases, Invalid, built_in
from conformance.values import Fill, Values, normal
from tuned_kernels._torch_compat import tree_leaves, tree_map_only
from tuned_kernels.runtime.dtypes import COMPLEX

DTYPES = (torch.float32, torch.float64, *COMPLEX)
LinAlgError: type[Exception] = torch.linalg.LinAlgError  # type: ignore[attr-defined]

# Around each size of a group of lanes, and of a panel.
SIDES = (4, 0, 1, 2, 3, 7, 8, 9, 16, 17, 31, 32, 33, 65, 70)
# An iteration does some hundred times the work of a factorisation.
ITERATED_SIDES = (4, 0, 1, 2, 3, 5, 8, 9, 16, 17, 32, 33)
_BATCHES = (3, 1, 2, 17, 130, 0)


def identity(like: Tensor) -> Tensor:
    return torch.eye(*like.shape[-2:], dtype=like.dtype, device=like.device)


def well_conditioned(fill: Fill) -> Tensor:
    noise = fill.gaussian()
    return noise + (2 * fill.width + 4) * identity(noise)


def needing_pivots(fill: Fill) -> Tensor:
    """Well conditioned, with its large entries off the diagonal."""
    noise = fill.gaussian()
    diagonal = identity(noise)
    return noise * (1 - diagonal) + (2 * fill.width + 4) * diagonal.roll(1, 0)


def orthogonal(fill: Fill, rows: int, columns: int) -> Tensor:
    noise = replace(fill, shape=(*fill.shape[:-2], rows, columns)).gaussian()
    return torch.linalg.qr(widened(noise)).Q


def with_spectrum(fill: Fill, spectrum: Callable[[Tensor], Tensor], *, hermitian: bool) -> Tensor:
    """`spectrum` maps evenly spaced numbers from 0 to 1 to singular values, or to eigenvalues."""
    rows, columns = fill.shape[-2:]
    count = min(rows, columns)
    left = orthogonal(fill, rows, count)
    right = left if hermitian and rows == columns else orthogonal(fill, columns, count)
    places = torch.linspace(0, 1, count, dtype=torch.float64, device=left.device)
    return left * spectrum(places) @ right.mH


def ill_conditioned(fill: Fill) -> Tensor:
    """Half of the digits of a solution are lost."""
    eps = torch.finfo(fill.dtype).eps
    return with_spectrum(fill, lambda places: eps ** (places / 2), hermitian=False)


def separated(fill: Fill) -> Tensor:
    """Its singular values are distinct and near 1, so every factor has a modest derivative."""
    return with_spectrum(fill, lambda places: 1.5 - places, hermitian=False)


def separated_and_definite(fill: Fill) -> Tensor:
    return with_spectrum(fill, lambda places: 1.5 - places, hermitian=True)


def rank_deficient(fill: Fill) -> Tensor:
    """A product of small integers, so that no rounding adds to its rank."""
    *batch, rows, columns = fill.shape
    rank = min(rows, columns) // 2
    left, right = (
        (2 * widened(replace(fill, shape=(*batch, size, rank)).gaussian()))
        for size in (rows, columns)
    )
    return _rounded(left) @ _rounded(right).mH


def _rounded(x: Tensor) -> Tensor:
    return torch.complex(x.real.round(), x.imag.round()) if x.is_complex() else x.round()


def mostly_zeros(fill: Fill) -> Tensor:
    """Whole rows, columns and matrices are zero."""
    return fill.gaussian() * fill.one_in(fill.width + 1)


def far_from_one(fill: Fill) -> Tensor:
    """In float32 the squares overflow in some matrices, and vanish in the others."""
    is_vast = replace(fill, shape=(*fill.shape[:-2], 1, 1)).one_in(2)
    return fill.gaussian() * torch.where(is_vast, 1e25, 1e-25)


ANY_MATRIX = (normal, ill_conditioned, rank_deficient, mostly_zeros, far_from_one)


def second_is_zero(fill: Fill) -> Tensor:
    """The first matrix is the identity."""
    matrices = identity(fill.gaussian()).expand(fill.shape).clone()
    matrices[1] = 0
    return matrices


def second_holds_nan(fill: Fill) -> Tensor:
    matrices = well_conditioned(fill)
    matrices[1, -1, 0] = math.nan
    return matrices


def in_triangle(kind: Values, *, upper: bool, diagonal: bool = True) -> Values:
    """NaN stands where the op must not read."""

    def triangle(fill: Fill) -> Tensor:
        whole, unread = kind(fill), torch.ones(fill.shape[-2:], device=fill.generator.device)
        unread = unread.tril(-diagonal) if upper else unread.triu(int(diagonal))
        return whole.to(fill.dtype).masked_fill(unread.bool(), math.nan)

    triangle.__name__ = f"{kind.__name__}, in a triangle"
    return triangle


def side(draw: Draw, name: str, options: Sequence[int] = SIDES) -> int:
    return draw.size(name, options, least=0, most=128)


def rectangle(draw: Draw, options: Sequence[int] = SIDES) -> tuple[int, int]:
    rows = side(draw, "rows", options)
    return rows, rows if draw.flag("square", one_in=3) else side(draw, "columns", options)


def matrices(
    draw: Draw, size: tuple[int, int], kind: Values, *, name: str = "A", cost: int = 1
) -> Recipe:
    """The lead operand. A batch has fewer elements, by the `cost` of each."""
    count = shapes.size_within(draw, "batch", _BATCHES, math.prod(size) * cost, least=0)
    # Repeating the rows of one matrix would make it singular.
    if draw.layout == "expanded":
        return draw.tensor(name, size, values=kind, layout="contiguous").expanded([count])
    batch = draw.choice("batch rank", {1: [count], 0: [], 2: [2, count // 2]})
    return draw.tensor(name, (*batch, *size), values=kind, lead=True)


def differentiable(draw: Draw, *, square: bool = True, kind: Values = separated) -> Recipe:
    """The lead operand in a case of the backward pass."""
    options = (4, 0, 1, 2, 3, 7, 9, 16)
    size = (side(draw, "n", options),) * 2 if square else rectangle(draw, options)
    return matrices(draw, size, kind, cost=30)


def sides(draw: Draw, a: Recipe, rows: int, *, vectors: bool = True, left: bool = True) -> Recipe:
    """Right-hand sides for `a`, of which either may be broadcast over the other."""
    batch = a.shape[:-2]
    if vectors and left and draw.flag("a vector", one_in=4):
        return draw.tensor("B", (*batch, rows))
    count = side(draw, "sides", (2, 1, 5, 37, 0))
    batches = {"alike": batch, "ones": (1,) * len(batch)}
    if draw.extended:  # PyTorch's `lstsq` takes no B of a higher rank.
        batches["wider"] = (2, *batch)
    shape = (*draw.choice("B batch", batches), *((rows, count) if left else (count, rows)))
    return draw.tensor("B", shape)


def is_vector(a: Tensor, b: Tensor) -> bool:
    return b.ndim == 1 or b.shape == a.shape[:-1]


def as_columns(a: Tensor, b: Tensor, tensor: Tensor) -> Tensor:
    """`b` or its solution, as a matrix even if `b` is a vector."""
    return tensor[..., None] if is_vector(a, b) else tensor


def rounding(n: int, dtype: torch.dtype) -> float:
    """The share of Σ|terms| by which a sum of `n` may be off."""
    return (growth(n) + drift(n)) * torch.finfo(dtype).eps


def _padded(x: Tensor) -> Tensor:
    """With a zero after each row, so that an empty one has a largest element."""
    return torch.nn.functional.pad(x, (0, 1))


def largest(x: Tensor, dim: int = -1) -> Tensor:
    return _padded(x.movedim(dim, -1)).amax(-1, keepdim=True).movedim(-1, dim)


def row_sum_norm(a: Tensor) -> Tensor:
    return largest(a.abs().sum(-1, keepdim=True), -2)


def lengths(a: Tensor) -> Tensor:
    """Those of the columns, as a row."""
    return torch.linalg.vector_norm(a, dim=-2, keepdim=True)


def having(properties: Callable[..., None]) -> Judge:
    """`properties(outputs, slack, *args, **kwargs)` gets its tensors in double precision.

    `slack` is the `rounding` of the first operand's longer side.
    """

    def judge(inputs: Inputs) -> Verify:
        wide = inputs.wide.with_floats(resolved)
        first = inputs.tensors[0]
        slack = rounding(max(first.shape[-2:]), first.dtype)

        def verify(got: Sequence[Tensor]) -> None:
            outputs = [widened(each.to(first.device)) for each in got]
            properties(outputs, slack, *wide.args, **wide.kwargs)

        return verify

    return judge


def check_orthogonal(q: Tensor, slack: float, name: str) -> None:
    gram = q.mH @ q
    allowed = gram.real.new_tensor(slack)
    compare(gram, identity(gram).expand(gram.shape), allowed, name=f"{name}ᴴ·{name}", rule="slack")


def check_triangle(x: Tensor, name: str, *, upper: bool) -> None:
    require(x == (x.triu() if upper else x.tril()), x, "a number, or 0 off the triangle", name=name)


def check_solution(x: Tensor, product: Tensor, b: Tensor, norm: Tensor, slack: float) -> None:
    """Each column solves a system within rounding of one whose matrix has that `row_sum_norm`."""
    require(x.isfinite(), x, "a finite number")
    allowed = 2 * slack * norm * largest(x.abs(), -2)
    compare(product, b.expand(product.shape), allowed, name="product A·X", rule="2·slack·‖A‖·‖x‖")


def _plain_copy(x: Tensor) -> Tensor:
    return x.resolve_conj().resolve_neg().contiguous().cpu()


def on_plain_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    """LAPACK's answer on any device: cuSOLVER's has other strides, and is slow on large batches.

    PyTorch hands some layouts straight to LAPACK, whose strides have 32 bits.
    """

    def reference(*args: Any, **kwargs: Any) -> Any:
        device = next(x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        plain = tree_map_only(Tensor, _plain_copy, (args, kwargs))
        return tree_map_only(Tensor, lambda x: x.to(device), function(*plain[0], **plain[1]))

    return reference


Builder = Callable[[Recipe, Draw], Arguments]


def alone(a: Recipe, draw: Draw) -> Arguments:
    return call(a)


def with_sides(a: Recipe, draw: Draw) -> Arguments:
    return call(a, draw.tensor("B", (*a.shape[:-1], 4), layout="contiguous"))


def linalg_spec(
    name: str,
    *,
    operand: str = "A",
    usual: Values = normal,
    build: Builder = alone,
    square: bool = True,
    fails_on: Values | None = None,
    errors: dict[str, Invalid] | None = None,
    **fields: Any,
) -> None:
    """`build` makes a whole call of one matrix, which may hold `usual` values at any size."""

    def of(*shape: int, kind: Values = usual, dtype: torch.dtype | None = None) -> Cases:
        return lambda draw: build(
            draw.tensor(operand, shape, dtype, kind, layout="contiguous"), draw
        )

    refused = {
        "a vector": Invalid(of(3, kind=normal), RuntimeError, names=operand),
        "integers": Invalid(of(3, 3, kind=normal, dtype=torch.int64), RuntimeError, names=operand),
    }
    huge = {"one large matrix": of(600, 600), "many matrices": of(70_001, 3, 3)}
    huge["matrices past shared memory"] = of(3, 260, 260)
    if square:
        refused["not square"] = Invalid(of(3, 4, kind=normal), RuntimeError, names=operand)
    else:
        huge |= {"tall": of(3000, 70), "wide": of(70, 3000)}
    if fails_on:
        refused["one bad matrix"] = Invalid(
            of(2, 3, 3, kind=fails_on), LinAlgError, names=operand, mentions=r"(element|matrix) 1\b"
        )
    pytorchs = getattr(torch.linalg, name, None)
    defaults: dict[str, Any] = {
        "reference": pytorchs and on_plain_copies(pytorchs),
        "baseline": pytorchs,
        "dtypes": DTYPES,
        "out": True,
        "light": True,
        "errors": refused | (errors or {}),
        "huge": huge,
        "gradient_cases": lambda draw: build(differentiable(draw, square=square), draw),
        "fill": lambda **arguments: {operand: usual},
        "typical": lambda draw, rows, width: of(rows // 8, width // 64, width // 64)(draw),
    }
    built_in(f"linalg.{name}", **defaults | fields)
