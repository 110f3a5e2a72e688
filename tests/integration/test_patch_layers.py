"""`patch` on layers that are written out here: those that it must swap, and their look-alikes."""

import copy
import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops_run import ops_run
from torch import nn

import tuned_kernels as kernels
from tuned_kernels.integration.patching import norms, swaps

pytestmark = pytest.mark.slow
WIDTH = 32


def outcome(model, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = model(*leaves)
    weights = torch.arange(result.numel(), device=result.device).sin().view(result.shape)
    wanted = [*leaves, *model.parameters()]
    return result, torch.autograd.grad((result * weights).sum(), wanted, materialize_grads=True)


def patched_and_same(model, device, *shapes, **options):
    """The report, and the ops of ours that a forward and backward pass ran."""
    torch.manual_seed(0)
    for each in model.to(device).parameters():
        nn.init.normal_(each, std=0.5)
    inputs = [torch.randn(each, device=device) for each in shapes or [(2, 3, WIDTH)]]
    right = outcome(model, *inputs)
    report = kernels.patch(model, device=device, **options)
    with ops_run() as ran:
        got = outcome(model, *inputs)
    torch.testing.assert_close(got, right, rtol=1e-4, atol=1e-4)
    return report, ran


class Norm(nn.Module):
    def __init__(self, formula, eps=1e-5):
        super().__init__()
        self.shift, self.gain = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.formula, self.eps = formula, eps

    def forward(self, x):
        return self.formula(self, x)


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def plain(self, x):
    return self.gain * rms(x, self.eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        (plain, "rms_norm"),
        (lambda s, x: (rms(x.float(), s.eps) * (1.0 + s.gain.float())).type_as(x), "rms_norm"),
        (lambda s, x: x / (x.pow(2).sum(-1, True) / WIDTH + 1e-3).sqrt() * s.gain, "rms_norm"),
        (lambda s, x: s.shift + rms(centred(x), s.eps) * s.gain, "layer_norm"),
        (lambda s, x: F.layer_norm(x, (WIDTH,), s.gain + 1, s.shift), "layer_norm"),
    ],
    ids=["plain", "offset", "a constant epsilon", "written out", "offset layer norm"],
)
def test_a_norm_is_swapped_however_it_is_written(formula, kind, device):
    report, ran = patched_and_same(Norm(formula), device)
    assert (report.swapped, report.left) == ({kind: 1}, {})
    assert ran == {kind: 1, f"{kind}_backward": 1}


@pytest.mark.parametrize(
    "formula",
    [
        lambda s, x: s.gain * x / (x.square().mean(-1, True).sqrt() + s.eps),
        lambda s, x: s.gain * centred(x) / (x.var(-1, keepdim=True) + s.eps).sqrt(),
        lambda s, x: s.gain * x * torch.rsqrt(x.square().mean(2, True) + s.eps),
        lambda s, x: s.gain * x * torch.rsqrt(x.square().mean(-1, True).detach() + s.eps),
        lambda s, x: s.gain * rms(x, s.eps).bfloat16().float(),
        lambda s, x: s.gain * rms(x.clamp(-6e4, 6e4), s.eps),
        lambda s, x: s.gain * rms(x, s.eps) * 1.00001,
        lambda s, x: s.gain * rms(x, s.eps) + s.shift,
        lambda s, x: plain(s, x) if x.shape[0] < 100 else x,
        lambda s, x: setattr(s, "last", x) or plain(s, x),
        lambda s, x: F.dropout(plain(s, x), 1.0, s.training),
    ],
    ids=[
        *("epsilon outside", "unbiased", "third dimension", "detached", "rounded", "clamped"),
        *("scaled", "a bias", "by the batch", "keeps its input", "dropout"),
    ],
)
def test_a_look_alike_of_a_norm_is_left_alone_with_a_reason(formula, device):
    report, ran = patched_and_same(Norm(formula).eval(), device)
    assert not report.swapped
    assert not ran
    assert sum(each.total() for each in report.left.values()) == 1


