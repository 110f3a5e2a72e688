"""Our own kernels, each with one line changed."""

from typing import NamedTuple


class Mutant(NamedTuple):
    op: str
    variant: str
    old: str
    new: str
    symptom: str


MUTANTS = {
    "tail stored unmasked": Mutant(
        "relu",
        "packed",
        "if (start[0] + i < width) out.store(nth(i), results[i]);",
        "*(out.view.address(start) + i) = results[i];",
        "outside every tensor|wrote",
    ),
    "stores not realigned": Mutant(
        "relu",
        "packed",
        "sizeof(*out.view.data) % PACK;",
        "sizeof(*out.view.data) % 1;",
        "misaligned|are wrong",
    ),
    "shifted loads without a margin": Mutant(
        "add", "packed", "|| ...) ? PACK : 0;", "|| ...) ? 0 : 0;", "outside every tensor"
    ),
    "last element dropped": Mutant(
        "where",
        "strided",
        "if (first + u * THREADS < shape.count)",
        "if (first + u * THREADS + 1 < shape.count)",
        "are wrong",
    ),
    "barrier missing": Mutant(
        "add",
        "tiled",
        "__syncthreads();\n      const auto turned",
        "const auto turned",
        "are wrong",
    ),
    "offsets in 32 bits": Mutant(
        "relu", "strided", "Offset offset = 0;", "int offset = 0;", "outside every tensor"
    ),
    "negated view read raw": Mutant(
        "relu",
        "strided",
        "if constexpr (NEG) element",
        "if constexpr (false) element",
        "negated view",
    ),
    "ties rounded up": Mutant(
        "add", "strided", "- 1 + (rebiased >> DROPPED & 1);", "* 2 - 1;", "are wrong"
    ),
    "bounds off by one": Mutant(
        "index_select",
        "rows",
        "u64(index) < u64(size)",
        "u64(index) <= u64(size)",
        "outside every tensor|accepted",
    ),
    "repeated row skipped": Mutant(
        "index_select",
        "banded",
        "if (!repeats(r)) word = words[r];",
        "word = words[r];",
        "are wrong",
    ),
    "counters not cleared": Mutant(
        "index_select",
        "inverted",
        "if (group <= groups.count)",
        "if (group < groups.count)",
        "outside every tensor|are wrong",
    ),
}
