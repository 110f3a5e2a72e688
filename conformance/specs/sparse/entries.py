"""Specs for the sparse ops that change a layout, work entry by entry, or summarise."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, Inputs, Verify, exact, sum_error, ulps, within
from conformance.draw import Draw
from conformance.recipes import Arguments, Assembled, call
from conformance.spec import Invalid, StrictGradient, built_in
from conformance.specs.sparse import cases as cases
from conformance.specs.sparse.reference import (
    added,
    array,
    count_terms,
    dense,
    index_dtype_of,
    ones_at,
    summed_up,
    to_scipy,
    to_torch,
    values_at,
)
from tuned_kernels.runtime.dtypes import NUMBERS
from tuned_kernels.runtime.sparsity import INDEX_DTYPES, LAYOUTS, is_sparse

# Ops that share their kernels with `coalesce` or with a dense op meet a dtype of each kind.
_SOME = (torch.float32, torch.bfloat16, torch.int64, torch.complex128)
_THRESHOLDS = (0.75, 0, 2, 2.0**70)  # Every float dtype that is checked holds them exactly.
_BAD_INPUT = cases.bad_matrices("input", lambda draw, bad: call(bad))
_BAD_DIM = Invalid(lambda draw: call(cases.valid(draw, "input"), 2), IndexError, names="dim")
_DENSE = Invalid(lambda draw: call(draw.tensor("input", (3, 3))), TypeError, names="input")


def _gradient(reference: Callable[..., Tensor], draws: Callable[[Draw], Arguments]) -> Any:
    """A spec's claims about the backward pass, whose reference is dense."""
    strict = StrictGradient(())
    return {"dense_reference": reference, "gradient_cases": draws, "strict_gradient": strict}


def _unchanged(input: Tensor, *options: Any, **named_options: Any) -> Tensor:
    """A gradient is compared only at the places that the result has."""
    return input


def _small_shape(draw: Draw) -> cases.Shape:
    return cases.shape(draw, cases.ROWS[:5], cases.COLUMNS[:5])


def _small_matrix(draw: Draw) -> Arguments:
    return call(cases.matrix(draw, "input", _small_shape(draw), (values.normal,)))


def _small_or_dense(draw: Draw) -> Arguments:
    if draw.flag("dense"):
        return call(draw.tensor("input", _small_shape(draw), lead=True), threshold=0.75)
    return _small_matrix(draw)


def _one_matrix(draw: Draw) -> Arguments:
    return call(cases.matrix(draw, "input", cases.shape(draw), repeated=cases.FINITE))


def _typical(draw: Draw, rows: int, width: int) -> Arguments:
    return call(cases.typical(draw, "input", rows, width))


def _converted(
    layout: torch.layout,
    input: Tensor,
    index_dtype: torch.dtype | None = None,
    threshold: float | None = None,
) -> Tensor:
    index_dtype = index_dtype or index_dtype_of(input)
    matrix = summed_up(to_scipy(input))
    if threshold is not None:
        sizes = abs(matrix.data.astype(numpy.result_type(matrix.dtype, float)))
        matrix.data[sizes <= threshold] = 0
        matrix.eliminate_zeros()
    return to_torch(matrix, layout, input.dtype, index_dtype, input.device)


def _with_small_entries(draw: Draw) -> Assembled:
    """Repeated entries are integers, so that rounding cannot carry a total across a threshold."""
    return cases.matrix(draw, "input", cases.shape(draw, cases.ROWS[:6], cases.COLUMNS[:7]))


def _conversion_cases(layout: str, draw: Draw) -> Arguments:
    options = (
        {"threshold": draw.choice("threshold", _THRESHOLDS)} if draw.flag("drops", one_in=3) else {}
    )
    if draw.flag("dense", one_in=3):
        kind = draw.choice("values", (values.small_integers, values.spike, values.special))
        size = cases.shape(draw, cases.ROWS[:6], cases.COLUMNS[:6])
        input: object = draw.tensor("input", size, values=kind, lead=True)
    else:
        input = _with_small_entries(draw) if options else _one_matrix(draw).args[0]
    if layout != "coo" and draw.flag("index_dtype", one_in=3):
        return call(input, index_dtype=draw.choice("result index dtype", INDEX_DTYPES), **options)
    return call(input, **options)


