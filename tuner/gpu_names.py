"""One GPU has many names."""

from __future__ import annotations

import re


def answers_to(name: str, wanted: str) -> bool:
    """Whether `wanted` is whole words of `name`: "h100" is any H100, but "a10" is no A100."""
    words = _words(name)
    runs = {
        "".join(words[start:end]) for start in range(len(words)) for end in range(len(words) + 1)
    }
    return bool(_words(wanted)) and runs.issuperset(_words(wanted))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())
