"""Turning preprocessed CUDA into C++, where a macro cannot. Every token stays on its line."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from tuned_kernels.raw.emulator import ptx
from tuned_kernels.raw.tokens import (
    outermost,
    since_opened,
    split_at_commas,
    tokens_of,
    until_closed,
)

# The preprocessor's mark of where the next line came from. Flag 3 is for a system header.
_LINE_MARK = re.compile(r'^# (\d+) "((?:\\.|[^"\\\n])*)"([ \d]*)\n', re.MULTILINE)
# Source for NVRTC often defines these itself, and as other types than the C library does.
_OFTEN_DEFINED = (
    *("int8_t", "int64_t", "uint64_t", "ulong"),
    *("size_t", "intptr_t", "uintptr_t", "ptrdiff_t"),
)
# The C library's headers declare these and NVRTC does not, so a source may give them a meaning.
_TAKEN_BY_LIBC = {
    *("div", "ldiv", "select", "index", "rindex", "gamma", "gammaf", "random", "rand", "srand"),
    *("drand48", "remove", "rename", "rewind", "system", "qsort", "bsearch", "finite", "ffs"),
    *("fadd", "fsub", "fmul", "fdiv", "ffma", "fsqrt", "drem", "scalb", "significand", "lerp"),
}
_ATTRIBUTES = ("__attribute__", "alignas")
_CONTROL = ("if", "constexpr", "for", "while", "switch")
_ASM = ("asm", "__asm", "__asm__")
REFUSAL = "emulator_refusal_"


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Rewritten:
    """`text` is C++. What cannot be emulated becomes a call of an undefined function, so that the
    linker refuses it only if the kernel reaches it. `refusals` says what each of those stands for.
    """

    def __init__(self, preprocessed: str) -> None:
        self._original, self.refusals = preprocessed, list[tuple[str, Place]]()
        self._shared_ranks: dict[str, int] = {}
        self._marks = list(_LINE_MARK.finditer(preprocessed))
        self._tokens = [
            token for _, start, end in _users_parts(preprocessed)
            for token in tokens_of(preprocessed, start, end)
        ]  # fmt: skip
        self._words = [each.text for each in self._tokens]
        self._rename(self._own_types() | self._own_names())
        self._new = list(self._words)
        rules = self._rules()
        for at, word in enumerate(self._words):
            if word in rules:
                rules[word](at)
        self.text = "".join(self._pieces())

    @cached_property
    def files(self) -> set[str]:
        """The user's own."""
        return {mark[2] for mark, _, _ in _users_parts(self._original)}

    def line_at(self, place: Place) -> str:
        """As the compiler read it."""
        for mark, start, end in _users_parts(self.text):
            lines = self.text[start:end].split("\n")
            found = lines[place.line - int(mark[1]) :][:1] if place.line >= int(mark[1]) else []
            if mark[2] == place.file and found and found[0].strip():
                return found[0]
        return ""

    def _rules(self) -> dict[str, Callable[[int], None]]:
        """By the word that sets each off. A rule is given that word's position."""
        rules = {"__shared__": self._shared, "__launch_bounds__": self._launch_bounds}
        return (
            rules | {"return": self._return, "&": self._address_of} | dict.fromkeys(_ASM, self._asm)
        )

    def _pieces(self) -> Iterator[str]:
        yield "".join(f'extern "C" void {REFUSAL}{n}();' for n in range(len(self.refusals))) + "\n"
        done = 0
        for token, new in zip(self._tokens, self._new, strict=True):
            if new != token.text:
                yield self._original[done : token.start] + new
                done = token.end
        yield self._original[done:]

    def _own_types(self) -> set[str]:
        words = self._words
        return {
            word
            for at, word in enumerate(words[:-1])
            if word in _OFTEN_DEFINED
            and words[at - 1] in ("char", "int", "long", "unsigned", "using")
            and words[at + 1] in (";", "=")
        }

    def _own_names(self) -> set[str]:
        """Those of the C library that appear outside any function, class or namespace."""
        words, found, at = self._words, set(), 0
        while at < len(words):
            if words[at] in _TAKEN_BY_LIBC:
                found.add(words[at])
            is_skipped = words[at] in ("(", "[", "{") and words[at - 1] != '"C"'
            at = (until_closed(words, at) if is_skipped else at) + 1
        return found

    def _rename(self, names: set[str]) -> None:
        words = self._words
        for at, word in enumerate(words):
            scope = ["::"] if word in _OFTEN_DEFINED else ["std", "::"]
            if word in names and words[at - len(scope) : at] != scope:
                words[at] = f"users_{word}"

    def _return(self, at: int) -> None:
        if self._words[at + 1 : at + 2] == [";"] and not self._ends_function(at):
            self._new[at : at + 2] = "{ emulator::returning(); return", "; }"

    def _ends_function(self, at: int) -> bool:
        """Whether a `return;` is its function's last statement, and so leaves nothing out."""
        words = self._words
        if words[at - 1] not in (";", "}") or words[at + 2 : at + 3] != ["}"]:
            return False
        before = since_opened(words, at + 2) - 1
        return words[before] == ")" and words[since_opened(words, before) - 1] not in _CONTROL

    def _address_of(self, at: int) -> None:
        """`&tile[i][j]` may be out of range until it is used, so it becomes pointer arithmetic."""
        words, opening = self._words, at + 2
        rank = self._shared_ranks.get("".join(words[at + 1 : opening]), 0)
        if words[at - 1 : at] == ["&"]:  # The operator is `&&`.
            return
        for _ in range(rank):
            if words[opening : opening + 1] != ["["] or until_closed(words, opening) == len(words):
                return
            closing = until_closed(words, opening)
            self._new[at + 1] = f"(*({self._new[at + 1]}"
            self._new[opening], self._new[closing], opening = " + (", ")))", closing + 1

    def _launch_bounds(self, at: int) -> None:
        """They move into the kernel's body, as a check."""
        words, end = self._words, until_closed(self._words, at + 1) + 1
        bounds, body = self._text(range(at + 1, end)), self._next(end, "{", ";")
        self._erase(range(at, end))
        if words[body : body + 1] == ["{"]:
            self._new[body] += f" emulator_launch_bounds{bounds};"

    def _shared(self, at: int) -> None:
        """The declaration becomes a typedef, and each name a reference to the emulator's memory."""
        words, start, end = self._words, at, self._next(at, ";")
        while start and words[start - 1] not in (";", "{", "}", ":"):
            start -= 1
        outer = list(outermost(words, range(start, end)))
        memory = "dynamic" if any(words[each] == "extern" for each in outer) else "static"
        for each in outer:
            if words[each] in ("__shared__", "static", "extern"):
                self._new[each] = ""
            elif words[each] in _ATTRIBUTES:  # The emulator aligns each array as far as any asks.
                self._erase(range(each, until_closed(words, each + 1) + 1))
        names = [self._declared(each) for each in split_at_commas(words, range(start, end))]
        if end == len(words) or None in names:
            self._erase(range(start, end))
            self._new[start] = self._refusal("this declaration of __shared__ memory", at)
            return
        self._new[start] = f"typedef {self._new[start]}"
        for each in filter(None, names):
            name, kind = words[each], f"emulator_type_of_{words[each]}"
            self._new[each] = kind
            self._shared_ranks[name] = self._subscripts_after(each)
            self._new[end] += (
                f' static {kind}& {name} = emulator::{memory}_shared<{kind}>("{name}");'
            )

    def _subscripts_after(self, at: int) -> int:
        count = 0
        while self._words[at + 1 : at + 2] == ["["]:
            at, count = until_closed(self._words, at + 1), count + 1
        return count

    def _declared(self, declarator: range) -> int | None:
        """The position of its name."""
        found = None
        for at in outermost(self._words, declarator):
            if self._new[at] in ("(", "{"):
                found = None
            elif self._new[at].isidentifier():
                found = at
        return found

    def _asm(self, at: int) -> None:
        words, opening = self._words, self._next(at, "(", ";")
        if words[opening : opening + 1] != ["("]:
            return
        closing = until_closed(words, opening)
        template = self._next(opening + 1, ":", "::", ")")
        operands = [
            self._text(range(each + 1, until_closed(words, each)))
            for each in outermost(words, range(template, closing))
            if words[each] == "("
        ]
        strings = words[opening + 1 : template]
        text = "".join(each[1:-1] if each[0] == '"' else f" {each} " for each in strings)
        steps = [
            ptx.translate(each, operands) or self._refusal(f"the inline PTX `{each}`", at)
            for each in ptx.instructions(text)
        ]
        self._erase(range(at, closing + 1))
        self._new[at] = f"(void)({', '.join(steps) or 0})"

    def _refusal(self, what: str, at: int) -> str:
        start = self._tokens[at].start
        mark = self._marks[bisect_right(self._marks, start, key=re.Match.start) - 1]
        line = int(mark[1]) + self._original.count("\n", mark.end(), start)
        self.refusals.append((what, Place(mark[2], line)))
        return f"{REFUSAL}{len(self.refusals) - 1}()"

    def _next(self, at: int, *wanted: str) -> int:
        """The position of the first of these words that is in no bracket, or else the end."""
        words = self._words
        while at < len(words) and words[at] not in wanted:
            at = (until_closed(words, at) if words[at] in ("(", "[", "{") else at) + 1
        return min(at, len(words))

    def _text(self, span: range) -> str:
        """On one line. An operator such as `==` is several tokens, which must stay together."""
        tokens = self._tokens[span.start : span.stop]
        gaps = ["", *("" if a.end == b.start else " " for a, b in pairwise(tokens))]
        return "".join(map(str.__add__, gaps, self._words[span.start : span.stop]))

    def _erase(self, span: range) -> None:
        for at in span[: len(self._new) - span.start]:
            self._new[at] = ""


def _users_parts(text: str) -> Iterator[tuple[re.Match[str], int, int]]:
    """Each mark that is not a system header's, with the span that follows it."""
    for mark, following in pairwise([*_LINE_MARK.finditer(text), None]):
        if mark and "3" not in mark[3].split():
            yield mark, mark.end(), following.start() if following else len(text)
