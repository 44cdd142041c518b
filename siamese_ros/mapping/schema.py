"""The map file format: table definitions and row checksums."""

import sqlite3
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

APPLICATION_ID = int.from_bytes(b"SiaM", "big")
FORMAT_VERSION = 3  # A writer migrates an older map by creating the tables that it lacks.
PAGE_BYTES = 4096

# SQLite allocates memory for a corrupt length field, and quotes corrupt text in error messages.
READ_ERRORS = (sqlite3.Error, MemoryError, UnicodeDecodeError)

_MAX_GRAPH_ROWS_PER_PAGE = 16
_PYTHON_TYPES = {"INTEGER": int, "TEXT": str, "BLOB": (bytes, type(None))}


class CorruptRowError(sqlite3.DatabaseError):
    """A row whose column types or checksum are invalid."""


def compute_checksum(*values: object) -> int:
    """Return the CRC-32 of the column `values`. SQLite checks its structure, but not content."""
    crc = 0
    for value in values:
        crc = zlib.crc32(value if isinstance(value, bytes) else str(value).encode(), crc)
    return crc


def append_checksum(*values: object) -> tuple:
    """Return a row of the column `values` followed by their checksum."""
    return (*values, compute_checksum(*values))


@dataclass(frozen=True, eq=False)
class Table:
    """A table whose rows consist of `id`, `columns` (SQL types by name) and `crc`."""

    name: str
    columns: dict[str, str]
    min_version: int = 1  # the first format that has the table

    @property
    def definition(self) -> str:
        """The SQL definition of all columns, including `id` and `crc`."""
        columns = ", ".join(f"{name} {sql_type}" for name, sql_type in self.columns.items())
        return f"id INTEGER PRIMARY KEY, {columns}, crc INTEGER"

    @cached_property
    def _column_types(self) -> list:
        sql_types = ("INTEGER", *self.columns.values(), "INTEGER")
        return [_PYTHON_TYPES[sql_type] for sql_type in sql_types]

    def is_valid_row(self, row: tuple) -> bool:
        """Return whether `row` has this table's column types and a correct checksum."""
        types = self._column_types
        has_valid_types = len(row) == len(types) and all(map(isinstance, row, types))
        return has_valid_types and compute_checksum(*row[:-1]) == row[-1]

    def replace_columns(self, row: tuple, **values: object) -> tuple:
        """Return a copy of `row` with the given column `values` and a new checksum."""
        old_values = dict(zip(("id", *self.columns), row[:-1], strict=True))
        return append_checksum(*(old_values | values).values())

    def read_row(self, db: sqlite3.Connection, row_id: int) -> tuple | None:
        """Return row `row_id`, or None if it is absent. Raise `CorruptRowError` if invalid."""
        if self.min_version > 1 and not has_table(db, self):
            return None
        rows = db.execute(f"SELECT * FROM {self.name} WHERE id = ?", (row_id,)).fetchall()
        if rows and not self.is_valid_row(rows[0]):
            raise CorruptRowError(f"row {row_id} of table {self.name} is corrupt")
        return rows[0] if rows else None

    def write_row(self, db: sqlite3.Connection, row: tuple, statement: str = "INSERT") -> None:
        """Write `row` with the SQL `statement` INSERT or REPLACE."""
        db.execute(f"{statement} INTO {self.name} VALUES ({','.join('?' * len(row))})", row)


