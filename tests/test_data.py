"""Data as users hold them give one answer, and bad data give a message that names the cause."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import sparse

import bayesjax as bj
from bayesjax import dist
from tests.problems import GROUP, X, Y, exact_line, flat, groups, line, logistic, regression_data

WHOLE = np.round(10 * X)
AT = {"a": 0.3, "b": -0.1}
CONTAINERS = {
    "list": lambda v: v.tolist(),
    "int list": lambda v: v.astype(int).tolist(),
    "tuple": tuple,
    "int8": lambda v: v.astype(np.int8),
    "float16": lambda v: v.astype(np.float16),
    "object": lambda v: v.astype(object),
    "strided": lambda v: np.repeat(v, 2)[::2],
    "masked": np.ma.array,
    "jax": jnp.asarray,
    "series": pd.Series,
    "Float32": lambda v: pd.Series(v, dtype="Float32"),
    "Int64": lambda v: pd.Series(v, dtype="Int64"),
    "index": pd.Index,
    "xarray": xr.DataArray,
    "polars": lambda v: pl.Series(v, dtype=pl.Float32),
}


def with_value(array, row, value):
    array = np.array(array, float)
    array[row] = value
    return array


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_and_dtype_do_not_matter(name):
    convert, y = CONTAINERS[name], np.round(Y)
    expected = line(WHOLE, y).log_density(AT)
    assert line(convert(WHOLE), convert(y)).log_density(AT) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_serve_as_matrices_and_as_tables(frame):
    x, _, y = regression_data()
    at = {"beta": [0.1, 0.2, 0.3]}
    table = frame({"one": x[:, 0].astype(bool), "u": x[:, 1], "v": x[:, 2]})
    expected = logistic(x, y).log_density(at)
    assert logistic(table, y.astype(bool)).log_density(at) == pytest.approx(expected)

    @bj.model
    def by_column(data):
        line(data["x"] * 1.0, data["y"].to_numpy())

    data = frame({"x": X, "y": Y, "note": ["text"] * 30})
    assert by_column(data).log_density(AT) == pytest.approx(line(X, Y).log_density(AT))


def test_code_written_for_pandas_keeps_its_meaning():
    @bj.model
    def standardised(data):
        line(((data.x - data.x.mean()) / data.x.std()).values, data.y.values)

    expected = line((X - X.mean()) / X.std(ddof=1), Y).log_density(AT)
    assert standardised(pd.DataFrame({"x": X, "y": Y})).log_density(AT) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int32])
def test_large_narrow_numbers_are_widened_before_the_model_computes(dtype):
    @bj.model
    def squared(x, y):
        line(x * x / 1e18, y)

    x = (np.abs(X) * (5e8 if dtype is np.int32 else 1e10)).astype(dtype)
    expected = line(x.astype(float) ** 2 / 1e18, Y).log_density(AT)
    assert squared(x, Y).log_density(AT) == pytest.approx(expected, rel=1e-12)


def test_categories_index_by_their_codes_and_keep_them_in_prediction():
    names = np.array(["ash", "elm", "oak"])[GROUP]
    at = {"means": [1.0, 2.0, 3.0]}
    expected = groups(GROUP, Y).log_density(at)
    for column in [pd.Categorical(names), pl.Series(names, dtype=pl.Enum(["ash", "elm", "oak"]))]:
        assert groups(column, Y).log_density(at) == pytest.approx(expected)
    fit = bj.laplace(groups(pd.Series(names, dtype="category"), Y + 50 * GROUP), seed=0)
    predicted = fit.predict(pd.Series(["oak", "elm"], dtype="category"))["y"].mean(axis=(0, 1))
    np.testing.assert_allclose(predicted, [100, 50], atol=2)
    with pytest.raises(bj.DataError, match="category 'fir'"):
        fit.predict(pd.Series(["fir"], dtype="category"))
    with pytest.raises(bj.DataError, match=r"index 3 in row 1.*size 3"):
        fit.predict(np.array([0, 3]))


def test_masked_rows_count_for_nothing_whatever_they_hold():
    @bj.model
    def partial(x, y, seen):
        a, b = bj.sample("a", dist.Normal(0, 5)), bj.sample("b", dist.Normal(0, 5))
        with handlers.mask(mask=seen):
            bj.sample("y", dist.Normal(a + b * x, 0.7), obs=y)

    seen = np.arange(30) % 4 > 0
    mode = bj.find_map(partial(np.where(seen, X, np.nan), np.where(seen, Y, np.nan), seen))
    np.testing.assert_allclose(
        [mode.params["a"], mode.params["b"]], exact_line(X[seen], Y[seen])[0]
    )


def observing(distribution, value):
    def function():
        bj.sample("y", distribution(bj.sample("mu", dist.Gamma(2.0, 1.0))), obs=value)

    return bj.model(function)()


@bj.model
def thresholded(x):
    b = bj.sample("b", dist.Normal(0, 1))
    bj.sample("y", dist.Normal(jnp.where(b + x > 0, 1.0, b), 1.0), obs=Y)


@bj.model
def scanned_groups(group):
    means = bj.sample("means", dist.Normal(0, 5).expand([3]))
    scan(
        lambda _, row: (None, bj.sample("y", dist.Normal(means[row[0]]), obs=row[1])),
        None,
        (group, Y),
    )


@bj.model
def summed_groups(group):
    parts = bj.sample("parts", dist.Normal(0, 5).expand([30]))
    bj.sample("y", dist.Normal(jax.ops.segment_sum(parts, group, 3)), obs=Y[:3])


def looked_up(lookup, group):
    def function():
        bj.sample("y", dist.Normal(lookup(bj.sample("means", flat(3)), group)), obs=Y)

    return bj.model(function)()


@bj.model
def split_at_zero(x, y):
    line(1.0 * (x > 0), y)


@dataclass(frozen=True)
class Record:
    x: object
    y: object


@bj.model
def squares(record):
    line(np.asarray(record.x**2), record.y)


GAP = np.arange(30) == 9
BAD_DATA = {
    "nan compared by numpy": (lambda: split_at_zero(with_value(X, 5, np.nan), Y), "`x` in row 5"),
    "closed-over masked": (lambda: observing(dist.Normal, np.ma.array(Y, mask=GAP)), "row 9"),
    "NA flag": (lambda: line(pd.Series([True, None], dtype="boolean"), Y[:2]), "missing in row 1"),
    "one observation": (lambda: line(X, Y[:1]), "1 observations would give 30 terms"),
    "column weights": (
        lambda: bj.model(handlers.scale(groups, X[:, None] ** 2))(GROUP, Y),
        "weights",
    ),
    "edge of a Beta": (
        lambda: observing(lambda m: dist.Beta(m, 2), np.array([0.5, 0])),
        "strictly",
    ),
    "vmapped index": (
        lambda: looked_up(lambda m, g: jax.vmap(lambda i: m[i])(g), GROUP + 1),
        "index 3",
    ),
    "one-hot": (lambda: looked_up(lambda m, g: jax.nn.one_hot(g, 3) @ m, GROUP + 1), "index 3"),
    "indexes in a record": (lambda: squares(Record(pd.Series(X), pd.Series(Y)[::-1])), "record.x"),
    "nan response": (lambda: line(X, with_value(Y, 4, np.nan)), r"'y'.*NaN in row 4"),
    "nan predictor": (lambda: line(with_value(X, 7, np.nan), Y), r"'y' in row 7.*`x` is missing"),
    "inf predictor": (lambda: line(with_value(X, 2, np.inf), Y), r"row 2.*`x` is inf"),
    "none": (lambda: line([None, *X[1:].tolist()], Y), r"`x` is missing \(NaN\) in row 0"),
    "NA": (lambda: line(pd.Series([pd.NA, *X[1:]], dtype="Float64"), Y), "`x` is missing"),
    "masked array": (lambda: line(X, np.ma.masked_array(Y, np.arange(30) == 9)), "row 9"),
    "nan in a comparison": (lambda: thresholded(with_value(X, 5, np.nan)), "row 5"),
    "inf logit": (lambda: logistic(np.array([[1.0], [np.inf]]), [0, 1]), r"`x` is inf"),
    "negative count": (lambda: observing(dist.Poisson, np.array([1, -2])), "-2 in row 1.*Poisson"),
    "fractional count": (lambda: observing(dist.Poisson, np.array([1.5])), "1.5.*whole number"),
    "too many heads": (lambda: observing(lambda m: dist.Binomial(3, logits=m), 4), "0 and 3"),
    "not binary": (lambda: logistic(np.ones((2, 1)), [1, 2]), "2 in row 1.*0 or 1"),
    "bad scale": (lambda: observing(lambda m: dist.Normal(m, X), Y), "invalid `scale`.*in row"),
    "column response": (lambda: line(X, Y[:, None]), r"\(30, 1\).*\(30,\).*900 terms"),
    "column predictor": (lambda: line(X[:, None], Y), "900 terms"),
    "lengths": (lambda: line(X, Y[:-1]), r"\(29,\).*\(30,\)"),
    "one-based": (lambda: groups(GROUP + 1, Y), "`group` holds index 3 in row 2.*one-based"),
    "far negative": (lambda: groups(GROUP - 4, Y), "index -4 in row 0"),
    "index in a scan": (lambda: scanned_groups(GROUP + 1), "index 3 in row 2"),
    "index of a sum": (lambda: summed_groups(GROUP + 1), "index 3 in row 2"),
    "indexes": (lambda: line(pd.Series(X), pd.Series(Y)[::-1]), "`x` and `y`.*indexes"),
    "no category": (
        lambda: groups(pd.Categorical(["a", None]), Y[:2]),
        "missing category in row 1",
    ),
    "number categories": (lambda: line(pd.Categorical([10, 20]), Y[:2]), "numbers or their codes"),
    "no rows": (lambda: line(X[:0], Y[:0]), "no data"),
    "no observations": (lambda: observing(dist.Normal, Y[:0]), "no data"),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_stop_the_binding(name):
    bind, message = BAD_DATA[name]
    with pytest.raises(bj.DataError, match=message):
        bind()


@pytest.mark.parametrize(
    "narrow",
    [np.int8, lambda x: pd.Series(x, dtype="Int8"), lambda x: pl.Series(x, dtype=pl.Int8)],
)
def test_narrow_integers_in_a_record_do_not_overflow(narrow):
    x = np.arange(50, 80)
    expected = line(x**2, Y).log_density(AT)
    assert squares(Record(narrow(x), Y)).log_density(AT) == pytest.approx(expected)


def test_sound_data_that_look_odd_are_accepted():
    @bj.model
    def odd(group, x, design):
        means = bj.sample("means", flat(3))
        bj.sample("padded", dist.Normal(means[group]).mask((group >= 0) & (group < 3)), obs=Y)
        bj.sample("zero", dist.Exponential(jnp.exp(means[0])), obs=np.array([0.0]))
        bj.sample("open", dist.TruncatedNormal(means[0], low=np.array([-np.inf, -9])), obs=Y[:2])
        gaps = np.isnan(x)
        bj.sample("kept", dist.Normal(means[1] * np.where(gaps, 0, x) + means[2] * gaps), obs=Y)
        bj.sample("sparse", dist.Normal(design @ means), obs=Y[:3])

    posterior = odd(np.arange(30) % 5 - 1, with_value(X, 3, np.nan), sparse.eye(3).tocsr())
    assert np.isfinite(posterior.log_density({"means": 0}))


def test_a_log_prob_inside_a_factor_knows_its_support():
    def function():
        bj.factor(
            "f", dist.Exponential(bj.sample("rate", dist.HalfNormal())).log_prob(jnp.array(Y))
        )

    assert bj.model(function)().log_density({"rate": 1.0}) == -np.inf


def test_a_square_factor_and_forgotten_observations_warn():
    def function():
        bj.factor("f", dist.Normal(bj.sample("b", flat()) * X).log_prob(Y[:, None]))

    with pytest.warns(bj.InferenceWarning, match=r"'f' has shape \(30, 30\)"):
        bj.model(function)()
    with pytest.warns(bj.InferenceWarning, match="this is the prior. `y` is None"):
        bj.find_map(line(X))


def test_negative_codes_warn_but_written_positions_do_not():
    with pytest.warns(bj.InferenceWarning, match="`group` holds index -1 in row 0"):
        groups(GROUP - 1, Y)

    @bj.model
    def ends():
        path = bj.sample("path", dist.Normal().expand([4]))
        bj.sample("y", dist.Normal(path[np.array([0, -1])] + path[-1]), obs=Y[:2])

    assert np.isfinite(ends().log_density({"path": 0}))


def duplicated():
    bj.sample("a", dist.Normal()), bj.sample("a", dist.Normal())


def python_if():
    bj.sample("other", dist.Normal())
    if bj.sample("a", dist.Normal()) > 0:
        bj.factor("bonus", 1.0)


def subsampled():
    with bj.plate("rows", 30, subsample_size=5):
        bj.sample("a", dist.Normal())


BAD_MODELS = [
    (duplicated, "Two sites are called 'a'"),
    (python_if, r"value of 'a' in Python at line \d+.*jnp.where"),
    (lambda: math.exp(bj.sample("a", dist.Normal())), "value of 'a'"),
    (lambda: np.exp(bj.sample("a", dist.Normal())), "hands 'a' to NumPy"),
    (lambda: numpyro.param("s", {"weights": 1.0}), "'s' is a numpyro.param"),
    (subsampled, "Plate 'rows' subsamples"),
    (lambda: bj.sample("y", dist.Normal().expand([30]), obs=Y, obs_mask=X > 0), "obs_mask"),
    (lambda: bj.sample("a", dist.Normal(0, -1.0)), "'a'.*invalid `scale`: -1"),
    (lambda: bj.sample("a", dist.ProjectedNormal(jnp.ones(2))), "'a'.*ProjectedNormalReparam"),
    (
        lambda: bj.sample(
            "y", dist.Categorical(bj.sample("p", dist.Beta(2, 2).expand([3]))), obs=1
        ),
        "not to 1",
    ),
]


@pytest.mark.parametrize(("function", "message"), BAD_MODELS)
def test_bad_models_stop_the_binding(function, message):
    with pytest.raises(bj.ModelError, match=message):
        bj.model(function)()


def test_the_density_is_zero_where_parameters_make_a_distribution_invalid():
    @bj.model
    def unlinked(y):
        bj.sample("y", dist.Bernoulli(probs=bj.sample("p", flat())), obs=y)

    assert unlinked([1, 1]).log_density({"p": 0.5}) == pytest.approx(np.log(0.25))
    assert unlinked([1, 1]).log_density({"p": 1.5}) == -np.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: bj.find_map(p, init={"aa": 0}), "Did you mean 'a'"),
        (lambda p: bj.find_map(p, init={"mean": 0}), "'mean' is not a continuous latent"),
        (lambda p: bj.find_map(p, init={"a": [1, 2]}), r"'a' must be numbers of shape \(\)"),
        (lambda p: bj.find_map(p, init={"a": np.nan}), "`init` of 'a'"),
        (lambda p: bj.find_map(p, method="newtn"), "Did you mean 'newton'"),
        (lambda p: bj.nuts(p, chain=2), "Did you mean 'chains'"),
        (lambda p: bj.nuts(p, draws=0), "`draws` must be an integer"),
        (lambda p: bj.laplace(p, seed=-1), "`seed`"),
        (lambda p: bj.laplace(line), "Call the model with its data"),
        (lambda p: bj.nuts(p, draws=10**11), r"draws.*'mean'.*GB.*fewer draws"),
        (lambda p: bj.laplace(bj.model(lambda: bj.sample("v", flat(10**6)))()), "dense Hessian"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(bj.Error, match=message):
        call(line(X, Y))


def test_an_index_out_of_range_may_be_discarded():
    @bj.model
    def treated(arm, y=None):
        effects = bj.sample("effects", dist.Normal().expand([2]))
        bj.sample("y", dist.Normal(jnp.where(arm < 2, effects[arm], 0.0), 1e-3), obs=y)

    posterior = treated(np.array([0, 1, 2]), np.array([3.0, 4.0, 5.0]))
    assert posterior.gradient([0, 0]) == pytest.approx([3e6, 4e6])
    predicted = bj.laplace(posterior, seed=0).predict(np.array([2, 1]))["y"]
    assert predicted.mean((0, 1)) == pytest.approx([0, 4], abs=1e-3)


def test_a_loop_may_skip_missing_values_itself():
    @bj.model
    def filtered(y):
        b = bj.sample("b", dist.Normal())

        def step(total, row):
            return jax.lax.cond(jnp.isnan(row), lambda: total, lambda: total + b * row), None

        bj.sample("y", dist.Normal(jax.lax.scan(step, 0.0, y)[0]), obs=1.0)

    assert filtered(np.array([2.0, np.nan, 3.0])).gradient([0.0]) == pytest.approx([5.0])
