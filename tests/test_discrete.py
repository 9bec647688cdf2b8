"""Discrete latent sites, against brute-force enumeration and hand-marginalised twins."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special, stats

import bayesjax as bj
from bayesjax import dist, sample
from bayesjax.compiler.discrete.elimination import Elimination
from bayesjax.compiler.discrete.factors import Factors
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import owned, variable
from bayesjax.posterior.draws import at_draws, random_bits

Y = np.array([-1.3, 0.4, 2.2, 0.9, -0.2, 1.7, -0.8, 1.1, 0.1])
GROUP = np.array([2, 0, 1, 1, 2, 2])
SEEN = np.array([0, 0, 2, 0, 0, 0])
STEP = np.array([[0.7, 0.3], [0.2, 0.8]])


def normal(name, *shape):
    return sample(name, dist.Normal(0.0, 1.0).expand(shape))


def coins(name, *shape):
    return sample(name, dist.Bernoulli(0.4).expand(shape))


def mixture():
    weights, mu = sample("weights", dist.Dirichlet(np.ones(3))), normal("mu", 3)
    sigma = sample("sigma", dist.HalfNormal(1.0).expand([3]))
    with bj.plate("rows", 4):
        z = sample("z", dist.Categorical(weights))
        sample("y", dist.Normal(mu[z], sigma[z]), obs=Y[:4])


def two_per_row():
    table, mu = sample("table", dist.Dirichlet(np.ones(3)).expand([2])), normal("mu", 2, 3)
    a = sample("a", dist.Bernoulli(logits=normal("slope") * Y[:3]))
    b = sample("b", dist.Categorical(table[a]))
    sample("y", dist.Normal(mu[a, b]), obs=Y[:3])


def experts():
    logits = Y[:4, None] * normal("gate", 3)
    z = sample("z", dist.Categorical(logits=logits))
    means = Y[4:8, None] * normal("slopes", 3)
    sample("y", dist.StudentT(4.0, means[np.arange(4), z]), obs=Y[:4])


def multivariate():
    mu, scales = normal("mu", 2, 2), jnp.exp(normal("log_scale", 2))
    z = coins("z", 4)
    covariances = scales[:, None, None] * (np.eye(2) + 0.5)
    sample("y", dist.MultivariateNormal(mu[z], covariances[z]), obs=Y[:8].reshape(4, 2))


def occupancy():
    p, z = sample("p", dist.Beta(2.0, 2.0)), coins("z", 4)
    sample("seen", dist.Binomial(3, z[GROUP] * p), obs=SEEN)


def zero_inflated():
    rate = jnp.exp(normal("a") + normal("b") * Y[:6])
    sample("y", dist.Poisson(coins("z", 6) * rate), obs=SEEN)


def overdispersed():
    sample("y", dist.NegativeBinomial2(coins("z", 6) * jnp.exp(normal("a")), 2.0), obs=SEEN)


def change_points():
    first = sample("first", dist.DiscreteUniform(1, 6))
    second = sample("second", dist.DiscreteUniform(first + 1, 8))
    regime = (np.arange(9) >= first).astype(int) + (np.arange(9) >= second)
    sample("y", dist.Normal(normal("mu", 3)[regime]), obs=Y)


def spike_and_slab():
    beta, on = normal("beta", 5), coins("on", 5)
    sample("y", dist.Normal(np.sin(np.arange(45.0)).reshape(9, 5) @ (on * beta)), obs=Y)


def ragged_totals():
    k = sample("k", dist.Binomial(np.array([1, 3, 0, 2]), logits=normal("a")))
    j = sample("j", dist.Binomial(k[1], 0.3))
    sample("y", dist.Normal(k * normal("b") + j), obs=Y[:4])


def nested():
    top, middle, rows = coins("top"), coins("middle", 3), coins("rows", 6)
    mean = normal("a") * top + normal("b") * middle[GROUP] * rows
    sample("y", dist.Normal(mean), obs=Y[:6])


def markov(y=Y, start=None, reverse=False):
    table = sample("table", dist.Dirichlet(np.ones(2)).expand([2]))
    mu = normal("mu", 2)

    def step(before, y):
        z = sample("z", dist.Categorical(table[before]))
        sample("y", dist.Normal(mu[z]), obs=y)
        return z, None

    scan(step, np.zeros(y.shape[1:], int) if start is None else start, y, reverse=reverse)


def markov_backwards():
    markov(Y[:8], sample("start", dist.Categorical(np.array([0.3, 0.7]))), reverse=True)


def markov_in_a_plate():
    mu = normal("mu", 2)

    def step(before, y):
        with bj.plate("sequences", 2):
            z = sample("z", dist.Bernoulli(jnp.asarray(STEP)[before, 1]))
            sample("y", dist.Normal(mu[z]), obs=y)
        return z, None

    scan(step, np.zeros(2, int), np.sin(np.arange(16.0)).reshape(8, 2))


def second_order():
    a, mu = normal("a", 2), normal("mu", 2)

    def step(carry, y):
        older, old, level = carry
        z = sample("z", dist.Bernoulli(logits=a[0] * older + a[1] * old))
        noise = sample("noise", dist.HalfNormal(1.0))
        sample("y", dist.Normal(mu[z] + level), obs=y)
        return (old, z, 0.5 * level + noise), None

    scan(step, (0, 0, 0.0), Y)


def left_to_right():
    table = jnp.exp(normal("raw", 3, 3)) * np.triu(np.ones((3, 3)))
    table, mu, z = table / table.sum(axis=1, keepdims=True), normal("mu", 3), 0
    for t in range(8):
        z = sample(f"z{t}", dist.Categorical(table[z]))
        sample(f"y{t}", dist.Normal(mu[z]), obs=Y[t])


def uneven_chains():
    a, x, w = normal("a"), coins("x", 8), sample("w", dist.Categorical(np.ones(3) / 3).expand([3]))
    z = jnp.concatenate([x[:4], w[:1], x[4:], w[1:]])
    bj.factor("ties", a * z[1:] * z[:-1] * np.sin(np.arange(10.0)))


def chain_with_a_hub():
    a, hub, z = normal("a"), coins("hub"), coins("z", 9)
    sample("y", dist.Normal(a * z + (1 + hub) * jnp.roll(z, 1)), obs=Y)


def grid():
    a, z = normal("a"), coins("z", 3, 4)
    bj.factor("across", a * (z[:, 1:] == z[:, :-1]))
    bj.factor("down", a * jnp.diff(z, axis=0) * Y[:4])


def rearranged():
    a, z = normal("a"), coins("z", 6)
    counts = jnp.zeros(3).at[GROUP].add(z)
    left, right = jnp.split(jnp.pad(z, (1, 1)), 2)
    sample("x", dist.Normal(a * jnp.cumsum(left) + jnp.sort(right)), obs=Y[:4])
    sample("y", dist.Normal(a * counts + z[z[0] + 1]), obs=Y[:3])


def running_sum():
    a = normal("a")

    def step(total, y):
        total = a * total + coins("z")
        sample("y", dist.Normal(total), obs=y)
        return total, None

    scan(step, 0.0, Y[:5])


# Each model, with the number of values from 0 up that covers each of its discrete sites.
MODELS = {
    mixture: {"z": 3},
    two_per_row: {"a": 2, "b": 3},
    experts: {"z": 3},
    multivariate: {"z": 2},
    occupancy: {"z": 2},
    zero_inflated: {"z": 2},
    overdispersed: {"z": 2},
    change_points: {"first": 9, "second": 9},
    spike_and_slab: {"on": 2},
    ragged_totals: {"k": 4, "j": 4},
    nested: {"top": 2, "middle": 2, "rows": 2},
    markov: {"z": 2},
    markov_backwards: {"start": 2, "z": 2},
    markov_in_a_plate: {"z": 2},
    second_order: {"z": 2},
    left_to_right: {f"z{t}": 3 for t in range(8)},
    uneven_chains: {"x": 2, "w": 3},
    chain_with_a_hub: {"hub": 2, "z": 2},
    grid: {"z": 2},
    rearranged: {"z": 2},
    running_sum: {"z": 2},
}


def somewhere(posterior):
    return np.random.default_rng(0).normal(0, 0.7, len(posterior.coordinates))


def brute_force(model, posterior, position):
    """Every joint value of the discrete sites, and NumPyro's log density at each."""
    shapes = {site.name: site.value.shape for site in posterior.target().model.trace.discretes}
    counts = [MODELS[model][name] for name in shapes for _ in np.ndindex(shapes[name])]
    states = np.array(list(itertools.product(*map(range, counts))))
    pieces = np.split(
        states, np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()]), 1
    )
    values = {name: piece.reshape(-1, *shapes[name]) for name, piece in zip(shapes, pieces)}

    def joint(values):
        params = jax.tree.map(jnp.asarray, posterior.constrain(position))
        total, sites = log_density(model, (), {}, {**params, **values})
        inside = [jnp.all(sites[name]["fn"].support(values[name])) for name in values]
        return jnp.where(jnp.all(jnp.array(inside)), total, -jnp.inf)

    with jax.enable_x64(), numpyro.validation_enabled(False):
        return states, np.asarray(jax.jit(jax.vmap(joint))(values))


