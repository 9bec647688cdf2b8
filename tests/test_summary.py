import importlib
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesjax.results.convergence import convergence, ess_mean
from bayesjax.results.summary import (
    element_labels,
    html_table,
    summarise,
    text_table,
)
from bayesjax.runtime.errors import Error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
module = importlib.import_module("bayesjax.results.summary")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_element_labels():
    assert element_labels("mu", ()) == ["mu"]
    assert element_labels("none", (2, 0)) == []
    assert element_labels("L", (2, 2)) == ["L[0, 0]", "L[0, 1]", "L[1, 0]", "L[1, 1]"]
    assert element_labels("t", (1, 1), [np.array(["Choate"])]) == ["t[Choate, 0]"]
    assert element_labels("t", (1, 1), [None, pd.Categorical(["a"])]) == ["t[0, a]"]
    days = pd.date_range("2024-01-01", periods=1)
    assert element_labels("t", (1,), [days]) == ["t[2024-01-01]"]
    with pytest.raises(Error, match="length 2 but 1 labels"):
        element_labels("t", (2,), [["a"]])
    with pytest.raises(Error, match="labels for 2 axes"):
        element_labels("t", (1,), [None, None])


def test_intervals_of_an_exponential():
    draws = -np.log1p(-np.random.default_rng(0).permutation(10_000) / 10_000)[None]
    eti, hdi = (summarise({"x": draws}, interval=kind, mcmc=False) for kind in ("eti", "hdi"))
    assert_allclose(eti.iloc[0, 3:], np.quantile(draws, [0.05, 0.95]))
    assert_allclose(hdi.iloc[0, 3:], [0, np.log(10)])


@pytest.mark.parametrize("prob", [0, 1, 90, np.nan, "0.9", None])
def test_bad_probability_is_refused(prob):
    with pytest.raises(Error, match="between 0 and 1"):
        summarise({}, prob=prob, mcmc=False)


def test_bad_interval_and_draws_are_refused():
    with pytest.raises(Error, match="Did you mean 'hdi'"):
        summarise({}, interval="hpdi", mcmc=False)
    with pytest.raises(Error, match="'x'"):
        summarise({"x": normal(9)}, mcmc=False)


@pytest.mark.parametrize("block", [2**20, 1600])
def test_summary_matches_numpy(monkeypatch, block):
    monkeypatch.setattr(module, "_BLOCK_VALUES", block)
    x = normal(4, 100, 3, 2).swapaxes(2, 3)
    frame = summarise({"x": x}, labels={"x": [["a", "b"], None]}, mcmc=True)
    flat = x.reshape(4, 100, 6)
    checks, sd = convergence(flat), flat.std(axis=(0, 1), ddof=1)
    expected = {
        "mean": flat.mean(axis=(0, 1)),
        "sd": sd,
        "median": np.median(flat, axis=(0, 1)),
        "5%": np.quantile(flat, 0.05, axis=(0, 1)),
        "95%": np.quantile(flat, 0.95, axis=(0, 1)),
        "mcse_mean": sd / np.sqrt(ess_mean(flat)),
        "ess_bulk": checks.ess_bulk,
        "ess_tail": checks.ess_tail,
        "r_hat": checks.rhat,
    }
    index = [f"x[{i}, {j}]" for i in "ab" for j in range(3)]
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected, index=index), rtol=1e-10)


def test_interval_names_show_the_probability():
    assert list(summarise({}, prob=0.95, mcmc=False))[3:] == ["2.5%", "97.5%"]
    assert list(summarise({}, interval="hdi", mcmc=False))[3:] == ["hdi_90%_low", "hdi_90%_high"]


