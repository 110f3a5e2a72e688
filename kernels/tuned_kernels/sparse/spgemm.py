"""`spgemm`: count each row's products, make them, sort them by column, and add equal columns.

Where every row's products fit in a block, all of that happens there. Otherwise the products go
through the radix sort. Either way memory follows the number of products.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.runtime import dtypes, sparsity
from tuned_kernels.runtime.arguments import pointer, u32
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.public import never_compiled
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan import Offsets
from tuned_kernels.sparse import row_lengths
from tuned_kernels.sparse.entries import KEY, Entries, bits_for, by_rows, keys_of
from tuned_kernels.sparse.formats import to_coo
from tuned_kernels.sparse.gradients import needs_gradient, refuse_second_gradient
from tuned_kernels.sparse.matrix import COO, CSC, Form, Matrix, Pattern, operation, vector
from tuned_kernels.sparse.multiply import MULTIPLIED, check_inner_sizes
from tuned_kernels.sparse.sampling import sampled_product
from tuned_kernels.sparse.steps import HERE, New, Step, summed_as

_OP = "sparse.spgemm"
_MOST_IN_A_BLOCK = 4096
# Every team is as large as the longest row needs. Past this many places for each real product, the
# radix sort does less work.
_MOST_PADDING = 16

_count_products = Step(f"{_OP}/count_products", "spgemm.cu")
_offsets = Offsets(f"{_OP}/offsets")
_expand = Step(f"{_OP}/expand", "spgemm.cu")
_close_gaps = Step(f"{_OP}/close_gaps", "spgemm.cu")


@dataclass(frozen=True, kw_only=True)
class _TeamsProblem(Problem):
    """A row has `most` products at most. `tensors` are the op's operands."""

    form: Form
    tensors: tuple[TensorInfo, ...]
    most: int

    def features(self) -> Features:
        _, columns, values = self.outputs
        sizes = {"rows": self.form.rows, "mean": columns.numel // self.form.rows}
        types = [values.dtype, self.tensors[0].dtype]
        return Features("spgemm/1", types, {"most": self.most}, sizes)


def _shared_bytes(config: Config, dtype: torch.dtype) -> tuple[int, int]:
    """Dynamic, for the terms and their sort, and static, for the runs and their scan."""
    threads, items = config["threads"], config["items"]
    dynamic = threads * (items * dtypes.accumulator(dtype).itemsize + (items + 1) * 8)
    return dynamic, 2 * threads * (items + 1) + 128


def _usual_block(most: int) -> Config:
    return {"threads": max(most // 8, 128), "items": 8}


def _fits_a_block(most: int, values: Tensor) -> bool:
    card = backend_for(values.device).card
    needed = _shared_bytes(_usual_block(most), values.dtype)
    return most <= _MOST_IN_A_BLOCK and card.has_room(*needed)


class _InTeams(Variant[_TeamsProblem]):
    name = "teams"
    source = HERE / "spgemm_teams.cu"
    space = {"threads": (128, 256, 512), "items": (4, 8)}

    def allows(self, problem: _TeamsProblem, config: Config) -> bool:
        fits = problem.card.has_room(*_shared_bytes(config, problem.outputs[2].dtype))
        return fits and config["threads"] * config["items"] >= problem.most

    def default(self, problem: _TeamsProblem) -> Config:
        return _usual_block(problem.most)

    def launches(self, problem: _TeamsProblem, config: Config) -> list[Launch]:
        threads, items, dtype = config["threads"], config["items"], problem.outputs[2].dtype
        rows = problem.form.argument(*problem.tensors[:2])
        starts, firsts, *factors = map(vector, problem.tensors[2:])
        lane_bits = bits_for(ceil_div(problem.most, items))
        results = (pointer(dtypes.stored_ctype(each.dtype), each.slot) for each in problem.outputs)
        name = instantiate("multiply_in_teams", threads, items, summed_as(dtype), rows, *factors)
        arguments = [rows, starts, firsts, *factors, u32(lane_bits), *results]
        kernel, (dynamic, static) = Kernel(self.source, name), _shared_bytes(config, dtype)
        blocks = ceil_div(problem.form.rows << lane_bits, threads)
        return [Launch(kernel, blocks, threads, arguments, dynamic, static_bytes=static)]


class _Teams(Op[_TeamsProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _TeamsProblem:
        tensors = tuple(require_tensor(_OP, each) for each in operands)
        form, total, most = options
        results = (form.rows, torch.int32), (total, torch.uint32), (total, tensors[-1].dtype)
        counts, *others = (
            to.other(number).describe([size], [1], dtype, tensors[0].device)
            for number, (size, dtype) in enumerate(results)
        )
        return _TeamsProblem(
            output=counts, others=tuple(others), form=form, tensors=tensors, most=most
        )


_teams = _Teams(
    f"{_OP}/rows",
    operands=("pointers", "indices", "starts", "firsts", "left", "columns", "right"),
    options=("form", "total", "most"),
    variants=(_InTeams(),),
)


class _Products(NamedTuple):
    """What `expansion.cuh` finds a product from."""

    starts: Tensor
    firsts: Tensor
    left: Tensor
    columns: Tensor
    right: Tensor


def _multiplied(left: Matrix, right: Matrix, index_dtype: torch.dtype) -> Matrix:
    """Of two CSR matrices, as a third."""
    rows, count = left.pattern, len(left.values) or 1
    form = rows.form._replace(columns=right.form.columns)
    each = New(torch.int64, (count,))
    threads = max(count, right.pattern.threads)
    firsts, counts = _count_products(threads, (rows, right.pattern), each, each)
    starts = _offsets(counts)
    products = _Products(starts, firsts, left.values, right.pattern.minor, right.values)
    most = power_of_two(row_lengths.measure(rows, starts))
    total = int(starts[-1].item())
    is_even = 0 < form.rows * most <= _MOST_PADDING * total
    if is_even and _fits_a_block(most, right.values) and form.columns < 2**31:
        return _in_teams(form, rows, products, total, most, index_dtype)
    return _by_sorting(form, rows, products, total).as_rows(form, index_dtype)


def _in_teams(
    form: Form, rows: Pattern, products: _Products, total: int, most: int, index_dtype: torch.dtype
) -> Matrix:
    lengths, columns, values = _teams.run((*rows[1:], *products), (rows.form, total, most))
    offsets = _offsets(lengths)
    count = int(offsets[-1].item())
    dtype = index_dtype if count < 2**31 else torch.int64
    lane_bits = min(bits_for(count // (4 * form.rows)), 5)
    pointers, indices, packed = _close_gaps(
        (form.rows + 1) << lane_bits,
        (rows, products.starts, offsets, columns, values, lane_bits),
        New(dtype, (form.rows + 1,)),
        New(dtype, (count,)),
        New(values.dtype, (count,)),
    )
    return Matrix(Pattern(form, pointers, indices), packed)


def _by_sorting(form: Form, rows: Pattern, products: _Products, total: int) -> Entries:
    dtype = products.left.dtype
    keys, terms = _expand(
        total,
        (rows, *products, bits_for(form.columns)),
        New(KEY, (total,)),
        New(dtypes.accumulator(dtype), (total,)),
        types=(summed_as(dtype),),
    )
    sums = Entries((form.rows, form.columns), keys, terms).coalesced()
    return sums if terms.dtype == dtype else sums._replace(values=cast(sums.values, dtype))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, other: Tensor) -> Tensor:
        context.save_for_backward(input, other)
        return _spgemm(input, other)

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        refuse_second_gradient(_OP)
        (input, other), (needs_input, needs_other) = context.saved_tensors, context.needs_input_grad
        grad = grad if sparsity.is_sparse(grad) else to_coo(grad)
        return (
            sampled_product(input, grad, other) if needs_input else None,
            sampled_product(other, input, grad, by_columns=True) if needs_other else None,
        )


@operation(gradient=NoRules.COMPOSED)
def spgemm(input: Tensor, other: Tensor) -> Tensor:
    """The product of two sparse matrices, coalesced and in the layout of `input`.

    It has an entry wherever two stored entries meet, even if their products cancel.
    """
    if needs_gradient(input, other):
        return _Differentiable.apply(input, other)  # type: ignore[no-untyped-call]
    return _spgemm(input, other)


def _spgemm(input: Tensor, other: Tensor) -> Tensor:
    left, right = (
        Matrix.of(_OP, *each, MULTIPLIED) for each in (("input", input), ("other", other))
    )
    left.check_partner("other", right.values)
    check_inner_sizes(_OP, input, other)
    layout, shape = input.layout, (left.form.rows, right.form.columns)
    if shape[0] * shape[1] >= 2**63:
        raise RuntimeError(f"{_OP}: no tensor can have the result's shape, {list(shape)}")
    index_dtype = left.index_dtype if left.index_dtype == right.index_dtype else torch.int64
    if layout == CSC:
        left, right = right.transposed(), left.transposed()
    product = _multiplied(by_rows(left), by_rows(right), index_dtype)
    if layout == COO:
        return Entries(shape, keys_of(product.pattern), product.values).tensor(
            left.form, index_dtype
        )
    return sparsity.assemble(layout, shape, *product.pattern[1:], product.values)
