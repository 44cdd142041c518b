"""A map reader that tolerates an unlinked file and an inaccessible write-ahead log (WAL)."""

import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from siamese_ros.mapping import schema
from siamese_ros.mapping.file_lock import FileLock

KeyT = TypeVar("KeyT")
ResultT = TypeVar("ResultT")


class FileReader:
    """The owner of `db`, a read-only connection to the file of `lock`."""

    def __init__(self, db: sqlite3.Connection, lock: FileLock) -> None:
        self._db, self._lock = db, lock
        # The fallback connection is opened now, while the path still refers to the file.
        self._immutable_db = schema.open_connection(lock.path, "ro", immutable=True)
        self._has_open_wal = False
        with suppress(sqlite3.OperationalError):
            db.execute("PRAGMA schema_version").fetchall()  # Opens the WAL, if there is one.
            self._has_open_wal = db.execute("PRAGMA journal_mode").fetchall() == [("wal",)]

    def run_query(self, query: Callable[[sqlite3.Connection, KeyT], ResultT], key: KeyT) -> ResultT:
        """Return `query(db, key)`, with an immutable connection if the WAL is unusable."""
        if not self._has_open_wal and self._lock.is_stale:
            # SQLite locates the WAL by path, and would open that of a new map at the same path.
            return query(self._immutable_db, key)
        try:
            return query(self._db, key)
        except sqlite3.OperationalError:  # A lock or a full disk makes the WAL inaccessible.
            if self._lock.is_stale:
                raise
        with closing(schema.open_connection(self._lock.path, "ro", immutable=True)) as db:
            return query(db, key)

    def close(self) -> None:
        """Close both connections."""
        self._db.close()
        self._immutable_db.close()
