"""Opening of a map for a matcher: a corrupt file is rebuilt, and stale features are re-encoded."""

import errno
import logging
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from siamese_ros.errors import InputError, SiameseRosError
from siamese_ros.mapping import integrity, records, schema
from siamese_ros.mapping.contents import open_snapshot
from siamese_ros.mapping.features import DeepFeatures
from siamese_ros.mapping.file_lock import FileLock
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.mapping.reader import FileReader
from siamese_ros.mapping.schema import BLOCKS, ENCODINGS, KEYFRAMES, CorruptRowError
from siamese_ros.mapping.writer import FileWriter, TemporaryWriter

log = logging.getLogger(__name__)

MAX_FULL_CHECK_BYTES = 250 * 10**6  # The rows of a larger map are validated on first use.


@dataclass(frozen=True)
class KeyframeEncoder:
    """The `id` of a model and its masks, and the functions that compute a keyframe's features.

    Both take a working image and its camera's `frame_id`.
    """

    id: str
    encode_image: Callable[[np.ndarray, str], DeepFeatures]
    extract_keypoints: Callable[[np.ndarray, str], Keypoints]

    def save_encoding(self, db: sqlite3.Connection, keyframe_id: int) -> None:
        """Encode and save keyframe `keyframe_id`, unless its row is absent or corrupt."""
        with suppress(CorruptRowError):
            if row := KEYFRAMES.read_row(db, keyframe_id):
                grey = records.decode_image(records.get_jpeg(row))
                features = self.encode_image(grey, records.decode_keyframe(row).frame_id)
                ENCODINGS.write_row(db, records.make_encoding_row(keyframe_id, features), "REPLACE")


@dataclass(frozen=True)
class MapHandle:
    """An open map. `reader` is None for a temporary map, and `writer` for a read-only file.

    `write_error` is the reason why a temporary map substitutes for a file opened for writing.
    """

    writer: FileWriter | TemporaryWriter | None
    reader: FileReader | None = None
    lock: FileLock | None = None
    has_tables: bool = False
    full_check: bool = False
    corruption_message: str = ""
    write_error: str = ""


def open_map(
    path: Path | None, read_only: bool, encoder: KeyframeEncoder, exit_stack: ExitStack
) -> MapHandle:
    """Open the map at `path`, or a temporary map if it is None, until `exit_stack` closes."""
    if not path:
        return MapHandle(exit_stack.enter_context(closing(TemporaryWriter())))
    try:
        return _open_file(FileLock(path, read_only, exit_stack), read_only, encoder, exit_stack)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or path.exists():
            raise InputError(f"cannot open the map {path}: {error.strerror}") from error
        writer = exit_stack.enter_context(closing(TemporaryWriter()))
        return MapHandle(writer, write_error=f"cannot create the map {path}: {error.strerror}")
    except sqlite3.Error as error:
        raise SiameseRosError(f"cannot open the map {path}: {error}") from error


def _open_file(
    lock: FileLock, read_only: bool, encoder: KeyframeEncoder, exit_stack: ExitStack
) -> MapHandle:
    path, corruption_message, write_error = lock.path, "", ""
    full_check = path.stat().st_size <= MAX_FULL_CHECK_BYTES
    has_tables = read_only or not lock.is_empty
    if has_tables:
        db = _open_if_compatible(path, full_check, encoder.id)
    else:
        db = schema.open_connection(path, "ro")
    if not db and not read_only:
        try:
            corruption_message = _rebuild_if_corrupt(lock)
            with closing(FileWriter(lock, encoder.id)) as migration_writer:
                reencode_keyframes(migration_writer.db, encoder, path)
            db = schema.open_connection(path, "ro")
        except InputError:
            raise
        except (SiameseRosError, OSError, sqlite3.Error) as error:
            write_error = f"cannot write the map {path}: {error}"
    if not db:
        temporary_writer = exit_stack.enter_context(closing(TemporaryWriter()))
        corruption_message = _copy_map(path, temporary_writer, encoder) or corruption_message
        return MapHandle(
            writer=temporary_writer,
            lock=lock,
            has_tables=True,
            corruption_message=corruption_message,
            write_error=write_error,
        )
    writer = None if read_only else exit_stack.enter_context(closing(FileWriter(lock, encoder.id)))
    # The reader closes first, so that the writer has exclusive access when it closes.
    reader = exit_stack.enter_context(closing(FileReader(db, lock)))
    return MapHandle(writer, reader, lock, has_tables, full_check, corruption_message)


def _open_if_compatible(path: Path, full_check: bool, encoder_id: str) -> sqlite3.Connection | None:
    db = integrity.open_if_valid(path, full_check)
    if db and schema.read_encoder_id(db) != encoder_id:
        db.close()
        return None
    return db


def _rebuild_if_corrupt(lock: FileLock) -> str:
    """Rebuild a corrupt structure, which inserts could worsen. Return a warning, or ""."""
    with open_snapshot(lock.path) as snapshot:
        if not snapshot.has_corrupt_structure:
            return ""
        backup_path = lock.rebuild_file(snapshot)
    return f"{snapshot.corruption_message}; it has been rebuilt, and the old file is {backup_path}"


def _copy_map(path: Path, writer: TemporaryWriter, encoder: KeyframeEncoder) -> str:
    """Copy the map at `path` to `writer` and re-encode it. Return a corruption warning, or ""."""
    with open_snapshot(path) as snapshot:
        try:
            snapshot.copy_to(writer.db)
            reencode_keyframes(writer.db, encoder, path)
        except (OSError, sqlite3.Error) as error:
            cause = snapshot.corruption_message or f"the map {path} is from another model or mask"
            raise SiameseRosError(
                f"{cause}, and creating a temporary copy failed: {error}"
            ) from error
    message = snapshot.corruption_message
    return f"{message}; {integrity.REPAIR_HINT}" if message else ""


def reencode_keyframes(db: sqlite3.Connection, encoder: KeyframeEncoder, path: Path) -> None:
    """Re-encode all keyframes in `db` if its encoder id differs. `path` is only for logging."""
    if schema.read_encoder_id(db) == encoder.id:
        return
    log.info("re-encoding the keyframes of %s with encoder %s", path, encoder.id)
    with db:
        db.execute("BEGIN")
        db.execute(f"DELETE FROM {BLOCKS.name}")
        for (keyframe_id,) in db.execute("SELECT id FROM keyframes").fetchall():
            encoder.save_encoding(db, keyframe_id)
        db.execute("UPDATE encoder SET name = ?", (encoder.id,))