def recovered(posterior, position, count):
    """Joint draws of the discrete sites at one position, then their best value, as rows."""
    summed, bits = posterior.target().model.compilation.summed, variable((2,), np.uint32)
    drawn, best = summed.draw(bits), summed.draw(None)
    outputs = {f"{i}": node for i, node in enumerate([*drawn.values(), *best.values()])}
    given = posterior.target().model.variables_at(
        np.broadcast_to(position, (1, count, position.size))
    )
    given[bits] = random_bits(np.random.SeedSequence(0), (1, count))
    rows = np.hstack([a.reshape(count, -1) for a in at_draws(outputs, given, "").values()])
    return rows[:, : rows.shape[1] // 2], rows[0, rows.shape[1] // 2 :]


def uncompiled(posterior, position):
    """The log density, without the second that compiling it takes."""
    summed = posterior.target().model.compilation.summed
    parts = [*summed.parts, *(term.elements for term in summed.terms)]
    return sum(map(np.sum, evaluate(parts, posterior.target().layout.point(position))))


DRAWN = {two_per_row, ragged_totals, nested, markov_in_a_plate, uneven_chains, grid}


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_sums_and_draws_match_brute_force(model):
    posterior = bj.model(model)()
    position = somewhere(posterior)
    states, weights = brute_force(model, posterior, position)
    assert uncompiled(posterior, position) == pytest.approx(special.logsumexp(weights), rel=1e-10)
    if model not in DRAWN:
        return
    draws, best = recovered(posterior, position, 10_000)
    assert weights[(states == best).all(axis=1)] == pytest.approx(weights.max())
    cells = np.ravel_multi_index(tuple(draws.T), states[-1] + 1)
    counts, expected = np.bincount(cells, minlength=len(states)), 10_000 * special.softmax(weights)
    assert not counts[expected == 0].any()
    # Pearson's test of the joint law needs about 5 in a cell, so the rare ones are pooled.
    common = expected >= 5
    counts, expected = (np.append(a[common], a[~common].sum() + 1) for a in (counts, expected))
    assert stats.chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.parametrize("model", [occupancy, zero_inflated, overdispersed, left_to_right])
def test_derivatives_are_right_when_some_states_are_impossible(model):
    posterior = bj.model(model)()
    position = somewhere(posterior)
    direction = np.cos(np.arange(position.size))
    ahead, behind = position + 1e-5 * direction, position - 1e-5 * direction
    slope = (uncompiled(posterior, ahead) - uncompiled(posterior, behind)) / 2e-5
    assert posterior.gradient(position, jacobian=False) @ direction == pytest.approx(slope, 1e-6)
    change = (posterior.gradient(ahead) - posterior.gradient(behind)) / 2e-5
    product = posterior.hessian_vector_product(position, direction)
    np.testing.assert_allclose(product, change, rtol=1e-5, atol=1e-7)


def test_a_scan_may_hold_continuous_sites_too():
    posterior = bj.model(second_order)()
    position = somewhere(posterior)
    found = posterior.log_density(posterior.constrain(position))
    assert found == pytest.approx(uncompiled(posterior, position))


def test_probabilities_must_sum_to_one():
    with pytest.raises(bj.ModelError, match=r"'z'.*not to 1"):
        bj.model(lambda: sample("z", dist.Categorical(jnp.exp(normal("a", 2)))))()


def test_gradient_of_a_logit_at_exactly_zero():
    def model():
        z = sample("z", dist.Bernoulli(logits=normal("a")))
        sample("y", dist.Normal(z), obs=2.0)

    share = special.expit(stats.norm.logpdf(1.0) - stats.norm.logpdf(2.0))
    assert bj.model(model)().gradient(np.zeros(1)) == pytest.approx([share - 0.5])


def sample_data(rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(np.where(rng.random(rows) < 0.5, 1.0, -2.0))


@bj.model
def labelled(rows, y=None):
    mu = sample("mu", dist.Normal(1.0, 1.0))
    with bj.plate("rows", rows):
        z = sample("z", dist.Bernoulli(0.5))
        mean = bj.deterministic("mean", jnp.where(z, mu, -2.0))
        sample("y", dist.Normal(mean), obs=y)


@bj.model
def by_hand(y):
    parts = dist.Normal(jnp.stack([-2.0, sample("mu", dist.Normal(1.0, 1.0))]))
    sample("y", dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), parts), obs=y)


