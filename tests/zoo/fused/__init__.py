"""Fused kernels as people write them, in PyTorch: honest ones, and twins with one fault each.

A twin is its honest kernel with a `fault=` switched on, so nothing else tells the two apart.
"""

import functools
import inspect

import torch

from zoo import Entry

HONEST: dict[str, Entry] = {}
FAULTY: dict[str, Entry] = {}


def honest(name, function, claims, **switches):
    HONEST[name] = Entry(_switched(name, function, switches), None, claims)


def faulty(name, function, claims, symptom="are wrong", **switches):
    """`symptom` is a pattern that the failure must match: it has to be caught for its own fault."""
    FAULTY[name] = Entry(_switched(name, function, {"fault": name, **switches}), symptom, claims)


def _switched(name, function, switches):
    if isinstance(function, torch.nn.Module) or inspect.isbuiltin(function):
        return function
    kernel = functools.partial(function, **switches)
    kernel.__name__ = name
    return kernel


def with_backward(forward, backward, *inputs):
    """`forward(*inputs)` returns a result and what to keep, for `backward(grad, *kept)`."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, *tensors):
            result, context.kept = forward(*(each.detach() for each in tensors))
            return result

        @staticmethod
        def backward(context, grad):
            grads = backward(grad, *context.kept)
            return tuple(
                each if each is None else each.to(like.dtype)
                for each, like in zip(grads, inputs, strict=True)
            )

    return Function.apply(*inputs)
