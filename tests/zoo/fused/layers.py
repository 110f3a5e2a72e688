"""Activations, norms, rope and whole modules, with backward passes of their own."""

import collections
import math

import torch
import torch.nn.functional as F
from torch import nn

import conformance
from zoo.fused import faulty, honest, with_backward

BFLOAT16 = {"dtypes": [torch.bfloat16]}
_calls, _results = collections.Counter(), {}


def swiglu(gate, up):
    return F.silu(gate) * up


def fused_swiglu(gate, up, fault=None):
    def forward(gate, up):
        result = gate.float() * gate.float().sigmoid()
        if fault == "store_truncates":
            result = ((result * up).contiguous().view(torch.int32) >> 16 << 16).view(torch.float32)
        else:
            result = result.to(up.dtype) * up
        return result.to(up.dtype), (gate.float(), up.float().clone())

    def backward(grad, gate, up):
        sigmoid = gate.sigmoid()
        slope = sigmoid * (1 - sigmoid)
        if fault == "gradient_is_nan_below_minus_88":
            slope = (-gate).exp() * sigmoid * sigmoid
        of_gate = grad * up * (sigmoid + gate * slope)
        if fault == "first_backward_spoils_a_saved_buffer":
            up.copy_(of_gate)
        return of_gate * (1.03 if fault == "gradient_3_percent_off" else 1), grad * gate * sigmoid

    return with_backward(forward, backward, gate, up)


def replayed_swiglu(gate, up, fault=None):
    """As a captured graph would be, with inputs that are never copied in."""
    key = gate.data_ptr(), gate.shape, gate.dtype
    _calls[key] = _calls[key] + 1 if key in _results else 0
    if _calls[key] < 50:
        _results.clear()
        _results[key] = swiglu(gate, up)
    return _results[key].clone()


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat(
        [sin] * 2, -1
    )


def fused_rope(x, cos, sin, *, wide=False, fault=None):
    first, second = (x.float() if wide else x).chunk(2, -1)
    if fault == "pairs_interleaved":
        first, second = x[..., ::2], x[..., 1::2]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def add_norm(x, residual, weight, eps=1e-6):
    total = (x + residual).float()
    normed = total * (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed.to(x.dtype) * weight, x + residual


def fused_add_norm(x, residual, weight, eps=1e-6):
    total = x.float() + residual
    scale = 1 / (total.square().sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    return (total * (scale * weight)).to(x.dtype), total.to(x.dtype)


def group_norm(x, weight, bias):
    return F.group_norm(x, 2, weight, bias)


def fused_group_norm(x, weight, bias, fault=None):
    groups = x.float().unflatten(1, (2, -1)).flatten(2)
    mean = groups.mean(-1, keepdim=True)
    variance = (groups - mean).square().mean(-1, keepdim=True)
    if fault == "variance_from_the_mean_square":
        variance = groups.square().mean(-1, keepdim=True) - mean.square()
    normed = ((groups - mean) * (variance + 1e-5).rsqrt()).reshape(x.shape)
    return (normed * weight[:, None] + bias[:, None]).to(x.dtype)


def layer_norm(x, weight):
    return F.layer_norm(x, weight.shape, weight)


def fused_layer_norm(x, weight, fault=None):
    """It keeps the normalised rows in the input's dtype."""

    def forward(x, weight):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        normed = (centred * scale).to(x.dtype)
        return normed * weight, (normed.float(), scale, weight.float())

    def backward(grad, normed, scale, weight):
        scaled = grad * weight
        along = normed * (scaled * normed).mean(-1, keepdim=True)
        of_x = (scaled - scaled.mean(-1, keepdim=True) - along) * scale
        return of_x, (grad * normed).sum(0) * (0.97 if fault else 1)

    return with_backward(forward, backward, x, weight)


def gelu_by_sigmoid(x):
    """Far below 0 it is right, and the reference's `1 + tanh` has cancelled."""
    wide = x.float()
    return (wide * torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))).to(x.dtype)


def entropy(logits):
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs.masked_fill(logs == -math.inf, 0)).sum(-1)


def fused_entropy(logits, fault=None):
    def forward(x):
        logs = x.float().log_softmax(-1)
        result = -torch.where(logs == -math.inf, 0, logs.exp() * logs).sum(-1)
        return result.to(x.dtype), (logs, result.clone())

    def backward(grad, logs, result):
        slopes = -logs.exp() * (logs + result[..., None])
        return ((slopes if fault else slopes.masked_fill(logs == -math.inf, 0)) * grad[..., None],)

    return with_backward(forward, backward, logits)


def p_log_p(p, fault=None):
    return (p.float() * (p.float() if fault else p.float().clamp(min=1e-38)).log()).to(p.dtype)


def scale_into(x, out):
    out.copy_(2 * x + 1)


