"""Launches every variant of the named ops, or of all, and no kernel of torch's. It is for

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m tools.launch_every_variant sum

Each tensor has an allocation of exactly its own size, where the checker's guards would hide a read.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import tuned_kernels as kernels
from conformance.draw import Pairwise
from conformance.engine.devices import choose_device
from conformance.engine.forcing import ForcedFunction, alternatives
from conformance.engine.groups import variants_of
from conformance.engine.trial import Trial
from conformance.layouts import NEAR_LAYOUTS
from conformance.subjects import make_subject
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.planning.introspection import first_call
from tuned_kernels.runtime.registry import OPERATIONS

CASES_PER_VARIANT, MOST_DRAWS = 2, 400
HOST = torch.device("cpu")


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if sparsity.is_sparse(tensor):
        parts = (moved(each, device) for each in sparsity.parts(tensor))
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return sparsity.assemble(tensor.layout, tensor.shape, *parts, coalesced=coalesced)
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    twin = torch.empty(0, dtype=tensor.dtype, device=device).set_(
        memory.untyped_storage(), *geometry
    )
    twin = twin.conj() if tensor.is_conj() else twin
    return torch._neg_view(twin) if tensor.is_neg() else twin


def calls_of(name: str, device: torch.device) -> Iterator[tuple[Any, ...]]:
    subject, pick = make_subject(OPERATIONS[name]), Pairwise(name)
    for seed in range(MOST_DRAWS):
        drawn = subject.draw({"seed": seed, "layout": NEAR_LAYOUTS[seed % len(NEAR_LAYOUTS)]}, pick)
        trial = Trial(subject.spec, drawn.arguments, HOST, seed=seed, strict=True, out=drawn.out)
        torch._C._set_deterministic_algorithms(drawn.deterministic, warn_only=True)
        call = tree_map_only(torch.device, lambda _: device, (trial.args, trial.kwargs))
        yield seed, *tree_map_only(torch.Tensor, lambda each: moved(each, device), call)


def launch_every_variant(name: str, device: torch.device) -> Counter[tuple[str, str]]:
    """Returns how many cases each variant ran."""
    ours = {each for each in variants_of(name, device) if each[1] != "vendor"}
    function, runs = OPERATIONS[name], Counter(dict.fromkeys(ours, 0))
    for seed, args, kwargs in calls_of(name, device):
        wanted = {each for each in ours if runs[each] < CASES_PER_VARIANT}
        if not wanted:
            break
        call = first_call(function, *args, **kwargs)
        offered = {(call.op.name, variant) for variant in call.variants} if call else set()
        if all(op == name for op, _ in wanted) and not wanted & offered:
            continue
        dispatched = ForcedFunction(function)
        dispatched(*args, **kwargs)
        ran = dispatched.variants
        for forced in alternatives((each for each, _ in dispatched.planned), seed):
            if (forced.op, forced.variant) in wanted:
                (forcing := ForcedFunction(function, forced))(*args, **kwargs)
                ran |= forcing.variants
        runs.update(ran)
    kernels.synchronize()
    return runs


if __name__ == "__main__":
    missed = []
    for name in sys.argv[1:] or OPERATIONS:
        runs = launch_every_variant(name, choose_device(None))
        print(f"{name}: {len(runs)} variants", flush=True)
        missed += [each for each, count in runs.items() if not count]
    if missed:
        sys.exit(f"No case ran {missed}")
