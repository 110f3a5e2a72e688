"""Faults in what a kernel computes."""

import torch
import torch.nn.functional as F

from tuned_kernels.runtime.dtypes import FLOATS, HALVES, INTEGERS
from zoo import faulty, is_matrix_by_rows, wide


@faulty("relu", "expected nan")
def relu_loses_nan(x):
    return torch.where(x > 0, x, 0)


@faulty("maximum", "expected nan")
def maximum_loses_nan(a, b):
    return torch.fmax(a, b)


@faulty("argmax", "values: (some nan|special)", dtypes=FLOATS)
def argmax_skips_nan(x, dim):
    return torch.argmax(x.nan_to_num(-torch.inf, torch.inf, -torch.inf), dim)


@faulty("argmax", only=is_matrix_by_rows)
def argmax_takes_the_last_tie(x, dim):
    return x.shape[dim] - 1 - torch.argmax(x.flip(dim), dim)


@faulty("argmax", r"shape \[\d+, 4097\]", only=is_matrix_by_rows)
def argmax_ties_go_to_the_later_block(x, dim):
    first = torch.argmax(x, dim)
    if x.shape[1] <= 4096:
        return first
    later = 4096 + torch.argmax(x[:, 4096:], dim)
    return torch.where(
        x.gather(1, later[:, None]) == x.gather(1, first[:, None]), later[:, None], first[:, None]
    )[:, 0]


@faulty("argmax", dtypes=FLOATS, only=is_matrix_by_rows)
def argmax_starts_from_zero(x, dim):
    return torch.argmax(x.clamp(min=0), dim)


@faulty("argmax", dtypes=[torch.int64])
def argmax_compares_as_float(x, dim):
    return torch.argmax(x.float(), dim)


@faulty("topk", "a place of its own", only=lambda x, k, dim: is_matrix_by_rows(x, dim) and k < 20)
def topk_repeats_a_tied_index(x, k, dim):
    values = x.topk(k, dim).values
    same = (x[:, None, :] == values[:, :, None]) | x[:, None, :].isnan() & values[
        :, :, None
    ].isnan()
    return values, same.byte().argmax(-1) if x.numel() else x.topk(k, dim).indices


@faulty("topk", "the value of that rank")
def topk_is_not_sorted(x, k, dim):
    return tuple(each.flip(dim) for each in x.topk(k, dim))


@faulty("topk", "has dtype int32")
def topk_returns_int32_indices(x, k, dim):
    values, indices = x.topk(k, dim)
    return values, indices.int()


@faulty("scatter", "one of the sources", dtypes=FLOATS)
def scatter_adds_duplicates(x, dim, index, src):
    if not isinstance(src, torch.Tensor):
        raise NotImplementedError
    return x.scatter_reduce(dim, index, src, "sum", include_self=False)


@faulty("scatter_add", dtypes=FLOATS)
def scatter_add_without_atomics(x, dim, index, src):
    used = src[tuple(map(slice, index.shape))]
    return x.scatter(dim, index, x.gather(dim, index) + used)


@faulty("gather", dtypes=FLOATS)
def gather_keeps_indices_in_16_bits(x, dim, index):
    return x.gather(dim, index % 2**15)


@faulty("gather", dtypes=[torch.int64])
def gather_moves_through_float(x, dim, index):
    return x.double().gather(dim, index).long()


@faulty("where", "got 0, expected -0|got nan", dtypes=[torch.float32])
def where_by_arithmetic(condition, a, b):
    return (condition * a + ~condition * b).to(torch.where(condition, a, b).dtype)


@faulty(
    "cumsum", dtypes=HALVES, only=lambda x, dim: is_matrix_by_rows(x, dim) and x.shape[1] < 9999
)
def cumsum_carries_in_half_precision(x, dim):
    out, carry = torch.empty(x.shape, dtype=x.dtype), x.new_zeros(len(x), 1)
    for start in range(0, x.shape[1], 32):
        out[:, start : start + 32] = x[:, start : start + 32].float().cumsum(1) + carry
        carry = out[:, min(start + 32, x.shape[1]) - 1, None]
    return out


@faulty("sum", dtypes=HALVES, only=is_matrix_by_rows)
def sum_rounds_each_block_to_half(x, dim):
    return torch.stack([block.sum(1) for block in x.split(256, 1)]).sum(0)


@faulty("matmul", dtypes=HALVES, only=lambda a, b: a.ndim == b.ndim == 2)
def matmul_accumulates_in_half(a, b):
    out = a.new_zeros(len(a), b.shape[1])
    for left, right in zip(a.split(64, 1), b.split(64), strict=True):
        out += (left.float() @ right.float()).to(a.dtype)
    return out


@faulty("matmul", dtypes=[torch.float32])
def matmul_uses_tf32_unasked(a, b):
    a, b = ((x.resolve_neg().view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b))
    return a @ b


