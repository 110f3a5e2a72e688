"""What a `RawKernel` takes, what it refuses, and what reaches a GPU's driver."""

import pickle
import struct

import fake_driver
import numpy
import pytest
import torch

import tuned_kernels as kernels

SOURCE = """
#include <cuda_fp16.h>
struct Range { int low; double high; };
enum Mode { off, on };
namespace mine {
template <typename T, int N>
__global__ void echo(double* out, const T* __restrict__ x, const void* any, /* a, b */ int n,
                     unsigned char small, float scale, __half half_scale, bool flag, Mode mode,
                     Range range) {
  const double all[] = {x ? double(x[N]) : -1, double(n), double(small), scale, float(half_scale),
                        double(flag), double(mode), double(range.low), range.high};
  for (int i = 0; i < 9; ++i) out[i] = all[i];
}
}
"""
ECHO = kernels.RawKernel(SOURCE, "mine::echo<float, 1>")
RANGE = numpy.array((7, 0.25), numpy.dtype([("low", "i4"), ("high", "f8")], align=True))


def arguments(device="cpu", **changed):
    given = {"out": torch.zeros(9).double().to(device), "x": torch.arange(4.0, device=device)[2:]}
    given |= {"any": None, "n": -3, "small": 255, "scale": 2, "half_scale": 0.1, "flag": True}
    return tuple((given | {"mode": 1, "range": RANGE} | changed).values())


def test_numbers_become_the_parameters_types(device):
    args = arguments(device, n=numpy.int64(-3), any=torch.ones(1, device=device).half())
    ECHO((1,), (1,), args)
    assert args[0].tolist() == [3, -3, 255, 2, float(numpy.float16(0.1)), 1, 1, 7, 0.25]


@pytest.mark.parametrize("absent", [None, torch.empty(0)])
def test_none_and_an_empty_tensor_are_null(absent):
    ECHO(1, 1, args := arguments(x=absent))
    assert args[0][0] == -1


@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"x": torch.ones(2).double()}, TypeError, "x points to float.*not float64"),
        ({"x": torch.ones(2).int()}, TypeError, "x points to float.*not int32"),
        ({"x": 4096}, TypeError, "x is a pointer.*the int 4096"),
        ({"x": numpy.ones(2, "f4")}, TypeError, "x is a pointer.*ndarray"),
        ({"x": torch.ones(2, dtype=torch.cfloat).conj()}, ValueError, "x is .*conjugated"),
        ({"x": torch.ones(2, device="meta")}, ValueError, "argument 1 is on meta"),
        ({"n": 1.5}, TypeError, "n is declared int, so it needs an integer, not the float 1.5"),
        ({"n": torch.tensor(1)}, TypeError, r"n is declared int.*\.item\(\)"),
        ({"n": 2**31}, OverflowError, "n is declared int, which cannot hold 2147483648"),
        ({"small": -1}, OverflowError, "small is declared unsigned char"),
        ({"scale": "2"}, TypeError, "scale is declared float"),
        ({"range": bytes(12)}, TypeError, "range is a struct of 16 bytes, not 12"),
        ({"range": 1}, TypeError, "range is a struct"),
        ({"extra": 1}, TypeError, r"takes 10 arguments \(out, x, any, n, .*\), not 11"),
    ],
)
def test_a_wrong_argument_is_named(changed, error, words):
    with pytest.raises(error, match=words):
        ECHO((1,), (1,), arguments(**changed))


@pytest.mark.parametrize(
    ("grid", "block", "shared_mem", "words"),
    [
        ((1.0,), (1,), 0, "grid must be a tuple of one to three integers"),
        ((1, 1, 1, 1), (1,), 0, "grid must be a tuple"),
        ((1, 70_000), (1,), 0, "its y must be from 0 to 65,535"),
        ((1,), (0,), 0, "block is .*its x must be from 1"),
        ((1,), (64, 32), 0, "at most 1024 threads"),
        ((1,), (1,), 1 << 20, "shared_mem is 1,048,576"),
        ((1,), (1,), 1.5, "shared_mem must be an integer"),
    ],
)
def test_a_wrong_size_is_named(grid, block, shared_mem, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ECHO(grid, block, arguments(), shared_mem=shared_mem)


def test_a_grid_of_no_blocks_runs_nothing():
    ECHO((0,), (1,), args := arguments())
    assert not args[0].any()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((b"", "k"), "code must be a str"),
        (("", "k>}; int x = {0"), "name must be a kernel's name"),
        (("", "k", "-DN=1"), "options must be a tuple"),
        (("", "k", ("-DN=1\n#error",)), "one line"),
        (("", "k", ("-I",)), "-I needs a value"),
        (("", "k", (), "hip"), "backend must be"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        kernels.RawKernel(*given)


def test_it_pickles_after_a_call():
    ECHO(1, 1, arguments())
    pickle.loads(pickle.dumps(ECHO))(1, 1, args := arguments())
    assert args[0][0] == 3


@pytest.mark.parametrize("is_cooperative", [False, True])
def test_the_driver_gets_each_parameter_and_size(monkeypatch, is_cooperative):
    fake = fake_driver.install(monkeypatch)
    kernel = kernels.RawKernel(SOURCE, ECHO.name, enable_cooperative_groups=is_cooperative)
    fake.has_context = False
    kernel((2, 3, 4), (5, 6), args := arguments(), shared_mem=100_000)
    (launched,) = fake.launched
    pointers = [struct.pack("Q", each) for each in (args[0].data_ptr(), args[1].data_ptr(), 0)]
    numbers = map(struct.pack, "iBfe?I", (-3, 255, 2, 0.1, True, 1))
    assert launched.parameters == [*pointers, *numbers, RANGE.tobytes()]
    assert launched.sizes == (2, 3, 4, 5, 6, 1, 100_000)
    assert launched.attributes == ({fake_driver.COOPERATIVE: 1} if is_cooperative else {})


@pytest.mark.gpu
def test_a_cupy_array_is_a_pointer():
    import cupy

    out, x = cupy.zeros(9), cupy.arange(2, dtype="f4")
    ECHO(1, 1, arguments(out=out, x=x))
    assert out.tolist()[:2] == [1, -3]
