"""Snapshots of a map file, which recover and copy its valid rows even if the file is corrupt."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from siamese_ros.errors import InputError, SiameseRosError
from siamese_ros.mapping import index_blocks, integrity, landmarks, records, schema
from siamese_ros.mapping.pages import PageReader
from siamese_ros.mapping.schema import (
    CONSTRAINTS,
    DATA_TABLES,
    ENCODINGS,
    GRAPH_TABLES,
    KEYFRAMES,
    KEYPOINTS,
    NO_KEYFRAME,
    POSES,
    CorruptRowError,
    Table,
)

RowSource = Callable[[Table], Iterable[tuple]]


class MapSnapshot:
    """A consistent read-only state of a map, isolated from concurrent writes.

    `corrupt_ids` contains the ids of the corrupt rows detected so far, by table. If `db` is None,
    the structure is corrupt: rows are recovered from raw pages, and `version` is None.
    """

    def __init__(self, path: Path, db: sqlite3.Connection | None, pages: PageReader) -> None:
        self.path, self.has_corrupt_structure = path, db is None
        self.corrupt_ids: dict[Table, set[int]] = {table: set() for table in DATA_TABLES}
        self._db, self._pages = db, pages
        self._cells: dict[Table, dict[int, tuple[int, int]]] = {table: {} for table in DATA_TABLES}
        self.encoder_id, self._next_session_id = "", 0
        self.version = schema.read_format_version(db) if db else None
        if db:
            db.execute("BEGIN")
            self.encoder_id = schema.read_encoder_id(db)
            self._next_session_id = schema.read_next_id(db, "runs")
            self._ids = {table: schema.read_row_ids(db, table) for table in DATA_TABLES}
        else:
            self._scan_cells()
            self._ids = {table: sorted(cells) for table, cells in self._cells.items()}
        self.corrupt_ids[KEYFRAMES] = set(self._ids[ENCODINGS]) - set(self._ids[KEYFRAMES])

    def _scan_cells(self) -> None:
        for cell in self._pages.iter_cells():
            match self._pages.read_cell(*cell):
                case (1, str(encoder_id)):
                    self.encoder_id = self.encoder_id or encoder_id
                case (row_id, None, *columns):
                    for table in DATA_TABLES:
                        if table.is_valid_row((row_id, *columns)):
                            self._register_cell(table, row_id, cell)

    def _register_cell(self, table: Table, row_id: int, cell: tuple[int, int]) -> None:
        """Record `cell` as the location of row `row_id`, unless it may be a stale graph row.

        A superseded row still has a valid checksum. Loop closures rewrite poses, and triangulation
        rewrites a keypoint row once, so a triangulated row is the newer one.
        """
        if table is KEYPOINTS and landmarks.is_triangulated_row(self._read_cell_row(cell)):
            self._cells[table][row_id] = cell
        elif table not in GRAPH_TABLES:
            self._cells[table].setdefault(row_id, cell)
        elif self._pages.is_live_cell(*cell):
            first = self._cells[table].setdefault(row_id, cell)
            if first != cell and self._pages.read_cell(*first) != self._pages.read_cell(*cell):
                self.corrupt_ids[table].add(row_id)

    def iter_rows(self, table: Table) -> Iterator[tuple]:
        """Yield the valid rows of `table` in id order, and add the rest to `corrupt_ids`."""
        for row_id in self._ids[table]:
            try:
                yield self._read_row(table, row_id)
            except schema.READ_ERRORS:
                self.corrupt_ids[table].add(row_id)

    def iter_keyframes_with_depth(self) -> Iterator[tuple]:
        """Yield the valid rows of `keyframes`, with stereo depths as a sparse `depth_png`."""
        for row in self.iter_rows(KEYFRAMES):
            with suppress(*schema.READ_ERRORS):  # The keypoint row may be absent or corrupt.
                if not records.get_depth_png(row) and landmarks.has_sensor_depths(
                    keypoint_row := self._read_row(KEYPOINTS, row[0])
                ):
                    png = landmarks.render_depth_png(landmarks.decode_keypoints(keypoint_row))
                    row = KEYFRAMES.replace_columns(row, depth_png=png)
            yield row

    def count_rows(self, table: Table) -> int:
        """Return the row count of `table`, including corrupt rows."""
        return len(self._ids[table])

    def _read_cell_row(self, cell: tuple[int, int]) -> tuple:
        values = self._pages.read_cell(*cell)
        return values[:1] + values[2:]  # The id's own column is None.

    def _read_row(self, table: Table, row_id: int) -> tuple:
        if self._db:
            row = table.read_row(self._db, row_id) or ()
        else:
            cell = self._cells[table].get(row_id)
            row = self._read_cell_row(cell) if cell else ()
            row = row if table.is_valid_row(row) else ()
        if not row or (table in GRAPH_TABLES and row_id in self.corrupt_ids[table]):
            raise CorruptRowError
        return row

    def copy_to(self, db: sqlite3.Connection, row_source: RowSource | None = None) -> int:
        """Fill the empty `db` from `row_source` or this snapshot. Return the keyframe count."""
        row_source = row_source or self.iter_rows
        schema.create_tables(db, self.encoder_id)
        keyframe_ids = set()
        session_ids = {self._next_session_id - 1} if self._next_session_id > 0 else set()
        with db:
            db.execute("BEGIN")
            for row in row_source(KEYFRAMES):
                KEYFRAMES.write_row(db, row)
                keyframe_ids.add(row[0])
                session_ids.add(records.decode_keyframe(row).run)
            for table in schema.FEATURE_TABLES:
                for row in row_source(table):
                    if row[0] in keyframe_ids:
                        table.write_row(db, row)
            for row in row_source(POSES):
                if records.get_pose_keyframe_id(row) not in keyframe_ids:
                    # The id of a dropped keyframe may be reused.
                    row = POSES.replace_columns(row, keyframe=NO_KEYFRAME)
                POSES.write_row(db, row)
            for row in row_source(CONSTRAINTS):
                CONSTRAINTS.write_row(db, row)
            db.executemany("INSERT INTO runs VALUES (?)", zip(session_ids))
            block_ids = {keyframe_id // index_blocks.BLOCK_SIZE for keyframe_id in keyframe_ids}
            index_blocks.save_blocks(db, block_ids, {})
        return len(keyframe_ids)

    def save_as(self, path: Path) -> int:
        """Copy the map to `path`, a new file that is not yet shared. Return the keyframe count."""
        with self.open_output(path) as db:
            return self.copy_to(db)

    @contextmanager
    def open_output(self, path: Path) -> Iterator[sqlite3.Connection]:
        """Open `path` to receive this map's rows. No other connection may use the file yet."""
        path.touch()
        try:
            with closing(schema.open_connection(path)) as db:
                db.execute("PRAGMA journal_mode = MEMORY")
                yield db
        except sqlite3.Error as error:
            raise SiameseRosError(f"cannot write a copy of the map {self.path}: {error}") from error

    @property
    def corruption_message(self) -> str:
        """The description of the corruption detected so far, or an empty string."""
        return describe_corruption(self.path, self.has_corrupt_structure, self.corrupt_ids)


