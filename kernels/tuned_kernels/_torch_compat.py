"""Every private name of torch's that the project uses, bound once.

Any release of torch may drop one. It then fails where it is used, by name, and so does its test.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import keystr as keystr
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_leaves_with_path as tree_leaves_with_path
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_map_with_path as tree_map_with_path

# Each is "module:attribute". Those with "_cuda_" in them exist only in a CUDA build.
NAMES: list[str] = []


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"tuned_kernels needs {self._name.replace(':', '.')}, which torch {torch.__version__} "
            "lacks. Upgrade tuned-kernels, or install the torch that its README names."
        )

    __getattr__ = __call__


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return _Missing(name)


def _bind(name: str) -> Any:
    NAMES.append(name)
    return _find(name)


def _later(name: str) -> Callable[[], Any]:
    """For a module that takes a second to load."""
    NAMES.append(name)
    return partial(_find, name)


def _attribute(name: str) -> Callable[[Any], Any]:
    """Reads that attribute of any object like the one that has it in `name`."""
    NAMES.append(name)
    return attrgetter(name.rpartition(".")[2])


# Tensors.
neg_view = _bind("torch:_neg_view")
increment_version = _bind("torch:_C._increment_version")
version_of = _attribute("torch:Tensor._version")
base_of = _attribute("torch:Tensor._base")
coo_indices = _bind("torch:Tensor._indices")
coo_values = _bind("torch:Tensor._values")
empty_strided_cuda = _bind("torch:_C._dynamo.guards._empty_strided_cuda")
TensorGuards = _bind("torch:_C._dynamo.guards.TensorGuards")
make_wrapper_subclass = _bind("torch:Tensor._make_wrapper_subclass")

# Modules.
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_global_hooks = [_bind(f"torch.nn.modules.module:_global_{each}") for each in _HOOKS]
_own_hooks = attrgetter("_compiled_call_impl", *(f"_{each}" for each in _HOOKS))
NAMES.append("torch.nn:Conv2d._conv_forward")
parameters_of = attrgetter("_parameters")  # A module's `__getattr__` is ten times slower.


def convolving_function(layer: Any) -> object:
    """What the `forward` of a convolution calls, unless the instance has its own."""
    return None if "_conv_forward" in vars(layer) else type(layer)._conv_forward


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module runs anything but its `forward`."""
    return any(_own_hooks(module)) or any(_global_hooks)


# Global settings.
get_default_device = _bind("torch:_C._get_default_device")
get_fp32_precision = _bind("torch:_C._get_fp32_precision_getter")
get_deterministic_algorithms = _bind("torch:_C._get_deterministic_algorithms")
set_deterministic_algorithms = _bind("torch:_C._set_deterministic_algorithms")

# CUDA.
current_device = _bind("torch:_C._cuda_getDevice")
current_raw_stream = _bind("torch:_C._cuda_getCurrentRawStream")
is_stream_capturing = _bind("torch:_C._cuda_isCurrentStreamCapturing")
cuda_sleep = _bind("torch.cuda:_sleep")

# Autograd and autocast.
any_requires_grad = _bind("torch:_C._any_requires_grad")
set_grad_enabled = _bind("torch:_C._set_grad_enabled")
current_graph_task = _bind("torch:_C._current_graph_task_id")  # -1 outside a backward pass.
# Those in force, as in a checkpoint and in its second run, or else None.
saved_tensors_hooks = partial(_bind("torch:_C._autograd._top_saved_tensors_default_hooks"), False)
get_creation_meta = _bind("torch:_C._autograd._get_creation_meta")
AutoDispatchBelowAutograd = _bind("torch:_C._AutoDispatchBelowAutograd")
NAMES.append("torch.autograd.forward_ad:_current_level")
forward_ad_level = partial(getattr, forward_ad, "_current_level")
is_any_autocast_enabled = _bind("torch:_C._is_any_autocast_enabled")
DisableAutocast = _bind("torch:_C._DisableAutocast")

# The dispatcher.
DispatchKey = _bind("torch:_C.DispatchKey")
DispatchKeySet = _bind("torch:_C.DispatchKeySet")
dispatch_keys = _bind("torch:_C._dispatch_keys")
keyset_full_after = _bind("torch:_C._dispatch_keyset_full_after")
is_key_excluded = _bind("torch:_C._dispatch_tls_is_dispatch_key_excluded")
has_kernel = _bind("torch:_C._dispatch_has_kernel")
has_kernel_for_key = _bind("torch:_C._dispatch_has_kernel_for_dispatch_key")
schema_of = _attribute("torch:ops.aten.add.Tensor._schema")
call_at_key_of = _attribute("torch:ops.aten.add.Tensor._op_dk")
destroy_library = _bind("torch.library:Library._destroy")

# Modes.
len_dispatch_stack = _bind("torch:_C._len_torch_dispatch_stack")
len_function_stack = _bind("torch:_C._len_torch_function_stack")
DispatchModeKey = _bind("torch:_C._TorchDispatchModeKey")
get_dispatch_mode = _bind("torch:_C._get_dispatch_mode")
DisableTorchDispatch = _bind("torch:_C._DisableTorchDispatch")
DisableTorchFunction = _bind("torch:_C.DisableTorchFunction")
DisableTorchFunctionSubclass = _bind("torch:_C.DisableTorchFunctionSubclass")
disable_current_modes = _bind("torch.utils._python_dispatch:_disable_current_modes")
NAMES.append("torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo")


class ModeWithoutDynamo(TorchDispatchMode):
    """The first use of any other mode imports the whole compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Tracing and compiling.
is_jit_tracing = _bind("torch:_C._is_tracing")
are_transforms_active = _bind("torch:_C._are_functorch_transforms_active")
check_symbolic = _bind("torch:_check")
get_eval_frame_callback = _bind("torch:_C._dynamo.eval_frame.get_eval_frame_callback")
set_code_exec_strategy = _bind("torch:_C._dynamo.eval_frame.set_code_exec_strategy")
fake_tensor_mode = _later("torch._subclasses.fake_tensor:FakeTensorMode")
inductor_benchmarker = _later("torch._inductor.runtime.benchmarking:benchmarker")
FrameAction = _bind("torch:_C._dynamo.eval_frame._FrameAction")
FrameExecStrategy = _bind("torch:_C._dynamo.eval_frame._FrameExecStrategy")

# Ops, and PyTorch's own rules.
scaled_mm = _bind("torch:_scaled_mm")
sample_dirichlet = _bind("torch:_sample_dirichlet")
decomposition_table = _later("torch._decomp:decomposition_table")
elementwise_dtypes = _later("torch._prims_common:elementwise_dtypes")
default_promotion = _later("torch._prims_common:ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT")
elementwise_strides = _later("torch._prims_common:compute_elementwise_output_strides")
suggest_memory_format = _later("torch._prims_common:suggest_memory_format")
