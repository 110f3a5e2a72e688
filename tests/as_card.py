"""Making the emulator's back end stand for a card, in this process."""

from contextlib import contextmanager
from unittest import mock

import torch

from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.op import OPS


@contextmanager
def as_card(card, *, runs_ptx=False):
    """With `runs_ptx`, CPU tensors are offered the GPU's own variants too: to plan, not to run."""
    backend = backend_for(torch.device("cpu"))
    _forget_plans()
    try:
        with mock.patch.multiple(backend, card=card, runs_ptx=runs_ptx):
            yield
    finally:
        _forget_plans()


def _forget_plans():
    for op in OPS.values():
        op.forget_plans()
