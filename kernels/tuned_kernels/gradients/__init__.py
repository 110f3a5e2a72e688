"""Autograd. `engine.py` records a call, and each other module holds one family's rules."""

from tuned_kernels.gradients import distances as distances
from tuned_kernels.gradients import indexing as indexing
from tuned_kernels.gradients import layout as layout
from tuned_kernels.gradients import pointwise as pointwise
from tuned_kernels.gradients import products as products
from tuned_kernels.gradients import reductions as reductions
from tuned_kernels.gradients import rows as rows
from tuned_kernels.gradients.engine import differentiate
from tuned_kernels.gradients.rules import is_differentiable

__all__ = ["differentiate", "is_differentiable"]
