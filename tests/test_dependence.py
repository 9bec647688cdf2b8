"""Which elements a windowed operation reads, against the pattern of its Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bayesjax.graph.capture import apply
from bayesjax.graph.dependence import Dependence
from bayesjax.graph.lookups import numbered
from bayesjax.graph.nodes import variable

KERNEL = np.random.default_rng(0).uniform(1, 2, (3, 2, 2, 4))
WINDOWS = {
    "valid": ((30,), lambda x: jnp.convolve(x, np.ones(12), "valid")),
    "full": ((30,), lambda x: jnp.convolve(np.arange(1.0, 6), x)),
    "gaps": ((30,), lambda x: jnp.correlate(x, np.array([1.0, 0, 0, -1, 0]), "same")),
    "rows": ((3, 9), jax.vmap(lambda x: jnp.convolve(x, np.ones(3)))),
    "image": (
        (2, 7, 6, 2),
        lambda x: lax.conv_general_dilated(
            x, KERNEL, (2, 1), [(1, 2), (-1, 0)], (1, 2), (2, 1), ("NHWC", "HWIO", "CNWH")
        ),
    ),
    "sums": (
        (6, 9),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), "SAME", None, (2, 1)),
    ),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_reads_what_its_jacobian_says(name):
    shape, function = WINDOWS[name]
    site = variable(shape)
    with jax.enable_x64():
        node = apply(function, site)
        expected = np.asarray(jax.jacfwd(function)(np.ones(shape))).reshape(node.size, -1) != 0
    labels = Dependence({site: numbered(shape)}, 20)(node).reshape(node.size, -1)
    np.testing.assert_array_equal((labels[..., None] == np.arange(site.size)).any(1), expected)
