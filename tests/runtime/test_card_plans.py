"""On every card, whatever dispatch or the tuner can choose keeps within the card's limits.

Plans are made and not run, so the sizes are real ones and nothing is compiled for them.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from as_card import as_card
from calls import call_of, trials, usual_calls

import tuned_kernels as kernels
from conformance.engine.forcing import ForcedFunction
from tuned_kernels.products import convolutions
from tuned_kernels.products.template import arithmetic
from tuned_kernels.runtime.backends.cuda import nvrtc, nvrtc_library
from tuned_kernels.runtime.cards import CARDS, Card
from tuned_kernels.runtime.planning.introspection import capture, planned_by
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.sources import flatten
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuning_db.lookup import shipped_rows

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
# Beside the named ones: a part of a small card, of an architecture that is yet to come.
EVERY_CARD = [*CARDS.values(), Card.of("a future card", (13, 0), 6, 2 << 20, 99 << 10, 1536)]
CASES_PER_OP = 4


def calls_made(function, *args, **kwargs):
    """The first call of each op that an operation runs, if all results are ones."""
    calls = {}

    def note(call):
        outputs = call.problem.outputs
        results = [torch.ones(each.span, dtype=each.dtype) for each in outputs]
        results = [x.as_strided(y.shape, y.strides) for x, y in zip(results, outputs, strict=True)]
        calls.setdefault(call.op, call)
        return SimpleNamespace(run=lambda *_: tuple(results) if results[1:] else results[0])

    # After its first op, an operation may object to the made-up data.
    with planned_by(note), torch.no_grad(), suppress(RuntimeError, ValueError, IndexError):
        function(*args, **kwargs)
    return calls.values()


def spec_calls():
    return [
        call
        for name, function in OPERATIONS.items()
        for trial in trials(name, CPU, CASES_PER_OP)
        for call in calls_made(function, *trial.args, **trial.kwargs)
    ]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def calls_at_the_limits():
    """Calls whose shared memory grows with a size: just within each card's, and just past it."""
    limits = sorted({card.shared_bytes for card in EVERY_CARD})
    wide, index = torch.complex128, empty(4096, dtype=torch.int64)
    for size in (limit - spare for limit in limits for spare in (16384, 4096, 2048, 0, -16)):
        row, side = empty(256, size // 4), int((size // 16) ** 0.5)
        yield capture(kernels.index_select, row, 1, index)
        yield capture(kernels.gather, row, 1, index.expand(256, -1))
        yield capture(kernels.histc, empty(1 << 24), size // 4, 0, 1)
        yield capture(kernels.topk, row, 64)
        yield capture(kernels.sort, empty(8, size // 12, dtype=torch.float64))
        yield capture(OPERATIONS["rms_norm_backward"], row, row, row.shape[1:], row[0])
        for function in (kernels.linalg.inv, kernels.linalg.eigh, kernels.linalg.svd):
            for n in (side, int(side / 2**0.5), side // 2):
                yield capture(function, empty(300, n, n, dtype=wide))
    for length in (3072, 5120, 5832, 5880, 6144, 8192, 9720, 10240, 12288, 13608, 14336):
        yield capture(kernels.fft.fft, empty(64, length, dtype=wide))
        yield capture(kernels.fft.fft, empty(64, 2 * length, dtype=torch.complex64))
        yield capture(kernels.fft.fft, empty(length // 2, 64, dtype=wide), dim=0)


@cache
def calls_from(source):
    return list(source())


@pytest.fixture(autouse=True, scope="module")
def _release_the_calls():
    """Their tensors take no memory, but so much address space that a later fork could fail."""
    yield
    calls_from.cache_clear()


def on_each_card(calls, cards=EVERY_CARD):
    """Each call afresh, as the card sees it."""
    for card in cards:
        with as_card(card, runs_ptx=True):
            for call in map(replace, calls):
                if not call.problem.is_empty:
                    yield card, call


@pytest.mark.filterwarnings("ignore:.*no degrees of freedom")
@pytest.mark.parametrize("source", [spec_calls, usual_calls, calls_at_the_limits])
def test_the_default_of_every_variant_fits_every_card(source):
    for _, call in on_each_card(calls_from(source)):
        for variant in call.variants:
            call.plan(call.default(variant))  # It raises unless that is legal, and fits.


def test_whole_search_spaces_fit_the_card_with_least_shared_memory():
    """On one usual call of each kind, and on all those at the limits."""
    typical = {(call.key.kin, call.key.traits): call for call in calls_from(usual_calls)}
    calls = [*typical.values(), *calls_from(calls_at_the_limits)]
    for _, call in on_each_card(calls, [CARDS["l4"]]):
        for choice in call.choices():
            if choice.config.get("splits", 1) == 1:  # The others have the same blocks.
                assert not call.excess(choice), choice


def test_a_shipped_configuration_fits_a_card_or_is_outside_its_space(monkeypatch):
    # On a GPU, convolutions of float32 are in TF32 by default.
    monkeypatch.setattr(convolutions, "arithmetic", lambda dtype, _: arithmetic(dtype, "tf32"))
    passed_over = set()
    for row in shipped_rows():
        choice, first = Choice(row.variant, dict(row.config)), call_of(Entry.from_json(row.call))
        if choice.variant == "vendor" or first.op.name != row.key.op:
            continue
        for card, call in on_each_card([first]):
            if call.accepts(choice):
                call.plan(choice)
                continue
            passed_over.add((card.name, row.variant))
            is_current = call.is_current(row.key.op, row.variant, row.source_hash)
            assert not (card.name == "h100" and is_current), row
    assert ("b200", "wgmma") in passed_over


def test_a_cluster_is_outside_the_space_of_a_card_that_has_none():
    choice = Choice("cluster", {"words": 8, "blocks": 8, "kept": "stored"})
    calls = [call for call in calls_from(usual_calls) if call.op.name == "cross_entropy"]
    accepting = {card.name for card, call in on_each_card(calls) if call.accepts(choice)}
    assert accepting == {name for name, card in CARDS.items() if card.max_cluster > 1}


def test_a_launch_accounts_for_the_static_shared_memory_that_ptxas_reports():
    """For each template that has shared memory of both kinds, in the widest dtype that it meets."""
    calls = [call for each in (calls_at_the_limits, usual_calls) for call in calls_from(each)]
    ones = torch.ones(60, 60, dtype=torch.complex128).to_sparse_csr()
    sample = {}
    with as_card(CARDS["h100"]):
        calls += calls_run(kernels.sparse.spgemm, ones, ones)
        for call in sorted(map(replace, calls), key=widest_element):
            for launch in (x for name in call.variants for x in call.launches(call.default(name))):
                is_declared = re.search(r"(?<!extern )__shared__", flatten(launch.kernel.source))
                if launch.shared_bytes and is_declared:
                    sample[launch.kernel.name, launch.cluster > 1] = launch
    reported = {name: static_bytes(launch.kernel) for name, launch in sample.items()}
    assert {name: n for name, n in reported.items() if n > sample[name].static_bytes} == {}
    assert reported["multiply_in_teams", False] > 8192
    assert reported["normalise_rows", True] == sample["normalise_rows", True].static_bytes


def calls_run(function, *args):
    (forcing := ForcedFunction(function))(*args)
    return [call for call, _ in forcing.planned]


def widest_element(call):
    return max((each.dtype.itemsize for each in call.inputs), default=0)


def static_bytes(kernel):
    compiled = nvrtc.compile_with(nvrtc_library.library(), kernel, "sm_90a", "--ptxas-options=-v")
    found = re.search(r"(\d+) bytes smem", compiled.log)
    return int(found[1]) if found else 0
