"""Specs for eigenvalues, singular values, and the functions of a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.bounds import Answer, Inputs, Verify, within
from conformance.comparison import compare, require, widened
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, StrictGradient
from conformance.specs.common import some_values
from conformance.specs.linalg.matrices import (
    ANY_MATRIX,
    ITERATED_SIDES,
    as_columns,
    check_orthogonal,
    differentiable,
    far_from_one,
    having,
    identity,
    ill_conditioned,
    in_triangle,
    is_vector,
    largest,
    lengths,
    linalg_spec,
    matrices,
    mostly_zeros,
    on_plain_copies,
    rank_deficient,
    rectangle,
    rounding,
    second_holds_nan,
    separated_and_definite,
    side,
    sides,
    well_conditioned,
    with_sides,
    with_spectrum,
)
from conformance.values import Fill, Values, listed, normal, ones, tiny
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS

_ITERATION_COST = 10


def _iterated(draw: Draw, kind: Values, *, square: bool = False) -> Recipe:
    size = (side(draw, "n", ITERATED_SIDES),) * 2 if square else rectangle(draw, ITERATED_SIDES)
    return matrices(draw, size, kind, cost=_ITERATION_COST)


def _hermitian(a: Tensor, *, upper: bool = False) -> Tensor:
    beside = a.triu(1) if upper else a.tril(-1)
    return beside + beside.mH + a.diagonal(0, -2, -1).real.diag_embed()


def clustered(fill: Fill) -> Tensor:
    """Its eigenvalues are -1, 0 and 1, to within rounding."""
    return with_spectrum(fill, lambda places: (2 * places - 1).round(), hermitian=True)


def graded(fill: Fill) -> Tensor:
    eps = torch.finfo(fill.dtype).eps
    return with_spectrum(fill, lambda places: eps**places, hermitian=True)


def _eigh_cases(draw: Draw) -> Arguments:
    kind = draw.choice("values", (normal, clustered, graded, ones, mostly_zeros, far_from_one))
    triangle = draw.choice("UPLO", ("L", "U"))
    return call(_iterated(draw, in_triangle(kind, upper=triangle == "U"), square=True), triangle)


def _is_eigh(got: Sequence[Tensor], slack: float, a: Tensor, UPLO: str = "L") -> None:
    (values, vectors), a = got, _hermitian(a, upper=UPLO.upper() == "U")
    require(values.isfinite(), values, "a finite number", name="eigenvalues")
    require(values == values.sort().values, values, "ascending order", name="eigenvalues")
    check_orthogonal(vectors, 4 * slack, "V")
    allowed = 4 * slack * largest(values.abs())[..., None]
    product = vectors * values[..., None, :] @ vectors.mH
    compare(product, a, allowed, name="product V·Λ·Vᴴ", rule="4·slack·‖A‖")


def _phases(*pairs: tuple[Tensor, Tensor]) -> Tensor:
    """What turns the columns of the second of each pair towards those of the first."""
    overlap = sum((own.conj() * given).sum(-2, keepdim=True) for given, own in pairs)
    assert isinstance(overlap, Tensor)
    return overlap / overlap.abs()


def _aligned_eigh(got: Sequence[Tensor], a: Tensor, UPLO: str) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(a, UPLO)
    return values, vectors * _phases((got[1], vectors))


linalg_spec(
    "eigh",
    cases=_eigh_cases,
    gradient_cases=lambda draw: call(
        differentiable(draw, kind=separated_and_definite), draw.choice("UPLO", ("L", "U"))
    ),
    aligned=_aligned_eigh,
    judge=having(_is_eigh),
    fails_on=second_holds_nan,
)


def _svd_cases(draw: Draw) -> Arguments:
    a = _iterated(draw, draw.choice("values", (*ANY_MATRIX, clustered, ones)))
    return call(a, full_matrices=draw.flag("full"))


def _is_svd(got: Sequence[Tensor], slack: float, a: Tensor, *_: Any, **options: Any) -> None:
    u, values, vh = got
    is_sorted = values == values.abs().sort(descending=True).values
    require(is_sorted & values.isfinite(), values, "a descent to 0", name="singular values")
    check_orthogonal(u, 4 * slack, "U")
    check_orthogonal(vh.mH, 4 * slack, "V")
    count, allowed = values.shape[-1], 4 * slack * largest(values)[..., None]
    product = u[..., :count] * values[..., None, :] @ vh[..., :count, :]
    compare(product, a, allowed, name="product U·S·Vh", rule="4·slack·‖A‖")


def _aligned_svd(got: Sequence[Tensor], a: Tensor, full_matrices: bool) -> tuple[Tensor, ...]:
    u, values, vh = torch.linalg.svd(a, full_matrices)
    phases = _phases((got[0], u), (got[2].mH, vh.mH))
    return u * phases, values, vh * phases.mH


linalg_spec(
    "svd",
    cases=_svd_cases,
    gradient_cases=lambda draw: call(differentiable(draw, square=False), full_matrices=False),
    aligned=_aligned_svd,
    judge=having(_is_svd),
    square=False,
    fails_on=second_holds_nan,
)


class _Truncated(NamedTuple):
    """A matrix without its small singular values. Each field has the rank of the matrix."""

    inverse: Tensor
    values: Tensor
    rank: Tensor
    moved: Tensor  # How far rounding may move a singular value.
    least: Tensor  # The last singular value that is kept.
    error: Tensor  # Relative. It is infinite where rounding could change the rank.


def _truncate(
    a: Tensor, atol: float | Tensor, rtol: float | Tensor, *, is_widened: bool = False
) -> _Truncated:
    """If the decomposition `is_widened` to double precision, only its results are rounded."""
    u, values, vh = on_plain_copies(torch.linalg.svd)(widened(a), full_matrices=False)
    top = largest(values)
    atol, rtol = (torch.as_tensor(each).to(top)[..., None] for each in (atol, rtol))
    cutoff = torch.maximum(atol, rtol * top)
    slack = torch.finfo(a.dtype).eps if is_widened else 4 * rounding(max(a.shape[-2:]), a.dtype)
    moved, is_kept = slack * top, values > cutoff
    reciprocals = torch.where(is_kept, 1 / values, 0)
    least = 1 / largest(reciprocals)
    # The default cutoff is itself of the size of rounding, and must still drop exact zeros.
    is_open = (values > torch.maximum(cutoff - moved, cutoff / 8)) & (values < cutoff + moved)
    error = moved / (least - largest(values * ~is_kept))
    error = error.masked_fill(is_open.any(-1, keepdim=True), math.inf)
    rows = values, is_kept.sum(-1, keepdim=True), moved, least, error
    inverse = vh.mH * reciprocals[..., None, :] @ u.mH
    return _Truncated(inverse, *(each[..., None, :] for each in rows))


def _default_rtol(a: Tensor, strict: bool) -> float:
    """PyTorch's, which for our own ops stops growing in single precision."""
    side, is_single = max(a.shape[-2:]), a.dtype.to_real() is torch.float32
    return torch.finfo(a.dtype).eps * (min(side, 8) if strict and is_single else side)


