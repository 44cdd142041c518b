"""Checks of a file's header, write-ahead log (WAL) and b-trees, before SQLite may write to it."""

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from siamese_ros.errors import InputError
from siamese_ros.mapping import schema
from siamese_ros.mapping.index_blocks import BLOCK_SIZE
from siamese_ros.mapping.pages import PageReader
from siamese_ros.mapping.schema import APPLICATION_ID, ENCODINGS, FORMAT_VERSION, KEYFRAMES

REPAIR_HINT = "`siamese-ros map repair` writes a valid copy"

_SQLITE_MAGIC = b"SQLite format 3\0"
# The 32-bit header fields that are equal in all maps, by byte offset.
_CONSTANT_HEADER_FIELDS = {20: 0x00402020, 44: 4, 52: 0, 56: 1, 64: 0, 68: APPLICATION_ID}
_ROLLBACK_MODE, _WAL_MODE = b"\1\1", b"\2\2"  # at byte offset 18
_SUPPORTED_VERSIONS = range(1, FORMAT_VERSION + 1)
# A file with one of these versions is never rebuilt, even if a bit flip could explain the version.
_UPCOMING_VERSIONS = range(FORMAT_VERSION + 1, FORMAT_VERSION + 5)
_WAL_ACCESS_ERRORS = ("unable to open", "readonly", "disk I/O", "disk is full")


class InvalidMapError(InputError):
    """A file whose header or WAL is not that of a map. `repair` may still recover keyframes."""


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the resolved `path` with `suffix` appended, as SQLite names its auxiliary files."""
    return Path(f"{path.resolve()}{suffix}")


def open_if_valid(path: Path, full_check: bool) -> sqlite3.Connection | None:
    """Open `path` read-only, or return None if its structure is corrupt. Rows are not validated.

    Without `full_check`, the whole file is checked only if a partial b-tree check fails.
    """
    wal_path = get_sidecar_path(path, "-wal")
    has_wal = _has_content(wal_path)
    if not (journal_mode := read_journal_mode(path)):
        return None
    # A cleanly closed map is in rollback mode and has no WAL.
    if not (has_wal and journal_mode == _ROLLBACK_MODE and _has_content(wal_path)):
        try:
            return _open_and_check(path, full_check, immutable=False)
        except schema.READ_ERRORS as error:
            if "is locked" in str(error):
                raise InputError(f"another program has locked the map {path}") from error
            is_wal_inaccessible = any(cause in str(error) for cause in _WAL_ACCESS_ERRORS)
        if not (has_wal or is_wal_inaccessible):
            return None
        try:
            db = _open_and_check(path, full_check, immutable=True)
        except schema.READ_ERRORS:
            return None
        if is_wal_inaccessible:  # The medium is read-only or full.
            return db
        db.close()
    raise InvalidMapError(
        f"{wal_path} is not the log of the map {path}, as when a backup is restored after a crash; "
        f"move it, or copy the map without it using `siamese-ros map repair {path}`"
    )


def read_journal_mode(path: Path) -> bytes | None:
    """Return the journal mode bytes in the header of `path`, or None if the header is corrupt.

    The header is parsed directly, because SQLite may write to a file that it opens.
    """
    with path.open("rb") as file:
        header = file.read(100)
    fields = {
        offset: int.from_bytes(header[offset : offset + 4], "big")
        for offset in _CONSTANT_HEADER_FIELDS
    }
    version, is_sqlite = int.from_bytes(header[60:64], "big"), header.startswith(_SQLITE_MAGIC)
    max_bit_errors = 1 if is_sqlite else 0
    if (fields[68] ^ APPLICATION_ID).bit_count() > max_bit_errors:
        raise InvalidMapError(f"{path} is {'not a siamese_ros map' if header else 'empty'}")
    if version > FORMAT_VERSION:
        _reject_newer_format(path, version)
    journal_mode = header[18:20]
    is_valid = is_sqlite and fields == _CONSTANT_HEADER_FIELDS and version in _SUPPORTED_VERSIONS
    return journal_mode if is_valid and journal_mode in (_ROLLBACK_MODE, _WAL_MODE) else None


def _reject_newer_format(path: Path, version: int) -> None:
    """Raise `InputError`, unless `version` is explained only by a bit flip in a supported one."""
    message = (
        f"the map {path} has format {version}, and this release reads up to {FORMAT_VERSION}; "
        "upgrade siamese_ros"
    )
    if all((version ^ supported).bit_count() > 1 for supported in _SUPPORTED_VERSIONS):
        raise InputError(message)
    if version in _UPCOMING_VERSIONS:
        raise InvalidMapError(f"{message} or, if its header is corrupt, {REPAIR_HINT}")


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:
        return False


def _open_and_check(path: Path, full_check: bool, immutable: bool) -> sqlite3.Connection:
    full_check = full_check or not _passes_partial_check(path, immutable)
    file_size = path.stat().st_size  # Read before the page count, because a writer may append.
    with ExitStack() as exit_stack:
        db = exit_stack.enter_context(closing(schema.open_connection(path, "ro", immutable)))
        db.execute("BEGIN")
        ((page_count,),) = db.execute("SELECT * FROM pragma_page_count").fetchall()
        _check_invariant(page_count * db.execute("PRAGMA page_size").fetchall()[0][0] >= file_size)
        _check_table_definitions(db)
        for scope in [""] if full_check else ["(sqlite_master)", "(runs)", "(encoder)"]:
            _check_invariant(db.execute(f"PRAGMA quick_check{scope}").fetchall() == [("ok",)])
        _check_last_rows(db)
        db.execute("COMMIT")
        exit_stack.pop_all()
    return db


def _passes_partial_check(path: Path, immutable: bool) -> bool:
    with closing(schema.open_connection(path, "ro", immutable)) as db:
        root_pages = dict(db.execute("SELECT name, rootpage FROM sqlite_master").fetchall())
    # The connection is closed first, because closing any descriptor releases SQLite's POSIX locks.
    with path.open("rb") as file:
        root_ids = (root_pages[name] for name in schema.TABLE_DEFINITIONS if name in root_pages)
        return PageReader(file).has_valid_trees(root_ids)


def _check_table_definitions(db: sqlite3.Connection) -> None:
    statements = dict(db.execute("SELECT name, sql FROM sqlite_master").fetchall())
    version = schema.read_format_version(db)
    newer_names = {table.name for table in schema.DATA_TABLES if table.min_version > version}
    for name, definition in schema.TABLE_DEFINITIONS.items():
        if name in statements or name not in {schema.BLOCKS.name, *newer_names}:
            actual, expected = str(statements.get(name)), f"CREATE TABLE {name} ({definition})"
            _check_invariant("".join(actual.split()) == "".join(expected.split()))


def _check_last_rows(db: sqlite3.Connection) -> None:
    """Check the newest rows, because the next keyframe id is derived from the last one."""
    next_id = schema.read_next_id(db, KEYFRAMES.name)
    _check_invariant(schema.read_next_id(db, ENCODINGS.name) <= next_id)
    _check_invariant(not next_id or KEYFRAMES.read_row(db, next_id - 1) is not None)
    min_id = next_id - BLOCK_SIZE
    for table in (KEYFRAMES, *schema.FEATURE_TABLES):
        if schema.has_table(db, table):
            db.execute(f"SELECT crc FROM {table.name} WHERE id >= ?", (min_id,)).fetchall()


def _check_invariant(condition: bool) -> None:
    if not condition:
        raise sqlite3.DatabaseError("the database structure is corrupt")
