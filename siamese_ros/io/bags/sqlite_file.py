"""The reader of the SQLite files of ROS 2 bags."""

import sqlite3
from array import array
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from siamese_ros.io.bags.records import BagFile, Channel, summarise_error


class SqliteFile(BagFile):
    """A reader that fetches messages by row ID, so that a corrupt page affects only its rows."""

    def __init__(self, path: Path, display_path: Path) -> None:
        super().__init__(path, display_path)
        with closing(self._open_database()) as database:
            topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
            self._channels = {row[0]: Channel.from_metadata(*map(str, row[1:])) for row in topics}
            index = self._build_index(database)
        self._row_ids, self._topic_ids, _ = index[np.argsort(index[:, 2], kind="stable")].T
        for topic_id, channel in self._channels.items():
            self.message_counts[channel] += int(np.count_nonzero(self._topic_ids == topic_id))

    def _open_database(self) -> sqlite3.Connection:
        # After a crash the latest messages are in the write-ahead log, which `immutable` ignores.
        mode = "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
        uri = f"{self.path.resolve().as_uri()}?{mode}"
        database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        database.execute("PRAGMA writable_schema = ON")  # otherwise a truncated file is rejected
        return database

    def _build_index(self, database: sqlite3.Connection) -> np.ndarray:
        """Return (N, 3) row IDs, topic IDs and timestamps. Skip corruption in growing steps."""
        index, last_row_id, step = array("q"), -1, 1
        while step < 2**32:
            try:
                query = "SELECT id, topic_id, timestamp FROM messages WHERE id >= ? ORDER BY id"
                for row in database.execute(query, [last_row_id + step]):
                    if row[0] <= last_row_id:
                        raise sqlite3.DatabaseError(f"row ID {row[0]} follows {last_row_id}")
                    index += array("q", row)
                    last_row_id, step = row[0], 1
                break
            except (sqlite3.DatabaseError, TypeError, OverflowError) as error:
                self._report_database_error(error)
                step += step // 8 + 1
        return np.array(index, np.int64).reshape(-1, 3)

    def read_serialised(self, topics: Collection[str]) -> Iterator[tuple[Channel, bytes]]:
        requested_ids = [
            topic_id for topic_id, channel in self._channels.items() if channel.topic in topics
        ]
        mask = np.isin(self._topic_ids, requested_ids)
        with closing(self._open_database()) as database:
            for row_id, topic_id in zip(self._row_ids[mask], self._topic_ids[mask], strict=True):
                try:
                    query = "SELECT CAST(data AS BLOB) FROM messages WHERE id = ?"
                    (data,) = database.execute(query, [int(row_id)]).fetchone()
                except (sqlite3.DatabaseError, TypeError) as error:
                    self._report_database_error(error)
                    data = None
                yield self._channels[topic_id], data or b""

    def _report_database_error(self, error: Exception) -> None:
        self._report_corruption(f"is truncated or corrupt ({summarise_error(error)})")