@pytest.mark.parametrize(
    "formula",
    [
        lambda s, x: plain(s, x) * (torch.rand_like(x) > 1e-9),
        lambda s, x: x if torch.rand(()) < 1e-9 else plain(s, x),
        lambda s, x: x if np.random.rand() < 1e-9 else plain(s, x),
    ],
    ids=["a mask", "a branch", "numpy"],
)
def test_a_layer_that_draws_random_numbers_is_left_alone(formula, device):
    report = kernels.patch(Norm(formula), device=device)
    assert (report.swapped, list(report.left)) == ({}, ["layer_norm"])


def test_a_kernel_that_the_checker_rejects_is_not_installed(monkeypatch, device):
    right = norms.rows.rms_norm
    monkeypatch.setattr(norms.rows, "rms_norm", lambda *a, **k: right(*a, **k) * 1.0001)
    report, _ = patched_and_same(Norm(plain), device)
    assert "ours would differ" in next(iter(report.left["rms_norm"]))


def test_a_swap_follows_later_changes_to_its_layer(device):
    norm, x = Norm(plain), torch.randn(3, WIDTH, device=device) * 1e-2
    patched_and_same(norm, device)
    norm.gain = nn.Parameter(torch.full((WIDTH,), 3.0, device=device))
    with ops_run() as ran:
        torch.testing.assert_close(norm(x), plain(norm, x))
        norm.eps = 0.1
        torch.testing.assert_close(norm(x), plain(norm, x))
    assert ran == {"rms_norm": 1}


GAIN = 1


def test_a_swap_follows_a_global_and_a_new_forward_of_its_class(device, monkeypatch):
    norm, x = Norm(lambda s, x: GAIN * plain(s, x)), torch.randn(3, WIDTH, device=device)
    assert patched_and_same(norm, device)[1]
    with monkeypatch.context() as change:
        change.setitem(globals(), "GAIN", 2)
        torch.testing.assert_close(norm(x), 2 * plain(norm, x))
    monkeypatch.setattr(Norm, "forward", lambda self, x: x)
    assert norm(x) is x


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_the_dtype_that_the_layer_gives(weights, autocast, device):
    narrowing = Norm(lambda s, x: (s.gain * rms(x.float(), s.eps)).type_as(x))
    x = torch.randn(3, WIDTH, device=device, dtype=torch.bfloat16)
    for norm in (Norm(plain), narrowing):
        norm.to(device, weights)
        with torch.autocast(device.type, torch.bfloat16, autocast):
            right = norm(x)
            assert kernels.patch(norm, device=device).swapped
            torch.testing.assert_close(norm(x), right, rtol=0.02, atol=0.02)


def test_a_result_keeps_an_order_that_a_later_view_needs(device):
    norm = Norm(plain)
    patched_and_same(norm, device)
    assert (
        norm(torch.randn(2, 3, WIDTH, device=device).transpose(0, 1)).transpose(0, 1).view(-1).ndim
    )


def test_a_layer_norm_of_a_transposed_input_is_taken(device):
    class Transposing(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(WIDTH)

        def forward(self, x):
            return self.norm(x.mT).view(-1)

    _, ran = patched_and_same(Transposing(), device, (2, WIDTH, 3))
    assert ran["layer_norm"] == 1


class Mlp(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act = act

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))


class Packed(Mlp):
    def forward(self, x):
        up, gate = torch.cat([self.a(x), self.b(x)], -1).chunk(2, -1)
        return F.dropout(self.c(up * F.gelu(gate, approximate="tanh")), 1.0, not self.training)


class PackedWithoutABranch(Mlp):
    def forward(self, x):
        up, gate = torch.cat([self.a(x), self.b(x)], -1).chunk(2, -1)
        return F.dropout(self.c(up * F.gelu(gate, approximate="tanh")), 1.0, self.training)


class InSinglePrecision(Mlp):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.c(self.act(self.a(x)) * self.b(x))


class Accumulating(Mlp):
    def forward(self, x):
        y = self.c(self.act(self.a(x)) * self.b(x))
        y += x
        return y


