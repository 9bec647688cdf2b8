"""A missing date is an error if it reaches the density, however the model makes numbers of it."""

import datetime

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpyro import handlers

import bayesjax as bj
from bayesjax import dist
from tests.features import assert_computes, computed

DAY = np.timedelta64(1, "D")
START, DAYS, GAP = np.datetime64("2020-01-01"), np.arange(0, 400, 40), np.arange(10) == 5
DATES = np.where(GAP, np.datetime64("NaT", "D"), START + DAYS * DAY)


def standardised(x):
    return (x - x.mean()) / x.std()


def days(dates):
    return np.asarray(dates).astype("datetime64[D]").astype(int) - START.astype(int)


REACHING = {
    "cast": (DATES, lambda d: (d - d[0]).astype(float)),
    "duration": (DATES - START, lambda d: d.astype(int)),
    "NaN": (np.where(GAP, np.nan, DAYS), lambda d: d.astype(int) % 7),
    "divided": (DATES, lambda d: (d - d[0]) / DAY),
    "weekday": (DATES, lambda d: d.astype(int) % 7),
    "season": (DATES, lambda d: np.sin(d.astype(float) / 58)),
    "compared": (DATES, lambda d: d > START + 100 * DAY),
    "differences": (DATES, lambda d: np.diff(np.asarray(d)).astype(float)),
    "masked": (np.ma.array(START + DAYS * DAY, mask=GAP), lambda d: (d - d[0]).astype(float)),
    "nanoseconds": (pd.Series(DATES.astype("M8[ns]")), lambda d: d.astype("int64") / 1e18),
    "standardised": (pd.Series(DATES), lambda d: standardised(1.0 * days(d))),
    "weekday of a series": (pd.Series(DATES), lambda d: d.dt.day_of_week),
    "days": (pd.Series(DATES), lambda d: (d - d.min()).dt.days),
    "zoned": (pd.Series(DATES).dt.tz_localize("Asia/Tokyo"), lambda d: d.dt.year > 2019),
    "index": (pd.DatetimeIndex(DATES), lambda d: d.values.astype(float)),
    "frame": (pd.DataFrame({"d": DATES}), lambda df: (df.d > "2020-06-01").to_numpy()),
    "polars": (pl.Series(DATES), days),
    "polars days": (pl.Series(DATES), lambda d: (d - d.min()).dt.total_days()),
    "list": (DATES.tolist(), lambda d: np.array(d, "datetime64[D]").astype(float)),
    "weekend": (pd.Series(DATES), lambda d: d.dt.day_of_week >= 5),
    "Sunday": (pd.Series(DATES), lambda d: d.dt.day_of_week == 6),
    "month": (pd.Series(DATES), lambda d: d.values.astype("M8[M]").astype(int) % 12),
    "window": (pd.Series(DATES), lambda d: d.between("2020-03-01", "2020-09-01")),
    "elapsed": (pd.Series(DATES), lambda d: np.cumsum([0, *np.diff(d.values).astype(float)])),
    "periods": (pd.Series(DATES).dt.to_period("M"), lambda d: d.astype("int64")),
    "objects": (DATES.astype(object), days),
}


# NumPy warns as the model itself casts the missing date.
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("name", REACHING)
def test_a_missing_date_that_reaches_the_density_is_refused(name):
    dates, feature = REACHING[name]
    with pytest.raises(bj.DataError, match=r"`argument 0[^`]*` (is missing \(NaN\) )?in row 5"):
        computed(lambda b, d: b * feature(d), dates)


@pytest.mark.parametrize("container", [np.array, pd.Series, pl.Series])
def test_a_missing_date_may_be_filled_in_flagged_masked_or_unused(container):
    dates, missing = container(DATES), lambda d: np.isnat(np.asarray(d))
    filled = np.where(GAP, -1, DAYS)
    assert_computes(filled, lambda b, d: b * np.where(missing(d), -1, days(d)), dates)
    assert_computes(filled, lambda b, d: b * jnp.where(missing(d), -1, days(d)), dates)
    assert_computes(standardised(1.0 * GAP), lambda b, d: b * standardised(1.0 * missing(d)), dates)
    assert_computes(DAYS[~GAP], lambda b, d: b * days(d)[~missing(d)], dates)
    assert_computes(DAYS, lambda b, d: b * DAYS, dates)

    @bj.model
    def masked(d):
        b = bj.sample("b", dist.Normal())
        with handlers.mask(mask=~missing(d)):
            bj.sample("y", dist.Normal(b * days(d) / 100), obs=np.ones(10))

    x = DAYS[~GAP] / 100
    assert masked(dates).gradient(np.zeros(1)) == pytest.approx(x.sum())


def test_open_intervals_are_closed_by_the_model():
    def durations(b, df):
        end = df.end.fillna(pd.Timestamp(datetime.date(2022, 1, 1)))
        return b * (end - df.end.min()).dt.days + df.end.isna()

    assert_computes(np.where(GAP, 732, DAYS), durations, pd.DataFrame({"end": DATES}))


def test_a_model_that_asks_for_the_gaps_may_compare_them():
    """Subjects who have no date of death, or a late one, are censored on day 300."""
    frame, last = (
        pd.DataFrame({"end": DATES, "days": np.where(GAP, np.nan, DAYS)}),
        START + 300 * DAY,
    )
    died, followed = ~GAP & (DAYS < 300), np.where(GAP, 300, np.minimum(DAYS, 300))
    assert_computes(died, lambda b, df: b * (df.end.notna() & (df.end < last)), frame)
    assert_computes(~died, lambda b, df: b * (pd.isna(df.days) | (df.days > 300)).values, frame)
    assert_computes(followed, lambda b, df: b * df.days.fillna(300).clip(upper=300), frame)
    assert_computes(followed, lambda b, df: b * np.fmin((df.end - START).dt.days, 300), frame)
    assert_computes(died, lambda b, d: b * (~np.isnat(d) & (d < last)), DATES)
    frame["days"] = frame.days.values[::-1]
    with pytest.raises(bj.DataError, match=r"comparison.* See `argument 0\['days'\]` in row 4\."):
        computed(lambda b, df: b * df.end.isna() * (df.end < last) + (df.days > 9), frame)
