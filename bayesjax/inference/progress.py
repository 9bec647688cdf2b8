"""A progress bar that appears only once a run has proved slow."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from bayesjax.runtime.options import require_flag

_PATIENCE = 0.5  # seconds


@contextlib.contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Callable[[int, int | None], None]]:
    """Yields `update(done, total)`, where a total of None means warm-up, whose length is open.

    By default the bar shows in terminals and notebooks, and not in logs.
    """
    if wanted is None:
        shown_from = (
            _PATIENCE if sys.stderr.isatty() or "ipykernel" in sys.modules else float("inf")
        )
    else:
        shown_from = 0.0 if require_flag("progress", wanted) else float("inf")
    bar: Any = None
    began: float | None = None

    def update(done: int, total: int | None) -> None:
        nonlocal bar, began
        began = began or time.perf_counter()
        if time.perf_counter() - began < shown_from:
            return
        if bar is None or bar.total != total or done < bar.n:
            from tqdm import tqdm

            if bar is not None:
                bar.close()
            label = "Sampling" if total else "Warming up"
            bar = tqdm(desc=label, total=total, initial=done, unit=" draws", leave=False)
        bar.update(done - bar.n)

    try:
        yield update
    finally:
        if bar is not None:
            bar.close()
