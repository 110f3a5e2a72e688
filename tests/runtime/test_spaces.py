"""A tunable's space: `where=`, lists of configurations, and `triton.Config`s."""

import itertools
import json
import subprocess
import sys

import numpy
import pytest
import torch
from stored import winner_for
from triton import Config

import tuned_kernels as kernels
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning import space as spaces
from tuner.cli.staleness import staleness
from tuning_db import exports, store

X = torch.ones(4, 64)
SIZES = {"bm": [256, 128, 64], "bn": [256, 128, 64]}


def tunable(space, where=None, launcher=lambda x, **config: config):
    return kernels.tunable(like="relu", space=space, where=where)(launcher)


def configs(function):
    return [each.config for each in capture(function, X).choices()]


def stored(function, database, **config):
    store.save(database, [row := winner_for(function, X, variant="launcher", config=config)])
    function.launcher.forget_plans()
    return row


def test_the_default_is_the_first_legal_configuration():
    function = tunable(SIZES, lambda bm, bn: bm * bn <= 16384)
    assert function(X) == kernels.explain(function, X).config == {"bm": 256, "bn": 64}
    assert function(X, bn=256) == {"bm": 64, "bn": 256}
    assert function(X, bn=512) == {"bm": 256, "bn": 512}  # None is legal, and the caller insists.


def test_constraints_leave_what_a_plain_filter_does():
    space = {name: [4, 3, 2, 1] for name in "abcde"}
    where = [lambda d, b: b + d == 4, lambda e, limit=3: e < limit, lambda **c: c["a"] != c["e"]]
    every = [dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())]
    legal = [c for c in every if c["b"] + c["d"] == 4 and c["e"] < 3 and c["a"] != c["e"]]
    assert configs(tunable(space, where)) == legal
    assert configs(tunable(space, where[0])) == [c for c in every if c["b"] + c["d"] == 4]


def test_a_vast_space_is_not_walked_to_decorate_or_to_call():
    asked = []
    space = {f"p{n}": range(10) for n in range(12)}
    function = tunable(space, lambda p0, p11: asked.append(1) or p0 + p11 == 17)
    assert function(X) == function(X + 1) == dict.fromkeys(space, 0) | {"p0": 8, "p11": 9}
    assert len(asked) < 100
    with pytest.raises(ValueError, match="leaves more than 100,000"):
        configs(function)


def test_a_default_that_lies_deep_is_not_sought_while_a_winner_serves(database, monkeypatch):
    asked = []
    function = tunable({"a": range(200), "b": range(200)}, lambda a, b: asked.append(1) or a > 198)
    stored(function, database, a=199, b=7)
    assert (function(X), len(asked) < 11_000) == ({"a": 199, "b": 7}, True)
    monkeypatch.setattr(spaces, "MOST_QUESTIONS", 20_000)
    with pytest.raises(ValueError, match="list of constraints"):
        function(X.half())
    monkeypatch.undo()
    assert function(X.half()) == {"a": 199, "b": 0}


@pytest.mark.parametrize(
    ("space", "where"),
    [(SIZES, lambda bm, bn: bm != bn), ([{"bm": 256, "bn": 128}, {"bm": 128, "bn": 256}], None)],
)
def test_a_row_outside_the_space_is_not_served_though_each_value_is_listed(space, where, database):
    function = tunable(space, where)
    stored(function, database, bm=128, bn=256)
    assert function(X) == {"bm": 128, "bn": 256}
    stored(function, database, bm=128, bn=128)
    assert function(X) == {"bm": 256, "bn": 128}


def test_a_row_that_where_rules_out_is_stale(tmp_path, database):
    (file := tmp_path / "narrowed.py").write_text(
        "import tuned_kernels as kernels\n"
        "@kernels.tunable(like='relu', space={'a': [1, 2]}, where=lambda a: a < 2)\n"
        "def f(x, *, a): ...\n"
    )
    is_stale, function = staleness(str(file)), sys.modules.pop("narrowed").f
    assert [is_stale(stored(function, database, a=a)) for a in (1, 2)] == [False, True]


def test_settings_that_compare_equal_stay_distinct(database, tmp_path):
    values = [1, 1.0, True, "1", 0.0, -0.0]
    for function in (tunable({"v": values}), tunable([{"v": each} for each in values])):
        assert len(set(capture(function, X).choices())) == len(values)
        for value in values:
            row = stored(function, database, v=value)
            (file := tmp_path / "rows.jsonl").write_text(exports.dumps([row]))
            found = function(X), exports.read(file)[0].config
            assert list(map(json.dumps, found)) == [json.dumps({"v": value})] * 2
    assert Choice("v", {"a": 1}) != Choice("v", {"a": True})


