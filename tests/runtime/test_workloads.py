"""Recording calls, and reading workloads as people type them."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tuned_kernels as kernels
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.tuning.workload import Entry, decode, encode
from tuner.errors import UsageProblem
from tuner.workloads import edges, entries, sources
from tuner.workloads.catalog import Catalog

CPU = torch.device("cpu")
LINE = '{"op": "relu", "args": {"input": {"shape": [8, 4], "dtype": "float16"}}}'


def read(path):
    return sources.read(path, Catalog(None))


def key_of(entry):
    subject = Catalog(None).find(entry)
    args, kwargs = entries.blank(*entries.to_arguments(entry, subject), CPU)
    return capture(subject.function, *args, **kwargs).key


def test_record_writes_shapes_and_counts_but_no_data(tmp_path):
    x = torch.full((4, 6), 1234.5)
    with kernels.record(path := tmp_path / "calls.jsonl"):
        for step in range(3):
            kernels.add(x.T, step + 0.5)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(kernels.relu, x[:, 1:]).result()
    kernels.relu(x)
    transposed = {"shape": [6, 4], "dtype": "float32", "strides": [1, 6]}
    sliced = {"shape": [4, 5], "dtype": "float32", "strides": [6, 1], "offset": 1}
    assert list(map(json.loads, path.read_text().splitlines())) == [
        {"op": "add", "args": {"input": transposed, "other": 0.5}, "count": 3},
        {"op": "relu", "args": {"input": sliced}, "count": 1},
    ]


def test_a_recorded_call_has_the_key_that_dispatch_gives_it(tmp_path):
    x, index = torch.ones(20, 24), torch.tensor([1, 2], dtype=torch.int32)
    calls = [
        lambda: kernels.add(x.T, x[0, :20].half(), alpha=2),
        lambda: kernels.max(x, 1, out=(torch.empty(20), torch.empty(20, dtype=torch.int64))),
        lambda: kernels.layer_norm(x, x.shape[1:], bias=x[0]),
        lambda: kernels.add(x, 1, out=torch.empty(24, 20).T),
        lambda: kernels.relu(x[1:, 3:], inplace=True),
        lambda: kernels.where(x[0] > 0, -math.inf, torch._neg_view(x)),
        lambda: kernels.index_select(x[:, ::2], dim=-1, index=index),
    ]
    with kernels.record(path := tmp_path / "calls.jsonl"):
        for call in calls:
            call()
    assert list(map(key_of, read(path))) == [capture(call).key for call in calls]


def test_record_keeps_what_it_has_when_the_program_fails(tmp_path):
    def failing():
        with kernels.record(tmp_path / "calls.jsonl"):
            kernels.relu(torch.ones(2))
            kernels.relu("not a tensor")

    with pytest.raises(TypeError):
        failing()
    assert len(read(tmp_path / "calls.jsonl")) == 1


def test_record_refuses_a_bad_path_before_the_program_runs(tmp_path):
    with pytest.raises(FileNotFoundError, match="record: path"):
        kernels.record(tmp_path / "missing/calls.jsonl").__enter__()


@pytest.mark.parametrize(
    "value",
    [
        *(None, 1, -math.inf, 1 - 2j, "floor", (1, [2]), slice(1, None, 2), ...),
        *(torch.int8, torch.channels_last),
    ],
)
def test_an_argument_survives_json(value):
    assert decode(json.loads(json.dumps(encode(value), allow_nan=False))) == value


@pytest.mark.parametrize(
    "data",
    [
        ("\ufeff" + LINE + "\r\n\r\n  \r\n").encode(),
        (LINE + "\n").encode("utf-16"),
        ("# The first layer\n\n" + LINE).encode(),
        *(
            LINE.replace("float16", name).encode()
            for name in ("fp16", "half", "torch.float16", "FP16")
        ),
        LINE.replace("[8, 4]", "[8.0, 4e0]").encode(),
    ],
)
def test_a_workload_can_be_typed_by_hand(tmp_path, data):
    (path := tmp_path / "calls.jsonl").write_bytes(data)
    assert read(path) == [Entry.from_json(json.loads(LINE))]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}}}", "}}", "it is not JSON"),
        ("relu", "rleu", "Did you mean relu"),
        ("relu", "__import__('os').getcwd", "there is no op"),
        ("float16", "float17", '"float17" is not a dtype'),
        ("float16", "load", '"load" is not a dtype'),
        ("}}}", '}, "x": {"memory_format": "load"}}}', '"load" is no memory format'),
        ("[8, 4]", "[8, -4]", 'each of "shape" must be an integer from 0 up, not -4'),
        ("[8, 4]", '"8x4"', '"shape" must be a list'),
        ("[8, 4]", '[8, 4], "strides": [1]', "do not match"),
        ('"shape"', '"shapes"', 'Did you mean "shape"'),
        ('"input"', '"x"', "relu has no argument 'x'"),
        ("}}}", '}}, "count": 0}', '"count" must be'),
        ("}}}", '}}, "version": 2}', "needs a newer"),
        ("}}}", '}}, "module": "os"}', "name that with --target"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, old, new, message):
    (path := tmp_path / "calls.jsonl").write_text(f"{LINE}\n\n{LINE.replace(old, new)}\n")
    with pytest.raises(UsageProblem, match=f"calls.jsonl, line 3: .*{message}"):
        read(path)


def test_the_edges_of_a_bucket_are_its_last_sizes():
    tensor = {"shape": [1024], "dtype": "int8"}
    entry = Entry.from_json({"op": "relu", "args": {"input": tensor}})
    found = edges.bucket_edges(
        entry, Catalog(None).find(entry), lambda x: key_of(x) == key_of(entry)
    )
    assert [each.args["input"].shape[0] for each in found] == [725, 736, 1440, 1448]


def test_the_sides_of_a_square_are_also_varied_alone():
    tensor = {"shape": [64, 64], "dtype": "int8"}
    entry = Entry.from_json({"op": "add", "args": {"input": tensor, "other": tensor}})
    add = Catalog(None).find(entry)
    within = list(edges.bucket_edges(entry, add, lambda other: other.args["input"].shape[1] < 91))
    for found, wanted in ((within, (64, 90)), (edges.beyond_bucket(entry, add), (3, 2049))):
        assert (wanted, wanted) in [tuple(x.shape for x in each.args.values()) for each in found]


def test_resizing_keeps_the_kind_of_layout():
    def resized(tensor):
        entry = Entry("relu", {"input": decode(encode(tensor))})
        return entries.resized(entry, {8: 10}).args["input"].strides

    assert resized(torch.ones(8, 4).T) == torch.ones(10, 4).T.stride()
    assert resized(torch.ones(4, 16)[:, ::2]) == torch.ones(4, 20)[:, ::2].stride()
    assert resized(torch.ones(4, 11)[:, :8]) == torch.ones(4, 13)[:, :10].stride()
    assert resized(torch.ones(8).expand(4, 8)) == (0, 1)


@pytest.mark.parametrize("value", [{"device": "any"}, {"float": "nan"}], ids=str)
def test_an_entry_equals_the_copy_that_a_worker_receives(value):
    # Or the worker would build its tensors and run its reference again for each candidate.
    entry = Entry("full", {"value": decode(value)})
    assert pickle.loads(pickle.dumps(entry)) == entry
    assert entry != Entry("full", {"value": 1})
