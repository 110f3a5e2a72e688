"""Real models give the same results under `enable`."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

import tuned_kernels as kernels

pytestmark = pytest.mark.slow

_PROMPT = "The kernel was wrong on"


def _llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, initializer_range=0.1, **sizes, **heads)
    return transformers.LlamaForCausalLM(config), torch.randint(200, (2, 12))


def _with_and_without(model, tokens, new_tokens):
    def run():
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        mask = torch.ones_like(tokens)
        found = model.generate(tokens, attention_mask=mask, max_new_tokens=new_tokens, **options)
        return found.sequences, torch.stack(found.logits)

    model.eval()
    with kernels.enable(device="cpu") as routed:
        greedy, logits = run()
    right_greedy, right_logits = run()
    assert torch.equal(greedy, right_greedy)
    torch.testing.assert_close(logits, right_logits, rtol=1e-4, atol=1e-4)
    return routed


def test_distilgpt2_gives_the_same_logits_and_tokens():
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        _PROMPT, return_tensors="pt"
    ).input_ids
    # Mapped from their file, its weights are not even aligned to their elements. Copies are.
    model = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(name))
    routed = _with_and_without(model, tokens, 2)
    passes, layers = 2, 6
    assert routed.calls["addmm"] == passes * layers * 4
    assert routed.calls["layer_norm"] == passes * (2 * layers + 1)
    assert routed.calls["embedding"] == passes * 2
    assert routed.calls["mm"] == routed.calls["argmax"] == passes
    assert not routed.declined.keys() & {"addmm", "mm", "layer_norm", "add", "mul", "tanh"}


def test_a_llama_gives_the_same_logits_and_tokens():
    routed = _with_and_without(*_llama(), 6)
    assert routed.calls["silu"] == 6 * 2
    assert routed.calls["mean"] == routed.calls["rsqrt"] == 6 * 5
    assert routed.calls.keys() >= {"mm", "embedding", "cat", "neg", "mul", "add", "pow", "cos"}


def _losses(model, loss):
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        (value := loss(model)).backward()
        optimizer.step()
        curve.append(value.item())
    return curve


def test_training_follows_the_same_loss_curve():
    model, tokens = _llama()

    def plain(model):
        return model(tokens, labels=tokens).loss

    right = _losses(copy.deepcopy(model), plain)
    assert right[-1] < right[0] / 2
    with kernels.enable(device="cpu") as routed:
        assert _losses(copy.deepcopy(model), plain) == pytest.approx(right, rel=1e-3)
    for op in ("log_softmax", "log_softmax_backward", "embedding"):
        assert routed.calls[op] == 8
    assert routed.calls["silu_backward"] == 8 * 2


def test_the_example_runs(python):
    if torch.cuda.is_available():
        pytest.skip("on a GPU it is a benchmark, and takes minutes")
    example = Path(__file__).parents[2] / "examples/faster_models.py"
    skipped = (f"--skip={way}" for way in ("compile", "patch+compile"))
    swaps, _, table = python(example, "--only=llama", *skipped).stdout.partition("on the emulator")
    assert "gated_mlp" in swaps
    ways = [line.split()[0] for line in table.strip().splitlines()]
    assert ways == ["eager", "patch", "enable", "enable+workload"]
