"""Columns label the axes that they index, and no others."""

import enum
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bayesjax as bj
from bayesjax import dist
from bayesjax.results.diagnostics import check_chains, diagnose

CITIES = ["Oslo", "Bergen", "Tromsø"]  # not in alphabetical order
SHOPS = ["kiosk", "mall", "web"]
RNG = np.random.default_rng(0)
N = 30
CODES = np.arange(N) % 3
DF = pd.DataFrame({
    "city": pd.Categorical.from_codes(CODES, CITIES),
    "shop": pd.Categorical.from_codes(RNG.permutation(CODES), SHOPS),
    "age": RNG.normal(40, 10, N), "dose": RNG.integers(0, 9, N), "male": RNG.random(N) < 0.5,
    "y": CODES + RNG.normal(size=N),
})  # fmt: skip
DESIGN = ["age", "dose", "male"]


def labels_of(model, *args):
    return (model if hasattr(model, "definition") else bj.model(model))(*args).target().model.labels


def labels(mean, shape=3, data=DF):
    """Those of `u`, where the model observes `mean(u, df)`."""

    def model(df):
        u = bj.sample("u", dist.Normal().expand(np.atleast_1d(shape).tolist()))
        bj.sample("y", dist.Normal(mean(u, df)), obs=df["y"])

    return labels_of(model, data)["u"]


def codes(column):
    return column.cat.codes.to_numpy()


def hierarchy(df):
    mu, tau = bj.sample("mu", dist.Normal(0, 5)), bj.sample("tau", dist.LogNormal(0, 0.2))
    z = bj.sample("z", dist.Normal().expand([3]))
    u = bj.deterministic("u", tau * z)
    mean = bj.deterministic("mean", (mu + u)[df["city"]])
    bj.sample("y", dist.Normal(mean), obs=df["y"])


@pytest.mark.parametrize(
    "mean",
    [
        lambda u, df: u[df.city],
        lambda u, df: u[df.city.cat.codes.values],
        lambda u, df: u[jnp.asarray(df.city.cat.codes)],
        lambda u, df: jnp.take(jax.nn.softplus(2 * u), codes(df.city)) * df.age.values,
        lambda u, df: jax.nn.one_hot(codes(df.city), 3) @ u,
        lambda u, df: pd.get_dummies(df.city).to_numpy(float) @ u,
        lambda u, df: jax.vmap(lambda i: u[i])(codes(df.city)),
        lambda u, df: (u - u.mean())[df.city] + u[0],
    ],
)
def test_an_index_labels_its_axis(mean):
    assert labels(mean) == [CITIES]


@pytest.mark.parametrize(
    ("frame", "column", "expected"),
    [
        (dict, lambda c: c.array, CITIES),
        (pl.DataFrame, lambda c: pl.Series(list(c), dtype=pl.Enum(CITIES)), CITIES),
        (pl.DataFrame, lambda c: pl.Series(list(c), dtype=pl.Categorical), sorted(CITIES)),
        (pa.table, pa.array, CITIES),
    ],
)
def test_categories_of_any_library(frame, column, expected):
    data = frame({"city": column(DF.city), "y": DF.y.to_numpy()})
    assert labels(lambda u, df: u[df["city"]], data=data) == [expected]


def test_sites_with_two_axes():
    assert labels(lambda u, df: u[df.city, 0] + u[df.city, 1], (3, 2)) == [CITIES, None]
    assert labels(lambda u, df: u[df.city, df.shop], (3, 3)) == [CITIES, SHOPS]
    assert labels(lambda u, df: u.T[df.shop, df.city], (3, 3)) == [CITIES, SHOPS]
    assert labels(lambda u, df: u[df.city] @ jnp.arange(3.0), (3, 3)) == [CITIES, None]
    slopes = lambda u, df: (u[df.city] * df[DESIGN].to_numpy(float)).sum(-1)  # noqa: E731
    assert labels(slopes, (3, 3)) == [CITIES, DESIGN]


