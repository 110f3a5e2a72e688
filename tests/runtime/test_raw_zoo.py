"""Clean kernels are right and are not flagged. Each fault is named, with its line."""

import pytest
import torch
from zoo.cuda.clean import CLEAN
from zoo.cuda.faulty import FAULTY

import tuned_kernels as kernels
from tuned_kernels.raw import gpu
from tuned_kernels.raw.emulator.kernels import EmulatedKernel
from tuned_kernels.runtime.backends.emulator.backend import thread_order
from tuned_kernels.runtime.cards import CARDS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_kernel_is_right_in_either_order(name, device):
    for reverse in (False, True):
        with thread_order(reverse=reverse):
            torch.testing.assert_close(*CLEAN[name].run(device))


@pytest.mark.parametrize("name", CLEAN)
def test_nvrtc_compiles_it_and_finds_the_same_parameters(name):
    source = CLEAN[name].kernel()._source
    for_gpu = gpu.parameters_of(source, gpu.build(source, "sm_80").codes)
    assert list(map(vars, for_gpu)) == list(
        map(vars, EmulatedKernel(source, CARDS["h100"]).parameters)
    )


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_with_its_line(name):
    faulty = FAULTY[name]
    with pytest.raises(kernels.KernelFault) as caught:
        CLEAN[faulty.clean].run("cpu", faulty.source)
    lines = enumerate(faulty.source.split("\n"), start=1)
    ((number, text),) = (each for each in lines if faulty.line in each[1])
    for words in (*faulty.words, f"at {faulty.clean}.cu:{number}: {text.strip()}"):
        assert words in str(caught.value)
    assert caught.value.kind == faulty.kind
