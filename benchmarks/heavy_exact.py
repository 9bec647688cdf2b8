"""Reference draws of `drivers` from NumPy and SciPy alone.

Without the bounds on its level, the model is linear and Gaussian given its three scales. So the
scales have a marginal density in closed form, and the rest an exact conditional draw. Independence
Metropolis proposes both. The bounds cut off most of that Gaussian, so each proposal draws many
levels, is weighted by how many are inside, and keeps one of those (a pseudo-marginal method).
"""

import numpy as np
from scipy import linalg, stats

PILOT = 500  # Proposals in each of the rounds that fit the proposal.
LEVELS = 50  # Drawn for each proposal.


def drivers(price: np.ndarray, law: np.ndarray, y: np.ndarray, count: int) -> dict:
    rng, n = np.random.default_rng(0), len(y)
    level, season = np.eye(n, 2 * n + 2), np.eye(n, 2 * n + 2, n)
    mean = np.column_stack([np.eye(n), np.eye(n), price, law])
    years = sum(season[month : n - 11 + month] for month in range(12))
    maps = years, np.diff(level, axis=0), mean
    grams, rows = np.array([a.T @ a for a in maps]), np.array([len(a) for a in maps])

    def integrate(sigma):
        """The scales' log density, and a draw of the rest within the bounds."""
        if not 0 < sigma[0] < sigma[1] < sigma[2]:
            return -np.inf, np.zeros(2 * n + 2)
        root = linalg.cholesky(np.tensordot(sigma**-2, grams, 1))
        pull = linalg.solve_triangular(root, mean.T @ y / sigma[2] ** 2, trans="T")
        value = (pull @ pull - y @ y / sigma[2] ** 2) / 2 - np.log(np.diag(root)).sum()
        value += stats.t.logpdf(sigma, 4).sum() - rows @ np.log(sigma)
        noise = rng.standard_normal((LEVELS, len(pull)))
        fields = linalg.solve_triangular(root, (pull + noise).T).T
        inside = np.abs(fields[:, :n] - y.mean()).max(axis=1) < 3 * y.std(ddof=1)
        return value + np.log(inside.sum()) if inside.any() else -np.inf, fields[inside.argmax()]

    def propose(centre, spread, size):
        proposal = stats.multivariate_t(centre, spread, df=5, seed=rng)
        sigmas = proposal.rvs(size)
        values, fields = map(np.array, zip(*map(integrate, sigmas), strict=True))
        return sigmas, fields, values - proposal.logpdf(sigmas)

    centre = np.diff(y).std() * np.array([0.05, 0.2, 0.4])
    spread = np.diag(centre**2) / 4
    for _ in range(3):
        sigmas, _, log_weights = propose(centre, spread, PILOT)
        weights = np.exp(log_weights - log_weights.max())
        centre, spread = weights @ sigmas / weights.sum(), np.cov(sigmas.T, aweights=weights)
    sigmas, fields, log_weights = propose(centre, spread, count)
    states = [np.argmax(np.isfinite(log_weights))]
    for index in range(count):
        gain = log_weights[index] - log_weights[states[-1]]
        states.append(index if gain > -rng.exponential() else states[-1])
    sigmas, fields = sigmas[None, states[1:]], fields[None, states[1:]]
    return {
        "mu": fields[..., :n],
        "seasonal": fields[..., n:-2],
        "beta": fields[..., -2],
        "lambda": fields[..., -1],
        "sigma": sigmas,
    }
