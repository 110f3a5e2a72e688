"""The few instructions of inline PTX that the emulator knows, as C++."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Each pattern's groups are the numbers of its operands.
_KNOWN = {
    r"mov\.[ub]32 %(\d+), %%?laneid": "{} = emulator::lane()",
    r"mov\.[ub]32 %(\d+), %%?lanemask_lt": "{} = (1u << emulator::lane()) - 1",
    r"mov\.[ub]32 %(\d+), %%?lanemask_le": "{} = (2u << emulator::lane()) - 1",
    r"mov\.[ub]32 %(\d+), %%?lanemask_gt": "{} = -(2u << emulator::lane())",
    r"mov\.[ub]32 %(\d+), %%?lanemask_ge": "{} = -(1u << emulator::lane())",
    r"(?:membar\.(?:cta|gl|sys)|fence\.(?:sc|acq_rel)\.(?:cta|gpu|sys))": "__threadfence()",
    r"prefetch(?:\.global)?\.L[12] \[%(\d+)\]": "(void){}",
    r"trap": "__trap()",
}
_APPROXIMATE = {"ex2": "exp2f", "lg2": "log2f", "rcp": "1.0f /", "rsqrt": "emulated_rsqrtf"}
_APPROXIMATE |= {"sqrt": "sqrtf", "tanh": "tanhf", "sin": "sinf", "cos": "cosf"}
for _name, _function in _APPROXIMATE.items():
    _KNOWN[rf"{_name}\.approx\.f32 %(\d+), %(\d+)"] = f"{{}} = {_function}({{}})"
    _KNOWN[rf"{_name}\.approx\.ftz\.f32 %(\d+), %(\d+)"] = (
        f"{{}} = emulator::flushed({_function}(emulator::flushed({{}})))"
    )


def instructions(template: str) -> list[str]:
    """Of an `asm` statement's string, as the source spells it."""
    spaced = re.sub(r"(?://.*?(?:\\n|$)|\\[nt]|\s)+", " ", template)
    return [re.sub(r" ?, ?", ", ", each.strip()) for each in spaced.split(";") if each.strip()]


def translate(instruction: str, operands: Sequence[str]) -> str | None:
    """None if it is not known."""
    for pattern, code in _KNOWN.items():
        match = re.fullmatch(pattern, instruction)
        if match and all(int(number) < len(operands) for number in match.groups()):
            return code.format(*(f"({operands[int(number)]})" for number in match.groups()))
    return None
