"""The verbs and their results agree in their names, and refuse options that they would ignore."""

import pickle

import numpy as np
import pytest

import bayesjax as bj
from bayesjax import dist
from tests.problems import EFFECTS, ERRORS, X, Y, line, schools


def means(y, scale=5.0):
    with bj.plate("side", 2):
        bj.sample("y", dist.Normal(bj.sample("m", dist.Normal(0, scale)), 1), obs=y)


MEANS = bj.model(means, coords={"side": ["left", "right"]})
DATA = np.array([[0.0, 1], [10, 11], [5, 4]])


@pytest.mark.parametrize(
    "verb", [bj.find_map, bj.laplace, bj.nuts, bj.variational, bj.metropolis, bj.exact, bj.compare]
)
def test_results_have_a_seed_warnings_and_a_labelled_summary(verb):
    result = verb(MEANS(DATA[0]), seed=7)
    assert (result.seed, result.warnings) == (7, [])
    assert "m[left]" in result.summary(sites="m").index
    with pytest.raises(bj.Error, match="Did you mean 'm'"):
        result.summary(sites=["mm"])
    with pytest.raises(bj.Error, match="list of names"):
        result.summary(sites=3)


def test_batches_do_too_and_cannot_be_sliced():
    batch = MEANS.batch(DATA)
    for verb, method in [(bj.find_map, "auto"), (bj.laplace, "laplace")]:
        result = verb(batch, seed=7)
        assert (result.seed, result.warnings, result.method) == (7, [], method)
        right = pickle.loads(pickle.dumps(result)).summary(sites=["m"])["m[right]"]
        np.testing.assert_allclose(right, DATA[:, 1] * 25 / 26, atol=4 / 4000**0.5)
    with pytest.raises(bj.Error, match="one integer"):
        batch[:2]
    with pytest.raises(bj.Error, match="does not pickle"):
        pickle.dumps(batch)


def test_bayes_factor_takes_lists_and_priors_by_name():
    wide, narrow = MEANS(DATA[0]), MEANS(DATA[0], 1.0)
    listed = bj.bayes_factor([wide, narrow], prior=[1, 4], seed=7)
    named = bj.bayes_factor({"a": wide, "b": narrow}, prior={"b": 0.8, "a": 0.2})
    assert list(named.probabilities.values()) == pytest.approx([*listed.probabilities.values()])
    assert listed.seed == bj.find_modes(wide, seed=7).seed == 7


def test_a_corrected_fit_has_its_draws_errors():
    fit = bj.laplace(MEANS(DATA[0]), seed=0).corrected()
    np.testing.assert_allclose(fit.standard_errors["m"], (25 / 26) ** 0.5, rtol=4 / 8000**0.5)
    assert list(bj.prior_predictive(MEANS(DATA[0]), sites=["y"])) == ["y"]
    with pytest.raises(bj.Error, match="already corrected"):
        fit.corrected()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.nuts(line(X, Y), max_draws=50), "target_ess"),
        (lambda: bj.nuts(line(X, Y), progress="no"), "True or False"),
        (lambda: bj.compare(line(X, Y), None), "list of names"),
        (lambda: bj.model(means, coords=["a"]), "mapping"),
        (lambda: bj.evidence(bj.find_map(line(X, Y))), "not of a Mode"),
        (lambda: bj.laplace(line(X, Y)).summary(hdi_prob=0.5), "Did you mean 'prob'"),
        (
            lambda: bj.laplace(
                bj.marginalize(bj.model(schools)(EFFECTS, ERRORS)), marginalize=False
            ),
            "already marginal",
        ),
    ],
)
def test_options_that_mean_nothing_are_refused(call, message):
    with pytest.raises(bj.Error, match=message):
        call()
