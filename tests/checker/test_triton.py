"""Triton kernels: interpreted where there is no GPU, and compiled ahead where there is one."""

import os

import pytest
import torch
import triton
import triton.language as tl

import conformance
from conformance.engine import triton_launches


@triton.jit
def squared(values):
    return values * values


@triton.jit
def norm_kernel(out, x, width, eps, counted, BLOCK: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < width
    values = tl.load(x + places, mask=inside, other=0).to(tl.float32)
    mean = squared(values).sum() / counted
    tl.store(out + places, values / tl.sqrt(mean + eps.to(tl.float32)), mask=inside)


def norm(x, *, counts_padding=False):
    out, block = x.new_empty(x.shape), triton.next_power_of_2(x.shape[1])
    counted = block if counts_padding else x.shape[1]
    norm_kernel[(len(x),)](out, x.contiguous(), x.shape[1], 1e-5, counted, BLOCK=block)
    return out


NORM = {
    "reference": lambda x: torch.nn.functional.rms_norm(x, x.shape[1:], eps=1e-5),
    "shapes": "m n",
    "sizes": {"m": range(1, 4), "n": range(1, 5000)},
}


def test_a_fault_is_found_with_no_gpu():
    with pytest.raises(conformance.Failure, match="passes at size n 2, fails at 3"):
        conformance.check(
            lambda x: norm(x, counts_padding=True), device="cpu", stop_at_first=True, **NORM
        )


@pytest.mark.slow
def test_a_right_kernel_passes_with_no_gpu_and_triton_is_left_as_it_was():
    owners = tl, tl.core, tl.math, tl.tensor, triton.JITFunction
    before = [{n: x for n, x in vars(each).items() if callable(x)} for each in owners]
    report = conformance.check(norm, device="cpu", **NORM)
    assert report.by_dtype.keys() == {"float32", "float16"}
    assert report.checked >= 250
    assert "Triton's interpreter lacks bfloat16" in str(report)
    for owner, saved in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is each for name, each in saved.items())


def test_a_grid_that_would_take_minutes_is_declined():
    claims = {**NORM, "sizes": {"m": triton_launches.MOST_PROGRAMS + 1}}
    with pytest.raises(conformance.Failure, match=r"(?s)was not checked.*at most \d+ programs"):
        conformance.check(norm, device="cpu", case={}, **claims)


@triton.autotune([triton.Config({"BLOCK": each}) for each in (256, 512, 64)], key=["count"])
@triton.jit
def negating_kernel(out, x, count, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, -tl.load(x + places, mask=places < count), mask=places < count)


def test_any_configuration_of_an_autotuned_kernel_may_be_checked(device):
    def negated(x):
        out = x.new_empty(x.shape)
        negating_kernel[(1,)](out, x.contiguous(), len(x))
        return out

    claims = {"reference": torch.neg, "shapes": "n", "sizes": {"n": range(1, 257)}}
    with pytest.raises(conformance.Failure, match="never written"):
        conformance.check(negated, device=device, stop_at_first=True, **claims)
    assert not negating_kernel.cache


@pytest.mark.gpu
def test_other_processes_compile_most_specialisations(tmp_path, monkeypatch):
    if len(os.sched_getaffinity(0)) < 8:
        pytest.skip("it needs cores to spare")
    hits = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    assert conformance.check(norm, device="cuda", **NORM).checked >= 400
    assert sum(hits) > len(hits) / 2
