"""Our operations inside a PyTorch program: autocast, tracing, `enable`, `patch`, preloading."""

from tuned_kernels.gradients import differentiate
from tuned_kernels.integration.autocast import autocast
from tuned_kernels.integration.compile.custom_op import trace, trace_whole
from tuned_kernels.integration.compile.launcher_nodes import trace_launcher
from tuned_kernels.integration.override.routing import disable, enable
from tuned_kernels.integration.patching.patch import patch, unpatch
from tuned_kernels.integration.preloading import preload
from tuned_kernels.runtime.op import dispatch_layers
from tuned_kernels.runtime.registry import tracing_layers

# In the order of PyTorch's own dispatcher.
dispatch_layers += [autocast, differentiate, trace]
tracing_layers += [trace_launcher, trace_whole]

__all__ = ["disable", "enable", "patch", "preload", "unpatch"]
