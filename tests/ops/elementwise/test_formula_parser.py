"""Properties of the parser of formulas, and the work that a large formula takes."""

import ast
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import conformance
import tuned_kernels as kernels
from conformance.bounds import Inputs
from conformance.oracles import formula_bounds
from conformance.specs.elementwise.formulas import formula_spec
from tuned_kernels.elementwise import expression
from tuned_kernels.elementwise.backward import pointwise_backward
from tuned_kernels.runtime.planning.introspection import capture

seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)

TEMPLATES = (
    *("({} + {})", "({} - {})", "({} * {})", "{} - {} * {}", "-{}", "+{}", "({}) ** 2", "abs({})"),
    *("({} < {} <= {})", "({} == {})", "({} if {} else {})", "(not {})", "maximum({}, {})"),
)
MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq")},
    "square": lambda x: x * x,
    "maximum": max,
    "where": lambda test, x, y: x if test else y,
    "logical_and": lambda x, y: bool(x and y),
    "logical_not": operator.not_,
}
TOKENS = (
    *"ab()[]{},.:=+-*/%<>#'\"\\\n\0 ",
    *("**", " if ", " else ", " and ", "not ", "lambda", "exp(", "elu(", "1", "1e999", "0x", "1j"),
)

formulas = st.recursive(
    st.sampled_from(("a", "b", "größe", "0", "1", "7", "True", str(2**70))),
    lambda parts: st.builds(str.format, st.sampled_from(TEMPLATES), parts, parts, parts),
    max_leaves=20,
).map("{} + a".format)


@seeded
@given(formulas, st.integers(), st.integers(-2, 2), st.integers(-2, 2))
def test_the_nodes_mean_what_python_makes_of_the_text(text, a, b, size):
    named = {"a": a, "b": b, "größe": size}
    value = expression.evaluate(
        expression.parse(text)[0],
        lambda leaf: named.get(leaf, leaf),
        lambda step, arguments: MEANINGS[step.function](*arguments),
    )
    assert value == eval(text, {**named, "maximum": max})


@seeded
@given(formulas)
def test_nodes_are_few_distinct_used_and_in_order(text):
    nodes, operands = expression.parse(text)
    used = [(each, n) for n, node in enumerate(nodes) for each in expression.arguments_of(node)]
    assert len(set(map(repr, nodes))) == len(nodes) <= len(text)
    assert all(argument < place for argument, place in used)
    assert {argument for argument, _ in used} == set(range(len(nodes) - 1))
    assert set(operands) == {node for node in nodes if isinstance(node, str)}
    assert expression.parse(ast.unparse(ast.parse(text))) == (nodes, operands)


@seeded
@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@given(
    st.text() | st.lists(st.sampled_from(TOKENS)).map("".join),
    st.sampled_from((1, 1, 1, 150, 3000)),
    st.sampled_from(("", "a")),
)
def test_any_text_is_parsed_or_briefly_refused(text, repeats, ending):
    try:
        nodes, _ = expression.parse(text * repeats + ending)
    except ValueError as error:
        outcome = str(error).startswith("pointwise: ") and len(str(error)) < 2000
    else:
        outcome = len(nodes) <= len(text) * repeats + 1
    assert outcome


def horner(degree):
    return "1 + x * (" * (degree - 1) + "1 + x" + ")" * (degree - 1)


def comparisons(depth):
    return "0 < (" * depth + "x" + ") < 1" * depth


def test_the_stated_limits_can_be_reached():
    for text in ("-" * 500 + "x", "+".join("x" * 501), "x if x else " * 500 + "x", horner(151)):
        assert len(expression.parse(text.ljust(expression.MAX_LENGTH))[0]) > 300
    assert expression.parse("x < x * exp(" * 150 + "x ** " * 50 + "x" + ")" * 150)
    assert kernels.pointwise(comparisons(150)).like.is_predicate


@pytest.mark.parametrize("shape", [horner, lambda depth: f"x * x * ({comparisons(depth)})"])
def test_the_work_grows_in_line_with_the_formula(shape, monkeypatch):
    def work(size):
        function, x, steps = kernels.pointwise(shape(size), "large"), torch.rand(3), []
        calls = capture(function, x), capture(pointwise_backward, "large", (0,), x, (x,))
        with monkeypatch.context() as patch:
            patch.setattr(formula_bounds, "_run", lambda step, *each: steps.append(step) or each[0])
            spec = formula_spec(function.like)
            spec.judge(Inputs(spec.reference, (x,), {}))
            spec.reference(x.clone().requires_grad_())
        return torch.tensor([*(len(call.problem.preamble) for call in calls), len(steps)])

    assert (work(140) < 5 * work(35)).all()


def test_the_gradient_of_a_long_polynomial(device):
    x = torch.linspace(-1, 1, 9, dtype=torch.float64, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(kernels.pointwise(horner(30))(x).sum(), x)
    torch.testing.assert_close(slope, sum(n * x ** (n - 1) for n in range(1, 31)))


def test_a_branch_that_is_not_taken_adds_nothing_to_the_gradient(device):
    root = kernels.pointwise("sqrt(x) if x > 0 else -x")
    x = torch.tensor([4.0, 0, -4], device=device, requires_grad=True)
    assert torch.autograd.grad(root(x).sum(), x)[0].tolist() == [0.25, -1, -1]
    assert conformance.check(root, grad=True, case={"grad": True}).checked
