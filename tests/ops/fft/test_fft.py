"""What the transforms' specs seldom draw: every route, the growth of errors, and in place."""

import math
from dataclasses import replace

import numpy
import pytest
import scipy.fft
import torch
from variants import default_kernels

import tuned_kernels as kernels
from conformance.bounds import Inputs
from conformance.spec import find_spec
from tuned_kernels.fft import factors
from tuned_kernels.fft.variants import ByCufft
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.planning.introspection import capture


def randn(device, *shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(device)


def check(name, input, variant="staged", **options):
    """Holds one variant to the spec, and returns its plan."""
    call, spec = capture(getattr(kernels.fft, name), input, **options), find_spec(f"fft.{name}")
    plan = call.plan(call.default(variant))
    result = plan.run(call.operands, call.options, None)
    spec.judge(Inputs(spec.reference, (input,), options))([result])
    return plan


def test_every_short_length(device):
    for n in range(1, 131):
        check("fft", randn(device, 3, n))
        check("rfft", randn(device, n, 3, dtype=torch.float32), dim=0)
        check("irfft", randn(device, 3, n // 2 + 1), n=n)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("n", [64, 1000, 1009, 3**9, 2**16, 65537, 270_270], ids=str)
def test_errors_grow_as_the_logarithm(n, dtype, device):
    """In the 2-norm, beside a transform in extended precision. A sum of n terms would give √n."""
    input = randn(device, n, dtype=dtype)
    exact = scipy.fft.fft(input.cpu().numpy().astype(numpy.clongdouble))
    error = numpy.linalg.norm(kernels.fft.fft(input).cpu().numpy() - exact)
    assert error <= 0.25 * math.log2(n) * torch.finfo(dtype).eps * numpy.linalg.norm(exact)


@pytest.mark.parametrize(
    ("name", "shape", "options", "launches"),
    [
        ("fft", (2, 2**13), {}, 3),
        ("ifft", (2310, 3), {"dim": 0}, 3),
        ("fft", (3, 1000), {"n": 1500}, 2),
        ("fft", (2, 331), {}, 5),
        ("rfft", (2, 331), {}, 5),
        ("irfft", (2, 400), {"n": 1031}, 8),
        ("irfft", (2, 400), {"n": 662}, 5),
        ("irfft", (2, 1400), {"n": 2400}, 2),
        ("irfft2", (2, 640, 9), {"s": (700, 17)}, 4),
        ("rfft2", (600, 37), {"s": (640, 30)}, 3),
    ],
    ids=str,
)
def test_long_routes_in_little_shared_memory(name, shape, options, launches, device, monkeypatch):
    backend = backend_for(device)
    monkeypatch.setattr(backend, "card", replace(backend.card, shared_bytes=2048))
    input = randn(device, *shape, dtype=torch.float32 if name[0] == "r" else torch.complex64)
    assert len(check(name, input, **options).launches) >= launches


@pytest.mark.parametrize(("rows", "launches"), [(1, 5), (2, 3)])
def test_long_rows_are_shared_by_blocks_only_if_they_are_few(rows, launches, device, monkeypatch):
    backend = backend_for(device)
    card = replace(backend.card, multiprocessors=4)
    monkeypatch.setattr(backend, "card", card)
    fits = card.shared_bytes > 96 << 10
    assert len(check("fft", randn(device, rows, 4099)).launches) == (launches if fits else 5)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("fft", (5, 1024), {}),
        ("fft", (5, 1000), {}),
        ("ifft", (1001, 19), {"dim": 0}),
        ("fft", (2, 2**15), {}),
        ("irfft", (3, 200), {"n": 347}),
        ("irfft", (3, 200), {}),
        ("irfft", (21, 400), {}),
        ("fft", (3, 129), {}),
        ("fft", (1, 2**14 + 1), {}),
        ("rfft", (37, 255), {}),
        ("rfft", (400, 37), {"dim": 0}),
        ("rfft", (3, 2560), {}),
        ("rfft", (3, 171), {}),
        ("rfft", (1, 21_845), {}),
    ],
    ids=str,
)
def test_unrolled_steps(name, shape, options, device):
    input = randn(device, *shape, dtype=torch.float32 if name == "rfft" else torch.complex64)
    check(name, input, "unrolled", **options)


@pytest.mark.parametrize("variant", ["staged", "unrolled"])
def test_long_real_rows_go_in_pairs(variant, device):
    input = randn(device, 3, 2062, dtype=torch.float32)
    check("rfft", input, variant)
    check("rfft", torch._neg_view(input[:, :2000]), variant, n=2062, norm="ortho")
    check("rfft", input[:, 1:], variant, n=2062)
    check("rfft", randn(device, 2, 2**15, dtype=torch.float32), variant)


@pytest.mark.parametrize("shape", [(6, 40), (3, 17), (2, 2**15)], ids=str)
def test_out_may_be_the_input(shape, device):
    input = randn(device, *shape)
    for transform in (kernels.fft.fft, kernels.fft.ifft2):
        expected, work = transform(input), input.clone()
        assert torch.equal(transform(work, out=work), expected)


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "not aligned"])
def test_real_results_go_in_pairs_only_where_those_are_aligned(start, device):
    spectrum, out = randn(device, 3, 9), torch.zeros(3, 18, device=device)
    kernels.fft.irfft(spectrum, out=out[:, start : start + 16])
    expected = torch.fft.irfft(spectrum.cpu()).to(device)
    torch.testing.assert_close(out, torch.nn.functional.pad(expected, (start, 2 - start)))


