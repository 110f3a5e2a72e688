"""Integers in a user's formula, against Python's own."""

import itertools
import math

import pytest
import torch

import conformance
import tuned_kernels as kernels
from conformance.specs.elementwise.formulas import formula_spec
from tuned_kernels.runtime.faults import synchronous

INTEGERS = (1 - 2**63, -(2**53) - 1, -7, -1, 1, 2, 3, 2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1)
PYTHON = {"maximum": max, "minimum": min, "floor": math.floor, "inf": math.inf}


def weighted(*tests):
    """Many tests in one kernel, each as a bit of the result."""
    return " + ".join(f"({test}) * {2**bit}" for bit, test in enumerate(tests))


@pytest.mark.parametrize(
    "text",
    [
        weighted(
            *(f"a {operator} b" for operator in ("==", "!=", "<", "<=", ">", ">=")),
            *("a == 16777217", "a == 2 ** 53 + 1", "a > 16777216.5", "a == 9007199254740992.0"),
            *("a + 1 > a", "-a > 0", "maximum(a, b) == a", "(a if a < b else b) == b"),
            *("(a if a > 0 else -inf) == b", "a * b > 36893488147419103232", "abs(a - b) == 1"),
            "floor(a / 2) == 8388608",
        ),
        "a - b",
        "a % b + a * b % 1000003 + (a * b + 1) % 2 + (-1) ** abs(a)",
        "a * b * a * 2 ** -(b % 70 + 64)",
    ],
    ids=lambda text: text[:20],
)
def test_integers_are_exact(text, device):
    pairs = list(itertools.product(INTEGERS, repeat=2))
    a, b = torch.tensor(pairs, device=device).T
    expected = torch.tensor([float(eval(text, {"a": a, "b": b, **PYTHON})) for a, b in pairs])
    function = kernels.pointwise(text, operands=["a", "b"])
    torch.testing.assert_close(function(a, b).cpu(), expected, rtol=2**-23, atol=0)


def test_integers_beside_numbers_floats_and_unsigned_integers(device):
    equal, a = kernels.pointwise("a == b"), torch.tensor([2**24 + 1, 2**24, -1], device=device)
    assert equal(a, 2**24 + 1).tolist() == equal(a, 2.0**24 + 1).tolist() == [True, False, False]
    assert equal(a, a.float()).tolist() == [False, True, True]
    assert not equal(a, 2**64 - 1).any()
    assert equal(a.view(torch.uint64), 2**64 - 1).tolist() == [False, False, True]
    assert equal(torch.tensor([0.1], device=device), 0.1).all()


def test_the_gradient_takes_the_branch_that_the_integers_chose(device):
    x = torch.ones(2, device=device, requires_grad=True)
    i = torch.tensor([2**24, 2**24 + 1], device=device)
    kernels.pointwise("x * (i - j + 1) if i != j else 5 * x")(x=x, i=i, j=2**24).sum().backward()
    assert x.grad.tolist() == [5, 2]


def test_an_integer_modulo_zero_is_an_error_only_where_it_is_used(device):
    a, b = torch.tensor([[7, 7], [4, 0]], device=device)
    with pytest.raises(ZeroDivisionError, match="b is 0"):
        kernels.pointwise("a % b")(a, 0)
    with pytest.raises(ZeroDivisionError, match="b holds a 0"), synchronous():
        kernels.pointwise("a % b")(a, b)
    guarded = kernels.pointwise("(a % b if b else -1) + (b == 0 or a % b == 1)")
    assert guarded(a, b).tolist() == [3, 0]


def test_the_checker_holds_a_formula_to_exact_integers():
    function = kernels.pointwise("a % b + (a == b)")
    case = {"integers": "int64"}
    assert conformance.check(function, case=case).checked
    a, b = torch.tensor([[2**24 + 1], [2**24]])
    spec = formula_spec(function.like)
    verify = spec.judge(conformance.bounds.Inputs(spec.reference, (a, b - 1), {}))
    verify([torch.tensor([2.0])])
    with pytest.raises(conformance.comparison.Wrong):
        verify([a.float() % (b - 1).float()])
