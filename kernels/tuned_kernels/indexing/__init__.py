"""Ops that read or write at positions given by a tensor."""

from tuned_kernels.indexing.bincounts import bincount
from tuned_kernels.indexing.masks import masked_select, nonzero
from tuned_kernels.indexing.select import index_select

__all__ = ["bincount", "index_select", "masked_select", "nonzero"]
