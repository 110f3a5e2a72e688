"""Describing any call to `check`: by an example or by patterns, with sizes and with writes."""

import math
from dataclasses import make_dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import conformance
import tuned_kernels as kernels
from conformance import tensor
from conformance.draw import Pairwise
from conformance.patterns import evaluate, names_in
from conformance.subjects import make_subject
from tuned_kernels.runtime.planning.introspection import capture

torch.manual_seed(0)
randn = torch.randn


def drawn(count=300, **claims):
    """The arguments of so many cases, as recipes."""
    subject, pick = make_subject(claims.get("reference", print), **claims), Pairwise("test")
    return [subject.draw({"layout": "contiguous"}, pick).arguments for _ in range(count)]


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def segment_sums(x, starts):
    return torch.stack([each.sum(0) for each in x.split(starts.diff().tolist())])


def gated(x):
    return x[..., : x.shape[-1] // 2] * x[..., x.shape[-1] // 2 :]


@pytest.mark.parametrize(
    ("reference", "example", "expected"),
    [
        (lambda x, w: x @ w, (randn(3, 5), randn(5, 7)), '"x": "x0 x1", "w": "x1 w1"'),
        (
            lambda table, ids: table[ids],
            (randn(50, 8), torch.tensor([3, 41, 7], dtype=torch.int32)),
            "tensor(\"ids0\", dtype=torch.int32, below='table0')",
        ),
        (F.cross_entropy, (randn(3, 9), torch.tensor([8, -100, 2])), "padding=-100"),
        (segment_sums, (randn(9, 6), torch.tensor([0, 2, 5, 9])), "offsets_to='x0'"),
        (lambda x, shape: F.layer_norm(x, shape), (randn(3, 8), (8,)), '(conformance.size("x1"),)'),
        (lambda x, n: x.view(-1, 4).sum(n), (randn(3, 4), 1), '"n": 1'),
        (lambda p: p.log(), torch.rand(8, 9), "between=(0, 1)"),
        (lambda x, *, by: x * by, {"x": randn(4).half(), "by": 0.5}, '"by": 0.5}, dtypes=[torch.f'),
        (lambda x, w: gated(x) * w, (randn(3, 16), randn(8)), '"x": "x0 2*w0"'),
    ],
)
def test_what_an_example_implies(reference, example, expected):
    assert expected in make_subject(reference, reference=reference, example=example).spec.inferred


def test_what_was_inferred_is_printed_and_can_be_pasted(capsys):
    def lookup(table, ids):
        return table[ids]

    example = randn(50, 8), torch.tensor([3, 41, 7])
    report = conformance.check(lookup, reference=lookup, example=example, case={}, device="cpu")
    assert report.inferred in capsys.readouterr().err
    claims = eval(f"dict({report.inferred})")
    assert conformance.check(lookup, reference=lookup, case={}, device="cpu", **claims).checked


def test_attention_gets_long_sequences_and_small_matrices():
    cases = drawn(
        reference=attention, shapes=("b 4*g s d", "b g s d", "b g s d"), sizes={"d": (64, 128)}
    )
    shapes = [each.args[0].shape for each in cases]
    assert max(b * h * s * s for b, h, s, _ in shapes) <= 1_000_000
    assert sum(s > 128 for _, _, s, _ in shapes) >= 30
    assert {d for *_, d in shapes} == {64, 128}
    assert any(b == 0 for b, *_ in shapes)
    assert all(h and s for _, h, s, _ in shapes)


def test_the_attention_spec_has_long_grouped_cases_and_every_mask():
    cases = drawn(like="attention")
    assert sum("enable_gqa" in x.kwargs and x.args[1].shape[2] > 128 for x in cases) >= 5
    masks = {x.kwargs["attn_mask"].values.__name__ for x in cases if "attn_mask" in x.kwargs}
    assert len(masks) == 3
    assert any(each.kwargs.get("is_causal") for each in cases)


def test_sizes_options_and_ranges_are_kept_to():
    claims = {
        "reference": lambda p, ids, scale: p[:, ids] * scale,
        "inputs": {
            "p": tensor("b 2*n", between=(0, 1)),
            "ids": tensor("k", dtype=torch.int32, below="n"),
            "scale": [0.125, 1.0],
        },
        "sizes": {"b": (2, 5), "n": range(3, 300)},
    }
    cases = drawn(**claims)
    assert {each.args[0].shape[0] for each in cases} == {2, 5}
    assert all(each.args[0].shape[1] in range(6, 600, 2) for each in cases)
    assert {each.args[2] for each in cases} == {0.125, 1.0}
    case = {"size n": 200, "size k": 64}
    (p, ids, _), _ = conformance.arguments(print, case, device="cpu", **claims)
    assert (p.min(), p.max()) == (0, 1)
    assert 0 <= ids.min() <= ids.max() < 200


def step(p, m, g):
    m.add_(g)
    p.sub_(m)


def test_a_write_that_was_not_declared_is_a_fault():
    def spoils_g(p, m, g):
        step(p, m, g)
        g.zero_()

    claims = {"reference": step, "shapes": ("n",) * 3, "mutates": ("p", "m"), "device": "cpu"}
    assert conformance.check(step, case={}, **claims).checked
    with pytest.raises(conformance.Failure, match="it changed arg2"):
        conformance.check(spoils_g, case={}, **claims)


def test_a_reference_that_writes_must_say_so():
    with pytest.raises(ValueError, match=r"the reference wrote to (p|arg0).* mutates="):
        conformance.check(step, reference=step, shapes=("n",) * 3, device="cpu")


def test_a_module_is_left_as_it_was():
    module = torch.nn.BatchNorm1d(6)
    before = {name: each.clone() for name, each in module.state_dict().items()}
    case = {"size input0": 5, "grad": True}
    conformance.check(module, reference=module, example=randn(4, 6), case=case, device="cpu")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in module.parameters())


