"""Specs for the general eigenproblem: Schur forms, and what is computed from them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.comparison import compare, require, widened
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid
from conformance.specs.linalg import nonsymmetric as kinds
from conformance.specs.linalg.matrices import (
    check_orthogonal,
    check_triangle,
    differentiable,
    having,
    identity,
    largest,
    lengths,
    linalg_spec,
    matrices,
    on_plain_copies,
    rank_deficient,
    second_holds_nan,
    side,
)
from conformance.specs.linalg.spectra import exponential
from conformance.values import Values, normal

# On both sides of the least window.
_SIDES = (4, 0, 1, 2, 3, 5, 8, 9, 17)
_COST = 60
_SORTS: dict[str, Callable[[Tensor], Tensor]] = {
    "lhp": lambda values: values.real < 0,
    "rhp": lambda values: values.real >= 0,
    "iuc": lambda values: values.abs() <= 1,
    "ouc": lambda values: values.abs() > 1,
}


def _square(draw: Draw, kind: Values, name: str = "A") -> Recipe:
    return matrices(draw, (side(draw, "n", _SIDES),) * 2, kind, name=name, cost=_COST)


def _any_square(draw: Draw) -> Arguments:
    return call(_square(draw, draw.choice("values", kinds.ANY_SQUARE)))


def _norm(a: Tensor) -> Tensor:
    """Frobenius's, as a 1 × 1 matrix."""
    return lengths(lengths(a).mT)


def _by_scipy(name: str, count: int, *operands: Tensor, **options: Any) -> list[Tensor]:
    """Its `count` results, in double precision. SciPy takes no empty batch."""
    import scipy.linalg  # On demand, as every worker loads every spec.

    operands = tuple(torch.broadcast_tensors(*map(widened, operands)))
    if not operands[0].numel():
        return [operands[0]] * count
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of singular matrices, and of its own accuracy.
        found = getattr(scipy.linalg, name)(*(x.numpy(force=True) for x in operands), **options)
    return [torch.as_tensor(each) for each in (found if count > 1 else [found])]


def _by_columns(found: Sequence[Tensor], like: Tensor, output: str) -> tuple[Tensor, ...]:
    dtype = like.dtype.to_complex() if output.startswith("c") else like.dtype
    return tuple(each.to(dtype).mT.contiguous().mT for each in found)


def _schur(a: Tensor, output: str = "real", *, sort: str | None = None) -> tuple[Tensor, ...]:
    t, z, *count = _by_scipy("schur", 2, a, output=output, sort=sort)
    if sort and not count:
        count = [torch.zeros(a.shape[:-2])]
    return *_by_columns((t, z), a, output), *(each.long() for each in count)


def _below(t: Tensor) -> Tensor:
    return t.diagonal(-1, -2, -1)


def _check_form(t: Tensor, name: str) -> None:
    """It is triangular, but for separate 2 × 2 blocks if it is real."""
    require(t.isfinite(), t, "a finite number", name=name)
    require(t == t.triu(0 if t.is_complex() else -1), t, "0 below the diagonal", name=name)
    below = _below(t)
    is_apart = (below[..., 1:] == 0) | (below[..., :-1] == 0)
    require(is_apart, below[..., 1:], "0 between two blocks", name=f"subdiagonal of {name}")


def _check_product(q: Tensor, t: Tensor, z: Tensor, a: Tensor, slack: float, name: str) -> None:
    product = q @ t @ z.mH
    a, allowed = a.to(product.dtype).expand(product.shape), 4 * slack * _norm(a)
    compare(product, a, allowed, name=f"product {name}", rule="4·slack·‖A‖")


