"""The emulator's report of a fault, as an exception that quotes the user's source."""

from __future__ import annotations

import ctypes
import linecache
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import dropwhile

from tuned_kernels.raw.emulator.rewriting import Place, Rewritten
from tuned_kernels.raw.tokens import tokens_of
from tuned_kernels.runtime.backends.emulator.compiler import workspace
from tuned_kernels.runtime.errors import KernelFault, NotEmulated

# As `Fault` of `state.h` numbers them.
_KINDS = ("", "memory", "race", "deadlock", "trap", "too large", "not emulated")
_COLUMN = re.compile(r"<column (\d+)>")


@dataclass(frozen=True, eq=False)
class Built:
    library: ctypes.CDLL
    image: bytes  # For its debug information, as the cache may drop the file.
    rewritten: Rewritten
    texts: Mapping[str, str]  # Of the user's source that is in no file.


class Report(ctypes.Structure):
    _fields_ = (
        ("fault", ctypes.c_int),
        ("sites", ctypes.c_uint * 2),
        ("message", ctypes.c_char * 600),
    )


def error_of(report: Report, name: str, built: Built) -> Exception:
    """The first line says what happened, and each further one where a thread was."""
    places = [_place_of(site, built) for site in report.sites if site]
    what = report.message.decode(errors="replace")
    if match := _COLUMN.search(what):
        line = built.rewritten.line_at(places[0]) if places[0] else ""
        what = what.replace(match[0], _indexed_name(line[: int(match[1])]))
    where = [f"at {each}: {_text_at(each, built)}" for each in places if each]
    kind, message = _KINDS[report.fault], "\n".join([what, *dict.fromkeys(where)])
    if kind == "not emulated":
        return NotEmulated(f"{name}: the emulator would differ from a GPU: {message}")
    if kind == "too large":
        return ValueError(f"{name}: {message}")
    fault = KernelFault(f"{name}: {message}")
    fault.kind = kind
    return fault


@lru_cache(maxsize=256)  # A check meets one fault in many cases.
def _place_of(site: int, built: Built) -> Place | None:
    """The innermost of the calls that were inlined there, leaving out the headers' own."""
    with workspace() as folder:
        (folder / "a.out").write_bytes(built.image)
        command = ["addr2line", "--inlines", hex(site)]
        output = subprocess.run(command, capture_output=True, text=True, cwd=folder).stdout
    for path, line in re.findall(r"^(.+):(\d+)", output, re.MULTILINE):
        for file in built.rewritten.files:
            if path == file or path.endswith(f"/{file}"):
                return Place(file, int(line))
    return None


def _text_at(place: Place, built: Built) -> str:
    if place.file in built.texts:
        return "".join(built.texts[place.file].split("\n")[place.line - 1 : place.line]).strip()
    return linecache.getline(place.file, place.line).strip()


def _indexed_name(text: str) -> str:
    """Of the array whose subscript ends the text."""
    words: Sequence[str] = [each.text for each in tokens_of(text)]
    depth = 0
    for word in dropwhile(lambda word: word != "]", reversed(words)):
        depth += (word == "]") - (word == "[")
        if not depth and word.isidentifier():
            return word
    return "an array"