def test_close_is_the_usual_tolerance():
    def rough(x, dim):
        return x.softmax(dim) * 1.005

    claims = {"like": "softmax", "case": {}, "device": "cpu"}
    assert conformance.check(rough, bound=conformance.close(rtol=1e-2, atol=0), **claims).checked
    with pytest.raises(conformance.Failure, match=r"0 \+ 0.001"):
        conformance.check(rough, bound=conformance.close(rtol=1e-3, atol=0), **claims)


def test_a_spec_is_exact_unless_it_asks_for_the_measured_bound():
    fields = {
        "reference": lambda x: x / 3,
        "cases": lambda d: conformance.call(d.tensor("x", (99,))),
    }
    measured = conformance.Spec("third", judge=conformance.measured, **fields)
    assert conformance.check(lambda x: x * (1 / 3), like=measured, case={}, device="cpu").checked
    exact = conformance.Spec("third", **fields)
    with pytest.raises(conformance.Failure):
        conformance.check(lambda x: x * (1 / 3), like=exact, case={}, device="cpu")


def test_each_changed_claim_changes_a_tunables_source_hash():
    def source_hash(**claims):
        @kernels.tunable(space={"block": [1, 2]}, reference=step, **claims)
        def launcher(p, m, g, *, block):
            step(p, m, g)

        return capture(launcher, *randn(3, 8)).op.fingerprint

    inputs = dict.fromkeys("pmg", "n")
    variants = [
        {"inputs": inputs},
        {"inputs": {**inputs, "g": tensor("n", between=(0, 1))}},
        {"inputs": inputs, "sizes": {"n": range(1, 9)}},
        {"inputs": inputs, "sizes": {"n": range(1, 99)}},
        {"inputs": inputs, "mutates": ("p", "m")},
        {"inputs": inputs, "tf32": True},
        {"example": tuple(torch.rand(3, 64))},
        {"example": tuple(randn(3, 64))},
        {"example": tuple(randn(3, 8).half())},
    ]
    hashes = [source_hash(**each) for each in variants]
    assert len(set(hashes)) == len(variants)
    assert source_hash(example=tuple(randn(3, 64))) == hashes[-2]


@pytest.mark.parametrize(
    ("claims", "error", "message"),
    [
        ({"inputs": {"x": "m n^2"}}, ValueError, "inputs: 'n\\^2'"),
        ({"inputs": {"x": "m", "mode": "a b!"}}, ValueError, r"write \['a b!'\]"),
        ({"inputs": {"x": "n", "bias": ["n", None]}}, ValueError, "For a tensor, write"),
        ({"inputs": {"x": []}}, ValueError, "empty list"),
        ({"inputs": ["m n"]}, TypeError, "inputs must be a dict"),
        ({"shapes": "m", "sizes": {"n": 3}}, ValueError, "no size 'n'. The sizes are m"),
        ({"shapes": "m", "sizes": {"m": -1}}, ValueError, "sizes: 'm' must be"),
        ({"shapes": "m", "mutates": ("y",)}, ValueError, "mutates: there is no parameter 'y'"),
        ({"shapes": "m", "example": randn(3)}, TypeError, "only one of"),
        ({"example": (randn(3), randn(3))}, ValueError, "example: .* raised TypeError"),
        ({"example": 3}, TypeError, "example must be"),
        ({"shapes": "m", "tf32": True, "bound": conformance.exact}, TypeError, "not both"),
        ({"shapes": "m", "grad": "no"}, TypeError, "grad must be True or False"),
        ({"shapes": "m", "mutate": "x"}, TypeError, "Did you mean mutates"),
    ],
)
def test_wrong_usage_names_the_argument(claims, error, message):
    with pytest.raises(error, match=message):
        conformance.check(torch.neg, reference=lambda x: -x, device="cpu", **claims)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"between": (1, 0)}, "from low to high"),
        ({"between": (0, math.nan)}, "from low to high"),
        ({"below": "n", "dtype": torch.float32}, "needs an integer dtype"),
        ({"below": "n", "between": (0, 1)}, "only one of"),
    ],
)
def test_a_tensor_that_cannot_be_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tensor("n", **options)


