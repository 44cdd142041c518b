"""Map writers: asynchronous for a map file, and synchronous for a temporary map."""

import logging
import operator
import os
import sqlite3
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from siamese_ros.errors import SiameseRosError
from siamese_ros.mapping import index_blocks, landmarks, records, schema
from siamese_ros.mapping.file_lock import FileLock, is_same_file
from siamese_ros.mapping.index_blocks import BLOCK_SIZE, IndexBlock
from siamese_ros.mapping.integrity import REPAIR_HINT, get_sidecar_path
from siamese_ros.mapping.records import KeyframeRecord
from siamese_ros.mapping.schema import (
    BLOCKS,
    ENCODINGS,
    KEYFRAMES,
    KEYPOINTS,
    CorruptRowError,
    Table,
)

log = logging.getLogger(__name__)

_MAX_PENDING_COUNT = 64  # of keyframes, and separately of keypoint rows
_RETRY_INTERVAL_S = 1.0


@dataclass(frozen=True)
class WriteBatch:
    """New sessions, new keyframes, updated sequence indices and missing index blocks, by id.

    `keypoint_rows` by id, and `graph_rows` by table and id, replace any existing rows.
    """

    session_ids: frozenset[int] = frozenset()
    keyframes: dict[int, KeyframeRecord] = field(default_factory=dict)
    sequence_indices: dict[int, int] = field(default_factory=dict)
    blocks: dict[int, IndexBlock] = field(default_factory=dict)
    keypoint_rows: dict[int, tuple] = field(default_factory=dict)
    graph_rows: dict[tuple[Table, int], tuple] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def merge_with(self, newer: "WriteBatch") -> "WriteBatch":
        """Return the union of both batches. Entries of `newer` take precedence."""
        return WriteBatch(*map(operator.or_, vars(self).values(), vars(newer).values()))

    def commit_to(self, db: sqlite3.Connection) -> None:
        """Write everything except `blocks` and `keypoint_rows` to `db` in one transaction.

        `keypoint_rows` follow in another. They can be recomputed, so a failure only drops them.
        """
        with db:
            db.execute("BEGIN")
            db.executemany("INSERT OR IGNORE INTO runs VALUES (?)", zip(self.session_ids))
            for keyframe_id, record in self.keyframes.items():
                KEYFRAMES.write_row(db, record.make_keyframe_row())
                ENCODINGS.write_row(db, records.make_encoding_row(keyframe_id, record.features))
                keypoint_row = landmarks.make_keypoint_row(keyframe_id, record.keypoints)
                KEYPOINTS.write_row(db, keypoint_row, "REPLACE")
            for keyframe_id, sequence_index in self.sequence_indices.items():
                with suppress(CorruptRowError):  # A new checksum would mask the corruption.
                    if row := KEYFRAMES.read_row(db, keyframe_id):
                        row = KEYFRAMES.replace_columns(row, place=sequence_index)
                        KEYFRAMES.write_row(db, row, "REPLACE")
                db.execute(f"DELETE FROM {BLOCKS.name} WHERE id = ?", (keyframe_id // BLOCK_SIZE,))
            for (table, _), graph_row in self.graph_rows.items():
                table.write_row(db, graph_row, "REPLACE")
        with suppress(*schema.READ_ERRORS), db:
            db.execute("BEGIN")
            for keypoint_row in self.keypoint_rows.values():
                KEYPOINTS.write_row(db, keypoint_row, "REPLACE")


class FileWriter:
    """A background writer, so that frame processing does not block on disk I/O.

    Failed writes are retried, and `error_message` is non-empty until one succeeds.
    """

    def __init__(self, lock: FileLock, encoder_id: str) -> None:
        self.error_message = ""
        self.db = schema.open_connection(lock.path)
        self._lock, self._encoder_id = lock, encoder_id
        self._sidecar_stats: dict[Path, os.stat_result] = {}
        self._queued = self._in_flight = WriteBatch()
        self._is_closing = False
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._run_write_loop, daemon=True)
        self._set_error(self._write_batch(WriteBatch()))
        self._thread.start()

    def get_pending_record(self, keyframe_id: int) -> KeyframeRecord | None:
        """Return the record of `keyframe_id` if it has not been written yet."""
        with self._condition:
            queued_record = self._queued.keyframes.get(keyframe_id)
            return queued_record or self._in_flight.keyframes.get(keyframe_id)

    def get_pending_keypoint_row(self, keyframe_id: int) -> tuple | None:
        """Return the latest replacement keypoint row of `keyframe_id` that is not written yet."""
        with self._condition:
            queued_row = self._queued.keypoint_rows.get(keyframe_id)
            return queued_row or self._in_flight.keypoint_rows.get(keyframe_id)

    def submit_batch(self, batch: WriteBatch) -> bool:
        """Queue `batch` once there is capacity. Return False if there is none and writes fail."""
        with self._condition:
            self._condition.wait_for(lambda: self._has_capacity(batch) or self.error_message)
            if not self._has_capacity(batch):
                return False
            self._queued = self._queued.merge_with(batch)
            self._condition.notify_all()
        return True

    def _has_capacity(self, batch: WriteBatch) -> bool:
        get_rows = operator.attrgetter("keyframes" if batch.keyframes else "keypoint_rows")
        pending_count = len(get_rows(self._queued)) + len(get_rows(self._in_flight))
        return not get_rows(batch) or pending_count < _MAX_PENDING_COUNT

    def close(self) -> None:
        """Flush the queue and leave WAL mode, so that the single file opens on read-only media."""
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        self._thread.join()
        is_stale = self._lock.is_stale
        with suppress(sqlite3.Error):  # A reader is still connected, or the disk is full.
            self.db.execute("PRAGMA wal_checkpoint" if is_stale else "PRAGMA journal_mode = DELETE")
        self.db.close()
        for path, file_stat in self._sidecar_stats.items():
            if is_stale and is_same_file(file_stat, path):
                path.unlink()  # SQLite would otherwise apply it to a new map at the same path.
        if self._queued.keyframes or self._queued.graph_rows:
            unsaved = "keyframes" if self._queued.keyframes else "poses"
            raise SiameseRosError(f"{self.error_message}; the latest {unsaved} were not saved")

    def _run_write_loop(self) -> None:
        is_last_batch = False
        while not is_last_batch:
            with self._condition:
                if self.error_message:
                    self._condition.wait_for(lambda: self._is_closing, _RETRY_INTERVAL_S)
                self._condition.wait_for(lambda: self._queued or self._is_closing)
                self._in_flight, self._queued = self._queued, WriteBatch()
                is_last_batch = self._is_closing
            error_message = self._write_batch(self._in_flight) if self._in_flight else ""
            with self._condition:
                self._set_error(error_message)
                if error_message:
                    self._queued = replace(self._in_flight, blocks={}).merge_with(self._queued)
                self._in_flight = WriteBatch()
                self._condition.notify_all()

    def _set_error(self, message: str) -> None:
        if message and not self.error_message:
            log.error(message)
        self.error_message = message

    def _write_batch(self, batch: WriteBatch) -> str:
        """Write `batch`, and return an error message, which is empty on success."""
        try:
            if not self._sidecar_stats:
                self._initialise_database()
            batch.commit_to(self.db)
        except (*schema.READ_ERRORS, OSError) as error:
            hint = f"; {REPAIR_HINT}" if "malformed" in str(error) else ""
            return f"cannot write the map {self._lock.path}: {error}{hint}"
        modified_ids = (*batch.keyframes, *batch.sequence_indices)
        block_ids = {keyframe_id // BLOCK_SIZE for keyframe_id in modified_ids}
        index_blocks.save_blocks(self.db, block_ids, batch.blocks)
        with suppress(sqlite3.Error):  # The batch is already committed to the WAL.
            self.db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # Keeps the main file complete.
        return ""

    def _initialise_database(self) -> None:
        if self._lock.is_stale:
            raise sqlite3.OperationalError("the file was deleted, moved or replaced")
        schema.create_tables(self.db, self._encoder_id)
        self.db.execute("PRAGMA journal_mode = WAL")  # Writes then never block reads.
        self.db.execute("PRAGMA schema_version")  # Creates the WAL.
        paths = (get_sidecar_path(self._lock.path, suffix) for suffix in ("-wal", "-shm"))
        self._sidecar_stats = {path: path.stat() for path in paths}


class TemporaryWriter:
    """A writer to a lazily created, unlinked file, which is freed however the process exits.

    SQLite's built-in temporary databases defer writes, and become corrupt if one then fails.
    """

    def __init__(self) -> None:
        self.error_message = ""
        self._db: sqlite3.Connection | None = None
        self._has_tables = False

    @property
    def db(self) -> sqlite3.Connection:
        """The read-write connection, opened on first access."""
        if not self._db:
            paths = (os.getenv("SQLITE_TMPDIR"), os.getenv("TMPDIR"), "/var/tmp")
            directory = next((path for path in paths if path and os.access(path, os.W_OK)), None)
            with tempfile.NamedTemporaryFile(dir=directory) as file:
                db = schema.open_connection(Path(file.name))
                db.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF")
            self._db = db
        return self._db

    def get_pending_record(self, keyframe_id: int) -> None:
        """Return None, because writes are synchronous."""

    get_pending_keypoint_row = get_pending_record

    def submit_batch(self, batch: WriteBatch) -> bool:
        """Write `batch` immediately. Return False if that fails, as on a full disk."""
        try:
            if not self._has_tables:
                schema.create_tables(self.db, "")
                self._has_tables = True
            batch.commit_to(self.db)
        except (*schema.READ_ERRORS, OSError) as error:
            if not self.error_message:
                log.error("cannot write the temporary map: %s", error)
            self.error_message = (
                f"cannot write the temporary map, so no keyframes are added: {error}"
            )
            return False
        if batch.keyframes:
            self.error_message = ""
        return True

    def close(self) -> None:
        """Free the file. Further use of the writer creates an empty one."""
        if self._db:
            self._db.close()
        self._db, self._has_tables, self.error_message = None, False, ""
