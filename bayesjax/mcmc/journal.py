"""A checkpoint, as the journal of every chunk that the chains have run.

All else that a run does is a deterministic function of those chunks and the seed. So a run resumes
by starting afresh and reading them back, instead of computing them, until they run out.

The file is an SQLite database, whose transactions make each write atomic. It holds only JSON and
raw float64 numbers, so opening it runs no code.
"""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesjax.errors import Error

FORMAT = 1
_APPLICATION = 0x62616A78  # marks the file as ours


class Journal:
    """Each `recall` that finds nothing must be followed by one `record`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._recalled = os.fspath(path), 0
        with self._reading():
            self._file = sqlite3.connect(self._path, timeout=0)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise Error(
                f"The checkpoint {self._path!r} cannot be used ({error}). It may be another kind "
                "of file, or in use by another run. Choose another path."
            ) from error

    def open(self, identity: dict[str, Any]) -> dict[str, Any]:
        """The identity of the run that the file holds; this one, if the file is new."""
        with self._reading(), self._file as file:
            file.execute("PRAGMA locking_mode = EXCLUSIVE")
            file.execute("BEGIN EXCLUSIVE")
            if not file.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                file.execute(f"PRAGMA application_id = {_APPLICATION}")
                file.execute(f"PRAGMA user_version = {FORMAT}")
                file.execute("CREATE TABLE run (identity TEXT)")
                file.execute("CREATE TABLE chunks (occasion TEXT, shape TEXT, numbers BLOB)")
                file.execute("INSERT INTO run VALUES (?)", [json.dumps(identity)])
            if file.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
                raise sqlite3.DatabaseError("not a checkpoint")
            if file.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise Error(
                    f"{self._path!r} is from a newer release of bayesjax. Upgrade to resume it."
                )
            return json.loads(file.execute("SELECT identity FROM run").fetchone()[0])

    def recall(self, occasion: list[float]) -> np.ndarray | None:
        """The next stored chunk, which must have been run on the same occasion."""
        self._recalled += 1
        with self._reading():
            row = self._file.execute(
                "SELECT * FROM chunks WHERE rowid = ?", [self._recalled]
            ).fetchone()
        if row and json.loads(row[0]) != occasion:
            raise self.other_course()
        return np.frombuffer(row[2], "<f8").reshape(json.loads(row[1])) if row else None

    def other_course(self) -> Error:
        """The error for a stored chunk that this run would not have made."""
        return Error(
            f"The run in {self._path!r} took another course than this one, as it can with another "
            "model, hardware or library version. Resume it where it began, or delete it."
        )

    def record(self, occasion: list[float], rows: np.ndarray) -> None:
        values = json.dumps(occasion), json.dumps(rows.shape), rows.astype("<f8").tobytes()
        with self._reading(), self._file as file:
            file.execute("INSERT INTO chunks VALUES (?, ?, ?)", values)

    def close(self) -> None:
        self._file.close()
