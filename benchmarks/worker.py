"""Run an engine in a fresh process, and time its methods there.

The driver sends pickled calls down a pipe and the worker answers each with its value, its wall
time, the number of programs JAX compiled meanwhile, its warnings and its memory. The worker
sleeps between calls, so the driver can check answers without disturbing a timing. A call that
outlasts its limit is stopped by killing the worker's process group. Needs a POSIX system; memory
is read from /proc, and is NaN without it.
"""

import contextlib
import importlib
import math
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

# Below this many seconds, starting threads and lazy imports are a noticeable part of a first call.
SHORT_FIT = 3.0
# A fit this long is not repeated just to leave out a second or two of compiling.
LONG_FIT = 20.0
# Engines whose figure is indispensable are stopped only at this multiple of the cap.
PATIENCE = 10


class Failed(Exception):
    """The engine raised or died. The message starts with the name of its exception."""

    @property
    def kind(self) -> str:
        return str(self).partition(":")[0]

    @property
    def headline(self) -> str:
        return str(self).partition("\n")[0]


class Capped(Failed):
    """The call outlasted its limit, and the worker was stopped."""


class Reply(NamedTuple):
    value: Any
    seconds: float
    compilations: int
    warnings: list[str]  # Names of the categories.
    resident: float  # Bytes, now.
    peak: float  # Bytes, since the process began.
    core_seconds: float  # Of all threads.

    @property
    def counts_as_repeat(self) -> bool:
        """Whether a first call was so long that its one-off costs are not worth another call."""
        return self.seconds > (LONG_FIT if self.compilations else SHORT_FIT)


class Worker:
    """A process that hosts `benchmarks.engines.<module>`, with no compilation cache."""

    def __init__(self, module: str, python: str | None = None):
        self._module, self._python = module, python or sys.executable
        self._scratch = tempfile.TemporaryDirectory(prefix="benchmark-")
        self._spawn()

    def _spawn(self) -> None:
        scratch = self._scratch.name
        environment = os.environ | {
            "TMPDIR": scratch,
            "NUMBA_CACHE_DIR": scratch,
            "PYTENSOR_FLAGS": f"base_compiledir={scratch}",
        }
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        self._process = subprocess.Popen(
            [self._python, "-m", "benchmarks.worker"],
            cwd=Path(__file__).parent.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )

    def load(self, problem: Any, **options: Any) -> Reply:
        """Build the engine, replacing any earlier one. The first call's time is the imports'.

        A stopped worker starts again, and finds what its engine had compiled to disk.
        """
        if not self.alive:
            self._spawn()
        return self.call("load", self._module, problem, **options)

    def baseline(self, toy: Any, method: str, /, **kwargs: Any) -> float:
        """Resident bytes after a fit of a toy problem has loaded the compilers and libraries."""
        self.load(toy)
        return self.call(method, 0, **kwargs).resident

    def call(self, method: str, /, *args: Any, limit: float | None = None, **kwargs: Any) -> Reply:
        """Time one method of the engine, for at most `limit` seconds."""
        if not self.alive:
            raise Failed("Stopped: an earlier call ended the worker")
        try:
            _send((method, args, kwargs), self._process.stdin)
            if not select.select([self._process.stdout], [], [], limit)[0]:
                self._kill()
                raise Capped(f"Capped: not done in {limit:g} s")
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self._kill()
            if self._process.returncode == -signal.SIGPROF:  # The engine set itself a timer.
                raise Capped("Capped: out of CPU time") from None
            raise Failed(f"Crash: exit status {self._process.returncode}") from None
        if isinstance(answer, str):
            raise Failed(answer)
        return Reply(*answer)

    def call_compiled(self, method: str, /, *args: Any, **kwargs: Any) -> Reply:
        """Like `call`, but made again if JAX had to compile something, unless it is slow."""
        reply = self.call(method, *args, **kwargs)
        if reply.compilations and reply.seconds < LONG_FIT:
            reply = self.call(method, *args, **kwargs)
        return reply

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def _kill(self) -> None:
        if self.alive:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process.stdout.close()
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()

    def close(self) -> None:
        self._kill()
        self._scratch.cleanup()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _send(message: Any, pipe: Any) -> None:
    # Protocol 5 streams arrays without a second copy, which would count towards peak memory.
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def _memory() -> list[float]:
    """Resident bytes, now and at the peak. `getrusage` would inherit the driver's peak."""
    status = Path("/proc/self/status")
    if not status.exists():
        return [math.nan, math.nan]
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
    return [1024.0 * int(fields[key].split()[0]) for key in ("VmRSS", "VmHWM")]


def _core_time() -> float:
    """CPU seconds of all threads, and of the compilers that have run as child processes."""
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


class _Host:
    """The worker's side of the pipe."""

    def __init__(self) -> None:
        self.engine = None
        self.compilations = 0

    def load(self, module: str, problem: Any, **options: Any) -> None:
        first = self.engine is None
        engine = importlib.import_module(f"benchmarks.engines.{module}").Engine
        self.engine = engine(problem, **options)
        if first and "jax" in sys.modules:
            sys.modules["jax"].monitoring.register_event_duration_secs_listener(self._count)

    def _count(self, event: str, seconds: float, **_: Any) -> None:
        self.compilations += event.endswith("backend_compile_duration")

    def answer(self, method: str, args: tuple, kwargs: dict) -> tuple | str:
        self.compilations = 0
        try:
            function = self.load if method == "load" else getattr(self.engine, method)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                start, core_start = time.perf_counter(), _core_time()
                value = function(*args, **kwargs)
                seconds, core = time.perf_counter() - start, _core_time() - core_start
        except Exception as error:  # Reported to the driver, which shows it in the tables.
            if os.environ.get("BENCHMARK_TRACEBACKS"):
                traceback.print_exc()
            return f"{type(error).__name__}: {error}"
        categories = sorted({warning.category.__name__ for warning in caught})
        return value, seconds, self.compilations, categories, *_memory(), core


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an engine prints must not land among the replies.
    host = _Host()
    with contextlib.suppress(EOFError):
        while True:
            _send(host.answer(*pickle.load(sys.stdin.buffer)), replies)


if __name__ == "__main__":
    serve()
