"""Prints each public name with its parameters, and each command with its options.

Run on a release, it writes the file in tests/formats/ that later code is held to.
"""

import inspect
from types import ModuleType

import click

import conformance
import tuned_kernels as kernels

_MARKS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def parameters(value):
    """Such as `input dim=None * out=None`. A default that is no plain value is `...`."""
    words = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(x.startswith("*") for x in words):
            words.append("*")
        if each.kind is each.VAR_KEYWORD and "Claims" in str(each.annotation):
            words += [f"{name}=..." for name in conformance.claims.Claims.__annotations__]
        default = repr(each.default).replace(" ", "")
        default = "..." if "<" in default or len(default) > 24 else default
        words.append(_MARKS.get(each.kind, "") + each.name)
        words[-1] += "" if each.default is each.empty else f"={default}"
    return words


def names(module, prefix):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from names(value, f"{prefix}.{name}") if hasattr(value, "__all__") else ()
        elif callable(value) and not (isinstance(value, type) and issubclass(value, Exception)):
            yield f"{prefix}.{name}", parameters(value)
        else:
            yield f"{prefix}.{name}", []


def commands(command, name):
    options = (each for each in command.params if isinstance(each, click.Option))
    yield name, sorted(spelling for each in options for spelling in each.opts)
    for word, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{name} {word}")


def interface():
    from tuner.__main__ import main

    return dict(
        [*names(kernels, "kernels"), *names(conformance, "conformance"), *commands(main, "tuner")]
    )


if __name__ == "__main__":
    for name, words in interface().items():
        print(f"{name}: {' '.join(words)}".strip())
