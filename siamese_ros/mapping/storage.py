"""Keyframe storage in SQLite, so that only the descriptors are resident in memory."""

import logging
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from siamese_ros.errors import SiameseRosError
from siamese_ros.geometry.absolute_pose import sample_depths
from siamese_ros.mapping import index_blocks, landmarks, records, schema
from siamese_ros.mapping.contents import describe_corruption
from siamese_ros.mapping.features import WORKING_SIDE_PX
from siamese_ros.mapping.index_blocks import BLOCK_SIZE, IndexBlock
from siamese_ros.mapping.integrity import REPAIR_HINT
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.mapping.migrations import KeyframeEncoder, open_map
from siamese_ros.mapping.reader import KeyT, ResultT
from siamese_ros.mapping.records import KeyframeRecord
from siamese_ros.mapping.schema import BLOCKS, ENCODINGS, KEYFRAMES, KEYPOINTS, READ_ERRORS, Table
from siamese_ros.mapping.writer import WriteBatch

log = logging.getLogger(__name__)


class KeyframeStore:
    """A map file, or a temporary database if `path` is None. Every row is validated when read.

    `encoder` recomputes features that are absent, corrupt or from another model. `next_id` is the
    id of the next keyframe. `has_graph_writes` is set by the first call of `write_graph_rows`,
    whose rows `load_rows` may omit until they are on disk.
    """

    def __init__(self, path: Path | None, read_only: bool, encoder: KeyframeEncoder) -> None:
        self.path, self.read_only, self.encoder = path, read_only, encoder
        self._keyframe_cache: dict[int, Keyframe] = {}
        self._corrupt_ids: dict[Table, set[int]] = {table: set() for table in schema.DATA_TABLES}
        self._logged_categories: set[str] = set()
        self._is_indexing = False  # Corruption warnings are deferred until indexing ends.
        self.next_id, self._session_id, self.has_graph_writes = 0, -1, False
        with ExitStack() as exit_stack:
            self._handle = open_map(path, read_only, self.encoder, exit_stack)
            self._writer = self._handle.writer
            if self._handle.has_tables:
                self.next_id = self._run_query(schema.read_next_id, KEYFRAMES.name)
                self._session_id = self._run_query(schema.read_next_id, "runs") - 1
                # Table `runs` has no checksums, and a session id must never be reused.
                if self.next_id and (last_row := self._read_row(KEYFRAMES, self.next_id - 1)):
                    self._session_id = max(self._session_id, records.decode_keyframe(last_row).run)
            self._initial_next_id = self.next_id
            # The finaliser also runs at exit, in case the program never closes its matcher.
            self._finaliser = weakref.finalize(self, exit_stack.pop_all().close)

    @property
    def diagnostic_message(self) -> str:
        """The current warnings and write error, joined by semicolons, or an empty string."""
        writer_error = self._writer.error_message if self._writer else ""
        return "; ".join(filter(None, (*self._get_warnings().values(), writer_error)))

    def _get_warnings(self) -> dict[str, str]:
        """Return the current warning messages by category."""
        handle, warnings = self._handle, {}
        if handle.corruption_message:
            warnings["corrupt_file"] = handle.corruption_message
        if message := describe_corruption(self.path, False, self._corrupt_ids):
            warnings["corrupt_rows"] = f"{message}; {REPAIR_HINT}"
        if handle.write_error:
            warnings["write_error"] = f"{handle.write_error}, so nothing is saved"
        if handle.lock and handle.lock.is_stale:
            message = f"the map {self.path} was deleted, moved or replaced while open"
            consequence = "" if self.read_only else ", so nothing is saved under that name"
            warnings["stale_path"] = message + consequence
        return warnings

    def _log_warnings(self) -> None:
        """Log one warning per category. The writer logs write errors itself."""
        for category, message in self._get_warnings().items():
            if category not in self._logged_categories:
                self._logged_categories.add(category)
                log.warning(message)

    def begin_session(self) -> int:
        """Allocate and return a new session id."""
        self._session_id += 1
        self._submit_batch(WriteBatch(session_ids=frozenset({self._session_id})))
        return self._session_id

    def insert_record(self, record: KeyframeRecord) -> bool:
        """Store `record`, whose keyframe id must be `next_id`. Return whether it was accepted."""
        keyframe = record.keyframe
        if is_accepted := self._submit_batch(WriteBatch(keyframes={keyframe.id: record})):
            self._keyframe_cache[keyframe.id], self.next_id = keyframe, keyframe.id + 1
        self._log_warnings()
        return is_accepted

    def set_sequence_index(self, keyframe_id: int, sequence_index: int) -> None:
        """Assign `sequence_index` to keyframe `keyframe_id`."""
        keyframe = self.get_keyframe(keyframe_id)
        self._keyframe_cache[keyframe_id] = replace(keyframe, place=sequence_index)
        self._submit_batch(WriteBatch(sequence_indices={keyframe_id: sequence_index}))

    def write_graph_rows(self, rows: dict[tuple[Table, int], tuple]) -> None:
        """Insert or replace pose graph `rows`, which are keyed by table and id."""
        self.has_graph_writes = True
        self._submit_batch(WriteBatch(graph_rows=rows))

    def load_rows(self, table: Table) -> list[tuple]:
        """Return the valid rows of the pose graph `table`."""
        try:
            rows = self._run_query(schema.read_all_rows, table) if self._handle.has_tables else []
        except READ_ERRORS:
            return self._load_rows_by_id(table)
        valid_rows = list(filter(table.is_valid_row, rows))
        if len(valid_rows) < len(rows):
            self._corrupt_ids[table] |= {row[0] for row in rows if not table.is_valid_row(row)}
            self._log_warnings()
        return valid_rows

    def _load_rows_by_id(self, table: Table) -> list[tuple]:
        try:
            row_ids = self._run_query(schema.estimate_id_range, table)
        except READ_ERRORS as error:
            message = f"cannot read the {table.name} of {self.path}: {error}; {REPAIR_HINT}"
            raise SiameseRosError(message) from error
        return list(filter(None, (self._read_row(table, row_id) for row_id in row_ids)))

    def _submit_batch(self, batch: WriteBatch) -> bool:
        return bool(self._writer and not self.read_only and self._writer.submit_batch(batch))

    def discard_temporary_data(self) -> None:
        """Free the contents of a temporary map. A map file is not modified."""
        if self._writer and not self._handle.reader and not self.read_only:
            self._writer.close()
            self._keyframe_cache.clear()

    def iter_index_blocks(self) -> Iterator[IndexBlock]:
        """Yield the index blocks of all saved keyframes, and save those that the file lacks."""
        self._is_indexing = True
        for block_id in range(-(-self.next_id // BLOCK_SIZE)):
            ids = index_blocks.get_id_range(block_id, self.next_id)
            saved_block = index_blocks.decode_block(self._read_block_row(block_id), self.encoder.id)
            if saved_block and not self._handle.full_check:
                block = saved_block
            else:
                block = IndexBlock.from_entries(self._iter_index_entries(ids))
            if len(block.ids):
                is_valid = all(
                    self._corrupt_ids[table].isdisjoint(ids) for table in (KEYFRAMES, ENCODINGS)
                )
                if not saved_block and is_valid and len(ids) == BLOCK_SIZE:
                    self._submit_batch(WriteBatch(blocks={block_id: block}))
                yield block
        self._is_indexing = False
        self._log_warnings()

    def _iter_index_entries(self, keyframe_ids: range) -> Iterator[tuple[int, int, np.ndarray]]:
        for keyframe_id in keyframe_ids:
            if row := self._read_row(KEYFRAMES, keyframe_id):
                descriptor = records.decode_descriptor(self._get_encoding_row(keyframe_id))
                yield keyframe_id, records.get_row_sequence_index(row), descriptor
            elif self._read_row(ENCODINGS, keyframe_id):
                self._mark_corrupt(KEYFRAMES, keyframe_id)

    def can_read(self, keyframe_id: int) -> bool:
        """Cache the metadata of the indexed `keyframe_id`. Return False if it is known corrupt."""
        is_cached = keyframe_id in self._keyframe_cache
        if not is_cached and (row := self._read_keyframe_row(keyframe_id)):
            self._keyframe_cache[keyframe_id] = records.decode_keyframe(row)
        return keyframe_id not in self._corrupt_ids[KEYFRAMES]

    def get_keyframe(self, keyframe_id: int) -> Keyframe:
        """Return the metadata of `keyframe_id`. Raise `KeyError` if it was never readable."""
        self.can_read(keyframe_id)
        return self._keyframe_cache[keyframe_id]

    def load_patches(self, keyframe_id: int) -> np.ndarray:
        """Return the patch descriptors (N, D) of `keyframe_id`."""
        return records.decode_patches(self._get_encoding_row(keyframe_id))

    def load_keypoints(self, keyframe_id: int) -> Keypoints:
        """Return the keypoints of `keyframe_id`. Compute and save any that the map lacks."""
        return landmarks.decode_keypoints(self._get_keypoint_row(keyframe_id))

    def save_triangulated_depths(
        self, keyframe_id: int, keypoints: Keypoints, depths_m: np.ndarray
    ) -> Keypoints:
        """Return the loaded `keypoints` with quantised `depths_m` (N,), saved unless all are 0."""
        row = landmarks.set_triangulated_depths(self._get_keypoint_row(keyframe_id), depths_m)
        if depths_m.any():
            self._save_keypoint_row(row)
        # `row` has other keypoints if the saved one has become corrupt since they were loaded.
        return replace(keypoints, depths_m=landmarks.decode_depths(row), is_triangulated=True)

    def _get_keypoint_row(self, keyframe_id: int) -> tuple:
        if self._writer and (row := self._writer.get_pending_keypoint_row(keyframe_id)):
            return row
        if record := self._get_pending_record(keyframe_id):
            return landmarks.make_keypoint_row(keyframe_id, record.keypoints)
        if row := self._read_row(KEYPOINTS, keyframe_id):
            return row
        grey, depth_mm = self.load_image(keyframe_id), self.load_depth_mm(keyframe_id)
        keypoints = self.encoder.extract_keypoints(grey, self._get_frame_id(keyframe_id))
        if depth_mm is not None:
            keypoints = replace(keypoints, depths_m=sample_depths(depth_mm, keypoints.points))
        row = landmarks.make_keypoint_row(keyframe_id, keypoints)
        self._save_keypoint_row(row)
        return row

    def _save_keypoint_row(self, row: tuple) -> None:
        """Queue `row` unless it replaces a corrupt one, whose links may free other rows' pages."""
        if self.can_read(row[0]) and row[0] not in self._corrupt_ids[KEYPOINTS]:
            self._submit_batch(WriteBatch(keypoint_rows={row[0]: row}))

    def load_image(self, keyframe_id: int) -> np.ndarray:
        """Return the working image of `keyframe_id` or, if corrupt, zeros, which match nothing."""
        if record := self._get_pending_record(keyframe_id):
            return records.decode_image(records.encode_jpeg(record.features.grey))
        if row := self._read_keyframe_row(keyframe_id):
            return records.decode_image(records.get_jpeg(row))
        keyframe = self._keyframe_cache.get(keyframe_id)
        if keyframe and keyframe.camera:
            return np.zeros((keyframe.camera.height, keyframe.camera.width), np.uint8)
        return np.zeros((WORKING_SIDE_PX, WORKING_SIDE_PX), np.uint8)

    def load_depth_mm(self, keyframe_id: int) -> np.ndarray | None:
        """Return the depth image of `keyframe_id` in millimetres, or None if it has none."""
        if record := self._get_pending_record(keyframe_id):
            return record.depth_mm
        png = (row := self._read_keyframe_row(keyframe_id)) and records.get_depth_png(row)
        return records.decode_image(png) if png else None

    def close(self) -> None:
        """Flush pending writes, and close the file."""
        if not self._finaliser.alive:
            return
        self._log_warnings()
        self._finaliser()
        write_error = self._handle.write_error
        if write_error and (self.next_id > self._initial_next_id or self.has_graph_writes):
            raise SiameseRosError(f"{write_error}; this session's additions were not saved")

    def _get_pending_record(self, keyframe_id: int) -> KeyframeRecord | None:
        return self._writer.get_pending_record(keyframe_id) if self._writer else None

    def _read_keyframe_row(self, keyframe_id: int) -> tuple | None:
        if not (row := self._read_row(KEYFRAMES, keyframe_id)):
            self._mark_corrupt(KEYFRAMES, keyframe_id)
        return row

    def _get_encoding_row(self, keyframe_id: int) -> tuple:
        if record := self._get_pending_record(keyframe_id):
            return records.make_encoding_row(keyframe_id, record.features)
        if row := self._read_row(ENCODINGS, keyframe_id):
            return row
        grey = self.load_image(keyframe_id)
        features = self.encoder.encode_image(grey, self._get_frame_id(keyframe_id))
        return records.make_encoding_row(keyframe_id, features)

    def _get_frame_id(self, keyframe_id: int) -> str:
        return self.get_keyframe(keyframe_id).frame_id if self.can_read(keyframe_id) else ""

    def _read_block_row(self, block_id: int) -> tuple | None:
        with suppress(*READ_ERRORS):  # An unreadable block is rebuilt from the keyframes.
            return self._run_query(BLOCKS.read_row, block_id)
        return None

    def _read_row(self, table: Table, row_id: int) -> tuple | None:
        try:
            return self._run_query(table.read_row, row_id)
        except sqlite3.ProgrammingError:  # The store is closed.
            raise
        except READ_ERRORS:
            self._mark_corrupt(table, row_id)
            return None

    def _run_query(
        self, query: Callable[[sqlite3.Connection, KeyT], ResultT], key: KeyT
    ) -> ResultT:
        if self._handle.reader:
            return self._handle.reader.run_query(query, key)
        return query(self._writer.db, key)  # type: ignore[union-attr]

    def _mark_corrupt(self, table: Table, row_id: int) -> None:
        self._corrupt_ids[table].add(row_id)
        if not self._is_indexing:
            self._log_warnings()