def describe_corruption(
    path: Path | None, has_corrupt_structure: bool, corrupt_ids: dict[Table, set[int]]
) -> str:
    """Return a message that counts `corrupt_ids`, or an empty string for a valid map."""
    details = []
    if has_corrupt_structure:
        details.append(
            "its structure is invalid, as when a map is truncated or copied while in use"
        )
    if count := len(corrupt_ids[KEYFRAMES]):
        details.append(f"{count} {'keyframe is' if count == 1 else 'keyframes are'} lost")
    if count := len(corrupt_ids[ENCODINGS] - corrupt_ids[KEYFRAMES]):
        details.append(f"{count} of its encodings must be recomputed from the images")
    if count := len(corrupt_ids[KEYPOINTS] - corrupt_ids[KEYFRAMES]):
        details.append(f"{count} of its keypoint rows must be recomputed, without stereo depths")
    if count := len(corrupt_ids[POSES]) + len(corrupt_ids[CONSTRAINTS]):
        details.append(f"{count} of its poses and constraints cannot be read")
    subject = f"the map {path}" if path else "the temporary map"
    return f"{subject} is corrupt: {', and '.join(details)}" if details else ""


@contextmanager
def open_snapshot(path: Path, force: bool = False) -> Iterator[MapSnapshot]:
    """Open `path` without modifying it. With `force`, scan it despite an invalid header or WAL."""
    with ExitStack() as exit_stack:
        try:
            pages = PageReader(exit_stack.enter_context(path.open("rb")))
            db = integrity.open_if_valid(path, full_check=True)
        except integrity.InvalidMapError:
            if not force:
                raise
            db = None
        except OSError as error:
            raise InputError(f"cannot open the map {path}: {error.strerror}") from error
        if db:
            exit_stack.callback(db.close)
        yield MapSnapshot(path, db, pages)
