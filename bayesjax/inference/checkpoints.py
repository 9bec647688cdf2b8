"""Tie a checkpoint to the model, data and options that it was written for."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesjax.compat import releases
from bayesjax.errors import Error
from bayesjax.frontend.layout import nudged
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import ancestors, compact, is_key
from bayesjax.mcmc.journal import Journal
from bayesjax.options import resolve_seed
from bayesjax.posterior.target import ModelTarget, SiteTarget


def _identity(target: SiteTarget) -> dict[str, Any]:
    """A digest of the operations and their data, and the density at one point, which also tells of
    what the loops and compiled functions among them hide. The operations differ between releases,
    so the digest counts only beside the same `releases`."""
    whole, digest = ModelTarget(target.model), hashlib.blake2b()
    terms = [term.elements for term in whole.model.trace.terms]
    digest.update(repr((target.layout.labels(), target.model.definition.optimize)).encode())
    for node in ancestors(terms):
        digest.update(f"{node.op}{node.shape}".encode())
        if not node.inputs and node.value is not None and not is_key(node.dtype):
            digest.update(np.ascontiguousarray(compact(node.value)).data)
    point = whole.layout.point(nudged(whole.centre))
    value = sum(np.sum(a[np.isfinite(a)]) for a in evaluate(terms, point))
    return {"model": digest.hexdigest(), "value": float(value), "releases": releases()}


@contextlib.contextmanager
def checkpointing(
    path: Any, target: SiteTarget, seed: Any, options: dict[str, Any], init: Any
) -> Iterator[tuple[Journal | None, int]]:
    """The journal at a path, if one is given, and the seed: the user's, or else the stored one."""
    if path is None:
        yield None, resolve_seed(seed)
        return
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise Error(f"`checkpoint` must be the path of a file, not {path!r}.")
    target.model.require_all_rows("A checkpoint")
    start = (
        ModelTarget(target.model)
        .placed(init, ModelTarget(target.model).centre)[0]
        .round(9)
        .tolist()
        if init
        else None
    )
    options = {**options, "init": start, "precision": target.model.definition.precision}
    own = {**_identity(target), "options": options, "seed": resolve_seed(seed)}
    with contextlib.closing(Journal(path)) as journal:
        stored = journal.open(own)
        changed = [f"`{name}`" for name in options if stored["options"].get(name) != options[name]]
        changed += ["`seed`"] * (seed is not None and stored["seed"] != own["seed"])
        edited = stored.get("releases") == own["releases"] and stored["model"] != own["model"]
        if edited or not math.isclose(stored["value"], own["value"]):
            changed = ["model or data"]
        if changed:
            raise Error(
                f"The checkpoint {os.fspath(path)!r} is of a run with another "
                f"{', '.join(changed)}. It is left as it is. Choose another path, or delete it to "
                "start again."
            )
        yield journal, stored["seed"]
