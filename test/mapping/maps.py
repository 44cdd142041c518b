"""Synthetic maps that are fast to write and compare, and fault injection for them."""

import resource
import sqlite3
import zlib
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from siamese_ros.geometry.absolute_pose import sample_depths
from siamese_ros.mapping import (
    index_blocks,
    integrity,
    landmarks,
    migrations,
    records,
    storage,
    writer,
)
from siamese_ros.mapping.contents import open_snapshot
from siamese_ros.mapping.features import GRID_SIZE, DeepFeatures, ShallowFeatures
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.pages import PageReader
from siamese_ros.mapping.records import KeyframeRecord
from siamese_ros.mapping.schema import KEYPOINTS
from siamese_ros.mapping.storage import KeyframeStore
from siamese_ros.matching import Camera, Keyframe

FORMAT_1 = Path(__file__).with_name("format-1.db")
# Written by the `Localiser` of release 0.3.0 from frames 0, 2, …, 10 of the rendered block, with
# ground-truth odometry. Frames 4 and 6 have depth, rounded to 0.1 m to keep the file small.
FORMAT_2 = Path(__file__).with_name("format-2.db")
PAGE_BYTES = 4096
PAGE_SIZE_BIT = 8 * 16  # Flipping this bit of the header's page size corrupts the structure.
SMALL_CAMERA = Camera(64, 48, 50, 50, 31.5, 23.5)


