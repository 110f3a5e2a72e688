"""A Llama and a ConvNeXt of `transformers`, run on their own weights by our fused ops.

Plain products and attention stay PyTorch's.
"""

import torch
import torch.nn.functional as F

import tuned_kernels as kernels


def llama(model, tokens, past=None):
    """The logits. `past` holds each layer's keys and values, for a step of one new token."""
    return model.lm_head(_llama_body(model.model, tokens, past))


def _llama_body(body, tokens, past):
    """Its activations are freed when it returns, before the logits need their room."""
    batch, length = tokens.shape
    start = past[0][0].shape[2] if past else 0
    hidden, residual = body.embed_tokens(tokens), None
    positions = torch.arange(start, start + length, device=tokens.device)[None]
    cos, sin = (table[:, None] for table in body.rotary_emb(hidden, positions))

    def normed(norm, hidden, residual):
        rest = hidden.shape[-1:], norm.weight, norm.variance_epsilon
        if residual is None:
            return kernels.rms_norm(hidden, *rest), hidden
        return kernels.add_rms_norm(hidden, residual, *rest)

    for number, layer in enumerate(body.layers):
        attention, mlp = layer.self_attn, layer.mlp
        hidden, residual = normed(layer.input_layernorm, hidden, residual)
        query, key, value = (
            projection(hidden).view(batch, length, -1, attention.head_dim).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        query, key = kernels.rope(query, cos, sin), kernels.rope(key, cos, sin)
        if past:
            key, value = (
                torch.cat(pair, 2) for pair in zip(past[number], (key, value), strict=True)
            )
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=not past, enable_gqa=True
        )
        hidden = attention.o_proj(mixed.transpose(1, 2).reshape(batch, length, -1))
        hidden, residual = normed(layer.post_attention_layernorm, hidden, residual)
        hidden = mlp.down_proj(kernels.silu_mul(mlp.gate_proj(hidden), mlp.up_proj(hidden)))
    return normed(body.norm, hidden, residual)[0]


def llama_loss(model, tokens):
    """The logits stay in their own dtype, and no probability is ever stored."""
    following = F.pad(tokens[:, 1:], (0, 1), value=-100)
    return kernels.cross_entropy(llama(model, tokens).flatten(0, 1), following.flatten())


def convnext(model, images):
    """The pooled features. Throughout, `x` is [batch, height, width, channels]."""

    def normed(norm, x):
        return kernels.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)

    def convolved(conv, x, function):
        options = conv.stride, conv.padding, conv.dilation, conv.groups
        return function(x.permute(0, 3, 1, 2), conv.weight, conv.bias, *options).permute(0, 2, 3, 1)

    stem = model.embeddings
    x = normed(stem.layernorm, stem.patch_embeddings(images).permute(0, 2, 3, 1))
    for stage in model.encoder.stages:
        if len(stage.downsampling_layer):
            norm, conv = stage.downsampling_layer
            x = convolved(conv, normed(norm, x), F.conv2d)
        for block in stage.layers:
            hidden = normed(block.layernorm, convolved(block.dwconv, x, kernels.conv2d))
            hidden = kernels.linear_act(hidden, block.pwconv1.weight, block.pwconv1.bias, "gelu")
            x = kernels.mul_add(block.pwconv2(hidden), block.layer_scale_parameter, x)
    return normed(model.layernorm, kernels.mean(x, (1, 2)))
