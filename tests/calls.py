"""Calls of any operation, drawn from its spec, for the tests that go through all of them."""

from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance.draw import Pairwise
from conformance.engine.trial import Trial
from conformance.subjects import make_subject
from tuned_kernels.runtime.planning.introspection import first_call
from tuned_kernels.runtime.registry import OPERATIONS
from tuner.workloads import entries, sources
from tuner.workloads.catalog import Catalog

_CATALOG = Catalog(None)
DENSE_OPERATIONS = [n for n in OPERATIONS if n.endswith("_24") or not n.startswith("sparse.")]


def trials(name, device, count=1, **features):
    """The simplest case, and then some of every sort."""
    subject, pick = make_subject(OPERATIONS[name]), Pairwise(name)
    device = torch.empty(0, device=device).device
    for seed in range(count):
        given = {"seed": seed, "out": None, "extent": "small", **features}
        layout = ("contiguous", "transposed", "sliced", "channels_last")[seed % 4]
        drawn = subject.draw({**given, "layout": layout}, *[pick] * bool(seed))
        yield Trial(subject.spec, drawn.arguments, device, seed=seed, strict=False)


def call_of(entry):
    """The first op call of a workload's entry, on CPU memory that is never touched."""
    subject = _CATALOG.find(entry)
    arguments = entries.to_arguments(entry, subject, filled=False)
    args, kwargs = entries.blank(*arguments, torch.device("cpu"))
    return first_call(subject.function, *args, **kwargs)


def usual_calls(names=OPERATIONS):
    """The tuner's built-in workload for a GPU, at its real sizes."""
    workload = sources.built_in(_CATALOG, torch.device("cuda"))
    return list(filter(None, (call_of(entry) for entry in workload if entry.op in names)))


def traced_on_fakes(name, trial):
    """The results of a call as torch.compile first makes it, and the sizes that it had to fix."""
    with (
        FakeTensorMode(shape_env=ShapeEnv(duck_shape=False)) as mode,
        mock.patch("tuned_kernels.runtime.public.is_compiling", return_value=True),
    ):
        args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (trial.args, trial.kwargs))
        results = OPERATIONS[name](*args, **kwargs)
    return results, [each for each in mode.shape_env.replacements.values() if each.is_number]


def tensors_in(results):
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