def _converts(inputs: Inputs) -> Verify:
    return (exact if "threshold" in inputs.kwargs else added(only_moves=True))(inputs)


_VECTOR = Invalid(lambda draw: call(draw.tensor("input", (3,))), RuntimeError, names="input")
for _name, _layout in LAYOUTS.items():
    built_in(
        f"sparse.to_{_name}",
        reference=partial(_converted, _layout),
        cases=partial(_conversion_cases, _name),
        dtypes=_SOME,
        judge=_converts,
        **_gradient(_unchanged, _small_or_dense),
        errors={**_BAD_INPUT, "vector": _VECTOR},
        typical=_typical,
        light=True,
    )


built_in(
    "sparse.drop_small",
    reference=lambda input, threshold=0.0: _converted(input.layout, input, None, threshold),
    cases=lambda draw: call(_with_small_entries(draw), draw.choice("threshold", _THRESHOLDS)),
    dtypes=_SOME,
    **_gradient(_unchanged, lambda draw: call(*_small_matrix(draw).args, 0.75)),
    errors={
        **_BAD_INPUT,
        "dense": _DENSE,
        "negative": Invalid(
            lambda draw: call(cases.valid(draw, "input"), -1.0), ValueError, names="threshold"
        ),
    },
    typical=_typical,
    light=True,
)


def _transposed(input: Tensor) -> Tensor:
    matrix = to_scipy(input).T
    return to_torch(matrix, input.layout, input.dtype, index_dtype_of(input), input.device)


for _name, _reference, _dtypes, _dense_reference in (
    ("coalesce", lambda input: _converted(input.layout, input), NUMBERS, _unchanged),
    ("transpose", _transposed, _SOME, torch.t),
):
    built_in(
        f"sparse.{_name}",
        reference=_reference,
        cases=_one_matrix,
        dtypes=_dtypes,
        judge=added(only_moves=True),
        **_gradient(_dense_reference, _small_matrix),
        errors={**_BAD_INPUT, "dense": _DENSE},
        typical=_typical,
        light=True,
    )


def coo(indices: Tensor, entries: Tensor, side: int) -> Tensor:
    return torch.sparse_coo_tensor(indices, entries, (side, side + 1), check_invariants=False)


def _to_dense_cases(draw: Draw) -> Arguments:
    """Others' kernels get COO, whose entries are in no order, and of which many share a place."""
    if draw.extended and not draw.flag("crowded", one_in=4):
        size = cases.shape(draw, columns=cases.COLUMNS[:-1])
        return call(cases.matrix(draw, "input", size, repeated=cases.FINITE))
    side = draw.size("side", (3, 1, 2, 8, 33, 100), most=500)
    count = 0 if draw.flag("no entries", one_in=20) else draw.size("entries", shapes.WIDTHS)
    spread = values.below(side, draw.choice("index values", values.INDEX_SPREADS))
    indices = draw.tensor("indices", (2, count), torch.int64, spread, layout="contiguous")
    kind = draw.choice("values", (values.normal, values.small_integers))
    # Sparse tensors do not keep the flags of a lazy view.
    layout = "stepped" if draw.layout in ("lazy", "far") else draw.layout
    dtype = draw.dtype
    if draw.extended and dtype.is_floating_point:
        dtype = draw.choice("entries dtype", (torch.float16, torch.bfloat16, dtype))
    entries = draw.tensor("entries", (count,), dtype, kind, layout=layout)
    return call(Assembled(coo, (indices, entries, side)))


