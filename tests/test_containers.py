"""Frames, columns, lists and records mean in a model what they mean outside it."""

import copy
import pickle
from collections import OrderedDict, UserDict, defaultdict
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from jax import lax
from jax.experimental.ode import odeint

import bayesjax as bj
from bayesjax import dist
from tests.features import assert_computes, computed, mean_of, model_of, traces

X, Z = np.random.default_rng(0).uniform(1, 9, (2, 6))
N = np.array([3, 1, 4, 1, 5, 9])
LABELS, CODES = list("bacbac"), np.array([1, 0, 2, 1, 0, 2])
EFFECTS = np.array([10.0, 20.0, 30.0])


def pandas_frame():
    data = {"x": X, "z": Z, "n": N, "g": pd.Categorical(LABELS), "text": LABELS}
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(N, "D")
    return pd.DataFrame({**data, "day": days}, index=[7, 3, 2, 0, 1, 9])


def polars_frame():
    groups = pl.Series(LABELS, dtype=pl.Enum(["a", "b", "c"]))
    return pl.DataFrame({"x": X, "z": Z, "n": N, "g": groups, "text": LABELS})


def assigned(df):
    df["x"] = df["x"] / 2
    df["w"] = df.x + df.z
    return df["w"]


def assigned_to_a_copy(df):
    own = df[["x", "z"]].copy()
    own["x"] /= 2
    own.loc[own.z > 5, "z"] = 0.0
    return own.sum(axis=1)


def edited_in_place(df):
    del df["z"]
    df.replace({"n": {1: 2}}, inplace=True)
    df.n = df.n * 2
    return df.x + df.pop("n")


def column_edited(df):
    own = df.x.copy()
    own[own > 5] = 5.0
    own.clip(lower=3.0, inplace=True)
    return own


def edited_by_a_helper(df):
    def halve(column):
        column /= 2

    halve(counts := df.n.copy())
    return counts


def polars_edited(df):
    df[0, "x"] = df[0, "x"] * 2
    df.insert_column(0, (df["x"] * 2).alias("w"))
    return df["w"]