@pytest.mark.parametrize("interval", ["eti", "hdi"])
def test_discrete_constant_empty_and_non_finite_sites(interval):
    x = normal(2, 50)
    draws = {
        "flag": x > 0,
        "count": (40 * x).astype(np.int8),
        "fixed": np.full((2, 50), 0.1),
        "empty": np.empty((2, 50, 0)),
        "nan": np.where(x > 1, np.nan, x),
        "inf": np.where(x > 1, np.inf, x),
    }
    frame = summarise(draws, interval=interval, mcmc=True)
    assert list(frame.index) == ["flag", "count", "fixed", "nan", "inf"]
    assert_allclose(frame["mean"].iloc[:2], [draws["flag"].mean(), draws["count"].mean()])
    assert_array_equal(frame.loc["fixed"], [0.1, 0, 0.1, 0.1, 0.1] + [np.nan] * 4)
    assert frame.loc["nan"].isna().all()
    assert frame.loc["inf", "mean"] == np.inf
    assert frame.loc["inf", "median"] == pytest.approx(np.median(draws["inf"]))
    assert len(text_table(frame).splitlines()) == 6


def test_a_single_draw():
    frame = summarise({"x": np.ones((1, 1))}, mcmc=True)
    assert_array_equal(frame.loc["x"], [1, np.nan, 1, 1, 1] + [np.nan] * 4)


def test_temporary_memory_is_bounded():
    draws = np.broadcast_to(normal(4, 1000, 1, 50), (4, 1000, 80, 50))
    tracemalloc.start()
    summarise({"x": draws}, mcmc=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < draws.nbytes / 3


@pytest.mark.parametrize(
    ("mean", "sd", "expected"),
    [
        (1.23456, 0.5, "1.23 0.500"),
        (1.23456e-9, 2e-10, "1.23e-09 2.00e-10"),
        (1.23456e9, 2e6, "1.2346e+09 2.00e+06"),
        (1e6 + 0.0123, 0.01, "1000000.012 0.0100"),
        (1e9 + 0.5, 1.0, "1000000000.5 1.00"),
        (9.9999, 3.0, "10.0 3.00"),
        (-2.5, 1e6, "-2.50 1.00e+06"),
        (-0.0, 0.0, "0 0"),
        (np.inf, np.nan, "inf nan"),
    ],
)
def test_digits_follow_the_scale(mean, sd, expected):
    table = text_table(pd.DataFrame({"mean": [mean], "sd": [sd]}, index=["x"]))
    assert table.splitlines()[1].split()[1:] == expected.split()


def test_text_table_layout():
    frame = pd.DataFrame(
        {"ess_bulk": [3999.6, 12.0], "r_hat": [1.0004, 1.2], "n": [3, 40], "ok": ["yes", "no"]},
        index=["mu", "東京"],
    )
    assert text_table(frame, "NUTS", ["A note."]).splitlines() == [
        "NUTS",
        "      ess_bulk  r_hat   n   ok",
        "mu        4000  1.000   3  yes",
        "東京        12  1.200  40   no",
        "A note.",
    ]


@pytest.mark.parametrize("table", [text_table, html_table])
def test_long_and_empty_tables(table):
    shown = table(summarise({"x": normal(1, 5, 1040)}, mcmc=False), "Title", [])
    assert "x[39]" in shown
    assert "x[40]" not in shown
    assert "1,000 more rows" in shown
    assert "median" in table(summarise({}, mcmc=False))


def test_user_text_cannot_break_a_table():
    text = "<b>&\n\r\t\x1b[0m\u2028\u202e"
    frame = pd.DataFrame({text: [text, "x"]}, index=[text, "y" * 500])
    lines = text_table(frame, text, [text]).splitlines()
    assert len(lines) == 5
    assert all(line.isprintable() for line in lines)
    assert len(lines[1]) == len(lines[2]) == len(lines[3]) < 100
    page = html_table(frame, text, [text])
    assert "<b>" not in page
    assert page.count("&lt;b&gt;&amp;") == 5


def test_log_evidence_shows_three_decimals_whatever_its_error():
    table = pd.DataFrame({"log_evidence": [-12345.6789], "error": [1e-9], "prior": [0.5]})
    assert text_table(table).split()[-3:] == ["-12345.679", "1.00e-09", "0.500"]
