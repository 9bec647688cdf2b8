"""Compiling and running: the cache of compiled code, and threads."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from bayesjax.runtime.compat import (
    Joining,
    ask_for_two_threads,
    compiler_options,
    jax_is_running,
    joined,
)
from bayesjax.runtime.errors import Error

_CACHED_PROGRAMS = 128  # a few megabytes each; a model that is fitted in every way needs about six

_cache: OrderedDict[Any, Future[Any]] = OrderedDict()
_cache_lock = threading.RLock()
_clock = threading.local()
_several_devices = threading.Lock()


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


if cores() == 1:
    ask_for_two_threads()


@functools.cache
def _pool(purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), f"bayesjax-{purpose}")


class _Fork:
    """A forked process has none of its parent's threads, so work handed to JAX's never returns."""

    def __init__(self) -> None:
        self._running = self._orphaned = False
        if hasattr(os, "register_at_fork"):  # Windows cannot fork.
            os.register_at_fork(before=self._before, after_in_child=self._after)

    def _before(self) -> None:
        self._running = self._running or jax_is_running()

    def _after(self) -> None:
        self._orphaned = self._running
        _pool.cache_clear()

    def refuse(self) -> None:
        if self._orphaned:
            raise Error(
                "This process was forked after JAX had started, and JAX would hang in it. Start "
                'workers with `multiprocessing.get_context("spawn")`, or fit many data sets in one '
                "process with `model.batch`."
            )


_fork = _Fork()


def in_parallel[T](
    function: Callable[[Any], T], items: Iterable[Any], worth: bool = True
) -> list[T]:
    """Map over threads, which run compiled code at the same time, if the calls are long enough to
    be `worth` the tenth of a millisecond that handing them over costs. Processes that work
    together must make their calls in one order, and so use no threads."""
    items = list(items)
    is_worker = threading.current_thread().name.startswith("bayesjax-run")
    if not worth or len(items) == 1 or is_worker or jax.distributed.is_initialized():
        return [function(item) for item in items]
    return list(_pool("run").map(function, items))


def compile_seconds() -> float:
    """The time that this thread has spent tracing and waiting for the compiler so far."""
    return getattr(_clock, "seconds", 0.0)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        _clock.seconds = compile_seconds() + time.perf_counter() - start


class Compiled:
    """`function`, compiled in the background for arguments shaped like `examples`.

    Code is cached by the function, which must be hashable, and by the structure of the arguments.
    Calls run in float64, whatever the user's settings, and return NumPy arrays. `large` is for
    a few operations on big arrays (see `compat.compiler_options`), `joining` for nested loops, and
    `brief` for code that takes far longer to compile than to run.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *examples: Any,
        large: bool = False,
        joining: Joining = Joining.LOOPS,
        brief: bool = False,
    ) -> None:
        _fork.refuse()
        leaves, treedef = jax.tree.flatten(examples)
        homes = tuple(leaf.sharding for leaf in leaves if getattr(leaf, "committed", False))
        # Calls that use several devices must reach them all in the same order.
        self._turn = _several_devices if any(home.num_devices > 1 for home in homes) else None
        key = (function, treedef, *((leaf.shape, leaf.dtype) for leaf in leaves), *homes)
        with _compiling(), _cache_lock, jax.enable_x64():
            if key not in _cache:
                # A new function, so that JAX's own caches die with the entry in ours.
                def flat(*leaves: Any) -> Any:
                    return (function(*jax.tree.unflatten(treedef, leaves)),)

                flat.__name__ = function.__name__
                _cache[key] = _compile(flat, leaves, homes, large, joining, brief)
                if len(_cache) > _CACHED_PROGRAMS:
                    _cache.popitem(last=False)
            _cache.move_to_end(key)
            self._future = _cache[key]

    def wait(self) -> Compiled:
        """Block until the code is ready. Call it before handing the code to other threads."""
        with _compiling():
            self._future.result()
        return self

    def __call__(self, *arguments: Any) -> Any:
        return jax.tree.map(np.asarray, self.start(*arguments))

    def start(self, *arguments: Any) -> Any:
        """Queue a call, and return JAX arrays that other compiled code can take at once. Waking
        JAX's thread takes longer than a small call, so queue all that you can before waiting."""
        _fork.refuse()
        executable, calls_back = (self if self._future.done() else self.wait())._future.result()
        setting = _x64_everywhere if calls_back else contextlib.nullcontext()
        with jax.enable_x64(), setting, self._turn or contextlib.nullcontext():
            result = executable(*jax.tree.leaves(arguments))[0]
            return jax.block_until_ready(result) if calls_back or self._turn else result


