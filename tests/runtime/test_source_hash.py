"""Which edits to our own kernels retire tuned rows."""

import pytest
import torch

import tuned_kernels as kernels
from tuned_kernels.elementwise import headers
from tuned_kernels.runtime import sources
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.sources import source_hash


def test_the_source_hash_covers_includes_but_not_comments_or_names(tmp_path):
    def hash_of(header, name="kernel"):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        (folder / f"{name}.cuh").write_text(header)
        (folder / f"{name}.cu").write_text(f'#include "{name}.cuh"\n')
        return source_hash(folder / f"{name}.cu")

    assert hash_of("int a = 1;") == hash_of("// Why.\nint a =  1; /* More. */")
    assert hash_of("int a = 1;") != hash_of("int a = 2;")
    assert hash_of("int a = 1;") == hash_of("int a = 1;", "renamed")


@pytest.mark.parametrize(
    ("file", "op", "variant"),
    [
        ("clear.cu", "histc", "private"),
        ("clear.cu", "linalg.qr", "blocked"),
        ("scan_rows.cu", "nonzero", "mark"),
        ("sort.cu", "scatter_add", "sorted"),
        ("packed.cu", "scatter", "strided"),
    ],
)
def test_an_edit_to_another_familys_step_retires_the_rows(monkeypatch, file, op, variant):
    def hashes():
        source_hash.cache_clear()
        found = OPS[op].source_hash(variant), OPS["index_select"].source_hash("rows")
        source_hash.cache_clear()
        return found

    before, flatten = hashes(), sources.flatten
    monkeypatch.setattr(sources, "flatten", lambda path: flatten(path) + ";" * (path.name == file))
    assert [old != new for old, new in zip(before, hashes(), strict=True)] == [True, False]


def test_a_variant_cannot_launch_from_a_file_that_its_hash_leaves_out(monkeypatch):
    call = capture(kernels.histc, torch.ones(64), 4, 0, 2)
    monkeypatch.setattr(call.variants["global"], "other_sources", (), raising=False)
    with pytest.raises(AssertionError, match=r"undeclared: .*clear\.cu"):
        call.plan(call.default("global"))


def test_code_that_is_as_it_was_released_keeps_its_released_hash():
    # A vendor variant has no code of ours, so no edit will ever change this one.
    assert OPS["linalg.qr"].source_hash("vendor") == "7a5f1a61c39686da"


@pytest.mark.parametrize(("edit", "is_kept"), [("// Why.\n", True), ("int more;", False)])
def test_only_code_counts_in_the_key_of_a_formula_for_some_dtypes(monkeypatch, edit, is_kept):
    def key():
        return capture(kernels.mul, *torch.ones(2, 8, dtype=torch.complex64)).key

    before, text = key(), headers.beyond_math
    monkeypatch.setattr(headers, "beyond_math", lambda header: text(header) + edit)
    assert (key() == before) == is_kept