_SIZES = st.recursive(
    st.sampled_from(["n", "d_2", "3", "16"]),
    lambda parts: st.tuples(parts, st.sampled_from("+*"), parts).map("".join),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(_SIZES)
def test_a_size_means_what_it_does_in_python(size):
    known = {"n": 5, "d_2": 7}
    assert evaluate(size, known) == eval(size, {}, known)
    assert tensor(size.replace("*", " * ")).sizes == [size]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("n2 +-*/().,_é\0\n'", max_size=12) | st.text(max_size=300))
def test_any_text_is_a_pattern_or_a_value_error(text):
    try:
        pattern = tensor(text)
    except ValueError:
        return
    for size in pattern.expressions:
        assert evaluate(size, dict.fromkeys(names_in(size), 3)) >= 0


def passes(kernel, reference, **claims):
    return conformance.check(kernel, reference=reference, device="cpu", **claims).checked >= 400


@pytest.mark.slow
def test_a_fresh_modules_parameters_are_varied():
    class IgnoresItsWeight(torch.nn.RMSNorm):
        def forward(self, x):
            return F.rms_norm(x, (16,))

    with pytest.raises(conformance.Failure, match="fails when it is near_the_given"):
        passes(IgnoresItsWeight(16), torch.nn.RMSNorm(16), example=randn(4, 16), stop_at_first=True)


def last_two(x):
    values, places = x.flip(-1).sort(dim=-1, descending=True, stable=True)
    return values[:, :2], x.shape[1] - 1 - places[:, :2]


@pytest.mark.slow
def test_a_tie_may_go_either_way_where_the_picks_are_no_result():
    def routing(pick, scale=1):
        def routed(x):
            weights, experts = pick(x)
            return torch.zeros_like(x).scatter(1, experts, weights.softmax(1) * scale), experts[
                :, :1
            ]

        return routed

    claims = {"shapes": "m 64", "sizes": {"m": range(1, 99)}, "dtypes": [torch.bfloat16]}
    claims["only"] = lambda x: not x.isnan().any()
    reference = routing(lambda x: x.topk(2))
    assert passes(routing(last_two), reference, **claims)
    with pytest.raises(conformance.Failure):
        passes(routing(last_two, scale=1.2), reference, stop_at_first=True, **claims)


def test_the_longest_sequence_stays_an_upper_bound():
    example = randn(12, 8), torch.tensor([0, 5, 7, 12]), 5
    for each in drawn(40, reference=lambda x, at, longest: segment_sums(x, at), example=example):
        assert each.args[2] == each.args[0].shape[0]


def test_indices_are_below_the_size_that_the_reference_takes():
    example = randn(4, 50), torch.tensor([0, 1, 2, 3])
    subject = make_subject(print, reference=lambda x, t: F.cross_entropy(x, t), example=example)
    assert "below='x1'" in subject.spec.inferred


@pytest.mark.slow
def test_slots_that_are_written_stay_distinct():
    def write(cache, slots, keys):
        cache[slots] = keys

    example = randn(32, 8), torch.tensor([3, 20, 9, 31, 0]), randn(5, 8)
    backwards = lambda cache, slots, keys: write(cache, slots.flip(0), keys.flip(0))  # noqa: E731
    assert passes(backwards, write, example=example, mutates="cache")


def through_data(p, g):
    p.data.sub_(g)
    return p.float().norm()


def for_each(ps, step, *, m):
    step += 1
    for each in (*ps, m):
        each.mul_(step)


