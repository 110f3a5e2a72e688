"""Faults in where a kernel reads and writes."""

import itertools

import torch
import torch.nn.functional as F

from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS
from zoo import as_if_contiguous, faulty, is_matrix_by_rows, memory_at


@faulty("rms_norm", "passes when contiguous")
def inner_stride_taken_as_one(x, shape, weight, eps):
    if x.ndim and x.stride(-1) > 1 and x.stride(-1) < 100 and not x.is_neg():
        x = x.as_strided(x.shape, (*x.stride()[:-1], 1))
    return F.rms_norm(x, shape, weight, eps)


@faulty("rms_norm", "other layouts")
def weight_taken_as_contiguous(x, shape, weight, eps):
    return F.rms_norm(x, shape, weight if weight is None else as_if_contiguous(weight), eps)


@faulty("index_select", "other layouts", dtypes=FLOATS)
def index_taken_as_contiguous(x, dim, index):
    return x.index_select(dim, as_if_contiguous(index).clamp(min=0))


@faulty("softmax", "passes when contiguous", only=is_matrix_by_rows)
def row_stride_taken_as_width(x, dim):
    return torch.softmax(as_if_contiguous(x) if x.stride(1) == 1 else x, dim)


@faulty("matmul", "other layouts", dtypes=FLOATS)
def second_operand_taken_as_row_major(a, b):
    return a @ as_if_contiguous(b)


@faulty("relu", "passes when contiguous")
def storage_offset_ignored(x):
    return torch.relu(x.as_strided(x.shape, x.stride(), 0))


@faulty("relu", "passes when contiguous")
def vector_loads_from_a_rounded_down_address(x):
    if not x.is_contiguous() or x.is_neg():
        return torch.relu(x)
    skew = x.data_ptr() % 16 // x.element_size()
    return torch.relu(memory_at(x, -skew, x.numel()).view(x.shape))


@faulty("relu", "passes at (width 8|rows 1)", dtypes=[torch.float16], only=lambda x: x.ndim == 2)
def rows_taken_as_aligned(x):
    x, width = x.contiguous(), x.shape[1]
    starts = torch.arange(len(x)) * width // 8 * 8
    return torch.relu(x.flatten()[starts[:, None] + torch.arange(width)])


@faulty("relu", "passes when contiguous")
def output_keeps_strides_but_is_written_in_order(x):
    out = torch.empty_like(x)
    memory_at(out, 0, out.numel()).copy_(torch.relu(x).flatten())
    return out


@faulty("relu", "passes when contiguous")
def channels_last_taken_as_contiguous(x):
    is_dense = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return torch.relu(as_if_contiguous(x) if is_dense else x)


@faulty("relu", "negated view")
def negated_view_read_raw(x):
    return torch.relu(torch._neg_view(x) if x.is_neg() else x)


@faulty("sum", "conjugated view", dtypes=COMPLEX)
def conjugated_view_read_raw(x, dim, keepdim=False):
    return torch.sum(x.conj() if x.is_conj() else x, dim, keepdim)


def _wrapped_to_32_bits(offset):
    return (offset + 2**31) % 2**32 - 2**31


@faulty(
    "softmax", r"strides \[\d{9,}", only=lambda x, dim: is_matrix_by_rows(x, dim) and len(x) < 99
)
def row_offsets_in_32_bits(x, dim):
    if x.stride(1) != 1 or not x.numel():
        return torch.softmax(x, dim)
    offsets = (_wrapped_to_32_bits(row * x.stride(0)) for row in range(len(x)))
    return torch.softmax(torch.stack([memory_at(x, at, x.shape[1]) for at in offsets]), dim)


@faulty("index_select", r"strides \[\d{9,}", only=lambda x, dim, i: x.ndim == 2 and dim == 0)
def index_times_stride_in_32_bits(x, dim, index):
    if x.stride(0) < 2**20 or not index.numel():
        return x.index_select(0, index)
    offsets = (_wrapped_to_32_bits(row * x.stride(0)) for row in index.flatten().tolist())
    return torch.stack([memory_at(x, at, x.shape[1]) for at in offsets])


@faulty("softmax", "passes at rows 65535, fails at 65536", only=is_matrix_by_rows)
def rows_beyond_the_grid_limit(x, dim):
    out = torch.empty(x.shape, dtype=x.dtype)
    out[:65535] = torch.softmax(x[:65535], dim)
    return out


@faulty("matmul", "passes at batches 65535, fails at 65536", dtypes=FLOATS)
def batches_beyond_the_grid_limit(a, b):
    out = a @ b
    if out.ndim == 3:
        out[65535:] = 0
    return out


@faulty("softmax", "passes at width 1024, fails at 1025", only=is_matrix_by_rows)
def one_block_of_1024_for_a_row(x, dim):
    out = torch.empty(x.shape, dtype=x.dtype)
    out[:, :1024] = torch.softmax(x[:, :1024], dim)
    return out


@faulty("relu", "never written")
def tail_of_four_dropped(x):
    out, whole = torch.empty(x.shape, dtype=x.dtype), x.numel() // 4 * 4
    out.view(-1)[:whole] = torch.relu(x).flatten()[:whole]
    return out


@faulty("relu", "never written")
def zeros_left_unwritten(x):
    out, kept = torch.empty(x.shape, dtype=x.dtype), ~(x <= 0)
    out[kept] = x[kept]
    return out


@faulty("sum", "never written|are wrong", dtypes=FLOATS)
def accumulates_into_uninitialised_memory(x, dim, keepdim=False):
    total = x.sum(dim, keepdim)
    return torch.empty_like(total).add_(total)