def test_parts_of_a_site_keep_their_own_labels():
    assert labels(lambda u, df: jnp.append(0.0, u)[df.city], 2) == [CITIES[1:]]
    assert labels(lambda u, df: u[0] + df[DESIGN].to_numpy(float) @ u[1:], 4) == [[0, *DESIGN]]
    assert labels(lambda u, df: u[df.city], 4) == [[*CITIES, 3]]
    assert labels(lambda u, df: jnp.roll(u, 1)[df.city]) == [[*CITIES[1:], CITIES[0]]]
    assert labels(lambda u, df: (u[1:] - u[:-1])[df.city], 4) == [None]


@pytest.mark.parametrize(
    "mean",
    [
        lambda u, df: u[(codes(df.city) + 1) % 3],
        lambda u, df: u[2 - codes(df.city)],
        lambda u, df: u[::-1][df.city],
        lambda u, df: u[np.array([1, 2, 0])][df.city],
        lambda u, df: jnp.cumsum(u)[df.city],
        lambda u, df: u[np.arange(len(df)) % 3],
        lambda u, df: u[CODES],
        lambda u, df: u[df["batch"].to_numpy()],
        lambda u, df: u[df.city] - u[(codes(df.city) + 1) % 3],
        lambda u, df: u[df.city] + u[df.shop],
    ],
)
def test_other_indices_keep_their_numbers(mean):
    assert labels(mean, data=DF.assign(batch=CODES)) == [None]


def test_columns_with_equal_codes_are_told_apart():
    twins = DF.assign(shop=pd.Categorical.from_codes(CODES, SHOPS))
    assert labels(lambda u, df: u[df.shop], data=twins) == [SHOPS]
    assert labels(lambda u, df: u[df.city], data=twins) == [CITIES]
    assert labels(lambda u, df: u[df.city] + u[df.shop], data=twins) == [None]
    teams = DF.assign(shop=DF.shop.cat.rename_categories(CITIES))
    assert labels(lambda u, df: u[df.city] - u[df.shop], data=teams) == [CITIES]


def test_a_shared_scale_carries_no_labels():
    def model(df):
        scale = bj.sample("tau", dist.HalfNormal()) * jnp.ones(3)
        u, w = bj.sample("u", dist.Normal(0, scale)), bj.sample("w", dist.Normal(0, scale))
        bj.sample("y", dist.Normal(u[df.city] + w[0] * w[1] * w[2]), obs=df.y)

    assert labels_of(model, DF) == {"tau": [], "u": [CITIES], "w": [None], "y": [None]}


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda b, df: df[DESIGN] @ b, DESIGN),
        (lambda b, df: jnp.dot(df[DESIGN].to_numpy(float), b), DESIGN),
        (lambda b, df: b @ df[DESIGN[::-1]].to_numpy(np.float32).T, DESIGN[::-1]),
        (
            lambda b, df: ((x := df[DESIGN].astype(float)) - x.mean()).div(x.std()).values @ b,
            DESIGN,
        ),
        (lambda b, df: np.c_[np.ones(N), df.age, df.age**2] @ b, [0, "age", 2]),
        (lambda b, df: np.c_[df.age, -df.dose, 1 - df.male] @ b, ["age", 1, 2]),
        (lambda b, df: -np.linalg.qr(np.c_[np.ones(N), df.age, df.dose])[0] @ b, None),
        (lambda b, df: np.linalg.qr(np.c_[np.ones(N), df.age, df.dose])[0] @ b, None),
        (lambda b, df: DF[DESIGN].to_numpy(float) @ b, None),
        (lambda b, df: df[DESIGN] @ b[::-1], None),
    ],
)
def test_a_design_matrix_labels_its_coefficients(mean, expected):
    assert labels(mean) == [expected]


def test_dummies_of_many_sorted_rows_and_one_column():
    def model(X, y):
        bj.sample("y", dist.Normal(X @ bj.sample("b", dist.Normal().expand([X.shape[1]]))), obs=y)

    levels = pd.Series(np.repeat(["a", "b", "c", "d"], [3, 1, 1, 5000]))
    X = pd.get_dummies(levels, prefix="g").assign(const=1.0)
    assert labels_of(model, X, np.zeros(len(X)))["b"] == [list(X)]
    assert labels_of(model, pl.DataFrame({"age": DF.age.values}), DF.y.values)["b"] == [["age"]]


