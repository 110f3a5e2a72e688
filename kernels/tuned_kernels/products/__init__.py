"""Ops that combine the rows of one operand with the columns of another."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.products.convolution_gradients import conv2d_input, conv2d_weight
from tuned_kernels.products.convolutions import conv1d, conv2d
from tuned_kernels.products.distance_gradients import cdist_backward
from tuned_kernels.products.distances import cdist, pdist
from tuned_kernels.products.kronecker import khatri_rao, kron
from tuned_kernels.products.layers import (
    linear,
    linear_act,
    linear_residual,
    mixed_linear,
    scaled_mm,
)
from tuned_kernels.products.linear_loss import linear_cross_entropy
from tuned_kernels.products.matmuls import addmm, bmm, matmul, mm, mv, semiring_matmul
from tuned_kernels.products.squareform import squareform
from tuned_kernels.products.wide_totals import add_product

__all__ = [
    "add_product",
    "addmm",
    "bmm",
    "cdist",
    "cdist_backward",
    "conv1d",
    "conv2d",
    "conv2d_input",
    "conv2d_weight",
    "khatri_rao",
    "kron",
    "linear",
    "linear_act",
    "linear_cross_entropy",
    "linear_residual",
    "matmul",
    "mixed_linear",
    "mm",
    "mv",
    "pdist",
    "scaled_mm",
    "semiring_matmul",
    "squareform",
]
