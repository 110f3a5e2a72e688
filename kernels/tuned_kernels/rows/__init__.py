"""Ops that rewrite each row by its own statistics: softmax, the norms and cross entropy."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.rows.backward import (
    activation_backward,
    group_norm_backward,
    layer_norm_backward,
    log_softmax_backward,
    rms_norm_backward,
    softmax_backward,
)
from tuned_kernels.rows.channels import (
    batch_norm,
    batch_norm_act,
    channel_norm_backward,
    group_norm_act,
)
from tuned_kernels.rows.losses import cross_entropy, cross_entropy_backward
from tuned_kernels.rows.norms import (
    add_layer_norm,
    add_rms_norm,
    group_norm,
    layer_norm,
    native_layer_norm,
    native_rms_norm,
    rms_norm,
)
from tuned_kernels.rows.softmaxes import log_softmax, softmax

__all__ = [
    "activation_backward",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_act",
    "channel_norm_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "group_norm",
    "group_norm_act",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "native_layer_norm",
    "native_rms_norm",
    "rms_norm",
    "rms_norm_backward",
    "softmax",
    "softmax_backward",
]
