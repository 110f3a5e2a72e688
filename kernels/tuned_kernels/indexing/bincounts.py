"""`bincount`: a survey of the input sizes the result, and a second op fills it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.indexing.bincount_variants import (
    PRIVATE_BINS,
    BinProblem,
    Global,
    Private,
    Sorted,
    Survey,
    SurveyProblem,
)
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.fake import Fake, unknown_size
from tuned_kernels.runtime.flags import is_deterministic
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.public import operation

_INPUTS = (*dtypes.INTEGERS, torch.uint32)


class _SurveyOp(Op[SurveyProblem]):
    """Validates the whole call, though it reads only the input."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> SurveyProblem:
        input, *weights = tensors = [require_tensor(self.name, each) for each in operands]
        device = common_device(self.name, tensors)
        self._check(input, *weights)
        length = 1 if weights else 1 + PRIVATE_BINS
        output = to.describe([length if input.numel else 0], [1], torch.int64, device)
        return SurveyProblem(output=output, input=input)

    def _check(self, input: TensorInfo, weights: TensorInfo | None = None) -> None:
        check_dtype(self.name, input, _INPUTS, NotImplementedError)
        if weights:
            check_dtype(self.name, weights, dtypes.ORDERED, NotImplementedError)
        if len(input.shape) != 1:
            raise RuntimeError(
                f"{self.name}: input must be a vector, and has shape {list(input.shape)}"
            )
        if weights and weights.shape != input.shape:
            raise RuntimeError(
                f"{self.name}: weights has shape {list(weights.shape)}, and must have that of "
                f"input, {list(input.shape)}"
            )


class _BinOp(Op[BinProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> BinProblem:
        survey, input, *rest = (require_tensor(self.operation, each) for each in operands)
        used, minlength, deterministic = options
        weights = rest[0] if rest else None
        dtype = torch.float64 if weights else torch.int64
        return BinProblem(
            output=to.describe([max(used, minlength)], [1], dtype, input.device),
            input=input,
            survey=survey,
            weights=weights,
            used=used,
            deterministic=deterministic,
        )


_OPTIONS = ("used", "minlength", "deterministic")
_survey = _SurveyOp("bincount", operands=("input", "weights"), variants=(Survey(),))
_count = _BinOp(
    "bincount/count", operands=("survey", "input"), options=_OPTIONS, variants=(Global(),)
)
_weigh = _BinOp(
    "bincount/weigh",
    operands=("survey", "input", "weights"),
    options=_OPTIONS,
    variants=(Private(), Global(), Sorted()),
)


def _fake(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None:
        return input.new_empty(unknown_size(), dtype=torch.int64)
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    return weights.new_empty(unknown_size(), dtype=dtype)


@operation(fake=Fake(_fake))
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each number occurs in a vector, or the sum of its weights, as `torch.bincount`.

    Weights are added in float64, and the sums of float32 ones are then rounded to float32. They
    repeat bit for bit under `torch.use_deterministic_algorithms(True)`. The call waits for the GPU,
    to learn the result's size.
    """
    if isinstance(minlength, bool):
        raise TypeError("bincount: minlength must be an integer, not bool")
    minlength = integer("bincount", "minlength", minlength)
    if minlength < 0:
        raise RuntimeError(f"bincount: minlength is {minlength}, and must not be negative")

    survey = _survey.run((input,) if weights is None else (input, weights))
    if not survey.numel():
        # As in PyTorch, an empty input gives int64 zeros even with weights.
        return _count.run((survey, input), (0, minlength, False))
    highest = survey[0].item()
    if not 0 <= highest < 2**63 - 1:
        reason = "must not be negative" if highest < 0 else "no tensor has so many bins"
        raise RuntimeError(f"bincount: input holds {highest}, and {reason}")
    if weights is None:
        return _count.run((survey, input), (highest + 1, minlength, False))
    sums = _weigh.run((survey, input, weights), (highest + 1, minlength, is_deterministic()))
    return cast(sums, torch.float32) if weights.dtype is torch.float32 else sums
