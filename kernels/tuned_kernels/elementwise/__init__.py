"""Ops whose every output element is a formula of the inputs at its position."""

from tuned_kernels.elementwise.ops import add, relu, where

__all__ = ["add", "relu", "where"]
