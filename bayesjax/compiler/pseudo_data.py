"""The map of `compiler.reparameterisation` at single points, and the fitting of its pseudo-data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bayesjax.compiler.latent import Effect
from bayesjax.compiler.reparameterisation import PseudoData, Reparameterisation
from bayesjax.core.density import split
from bayesjax.graph.evaluate import evaluate

_NULL = 2e-3  # a smaller share of the information is an error of the differences


class _Frame(NamedTuple):
    """An effect at one point, in NumPy, as a stack of blocks that may be single numbers. Vectors
    are columns."""

    index: np.ndarray  # (block, k): its coordinates
    standard: Any
    loc: np.ndarray
    scale: np.ndarray
    information: np.ndarray
    pull: np.ndarray
    fixed: np.ndarray  # the coordinates that make up for it

    @property
    def root(self) -> np.ndarray:
        """The Cholesky factor of the precision of `z`."""
        precision = np.eye(self.index.shape[1]) + self.scale.mT @ self.information @ self.scale
        return np.sqrt(precision) if self.index.shape[1] == 1 else np.linalg.cholesky(precision)

    @property
    def centre(self) -> np.ndarray:
        return _solve(self.root, self.scale.mT @ (self.pull - self.information @ self.loc))

    @property
    def factor(self) -> np.ndarray:
        """How `v` moves with the new coordinates."""
        return _solve(self.root, self.scale.mT).mT

    def z(self, original: np.ndarray) -> np.ndarray:
        own = original[self.index][..., None]
        return (
            own
            if np.all(self.standard)
            else np.where(self.standard, own, _solve(self.scale, own - self.loc))
        )

    def v(self, original: np.ndarray) -> np.ndarray:
        return self.loc + self.scale @ self.z(original)


def _solve(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    return right / matrices if matrices.shape[-1] == 1 else np.linalg.solve(matrices, right)


def _least_squares(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A smooth Gaussian process leaves some directions open, and those get zero."""
    if matrices.shape[-1] == 1:
        return right / matrices[..., 0]
    return (np.linalg.pinv(matrices, rcond=1e-5) @ right[..., None])[..., 0]


def _diagonal_data(
    frame: _Frame, value: np.ndarray, surplus: np.ndarray, curvature: np.ndarray
) -> Any:
    """The pull and the information, from what the gradient has beyond a standard normal's."""
    index, units = frame.index, np.linalg.norm(factor := frame.factor, axis=-1)
    factor = factor / units[..., None]
    if curvature.ndim == 1 or index.shape[-1] == 1:
        diagonal = curvature if curvature.ndim == 1 else curvature.diagonal()
        extra = _least_squares(factor.mT**2, diagonal[index] - 1)
    else:
        excess = curvature[index[..., None], index[:, None]] - np.eye(index.shape[-1])
        extra = _least_squares(
            (factor @ factor.mT) ** 2, np.sum((factor @ excess) * factor, axis=-1)
        )
    extra = extra / units**2
    information = frame.information.diagonal(axis1=1, axis2=2) + extra
    pull = (
        frame.pull[..., 0]
        + _least_squares(factor.mT, surplus[index]) / units
        + extra * value[..., 0]
    )
    # Much less than the prior's share is within the error of the curvature.
    usable = np.isfinite(information + pull) & (
        information * np.sum(frame.scale**2, axis=-1) > 0.01
    )
    return np.where(usable, pull, 0.0), np.where(usable, information, 0.0)


def _coupled_data(
    frame: _Frame, value: np.ndarray, gradient: np.ndarray, y: np.ndarray, curvature: np.ndarray
) -> Any:
    """The pull, the information and the further shear, with the fixed effects free to follow."""
    own, fixed, inverse = frame.index[0], frame.fixed, np.linalg.inv(frame.factor[0])
    across = curvature[np.ix_(fixed, own)]
    shear = np.linalg.solve(curvature[np.ix_(fixed, fixed)], across)
    extra = (
        inverse.T @ (curvature[np.ix_(own, own)] - across.T @ shear - np.eye(own.size)) @ inverse
    )
    slope = inverse.T @ (gradient[own] - shear.T @ gradient[fixed] + y[own])
    slope += (frame.pull - frame.information @ value)[0, :, 0]
    information = frame.information[0] + extra
    # The data say nothing along a trade, and any error there would outweigh a wide prior.
    units = np.sqrt(np.maximum(information.diagonal(), frame.scale[0].diagonal() ** -2))
    sizes, vectors = np.linalg.eigh(information / units / units[:, None])
    kept = vectors[:, sizes > _NULL]
    information = units[:, None] * (kept * sizes[sizes > _NULL]) @ kept.T * units
    return (
        units * (kept @ (slope / units @ kept)) + information @ value[0, :, 0],
        information,
        shear @ inverse,
    )


