"""The CUDA back end on the oldest driver that it supports."""

import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import binaries
import fake_driver
import pytest
import torch
from fake_driver import CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION, tensor_map_of

import tuned_kernels as kernels
from tuned_kernels.runtime.backends.cuda import driver, requirements
from tuned_kernels.runtime.planning.introspection import capture


def test_every_call_in_the_source_is_one_of_cuda_12_0():
    files = Path(kernels.__file__).parent.rglob("*.py")
    pattern = re.compile(r'(?:"|\)\.)(cu[A-Z][a-z]\w+)')
    called = {name for file in files for name in pattern.findall(file.read_text(encoding="utf-8"))}
    assert called == fake_driver.SIGNATURES.keys()


def half_product():
    a, b = torch.ones(256, 128, dtype=torch.bfloat16), torch.ones(128, 256, dtype=torch.bfloat16)
    call = capture(kernels.matmul, a, b)
    paired = next(e for e in call.choices() if e.variant == "wgmma" and e.config["cluster"] == 2)
    run = call.plan(paired).run
    return a, b, lambda: run(call.operands, call.options, None)


def test_tensor_maps_reach_the_offsets_that_the_cubin_records(monkeypatch):
    fake = fake_driver.install(monkeypatch)
    a, b, multiply = half_product()
    result = multiply()
    (launched,) = fake.launched
    assert binaries.parameters(launched.image, launched.symbol)[0] == (48, 256)
    maps = [each[:128] for each in launched.parameters[:3]]  # An operand begins with its map.
    assert maps == [tensor_map_of(each.data_ptr()) for each in (a, b, result)]
    assert launched.parameters[-1] == bytes(8)  # Neither operand has a batch.
    assert struct.unpack("4I", launched.parameters[3]) == (1, 256, 256, 128)
    assert launched.attributes == {CLUSTER_DIMENSION: 2}


def test_a_new_thread_launches_from_its_own_buffer(monkeypatch):
    fake = fake_driver.install(monkeypatch)
    *_, multiply = half_product()
    first = multiply()
    fake.has_context = False
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(multiply).result()
    outs = [each.parameters[2] for each in fake.launched]
    assert outs == [tensor_map_of(each.data_ptr()) for each in (first, second)]


@pytest.mark.parametrize("target", ["sm_80", "compute_80"])
def test_plain_parameters_reach_a_cubin_and_ptx(monkeypatch, target):
    fake = fake_driver.install(monkeypatch, (8, 0))
    monkeypatch.setattr(requirements, "_target_of", lambda index: target)
    x = torch.ones(1000)
    result = kernels.relu(x)
    (launched,) = fake.launched
    assert launched.image.startswith(b"\x7fELF") == (target == "sm_80")
    for tensor in (x, result):
        assert any(tensor.data_ptr().to_bytes(8, "little") in each for each in launched.parameters)


@pytest.mark.parametrize(("version", "is_dependent"), [((12, 2), False), ((12, 3), True)])
def test_launches_are_dependent_only_if_a_graph_could_hold_them(monkeypatch, version, is_dependent):
    fake = fake_driver.install(monkeypatch, version=version)
    monkeypatch.setattr(requirements, "_target_of", lambda index: "sm_90a")
    call = capture(kernels.sparse.spmv, torch.eye(64).to_sparse_csr(), torch.ones(64))
    call.plan(call.default("balanced")).run(call.operands, call.options, None)
    assert (
        any(PROGRAMMATIC_SERIALIZATION in each.attributes for each in fake.launched) == is_dependent
    )


def test_a_kernel_that_the_driver_refuses_is_a_matter_of_setup(monkeypatch):
    fake = fake_driver.install(monkeypatch, (8, 0))
    fake.load_status = 200
    with pytest.raises(kernels.SetupError, match=r"CUDA 1\d\.0, and refused .* newest driver"):
        kernels.relu(torch.ones(1000))
    with pytest.raises(RuntimeError, match="CUDA error 2 in loading: the driver's words") as caught:
        driver.check(2, "loading")
    assert caught.type is RuntimeError