def _is_schur(got: Sequence[Tensor], slack: float, a: Tensor, *_: Any, sort: Any = None) -> None:
    t, z, *count = got
    _check_form(t, "T")
    check_orthogonal(z, 8 * slack, "Z")
    _check_product(z, t, z, a, slack, "Z·T·Zᴴ")
    diagonal, below, above = t.diagonal(0, -2, -1), _below(t), _below(t.mT)
    is_standard = (diagonal[..., 1:] == diagonal[..., :-1]) & (below.sgn() == -above.sgn())
    claim = "a block with equal diagonal elements and complex eigenvalues"
    require((below == 0) | is_standard, below, claim, name="subdiagonal of T")
    if sort:
        parts = (below * above).abs().sqrt().diag_embed(1)
        is_chosen = _SORTS[sort](diagonal + 1j * (parts - parts.mT).sum(-1)[..., : t.shape[-1]])
        is_first = torch.arange(t.shape[-1], device=t.device) < count[0][..., None]
        require(is_chosen == is_first, diagonal, f"those of {sort!r} first", name="eigenvalues")


def _schur_cases(draw: Draw) -> Arguments:
    output = draw.choice("output", ("real", "real", "complex"))
    # An eigenvalue on the edge of the chosen region may fall on either side.
    if draw.flag("sorted", one_in=3):
        a = _square(draw, kinds.distinct_eigenvalues, "a")
        return call(a, output, sort=draw.choice("sort", tuple(_SORTS)))
    return call(_square(draw, draw.choice("values", kinds.ANY_SQUARE), "a"), output)


def _scipys_spec(name: str, reference: Callable[..., Any], **fields: Any) -> None:
    linalg_spec(name, reference=on_plain_copies(reference), out=False, **fields)


_scipys_spec(
    "schur",
    _schur,
    cases=_schur_cases,
    judge=having(_is_schur),
    operand="a",
    fails_on=second_holds_nan,
    errors={
        f"an unknown {option}": Invalid(
            lambda draw, option=option: call(draw.tensor("a", (3, 3)), **{option: "best"}),  # type: ignore[misc]
            RuntimeError,
            names=option,
        )
        for option in ("output", "sort")
    },
)


def _beside(draw: Draw, first: Recipe, name: str, kind: Values) -> Recipe:
    """A second operand, which may be broadcast over the first."""
    shape = first.shape[-2:] if draw.flag(f"one {name}", one_in=4) else first.shape
    return draw.tensor(name, shape, values=kind, layout="contiguous")


def _with_second(name: str, kind: Values) -> Callable[[Recipe, Draw], Arguments]:
    def build(first: Recipe, draw: Draw) -> Arguments:
        shape = *first.shape[:-2], first.shape[-1], first.shape[-1]
        return call(first, draw.tensor(name, shape, values=kind, layout="contiguous"))

    return build


def _of_two_sizes(first: str, second: str) -> dict[str, Invalid]:
    def arguments(draw: Draw) -> Arguments:
        return call(draw.tensor(first, (3, 3)), draw.tensor(second, (4, 4)))

    return {"two sizes": Invalid(arguments, RuntimeError, names=second)}


def _rsf2csf_cases(draw: Draw) -> Arguments:
    t = _square(draw, kinds.quasi_triangular, "T")
    return call(t, _beside(draw, t, "Z", kinds.unitary))


def _is_complex_form(got: Sequence[Tensor], slack: float, t: Tensor, z: Tensor) -> None:
    _check_form(got[0], "T")
    check_orthogonal(got[1], 2 * slack, "Z")
    _check_product(got[1], got[0], got[1], z @ t @ z.mH, slack, "Z·T·Zᴴ")


_scipys_spec(
    "rsf2csf",
    lambda T, Z: _by_columns(_by_scipy("rsf2csf", 2, T, Z), T, "complex"),
    cases=_rsf2csf_cases,
    judge=having(_is_complex_form),
    operand="T",
    usual=kinds.quasi_triangular,
    build=_with_second("Z", kinds.unitary),
    fill=lambda **arguments: {"T": kinds.quasi_triangular, "Z": kinds.unitary},
    fails_on=kinds.second_is_full,
    errors=_of_two_sizes("T", "Z"),
)


