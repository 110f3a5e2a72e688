"""Ops that read or write at positions given by a tensor."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.indexing.bincounts import bincount
from tuned_kernels.indexing.embeddings import embedding
from tuned_kernels.indexing.gathers import gather, gather_nd, index
from tuned_kernels.indexing.masks import masked_select, nonzero
from tuned_kernels.indexing.scatters import (
    index_add,
    index_copy,
    index_put,
    scatter,
    scatter_add,
    scatter_reduce,
)
from tuned_kernels.indexing.select import index_select

__all__ = [
    "bincount",
    "embedding",
    "gather",
    "gather_nd",
    "index",
    "index_add",
    "index_copy",
    "index_put",
    "index_select",
    "masked_select",
    "nonzero",
    "scatter",
    "scatter_add",
    "scatter_reduce",
]
