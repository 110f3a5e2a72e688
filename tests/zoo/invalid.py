"""Kernels that accept what they must refuse."""

import torch

from zoo import faulty

ONE_DTYPE = {"dtypes": [torch.float32], "invalid": True}


@faulty("index_select", "accepted an invalid call", **ONE_DTYPE)
def negative_index_wraps(x, dim, index):
    rows = x.shape[dim] if x.ndim else 1
    return x.index_select(dim, torch.where(index < 0, index + rows, index))


@faulty("gather", "accepted an invalid call", **ONE_DTYPE)
def index_is_clamped(x, dim, index):
    return x.gather(dim, index.clamp(0, x.shape[dim] - 1 if x.ndim else 0))


@faulty("where", "accepted an invalid call", **ONE_DTYPE)
def shapes_that_do_not_broadcast_are_cut(condition, a, b):
    if getattr(a, "shape", None) == (4,) and condition.shape == (2, 3):
        a = a[:3]
    return torch.where(condition, a, b)


@faulty("linalg.inv", "accepted an invalid call", **ONE_DTYPE)
def singular_matrix_goes_unreported(a):
    return torch.linalg.inv_ex(a).inverse


@faulty("linalg.inv", "its error does not match", **ONE_DTYPE)
def singular_matrix_is_not_named(a):
    inverse, info = torch.linalg.inv_ex(a)
    if info.any():
        raise torch.linalg.LinAlgError("a matrix is singular")
    return inverse
