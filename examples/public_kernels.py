"""Checks public kernels from Liger-Kernel, flash-linear-attention, torchao and PyTorch on a GPU.

pip install liger-kernel==0.8.7 fla-core==0.6.2 torchao==0.18.0
python examples/public_kernels.py                    # All of them, each in a process of its own.
python examples/public_kernels.py liger.group_norm   # One, with its whole report.

docs/results/public-kernels.md says what each finding means.
"""

import argparse
import ast
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import conformance
from conformance import tensor

BFLOAT16, BOTH = [torch.bfloat16], [torch.float32, torch.bfloat16]
PROBABILITIES = tensor("m n", between=(0, 1))
TARGETS = tensor("m", below="n", padding=-100)
# Each name has its kernel, and what `check` is told about it.
KERNELS = {}


def add(name, kernel, reference=None, **claims):
    # Wider rows take Triton minutes to compile, and most of these kernels refuse them.
    if "m n" in repr(claims):
        claims.setdefault("sizes", {"n": range(1, 5000)})
    KERNELS[name] = kernel, {"reference": reference, "dtypes": BOTH, "grad": True, **claims}


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def swiglu(gate, up):
    return F.silu(gate) * up


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attention(q, k, v):
    return torch.softmax(q @ k.mT / 8, -1) @ v