def test_a_model_that_needs_its_order_or_its_gaps_is_labelled():
    def timed(u, df):
        assert df.time.is_monotonic_increasing
        return u[df.city] * df.time.to_numpy()

    assert labels(timed, data=DF.assign(time=np.arange(N) / 2)) == [CITIES]


def test_plates_share_labels_and_coords_win():
    def model(df):
        with bj.plate("town", 3):
            u = bj.sample("u", dist.Normal())
            bj.sample("other", dist.Normal())
        bj.sample("y", dist.Normal(bj.deterministic("twice", 2 * u)[df.city]), obs=df.y)

    for coords, expected in [({}, CITIES), ({"town": list("ABC")}, list("ABC"))]:
        found = labels_of(bj.model(model, coords=coords), DF)
        assert found["u"] == found["other"] == found["twice"] == [expected]
        assert found.dims["twice"] == ["town"]


def test_rows_take_an_index_that_says_something():
    assert labels_of(hierarchy, DF)["mean"] == [None]
    assert labels_of(hierarchy, DF.set_axis([7] * N))["mean"] == [None]
    assert labels_of(hierarchy, DF[5:])["mean"] == [list(range(5, N))]
    dated = DF.set_axis(pd.date_range("2026-01-01", periods=N, name="day"))
    found = labels_of(hierarchy, dated)
    assert found.dims["mean"] == found.dims["y"] == ["day"]
    assert str(found["y"][0][1]) == "2026-01-02"
    resorted = labels_of(lambda df: hierarchy(df.sort_values("y")), dated)
    assert resorted["mean"] == resorted["y"] == [None]


def test_labels_cost_nothing_until_they_are_read():
    calls = []

    def counted(df):
        calls.append(len(df))
        hierarchy(df)

    many = pd.concat([DF] * 200, ignore_index=True)
    found, before = labels_of(counted, many), len(calls)
    assert set(calls) == {len(many)}
    assert found["z"] == [CITIES] and 0 < max(calls[before:]) < 300


@pytest.mark.filterwarnings("ignore:The export leaves out")
def test_labels_reach_results_and_outlive_the_model():
    posterior = bj.model(hierarchy)(DF)
    fit = bj.laplace(posterior, seed=0)
    names = [f"{site}[{city}]" for site in "zu" for city in CITIES]
    assert list(fit.summary(sites=["z", "u"]).index) == names
    assert list(fit.mode.summary(sites=["z", "u"]).index) == names
    state = fit.__reduce__()[1][2]
    state["source"]["function"] = {"lost": "its code is gone"}
    stored = pickle.loads(pickle.dumps(bj.Fit._from_state(state)))
    assert stored.source.problem() and type(stored.labels) is dict
    assert list(stored.summary(sites=["z", "u"]).index) == names
    for own in (fit, stored):
        u = own.to_arviz(log_likelihood=False).posterior["u"]
        np.testing.assert_array_equal(u.sel(city="Bergen"), fit.draws["u"][..., 1])


def test_labels_of_the_users_own_classes_become_text():
    members = list(enum.Enum("Size", "small medium large"))
    data = DF.assign(city=pd.Categorical.from_codes(CODES, members))
    assert labels(lambda u, df: u[df.city], data=data) == [list(map(str, members))]


def test_messages_name_elements_by_label():
    @bj.model
    def flat(df):
        u = bj.sample("u", dist.ImproperUniform(dist.constraints.real, (3,), ()))
        bj.sample("y", dist.Normal(u[df.city]), obs=df.y)

    with pytest.raises(bj.ConvergenceError, match=r"u\[Bergen\]"):
        bj.find_map(flat(DF[DF.city != "Bergen"]))
    draws = RNG.normal(size=(4, 500, 3))
    draws[0, :, 2] += 3
    findings = check_chains(diagnose(flat(DF).target().model, {"u": draws}, start=""), 4, 500)
    assert len(findings) == 2 and all("'u[Tromsø]'" in finding.text for finding in findings)
