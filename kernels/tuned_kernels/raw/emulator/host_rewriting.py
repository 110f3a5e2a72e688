"""Turning an extension's host code into C++ that launches on the emulator."""

from __future__ import annotations

import json
from collections.abc import Callable

from tuned_kernels.raw.emulator.rewriting import Rewritten
from tuned_kernels.raw.tokens import since_opened, until_closed

# The methods of a tensor that give out its address.
_ADDRESSES = (
    *("data_ptr", "const_data_ptr", "mutable_data_ptr", "data", "packed_accessor"),
    *("packed_accessor32", "packed_accessor64", "generic_packed_accessor"),
)
_ON_THE_CPU = {"is_cuda": "is_cpu", "kCUDA": "kCPU", '"cuda"': '"cpu"', '"cuda:0"': '"cpu"'}
_KEYWORDS = ("return", "if", "else", "while", "for", "do", "sizeof", "case")


class RewrittenExtension(Rewritten):
    def _rules(self) -> dict[str, Callable[[int], None]]:
        rules = super()._rules() | {"<": self._launch} | dict.fromkeys(_ADDRESSES, self._address)
        return rules | dict.fromkeys((*_ON_THE_CPU, "CUDA", "cuda"), self._device)

    def _own_names(self) -> set[str]:
        """nvcc sees the C library too, and torch has methods such as `div` and `index`."""
        return set()

    def _refusal(self, what: str, at: int) -> str:
        """An extension has many kernels, so one is refused only as it runs."""
        return f"emulator_refuse({json.dumps(f'reaches {what}')})"

    def _device(self, at: int) -> None:
        words = self._words
        if words[at - 4 : at + 1] == ["type", "(", ")", ".", "is_cuda"]:
            self._erase(range(at - 4, at))
        if words[at - 2 : at + 1] == ["DeviceType", "::", "CUDA"]:
            self._new[at] = "CPU"
        elif words[at - 1 : at + 2] == [".", "cuda", "("]:
            self._new[at] = "cpu"
        elif words[at] in _ON_THE_CPU and (words[at] != "is_cuda" or words[at - 1] in (".", ">")):
            self._new[at] = _ON_THE_CPU[words[at]]

    def _launch(self, at: int) -> None:
        words = self._words
        if words[at : at + 3] != ["<"] * 3 or words[at - 1] == "operator":
            return
        end = self._next(at, ">", ";")
        while words[end : end + 1] == [">"] and words[end : end + 4] != [">", ">", ">", "("]:
            end = self._next(end + 1, ">", ";")
        if words[end : end + 1] != [">"]:
            return  # The compiler will say what is wrong.
        start = self._start_of_operand(at - 1)
        name = json.dumps(self._text(range(start, at)))
        self._new[start] = f"emulator::launcher({name}, [=](auto... given) {{ {self._new[start]}"
        self._new[at : at + 3] = "(given...); },", "", ""
        self._new[end : end + 3] = ")", "", ""
        for each in range(end, until_closed(words, end + 3)):
            if words[each] == "__null":  # NULL, which `auto` would take for an integer.
                self._new[each] = "nullptr"

    def _address(self, at: int) -> None:
        """The tensor is noted on the way, so that the emulator knows its memory and its name."""
        words = self._words
        is_arrow = words[at - 2 : at] == ["-", ">"]
        follows = ("<",) if words[at] == "data" else ("<", "(")
        if not (is_arrow or words[at - 1] == ".") or "".join(words[at + 1 : at + 2]) not in follows:
            return
        end = at - 1 - is_arrow
        start = self._start_of_operand(end - 1)
        name = json.dumps(self._text(range(start, end)))
        self._new[start] = f"emulator::noted({name}, {'*' if is_arrow else ''}{self._new[start]}"
        self._erase(range(end, at))
        self._new[end] = ")."

    def _start_of_operand(self, at: int) -> int:
        """Of the postfix expression that ends there, such as `a::b<c>(d).e[f]`."""
        words = self._words
        while at > 0:
            if words[at] in (")", "]", ">", "}"):
                at = since_opened(self._words, at)
                before = words[at - 1]
                is_name = before.isidentifier() and before not in _KEYWORDS
                is_call = words[at] != "(" or before != ")" or self._is_call(at - 1)
                if not (is_name or before in ("]", ">") or (before == ")" and is_call)):
                    break
                at -= 1
            elif words[at - 1] in (".", "::") and words[at - 2] not in (";", "{", "}", "(", ","):
                at -= 2
            elif words[at - 2 : at] == ["-", ">"]:
                at -= 3
            else:
                return at - (words[at - 1] == "::")
        return max(at, 0)

    def _is_call(self, closing: int) -> bool:
        """Or else the brackets are a cast's or a condition's."""
        before = self._words[since_opened(self._words, closing) - 1]
        return before.isidentifier() and before not in _KEYWORDS
