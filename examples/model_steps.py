"""The unchanged models that `faster_models.py` times. Without a GPU they are tiny.

Each function in `MODELS` returns a model with random weights, and the function of it that a step
computes. That is a loss, unless the model is in evaluation mode.
"""

from functools import partial

import torch
import transformers

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def under_autocast(**inputs):
    def loss(model):
        with torch.autocast(DEVICE, DTYPE, enabled=ON_GPU):
            return model(**inputs).loss

    return loss


def decoder(kind, batch, **sizes):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8} if ON_GPU else {}
    tiny = TINY | {"vocab_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **(sizes | heads if ON_GPU else tiny))
    tokens = torch.randint(config.vocab_size, (batch, 2048 if ON_GPU else 8))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    return model, lambda model: model(tokens, labels=tokens, use_cache=False).loss


llama = partial(decoder, "llama", 8, hidden_size=2048, intermediate_size=5632, num_hidden_layers=4)
qwen3 = partial(decoder, "qwen3", hidden_size=1024, intermediate_size=3072, num_hidden_layers=8)


def prefill():
    model = llama()[0].eval()
    tokens = torch.randint(model.config.vocab_size, (8, 2048) if ON_GPU else (2, 8))
    return model, lambda model: model(tokens, use_cache=False).logits


def generating(**options):
    """Its result is the first token's logits, as rounding soon changes a random model's tokens."""
    model, count = qwen3(4)[0].eval(), 32 if ON_GPU else 2
    prompt = torch.randint(model.config.vocab_size, (4, 128 if ON_GPU else 4))
    options |= {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

    def generated(model):
        return model.generate(prompt, **options).logits[0]

    return model, generated


def bert():
    tiny = TINY | {"vocab_size": 96, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**no_dropout, **{} if ON_GPU else tiny)
    tokens = torch.randint(config.vocab_size, (32, 384) if ON_GPU else (2, 8))
    return transformers.BertForMaskedLM(config), under_autocast(input_ids=tokens, labels=tokens)


def classifier(kind, batch, settings=(), **tiny):
    settings = dict(settings, num_labels=1000)
    config = transformers.AutoConfig.for_model(kind, **settings, **{} if ON_GPU else tiny)
    model = transformers.AutoModelForImageClassification.from_config(config)
    images = torch.randn((batch, 3, 224, 224) if ON_GPU else (2, 3, 16, 16))
    images = images.to(memory_format=torch.channels_last)
    loss = under_autocast(pixel_values=images, labels=torch.randint(1000, (len(images),)))
    return model.to(memory_format=torch.channels_last), loss


def convnext():
    tiny = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
    config = transformers.ConvNextConfig(layer_scale_init_value=0.1, **{} if ON_GPU else tiny)
    images = torch.randn((64, 3, 224, 224) if ON_GPU else (2, 3, 16, 16), dtype=DTYPE)
    model = transformers.ConvNextModel(config).to(DTYPE).eval()
    return model, lambda model: model(images).pooler_output


def whisper():
    width, layers, heads, frames = (768, 12, 12, 1500) if ON_GPU else (32, 1, 2, 8)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    config = transformers.WhisperConfig(
        d_model=width,
        max_source_positions=frames,
        **{f"{part}_{name}": sizes[name] for part in ("encoder", "decoder") for name in sizes},
    )
    sound = torch.randn(16 if ON_GPU else 2, config.num_mel_bins, 2 * frames)
    words = torch.randint(config.vocab_size, (len(sound), 128 if ON_GPU else 2))
    loss = under_autocast(input_features=sound, labels=words, use_cache=False)
    return transformers.WhisperForConditionalGeneration(config), loss


def efficientnet():
    """The smallest of the family."""
    width = 1.0 if ON_GPU else 0.125
    sizes = {"width_coefficient": width, "depth_coefficient": 1.0, "hidden_dim": int(1280 * width)}
    steady = {"dropout_rate": 0.0, "drop_connect_rate": 0.0}
    tiny = {"num_block_repeats": [1] * 7, "strides": [1] * 7}
    return classifier("efficientnet", 256, sizes | steady, **tiny)


def hubert():
    drops = "hidden", "activation", "attention", "final"
    steady = {f"{each}_dropout": 0.0 for each in drops} | {"layerdrop": 0.0, "mask_time_prob": 0.0}
    tiny = TINY | {"num_attention_heads": 2, "conv_dim": [8] * 7}
    config = transformers.HubertConfig(
        ctc_loss_reduction="mean", **steady, **{} if ON_GPU else tiny
    )
    sound = torch.randn((32, 160_000) if ON_GPU else (2, 2000))
    letters = torch.randint(1, config.vocab_size, (len(sound), 100 if ON_GPU else 2))
    return transformers.HubertForCTC(config), under_autocast(input_values=sound, labels=letters)


MODELS = {
    "llama": llama,
    "llama, prefill": prefill,
    "qwen3": partial(qwen3, 8),
    "qwen3, batch 2": partial(qwen3, 2),
    "qwen3, generate": generating,
    "qwen3, static cache": partial(generating, cache_implementation="static"),
    "mixtral": partial(
        decoder, "mixtral", 4, hidden_size=1024, intermediate_size=2048, num_hidden_layers=4
    ),
    "bert": bert,
    "resnet": partial(classifier, "resnet", 96, embedding_size=8, hidden_sizes=[16], depths=[1]),
    "vit": partial(classifier, "vit", 64, image_size=16, num_attention_heads=2, **TINY),
    "convnext, forward": convnext,
    "whisper": whisper,
    "granite": partial(
        decoder, "granite", 8, hidden_size=2048, intermediate_size=8192, num_hidden_layers=4
    ),
    "efficientnet": efficientnet,
    "hubert": hubert,
}
