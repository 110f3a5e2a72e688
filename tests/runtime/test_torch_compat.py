"""The private names of torch's that we use are all in one module, and all exist."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

from tuned_kernels import _torch_compat as compat

ROOT = Path(__file__).parents[2]
SOURCES = [
    path for top in ("kernels", "conformance", "tuner") for path in ROOT.glob(f"{top}/**/*.py")
]
ATTRIBUTES = {re.split("[.:]", name)[-1] for name in compat.NAMES}


@pytest.mark.parametrize("name", compat.NAMES)
def test_torch_has(name):
    if "._cuda_" in name and not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch")
    assert pkgutil.resolve_name(name) is not None


def test_a_missing_name_fails_where_it_is_used_and_says_which():
    gone = compat._find("torch:_C._gone")
    for use in (gone, lambda: gone.member):
        with pytest.raises(RuntimeError, match=r"needs torch\._C\._gone, which torch .* lacks"):
            use()


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            dotted = ast.unparse(node)
            is_of_an_object = node.attr in ATTRIBUTES and not dotted.startswith(
                ("self._", "compat.")
            )
            if re.match(r"torch\b[\w.]*\._[^_]", dotted) or (
                is_of_an_object and node.attr[0] == "_"
            ):
                yield dotted
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = (
                f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names
            )
            yield from (path for path in paths if re.match(r"torch\b.*\._[^_]", path))


@pytest.mark.slow
def test_no_other_module_names_one():
    sample = "from torch.utils._pytree import f; torch._C.g; x._version; torch.__version__"
    assert len(set(private_names(sample))) == 4
    others = (path for path in SOURCES if path.name != "_torch_compat.py")
    assert [(path.name, name) for path in others for name in private_names(path.read_text())] == []
