"""The checker catches every faulty kernel at the default depth, and `assert_close` few of them."""

import itertools
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from zoo import ZOO, invalid, layouts, numerics  # noqa: F401 (Importing them fills the zoo.)
from zoo.mutants import MUTANTS
from zoo.usual import usual_call

import conformance
from conformance.engine.campaign import Campaign
from conformance.engine.report import Report
from conformance.engine.runner import CaseRunner
from conformance.subjects import make_subject
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.sources import flatten

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ZOO)
def test_a_faulty_kernel_is_caught(name):
    function, symptom, claims = ZOO[name]
    with pytest.raises(conformance.Failure, match=symptom) as caught:
        conformance.check(function, device="cpu", stop_at_first=True, **claims)
    assert caught.value.case


@contextmanager
def mutated(mutant, folder):
    """The variant runs a changed copy of its source, headers included."""
    variant = OPS[mutant.op].variants[mutant.variant]
    pattern = r"\s+".join(map(re.escape, mutant.old.split()))
    text, count = re.subn(pattern, lambda match: mutant.new, flatten(variant.source))
    assert count == 1
    source = folder / f"{len(list(folder.iterdir()))}-{variant.source.name}"
    source.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variant, "source", source, raising=False)
        OPS[mutant.op].forget_plans()
        yield
    OPS[mutant.op].forget_plans()


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_of_ours_is_caught(name, tmp_path):
    mutant = MUTANTS[name]
    subject = make_subject(OPERATIONS[mutant.op])
    runner = CaseRunner(subject, CPU, every_variant=True)
    campaign = Campaign(subject, runner, CPU, depth="quick", seed=0, every_variant=True)

    def run_the_suite():
        # The suite's own groups, with the cheap ones first.
        for group in sorted(campaign.groups, key=lambda group: group.sort != "invalid"):
            if group.sort != "huge":
                campaign.run(group, Report(name, ""))

    with mutated(mutant, tmp_path), pytest.raises(conformance.Failure, match=mutant.symptom):
        run_the_suite()


def assert_close_fails(function, claims):
    args, reference = usual_call(claims)
    expected = reference(*args)
    try:
        torch.testing.assert_close(function(*args), expected)
    except Exception:
        return True
    return False


def test_the_manual_says_how_many_assert_close_catches(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "_turns", itertools.count())  # Other tests have taken turns.
    # With no guards or poison, what these do is a matter of chance. They count as caught.
    by_chance = (
        "zeros_left_unwritten",
        "writes_one_before_the_output",
        "accumulates_into_uninitialised_memory",
    )
    caught = sum(
        name in by_chance or assert_close_fails(function, claims)
        for name, (function, _, claims) in ZOO.items()
    )
    for mutant in MUTANTS.values():
        with mutated(mutant, tmp_path):
            caught += assert_close_fails(OPERATIONS[mutant.op], {"like": mutant.op})
    total = len(ZOO) + len(MUTANTS)
    assert total >= 50
    manual = " ".join((Path(__file__).parents[2] / "docs/guide/checking.md").read_text().split())
    assert f"catches all {total}, and `torch.testing.assert_close` catches {caught}" in manual
