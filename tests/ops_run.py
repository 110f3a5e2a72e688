"""Counting the ops of ours that a block of code runs."""

from collections import Counter
from contextlib import contextmanager

import torch

from tuned_kernels.runtime.planning.introspection import planned_by


@contextmanager
def ops_run():
    counts = Counter()

    def plan(call):
        counts[call.op.name] += 1
        return call.plan(call.choose())

    with planned_by(plan), torch.autograd.set_multithreading_enabled(False):
        yield counts
