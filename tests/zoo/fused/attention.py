"""Attention by blocks of keys, with an online softmax."""

import math

import torch
import torch.nn.functional as F

import conformance
from tuned_kernels.runtime.dtypes import HALVES
from zoo.fused import faulty, honest, with_backward


def online(q, k, v, bias, scale, *, fault=None, block=64, backwards=False):
    """In float32 but for the weights, which a tensor core takes in the inputs' dtype."""
    top = torch.full((*q.shape[:-1], 1), -math.inf)
    total, result = torch.zeros_like(top), torch.zeros(q.shape)
    starts = range(0, k.shape[-2], block)
    for start in reversed(starts) if backwards else starts:
        keys = slice(start, start + block)
        scores = q.float() @ k[..., keys, :].float().mT * scale + bias[..., keys]
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        shift = new_top.masked_fill(new_top == -math.inf, 0)
        shift = new_top if fault == "nan_if_the_first_block_is_masked" else shift
        shift = 0 * shift if fault == "no_maximum_subtracted" else shift
        weights, fade = (scores - shift).exp(), (top - shift).exp()
        fade = 1 if fault == "no_maximum_subtracted" else fade
        total = total * fade + weights.sum(-1, keepdim=True)
        result = result * (1 if fault == "result_not_rescaled" else fade)
        if fault == "accumulator_in_half_precision":
            for part in range(start, min(start + block, k.shape[-2]), 16):
                piece = weights[..., part - start : part - start + 16]
                result = (result + piece @ v[..., part : part + 16, :].float()).to(q.dtype).float()
        else:
            result = result + weights.to(q.dtype).float() @ v[..., keys, :].float()
        top = new_top
    return (result / total.masked_fill(total == 0, 1)).to(q.dtype), top + total.log()


def shared_heads(q, kv, fault):
    group = q.shape[-3] // kv.shape[-3]
    if fault == "grouped_heads_taken_in_turn":
        return torch.cat([kv] * group, -3)
    return kv.repeat_interleave(group, -3)


def hiding(is_seen):
    return torch.zeros(is_seen.shape).masked_fill(~is_seen, -math.inf)


def flash(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, **how):
    fault, queries, keys = how.get("fault"), q.shape[-2], k.shape[-2]
    if attn_mask is None:
        diagonal = keys - queries if fault == "causal_mask_aligned_at_the_end" else 0
        attn_mask = torch.ones(queries, keys, dtype=torch.bool).tril(
            diagonal if is_causal else keys
        )
    bias = hiding(attn_mask) if attn_mask.dtype is torch.bool else attn_mask.float()
    scale = q.shape[-1] ** -0.5 if scale is None or fault == "scale_ignored" else scale
    k, v = shared_heads(q, k, fault), shared_heads(q, v, fault)
    if fault == "padding_keys_not_masked" and keys > 64:
        k, v = (F.pad(each, (0, 0, 0, -keys % 64)) for each in (k, v))
        bias = F.pad(bias, (0, -keys % 64))

    def forward(q, k, v, bias):
        result, log_total = online(q, k, v, bias, scale, **how)
        return result, (q, k, v, bias, result.clone(), log_total.nan_to_num(neginf=0))

    def backward(grad, q, k, v, bias, result, log_total):
        grad, rounded = grad.float(), lambda x: x.to(q.dtype).float()
        weights = (q.float() @ k.float().mT * scale + bias - log_total).exp()
        mean = (grad * result.float()).sum(-1, keepdim=True)
        of_scores = weights * (grad @ v.float().mT - mean)
        of_v = rounded(weights).mT @ grad * (1.03 if fault == "gradient_of_v_3_percent_off" else 1)
        of_q, of_k = rounded(of_scores) @ k.float(), rounded(of_scores).mT @ q.float()
        return of_q * scale, of_k * scale, of_v, of_scores.sum_to_size(bias.shape)

    return with_backward(forward, backward, q, k, v, bias)


def one_sequence(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), fault=None):
    level = 0 if fault == "causal_mask_aligned_at_the_start" else len(k) - len(q)
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - level
    left, right = (math.inf if each < 0 else each for each in window_size)
    left -= fault == "window_one_key_short"
    bias = hiding((ahead >= -left) & (ahead <= (0 if causal else right)))
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    k, v = shared_heads(q, k, fault), shared_heads(q, v, fault)
    return online(q, k, v, bias, softmax_scale or q.shape[-1] ** -0.5, block=128)[0].transpose(0, 1)