def _qz(A: Tensor, B: Tensor, output: str = "real") -> tuple[Tensor, ...]:
    return _by_columns(_by_scipy("qz", 4, A, B, output=output), A, output)


def _qz_cases(draw: Draw) -> Arguments:
    a = _square(draw, draw.choice("values", kinds.ANY_SQUARE))
    b = _beside(draw, a, "B", draw.choice("values of B", (rank_deficient, *kinds.ANY_SQUARE)))
    return call(a, b, draw.choice("output", ("real", "real", "complex")))


def _is_qz(got: Sequence[Tensor], slack: float, a: Tensor, b: Tensor, *_: Any) -> None:
    s, t, q, z = got
    _check_form(s, "AA")
    check_triangle(t, "BB", upper=True)
    pivots = t.diagonal(0, -2, -1)
    require(pivots == pivots.abs(), pivots, "a real number of at least 0", name="diagonal of BB")
    is_plain = (_below(s) == 0) | (_below(t.mT) == 0)
    require(is_plain, _below(t.mT), "0 in a 2 × 2 block", name="superdiagonal of BB")
    check_orthogonal(q, 8 * slack, "Q")
    check_orthogonal(z, 8 * slack, "Z")
    _check_product(q, s, z, a, slack, "Q·AA·Zᴴ")
    _check_product(q, t, z, b, slack, "Q·BB·Zᴴ")


_scipys_spec(
    "qz",
    _qz,
    cases=_qz_cases,
    judge=having(_is_qz),
    build=_with_second("B", normal),
    fails_on=second_holds_nan,
    errors=_of_two_sizes("A", "B"),
)


def _check_spectrum(values: Tensor, a: Tensor, slack: float) -> None:
    """Their powers add up to the traces of A's, however ill-conditioned each value is."""
    require(values.isfinite(), values, "a finite number", name="eigenvalues")
    norm = _norm(a).clamp(min=1e-300)
    a, scaled = (a / norm).to(values.dtype), values / norm[..., 0]
    for k in (1, 2, 3):
        trace = torch.linalg.matrix_power(a, k).diagonal(0, -2, -1).sum(-1)
        name, allowed = f"sums of the eigenvalues to the power {k}", norm.new_tensor(4 * k * slack)
        compare((scaled**k).sum(-1), trace, allowed, name=name, rule=f"{4 * k}·slack·‖A‖^{k}")


def _is_eig(got: Sequence[Tensor], slack: float, a: Tensor) -> None:
    values, vectors = got
    _check_spectrum(values, a, slack)
    found = lengths(vectors)
    compare(found, torch.ones_like(found), found.new_tensor(slack), name="lengths", rule="slack")
    product, allowed = a.to(vectors.dtype) @ vectors, 8 * slack * _norm(a)
    expected = vectors * values[..., None, :]
    compare(product, expected, allowed, name="product A·V", rule="8·slack·‖A‖")