def call(function: Callable[..., Any], *arguments: Any, large: bool = False) -> Any:
    """Compile, unless that is done, and run at once."""
    return Compiled(function, *arguments, large=large)(*arguments)


def in_batches(
    function: Callable[..., Any], rows: Any, size: int, *shared: Any, **options: Any
) -> Any:
    """`function(rows, *shared)` for any number of rows, from code compiled for `size` of them.

    `rows` and the result are pytrees of arrays with one leading axis in common. The `options` are
    those of `Compiled`.
    """
    count = len(jax.tree.leaves(rows)[0])

    def batch(start: int) -> Any:
        if start + size <= count:
            return jax.tree.map(lambda array: array[start : start + size], rows)
        padded = np.minimum(np.arange(start, start + size), count - 1)
        return jax.tree.map(lambda array: array[padded], rows)

    example = batch(0)
    compiled = Compiled(function, example, *shared, **options)
    first = compiled(example, *shared)
    results = jax.tree.map(lambda array: np.empty((count, *array.shape[1:]), array.dtype), first)

    def fill(start: int) -> None:
        part = compiled(batch(start), *shared) if start else first
        for target, array in zip(jax.tree.leaves(results), jax.tree.leaves(part)):
            target[start : start + size] = array[: count - start]

    in_parallel(fill, range(0, count, size))
    return results


def _compile(
    function: Any, leaves: list[Any], homes: Any, large: bool, joining: Joining, brief: bool
) -> Future[Any]:
    """`homes` are the shardings of the arguments that are tied to devices."""
    platform = next(iter(homes[0].device_set if homes else jax.local_devices())).platform
    single = any(leaf.dtype == np.float32 for leaf in leaves)
    if joining and platform == "cpu" and not (homes or single):
        ready, joining = joined(function, leaves, joining)
    else:
        # Every process must be able to read the results.
        is_local = not homes or homes[0].is_fully_addressable
        shardings = None if is_local else homes[0].update(spec=jax.P())
        ready, joining = jax.jit(function, out_shardings=shardings).lower(*leaves), Joining.LOOPS
    options = compiler_options(platform, large, single, joining, brief)
    return _pool("compile").submit(lambda: (ready.compile(options), "_callback" in ready.as_text()))


class _Shared(contextlib.ContextDecorator):
    """A process-wide setting that holds from the first entry of any thread to the last exit."""

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._setting, self._held = setting, contextlib.ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        _fork.refuse()
        with self._lock:
            if not self._users:
                self._held.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.close()


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _global_x64() -> Iterator[None]:
    before = jax.enable_x64.get_global()
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


# The rounding of BLAS depends on its thread count, which would make draws depend on the number of
# cores, and its idle threads spin on the chains' cores.
serial_blas = _Shared(lambda: _blas().limit(limits=1))
# A model's Python callback may run on one of XLA's threads, which sees only the global setting.
_x64_everywhere = _Shared(_global_x64)


def enable_cache(path: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled code on disk, so that later processes skip compiling.

    This turns on JAX's persistent compilation cache for the whole process. Call it before the
    first fit. `path` defaults to `~/.cache/bayesjax`. The folder holds executable code, so
    nobody else should be able to write to it.
    """
    folder = os.path.expanduser(os.fspath("~/.cache/bayesjax" if path is None else path))
    os.makedirs(folder, mode=0o700, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
