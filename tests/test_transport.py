"""The transport of a latent field: exact as a map, whatever its numbers, and quick to sample."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.linalg import block_diag, solve_triangular
from scipy.special import softmax

import bayesjax as bj
from bayesjax import dist
from bayesjax.approximate.exact_transport import ExactTransport
from bayesjax.core import policy
from bayesjax.inference import transport
from bayesjax.inference.nuts import resumed
from bayesjax.inference.transport import transporting
from bayesjax.mcmc.sampler import Sampler
from bayesjax.posterior.transported import TransportedTarget
from bayesjax.results.convergence import ess_mean
from tests.problems import assert_moments, flat

STEPS = 300
_rng = np.random.default_rng(0)
SERIES = np.cumsum(0.3 * _rng.normal(size=STEPS)) + 0.5 * _rng.normal(size=STEPS)


def walk(step):
    return bj.sample("walk", dist.GaussianRandomWalk(step, STEPS))


def running_sum(step):
    return jnp.cumsum(step * bj.sample("z", dist.Normal().expand([STEPS])))


def scanned(step):
    def advance(last, _):
        return (bj.sample("walk", dist.Normal(last, step)),) * 2

    return scan(advance, 0.0, None, length=STEPS)[1]


def factor(step):
    values = bj.sample("walk", flat(STEPS))
    bj.factor("steps", dist.Normal(0, step).log_prob(jnp.diff(values, prepend=0.0)).sum())
    return values


def local_level(spelling):
    step, noise = (bj.sample(name, dist.LogNormal(-1, 1)) for name in ("step", "noise"))
    bj.sample("y", dist.Normal(bj.deterministic("level", spelling(step)), noise), obs=SERIES)


@functools.cache
def exact_level():
    """The mean and sd of the step and of the last level, by quadrature over the two scales."""
    times = np.arange(1.0, STEPS + 1)
    sizes, vectors = np.linalg.eigh(np.minimum.outer(times, times))
    logs = np.array(np.meshgrid(*[np.linspace(-2.2, 0, 90)] * 2)).reshape(2, -1, 1)
    signal, scores = np.exp(2 * logs[0]) * sizes, SERIES @ vectors
    total = signal + np.exp(2 * logs[1])
    prior = np.sum((logs + 1) ** 2, axis=(0, 2))
    weights = softmax(-0.5 * (prior + np.sum(np.log(total) + scores**2 / total, axis=1)))
    means, variances = signal / total * scores @ vectors[-1], signal * (1 - signal / total)
    step, level = np.exp(logs[0, :, 0]), weights @ means
    spread = np.sqrt(weights @ (variances @ vectors[-1] ** 2 + (means - level) ** 2))
    return (weights @ step, np.sqrt(np.cov(step, aweights=weights))), (level, spread)


def finding(fit, code):
    return next((found for found in fit.findings if found.code == code), None)


@pytest.mark.parametrize("spelling", [walk, running_sum, scanned, factor])
def test_every_spelling_of_a_walk_gives_the_exact_posterior_in_few_gradients(spelling):
    fit = bj.nuts(bj.model(local_level)(spelling), seed=0)
    assert "as one field" in fit.diagnostics.start and fit.mode is None
    assert_moments(fit.draws["step"], *exact_level()[0])
    assert_moments(fit.draws["level"][..., -1], *exact_level()[1])
    assert fit.sample_stats["n_steps"].sum() < 15 * fit.diagnostics.min_ess


def test_the_neck_of_a_centred_funnel_is_reached():
    y, times = 0.5 * np.random.default_rng(0).normal(size=STEPS), np.arange(1.0, STEPS + 1)

    def still():
        bj.sample("y", dist.Normal(walk(bj.sample("step", dist.HalfNormal())), 0.5), obs=y)

    sizes, vectors = np.linalg.eigh(np.minimum.outer(times, times))
    steps = np.linspace(0, 0.1, 40_000)
    total = steps[:, None] ** 2 * sizes + 0.25
    weights = softmax(-0.5 * (steps**2 + np.sum(np.log(total) + (y @ vectors) ** 2 / total, 1)))
    posterior, levels = bj.model(still)(), np.array([0.002, 0.01, 0.05])
    fits = [bj.nuts(posterior, seed=seed) for seed in range(12)]
    quantiles = np.interp(levels, weights.cumsum(), steps)
    shares = np.array([(fit.draws["step"][..., None] < quantiles).mean((0, 1)) for fit in fits])
    assert all("as one field" in fit.diagnostics.start for fit in fits)
    assert np.all(np.abs(shares.mean(0) - levels) < 4.5 * shares.std(0, ddof=1) / 12**0.5)


QUARTERS = SERIES[:60] + np.resize([1.0, -2, 0.5, 0.5], 60)


def seasonal():
    """The season may well not drift at all, and is then pinned in all but three directions."""
    drift, noise = bj.sample("drift", dist.HalfNormal(0.2)), bj.sample("noise", dist.LogNormal())
    level, season = bj.sample("level", flat(60)), bj.sample("season", flat(60))
    years = jnp.convolve(season, jnp.ones(4), mode="valid")
    bj.factor("years", dist.Normal(0, drift).log_prob(years).sum())
    bj.factor("steps", dist.Normal(0, 0.3).log_prob(jnp.diff(level)).sum())
    bj.sample("y", dist.Normal(level + season, noise), obs=QUARTERS)


def test_a_funnel_that_interpolation_would_miss_is_factored_afresh():
    drifts, noises = (np.arange(300) + 0.5) / 750, np.geomspace(0.2, 1, 25)
    years, steps = np.tri(57, 60, 3) - np.tri(57, 60, -1), np.diff(np.eye(60), axis=0)

    def marginal(drift, noise):
        prior = block_diag(steps.T @ steps / 0.09, years.T @ years / drift**2)
        root = np.linalg.cholesky(prior + np.tile(np.eye(60), (2, 2)) / noise**2)
        pull = solve_triangular(root, np.tile(QUARTERS, 2) / noise**2, lower=True)
        squares = pull @ pull - QUARTERS @ QUARTERS / noise**2 - (drift / 0.2) ** 2
        volume = np.log(np.diag(root)).sum() + 57 * np.log(drift) + 60 * np.log(noise)
        return (squares - np.log(noise) ** 2) / 2 - volume

    weights = softmax(np.vectorize(marginal)(drifts[:, None], noises)).sum(axis=1)
    levels = np.array([0.01, 0.05, 0.95, 0.99])
    fit = bj.nuts(bj.model(seasonal)(), seed=0)
    below = fit.draws["drift"][..., None] < np.interp(levels, weights.cumsum(), drifts + 1 / 1500)
    errors = (below.mean(axis=(0, 1)) - levels) / np.sqrt(levels * (1 - levels) / ess_mean(below))
    assert np.abs(errors).max() < 4 and "point" in fit.sampler["coordinates"]
    assert fit.sample_stats["n_steps"].sum() < 25 * fit.diagnostics.min_ess
    longer = bj.nuts(pickle.loads(pickle.dumps(fit)), draws=10)
    assert longer.draws["season"].shape == (4, 1010, 60)


FLOOR, SLOPE = SERIES[:150].min() / 5 + 0.35, 1 + np.sin(np.arange(150.0)) / 20
LOW = SERIES[:150] / 5 + SLOPE


def floored():
    """The level trades off with a regressor that is all but constant, until it meets its floor."""
    level = bj.sample("level", dist.Uniform(FLOOR, 9).expand([150]))
    step, beta = bj.sample("step", dist.LogNormal(-3, 0.3)), bj.sample("beta", dist.Normal(1))
    bj.factor("steps", dist.Normal(0, step).log_prob(jnp.diff(level)).sum())
    bj.sample("y", dist.Normal(level + beta * SLOPE, 0.1), obs=LOW)


def test_a_gaussian_field_is_held_to_its_bounds_exactly():
    rng, steps = np.random.default_rng(0), np.geomspace(0.02, 0.15, 60)
    design, differences = np.column_stack([np.eye(150), SLOPE]), np.diff(np.eye(150, 151), axis=0)
    last, logs, kept = np.eye(151)[-1], [], []
    for step in steps:
        precision = design.T @ design / 0.01 + differences.T @ differences / step**2 + np.diag(last)
        root = np.linalg.cholesky(precision)
        pull = solve_triangular(root, design.T @ LOW / 0.01 + last, lower=True)
        draws = solve_triangular(root.T, (pull + rng.normal(size=(4000, 151))).T)
        volume = np.log(np.diag(root)).sum() + 149 * np.log(step)
        logs.append((pull @ pull - ((np.log(step) + 3) / 0.3) ** 2) / 2 - volume)
        kept.append([draws[-1], draws[:-1].min(axis=0)])
    betas, lowest = np.swapaxes(kept, 0, 1)
    weights = softmax(logs)[:, None] * (lowest > FLOOR) / 4000
    assert weights.sum() < 0.5
    fit = bj.nuts(bj.model(floored)(), seed=0)
    found = fit.draws["step"], fit.draws["beta"], fit.draws["level"].min(axis=-1)
    for draws, values in zip(found, [steps[:, None] + 0 * betas, betas, lowest]):
        mean = np.average(values, weights=weights)
        assert_moments(draws, mean, np.average((values - mean) ** 2, weights=weights) ** 0.5)
    assert fit.sample_stats["n_steps"].sum() < 25 * fit.diagnostics.min_ess
    target, _, samples = resumed(pickle.loads(pickle.dumps(fit)))
    position = samples.positions[0, -1]
    np.testing.assert_allclose(target.undeclared(target.declared(position)), position, atol=1e-8)


@pytest.mark.filterwarnings("ignore:.*worth only")
def test_ranks_of_the_truth_are_uniform_over_simulated_counts():
    def counts(y):
        step = bj.sample("step", dist.LogNormal(-3, 0.5))
        bj.sample("y", dist.Poisson(jnp.exp(bj.sample("mean", dist.Normal(1)) + walk(step))), obs=y)

    model, rng, ranks = bj.model(counts), np.random.default_rng(0), []
    for seed in range(40):
        step, mean = rng.lognormal(-3, 0.5), rng.normal(1)
        path = np.cumsum(step * rng.normal(size=STEPS))
        fit = bj.nuts(model(rng.poisson(np.exp(mean + path))), seed=seed, chains=2, draws=500)
        assert "as one field" in fit.diagnostics.start
        truth = {"step": step, "mean": mean, "walk": path[[0, -1]]}
        draws = {**fit.draws, "walk": fit.draws["walk"][..., [0, -1]]}
        ranks.append(np.hstack([np.mean(draws[n] < truth[n], axis=(0, 1)) for n in truth]))
    scores = stats.norm.ppf(np.clip(ranks, 5e-4, 1 - 5e-4))
    assert np.all(np.abs(scores.mean(axis=0)) < 4 / 40**0.5)
    assert np.all(np.abs(stats.chi2(40).cdf(np.sum(scores**2, axis=0)) - 0.5) < 0.4999)


def crossed(rows, columns, x, y):
    """Its factor has edges, a tail and a border."""
    mean = x @ bj.sample("beta", dist.Normal().expand([2]))
    scales = bj.sample("scales", dist.HalfNormal().expand([2]))
    mean += bj.sample("row", dist.Normal(0, scales[0]).expand([120]))[rows]
    mean += scales[1] * bj.sample("column", dist.Normal().expand([40]))[columns]
    bj.sample("y", dist.Poisson(jnp.exp(mean)), obs=y)


def crossed_data(rng):
    rows, columns, x = rng.integers(120, size=700), np.arange(700) % 40, rng.normal(size=(700, 2))
    mean = x @ [0.3, -0.2] + 0.6 * rng.normal(size=120)[rows] + rng.normal(size=40)[columns]
    return rows, columns, x, rng.poisson(np.exp(mean))


def grid(y):
    """A map, whose two halves each have a sum near zero."""
    values, scale = bj.sample("values", flat(12, 12)), bj.sample("scale", dist.HalfNormal())
    bj.factor("smooth", -0.5 * sum(jnp.sum(jnp.diff(values, axis=a) ** 2) for a in (0, 1)))
    for half in (0, 1):
        bj.factor(f"sum {half}", dist.Normal(0, 0.1).log_prob(values[half::2].sum()))
    bj.sample("y", dist.Poisson(jnp.exp(bj.sample("mean", dist.Normal()) + scale * values)), obs=y)


def grid_data(rng):
    return [rng.poisson(np.exp(2 + np.sin(np.add.outer(*[np.arange(12) / 4] * 2))))]


@functools.cache
def fitted(model):
    data = {crossed: crossed_data, grid: grid_data}[model](np.random.default_rng(1))
    own = bj.model(model)(*data).target()
    return own, transporting(own, np.inf).fit()


def test_sums_that_are_tied_leave_the_field_white():
    _, found = fitted(grid)
    assert len(found.target.transport.ties) == 2
    with jax.enable_x64():
        hessian = jax.jit(jax.hessian(found.target.density))(found.mode.position)
    inner = found.target.rescaled
    np.testing.assert_allclose(np.asarray(hessian)[inner][:, inner], -np.eye(145), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "exact"), [(crossed, False), (grid, False), (crossed, True), (grid, True)]
)
@pytest.mark.parametrize("distance", [1.0, 12.0])
def test_the_map_inverts_and_its_jacobian_is_the_numerical_one(model, exact, distance):
    own, (target, mode, effects, marginal, _) = fitted(model)
    assert model is grid or all(part.size for part in target.transport[:-2])
    if exact:
        target = TransportedTarget(own, marginal, ExactTransport(effects.inner, marginal.joint))
    scores = np.random.default_rng(2).normal(size=own.size) * np.where(target.rescaled, 1, distance)
    position, shifts = mode.position + mode.spread * scores, 1e-5 * np.eye(own.size)
    declared = target.declared(position)
    np.testing.assert_allclose(target.undeclared(declared), position, atol=1e-9)
    jacobian = (target.lift(position + shifts) - target.lift(position - shifts)) / 2e-5
    with jax.enable_x64():
        value, gradient = jax.jit(jax.value_and_grad(target.density))(position)
        expected = own.log_density(declared) + np.linalg.slogdet(jacobian)[1]
        ahead, behind = (jax.jit(jax.vmap(target.density))(position + s) for s in (shifts, -shifts))
        assert float(value) == pytest.approx(float(expected), abs=1e-5)
        np.testing.assert_allclose(gradient, (ahead - behind) / 2e-5, rtol=1e-4, atol=1e-4)


def test_a_transported_fit_resumes_pickles_and_goes_on(tmp_path, monkeypatch):
    posterior, options = bj.model(local_level)(walk), {"seed": 1, "draws": 600}
    unbroken, draw = bj.nuts(posterior, **options), Sampler._draw

    def fail(sampler):
        draw(sampler)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Sampler, "_draw", fail)
        bj.nuts(posterior, checkpoint=tmp_path / "run", **options)
    monkeypatch.setattr(transport, "Transporting", None)  # Nothing may be fitted again.
    again = bj.nuts(posterior, checkpoint=tmp_path / "run", **options)
    np.testing.assert_array_equal(again.draws["walk"], unbroken.draws["walk"])
    longer, same = (bj.nuts(f, draws=50) for f in (pickle.loads(pickle.dumps(again)), unbroken))
    np.testing.assert_array_equal(longer.draws["walk"], same.draws["walk"])
    assert finding(longer, "reparameterised").sites == ("walk",)


def test_chains_start_at_init():
    init = {"walk": SERIES, "step": 0.4}
    target = transporting(bj.model(local_level)(walk).target(), np.inf).fit().target
    position, fixed = target.placed(init, np.zeros(target.size))
    params = target.layout.constrain(target.declared(position))
    np.testing.assert_allclose(params["walk"], SERIES, atol=1e-10)
    assert params["step"] == pytest.approx(0.4) and fixed.all()


def test_a_transport_that_does_not_pay_is_dropped(monkeypatch):
    original = transport.fitted

    def spoilt(*arguments):
        found = original(*arguments)
        shifts = found.shifts + 100 * np.random.default_rng(0).normal(size=found.shifts.shape)
        return found._replace(shifts=np.vstack([found.shifts[:1], shifts[1:]]))

    monkeypatch.setattr(transport, "fitted", spoilt)
    monkeypatch.setattr(policy, "repays_compiling", lambda saving: False)  # No exact one mends it.
    fit = bj.nuts(bj.model(local_level)(walk), seed=0)
    assert finding(fit, "reparameterised") is None
    assert_moments(fit.draws["step"], *exact_level()[0])


def test_no_transport_is_tried_once_another_mode_has_been_warned_of(monkeypatch):
    def two_modes():
        bj.sample("square", dist.Normal(bj.sample("a", dist.Normal()) ** 2, 0.05), obs=1.0)
        scale = bj.sample("scale", dist.LogNormal())
        effects = bj.sample("effects", dist.StudentT(3, 0, scale).expand([20]))
        bj.sample("y", dist.Normal(effects), obs=SERIES[::15])

    monkeypatch.setattr(policy, "is_worth_trying", lambda *arguments, **options: True)
    monkeypatch.setattr(transport.Transporting, "fit", None)
    with pytest.warns(bj.InferenceWarning):
        fit = bj.nuts(bj.model(two_modes)(), seed=0, chains=1, warmup=400, draws=200)
    assert finding(fit, "missed_mode")


def test_effects_that_multiply_are_left_alone():
    def responses(y):
        ability = bj.sample("ability", dist.Normal().expand([200, 1]))
        slope = bj.sample("slope", dist.Normal(1, bj.sample("sd", dist.HalfNormal())).expand([20]))
        bj.sample("y", dist.Bernoulli(logits=ability * slope), obs=y)

    assert transporting(bj.model(responses)(np.ones((200, 20))).target(), np.inf) is None
