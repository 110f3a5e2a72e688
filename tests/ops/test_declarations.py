"""What an operation declares is what it does, so that the tables made from it are true."""

import pytest
import torch
from calls import tensors_in, trials
from torch.utils._pytree import tree_map_only

import tuned_kernels as kernels
from conformance.spec import family_of
from conformance.subjects import make_subject
from tools import exports
from tuned_kernels.gradients import has_gradient
from tuned_kernels.gradients.steps import backward_of
from tuned_kernels.integration.override.kernel import find_overload
from tuned_kernels.integration.override.routes import routes
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.registry import DECLARED, OPERATIONS


@pytest.mark.parametrize("name", [n for n in OPERATIONS if not DECLARED[n].is_internal])
def test_an_operation_has_a_gradient_only_if_it_declares_one(name, device):
    (trial,) = trials(name, device)
    function, given = (
        make_subject(OPERATIONS[name]).function,
        tensors_in((trial.args, trial.kwargs)),
    )
    floats = [each for each in given if each.is_floating_point() or each.is_complex()]

    def is_differentiated_in(chosen):
        def needing_grad(tensor):
            if not any(tensor is each for each in chosen):
                return tensor
            return tensor.detach().requires_grad_().clone()  # No leaf, so it may be written to.

        args, kwargs = tree_map_only(torch.Tensor, needing_grad, (trial.args, trial.kwargs))
        try:
            return any(x.requires_grad for x in tensors_in(function(*args, **kwargs)))
        except RuntimeError as error:
            if "has no backward" not in str(error):
                raise
            return False

    # As in PyTorch, these have no gradient in their first argument.
    is_partial = name in ("special.gammainc", "special.gammaincc")
    assert is_differentiated_in(floats[is_partial:]) == has_gradient(name)


def test_each_named_gradient_exists_and_reads_only_what_its_op_has():
    named = [op for op in OPS.values() if isinstance(op.gradient, str)]
    assert len(named) > 100
    assert all(backward_of(op).makers for op in named)


def test_each_route_names_an_op_of_pytorch_s():
    found = {
        route.name for route in routes() for key in ("CPU", "CUDA") if find_overload(route, key)
    }
    # A CPU build of PyTorch makes its RMS norm of other ops.
    assert {route.name for route in routes()} - found <= {"rms_norm"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gradient": "layout.CAT"}, ValueError, "no op 'mine' for its gradient"),
        ({"route": "cat"}, TypeError, "no option route"),
    ],
)
def test_a_slip_in_a_declaration_is_named(options, error, message):
    def mine(input):
        return input

    with pytest.raises(error, match=message):
        operation(mine, **options)
    assert "mine" not in OPERATIONS


def test_every_operation_is_exported_unless_it_is_internal():
    for name, function in OPERATIONS.items():
        namespace, _, plain = name.rpartition(".")
        module = getattr(kernels, namespace) if namespace else kernels
        is_exported = plain in module.__all__ and getattr(module, plain) is function
        assert is_exported != DECLARED[name].is_internal, f"run `make generate` for {name}"


def test_each_spec_lies_in_the_folder_of_its_op_s_family():
    homes = {name: home.family for name, home in exports.homes().items()}
    assert {name: family_of(name) for name in homes} == homes
