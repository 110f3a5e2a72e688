"""Ops that read or write at positions given by a tensor."""

from tuned_kernels.indexing.select import index_select

__all__ = ["index_select"]
