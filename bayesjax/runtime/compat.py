"""Version probes and XLA options. No other module holds any.

The package requires the latest libraries, but its checkout must also run on the stack of common GPU
images: Python 3.12, JAX 0.11 and NumPyro 0.21.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import numpyro
from jax.experimental.xla_metadata import set_xla_metadata

VERSION = "0.3.0"  # of bayesjax
_NUMPYRO = tuple(int(part) for part in numpyro.__version__.split(".")[:2])

# NumPyro 0.23 stacks the sites of a reversed scan in the order of iteration.
SCAN_STACKS_BY_POSITION = _NUMPYRO < (0, 23)
_JOINS = jax.__version_info__ >= (0, 12, 2)  # An earlier one would abort on some programs.
# What XLA may leave to a library, as it does a product of matrices, in the text of a program.
_LIBRARY_CALL = re.compile(
    r"hlo\.(custom_call|sort|fft|convolution|rng|top_k|cholesky|triangular_solve|"
    r"dot_general.*-> tensor<\d+x\d+x)|f16"
)


def releases() -> list[str]:
    """The versions that decide which operations a model becomes."""
    return [VERSION, jax.__version__, numpyro.__version__]


def jax_is_running() -> bool:
    """Whether JAX has started a backend, and so its threads. It has no public function for that,
    but from then on it refuses a change to the number of CPU devices."""
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def ask_for_two_threads() -> None:
    """For XLA's pool, if that has not started. With one thread it would join loops that it leaves
    in pieces with any more, and their sums would round differently."""
    os.environ.setdefault("PJRT_NPROC", "2")


class Joining(IntEnum):
    """How much of a program of nested loops becomes one function on a CPU."""

    LOOPS = 0  # XLA's way: each loop that has no scatter and nothing worth a second thread
    WHOLE = 1  # all of it if that can be, and in any case with no operation split among threads
    FLAT = 2  # and no function for each loop inside that, which would be optimised at every level


def compiler_options(
    platform: str,
    large: bool,
    single: bool = False,
    joining: Joining = Joining.LOOPS,
    brief: bool = False,
) -> dict[str, Any]:
    """XLA's options for a program. A `large` one is a few operations on big arrays.

    Only that gains from XLA's library of CPU kernels. A call to the library keeps a loop from
    becoming one function, and in a long loop that several threads run, it leaks gigabytes.

    XLA would split each other sum into a tree of scalar loops, with a kernel for each level. Left
    whole, it is one vector loop, fused with its terms. Only `single` precision needs the tree.

    A `brief` program is a large one that is not worth LLVM's full effort.
    """
    if platform != "cpu" or large:
        return {"xla_backend_optimization_level": 1} if platform == "cpu" and brief else {}
    skipped = {
        "tree_reduction_rewriter": not single,
        "cpu-parallel-task-assigner": joining >= Joining.WHOLE,
        "small-while-loop-hoisting": joining == Joining.FLAT,
    }
    names = ",".join(name for name, is_skipped in skipped.items() if is_skipped)
    passes = {"xla_disable_hlo_passes": names} if names else {}
    return {"xla_cpu_experimental_ynn_fusion_type": "", **passes}


def as_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with a request that on a CPU XLA make one function of it."""

    def marked(*arguments: Any) -> Any:
        results, structure = jax.tree.flatten(jax.jit(function)(*arguments))
        results[:1] = set_xla_metadata(results[:1], xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(structure, results)

    marked.__name__ = function.__name__
    return marked if _JOINS else function


def joined(function: Callable[..., Any], leaves: list[Any], most: Joining) -> tuple[Any, Joining]:
    """The function lowered for a CPU, and how far it can be joined.

    XLA leaves it in pieces if it calls a library, or if a loop has two independent operations on
    256 kB each. Its inner loops then need their own functions, so the caller must rule out such
    operations before it asks for `FLAT`.
    """
    if not _JOINS:
        return jax.jit(function).lower(*leaves), Joining.LOOPS
    lowered = jax.jit(as_one(function)).lower(*leaves)
    is_flat = most == Joining.FLAT and not _LIBRARY_CALL.search(lowered.as_text())
    return lowered, Joining.FLAT if is_flat else Joining.WHOLE
