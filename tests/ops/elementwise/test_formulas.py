"""`kernels.pointwise`: making an op, refusing a bad formula, and checking and tuning the op."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pytest
import torch

import conformance
import tuned_kernels as kernels
from conformance.specs.elementwise.formulas import formula_spec
from tuned_kernels.elementwise import expression
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.workload import Entry
from tuner.workloads.catalog import Catalog

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _seeded() -> None:
    torch.manual_seed(0)


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE)


def test_operands_broadcast_and_go_by_place_or_name() -> None:
    gate = kernels.pointwise("x * sigmoid(b) + a", "gate")
    x, b = randn(32, 48).T, randn(32)
    torch.testing.assert_close(gate(x, b, a=2), x * b.sigmoid() + 2)
    assert gate(x, b, 2).stride() == x.stride()
    with pytest.raises(TypeError, match=r"^gate: .* It takes x, b, a"):
        gate(x, b)


def test_operands_can_be_reordered() -> None:
    x = randn(5)
    torch.testing.assert_close(kernels.pointwise("b - a", operands=["a", "b"])(x, 1), 1 - x)


def test_operators_mean_what_they_do_in_python() -> None:
    text = "(-x % 3 + 2 ** x / 4 + x ** 2) * (x > 0) if -1 < x <= 1 or not x != 2 else -pi"
    numbers = [-2.0, -1.0, -0.5, 0.5, 1.0, 1.5, 2.0]
    expected = torch.tensor([eval(text, {"x": x, "pi": torch.pi}) for x in numbers])
    got = kernels.pointwise(text)(torch.tensor(numbers, device=DEVICE))
    torch.testing.assert_close(got.cpu(), expected)


def test_positions_beside_halves_are_not_rounded() -> None:
    causal = kernels.pointwise("a if i <= j else -inf")
    a, i = torch.ones(3, dtype=torch.bfloat16), torch.tensor([256, 257, 258])
    assert causal(a=a, i=i, j=i[:1]).tolist() == [1, -torch.inf, -torch.inf]


def test_an_op_can_be_pickled(python: Any) -> None:
    script = "import pickle, tuned_kernels as k; f = k.pointwise('a + 1', 'f')\n"
    python("-c", script + "assert pickle.loads(pickle.dumps(f)) is f")


def test_every_function_can_be_called() -> None:
    calls = []
    for name, op in expression.callable_ops().items():
        roles = [op.roles[each].name for each in expression.parameters(op)]
        arguments = ["x + 1" if name == "acosh" else "x"] * sum(r != "COEFFICIENT" for r in roles)
        calls.append(f"{name}({', '.join(arguments)})")
    function: Any = kernels.pointwise(" + ".join(calls))
    x = torch.linspace(0.1, 0.9, 9, device=DEVICE)
    torch.testing.assert_close(function(x), formula_spec(function.like).reference(x))


def test_none_of_the_text_reaches_the_compiler() -> None:
    function, x = kernels.pointwise("template + größe  # */ oops", "mine_by_name"), randn(3)
    call = capture(function, x, x)
    (kernel,) = call.plan(call.choose()).kernels
    for word in ("template +", "größe", "oops", "mine_by_name"):
        assert word not in kernel.preamble + kernel.expression
    torch.testing.assert_close(function(x, x), 2 * x)


@pytest.mark.parametrize(
    ("formula", "complaint"),
    [
        ("a +", "not an expression"),
        ("a; b", "not an expression"),
        ("1 + 2", "no operand"),
        ("a.T", "`a.T` is not"),
        ("a[0]", "is not a name"),
        ("a + 'b'", "is not a name"),
        ("a * 1j", "real number"),
        ("a @ b", "uses an operator"),
        ("sigmod(a)", "Choose from sigmoid"),
        ("exp(a, b)", r"does not match exp\(input\)"),
        ("gelu(a, approximate=b)", "without keywords"),
        ("elu(a, b)", "written number for alpha"),
        ("a + out", "out="),
        ("-" * 501 + "a", "nested too deep. The limit is 500 operations"),
        ("-" * 9999 + "a", "nested too deep"),
        ("+".join("a" * 5000), "nested too deep"),
        ("(" * 151 + "a" + ")" * 151, "nested too deep.* 150 brackets"),
        ("a" + " " * 10_000, "10,001 characters, and the limit is 10,000"),
        ("[" + "-" * 2000 + "a]", "is not a name"),
        ("a + \ud800", "not an expression: .*surrogates"),
        (" + ".join(f"x{n}" for n in range(17)), "17 operands"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_bad_formula_is_refused(formula: str, complaint: str) -> None:
    with pytest.raises(ValueError, match=f"^pointwise: .*{complaint}"):
        kernels.pointwise(formula)


def test_a_name_must_be_an_identifier_that_is_not_ours() -> None:
    for name in ("add", "index_select", "two words", "scale/1"):
        with pytest.raises(ValueError, match="name"):
            kernels.pointwise("a", name)


def test_the_checker_passes_the_formula_and_fails_a_near_miss() -> None:
    function: Any = kernels.pointwise("a * sigmoid(b) + c")
    spec = formula_spec(function.like)
    assert conformance.check(function, case={"values": "special", "layout": "transposed"}).checked
    with pytest.raises(conformance.Failure, match="are wrong"):
        conformance.check(lambda a, b, c: a * (1.0001 * b).sigmoid() + c, like=spec, case={})


def test_the_tuner_finds_a_recorded_call_in_its_target(tmp_path: Path) -> None:
    module, calls = tmp_path / "gated_formula.py", tmp_path / "calls.jsonl"
    module.write_text(
        "from tuned_kernels import pointwise\ngate = pointwise('a * tanh(b)', 'gate')"
    )
    catalog, x = Catalog(str(module)), randn(8)
    with kernels.record(calls):
        OPERATIONS["gate"](x, x)
    recorded = json.loads(calls.read_text())
    subject = catalog.find(Entry(recorded["op"], {}))
    torch.testing.assert_close(subject.spec.reference(x, x), x * x.tanh())
    assert subject.function is OPERATIONS["gate"]