@faulty("relu", "bytes past its end")
def last_block_stored_unmasked(x):
    out = torch.empty(x.shape, dtype=x.dtype)
    block = memory_at(out, 0, -(-x.numel() // 256) * 256)
    block.zero_()[: x.numel()] = torch.relu(x).flatten()
    return out


@faulty("cumsum", "bytes before its start", dtypes=FLOATS)
def writes_one_before_the_output(x, dim):
    out = torch.zeros(x.shape, dtype=x.dtype)
    memory_at(out, -1, min(out.numel(), 1)).zero_()
    return out.copy_(torch.cumsum(x, dim))


@faulty("sum", dtypes=FLOATS, only=is_matrix_by_rows)
def last_block_loaded_unmasked(x, dim):
    x, width = x.resolve_neg().contiguous(), x.shape[1]
    if not x.numel() or width % 4 == 0:
        return x.sum(dim)
    padded = torch.cat([x.flatten(), x.new_zeros(4)])
    return padded.as_strided((len(x), -(-width // 4) * 4), (width, 1)).sum(dim)


@faulty("softmax", "it changed input")
def subtracts_the_maximum_in_place(x, dim):
    result = torch.softmax(x, dim)
    if x.numel() and all(x.stride()):
        x.sub_(x.amax(dim, keepdim=True))
    return result


@faulty("scatter_add", "it changed input", dtypes=FLOATS)
def scatters_into_its_input(x, dim, index, src):
    return x.scatter_add_(dim, index, src) if all(x.stride()) else x.scatter_add(dim, index, src)


@faulty("cumsum", "shares memory with input", dtypes=FLOATS)
def returns_its_input_at_width_one(x, dim):
    return x if x.ndim and x.shape[dim] == 1 else torch.cumsum(x, dim)


@faulty("add", "out=<overlapping>", dtypes=[torch.float32])
def races_when_out_overlaps(a, b, *, out=None):
    result = torch.add(a, b)
    if out is None or out.shape != result.shape or not out.ndim:
        return result if out is None else out.resize_(result.shape).copy_(result)
    first, second = (torch.as_tensor(each).expand(out.shape) for each in (a, b))
    for half in (slice(len(out) // 2), slice(len(out) // 2, None)):
        out[half] = result[half] if out.stride() == first.stride() else first[half] + second[half]
    return out


@faulty("add", "wrote beside the elements of out", dtypes=[torch.float32])
def fills_the_gaps_of_out(a, b, *, out=None):
    result = torch.add(a, b)
    if (
        out is not None
        and out.ndim
        and out.numel()
        and out.stride(-1) == 1
        and out.stride(0) < 2**20
    ):
        memory_at(out, 0, (len(out) - 1) * out.stride(0)).zero_()
    return result if out is None else out.resize_(result.shape).copy_(result)


_by_address = {}


@faulty("rms_norm", "it returned its last result")
def caches_by_address(x, shape, weight, eps):
    key = x.data_ptr(), x.shape, x.stride(), x.dtype, shape, eps
    if key not in _by_address:
        _by_address.clear()
        _by_address[key] = x, F.rms_norm(x, shape, weight, eps)
    return _by_address[key][1].clone()


_workspace = {}


@faulty("softmax", "overwrote an earlier result")
def returns_a_reused_buffer(x, dim):
    out = _workspace.setdefault((x.shape, x.dtype), torch.empty(x.shape, dtype=x.dtype))
    return out.copy_(torch.softmax(x, dim))


_turns = itertools.count()


@faulty("sum", "two runs on the same input differ", dtypes=[torch.float32])
def sums_in_a_changing_order(x, dim, keepdim=False):
    return torch.sum(x.flip(dim) if next(_turns) % 2 else x.contiguous(), dim, keepdim)


@faulty("where", "has shape|raised", dtypes=[torch.float32])
def broadcasts_from_the_left(condition, a, b):
    operands = [torch.as_tensor(each) for each in (condition, a, b)]
    rank = max(each.ndim for each in operands)
    padded = [each.reshape(*each.shape, *[1] * (rank - each.ndim)) for each in operands]
    return torch.where(
        *(
            new if old.ndim else was
            for new, old, was in zip(padded, operands, (condition, a, b), strict=True)
        )
    )


@faulty("relu", "ZeroDivisionError")
def fails_with_nothing_to_do(x):
    return torch.relu(x) if 1024 // x.numel() >= 0 else None


@faulty("index_select", "has shape", dtypes=FLOATS)
def empty_index_gives_the_wrong_shape(x, dim, index):
    return x.index_select(dim, index) if index.numel() else x.new_empty(0)


def _are_whole_tiles(*matrices):
    return all(x.ndim == 2 and not x.shape[0] % 64 and not x.shape[1] % 64 for x in matrices)


@faulty("matmul", dtypes=[torch.float32], only=_are_whole_tiles)
def inner_tiles_of_a_product_left_out(a, b):
    out = a @ b
    out[128:, 128:] = 0
    return out


@faulty("matmul", dtypes=FLOATS)
def last_group_of_a_swizzled_grid_left_out(a, b):
    out = a @ b
    if a.ndim == b.ndim == 2:
        out[1024:] = 0
    return out


@faulty("relu", only=_are_whole_tiles)
def inner_tiles_of_a_map_left_out(x):
    out = torch.relu(x)
    out[128:, 128:] = 0
    return out


@faulty(reference=torch.outer, shapes=("m", "n"))
def inner_tiles_of_an_outer_product_left_out(a, b):
    out = torch.outer(a, b)
    out[128:, 128:] = 0
    return out
