"""`conformance.check` as a user meets it: its claims, its errors and its failures."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from zoo.layouts import one_block_of_1024_for_a_row, row_stride_taken_as_width

import conformance
import tuned_kernels as kernels
from conformance.engine.trial import BadSpec
from tuned_kernels.tuning.registry import USERS_SPECS

F32 = {"dtypes": [torch.float32], "device": "cpu"}


def by_rows(x, dim):
    return x.ndim == 2 and dim == -1


def failure_of(function, **claims):
    with pytest.raises(conformance.Failure) as caught:
        conformance.check(function, **{"device": "cpu", **claims})
    return caught.value


def test_a_failure_explains_itself():
    failure = failure_of(one_block_of_1024_for_a_row, like="softmax", only=by_rows)
    assert isinstance(failure, AssertionError)
    for fact in (
        "of 1,025 elements",
        "%) of the result are wrong",
        "first, at [0, ",
        "expected 0.",
        "bound ",
        "float32, shape [1, 1025], strides [1025, 1]",
        "passes at width 1024, fails at 1025",
    ):
        assert fact in str(failure)


def silu(x):
    return x.relu()


def clamp(input, min=None, max=None):
    return torch.clamp(input, *(0 if x is not None and x is torch.nan else x for x in (min, max)))


@pytest.mark.parametrize(
    ("function", "claims"),
    [
        (silu, {"reference": torch.nn.functional.silu, "shapes": "n"}),
        (silu, {"like": "silu", "bound": conformance.ulps(4)}),
        (clamp, {"like": "clamp", "dtypes": [torch.float32]}),
    ],
    ids=["named as its reference", "with a bound", "with NaN in its case"],
)
def test_awkward_failures_can_be_pasted_too(function, claims):
    lines = str(failure_of(function, **claims)).partition("To reproduce it:")[2]
    with pytest.raises(conformance.Failure):
        exec(lines, {})


@pytest.mark.parametrize(
    ("case", "message"),
    [({"widht": 3}, "Did you mean width"), ({"dtype": "floaty"}, "'dtype' cannot be 'floaty'")],
)
def test_a_slip_in_a_case_is_an_error(case, message):
    with pytest.raises(ValueError, match=message):
        conformance.check(torch.relu, like="relu", device="cpu", case=case)


@pytest.mark.parametrize("seed", range(5))
def test_the_case_holds_the_values_that_fail(seed):
    def wrong_above_one(x):
        return x.relu().clamp(max=1)

    failure = failure_of(wrong_above_one, like="relu", seed=seed)
    (x,), _ = conformance.arguments(torch.relu, failure.case, like="relu", device="cpu")
    assert (x > 1).any()


def test_a_stale_result_is_called_that():
    results = {}

    def cached(x):
        return results.setdefault(id(x), (x, x.relu()))[1].clone()

    assert "it returned its last result" in str(failure_of(cached, like="relu"))


@pytest.mark.slow
def test_a_kernel_for_one_models_width_gets_many_cases():
    report = conformance.check(
        torch.relu,
        like="relu",
        dtypes=[torch.float32],
        device="cpu",
        only=lambda x: x.ndim == 2 and x.shape[1] == 3072,
    )
    assert report.checked >= 250


def test_the_lines_to_paste_reproduce_the_failure():
    failure = failure_of(row_stride_taken_as_width, like="softmax", only=by_rows)
    lines = str(failure).partition("To reproduce it:")[2]
    assert len(lines.strip().splitlines()) <= 5
    with pytest.raises(conformance.Failure) as again:
        exec(lines, {})
    assert str(again.value).splitlines()[:2] == str(failure).splitlines()[:2]

    (x, dim), _ = conformance.arguments(torch.softmax, failure.case, like="softmax", device="cpu")
    assert not torch.allclose(row_stride_taken_as_width(x, dim), torch.softmax(x, dim))


@pytest.mark.slow
def test_the_same_seed_gives_the_same_cases():
    def inputs_at(seed):
        seen = []

        def relu(x):
            seen.append((x.shape, x.stride(), x.nan_to_num(0, 0, 0).double().sum().item()))
            return torch.relu(x)

        conformance.check(relu, like="relu", seed=seed, **F32)
        return seen

    first = inputs_at(1)
    assert first == inputs_at(1)
    assert first != inputs_at(2)


def is_what_a_narrow_kernel_takes(x, dim):
    is_aligned = x.is_contiguous() and x.data_ptr() % 16 == 0 and not x.is_neg()
    return x.dtype is torch.bfloat16 and by_rows(x, dim) and is_aligned and x.shape[1] % 128 == 0


@pytest.mark.parametrize("how", ["only", "NotImplementedError"])
@pytest.mark.slow
def test_a_narrow_kernel_still_gets_many_cases(how):
    shapes = set()

    def narrow(x, dim):
        if not is_what_a_narrow_kernel_takes(x, dim):
            assert how != "only"
            raise NotImplementedError("aligned bfloat16 rows only")
        shapes.add(x.shape)
        return torch.softmax(x, dim)

    only = is_what_a_narrow_kernel_takes if how == "only" else None
    report = conformance.check(narrow, like="softmax", only=only, device="cpu")
    assert report.checked >= 200
    assert len(shapes) >= 25
    assert report.declined.total() > 100
    assert f"by {how}" in str(report)


def test_a_kernel_declines_the_arguments_it_has_no_parameter_for():
    report = conformance.check(lambda x, dim: x.sum(dim), like="sum", **F32)
    assert any("keepdim" in reason for reason in report.declined)


def declines_everything(x):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("function", "only"),
    [(torch.relu, lambda x: False), (declines_everything, None), (lambda x, y, z: x, None)],
)
def test_a_run_that_checked_nothing_fails(function, only):
    failure = failure_of(function, like="relu", only=only, **F32)
    assert "was not checked" in str(failure)
    assert failure.report.declined


def test_an_error_is_traced_to_a_package_whose_name_begins_as_torchs_does():
    file, names = f"{Path(torch.__file__).parent}_kernels/relu.py", {}
    exec(compile("def relu(x): raise KeyError", file, "exec"), names)
    assert f"at {file}:1" in str(failure_of(names["relu"], like="relu", case={}))


def test_invalid_calls_are_opt_in():
    def wrapping(x, dim, index):
        return x.index_select(dim, index % max(x.shape[dim] if x.ndim else 1, 1))

    conformance.check(wrapping, like="index_select", **F32)
    assert "accepted an invalid" in str(
        failure_of(wrapping, like="index_select", invalid=True, **F32)
    )


@pytest.mark.parametrize(
    ("claims", "error", "message"),
    [
        ({"like": "sofmax"}, ValueError, "Did you mean softmax"),
        ({"like": "rmsnorm"}, ValueError, "Did you mean rms_norm"),
        ({}, TypeError, "say what fn computes"),
        ({"like": "relu", "reference": abs}, TypeError, "not both"),
        ({"reference": abs}, TypeError, "shapes="),
        ({"reference": abs, "shapes": ("m n%2",)}, ValueError, "shapes: 'n%2'"),
        ({"like": "softmax", "dtypes": [torch.int8]}, ValueError, "dtypes: .*int8"),
        ({"like": "softmax", "dtypes": ["flaot16"]}, ValueError, "Did you mean float16"),
        ({"like": "softmax", "dtypes": []}, ValueError, "dtypes is empty"),
        ({"like": "relu", "device": "tpu"}, ValueError, "device must be"),
        ({"like": "relu", "depth": "deep"}, ValueError, "depth must be"),
        ({"like": "relu", "only": True}, TypeError, "only must be callable"),
    ],
)
def test_wrong_usage_names_the_argument(claims, error, message):
    with pytest.raises(error, match=message):
        conformance.check(lambda x: x, **claims)


def test_a_reference_that_fails_is_blamed():
    with pytest.raises(BadSpec, match=r"the reference.* raised ZeroDivisionError"):
        conformance.check(torch.neg, reference=lambda x: 1 / 0, shapes="n", **F32)


def test_a_bound_can_be_given():
    def rough(x):
        return F.silu(x) * (1 + 2**-18)

    claims = {"reference": F.silu, "shapes": "n", "only": lambda x: x.abs().max() < 50, **F32}
    conformance.check(rough, bound=conformance.ulps(100), **claims)
    assert "(4 ulp)" in str(failure_of(rough, bound=conformance.ulps(4), **claims))


def test_a_project_can_add_a_spec(request):
    def cases(draw):
        shape = conformance.shapes.shape(draw)
        return conformance.call(
            draw.tensor("input", shape, lead=True), draw.choice("power", (2, 3))
        )

    spec = conformance.Spec(
        "test_power", reference=torch.pow, cases=cases, judge=conformance.ulps(2)
    )
    conformance.register(spec)
    request.addfinalizer(lambda: USERS_SPECS.pop(spec.name))
    conformance.check(lambda x, power: x**power, like="test_power", **F32)
    failure = failure_of(lambda x, power: x * x, like="test_power", **F32)
    assert "passes when power is 2, fails when it is 3" in str(failure)


def test_allocations_inside_a_custom_op_are_poisoned():
    @torch.library.custom_op("tests::relu_of_positives", mutates_args=())
    def relu(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(x.shape, dtype=x.dtype)
        out[x > 0] = x[x > 0]
        return out

    assert "never written" in str(failure_of(lambda x: relu(x), like="relu", **F32))


def test_one_of_our_ops_needs_no_like():
    report = conformance.check(kernels.relu, dtypes=[torch.int8], device="cpu")
    assert "the emulator" in str(report)
    assert ("relu", "packed") in report.variants


def test_an_op_of_ours_that_hands_its_work_to_torch_fails(monkeypatch):
    from tuned_kernels.runtime.registry import OPERATIONS

    monkeypatch.setitem(OPERATIONS, "relu", lambda input: torch.relu(input))
    assert "torch did some of the work: aten.relu" in str(failure_of(OPERATIONS["relu"], **F32))


@pytest.mark.gpu
def test_strides_offsets_and_aliasing_survive_on_a_gpu():
    for layout in ("transposed", "sliced", "expanded", "lazy"):
        case = {"layout": layout, "out": "an input" if layout == "sliced" else None}
        (cpu,), _ = conformance.arguments(kernels.relu, case, device="cpu")
        (gpu,), kwargs = conformance.arguments(kernels.relu, case, device="cuda")
        assert (gpu.stride(), gpu.storage_offset()) == (cpu.stride(), cpu.storage_offset())
        assert gpu.is_neg() == cpu.is_neg()
        assert torch.equal(gpu.cpu(), cpu)
        assert layout != "sliced" or kwargs["out"] is gpu


@pytest.mark.gpu
def test_a_launch_on_the_wrong_stream_is_caught():
    def relu(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return torch.relu(x)

    failure = failure_of(relu, like="relu", dtypes=[torch.float32], device="cuda")
    assert "fails when it is side" in str(failure)
