"""Tests of the table `keypoints`: its rows, their rewrites, and their recovery."""

import sqlite3
import threading
from contextlib import closing

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from siamese_ros.errors import InputError
from siamese_ros.mapping import landmarks, writer
from siamese_ros.mapping.schema import KEYPOINTS
from test.cli.commands import run_in_process
from test.mapping import maps
from test.mapping.maps import open_database, read_keypoint_rows, verify_map_file

KEYFRAME_COUNT = 14
ALL_IDS = set(range(KEYFRAME_COUNT))


@pytest.fixture
def path(tmp_path):
    return maps.create_map(tmp_path / "map.db", KEYFRAME_COUNT)


def triangulate_keyframe(database, keyframe_id):
    database.triangulate = lambda key: np.full(len(database.load_keypoints(key)), 2.1)
    return database.load_landmarks(keyframe_id)


def convert_to_format_2(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("DROP TABLE keypoints; PRAGMA user_version = 2; VACUUM")
    return path


@settings(deadline=None)
@given(
    values=st.lists(st.tuples(st.floats(-0.5, 639.5), st.floats(-0.5, 639.5), st.floats(0, 1e6))),
    seed=st.integers(0, 2**32),
    is_triangulated=st.booleans(),
)
@example(values=[], seed=0, is_triangulated=False)
@example(values=[(0, 639.5, 1)], seed=0, is_triangulated=True)
def test_keypoint_row_round_trip(values, seed, is_triangulated):
    points, depths_m = np.split(np.array(values, np.float32).reshape(-1, 3), [2], axis=1)
    descriptors = np.random.default_rng(seed).normal(size=(len(values), 64)).astype(np.float32)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    expected = landmarks.Keypoints((640, 640), points, descriptors, depths_m[:, 0], is_triangulated)
    row = landmarks.make_keypoint_row(7, expected)
    actual = landmarks.decode_keypoints(row)
    assert KEYPOINTS.is_valid_row(row)
    assert (actual.size, actual.is_triangulated) == (expected.size, is_triangulated)
    np.testing.assert_allclose(actual.points, points.clip(min=0), atol=1 / 128)
    np.testing.assert_allclose(actual.depths_m, depths_m[:, 0].clip(max=65504), 2**-11, 1e-7)
    assert actual.descriptors.shape == descriptors.shape
    assert ((actual.descriptors * descriptors).sum(axis=1) > 0.95).all()


def test_load_landmarks_rewrites_only_missing_depths(path):
    with open_database(path) as database:
        results = [triangulate_keyframe(database, keyframe_id) for keyframe_id in range(3)]
    rows = read_keypoint_rows(path)
    assert [keypoints.is_triangulated for keypoints in results] == [True, False, False]
    np.testing.assert_equal(vars(landmarks.decode_keypoints(rows[0])), vars(results[0]))
    assert rows[0][4:6] == maps.make_keypoint_row(0)[4:6]
    assert rows[1:] == list(map(maps.make_keypoint_row, range(1, KEYFRAME_COUNT)))


@pytest.mark.parametrize("keyframe_id", [0, 16], ids=["saved keyframe", "queued keyframe"])
def test_load_keypoints_returns_queued_rewrite(path, monkeypatch, keyframe_id):
    can_commit, commit_to = threading.Event(), writer.WriteBatch.commit_to
    with open_database(path) as database:
        monkeypatch.setattr(
            writer.WriteBatch, "commit_to", lambda *args: can_commit.wait(10) and commit_to(*args)
        )
        maps.add_keyframes(database, 3)
        expected = vars(triangulate_keyframe(database, keyframe_id))
        np.testing.assert_equal(vars(database.store.load_keypoints(keyframe_id)), expected)
        can_commit.set()
        maps.wait_for_flush(database)
        np.testing.assert_equal(vars(database.store.load_keypoints(keyframe_id)), expected)


def test_load_keypoints_on_full_disk_bounds_queue(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_INTERVAL_S", 0.02)
    path = convert_to_format_2(maps.create_map(tmp_path / "map.db", 100))
    with maps.limit_file_size(0), open_database(path) as database:
        assert len(maps.verify_keyframes(database)) == 100
        with (file_writer := database.store._writer)._condition:
            assert len(file_writer._queued.merge_with(file_writer._in_flight).keypoint_rows) == 64
        assert all(maps.add_keyframes(database, 1))
        with maps.limit_file_size(10**9):
            database.store.close()
    assert len(verify_map_file(path)) == 101


def test_load_keypoints_of_format_2_during_migration(path):
    with open_database(convert_to_format_2(path), read_only=True) as reader:
        expected = vars(reader.store.load_keypoints(1))
        with open_database(path) as database:
            database.load_keypoints(1)
        np.testing.assert_equal(vars(reader.store.load_keypoints(1)), expected)
        assert not reader.store.diagnostic_message
    assert read_keypoint_rows(path) == [maps.make_keypoint_row(1)]


@pytest.mark.parametrize("command", ["export", "repair", "rebuild", "re-encode"])
@pytest.mark.parametrize("is_corrupt", [False, True])
def test_copy_preserves_keypoint_rows(path, command, is_corrupt):
    with open_database(path) as database:
        triangulate_keyframe(database, 0)
    expected_rows, output_path = read_keypoint_rows(path), path.with_name("copy.db")
    if is_corrupt:
        path.write_bytes(maps.flip_bit(path.read_bytes(), maps.PAGE_SIZE_BIT))
    if command in ("export", "repair"):
        run_in_process("map", command, path, "--out", output_path)
    else:
        with open_database(path, encoder_id="fake" if command == "rebuild" else "different"):
            output_path = path
    assert read_keypoint_rows(output_path) == expected_rows


@pytest.mark.parametrize("is_stale_first", [False, True])
def test_open_snapshot_prefers_triangulated_row(path, is_stale_first):
    stale_row = maps.make_keypoint_row(0)
    depths_m = np.ones(len(maps.make_record(0).keypoints))
    expected_row = landmarks.set_triangulated_depths(stale_row, depths_m)
    first, second = (stale_row, expected_row) if is_stale_first else (expected_row, stale_row)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        KEYPOINTS.write_row(db, first, "REPLACE")
        db.execute(f"CREATE TABLE freed ({KEYPOINTS.definition})")  # Simulates a freed page.
        db.execute("INSERT INTO freed VALUES (?,?,?,?,?,?,?,?)", second)
    path.write_bytes(maps.flip_bit(path.read_bytes(), maps.PAGE_SIZE_BIT))
    assert read_keypoint_rows(path)[0] == expected_row


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("region", ["interior page", "leaf page", "row header", "any"])
def test_keypoint_bit_flip_drops_no_keyframe(path, monkeypatch, region, is_large):
    if is_large:
        maps.simulate_large_map(monkeypatch)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    page_indices = maps.list_table_pages(path, [KEYPOINTS])
    region_offsets = maps.classify_offsets(content)[region]
    offsets = [offset for offset in region_offsets if offset // maps.PAGE_BYTES in page_indices]
    for offset in rng.choice(offsets, 6).tolist():
        path.write_bytes(maps.flip_bit(content, 8 * offset + int(rng.integers(8))))
        with open_database(path) as database:
            assert maps.verify_keyframes(database) == ALL_IDS
            for keyframe_id in ALL_IDS:
                triangulate_keyframe(database, keyframe_id)
            assert all(maps.add_keyframes(database, 2))
        assert len(verify_map_file(path)) == KEYFRAME_COUNT + 2


def test_load_keypoints_recomputes_and_reports_corrupt_row(path):
    maps.flip_blob_bit(path, "keypoints", "descriptors", 1)
    with open_database(path) as database:
        expected = landmarks.decode_keypoints(maps.make_keypoint_row(1))
        np.testing.assert_equal(vars(database.load_keypoints(1)), vars(expected))
        message = database.store.diagnostic_message
    assert "1 of its keypoint rows" in message and "lost" not in message


@pytest.mark.parametrize("bit_index", range(32))
def test_format_version_bit_flip_preserves_keypoints(path, bit_index):
    expected_rows, output_path = read_keypoint_rows(path), path.with_name("copy.db")
    maps.set_format_version(path, np.uint32(3 ^ 1 << bit_index).view(np.int32))
    if bit_index == 2:  # Version 7 may be a newer format.
        with pytest.raises(InputError, match=r"upgrade.*map repair"):
            verify_map_file(path)
    else:
        assert verify_map_file(path) == ALL_IDS
    run_in_process("map", "repair", path, "--out", output_path)
    assert read_keypoint_rows(output_path) == expected_rows
