"""Exact properties of the integrator, the U-turn rule and the transition."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bayesjax.core.factors import Dense, LowRank
from bayesjax.linalg.random import uniform
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.kernel import Control, Edge, Point, leapfrog, transition

RNG = np.random.default_rng(0)
METRICS = [
    Dense(np.eye(3) + 0.3 * RNG.normal(size=(3, 3))),
    LowRank(
        np.array([0.5, 1, 2]), np.linalg.qr(RNG.normal(size=(3, 2)))[0].T, np.array([0.6, 1.5])
    ),
]
target = jax.value_and_grad(lambda x: jnp.sum(2 * x - jnp.exp(x)))  # logs of Gamma(2) variables


@pytest.fixture(autouse=True)
def strict():
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        yield


def step(metric, size, state):
    position, momentum = jnp.split(state, 2)
    edge = Edge(position, momentum, metric.apply_transposed(target(position)[1]))
    return jnp.concatenate(leapfrog(target, metric, size, edge)[0][:2])


@pytest.mark.parametrize("metric", METRICS)
def test_leapfrog_reverses_preserves_volume_and_is_second_order(metric):
    state, move = np.array([0.1, 0.5, -0.3, 1.0, -0.4, 0.7]), jax.jit(partial(step, metric))
    np.testing.assert_allclose(move(-0.3, move(0.3, state)), state, atol=1e-14)
    assert np.linalg.det(jax.jacfwd(move, 1)(0.3, state)) == pytest.approx(1, abs=1e-13)

    def energy(state):
        return 0.5 * state[3:] @ state[3:] - target(state[:3])[0]

    errors = [abs(energy(move(size, state)) - energy(state)) for size in (0.002, 0.001)]
    assert errors[0] / errors[1] == pytest.approx(8, rel=0.05)


def transitions(metric, step_size, seeds, momenta, positions):
    def one(seed, momentum, position):
        control = Control(1, np.int32(8), np.float64(step_size), 0.0, 0.8)
        return transition(
            seed, momentum, Point(position, *target(position)), target, metric, control
        )

    return jax.jit(lambda *rows: jax.lax.map(lambda row: one(*row), rows))(
        seeds, momenta, positions
    )


def reference_steps(metric, step_size, seed, momentum, position):
    """The length of a trajectory, by the recursive definition of the U-turn rule."""
    move = jax.jit(partial(step, metric))

    def turns(momenta):
        half = len(momenta) // 2
        spans = [momenta, momenta[: half + 1], momenta[half - 1 :]]
        return any(min(s.sum(0) @ s[0], s.sum(0) @ s[-1]) <= 0 for s in spans)

    def build(state, size, depth):
        if not depth:
            return [np.asarray(move(size, state))], True
        states, valid = build(state, size, depth - 1)
        if valid:
            more, valid = build(states[-1], size, depth - 1)
            states += more
        return states, valid and not turns(np.array(states)[:, 3:])

    path, sign = [np.concatenate([position, momentum])], 1
    for depth in range(8):
        if uniform(seed, 2 * depth) < 0.5:
            path, sign = path[::-1], -sign
        new, valid = build(path[-1], sign * step_size, depth)
        path += new
        if not valid or turns(np.array(path)[:, 3:]):
            break
    return len(path) - 1


def test_trajectories_stop_where_the_recursive_rule_does():
    rng = np.random.default_rng(1)
    rows = rng.integers(2**63, size=25, dtype=np.uint64), *rng.normal(size=(2, 25, 3))
    steps = transitions(METRICS[0], 0.12, *rows)[1].n_steps
    assert list(steps) == [reference_steps(METRICS[0], 0.12, *row) for row in zip(*rows)]
    assert len(set(steps.tolist())) > 3


@pytest.mark.parametrize(("metric", "step_size"), [*zip(METRICS, [0.9, 0.3])])
def test_a_transition_leaves_the_target_invariant(metric, step_size):
    rng, count = np.random.default_rng(2), 200_000
    positions = np.log(rng.gamma(2, size=(count, 3)))
    seeds = rng.integers(2**63, size=count, dtype=np.uint64)
    moved = np.asarray(
        transitions(metric, step_size, seeds, rng.normal(size=(count, 3)), positions)[0][0]
    )
    assert np.mean(moved != positions) > 0.7
    for column in moved.T:
        assert stats.kstest(np.exp(column), stats.gamma(2).cdf).pvalue > 1e-4


def test_the_random_stream_is_splitmix64():
    # The first output for the seed 0, whose top 53 bits make the uniform number.
    assert uniform(np.uint64(0), 1) == (0xE220A8397B1DCDAF >> 11) / 2**53


def test_the_metric_of_a_gaussian_is_exact_from_few_draws():
    rng = np.random.default_rng(3)
    root = np.eye(5) + 0.3 * rng.normal(size=(5, 5))
    draws = 3 + rng.uniform(size=(400, 5))  # Any points will do.
    gradients, metric = -np.linalg.solve(root @ root.T, draws.T).T, Dense(np.eye(5))
    for _ in range(10):
        metric = metrics.update(metric, draws[:40], gradients[:40])[0]
    np.testing.assert_allclose(metric.matrix @ metric.matrix.T, root @ root.T, atol=1e-4)
    assert metrics.mismatch(metric, draws, gradients) < 1e-8
