"""Integer arithmetic gives the exact result or an error, and integers stay integers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax import lax

import bayesjax as bj
from bayesjax.frontend import overflow
from tests.features import assert_computes, computed, mean_of, model_of

BIG = [3_000_000, 1_200_000, 4_000_000, 2_500_000]
CONTAINERS = {
    "int64": np.array,
    "uint32": lambda v: np.array(v, np.uint32),
    "jax": jnp.array,
    "pandas": pd.Series,
    "Int32": lambda v: pd.Series(v, dtype="Int32"),
    "polars": pl.Series,
    "list": list,
}
CUBES = [v**3 for v in BIG]
# The true values come from Python's own integers.
ARITHMETIC = {
    "power": (lambda x: x**3, CUBES),
    "product": (lambda x: x * x * x, CUBES),
    "asarray": (lambda x: np.asarray(x) ** 3, CUBES),
    "vander": (lambda x: np.vander(x, 4)[:, 0], CUBES),
    "prod": (lambda x: np.prod(np.asarray(x)), math.prod(BIG)),
    "cumprod": (np.cumprod, [math.prod(BIG[: i + 1]) for i in range(4)]),
    "dot": (lambda x: np.dot(x**2, x), sum(CUBES)),
    "scalar": (lambda x: np.max(x) ** 3, max(CUBES)),
    "jax power": (lambda x: jnp.asarray(x) ** 3, CUBES),
    "jax powers": (lambda x: jnp.asarray(x) ** jnp.full(4, 3), CUBES),
    "jax prod": (lambda x: jnp.prod(jnp.asarray(x)), math.prod(BIG)),
    "jax dot": (lambda x: jnp.asarray(x) ** 2 @ jnp.asarray(x), sum(CUBES)),
    "jax sum": (
        lambda x: jnp.sum(jnp.asarray(x) ** 2 * 400_000),
        sum(v * v for v in BIG) * 400_000,
    ),
    "jax cumsum": (
        lambda x: jnp.cumsum(jnp.asarray(x) ** 2 * 400_000)[-1],
        sum(v * v for v in BIG) * 400_000,
    ),
    "segments": (
        lambda x: jax.ops.segment_sum(jnp.asarray(x) ** 2 * 400_000, np.zeros(4, int), 1)[0],
        sum(v * v for v in BIG) * 400_000,
    ),
    "scan": (lambda x: lax.scan(lambda c, v: (c, 1.0 * v**3), 0.0, jnp.asarray(x))[1], CUBES),
    "polynomial": (lambda x: jnp.polyval(jnp.array([1, 0, 0, 0]), jnp.asarray(x)), CUBES),
    "carried product": (
        lambda x: lax.fori_loop(0, 2, lambda _, c: c * jnp.asarray(x), jnp.asarray(x)),
        CUBES,
    ),
    "carried sum": (
        lambda x: lax.fori_loop(
            0, 99, lambda _, c: c + 7000 * jnp.asarray(x) ** 2, 0 * jnp.asarray(x)
        )[2],
        99 * 7000 * BIG[2] ** 2,
    ),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_that_would_overflow_is_right(name):
    function, expected = ARITHMETIC[name]
    for container in CONTAINERS.values():
        assert_computes(expected, lambda b, x: b * function(x), container(BIG))


def test_small_integers_overflow_in_high_powers():
    exponents = [1, 5, 70, 100]
    for power in (lambda k: 2**k, lambda k: 2 ** np.asarray(k), lambda k: 2 ** jnp.asarray(k)):
        assert_computes(
            [2**k for k in exponents], lambda b, k, f=power: b * f(k), np.array(exponents)
        )
    time = np.arange(300)
    assert_computes(
        [t**9 for t in range(300)], lambda b, df: b * df.t**9, pd.DataFrame({"t": time})
    )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_indices_stay_integers_beside_a_column_that_overflows(frame):
    data = frame({"i": [2, 1, 2, 1], "x": BIG, "j": [4, 0, 2, 2]})
    effects = np.array([1.0, 2.0, 3.0])
    expected = effects[[1, 0, 1, 0]] * effects[[2, 0, 1, 1]] * np.array(CUBES, float)
    assert_computes(
        expected, lambda b, d: (b * effects)[d["i"] - 1] * effects[d["j"] // 2] * d["x"] ** 3, data
    )


@pytest.mark.parametrize("container", [np.array, pd.Series, pl.Series])
def test_large_integers_keep_every_digit(container):
    nanoseconds = container([1_700_000_000_123_456_789 + 7 * k for k in range(4)])
    assert_computes([0, 7, 14, 21], lambda b, t: b * (t - t[0]), nanoseconds)
    assert_computes([9, 6, 3, 0], lambda b, t: (b * np.arange(10.0))[t % 10], nanoseconds)
    assert_computes(
        [-2, 1],
        lambda b, u, v: b * (u - v),
        container(np.uint8([1, 5])),
        container(np.uint8([3, 4])),
    )


def truncated(x):
    out = np.zeros_like(x)
    out[:] = np.asarray(x) / 7
    return out


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x // 7, [v // 7 for v in BIG]),
        (truncated, [v // 7 for v in BIG]),
        (lambda x: x & 255, [v & 255 for v in BIG]),
        (
            lambda x: jnp.asarray(x) ** jnp.arange(4)[::-1].clip(max=2),
            [BIG[0] ** 2, BIG[1] ** 2, BIG[2], 1],
        ),
        (lambda x: (-1) ** (jnp.asarray(x) + jnp.arange(4)), [1, -1, 1, -1]),
        (lambda x: jnp.searchsorted(jnp.sort(x), x), [2, 0, 3, 1]),
        (
            lambda x: (jnp.asarray(x, jnp.uint32) * np.uint32(2654435761)) >> 28,
            [v * 2654435761 % 2**32 >> 28 for v in BIG],
        ),
        (lambda x: jax.random.randint(jax.random.key(0), (4,), 0, 1) + x, BIG),
    ],
)
def test_integer_code_that_is_right_keeps_its_meaning(function, expected):
    assert_computes(expected, lambda b, x: b * function(x), np.array(BIG))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype(np.int32) ** 2,
        lambda x: x.astype(np.int16),
        lambda x: x[1:].astype(np.uint64) - x[:-1].astype(np.uint64),
        lambda x: (x + 1) ** 3 % 1000,
        lambda x: (jnp.asarray(x) + 1) ** 3 % 1000,
        lambda x: jnp.asarray(x, jnp.int32) ** 2,
        lambda x: jnp.diff(jnp.asarray(x, jnp.uint32)),
        lambda x: jnp.array(BIG) ** 3,
        lambda x: jnp.arange(300) ** 9,
        lambda x: np.arange(3.0)[x % 3] * x**3,
    ],
)
def test_overflow_that_floats_cannot_mend_is_refused(function):
    with pytest.raises(bj.DataError, match="Integers overflow"):
        computed(lambda b, x: b * function(x), np.array(BIG))


@pytest.mark.parametrize("container", [np.array, pd.Series])
def test_overflow_after_the_model_s_own_cast_is_refused(container):
    for function in (lambda x: x.astype(int) ** 3, lambda x: (x + 1).astype("int32") ** 2):
        for convert in (np.asarray, lambda v: v):
            with pytest.raises(bj.DataError, match=r"Integers overflow.*`argument 0`"):
                computed(lambda b, x, f=function, c=convert: b * c(f(x)), container(BIG))


def test_numbers_and_records_do_not_overflow():
    assert_computes(CUBES[0], lambda b, n: b * np.power(n, 3), BIG[0])
    rows = np.array(BIG, [("n", np.int32)])
    assert_computes([v**2 for v in BIG], lambda b, rows: b * rows["n"] ** 2, rows)


def test_counts_and_indices_cost_no_further_trace():
    calls = []

    @bj.model
    def rates(group, x, trials, y):
        calls.append(1)
        logits = bj.sample("u", bj.dist.Normal().expand([2]))[group - 1] * (x - x.mean())
        bj.sample("y", bj.dist.Binomial(trials, logits=logits), obs=y)

    rates(np.array([1, 2, 2]), np.array([0.5, 1.0, 3.0]), np.array([9, 8, 9]), np.array([4, 0, 7]))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("data", "function"),
    [
        (pd.Series(list("abc"), dtype="category"), lambda g: (g.cat.codes * 100).to_numpy()),
        (
            pl.Series(list("ab"), dtype=pl.Enum(["a", "b"])),
            lambda g: (g.to_physical() - 1).to_numpy(),
        ),
        (pd.Series(pd.to_datetime(["2020", "2021"])), lambda d: d.dt.year.to_numpy() ** 3),
        (np.array(["2020", "2021"], "M8[ns]"), lambda d: (d - d[0]).astype(int) ** 2),
    ],
)
def test_overflow_in_codes_and_dates_is_refused(data, function):
    with pytest.raises(bj.DataError, match=r"Integers overflow.*`argument 0`"):
        computed(lambda b, x: b * function(x), data)


def test_only_the_branch_that_the_data_choose_is_checked():
    def branching(chosen):
        return lambda b, x, flag: lax.cond(
            jnp.asarray(flag), lambda v: chosen(b, v), lambda v: b * v, x
        )

    cube, lookup = branching(lambda b, v: b * v**3), branching(lambda b, v: (b * jnp.ones(3))[v])
    assert_computes(CUBES, cube, np.array(BIG), True)
    assert_computes([1, 2, 3], lookup, np.array([1, 2, 3]), False)
    with pytest.raises(bj.DataError, match="one-based"):
        computed(lookup, np.array([1, 2, 3]), True)


def test_random_polynomials_agree_with_python_s_integers():
    rng = np.random.default_rng(0)
    for library in [np, jnp] * 6:
        x, z = rng.integers(1, 10 ** rng.integers(1, 12, (2, 1)), (2, 5))
        p, q = map(int, rng.integers(1, 5, 2))
        expected = [int(u) ** p * int(v) ** q + int(u) for u, v in zip(x, z)]
        feature = lambda b, x, z: b * (library.asarray(x) ** p * library.asarray(z) ** q + x)  # noqa: B023, E731
        assert_computes(expected, feature, x, z)


def test_new_rows_and_batches_do_not_overflow():
    model = model_of(lambda b, x: b * jnp.asarray(x) ** 3 / 1e18)
    small, expected = np.arange(4), np.array(CUBES, float) / 1e18
    fit = bj.laplace(model(small), draws=10, seed=0)
    np.testing.assert_allclose(
        fit.predict(np.array(BIG))["mean"], fit.draws["b"][..., None] * expected
    )
    batch = model.batch(np.array([small, BIG, small, small, small]))
    np.testing.assert_allclose(mean_of(batch[1]), expected)
    errors = bj.find_map(batch, seed=0).standard_errors["b"]
    assert errors[1] == pytest.approx((1 + expected @ expected) ** -0.5)


def test_a_long_loop_that_stays_small_is_not_checked_step_by_step(monkeypatch):
    def runs(b, wet):
        return b * lax.scan(lambda c, w: (w * (c + 1) + (1 - w) * (c - c), c), 0, wet)[1]

    checked, wrapped = [], overflow._wrapped
    monkeypatch.setattr(overflow, "_wrapped", lambda *a: checked.append(1) or wrapped(*a))
    assert_computes(np.arange(300) % 3, runs, np.tile([1, 1, 0], 100))
    assert len(checked) < 300
