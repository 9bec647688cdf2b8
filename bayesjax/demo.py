"""MAP, Laplace and NUTS on O-ring damage in the 23 shuttle launches before Challenger.

Run it with `python -m bayesjax.demo`. The data are from Dalal, Fowlkes and Hoadley (1989).
"""

from __future__ import annotations

from typing import Any

import bayesjax as bj
from bayesjax import dist

TEMPERATURE = [
    66, 70, 69, 68, 67, 72, 73, 70, 57, 63, 70, 78, 67, 53, 67, 75, 70, 81, 76, 79, 75, 76, 58,
]  # fmt: skip
DAMAGE = [0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 0, 1]


@bj.model
def o_rings(temperature: Any, damage: Any = None) -> None:
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    intercept, slope = bj.sample("intercept", flat), bj.sample("slope", flat)
    with bj.plate("launch", len(temperature)):
        bj.sample("damage", dist.Bernoulli(logits=intercept + slope * temperature), obs=damage)


def main() -> None:
    comparison = bj.compare(o_rings(TEMPERATURE, DAMAGE), seed=1986)
    print(comparison)
    risk = comparison.results["nuts"].predict([31])["damage"].mean()
    print(f"\nProbability of damage at 31 °F, the forecast for the launch: {risk:.2f}")


if __name__ == "__main__":
    main()