class Written(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: Mlp(nn.SiLU()), "silu_mul"),
        (lambda: Mlp(F.silu), "silu_mul"),
        (lambda: Mlp(Written(lambda x: x * x.sigmoid())), "silu_mul"),
        (lambda: Mlp(Written(tanh_gelu)), "gelu_mul"),
        (lambda: PackedWithoutABranch(None).eval(), "gelu_mul"),
    ],
)
def test_a_gate_is_fused(make, op, device):
    report, ran = patched_and_same(make(), device)
    assert report.swapped["gated_mlp"] == 1
    assert ran == {op: 1, "pointwise_backward": 1}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Mlp(Written(lambda x: x * (1.702 * x).sigmoid())),
        lambda: Mlp(Written(lambda x: F.silu(x.clamp(max=7e3)))),
        lambda: Mlp(nn.SiLU(inplace=True)),
        lambda: Packed(None),
        lambda: InSinglePrecision(nn.SiLU()),
        lambda: Accumulating(nn.SiLU()),
    ],
)
def test_a_look_alike_of_a_gated_mlp_is_left_alone(make, device):
    report, ran = patched_and_same(make(), device, exclude={"linear"})
    assert (report.swapped, ran) == ({}, {})


def test_a_fused_block_still_sees_its_mode_its_hooks_and_new_children(device):
    x, seen = torch.randn(3, WIDTH, device=device), []
    packed = PackedWithoutABranch(None).eval()
    patched_and_same(packed, device)
    assert packed(x).any()
    assert not packed.train()(x).any()

    mlp = Mlp(nn.SiLU())
    patched_and_same(mlp, device)
    for child in (mlp.a, mlp.act):
        child.register_forward_hook(lambda module, *_: seen.append(module))
    mlp(x)
    assert seen == [mlp.a, mlp.act]
    mlp.act = nn.Tanh()
    assert torch.equal(mlp(x), mlp.c(mlp.a(x).tanh() * mlp.b(x)))


