"""Stored results: another Python's code never runs, and a stored model is checked before use."""

import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import CodeType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.results import migration
from bayesjax.storage import parcels
from tests.stored_models import GROUP, X, Y, models

FOLDER = Path(__file__).parent
DATA = SimpleNamespace(x=X, y=Y)
RESULTS = [
    ("line", "nuts"), ("line", "mode"), ("groups", "nuts"), ("groups", "laplace"),
    ("coin", "mode"), ("coin", "exact"), ("switch", "exact"), ("wind", "laplace"),
]  # fmt: skip
SLOPE = {"factor": 1.0}


def again(value):
    return pickle.loads(pickle.dumps(value))


def importable(x, y=None):
    """Pickled by name, so that a change to `SLOPE` is as an edit of its module."""
    b = bj.sample("b", dist.Normal(0, 5))
    bj.sample("y", dist.StudentT(5, SLOPE["factor"] * b * x, 1), obs=y)


@pytest.fixture(params=[2, 3])
def foreign(request):
    return pickle.loads((FOLDER / f"python312_format_{request.param}.pickle").read_bytes())


@pytest.fixture(scope="module")
def fit():
    return bj.laplace(bj.model(importable)(X, Y), draws=200, seed=0)


@pytest.mark.parametrize("key", RESULTS, ids="-".join)
def test_a_result_of_another_python_takes_its_own_model_and_no_other(foreign, key):
    result = again(foreign[key])
    whole = again(result.with_model(bj.model(models()[key[0]])))
    assert whole.summary().equals(result.summary())
    if isinstance(result, bj.Fit):
        with pytest.raises(bj.Error, match=r"stored by .*Python.*with_model"):
            result.predict()
        assert whole.predict() and whole.to_arviz().log_likelihood
    with pytest.raises(bj.ModelError, match="log density differs"):
        result.with_model(models(width=4.9)[key[0]])


def test_a_predictor_pickles_with_its_options(fit):
    predict = fit.predictor(seed=3, draws=20, sites=iter(["y"]))
    stored = pickle.dumps(predict)
    assert b"bayesjax." not in stored
    for restored in (pickle.loads(stored), pickle.loads(stored).with_model(importable)):
        assert restored(X[:3])["y"].shape == (1, 20, 3)
        np.testing.assert_array_equal(restored(X[:3])["y"], predict(X[:3])["y"])


def test_draws_of_another_python_export_and_go_on(foreign):
    fit = foreign["groups", "nuts"]
    with pytest.warns(UserWarning, match="leaves out `log_prior`"):
        exported = fit.to_arviz(log_likelihood=False).posterior
    np.testing.assert_array_equal(exported["u"].sel(group="c"), fit.draws["u"][..., 2])
    with pytest.warns(bj.InferenceWarning, match="leaves out the log likelihood, `log_") as said:
        assert set(fit.to_arviz().children) <= {"posterior", "sample_stats", "observed_data"}
    assert [str(warning.message).count("This needs the model") for warning in said] == [1]
    whole = fit.with_model(models()["groups"])
    exported = whole.to_arviz()
    np.testing.assert_array_equal(exported.observed_data["y"], Y)
    truth = stats.norm.logpdf(Y, fit.draws["u"][..., GROUP], 2)
    np.testing.assert_allclose(exported.log_likelihood["y"], truth)
    longer = bj.nuts(whole, draws=400).draws["u"]
    np.testing.assert_allclose(longer[:, :400], fit.draws["u"])
    assert longer.shape[1] == 800


def test_posteriors_and_models_of_another_python_say_what_to_do(foreign):
    line, marginal = again(foreign["line", "posterior"]), again(foreign["groups", "posterior"])
    for use in (bj.nuts, bj.find_map, bj.evidence, lambda posterior: posterior.coordinates):
        for posterior in (line, marginal):
            with pytest.raises(bj.Error, match="with_model"):
                use(posterior)
    truth = stats.norm.logpdf([1, 2], 0, 5).sum() + stats.t.logpdf(Y - 1 - 2 * X, 5).sum()
    assert line.with_model(models()["line"]).log_density({"a": 1, "b": 2}) == pytest.approx(truth)
    assert marginal.with_model(models()["groups"]).coordinates == ["unconstrained tau"]
    with pytest.raises(bj.Error, match="Define it again"):
        foreign["line", "model"](DATA)


