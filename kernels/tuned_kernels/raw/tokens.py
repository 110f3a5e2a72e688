"""C++ text as tokens, which is as much parsing as we do."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
    (?P<skipped> //[^\n]* | /\*.*?(?:\*/|\Z) | \#(?:\\\n|[^\n])* )
    | R"(?P<mark>[^\s()\\]{0,16})\(.*?(?:\)(?P=mark)"|\Z)
    | "(?:\\.|[^"\\\n])*"? | '(?:\\.|[^'\\\n])*'?
    | \d[\w.']* | \w+ | :: | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


class Token(NamedTuple):
    text: str
    start: int
    end: int


def tokens_of(text: str, start: int = 0, end: int | None = None) -> Iterator[Token]:
    """Without comments and directives."""
    for match in _TOKEN.finditer(text, start, len(text) if end is None else end):
        if not match["skipped"]:
            yield Token(match[0], *match.span())


def until_closed(words: Sequence[str], opening: int) -> int:
    """The position of the bracket that closes the one at `opening`, or else the end."""
    depth = 0
    for at in range(opening, len(words)):
        depth += (words[at] in _OPENING) - (words[at] in _CLOSING)
        if not depth:
            return at
    return len(words)


def since_opened(words: Sequence[str], closing: int) -> int:
    """The position of the bracket that the one at `closing` closes, or else the start."""
    opening, depth = "([{<"[")]}>".index(words[closing])], 0
    for at in range(closing, 0, -1):
        depth += (words[at] == words[closing]) - (words[at] == opening)
        if not depth:
            return at
    return 0


def outermost(words: Sequence[str], span: range) -> Iterator[int]:
    """The positions in a declaration that lie within no brackets, angle brackets included."""
    at, angles = span.start, 0
    while at < span.stop:
        if not angles:
            yield at
        angles = max(angles + (words[at] == "<") - (words[at] == ">"), 0)
        at = (until_closed(words, at) if words[at] in _OPENING else at) + 1


def split_at_commas(words: Sequence[str], span: range) -> list[range]:
    commas = [at for at in outermost(words, span) if words[at] == ","]
    starts = [span.start, *(at + 1 for at in commas)]
    return list(map(range, starts, [*commas, span.stop])) if span else []
