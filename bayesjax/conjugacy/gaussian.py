"""All the Gaussian sites of a model at once: a linear regression, solved by QR.

Every Normal term that involves them, prior or likelihood, is a set of rows. All their variances
must be known, or all be known multiples of one site.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve_triangular

from bayesjax.conjugacy.reading import Law, Reading, broken, weights
from bayesjax.core.density import split
from bayesjax.frontend.sites import Term
from bayesjax.graph.algebra import degree, homogeneity
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node
from bayesjax.runtime.errors import ModelError
from bayesjax.runtime.memory import require_memory

NORMALS = {"Normal": "scale", "MultivariateNormal": "scale_tril"}
POWERS = {"InverseGamma": 0.5, "Gamma": -0.5, "Exponential": -0.5}  # of a site, in a scale


class Regression:
    """`mean` and `root`, the triangular factor of the precision, hold for a variance site of 1.
    That site, `scaled_by`, gains `count` observations whose squares sum to `squares`."""

    def __init__(self, reading: Reading, names: Sequence[str], terms: Sequence[Term]) -> None:
        self.names, self.shapes = names, tuple(reading.values[name].shape for name in names)
        self.size = size = sum(reading.values[name].size for name in names)
        scaling = {term.name: self._scaling(reading, term) for term in terms}
        self.scaled_by = scaled_by = next((site for site in scaling.values() if site), None)
        for name, site in scaling.items():
            if site != scaled_by:
                raise broken(name, f"its variance is not a multiple of that from '{scaled_by}'")
        rows = sum(max(term.value.size, term.elements.size) for term in terms if term.value)
        require_memory(4 * rows * size, "The exact regression", "Use `bj.laplace`.")
        blocks, counts = zip(*(self._rows(reading, term) for term in terms)) if terms else ((), ())
        triangle = np.linalg.qr(np.vstack([*blocks, np.zeros((size + 1, size + 1))]), "r")
        self.root, self.count = triangle[:-1, :-1], sum(counts) - size
        lost = np.abs(np.diag(self.root)) <= 1e-13 * np.linalg.norm(self.root, axis=0)
        for name, flags in zip(names, split(lost, self.shapes)):
            if flags.any():
                raise ModelError(
                    f"The data and its flat prior do not determine '{name}'. Remove the redundant "
                    "parameter or collinear column, or give it a Normal prior."
                )
        self.mean = solve_triangular(self.root, -triangle[:-1, -1])
        self.squares = triangle[-1, -1] ** 2
        self.factor = solve_triangular(self.root, np.eye(size))

    def _scaling(self, reading: Reading, term: Term) -> str | None:
        """The site that scales a term's variance, once the term is known to be linear."""
        if term.family not in NORMALS or term.value is None:
            what = "a factor" if term.is_factor else f"a {term.distribution}"
            parent = next(n for n in reading.parents(term, term.elements) if n in self.names)
            raise broken(
                term.name, f"it is {what}, and the Normal prior of '{parent}' needs a Normal"
            )
        centre, scale = [term.value, term.parameters["loc"]], term.parameters[NORMALS[term.family]]
        is_linear = degree(centre, [reading.values[name] for name in self.names]).power <= 1
        if not (is_linear and set(reading.parents(term, *centre)) <= set(self.names)):
            raise broken(term.name, "its mean is not linear in sites that have Normal priors")
        for site in (parents := reading.parents(term, scale)):
            value, power = reading.values[site], POWERS.get(reading.terms[site].distribution or "")
            is_single = len(parents) == value.size == 1
            if not (is_single and homogeneity(scale, value) == power):
                raise broken(
                    term.name,
                    f"its scale depends on '{site}', and must be the root of one InverseGamma "
                    "variance, or the inverse root of one Gamma precision",
                )
        return parents[0] if parents else None

    def linear(self, reading: Reading, node: Node, shape: tuple[int, ...]) -> np.ndarray:
        """An affine node as columns of coefficients and a last one of offsets, along a last
        axis."""
        values = [reading.values[name] for name in self.names]
        far = 2.0**200  # at which no offset can swamp a coefficient
        positions = np.vstack([far * np.eye(self.size), np.zeros(self.size)])
        points = [dict(zip(values, split(x, self.shapes))) for x in positions]
        found = np.stack([evaluate([node], point)[0] for point in points])
        found[:-1] = (found[:-1] - found[-1]) / far
        return np.broadcast_to(np.moveaxis(found.astype(float), 0, -1), (*shape, self.size + 1))

    def unit_scale(self, reading: Reading, term: Term) -> np.ndarray:
        ones = {node: np.ones(node.shape) for node in reading.values.values()}
        return evaluate([term.parameters[NORMALS[term.family or ""]]], ones)[0]

    def _rows(self, reading: Reading, term: Term) -> tuple[np.ndarray, float]:
        """A term's whitened residuals, in the columns of `linear`, and how many they count for."""
        assert term.value is not None
        scale, counts = self.unit_scale(reading, term), weights(term)
        if not (is_scalar := term.family == "Normal"):
            counts = np.repeat(counts[..., None], scale.shape[-1], axis=-1)
        loc = self.linear(reading, term.parameters["loc"], counts.shape)
        with np.errstate(all="ignore"):  # in masked rows
            gap = self.linear(reading, term.value, counts.shape) - loc
            rows = gap / scale[..., None] if is_scalar else np.linalg.solve(scale, gap)
        return rows[counts > 0] * np.sqrt(counts[counts > 0])[:, None], counts.sum()

    def laws(self, freedom: float | None, variance: float) -> dict[str, Law]:
        """The marginal of each site; Student's, if the variance has degrees of freedom."""
        laws, places = {}, split(np.arange(self.size), self.shapes)
        for name, index in zip(self.names, places):
            rows, loc = variance**0.5 * self.factor[index.ravel()], self.mean[index]
            covariance = rows @ rows.T
            if index.size == 1 or (not freedom and np.count_nonzero(covariance) == index.size):
                laws[name] = student(freedom, loc, np.sqrt(np.diag(covariance)).reshape(loc.shape))
                continue
            root = np.linalg.qr(rows.T, "r").T
            own = {"loc": loc.ravel(), "scale_tril": root * np.sign(np.diag(root))}
            family = "MultivariateStudentT" if freedom else "MultivariateNormal"
            laws[name] = family, {"df": freedom, **own} if freedom else own
        return laws


def student(freedom: np.ndarray | float | None, loc: np.ndarray, scale: np.ndarray) -> Law:
    own = {"loc": loc, "scale": scale}
    return ("Normal", own) if freedom is None else ("StudentT", {"df": freedom, **own})
