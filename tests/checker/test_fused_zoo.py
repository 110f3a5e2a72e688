"""Honest fused kernels pass, and each twin with one fault is caught for that fault.

The honest ones meet a quarter of one seed's cases, and with `--depth full` all of twenty seeds'.
"""

from pathlib import Path

import pytest
from zoo.fused import FAULTY, HONEST, attention, discrete, layers, training  # noqa: F401

import conformance

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes(name, seed, share):
    function, _, claims = HONEST[name]
    report = conformance.check(function, device="cpu", seed=seed, **claims)
    assert report.checked >= 400 * share
    assert report.gradients >= (50 * share if claims.get("grad") else 0)


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_kernel_is_caught(name):
    function, symptom, claims = FAULTY[name]
    with pytest.raises(conformance.Failure, match=symptom) as caught:
        conformance.check(function, device="cpu", stop_at_first=True, **claims)
    assert caught.value.findings[0].kind != "raised"


def test_the_manual_counts_them():
    manual = " ".join((Path(__file__).parents[2] / "docs/guide/checking.md").read_text().split())
    assert f"{len(HONEST)} honest fused kernels" in manual
    assert f"{len(FAULTY)} twins" in manual


# Cases from other seeds, on which a narrower bound took an honest kernel for a faulty one.
RARE = {
    "swiglu": {
        "dtype": "bfloat16",
        "layout": "expanded",
        "size n": 625,
        "size m": 1,
        "seed": 500109,
    },
    "chunked_loss": {
        **{"dtype": "bfloat16", "classes": 6, "width": 8, "tokens": 2, "grad": True},
        **{"gradient values": "off_centre", "seed": 440555},
    },
    "flash_attention": {
        **{"dtype": "float16", "query heads for each": 4, "head size": 128, "scale": 1.0},
        **{"other keys than queries": True, "keys": 2, "queries": 104, "grad": True},
        **{"gradient values": "zero_rows", "tensor that has them": "value", "seed": 902774},
    },
    "adamw": {"rank": 3, "width": 1, "rows": 2, "size 3": 2, "beta1": 0.5, "seed": 177341},
    "pytorchs_adamw": {"dtype": "bfloat16", "width": 1, "rows": 70001, "seed": 989684},
    "int8_by_a_reciprocal": {"size n": 82143, "size m": 2, "seed": 781981},
    "router_that_picks_first": {
        **{"dtype": "float32", "size t": 40, "size e": 8, "grad": True, "seed": 52115},
        **{"gradient values": "steep", "incoming gradient": "one value"},
    },
    "gelu_by_sigmoid": {"size m": 900, "size n": 1, "values": "steep", "seed": 1},
    "router_that_prefers_the_last_tie": {
        **{"dtype": "float16", "experts": 252, "tokens": 67, "values": "tiny", "topk": 4},
        **{"renormalize": True, "seed": 201627},
    },
}


@pytest.mark.parametrize("name", RARE)
def test_an_honest_kernel_passes_a_rare_case(name):
    function, _, claims = HONEST[name]
    assert conformance.check(function, device="cpu", case=RARE[name], **claims).checked
