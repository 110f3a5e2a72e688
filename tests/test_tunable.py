"""`@kernels.tunable`, as dispatch sees it."""

import importlib
import runpy

import pytest
import torch
from stored import winner_for

import tuned_kernels as kernels
from tuned_kernels.runtime.fingerprint import fingerprint
from tuned_kernels.runtime.tracing import capture
from tuning_db import store

X = torch.ones(4, 1024)


@pytest.fixture
def launcher():
    @kernels.tunable(like="softmax", space={"block": [256, 1024], "warps": [4, 8]})
    def launcher(x, dim=-1, *, block, warps):
        if block == 1024 and x.shape[-1] % 2:
            raise NotImplementedError
        return block, warps

    return launcher


def winner(launcher, **changes):
    return winner_for(
        launcher, X, variant="launcher", config={"block": 1024, "warps": 8}, **changes
    )


def test_with_no_winner_each_parameter_takes_its_first_value(launcher):
    assert launcher(X) == (256, 4)
    assert launcher(X, warps=8) == (256, 8)
    assert kernels.explain(launcher, X).source == "default"


def test_a_winner_serves_its_key_however_the_call_is_spelt(launcher, database):
    store.save(database, [winner(launcher)])
    assert (
        launcher(X)
        == launcher(X, -1)
        == launcher(dim=-1, x=X.clone().requires_grad_())
        == (1024, 8)
    )
    for other in ((X, 0), (X.half(),), (X.T.contiguous().T,)):
        assert launcher(*other) == (256, 4)


@pytest.mark.parametrize(("lends", "source"), [(True, "nearest"), (False, "default")])
def test_a_winner_serves_other_sizes_only_if_it_was_right_at_them(
    launcher, database, lends, source
):
    store.save(database, [winner(launcher, lends=lends)])
    assert kernels.explain(launcher, torch.ones(4, 4096)).source == source


def test_a_winner_that_declines_gives_way_to_the_default(launcher, database):
    store.save(database, [winner(launcher)])
    assert launcher(torch.ones(4, 1023)) == (256, 4)


SOURCE = """
import functools
import tuned_kernels as kernels
CODE = "kernel text"
def helper(x): return x + 1
def unrelated(): return 5
def listed(x): return x * 7
SCALE, LIMIT = (1.5,), 100
TABLE = {"a": functools.partial(listed, 3)}
class Function:
    @staticmethod
    def forward(x): return x - 9
@kernels.tunable(like="relu", space={"block": [1, 2]})
def launcher(x, limit=LIMIT, *, block):
    TABLE[x] = SCALE, Function.forward(x)
    return helper(x), CODE  # A comment.
"""


@pytest.mark.parametrize(
    ("old", "new", "retires"),
    [
        ("x + 1", "x + 2", True),
        ("kernel text", "other text", True),
        ("helper(x), CODE", "CODE, helper(x)", True),
        ("(1.5,)", "(2.5,)", True),
        ("100", "200", True),
        ("x * 7", "x * 8", True),
        ("x - 9", "x - 8", True),
        ("A comment.", "Another.", False),
        ("return 5", "return 6", False),
        ("[1, 2]", "[1, 2, 4]", False),
    ],
)
def test_an_edit_to_what_the_launcher_runs_retires_its_rows(tmp_path, old, new, retires):
    hashes = set()
    for name, text in (("before", SOURCE), ("after", SOURCE.replace(old, new))):
        (tmp_path / f"{name}.py").write_text(text)
        hashes.add(runpy.run_path(tmp_path / f"{name}.py")["launcher"].launcher.source_hash(""))
    assert len(hashes) == 1 + retires


def test_a_table_that_fills_at_run_time_retires_no_row(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    function = runpy.run_path(tmp_path / "mine.py")["launcher"].launcher.function
    before = fingerprint(function)
    function(1, block=1)
    assert fingerprint(function) == before


def test_a_module_that_the_launcher_imports_counts_but_for_its_comments(tmp_path, monkeypatch):
    def launcher(x):
        from my_helpers import helper

        return helper(x)

    def hash_with(text):
        (tmp_path / "my_helpers.py").write_text(text)
        importlib.invalidate_caches()
        return fingerprint(launcher)

    monkeypatch.syspath_prepend(tmp_path)
    assert (
        hash_with("helper = abs") == hash_with("helper = abs  # Why.") != hash_with("helper = id")
    )


def test_a_winner_is_not_lent_to_another_dtype_or_from_a_single_row(launcher, database):
    x = torch.ones(1, 1024, dtype=torch.float16)
    config = {"block": 1024, "warps": 8}
    store.save(database, [winner_for(launcher, x, variant="launcher", config=config)])
    others = (x.repeat(1, 2), x.bfloat16(), x.repeat(2, 1))
    sources = [kernels.explain(launcher, each).source for each in others]
    assert sources == ["nearest", "default", "default"]


def test_tensors_in_a_list_are_in_the_key():
    @kernels.tunable(like="cat", space={"block": [1, 2]})
    def my_cat(tensors, *, block):
        return torch.cat(tensors)

    assert my_cat([X, X]).shape == (8, 1024)
    assert capture(my_cat, [X, X]).key != capture(my_cat, [X, X[:2]]).key


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "space must map"),
        ({"block": 4}, "must be a list"),
        ({"block": []}, "is empty"),
        ({"block": [object()]}, "can store only"),
        ({"blok": [1]}, "space has 'blok'"),
    ],
)
def test_a_bad_space_is_refused(space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.tunable(like="relu", space=space)(lambda x, *, block: x)