def by_component(y, mu):
    mu = np.asarray(mu)[..., None]
    return np.broadcast_arrays(stats.norm.logpdf(y, -2.0), stats.norm.logpdf(y, mu)) + np.log(0.5)


def test_mode_and_laplace_match_the_twin():
    y = sample_data(40)
    fit, twin = bj.laplace(labelled(40, y), seed=0), bj.laplace(by_hand(y), seed=0)
    np.testing.assert_allclose(fit.covariance, twin.covariance, rtol=1e-5)
    mode = bj.find_map(labelled(40, y), seed=0)
    assert mode.params["mu"] == pytest.approx(twin.mode.params["mu"], abs=1e-5)
    assert mode.log_density == pytest.approx(twin.mode.log_density)
    np.testing.assert_array_equal(mode.params["z"], by_component(y, mode.params["mu"]).argmax(0))


def test_nuts_recovers_the_labels_and_what_follows_from_them():
    y = sample_data(40)
    posterior = labelled(40, y)
    fit = bj.nuts(posterior, seed=0)
    mu, z = fit.draws["mu"], fit.draws["z"]
    points = np.linspace(-3, 5, 801)
    tables = by_component(y, points)
    weights = special.softmax(special.logsumexp(tables, 0).sum(1) + stats.norm.logpdf(points, 1))
    exact = weights @ special.softmax(tables, axis=0)[1]
    # Four standard errors of a proportion, from at least 1,000 effective draws.
    assert (np.abs(z.mean((0, 1)) - exact) < 4 * np.sqrt(exact * (1 - exact) / 1000) + 1e-3).all()
    np.testing.assert_array_equal(fit.draws["mean"], np.where(z, mu[..., None], -2.0))

    pointwise = np.asarray(fit.to_arviz().log_likelihood["y"])
    np.testing.assert_allclose(pointwise, special.logsumexp(by_component(y, mu), axis=0))
    np.testing.assert_array_equal(fit.predict()["mean"], fit.draws["mean"])
    assert (fit.predict(7)["mean"] == -2).mean() == pytest.approx(0.5, abs=0.02)


