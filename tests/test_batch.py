"""Batches agree with fitting each data set alone."""

import pickle

import numpy as np
import pandas as pd
import pytest

import bayesjax as bj
from bayesjax import dist
from tests.problems import (
    EFFECTS,
    ERRORS,
    GROUP,
    X,
    assert_moments,
    exact_line,
    groups,
    line,
    logistic,
    schools,
)

rng = np.random.default_rng(3)
XS = rng.normal(size=(12, 30))
YS = 1 + XS + 0.7 * rng.normal(size=XS.shape)
LENGTHS = [30, 9, 17, 30, 12, 25, 8, 30, 21, 14, 10, 29]


def ragged(rows):
    return [row[:length] for row, length in zip(rows, LENGTHS)]


@pytest.fixture
def alone(monkeypatch):
    """The data sets that were bound one by one."""
    bound, bind = [], bj.Batch._target
    monkeypatch.setattr(bj.Batch, "_target", lambda self, i: bound.append(i) or bind(self, i))
    return bound


def robust(x, y):
    a, b = bj.sample("a", dist.Normal(0, 5)), bj.sample("b", dist.Normal(0, 5))
    mean = bj.deterministic("mean", a + b * x)
    bj.sample("y", dist.StudentT(20, mean, bj.sample("sigma", dist.LogNormal())), obs=y)


def lagged(x, y):
    bj.sample("y", dist.Normal(bj.sample("rho", dist.Normal()) * y[:-1] + x[1:], 1), obs=y[1:])


def centred(x, y):
    bj.sample("y", dist.Normal(bj.sample("b", dist.Normal()) * (x - x.mean()), 1), obs=y)


def counted(x, y):
    bj.sample("y", dist.Normal(bj.sample("b", dist.Normal(0, 1 / len(x))) * x, 1), obs=y)


def concrete(x, y):
    bj.sample("y", dist.Normal(bj.sample("b", dist.Normal(0, np.std(y))) * np.sort(x), 1), obs=y)


def labelled(x, y):
    z = bj.sample("z", dist.Bernoulli(0.3).expand([len(y)]))
    bj.sample("y", dist.Normal(bj.sample("b", dist.Normal()) * x + z, 1), obs=y)


def assert_same_modes(batch, modes):
    for index in np.flatnonzero(modes.status != "failed"):
        mode = bj.find_map(batch[index], seed=0)
        assert modes.log_density[index] == pytest.approx(mode.log_density, rel=1e-11)
        for name, value in mode.params.items():
            part = (index, *map(slice, value.shape))
            np.testing.assert_allclose(modes.params[name][part], value, atol=1e-7)
            assert (
                np.isnan(modes.params[name][index]).sum()
                == modes.params[name][index].size - value.size
            )
            if value.dtype == float:
                np.testing.assert_allclose(
                    modes.standard_errors[name][part], mode.standard_errors[name], rtol=1e-4
                )


@pytest.mark.parametrize(
    ("model", "data", "together"),
    [
        (robust, (XS, YS), True),
        (robust, (ragged(XS), ragged(YS)), True),
        (robust, (bj.shared(X), YS.tolist()), True),
        (labelled, (XS, YS), True),
        (lagged, (ragged(XS)[:3], ragged(YS)[:3]), True),
        (centred, (XS, YS), True),
        (centred, (ragged(XS)[:2] * 2, ragged(YS)[:2] + ragged(-YS)[:2]), False),
        (counted, (ragged(XS)[:2], ragged(YS)[:2]), False),
        (concrete, (XS, YS), False),
        (robust, ([*map(pd.Series, XS)], [*map(pd.Series, YS)]), True),
    ],
)
def test_modes_agree_with_single_fits(model, data, together, alone):
    batch = bj.model(model).batch(*data)
    modes = pickle.loads(pickle.dumps(bj.find_map(batch, seed=0)))
    assert modes.ok.all() and (len(alone) <= 3 if together else len(alone) >= len(batch))
    assert_same_modes(batch, modes)


def test_a_batch_owns_its_data_and_new_ones_compile_nothing(compilations):
    first, ys = bj.find_map(line.batch(XS, YS), seed=0), -YS
    compilations.clear()
    batch = line.batch(XS, ys)
    ys[:] = 0
    np.testing.assert_allclose(bj.find_map(batch, seed=0).params["b"], -first.params["b"])
    assert not compilations


def test_a_bad_data_set_is_reported_by_index_and_spoils_no_other():
    codes, ys = np.tile(GROUP, (12, 1)), YS.copy()
    ys[0, 4], codes[5, 2], codes[7, 0] = np.nan, 3, -1
    with pytest.warns(bj.InferenceWarning, match="2 failed and 1 drew warnings.*Data set 0"):
        modes = bj.find_map(groups.batch(codes, ys), seed=0)
    assert list(modes.messages) == [0, 5, 7] and list(modes.status[[0, 5, 7]]) == [
        "failed",
        "failed",
        "warned",
    ]
    assert (
        "NaN in row 4" in modes.messages[0]
        and "index 3" in modes.messages[5]
        and "index 3" in repr(modes)
    )
    assert np.isnan(modes.params["means"][[0, 5]]).all()
    clean = bj.find_map(groups.batch(bj.shared(GROUP), YS), seed=0)
    np.testing.assert_allclose(modes.params["means"][modes.ok], clean.params["means"][modes.ok])