def _densified(input: Tensor) -> Tensor:
    return dense(to_scipy(input).toarray(), input.dtype, input.device)


def _atomics_allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    steps = count_terms(answer)
    limits = answer.accumulator if answer.inputs.strict else torch.finfo(answer.dtype)
    return sum_error(answer, steps, limits).masked_fill(steps <= 1, 0)


_BY_ATOMICS = within(_atomics_allowance, "1 ulp + n·eps·Σ|terms|, and exact on small integers")
built_in(
    "sparse.to_dense",
    reference=_densified,
    baseline=torch.Tensor.to_dense,
    cases=_to_dense_cases,
    **_gradient(_unchanged, _small_matrix),
    dtypes=(torch.float32, torch.float64, torch.int32, torch.int64),
    judge=_BY_ATOMICS,
    repeats=False,
    typical=_typical,
    light=True,
)


def _diagonal(input: Tensor, offset: int = 0) -> Tensor:
    return dense(summed_up(to_scipy(input)).diagonal(offset), input.dtype, input.device)


built_in(
    "sparse.diagonal",
    reference=_diagonal,
    cases=lambda draw: call(
        *_one_matrix(draw).args, draw.choice("offset", (0, 0, 1, -1, 5, -40, 10**6))
    ),
    dtypes=(*_SOME, torch.bool),
    judge=_BY_ATOMICS,
    repeats=False,
    errors=_BAD_INPUT,
    typical=_typical,
    light=True,
)


def _sum(input: Tensor, dim: int | None = None) -> Tensor:
    dtype, matrix = torch.zeros(0, dtype=input.dtype).sum().dtype, to_scipy(input)
    return dense(matrix.data.sum() if dim is None else matrix.sum(dim % 2), dtype, input.device)


def _count_nonzero(input: Tensor, dim: int | None = None) -> Tensor:
    matrix = to_scipy(_converted(torch.sparse_csr, input))
    return dense((matrix != 0).sum(dim if dim is None else dim % 2), torch.int64, input.device)


def _along_a_dim(draw: Draw, kinds: Any, repeated: Any) -> Arguments:
    input = cases.matrix(draw, "input", cases.shape(draw), kinds, repeated=repeated)
    return call(input, draw.choice("dim", (1, 0, None, -1, -2)))


_OF_SUM = _gradient(
    lambda input, dim: input.sum(dim),
    lambda draw: call(*_small_matrix(draw).args, draw.choice("dim", (1, 0, None, -1, -2))),
)
for _name, _reference, _cases, _backward in (
    ("sum", _sum, partial(_along_a_dim, kinds=cases.SUMMED, repeated=cases.FINITE), _OF_SUM),
    (
        "count_nonzero",
        _count_nonzero,
        partial(_along_a_dim, kinds=cases.VALUES, repeated=[values.small_integers]),
        {},
    ),
):
    built_in(
        f"sparse.{_name}",
        reference=_reference,
        cases=_cases,
        dtypes=_SOME,
        judge=added(),
        **_backward,
        errors={**_BAD_INPUT, "dim": _BAD_DIM},
        typical=lambda draw, rows, width: call(cases.typical(draw, "input", rows, width), 1),
        light=True,
    )


def _entrywise(
    combine: Callable[..., Tensor], places: Callable[[Any, Any], Any], *operands: Any, **alpha: Any
) -> Tensor:
    """SciPy finds the pattern and the operands' elements on it, and PyTorch combines those."""
    sparse = [each for each in operands if is_sparse(each)]
    first = sparse[0]
    if len(sparse) == 1 and combine in (torch.add, torch.sub):
        return combine(*(_densified(x) if x is first else x for x in operands), **alpha)
    patterns = [ones_at(summed_up(to_scipy(each))) for each in sparse]
    pattern = summed_up(places(*patterns) if len(sparse) == 2 else patterns[0])

    def elements(operand: Any) -> Any:
        if is_sparse(operand):
            return dense(values_at(to_scipy(operand), pattern), operand.dtype, first.device)
        if not getattr(operand, "ndim", 0):
            return operand
        picked = array(operand.expand(first.shape))[pattern.tocoo().coords]
        return dense(picked, operand.dtype, first.device)

    result = combine(*map(elements, operands), **alpha)
    matrix = pattern._with_data(array(result))
    return to_torch(matrix, first.layout, result.dtype, index_dtype_of(*sparse), first.device)


