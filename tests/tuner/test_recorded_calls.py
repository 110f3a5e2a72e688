"""The tuner can check whatever call a program records, though no spec would draw it."""

import pytest
import torch
import torch.nn.functional as F

from conformance.comparison import Wrong
from conformance.draw import Pairwise
from conformance.engine.forcing import ForcedFunction
from conformance.engine.trial import Trial
from conformance.subjects import make_subject
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry
from tuner.usual_calls.writing import entry, half, indices, single
from tuner.workloads import entries

CPU = torch.device("cpu")


def trial_of(call):
    subject = make_subject(OPERATIONS[call.op])
    arguments, out = entries.to_arguments(Entry.from_json(call.to_json()), subject)
    return Trial(subject.spec, arguments, CPU, seed=0, strict=True, out=out)


def forms_of(name):
    """A small call for each way in which the spec gives the op's arguments."""
    subject, pick, seen = make_subject(OPERATIONS[name]), Pairwise(name), set()
    for seed in range(12):
        drawn = subject.draw({"seed": seed, "layout": "contiguous"}, pick).arguments
        form = tuple(map(type, drawn.args)), tuple(drawn.kwargs)
        if form not in seen and all(0 < each.numel < 5000 for each in drawn.recipes):
            seen.add(form)
            trial = Trial(subject.spec, drawn, CPU, seed=seed, strict=True)
            yield entry_for(name, subject.function, trial.args, trial.kwargs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_spec_takes_its_arguments_by_name_as_a_workload_gives_them():
    checked = 0
    for name in OPERATIONS:
        for call in forms_of(name):
            trial_of(call).expect()
            checked += 1
    assert checked > len(OPERATIONS)


X, HALVES = single(8, 48), half(8, 48)


@pytest.mark.parametrize(
    "call",
    [
        *(entry(name, X, 0.1) for name in ("add", "rsub", "mul", "div", "pow", "silu_mul")),
        *(entry(name, HALVES, 0.1) for name in ("add", "mul", "remainder", "clamp")),
        entry("softplus", X, 9.3),
        entry("scatter", X, 1, indices(8, 3), value=0.1),
        entry("copy_", X, HALVES, non_blocking=True),
    ],
    ids=entries.summary,
)
def test_our_kernel_passes_with_an_argument_that_programs_use(call):
    trial_of(call).run(ForcedFunction(OPERATIONS[call.op]), poison=None)


@pytest.mark.parametrize(
    ("name", "number", "function"),
    [("mul", 0.1, torch.mul), ("clamp", 0.1, torch.clamp), ("softplus", 9.3, F.softplus)],
)
def test_pytorch_passes_there_too_and_a_number_that_lost_bits_does_not(name, number, function):
    def narrowed(x, *args, **kwargs):
        return function(x, torch.tensor(number).half().item())

    trial = trial_of(entry(name, X, number))
    trial.run(function, poison=None)
    with pytest.raises(Wrong):
        trial.run(narrowed, poison=None)
