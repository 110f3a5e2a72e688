"""The declaration of an op whose every element is a formula of some noise and some parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tuned_kernels.elementwise.headers import with_headers
from tuned_kernels.elementwise.problem import Input, map_problem
from tuned_kernels.random import seeds
from tuned_kernels.random.domains import Domain
from tuned_kernels.random.problem import Packed, SampleProblem, Strided
from tuned_kernels.runtime import dtypes as types
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.arguments import Argument
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    TensorInfo,
    as_number,
    check_dtype,
    check_result_dtype,
    check_size,
)
from tuned_kernels.runtime.parsing import device_for, dtype_for
from tuned_kernels.runtime.promotion import kind, promote

# The noise of a sampler that draws from a `Stream` for itself.
OWN_STREAM = "own(stream)"


class Sampler(NamedTuple):
    """`noise` makes the noise of a few elements from a `stream`, with the functions of `Noise`.

    `formula` makes an element from its `noise` and the parameters. `T` is the type that it works
    in, which is double if the sampler `is_precise`. `Stored` is the result's.
    """

    noise: str
    formula: str = "noise"
    is_precise: bool = False


class Sample(Op[SampleProblem]):
    """Its operands are a seed and then the `parameters`, each a tensor or a number.

    A parameter whose domain is `int` is a 64-bit integer, and one whose domain is None may be any
    float. The options are the result's size, dtype and device, and then perhaps a key of `forms`.
    With no size the parameters give it. With no dtype `out` does, or else they do. `header`
    is C++ that only this op's formulas need.
    """

    def __init__(
        self,
        name: str,
        sampler: Sampler,
        parameters: Mapping[str, Domain | type[int] | None] | None = None,
        *,
        dtypes: tuple[torch.dtype, ...] = types.FLOATS,
        forms: Mapping[str, Sampler] | None = None,
        header: str = "",
    ) -> None:
        self._header = header
        self._domains, self._dtypes = dict(parameters or {}), dtypes
        self._samplers: dict[str | None, Sampler] = {None: sampler}
        self._samplers.update(forms or {})
        super().__init__(
            name,
            operands=(*seeds.OPERANDS, *self._domains),
            options=("size", "dtype", "device", "form"),
            # A pack of elements that each run a loop would only take registers.
            variants=(Strided(),) if sampler.noise == OWN_STREAM else (Packed(), Strided()),
        )

    @property
    def generated_source(self) -> str:
        samplers = "; ".join(" ".join(map(str, each)) for each in self._samplers.values())
        return self._header + with_headers(samplers)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> SampleProblem:
        size, asked, device = options[:3]
        form = options[3] if options[3:] else None
        parameters = [self._placed(each, device) for each in operands[len(seeds.OPERANDS) :]]
        tensors = [each for each in parameters if isinstance(each, TensorInfo)]
        dtype, shape = self.result_dtype(asked, tensors, to), self._shape(size, tensors)
        output = to.describe(shape, self.strides(shape, tensors), dtype, device)

        sampler = self._samplers[form]
        is_double = sampler.is_precise or any(map(_is_double, (output, *tensors)))
        real = torch.float64 if is_double else torch.float32
        inputs = [self._input(each, real) for each in parameters]
        definition = self._header + with_headers(_definition(sampler, inputs, real, dtype))
        elementwise = map_problem(self.operation, "sampler", definition, inputs, dtype, output)
        encoders, checks = {**elementwise.encoders}, {}
        for each in parameters:
            if not isinstance(domain := self._domains[each.name], Domain):
                continue
            if isinstance(each, ScalarInfo):
                encoders[each.slot] = domain.encoder(self.operation, each.name, real)
            else:
                checks[each.slot] = domain, self.fault(each.name, domain)
        return SampleProblem(
            output=output,
            encoders=encoders | seeds.seed_encoders(operands[: len(seeds.OPERANDS)]),
            in_place=elementwise.in_place,
            elementwise=replace(elementwise, form=form),
            key=operands[0],
            checks=checks,
        )

    def fault(self, parameter: str, domain: Domain) -> Argument:
        return domain.fault(self.operation, f"each element of {parameter}")

    def strides(self, shape: Sequence[int], tensors: Sequence[TensorInfo]) -> tuple[int, ...]:
        return layout.dense_strides(shape)

    def result_dtype(
        self, asked: Any, tensors: Sequence[TensorInfo], to: Destination
    ) -> torch.dtype:
        dtype = dtype_for(self.operation, asked, to.out, _promoted(tensors))
        to.require_dtype(dtype)
        return check_result_dtype(self.operation, dtype, self._dtypes)

    def _placed(self, parameter: Operand, device: torch.device) -> Operand:
        parameter = parameter if device.type == "cpu" else as_number(parameter)
        if kind(parameter.dtype) == 3:
            raise TypeError(f"{self.operation}: {parameter.name} must be real, and is complex")
        if isinstance(parameter, TensorInfo):
            check_dtype(self.operation, parameter, types.ORDERED)
            if parameter.device != device:
                raise RuntimeError(
                    f"{self.operation}: {parameter.name} is on {parameter.device}, and the result "
                    f"on {device}"
                )
        return parameter

    def _shape(self, size: tuple[int, ...] | None, tensors: Sequence[TensorInfo]) -> Sequence[int]:
        if size is None:
            return layout.broadcast_shape(self.operation, tensors)
        check_size(self.operation, size)
        for each in tensors:
            if not layout.broadcasts_to(each.shape, size):
                raise RuntimeError(
                    f"{self.operation}: {each.name} has shape {list(each.shape)}, which does not "
                    f"broadcast to size {list(size)}"
                )
        return size

    def _input(self, parameter: Operand, real: torch.dtype) -> Input:
        if self._domains[parameter.name] is int:
            return Input(parameter, torch.int64, "u64")
        return Input(parameter, real, types.stored_ctype(real))


def device_of(
    op: str, input: object, dtypes: tuple[torch.dtype, ...], name: str = "input"
) -> torch.device:
    """The device of `input`, a tensor of one of `dtypes`. The seed is drawn for it before a plan
    is looked up, so this much is checked at each call."""
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(input).__name__}")
    if input.dtype not in dtypes:
        raise NotImplementedError(
            f"{op}: {name} is {types.name(input.dtype)}, and must be one of {types.names(dtypes)}"
        )
    return input.device if input.is_cuda else device_for(op, input.device, None)


def _is_double(tensor: TensorInfo) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128)


def _promoted(tensors: Sequence[TensorInfo]) -> torch.dtype:
    floats = [each for each in tensors if each.dtype.is_floating_point]
    return promote("", floats) if floats else torch.get_default_dtype()


def _definition(
    sampler: Sampler, inputs: Sequence[Input], real: torch.dtype, dtype: torch.dtype
) -> str:
    ctype = types.stored_ctype(real)
    parameters = "".join(f", {each.computed} {each.operand.name}" for each in inputs)
    return (
        f"struct sampler : Noise<{ctype}> {{ using T = {ctype}; "
        f"using Stored = {types.stored_ctype(dtype)}; "
        f"static INLINE auto noise(Stream stream) {{ return {sampler.noise}; }} "
        f"template <typename N> static INLINE auto apply(N noise{parameters}) "
        f"{{ return {sampler.formula}; }} }};"
    )
