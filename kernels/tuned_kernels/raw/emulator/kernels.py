"""A `RawKernel` on the emulator: building it, and giving it its arguments."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Sequence
from ctypes import c_ulonglong, c_void_p
from functools import cache
from typing import NamedTuple

from torch import Tensor

from tuned_kernels.raw import gpu
from tuned_kernels.raw.emulator import launching, toolchain
from tuned_kernels.raw.emulator.faults import Built
from tuned_kernels.raw.emulator.rewriting import REFUSAL, Rewritten
from tuned_kernels.raw.launch import Launch
from tuned_kernels.raw.signature import NULL, parameters_of
from tuned_kernels.raw.source import Source
from tuned_kernels.runtime import log
from tuned_kernels.runtime.backends import cache as disk
from tuned_kernels.runtime.backends.emulator.compiler import workspace
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.errors import CompileError, NotEmulated, SetupError
from tuned_kernels.runtime.sources import digest

_FLAGS = (
    *toolchain.LIBRARY_FLAGS,
    *("-fwhole-program", "-fno-exceptions", "-fno-rtti", "-D__CUDACC_RTC__"),
    "-D_GLIBCXX_BITS_SPECFUN_H",  # CUDA lacks these functions, and they are slow to parse.
)
# With no C library, the linker refuses any function of the host's, such as malloc.
_LINKER_FLAGS = ("-nostdlib", "-lm", "-lgcc", "-Wl,-z,defs")
_EXPORT = 'extern "C" __attribute__((visibility("default"), externally_visible)) const'
_EXPORTS = "the name of the kernel"  # What the compiler's errors call them.
# A vaster tensor is mostly gaps, as a strided view is, and the kernel uses it where it is.
_MOST_COPIED_BYTES = 256 << 20


class _Span(NamedTuple):
    """The memory from a tensor's first element to its last."""

    begin: int
    end: int
    position: int


class EmulatedKernel:
    def __init__(self, source: Source, card: Card) -> None:
        self._name, self.card, self._built = source.name, card, _build(source, card)
        library = self._built.library
        count = c_ulonglong.in_dll(library, "emulator_codes").value
        codes = (c_ulonglong * (count + 1)).in_dll(library, "emulator_codes")
        self.parameters = parameters_of(source, codes[1:])
        self._kernel = ctypes.addressof(c_void_p.in_dll(library, "emulator_kernel"))
        for each in self.parameters:
            if each.points_to_pointers:
                raise NotEmulated(
                    f"{source.name}: {each.name} points to pointers, and the emulator knows only "
                    "the memory of tensors that are arguments"
                )

    def run(self, launch: Launch, arguments: Sequence[Tensor | bytes]) -> None:
        with launching.launching(self._name, self._built, self.card) as opened:
            values = list(map(_aligned, self._placed(opened, arguments)))
            pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
            opened.run(self._kernel, ctypes.addressof(pointers), launch, may_hide_tensors=True)

    def _placed(
        self, opened: launching.OpenLaunch, arguments: Sequence[Tensor | bytes]
    ) -> list[bytes]:
        """Each parameter's bytes. Tensors that overlap make one buffer."""
        tensors = {n: each for n, each in enumerate(arguments) if isinstance(each, Tensor)}
        values = [each if isinstance(each, bytes) else NULL for each in arguments]
        for group in _overlapping(tensors):
            begin = group[0].begin
            size = max(each.end for each in group) - begin
            name = " and ".join(self.parameters[each.position].name for each in group)
            item_bytes = min(tensors[each.position].element_size() for each in group)
            phase = begin - tensors[group[0].position].untyped_storage().data_ptr()
            is_copied = size <= _MOST_COPIED_BYTES
            placed = opened.add_buffer(name, begin, size, item_bytes, phase if is_copied else None)
            for each in group:
                values[each.position] = (placed + each.begin - begin).to_bytes(8, "little")
        return values


