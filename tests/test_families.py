"""The table's formulas reach a model however it uses a distribution, and reach nothing else."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from jax.nn import sigmoid
from jax.scipy.special import betainc, erf, erfc, gammainc, ndtr
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, ExpTransform
from scipy import special, stats
from scipy.stats import gamma

import bayesjax as bj
from bayesjax import dist

FAR, FLAGS = np.array([0.5, 90.0, 2.0]), np.array([0, 1, 1])
WINDOW = np.array([40.01, 40.1, 40.5])


def assert_likelihood(observe, truth, at=1.3):
    """The density of a model with one positive parameter, and its slope, match `truth`."""

    @bj.model
    def model():
        observe(bj.sample("s", dist.ImproperUniform(constraints.positive, (), ())))

    posterior = model()
    ahead, behind = (np.sum(truth(at * np.exp(step))) for step in (1e-5, -1e-5))
    assert posterior.log_density({"s": at}) == pytest.approx(np.sum(truth(at)), rel=1e-9)
    slope = posterior.gradient(np.log([at]), jacobian=False)
    assert slope == pytest.approx((ahead - behind) / 2e-5, rel=1e-6, abs=1e-7)


def survival(law, times=FAR, flags=FLAGS):
    return np.where(flags, law.logsf(times), law.logpdf(times))


def censored(s, flags=FLAGS):
    return dist.RightCensoredDistribution(dist.Gamma(s, 1.0), flags)


def window(s):
    return dist.TruncatedNormal(s, 1.0, low=40.0, high=41.0)


def in_window(s):
    return stats.truncnorm.logpdf(WINDOW, 40 - s, 41 - s, s)


def stepwise(make, rows, *others):
    def step(_, row):
        return _, bj.sample("y", make(*row[1:]), obs=row[0])

    scan(step, 0.0, (rows, *others))


def in_plate(fn, values):
    with bj.plate("rows", 3), numpyro.handlers.mask(mask=np.array([True, True, False])):
        bj.sample("y", fn, obs=np.r_[values[:2], np.nan])


def mixture(s):
    parts = [window(s), dist.TruncatedNormal(s, 1.0, low=30.0, high=40.2)]
    weights = dist.Categorical(np.array([0.5, 0.5]))
    return dist.MixtureGeneral(weights, parts, support=constraints.positive)


class Homemade(dist.Distribution):
    """Lomax's distribution, as a user would write it."""

    arg_constraints = {"shape_": constraints.positive}  # noqa: RUF012
    support = constraints.positive

    def __init__(self, shape):
        self.shape_ = shape
        super().__init__(jnp.shape(shape))

    def log_prob(self, value):
        return jnp.log(self.shape_) - (self.shape_ + 1) * jnp.log1p(value)

    def cdf(self, value):
        return 1 - (1 + value) ** -self.shape_


OUTSIDE = dist.TruncatedDistribution(dist.Laplace(0.0, 1.0), low=np.float64(800))
COUNTS, GRADES, SCORES = np.array([0, 3, 9]), np.array([2, 0, 1]), np.array([-60.0, 50, 0.5])
CUTS, LIVES = np.array([-1, 1]), np.array([0.5, 90.0, 0.2])
ONE_HOT, LOWS = np.eye(3)[GRADES], np.array([40, -np.inf, 0])
CORRELATION = (1 + np.eye(3)) / 2
OPEN, ENDS = np.array([[0.0, 1.0], [90.0, np.inf], [2.0, 2.0]]), np.array([0.0, 0.5, 3.0])


def ordinal(s):
    cuts = np.r_[-np.inf, CUTS, np.inf]
    low, high = cuts[GRADES] - s * SCORES, cuts[GRADES + 1] - s * SCORES
    return special.log_expit(high) + special.log_expit(-low) + np.log(-np.expm1(low - high))


def cumulative(link, s):
    below = link(CUTS - s * SCORES[:, None])
    return jnp.diff(jnp.pad(below, [(0, 0), (1, 1)], constant_values=(0, 1)))


def from_the_top(s):
    above = ndtr(s * SCORES[:, None] - CUTS)
    return jnp.stack([1 - above[:, 0], above[:, 0] - above[:, 1], above[:, 1]], axis=-1)


def filled_in(s):
    below = 0.5 * (1 + erf((CUTS - s * SCORES[:, None]) / np.sqrt(2)))
    probs = jnp.zeros((3, 3)).at[:, 0].set(below[:, 0]).at[:, 1].set(below[:, 1] - below[:, 0])
    return probs.at[:, 2].set(1 - below[:, 1])