def liger():
    from liger_kernel.transformers import functional as ops

    def rope(q, k, cos, sin):
        tables = (torch.cat([each, each], -1)[None] for each in (cos, sin))
        return ops.liger_rope(q.clone(), k.clone(), *tables)  # It works in place.

    def sparsemax(x):
        ordered = x.sort(-1, descending=True).values
        counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
        return (x - ((ordered.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)).clamp(min=0)

    def loss(input, weight, target, bias=None, **options):
        return ops.liger_fused_linear_cross_entropy(input, weight, target, bias, **options)

    rows, weighted = {"shapes": "m n"}, {"shapes": ("m n", "n")}
    add("liger.softmax", ops.liger_softmax, lambda x: x.softmax(-1), **rows)
    add("liger.relu_squared", ops.liger_relu_squared, lambda x: x.relu().square(), **rows)
    add("liger.sparsemax", ops.liger_sparsemax, sparsemax, **rows)
    add("liger.swiglu", ops.liger_swiglu, swiglu, shapes=("m n", "m n"))
    add(
        "liger.geglu",
        ops.liger_geglu,
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        shapes=("m n", "m n"),
    )
    add(
        "liger.rms_norm",
        lambda x, weight: ops.liger_rms_norm(x, weight, 1e-5, in_place=False),
        rms_norm,
        **weighted,
    )
    add(
        "liger.fused_add_rms_norm",
        lambda x, residual, w: ops.liger_fused_add_rms_norm(x, residual, w, 1e-5, in_place=False),
        lambda x, residual, w: (rms_norm(x + residual, w), x + residual),
        shapes=("m n", "m n", "n"),
    )
    add(
        "liger.layer_norm",
        lambda x, weight, bias: ops.liger_layer_norm(x, weight, bias, 1e-5),
        layer_norm,
        shapes=("m n", "n", "n"),
    )
    add(
        "liger.group_norm",
        lambda x, weight, bias: ops.liger_group_norm(x, weight, bias, len(weight), 2, 1e-5),
        lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
        shapes=("b 2*c n", "2*c", "2*c"),
        sizes={"c": (1, 3), "n": range(1, 300), "b": (1, 2, 5)},
        dtypes=[torch.float32],
        repeats=False,
    )
    add(
        "liger.dyt",
        ops.liger_dyt,
        lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta,
        shapes=("m n", "1", "n", "n"),
    )
    add(
        "liger.rope",
        rope,
        lambda q, k, cos, sin: (rotated(q, cos, sin), rotated(k, cos, sin)),
        shapes=("b h s 2*d", "b 2 s 2*d", "s d", "s d"),
        sizes={"d": (16, 40), "h": 6, "b": (1, 2)},
        grad=False,
    )
    add(
        "liger.cross_entropy",
        ops.liger_cross_entropy,
        lambda logits, target: F.cross_entropy(logits, target),
        inputs={"logits": "m n", "target": TARGETS},
    )
    add(
        "liger.fused_linear_cross_entropy",
        loss,
        like="linear_cross_entropy",
        dtypes=BFLOAT16,
        only=lambda input, weight, target: len(weight) < 5000,
    )
    add(
        "liger.kl_div",
        lambda logs, p: ops.liger_kl_div(logs, p, reduction="sum"),
        lambda logs, p: F.kl_div(logs, p.detach(), reduction="sum"),
        inputs={"logs": tensor("m n", between=(-math.inf, 0)), "p": PROBABILITIES},
        dtypes=[torch.float32],
    )


def fla():
    from fla import ops
    from fla.modules import causal_conv1d, fused_cross_entropy, rotary, token_shift
    from fla.modules.norm import fused_norm_gate, l2norm

    def recurrence(x, log_gates):
        state, states = 0, []
        for value, gate in zip(x.unbind(1), log_gates.exp().unbind(1), strict=True):
            states.append(state := gate * state + value)
        return torch.stack(states, 1)

    def convolution(x, weight):
        padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
        return F.conv1d(padded, weight[:, None], groups=len(weight)).mT

    add(
        "fla.l2norm",
        l2norm.l2norm,
        lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt(),
        shapes="m n",
    )
    add(
        "fla.rms_norm_gated",
        lambda x, gate, weight: fused_norm_gate.rms_norm_gated(x, gate, weight, None, eps=1e-5),
        lambda x, gate, weight: rms_norm(x, weight) * F.silu(gate),
        shapes=("m n", "m n", "n"),
    )
    add(
        "fla.cross_entropy",
        lambda logits, target: fused_cross_entropy.cross_entropy_loss(logits, target)[0],
        lambda logits, target: F.cross_entropy(logits.float(), target, reduction="none"),
        inputs={"logits": "m n", "target": TARGETS},
    )
    add(
        "fla.rotary_embedding",
        rotary.rotary_embedding,
        lambda x, cos, sin: rotated(x, cos.detach()[:, None], sin.detach()[:, None]),
        shapes=("b t h 2*d", "t d", "t d"),
        sizes={"d": (16, 40), "h": 3, "b": (1, 2)},
    )
    add(
        "fla.token_shift",
        token_shift.token_shift,
        lambda x: F.pad(x, (0, 0, 1, -1)) - x,
        shapes="b t d",
        sizes={"d": (64, 200), "b": (1, 2)},
    )
    add(
        "fla.causal_conv1d",
        lambda x, weight: causal_conv1d.causal_conv1d(x, weight)[0],
        convolution,
        shapes=("b t d", "d 4"),
        sizes={"d": (64, 200), "b": (1, 2)},
        dtypes=BFLOAT16,
    )
    add(
        "fla.fused_recurrent_hgrn",
        lambda x, log_gates: ops.fused_recurrent_hgrn(x, log_gates)[0],
        recurrence,
        inputs={"x": "b t d", "log_gates": tensor("b t d", between=(-math.inf, 0))},
        sizes={"d": (64, 200), "b": (1, 2), "t": range(1, 40)},
    )


def torchao():
    from torchao.kernel import blockwise_quantization as blockwise
    from torchao.prototype.blockwise_fp8_training import kernels as training

    def by_tiles(x):
        tiles = x.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        return (tiles / scales).reshape(x.shape).to(torch.float8_e4m3fn), scales[:, 0, :, 0]

    def dequantised(steps, scales):
        return steps.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)

    blocks = {"like": "quantize_float8", "grad": False}
    add(
        "torchao.fp8_blockwise_act_quant",
        lambda x, size: blockwise.fp8_blockwise_act_quant(x, size),
        **blocks,
    )
    add(
        "torchao.triton_fp8_blockwise_act_quant_lhs",
        lambda x, size: training.triton_fp8_blockwise_act_quant_lhs(x, size),
        only=lambda x, size: x.ndim == 2,
        **blocks,
    )
    tiles = {"sizes": {"m": (1, 2), "n": (1, 3)}, "grad": False}
    add(
        "torchao.fp8_blockwise_weight_quant",
        blockwise.fp8_blockwise_weight_quant,
        by_tiles,
        shapes="128*m 128*n",
        **tiles,
    )
    add(
        "torchao.fp8_blockwise_weight_dequant",
        blockwise.fp8_blockwise_weight_dequant,
        dequantised,
        inputs={"steps": tensor("128*m 128*n", dtype=torch.float8_e4m3fn), "scales": "m n"},
        dtypes=[torch.float32],
        **tiles,
    )