@faulty("matmul", "passes at k", dtypes=FLOATS, only=lambda a, b: a.ndim == b.ndim == 2)
def matmul_drops_the_last_partial_tile(a, b):
    whole = max(a.shape[1] // 16 * 16, min(a.shape[1], 16))
    return a[:, :whole] @ b[:whole]


@faulty("sum", "fails at 32769", dtypes=FLOATS, only=is_matrix_by_rows)
def sum_drops_the_last_of_a_long_row(x, dim):
    return wide(x[:, :-1] if x.shape[1] > 32768 else x).sum(1).to(x.dtype)


@faulty("sum", dtypes=[torch.int32])
def sum_accumulates_in_int32(x, dim):
    return x.sum(dim, dtype=torch.int32).long()


@faulty("sum", dtypes=[torch.float64])
def sum_of_doubles_in_float(x, dim):
    return x.float().sum(dim).double()


@faulty("cumsum", "passes at width 2048, fails at 2049", dtypes=FLOATS, only=is_matrix_by_rows)
def cumsum_forgets_the_carry(x, dim):
    return torch.cat([block.cumsum(1) for block in x.split(2048, 1)], 1)


@faulty("softmax", "values: (large|off centre)")
def softmax_overflows(x, dim):
    exponentials = wide(x).exp()
    return (exponentials / exponentials.sum(dim, keepdim=True)).to(x.dtype)


@faulty("softmax", only=lambda x, dim: is_matrix_by_rows(x, dim) and x.numel())
def softmax_maximum_starts_from_zero(x, dim):
    exponentials = (wide(x) - x.amax(1, keepdim=True).clamp(min=0)).exp()
    return (exponentials / exponentials.sum(1, keepdim=True)).to(x.dtype)


@faulty(
    "softmax",
    "values: (masked|some infinite)",
    only=lambda x, d: is_matrix_by_rows(x, d) and x.numel(),
)
def online_softmax_meets_a_masked_block(x, dim):
    highest, total = torch.full((len(x), 1), -torch.inf, dtype=torch.float64), 0
    for block in wide(x).split(256, 1):
        higher = torch.maximum(highest, block.amax(1, keepdim=True))
        total = total * (highest - higher).exp() + (block - higher).exp().sum(1, keepdim=True)
        highest = higher
    return ((wide(x) - highest).exp() / total).to(x.dtype)


@faulty("softmax", "got 0,")
def softmax_of_a_wide_row_is_zeros(x, dim):
    return torch.softmax(x, dim) * (not x.ndim or x.shape[dim] < 100_000)


@faulty("softmax", dtypes=[torch.float32])
def softmax_by_logsumexp_cancels(x, dim):
    return (x - x.logsumexp(dim, keepdim=True)).exp() + 0 * torch.softmax(x, dim)


@faulty("softmax", "passes when dim is -1", only=lambda x, dim: x.ndim == 2)
def softmax_ignores_dim(x, dim):
    return torch.softmax(x, -1)


def _rms_norm(x, shape, weight, scale):
    dims = tuple(range(-len(shape), 0))
    normed = wide(x) * scale(dims)
    return (normed if weight is None else normed * weight).to(x.dtype)


@faulty("rms_norm", "values: (large|off centre)", dtypes=[torch.float16])
def rms_norm_squares_in_half(x, shape, weight, eps):
    squares = torch.where((x * x).isinf(), torch.inf, wide(x) ** 2)
    return _rms_norm(x, shape, weight, lambda dims: (squares.mean(dims, True) + eps).rsqrt())


@faulty("rms_norm")
def rms_norm_adds_eps_outside_the_root(x, shape, weight, eps):
    return _rms_norm(x, shape, weight, lambda d: 1 / ((wide(x) ** 2).mean(d, True).sqrt() + eps))


@faulty("rms_norm", "passes at width", only=lambda x, shape: len(shape) == 1)
def rms_norm_divides_by_the_padded_width(x, shape, weight, eps):
    padded = max(-(-shape[0] // 32) * 32, 1)
    return _rms_norm(
        x, shape, weight, lambda d: ((wide(x) ** 2).sum(d, True) / padded + eps).rsqrt()
    )


@faulty(
    reference=lambda x, w: F.layer_norm(x, w.shape, w), shapes=("m n", "n"), symptom="off centre"
)
def layer_norm_variance_cancels(x, weight):
    single = x.float()
    mean = single.mean(-1, keepdim=True)
    variance = (single * single).mean(-1, keepdim=True) - mean * mean
    return ((single - mean) * (variance + 1e-5).rsqrt() * weight).to(x.dtype)


@faulty(reference=F.gelu, shapes=("... n",))
def gelu_is_the_tanh_approximation(x):
    return F.gelu(x, approximate="tanh")


@faulty(reference=F.softplus, shapes=("n",), symptom="got inf")
def softplus_overflows(x):
    return torch.log1p(x.float().exp()).to(x.dtype)


@faulty("div", "rounding_mode='floor'", dtypes=INTEGERS)
def floor_division_truncates(a, b, *, rounding_mode=None):
    return torch.div(a, b, rounding_mode=rounding_mode and "trunc")


@faulty("add", dtypes=[torch.float32])
def add_flushes_subnormals(a, b):
    total = torch.add(a, b)
    return torch.where(total.abs() < torch.finfo(total.dtype).tiny, 0, total)


@faulty("add", dtypes=[torch.bfloat16])
def add_truncates_to_bfloat16(a, b):
    total = torch.add(torch.as_tensor(a).float(), b).contiguous()
    return (total.view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


@faulty("add", "has dtype")
def add_does_not_promote(a, b):
    return torch.add(a, b).to(a.dtype)


@faulty("sparse.to_dense")
def to_dense_overwrites_duplicates(sparse):
    dense = torch.zeros(sparse.shape, dtype=sparse.dtype)
    return dense.index_put_(tuple(sparse._indices()), sparse._values())


@faulty("linalg.inv", "values:  ?needing pivots", only=lambda a: a.shape[-1] > 1)
def inv_without_pivoting(a):
    n = a.shape[-1]
    rows = torch.cat([a, torch.eye(n, dtype=a.dtype).expand(a.shape)], -1)
    for k in range(n):
        pivot = rows[..., k, None, :] / rows[..., k, None, k, None]
        rows = rows - rows[..., :, k, None] * pivot
        rows[..., k, None, :] = pivot
    return rows[..., n:]


@faulty(reference=lambda a, gate: a * gate.sigmoid(), shapes=("m n", "n"), dtypes=[torch.float32])
def gate_overflows_in_the_second_argument(a, gate):
    return a * (gate.exp() / (1 + gate.exp()))