def probit(s):
    middle = np.log(special.ndtr(1 - s / 2) - special.ndtr(-1 - s / 2))
    return [*special.log_ndtr([-60 * s - 1, -1 - 50 * s]), middle]


def trials(link):
    """Rows that repeat, so that they are merged, and that contradict a far predictor."""
    rows, counts = np.repeat(SCORES, 400), np.repeat(COUNTS[::-1], 400)
    return lambda s: bj.sample("y", dist.Binomial(9, link(s * rows)), obs=counts)


def in_trials(log_link, log_rest=None):
    log_rest, counts = log_rest or (lambda x: log_link(-x)), COUNTS[::-1]
    return lambda s: (
        400
        * (
            np.log(special.comb(9, counts))
            + counts * log_link(s * SCORES)
            + (9 - counts) * log_rest(s * SCORES)
        )
    )


def intervals(s):
    law = stats.weibull_min(s)
    return [law.logcdf(1), law.logsf(90), law.logpdf(2)]


USES = {
    "masked in a plate": (lambda s: in_plate(window(s), WINDOW), lambda s: in_window(s)[:2]),
    "masked, with open bounds": (
        lambda s: in_plate(dist.TruncatedNormal(s, low=LOWS, high=np.full(3, np.inf)), WINDOW),
        lambda s: stats.truncnorm.logpdf(WINDOW, LOWS - s, np.inf, s)[:2],
    ),
    "as one event": (
        lambda s: bj.sample("y", window(s).expand([3]).to_event(), obs=WINDOW), in_window,
    ),
    "in a factor": (
        lambda s: bj.factor("y", censored(s).log_prob(FAR)), lambda s: survival(stats.gamma(s)),
    ),
    "in a mixture": (
        lambda s: bj.sample("y", mixture(s), obs=WINDOW),
        lambda s: np.logaddexp(in_window(s), stats.truncnorm.logpdf(WINDOW, 30 - s, 40.2 - s, s))
        - np.log(2),
    ),
    "transformed": (
        lambda s: bj.sample(
            "y", dist.TransformedDistribution(window(s), ExpTransform()), obs=np.exp(WINDOW)
        ),
        lambda s: in_window(s) - WINDOW,
    ),
    "built outside the model": (
        lambda s: bj.sample("y", OUTSIDE, obs=800 + s), lambda s: -s,
    ),
    "censored in a scan": (
        lambda s: stepwise(lambda flag: censored(s, flag), FAR, FLAGS),
        lambda s: survival(stats.gamma(s)),
    ),
    "intervals in a scan": (
        lambda s: stepwise(
            lambda flag: dist.IntervalCensoredDistribution(dist.Weibull(1.0, s), False, flag),
            OPEN, np.array([0, 1, 0]),
        ),
        intervals,
    ),
    "truncated in a scan": (lambda s: stepwise(lambda: window(s), WINDOW), in_window),
    "ordinal in a scan": (
        lambda s: stepwise(lambda x: dist.OrderedLogistic(s * x, CUTS), GRADES, SCORES),
        ordinal,
    ),
    "zero-inflated in a scan, with no exposure": (
        lambda s: stepwise(
            lambda x: dist.ZeroInflatedNegativeBinomial2(s * x, 1e20 * s, gate_logits=0.0),
            COUNTS, ENDS,
        ),
        lambda s: np.log((stats.poisson.pmf(COUNTS, s * ENDS) + (COUNTS == 0)) / 2),
    ),
    "a logit of zero in a scan": (
        lambda s: stepwise(lambda: dist.Bernoulli(logits=jnp.log(s) - np.log(1.3)), FLAGS),
        lambda s: stats.bernoulli.logpmf(FLAGS, s / (s + 1.3)),
    ),
    "censored at time zero": (
        lambda s: bj.sample(
            "y", dist.RightCensoredDistribution(dist.Weibull(1.0, s), ENDS < 1), obs=ENDS
        ),
        lambda s: survival(stats.weibull_min(s), ENDS, ENDS < 1),
    ),
    "censored before a shifted start": (
        lambda s: bj.sample(
            "y",
            dist.RightCensoredDistribution(
                dist.TransformedDistribution(dist.LogNormal(), AffineTransform(s, 1.0)), ENDS < 1
            ),
            obs=ENDS,
        ),
        lambda s: survival(stats.lognorm(1, s), ENDS, ENDS < 1),
    ),
    "censored below a moving bound": (
        lambda s: bj.sample(
            "y", dist.RightCensoredDistribution(dist.Pareto(s, 2.0), ENDS < 1), obs=ENDS
        ),
        lambda s: survival(stats.pareto(2, scale=s), ENDS, ENDS < 1),
    ),
    "censored counts": (
        lambda s: bj.sample(
            "y", dist.RightCensoredDistribution(dist.Poisson(s), FLAGS), obs=9 * COUNTS
        ),
        lambda s: np.where(
            FLAGS, stats.poisson.logsf(9 * COUNTS, s), stats.poisson.logpmf(9 * COUNTS, s)
        ),
    ),
    "truncated, with known degrees of freedom": (
        lambda s: bj.sample(
            "y", dist.TruncatedDistribution(dist.StudentT(4.0, s), low=SCORES), obs=SCORES + 1
        ),
        lambda s: stats.t.logpdf(SCORES + 1, 4, s) - stats.t.logsf(SCORES, 4, s),
    ),
    "a user's own class": (
        lambda s: bj.sample(
            "y", dist.RightCensoredDistribution(Homemade(20 * s), FLAGS), obs=LIVES
        ),
        lambda s: survival(stats.lomax(20 * s), LIVES),
    ),
    "a window far narrower than the scale": (
        lambda s: bj.sample("y", dist.TruncatedNormal(0, 1e20 * s, low=0, high=s), obs=0.5),
        lambda s: -np.log(s),
    ),
    "probit": (
        lambda s: bj.sample("y", dist.Binomial(9, ndtr(-s * SCORES)), obs=COUNTS),
        lambda s: np.log(special.comb(9, COUNTS)) + COUNTS * special.log_ndtr(-s * SCORES)
        + (9 - COUNTS) * special.log_ndtr(s * SCORES),
    ),
    "censored by hand, as a Bernoulli site": (
        lambda s: bj.sample("y", dist.Bernoulli(1 - dist.LogNormal(s, 0.1).cdf(ENDS * 30)), obs=1),
        lambda s: stats.lognorm.logsf(ENDS * 30, 0.1, scale=np.exp(s)),
    ),
    "current status, one row at time zero": (
        lambda s: bj.sample("y", dist.Bernoulli(dist.Gamma(s).cdf(ENDS * 30)), obs=FAR > 50),
        lambda s: np.where(FAR > 50, *(f(ENDS * 30, s) for f in (gamma.logcdf, gamma.logsf))),
    ),
    "censored by hand, in a factor": (
        lambda s: bj.factor("y", jnp.log1p(-dist.Weibull(1.0, s).cdf(FAR))),
        lambda s: -(FAR**s),
    ),
    "a transformed tail by hand": (
        lambda s: bj.factor("y", jnp.log(1 - dist.Pareto(0.1, 20 * s).cdf(FAR))),
        lambda s: 20 * s * np.log(0.1 / FAR),
    ),
    "truncated by hand": (
        lambda s: bj.factor(
            "y", dist.Normal(s).log_prob(WINDOW) - jnp.log(ndtr(41 - s) - ndtr(40 - s))
        ),
        in_window,
    ),
    "ordinal by hand": (
        lambda s: bj.sample("y", dist.Categorical(cumulative(sigmoid, s)), obs=GRADES), ordinal,
    ),
    "ordinal counts by hand": (
        lambda s: bj.sample("y", dist.Multinomial(1, cumulative(sigmoid, s)), obs=ONE_HOT),
        ordinal,
    ),
    "ordered probit, from the top": (
        lambda s: in_plate(dist.Categorical(from_the_top(s)), GRADES),
        lambda s: special.log_ndtr([-60 * s - 1, -1 - 50 * s]),
    ),
    "ordered probit by erf, filled in": (
        lambda s: bj.sample("y", dist.Categorical(filled_in(s)), obs=GRADES), probit,
    ),
    "ordered probit, as logits": (
        lambda s: bj.sample("y", dist.Categorical(logits=jnp.log(filled_in(s))), obs=GRADES),
        probit,
    ),
    "a sigmoid as a reciprocal": (
        trials(lambda x: 1 / (1 + jnp.exp(-x))), in_trials(special.log_expit),
    ),
    "a sigmoid as odds": (
        trials(lambda x: jnp.exp(2 * x - x) / (jnp.exp(2 * x - x) + 1)),
        in_trials(special.log_expit),
    ),
    "a ratio that is no sigmoid": (
        lambda s: bj.sample("y", dist.Bernoulli(jnp.exp(2 * s) / (1 + jnp.exp(3 * s))), obs=1),
        lambda s: 2 * s - np.logaddexp(0, 3 * s),
    ),
    "a sigmoid by tanh": (
        trials(lambda x: 0.5 + jnp.tanh(x / 2) / 2), in_trials(special.log_expit),
    ),
    "probit by erfc": (trials(lambda x: erfc(-x / np.sqrt(2)) / 2), in_trials(special.log_ndtr)),
    "complementary log-log": (
        trials(lambda x: 1 - jnp.exp(-jnp.exp(x / 10))),
        in_trials(lambda x: np.log(-np.expm1(-np.exp(x / 10))), lambda x: -np.exp(x / 10)),
    ),
    "an event by a given time": (
        lambda s: bj.sample("y", dist.Bernoulli(-jnp.expm1(-s * 30 * ENDS)), obs=FAR > 50),
        lambda s: np.log(-np.expm1(-15 * s)) - 90 * s,
    ),
    "exponentials that are no chances": (
        lambda s: bj.factor("y", jnp.log(jnp.exp(2 * s) - jnp.exp(-s))),
        lambda s: np.log(np.exp(2 * s) - np.exp(-s)),
    ),
    "a window by erf": (
        lambda s: bj.factor("y", jnp.log((erf(21 - s) - erf(20 - s)) / 2)),
        lambda s: np.log((special.erfc(20 - s) - special.erfc(21 - s)) / 2),
    ),
    "censored by gammainc": (
        lambda s: bj.factor("y", jnp.log1p(-gammainc(s, 30 * ENDS))),
        lambda s: gamma.logsf(30 * ENDS, s),
    ),
    "at least so many events, which may be none": (
        lambda s: bj.factor("y", jnp.log(gammainc(1.0 * COUNTS, s)[:2])),
        lambda s: stats.poisson.logsf(COUNTS[:2] - 1, s),
    ),
    "survival after a late entry": (
        lambda s: bj.factor(
            "y", jnp.log((1 - dist.Weibull(s, 2.0).cdf(20)) / (1 - dist.Weibull(s, 2.0).cdf(15)))
        ),
        lambda s: -175 / s**2,
    ),
    "a gate of zero": (
        lambda s: bj.sample("y", dist.ZeroInflatedPoisson(ENDS / 4, 1e3 * s), obs=0 * COUNTS),
        lambda s: np.log(ENDS[1:] / 4).sum() - 1e3 * s,
    ),
    "JAX's betainc": (
        lambda s: bj.factor("y", betainc(s, 2 * s, ENDS / 3)),
        lambda s: special.betainc(s, 2 * s, ENDS / 3),
    ),
    "a copula": (
        lambda s: bj.sample("y", dist.GaussianCopula(dist.Normal(s), CORRELATION), obs=SCORES),
        lambda s: stats.multivariate_normal.logpdf(SCORES - s, cov=CORRELATION),
    ),
    "infinite degrees of freedom": (
        lambda s: bj.sample("y", dist.StudentT(np.inf, s), obs=SCORES),
        lambda s: stats.norm.logpdf(SCORES, s),
    ),
    "an infinite concentration": (
        lambda s: bj.sample("y", dist.NegativeBinomial2(s, np.inf), obs=COUNTS),
        lambda s: stats.poisson.logpmf(COUNTS, s),
    ),
    "a model's own cdf, at the centre": (
        lambda s: bj.factor("y", dist.StudentT(s, s).cdf(1.3) + dist.Laplace(s).cdf(1.3)),
        lambda s: stats.t.cdf(1.3, s, s) + (2.3 - s) / 2,  # Laplace's, to first order
    ),
}  # fmt: skip


