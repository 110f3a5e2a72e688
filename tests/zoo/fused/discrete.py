"""Routers, quantisers and the product between them: results that jump, and ties."""

import torch
import torch.nn.functional as F

from tuned_kernels.runtime.dtypes import HALVES
from zoo.fused import faulty, honest


def router(hidden, logits, topk, renormalize, *, fault=None, last_tie=False, halves=False):
    """It picks by the logits, one expert at a time."""
    weights = (logits if halves else logits.float()).softmax(-1).float()
    left, picks = logits.float().clamp(min=-3e38), []
    if fault == "only_128_experts_are_seen":
        left[:, 128:] = -torch.inf
    for _ in range(topk):
        best = left.shape[1] - 1 - left.flip(1).argmax(1) if last_tie else left.argmax(1)
        picks.append(best)
        if fault == "tied_experts_are_all_struck_out":
            left = left.masked_fill(left == left.amax(1, keepdim=True), -torch.inf)
        else:
            left.scatter_(1, best[:, None], 0 if fault == "struck_out_by_zero" else -torch.inf)
    experts = torch.stack(picks, 1)
    weights = weights.gather(1, experts)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + (fault == "epsilon_in_the_sum") * 1e-3)
    return weights, experts.int()


def top_two(logits):
    weights, experts = logits.softmax(-1).topk(2)
    return {"weights": weights, "experts": experts}


def top_two_by_sorting(logits, fault=None):
    experts = logits.shape[-1] - 1 - logits.flip(-1).argsort(-1, descending=True)[..., :2]
    weights = logits.float().softmax(-1).gather(-1, experts).to(logits.dtype)
    return {"experts": experts.flip(-1) if fault else experts, "weights": weights}


def renormalised_top_two(logits):
    weights, experts = logits.float().softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts


def softmax_of_the_top_two(logits):
    scores, experts = logits.float().topk(2)
    return scores.softmax(-1), experts


def quantize(x, group_size=None, *, dtype=torch.int8, fault=None, halves=False, floor=1e-30):
    """It multiplies by a reciprocal, and rounds a tie away from zero."""
    top = 127 if dtype is torch.int8 else 240 if fault == "range_of_another_float8" else 448
    blocks = (x if halves else x.float()).unflatten(-1, (-1, group_size or x.shape[-1]))
    sizes = blocks if fault == "maximum_without_abs" else blocks.abs()
    scales = sizes.amax(-1, keepdim=True).float().abs() / top
    scales = scales if fault == "zero_by_zero" else scales.clamp(min=floor)
    steps = (blocks * (1 / scales)).to(blocks.dtype).float()
    if dtype is torch.int8:
        steps = steps.trunc() if fault == "cast_truncates" else (steps + steps.sign() / 2).trunc()
    return steps.clamp(-top, top).flatten(-2).to(dtype), scales.squeeze(-1)


def plain_int8(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / scale).round().to(torch.int8), scale


def int8_by_a_reciprocal(x):
    scale = x.float().abs().amax(-1, keepdim=True) * (1 / 127)
    return (x.float() * (1 / scale)).round().clamp(-127, 127).to(torch.int8), scale


def plain_float8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def float8_by_a_reciprocal(x, scale, fault=None):
    steps = x.float() * (1 / scale)
    steps = steps.masked_fill(steps.abs() > 464, torch.nan) if fault else steps.clamp(-448, 448)
    return steps.to(torch.float8_e4m3fn)


def grouped(mat_a, mat_b, *, offs, fault=None, step=256):
    """Each row looks up its expert, and the inner dimension is summed in pieces."""
    rows = torch.arange(len(mat_a))
    experts = (rows[:, None] >= offs).sum(1)
    if fault == "empty_groups_are_skipped":
        experts = experts.unique(return_inverse=True)[1]
    result = torch.zeros(len(mat_a), mat_b.shape[2])
    for expert in experts.unique():
        own = experts == expert
        for a, b in zip(mat_a[own].split(step, 1), mat_b[expert].split(step), strict=True):
            result[own] += a.float() @ b.float()
            result = (
                result.to(mat_a.dtype).float() if fault == "pieces_summed_in_halves" else result
            )
    return result.to(mat_a.dtype)


def through_tf32(a, b, fault=None):
    dropped = 16 if fault == "bfloat16_in_place_of_tf32" else 13
    a, b = (x.resolve_neg().contiguous().view(torch.int32) >> dropped << dropped for x in (a, b))
    return F.relu(a.view(torch.float32) @ b.view(torch.float32))


ROUTER, INT8, FLOAT8, GROUPED = (
    {"like": each} for each in ("topk_router", "quantize_int8", "quantize_float8", "grouped_mm")
)
E4M3 = {"dtype": torch.float8_e4m3fn}
TOP_TWO = {"reference": top_two, "inputs": {"logits": "t e"}, "sizes": {"e": range(2, 300)}}
RENORMALISED = {**TOP_TWO, "reference": renormalised_top_two, "grad": True}
SCALED = {"reference": plain_float8, "inputs": {"x": "m n", "scale": [0.3, 0.01]}}
PRODUCT = {"reference": lambda a, b: F.relu(a @ b), "shapes": ("m k", "k n")}
PRODUCT["dtypes"] = [torch.float32]

honest("router", router, {**ROUTER, "grad": True})
honest("router_that_prefers_the_last_tie", router, ROUTER, last_tie=True, halves=True)
honest("router_that_returns_a_dict", top_two_by_sorting, TOP_TWO)
honest("router_that_picks_first", softmax_of_the_top_two, RENORMALISED)
honest("int8_quantiser", quantize, INT8)
honest("int8_quantiser_in_halves", quantize, INT8, halves=True, floor=1e-20)
honest("float8_quantiser", quantize, FLOAT8, **E4M3)
honest("int8_by_a_reciprocal", int8_by_a_reciprocal, {"reference": plain_int8, "shapes": "m n"})
honest("float8_by_a_reciprocal", float8_by_a_reciprocal, SCALED)
honest("grouped_product", grouped, {**GROUPED, "grad": True})
honest("product_in_tf32", through_tf32, {**PRODUCT, "tf32": True})

for name in ("only_128_experts_are_seen", "tied_experts_are_all_struck_out", "struck_out_by_zero"):
    faulty(name, router, ROUTER)
faulty("epsilon_in_the_sum", router, ROUTER)
faulty("experts_in_the_wrong_order", top_two_by_sorting, TOP_TWO, r"result\['experts'\] are wrong")
faulty("maximum_without_abs", quantize, INT8)
faulty("cast_truncates", quantize, {**INT8, "dtypes": [torch.bfloat16]})
faulty("zero_by_zero", quantize, FLOAT8, "got nan", **E4M3)
faulty("range_of_another_float8", quantize, FLOAT8, **E4M3)
faulty("float8_not_clamped", float8_by_a_reciprocal, SCALED, "got nan")
faulty("empty_groups_are_skipped", grouped, GROUPED)
faulty("pieces_summed_in_halves", grouped, {**GROUPED, "dtypes": HALVES})
faulty("tf32_that_was_not_declared", through_tf32, PRODUCT)
faulty("bfloat16_in_place_of_tf32", through_tf32, {**PRODUCT, "tf32": True})
