"""The description of a card, the check of each launch against it, and running as another card."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import fake_driver
import pytest
import torch
from as_card import as_card
from stored import H100, winner_for

import tuned_kernels as kernels
from conformance.engine.forcing import ForcedFunction
from conformance.engine.groups import variants_of
from tuned_kernels.runtime.backends.emulator.backend import EmulatorBackend
from tuned_kernels.runtime.cards import CARDS, Card, requested_card
from tuned_kernels.runtime.planning import dispatch
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.sources import Kernel, Launch
from tuner import machine
from tuner.errors import UsageProblem
from tuner.search.tune import tune
from tuning_db import store

CPU = torch.device("cpu")
L4 = CARDS["l4"]


def found_as(name, major, minor, multiprocessors, l2_mib, shared_kib, threads=2048):
    """The card that torch's properties describe."""
    return Card.of_device(
        SimpleNamespace(
            name=name,
            major=major,
            minor=minor,
            multi_processor_count=multiprocessors,
            L2_cache_size=l2_mib << 20,
            shared_memory_per_block_optin=shared_kib << 10,
            max_threads_per_multi_processor=threads,
        )
    )


H200 = found_as("NVIDIA H200", 9, 0, 132, 60, 227)


@pytest.mark.parametrize(
    ("capability", "has_clusters", "has_wgmma"),
    [
        *((each, False, False) for each in ((8, 0), (8, 6), (8, 7), (8, 9), (11, 0), (13, 0))),
        *((each, True, False) for each in ((10, 0), (10, 3), (12, 0), (12, 1))),
        ((9, 0), True, True),
    ],
    ids=str,
)
def test_an_architecture_is_offered_the_variants_it_can_run(capability, has_clusters, has_wgmma):
    card = found_as("a card", *capability, 48, 24, 99)
    with as_card(card, runs_ptx=True):
        offered = {
            (op, variant)
            for name in ("softmax", "matmul", "conv2d", "sparse.matmul_24")
            for op, variant in variants_of(name, CPU)
        }
    assert (("softmax", "cluster") in offered) == has_clusters == card.has_dependent_launch
    for each in (("matmul", "wgmma"), ("conv2d", "halo"), ("sparse.matmul_24", "wgmma")):
        assert (each in offered) == has_wgmma


def test_narrowing_keeps_the_multiprocessors_and_never_widens():
    assert H200.narrowed_to(L4) == replace(L4, name="NVIDIA H200 as l4", multiprocessors=132)
    assert H200.narrowed_to(CARDS["b200"]) == replace(
        H200, name="NVIDIA H200 as b200", has_wgmma=False
    )
    assert L4.narrowed_to(CARDS["h100"]) == replace(L4, name="l4 as h100")


def test_the_h200_is_planned_for_as_the_h100_is_and_a_small_l2_is_not():
    source, index = torch.empty(8192, 512), torch.empty(8192, dtype=torch.int64)

    def default_on(card, rows):
        with as_card(card):
            return capture(kernels.index_select, source.new_empty(rows, 512), 0, index).default()

    assert default_on(H200, 14000) == default_on(CARDS["h100"], 14000)
    assert default_on(H200, 14000).variant == "banded"
    assert default_on(H200, 4096).variant == "rows"
    assert default_on(CARDS["rtx3090"], 4096).variant == "banded"


@pytest.mark.parametrize(
    ("at_the_limit", "past_it", "message"),
    [
        ({"threads": 1024}, {"threads": 1025}, "1,025 threads in a block, and l4 has 1,024"),
        ({"blocks": 2**31 - 1}, {"blocks": 2**31}, "2,147,483,648 blocks in a grid"),
        ({"cluster": 1}, {"cluster": 2}, "2 blocks in a cluster, and l4 has 1"),
        ({"shared_bytes": 101376}, {"shared_bytes": 101377}, "101,377 bytes of shared memory"),
        ({"shared_bytes": 101360, "static_bytes": 16}, {"static_bytes": 17}, "101,392 bytes"),
    ],
)
def test_each_limit_of_a_launch(at_the_limit, past_it, message):
    launch = Launch(Kernel(Path("some.cu"), "some<1>"), 1, 32, [])._replace(**at_the_limit)
    assert L4.excess(launch) is None
    assert f"some needs {message}" in L4.excess(launch._replace(**past_it))


def test_a_plan_refuses_what_does_not_fit_and_dispatch_passes_over_its_row(database):
    x = torch.ones(1 << 16)
    store.save(database, [winner_for(kernels.relu, x, config={"threads": 512, "unroll": 1})])
    stored = kernels.explain(kernels.relu, x)
    assert stored.source == "tuned"
    with as_card(replace(L4, max_threads=256)):
        assert kernels.explain(kernels.relu, x).source == "default"
        with pytest.raises(RuntimeError, match=r"^relu: under packed.* 512 threads .* l4 has 256"):
            capture(kernels.relu, x).plan(stored)


@pytest.mark.parametrize(("name", "in_teams"), [("l4", False), ("a100", True)])
def test_spgemm_of_long_complex_rows_keeps_within_shared_memory(name, in_teams):
    ones = torch.ones(60, 60, dtype=torch.complex128)
    with as_card(CARDS[name]):
        product = (forcing := ForcedFunction(kernels.sparse.spgemm))(*[ones.to_sparse_csr()] * 2)
    assert torch.equal(product.to_dense(), 60 * ones)
    assert (("sparse.spgemm/rows", "teams") in forcing.variants) == in_teams