# The primary data. Ids are consecutive, except where a corrupt keyframe was dropped.
# `run` is the session id, and `place` the sequence index.
KEYFRAMES = Table(
    "keyframes",
    {
        "run": "INTEGER",
        "frame": "INTEGER",
        "stamp_ns": "INTEGER",
        "frame_id": "TEXT",
        "place": "INTEGER",
        "camera": "TEXT",
        "jpeg": "BLOB",
        "depth_png": "BLOB",
    },
)
# Features from the model named in table `encoder`. A missing row is recomputed from the JPEG.
ENCODINGS = Table("encodings", {"descriptor": "BLOB", "patches": "BLOB"})
# See `landmarks`. A missing row is recomputed from the JPEG and the PNG, without stereo depths.
# The keypoint model is fixed, so rows remain valid when table `encoder` changes.
KEYPOINTS = Table(
    "keypoints",
    {
        "width": "INTEGER",
        "height": "INTEGER",
        "is_triangulated": "INTEGER",
        "points": "BLOB",
        "descriptors": "BLOB",
        "depths": "BLOB",
    },
    min_version=3,
)
# A cache of `keyframes` and `encodings`: any row, or the table, may be absent. See `index_blocks`.
BLOCKS = Table(
    "blocks", {"encoder": "TEXT", "ids": "BLOB", "places": "BLOB", "descriptors": "BLOB"}
)
# The localiser's pose graph. Column `numbers` contains little-endian doubles. For a pose, they are
# `map_from_base` (4, 4), `base_from_camera` (4, 4) and the position's standard deviation in metres.
# For a constraint, they are `first_from_second` (4, 4) and its covariance (6, 6) in GTSAM's order.
POSES = Table(
    "poses",
    {
        "run": "INTEGER",
        "frame": "INTEGER",
        "stamp_ns": "INTEGER",
        "keyframe": "INTEGER",
        "numbers": "BLOB",
    },
    min_version=2,
)
CONSTRAINTS = Table(
    "constraints",
    {"first": "INTEGER", "second": "INTEGER", "is_closure": "INTEGER", "numbers": "BLOB"},
    min_version=2,
)
NO_KEYFRAME = -1
FEATURE_TABLES = (ENCODINGS, KEYPOINTS)  # Their row ids are keyframe ids.
GRAPH_TABLES = (POSES, CONSTRAINTS)

# The tables that are copied row by row when a map is copied.
DATA_TABLES = (KEYFRAMES, *FEATURE_TABLES, *GRAPH_TABLES)
TABLE_DEFINITIONS = {
    "runs": "id INTEGER PRIMARY KEY",
    "encoder": "name TEXT",
    **{table.name: table.definition for table in (*DATA_TABLES, BLOCKS)},
}


def open_connection(path: Path, mode: str = "rw", immutable: bool = False) -> sqlite3.Connection:
    """Open the existing file `path`. An `immutable` connection ignores locks and the WAL."""
    uri = f"{path.resolve().as_uri()}?mode={mode}&immutable={immutable:d}"
    db = sqlite3.connect(uri, uri=True, check_same_thread=False, isolation_level=None, timeout=1)
    db.text_factory = lambda text: text.decode(errors="replace")  # The checksum detects bad text.
    db.execute("PRAGMA cell_size_check = ON")
    db.execute("PRAGMA secure_delete = ON")  # Otherwise a repair could recover superseded rows.
    return db


def create_tables(db: sqlite3.Connection, encoder_id: str) -> None:
    """Create missing tables atomically, and store `encoder_id` if the map has no keyframes."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        for name, definition in TABLE_DEFINITIONS.items():
            db.execute(f"CREATE TABLE IF NOT EXISTS {name} ({definition})")
        if not read_next_id(db, KEYFRAMES.name):
            db.execute("REPLACE INTO encoder (rowid, name) VALUES (1, ?)", (encoder_id,))


def read_format_version(db: sqlite3.Connection) -> int:
    """Return the map's format version."""
    return db.execute("PRAGMA user_version").fetchall()[0][0]


def has_table(db: sqlite3.Connection, table: Table) -> bool:
    """Return whether the map has `table`, which an earlier format may lack."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table.name,)).fetchall())


def read_all_rows(db: sqlite3.Connection, table: Table, columns: str = "*") -> list[tuple]:
    """Return the unvalidated rows of `table` in id order, or [] if the table is absent."""
    if not has_table(db, table):
        return []
    return db.execute(f"SELECT {columns} FROM {table.name}").fetchall()


def read_row_ids(db: sqlite3.Connection, table: Table) -> list[int]:
    """Return the row ids of `table` in ascending order."""
    return [row_id for (row_id,) in read_all_rows(db, table, "id")]


def estimate_id_range(db: sqlite3.Connection, table: Table) -> range:
    """Return the possible ids of a graph `table` that cannot be scanned.

    The range is bounded by the file's page count, because the maximum id may be corrupt too.
    """
    ((page_count,),) = db.execute("PRAGMA page_count").fetchall()
    return range(min(read_next_id(db, table.name), page_count * _MAX_GRAPH_ROWS_PER_PAGE))


def read_encoder_id(db: sqlite3.Connection) -> str:
    """Return the id of the model and optional mask that produced the encodings."""
    rows = db.execute("SELECT name FROM encoder").fetchall()
    return str(rows[0][0]) if rows else ""


def read_next_id(db: sqlite3.Connection, table_name: str) -> int:
    """Return the maximum id in `table_name` plus 1, or 0 if the table is empty."""
    return db.execute(f"SELECT coalesce(max(id), -1) + 1 FROM {table_name}").fetchall()[0][0]