@pytest.mark.parametrize("use", USES)
def test_far_rows_count_however_the_distribution_is_used(use):
    assert_likelihood(*USES[use])


def test_other_threads_and_later_code_see_numpyro_as_it_is():
    def snapshot():
        classes = [cls for cls in vars(dist).values() if isinstance(cls, type)]
        with pytest.raises(ValueError, match="invalid rate"):
            dist.Gamma(1.0, -1.0, validate_args=True)
        return [dict(vars(cls)) for cls in classes], type(dist.Gamma(1.0)), dist.discrete.binomial

    @bj.model
    def model():
        with ThreadPoolExecutor(1) as pool:
            during.append(pool.submit(snapshot).result())
        bj.sample("y", censored(bj.sample("s", dist.Gamma(2.0))), obs=FAR)

    during, before = [], snapshot()
    model()
    assert during[0] == before == snapshot()


@pytest.mark.parametrize(
    ("fn", "value", "error", "message"),
    [
        (lambda: dist.RightCensoredDistribution(dist.Geometric(0.5), 1), 2, bj.ModelError, "cdf"),
        (lambda: censored(2.0), -FAR, bj.DataError, "outside the support"),
        (
            lambda: dist.IntervalCensoredDistribution(dist.Normal(), 0, 0),
            np.array([[0.0, 1.0], [3.0, 2.0]]), bj.DataError, "`width`: -1. in row 1",
        ),
        (
            lambda: dist.MixtureGeneral(
                dist.Categorical(np.array([0.5, 0.5])), [dist.Delta(0.0), dist.Normal()],
                support=constraints.real,
            ),
            None, bj.ModelError, "Delta gives one of its values a chance",
        ),
    ],
)  # fmt: skip
def test_what_has_no_density_is_refused_by_name(fn, value, error, message):
    @bj.model
    def model():
        bj.sample("s", dist.Normal())
        bj.sample("y", fn(), obs=value)

    with pytest.raises(error, match=f"'y'.*{message}"):
        model()