def test_a_lazy_out_gets_the_logical_values(device):
    input = randn(device, 6, 10)
    out = torch.empty_like(input).conj()
    assert torch.equal(kernels.fft.fft2(input, out=out), kernels.fft.fft2(input))


@pytest.mark.parametrize("n", [16, 17])
def test_a_nan_fills_its_own_row_and_no_other(n, device):
    input = randn(device, 3, n, dtype=torch.float32)
    input[1, 5] = math.nan
    is_nan = kernels.fft.rfft(input).isnan()
    assert is_nan[1].all()
    assert not is_nan[::2].any()


@pytest.mark.parametrize(
    ("n", "dtype", "is_taken"),
    [(57, torch.float32, False), (58, torch.float32, True), (57, torch.complex64, True)],
)
def test_cufft_gets_no_real_rows_that_it_would_pair(n, dtype, is_taken, device):
    call = capture(kernels.fft.fft, randn(device, 2, 60, dtype=dtype), n)
    assert call.op.variants["vendor"].takes(call.problem) == is_taken


@pytest.mark.parametrize(
    ("name", "shape"),
    [("ifft", (1024,)), ("ifft", (1009,)), ("ifft", (2**15,)), ("irfft2", (30, 17))],
    ids=str,
)
def test_a_scaled_transform_does_not_overflow_on_the_way(name, shape, device):
    spectrum = torch.full(shape, 1e38, dtype=torch.complex64, device=device)
    check(name, spectrum)
    assert not ByCufft().takes(capture(getattr(kernels.fft, name), spectrum).problem)


def test_a_chirp_does_not_overflow_in_its_convolution(device):
    steps = torch.arange(1009, dtype=torch.float64, device=device)
    chirp = torch.polar(torch.full_like(steps, 2e36), math.pi * steps**2 / 1009)
    chirp = chirp.to(torch.complex64)
    check("fft", chirp)
    assert not ByCufft().takes(capture(kernels.fft.fft, chirp).problem)


def test_irfft_ignores_the_parts_that_a_real_signal_cannot_have(device):
    spectrum = randn(device, 9)
    expected = kernels.fft.irfft(spectrum)
    spectrum.imag[::8] = math.nan
    assert torch.equal(kernels.fft.irfft(spectrum), expected)


def test_an_empty_signal_is_padded(device):
    result = kernels.fft.fft2(torch.empty(0, 3, device=device), s=(2, 4))
    assert torch.equal(result, torch.zeros(2, 4, dtype=torch.complex64, device=device))


@pytest.mark.parametrize("name", ["fft", "rfft", "irfft"])
def test_strides_along_one_dimension_are_pytorchs(name, device):
    input = randn(device, 3, 4, 6, dtype=torch.float32).permute(2, 0, 1)
    for dim in range(3):
        # On a GPU, PyTorch's `irfft` follows a copy that it makes of its input.
        theirs = getattr(torch.fft, name)(input.cpu(), dim=dim)
        assert getattr(kernels.fft, name)(input, dim=dim).stride() == theirs.stride()


def test_small_calls_of_a_thousand_lengths_share_few_kernels(device):
    memory = torch.empty(8, 1000, device=device)
    calls = ((kernels.fft.rfft, memory[:, :n]) for n in range(1, 1001))
    assert len(default_kernels(calls)) <= 37  # Four convolutions to an octave, each with a filter.


def test_lengths_split_evenly():
    assert factors.split(1000, 16) == [10, 10, 10]
    assert factors.split(2**20, 2048) == [1024, 1024]
    assert factors.split(26, 8) == [13, 2]
    assert [factors.convolution_length(n) for n in (17, 1009, 1031)] == [32, 2048, 2560]
    assert factors.convolution_length(1009, is_halved=True) == 1536
    assert [factors.convolution_length(3088, n) for n in (0, factors.VAST)] == [7168, 6400]
