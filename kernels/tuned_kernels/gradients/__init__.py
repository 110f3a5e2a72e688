"""Autograd. `engine.py` records a call, and the modules named after families hold longer rules."""

from tuned_kernels.gradients.engine import differentiate
from tuned_kernels.gradients.steps import has_gradient, has_rules

__all__ = ["differentiate", "has_gradient", "has_rules"]
