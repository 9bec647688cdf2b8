"""Write a run of NUTS to a checkpoint as it goes, and resume it from there.

The file holds an "identity" of the model, data and options; the "setup" that the search left; a
"state" of the sampler at each of its decisions; and every "chunk" of transitions. Nothing is
computed again on resuming, so that works on any machine or device.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bayesjax.core.findings import decision
from bayesjax.frontend.layout import nudged
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import ancestors, compact, is_key
from bayesjax.inference.initialisation import Setup, in_own_coordinates, make_chains
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.chains import Chains, Chunk, Window
from bayesjax.mcmc.sampler import Sampler
from bayesjax.mcmc.tuning import Tuning
from bayesjax.mcmc.warmup import Settings, Splits, Stage, Warmup
from bayesjax.posterior.target import Init, ModelTarget, SiteTarget
from bayesjax.runtime.compat import releases
from bayesjax.runtime.errors import Error, warn
from bayesjax.runtime.options import Stream, resolve_seed, stream
from bayesjax.storage.checkpoint import FORMAT, Checkpoint

_METRIC_DRAWS = 200  # of each chain, from which the metric of a format 1 run is estimated


def _identity(target: SiteTarget) -> dict[str, Any]:
    """A digest of the operations and their data, and the density at one point, which also tells of
    what the loops and compiled functions among them hide. The operations differ between releases,
    and the last bits of computed data between machines, so the digest counts only beside the same
    `releases`."""
    model, digest = target.model, hashlib.blake2b()
    terms = [term.elements for term in model.trace.terms]
    digest.update(repr((target.layout.labels(), model.definition.optimize)).encode())
    for node in ancestors(terms):
        digest.update(f"{node.op}{node.shape}".encode())
        if not node.inputs and node.value is not None and not is_key(node.dtype):
            digest.update(np.ascontiguousarray(compact(node.value)).data)
    point = model.layout.point(nudged(ModelTarget(model).centre))
    value = sum(np.sum(a[np.isfinite(a)]) for a in evaluate(terms, point))
    machine = hashlib.sha256(f"{platform.node()} {np.__version__}".encode()).hexdigest()[:8]
    return {"model": digest.hexdigest(), "value": float(value), "releases": [*releases(), machine]}


def _changes(stored: dict[str, Any], own: dict[str, Any]) -> list[str]:
    edited = stored.get("releases") == own["releases"] and stored["model"] != own["model"]
    if edited or not math.isclose(stored["value"], own["value"]):
        return ["model or data"]
    old, new = ({**run["options"], "seed": run["seed"]} for run in (stored, own))
    return [f"`{name}`" for name in old if old[name] != new[name]]


class Run:
    """A checkpoint that is known to be of this model, data and options, or new."""

    def __init__(self, file: Checkpoint, version: int | None, identity: dict[str, Any]) -> None:
        self._file, self._version, self._identity = file, version, identity
        self.seed = identity["seed"]
        self.settings = Settings(**{k: identity["options"][k] for k in vars(Settings())})

    def _refusal(self, reason: str) -> Error:
        return Error(
            f"The checkpoint {self._file.path!r} cannot be resumed: {reason}. It is left as it is. "
            "Choose another path, or delete it to start again."
        )

    def resume(
        self, target: SiteTarget, init: Init, begin: Callable[[], tuple[Setup, Sampler]]
    ) -> tuple[Setup, Sampler]:
        """The run as it was left, or else a new one. From here on it is written to the file."""
        file = self._file
        if self._version == 1:
            self._migrate(target, init)
        if stored := next(file.read("setup"), None):
            setup, sampler = self._restored(target, stored)
        else:
            setup, sampler = begin()
            self._write(setup, sampler.state)
        if file.damaged:
            text = (
                f"The checkpoint {file.path!r} is damaged. Its last {file.damaged} records were "
                f"dropped, and the run goes on from transition {sampler.chains.transitions}."
            )
            warn(text)
            setup.findings.append(decision("checkpoint_damaged", text, records=file.damaged))
        sampler.save = lambda state: file.write(("state", state))
        sampler.chains.record = lambda chunk: file.write(("chunk", chunk.state))
        return setup, sampler

    def _write(self, setup: Setup, state: dict[str, Any], chunks: Iterable[Chunk] = ()) -> None:
        first = [] if self._version == FORMAT else [("identity", self._identity)]
        stored = [("chunk", chunk.state) for chunk in chunks]
        # A state comes with the setup, so that neither is ever found without the other.
        self._file.write(*first, ("setup", {**setup.state, "sampler": state}), *stored)

    def _restored(self, target: SiteTarget, stored: dict[str, Any]) -> tuple[Setup, Sampler]:
        state = next(self._file.read("state", last=True), stored["sampler"])
        if setup := Setup.restored(target, stored):
            dense = Tuning.restored(state["warmup"]["tuning"]).is_dense
            chains = make_chains(setup.target, self.settings, dense=dense)
            chunks = map(Chunk.restored, self._file.read("chunk"))
            sampler = Sampler.restored(chains, self.settings, state, chunks)
            if chains.gives(chains.points.position, chains.points.log_density):
                return setup, sampler
        raise self._refusal("the model no longer gives the density that it sampled")

    def _format_1(self, chains: Chains) -> Iterator[tuple[list[float], Chunk]]:
        """Each chunk, after its occasion: the first transition, the length that was still to run,
        the gain, the target acceptance rate and the depth. That format has no checksums, so every
        state is checked against the model. The chains follow along."""
        for occasion, shape, numbers in self._file.query("SELECT * FROM chunks ORDER BY rowid"):
            try:
                rows = np.frombuffer(numbers, "<f8").reshape(json.loads(shape))
                window = Window.of(rows, chains.size)
                sound = chains.gives(window.positions, window.stats.log_density)
                occasion = json.loads(occasion)
            except (TypeError, ValueError):
                sound = False
            if not sound or occasion[0] != chains.transitions:
                raise self._refusal(
                    "it is from release 0.2, and its states do not have this model's density. That "
                    "release did not store how it rescaled random effects, and gave angles other "
                    "coordinates; otherwise the file is damaged. Release 0.2 can still resume it"
                )
            yield occasion, chains.moved(window)

    def _migrate(self, target: SiteTarget, init: Init) -> None:
        """Format 1 holds only chunks. They give the draws and the states exactly. The metric is
        estimated from them again, and the search for other modes is repeated."""
        settings = self.settings
        setup, sampler = in_own_coordinates(target, self.seed, settings, init, rescales=False)
        chains = make_chains(target, settings, stream(self.seed, Stream.RESAMPLE))
        if not (stored := list(self._format_1(chains))):
            return self._write(setup, sampler.state)
        (_, left, gain, accept, depth), last = stored[-1]
        recent = Window.joined([chunk.window for _, chunk in stored[-_METRIC_DRAWS:]])
        draws, slopes = (a[:, -_METRIC_DRAWS:].reshape(-1, chains.size) for a in recent[:2])
        metric = metrics.update(sampler.warmup.tuning.metric, draws, slopes)[0]
        tuning = Tuning(metric, float(np.median(last.window.step_sizes)), accept, int(depth))
        warmup = Warmup(settings, tuning, Stage.METRIC if gain else Stage.DONE, chains.transitions)
        warmup = replace(warmup, splits=Splits.AT_NEED)
        state = Sampler(chains, warmup).state
        if not gain:
            origin = max(c.first + c.window.positions.shape[1] for own, c in stored if own[2])
            length = max(last.first + int(left) - origin, settings.draws)
            count = length if settings.target_ess else settings.draws
            thinning = 2 ** int(math.log2(length / count))  # An odd count left a transition over.
            state |= {"origin": origin, "draws": count, "thinning": thinning}
        self._write(setup, state, [chunk for _, chunk in stored])


@contextlib.contextmanager
def opened(
    path: Any, target: SiteTarget, seed: Any, settings: Settings, init: Init, chains: Any
) -> Iterator[Run]:
    """A `seed` or a number of `chains` that is None is taken from the file, if it has one."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise Error(f"`checkpoint` must be the path of a file, not {path!r}.")
    target.model.require_all_rows("A checkpoint")
    whole = ModelTarget(target.model)
    start = whole.placed(init, whole.centre)[0].round(9).tolist() if init else None
    options = {**vars(settings), "init": start, "precision": target.model.definition.precision}
    own = {**_identity(target), "options": options, "seed": resolve_seed(seed)}
    with contextlib.closing(Checkpoint(path)) as file:
        if version := file.open():
            stored = next(file.read("identity"), None) or _format_1_identity(file)
            own["seed"] = stored["seed"] if seed is None else own["seed"]
            options["chains"] = stored["options"]["chains"] if chains is None else chains
            if changed := _changes(stored, own):
                raise Error(
                    f"The checkpoint {file.path!r} is of a run with another {', '.join(changed)}. "
                    "It is left as it is. Choose another path, or delete it to start again."
                )
        yield Run(file, version, own)


def _format_1_identity(file: Checkpoint) -> dict[str, Any]:
    try:
        ((text,),) = file.query("SELECT identity FROM run")
        return json.loads(text)
    except ValueError:
        raise Error(f"The checkpoint {file.path!r} is damaged. Choose another path.") from None