def beyond(law, low, high=np.inf):
    """The distribution function of a SciPy law within a window of its upper tail."""
    return lambda x: (
        np.expm1(law.logsf(x) - law.logsf(low)) / np.expm1(law.logsf(high) - law.logsf(low))
    )


def test_draws_far_in_a_tail_follow_their_distribution():
    def truncated(base, **bounds):
        return lambda: dist.TruncatedDistribution(base, **bounds)

    cases = {
        "window": (lambda: window(0.0), beyond(stats.norm(), 40, 41)),
        "below": (truncated(dist.Normal(), high=-300.0), stats.truncnorm(-np.inf, -300).cdf),
        "middle": (truncated(dist.Normal(), low=-1.0, high=2.0), stats.truncnorm(-1, 2).cdf),
        "flat": (truncated(dist.Normal(0, 1e20), low=1.0, high=2.0), stats.uniform(1).cdf),
        "student": (truncated(dist.StudentT(30.0), low=50.0), beyond(stats.t(30), 50)),
        "cauchy": (truncated(dist.Cauchy(), low=1e20), stats.pareto(1, scale=1e20).cdf),
        "logistic": (truncated(dist.Logistic(), low=800.0), stats.expon(800).cdf),
        "soft": (truncated(dist.SoftLaplace(0, 1), low=800.0), stats.expon(800).cdf),
        "outside": (lambda: OUTSIDE, stats.expon(800).cdf),
        "censored": (
            lambda: dist.RightCensoredDistribution(window(0.0), 1),
            beyond(stats.norm(), 40, 41),
        ),
        "normal limit": (
            lambda: dist.FoldedDistribution(dist.StudentT(np.inf)),
            stats.halfnorm.cdf,
        ),
    }
    if hasattr(dist, "TruncatedGamma"):
        cases["gamma"] = lambda: dist.TruncatedGamma(2.5, low=200.0), beyond(stats.gamma(2.5), 200)

    @bj.model
    def model():
        for name, (fn, _) in cases.items():
            bj.sample(name, fn())

    draws = bj.prior_predictive(model(), draws=2000, seed=0)
    for name, (_, cdf) in cases.items():
        assert stats.kstest(draws[name].ravel(), cdf).pvalue > 1e-3 / len(cases), name


