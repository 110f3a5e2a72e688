"""Reduced sizes and awkward ones."""

import pytest

from conformance.judge.formats.kernelbench import KernelBenchProblem
from conformance.judge.sizes import Cost, Sizing

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def __init__(self, channels, kernel_size, shape):
        super().__init__()
        self.conv = torch.nn.Conv2d(channels, 8, kernel_size)
        self.bias = torch.nn.Parameter(torch.zeros(shape))
    def forward(self, x, labels):
        return self.conv(x) + self.bias.sum() + labels.sum()
batch_size, channels, kernel_size = 64, 512, 3
height = 1024
width = 1024
shape = (channels, 1)
def get_inputs():
    return [torch.randn(batch_size, channels, height, width), torch.randint(0, 10, (batch_size,))]
def get_init_inputs():
    return [channels, kernel_size, shape]
"""


@pytest.fixture
def sizing(tmp_path):
    (tmp_path / "problem.py").write_text(PROBLEM)
    return Sizing(KernelBenchProblem(tmp_path / "problem.py"))


def test_the_models_change_only_when_the_inputs_alone_cannot_fit(sizing):
    free = {"batch_size": [64, 2], "height": [1024, 64], "width": [1024, 64]}
    assert sizing.changes(sizing.within(Cost(1 << 22, 1 << 40), sizing.own)) == free
    smaller = sizing.within(Cost(1 << 20, 1 << 40), sizing.own)
    assert sizing.changes(smaller) == {**free, "channels": [512, 128]}


def test_awkward_sizes_leave_alone_what_the_weights_depend_on(sizing):
    base = sizing.within(Cost(1 << 16, 1 << 30), sizing.own)
    cases = list(sizing.awkward(base, Cost(1 << 20, 1 << 30)))
    varied = {name for each in cases for name in base if each[name] != base[name]}
    assert varied == {"batch_size", "height", "width"}
    assert min(each["batch_size"] for each in cases) == 1
    assert min(each["height"] for each in cases) >= 3, "the reference refuses less"
    assert max(each["width"] for each in cases) > 1024
