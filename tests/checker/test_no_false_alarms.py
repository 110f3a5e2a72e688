"""PyTorch's own ops, and honest kernels that work another way, pass at every seed.

The default depth tries one seed, and `--depth full` twenty.
"""

import itertools
from functools import reduce
from typing import NamedTuple

import numpy
import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance.spec import find_spec
from tuned_kernels.runtime.dtypes import FLOATS, REALS

pytestmark = pytest.mark.slow

HALVES = (torch.float16, torch.bfloat16)
PYTORCH = {
    name: reduce(getattr, name.split("."), torch)
    for name in (
        *("softmax", "sum", "cumsum", "argmax", "topk", "gather", "scatter_add", "matmul"),
        *("index_select", "where", "add", "relu", "linalg.inv"),
    )
} | {"rms_norm": F.rms_norm, "sparse.to_dense": torch.Tensor.to_dense}


class KnownFault(NamedTuple):
    """Inputs on which PyTorch is itself wrong. `docs/reference/bounds.md` lists them."""

    op: str
    device: str
    applies: object


def _sums_halves_in_pieces(x, dim=None):
    return x.dtype in HALVES and x.numel() > 2**15 and torch.get_num_threads() > 1


def _has_negative_nan(x):
    return x.is_floating_point() and bool((x.isnan() & x.cpu().signbit().to(x.device)).any())


def _has_a_vast_stride(a, b):
    return any(
        sum(n * step for n, step in zip(x.shape, x.stride(), strict=True)) >= 2**31 for x in (a, b)
    )


def _expands_over_part_of_a_row(x, dim, index, src):
    is_expanded = index.ndim > 1 and 0 in index.stride()[1:] and dim in (0, -x.ndim)
    return x.is_floating_point() and is_expanded and index.shape[1:] != x.shape[1:]


KNOWN_FAULTS = [
    KnownFault("scatter_add", "cpu", _expands_over_part_of_a_row),
    KnownFault("sum", "cpu", _sums_halves_in_pieces),
    KnownFault("cumsum", "cuda", lambda x, *rest: x.dtype in HALVES),
    KnownFault("matmul", "cpu", lambda a, b: a.dtype is torch.int64 and _has_a_vast_stride(a, b)),
    KnownFault("matmul", "cuda", _has_a_vast_stride),
    KnownFault("rms_norm", "cuda", lambda x, *rest: bool(x.isinf().any())),
    KnownFault("topk", "cuda", lambda x, *rest: _has_negative_nan(x)),
]


@pytest.fixture(autouse=True)
def products_accumulate_in_float32():
    """By default PyTorch lets cuBLAS add partial products in half precision."""
    matmul = torch.backends.cuda.matmul
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_bf16_reduced_precision_reduction = False
    yield
    matmul.allow_fp16_reduced_precision_reduction = True
    matmul.allow_bf16_reduced_precision_reduction = True


@pytest.mark.parametrize("name", PYTORCH)
def test_pytorch_passes(name, seed, share, device):
    faults = [
        each.applies for each in KNOWN_FAULTS if (each.op, each.device) == (name, device.type)
    ]

    def op(*args, **kwargs):
        if any(applies(*args) for applies in faults):
            raise NotImplementedError("PyTorch is known to be wrong here")
        return PYTORCH[name](*args, **kwargs)

    # A bad index on a GPU ends PyTorch's context.
    report = conformance.check(
        op, like=name, device=device, seed=seed, invalid=device.type == "cpu"
    )
    assert report.checked >= 250 * share


def test_pytorchs_cpu_sum_of_halves_is_wrong(python):
    script = """
import torch
torch.set_num_threads(2)
x = torch.tensor([5.0, -5.0], dtype=torch.float16).repeat_interleave(20_000)
print(x.sum().item(), x.double().sum().item())
"""
    assert python("-c", script, OMP_NUM_THREADS="2").stdout == "nan 0.0\n"


def test_pytorchs_cpu_scatter_add_is_wrong_and_the_reference_is_not():
    args = torch.zeros(3, 17), 0, torch.tensor([[2]]).expand(1, 16), torch.ones(1, 16)
    assert torch.scatter_add(*args).sum(1).tolist() == [0, 2, 14]
    assert find_spec("scatter_add").reference(*args).sum(1).tolist() == [0, 0, 16]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cumsum", "rms_norm", "topk"])
def test_pytorchs_cuda_faults_are_still_there(name):
    """That of `matmul` would end the CUDA context."""
    with pytest.raises(conformance.Failure) as caught:  # noqa: PT012
        for seed in range(20):
            conformance.check(PYTORCH[name], like=name, device="cuda", seed=seed)
    print(caught.value)
    args, _ = conformance.arguments(PYTORCH[name], caught.value.case, like=name)
    assert any(fault.applies(*args) for fault in KNOWN_FAULTS if fault.op == name)


def single(x):
    return x if x.dtype is torch.float64 else x.float()


def one_by_one(x, dim):
    """Running sums in the strictest order, each rounded to the dtype."""
    x = x.resolve_neg()
    return torch.from_numpy(numpy.add.accumulate(numpy.atleast_1d(x.numpy()), dim)).view(x.shape)


def sequential_total(x, dim):
    return one_by_one(x, dim).narrow(dim, -1, 1) if x.ndim and x.shape[dim] else x.sum(dim, True)


def sequential_sum(x, dim, keepdim=False):
    if isinstance(dim, tuple):
        raise NotImplementedError
    total = sequential_total(single(x), dim).to(x.dtype)
    return (total if keepdim else total.squeeze(dim)).clone()


def sequential_cumsum(x, dim):
    return one_by_one(single(x), dim).to(x.dtype)


