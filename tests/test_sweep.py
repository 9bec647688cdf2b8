"""Every distribution in NumPyro gives NumPyro's density or a refusal by name, in both roles."""

import jax
import numpy as np
import pytest
from numpyro.distributions import constraints, transforms

import bayesjax as bj
from bayesjax import dist
from bayesjax.families import FAMILIES, family_of
from bayesjax.graph.capture import capture
from bayesjax.graph.evaluate import evaluate

S = 1.3  # Each distribution's parameters depend on a latent site, which takes this value.
V, SHARES, COUNTS = np.array([0.3, -0.2, 0.9]), np.array([0.2, 0.3, 0.5]), np.array([1, 0, 4])
ROOT = np.array([[1.0, 0, 0], [0.6, 0.8, 0], [0, 0.28, 0.96]])  # of a correlation matrix
SQUARE, EVEN = ROOT @ ROOT.T, np.array([0.4, 0.6])


def two(s):
    return s * np.array([1.0, 2.0])


# By name: the arguments as a function of `s`, and a value. Many share theirs.
GROUPS = [
    ("Exponential HalfCauchy HalfNormal Chi2", lambda s: (s,), 0.7),
    ("Normal Cauchy Laplace Logistic Gumbel SoftLaplace VonMises", lambda s: (s, 2 * s), 0.7),
    ("Gamma InverseGamma Gompertz Weibull LogNormal Beta Kumaraswamy", lambda s: (s, 2 * s), 0.7),
    ("Uniform LogUniform Pareto Levy", lambda s: (s, 2 * s), 1.7),
    ("StudentT AsymmetricLaplace Dagum", lambda s: (3 * s, s, 2 * s), 0.7),
    ("AsymmetricLaplaceQuantile", lambda s: (s, s, s / 4), 0.7),
    ("BetaProportion RelaxedBernoulliLogits", lambda s: (s / 4, s), 0.7),
    ("DoublyTruncatedPowerLaw", lambda s: (-s, s, 3 * s), 1.7),
    ("LowerTruncatedPowerLaw", lambda s: (-2 * s, s), 1.7),
    ("TruncatedPolyaGamma", lambda s: (), 0.7),
    ("BernoulliProbs BernoulliLogits", lambda s: (s / 4,), 1),
    ("GeometricProbs GeometricLogits Poisson", lambda s: (s / 4,), 3),
    ("BinomialProbs BinomialLogits", lambda s: (s / 4, 5), 3),
    ("BetaBinomial BetaNegativeBinomial", lambda s: (s, 2 * s, 5), 3),
    ("GammaPoisson NegativeBinomial2", lambda s: (3 * s, s), 3),
    ("NegativeBinomialProbs NegativeBinomialLogits", lambda s: (3 * s, s / 4), 3),
    ("ZeroInflatedPoisson HurdlePoisson", lambda s: (s / 4, s), np.array([0, 3])),
    ("ZeroInflatedProbs ZeroInflatedLogits HurdleProbs HurdleLogits",
     lambda s: (dist.NegativeBinomial2(s, 2 * s), s / 4), np.array([0, 3])),
    ("HurdleGamma HurdleLogNormal", lambda s: (s / 4, s, 2 * s), 0.7),
    ("DiscreteUniform", lambda s: (1, 5), 3),
    ("CategoricalProbs CategoricalLogits", lambda s: (jax.nn.softmax(s * V),), 2),
    ("MultinomialProbs MultinomialLogits", lambda s: (jax.nn.softmax(s * V), 5), COUNTS),
    ("DirichletMultinomial", lambda s: (s * SHARES, 5), COUNTS),
    ("OrderedLogistic", lambda s: (s, two(s)), 1),
    ("Dirichlet", lambda s: (s + V,), SHARES),
    ("MultivariateNormal", lambda s: (s * V, s * SQUARE), V),
    ("MultivariateStudentT", lambda s: (3 * s, s * V, s * ROOT), V),
    ("LowRankMultivariateNormal", lambda s: (s * V, s * ROOT[:, :2], s * SHARES), V),
    ("CirculantNormal", lambda s: (s * V, s * np.array([1, 0.3, 0.3])), V),
    ("CAR", lambda s: (s * V, s / 4, s, 1 - np.eye(3)), V),
    ("MatrixNormal", lambda s: (s * SQUARE, s * ROOT, ROOT), ROOT),
    ("ZeroSumNormal", lambda s: (s, (3,)), V - V.mean()),
    ("GaussianRandomWalk", lambda s: (s, 3), V),
    ("GaussianStateSpace", lambda s: (3, s * ROOT / 2, s * SQUARE), ROOT),
    ("EulerMaruyama", lambda s: (SHARES, lambda x, t: (-s * x, s), dist.Normal()), V),
    ("LKJ", lambda s: (3, s), SQUARE),
    ("LKJCholesky", lambda s: (3, s), ROOT),
    ("Wishart InverseWishart", lambda s: (4 * s, s * SQUARE), SQUARE),
    ("WishartCholesky InverseWishartCholesky", lambda s: (4 * s, s * SQUARE), ROOT),
    ("GaussianCopula", lambda s: (dist.Gumbel(s, s), SQUARE), V),
    ("GaussianCopulaBeta", lambda s: (s, 2 * s, SQUARE), SHARES),
    ("ProjectedNormal", lambda s: (s * V,), ROOT[1]),
    ("SineBivariateVonMises", lambda s: (s, -s, s, 2 * s, s / 4), EVEN),
    ("SineSkewed", lambda s: (dist.VonMises(two(s) / 2, s).to_event(1), two(s) / 9), EVEN),
    ("LeftTruncatedDistribution", lambda s: (dist.StudentT(4.0, s, s), s / 4), 0.7),
    ("RightTruncatedDistribution", lambda s: (dist.Cauchy(s, s), s), 0.7),
    ("TwoSidedTruncatedDistribution", lambda s: (dist.Normal(s, s), s / 4, s), 0.7),
    ("LeftTruncatedGamma", lambda s: (dist.Gamma(s, s), s / 4), 0.7),
    ("RightTruncatedGamma", lambda s: (dist.Gamma(s, s), s), 0.7),
    ("TwoSidedTruncatedGamma", lambda s: (dist.Gamma(s, s), s / 4, s), 0.7),
    ("LeftCensoredDistribution RightCensoredDistribution",
     lambda s: (dist.Weibull(s, s), np.array([0, 1])), EVEN),
    ("IntervalCensoredDistribution", lambda s: (dist.Logistic(s, s), False, False), EVEN),
    ("FoldedDistribution", lambda s: (dist.StudentT(s, s, s),), 0.7),
    ("TransformedDistribution", lambda s: (dist.Beta(s, s), transforms.ExpTransform()), 1.7),
    ("ExpandedDistribution", lambda s: (dist.Gamma(s, s), (3,)), SHARES),
    ("Independent", lambda s: (dist.Gamma(two(s), s), 1), EVEN),
    ("MaskedDistribution", lambda s: (dist.Gamma(s, s), np.array([True, False])), EVEN),
    ("MixtureSameFamily", lambda s: (dist.Categorical(EVEN), dist.Gamma(two(s), s)), 0.7),
    ("MixtureGeneral",
     lambda s: (dist.Categorical(EVEN), [dist.Normal(s), dist.StudentT(s)]), 0.7),
    ("ImproperUniform", lambda s: (constraints.positive, (), ()), 0.7),
    ("Delta", lambda s: (0.7, s), 0.7),
    ("Unit", lambda s: (s,), np.zeros(0)),
]  # fmt: skip
CASES = {name: (arguments, x) for names, arguments, x in GROUPS for name in names.split()}
CLASSES = {
    name: cls
    for name, cls in vars(dist).items()
    if isinstance(cls, type) and issubclass(cls, dist.Distribution) and cls is not dist.Distribution
}
# As priors, these have no unconstrained coordinates, or states that cannot be summed over.
REFUSED = {
    "BetaNegativeBinomial", "DirichletMultinomial", "GammaPoisson", "GeometricLogits",
    "GeometricProbs", "HurdleLogits", "HurdlePoisson", "HurdleProbs", "MultinomialLogits",
    "MultinomialProbs", "NegativeBinomial2", "NegativeBinomialLogits", "NegativeBinomialProbs",
    "Poisson", "ProjectedNormal", "ZeroInflatedLogits", "ZeroInflatedPoisson", "ZeroInflatedProbs",
    "Delta", "HurdleGamma", "HurdleLogNormal",
}  # fmt: skip


