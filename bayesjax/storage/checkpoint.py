"""The file of a checkpoint: a list of records, each with a checksum.

It is an SQLite database, whose transactions make each write atomic. A record is JSON and NumPy
arrays, so opening it runs no code.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesjax.runtime.errors import Error

FORMAT = 2
_APPLICATION = 0x62616A78  # marks the file as ours
_INSERT = "INSERT INTO records (rowid, kind, checksum, payload) VALUES (?, ?, ?, ?)"


def _encoded(value: Any) -> bytes:
    arrays, buffer = list[np.ndarray](), io.BytesIO()

    def reference(array: Any) -> dict[str, int]:
        arrays.append(np.asarray(array))
        return {"$array": len(arrays)}

    text = json.dumps(value, default=reference).encode()
    np.savez(buffer, np.frombuffer(text, np.uint8), *arrays, allow_pickle=False)
    return buffer.getvalue()


def _decoded(payload: bytes) -> Any:
    with np.load(io.BytesIO(payload)) as arrays:
        return json.loads(
            arrays["arr_0"].tobytes(),
            object_hook=lambda own: arrays[f"arr_{own['$array']}"][()] if "$array" in own else own,
        )


def _checksum(number: int, kind: Any, payload: bytes) -> bytes:
    """It covers the record's place too, so that a gap shows."""
    return hashlib.sha256(f"{number} {kind} ".encode() + payload).digest()


class Checkpoint:
    """Only `write` changes the file. Only the records before any damage count; `damaged` is the
    number of the rest."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.damaged, self._kinds = os.fspath(path), 0, list[str]()
        with self._errors():
            self._file = sqlite3.connect(self.path, timeout=0, isolation_level=None)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise Error(
                f"The checkpoint {self.path!r} cannot be used ({error}). It may be damaged, "
                "another kind of file, or in use by another run. It is left as it is. Choose "
                "another path."
            ) from error

    def query(self, statement: str, *values: Any) -> Iterator[Any]:
        with self._errors():
            yield from self._file.execute(statement, values)

    def _value(self, statement: str, *values: Any) -> Any:
        return [*self.query(statement, *values)][0][0]  # noqa: RUF015  (ends the statement)

    def open(self) -> int | None:
        """Lock the file, check its records, and return its format, or None if it is new."""
        with self._errors():
            self._file.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            if not self._value("SELECT count(*) FROM sqlite_master"):
                return None
            if self._value("PRAGMA application_id") != _APPLICATION:
                raise sqlite3.DatabaseError("not a checkpoint")
            if (version := self._value("PRAGMA user_version")) > FORMAT:
                raise Error(
                    f"{self.path!r} is from a newer release of bayesjax. Upgrade to resume it."
                )
            if self._value("PRAGMA quick_check(1)") != "ok":
                raise sqlite3.DatabaseError("its structure is damaged")
            if version == FORMAT:
                self._verify()
        return version

    def _verify(self) -> None:
        rows = "SELECT rowid, kind, checksum, CAST(payload AS BLOB) FROM records ORDER BY rowid"
        for number, kind, checksum, payload in self.query(rows):
            is_next = number == len(self._kinds) + 1 and not self.damaged
            if is_next and checksum == _checksum(number, kind, payload or b""):
                self._kinds.append(kind)
            else:
                self.damaged += 1
        if not self._kinds:
            raise sqlite3.DatabaseError("its first record is damaged")

    def read(self, kind: str, last: bool = False) -> Iterator[Any]:
        """The sound records of a kind, in order, or only the `last` of them."""
        numbers = [number for number, own in enumerate(self._kinds, 1) if own == kind]
        for number in numbers[-1:] if last else numbers:
            yield _decoded(self._value("SELECT payload FROM records WHERE rowid = ?", number))

    def write(self, *records: tuple[str, Any]) -> None:
        """Append (kind, value) pairs, all or none, in place of any damaged records. The first
        write also replaces the contents of a file of format 1."""
        with self._errors(), self._file as file:
            file.execute("BEGIN")
            if not self._kinds:
                file.execute(f"PRAGMA application_id = {_APPLICATION}")
                file.execute(f"PRAGMA user_version = {FORMAT}")
                file.execute("DROP TABLE IF EXISTS run")
                file.execute("DROP TABLE IF EXISTS chunks")
                file.execute("CREATE TABLE records (kind TEXT, checksum BLOB, payload BLOB)")
            file.execute("DELETE FROM records WHERE rowid > ?", [len(self._kinds)])
            for number, (kind, value) in enumerate(records, len(self._kinds) + 1):
                payload = _encoded(value)
                file.execute(_INSERT, (number, kind, _checksum(number, kind, payload), payload))
        self._kinds += [kind for kind, _ in records]

    def close(self) -> None:
        self._file.close()
