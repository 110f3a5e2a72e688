"""Time unchanged models with and without `kernels.patch`. It needs `transformers`.

    python examples/patched_models.py [--only MODEL] [--skip WAY] [--json FILE]

The weights are random. Liger-Kernel joins in if it is installed and knows the architecture.
Without a GPU the models are tiny, and the times mean nothing.
"""

import argparse
import copy
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from faster_models import DEVICE, DTYPE, ON_GPU, RESULTS, measure

import tuned_kernels as kernels
from tuning_db import files

WAYS = ("patch", "enable", "compile", "patch+compile", "liger")
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def under_autocast(**inputs):
    def loss(model):
        with torch.autocast(DEVICE, DTYPE, enabled=ON_GPU):
            return model(**inputs).loss

    return loss


def decoder(kind, batch, **sizes):
    """Each of these returns a model, and the function of it that a step computes."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8} if ON_GPU else {}
    tiny = TINY | {"vocab_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **(sizes | heads if ON_GPU else tiny))
    tokens = torch.randint(config.vocab_size, (batch, 2048 if ON_GPU else 8))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    return model, lambda model: model(tokens, labels=tokens, use_cache=False).loss


qwen3 = partial(decoder, "qwen3", hidden_size=1024, intermediate_size=3072, num_hidden_layers=8)


def generating(**options):
    """Its result is the first token's logits, as rounding soon changes a random model's tokens."""
    model, count = qwen3(4)[0].eval(), 32 if ON_GPU else 2
    prompt = torch.randint(model.config.vocab_size, (4, 128 if ON_GPU else 4))
    options |= {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    return model, lambda model: model.generate(prompt, **options).logits[0]


def bert():
    tiny = TINY | {"vocab_size": 96, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**no_dropout, **{} if ON_GPU else tiny)
    tokens = torch.randint(config.vocab_size, (32, 384) if ON_GPU else (2, 8))
    return transformers.BertForMaskedLM(config), under_autocast(input_ids=tokens, labels=tokens)


def classifier(kind, batch, **tiny):
    config = transformers.AutoConfig.for_model(kind, num_labels=1000, **{} if ON_GPU else tiny)
    model = transformers.AutoModelForImageClassification.from_config(config)
    images = torch.randn((batch, 3, 224, 224) if ON_GPU else (2, 3, 16, 16))
    images = images.to(memory_format=torch.channels_last)
    loss = under_autocast(pixel_values=images, labels=torch.randint(1000, (len(images),)))
    return model.to(memory_format=torch.channels_last), loss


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


MODELS = {
    "llama": partial(
        decoder, "llama", 8, hidden_size=2048, intermediate_size=5632, num_hidden_layers=4
    ),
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
    "whisper": whisper,
}


def twin(model):
    """It shares the weights, so that it adds nothing to the peak memory of the others."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def run(name, skipped):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, loss = MODELS[name]()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def train(result):
        result.backward()
        optimizer.step()
        optimizer.zero_grad()

    finish = train if model.training else None
    if not finish:  # `generate` does its own compiling, when its cache is static.
        skipped = [*skipped, "compile", "patch+compile"]

    patched, start = twin(model), time.perf_counter()
    swaps = kernels.patch(patched, device=DEVICE)
    print(f"\n{name}, patched in {time.perf_counter() - start:.1f} s\n{swaps}", flush=True)
    ways = {
        "eager": (partial(loss, model), nullcontext),
        "patch": (partial(loss, patched), nullcontext),
        "enable": (partial(loss, model), partial(kernels.enable, device=DEVICE)),
        "compile": (partial(loss, torch.compile(model)), nullcontext),
        "patch+compile": (partial(loss, torch.compile(patched)), nullcontext),
    }
    found = measure({way: ways[way] for way in ways if way not in skipped}, finish)
    if ON_GPU and "liger" not in skipped and find_spec("liger_kernel"):
        from liger_kernel.transformers import monkey_patch

        # It changes the architecture's classes, so it comes after the others and not by turns.
        if apply := monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type):
            apply(model=model)
            found["liger"] = measure({"eager": ways["eager"]}, finish)["eager"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=MODELS, action="append")
    parser.add_argument("--skip", choices=WAYS, action="append", default=[])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.json:
        files.check(options.json, RESULTS)

    # Each model has a process of its own, which no other model's patches or caches have touched.
    spawn, results = multiprocessing.get_context("spawn"), {}
    machine = torch.cuda.get_device_name() if ON_GPU else "the emulator"
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in options.only or MODELS:
            ways = results[name] = pool.submit(run, name, options.skip).result()
            print(f"{'way':<15}{'ms':>9}{'× eager':>9}{'peak GiB':>10}   on {machine}")
            for way, each in ways.items():
                gain = ways["eager"]["ms"] / each["ms"]
                print(f"{way:<15}{each['ms']:>9.2f}{gain:>9.2f}{each['gib']:>10.2f}", flush=True)
            if options.json:
                record = {"gpu": machine, "torch": torch.__version__, "steps": results}
                files.write(options.json, f"{json.dumps(record, indent=1)}\n".encode(), RESULTS)


if __name__ == "__main__":
    main()