def doubling_cumsum(x, dim):
    sums, step = torch.atleast_1d(single(x)).movedim(dim, -1).clone(), 1
    while step < sums.shape[-1]:
        sums = torch.cat([sums[..., :step], sums[..., step:] + sums[..., :-step]], -1)
        step *= 2
    return sums.movedim(-1, dim).reshape(x.shape).to(x.dtype)


def softmax_by_exp2_and_reciprocal(x, dim):
    if not x.numel():
        return torch.empty_like(x)
    powers = ((single(x) - x.amax(dim, keepdim=True)) * 1.4426950408889634).exp2()
    return (powers * sequential_total(powers, dim).reciprocal()).to(x.dtype)


def rms_norm_rounded_before_its_weight(x, shape, weight, eps):
    rows = single(x).flatten(-len(shape))
    scale = (sequential_total(rows * rows, -1) / rows.shape[-1] + eps).rsqrt()
    normed = (rows * scale).reshape(x.shape).to(x.dtype)
    return normed if weight is None else normed * weight


def argmax_by_sorting(x, dim, keepdim=False):
    if not x.ndim:
        return torch.tensor(0)
    first = x.argsort(dim=dim, descending=True, stable=True).narrow(dim, 0, 1)
    return first if keepdim else first.squeeze(dim)


def topk_preferring_the_last_tie(x, k, dim, largest=True, sorted=True):
    if not x.ndim:
        return x.clone(), torch.tensor(0)
    values, places = x.flip(dim).sort(dim=dim, descending=largest, stable=True)
    found = values.narrow(dim, 0, k), x.shape[dim] - 1 - places.narrow(dim, 0, k)
    return found if sorted else tuple(each.flip(dim) for each in found)


_calls = itertools.count()


def shuffled(dim, index, src):
    """Another order on each call, as atomics have."""
    if not (index.ndim and index.numel()):
        return index, src
    order = torch.randperm(index.shape[dim], generator=torch.Generator().manual_seed(next(_calls)))
    if not isinstance(src, torch.Tensor):
        return index.index_select(dim, order), src
    used = torch.atleast_1d(src)[tuple(map(slice, index.shape))]
    return index.index_select(dim, order), used.index_select(dim, order)


def scatter_add_in_any_order(x, dim, index, src):
    return x.scatter_add(dim, *shuffled(dim, index, src))


def scatter_in_any_order(x, dim, index, src):
    return x.scatter(dim, *shuffled(dim, index, src))


def matmul_split_backwards(a, b):
    pieces = zip(single(a).split(48, -1), single(b).split(48, max(b.ndim - 2, 0)), strict=True)
    return sum(reversed([left @ right for left, right in pieces])).to(a.dtype)


def layer_norm(x, weight):
    return F.layer_norm(x, weight.shape, weight)


def total_by_a_warp(x):
    """Each of 32 lanes adds its share of a row in order."""
    lanes = F.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return sequential_total(sequential_total(lanes, -2).squeeze(-2), -1)


def layer_norm_in_two_passes(x, weight, total=total_by_a_warp):
    centred = x.float() - total(x.float()) / x.shape[-1]
    variance = total(centred * centred) / x.shape[-1]
    return (centred * (variance + 1e-5).rsqrt() * weight).to(x.dtype)


def silu_mul(a, b):
    return F.silu(a) * b


def fused_silu_mul(a, b):
    return (a.float() * a.float().sigmoid() * b).to(a.dtype)


def linear(x, weight, bias):
    return x @ weight.T + bias


def fused_linear(x, weight, bias):
    return (matmul_split_backwards(x.float(), weight.T.float()) + bias).to(x.dtype)


HONEST = {
    sequential_sum: {"like": "sum", "dtypes": FLOATS},
    sequential_cumsum: {"like": "cumsum", "dtypes": FLOATS},
    doubling_cumsum: {"like": "cumsum", "dtypes": FLOATS},
    softmax_by_exp2_and_reciprocal: {"like": "softmax"},
    rms_norm_rounded_before_its_weight: {"like": "rms_norm"},
    argmax_by_sorting: {"like": "argmax"},
    topk_preferring_the_last_tie: {"like": "topk"},
    scatter_add_in_any_order: {"like": "scatter_add", "dtypes": REALS},
    scatter_in_any_order: {"like": "scatter", "dtypes": REALS},
    matmul_split_backwards: {"like": "matmul", "dtypes": FLOATS},
    layer_norm_in_two_passes: {"reference": layer_norm, "shapes": ("m n", "n")},
    layer_norm: {"reference": layer_norm, "shapes": ("... n", "n")},
    fused_silu_mul: {"reference": silu_mul, "shapes": ("... n", "... n")},
    fused_linear: {"reference": linear, "shapes": ("m k", "n k", "n")},
}


@pytest.mark.parametrize("kernel", HONEST, ids=lambda kernel: kernel.__name__)
def test_an_honest_kernel_passes(kernel, seed, share):
    report = conformance.check(kernel, device="cpu", seed=seed, **HONEST[kernel])
    assert report.checked >= 250 * share


def test_one_float32_sum_of_a_vast_row_far_from_zero_is_reported():
    """It is a limit that the manual states: such a mean is off by a fifth of the row's spread."""

    def by_one_thread(x, weight):
        return layer_norm_in_two_passes(x, weight, lambda rows: sequential_total(rows, -1))

    case = {"size n": 100_003, "size m": 1, "values": "off_centre"}
    with pytest.raises(conformance.Failure, match="are wrong"):
        conformance.check(
            by_one_thread, device="cpu", case=case, **HONEST[layer_norm_in_two_passes]
        )
