"""An elementwise op whose formula calls the functions of one of this folder's headers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise.declare import Unary, of_one_operand
from tuned_kernels.elementwise.headers import beyond_math
from tuned_kernels.elementwise.problem import Input, MapProblem
from tuned_kernels.elementwise.rules import FLOATING, Role
from tuned_kernels.elementwise.template import Definition, Elementwise, Form
from tuned_kernels.elementwise.variants import Packed, Strided, Tiled
from tuned_kernels.runtime.dtypes import FLOATS, computed_ctype
from tuned_kernels.runtime.operands import Operand
from tuned_kernels.runtime.public import Namespace
from tuned_kernels.runtime.variant import Variant

operation = Namespace("special").operation
_HERE = Path(__file__).parent
_UNTILED = Packed(unrolls=False), Strided()


class Special(Elementwise):
    """Integers are taken as floats. Of several operands, any may be a number."""

    is_elementwise = False  # A user's formula is built without the header.
    rules, result_ctype = FLOATING, "T"
    offered: Sequence[Variant[MapProblem]] = ()  # If not the usual variants.

    def __init__(
        self, name: str, formula: str, header: str | None, *operands: str, **forms: str
    ) -> None:
        roles = dict.fromkeys(operands, Role.VALUE if len(operands) > 1 else Role.TENSOR)
        super().__init__(
            f"special.{name}",
            formula,
            operands=roles,
            dtypes=FLOATS,
            rules=self.rules,
            forms=forms,
            variants=self.offered or (_UNTILED if forms else (Tiled(), *_UNTILED)),
        )
        self._header = header and _HERE / header

    @property
    def generated_source(self) -> str:
        return self._included + "; ".join(x.code for x in (self.usual, *self.forms.values()))

    @property
    def _included(self) -> str:
        return beyond_math(self._header) if self._header else ""

    def every_form(self, input: Tensor) -> Any:
        """A function with several results has a form for each but the first."""
        return self.run((input,)), *(self.run((input,), (form,)) for form in self.forms)

    def definition(self, form: Form, inputs: Sequence[Input], dtype: torch.dtype) -> Definition:
        parameters = ", ".join(f"{each.computed} {each.operand.name}" for each in inputs)
        return Definition(
            "special_formula",
            f"\n{self._included}\n"
            f"struct special_formula : Math<> {{ using T = {computed_ctype(dtype)}; "
            f"static INLINE {self.result_ctype} apply({parameters}) {{ return {form.code}; }} }};",
        )


class Unrounded(Special):
    """It works in double precision, and no argument is first rounded to the result's dtype.

    There a degree could become another, and a share of 1 - 1e-9 would become 1.
    """

    def input(self, form: Form, operand: Operand, dtype: torch.dtype) -> Input:
        return Input(operand, torch.float64, "double")


class Iterated(Unrounded):
    """Each element runs long loops, beside which its loads do not count."""

    # A small block frees its registers sooner, where one element takes far longer than the others.
    offered = (Strided(threads=128, unroll=1),)


def unary(name: str, function: str, doc: str, header: str | None = None) -> Unary:
    """The operation `name(input, *, out=None)`."""
    op = Special(name, f"{function}(input)", header, "input")
    public = operation(of_one_operand(op, name, doc), gradient=f"special.{name.upper()}")
    public.__module__ = __package__
    return public
