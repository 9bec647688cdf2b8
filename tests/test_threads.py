"""Nothing hangs: neither threads that call LAPACK, nor a forked process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.runtime.execution import Compiled, cores

FORK = """if True:
    import multiprocessing, sys
    import jax.numpy as jnp
    import bayesjax as bj

    def coin():
        bj.sample("heads", bj.dist.Binomial(10, bj.sample("p", bj.dist.Beta(1, 1))), obs=3)

    def work(_):
        try:
            return f"{bj.find_map(bj.model(coin)()).params['p']:.3f}"
        except bj.Error as error:
            return error

    for before in (lambda: None, lambda: jnp.ones(2) + 1, lambda: work(0)):
        before()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(work, [0]).get(timeout=100))
"""


def factorisations(matrices):
    return sum(jnp.linalg.cholesky(matrices * k**2) / k for k in range(1, 10)) / 9


def test_batched_lapack_calls_finish_when_they_fill_the_whole_pool():
    """A kernel that waited for idle threads of XLA's pool would never return from this."""
    matrices = np.random.default_rng(0).normal(size=(300, 20, 20))
    matrices = matrices @ matrices.mT + np.eye(20)
    compiled = Compiled(factorisations, matrices).wait()
    with ThreadPoolExecutor(4 * cores()) as pool:
        for factor in pool.map(lambda _: compiled(matrices), range(24 * cores())):
            np.testing.assert_allclose(factor, np.linalg.cholesky(matrices), atol=1e-12)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_fits_before_jax_starts_and_is_told_to_spawn_afterwards():
    folder = Path(bj.__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", FORK], cwd=folder, capture_output=True, text=True)
    fresh, *late = run.stdout.splitlines() or [run.stderr]
    assert fresh == "0.300"
    assert len(late) == 2 and all('"spawn"' in message for message in late), run.stderr
