"""An outside judge: PyTorch's own samples and error inputs, for each op of ours that has some."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db

import tuned_kernels as kernels
from conformance.bounds import Inputs, as_outputs
from conformance.spec import family_of, find_spec
from tuned_kernels.runtime.registry import OPERATIONS

pytestmark = pytest.mark.slow

# Where we differ on purpose, and why. `docs/reference/operations.md` gives the same list to users.
ENTRIES_LEFT_OUT = {"nn.functional.silu.complex": "activations take real numbers"}
ENTRIES_LEFT_OUT["nn.functional.batch_norm.without_cudnn"] = "it repeats the plain entry's samples"
ENTRIES_LEFT_OUT |= {
    f"nn.functional.linear_cross_entropy{form}": "its arguments are those of `linear` and the loss"
    for form in ("", ".chunked", ".chunked_none")
}
ARGUMENTS_REFUSED = {
    ("embedding", "max_norm"): "it would rewrite weight",
}
ARGUMENTS_DROPPED = {
    (name, "requires_grad"): "creation ops take only dtype, device and out"
    for name in ("eye", "randn", "randint")
}
TWO_NUMBERS_TAKEN = dict.fromkeys(("pow", "remainder"), "all arithmetic does, as torch.add does")
JUDGED_IN_DOUBLE = {"cov": "PyTorch's degrees of freedom cancel in float32, and ours are doubles"}
JUDGED_BY_BOUND = dict.fromkeys(("conv1d", "conv2d"), "sums cancel, and on a GPU are in TF32")
JUDGED_BY_BOUND |= dict.fromkeys(("linalg.eigh", "linalg.svd"), "a vector may have either sign")
JUDGED_BY_BOUND |= dict.fromkeys(("linalg.eig", "linalg.eigvals"), "values come in any order")
JUDGED_BY_BOUND |= dict.fromkeys(
    ("randn", "randint", "bernoulli", "multinomial", "dropout"), "our numbers are not PyTorch's"
)
FLOATS_ONLY_ON_CUDA = {
    "linspace": "PyTorch truncates a float32 there, and on the CPU a double that is near enough"
}
INDICES_OF_TIES_OPEN = dict.fromkeys(("topk", "median", "mode"), "PyTorch does not say which")
RANK_UNLIMITED = dict.fromkeys(("median", "amax", "amin"), "dimensions are merged first")
LENGTH_UNLIMITED = {"multinomial": "a row may have more than 2^24 categories"}

ENTRIES = {
    info.full_name: (name, info)
    for info in op_db
    if (name := info.name.removeprefix("nn.functional.")) in OPERATIONS
    and info.full_name not in ENTRIES_LEFT_OUT
}
# Each is a new kernel to compile, and the suite already crosses every dtype with every layout.
DTYPES = (torch.float32, torch.int64)


def call(function, sample):
    return function(sample.input, *sample.args, **sample.kwargs)


def is_refused(name, sample):
    return any((name, argument) in ARGUMENTS_REFUSED for argument in sample.kwargs)


class Routed(TorchFunctionMode):
    """Sends torch's function of one name to ours."""

    def __init__(self, name):
        super().__init__()
        self.name, self.calls = name, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == self.name.replace(".", "_"):
            func, self.calls = OPERATIONS[self.name], self.calls + 1
        return func(*args, **kwargs or {})


def call_ours(name, info, sample):
    """Some entries wrap their op in a function that rearranges the sample's arguments."""
    for argument in [each for each in sample.kwargs if (name, each) in ARGUMENTS_DROPPED]:
        assert not sample.kwargs.pop(argument)
    if info.op.__name__ != "<lambda>":
        return call(OPERATIONS[name], sample)
    with Routed(name) as routed:
        result = call(info.op, sample)
    assert routed.calls == 1
    return result


def by_family(entries):
    return [pytest.param(e, marks=pytest.mark.family(family_of(ENTRIES[e][0]))) for e in entries]


@pytest.mark.parametrize("entry", by_family(ENTRIES))
def test_samples(entry, device):
    name, info = ENTRIES[entry]
    dtypes = set(find_spec(name).dtypes) & set(info.supported_dtypes(device.type))
    chosen = [dtype for dtype in DTYPES if dtype in dtypes] or sorted(dtypes, key=str)[:1]
    torch.manual_seed(0)
    count = 0
    for dtype in (
        chosen if device.type == "cuda" and name not in FLOATS_ONLY_ON_CUDA else chosen[:1]
    ):
        for plain in info.sample_inputs(device.type, dtype):
            if is_refused(name, plain):
                with pytest.raises(NotImplementedError):
                    call_ours(name, info, plain)
                continue
            for sample in (plain, plain.noncontiguous()):
                judge = find_spec(name).reference if name in JUDGED_IN_DOUBLE else info.op
                expected = call(judge, sample)
                got = call_ours(name, info, sample)
                if name in INDICES_OF_TIES_OPEN and isinstance(expected, tuple):
                    got, expected = got.values, expected.values
                if name in JUDGED_BY_BOUND:
                    inputs = Inputs(info.op, (sample.input, *sample.args), sample.kwargs)
                    for ours, theirs in zip(as_outputs(got), as_outputs(expected), strict=True):
                        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                    find_spec(name).judge(inputs)(as_outputs(got))
                    count += 1
                    continue
                torch.testing.assert_close(
                    got, expected, equal_nan=True, msg=lambda m, s=sample: f"{m}\n{s.summary()}"
                )
                count += 1
    assert count


@pytest.mark.parametrize(
    "entry", by_family(e for e, (_, info) in ENTRIES.items() if info.error_inputs_func)
)
@pytest.mark.usefixtures("synchronous")
def test_error_inputs(entry, device):
    name, info = ENTRIES[entry]
    for error in info.error_inputs(device.type):
        sample, message = error.sample_input, error.error_regex
        if name in RANK_UNLIMITED and sample.input.ndim > 25:
            continue
        if name in LENGTH_UNLIMITED and sample.input.numel() > 2**24:
            continue
        if name in TWO_NUMBERS_TAKEN and not any(
            map(torch.is_tensor, (sample.input, *sample.args))
        ):
            continue
        with pytest.raises(error.error_type, match=rf"^{name}(imum)?(: |\(\))"):  # noqa: PT012
            call_ours(name, info, sample)
            kernels.synchronize()
            pytest.fail(f"no error, where PyTorch says {message!r}: {sample.summary()}")


def test_the_core_ops_are_judged():
    assert {"add", "where", "index_select", "nn.functional.relu"} <= ENTRIES.keys()
