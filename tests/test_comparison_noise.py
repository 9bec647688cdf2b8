"""Whatever the seed, a comparison gives one verdict or none. Simulated chains stand in for fits."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy import signal, special, stats

from bayesjax.results import marginals, verdicts
from bayesjax.results.convergence import convergence
from bayesjax.results.verdicts import BAD, CLOSE, GOOD, TOLERANCE


def student(z):
    """With two degrees of freedom, and so no variance."""
    return special.erf(z / 2**0.5) / np.sqrt(2 * special.ndtr(z) * special.ndtr(-z))


# From a standard normal to each posterior, with the spread that errors are measured in.
POSTERIORS = {
    "normal": (lambda z: z, 1.0),
    "skewed": (lambda z: np.exp(0.8 * z), stats.lognorm(0.8).std()),
    "long": (lambda z: np.exp(2 * z), np.ptp(stats.lognorm(2).ppf([0.05, 0.95])) / 2),
    "student": (student, stats.t(2).ppf(0.95)),
}


def chains(rng, shape, elements, memory, length=1000):
    noise = rng.standard_normal((4, length + 50, elements)) * np.sqrt(1 - memory**2)
    draws = shape(signal.lfilter([1], [1, -memory], noise, axis=1)[:, 50:])
    return marginals.of_draws(draws, np.minimum(*convergence(draws)[1:]))


def independent(rng, shape, elements, count=4000):
    return marginals.of_draws(shape(rng.standard_normal((1, count, elements))), count)


def off_by(own, statistic, amount, count):
    """With an error in the means or the upper ends of the first `count` elements."""
    shift = np.where(np.arange(own.estimate.size) < count, amount, 0)
    if statistic == "estimate":
        return own._replace(estimate=own.estimate + shift)
    return own._replace(tails=own.tails + np.array([0, 1])[:, None, None] * shift)


def tally(name, elements, seeds, memory, sizes, length=1000):
    """The verdicts over seeds, by the true error over the tolerance and by where it lies."""
    (shape, unit), found = POSTERIORS[name], defaultdict(Counter)
    for rng in map(np.random.default_rng, range(seeds)):
        truth = chains(rng, shape, elements, memory, length)
        own = independent(rng, shape, elements, 4 * length)
        for size in sizes:
            for statistic, limit in zip(["estimate", "end"], TOLERANCE):
                for count in {1, elements}:
                    errors = verdicts.errors(
                        off_by(own, statistic, size * limit * unit, count), truth
                    )
                    found[size, statistic, count][verdicts.ruling(errors, TOLERANCE).verdict] += 1
    return found


@pytest.mark.parametrize(
    ("name", "memory"), [("normal", 0.8), *((name, 0.3) for name in POSTERIORS)]
)
def test_no_two_seeds_disagree(name, memory):
    for (size, *_), found in tally(name, 1, 50, memory, [0.5, 1, 1.25]).items():
        assert not (found[GOOD] and found[BAD])
        assert not found[BAD if size <= 1 else GOOD]


def test_clear_cases_are_called():
    for (size, *_), found in tally("normal", 2, 50, 0.1, [0, 2.2]).items():
        assert found[BAD if size else GOOD] >= 48
    for name in ("skewed", "student"):  # A heavier tail takes more draws, which `compare` makes.
        for (size, *_), found in tally(name, 1, 5, 0.1, [0, 2.2], 16_000).items():
            assert found[BAD if size else GOOD] == 5


def test_hundreds_of_elements_neither_condemn_a_method_nor_hide_one_error():
    for (size, *_), found in tally("normal", 300, 4, 0.1, [0, 1, 2.2], 2000).items():
        assert found[{0: GOOD, 1: CLOSE, 2.2: BAD}[size]] == 4


@pytest.mark.parametrize("name", ["normal", "skewed"])
def test_the_stated_error_is_the_spread_over_seeds(name):
    shape, rng = POSTERIORS[name][0], np.random.default_rng(0)
    errors = verdicts.errors(independent(rng, shape, 300), chains(rng, shape, 300, 0.5))
    ratios = errors.found.std(axis=1) / errors.mcse.mean(axis=1)
    # The least of three effective sizes serves for all, so it errs on the safe side.
    assert np.all((ratios > 0.75) & (ratios < 1 + 3 / np.sqrt(2 * 300)))


def test_one_wild_draw_excuses_no_error():
    draws = np.random.default_rng(0).standard_normal((1, 4000, 1))
    draws[0, 0] = 1e3
    mode = marginals.of_mode(np.array([0.0]), np.array([1.8]))
    errors = verdicts.errors(mode, marginals.of_draws(draws, 4000))
    assert verdicts.ruling(errors, TOLERANCE).verdict == BAD


def test_a_method_with_wild_tails_cannot_hide_in_its_own_noise():
    rng = np.random.default_rng(0)
    own, truth = (independent(rng, lambda z, s=s: np.exp(s * z), 1) for s in (60, 0.5))
    assert verdicts.ruling(verdicts.errors(own, truth), TOLERANCE).verdict == BAD


def test_constants_are_skipped_and_missing_values_pass_nothing():
    draws = 1e-20 * np.random.default_rng(0).standard_normal((1, 4000, 2))
    draws[..., 0] = 1
    truth = marginals.of_draws(draws, 4000)

    def verdict(error, truth=truth, tolerance=TOLERANCE):
        mode = marginals.of_mode(np.array([1.0, 0]), np.array([np.nan, error]))
        return verdicts.ruling(verdicts.errors(mode, truth), tolerance).verdict

    assert [verdict(error) for error in (1e-20, 2e-20, np.nan)] == [GOOD, BAD, BAD]
    assert verdict(np.nan, tolerance=(0.2, np.inf)) == GOOD
    draws[0, 0, 1] = np.inf
    assert verdict(1e-20, marginals.of_draws(draws, 4000)) == CLOSE