@pytest.mark.parametrize("verb", [bj.find_map, bj.laplace, bj.nuts])
def test_a_data_set_without_a_mode_or_outside_the_support_fails_alone(verb):
    flags = 1 * (XS[:4] > rng.logistic(size=(4, 30)) * 3)
    flags[1], flags[2, 0] = XS[1] > 0, 2
    with pytest.warns(bj.InferenceWarning, match="2 failed"):
        result = verb(logistic.batch(XS[:4, :, None], flags), seed=0)
    assert "separated" in result.messages[1] and "support" in result.messages[2]
    assert list(result.status == "failed") == [False, True, True, False]


@pytest.mark.parametrize("verb", [bj.laplace, bj.nuts])
def test_draws_match_the_exact_posteriors(verb, alone):
    fits = verb(line.batch(ragged(XS), ragged(YS)), seed=0)
    assert fits.ok.all() and len(alone) <= 3 and fits.draws["mean"].shape[::3] == (12, 30)
    for index, (x, y) in enumerate(zip(ragged(XS), ragged(YS))):
        mean, covariance = exact_line(x, y)
        assert_moments(fits.draws["b"][index], mean[1], covariance[1, 1] ** 0.5, least=1000)
    assert fits.summary()["b"][3] == pytest.approx(fits.draws["b"][3].mean())


def test_hierarchies_get_the_treatment_of_a_single_fit():
    batch = bj.model(schools).batch(np.stack([EFFECTS, -EFFECTS]), bj.shared(ERRORS))
    for draws in bj.laplace(batch, seed=0).draws["tau"]:
        assert_moments(draws, 3.59771, 3.21996)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((XS, YS[:5]), "`x` has 12, `y` has 5"),
        ((2.0, YS), r"bj\.shared\(x\)"),
        ((XS, YS * np.nan), "No data set"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(bj.DataError, match=message):
        line.batch(*arguments)


@bj.model
def counts(y):
    bj.sample("y", dist.Poisson(bj.sample("rate", dist.Gamma(0.6, 1.0))), obs=y)


def test_calibration_passes_nuts_and_catches_a_poor_approximation():
    result = bj.calibrate(line(X, 0 * X), simulations=100, seed=0)
    assert result.passed and result.ranks["a"].shape == (100,) and "p_value" in repr(result)
    with pytest.warns(bj.InferenceWarning, match="'rate' are not uniform"):
        bj.calibrate(counts(np.zeros(1, int)), method="laplace", simulations=1000, seed=0)


def shifted(x, y):
    a, b = bj.sample("a", dist.Normal(0, 5)), bj.sample("b", dist.Normal(0, 5))
    bj.sample("y", dist.Normal(a + b * (x - x.mean()), 1), obs=y)


def totalled(x, y):
    bj.sample("y", dist.Poisson(bj.sample("rate", dist.LogNormal())), obs=(y > 0).sum())


@pytest.mark.parametrize("model", [shifted, totalled])
def test_padding_that_leaves_the_examples_unchanged_is_still_noticed(model):
    lengths = [6, 8, 9, 12, 12, 12, 12]  # Repeating 6 rows up to 12 keeps their mean.
    xs, ys = ([row[:n].copy() for row, n in zip(rows, lengths)] for rows in (XS, YS))
    ys[0] = -np.abs(ys[0])
    batch = bj.model(model).batch(xs, ys)
    assert_same_modes(batch, bj.find_map(batch, seed=0))


def test_flags_add_as_they_do_in_a_single_fit():
    @bj.model
    def flagged(a, b, y):
        bj.sample("y", dist.Normal(bj.sample("mu", dist.Normal()) * (a + b), 1), obs=y)

    batch = flagged.batch([True] * 5, [False, True, False, False, False], YS[:5].astype("float32"))
    assert_same_modes(batch, bj.find_map(batch, seed=0))


def test_a_minor_mode_is_not_passed_as_the_answer():
    @bj.model
    def outliers(y):
        bj.sample("y", dist.StudentT(3, bj.sample("mu", dist.Normal(0, 10)), 0.3), obs=y)

    batch = outliers.batch(np.array([1, 1.1, 30, 30.1, 30.2]) + 0.01 * np.arange(3)[:, None])
    with pytest.warns(bj.InferenceWarning, match="another mode at mu = 1"):
        np.testing.assert_allclose(bj.find_map(batch, seed=0).params["mu"], 30.1, atol=0.1)
    for seed in range(6):
        assert bj.nuts(batch[0], seed=seed).draws["mu"].mean() == pytest.approx(30.1, abs=0.2)


def test_nuts_reveals_a_second_mode_that_no_start_from_the_prior_reaches():
    """Where the data are at odds with the prior, the mode beside the prior holds a third."""

    @bj.model
    def conflict(y):
        bj.sample("y", dist.StudentT(4, bj.sample("x", dist.StudentT(4, 0, 0.05)), 0.042), obs=y)

    batch = conflict.batch(np.array([2.8, 2.9, -2.9, 0.0]))
    for seed in range(3):
        with pytest.warns(bj.InferenceWarning, match="3 drew warnings"):
            assert list(bj.nuts(batch, seed=seed).ok) == [False, False, False, True]


def test_empty_and_textual_data_sets_fail_alone():
    @bj.model
    def level(y):
        bj.sample("y", dist.Normal(bj.sample("mu", dist.Normal())), obs=y)

    with pytest.warns(bj.InferenceWarning, match="2 failed"):
        modes = bj.find_map(level.batch([[1.0, 2.0], [], ["a", 1], [3.0]]), seed=0)
    np.testing.assert_allclose(modes.params["mu"], [1, np.nan, np.nan, 1.5])
