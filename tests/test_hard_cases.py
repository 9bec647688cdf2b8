"""The catalogue of hard cases, where it is at hand, under every method."""

import re
import warnings

import numpy as np
import pytest

import bayesjax as bj
from tests.conftest import shared_module
from tests.problems import assert_moments

CASES = shared_module("hard_cases.py").CASES

# What every method must say. Any other case must be fitted.
STOPS = {
    "separation": "'b' runs away",
    "nonidentified": "singular.*a - b",
    "nan_in_y": "'y'.*NaN in row 3",
    "negative_observation": "'y'.*row 2.*support",
    "column_broadcast": r"\(20, 1\).*\(20,\)",
    "one_based_index": "index 3.*size 3",
    "pandas_shuffled_index": "indexes",
    "empty_data": "no data",
    "obs_mask": "obs_mask",
    "duplicate_site": "called 'a'",
    "where_nan_gradient": "'b' is NaN",
    "param_site": "'sigma' is a numpyro.param",
    "plate_subsample": "subsample",
}
# What `find_map` and `laplace` must say, by an error or a warning.
FLAGS = {
    "centred_no_mode": ("no mode.*'tau'.*marginalize", "^$"),
    "noncentred_misleading_mode": ("'tau' on the boundary.*marginalize", "^$"),
    "boundary_mode": ("'p' on the boundary", "^$|Laplace approximation"),
    "dependent_support": ("'u' on the boundary", "^$|Laplace approximation"),
    "lasso": ("kink", "Hessian ignores"),
    "saddle_start": ("disagreed",) * 2,
    "local_mode": ("disagreed",) * 2,
    "variance_collapse": ("'sigma'",) * 2,
    "uniform_upper_bound": ("gradient is not zero", "does not apply"),
    "missing_category_code": ("index -1",) * 2,
}
# Too skewed for a Gaussian: its mean is off by over 0.3 standard deviations.
SKEWED = {"jacobian": "misplaces 'rate'", "int_and_bool_data": "misplaces 'b'"}


def attempt(name, verb, **options):
    """The result, if any, and all that the library said."""
    function, data = CASES[name]()
    if name == "stale_closure":
        bj.find_map(bj.model(function)())
        function.change()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bj.InferenceWarning)
        try:
            result = verb(bj.model(function)(**data), init=CASES[name].init, seed=0, **options)
        except bj.Error as error:
            return None, str(error)
    return result, " ".join(str(w.message) for w in caught if w.category is bj.InferenceWarning)


def assert_mode(name, params, expected):
    for site, value in expected.items():
        found = np.sort(params[site]) if name == "saddle_start" else params[site]
        np.testing.assert_allclose(
            found, value, rtol=1e-5, atol=1e-7 * np.abs(value).max() + 1e-200
        )


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    runs = [attempt(name, bj.find_map, method=method) for method in ("newton", "lbfgs")]
    runs += [attempt(name, bj.laplace), attempt(name, bj.nuts)]
    if name in STOPS:
        assert all(result is None and re.search(STOPS[name], said) for result, said in runs), runs
        return
    reference, (for_map, for_laplace) = CASES[name].ref(), FLAGS.get(name, ("^$", "^$"))
    for (_, said), pattern in zip(runs, [for_map, for_map, SKEWED.get(name, for_laplace)]):
        assert re.search(pattern, said), said
    if "mode" in reference and name != "variance_collapse":
        for method, (mode, _) in zip(("newton", "lbfgs"), runs):
            if "mode_nojac" in reference:
                assert_mode(name, mode.params, reference["mode_nojac"])
            mode = attempt(name, bj.find_map, method=method, jacobian=True)[0]
            assert_mode(name, mode.params, reference["mode"])
        if "cov" in reference:
            variances = np.diag(attempt(name, bj.laplace, marginalize=False)[0].covariance)
            np.testing.assert_allclose(variances, np.diag(reference["cov"]), rtol=1e-4)
    fit, said = runs[3]
    assert name in FLAGS or not said
    assert said or name not in ("saddle_start", "variance_collapse")
    for site in () if said else reference.get("mean", ()):
        assert_moments(fit.draws[site], reference["mean"][site], reference["post_sd"][site], 100)


@pytest.mark.parametrize("name", [name for name in CASES if name not in STOPS])
def test_default_evidence(name):
    function, data = CASES[name]()
    if name == "improper_prior_evidence":
        with pytest.raises(bj.ModelError, match="'b' has an improper prior"):
            bj.evidence(bj.model(function)(**data))
    elif (truth := CASES[name].ref().get("log_evidence")) is not None:
        if name == "stale_closure":
            function.change()
        assert abs(bj.evidence(bj.model(function)(**data), seed=0).log_evidence - truth) < 0.05