def test_large_counts_that_other_sites_read_have_their_spread():
    rates = np.array([3.0, 1001, 1e7, 1e12])

    @bj.model
    def model():
        bj.sample("y", dist.Normal(bj.sample("count", dist.Poisson(rates))))

    draws = bj.prior_predictive(model(), draws=20000, seed=0)["count"][0]
    points = np.floor(rates + np.array([[-1.5], [0], [1.5]]) * np.sqrt(rates))
    chances = stats.poisson.cdf(points, rates)
    errors = np.sqrt(chances * (1 - chances) / len(draws))
    assert np.all(np.abs(np.mean(draws[:, None] <= points, axis=0) - chances) < 4 * errors)


@pytest.mark.skipif(not hasattr(dist, "HurdlePoisson"), reason="needs NumPyro's hurdles")
def test_a_hurdle_is_drawn_even_where_zeros_are_all_but_certain():
    rates = np.array([1e-12, 0.05, 4.0])

    @bj.model
    def model():
        bj.sample("y", dist.HurdlePoisson(bj.sample("gate", dist.Beta(3, 1)), rates), obs=COUNTS)

    draws = bj.prior_predictive(model(), draws=8000, seed=0)["y"][0]
    for count in range(4):
        chance = stats.poisson.pmf(count, rates) / -np.expm1(-rates) / 4 if count else 0.75
        error = np.sqrt(chance * (1 - chance) / len(draws))
        assert (np.abs(np.mean(draws == count, axis=0) - chance) <= 4 * error + 1e-9).all()