class Output(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        return self.norm(self.dense(x) + residual)


def test_a_norm_takes_in_the_sum_before_it_unless_that_broadcasts(device):
    report, ran = patched_and_same(Output(), device, (3, WIDTH), (3, WIDTH))
    assert report.swapped == {"layer_norm": 1, "add_norm": 1, "linear": 1}
    assert ran == {"add_layer_norm": 1, "layer_norm_backward": 1}
    assert "layer_norm" in patched_and_same(Output(), device, (3, WIDTH), (WIDTH,))[1]


def test_a_layer_norm_takes_in_a_sum_with_one_transposed_term(device):
    class Transposing(Output):
        def forward(self, x, residual):
            return self.norm(residual.mT + self.dense(x))

    _, ran = patched_and_same(Transposing(), device, (2, 3, WIDTH), (2, WIDTH, 3))
    assert ran["add_layer_norm"] == 1


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def turn(x, cos, sin):
    width = cos.shape[-1]
    part = x[..., :width]
    return torch.cat([part * cos[:, None] + rotate_half(part) * sin[:, None], x[..., width:]], -1)


def turn_neighbours(x, cos, sin):
    swapped = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos[:, None] + swapped * sin[:, None]


def turn_first_pairs(x, sin, cos):
    width = cos.shape[-1]
    cos, sin = (each[..., : width // 2].repeat_interleave(2, -1) for each in (cos, sin))
    return torch.cat([turn_neighbours(x[..., :width], cos, sin), x[..., width:]], -1)


def turn_back(x, cos, sin):
    return turn(x, cos, -sin)


OFFSET = 0.0


class Rotary(nn.Module):
    @torch.enable_grad()
    def forward(self, x, angles):
        return turn(x, angles.detach().cos(), angles.detach().sin()) + OFFSET


class Interleaved(nn.Module):
    def forward(self, x, angles):
        return turn_neighbours(x, angles.detach().cos(), angles.detach().sin())


@pytest.mark.parametrize(("turned", "form"), [(16, ""), (8, "/other")])
def test_rope_is_swapped_in_one_instance_under_its_decorator(turned, form, device, monkeypatch):
    model, other, shapes = Rotary(), Rotary(), [(2, 3, 5, 16), (1, 5, turned)]
    report, ran = patched_and_same(model, device, *shapes)
    assert (report.swapped, ran) == ({"rope": 1}, {f"rope{form}": 1, f"rope_backward{form}": 1})
    inputs = [torch.randn(each, device=device) for each in shapes]
    monkeypatch.setitem(globals(), "OFFSET", 1.0)
    with ops_run() as ran:
        torch.testing.assert_close(model(*inputs), other(*inputs))
        monkeypatch.setitem(globals(), "rotate_half", torch.neg)
        torch.testing.assert_close(model(*inputs), other(*inputs))
        monkeypatch.setitem(globals(), "turn", lambda x, cos, sin: x)
        assert torch.equal(model(*inputs), inputs[0] + 1)
    assert ran == {f"rope{form}": 1}


def test_a_rotation_keeps_an_order_that_a_later_view_needs(device):
    x, angles = torch.randn(2, 5, 3, 16, device=device), torch.randn(1, 5, 16, device=device)
    for model in (Rotary(), Interleaved()):
        right = model(x.transpose(1, 2), angles)
        assert kernels.patch(model, device=device).swapped
        assert model(x.transpose(1, 2), angles).stride() == right.stride()


class ByPairs(nn.Module):
    def forward(self, x, angles):
        return turn_first_pairs(x, angles.detach().sin(), angles.detach().cos())


class Backwards(nn.Module):
    def forward(self, x, angles):
        return turn_back(x, angles.detach().cos(), angles.detach().sin())


@pytest.mark.parametrize(("make", "width"), [(Interleaved, 16), (ByPairs, 8)])
def test_interleaved_rope_is_swapped(make, width, device):
    report, ran = patched_and_same(make(), device, (2, 3, 5, 16), (1, 5, width))
    assert (report.swapped, ran) == ({"rope": 1}, {"rope/other": 1, "rope_backward/other": 1})


def test_a_rotation_the_other_way_is_left_alone(device):
    report, ran = patched_and_same(Backwards(), device, (2, 3, 5, 16), (1, 5, 16))
    assert ("turns neither" in str(report), ran) == (True, {})


def small_model():
    return nn.Sequential(Norm(plain), Mlp(nn.SiLU()), nn.LayerNorm(WIDTH))


def test_the_model_stays_the_users(device):
    model, x = small_model().to(device), torch.randn(3, WIDTH, device=device)
    before = [(name, id(each)) for name, each in model.named_parameters()]
    text, classes, state = repr(model), list(map(type, model)), torch.get_rng_state()
    kernels.patch(model, device=device)
    assert [(name, id(each)) for name, each in model.named_parameters()] == before
    assert (repr(model), list(model.state_dict())) == (text, [name for name, _ in before])
    assert torch.equal(state, torch.get_rng_state())

    twin = copy.deepcopy(model)
    nn.init.zeros_(twin[2].weight)
    kernels.unpatch(model)
    with ops_run() as ran:
        assert model(x).any()
        assert not ran
        assert not twin(x).any()
    assert ran == {"rms_norm": 1, "silu_mul": 1, "layer_norm": 1}
    assert list(map(type, model)) == classes


def test_a_saved_model_loads_unpatched(device):
    model = nn.Sequential(nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH))
    assert kernels.patch(model, device=device).swapped.total() == 2
    torch.save(model, file := io.BytesIO())
    assert b"tuned_kernels" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert list(map(type, loaded)) == [nn.RMSNorm, nn.LayerNorm]


def test_compilers_and_transforms_see_the_models_own_code(device):
    model, x = small_model().to(device), torch.randn(3, WIDTH, device=device)
    right = model(x), torch.func.grad(lambda x: model(x)[0, 0])(x)
    kernels.patch(model, device=device)
    with ops_run() as ran:
        compiled = torch.compile(model, fullgraph=True, backend="eager")(x)
        torch.testing.assert_close((compiled, torch.func.grad(lambda x: model(x)[0, 0])(x)), right)
    assert not ran


def test_kinds_can_be_excluded_and_a_second_patch_replaces_the_first(device):
    model = small_model()
    patched_and_same(model, device)
    report, ran = patched_and_same(model, device, exclude={"rms_norm", "gated_mlp", "linear"})
    assert (report.swapped, set(ran)) == ({"layer_norm": 1}, {"layer_norm", "layer_norm_backward"})
    assert str(report).split() == ["layer", "swapped", "left", "layer_norm", "1", "0"]


def test_a_layer_that_something_else_has_wrapped_is_left_alone(device):
    norm = nn.LayerNorm(WIDTH)
    norm.forward = lambda x: x
    assert "replaced its forward" in str(kernels.patch(norm, device=device))


@pytest.mark.filterwarnings("ignore:patch. there is no GPU")
def test_by_default_cpu_tensors_take_the_layers_own_code():
    model = small_model()
    assert kernels.patch(model).swapped.total() == 6
    with ops_run() as ran:
        model(torch.randn(3, WIDTH))
    assert not ran


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (print, {}, TypeError, "model must be a torch.nn.Module"),
        (nn.ReLU(), {"exclude": {"ropes"}}, ValueError, "exclude has the unknown name 'ropes'"),
        (nn.ReLU(), {"device": "tpu"}, ValueError, "device must be"),
    ],
)
def test_a_bad_argument_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        kernels.patch(model, **options)


