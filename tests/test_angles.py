"""Angles have no seam: every method gives the same answer wherever on the circle the data lie."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import bayesjax as bj
from bayesjax.core.density import Kind, log_window

RNG = np.random.default_rng(0)
SPREAD = stats.vonmises(4).rvs(10, random_state=0)
SYMMETRIC = np.concatenate([SPREAD, -SPREAD])


def turned(angles, by=0.0):
    return np.angle(np.exp(1j * (angles + by)))


def direction(y, concentration=4.0):
    sample("y", dist.VonMises(sample("mu", dist.VonMises(0.0, 0.1)), concentration), obs=y)


def resultant(y, concentration=4.0):
    """The posterior of `direction` is von Mises, with this direction and concentration."""
    return 0.1 + concentration * np.exp(1j * y).sum()


def assert_von_mises(angles, resultant, size):
    offsets, kappa = angles.ravel() - np.angle(resultant), abs(resultant)
    length = special.i1e(kappa) / special.i0e(kappa)
    for values, exact in [(np.sin(offsets), 0), (np.cos(offsets), length)]:
        assert abs(values.mean() - exact) < 4 * values.std() / size**0.5


def test_the_windows_of_all_turns_sum_to_one():
    turns = RNG.uniform(-np.pi, np.pi, (50, 1)) + 2 * np.pi * np.arange(-4, 5)
    weights = np.exp(log_window(turns[..., None], np.array([0.7])))
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-10)


@pytest.mark.parametrize("centre", [np.pi, 3.1, -3.1, 0.0])
def test_the_mode_and_its_error_are_right_wherever_it_lies(centre):
    y = turned(SYMMETRIC, centre)
    mode = bj.find_map(bj.model(direction)(y), seed=0)
    assert abs(turned(mode.params["mu"], -np.angle(resultant(y)))) < 1e-7
    assert mode.standard_errors["mu"] == pytest.approx(abs(resultant(y)) ** -0.5)
    assert (mode.kind, mode.other_modes, mode.warnings) == ("interior", [], [])


@pytest.mark.parametrize("method", [bj.nuts, bj.laplace, bj.metropolis, bj.variational])
def test_draws_cover_both_sides_of_the_seam(method):
    y = turned(SYMMETRIC, np.pi)
    fit = method(bj.model(direction)(y), seed=0)
    assert np.abs(fit.draws["mu"]).max() <= np.pi
    assert_von_mises(fit.draws["mu"], resultant(y), 1000)
    row, sd = fit.summary().loc["mu"], abs(resultant(y)) ** -0.5
    assert abs(turned(row["mean"], np.pi)) < 4 * sd / 1000**0.5
    assert row["sd"] == pytest.approx(sd, rel=4 / 2000**0.5)
    assert row["5%"] < row["mean"] < row["95%"] < row["5%"] + 4 * sd


@pytest.mark.parametrize("concentration", [0.001, 0.05])
def test_a_vague_angle_costs_few_steps_and_its_chains_can_go_on(concentration):
    y = turned(SYMMETRIC, 3.0)
    fit = bj.nuts(bj.model(direction)(y, concentration), seed=0)
    assert fit.sample_stats["n_steps"].mean() < 20
    fit = bj.nuts(pickle.loads(pickle.dumps(fit)), draws=500)
    assert fit.diagnostics.min_ess > 600
    assert_von_mises(fit.draws["mu"], resultant(y, concentration), 600)


@pytest.mark.parametrize("concentration", [0.05, 4.0])
@pytest.mark.parametrize("method", ["importance", "bridge"])
def test_the_evidence_counts_one_turn(method, concentration):
    y = turned(SYMMETRIC, np.pi)
    exact = np.log(special.i0(abs(resultant(y, concentration))) / special.i0(0.1))
    exact -= len(y) * np.log(2 * np.pi * special.i0(concentration))
    found = bj.evidence(bj.model(direction)(y, concentration), method=method, seed=0)
    assert abs(found.log_evidence - exact) < 4 * found.error < 0.1


def test_a_uniform_phase_is_an_angle_in_its_own_units():
    hours = np.arange(48.0)
    y = np.cos(2 * np.pi * hours / 24) + 0.5 * RNG.normal(size=48)

    @bj.model
    def daily():
        peak = sample("peak", dist.Uniform(0, 24))
        sample("y", dist.Normal(jnp.cos(2 * np.pi * (hours - peak) / 24), 0.5), obs=y)

    fit = bj.nuts(daily(), seed=0)
    peaks = fit.draws["peak"]
    assert 0 <= peaks.min() < 0.1 < 23.9 < peaks.max() <= 24
    exact = (y * np.exp(2j * np.pi * hours / 24)).sum() / 0.25
    assert_von_mises(2 * np.pi * peaks / 24, exact, fit.diagnostics.min_ess)
    assert fit.summary().loc["peak", "sd"] < 0.5


def test_numpyros_circular_reparam_gives_one_mode_and_sound_checks():
    y = turned(SYMMETRIC, np.pi)
    posterior = bj.model(handlers.reparam(direction, {"mu": CircularReparam()}))(y)
    assert not bj.find_map(posterior, seed=0).other_modes
    fit = bj.nuts(posterior, seed=0)
    assert_von_mises(fit.draws["mu"], resultant(y), fit.diagnostics.min_ess)
    assert fit.summary().loc["mu", "sd"] < 0.2


def test_each_of_many_angles_finds_its_own_side():
    y = turned(SYMMETRIC[:, None], np.linspace(-np.pi, np.pi, 12, endpoint=False))

    @bj.model
    def stations():
        with plate("stations", 12):
            direction(y)

    fit = bj.nuts(stations(), seed=0)
    for column in range(12):
        angles = fit.draws["mu"][..., column]
        assert_von_mises(angles, resultant(y[:, column]), fit.diagnostics.min_ess)


def test_opposite_modes_are_two_and_share_the_evidence():
    @bj.model
    def axis():
        sample(
            "y", dist.VonMises(2 * sample("mu", dist.Uniform(-np.pi, np.pi)), 4.0), obs=SYMMETRIC
        )

    with pytest.warns(bj.InferenceWarning, match="another mode"):
        assert len(bj.find_map(axis(), seed=0).other_modes) == 1
    exact = np.log(special.i0(4 * np.cos(SYMMETRIC).sum())) - 20 * np.log(2 * np.pi * special.i0(4))
    found = bj.evidence(axis(), method="importance", seed=0)
    assert abs(found.log_evidence - exact) < 4 * found.error < 0.1


def heading():
    def step(before, y):
        now = sample("a", dist.VonMises(before, 5.0))
        sample("y", dist.VonMises(now, 5.0), obs=y)
        return now, None

    scan(step, 3.0, turned(SPREAD, np.pi))


def torus():
    sample("a", dist.SineBivariateVonMises(3.0, -3.0, 2.0, 3.0, 0.5))


def located_torus():
    a = sample("a", dist.VonMises(0.0, 1.0))
    sample("y", dist.SineBivariateVonMises(a, 0.0, 2.0, 3.0, 0.5), obs=np.array([3.0, 0.1]))


def mixture():
    a = sample("a", dist.VonMises(0.0, 1.0).expand([2]))
    with plate("rows", 10):
        sample("y", dist.VonMises(a[sample("k", dist.Bernoulli(0.3))], 4.0), obs=SPREAD)


def shorter_arc(a):
    return jnp.minimum(jnp.abs(a - 3), 2 * np.pi - jnp.abs(a - 3))


def wrapped_normal(a):
    return jnp.exp(-((a - 0.2 + 2 * np.pi * np.arange(-3, 4)) ** 2)).sum()


def of_angles(function, prior=None):
    prior = prior or dist.VonMises(0.0, 1.0).expand([2])
    return lambda: sample("y", dist.Normal(function(sample("a", prior))), obs=0.4)


@pytest.mark.parametrize(
    ("model", "is_angle"),
    [
        (heading, True),
        (torus, True),
        (located_torus, True),
        (mixture, True),
        (of_angles(lambda a: jnp.sin(3 * a[0] - a[1])), True),
        (of_angles(lambda a: jnp.exp(1j * a).real, dist.Uniform(0, 2 * np.pi)), True),
        (of_angles(lambda a: (a + 180) % 360 / 90, dist.Uniform(0, 360)), True),
        (of_angles(lambda a: a - 24 * jnp.round(a / 24), dist.Uniform(0, 24)), True),
        (of_angles(shorter_arc, dist.Uniform(-np.pi, np.pi)), True),
        (of_angles(wrapped_normal, dist.Uniform(0, 2 * np.pi)), True),
        (of_angles(jnp.abs, dist.Uniform(-np.pi, np.pi)), False),
        (of_angles(lambda a: a[0] - a[1]), False),
        (of_angles(lambda a: a.sum()), False),
        (of_angles(lambda a: jnp.sin(a / 2).sum()), False),
        (of_angles(jnp.sin, dist.Uniform(0, np.pi)), False),
        (of_angles(jnp.cos, dist.Uniform(-1, 1)), False),
        (of_angles(lambda a: jnp.cos(2 * np.pi * a), dist.Beta(2, 2)), False),
    ],
)
def test_a_site_is_an_angle_only_if_the_density_joins_its_ends(model, is_angle):
    posterior = bj.model(model)()
    assert np.all((posterior.target().layout.kinds == Kind.CIRCULAR) == is_angle)
    position = np.sin(1.0 + np.arange(len(posterior.coordinates)))
    np.testing.assert_allclose(posterior.unconstrain(posterior.constrain(position)), position)


def test_a_series_of_angles_is_summarised_step_by_step():
    table = bj.laplace(bj.model(heading)(), seed=0).summary()
    assert table["sd"].max() < 0.5
    assert np.abs(turned(table["mean"].to_numpy(), np.pi)).max() < 1


def test_an_angle_among_the_hyperparameters_of_a_hierarchy():
    """The two parts are independent, so the angle keeps its own posterior."""
    y, effects = turned(SYMMETRIC, np.pi), np.linspace(-4, 4, 30)

    @bj.model
    def model():
        direction(y, 0.3)
        scale = sample("scale", dist.LogNormal())
        with plate("groups", 30):
            sample("z", dist.Normal(sample("u", dist.Normal(0, scale))), obs=effects)

    fit = bj.laplace(model(), seed=0)
    assert fit.integrated == ("u",)
    assert_von_mises(fit.draws["mu"], resultant(y, 0.3), 1000)
    fit = bj.nuts(model(), seed=0)
    assert_von_mises(fit.draws["mu"], resultant(y, 0.3), fit.diagnostics.min_ess)


def test_effects_do_not_make_up_for_an_angle_that_starts_opposite_its_data():
    groups = np.arange(120) % 8
    y = turned(0.3 * np.linspace(-1.5, 1.5, 8)[groups] + np.tile(SYMMETRIC, 6), np.pi)

    @bj.model
    def model():
        mean, scale = (
            sample("mean", dist.Uniform(-np.pi, np.pi)),
            sample("scale", dist.HalfNormal(0.5)),
        )
        with plate("groups", 8):
            effects = sample("effects", dist.Normal(0, scale))
        sample("y", dist.VonMises(mean + effects[groups], 4.0), obs=y)

    draws = bj.nuts(model(), seed=0).draws
    assert np.cos(draws["mean"]).mean() < -0.95
    assert draws["scale"].mean() < 0.6


def test_the_density_holds_on_the_seam_and_vanishes_off_the_circle():
    posterior = bj.model(direction)(SPREAD)
    exact = stats.vonmises(0.1).logpdf(np.pi) + stats.vonmises(4, np.pi).logpdf(SPREAD).sum()
    assert posterior.log_density({"mu": np.pi}) == pytest.approx(exact)
    assert posterior.log_density({"mu": -np.pi}) == pytest.approx(exact)
    assert posterior.log_density({"mu": 4.0}) == -np.inf


def test_a_batch_finds_every_direction():
    y = turned(SYMMETRIC, np.linspace(-np.pi, np.pi, 7)[:, None])
    modes = bj.find_map(bj.model(direction).batch(y), seed=0)
    exact = [np.angle(resultant(row)) for row in y]
    np.testing.assert_allclose(turned(modes.params["mu"] - exact), 0, atol=1e-6)


def test_a_batch_samples_vague_angles_together(monkeypatch):
    monkeypatch.delattr("bayesjax.inference.nuts.initialise")  # No data set is fitted alone.
    y = turned(SYMMETRIC, np.array([[2.0], [np.pi]]))
    fits = bj.nuts(bj.model(direction).batch(y, bj.shared(0.05)), seed=0)
    for angles, row, size in zip(fits.draws["mu"], y, fits.checks["min_ess"]):
        assert_von_mises(angles, resultant(row, 0.05), size)
