"""Ops that rewrite each row by its own statistics, all on one kernel template."""

from tuned_kernels.rows import backward as backward
from tuned_kernels.rows.losses import cross_entropy
from tuned_kernels.rows.norms import add_layer_norm, add_rms_norm, group_norm, layer_norm, rms_norm
from tuned_kernels.rows.softmaxes import log_softmax, softmax

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "rms_norm",
    "softmax",
]