def _are_eigenvalues(got: Sequence[Tensor], slack: float, a: Tensor) -> None:
    """Each is that of a matrix near A. Of a large matrix, some 16 are tried."""
    _check_spectrum(got[0], a, slack)
    values = got[0][..., :: max(a.shape[-1] // 16, 1)]
    if a.numel():
        shifted = a[..., None, :, :] - values[..., None, None] * identity(a)
        distances = on_plain_copies(torch.linalg.svdvals)(shifted)[..., -1]
        claim = "the eigenvalue of a matrix within 4·slack·‖A‖ of A"
        require(distances <= 4 * slack * _norm(a)[..., 0], values, claim, name="eigenvalues")


def _aligned_eig(got: Sequence[Tensor], a: Tensor) -> tuple[Tensor, ...]:
    """In the order of the given values, and with the phases of any given vectors."""
    values, vectors = torch.linalg.eig(a)
    if a.numel():
        order = (got[0][..., None] - values.detach()[..., None, :]).abs().argmin(-1)
        values = values.gather(-1, order)
        vectors = vectors.gather(-1, order[..., None, :].expand(vectors.shape))
    if len(got) == 1:
        return (values,)
    overlaps = (vectors.conj() * got[1]).sum(-2, keepdim=True)
    return values, vectors * (overlaps / overlaps.abs())


for _name, _properties in (("eig", _is_eig), ("eigvals", _are_eigenvalues)):
    linalg_spec(
        _name,
        cases=_any_square,
        gradient_cases=lambda draw: call(differentiable(draw, kind=kinds.distinct_eigenvalues)),
        aligned=_aligned_eig,
        judge=having(_properties),
        fails_on=second_holds_nan,
    )


def _function(name: str) -> Callable[[Tensor], Tensor]:
    """SciPy's. That of a real matrix is real unless an eigenvalue is negative beyond rounding."""

    def reference(A: Tensor) -> Tensor:
        (found,), values = _by_scipy(name, 1, A), torch.linalg.eigvals(widened(A))
        is_negative = values.real < -4 * torch.finfo(A.dtype).eps * _norm(widened(A))[..., 0]
        if A.is_complex() or (is_negative & (values.imag.abs() < 1e-8 * values.abs())).any():
            return found.to(A.dtype.to_complex()).contiguous()
        return found.real.to(A.dtype).contiguous()

    return reference


def _eigenvalues_of(x: Tensor) -> Tensor:
    require(x.isfinite(), x, "a finite number")
    values: Tensor = on_plain_copies(torch.linalg.eigvals)(x)
    return values


def _capped(size: Callable[[Tensor], Tensor], x: Tensor, expected: Tensor) -> Tensor:
    """A bound grows with the result's `size`, and a vast result must not allow itself any error."""
    return size(x).fmin(4 * size(expected))


def _is_root(expected: Tensor, got: Sequence[Tensor], slack: float, a: Tensor) -> None:
    (x,), values = got, _eigenvalues_of(got[0])
    # The root of a rounding error in a zero eigenvalue may lie on either side of the axis.
    is_principal = values.real >= -math.sqrt(slack) * largest(values.abs())
    require(is_principal, values, "a real part of at least 0", name="result's eigenvalues")
    allowed = 4 * slack * _capped(_norm, x, expected) ** 2
    compare(x @ x, a.to(x.dtype), allowed, name="product X·X", rule="4·slack·‖X‖²")


def _magnification(x: Tensor) -> Tensor:
    """The derivative of exp is at most e^μ, for the largest eigenvalue μ of the Hermitian part."""
    rate: Tensor = on_plain_copies(torch.linalg.eigvalsh)((x + x.mH) / 2)[..., -1, None, None]
    return (1 + _norm(x)) * rate.exp()


def _is_logarithm(expected: Tensor, got: Sequence[Tensor], slack: float, a: Tensor) -> None:
    (x,), values = got, _eigenvalues_of(got[0])
    is_principal = values.imag.abs() <= math.pi + math.sqrt(slack)
    require(is_principal, values, "an imaginary part within π", name="result's eigenvalues")
    if a.numel():
        allowed, rule = 4 * slack * _capped(_magnification, x, expected), "4·slack·(1 + ‖X‖)·e^μ"
        compare(exponential(x), a.to(x.dtype), allowed, name="exponential of X", rule=rule)


def _function_spec(name: str, properties: Callable[..., None], *values: Values) -> None:
    def cases(draw: Draw) -> Arguments:
        is_negative = draw.flag("negative", one_in=5)
        return call(
            _square(draw, kinds.indefinite if is_negative else draw.choice("values", values))
        )

    _scipys_spec(
        name,
        _function(name),
        cases=cases,
        judge=lambda inputs: having(partial(properties, widened(inputs.native[0])))(inputs),
        usual=kinds.right_of_zero,
        fails_on=kinds.second_is_nilpotent,
    )


_function_spec("sqrtm", _is_root, *kinds.WITH_A_LOGARITHM, kinds.semidefinite)
_function_spec("logm", _is_logarithm, *kinds.WITH_A_LOGARITHM)