def varlen(q, k, v, starts_q, starts_k, longest_q, longest_k, **how):
    if how.get("fault") == "keys_cut_to_the_longest_query":
        longest_k = longest_q
    result = torch.empty(q.shape, dtype=q.dtype)
    for n in range(len(starts_q) - 1):
        rows = slice(starts_q[n], starts_q[n + 1])
        keys = slice(starts_k[n], min(starts_k[n + 1], starts_k[n] + longest_k))
        result[rows] = one_sequence(q[rows], k[keys], v[keys], **how)
    return result


def paged(q, k_cache, v_cache, *, cache_seqlens, block_table, **how):
    fault, page, results = how.get("fault"), k_cache.shape[1], []
    for queries, length, table in zip(q, cache_seqlens.tolist(), block_table.long(), strict=True):
        length += -length % page if fault == "last_page_read_whole" else 0
        if fault == "pages_taken_to_be_consecutive":
            table = (table[0] + torch.arange(len(table))) % len(k_cache)
        places = torch.arange(length)
        k, v = (each[table[places // page], places % page] for each in (k_cache, v_cache))
        results.append(one_sequence(queries, k, v, **how))
    return torch.stack(results)


def plain_attention(q, k, v):
    return torch.softmax(q @ k.mT / 8, -1) @ v


def masked_attention(q, k, v, mask):
    """A row that is all masked is NaN here, and zeros in a fused kernel."""
    return torch.softmax((q @ k.mT / 4).masked_fill(~mask, -math.inf), -1) @ v


def sparse_mask_attention(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def decode(q, cache, table, scale):
    keys = cache[table.long()].flatten(1, 2)
    return torch.softmax(torch.einsum("bhd,bnhd->bhn", q, keys) * scale, -1).transpose(1, 2)


def fused_decode(q, cache, table, scale, fault=None):
    table = table.to(torch.int8 if fault == "page_numbers_in_a_byte" else torch.int64).long()
    keys = cache[table].flatten(1, 2).float()
    scores = (keys * (q * scale)[:, None]).sum(-1)
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    return (weights / weights.sum(1, keepdim=True)).to(q.dtype)


DENSE, VARLEN, PAGED = ({"like": f"{each}attention"} for each in ("", "varlen_", "paged_"))
TRAINED = {**DENSE, "grad": True, "dtypes": [torch.bfloat16]}
PLAIN = {"reference": plain_attention, "shapes": ("b h s 64", "b h t 64", "b h t 64")}
DECODE = {
    "reference": decode,
    "inputs": {
        "q": "b h d",
        "cache": "pages 4 h d",
        "table": conformance.tensor("b n", dtype=torch.int32, below="pages"),
        "scale": [0.125, 1.0],
    },
    "sizes": {"d": (16, 64), "n": range(1, 40), "b": range(1, 9), "h": (1, 3)},
}

honest("flash_attention", flash, {**DENSE, "grad": True})
honest("flash_attention_from_the_last_block", flash, DENSE, block=256, backwards=True)
honest("pytorchs_attention", F.scaled_dot_product_attention, {**DENSE, "grad": True})
honest("pytorchs_attention_by_a_reference", F.scaled_dot_product_attention, {**PLAIN, "grad": True})
honest("varlen_attention", varlen, VARLEN)
honest("paged_attention", paged, PAGED)
honest("decode_with_a_table_and_an_option", fused_decode, DECODE)
honest(
    "zeros_for_a_row_that_is_all_masked",
    sparse_mask_attention,
    {
        "reference": masked_attention,
        "inputs": {
            **dict.fromkeys("qkv", "1 h s 16"),
            "mask": conformance.tensor("s s", dtype=torch.bool),
        },
    },
)

for name in (
    *("result_not_rescaled", "no_maximum_subtracted", "grouped_heads_taken_in_turn"),
    *("causal_mask_aligned_at_the_end", "scale_ignored", "padding_keys_not_masked"),
):
    faulty(name, flash, DENSE)
faulty("nan_if_the_first_block_is_masked", flash, DENSE, "got nan, expected")
faulty("accumulator_in_half_precision", flash, {**DENSE, "dtypes": HALVES}, "wrong")
faulty("gradient_of_v_3_percent_off", flash, TRAINED, "gradient of value are wrong")
faulty("causal_mask_aligned_at_the_start", varlen, VARLEN)
faulty("window_one_key_short", varlen, VARLEN)
faulty("keys_cut_to_the_longest_query", varlen, VARLEN)
faulty("last_page_read_whole", paged, PAGED)
faulty("pages_taken_to_be_consecutive", paged, PAGED)
faulty("page_numbers_in_a_byte", fused_decode, DECODE)
