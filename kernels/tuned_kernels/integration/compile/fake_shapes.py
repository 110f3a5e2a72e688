"""What an op would return, for tensors that have no data and whose sizes may be symbols.

The op's own `prepare` is run on the symbols, so a traced call has the real one's rules and errors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tuned_kernels._torch_compat import tree_leaves, tree_map_only
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Operand, Out, ScalarInfo, TensorInfo
from tuned_kernels.runtime.planning.call import Call

# Stands for a size that data decides: large, and unlike any other.
_SOME_SIZE = 1_000_003


@dataclass(frozen=True, eq=False)
class _Traced(Call):
    """`resolve` is applied to each size."""

    resolve: Callable[[Any], Any] = field(default=lambda size: size)

    def describe(self, name: str, slot: int, value: object) -> Operand:
        if isinstance(value, torch.SymInt):
            return ScalarInfo(name, slot, torch.int64)
        if isinstance(value, torch.SymFloat):
            return ScalarInfo(name, slot, torch.get_default_dtype())
        if not isinstance(value, Tensor):
            return super().describe(name, slot, value)
        shape, strides = (tuple(map(self.resolve, each)) for each in (value.shape, value.stride()))
        lazy = value.is_conj(), value.is_neg()
        return TensorInfo(name, slot, value.dtype, value.device, shape, strides, 0, *lazy)


def outputs_of(
    op: Op[Any], operands: tuple[Any, ...], options: tuple[Any, ...], out: Out = None
) -> list[tuple[Any, ...]]:
    """The shape, strides, dtype and device of each result."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    def described(resolve: Callable[[Any], Any]) -> list[tuple[Any, ...]]:
        resolved = tree_map_only(torch.SymInt, resolve, options)
        outputs = _Traced(op, operands, resolved, out, resolve).problem.outputs
        return [(each.shape, each.strides, each.dtype, each.device) for each in outputs]

    leaves = tree_leaves((operands, options, out))
    sizes = [n for each in leaves for n in (each.shape if isinstance(each, Tensor) else [each])]
    unknown = {
        symbol: size.node.shape_env
        for size in sizes
        if isinstance(size, torch.SymInt)
        for symbol in free_unbacked_symbols(size)
    }
    if not unknown:
        return described(lambda size: size)
    return _interpolated(op.operation, described, list(unknown), next(iter(unknown.values())))


def _interpolated(
    op: str, described: Callable[..., Any], symbols: Sequence[Any], environment: Any
) -> list[tuple[Any, ...]]:
    """A size that data decides cannot be compared with anything, so numbers are tried for it.

    That serves wherever the results' sizes are linear in it.
    """

    def symbolic(expression: Any) -> Any:
        return environment.create_symintnode(expression, hint=None)

    start = {symbol: _SOME_SIZE * (2 * number + 1) for number, symbol in enumerate(symbols)}

    def at(values: dict[Any, int]) -> list[Any]:
        def resolve(size: Any) -> Any:
            return symbolic(size.node.expr.subs(values)) if type(size) is torch.SymInt else size

        return described(resolve)

    first = at(start)
    steps = [at({**start, symbol: start[symbol] + 1}) for symbol in symbols]
    doubled = at({symbol: 2 * value for symbol, value in start.items()})

    def size_at(result: int, part: int, dim: int) -> Any:
        base, twice, *moved = (each[result][part][dim] for each in (first, doubled, *steps))
        slopes = {symbol: each - base for symbol, each in zip(symbols, moved, strict=True)}
        if twice != base + sum(slope * start[symbol] for symbol, slope in slopes.items()):
            raise NotImplementedError(
                f"{op}: the result's shape cannot be traced, as it is not linear in the sizes that "
                "depend on data"
            )
        return base + sum(slope * (symbolic(s) - start[s]) for s, slope in slopes.items() if slope)

    return [
        (*([size_at(n, part, dim) for dim in range(len(shape))] for part in (0, 1)), *others)
        for n, (shape, _, *others) in enumerate(first)
    ]
