"""Factors `L` of a covariance `L L'`. They act on NumPy and JAX arrays, along the last axis."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

FUSED = 32  # rows, up to which XLA compiles and runs a product faster as a sum


def _is_fused(vector: Any) -> bool:
    return not isinstance(vector, np.ndarray) and vector.ndim == 1 and vector.size <= FUSED


def _times(matrix: Any, vector: Any) -> Any:
    """With a single vector on the left, XLA would transpose the matrix at every step."""
    return matrix @ vector if vector.ndim == 1 else vector @ matrix.mT


class Dense(NamedTuple):
    """Any square matrix, or a stack of them."""

    matrix: Any

    def apply(self, vector: Any) -> Any:
        return (
            (self.matrix * vector[None]).sum(1)
            if _is_fused(vector)
            else _times(self.matrix, vector)
        )

    def apply_transposed(self, vector: Any) -> Any:
        return (self.matrix * vector[:, None]).sum(0) if _is_fused(vector) else vector @ self.matrix

    def log_det(self) -> Any:
        return np.linalg.slogdet(self.matrix)[1]

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        # Pivoting needs rows of like size.
        scale = np.linalg.norm(self.matrix, axis=-1, keepdims=True)
        return np.linalg.solve(self.matrix / scale, vectors.mT / scale).mT

    def dual(self) -> Dense:
        """A factor of the precision, whose `apply_transposed` is `solve`."""
        return Dense(np.ascontiguousarray(self.solve(np.eye(len(self.matrix)))))


class LowRank(NamedTuple):
    """`diag(scale) (I + U' diag(stretch - 1) U)`, where the rows of `U`, the `directions`, are
    orthonormal or zero."""

    scale: Any
    directions: Any
    stretch: Any

    def _stretched(self, vector: Any, stretch: Any) -> Any:
        return vector + ((stretch - 1) * _times(self.directions, vector)) @ self.directions

    def apply(self, vector: Any) -> Any:
        return self.scale * self._stretched(vector, self.stretch)

    def apply_transposed(self, vector: Any) -> Any:
        return self._stretched(self.scale * vector, self.stretch)

    def log_det(self) -> float:
        return float(np.log(self.scale).sum() + np.log(self.stretch).sum())

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        return self.dual().apply_transposed(vectors)

    def dual(self) -> LowRank:
        return LowRank(1 / self.scale, self.directions, 1 / self.stretch)


Factor = Dense | LowRank
