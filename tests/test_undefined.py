"""A density or derivative that is NaN or missing: the fit goes round it, or says where it is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro import plate, sample
from scipy import optimize, stats

import bayesjax as bj

N = dist.Normal
Y = np.random.default_rng(0).normal(size=300)


def spoilt(x, bad):
    """Zero, with a gradient that is NaN wherever `bad` holds."""
    return 0 * jnp.sqrt(jnp.where(bad, 0.0, 1.0) * (1 + x**2))


@bj.model
def far_mean(y):
    """The posterior is Normal, far from the default start, around which there is no gradient."""
    a = sample("a", N(0, 10).expand([4]))
    with plate("rows", len(y)):
        sample("y", N(a.sum() + spoilt(a, a > -1.5).sum()), obs=y)


FAR = Y - 20
FAR_MEAN = FAR.sum() / (4 * 300 + 0.01)


@pytest.mark.parametrize("method", ["auto", "lbfgs", "sgd"])
def test_every_solver_leaves_a_start_without_a_gradient(method):
    mode = bj.find_map(far_mean(FAR), method=method, seed=0)
    np.testing.assert_allclose(mode.params["a"].sum(), 4 * FAR_MEAN, atol=1e-3)
    assert not mode.warnings


@bj.model
def spectrum(y):
    """Underflow makes the gradient NaN above a length of 0.5."""
    length = sample("length", dist.LogNormal(0, 1))
    sample("y", N(jnp.sqrt(jnp.exp(-0.5 * (length * np.array([10, 80])) ** 2)), 0.01), obs=y)


@pytest.mark.parametrize("method", [bj.nuts, bj.laplace])
def test_draws_do_not_depend_on_a_gradient_at_the_default_start(method):
    y, grid = np.array([0.78, 0.0]), np.linspace(0.08, 0.12, 2001)
    fitted = np.exp(-0.25 * np.outer(grid, [10, 80]) ** 2)
    weights = stats.lognorm(1).pdf(grid) * stats.norm(fitted, 0.01).pdf(y).prod(axis=1)
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    fit = method(spectrum(y), seed=0)
    assert abs(fit.draws["length"].mean() - mean) < 4 * sd / 1000**0.5
    assert not fit.warnings


def test_a_hierarchy_keeps_its_rescaling_though_the_default_start_has_no_gradient():
    @bj.model
    def model():
        mean, tau = sample("mean", N(0, 10)), sample("tau", dist.HalfNormal(1))
        with plate("groups", 10):
            sample("y", N(sample("u", N(0, tau)) + mean + spoilt(mean, mean < 1)), obs=Y[:10] + 9)

    fit = bj.nuts(model(), seed=0)
    assert "rescale u" in fit.diagnostics.start
    assert not fit.warnings


def test_a_search_comes_back_from_a_step_that_overshoots_to_a_nan_gradient():
    @bj.model
    def model():
        x = sample("x", N(0, 100))
        sample("y", dist.Cauchy(x + spoilt(x, abs(x - 20) > 20.5) + spoilt(x, x > 30.1), 3), obs=30)

    best = optimize.brentq(lambda x: -x / 1e4 - 2 * (x - 30) / (9 + (x - 30) ** 2), 29, 30)
    assert bj.find_map(model(), seed=0).params["x"] == pytest.approx(best, abs=1e-5)


def test_a_nan_hessian_is_replaced_by_differences():
    @bj.model
    def model():
        a = sample("a", N())
        sample("y", N(a + jnp.abs(a - a) ** 1.5), obs=Y)

    posterior = model()
    assert np.isnan(posterior.hessian([0.1])).all()
    fit = bj.laplace(posterior, seed=0)
    assert fit.mode.params["a"] == pytest.approx(Y.sum() / 301, abs=1e-7)
    assert fit.standard_errors["a"] == pytest.approx(301**-0.5, rel=1e-5)


def distances():
    points = sample("points", N().expand([3, 2]))
    harmless = jnp.sqrt(jnp.where(points > 9, points - 9, 1.0)).sum()
    gaps = jnp.linalg.norm(points[:, None] - points, axis=-1)
    sample("other", N(harmless), obs=1.0)
    sample("gaps", N(gaps), obs=np.ones((3, 3)))


@pytest.mark.parametrize("method", [bj.find_map, bj.nuts])
def test_a_gradient_that_is_nan_everywhere_is_traced_to_its_line(method):
    with pytest.raises(bj.ModelError, match=r"'points\[.*site 'gaps', `sqrt` at .*linalg.norm"):
        method(bj.model(distances)(), seed=0)


def test_a_nan_gradient_within_the_posterior_is_named():
    @bj.model
    def model():
        a = sample("a", N())
        sample("y", N(a + spoilt(a, a > 1), 10), obs=0.0)

    with pytest.warns(bj.InferenceWarning, match="gradient is NaN right beside.*'y', `sqrt`"):
        bj.nuts(model(), seed=0)


def test_a_gaussian_that_reaches_a_nan_density_says_where():
    posterior = bj.model(lambda: sample("y", N(jnp.sqrt(sample("a", N(1, 1))), 10), obs=1.0))()
    with pytest.warns(bj.InferenceWarning, match=r"NaN at up to 1\d% .*'y', `sqrt` at line"):
        bj.laplace(posterior, seed=0)


def test_a_mode_below_a_place_without_a_gradient_says_so():
    @bj.model
    def model():
        a = sample("a", N(0, 3))
        parts = N(np.array([0.0, 3.0]) + spoilt(a, a < 2), 0.3)
        sample("y", dist.MixtureSameFamily(dist.Categorical(np.array([0.9, 0.1])), parts), obs=a)

    with pytest.warns(bj.InferenceWarning, match="higher than at this mode.*`sqrt`"):
        bj.find_map(model(), seed=0)


X = np.linspace(0, 1, 15)
CURVE = np.sin(2 * X) + 0.2 * Y[:15]


def kernel():
    return jnp.exp(-0.5 * ((X[:, None] - X) / sample("length", dist.LogNormal(-1, 1))) ** 2)


def latent_process():
    values = jnp.linalg.cholesky(kernel()) @ sample("z", N().expand([15]))
    sample("y", N(values, 0.2), obs=CURVE)


def noiseless_process():
    sample("y", dist.MultivariateNormal(0, kernel()), obs=np.sin(2 * X))


def centred_process():
    values = sample("values", dist.MultivariateNormal(0, kernel()))
    sample("y", N(values, 0.2), obs=np.ones(15))


def rank_one():
    sample(
        "y", dist.MultivariateNormal(0, sample("v", dist.LogNormal()) * np.ones((15, 15))), obs=X
    )


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (centred_process, bj.laplace),
        (noiseless_process, bj.find_map),
        (rank_one, bj.find_map),
    ],
)
def test_a_kernel_without_jitter_is_named(model, method):
    """The suite makes warnings errors."""
    with pytest.raises(
        (bj.Error, bj.InferenceWarning), match=r"site '\w+', `cholesky` at .*jitter"
    ):
        method(bj.model(model)(), seed=0)


def test_chains_stop_during_warm_up_at_a_kernel_without_jitter():
    with pytest.raises(bj.ModelError, match="NaN where the posterior lies"):
        bj.nuts(bj.model(latent_process)(), seed=1)


def test_an_indefinite_matrix_is_a_wall_that_chains_may_sample_beside():
    @bj.model
    def model():
        r = sample("r", dist.Uniform(0, 2))
        factor = jnp.linalg.cholesky(jnp.array([[1, r], [r, 1]]))
        sample("y", N(0 * factor[1, 1]), obs=0.0)

    with pytest.warns(bj.InferenceWarning, match="`cholesky` at .*LKJCholesky"):
        fit = bj.nuts(model(), seed=0)
    assert abs(fit.draws["r"].mean() - 0.5) < 4 * (12 * fit.diagnostics.min_ess) ** -0.5


def doubled_by_loop(a):
    return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + a), (0, 0.0))[1]


def doubled_outside(a):
    return jax.pure_callback(lambda a: 2 * a, jax.typeof(a), a, vmap_method="sequential")


@jax.custom_vjp
def doubled_in_reverse(a):
    return doubled_outside(a)


doubled_in_reverse.defvjp(lambda a: (doubled_outside(a), None), lambda _, g: (doubled_outside(g),))


@pytest.mark.parametrize(
    "double", [doubled_by_loop, jax.checkpoint(doubled_by_loop), doubled_in_reverse]
)
def test_one_mode_of_differentiation_is_enough(double):
    fit = bj.laplace(bj.model(lambda: sample("y", N(double(sample("a", N()))), obs=Y))(), seed=0)
    assert fit.mode.params["a"] == pytest.approx(2 * Y.sum() / 1201, abs=1e-7)
    assert fit.standard_errors["a"] == pytest.approx(1201**-0.5, rel=1e-5)


def both_kinds(a):
    return doubled_by_loop(a) + odeint(lambda y, t: -y, a, jnp.arange(2.0))[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (doubled_outside, "`pure_callback` at line .* has no derivative"),
        (lambda a: jax.scipy.linalg.schur(a * np.eye(2))[0].sum(), "`schur` at line"),
        (both_kinds, "the loop .* has no reverse mode, .*custom_vjp.* has no forward mode"),
    ],
)
def test_a_missing_derivative_is_named(function, message):
    posterior = bj.model(lambda: sample("y", N(function(sample("a", N()))), obs=Y))()
    with pytest.raises(bj.ModelError, match=f"site 'y', {message}"):
        bj.nuts(posterior)