def pytorch():
    def by(backend):
        def kernel(*args, **kwargs):
            try:
                with sdpa_kernel(backend):
                    result = F.scaled_dot_product_attention(*args, **kwargs)
            except RuntimeError as error:
                if "No available kernel" not in str(error):
                    raise
                raise NotImplementedError("this back end does not take it") from None
            if result.requires_grad:
                result.register_hook(torch.clone)  # Its gradient must be aligned too.
            return result

        return kernel

    def adamw(param, grad, exp_avg, exp_avg_sq, step, **options):
        steps = [torch.tensor(float(step), device=param.device)]
        lists = [param], [grad], [exp_avg], [exp_avg_sq], [], steps
        torch._fused_adamw_(*lists, **options, amsgrad=False, maximize=False)

    def is_dense(*tensors):
        first = tensors[0]
        is_alike = all((x.dtype, x.stride()) == (first.dtype, first.stride()) for x in tensors[:4])
        return is_alike and first.is_contiguous()

    def is_aligned(*args, **kwargs):
        """On any other tensor these kernels end the CUDA context, and the check with it."""
        for x in filter(torch.is_tensor, (*args, *kwargs.values())):
            if x.data_ptr() % 16 or any(step % 8 for step in x.stride()[:-1]):
                return False
        return True

    flash = by(SDPBackend.FLASH_ATTENTION)
    halves = {"dtypes": [torch.float16, torch.bfloat16], "only": is_aligned}
    add("torch.flash_attention", flash, like="attention", **halves)
    add("torch.flash_attention_by_reference", flash, attention, shapes=("b h s 64",) * 3, **halves)
    add(
        "torch.efficient_attention",
        by(SDPBackend.EFFICIENT_ATTENTION),
        like="attention",
        only=is_aligned,
    )
    add("torch.flash_attention_unaligned", flash, like="attention", dtypes=BFLOAT16)
    add("torch.fused_adamw", adamw, like="adamw_step", only=is_dense, grad=False)


LIBRARIES = {"liger": liger, "fla": fla, "torchao": torchao, "torch": pytorch}


def check_one(name, as_json, case):
    LIBRARIES[name.partition(".")[0]]()
    kernel, claims = KERNELS[name]
    start = time.monotonic()
    try:
        outcome = conformance.check(kernel, case=case, **claims)
    except conformance.Failure as failure:
        outcome = failure
    record = {**json.loads(outcome.to_json()), "kernel": name}
    record["seconds"] = round(time.monotonic() - start)
    print(json.dumps(record) if as_json else outcome)


def in_a_process(name):
    """A kernel may end its CUDA context."""
    run = subprocess.run([sys.executable, __file__, "--json", name], capture_output=True, text=True)
    if run.returncode:
        return {"kernel": name, "error": run.stderr[-2000:]}
    return json.loads(run.stdout.splitlines()[-1])


def summary(record):
    if "error" in record:
        return f"{record['kernel']} could not be checked:\n{record['error']}"
    lines = [f"{record['kernel']}: {record['passed']} cases passed in {record['seconds']} s"]
    for each in record["findings"]:
        lines.append(f"  {each['kind']}: {each['description'].splitlines()[0].partition(': ')[2]}")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each kernel")
    parser.add_argument("--case", type=ast.literal_eval, help="run only this case of one kernel")
    options = parser.parse_args()
    if len(options.names) == 1:
        check_one(options.names[0], options.json, options.case)
        sys.exit()
    for library in () if options.names else LIBRARIES.values():
        library()
    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
        for record in pool.map(in_a_process, options.names or KERNELS):
            print(json.dumps(record) if options.json else summary(record), flush=True)
