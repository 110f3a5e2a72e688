"""`one_hot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.layout import rules
from tuned_kernels.layout.assembly import Assembly, AssemblyProblem, by_rule, result
from tuned_kernels.layout.tally import Tally
from tuned_kernels.runtime import arguments, faults
from tuned_kernels.runtime.errors import IndexOutOfRange
from tuned_kernels.runtime.fake import Fake, unknown_size
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_index_dtype,
    describe,
    require_tensor,
)
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.public import operation


def _labels(operand: Operand) -> TensorInfo:
    labels = require_tensor("one_hot", operand)
    check_index_dtype("one_hot", labels)
    return labels


class _OneHot(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        labels, (classes,) = _labels(*operands), options
        if classes <= 0:
            raise RuntimeError(
                f"{self.name}: num_classes is {classes}. It must be positive, or -1 for a tensor "
                "that has labels to infer it from."
            )
        rank = len(labels.shape)
        rule = rules.one_hot(
            rules.Linear.coordinate(rank, rank + 1),
            rules.strided(labels, (*labels.strides, 0), dtype=torch.int64),
            arguments.bounds(faults.op_id(self.name), classes),
        )
        output = result(to, (*labels.shape, classes), torch.int64, labels.device)
        return by_rule(output, rule, labels)


_one_hot = _OneHot("one_hot", operands=("tensor",), options=("num_classes",))
_largest = Tally("one_hot/largest", "tensor", "Largest")


def _fake(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return tensor.new_empty(*tensor.shape, unknown_size(min=1), dtype=torch.int64)


@operation(fake=Fake(_fake, when=lambda tensor, num_classes=-1: num_classes == -1))
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A row of int64 for each label, 1 in its column, as `torch.nn.functional.one_hot`.

    Without `num_classes`, the largest label is read back, which waits for the device. A label out
    of range is an `IndexError`, which on a GPU stops the stream.
    """
    classes = integer("one_hot", "num_classes", num_classes)
    if classes == -1 and _labels(describe("one_hot", "tensor", 0, tensor)).numel:
        classes = int(_largest.run((tensor,))) + 1
        if not classes:
            raise IndexOutOfRange("one_hot: every index in tensor is negative")
    return _one_hot.run((tensor,), (classes,))