def load(source: Source) -> EmulatedKernel:
    loaded = _load(source, launching.emulated_card())
    if isinstance(loaded, CompileError):
        raise type(loaded)(*loaded.args)
    return loaded


@cache
def _load(source: Source, card: Card) -> EmulatedKernel | CompileError:
    """An error is kept too, or a check would compile again for each of its cases."""
    try:
        return EmulatedKernel(source, card)
    except NotEmulated as error:
        return error.with_traceback(None)
    except CompileError as error:
        return _explained(str(error), source)


def _build(source: Source, card: Card) -> Built:
    """The preprocessor runs each time, so the cache sees an edit to any header."""
    toolchain.require_known_options(source.name, source.other_options)
    runtime = toolchain.runtime_name()
    flags = [*_FLAGS, *toolchain.kernel_flags(), *source.compiler_options()]
    text = f"""#include <emulator/prelude.h>
{source.text(toolchain.our_includes(source.code))}
#line 1 "{_EXPORTS}"
{_EXPORT} emulator::Kernel emulator_kernel = {{
    emulator::run_thread<&{source.name}>, __ehdr_start, _end, &emulator::dynamic_array}};
{_EXPORT} {source.codes_expression} emulator_codes = {{}};
"""
    for_card = [*flags, toolchain.architecture_flag(card)]
    rewritten = Rewritten(toolchain.preprocess(source.name, text, for_card, {"iostream": ""}))
    name = f"{source.function}-{digest(runtime, rewritten.text, *flags, *_LINKER_FLAGS)}.so"

    def make() -> None:
        log.compiles.debug("%s with g++ for the emulator", source.name)
        arguments = [*flags, "-x", "c++-cpp-output", "-", "-x", "none", *_LINKER_FLAGS]
        try:
            with workspace() as folder:
                disk.store(toolchain.link(source.name, arguments, folder, rewritten.text), name)
        except CompileError as error:
            raise _refusal(str(error), source, rewritten) or error from None

    return Built(*launching.load(name, make), rewritten, {source.file: source.code})


def _refusal(output: str, source: Source, rewritten: Rewritten) -> NotEmulated | None:
    """If the linker found that the kernel reaches something that the emulator lacks."""
    if numbers := re.findall(rf"undefined \w+.*{REFUSAL}(\d+)", output):
        what, place = rewritten.refusals[min(map(int, numbers))]
        return NotEmulated(f"{source.name}: the emulator cannot run {what}, at {place}")
    # After the line, newer linkers give the place in the section too.
    if match := re.search(r"([^/\s:]+:\d+):\S* undefined reference to [`'](.+)'", output):
        return NotEmulated(f"{source.name}: the emulator has no {match[2]}, at {match[1]}")
    return None


def _explained(message: str, source: Source) -> CompileError:
    """The fault is the emulator's if NVRTC, where there is one, compiles the source."""
    if match := re.search(f"{_EXPORTS}:.*error: (.*)", message.partition("\n")[0]):
        return CompileError(f"the source has no single kernel named {source.name}: {match[1]}")
    try:
        gpu.build(source, "compute_90")
    except (CompileError, SetupError):
        return CompileError(message)
    return NotEmulated(f"although NVRTC compiles it, {message}")


def _overlapping(tensors: dict[int, Tensor]) -> Iterator[list[_Span]]:
    """An empty tensor is left out, as a GPU gets a null pointer for it."""
    group: list[_Span] = []
    for span in sorted(_span(each, n) for n, each in tensors.items() if each.numel()):
        if group and span.begin >= max(each.end for each in group):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _span(tensor: Tensor, position: int) -> _Span:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    begin = tensor.data_ptr()
    return _Span(begin, begin + (last + 1) * tensor.element_size(), position)


def _aligned(value: bytes) -> ctypes.Array[ctypes.c_char]:
    """A copy that any parameter's alignment allows."""
    memory = ctypes.create_string_buffer(len(value) + 256)
    aligned = (ctypes.c_char * len(value)).from_buffer(memory, -ctypes.addressof(memory) % 256)
    aligned.raw = value
    return aligned
