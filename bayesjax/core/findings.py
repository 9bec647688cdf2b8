"""Warnings and decisions, as data. `docs/findings.md` lists every code."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from bayesjax.core.pickling import Stored


@dataclass(frozen=True)
class Finding(Stored):
    """Something that a method found wrong, or decided. `result.findings` lists them.

    Attributes:
        code: What kind of finding it is. Codes stay the same between releases; texts may not.
        text: The finding in words, with the remedy if it is a warning.
        sites: The names of the sites that it is about.
        numbers: The figures behind it, by name.
        is_warning: False for a decision, which needs no action.
    """

    code: str
    text: str
    sites: tuple[str, ...] = ()
    numbers: dict[str, float] = field(default_factory=dict, hash=False)
    is_warning: bool = True


def warning(code: str, text: str, sites: Iterable[str] = (), **numbers: float) -> Finding:
    figures = {name: float(value) for name, value in numbers.items()}
    return Finding(code, text, tuple(dict.fromkeys(sites)), figures)


def decision(code: str, text: str, sites: Iterable[str] = (), **numbers: float) -> Finding:
    return replace(warning(code, text, sites, **numbers), is_warning=False)


def labelled(label: object, findings: Iterable[Finding], **numbers: float) -> list[Finding]:
    """The findings of one part of a result, such as a method or a data set, as the whole has
    them."""
    return [replace(f, text=f"{label}: {f.text}", numbers=f.numbers | numbers) for f in findings]


def listed(sites: Iterable[str]) -> str:
    """Names for a text, without the middle of a long list."""
    names = [f"'{name}'" for name in sites]
    return ", ".join(names if len(names) <= 8 else [*names[:3], "...", names[-1]])


def warnings_in(findings: Iterable[Finding]) -> list[str]:
    return [finding.text for finding in findings if finding.is_warning]
