"""Tests of bags affected by crashes, disk errors and third-party tools."""

import shutil
import sqlite3

import numpy as np
import pytest
import zstandard
from mcap.writer import CompressionType, IndexType

from siamese_ros.errors import InputError
from siamese_ros.io.sources import open_source
from test import bags
from test.io.test_sources import generate_messages, read_pixel_values

FRAME_COUNT = 60
FRAME_INDICES = list(range(FRAME_COUNT))
MCAP_OPTIONS = {
    "mcap zstd": {},
    "mcap lz4": {"compression": CompressionType.LZ4},
    "mcap uncompressed": {"compression": CompressionType.NONE},
    "mcap unchunked": {"use_chunking": False},
    "mcap unindexed": {"index_types": IndexType.NONE, "use_statistics": False},
}
STORAGE_FORMATS = [*MCAP_OPTIONS, "ros1", "ros1 BZ2", "ros1 LZ4", "sqlite3"]


def generate_noise_messages(ros_version=2):
    """Yield random images, which compress uniformly, with the frame index in the first pixel."""
    for index in FRAME_INDICES:
        pixels = np.random.default_rng(index).integers(0, 256, (27, 48), np.uint8)
        pixels[0, 0] = index
        yield "/image", bags.make_image(pixels, index, ros_version)


def write_bag_file(directory, storage):
    if storage in MCAP_OPTIONS:
        return bags.write_mcap(
            directory / "a.mcap", generate_noise_messages(), **MCAP_OPTIONS[storage]
        )
    path = bags.write_bag(
        directory / "a.bag",
        generate_noise_messages(1 if "ros1" in storage else 2),
        *storage.split(),
    )
    return path if path.is_file() else next(path.glob("*.db3"))


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
@pytest.mark.parametrize("tail", [b"", bytes(5000)], ids=["truncated", "zero_padded"])
def test_open_source_truncated_bag_yields_prefix_and_warns_once(tmp_path, caplog, storage, tail):
    original_bytes = write_bag_file(tmp_path, storage).read_bytes()
    (truncated_path := tmp_path / "any name").write_bytes(original_bytes)
    assert (read_pixel_values(open_source(truncated_path)), caplog.text) == (FRAME_INDICES, "")
    for fraction in (0.5, 0.65, 0.8):
        caplog.clear()
        truncated_path.write_bytes(original_bytes[: int(fraction * len(original_bytes))] + tail)
        source = open_source(truncated_path)
        indices = [value for value in read_pixel_values(source) if value is not None]
        assert indices[:-2] == FRAME_INDICES[: len(indices) - 2] and indices == sorted(set(indices))
        assert len(indices) >= (fraction - 0.25) * FRAME_COUNT
        assert len(caplog.records) == 1 and "any name" in caplog.text


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_open_source_early_truncation_reads_or_reports_path(tmp_path, storage):
    path = write_bag_file(tmp_path, storage)
    original_bytes = path.read_bytes()
    for size in (0, 5, 13, 20, 100, 4096, 4200, 9000):
        path.write_bytes(original_bytes[:size])
        try:
            assert read_pixel_values(open_source(path))[0] == 0
        except InputError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("storage", ["mcap zstd", "mcap uncompressed", "ros1 BZ2", "sqlite3"])
def test_open_source_skips_only_corrupt_region(tmp_path, caplog, storage):
    path = write_bag_file(tmp_path, storage)
    corrupt_bytes = bytearray(path.read_bytes())
    offset = len(corrupt_bytes) // 2 // 4096 * 4096
    corrupt_bytes[offset : offset + 100] = b"\xff" * 100
    path.write_bytes(corrupt_bytes)
    indices = [value for value in read_pixel_values(open_source(path)) if value is not None]
    assert indices == sorted(set(indices)) and indices[-1] == FRAME_COUNT - 1
    assert FRAME_COUNT - 8 <= len(indices) < FRAME_COUNT and "corrupt" in caplog.text


