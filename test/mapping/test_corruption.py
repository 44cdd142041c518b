"""Tests that a corrupt map retains its valid rows and never returns a modified keyframe."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.mapping import integrity
from siamese_ros.mapping.contents import open_snapshot
from siamese_ros.mapping.integrity import get_sidecar_path
from siamese_ros.mapping.schema import KEYFRAMES, Table
from test.mapping import maps
from test.mapping.maps import (
    PAGE_BYTES,
    add_keyframes,
    create_map,
    flip_blob_bit,
    open_database,
    verify_keyframes,
    verify_map_file,
)

KEYFRAME_COUNT = 14
ALL_IDS = set(range(KEYFRAME_COUNT))
REGIONS = "header", "schema", "interior page", "leaf page", "row header", "overflow link", "any"


@pytest.fixture(params=["small", "large"])
def is_large(request, monkeypatch):
    if request.param == "large":
        maps.simulate_large_map(monkeypatch)
    return request.param == "large"


@pytest.fixture
def path(tmp_path, is_large):
    return create_map(tmp_path / "map.db", KEYFRAME_COUNT)


def verify_recovery(path):
    """Assert that a reader and a writer recover the same ids, and that the writer can append.

    Return the ids and the reader's diagnostic message.
    """
    original_content = path.read_bytes()
    with open_database(path, read_only=True) as database:
        valid_ids = verify_keyframes(database)
        message = database.store.diagnostic_message
    assert path.read_bytes() == original_content
    with open_database(path) as database:
        assert verify_keyframes(database) == valid_ids
        assert all(add_keyframes(database, 2))
    final_ids = verify_map_file(path)
    assert final_ids >= valid_ids and len(final_ids) >= len(valid_ids) + 2
    return valid_ids, message


@pytest.mark.parametrize("region", REGIONS)
def test_open_snapshot_bit_flip_drops_at_most_one_keyframe(path, region, is_large):
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for offset in rng.choice(maps.classify_offsets(content)[region], 6).tolist():
        path.write_bytes(maps.flip_bit(content, 8 * offset + int(rng.integers(3, 8))))
        with open_snapshot(path) as snapshot:
            assert len(list(snapshot.iter_rows(KEYFRAMES))) >= KEYFRAME_COUNT - 1
        valid_ids, message = verify_recovery(path)
        # In a large map, all rows of a corrupt leaf page are unreadable until it is repaired.
        assert len(valid_ids) >= KEYFRAME_COUNT - (3 if is_large else 1)
        assert valid_ids == ALL_IDS or "lost" in message


def test_open_map_drops_corrupt_images_and_recomputes_corrupt_encodings(path, caplog):
    flip_blob_bit(path, "keyframes", "jpeg", 2)
    flip_blob_bit(path, "keyframes", "depth_png", 5)
    flip_blob_bit(path, "encodings", "patches", 7)
    valid_ids, message = verify_recovery(path)
    assert valid_ids == ALL_IDS - {2, 5}
    assert "2 keyframes are lost" in message and "map repair" in message
    assert "is corrupt" in caplog.text
    assert list(path.parent.iterdir()) == [path]


def test_find_candidates_skips_corrupt_keyframe(path):
    flip_blob_bit(path, "keyframes", "jpeg", 2)
    with open_database(path, read_only=True) as database:
        descriptor = maps.make_record(2).features.descriptor
        candidate_ids = database.find_candidates(descriptor, database.next_id)
        assert len(candidate_ids) >= 3 and 2 not in candidate_ids


def test_set_sequence_index_does_not_mask_corruption(path):
    with open_database(path) as database:
        verify_keyframes(database)
        flip_blob_bit(path, "keyframes", "jpeg", 2)
        database.set_sequence_index(2, 99)
    assert verify_map_file(path) == ALL_IDS - {2}


@pytest.mark.parametrize("fraction", [0.3, 0.77])
def test_open_map_recovers_truncated_file(path, fraction):
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    valid_ids, message = verify_recovery(path)
    assert len(valid_ids) >= fraction * KEYFRAME_COUNT - 3 and "truncated" in message


def test_rebuild_file_preserves_permissions_and_backups(path):
    corrupt_content = maps.flip_bit(path.read_bytes(), maps.PAGE_SIZE_BIT)
    path.write_bytes(corrupt_content)
    path.chmod(0o640)
    get_sidecar_path(path, ".damaged").write_text("earlier")
    with open_database(path) as database:
        assert "map.db.damaged1" in database.store.diagnostic_message
        with pytest.raises(InputError, match="another matcher"), open_database(path):
            pass
    assert get_sidecar_path(path, ".damaged").read_text() == "earlier"
    assert get_sidecar_path(path, ".damaged1").read_bytes() == corrupt_content
    assert path.stat().st_mode & 0o777 == 0o640
    assert verify_recovery(path) == (ALL_IDS, "")


@pytest.mark.parametrize("stage", ["rebuild", "re-encode"])
def test_open_map_interrupted_preserves_keyframes(path, monkeypatch, stage):
    if stage == "rebuild":
        path.write_bytes(maps.flip_bit(path.read_bytes(), maps.PAGE_SIZE_BIT))
    original_write_row = Table.write_row

    def write_row_or_interrupt(table, db, row, *args):
        if row[0] == 9:
            raise KeyboardInterrupt
        original_write_row(table, db, row, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Table, "write_row", write_row_or_interrupt)
        with open_database(path, encoder_id="different"):
            pass
    assert list(path.parent.iterdir()) == [path]
    assert verify_recovery(path)[0] == ALL_IDS


def add_keyframes_synchronously(database, count):
    """Add `count` keyframes, and wait for every one to be written before adding the next."""
    for _ in range(count):
        add_keyframes(database, 1)
        while database.store._get_pending_record(database.next_id - 1):
            pass


@pytest.mark.parametrize("backup_type", ["closed", "live", "larger map"])
@pytest.mark.parametrize("read_only", [False, True])
def test_open_map_rejects_backup_with_stale_wal(path, tmp_path, backup_type, read_only):
    content, wal_path = path.read_bytes(), get_sidecar_path(path, "-wal")
    if backup_type == "larger map":
        content = create_map(tmp_path / "larger.db", 40).read_bytes()
    if backup_type != "closed":
        content = content[:18] + b"\2\2" + content[20:]  # Sets WAL mode.
    with open_database(path) as database:
        add_keyframes_synchronously(database, 8)
        wal_content = wal_path.read_bytes()
    path.write_bytes(content)
    wal_path.write_bytes(wal_content)

    with (
        pytest.raises(InputError, match=r"-wal is not the log.*move it"),
        open_database(path, read_only),
    ):
        pass
    assert (path.read_bytes(), wal_path.read_bytes()) == (content, wal_content)
    with open_snapshot(path, force=True) as snapshot:
        snapshot.save_as(tmp_path / "repaired.db")
    wal_path.unlink()
    assert verify_map_file(tmp_path / "repaired.db") == verify_map_file(path) >= ALL_IDS


def test_open_map_replays_wal_after_crash(path, tmp_path):
    with open_database(path) as database, closing(sqlite3.connect(path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM runs")  # A read transaction blocks checkpoints.
        add_keyframes_synchronously(database, 5)
        for suffix in ("", "-wal"):
            shutil.copy(get_sidecar_path(path, suffix), tmp_path / f"crashed.db{suffix}")
    with open_database(tmp_path / "crashed.db") as database:
        assert len(verify_keyframes(database)) == KEYFRAME_COUNT + 5
        assert not database.store.diagnostic_message


def test_open_map_recovers_non_atomic_copy_of_live_map(path, tmp_path):
    copy_path = tmp_path / "copy.db"
    with (
        open_database(path) as database,
        path.open("rb", 0) as source,
        copy_path.open("wb") as target,
    ):
        while target.write(source.read(5 * PAGE_BYTES)) == 5 * PAGE_BYTES:
            add_keyframes_synchronously(database, 1)
    valid_ids, message = verify_recovery(copy_path)
    assert valid_ids > ALL_IDS and "copied while in use" in message


def test_save_as_is_isolated_from_concurrent_writes(path, tmp_path):
    with open_database(path) as database:
        with open_snapshot(path) as snapshot:
            add_keyframes_synchronously(database, 6)
            snapshot.save_as(tmp_path / "copy.db")
        add_keyframes_synchronously(database, 1)
    assert verify_recovery(tmp_path / "copy.db") == (ALL_IDS, "")
    assert len(verify_map_file(path)) == KEYFRAME_COUNT + 7


@pytest.mark.parametrize("is_large", ["large"], indirect=True)
def test_iter_index_blocks_reads_saved_blocks_and_saves_missing_blocks(path, monkeypatch):
    with open_database(path) as database:
        database.set_sequence_index(1, 77)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT id FROM blocks").fetchall() == [(0,), (1,), (2,)]
    original_read_row, accessed_ids = Table.read_row, set()

    def record_read(table, db, row_id):
        if table is KEYFRAMES:
            accessed_ids.add(row_id)
        return original_read_row(table, db, row_id)

    monkeypatch.setattr(Table, "read_row", record_read)
    for drop_blocks in (False, True):
        if drop_blocks:  # Maps from release 0.2.0 lack this table.
            with closing(sqlite3.connect(path)) as db:
                db.execute("DROP TABLE blocks")
            with open_database(path) as database:
                assert len(database) == KEYFRAME_COUNT
        accessed_ids.clear()
        with open_database(path, read_only=True) as database:
            assert len(database) == KEYFRAME_COUNT
            assert (database.get_sequence_index(1), database.count_keyframes_at(1)) == (77, 0)
        assert accessed_ids == {12, 13} and integrity._passes_partial_check(path, immutable=False)
