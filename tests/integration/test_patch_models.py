"""`patch` on unchanged models of `transformers`, and in the tools that people train them with."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from ops_run import ops_run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tuned_kernels as kernels
from tuned_kernels.runtime.op import Op

pytestmark = pytest.mark.slow

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 96, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
_DECODER = {"rms_norm", "add_norm", "gated_mlp", "rope", "loss"}
_PLAIN = {"layer_norm", "add_norm", "linear_act", "loss"}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
# Each has its options, and the kinds of layer that must be swapped.
ARCHITECTURES = {
    "llama": (_GROUPED, _DECODER),
    "qwen3": (_GROUPED, _DECODER),
    "gemma2": ({**_GROUPED, "final_logit_softcapping": 2.0}, _DECODER),
    "granite": ({**_GROUPED, "logits_scaling": 4.0}, _DECODER),
    "phi3": ({"partial_rotary_factor": 0.5}, _DECODER),
    "mixtral": ({**_GROUPED, "num_local_experts": 4}, _DECODER - {"gated_mlp"} | {"experts"}),
    "cohere": (_GROUPED, {"layer_norm", "gated_mlp", "rope", "loss"}),
    "gpt_neox": ({"use_parallel_residual": False}, {*_PLAIN, "rope"}),
    "bert": ({"is_decoder": True}, _PLAIN),
}
# The start of the name of an op that each kind must run.
_OPS = {"rms_norm": "rms_norm", "layer_norm": "layer_norm", "rope": "rope", "loss": "cross_entropy"}
_OPS |= {"add_norm": ("add_rms_norm", "add_layer_norm")}
_LOSS_IN_TRAINING = "cross_entropy_backward/with_losses"


def made(name, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **_SIZES, **ARCHITECTURES[name][0])
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    for each in model.parameters():
        if each.ndim == 1:  # Ones and zeros would hide a norm's weight.
            each.data += 0.3 * torch.randn_like(each)
    return model, torch.randint(1, 96, (2, 8), device=device)


def step(model, tokens):
    model.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss, {n: x.grad for n, x in model.named_parameters() if x.grad is not None}


def greedy(model, tokens):
    options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "pad_token_id": 0}
    return model.generate(tokens, max_new_tokens=3, **options)


def assert_close(got, right):
    torch.testing.assert_close(got, right, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_losses_gradients_and_greedy_tokens_are_the_same(name, device):
    own, tokens = made(name, device)
    report = kernels.patch(patched := copy.deepcopy(own), device=device)
    assert set(report.swapped) == {"linear", *ARCHITECTURES[name][1]}, report
    assert not report.left, report
    with ops_run() as ran:
        assert_close(step(patched, tokens), step(own, tokens))
    for kind in _OPS.keys() & report.swapped:
        assert any(op.startswith(_OPS[kind]) for op in ran), kind
    assert torch.equal(greedy(patched, tokens), greedy(own, tokens))


def test_a_pretrained_model_gives_the_same(device):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer("The kernel was wrong on", return_tensors="pt").input_ids.to(device)
    # Mapped from their file, its weights are not aligned, and are left to PyTorch. Copies are.
    own = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    patched, right = copy.deepcopy(own), step(own, tokens)
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    assert f"```text\n{kernels.patch(patched, device=device)}\n```" in readme
    with ops_run() as ran:
        torch.testing.assert_close(step(patched, tokens), right, rtol=1e-3, atol=1e-3)
    assert (ran["layer_norm"], ran["add_layer_norm"], ran["gelu"]) == (7, 6, 6)
    expected = greedy(own, tokens)
    kernels.patch(own, device=device)
    assert torch.equal(greedy(patched, tokens), expected)
    assert torch.equal(greedy(own, tokens), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_resnet_trains_and_evaluates_the_same(layout, device):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[2])
    own = transformers.ResNetForImageClassification(config).to(device, memory_format=layout)
    report = kernels.patch(patched := copy.deepcopy(own), device=device)
    assert report.swapped == {"batch_norm": 8, "norm_act": 7, "residual": 2, "linear": 1}
    assert not report.left
    images = torch.randn(2, 3, 16, 16, device=device).contiguous(memory_format=layout)

    def outcome(model):
        logits = model(images).logits
        return logits, torch.autograd.grad(logits.square().sum(), [*model.parameters()])

    for training in (True, False):
        with torch.backends.cudnn.flags(allow_tf32=False):
            right = outcome(own.train(training))
            with ops_run() as ran, torch.autograd.profiler.profile() as profile:
                got = outcome(patched.train(training))
        assert_close((got, patched.state_dict()), (right, own.state_dict()))
        assert ran["batch_norm_act"] == ran["channel_norm_backward"] == 8
        # One ReLU runs once, on one element, to show the dtype of its result.
        steps = [x.name for x in profile.function_events if x.name.endswith(("relu", "batch_norm"))]
        assert steps == ["aten::relu"] * training


def test_a_convnext_in_a_half_type_gives_the_same_at_every_call(device):
    torch.manual_seed(0)
    config = transformers.ConvNextConfig(
        hidden_sizes=[8, 16], depths=[1, 1], num_stages=2, layer_scale_init_value=1.0
    )
    own = transformers.ConvNextModel(config).to(device, torch.bfloat16).eval()
    report = kernels.patch(patched := copy.deepcopy(own), device=device)
    assert (report.swapped, report.left) == ({"layer_norm": 5, "depthwise": 2, "linear_act": 2}, {})
    with torch.no_grad():
        for _ in range(70):  # The later ones take fast paths.
            images = torch.randn(2, 3, 16, 16, device=device, dtype=torch.bfloat16)
            got, right = (each(images).last_hidden_state for each in (patched, own))
            assert got.stride() == right.stride()
            assert (got - right).norm() < 0.03 * right.norm()


@pytest.fixture
def llamas(device):
    own, tokens = made("llama", device)
    kernels.patch(patched := copy.deepcopy(own.train()), device=device)
    return own, patched, tokens


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(llamas, reentrant):
    own, patched, tokens = llamas
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(patched, tokens), step(own, tokens))


def test_autocast(llamas, device):
    own, patched, tokens = llamas
    with torch.autocast(device.type, torch.bfloat16), ops_run() as ran:
        (loss, grads), (right_loss, right_grads) = step(patched, tokens), step(own, tokens)
    assert ran.keys() >= {"rms_norm", "silu_mul", "rope", _LOSS_IN_TRAINING}
    torch.testing.assert_close(loss, right_loss, rtol=0.01, atol=0)
    assert all((grads[n] - x).norm() < 0.05 * x.norm() for n, x in right_grads.items())


@pytest.mark.parametrize("patches_first", [False, True])
def test_lora(llamas, device, patches_first):
    own, patched, tokens = llamas

    def adapted(model):
        torch.manual_seed(1)
        targets = ["q_proj", "gate_proj", "lm_head"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ours = adapted(patched if patches_first else copy.deepcopy(own))
    if not patches_first:
        assert "wrapped or quantised" in str(kernels.patch(ours, device=device).left["loss"])
    with ops_run() as ran:
        assert_close(step(ours, tokens), step(adapted(own), tokens))
    assert ran["silu_mul"] == 1


def test_the_trainer_with_gradient_accumulation(llamas, device, tmp_path):
    *models, tokens = llamas
    labels = tokens.cpu().masked_fill(torch.arange(8) < torch.tensor([[2], [5]]), -100)
    rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens.cpu(), labels, strict=True)] * 2
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
    )
    with ops_run() as ran:
        own, patched = (transformers.Trainer(x, arguments, train_dataset=rows) for x in models)
        assert patched.train().training_loss == pytest.approx(own.train().training_loss, rel=1e-5)
    assert ran[_LOSS_IN_TRAINING] == 4
    patched.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device)
    assert_close(loaded.state_dict(), models[0].state_dict())


@pytest.fixture
def one_rank(tmp_path, device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp(llamas, one_rank, finds_unused):
    own, patched, tokens = llamas
    ddp = torch.nn.parallel.DistributedDataParallel(patched, find_unused_parameters=finds_unused)
    for _ in range(2):
        loss, grads = step(ddp, tokens)
    assert_close(
        (loss, {n.removeprefix("module."): x for n, x in grads.items()}), step(own, tokens)
    )


def test_fsdp(llamas, one_rank, device):
    own, patched, tokens = llamas
    for each in (*patched.model.layers, patched):
        fully_shard(each, mesh=init_device_mesh(device.type, (1,)))
    with ops_run() as ran:
        loss, grads = step(patched, tokens)
    assert ran.keys() >= {"rms_norm", "silu_mul", "rope", _LOSS_IN_TRAINING}
    assert_close((loss, {n: x.full_tensor() for n, x in grads.items()}), step(own, tokens))
    assert "sharded" in str(kernels.patch(patched, device=device).left["rms_norm"])


@pytest.mark.parametrize("wrapper", ["lora", "ddp", "fsdp"])
def test_wrapped_linear_layers_under_autocast(llamas, one_rank, device, wrapper):
    def outcome(model, tokens):
        torch.manual_seed(1)
        if wrapper == "lora":
            config = peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        elif wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh(device.type, (1,)))
        with torch.autocast(device.type, torch.bfloat16):
            grads = step(model, tokens)[1].values()
        return [x.full_tensor() if wrapper == "fsdp" else x for x in grads]

    own, patched, tokens = llamas
    with ops_run() as ran:
        pairs = zip(outcome(patched, tokens), outcome(own, tokens), strict=True)
    assert ran["mixed_linear"]
    assert all((got - right).norm() < 0.05 * right.norm() for got, right in pairs)


def test_torch_compile_afterwards(llamas):
    own, patched, tokens = llamas
    patched.compile(fullgraph=True, backend="eager")
    with ops_run() as ran:
        assert_close(step(patched, tokens), step(own, tokens))
    assert not ran


def test_layers_share_the_plans_of_a_new_length_and_decoding_makes_none(device, monkeypatch):
    monkeypatch.setitem(_SIZES, "num_hidden_layers", 3)
    model, tokens = made("llama", device)
    kernels.patch(model, device=device)
    greedy(model, tokens)
    planned, remember = [], Op._remember
    monkeypatch.setattr(Op, "_remember", lambda op, x: planned.append(op.name) or remember(op, x))
    model.generate(tokens[:, :4], max_new_tokens=9, do_sample=False, pad_token_id=0)
    assert sorted(planned) == ["add_rms_norm", "rms_norm", "rope", "rope", "silu_mul"]