def _is_widened(a: Tensor, strict: bool) -> bool:
    """Under the default cutoff."""
    return strict and a.dtype.to_real() is torch.float32 and max(a.shape[-2:]) > 32


def _open_where_nan(allowed: Tensor) -> Tensor:
    """An infinite error times zero is still infinite."""
    return allowed.nan_to_num(math.inf, math.inf)


def two_scales(fill: Fill) -> Tensor:
    """Half of its singular values are 1, and half 0.001."""
    return with_spectrum(fill, lambda places: 1e-3 ** places.round(), hermitian=True)


def nearly_deficient(fill: Fill) -> Tensor:
    """Its least singular value is 20 epsilons of its largest, which is small and is no rounding."""
    least = 20 * torch.finfo(fill.dtype).eps
    return with_spectrum(fill, lambda places: least**places, hermitian=False)


def _fitted(draw: Draw, kind: Values, *, square: bool = False) -> Recipe:
    """Our own ops also get many equations in a few unknowns, or the reverse."""
    if square or not (draw.extended and draw.flag("oblong", one_in=4)):
        return _iterated(draw, kind, square=square)
    size = draw.choice("oblong size", ((300, 3), (3, 300), (1100, 2)))
    return matrices(draw, size, kind, cost=_ITERATION_COST)


def _kind(draw: Draw, kinds: Sequence[Values]) -> Values:
    return some_values(draw, kinds, (nearly_deficient,))


_FULL_RANK = (well_conditioned, normal, ill_conditioned, far_from_one)
_DEFICIENT = (rank_deficient, two_scales, mostly_zeros)


def _pinv_cases(draw: Draw) -> Arguments:
    kind = _kind(draw, (*_FULL_RANK, *_DEFICIENT))
    is_hermitian = draw.flag("hermitian", one_in=4)
    kind = in_triangle(kind, upper=False) if is_hermitian else kind
    a = _fitted(draw, kind, square=is_hermitian)
    tolerance = draw.choice("tolerance", (None, None, "rtol", "atol"))
    options: dict[str, Any] = {tolerance: 0.03} if tolerance else {}
    if tolerance and draw.flag("a tensor"):
        each = listed(0.03, 1e-4)
        options[tolerance] = draw.tensor(tolerance, a.shape[:-2], draw.dtype.to_real(), each)
    return call(a, hermitian=is_hermitian, **options)