def _pair_cases(name: str, draw: Draw) -> Arguments:
    """Entries that share a place are small integers, so each operand's elements are exact."""
    is_sum, plain = name in ("add", "sub"), (values.normal, values.small_integers)
    kind = draw.choice("other", ("sparse", "sparse", "dense", *["number"] * (not is_sum)))
    rows, columns = size = cases.shape(
        draw, columns=cases.COLUMNS[: 7 if kind == "dense" else None]
    )
    alpha = {"alpha": draw.choice("alpha", (2, -1))} if is_sum and draw.flag("scaled") else {}
    kinds = plain if alpha or draw.dtype.is_complex else cases.VALUES
    input = cases.matrix(draw, "input", size, kinds)
    dtype = torch.float64 if draw.flag("promotes", one_in=6) else draw.dtype
    other: object
    if kind == "sparse":
        other = cases.matrix(draw, "other", size, plain, dtype=dtype)
    elif kind == "dense":
        shape = draw.choice("broadcast", {"no": size, "row": (columns,), "column": (rows, 1)})
        other = draw.tensor(
            "other", shape, dtype, layout=draw.choice("other layout", ("contiguous", "transposed"))
        )
    else:
        other = draw.choice("number", (3, -0.5, 0))
    is_swapped = kind != "sparse" and name != "div" and draw.flag("swapped")
    return call(*((other, input) if is_swapped else (input, other)), **alpha)


def _divisors(fill: values.Fill) -> Tensor:
    return 1 + fill.gaussian().abs()


def _small_pair(name: str, draw: Draw) -> Arguments:
    """A divisor has no zero, for which the dense reference would give NaN off the pattern."""
    rows, columns = size = _small_shape(draw)
    input = cases.matrix(draw, "input", size, (values.normal,))
    alpha = {"alpha": -2} if name in ("add", "sub") and draw.flag("scaled") else {}
    if name != "div" and not draw.flag("dense"):
        return call(input, cases.matrix(draw, "other", size, (values.normal,)), **alpha)
    shape = draw.choice(
        "broadcast", {"no": size, "row": (columns,), "column": (rows, 1), "all": ()}
    )
    other = draw.tensor("other", shape, values=_divisors, layout="contiguous")
    is_swapped = name != "div" and draw.flag("swapped")
    return call(*((other, input) if is_swapped else (input, other)), **alpha)


def _other_shape(draw: Draw) -> Arguments:
    return call(cases.valid(draw, "input"), cases.matrix(draw, "other", (3, 4)))


_BAD_PAIRS = {
    **cases.bad_matrices("other", lambda draw, bad: call(cases.valid(draw, "input"), bad)),
    "shapes": Invalid(_other_shape, RuntimeError, names="other"),
}
for _name, _places, _ulps in (
    ("add", lambda first, second: first + second, 1),
    ("sub", lambda first, second: first + second, 1),
    ("mul", lambda first, second: first.multiply(second), 4),
    ("div", lambda first, second: first, 4),
):
    built_in(
        f"sparse.{_name}",
        reference=partial(_entrywise, getattr(torch, _name), _places),
        cases=partial(_pair_cases, _name),
        dtypes=_SOME[:3],
        judge=ulps(_ulps),
        **_gradient(getattr(torch, _name), partial(_small_pair, _name)),
        errors=_BAD_PAIRS,
        typical=lambda draw, *size: call(
            *(cases.typical(draw, n, *size) for n in ("input", "other"))
        ),
        light=True,
    )
