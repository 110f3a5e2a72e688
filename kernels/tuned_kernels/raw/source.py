"""A user's source with its options, as both compilers take it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

_SIGNATURE = Path(__file__).parent / "include" / "signature.cuh"
_NAME = re.compile(r"(?:\w*::)*([A-Za-z_]\w*)(?:\s*<[\w :,<>*&()+\-.']*>)?", re.ASCII)
# The options that may be followed by their value, as the next word.
_WITH_VALUE = {
    "-D": "--define-macro",
    "-U": "--undefine-macro",
    "-I": "--include-path",
    "-include": "--pre-include",
    "-std": "--std",
}
# Others that may be, which become one word.
_JOINED = re.compile(
    r"--?(arch|gpu-architecture|gencode|maxrregcount|Xptxas|ptxas-options|diag-suppress)"
)


class Option(NamedTuple):
    """`flag` is the short form, for those of `_WITH_VALUE`. Any other option is all `flag`."""

    flag: str
    value: str = ""


@dataclass(frozen=True)
class Source:
    code: str
    name: str
    options: tuple[str, ...]

    def __post_init__(self) -> None:
        for what, text in (("code", self.code), ("name", self.name)):
            if not isinstance(text, str):
                raise TypeError(f"{what} must be a str, not {type(text).__name__}")
        if "\0" in self.code:
            raise ValueError("code holds a NUL character. Was it decoded from UTF-16?")
        if not _NAME.fullmatch(self.name):
            raise ValueError(
                f'name must be a kernel\'s name, such as "scale" or "scale<float, 4>", '
                f"not {self.name!r}"
            )
        for each in self.options:
            if not isinstance(each, str) or not each.isprintable() or each.endswith("\\"):
                raise ValueError(f"options must each be one line of text, not {each!r}")
        self.parsed  # noqa: B018 (It raises now, and not at the first call.)

    @cached_property
    def function(self) -> str:
        """The name without its namespace and template arguments."""
        return self.name.partition("<")[0].rpartition(":")[2].strip()

    @property
    def file(self) -> str:
        """What compilers and errors call the source."""
        return f"{self.function}.cu"

    @cached_property
    def parsed(self) -> list[Option]:
        return list(_parse(iter(self.options)))

    def values_of(self, flag: str) -> list[str]:
        return [each.value for each in self.parsed if each.flag == flag]

    @property
    def other_options(self) -> list[str]:
        return [each.flag for each in self.parsed if each.flag not in _WITH_VALUE]

    def compiler_options(self) -> list[str]:
        """Those that g++ and NVRTC share."""
        standard = (self.values_of("-std") or ["c++17"])[-1]
        folders = [f"-I{Path(each).absolute()}" for each in self.values_of("-I")]
        macros = [flag + value for flag, value in self.parsed if _is_for_headers(flag, value)]
        # Our headers need C++17, and earlier code compiles as that.
        return [f"-std={re.sub('(03|11|14)$', '17', standard)}", *folders, *macros]

    def text(self, preamble: str = "") -> str:
        """Macros come after our own code, which a name such as N or T would break."""
        return f"{_SIGNATURE.read_text(encoding='utf-8')}\n{preamble}\n{self.users_text(self.file)}"

    def users_text(self, file: str) -> str:
        """The code, after the macros and the headers of its options."""
        lines = ['#line 1 "options"']
        for flag, value in self.parsed:
            name, equals, meaning = value.partition("=")
            if _is_for_headers(flag, value):
                continue
            if flag in ("-D", "-U"):
                lines.append(f"#undef {name.partition('(')[0]}")
            if flag == "-D":
                lines.append(f"#define {name} {meaning if equals else 1}")
        lines += [f'#include "{Path(each).absolute()}"' for each in self.values_of("-include")]
        return "\n".join([*lines, f'#line 1 "{file}"', self.code.removeprefix("\ufeff"), ""])

    @property
    def codes_expression(self) -> str:
        """The type that `signature.cuh` gives the kernel's parameters."""
        return f"decltype(kernels_signature::codes_of(&{self.name}))"


def _is_for_headers(flag: str, value: str) -> bool:
    return flag in ("-D", "-U") and value.startswith(("_", "NDEBUG"))


def _parse(words: Iterator[str]) -> Iterator[Option]:
    for word in map(str.strip, words):
        for short, long in _WITH_VALUE.items():
            if match := re.fullmatch(rf"(?:{long}|{short})[= ]*(.*)", word):
                if not (value := match[1] or next(words, "")):
                    raise ValueError(f"the option {word} needs a value")
                if short == "-include" and '"' in value:
                    raise ValueError(f"the file of {word} cannot have a quote in it")
                yield Option(short, value)
                break
        else:
            yield Option(f"{word}={next(words, '')}" if _JOINED.fullmatch(word) else word)