def _differentiable_pinv(draw: Draw) -> Arguments:
    if draw.flag("hermitian", one_in=4):
        return call(differentiable(draw, kind=separated_and_definite), hermitian=True)
    return call(differentiable(draw, square=False))


def _pinv_judge(inputs: Inputs) -> Verify:
    def truncated(
        a: Tensor, rcond: Any = None, hermitian: bool = False, atol: Any = None, rtol: Any = None
    ) -> _Truncated:
        atol, rtol = 0.0 if atol is None else atol, rtol if rcond is None else rcond
        has_no_atol = torch.as_tensor(atol) <= 0
        is_widened = rtol is None and bool(has_no_atol.all()) and _is_widened(a, inputs.strict)
        if rtol is None:
            rtol = _default_rtol(a, inputs.strict) * has_no_atol.double()
        return _truncate(_hermitian(a) if hermitian else a, atol, rtol, is_widened=is_widened)

    found = truncated(*inputs.args, **inputs.kwargs)
    allowed = _open_where_nan(found.error / found.least)
    return lambda got: compare(got[0], found.inverse, allowed, rule="4·slack·cond·‖result‖")


linalg_spec(
    "pinv",
    cases=_pinv_cases,
    judge=_pinv_judge,
    gradient_cases=_differentiable_pinv,
    usual=well_conditioned,
    square=False,
    fails_on=second_holds_nan,
)


def _lstsq_cases(draw: Draw) -> Arguments:
    driver = draw.choice("driver", ("gelsd", "gelsy", "gels", *[None] * draw.extended))
    kinds = _FULL_RANK if driver == "gels" else (*_FULL_RANK, *_DEFICIENT)
    a = _fitted(draw, _kind(draw, kinds))
    rcond = None if driver == "gels" else draw.choice("rcond", (None, 0.03))
    return call(a, sides(draw, a, a.shape[-2]), rcond, driver=driver)


def _lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """As PyTorch's, but for which results are empty: that depends on the driver alone."""
    found, (rows, columns) = _truncate(A, 0, _cutoff(A, rcond, driver)), A.shape[-2:]
    a, b = widened(A), widened(as_columns(A, B, B))
    x = found.inverse @ b
    real, none = A.dtype.to_real(), A.new_empty(0, dtype=torch.int64)
    solution = x.mT.to(A.dtype).contiguous().mT
    squares = lengths(a @ x - b).square()[..., 0, :]
    return (
        solution[..., 0] if is_vector(A, B) else solution,
        (squares if rows > columns and driver != "gelsy" else none).to(real).contiguous(),
        none if driver == "gels" else found.rank[..., 0, 0].contiguous(),
        (none if driver in ("gels", "gelsy") else found.values[..., 0, :]).to(real).contiguous(),
    )


def _differentiable_lstsq(draw: Draw) -> Arguments:
    a, driver = differentiable(draw, square=False), draw.choice("driver", ("gels", "gelsy", None))
    return call(a, sides(draw, a, a.shape[-2]), driver=driver)


def _lstsq_at_full_rank(A: Tensor, B: Tensor, *, driver: str | None) -> tuple[Tensor, ...]:
    """By the normal equations. The other reference tells which results are empty."""
    _, squares, rank, values = _lstsq(A.detach(), B.detach(), driver=driver)
    b, (rows, columns) = as_columns(A, B, B), A.shape[-2:]
    inverse = (A.mH @ A).inverse() @ A.mH if rows > columns else A.mH @ (A @ A.mH).inverse()
    x = inverse @ b
    squares = (A @ x - b).abs().square().sum(-2) if squares.numel() else squares
    values = torch.linalg.svdvals(A) if values.numel() else values
    return x[..., 0] if is_vector(A, B) else x, squares, rank, values


def _cutoff(a: Tensor, rcond: float | None, driver: str | None, strict: bool = False) -> float:
    if driver == "gels":
        return 0
    if rcond is None:
        return _default_rtol(a, strict)
    return rcond if rcond >= 0 else torch.finfo(a.dtype).eps


