"""Wrong results that a bound could overlook, as one does that grows with the result under test."""

import math

import pytest
import torch

import tuned_kernels as kernels
from conformance.bounds import Inputs, exact
from conformance.comparison import Wrong
from conformance.judge.tolerance import forgiving_rounding
from conformance.spec import own_spec

pytestmark = pytest.mark.filterwarnings("ignore:overflow", "ignore:Sparse")

A = torch.tensor([[4.0, 1, 0], [1, 4, 1], [0, 1, 4]], dtype=torch.float64)
SPARSE, B = A.to_sparse(), torch.ones(3, dtype=torch.float64)


def judged(name, *args):
    """The spec's verifier for one call, and outputs that it accepts."""
    spec = own_spec(name)
    inputs = Inputs(spec.reference, args, {})
    verify, outputs = spec.judge(inputs), [each.clone() for each in inputs.native]
    verify(outputs)
    return verify, outputs


@pytest.mark.parametrize("value", [math.inf, 1e286])
@pytest.mark.parametrize(
    ("name", "args", "output"),
    [
        ("sparse.spsolve", (SPARSE, B), 0),
        ("sparse.lstsq", (SPARSE, B), 0),
        ("sparse.splu", (SPARSE,), 0),
        ("sparse.qr", (SPARSE,), 0),
        ("sparse.cg", (SPARSE, B), 0),
        ("sparse.gmres", (SPARSE, B), 0),
        ("sparse.ilu0", (SPARSE,), -1),
        ("sparse.ic0", (SPARSE,), -1),
        ("linalg.solve", (A, B), 0),
        ("linalg.sqrtm", (A,), 0),
        ("linalg.logm", (A,), 0),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_one_vast_element_is_wrong(name, args, output, value):
    verify, outputs = judged(name, *args)
    outputs[output].view(-1)[0] = value
    with pytest.raises(Wrong):
        verify(outputs)


@pytest.mark.parametrize(("name", "corner"), [("linalg.sqrtm", 1e18), ("linalg.logm", 600.0)])
def test_a_large_nilpotent_matrix_is_no_root_and_no_logarithm(name, corner):
    verify, (result,) = judged(name, A)
    result.zero_()[0, -1] = corner
    with pytest.raises(Wrong):
        verify([result])


def test_the_judge_forgives_no_wrong_imaginary_part():
    x = torch.tensor([1 + 2j])
    verify = forgiving_rounding(exact, [x])(Inputs(torch.neg, (x,), {}))
    verify([-x])
    with pytest.raises(Wrong):
        verify([-x.conj()])


def test_a_complex_sum_may_be_right_where_its_references_product_overflows():
    top = torch.full((1,), (1 + 1j) * torch.finfo(torch.float64).max, dtype=torch.complex128)
    spec = own_spec("add")
    assert torch.equal(kernels.add(-top, top, alpha=2), top)
    spec.judge(Inputs(spec.reference, (-top, top), {"alpha": 2}))([top])


def test_a_logit_far_below_the_rest_keeps_the_bound_of_its_mass():
    """Its probability is 0, so its gradient is its rounded mass: 4 epsilons, and 2 ulp."""
    logits = torch.tensor([[0, -1e308]], dtype=torch.float64)
    call = torch.ones(()).double(), logits, torch.tensor([[0.25, 0.75]]).double()
    spec, ulp = own_spec("cross_entropy_backward"), torch.tensor([0, 2**-53]).double()
    verify, right = spec.judge(Inputs(spec.reference, call, {})), spec.reference(*call)
    verify([right + 4 * ulp])
    with pytest.raises(Wrong):
        verify([right + 10 * ulp])