@pytest.mark.parametrize(
    ("function", "claims"),
    [
        (lambda x, w: x.float() @ w, {"example": (randn(4, 6).bfloat16(), randn(6, 3))}),
        (through_data, {"example": tuple(randn(2, 4, 6)), "mutates": "p"}),
        (
            for_each,
            {
                "example": {"ps": [randn(3), randn(5)], "step": torch.tensor(2.0), "m": randn(3)},
                "mutates": ("ps", "step", "m"),
            },
        ),
        (lambda xs: torch.cat(xs), {"inputs": {"xs": ("m n", "k n")}}),
        (lambda x, n: x.view(-1, n) + 1, {"inputs": {"x": "2*n", "n": conformance.size("n")}}),
        (lambda x: (x + 1, "ok"), {"shapes": "n"}),
        (lambda x: make_dataclass("Output", ["loss", "extra"])(x.sum(), None), {"shapes": "n"}),
    ],
)
def test_a_function_matches_itself(function, claims):
    for case in ({}, {"values": "off_centre"}):
        assert conformance.check(function, reference=function, case=case, device="cpu", **claims)


def test_any_inference_can_be_pasted():
    def reference(xs, order, scale, shape, mode):
        return F.layer_norm(torch.cat(xs) * scale, shape).permute(order)

    example = [randn(3, 8), randn(5, 8)], [1, 0], torch.tensor(0.5), (8,), "mode"
    inferred = make_subject(print, reference=reference, example=example).spec.inferred
    claims = eval(f"dict({inferred})")
    assert conformance.check(reference, reference=reference, case={}, device="cpu", **claims)


def test_a_random_reference_is_refused():
    module = torch.nn.Dropout(0.5)
    with pytest.raises(ValueError, match="draws random numbers"):
        conformance.check(module, reference=module, shapes="n", case={}, device="cpu")


def test_tf32_keeps_what_a_spec_allows():
    def quantize(x):
        scale = (x.abs().amax(-1, keepdim=True) / 127).nan_to_num()
        scale = scale.masked_fill(scale == 0, 1)
        return (x / scale).round().to(torch.int8), scale

    case = {"values": "zero_rows", "rows": 64}
    assert conformance.check(quantize, like="quantize_int8", tf32=True, case=case, device="cpu")


class BatchNorm(torch.nn.BatchNorm1d):
    correction = 1

    def forward(self, x):
        wide = x.double()
        with torch.no_grad():
            variance = wide.var(0, correction=self.correction)
            self.running_mean = torch.lerp(self.running_mean.double(), wide.mean(0), 0.1).to(x)
            self.running_var.copy_(torch.lerp(self.running_var.double(), variance, 0.1))
        return F.batch_norm(wide, None, None, self.weight.double(), self.bias.double(), True).to(x)


def test_a_module_s_running_statistics_are_checked():
    own, reference, claims = BatchNorm(6), torch.nn.BatchNorm1d(6), {"example": randn(5, 6)}
    assert conformance.check(own, reference=reference, **claims, grad=True, case={"grad": True})
    own.correction = 0
    with pytest.raises(conformance.Failure, match="new running_var"):
        passes(own, reference, **claims, stop_at_first=True)


def affine(x, scale=1.0, shift=0.0):
    return x * scale + shift


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, shift=0.0, scale=1.0: x * scale + shift,
        lambda x, *, scale=1.0, shift=0.0: x * scale + shift,
        lambda values, a, b: values * a + b,
    ],
)
@pytest.mark.parametrize(
    "claims",
    [
        {"example": {"x": randn(4, 9), "scale": 3.0, "shift": 2.0}},
        {"inputs": {"x": "m n", "shift": 2.0, "scale": 3.0}},
    ],
)
def test_an_argument_reaches_the_parameter_of_its_name(kernel, claims):
    assert conformance.check(kernel, reference=affine, device="cpu", case={}, **claims).checked


def test_an_option_that_skips_a_parameter_is_not_given_to_that_one():
    with pytest.raises(conformance.Failure, match="are wrong"):
        conformance.check(
            lambda x, scale=1.0, shift=0.0: x * scale,
            reference=affine,
            inputs={"x": "m n", "shift": 2.0},
            device="cpu",
            case={},
        )


def test_new_values_in_the_same_memory_keep_to_only():
    def positive(x):
        assert x.item() > 0
        return x.clone()

    claims = {"reference": torch.abs, "shapes": "1", "only": lambda x: x.item() > 0}
    assert conformance.check(positive, device="cpu", dtypes=[torch.float32], **claims).checked


def test_a_reference_with_no_result_passes_nothing():
    with pytest.raises(conformance.Failure, match=r"was not checked(.|\n)*returned nothing"):
        conformance.check(print, reference=lambda x: None, shapes="n", device="cpu", case={})


def test_weights_that_do_not_line_up_are_refused():
    first = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2))
    second = torch.nn.ModuleDict({"down": first[1], "up": first[0]})
    with pytest.raises(ValueError, match="cannot share weights: matched by order"):
        conformance.check(second, reference=first, shapes="m 2", device="cpu")