def _lstsq_judge(inputs: Inputs) -> Verify:
    given, sides, *options = inputs.args
    rcond = options[0] if options else inputs.kwargs.get("rcond")
    driver = inputs.kwargs.get("driver")
    is_widened = rcond is None and driver != "gels" and _is_widened(given, inputs.strict)
    found = _truncate(given, 0, _cutoff(given, rcond, driver, inputs.strict), is_widened=is_widened)
    a, b = widened(given), widened(as_columns(given, sides, sides))
    x = found.inverse @ b
    miss = lengths(a @ x - b)
    allowed = _open_where_nan(found.error * (lengths(x) + miss / found.least))
    moved = (found.error + rounding(a.shape[-2], given.dtype)) * lengths(b)
    moved_square = _open_where_nan(moved * (2 * miss + moved))

    def verify(got: Sequence[Tensor]) -> None:
        solution, squares, rank, values = (each.to(a.device) for each in got)
        rule = "4·slack·cond·(‖x‖ + ‖residual‖·‖A⁺‖)"
        compare(solution.reshape(x.shape), x, allowed, name="solution", rule=rule)
        if squares.numel():
            rule = "residuals moved by 4·slack·cond·‖b‖"
            compare(squares[..., None, :], miss**2, moved_square, name="residuals", rule=rule)
        if rank.numel():
            holds = (rank == found.rank[..., 0, 0]) | found.error[..., 0, 0].isinf()
            require(holds, rank, "the count of singular values above the cutoff", name="rank")
        if values.numel():
            name, rule = "singular values", "4·slack·‖A‖"
            compare(values[..., None, :], found.values, found.moved, name=name, rule=rule)

    return verify


linalg_spec(
    "lstsq",
    reference=on_plain_copies(_lstsq),
    cases=_lstsq_cases,
    judge=_lstsq_judge,
    gradient_cases=_differentiable_lstsq,
    strict_gradient=StrictGradient((), _lstsq_at_full_rank),
    usual=well_conditioned,
    build=with_sides,
    square=False,
    out=False,
    fails_on=second_holds_nan,
    errors={
        "an unknown driver": Invalid(
            lambda draw: call(draw.tensor("A", (3, 3)), draw.tensor("B", (3, 2)), driver="best"),
            RuntimeError,
            names="driver",
        )
    },
)


def of_norm_two(fill: Fill) -> Tensor:
    return fill.gaussian() / math.sqrt(fill.width)


def fast_rotation(fill: Fill) -> Tensor:
    """Its exponential is orthogonal, after many squarings."""
    noise = of_norm_two(fill)
    return 20 * (noise - noise.mH)


def fast_decay(fill: Fill) -> Tensor:
    """Taylor's series for it cancels."""
    noise = of_norm_two(fill)
    return noise - 8 * identity(noise)


def nilpotent(fill: Fill) -> Tensor:
    return of_norm_two(fill).triu(1)


def _exponential_cases(draw: Draw) -> Arguments:
    n = side(draw, "n", (*ITERATED_SIDES, 65))
    kind = draw.choice("values", (of_norm_two, fast_rotation, fast_decay, nilpotent, tiny))
    return call(matrices(draw, (n, n), kind, cost=4))


def exponential(A: Tensor) -> Tensor:
    """The series itself, of a matrix scaled so that 20 terms are exact."""
    a = widened(A)
    squarings = largest(a.abs().sum(-1))[..., None].clamp(min=1).log2().ceil()
    total = term = identity(a).expand(a.shape)
    for k in range(1, 20):
        term = term @ a / (k * 2**squarings)
        total = total + term
    for done in range(int(largest(squarings.flatten()))):
        total = torch.where(squarings > done, total @ total, total)
    return total.to(A.dtype).contiguous()


def _exponential_allowance(answer: Answer, a: Tensor) -> Tensor:
    """The derivative of exp is at most e^μ, for the largest eigenvalue μ of the Hermitian part."""
    if not a.numel():
        return answer.ulp
    rate = on_plain_copies(torch.linalg.eigvalsh)((a + a.mH) / 2)[..., -1, None, None]
    norm = on_plain_copies(torch.linalg.matrix_norm)(a, 2, keepdim=True)
    slack = rounding(a.shape[-1], torch.promote_types(answer.dtype, torch.float32))
    return answer.ulp + 2 * slack * (1 + norm) * rate.exp()


linalg_spec(
    "matrix_exp",
    reference=on_plain_copies(exponential),
    cases=_exponential_cases,
    dtypes=(*FLOATS, *COMPLEX),
    judge=within(_exponential_allowance, "1 ulp + 2·slack·(1 + ‖A‖)·e^μ"),
    usual=of_norm_two,
    gradient_cases=lambda draw: call(differentiable(draw, kind=of_norm_two)),
    strict_gradient=StrictGradient((), torch.linalg.matrix_exp),
    out=False,
)