PANDAS = {
    **{
        f.__name__: f
        for f in (assigned, assigned_to_a_copy, edited_in_place, column_edited, edited_by_a_helper)
    },
    "std": lambda df: (df.x - df.x.mean()) / df.x.std(),
    "var of a log": lambda df: np.log(df.x) / np.log(df.x).var(),
    "numpy's std": lambda df: df.x / np.std(df.x),
    "skips NaN": lambda df: df.z * df.x.where(df.x > 4).mean(),
    "rolling": lambda df: (df.x / 2).rolling(2, min_periods=1).mean(),
    "groupby": lambda df: df.x - df.groupby("g").x.transform("mean"),
    "mapped means": lambda df: df.text.map(df.groupby("text").x.mean()),
    "by label": lambda df: df.n.value_counts()[df.n],
    "filtered": lambda df: df[(df.x > 3) & (df.text != "a")].z,
    "query": lambda df: df.query("x > 3").assign(w=lambda d: d.x * d.z).w,
    "label": lambda df: (df.g == "b") * df.x,
    "label in numpy": lambda df: df.x * (np.asarray(df.g) == "b"),
    "codes": lambda df: df.g.cat.codes,
    "dummies": lambda df: pd.get_dummies(df.g)["c"].to_numpy() * df.x,
    "dates": lambda df: (df.day - df.day.min()).dt.days,
    "parsed": lambda df: df.x * pd.to_datetime(df.day).dt.day.to_numpy(),
    "strings": lambda df: df.text.str.upper().eq("A"),
    "frame's std": lambda df: df[["x", "z"]] / df[["x", "z"]].std(),
    "loop": lambda df: sum(df[name] for name in df[["x", "z"]]),
    "loc": lambda df: df.x * df.loc[3, "z"] + df.x.iloc[3],
    "concat": lambda df: df.x * pd.concat([df.x, df.z], axis=1).sum(axis=1).to_numpy(),
    "isinstance": lambda df: df.x * isinstance(df.z, pd.Series),
    "shift": lambda df: df.x.diff().fillna(0).cumsum(),
}
POLARS = {
    "edited": polars_edited,
    "std": lambda df: (df["x"] - df["x"].mean()) / df["x"].std(),
    "expression": lambda df: df.with_columns(w=pl.col("x") / pl.col("x").mean().over("g"))["w"],
    "filtered": lambda df: df.filter((df["x"] > 3) & (df["g"] != "a"))["z"],
    "sorted": lambda df: (df["x"] * 2).sort().diff().fill_null(0),
    "physical": lambda df: df["g"].to_physical(),
    "selected": lambda df: df.select("x", "n"),
    "lazy": lambda df: (
        df.lazy().group_by("text").agg(pl.col("x").sum()).sort("text").collect()["x"]
    ),
}


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(
    ("make", "cases", "name"),
    [(pandas_frame, PANDAS, name) for name in PANDAS] + [(polars_frame, POLARS, n) for n in POLARS],
)
def test_frames_keep_their_library_s_meaning(make, cases, name, direct):
    """Whether or not the model converts the result to an array before it meets a parameter."""
    frame, feature = make(), cases[name]
    expected = feature(make()).to_numpy()
    posterior = model_of(lambda b, df: b * (feature(df) if direct else feature(df).to_numpy()))(
        frame
    )
    for bound in (posterior, pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_allclose(mean_of(bound), expected.astype(float), 1e-12)
    assert frame.equals(make())


COLUMNS = {
    "pandas": lambda v: pd.Series(v, index=[7, 3, 2, 0, 1, 9]),
    "polars": pl.Series,
    "arrow": pa.array,
    "chunked": lambda v: pa.chunked_array([v[:2], v[2:]]),
    "extension": pd.array,
    "xarray": lambda v: xr.DataArray(v, {"row": np.arange(6)}),
    "list": lambda v: v.tolist(),
    "tuple": lambda v: tuple(v.tolist()),
}
ARRAY_CODE = [
    lambda b, x: x * b + 2 * x - x / 3,
    lambda b, x: b * (x[1:] - x[:-1]) + x[0] - x[-1],
    lambda b, x: b * x[:, None] ** np.arange(3),
    lambda b, x: jnp.exp(x) * b * (x > 4) + x.mean(),
    lambda b, x: b * np.where(x == X[2], x, -x)[CODES] + x[CODES],
    lambda b, x: lax.scan(lambda total, row: (total + row, total), b, x)[1],
    lambda b, x: jax.vmap(lambda row: b * row)(x) + sum(row for row in x),
    lambda b, x: dist.Normal(x, b).log_prob(x.reshape(-1)[::-1]),
]


@pytest.mark.parametrize("name", COLUMNS)
def test_code_written_for_arrays_works_on_any_column(name):
    for feature in ARRAY_CODE:
        assert_computes(computed(feature, X), feature, COLUMNS[name](X))


@pytest.mark.parametrize(
    "make",
    [pd.DataFrame, pl.DataFrame, pa.table, lambda d: np.column_stack([*d.values()]).tolist()],
)
def test_code_written_for_matrices_works_on_any_frame(make):
    for feature in [
        lambda b, m: m @ jnp.stack([b, 2 * b]),
        lambda b, m: b * jnp.dot(m - m.mean(0), np.ones(2)) + m[:, 1],
        lambda b, m: b * (m * np.array([1.0, 2.0])).sum(axis=1) + m[2][1],
        lambda b, m: jnp.stack([b * row[1] for row in m]) + X,
    ]:
        assert_computes(computed(feature, np.c_[X, N]), feature, make({"x": X, "n": N}))


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(LABELS),
        pd.Series(LABELS, dtype=pd.CategoricalDtype(ordered=True)),
        pd.CategoricalIndex(LABELS),
        pl.Series(LABELS, dtype=pl.Enum(["a", "b", "c"])),
        pl.Series(LABELS, dtype=pl.Categorical),
        pa.DictionaryArray.from_arrays(CODES, ["a", "b", "c"]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_categories_are_codes_wherever_numbers_are_needed(column):
    assert_computes(EFFECTS[CODES], lambda b, g: (b * EFFECTS)[g], column)
    assert_computes(EFFECTS[CODES], lambda b, g: b * EFFECTS[g], column)
    assert_computes(3 * (CODES == 1), lambda b, g: b * (g == 1) * (g.max() + 1), column)
    assert_computes(EFFECTS[CODES], lambda b, g: jax.nn.one_hot(g, 3) @ (b * EFFECTS), column)


def test_a_categorical_column_may_be_an_index_and_keep_its_labels():
    def feature(b, df):
        return (b * EFFECTS)[df.g] * (np.asarray(df.g) == "a")

    expected = EFFECTS[CODES] * (CODES == 0)
    assert_computes(expected, feature, pandas_frame())
    for is_first in (
        lambda g: np.isin(g, ["a"]),
        lambda g: g.astype(str) == "a",
        lambda g: g == "a",
    ):
        assert_computes(
            expected, lambda b, g, f=is_first: (b * EFFECTS)[g] * f(g), pandas_frame().g
        )


def test_edited_columns_and_indices_go_together():
    def feature(b, df):
        for name in ("x", "z"):
            df[name] -= df[name].mean()
        df["n"] %= 3
        return (b * EFFECTS)[df.g] * df.x + (b * EFFECTS)[df.n] * jnp.exp(df.z)

    expected = EFFECTS[CODES] * (X - X.mean()) + EFFECTS[N % 3] * np.exp(Z - Z.mean())
    assert_computes(expected, feature, pandas_frame())


def test_rows_in_two_orders_are_ambiguous():
    with pytest.raises(bj.DataError, match=r"`argument 0`.*another order"):
        computed(lambda b, x: b * (x - x[::-1]), pd.Series(X))


def test_integers_that_could_be_labels_or_positions_are_ambiguous():
    frame = pandas_frame()
    with pytest.raises(bj.DataError, match=r"`argument 0\['x'\]` by integers.*`.iloc`"):
        computed(lambda b, df: b * (df.x - df.x[0]), frame)
    assert_computes(X - X[0], lambda b, df: b * (df.x - df.x[0]), frame.reset_index())
    assert_computes(X - X[3], lambda b, df: b * (df.x - df.x.loc[0]), frame)


def test_columns_with_no_label_in_common_are_other_rows():
    first, second = pd.Series(X)[:3], pd.Series(X)[3:]
    assert_computes(X[:3] + X[3:].sum(), lambda b, x, z: b * x.values + z.sum(), first, second)


def test_each_run_gets_all_of_an_iterator():
    assert_computes(6 * X, lambda b, items, x: sum(items) * b * x, iter([1, 2, 3]), pd.Series(X))


def test_a_query_sees_the_model_s_variables():
    def feature(b, df, limit):
        return b * df.query("x > @limit").x

    assert_computes(X[X > 3], feature, pandas_frame(), 3.0)


@dataclass
class Record:
    x: object


class Plain:
    def __init__(self, x):
        self.x, self.me = x, self


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x

    def __call__(self):
        return self.x


class Bunch(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self

    def __reduce__(self):
        return partial(Bunch, **self), ()


def halved(holder, key):
    holder[key] /= 2
    return holder[key]


def halved_attribute(holder):
    holder.x /= 2
    return holder.x


def halved_first(x):
    x[0] = x[0] / 2
    return x


def halved_whole(x):
    x /= 2
    return x


FIRST = np.r_[X[0] / 2, X[1:]]
EDITS = {
    "array": (lambda: X.copy(), halved_whole, X / 2),
    "series": (lambda: pd.Series(X), halved_whole, X / 2),
    "nullable series": (lambda: pd.Series(X, dtype="Float64"), halved_first, FIRST),
    "polars": (lambda: pl.Series(X), halved_first, FIRST),
    "xarray": (lambda: xr.DataArray(X.copy()), halved_whole, X / 2),
    "list": (X.tolist, halved_first, FIRST),
    "nested list": (lambda: [X.tolist()], lambda v: halved_first(v[0]), FIRST),
    "list of arrays": (lambda: [X.copy()], lambda v: halved(v, 0), X / 2),
    "dict": (lambda: {"x": pd.Series(X)}, lambda v: halved(v, "x"), X / 2),
    "popped": (lambda: OrderedDict(x=X.copy()), lambda v: v.pop("x"), X),
    "defaultdict": (lambda: defaultdict(list, x=X.copy()), lambda v: halved(v, "x"), X / 2),
    "frame": (lambda: pd.DataFrame({"x": X}), lambda v: halved(v, "x"), X / 2),
    "dataset": (
        lambda: xr.Dataset({"x": ("row", X.copy())}),
        lambda v: halved(v, "x").values,
        X / 2,
    ),
    "dataclass": (lambda: Record(X.copy()), halved_attribute, X / 2),
    "namespace": (lambda: SimpleNamespace(x=pd.Series(X)), halved_attribute, X / 2),
    "object": (lambda: Plain(X.copy()), halved_attribute, X / 2),
    "slots": (lambda: Slotted(X.copy()), halved_attribute, X / 2),
    "nested object": (lambda: Plain([Plain(X.copy())]), lambda v: halved_attribute(v.x[0]), X / 2),
    "bunch": (lambda: Bunch(x=X.copy()), halved_attribute, X / 2),
    "user dict": (lambda: UserDict(x=X.copy()), lambda v: halved(v, "x"), X / 2),
    "values of a frame": (
        lambda: pd.DataFrame({"x": X}, dtype="Float64"),
        lambda v: halved_first(v.x.values).to_numpy(float),
        FIRST,
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_happens_once_and_only_to_the_model_s_own_data(name):
    make, edit, expected = EDITS[name]
    # The series comes last, and makes the first run fail after the edit.
    model = model_of(lambda b, data, ones: (b * edit(data)) * (b * ones))
    posterior = model(data := make(), pd.Series(np.ones(6)))
    for bound in (posterior, copy.deepcopy(posterior), model(data, np.ones(6))):
        np.testing.assert_allclose(mean_of(bound), expected)
    np.testing.assert_allclose(np.asarray(edit(data), float), expected)


@pytest.mark.parametrize("wrap", [pl.Series, pa.array, lambda v: pd.Series(v, copy=False)])
def test_a_column_that_shares_the_user_s_memory_is_copied(wrap):
    x = X.copy()
    posterior = model_of(lambda b, x: b * x)(wrap(x))
    x[:] = 0
    np.testing.assert_array_equal(mean_of(copy.deepcopy(posterior)), X)


@pytest.mark.parametrize("container", [np.array, pd.Series, list])
def test_an_edit_does_not_change_an_earlier_use(container):
    assert_computes(1.5 * X, lambda b, x: b * x + b * halved_whole(x), container(X))


def test_clean_arrays_are_traced_once_and_copied_once():
    seen = []

    def feature(b, x, g, n):
        seen.append(x)
        return b * x[:, 0] + (b * jnp.ones(3))[g - 1] + b * n

    posterior = model_of(feature)(np.c_[X, Z], CODES + 1, N)
    assert len(seen) == 1 and np.shares_memory(seen[0], posterior.target().model.arguments.args[0])
    assert traces(lambda b, x: b * x, X.tolist()) == 1
    assert traces(lambda b, df: b * df.x, pandas_frame()[["x", "g"]]) == 2


def appended(knots):
    knots.append(4.0)
    knots += [5.0]
    return knots


LIST_CODE = [
    lambda k: [0.0] + k,  # noqa: RUF005
    lambda k: k + [4.0, 5.0],  # noqa: RUF005
    lambda k: k[:1] + k + k[-1:],
    lambda k: k if k else [7.0],
    lambda k: [1.0 * (k == [1.5, 3.0]), 1.0 * (k != [1.5]), 1.0 * (k == None)],  # noqa: E711
    lambda k: [k.index(3.0), k.count(1.5), 1.0 * isinstance(k, list)],
    lambda k: sorted(k, reverse=True) + k,
    lambda k: ([0.0] + k) * 2,  # noqa: RUF005
    appended,
]


@pytest.mark.parametrize("use", LIST_CODE)
def test_a_list_that_is_used_as_a_list_stays_one(use):
    expected = use([1.5, 3.0])
    assert_computes(expected, lambda b, k: b * jnp.array(use(k)), [1.5, 3.0])
    for other in (pd.Series(X), X.tolist()):  # Another argument needs another reading.
        feature = lambda b, k, x: b * (b * jnp.exp(x))[0] * jnp.array(use(k))  # noqa: E731
        assert_computes(np.exp(X[0]) * np.array(expected), feature, [1.5, 3.0], other)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_keeps_its_type_and_is_a_pytree(kind):
    assert_computes(1, lambda b, k: b * (type(k) is kind), kind([1.0, 2.0]))
    assert_computes(2, lambda b, k: b * len(jax.tree.leaves(k)), kind([1.0, 2.0]))

    def first_species(b, start, times):
        return odeint(lambda state, _: kind([b, 2 * b]), start, times)[0]

    assert_computes([1, 2], first_species, kind([1.0, 5.0]), np.arange(2.0))


def test_a_list_may_be_used_both_ways():
    assert_computes([1, 2, 3, 4], lambda b, k: b * jnp.array(sum(k, [])), [[1.0, 2.0], [3.0, 4.0]])  # noqa: RUF017
    assert_computes(X / 2, lambda b, x: b * halved_whole(x), X.tolist())
    assert_computes([0, 1, 2], lambda b, k: b * ([0.0] + k) / k.min(), [1.5, 3.0])  # noqa: RUF005
    assert_computes([1, 2, 1, 2], lambda b, k: b * np.ones(4) * (k * 2), [1.0, 2.0])
    assert_computes([2, 4], lambda b, k: b * np.ones(2) * np.array(k * 2), [1.0, 2.0])
    assert_computes(X + Z, lambda b, x, z: b * (x + z), X.tolist(), Z.tolist())
    assert_computes(np.ones((2, 3, 2, 3)), lambda b, shape: b * jnp.ones(shape * 2), (2, 3))
    assert_computes(np.ones((1, 2, 3)), lambda b, s: b * jnp.ones([1] + s), [2, 3])  # noqa: RUF005
    assert_computes([1, 0, 1], lambda b, g: b * np.where(g == 1, 1, 0), [1, 0, 1])
    assert_computes(3, lambda b, k: sum(jax.tree.map(lambda v, w: v * w, k, [b, b])), [1.0, 2.0])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, z: 2 * x,
        lambda x, z: np.array(x * 2) / np.max(x),
        lambda x, z: x + z,
        lambda x, z: x == z,
    ],
)
def test_an_operator_with_two_meanings_is_refused(use):
    @bj.model
    def level(x, z):
        bj.sample("y", dist.Normal(bj.sample("b", dist.Normal())), obs=np.array(use(x, z), float))

    with pytest.raises(bj.DataError, match=r"`x` is a list.*np.array\(x\)"):
        level([1.0, 2.0], [1.0, 3.0])
