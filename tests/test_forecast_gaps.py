"""A forecast that skips some times is refused, unless the model's steps allow for the gap."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import bayesjax as bj
from bayesjax import dist

DAYS = np.arange(40.0)
FRAME = pd.DataFrame({
    "month": pd.date_range("2024-01-01", periods=40, freq="MS"), "day": DAYS,
    "y": np.random.default_rng(0).normal(size=40).cumsum(),
})  # fmt: skip


def by_row(frame):
    return jnp.cumsum(bj.sample("step", dist.Normal().expand([len(frame)])))


def with_trend(frame):
    return by_row(frame) + bj.sample("slope", dist.Normal()) * frame["day"].to_numpy()


def by_distribution(frame):
    return bj.sample("walk", dist.GaussianRandomWalk(1.0, len(frame)))


def by_time(frame):
    lengths = np.diff(frame["day"].to_numpy(), prepend=-1)
    return jnp.cumsum(bj.sample("step", dist.Normal(0, np.sqrt(np.abs(lengths)))))


def fitted(mean, columns):
    def model(frame):
        bj.sample("y", dist.Normal(mean(frame), 1), obs=frame.get("y"))

    return bj.laplace(bj.model(model)(FRAME[[*columns, "y"]][:30]), seed=0)


@pytest.mark.parametrize(
    ("mean", "column"), [(by_row, "month"), (with_trend, "day"), (by_distribution, "month")]
)
def test_a_walk_by_rows_refuses_skipped_times(mean, column):
    fit = fitted(mean, [column])
    assert fit.predict(FRAME[[column]][30:])["y"].shape[-1] == 10
    for rows in [39], [30, 32]:
        with pytest.raises(bj.DataError, match=f"{column}.* skips from"):
            fit.predict(FRAME[[column]].iloc[rows])


def test_a_walk_in_continuous_time_spans_the_gap():
    draws = fitted(by_time, ["day"]).predict(FRAME[["day"]][39:])["y"]
    filtered = (5**0.5 - 1) / 2  # the steady variance of a Kalman filter with unit noises
    assert draws.var() == pytest.approx(filtered + 10 + 1, rel=4 * (2 / draws.size) ** 0.5)
