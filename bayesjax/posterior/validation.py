"""Checks of the posteriors and the names of sites that users pass."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from bayesjax.posterior.batch import Batch
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import SiteTarget
from bayesjax.runtime.errors import Error, suggestion
from bayesjax.runtime.options import require_names
from bayesjax.storage.records import Detached


def target_of(posterior: Any) -> SiteTarget:
    """The target behind a user's argument, which must be a posterior."""
    if isinstance(posterior, Detached):
        raise Error(posterior.problem)
    if isinstance(posterior, Batch):
        raise Error(
            "Only `find_map`, `laplace` and `nuts` take a batch. `batch[i]` is a posterior."
        )
    if not isinstance(posterior, Posterior):
        raise Error(
            f"Expected a posterior, not a {type(posterior).__name__}. Call the model with its data "
            "to get one: `bj.model(fn)(x, y)`."
        )
    return posterior.target()


def require_sites(model: BoundModel, sites: Collection[str]) -> list[str]:
    """The names in the user's `sites` option, which must be continuous sites with priors."""
    known = [site.name for site in model.trace.latents if site.initial is None]
    names = require_names("sites", sites)
    for name in names:
        if name not in known:
            raise Error(
                f"{name!r} is not a continuous latent site with a prior. {suggestion(name, known)}"
            )
    return names