@pytest.mark.parametrize(
    ("layer", "has_one_kernel"),
    [
        (lambda: nn.LayerNorm(WIDTH), True),
        (lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU()), True),
        (lambda: Norm(plain), False),
    ],
    ids=["layer norm", "batch norm", "written out"],
)
def test_a_small_input_keeps_the_one_kernel_of_pytorch(layer, has_one_kernel, device, monkeypatch):
    monkeypatch.setitem(swaps.LEAST_BYTES, device.type, 6 * WIDTH * 4)
    small, large = (patched_and_same(layer(), device, (rows, WIDTH))[1] for rows in (5, 6))
    assert (bool(small), bool(large)) == (not has_one_kernel, True)


class ByChannel(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def test_a_layer_norm_of_an_images_channels_is_swapped(device):
    norm = ByChannel(WIDTH)
    report, ran = patched_and_same(norm, device, (2, WIDTH, 3, 2))
    assert (report.swapped, ran["layer_norm"]) == ({"layer_norm": 1}, 1)
    norm.eps, x = 1.0, torch.randn(2, WIDTH, 3, 2, device=device)
    assert torch.equal(norm(x), ByChannel.forward(norm, x))


@pytest.mark.parametrize(
    ("options", "swapped"),
    [
        ({"padding": 1}, 1),
        ({"padding": "same", "bias": False}, 1),
        ({"padding": 1, "padding_mode": "reflect"}, 0),
        ({"stride": 2}, 0),
    ],
)
def test_a_depthwise_convolution(options, swapped, device):
    layer = nn.Conv2d(4, 4, (3, 5), groups=4, **options)
    with torch.backends.cudnn.flags(allow_tf32=False):
        report, ran = patched_and_same(layer, device, (2, 4, 4, 6))
    assert report.swapped["depthwise"] == ran["conv2d_weight"] == swapped
    layer.stride, layer.padding = (1, 2), (0, 0)
    x = torch.randn(2, 4, 4, 6, device=device)
    assert torch.equal(layer(x), nn.Conv2d.forward(layer, x))


def test_a_norm_of_channels_in_a_with_block_is_left_alone(device):
    class Frozen(nn.LayerNorm):
        def forward(self, x):
            with torch.no_grad():
                return F.layer_norm(x.movedim(1, -1), (WIDTH,), self.weight, self.bias)

    model = nn.Sequential(Frozen(WIDTH)).to(device)
    assert not kernels.patch(model, device=device).swapped
    assert not model(torch.randn(2, WIDTH, 3, device=device)).requires_grad


def test_a_convolution_that_is_given_its_own_step_runs_it(device):
    model = nn.Sequential(nn.Conv2d(4, 4, 5, padding=2, groups=4)).to(device)
    assert kernels.patch(model, device=device).swapped == {"depthwise": 1}
    model[0]._conv_forward = lambda x, weight, bias: -x
    x = torch.randn(1, 4, 4, 4, device=device)
    assert torch.equal(model(x), -x)