def _create_rng(grey):
    """Return a generator seeded by the flat 8×8 blocks of `grey`, which JPEG preserves."""
    return np.random.default_rng(zlib.crc32((grey[2, 2:32:8] // 16).tobytes()))


def extract_fake_keypoints(grey, _frame_id=""):
    """Return random keypoints without depths. Their row shares a page or overflows one."""
    rng = _create_rng(grey)
    count = rng.choice([8, 8, 20, 110])
    points = rng.uniform(0, (63, 47), (count, 2))
    descriptors = rng.normal(0, 1 / 8, (count, landmarks.DESCRIPTOR_LENGTH))
    return landmarks.Keypoints((64, 48), points, descriptors, np.zeros(count))


def encode_fake_features(grey, _frame_id=""):
    rng = _create_rng(grey)
    descriptor = rng.normal(size=64).astype(np.float32)
    patches = rng.normal(0, 0.1, (GRID_SIZE[0] * GRID_SIZE[1], 32)).astype(np.float32)
    shallow_features = ShallowFeatures(grey, grey, patches, patches[:, 0], 1)
    return DeepFeatures(shallow_features, patches, descriptor / np.linalg.norm(descriptor))


@cache
def make_record(keyframe_id):
    """Return a deterministic record. By `keyframe_id`, its row shares a page or overflows one.

    If `keyframe_id % 4` is 1, it has a depth image. If it is 2, it has stereo depths.
    """
    rng = np.random.default_rng(keyframe_id)
    grey = rng.integers(0, 256 if keyframe_id % 3 else 2, (48, 64), np.uint8)
    digits = np.array([[keyframe_id >> shift & 15 for shift in (0, 4, 8, 12)]], np.uint8)
    grey[:8, :32] = cv2.resize(digits * 16 + 8, (32, 8), interpolation=cv2.INTER_NEAREST)
    depth_mm = rng.integers(0, 9000, grey.shape, np.uint16) if keyframe_id % 4 == 1 else None
    keyframe = Keyframe(
        id=keyframe_id,
        run=0,
        frame=keyframe_id,
        stamp_ns=keyframe_id * 10**8 + 1,
        frame_id="œil",
        place=keyframe_id,
        camera=SMALL_CAMERA,
    )
    keypoints = extract_fake_keypoints(grey)
    if depth_mm is not None:
        keypoints = replace(keypoints, depths_m=sample_depths(depth_mm, keypoints.points))
    elif keyframe_id % 4 == 2:
        keypoints = replace(keypoints, depths_m=rng.uniform(1, 9, len(keypoints)))
    return KeyframeRecord(keyframe, encode_fake_features(grey), depth_mm, keypoints)


def make_keypoint_row(keyframe_id):
    return landmarks.make_keypoint_row(keyframe_id, make_record(keyframe_id).keypoints)


def read_keypoint_rows(path):
    with open_snapshot(path) as snapshot:
        return list(snapshot.iter_rows(KEYPOINTS))


@contextmanager
def open_database(path, read_only=False, encoder_id="fake"):
    encoder = migrations.KeyframeEncoder(encoder_id, encode_fake_features, extract_fake_keypoints)
    with closing(KeyframeStore(path, read_only, encoder)) as store:
        yield KeyframeDatabase(store)


def wait_for_flush(database):
    file_writer = database.store._writer
    with file_writer._condition:
        assert file_writer._condition.wait_for(
            lambda: not (file_writer._queued or file_writer._in_flight), 10
        )


def set_format_version(path, version):
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {version}")


def simulate_large_map(monkeypatch):
    """Set the index block size to 4, and disable the full check on opening."""
    monkeypatch.setattr(migrations, "MAX_FULL_CHECK_BYTES", 0)
    for module in (index_blocks, integrity, storage, writer):
        monkeypatch.setattr(module, "BLOCK_SIZE", 4)


def add_keyframes(database, count):
    return [database.add_keyframe(make_record(database.next_id)) for _ in range(count)]


def create_map(path, keyframe_count):
    with open_database(path) as database:
        database.store.begin_session()
        add_keyframes(database, keyframe_count)
    return path


def verify_keyframes(database):
    """Assert that every retrievable keyframe equals its original record, and return their ids."""
    valid_ids = set()
    for index in range(database.next_id):
        expected = make_record(index)
        actual_id = database.find_nearest_at(index, expected.features.descriptor, database.next_id)
        if actual_id is not None:
            expected_image, expected_patches = _compute_round_trip(index)
            assert actual_id == index
            assert database.store.get_keyframe(actual_id) == expected.keyframe
            assert (database.load_image(actual_id) == expected_image).all()
            assert (database.load_patches(actual_id) == expected_patches).all()
            assert np.array_equal(database.store.load_depth_mm(actual_id), expected.depth_mm)
            actual_points = database.store.load_keypoints(actual_id).points
            np.testing.assert_allclose(actual_points, expected.keypoints.points, atol=0.01)
            valid_ids.add(actual_id)
    assert len(database) == len(valid_ids)
    return valid_ids


@cache
def _compute_round_trip(keyframe_id):
    """Return the image and patches of `keyframe_id` after lossy serialisation."""
    features = make_record(keyframe_id).features
    patches = records.decode_patches(records.make_encoding_row(keyframe_id, features))
    return records.decode_image(records.encode_jpeg(features.grey)), patches


def verify_map_file(path):
    with open_database(path, read_only=True) as database:
        return verify_keyframes(database)


def flip_bit(content, bit_index):
    corrupted = bytearray(content)
    corrupted[bit_index // 8] ^= 1 << bit_index % 8
    return corrupted


def flip_blob_bit(path, table, column, row_id):
    """Flip one bit of the blob in `column` of row `row_id`, directly in the file."""
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
        ((blob,),) = db.execute(f"SELECT {column} FROM {table} WHERE id = ?", (row_id,))
    content = path.read_bytes()
    chunks = (blob[start : start + 24] for start in range(len(blob) // 2, len(blob), 24))
    offset = next(content.index(chunk) for chunk in chunks if content.count(chunk) == 1)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes([content[offset] ^ 4]))


def list_table_pages(path, tables):
    """Return the zero-based indices of the pages of `tables`."""
    with closing(sqlite3.connect(path)) as db:
        root_pages = dict(db.execute("SELECT name, rootpage FROM sqlite_master"))
    with path.open("rb") as file:
        trees = [PageReader(file)._list_tree_pages(root_pages[table.name]) for table in tables]
    return {page_id - 1 for tree in trees for page_id in tree}


def classify_offsets(content):
    """Return the byte offsets of the map file `content`, by region of the SQLite format."""
    regions = {
        "header": range(100),
        "schema": [*range(100, 124), *range(content.index(b"CREATE TABLE") - 40, PAGE_BYTES)],
        "any": range(len(content)),
    }
    regions |= {"interior page": [], "leaf page": [], "row header": [], "overflow link": []}
    for start in range(PAGE_BYTES, len(content), PAGE_BYTES):
        is_interior, is_leaf = content[start] == 5, content[start] == 13
        if not (is_interior or is_leaf):
            regions["overflow link"] += range(start, start + 4)
            continue
        cell_count = int.from_bytes(content[start + 3 : start + 5], "big")
        header_end = start + (12 if is_interior else 8)
        cell_offsets = start + np.frombuffer(content, ">u2", cell_count, header_end).astype(int)
        page_region = "interior page" if is_interior else "leaf page"
        regions[page_region] += range(start, header_end + 2 * cell_count)
        cell_region, length = ("interior page", 5) if is_interior else ("row header", 24)
        for offset in cell_offsets.tolist():
            regions[cell_region] += range(offset, min(offset + length, start + PAGE_BYTES))
    return regions


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: writes of this process beyond offset `max_bytes` fail."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
