"""The script that fits the cost model's prices."""

import json

import numpy as np
import pytest
import torch
from as_card import as_card
from click.testing import CliRunner

import tuned_kernels as kernels
from tools import fit_prices
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.costs import Prices, Steps
from tuned_kernels.runtime.planning.introspection import capture

OTHER = Prices(2000, 9000, 0.1, Steps(50, 2000, 1, 0, 0), Steps(0, 0, 0.2, 0, 1))


def timed_as(prices, call):
    """As on a GPU whose kernels all take just what `prices` say."""
    for choice in fit_prices.candidates(call):
        work = call.variants[choice.variant].work(call.problem, choice.config)
        yield fit_prices.sample_of(call, choice, prices.of(work, call.problem.card))


@pytest.fixture(scope="module")
def calls():
    shapes = [
        (9**rows, 12**width) for rows in range(8) for width in range(1, 9 - rows) if width < 8
    ]
    with as_card(CARDS["h100"]):
        sums = (capture(kernels.sum, torch.empty(each), dim) for each in shapes for dim in (0, 1))
        return [list(timed_as(OTHER, each)) for each in sums]


def test_its_estimates_are_the_cost_models(calls):
    _, terms, ns = zip(*(each for samples in calls for each in samples), strict=True)
    assert fit_prices.estimates(fit_prices.flat(OTHER), np.array(terms)) == pytest.approx(ns)


def test_a_fit_finds_the_fastest_configurations_of_another_gpu(calls):
    assert max(fit_prices.losses(calls, fit_prices.present_prices())) > 1.1
    assert max(fit_prices.losses(calls, fit_prices.fit(calls))) < 1.03


def test_it_prints_prices_as_source(calls, tmp_path):
    (file := tmp_path / "times.jsonl").write_text("\n".join(map(json.dumps, calls)))
    *sources, present, new = CliRunner().invoke(fit_prices.main, [str(file)]).output.splitlines()
    printed = {name: eval(text) for name, text in (line.split(" = ") for line in sources)}
    assert printed == fit_prices.fit([each for n, each in enumerate(calls) if n % 5])
    assert present.startswith("Under the present prices, 14 defaults lose")
    assert new.startswith("Under the new prices, 14 defaults lose")


def test_too_few_calls_are_refused(tmp_path):
    result = CliRunner().invoke(fit_prices.main, [str(tmp_path / "none.jsonl")])
    assert "has 0 calls, which is too few. Use --measure." in result.output


def test_every_call_that_it_draws_is_priced_and_has_its_default_among_the_candidates():
    for call in fit_prices.drawn_calls(0, 12, torch.device("cpu")):
        assert call.default().label in [each.label for each in fit_prices.candidates(call)]


@pytest.mark.slow
def test_each_candidate_is_timed(device):
    call = capture(kernels.sum, torch.ones(3, 4, device=device), 1)
    samples = fit_prices.timed(call)
    assert len(samples) == len(fit_prices.candidates(call)) > 0
    assert all(each.ns > 0 for each in samples)
