"""`@kernels.tunable`, as dispatch sees it."""

import pytest
import torch
from stored import winner_for

import conformance
import tuned_kernels as kernels
from tuned_kernels.runtime.planning.introspection import capture
from tuning_db import store
from tuning_db.lookup import DatabaseWarning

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


def test_outside_only_the_default_runs(database):
    @kernels.tunable(
        like="rms_norm", space={"block": [1, 2]}, only=lambda x, shape, *, eps: eps > 0
    )
    def norm(x, shape, weight=None, eps=1e-6, *, block):
        return block

    store.save(database, [winner_for(norm, X, (1024,), variant="launcher", config={"block": 2})])
    assert [norm(X, (1024,), None, eps) for eps in (0.0, 1e-3, 0.0)] == [1, 2, 1]
    assert (norm(X, (1024,)), norm(eps=0.0, shape=(1024,), x=X)) == (2, 1)
    assert kernels.explain(norm, X, (1024,), eps=0.0).source == "default"


def test_only_may_name_a_keyword_only_argument_plainly(database):
    @kernels.tunable(like="relu", space={"block": [1, 2]}, only=lambda x, sign: sign)
    def signed(x, *, sign, block):
        return block

    assert [signed.launcher.takes((X,), (("sign", x),)) for x in (True, False)] == [True, False]


@pytest.mark.slow
def test_check_takes_a_tunables_claims():
    def rough_relu(x, *, block):
        assert x.ndim == 2
        return x.relu() * (1 + 2**-22)

    claims = {
        "only": lambda x: x.ndim == 2,
        "bound": conformance.ulps(8),
        "dtypes": [torch.float32],
    }
    stated = kernels.tunable(like="relu", space={"block": [1]}, **claims)(rough_relu)
    assert set(conformance.check(stated, device="cpu").by_dtype) == {"float32"}
    with pytest.raises(conformance.Failure, match="1 ulp"):
        conformance.check(stated, device="cpu", bound=conformance.ulps(1))


def test_a_row_that_never_met_the_checker_is_kept_but_not_served(launcher, database):
    store.save(database, [row := winner(launcher, source_hash="0123456789abcdef")])
    with pytest.warns(DatabaseWarning, match="--refresh --target .*test_tunable") as said:
        assert [launcher(X), launcher(X[:3]), launcher(X[:, :999])] == [(256, 4)] * 3
    assert (len(said), store.read(database)) == (1, [row])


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
