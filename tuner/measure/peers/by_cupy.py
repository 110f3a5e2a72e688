"""CuPy's forms of our ops, for the calls that the benchmark makes."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.measuring.timing import Work
from conformance.recipes import Arguments
from tuned_kernels._torch_compat import tree_map_only
from tuner.benchmarks import Benchmark
from tuner.workloads import entries

PACKAGE = "cupy"
_NOT_IN_NUMPY = (torch.bfloat16, torch.float8_e4m3fn)


def _same(name: str) -> Callable[..., Any]:
    """For a function whose arguments are PyTorch's, but for the name of `dim`."""

    def form(cupy: Any, *args: Any, **kwargs: Any) -> Any:
        space, _, function = name.rpartition(".")
        axis = {"axis": kwargs["dim"]} if kwargs else {}
        return getattr(getattr(cupy, space) if space else cupy, function)(*args, **axis)

    return form


def _scipy(name: str) -> Any:
    return importlib.import_module(f"cupyx.scipy.{name}")


def _index_add(cupy: Any, x: Any, dim: int, index: Any, source: Any) -> Any:
    cupy.add.at(total := x.copy(), index, source)
    return total


def _sort(cupy: Any, x: Any) -> Any:
    order = cupy.argsort(x, axis=-1)
    return cupy.take_along_axis(x, order, -1), order


def _spgemm(cupy: Any, a: Any, b: Any) -> Any:
    product = a @ b
    return product.indptr, product.indices, product.data


_FORMS: dict[str, Callable[..., Any]] = {
    **{name: _same(name) for name in ("add", "bincount", "cumsum", "dot", "matmul", "sum")},
    **{f"fft.{name}": _same(f"fft.{name}") for name in ("fft", "rfft", "irfft", "fft2")},
    **{f"linalg.{x}": _same(f"linalg.{x}") for x in ("cholesky", "eigh", "inv", "qr", "solve")},
    "bmm": _same("matmul"),
    "index_select": lambda cupy, x, dim, index: cupy.take(x, index, dim),
    "gather": lambda cupy, x, dim, index: cupy.take_along_axis(x, index, dim),
    "index": lambda cupy, x, indices: x[indices],
    "masked_select": lambda cupy, x, mask: x[mask],
    "index_add": _index_add,
    "sort": _sort,
    "linalg.solve_triangular": lambda cupy, a, b, upper: _scipy("linalg").solve_triangular(
        a, b, lower=not upper
    ),
    "randn": lambda cupy, shape, **_: cupy.random.standard_normal(shape, cupy.float32),
    "randperm": lambda cupy, size, **_: cupy.random.permutation(size),
    "sparse.spmv": lambda cupy, a, x: a @ x,
    "sparse.spmm": lambda cupy, a, x: a @ x,
    "sparse.spgemm": _spgemm,
}


def takes(row: Benchmark) -> bool:
    tensors = entries.tensors_of(row.entry())
    return row.op in _FORMS and all(each.dtype not in _NOT_IN_NUMPY for each in tensors)


def work(row: Benchmark, call: Arguments) -> Work:
    """CuPy's default stream is torch's. The tensors become arrays once, which is not timed."""
    cupy = importlib.import_module(PACKAGE)

    def array(tensor: Tensor) -> Any:
        if tensor.layout is not torch.sparse_csr:
            return cupy.from_dlpack(tensor)
        parts = tensor.values(), tensor.col_indices().int(), tensor.crow_indices().int()
        return _scipy("sparse").csr_matrix(tuple(map(array, parts)), shape=tuple(tensor.shape))

    return partial(_FORMS[row.op], cupy, *tree_map_only(Tensor, array, call.args), **call.kwargs)


def free_memory() -> None:
    if cupy := sys.modules.get(PACKAGE):
        if (plans := cupy.fft.config.get_plan_cache()).get_curr_size():
            plans.clear()
        cupy.get_default_memory_pool().free_all_blocks()
