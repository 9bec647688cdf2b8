"""What the compiler found in a model, in words."""

from __future__ import annotations

from collections.abc import Iterator

from bayesjax.compiler.compilation import Compilation
from bayesjax.compiler.concavity import is_log_concave
from bayesjax.compiler.kinks import stepwise_sites
from bayesjax.core.findings import listed


def explanation(compilation: Compilation) -> Iterator[str]:
    trace, traits = compilation.trace, compilation.density.traits
    latents = {latent.name: latent for latent in trace.latents}
    for term in trace.terms:
        family = f"{term.family} " if term.family else ""
        yield f"  {term.name}: {family}{term.role}, shape {term.elements.shape}"
        if term.name in latents and latents[term.name].kinds.any():
            yield f"    transformed by {type(latents[term.name].transform).__name__}"
        yield from (f"    {note}" for note in compilation.rewritten.get(term.name, (0, []))[1])
    yield from compilation.summed.notes
    if (structure := compilation.structure).field:
        parts = zip(["Random effects", "Fixed effects", "Hyperparameters"], structure[:3])
        yield " ".join(f"{title}: {listed(names)}." for title, names in parts if names)
    declined = [*compilation.summed.declined, *compilation.notes]
    stepwise_sites(trace, notes=declined)
    concave = is_log_concave(trace, notes=declined)
    yield from (f"{note[0].upper()}{note[1:]}." for note in dict.fromkeys(declined))
    if not compilation.optimize:
        yield "Rewrites are off (optimize=False)."
    if concave:
        yield "The density is log-concave, so one start finds its mode."
    yield f"Gradient: {traits.first} mode. Second derivatives: {traits.second}."
