"""Attention over a dense batch, over packed sequences, and over a paged cache."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.specs.foreign.common import foreign, options, size_up_to, values_by_name

_HEAD_SIZES = (64, 64, 16, 32, 128, 128, 8, 40, 80, 96, 256)
_LENGTHS = (16, 1, 2, 3, 7, 17, 32, 33, 63, 64, 65, 127, 128, 129, 200, 256, 257)
_LONG_LENGTHS = (512, 513, 1025, 2048, 4097)
_MOST_SCORES, _MOST_ELEMENTS = 140_000, 270_000
_SCALES = (None, None, None, None, 0.25, 1.0)
_EVERYTHING = (-1, -1)
_WINDOWS = (*[_EVERYTHING] * 5, (15, 0), (64, 0), (3, 5), (0, 0))


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """Heads come before tokens. A query that may see no key gets zeros."""
    group = query.shape[-3] // key.shape[-3]
    key, value = (each.repeat_interleave(group, -3) for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    is_blind = (bias == -math.inf).all(-1, keepdim=True)
    weights = (scores + bias.masked_fill(is_blind, 0)).softmax(-1)
    return weights.masked_fill(is_blind, 0) @ value


def _bias(is_seen: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(is_seen.shape).masked_fill(~is_seen, -math.inf)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is None:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
        attn_mask = attn_mask.tril() if is_causal else attn_mask
    bias = _bias(attn_mask, query) if attn_mask.dtype is torch.bool else attn_mask
    return _attend(query, key, value, bias, scale)


def _one_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _EVERYTHING,
) -> Tensor:
    """Tokens come before heads, and the last query is level with the last key."""
    keys, queries = (torch.arange(-len(each), 0, device=q.device) for each in (k, q))
    ahead = keys - queries[:, None]
    left, right = (math.inf if each < 0 else each for each in window_size)
    bias = _bias((ahead >= -left) & (ahead <= (0 if causal else right)), q)
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    return _attend(q, k, v, bias, softmax_scale).transpose(0, 1)


def _varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **how: Any,
) -> Tensor:
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    sequences = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    return torch.cat([_one_sequence(*each, **how) for each in sequences])


def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_seqlens: Tensor,
    block_table: Tensor,
    **how: Any,
) -> Tensor:
    results = []
    for queries, length, pages in zip(q, cache_seqlens.tolist(), block_table, strict=True):
        k, v = (each[pages.long()].flatten(0, 1)[:length] for each in (k_cache, v_cache))
        results.append(_one_sequence(queries, k, v, **how))
    return torch.stack(results)


def _heads(draw: Draw) -> tuple[int, int, int]:
    """Those of the queries, those of the keys, and the size of each."""
    shared = draw.size("key heads", (1, 1, 2, 3), most=4)
    group = draw.choice("query heads for each", (1, 1, 1, 2, 4, 3))
    return shared * group, shared, draw.choice("head size", _HEAD_SIZES)


def _lengths(draw: Draw, heads: int, size: int, label: str = "", least: int = 1) -> tuple[int, int]:
    """Of the queries and of the keys, in each of so many `heads`."""
    share = 1 if draw.flag("long", one_in=5) else 4
    longest, scores = _MOST_ELEMENTS // (share * heads * size), _MOST_SCORES // (share * heads)
    if draw.flag("other keys than queries", one_in=3):
        keys = size_up_to(draw, f"keys{label}", (*_LENGTHS, *_LONG_LENGTHS * 2), longest)
        most = min(scores // keys, longest)
        return size_up_to(draw, f"queries{label}", (*_LENGTHS, least), most, least), keys
    most = min(math.isqrt(scores), longest)
    tokens = size_up_to(draw, f"tokens{label}", (*_LENGTHS, least), most, least)
    return tokens, tokens


def _operands(draw: Draw, names: str, q: tuple[int, ...], kv: tuple[int, ...]) -> list[Recipe]:
    kinds = values_by_name(draw, names.split())
    return [
        draw.tensor(name, kv if number else q, values=kind, lead=not number)
        for number, (name, kind) in enumerate(kinds.items())
    ]


def _sliding_window(fill: values.Fill) -> Tensor:
    behind = fill.columns().new_tensor(range(fill.shape[-2]))[:, None] - fill.columns()
    return (behind >= 0) & (behind < 24)


def _padding(fill: values.Fill) -> Tensor:
    """Each row hides a run at one end. Some hide everything."""
    return values.masked(values.Fill(fill.shape, torch.float32, fill.generator)).isfinite()


def _attention_cases(draw: Draw) -> Arguments:
    heads, shared, size = _heads(draw)
    batch = draw.size("batch", (1, 1, 2, 3), most=4)
    queries, keys = _lengths(draw, batch * heads, size)
    tensors = _operands(
        draw, "query key value", (batch, heads, queries, size), (batch, shared, keys, size)
    )
    kwargs = options(draw, scale=_SCALES) | ({"enable_gqa": True} if heads != shared else {})
    mask = draw.choice("mask", (None, None, "causal", "causal", "window", "padding", "bias"))
    if mask == "causal":
        kwargs["is_causal"] = True
    elif mask:
        leading = draw.choice("mask is for each", {"call": (1, 1), "head": (batch, heads)})
        kind = {"window": _sliding_window, "padding": _padding, "bias": values.masked}[mask]
        dtype = None if mask == "bias" else torch.bool
        kwargs["attn_mask"] = draw.tensor("attn_mask", (*leading, queries, keys), dtype, kind)
    return call(*tensors, **kwargs)


def _flash_options(draw: Draw) -> dict[str, Any]:
    return options(draw, softmax_scale=_SCALES, causal=(False, True), window_size=_WINDOWS)


def _int32(draw: Draw, name: str, shape: tuple[int, ...], kind: values.Values) -> Recipe:
    return draw.tensor(name, shape, torch.int32, kind, layout="contiguous")


def _varlen_cases(draw: Draw) -> Arguments:
    heads, shared, size = _heads(draw)
    count = draw.size("sequences", (2, 1, 3, 4), most=4)
    # All but the first may be empty.
    lengths = [_lengths(draw, count * heads, size, f" {n}", int(n == 0)) for n in range(count)]
    queries, keys = zip(*lengths, strict=True)
    tensors = _operands(draw, "q k v", (sum(queries), heads, size), (sum(keys), shared, size))
    starts = [
        _int32(draw, name, (count + 1,), values.listed(0, *itertools.accumulate(each)))
        for name, each in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys))
    ]
    return call(*tensors, *starts, max(queries), max(keys), **_flash_options(draw))


def _paged_cases(draw: Draw) -> Arguments:
    heads, shared, size = _heads(draw)
    batch = draw.size("batch", (2, 1, 3), most=4)
    page = draw.choice("page size", (16, 16, 256, 256, 32, 64, 1))
    room = _MOST_ELEMENTS // (page * shared * size)
    pages = size_up_to(draw, "pages", (4, 1, 2, 7, 16, 33), room)
    most = _MOST_ELEMENTS // (page * heads * size)
    width = size_up_to(draw, "pages for each sequence", (2, 1, 3, 4, 9, 17), most)
    queries = draw.size("queries", (1, 1, 1, 2, 5), most=8)
    tensors = _operands(
        draw, "q k_cache v_cache", (batch, queries, heads, size), (pages, page, shared, size)
    )
    return call(
        *tensors,
        cache_seqlens=_int32(draw, "cache_seqlens", (batch,), values.between(1, width * page)),
        block_table=_int32(draw, "block_table", (batch, width), values.below(pages)),
        **_flash_options(draw),
    )


def _even_offsets(name: str, offsets: Recipe, tokens: Recipe, longest: int) -> values.Values:
    count, total = offsets.shape[0] - 1, tokens.shape[0]
    if not 0 < total <= count * longest:
        raise ValueError(f"{count} sequences of at most {name}={longest} are not {total} tokens")
    return values.listed(*(total * n // count for n in range(count + 1)))


def _varlen_fill(**call: Any) -> dict[str, values.Values]:
    return {
        f"cu_seqlens_{x}": _even_offsets(
            f"max_seqlen_{x}", call[f"cu_seqlens_{x}"], call[x], call[f"max_seqlen_{x}"]
        )
        for x in "qk"
    }


def _paged_fill(k_cache: Recipe, block_table: Recipe, **_: Any) -> dict[str, values.Values]:
    pages, page = k_cache.shape[:2]
    lengths = values.between(1, block_table.shape[-1] * page)
    return {"cache_seqlens": lengths, "block_table": values.below(pages)}


def _typical_attention(draw: Draw, rows: int, width: int) -> Arguments:
    shape = 1, width // 128, rows // 3, 64
    return call(*_operands(draw, "query key value", shape, shape))


def _typical_varlen(draw: Draw, rows: int, width: int) -> Arguments:
    shape = rows, width // 128, 64
    starts = [_int32(draw, f"cu_seqlens_{x}", (5,), values.offsets(rows)) for x in "qk"]
    return call(*_operands(draw, "q k v", shape, shape), *starts, rows // 2, rows // 2)


def _typical_paged(draw: Draw, rows: int, width: int) -> Arguments:
    heads, pages = width // 128, rows // 16
    return call(
        *_operands(draw, "q k_cache v_cache", (8, 1, heads, 64), (8 * pages, 16, heads, 64)),
        cache_seqlens=_int32(draw, "cache_seqlens", (8,), values.between(1, rows)),
        block_table=_int32(draw, "block_table", (8, pages), values.below(8 * pages)),
    )


foreign("attention", reference=_attention, cases=_attention_cases, typical=_typical_attention)
foreign(
    "varlen_attention",
    reference=_varlen_attention,
    cases=_varlen_cases,
    fill=_varlen_fill,
    typical=_typical_varlen,
)
foreign(
    "paged_attention",
    reference=_paged_attention,
    cases=_paged_cases,
    fill=_paged_fill,
    typical=_typical_paged,
)
