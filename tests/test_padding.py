"""The padding of a ragged batch never shows: each data set has the density that it has alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj
from bayesjax import dist
from bayesjax.frontend.layout import nudged

# The shortest, the middle and the longest have the same remainders by 2 and by 4.
LENGTHS = [8, 9, 12, 15, 16]
SERIES = [np.random.default_rng(n).normal(1, 1, n) for n in LENGTHS]


def regression(feature):
    def function(y):
        b = bj.sample("b", dist.Normal())
        with bj.plate("row", len(y)):
            bj.sample("y", dist.Normal(b * feature(y)), obs=y)

    return bj.model(function)


def log_densities(batch, position):
    """Of each data set, as the batch's solvers see it."""
    found = {index: batch[index].log_density({"b": position[0]}) for index in batch.unstacked}
    for group in batch.groups:
        for row, index in enumerate(group.indices):
            found[index] = group.template.member([a[row] for a in group.rows]).density(position)
    return np.array([found[index] for index in range(len(batch))])


FEATURES = {
    "remainder": lambda y: len(y) % 4,
    "branch": lambda y: 2.0 if y.shape[0] == 9 else 1.0,
    "parity": lambda y: (-1.0) ** np.arange(y.size)[::-1],
    "counted": lambda y: jnp.ones_like(y).sum() % 2,
    "mean": lambda y: y.mean(),
    "reversed": lambda y: y[::-1],
    "last": lambda y: y[-1],
    "rolled": lambda y: jnp.roll(y, 1),
    "median": jnp.median,
    "rest": lambda y: jnp.cumsum(y[::-1])[::-1],
}


@pytest.mark.parametrize("name", FEATURES)
def test_each_data_set_has_its_own_density(name):
    feature, b = FEATURES[name], nudged(np.zeros(1))
    batch = regression(feature).batch(SERIES)
    with jax.enable_x64():
        squares = [np.sum((y - b * feature(y)) ** 2) + b[0] ** 2 for y in SERIES]
        expected = -(np.array(squares) + np.add(LENGTHS, 1) * np.log(2 * np.pi)) / 2
        np.testing.assert_allclose(log_densities(batch, b), expected, 1e-12)


def test_a_length_that_matters_only_beyond_a_threshold():
    @bj.model
    def saturating(y):
        b = bj.sample("b", dist.Normal())
        bj.sample("y", dist.Normal(jnp.maximum(b - 0.5, 0) * (len(y) % 4)), obs=y)

    batch = saturating.batch(SERIES)
    expected = [batch[index].log_density({"b": 1.0}) for index in range(len(batch))]
    with jax.enable_x64():
        np.testing.assert_allclose(log_densities(batch, np.ones(1)), expected, 1e-12)


def test_a_plate_of_the_rows_still_makes_one_group():
    (group,) = regression(lambda y: 1.0).batch(SERIES).groups
    assert len(group.indices) == len(SERIES)


def test_a_data_set_s_own_list_stays_a_list():
    @bj.model
    def level(extra):
        bj.sample("y", dist.Normal(bj.sample("b", dist.Normal())), obs=jnp.array([6.0] + extra))  # noqa: RUF005

    modes = bj.find_map(level.batch([[1.0, 1.0], [2.0, 4.0]]), seed=0)
    np.testing.assert_allclose(modes.params["b"], [2, 3])


def test_the_mean_of_an_angle_is_taken_around_its_circle():
    @bj.model
    def bearing(y):
        bj.sample("y", dist.VonMises(bj.sample("angle", dist.VonMises(0.0, 1e-9)), 5.0), obs=y)

    fits = bj.laplace(bearing.batch(np.array([[3.0, -3.0] * 5, [1.0, 1.2] * 5])), seed=0)
    error = np.angle(np.exp(1j * (fits.summary()["angle"].to_numpy() - [np.pi, 1.1])))
    assert np.abs(error).max() < 5 * 50**-0.5 / fits.draws["angle"][0].size ** 0.5
