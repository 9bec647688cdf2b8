"""The latent structure of models that declare their sites in a Python loop."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import dist, sample
from bayesjax.graph.nodes import varying
from tests.problems import flat

Y = np.random.default_rng(0).normal(1, 2, 200)


def looped(y, spelling):
    mu, log_tau = sample("mu", dist.Normal()), sample("log_tau", dist.Normal())
    names, level = [f"u{i}" for i in range(len(y))], mu
    if spelling == "stacked":
        u = jnp.array([sample(name, dist.Normal(mu, jnp.exp(log_tau))) for name in names])
        return sample("y", dist.Normal(u, 0.5), obs=y)
    if spelling == "stacked standard":
        z = jnp.stack([sample(name, dist.Normal()) for name in names])
        return sample("y", dist.Normal(mu + jnp.exp(log_tau) * z, 0.5), obs=y)
    for name, value in zip(names, y):
        if spelling == "standard":
            level = mu + jnp.exp(log_tau) * sample(name, dist.Normal())
        else:
            level = sample(name, dist.Normal(level if spelling == "walk" else mu, jnp.exp(log_tau)))
        sample(f"y{name}", dist.Normal(level, 0.5), obs=value)


SPELLINGS = ["stacked", "stacked standard", "centred", "standard", "walk"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_loop_is_integrated_out_exactly(spelling):
    posterior, steps = bj.model(looped)(Y[:5], spelling), np.arange(1, 6)
    field, fixed, hyperparameters, _ = posterior.target().model.compilation.structure
    assert field == {f"u{i}": 5 for i in range(5)} and (fixed, hyperparameters) == (
        ["mu"],
        ["log_tau"],
    )
    assert "Random effects: 'u0', 'u1'" in str(posterior.explain())
    shape = np.minimum.outer(steps, steps) if spelling == "walk" else np.eye(5)
    law = stats.multivariate_normal(np.full(5, 0.3), np.exp(0.8) * shape + 0.25 * np.eye(5))
    found = bj.marginalize(posterior).log_likelihood({"mu": 0.3, "log_tau": 0.4})
    assert found == pytest.approx(law.logpdf(Y[:5]))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_code_that_integrates_a_loop_hardly_grows_with_it(spelling):
    def operations(count):
        integrand = bj.marginalize(bj.model(looped)(Y[:count], spelling)).target().integrand
        return len(varying([integrand.value, integrand.position]))

    assert operations(200) - operations(20) < (200 - 20) / 2


def test_a_loop_may_carry_a_state_and_read_pieces_of_an_array():
    @bj.model
    def series(y):
        tau, level = sample("tau", dist.HalfNormal()), 0.0
        trend = sample("slope", dist.Normal()) * steps
        for i, value in enumerate(y):
            level += tau * sample(f"z{i}", dist.Normal())
            sample(f"y{i}", dist.Normal(trend[i] + level), obs=value)

    steps = np.arange(1.0, 6)
    law = stats.multivariate_normal(0.3 * steps, 4 * np.minimum.outer(steps, steps) + np.eye(5))
    found = bj.marginalize(series(Y[:5])).log_likelihood({"tau": 2.0, "slope": 0.3})
    assert found == pytest.approx(law.logpdf(Y[:5]))


def lone():
    a = sample("a", dist.Normal(0, sample("s", dist.HalfNormal())))
    b = sample("t", dist.HalfNormal()) * sample("z", dist.Normal())
    sample("y", dist.Normal(a + b * Y), obs=Y)


def conjugate():
    sigma = sample("sigma", dist.HalfNormal())
    a, b = (sample(name, dist.Normal(0, 10 * sigma)) for name in "ab")
    sample("y", dist.Normal(a + b * Y, sigma), obs=Y)


def wave():
    angles = sample("frequency", dist.HalfNormal()) * Y
    a, b = (sample(name, dist.Normal()) for name in "ab")
    sample("y", dist.Normal(a * jnp.sin(angles) + b * jnp.cos(angles)), obs=Y)


@pytest.mark.parametrize("model", [lone, conjugate, wave])
def test_other_scalars_are_no_random_effects(model):
    assert not bj.model(model)().target().effects


def test_a_factor_without_a_label_is_a_prior_unless_it_holds_observations():
    @bj.model
    def smooth(observed):
        u, tau = sample("u", flat(200)), sample("tau", dist.HalfNormal())
        bj.factor("steps", dist.Normal(0, tau).log_prob(Y - u if observed else jnp.diff(u)).sum())

    assert smooth(False).target().effects == ["u"] and not smooth(True).target().effects
