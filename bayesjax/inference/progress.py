"""A progress bar that appears only once a run has proved slow."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from bayesjax.runtime.options import require_flag

_PATIENCE, _REFRESH = 0.5, 0.2  # seconds


class _Bar:
    """A thread draws it, since the run itself may be waiting for the compiler."""

    def __init__(self, delay: float) -> None:
        self._state: tuple[str, int, int | None] = ("Compiling and finding a start", 0, None)
        self._delay, self._ended = delay, threading.Event()
        self._thread = threading.Thread(target=self._draw, name="bayesjax-progress")
        self._thread.start()

    def update(self, done: int, total: int | None) -> None:
        self._state = ("Sampling" if total else "Warming up", done, total)

    def _draw(self) -> None:
        if self._delay and self._ended.wait(self._delay):
            return
        from tqdm import tqdm

        bar: Any = None
        while True:
            is_last, (label, done, total) = self._ended.is_set(), self._state
            if bar is None or (bar.desc, bar.total) != (label, total) or done < bar.n:
                if bar is not None:
                    bar.close()
                form = None if done else "{desc} [{elapsed}]"
                bar = tqdm(None, label, total, False, initial=done, unit=" draws", bar_format=form)
            bar.update(done - bar.n)
            bar.refresh()
            if is_last:
                return bar.close()
            self._ended.wait(_REFRESH)

    def close(self) -> None:
        self._ended.set()
        self._thread.join()


@contextlib.contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Callable[[int, int | None], None]]:
    """Yields `update(done, total)`, where a total of None means warm-up, whose length is open.

    By default the bar shows in terminals and notebooks, and not in logs.
    """
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not (is_watched if wanted is None else require_flag("progress", wanted)):
        yield lambda done, total: None
        return
    with contextlib.closing(_Bar(0.0 if wanted else _PATIENCE)) as bar:
        yield bar.update
