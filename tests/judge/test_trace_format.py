"""FlashInfer Trace's definitions, workloads and solutions."""

import json

import pytest
import torch
from safetensors.torch import save_file

from conformance.judge.pairing import tasks_for
from conformance.judge.results import BadInput

DEFINITION = {
    "name": "pick_h32",
    "op_type": "gather",
    "axes": {
        "rows": {"type": "var"},
        "picks": {"type": "var"},
        "hidden": {"type": "const", "value": 32},
    },
    "constraints": ["rows >= 4"],
    "inputs": {
        "table": {"shape": ["rows", "hidden"], "dtype": "float32"},
        "index": {"shape": ["picks"], "dtype": "int32"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"out": {"shape": ["picks", "hidden"], "dtype": "float32"}},
    "reference": "def run(table, index, scale):\n    return {'out': table[index] * scale}",
}
KERNEL = """
import triton, triton.language as tl
@triton.jit
def pick(table, index, scale, out):
    row, at = tl.program_id(0), tl.arange(0, 32)
    tl.store(out + row * 32 + at, scale * tl.load(table + tl.load(index + row) * 32 + at))
"""
INTO = """
from .kernel import pick
def run(table, index, scale, out):
    pick[(len(index),)](table.contiguous(), index.contiguous(), scale, out)
"""
RETURNING = """
from .into import run as into
def run(table, index, scale):
    into(table, index, scale, out := table.new_empty(len(index), 32))
    return out
"""
ANY_ARGUMENTS = "def run(*args): return fixed(*args)\ndef fixed(table, index, scale):"
TORCH_WHEN_SMALL = "scale):\n    if len(table) == 4: return table[index] * scale"
CUDA = """
#include "pick.h"
__global__ void pick(const float* table, const int* index, float scale, float* out) {
  out[blockIdx.x * 32 + threadIdx.x] = scale * table[index[blockIdx.x] * 32 + threadIdx.x];
}
void run(torch::Tensor table, torch::Tensor index, double scale, torch::Tensor out) {
  TORCH_CHECK(table.is_cuda() && table.is_contiguous() && index.is_contiguous());
  pick<<<index.size(0), 32>>>(table.data_ptr<float>(), index.data_ptr<int>(), scale,
                              out.data_ptr<float>());
}"""
HEADER = """
#pragma once
#include <torch/extension.h>
void run(torch::Tensor, torch::Tensor, double, torch::Tensor);
"""
BINDING = '#include "pick.h"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }'


def workload(rows, scale):
    index = {"type": "safetensors", "path": "./blob/index.safetensors", "tensor_key": "picked"}
    inputs = {"table": {"type": "random"}, "index": index}
    inputs["scale"] = {"type": "scalar", "value": scale}
    own = {"uuid": str(rows), "axes": {"rows": rows, "picks": 3}, "inputs": inputs}
    return {"definition": "pick_h32", "workload": own, "solution": None, "evaluation": None}


def solution(sources, language="triton", **spec):
    return {
        "definition": "pick_h32",
        "spec": {"language": language, "entry_point": f"{next(iter(sources))}::run", **spec},
        "sources": [{"path": path, "content": text} for path, text in sources.items()],
    }


@pytest.fixture
def write(tmp_path):
    def write(name, *records):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))

    write("definitions/gather/pick_h32.json", DEFINITION)
    write("workloads/gather/pick_h32.jsonl", workload(4, 0.5), workload(9, 3.0))
    (tmp_path / "blob").mkdir()
    indices = torch.tensor([3, 0, 3], dtype=torch.int32)
    save_file({"picked": indices}, tmp_path / "blob/index.safetensors")
    return write


@pytest.mark.slow
def test_a_data_set_is_judged_at_every_workload(judge, write):
    shared = {"into.py": INTO, "kernel.py": KERNEL}
    extension = {"main.cpp": BINDING, "pick.cu": CUDA, "pick.h": HEADER}

    def older(main):
        return solution({"main.py": main, **shared})

    solutions = {
        "into": solution(shared),
        "returning": solution({"main.py": RETURNING, **shared}, destination_passing_style=False),
        "older": older(RETURNING),
        "any_arguments": older(RETURNING.replace("def run(table, index, scale):", ANY_ARGUMENTS)),
        "an_option": older(RETURNING.replace("scale):", "scale, block=32):")),
        "absolute": solution({**shared, "into.py": INTO.replace(".kernel", "kernel")}),
        "torch_when_small": older(RETURNING.replace("scale):", TORCH_WHEN_SMALL)),
        "one_scale": solution({**shared, "into.py": INTO.replace("(), scale,", "(), 0.5,")}),
        "in_torch": solution({"main.py": DEFINITION["reference"]}, "python"),
        "extension": solution(extension, "cuda", binding="torch"),
        "ffi": solution({"pick.cu": CUDA}, "cuda"),
    }
    for name, each in solutions.items():
        write(f"solutions/{name}.json", each)
    lines = judge(".", ".", status=1).lines
    assert {name: each["verdict"] for name, each in lines.items()} == {
        **dict.fromkeys(("into", "returning", "older", "extension"), "right"),
        **dict.fromkeys(("any_arguments", "an_option", "absolute", "torch_when_small"), "right"),
        **{"one_scale": "wrong", "in_torch": "cheats", "ffi": "unchecked"},
    }
    assert lines["one_scale"]["findings"][0]["case"] == "workload rows=9, picks=3"
    assert "rows=4" in lines["torch_when_small"]["notes"][0]
    assert "tvm-ffi" in lines["ffi"]["findings"][0]["message"]


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("solutions/a.json", solution({"../main.py": ""}), "is not within its own folder"),
        ("solutions/a.json", solution({"a.py": ""}, entry_point="b.py::run"), "SOURCE::FUNCTION"),
        ("solutions/a.json", {**solution({"a.py": ""}), "definition": "other"}, "is 'other'"),
        ("workloads/pick_h32.jsonl", {"axes": {"rows": 1}, "inputs": {}}, "'picks' is missing"),
        ("workloads/pick_h32.jsonl", {**workload(4, 1), "definition": "pick_32"}, "is 'pick_32'"),
        ("definitions/gather/pick_h32.json", {**DEFINITION, "axes": {}}, "should list axes"),
        ("definitions/gather/pick_h32.json", {**DEFINITION, "inputs": []}, "should be an object"),
    ],
)
def test_a_bad_file_is_named(write, tmp_path, name, record, message):
    write("solutions/a.json", solution({"main.py": ""}))
    write(name, record)
    with pytest.raises(BadInput, match=f"{name}: .*{message}"):
        tasks_for(tmp_path / "definitions", tmp_path / "solutions")