class Standardisation(NamedTuple):
    """One choice of the pseudo-data. Its methods may raise `LinAlgError` where a scale has broken
    down."""

    change: Reparameterisation
    data: PseudoData

    def _frames(self, original: np.ndarray) -> Iterator[_Frame]:
        """`original` needs to hold an effect's parents only when its turn comes."""
        change, (pull, information, coupling, *_) = self.change, self.data
        places = dict(zip(change.old, split(np.arange(original.size), change.shapes)))

        def frame(effect: Effect) -> _Frame:
            loc, scale = evaluate(
                effect[2:4], dict(zip(change.old, split(original, change.shapes)))
            )
            index = places[effect.position]
            if effect.axis is None:
                index, loc, scale = index[..., None], loc[..., None], scale[..., None, None]
            index = index if effect.axis is None else np.moveaxis(index, effect.axis, -1)
            size = index.shape[-1]
            loc = np.broadcast_to(loc, index.shape).reshape(-1, size, 1)
            scale = np.broadcast_to(scale, (*index.shape, size)).reshape(-1, size, size)
            index = index.reshape(-1, size)
            fitted = information[index][..., None] * np.eye(size), pull[index][..., None]
            return _Frame(
                index, np.full(loc.shape, effect.standard), loc, scale, *fitted, index[0, :0]
            )

        if change.coupled:
            index, standard, loc, scale, *_ = (
                np.concatenate(part) for part in zip(*map(frame, change.coupled))
            )
            index, fixed = index.T, np.concatenate([places[node].ravel() for node in change.fixed])
            yield _Frame(
                index,
                standard.reshape(1, -1, 1),
                loc.reshape(1, -1, 1),
                np.diag(scale.ravel())[None],
                (np.diag(information[index[0]]) + coupling)[None],
                pull[index][..., None],
                fixed,
            )
        yield from map(frame, change.effects)

    def original(self, position: np.ndarray) -> np.ndarray:
        original = position.copy()
        for frame in self._frames(original):
            z = _solve(frame.root.mT, frame.centre + position[frame.index][..., None])
            value = frame.loc + frame.scale @ z
            original[frame.index] = np.where(frame.standard, z, value)[..., 0]
            if frame.fixed.size:
                original[frame.fixed] -= self.data.shear @ value.ravel()
        return original

    def standardised(self, original: np.ndarray) -> np.ndarray:
        position = original.copy()
        for frame in self._frames(original):
            position[frame.index] = (frame.root.mT @ frame.z(original) - frame.centre)[..., 0]
            if frame.fixed.size:
                position[frame.fixed] += self.data.shear @ frame.v(original).ravel()
        return position

    def refined(
        self, position: np.ndarray, gradient: np.ndarray, curvature: np.ndarray
    ) -> tuple[Standardisation, np.ndarray, float]:
        """Better pseudo-data from the gradient and minus the Hessian, or its diagonal, at a point;
        that point under them; and the most by which the log of a spread has changed.

        With the right pseudo-data each effect's block of the curvature would be the identity.
        """
        original, new = self.original(position), self.change.no_data
        for frame in (before := list(self._frames(original))):
            index, value = frame.index, frame.v(original)
            if not frame.fixed.size:
                new.pull[index], new.information[index] = _diagonal_data(
                    frame, value, gradient + position, curvature
                )
                continue
            new.pull[index], information, shear = _coupled_data(
                frame, value, gradient, position, curvature
            )
            new.information[index] = information.diagonal()
            new.coupling[:] = information - np.diag(information.diagonal())
            new.shear[:] = self.data.shear + shear
        better = Standardisation(self.change, new)
        ratios = [
            np.linalg.norm(after.factor, axis=-1) / np.linalg.norm(old.factor, axis=-1)
            for old, after in zip(before, better._frames(original))
        ]
        change = np.max([np.abs(np.log(ratio)).max() for ratio in ratios])
        return better, better.standardised(original), float(change)