def test_a_declining_winner_gives_way_to_a_default_that_compares_equal(database):
    def launcher(x, *, v):
        if v is True:
            raise NotImplementedError
        return v

    stored(function := tunable({"v": [1, True]}, launcher=launcher), database, v=True)
    assert repr(function(X)) == "1"


def test_a_listed_configuration_takes_the_launchers_defaults():
    listed = [{"bm": 1}, {"bn": 2, "bm": 3}, {"bm": 1, "bn": 9}]
    function = tunable(iter(listed), launcher=lambda x, *, bm, bn=9: (bm, bn))
    assert configs(function) == [{"bm": 1, "bn": 9}, {"bm": 3, "bn": 2}]
    assert (function(X), function(X, bn=2)) == ((1, 9), (3, 2))


def test_tritons_options_are_passed_if_the_launcher_takes_them():
    listed = [Config({"B": 1}, num_warps=8), {"B": 2}]
    assert configs(tunable(listed, launcher=lambda x, B, num_warps: None)) == [
        {"B": 1, "num_warps": 8},
        {"B": 2, "num_warps": 4},
    ]
    usual = {"B": 1, "num_warps": 8, "num_stages": 3, "num_ctas": 1}
    assert tunable(listed)(X) == usual
    assert tunable([*listed, Config({"B": 3}, maxnreg=64)])(X) == usual | {"maxnreg": None}
    assert tunable([Config({"B": 1})], launcher=lambda x, B: B)(X) == 1
    assert configs(tunable(listed, lambda num_warps: num_warps < 8))[0]["B"] == 2


@pytest.mark.slow
def test_a_tunable_loads_neither_triton_nor_the_tuner():
    program = (
        "import sys, torch, tuned_kernels as kernels\n"
        "kernels.tunable(like='relu', space=[{'a': 1}])(lambda x, a: x)(torch.ones(1))\n"
        "print({'triton', 'tuner', 'conformance', 'cloudpickle'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("space", "where", "message"),
    [
        ([], None, "space must map"),
        ([64], None, r"space\[0\] must be a dict or a triton.Config"),
        ([{}], None, "no parameter to tune"),
        ([{"bm": 1, "bn": 1}, {"bm": 2}], None, r"space\[1\] lacks 'bn'"),
        ([{"bm": 1, "bn": 1}, {"bm": 1, "bn": 1, "bk": 1}], None, "space has 'bk'"),
        ([{"bm": 1, "bn": torch.half}], None, r"space\[0\]\['bn'\] holds torch.float16"),
        ([Config({"bm": 1, "bn": 1}, num_stages=5)], None, "num_stages=5, which would be lost"),
        ([Config({"bm": 1, "bn": 1}, pre_hook=print)], None, r"space\[0\] sets pre_hook"),
        ({"bm": range(400), "bn": range(400)}, None, "160,000 configurations.*where="),
        (SIZES, "bm < bn", "where must be a function"),
        (SIZES, lambda config: True, "where takes 'config'.*bm, bn"),
        (SIZES, lambda: True, "where names none"),
        (SIZES, lambda bm: bm < 0, "false for every configuration"),
        (SIZES, lambda bm: 1 / (bm - 256), "{'bm': 256}, where raised ZeroDivisionError"),
    ],
)
def test_a_bad_space_or_constraint_is_refused(space, where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tunable(space, where, lambda x, *, bm, bn: x)


def test_values_may_come_from_numpy_or_in_a_set():
    function = tunable({"block": 2 ** numpy.arange(5, 7), "mode": set("dcbae")})
    assert repr(function(X)) == "{'block': 32, 'mode': 'a'}"
    assert repr(tunable([{"scale": numpy.float32(0.5)}])(X)) == "{'scale': 0.5}"


def test_arguments_may_follow_a_tuned_parameter():
    def launcher(x, block=0, scale=1.0, shift=0.0):
        return block, scale, shift

    function = tunable({"block": [8, 16]}, launcher=launcher)
    assert function(X, 2.0, shift=3.0) == (8, 2.0, 3.0)
    assert function(X, 2.0, 3.0, block=16) == (16, 2.0, 3.0)
    with pytest.raises(TypeError, match=r"launcher: too many .* \(x, scale, shift\).* \(block\)"):
        function(X, 2.0, 3.0, 16)


def test_a_launcher_under_another_decorator_goes_by_its_own_source():
    def in_a_notebook(body):
        cell = {"__name__": "__main__"}
        exec(f"def launcher(x, block): return {body}", cell)
        return tunable({"block": [8]}, launcher=torch.no_grad()(cell["launcher"])).launcher

    assert in_a_notebook("x").home == "__main__"
    assert in_a_notebook("x").fingerprint == in_a_notebook("x").fingerprint
    assert in_a_notebook("x").fingerprint != in_a_notebook("-x").fingerprint
    assert tunable({"a": [1]}, launcher=torch.no_grad()(lambda x, a: x)).home == "test_spaces"
