import re
import shutil

import cv2
import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.io.bags.bag import Bag
from siamese_ros.io.frames import Frame, UnreadableFrame
from siamese_ros.io.images.writing import write_video
from siamese_ros.io.messages import IMAGE_TYPES
from siamese_ros.io.sources import open_source
from siamese_ros.simulation.sequences import CAMERA
from test import bags

EPOCH_NS = 1_700_000_000_123_456_789


def make_constant_image(value):
    return np.full((27, 48), value, np.uint8)


def read_pixel_values(source):
    return [
        int(frame.image.flat[0]) if isinstance(frame, Frame) else None
        for frame in source.read_frames()
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["Frame2.PNG", "frame9.png", "Frame10.PNG"],
        ["9.9.png", "10.25.png", "10.5.png"],
        ["é 1.bmp", "é 02.tif", "é 3.pgm"],
    ],
)
def test_open_source_directory_sorts_naturally_and_skips_non_images(tmp_path, names):
    directory = tmp_path / "été à Paris"
    directory.mkdir()
    for index, name in enumerate(names):
        cv2.imwrite(str(directory / name), make_constant_image(index))
    for non_image_name in ("notes.txt", "Thumbs.db", "._Frame1.PNG"):
        (directory / non_image_name).write_text("x")
    assert read_pixel_values(open_source(directory)) == [0, 1, 2]


def test_read_frames_corrupt_image_preserves_indices(tmp_path):
    for index in range(3):
        cv2.imwrite(str(tmp_path / f"{index}.png"), make_constant_image(index))
    (tmp_path / "1.png").write_text("corrupt")
    assert read_pixel_values(open_source(tmp_path)) == [0, None, 2]
    assert "1.png" in list(open_source(tmp_path).read_frames())[1].reason


@pytest.mark.parametrize("focal", ["0", "-30", "1e-300", "0.6", "1e29"])
@pytest.mark.parametrize("row", ["{} 0 23 0 0 30 13", "30 0 23 0 0 {} 13"])
def test_read_frames_rejects_implausible_focal_length(tmp_path, row, focal):
    cv2.imwrite(str(tmp_path / "0.png"), make_constant_image(0))
    (tmp_path / "calib.txt").write_text(f"P0: {row.format(focal)} 0 0 0 1 0")
    with pytest.raises(InputError, match=r"calib\.txt: focal lengths .* are implausible for 48x27"):
        read_pixel_values(open_source(tmp_path))


@pytest.mark.parametrize("suffix", [".avi", ".mp4", ".mkv"])
def test_read_frames_video_uses_presentation_times(tmp_path, synthetic_frames, suffix):
    write_video(tmp_path / f"a b{suffix}", (frame.image for frame in synthetic_frames[:10]), 25)
    frames = list(open_source(tmp_path / f"a b{suffix}").read_frames())
    assert [frame.stamp_ns for frame in frames] == [40_000_000 * index for index in range(10)]
    assert cv2.PSNR(frames[9].image, synthetic_frames[9].image) > 27


@pytest.mark.parametrize("suffix", [".avi", ".mp4"])
def test_read_frames_truncated_video_reports_path(tmp_path, synthetic_frames, suffix):
    path = tmp_path / f"video{suffix}"
    write_video(path, (frame.image for frame in synthetic_frames[:30]), 25)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"video{suffix} .*truncated"):
        list(open_source(path).read_frames())


def test_open_source_rejects_oversized_video(tmp_path):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W9000 H9000 F25:1 Cmono\nFRAME\n")
    with pytest.raises(InputError, match=r"huge\.y4m: the image is 9000x9000"):
        open_source(tmp_path / "huge.y4m")


def generate_messages(
    ros_version=2, make_message=bags.make_image, topic="/cam/image_raw", indices=range(3)
):
    for index in indices:
        yield topic, make_message(make_constant_image(index), EPOCH_NS + index, ros_version)
        yield "/cam/camera_info", bags.make_camera_info(CAMERA, EPOCH_NS + index, ros_version)


@pytest.mark.parametrize(
    ("make_message", "topic"),
    [
        (bags.make_image, "/cam/image_raw"),
        (bags.make_compressed_image, "/cam/image_raw/compressed"),
    ],
)
@pytest.mark.parametrize(
    ("storage", "compression"),
    [
        ("mcap", None),
        ("mcap", "STORAGE"),
        ("sqlite3", None),
        ("sqlite3", "FILE"),
        ("sqlite3", "MESSAGE"),
        ("ros1", None),
        ("ros1", "BZ2"),
        ("ros1", "LZ4"),
        ("mcap", "FILE"),
        ("mcap", "MESSAGE"),
    ],
)
def test_open_source_reads_all_bag_formats(tmp_path, storage, compression, make_message, topic):
    ros_version = 1 if storage == "ros1" else 2
    path = bags.write_bag(
        tmp_path / ("a.bag" if ros_version == 1 else "a"),
        generate_messages(ros_version, make_message, topic),
        storage,
        compression,
    )
    for source in (open_source(path), open_source(path, "cam/image_raw")):
        assert (len(source), read_pixel_values(source)) == (3, [0, 1, 2])
        first_frame = next(source.read_frames())
        assert (first_frame.stamp_ns, first_frame.frame_id, first_frame.camera) == (
            EPOCH_NS,
            "eye",
            CAMERA,
        )


