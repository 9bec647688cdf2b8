"""Which rows a prediction is for, and which of its arguments reach them."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bayesjax as bj
from bayesjax import dist, sample
from tests.test_prediction import (
    LABELS,
    NEW,
    Draws,
    G,
    N,
    X,
    Y,
    assert_close,
    assert_fresh,
    observe,
    regression,
)


@pytest.mark.parametrize(
    "groups",
    [
        lambda x: x > np.median(x),
        lambda x: pd.qcut(pd.Series(x).rank(method="first"), 4, labels=False).to_numpy(),
    ],
)
def test_quantile_groups_are_not_taken_for_sorted_rows(groups):
    fit = Draws(regression(groups), X, Y, count=2)
    for new in (X + 1, np.array([13.0])):
        with pytest.raises(bj.DataError, match="`x`"):
            fit.predict(new)


def test_new_rows_may_have_arrays_that_the_fit_went_without():
    def model(x, y=None, offset=0.0, g=None):
        mean, u = sample("b", N()) * (x - x.mean()) + offset, sample("u", N().expand([4]))
        observe(mean if g is None else mean + u[g], y)

    fit = Draws(model, X, Y, count=2)
    for new in (NEW, NEW[:1], X + 1, np.append(X, NEW)):
        assert_close(fit.predict(new, offset=-new)["y"], fit["b"] * (new - X.mean()) - new)
    assert_close(fit.predict(NEW, g=G[:3])["y"], fit["b"] * (NEW - X.mean()) + fit["u"][..., :3])


def test_sites_that_a_loop_numbers_belong_to_their_rows():
    def model(x, y=None):
        b = sample("b", N())
        for i, own in enumerate(x):
            mean = b * own + sample(f"noise{i}", N())
            sample(f"y{i}", dist.Delta(mean), obs=None if y is None else y[i])

    fit = Draws(model, X[:4], Y[:4])
    assert_fresh(fit.predict(NEW)["y0"][..., None] - fit["b"] * NEW[0], fit["noise0"])
    assert_close(fit.predict(X[:4])["y0"][..., None], fit["b"] * X[0] + fit["noise0"])


@pytest.mark.parametrize("feature", [lambda x, i: x[i] - x.mean(), lambda x, i: x[i] + i])
def test_a_loop_over_rows_is_checked_as_an_array_is(feature):
    def model(x, y=None):
        b = sample("b", N())
        for i in range(len(x)):
            sample(f"y{i}", N(b * feature(x, i)), obs=None if y is None else y[i])

    with pytest.raises(bj.DataError, match=r"'y\d'.*`x`"):
        Draws(model, X[:4], Y[:4], count=2).predict(NEW)


def test_imputations_that_a_loop_numbers_are_not_inherited():
    def model(x, y=None):
        filled = [sample(f"fill{i}", N()) if np.isnan(own) else own for i, own in enumerate(x)]
        observe(jnp.array(filled), y)

    x = np.append(np.nan, X[:5])
    fit = Draws(model, x, Y[:6])
    for new in (x + 1, x[:2] + 1):
        assert_fresh(fit.predict(new)["y"][..., :1], fit["fill0"])


def test_other_numbers_of_trials_do_not_say_whose_they_are():
    def model(trials, hits=None, player=None):
        with bj.plate("player", len(trials)):
            rate = bj.deterministic("rate", sample("skill", dist.Beta(2, 2)))
            sample("hits", dist.Binomial(trials, rate), obs=hits)

    trials, players = np.full(40, 45), np.arange(40)
    with pytest.raises(bj.DataError, match=r"'skill'.*`trials`"):
        Draws(model, trials, G, count=2).predict(trials + G)
    fit = Draws(model, trials, G, players, count=2)
    assert_close(fit.predict(trials + G, player=players, sites=["rate"])["rate"], fit["skill"])


def test_subjects_that_share_their_times_keep_their_classes_at_other_times():
    def model(t, y=None):
        with bj.plate("subject", len(t), dim=-2):
            z = sample("z", dist.Bernoulli(0.5))
            with bj.plate("time", t.shape[1], dim=-1):
                observe(z * t + sample("noise", N()) * 0, y)

    t = np.tile(np.arange(5.0), (8, 1))
    fit = Draws(model, t, Y.reshape(8, 5), count=10)
    assert_close(fit.predict(t + 5)["y"], fit["z"] * (t + 5))


@pytest.mark.parametrize("form", ["returned", "imputed", "measured"])
def test_new_values_of_an_observed_predictor_are_not_ignored(form):
    def model(x, y=None):
        if form == "imputed":
            gaps = np.flatnonzero(np.isnan(x))
            x = jnp.asarray(x).at[gaps].set(sample("fill", N().expand([len(gaps)])))
        if form == "measured":
            value = sample("true", N().expand([len(x)]))
            sample("x", N(value), obs=x)
        else:
            value = sample("x", N().expand([len(x)]), obs=x)
        observe(sample("b", N()) * value, y)

    fit = Draws(model, np.append(np.nan, X[1:]) if form == "imputed" else X, Y, count=2)
    with pytest.raises(bj.DataError, match="`x` would not reach the prediction of 'y'"):
        fit.predict(NEW)
    assert fit.predict(np.zeros(3))["y"].shape == (1, 2, 3)


def test_a_response_whose_gaps_the_model_drops_may_be_omitted():
    def model(x, y=None):
        seen = np.full(len(x), True) if y is None else ~np.isnan(y)
        observe(sample("b", N()) * x[seen], None if y is None else y[seen])

    fit = Draws(model, X, np.where(G, Y, np.nan), count=2)
    for new in (NEW, X, X + 1):
        assert_close(fit.predict(new)["y"], fit["b"] * new)


def test_a_sparse_matrix_stays_one():
    def model(matrix, y=None):
        observe(matrix.toarray() @ sample("b", N().expand([4])), y)

    design = np.eye(4)[G]
    fit = Draws(model, sparse.csr_array(design), Y, count=2)
    for new in (2 * design, design[2:3]):
        assert_close(fit.predict(sparse.csr_array(new))["y"], fit["b"] @ new.T)


def test_groups_listed_in_another_order_do_not_swap_their_effects():
    def listed(labels, levels, y=None):
        codes = np.array([list(levels).index(label) for label in labels])
        observe(sample("u", N().expand([len(levels)]))[codes], y)

    fit = Draws(listed, LABELS[G], list(LABELS), Y, count=2)
    assert_close(fit.predict(LABELS[2:], list(LABELS))["y"], fit["u"][..., 2:])
    with pytest.raises(bj.DataError, match=r"`levels`.*another order"):
        fit.predict(LABELS[2:], sorted(LABELS))

    def tabled(g, heights, y=None):
        observe((sample("u", N().expand([4])) + heights.to_numpy())[g], y)

    heights = pd.Series(X[:4], LABELS)
    fit = Draws(tabled, G, heights, Y, count=2)
    assert_close(fit.predict(G[:4], heights + 1)["y"], fit["u"] + X[:4] + 1)
    with pytest.raises(bj.DataError, match=r"`heights`.*another order"):
        fit.predict(G[:4], heights.sort_index() + 1)


def test_the_fields_of_a_structured_array_match_by_name():
    def model(rows, y=None):
        matrix = np.column_stack([rows[name] for name in rows.dtype.names])
        observe(matrix @ sample("b", N().expand([2])), y)

    fit = Draws(model, np.rec.fromarrays([X, -Y], names="dose,age"), Y, count=2)
    new = np.rec.fromarrays([0 * NEW, NEW], names="age,dose")
    assert_close(fit.predict(new)["y"], fit["b"][..., :1] * NEW)


def test_sites_may_be_named_after_the_numbers_of_groups():
    def model(x, g, y=None):
        for k in np.unique(g):
            mean = sample(f"b{k}", N()) * x[g == k]
            sample(f"y{k}", dist.Delta(mean), obs=None if y is None else y[g == k])

    fit = Draws(model, X, G, Y, count=2)
    assert_close(fit.predict(NEW, np.full(3, 2))["y2"], fit["b2"] * NEW)


def test_a_loop_of_observed_steps_describes_a_series_of_any_length():
    def model(y):
        last, step = 0.0, sample("step", N())
        for t in range(len(y)):
            last = sample(f"y{t}", N(last + step, 1e-9), obs=y[t])

    fit = Draws(model, Y[:4], count=2)
    assert_close(fit.predict(NEW)["y2"][..., None], 3 * fit["step"])


def test_a_new_column_gets_no_coefficient_from_the_prior():
    def model(matrix, y=None):
        observe(sum(sample(f"b{j}", N()) * column for j, column in enumerate(matrix.T)), y)

    with pytest.raises(bj.DataError, match=r"`matrix`.*'b2'"):
        Draws(model, np.column_stack([X, G]), Y, count=2).predict(np.ones((2, 3)))