def build(name, s):
    return CLASSES[name](*CASES[name][0](s))


@pytest.fixture(scope="module")
def expected():
    """NumPyro's own formulas, evaluated in NumPy, which spares compiling each of them."""
    nodes = capture(
        lambda _: {name: build(name, S).log_prob(np.asarray(CASES[name][1])) for name in CLASSES}
    )
    return dict(zip(nodes, map(np.sum, evaluate(list(nodes.values())))))


def test_the_sweep_and_the_table_leave_nothing_out():
    assert set(CLASSES) <= set(CASES)
    assert set(FAMILIES) <= {*CASES, "NormalMixture"}
    with_cdf = {name for name, cls in CLASSES.items() if cls.cdf is not dist.Distribution.cdf}
    without_tails = {name for name in with_cdf if not family_of(CLASSES[name]).log_tails}
    # Nothing lies far out in these.
    assert without_tails <= {"BernoulliProbs", "DiscreteUniform"}


@pytest.mark.parametrize("role", ["likelihood", "prior"])
@pytest.mark.parametrize("name", CLASSES)
def test_a_distribution_has_its_density_or_is_refused_by_name(name, role, expected):
    value = np.asarray(CASES[name][1])

    @bj.model
    def model():
        fn = build(name, bj.sample("s", dist.LogNormal(0.2, 0.1)))
        bj.sample("x", fn, obs=value if role == "likelihood" else None)

    if role == "prior" and name in REFUSED:
        with pytest.raises(bj.ModelError, match="'x'"):
            model().log_density({"s": S, "x": value})
        return
    posterior = model()
    trace = posterior.target().model.trace
    values = {site.name: {"s": S, "x": value}[site.name] for site in trace.latents}
    point = posterior.target().layout.point(posterior.unconstrain(values))
    point |= {site.value: value for site in trace.discretes}
    found = evaluate([trace.terms[-1].elements], point)[0].sum()
    assert np.isfinite(found) and found == pytest.approx(expected[name], rel=1e-9)