@pytest.mark.parametrize(("storage", "suffix"), [("mcap", "mcap"), ("sqlite3", "db3")])
def test_open_source_reads_single_and_split_files_without_metadata(tmp_path, storage, suffix):
    (tmp_path / "split").mkdir()
    for file_index, indices in ((2, [0, 1]), (10, [2, 3])):
        bag = bags.write_bag(
            tmp_path / f"p{file_index}", generate_messages(indices=indices), storage
        )
        (file,) = bag.glob(f"*.{suffix}")
        assert read_pixel_values(open_source(file)) == indices
        shutil.copy(file, tmp_path / "split" / f"run_{file_index}.{suffix}")
    assert read_pixel_values(open_source(tmp_path / "split")) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("name", value) for value in ("7", "true", "null", "[]")),
        *(("message_count", value) for value in ("-5", "1.5", "x", "9" * 25)),
        ("storage_identifier", "x" * 999),
    ],
    ids=lambda text: text[:20],
)
def test_open_source_ignores_corrupt_metadata(tmp_path, key, value):
    metadata = bags.write_bag(tmp_path / "a", generate_messages()) / "metadata.yaml"
    metadata.write_text(re.sub(f" {key}: .*", f" {key}: {value}", metadata.read_text()))
    assert read_pixel_values(open_source(tmp_path / "a")) == [0, 1, 2]


def test_open_source_prefers_raw_camera_over_depth_and_compressed(tmp_path):
    truncated_message = bags.make_image(make_constant_image(1), 1)
    truncated_message.data = truncated_message.data[:-5]
    messages = [
        (
            "/depth/image",
            bags.make_image(make_constant_image(0).astype(np.uint16), 0, encoding="16UC1"),
        ),
        ("/range", bags.make_image(make_constant_image(0).astype(np.float32), 0, encoding="32FC1")),
        ("/rgb/compressed", bags.make_compressed_image(make_constant_image(9), 0)),
        *(
            ("/rgb", message)
            for message in (
                bags.make_image(make_constant_image(0), 0),
                truncated_message,
                bags.make_image(make_constant_image(2), 2),
            )
        ),
    ]
    path = bags.write_bag(tmp_path / "a", messages)
    assert read_pixel_values(open_source(path)) == [0, None, 2]
    for topic in ("/depth/image", "/range"):
        with pytest.raises(InputError, match="depth images"):
            open_source(path, topic)
    with pytest.raises(InputError, match="available: /depth/image, /range, /rgb"):
        open_source(path, "/missing")


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("ros1_davis_mono8.bag", "choose one of /dvs/image_raw, /dvs1/image_raw"),
        ("ros1_davis_mono8.mcap", "choose one of /dvs/image_raw, /dvs1/image_raw"),
        ("ros1_spot_raw.bag", "several camera topics"),
        ("ros1_spot_compressed.bag", "several camera topics"),
        ("ros1_spot_compressed_depth.bag", "only depth images"),
        ("ros2_turtlesim_no_images.db3", "no image topic"),
    ],
)
def test_open_source_real_bag_without_unique_camera_raises(data_directory, name, expected_error):
    with pytest.raises(InputError, match=f"{name}.*{expected_error}"):
        open_source(data_directory / "bags" / name)


def test_read_frames_real_bags_have_expected_shapes(data_directory):
    def read_shapes(name, topic=""):
        frames = list(open_source(data_directory / "bags" / name, topic).read_frames())
        assert not any(isinstance(frame, UnreadableFrame) for frame in frames)
        return [frame.image.shape for frame in frames]

    assert read_shapes("ros2_2x2_mono8") == [(2, 2)] * 3
    for name in ("ros1_davis_mono8.bag", "ros1_davis_mono8.mcap"):
        assert read_shapes(name, "/dvs/image_raw") == [(260, 346)] * 4
    for name in ("ros1_spot_raw.bag", "ros1_spot_compressed.bag"):
        topics = Bag(data_directory / "bags" / name).list_topics(IMAGE_TYPES)
        actual = sorted(read_shapes(name, topic)[0] for topic in topics if "depth" not in topic)
        assert actual == [(171, 224), (480, 640), (480, 640, 3)]
