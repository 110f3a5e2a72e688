"""Kernel source files, and the template instantiations that are built from them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuned_kernels.runtime.arguments import Argument

WARP = 32
_HEADERS = Path(__file__).parent / "include"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_RELEASED_HASHES = Path(__file__).with_name("released_hashes.json")
_LINE_MARK = re.compile(r"^#line .*$", re.MULTILINE)
_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


class Kernel(NamedTuple):
    """One instantiation of a `__global__` template in `source`, after the C++ in `preamble`."""

    source: Path
    expression: str
    preamble: str = ""

    @property
    def name(self) -> str:
        return self.expression.partition("<")[0]

    def digest(self, *toolchain: str) -> str:
        """A name for the built kernel that changes with anything that it is built from."""
        return digest(_text_digest(self.source), self.expression, self.preamble, *toolchain)


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    arguments: Sequence[Argument]
    shared_bytes: int = 0  # The size of `dynamic_shared()` in `include/shared.cuh`.
    cluster: int = 1  # So many neighbouring blocks run at once, and can reach one another.
    # It may start before the last launch ends: see `include/dependent_launch.cuh`.
    is_dependent: bool = False
    # No less than the kernel declares `__shared__`. A launch with `shared_bytes` must give it.
    static_bytes: int = 0
    ends_wait: bool = False  # A call that awaits its faults need not await the later launches.


def instantiate(template: str, *parameters: object) -> str:
    """The C++ for `template<parameters...>`. An `Argument` stands for its type."""
    return f"{template}<{', '.join(map(_spell, parameters))}>"


def _spell(parameter: object) -> str:
    if isinstance(parameter, Argument):
        return parameter.ctype
    return str(parameter).lower() if isinstance(parameter, bool) else str(parameter)


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


@cache
def flatten(source: Path) -> str:
    """The file after everything it includes, each once, with `#line` marks for diagnostics."""
    texts: dict[Path, str] = {}

    def visit(path: Path) -> None:
        text = path.read_text(encoding="utf-8")
        for name in _INCLUDE.findall(text):
            header = path.parent / name if (path.parent / name).exists() else _HEADERS / name
            if header not in texts:
                visit(header)
        body = _INCLUDE.sub("", text).replace("#pragma once", "")
        texts[path] = f'#line 1 "{path.name}"\n{body}'

    visit(source)
    return "\n".join(texts.values())


@cache
def _text_digest(source: Path) -> str:
    return digest(flatten(source))


@cache
def source_hash(*parts: Path | str) -> str:
    """Identifies the code that a tuned row was measured on, given its files and generated text.

    Comments, spacing and the names of files do not count.
    """
    text = "\n".join(flatten(part) if isinstance(part, Path) else part for part in parts)
    code = _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", _LINE_MARK.sub("", text))
    found = digest(*re.findall(r"\w+|\S", code))[:16]
    return _released_hashes().get(found, found)


@cache
def _released_hashes() -> dict[str, str]:
    """Unchanged code keeps the hash that stored rows know it by, though the method has changed."""
    return json.loads(_RELEASED_HASHES.read_bytes())