def test_open_source_reads_unclosed_ros1_chunk(tmp_path):
    original_bytes = write_bag_file(tmp_path, "ros1").read_bytes()
    size_offset = original_bytes.rindex(b"size=") + len(b"size=")
    end_offset = original_bytes.index(b"op=\x04", size_offset) - 8
    active_path = tmp_path / "directory" / "a.bag.active"
    active_path.parent.mkdir()
    active_path.write_bytes(
        original_bytes[:size_offset] + bytes(8) + original_bytes[size_offset + 8 : end_offset]
    )
    assert read_pixel_values(open_source(active_path.parent)) == FRAME_INDICES


def test_open_source_reads_write_ahead_log_without_modifying_it(tmp_path):
    path = write_bag_file(tmp_path, "sqlite3")
    recorder = sqlite3.connect(path, isolation_level=None)
    recorder.executescript(
        "PRAGMA journal_mode = WAL; INSERT INTO messages (topic_id, timestamp, data) "
        "SELECT topic_id, 1e18, data FROM messages LIMIT 1"
    )
    crashed_directory = shutil.copytree(path.parent, tmp_path / "crashed? #1")
    recorder.close()
    original_contents = {
        file: file.read_bytes() for file in crashed_directory.iterdir() if "-shm" not in file.name
    }
    assert read_pixel_values(open_source(crashed_directory)) == [*FRAME_INDICES, 0]
    assert original_contents == {file: file.read_bytes() for file in original_contents}


@pytest.mark.parametrize("state", ["missing", "empty", "not a bag"])
def test_open_source_skips_unreadable_bag_file(tmp_path, caplog, state):
    names = [
        bags.write_mcap(tmp_path / f"{index}.mcap", generate_messages(indices=[index])).name
        for index in range(3)
    ]
    metadata = f"rosbag2_bagfile_information: {{relative_file_paths: {names}}}"
    (tmp_path / "metadata.yaml").write_text(metadata)
    (tmp_path / "1.mcap").write_text("" if state == "empty" else "?")
    if state == "missing":
        (tmp_path / "1.mcap").unlink()
    assert read_pixel_values(open_source(tmp_path)) == [0, 2]
    assert f"1.mcap is {state}" in caplog.text


def test_open_source_reads_zstd_files_after_interrupted_compression(tmp_path):
    for index in range(2):
        mcap_path = bags.write_mcap(
            tmp_path / f"run_{index}.mcap", generate_messages(indices=[index])
        )
        compressed_bytes = zstandard.compress(mcap_path.read_bytes())
        mcap_path.with_suffix(".mcap.zstd").write_bytes(compressed_bytes[: 20 if index else None])
    (tmp_path / "run_0.mcap").unlink()
    assert read_pixel_values(open_source(tmp_path / "run_0.mcap.zstd")) == [0]
    assert read_pixel_values(open_source(tmp_path)) == [0, 1]


def test_open_source_ignores_invalid_unrelated_topics(tmp_path, caplog):
    invalid_channels = [
        ("/add/_service_event", "example_interfaces/srv/AddTwoInts_Event", "ros2msg"),
        ("/dock/_action/feedback", "acme/action/Dock_FeedbackMessage", "unknown"),
        ("/other/camera_info", "sensor_msgs/msg/CameraInfo", "ros2idl"),
        ("/other/image", "sensor_msgs/msg/Image", "ros2msg"),
    ]
    path = bags.write_mcap(tmp_path / "a.mcap", generate_messages(), invalid_channels)
    assert read_pixel_values(open_source(path)) == [0, 1, 2]
    path = bags.write_bag(tmp_path / "b", generate_messages(), "sqlite3")
    with sqlite3.connect(path / "b.db3") as database:
        database.execute("UPDATE topics SET type_description_hash = 'RIHS01_0'")
        database.execute("UPDATE message_definitions SET encoding = 'unknown'")
    assert (read_pixel_values(open_source(path)), caplog.text) == ([0, 1, 2], "")


def test_read_frames_sorts_messages_by_log_time(tmp_path):
    messages = list(generate_noise_messages())
    path = bags.write_mcap(tmp_path / "a.mcap", messages[1::2] + messages[::2])
    assert read_pixel_values(open_source(path)) == FRAME_INDICES
