"""The reference and the solution, constructed alike and with the same weights."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from conformance.engine import triton_launches
from conformance.engine.worker import untimed
from conformance.inference import adapters
from conformance.judge.problem import Model, Problem, Sizes, Solution, seeded
from conformance.judge.switches import Switches
from conformance.judge.without_gpu.tensors import AsIfOnGpu
from conformance.judge.work import tensors_in
from tuned_kernels._torch_compat import tree_map

CPU = torch.device("cpu")
_SEED = 42


def running_on(device: torch.device) -> AbstractContextManager[Any]:
    """For users' code, which takes a GPU for granted."""
    return nullcontext() if device.type == "cuda" else AsIfOnGpu(device)


class Models:
    """Both are constructed from one seed, which is all that KernelBench does.

    With `copies`, a weight of the solution's that this left different is given the reference's
    value. With `is_trained`, weights that start as all ones or zeros are moved off those in both.
    The reference runs under `switches`, or a solution that allows TF32 would widen its own bound.
    """

    def __init__(
        self,
        problem: Problem,
        solution: Solution,
        sizes: Sizes,
        device: torch.device,
        switches: Switches,
        *,
        copies: bool = True,
        is_trained: bool = False,
    ) -> None:
        self.device, self.switches = device, switches
        home = CPU if device.type == "cuda" else device
        with seeded(_SEED, home), AsIfOnGpu(home):
            settings = problem.settings(sizes)
            torch.default_generator.manual_seed(_SEED)
            self.reference = problem.reference(settings, sizes)
        # A reference that keeps its settings must not share them.
        settings = tree_map(
            lambda x: x.to(device, copy=True) if torch.is_tensor(x) else x, settings
        )
        with seeded(_SEED, home), running_on(device), triton_launches.for_checking(device):
            self.bare = solution.model(settings)
        if isinstance(self.bare, nn.Module):
            self.bare.to(device)
        self.copied: list[str] = []
        self.unmatched: list[str] = []
        self.trained: list[str] = []
        if device.type != "meta":
            self._share_weights(copies=copies, is_trained=is_trained)
        self.weights = adapters.weights_of(self.reference)
        self.raised: Exception | None = None

    def solution(self, *inputs: Any) -> Any:
        with untimed():  # Each call has the whole time limit.
            pass
        try:
            with running_on(self.device):
                return self.bare(*inputs)
        except Exception as error:
            self.raised = error
            raise

    @property
    def state(self) -> list[Tensor]:
        """The tensors that the solution keeps in its modules."""
        modules = self.bare.modules() if isinstance(self.bare, nn.Module) else ()
        return tensors_in([vars(each) for each in modules])

    def expected(self, *inputs_and_weights: Any) -> Any:
        """The reference as a pure function, on the device and in the precision of its arguments."""
        tensors = tensors_in(inputs_and_weights)
        pure = adapters.taking_weights(self.reference, list(self.weights))
        with self.switches.applied(), running_on(tensors[0].device if tensors else CPU):
            return adapters.in_any_precision(pure)(*inputs_and_weights)

    def _share_weights(self, *, copies: bool, is_trained: bool) -> None:
        theirs, own = adapters.state_of(self.reference), adapters.state_of(self.bare)
        partners = dict(_partners(self.reference, self.bare))
        generator = torch.Generator().manual_seed(_SEED)
        for name, weight in own.items():
            partner, is_a_guess = partners.get(name, (None, True))
            is_constant = partner is not None and _is_constant(partner)
            if is_trained and is_constant and not is_a_guess and isinstance(partner, nn.Parameter):
                partner.data += torch.randn(partner.shape, generator=generator) / 4
                self.trained.append(name)
            elif _has_same_values(weight, [partner] if is_constant else [*theirs.values()]):
                continue
            if is_a_guess and theirs and isinstance(weight, nn.Parameter):
                self.unmatched.append(name)
            if partner is not None and (copies or name in self.trained):
                weight.data.copy_(partner.data.reshape(weight.shape))
                self.copied.append(name)


def _partners(reference: Model, solution: Model) -> Iterator[tuple[str, tuple[Tensor, bool]]]:
    """For each of the solution's weights: the reference's, and whether others fitted as well.

    They are paired by name, then by role in a kind of layer, then by role, and then by order.
    """
    left, unpaired = adapters.state_of(reference), adapters.state_of(solution)
    theirs = {name: _descriptions(reference, name, each) for name, each in left.items()}
    own = {name: _descriptions(solution, name, each) for name, each in unpaired.items()}
    doubtful: set[str] = set()  # What is left after a guess is no surer.
    for rule in range(4):
        for name in list(unpaired):
            if fitting := [other for other in left if theirs[other][rule] == own[name][rule]]:
                weight = unpaired.pop(name)
                # A norm's scale starts as ones and its shift as zeros, whatever their names.
                if _is_constant(weight):
                    fitting = [x for x in fitting if _has_same_values(weight, [left[x]])] or fitting
                doubtful.update(fitting if len(fitting) > 1 else ())
                yield name, (left.pop(fitting[0]), len(fitting) > 1 or fitting[0] in doubtful)


def _is_constant(weight: Tensor) -> bool:
    return bool((weight == weight.flatten()[:1]).all())


def _descriptions(model: Any, name: str, weight: Tensor) -> list[object]:
    """From the most telling to the least. A buffer is never paired by its shape alone."""
    layer = type(model.get_submodule(name.rpartition(".")[0])).__name__
    role = re.split(r"[._]", name)[-1]
    kinds = (name, (layer, role), role, isinstance(weight, nn.Parameter) or name)
    return [(each, weight.squeeze().shape) for each in kinds]


def _has_same_values(weight: Tensor, others: list[Any]) -> bool:
    """In any order and precision, as a solution may keep a weight transposed or in half."""
    own = weight.detach().cpu().flatten()
    alike = [x.detach().flatten().to(own.dtype) for x in others if x.numel() == own.numel()]
    return any(torch.equal(own, each) for each in alike) or any(
        torch.equal(own.sort().values, each.sort().values) for each in alike
    )