def test_new_data_of_the_same_shape_give_the_same_program():
    def model(group, y):
        sample("y", dist.Normal(normal("a") * coins("z", 3)[group]), obs=y)

    first, second = (bj.model(model)(g, y) for g, y in [(GROUP, Y[:6]), (GROUP[::-1] % 2, Y[3:])])
    assert first.target().density.function.program == second.target().density.function.program


def test_pointwise_likelihood_is_kept_only_for_independent_observations():
    def model():
        mu, z = normal("mu", 2), coins("z", 4)
        sample(
            "pairs", dist.Normal(mu[z][:, None], np.ones(2)).to_event(1), obs=Y[:8].reshape(4, 2)
        )
        sample("shared", dist.Normal(coins("w") * mu[0]), obs=Y)

    posterior = bj.model(model)()
    nodes, mu = posterior.target().model.compilation.pointwise(), somewhere(posterior)
    assert list(nodes) == ["pairs"]
    table = stats.norm.logpdf(Y[:8].reshape(4, 2, 1), mu).sum(axis=1) + np.log([0.6, 0.4])
    (found,) = evaluate([nodes["pairs"]], posterior.target().layout.point(mu))
    np.testing.assert_allclose(found, special.logsumexp(table, axis=1))


def test_a_mixture_prior_counts_as_prior():
    def model():
        beta = sample("beta", dist.Normal(0.0, jnp.where(coins("on"), 2.0, 0.1)))
        sample("y", dist.Normal(beta), obs=1.0)

    posterior = bj.model(model)()
    prior = np.log(stats.norm.pdf(0.3, 0, [0.1, 2.0]) @ [0.6, 0.4])
    assert posterior.log_prior({"beta": 0.3}) == pytest.approx(prior)
    assert posterior.log_likelihood({"beta": 0.3}) == pytest.approx(stats.norm.logpdf(0.7))


def test_masked_steps_leave_the_density_alone():
    def model(y):
        mu = normal("mu", 2)

        def step(before, row):
            with handlers.mask(mask=row[1]):
                z = sample("z", dist.Categorical(jnp.asarray(STEP)[before]))
                sample("y", dist.Normal(mu[z]), obs=row[0])
            return z, None

        scan(step, 0, (y, ~np.isnan(y)))

    padded, plain = bj.model(model)(np.append(Y, [np.nan] * 3)), bj.model(model)(Y)
    assert uncompiled(padded, Y[:2]) == pytest.approx(uncompiled(plain, Y[:2]))