def test_bytecode_without_a_label_runs_only_under_the_python_that_wrote_it():
    def codes(code):
        yield code
        for constant in code.co_consts:
            yield from codes(constant) if isinstance(constant, CodeType) else ()

    source = Path(threading.__file__).read_text("utf-8")
    found = {parcels._magic_of(code.co_code) for code in codes(compile(source, "", "exec"))}
    assert found == {parcels.MAGIC_NUMBER if sys.version_info[:2] == (3, 14) else None}
    # How a function's bytecode opens in Python 3.11 and 3.12, in 3.13, and in 3.15.
    for opening in ([151, 0, 128, 1, 83, 0], [149, 0, 91, 1], [128, 0, 0, 0, 91, 1]):
        assert parcels._magic_of(bytes(opening)) is None


def test_a_model_that_changed_under_a_stored_result_is_refused_by_site(fit, monkeypatch):
    stored = pickle.dumps((fit, bj.model(importable)(X, Y)))
    monkeypatch.setitem(SLOPE, "factor", 1.001)
    changed, posterior = pickle.loads(stored)
    for use in (changed.predict, lambda: bj.evidence(changed), lambda: bj.nuts(posterior)):
        with pytest.raises(bj.Error, match=r"log density differs .* site 'y'"):
            use()
    assert changed.summary().equals(fit.summary())
    np.testing.assert_array_equal(changed.to_arviz(log_likelihood=False).observed_data["y"], Y)

    def original(x, y=None):
        bj.sample("y", dist.StudentT(5, bj.sample("b", dist.Normal(0, 5)) * x, 1), obs=y)

    monkeypatch.undo()
    expected = fit.predict([2.0])["y"]
    monkeypatch.setitem(SLOPE, "factor", 1.001)
    np.testing.assert_array_equal(changed.with_model(original).predict([2.0])["y"], expected)


@pytest.mark.parametrize(
    ("prior", "name", "message"),
    [
        (dist.Normal(0, 5), "c", "latent site 'c'"),
        (dist.Normal(0, 5).expand([30]), "b", r"'b' has shape \(30,\)"),
        (dist.HalfNormal(5), "b", "'b' has another support"),
        (dist.Normal(0, 5.01), "b", "most at site 'b'"),
    ],
)
def test_with_model_names_what_differs(fit, prior, name, message):
    def other(x, y=None):
        bj.sample("y", dist.StudentT(5, bj.sample(name, prior) * x, 1), obs=y)

    for result in (fit, again(fit), fit.mode, bj.model(importable)(X, Y)):
        with pytest.raises(bj.ModelError, match=message):
            result.with_model(other)


def test_with_model_refuses_what_is_no_model_and_other_data(fit):
    for wrong in (None, 3, bj.model(importable)(X, Y + 0.1)):
        with pytest.raises(bj.Error, match="model"):
            again(fit).with_model(wrong)


def test_a_change_to_any_component_of_a_mixture_shows():
    def mixture(spread):
        def model(y):
            means = bj.sample("means", dist.Normal(0, 3).expand([3]))
            z = bj.sample("z", dist.Categorical(np.ones(3) / 3).expand([len(y)]))
            bj.sample("y", dist.Normal(means[z], jnp.array([1.0, 1.0, spread])[z]), obs=y)

        return model

    posterior = bj.model(mixture(1.0))(Y)
    assert posterior.with_model(mixture(1.0)).coordinates == posterior.coordinates
    with pytest.raises(bj.ModelError, match="site 'y'"):
        posterior.with_model(mixture(1.1))


def test_data_outlive_code_that_cannot_be_pickled_and_the_reverse(fit):
    lock = threading.Lock()

    def guarded(x, y=None, guard=None):
        with lock:
            importable(x, y)

    expected = fit.predict([2.0])["y"]
    restored = again(fit.with_model(guarded))
    np.testing.assert_array_equal(restored.with_model(importable).predict([2.0])["y"], expected)
    restored = again(fit.with_model(bj.model(guarded)(X, Y, threading.Lock())))
    with pytest.raises(bj.ModelError, match="data are not at hand"):
        restored.with_model(importable)
    whole = restored.with_model(bj.model(importable)(X, Y))
    np.testing.assert_array_equal(whole.predict([2.0])["y"], expected)
    with pytest.raises(pickle.PicklingError, match="lock"):
        pickle.dumps(bj.model(guarded)(X, Y))


