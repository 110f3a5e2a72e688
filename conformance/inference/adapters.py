"""Making a module, or a function that writes to its arguments, look like a pure function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from conformance.bounds import as_results, with_writes
from conformance.inference.signature import Given
from conformance.spec import Writes, written_among
from tuned_kernels import _torch_compat as compat
from tuned_kernels.tuning.only import signature_of


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Those that can be passed by position."""
    return [x.name for x in _parameters(function) if x.kind <= x.POSITIONAL_OR_KEYWORD]


def keyword_names(function: Callable[..., Any]) -> set[str]:
    """Those that can be passed by name."""
    parameters = _parameters(function)
    return {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Many of torch's own functions do not tell."""
    signature = signature_of(getattr(function, "forward", function))
    return list(signature.parameters.values()) if signature else []


def weights_of(*functions: Callable[..., Any]) -> dict[str, Given]:
    """Those of the first module among them. Any other must have as many, of the same shapes."""
    states = list(map(state_of, functions))
    if len(states) == 2 and all(states):
        is_by_name = states[0].keys() == states[1].keys()
        shapes = [[list(x[n].shape) for n in (states[0] if is_by_name else x)] for x in states]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"fn and reference cannot share weights: matched by "
                f"{'name' if is_by_name else 'order'}, their shapes are {shapes[1]} and {shapes[0]}"
            )
    state = next(filter(None, states), {})
    lead = next((each.dtype for each in state.values() if each.is_floating_point()), None)
    return {
        name: Given(
            x.detach().cpu(), x.dtype is not lead, not x.requires_grad, isinstance(x, nn.Parameter)
        )
        for name, x in state.items()
    }


def updated_buffers(fn: Callable[..., Any], reference: Callable[..., Any]) -> list[str]:
    """Those that a step of training may change, as it does a batch norm's running statistics."""
    if not (isinstance(fn, nn.Module) and isinstance(reference, nn.Module) and reference.training):
        return []
    shared = (
        dict(fn.named_buffers()).keys() & fn.state_dict().keys() & reference.state_dict().keys()
    )
    return [name for name, x in reference.named_buffers() if name in shared and _is_float(x)]


def taking_weights(
    function: Callable[..., Any], names: Sequence[str], returned: Sequence[str] = ()
) -> Callable[..., Any]:
    """A function whose last positional arguments are the weights of those names.

    A module runs on them, and is not changed. Beside a module, a plain function is given them too,
    if it needs more arguments than the inputs. The `returned` buffers follow a module's result.
    """
    own = list(state_of(function))
    targets = names if set(own) == set(names) else own

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs, weights = args[: len(args) - len(names)], args[len(args) - len(names) :]
        if not isinstance(function, nn.Module):
            return function(*(args if needs_more(function, len(inputs)) else inputs), **kwargs)
        buffers = dict(function.named_buffers())
        # A module may update its buffers, as a batch norm does.
        state = {
            n: x.clone() if n in buffers else x for n, x in zip(targets, weights, strict=False)
        }
        result = torch.func.functional_call(function, state, inputs, kwargs)
        return with_writes(result, {name: state[name].detach() for name in returned})

    run.__name__ = getattr(function, "__name__", type(function).__name__)
    vars(run).update(adapted=function)
    return run


def needs_more(function: Callable[..., Any], count: int) -> bool:
    signature = signature_of(function)
    others = list(signature.parameters.values())[count:] if signature else []
    return any(x.kind <= x.VAR_POSITIONAL and x.default is x.empty for x in others)


def state_of(function: Callable[..., Any]) -> dict[str, Tensor]:
    """A module's parameters and buffers. A plain function has none."""
    if not isinstance(function, nn.Module):
        return {}
    return {**dict(function.named_parameters()), **dict(function.named_buffers())}


def returning_writes(reference: Callable[..., Any], writes: Writes) -> Callable[..., Any]:
    """It runs on copies of the arguments that it writes, and returns them after its own results.

    A reference that leaves them alone may return their new values instead.
    """

    @wraps(reference)
    def run(*args: Any, **kwargs: Any) -> object:
        originals = written_among(writes, args, kwargs)
        copies = {name: each.clone() for name, each in originals.items()}
        swaps = {id(originals[name]): each for name, each in copies.items()}
        args, kwargs = compat.tree_map(lambda each: swaps.get(id(each), each), (args, kwargs))
        versions = list(map(compat.version_of, copies.values()))
        result = reference(*args, **kwargs)
        results = as_results(result)
        shapes = [getattr(each, "shape", None) for each in results]
        if versions == list(map(compat.version_of, copies.values())) and shapes == [
            each.shape for each in copies.values()
        ]:
            result = [x.copy_(new) for x, new in zip(copies.values(), results, strict=True)]
        return with_writes(result, copies)

    return run


class _Promoting(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            floats = [each for each in compat.tree_leaves((args, kwargs)) if _is_float(each)]
            if len({each.dtype for each in floats}) < 2:
                raise
        name = func.__name__
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        dtype = floats[0].dtype if is_in_place else torch.float64
        args, kwargs = compat.tree_map(lambda x: x.to(dtype) if _is_float(x) else x, (args, kwargs))
        return func(*args, **kwargs or {})


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def in_any_precision(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Given float64, a reference such as `x.float() @ w` would mix dtypes that its op refuses."""

    @wraps(reference)
    def run(*args: Any, **kwargs: Any) -> object:
        leaves = filter(_is_float, compat.tree_leaves((args, kwargs)))
        with _Promoting() if any(x.dtype is torch.float64 for x in leaves) else nullcontext():
            return reference(*args, **kwargs)

    return run
