"""All that we know of each family of distributions. `table` has a row for each."""

from bayesjax.families import table as _table  # noqa: F401  (It fills in `FAMILIES`.)
from bayesjax.families.family import FAMILIES, Family, Recorded, family_of, own_family
from bayesjax.families.subclasses import copied, exact, exact_class, exact_distributions

__all__ = [
    "FAMILIES", "Family", "Recorded", "copied", "exact", "exact_class", "exact_distributions",
    "family_of", "own_family",
]  # fmt: skip