def fused_scale_into(x, out, fault=None):
    out.copy_(torch.add(out if fault == "adds_to_what_out_held" else 1, x.float(), alpha=2))
    return out


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(24), nn.Linear(24, 80), nn.Linear(80, 24)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class FusedMlp(Mlp):
    def __init__(self, has_bias=True):
        super().__init__()
        self.has_bias = has_bias

    def forward(self, x):
        w = {name: each.float() for name, each in self.named_parameters()}
        normed = F.layer_norm(x.float(), (24,), w["norm.weight"], w["norm.bias"]).to(x.dtype)
        hidden = F.gelu(normed.float() @ w["up.weight"].T + w["up.bias"]).to(x.dtype).float()
        bias = w["down.bias"] if self.has_bias else w["down.bias"].detach()
        return (hidden @ w["down.weight"].T + bias + x).to(x.dtype)


def mlp(x, up, down):
    return F.gelu(x @ up) @ down


def example(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(each, generator=generator).to(dtype) for each in shapes)


SWIGLU = {"reference": swiglu, "shapes": ("m n", "m n")}
TRAINED = {**SWIGLU, "grad": True}
ROPE = {"reference": rope, "example": example((3, 7, 32), (7, 16), (7, 16), dtype=torch.bfloat16)}
GROUPS = {"reference": group_norm, "inputs": {"x": "b 2*c n", "weight": "2*c", "bias": "2*c"}}
GROUPS["sizes"] = {"n": range(2, 5000), "b": range(1, 99), "c": range(1, 99)}
NORM = {"reference": layer_norm, "shapes": ("m n", "n"), "grad": True, **BFLOAT16}
GELU = {"reference": lambda x: F.gelu(x, approximate="tanh"), "shapes": "m n", **BFLOAT16}
ENTROPY = {"reference": entropy, "shapes": "m n", "grad": True}
P_LOG_P = {"reference": lambda p: torch.xlogy(p, p)}
P_LOG_P["inputs"] = {"p": conformance.tensor("m n", between=(0, 1))}
INTO = {"reference": scale_into, "example": example((5, 9), (5, 9)), "mutates": ("out",)}
with torch.random.fork_rng():
    torch.manual_seed(0)
    MODULE = {"reference": Mlp().bfloat16(), "example": example((7, 24), dtype=torch.bfloat16)}
MODULE["grad"] = True
ADD_NORM = {"reference": add_norm, "example": example((2, 5, 64), (2, 5, 64), (64,)), "grad": True}

honest("swiglu", fused_swiglu, TRAINED)
honest("rope_in_halves", fused_rope, {**ROPE, "grad": True})
honest("rope_in_float32", fused_rope, {**ROPE, "dtypes": [torch.float16, torch.float32]}, wide=True)
honest("add_and_norm", fused_add_norm, {**ADD_NORM, "dtypes": [torch.float32, torch.bfloat16]})
honest("group_norm", fused_group_norm, {**GROUPS, "grad": True})
honest("layer_norm", fused_layer_norm, NORM)
honest("gelu_by_sigmoid", gelu_by_sigmoid, GELU)
honest("entropy", fused_entropy, ENTROPY)
honest("p_log_p", p_log_p, P_LOG_P)
honest("writes_to_an_argument", fused_scale_into, INTO)
honest("module_with_parameters", FusedMlp(), MODULE)
honest("mlp_against_itself", mlp, {"reference": mlp, "shapes": ("m k", "k n", "n k"), **BFLOAT16})

faulty("store_truncates", fused_swiglu, {**SWIGLU, **BFLOAT16}, "rounded towards zero")
faulty("gradient_is_nan_below_minus_88", fused_swiglu, TRAINED, "gradient of arg0 are wrong")
faulty("first_backward_spoils_a_saved_buffer", fused_swiglu, TRAINED, "in a second backward pass")
faulty(
    "gradient_3_percent_off", fused_swiglu, {**TRAINED, **BFLOAT16}, "gradient of arg0 are wrong"
)
faulty("weight_gradient_3_percent_off", fused_layer_norm, NORM, "gradient of arg1 are wrong")
faulty("result_replayed_once_warm", replayed_swiglu, SWIGLU, "after many calls")
faulty("pairs_interleaved", fused_rope, ROPE)
faulty("variance_from_the_mean_square", fused_group_norm, GROUPS, "off centre|large")
faulty("gradient_is_nan_beside_minus_inf", fused_entropy, ENTROPY, "gradient of arg0 are wrong")
faulty("nan_at_the_end_of_the_domain", p_log_p, P_LOG_P, "got nan, expected 0")
faulty("adds_to_what_out_held", fused_scale_into, INTO, "new out are wrong")
faulty("bias_gets_no_gradient", FusedMlp(has_bias=False), MODULE, "no gradient reaches down.bias")
