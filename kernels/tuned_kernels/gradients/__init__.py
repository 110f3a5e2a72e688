"""Autograd. `engine.py` records a call, and the modules named after families hold longer rules."""

from tuned_kernels.gradients.engine import differentiate
from tuned_kernels.gradients.steps import has_checked_gradient, has_gradient

__all__ = ["differentiate", "has_checked_gradient", "has_gradient"]
