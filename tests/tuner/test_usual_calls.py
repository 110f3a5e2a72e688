"""The built-in workload reaches all that there is to tune, as an H100 would see it."""

import math
import warnings
from functools import cache

import pytest
import torch
from as_card import as_card
from calls import call_of

from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.op import OPS
from tuner.usual_calls import usual_calls
from tuner.workloads import entries, sources
from tuner.workloads.catalog import Catalog

CATALOG = Catalog(None)


@pytest.fixture(autouse=True)
def _like_an_h100():
    with as_card(CARDS["h100"], runs_ptx=True):
        yield


@cache
def built_in():
    """Each entry, with its first call's key, its variants, and the size of its result in bytes."""
    calls = ((each, call_of(each)) for each in sources.built_in(CATALOG, torch.device("cuda")))
    return [
        (entry, call.key, list(call.variants.values()), call.problem.output.span_bytes)
        for entry, call in calls
        if call
    ]


def usual():
    return [each for each in built_in() if each[0].count > 1]


def kernel_of(variant):
    """The same variant in another kernel template has another source."""
    return type(variant), variant.source


def test_every_built_in_call_is_valid_and_fits_a_gpu():
    for entry, _, _, result_bytes in built_in():
        assert entries.weight(entry) < 2**31 * entry.count, entries.summary(entry)
        assert result_bytes < 2**33, entries.summary(entry)


def test_the_usual_calls_are_tuned_first():
    heaviest = sorted(built_in(), key=lambda each: entries.weight(each[0]), reverse=True)
    assert len(usual()) == len(usual_calls())
    assert all(entry.count > 1 for entry, *_ in heaviest[: len(usual())])


def untried(calls):
    """The variants that have a choice to make, and that none of the calls can run."""
    tried = {kernel_of(variant) for _, _, variants, _ in calls for variant in variants}
    # What an operation runs after its first op depends on data, which is not made here.
    operations = {entry.op for entry, *_ in calls}
    helpers = (op for op in OPS.values() if op.name != op.operation and op.operation in operations)
    tried |= {kernel_of(variant) for op in helpers for variant in op.variants.values()}
    missed = {
        kernel_of(variant): f"{op.name}: {name}"
        for op in OPS.values()
        for name, variant in op.variants.items()
        if len(op.variants) > 1 or math.prod(map(len, variant.space.values())) > 1
        if name != "vendor" and kernel_of(variant) not in tried
    }
    return list(missed.values())


def test_the_built_in_workload_tries_each_variant_with_a_choice_to_make():
    assert untried(built_in()) == [], "give the spec a `typical` call, or add a usual call"
    if names := untried(usual()):  # Only a GPU can make shipped rows, so this fails no change.
        warnings.warn(f"No usual call, and so no shipped row, tries {names}.", stacklevel=1)