def test_a_mode_without_its_model_still_has_a_summary(monkeypatch):
    mode = bj.find_map(bj.model(importable)(X, Y), method="lbfgs", seed=0)
    stored = pickle.dumps(bj.Mode(**{**vars(mode), "factor": None}))
    monkeypatch.setitem(SLOPE, "factor", 2.0)
    with pytest.warns(bj.InferenceWarning, match="standard errors are unknown"):
        table = pickle.loads(stored).summary()
    assert table.loc["b", "estimate"] == mode.params["b"] and table["std_error"].isna().all()


def test_draws_with_no_stored_density_are_checked_by_their_scores():
    def normal(mean, sd):
        return bj.model(lambda: bj.sample("x", dist.Normal(jnp.array([0.0, mean]), sd)))().target()

    draws = np.random.default_rng(0).normal(size=(1000, 2))
    migration._verify_scores(draws, normal(0.0, 1.0))
    for other in (normal(1.0, 1.0), normal(0.0, 2.0)):
        with pytest.raises(bj.ModelError, match=r"draws of 'x\[.\]' do not follow"):
            migration._verify_scores(draws, other)


def test_jax_arrays_keep_their_digits():
    with jax.enable_x64():
        times = jnp.array([1.7e9, 1.7e9 + 1])
    assert np.diff(np.asarray(parcels.unpack(parcels.pack(times)))) == 1


def test_a_model_whose_module_is_gone_can_be_given_again(tmp_path):
    (tmp_path / "gone.py").write_text(
        "import bayesjax as bj\n"
        "def model(y): bj.sample('y', bj.dist.Poisson(bj.sample('r', bj.dist.Gamma(2, 1))), obs=y)"
    )
    script = "import gone, pickle, bayesjax as bj; "
    script += "pickle.dump(bj.exact(bj.model(gone.model)([3, 4])), open('fit', 'wb'))"
    path = f"import sys; sys.path.append({str(Path(bj.__file__).parents[1])!r}); "
    subprocess.run([sys.executable, "-c", path + script], cwd=tmp_path, check=True)
    fit = pickle.loads((tmp_path / "fit").read_bytes())
    with pytest.raises(bj.Error, match=r"`gone\.model` cannot be imported"):
        fit.predictive()

    def model(y):
        bj.sample("y", dist.Poisson(bj.sample("r", dist.Gamma(2, 1))), obs=y)

    np.testing.assert_allclose(fit.with_model(model).predictive()["y"].mean, 9 / 3)


def test_an_angle_at_its_seam_is_summarised_and_compared_without_the_model():
    @bj.model
    def wind(y):
        bj.sample("y", dist.VonMises(bj.sample("mu", dist.VonMises(0, 0.01)), 4), obs=y)

    # The data are symmetric about pi, so the posterior is von Mises around it.
    comparison = again(bj.compare(wind((0.5 * X) % (2 * np.pi) - np.pi), seed=0))
    assert comparison.methods["good_enough"].all()
    row = comparison.results["nuts"].summary().loc["mu"]
    truth = stats.vonmises(4 * np.cos(0.5 * X).sum() - 0.01)
    assert abs(abs(row["mean"]) - np.pi) < 4 * row["mcse_mean"]
    assert row["sd"] == pytest.approx(truth.std(), rel=4 / (2 * row["ess_tail"]) ** 0.5)
    assert comparison.results["nuts"].source._target is None


@pytest.mark.filterwarnings("ignore:.*reliable summaries need")  # Twenty draws will do to pickle.
def test_pickles_name_no_class_or_module_of_ours():
    import pandas as pd

    model = bj.model(models()["groups"])
    posterior, batch = model(pd.Series(GROUP), list(Y)), bj.model(importable).batch([X, X], [Y, Y])
    simple = bj.model(importable)(X, Y)
    stored = [
        model, posterior, bj.marginalize(posterior), bj.nuts(posterior, draws=20, seed=0),
        bj.compare(simple, seed=0), bj.find_modes(simple, seed=0), bj.find_map(batch, seed=0),
        bj.laplace(batch, seed=0), bj.bayes_factor(simple, simple, seed=0),
    ]  # fmt: skip
    assert not re.findall(rb"bayesjax\.\w+", pickle.dumps(stored))
    assert [repr(value) for value in again(stored)] == list(map(repr, stored))


def test_a_model_given_again_may_rename_its_parameters(fit):
    def renamed(dose, response=None):
        importable(dose, response)

    found = again(fit).with_model(renamed).predict(dose=[2.0])["y"]
    np.testing.assert_array_equal(found, fit.predict([2.0])["y"])
