"""`cov` and `corrcoef`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.fake import Fake
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    common_device,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.promotion import kind, promote
from tuned_kernels.runtime.public import operation
from tuned_kernels.statistics.covariance_variants import CovarianceProblem, Tiled

# By `Verdict` in `means.cu`.
_NO_FREEDOM = 1
_ERRORS = {
    2: "cov: fweights holds a negative number",
    3: "cov: aweights holds a negative number or NaN",
    4: "cov: the weights (fweights times aweights) sum to zero, so there is no mean",
}


class _Covariance(Op[CovarianceProblem]):
    optional = ("fweights", "aweights")

    def __init__(self, name: str, *, correlates: bool) -> None:
        operands = ("input", "fweights", "aweights")
        super().__init__(name, operands=operands, options=("correction",), variants=(Tiled(),))
        self._correlates = correlates

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> CovarianceProblem:
        weights = (optional_tensor(self.name, each) for each in operands[1:])
        given = {each.name: each for each in weights if each}
        input = require_tensor(self.name, operands[0])
        check_dtype(self.name, input, dtypes.with_float8(dtypes.NUMBERS_BUT_BOOL))
        device = common_device(self.name, [input, *given.values()])
        matrix = self._with_rank(input, 2)
        variables, observations = matrix.shape
        fweights = self._weights(given.get("fweights"), dtypes.INTEGERS, observations)
        aweights = self._weights(given.get("aweights"), dtypes.STORED_FLOATS, observations)

        dtype = promote(self.name, [matrix, given["aweights"]] if aweights else [matrix])
        dtype = dtype if kind(dtype) > 1 else torch.get_default_dtype()
        shape = () if variables == 1 else (variables, variables)
        return CovarianceProblem(
            output=to.describe(shape, dense_strides(shape), dtype, device),
            others=(to.other(1).describe((), (), torch.int32, device),) if given else (),
            input=matrix,
            fweights=fweights,
            aweights=aweights,
            correction=options[0],
            correlates=self._correlates,
        )

    def _with_rank(self, tensor: TensorInfo, rank: int) -> TensorInfo:
        if (missing := rank - len(tensor.shape)) < 0:
            raise RuntimeError(
                f"{self.name}: {tensor.name} has shape {list(tensor.shape)}, and must be "
                f"{'a matrix or ' if rank == 2 else ''}a vector"
            )
        shape, strides = (1,) * missing + tensor.shape, (0,) * missing + tensor.strides
        return replace(tensor, shape=shape, strides=strides)

    def _weights(
        self, weights: TensorInfo | None, allowed: tuple[torch.dtype, ...], observations: int
    ) -> TensorInfo | None:
        if weights is None:
            return None
        vector = self._with_rank(weights, 1)
        check_dtype(self.name, vector, allowed)
        if vector.numel != observations:
            raise RuntimeError(
                f"{self.name}: {vector.name} has {vector.numel} elements, and must have one for "
                f"each of the {observations} observations"
            )
        return vector


_cov = _Covariance("cov", correlates=False)
_corrcoef = _Covariance("corrcoef", correlates=True)


def _observations(input: Tensor) -> int:
    return input.shape[-1] if input.ndim else 1


def _warn_of_no_freedom(op: str) -> None:
    message = f"{op}: the correction leaves no degrees of freedom, so the result is not finite"
    warnings.warn(message, UserWarning, stacklevel=4)


def _fake(input: Tensor, **options: Any) -> Tensor:
    rows = input.shape[0] if input.ndim == 2 else 1
    weights = options.get("aweights")
    dtype = torch.result_type(input, 1.0 if weights is None else weights)
    return input.new_empty((rows, rows) if rows != 1 else (), dtype=dtype)


def _has_weights(input: Tensor, **options: Any) -> bool:
    return options.get("fweights") is not None or options.get("aweights") is not None


@operation(gradient="statistics.COV", fake=Fake(_fake, when=_has_weights))
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariance matrix of the rows of `input`, as `torch.cov`.

    With weights the call waits for the GPU, to learn whether they are valid.
    """
    result: Tensor
    correction = integer("cov", "correction", correction)
    if fweights is None and aweights is None:
        result = _cov.run((input,), (correction,))
        has_no_freedom = _observations(input) <= correction
    else:
        result, judged = _cov.run((input, fweights, aweights), (correction,))
        if (verdict := judged.item() if result.numel() else 0) in _ERRORS:
            raise RuntimeError(_ERRORS[verdict])
        has_no_freedom = verdict == _NO_FREEDOM
    if has_no_freedom:
        _warn_of_no_freedom("cov")
    return result


@operation(gradient="statistics.CORRCOEF")
def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation of each pair of rows of `input`, as `torch.corrcoef`."""
    result: Tensor = _corrcoef.run((input,), (1,))
    if _observations(input) <= 1:
        _warn_of_no_freedom("corrcoef")
    return result