@pytest.mark.parametrize(("name", "most"), [("l4", 92160), ("a100", 110592)])
def test_scaled_mm_is_offered_the_tiles_that_fit(name, most):
    a, one = torch.empty(1024, 1024, dtype=torch.float8_e4m3fn), torch.ones(())
    with as_card(CARDS[name]):
        call = capture(kernels.scaled_mm, a, a.T, one, one)
        unsplit = (each for each in call.choices() if each.config.get("splits") == 1)
        assert max(call.plan(each).launches[0].shared_bytes for each in unsplit) == most


def test_an_emulated_card_and_the_real_one_share_no_rows(database, monkeypatch):
    monkeypatch.setenv("KERNELS_CARD", "H100")
    emulated, x = EmulatorBackend(), torch.ones(4096)
    assert emulated.card == CARDS["h100"]
    for tuned_on, used_on in ((emulated.gpu, H100), (H100, emulated.gpu)):
        monkeypatch.setenv("KERNELS_DB", str(path := database.with_stem(tuned_on.arch)))
        row = winner_for(kernels.relu, x, gpu=tuned_on)
        store.save(path, [row])
        call = capture(kernels.relu, x)
        assert dispatch.chosen_row(call, tuned_on)[1] == row
        assert dispatch.chosen_row(call, used_on)[1] is None


def test_a_misspelt_card_is_named(monkeypatch):
    monkeypatch.setenv("KERNELS_CARD", "a1000")
    with pytest.raises(kernels.SetupError, match=r"KERNELS_CARD must be one of a100, .*'a1000'"):
        requested_card()


@pytest.mark.parametrize(
    ("name", "target", "is_dependent"),
    [
        ("a100", b".target sm_80", False),
        ("l4", b".target sm_89", False),
        ("b200", b"\x7fELF", True),
    ],
)
def test_a_narrowed_hopper_is_handed_that_cards_code(monkeypatch, name, target, is_dependent):
    monkeypatch.setenv("KERNELS_CARD", name)
    fake = fake_driver.install(monkeypatch, (9, 0), version=(99, 0))
    call = capture(kernels.sparse.spmv, torch.eye(64).to_sparse_csr(), torch.ones(64))
    call.plan(call.default("balanced")).run(call.operands, call.options, None)
    assert all(target in each.image for each in fake.launched)
    assert any(each.attributes for each in fake.launched) == is_dependent
    half = torch.empty(1024, 1024, dtype=torch.float16)
    monkeypatch.setenv("KERNELS_NO_VENDOR", "1")
    assert capture(kernels.matmul, half, half).default().variant == "mma"


def test_a_narrowed_gpu_is_not_tuned(database, monkeypatch):
    monkeypatch.setenv("KERNELS_CARD", "a100")
    monkeypatch.setattr(machine, "installed_gpus", lambda: [H200.name])
    with pytest.raises(UsageProblem, match=r"KERNELS_CARD=a100 .* `unset KERNELS_CARD`"):
        tune(
            SimpleNamespace(gpu=None, target=None, ops=(), database=database),
            worker=None,
            started=0,
        )
    assert not database.exists()


@pytest.mark.slow
def test_the_suite_runs_as_a_card_in_its_workers_and_says_what_that_lacks(python):
    ops = ("--op", "softmax", "--op", "matmul", "--op", "sparse.spgemm")
    output = python("-m", "conformance", "--emulate", "l4", *ops, "-k", "variants").stdout
    assert "within the limits of l4 (sm_89, 99 KiB of shared memory for a block, no " in output
    assert re.search(r"^softmax .* warp \(not on this card: cluster\)$", output, re.M)
    assert "(not on this card: padded, wgmma) (not run here: few_rows, vendor)" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--emulate", "t4"], "--emulate must be one of a100, rtx3090, l4, "),
        (["--conformance-emulate", "l4", "--device", "cuda"], "cannot go with --device cuda"),
    ],
)
def test_wrong_use_of_the_option_ends_the_run(pytester, options, message):
    result = pytester.runpytest(
        "-p", "pytest_tuned_kernels", "-p", "conformance.pytest_support.options", *options
    )
    assert result.ret == 2
    assert message in result.stdout.str() + result.stderr.str()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a100", "l4"])
def test_a_gpu_runs_an_older_cards_code(python, name):
    script = """
import torch, tuned_kernels as kernels
from tuned_kernels.runtime.backends.devices import backend_for
x = torch.randn(64, 200_000, device="cuda")
torch.testing.assert_close(kernels.softmax(x, 1), x.softmax(1))
a = torch.randint(-4, 5, (512, 512), device="cuda").half()
assert torch.equal(kernels.matmul(a, a), (a.double() @ a.double()).half())
print(kernels.explain(kernels.softmax, x, 1).variant, backend_for(x.device).card.name)
"""
    output = python("-c", script, KERNELS_CARD=name, KERNELS_NO_VENDOR="1").stdout
    assert output.strip() == f"streamed {torch.cuda.get_device_name()} as {name}"


@pytest.mark.gpu
def test_the_table_agrees_with_the_gpu_that_is_here():
    properties = torch.cuda.get_device_properties(0)
    real = Card.of_device(properties)
    assert real.multiprocessor_shared_bytes == properties.shared_memory_per_multiprocessor
    assert real.registers == properties.regs_per_multiprocessor
    for card in CARDS.values():
        if card.capability == real.capability:
            model = {key: getattr(card, key) for key in ("name", "multiprocessors", "l2_bytes")}
            assert replace(real, **model) == card
