"""Libraries that are slow to import, and that a fit may never need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Library:
    """Imports a module when one of its members is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> Any:
        return getattr(import_module(self._name), member)


if TYPE_CHECKING:
    import pandas as pd
    import xarray
else:
    pd, xarray = _Library("pandas"), _Library("xarray")
