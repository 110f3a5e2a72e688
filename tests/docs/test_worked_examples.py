"""The tutorial and the two worked operations, followed as a reader would follow them."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), flags=re.S)


def named_file(block):
    """The path in the block's first line, and the rest."""
    first, _, rest = block.partition("\n")
    return first.split()[1], rest


def is_shown(shown, output):
    """`...` stands for any text. Digits differ between machines."""
    parts = (re.escape(part.strip()) for part in re.sub(r"\d[\d,.]*", "0", shown).split("..."))
    return re.search(".*".join(parts), re.sub(r"\d[\d,.]*", "0", output), flags=re.S)


def test_the_tutorial_gives_the_output_that_it_shows(python, tmp_path):
    outputs = []
    for kind, block in blocks_of("docs/tutorial.md"):
        if kind == "console":
            for command, shown in re.findall(r"^\$ python (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                outputs.append(python(*shlex.split(command), status=None).output)
                assert is_shown(shown, outputs[-1]), outputs[-1]
            continue
        name, text = named_file(block)
        if kind == "diff":
            lines = text.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
            assert (tmp_path / name).read_text().count(old) == 1
            text = (tmp_path / name).read_text().replace(old, new)
        (tmp_path / name).write_text(text)
    assert len(outputs) == 6
    report, tuning, *_ = (block for kind, block in blocks_of("README.md") if kind != "python")
    assert is_shown(report, outputs[1])
    assert is_shown(tuning.partition("\n")[2].partition("block=")[0], outputs[4])


USE_THEM = """
import torch, tuned_kernels as kernels
assert "copy" in kernels.__file__
x = torch.randn(9, requires_grad=True)
with kernels.enable(device="cpu") as routed:
    torch.nn.functional.hardsigmoid(x.detach().clone(), inplace=True)
assert routed.calls["hardsigmoid"] == 1
compiled = torch.compile(kernels.deltas, fullgraph=True, dynamic=True, backend="aot_eager")
compiled(x).sum().backward()
assert x.grad.tolist() == [-1, *[0] * 7, 1]
"""


def test_an_op_needs_only_its_declaration_its_spec_and_its_kernel(python, tmp_path):
    copy = tmp_path / "copy"
    unwanted = shutil.ignore_patterns(".*", "site", "build", "*.egg-info")
    shutil.copytree(ROOT, copy, ignore=unwanted)
    files = [
        x for kind, x in blocks_of("docs/internals/adding-an-operation.md") if kind != "console"
    ]
    assert len(files) == 5
    for name, text in map(named_file, files):
        with (copy / name).open("a", encoding="utf-8") as file:
            file.write(text)
    paths = os.pathsep.join(str(copy / each) for each in (".", "kernels", "db"))

    python("-m", "tools.generate", PYTHONPATH=paths)
    exports = (copy / "kernels/tuned_kernels/__init__.py").read_text()
    assert all(f'    "{name}",\n' in exports for name in ("hardsigmoid", "deltas"))
    page = (copy / "docs/reference/ops/elementwise.md").read_text(encoding="utf-8")
    assert re.search(r"`hardsigmoid`.* \| floats, float8 \| yes \| yes \|", page)

    options = "-v", "--op", "hardsigmoid", "--op", "deltas"
    output = python("-m", "conformance", *options, PYTHONPATH=paths).stdout
    for name in ("hardsigmoid", "deltas"):
        assert f"[{name}-float32-gradient] PASSED" in output
    python("-c", USE_THEM, PYTHONPATH=paths)
    # The tests that go through every op need no edit for a new one.
    tests = [copy / "tests" / each for each in ("ops/test_opinfo.py", "ops/test_declarations.py")]
    tests.append(copy / "tests/tuner/test_usual_calls.py")
    python("-m", "pytest", *tests, "-k", "hardsigmoid or deltas or usual_calls", PYTHONPATH=paths)