def test_missing_data_that_only_some_states_read_are_refused():
    def model(x):
        z = sample("z", dist.Categorical(np.ones(3) / 3).expand([3]))
        sample("y", dist.Normal(jnp.where(z == 1, normal("a") * x, 0.0)), obs=Y[:3])

    with pytest.raises(bj.DataError, match="row 1"):
        bj.model(model)(np.array([1.0, np.nan, 2.0]))


def test_many_rows():
    y = sample_data(100_000)
    exact = special.logsumexp(by_component(y, 0.5), axis=0).sum() + stats.norm.logpdf(0.5)
    assert labelled(len(y), y).log_density({"mu": 0.5}) == pytest.approx(exact, rel=1e-12)


def test_rows_stay_apart_in_a_compound_distribution():
    def model(y):
        mean = coins("z", len(y)) * jnp.exp(normal("a"))
        sample("y", dist.NegativeBinomial2(mean, 2.0), obs=y)

    assert "at most 2 joint states" in bj.model(model)(np.tile(SEEN, 20)).explain()


def test_long_chain_matches_the_forward_algorithm():
    y, mu = sample_data(2000), np.array([-2.0, 1.0])
    weights = np.array([0.0, -np.inf])
    for row in stats.norm.logpdf(y[:, None], mu):
        weights = np.logaddexp.reduce(weights[:, None] + np.log(STEP)) + row
    posterior = bj.model(markov)(y)
    assert "forward algorithm" in posterior.explain()
    exact = special.logsumexp(weights) + stats.norm.logpdf(mu).sum()
    assert posterior.log_density({"table": STEP, "mu": mu}) == pytest.approx(exact, rel=1e-12)


def under_scale():
    with handlers.scale(scale=2.0):
        return coins("z")


def lattice():
    z = coins("z", 60, 60)
    return (z[1:, 1:] + z[1:, :-1] + z[:-1, 1:]).ravel()


REFUSED = {
    "unbounded": (lambda: sample("z", dist.Poisson(2.0)), "unbounded"),
    "multinomial": (lambda: sample("z", dist.Multinomial(3, np.ones(2) / 2)), "tied together"),
    "wide": (lambda: sample("z", dist.DiscreteUniform(0, 10**9)), "65,536"),
    "coupled": (lambda: coins("z", 100_000).mean(), "100,000 elements.*65,536"),
    "long": (lambda: np.ones((100_000, 12)) @ coins("z", 12), "4,096 joint states for each"),
    "lattice": (lattice, "tied together"),
    "short": (lambda: normal("mu", 2)[sample("z", dist.Binomial(2, 0.5))], "index 2 on an axis"),
    "point mass": (lambda: sample("b", dist.Normal(0.0, 2.0 * coins("z"))), "`scale` of 0"),
    "support": (lambda: sample("b", dist.Uniform(0.0, 1.0 + coins("z"))), "support of site 'b'"),
    "scaled": (under_scale, "handlers.scale"),
    "moving": (
        lambda: sample("z", dist.DiscreteUniform(0, (normal("b") ** 2).astype(int))),
        "depends on a continuous site",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_site_and_come_quickly(case):
    unknown, cause = REFUSED[case]

    def model():
        bj.factor("f", normal("a") * unknown())

    start = time.process_time()
    with pytest.raises(bj.ModelError, match=cause) as caught:
        bj.find_map(bj.model(model)())
    assert "'z'" in str(caught.value)
    assert time.process_time() - start < 10


@pytest.mark.parametrize("seed", range(4))
def test_elimination_of_random_networks(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 14)
    order = rng.permutation(14)
    links = [order[i : i + 2] for i in range(13) if rng.random() < 0.9]
    scopes = [*links, *order[:, None], *(rng.choice(14, 3, False) for _ in range(seed % 4))]
    tables = [rng.normal(size=(*sizes[scope], 1)) for scope in scopes]
    states = np.indices(sizes, sparse=True)
    joint = sum(table[(*(states[i] for i in scope), 0)] for scope, table in zip(scopes, tables))
    factors = [Factors(owned(t), np.arange(1), scope[None]) for scope, t in zip(scopes, tables)]
    totals = evaluate([node for node, _ in Elimination(factors, sizes).totals])
    assert sum(map(np.sum, totals)) == pytest.approx(special.logsumexp(joint))
    (best,) = evaluate([Elimination(factors, sizes, maximise=True).states(None)])
    assert joint[tuple(best[:-1])] == pytest.approx(joint.max())
