"""Tests of calibration and depth topic selection, and of video topic decoding."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.io.frames import Frame
from siamese_ros.io.recorded_depth import NO_DEPTH, DepthOptions
from siamese_ros.io.sources import open_source
from siamese_ros.simulation.sequences import CAMERA
from test import bags
from test.io.test_sources import EPOCH_NS, make_constant_image, read_pixel_values

PERIOD_NS = 100_000_000
WIDE_CAMERA = replace(CAMERA, fx=290, fy=290)


def make_image_entry(topic, frame_id="eye"):
    return topic, bags.set_frame_id(bags.make_image(make_constant_image(0), 0), frame_id)


def make_info_entry(topic, frame_id="eye", camera=CAMERA):
    return topic, bags.set_frame_id(bags.make_camera_info(camera, 0), frame_id)


def make_depth_entry(topic, depth_mm, frame_id="eye", stamp_ns=0):
    pixels = np.full((27, 48), depth_mm, np.uint16)
    return topic, bags.set_frame_id(bags.make_image(pixels, stamp_ns, encoding="16UC1"), frame_id)


def read_first_frame(directory, messages, **options):
    path = bags.write_bag(directory / "a", messages)
    return next(open_source(path, messages[0][0], **options).read_frames())


@pytest.mark.parametrize(
    ("messages", "camera"),
    [
        (
            [make_image_entry("/zed/rgb/image"), make_info_entry("/zed/rgb/image/camera_info")],
            CAMERA,
        ),
        (
            [
                make_image_entry("/cam/image_raw/ffmpeg"),
                make_info_entry("/cam/camera_info", "second_camera"),
            ],
            CAMERA,
        ),
        (
            [
                make_image_entry("/a/b/image"),
                make_info_entry("/calibration"),
                make_info_entry("/x", "second_camera", WIDE_CAMERA),
            ],
            CAMERA,
        ),
        (
            [
                make_image_entry("/l/image"),
                make_image_entry("/r/image"),
                make_info_entry("/r/camera_info"),
            ],
            None,
        ),
        (
            [
                make_image_entry("/image"),
                make_info_entry("/one"),
                make_info_entry("/two", camera=WIDE_CAMERA),
            ],
            None,
        ),
        (
            [
                *(
                    make_image_entry("/d/s1/Color_0/image/data"),
                    make_info_entry("/d/s1/Color_0/info/camera_info"),
                ),
                *(
                    make_image_entry("/d/s0/Ir_1/image/data"),
                    make_info_entry("/d/s0/Ir_1/info/camera_info", "eye", WIDE_CAMERA),
                ),
            ],
            CAMERA,
        ),
    ],
)
def test_open_source_selects_only_matching_camera_info(tmp_path, messages, camera):
    assert read_first_frame(tmp_path, messages).camera == camera


@pytest.mark.parametrize(
    ("depth_messages", "depth_mm"),
    [
        (
            [
                make_depth_entry("/c/depth/image_rect_raw", 1, "ir"),
                make_depth_entry("/c/aligned_depth/image_raw", 2),
            ],
            2,
        ),
        (
            [
                make_depth_entry("/c/depth/image_raw", 1),
                make_depth_entry("/c/depth_to_rgb/image_raw", 2),
            ],
            2,
        ),
        ([make_depth_entry("/c/stereo/image_raw", 2, "/eye")], 2),
        ([make_depth_entry("/b/depth/image", 1), make_depth_entry("/c/depth/image", 2)], 2),
        (
            [
                (
                    "/c/confidence",
                    bags.make_image(np.float32(make_constant_image(1)), 0, 2, "32FC1"),
                ),
                make_depth_entry("/depth", 2),
            ],
            2,
        ),
        (
            [
                make_depth_entry("/c/depth/image", 2),
                make_info_entry("/c/depth/camera_info", "eye", CAMERA.scale_intrinsics(240, 135)),
            ],
            2,
        ),
        (
            [
                make_depth_entry("/c/depth/image", 1),
                make_info_entry("/c/depth/camera_info", "eye", WIDE_CAMERA),
            ],
            None,
        ),
        ([make_depth_entry("/c/depth/image", 1, "ir")], None),
    ],
)
def test_open_source_selects_only_registered_depth(tmp_path, caplog, depth_messages, depth_mm):
    frame = read_first_frame(
        tmp_path,
        [
            make_image_entry("/c/color/image"),
            make_info_entry("/c/color/camera_info"),
            *depth_messages,
        ],
    )
    assert (frame.depth if frame.depth is None else frame.depth[0, 0]) == depth_mm
    assert ("continuing without depth" in caplog.text) == (depth_mm is None)


def test_open_source_uses_requested_depth_and_rejects_unknown_topic(tmp_path, caplog):
    path = bags.write_bag(
        tmp_path / "a", [make_image_entry("/image"), make_depth_entry("/depth/image", 7, "ir")]
    )
    assert next(open_source(path, depth=DepthOptions("depth/image")).read_frames()).depth[0, 0] == 7
    assert "depth frame_id 'ir'" in caplog.text
    assert next(open_source(path, depth=NO_DEPTH).read_frames()).depth is None
    with pytest.raises(InputError, match="no depth topic /dpeth; available: /depth/image"):
        open_source(path, depth=DepthOptions("/dpeth"))


def test_open_source_uses_realsense_depth_unit(tmp_path):
    unit = bags.TYPESTORES[2].types["std_msgs/msg/Float32"](1e-4)
    messages = [
        make_image_entry("/d/sensor_0/Infrared_1/image/data"),
        make_depth_entry("/d/sensor_0/Depth_0/image/data", 5000),
    ]
    frame = read_first_frame(tmp_path, [*messages, ("/d/sensor_0/option/Depth Units/value", unit)])
    assert frame.depth[0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize("lag_frames", [-5, 0, 5])
def test_read_frames_associates_depth_in_any_recorded_order(tmp_path, lag_frames):
    images = [
        (index, ("/image", bags.make_image(make_constant_image(index), index * PERIOD_NS)))
        for index in range(50)
    ]
    depths = [
        (
            index + lag_frames + 0.5,
            (
                "/depth/compressedDepth",
                bags.make_encoded_message(
                    *bags.encode_compressed_depth(np.uint16(make_constant_image(index))),
                    index * PERIOD_NS + 10**6,
                ),
            ),
        )
        for index in range(50)
        if index != 20
    ]
    source = open_source(
        bags.write_bag(tmp_path / "a", [entry for _, entry in sorted(images + depths)])
    )
    actual = [None if frame.depth is None else frame.depth[0, 0] for frame in source.read_frames()]
    assert actual == [None if index == 20 else index for index in range(50)]


@pytest.mark.parametrize(("step_px", "paired_count"), [(0, 4), (6, 4), (30, 0)])
def test_read_frames_uses_delayed_depth_only_with_small_motion(
    tmp_path, synthetic_frames, caplog, step_px, paired_count
):
    messages = []
    for index in range(5):
        pixels = synthetic_frames[0].image[:180, index * step_px :][:, :320]
        messages += [("/image", bags.make_image(pixels, index * PERIOD_NS))]
        messages += [make_depth_entry("/depth", 9, stamp_ns=index * PERIOD_NS + 33_000_000)]
    frames = list(open_source(bags.write_bag(tmp_path / "a", messages)).read_frames())
    assert sum(frame.depth is not None for frame in frames) == paired_count
    assert ("depth for only 0 of 5" in caplog.text) == (not paired_count)


@pytest.fixture(scope="module")
def clip(synthetic_frames):
    return [
        cv2.resize(frame.image, (160, 90), interpolation=cv2.INTER_AREA)
        for frame in synthetic_frames[:36:2]
    ]


def open_video_bag(
    path, packets, format_name, type_name="sensor_msgs/msg/CompressedImage", storage="mcap"
):
    ros_version = 1 if storage == "ros1" else 2
    messages = [
        (
            "/cam/video",
            bags.make_encoded_message(
                data, format_name, EPOCH_NS + index * PERIOD_NS, ros_version, type_name
            ),
        )
        for index, data in packets
    ]
    return open_source(bags.write_bag(path, messages, storage))


def verify_frames(source, clip):
    """Return the `clip` indices given by the frame timestamps, and assert that the images match."""
    frames = list(source.read_frames())
    assert len(frames) == len(source)
    indices = []
    for frame in frames:
        if not isinstance(frame, Frame):
            continue
        indices.append((frame.stamp_ns - EPOCH_NS) // PERIOD_NS)
        psnr_db = [cv2.PSNR(frame.image, reference) for reference in clip]
        assert (np.argmax(psnr_db), frame.frame_id) == (indices[-1], "eye") and max(psnr_db) > 22
    return indices


@pytest.mark.parametrize(
    ("encoder", "format_name", "type_name", "storage"),
    [
        ("libx264", "H264", "sensor_msgs/msg/CompressedImage", "ros1"),
        ("libx265", "h265", "sensor_msgs/msg/CompressedImage", "mcap"),
        ("libx264", "h264", bags.FOXGLOVE_TYPE, "sqlite3"),
        ("libx265", "h265", bags.FOXGLOVE_TYPE, "ros1"),
        ("libvpx-vp9", "vp9", bags.FOXGLOVE_TYPE, "mcap"),
        ("libx264", "h264;nv12;bgr8;bgr8", bags.FFMPEG_TYPE, "mcap"),
        ("libx265", "hevc_nvenc", bags.FFMPEG_TYPE, "sqlite3"),
    ],
)
def test_read_frames_decodes_all_video_message_types(
    tmp_path, clip, encoder, format_name, type_name, storage
):
    source = open_video_bag(
        tmp_path / "a.bag",
        bags.encode_video_packets(clip[:6], encoder),
        format_name,
        type_name,
        storage,
    )
    assert verify_frames(source, clip) == list(range(6))
    assert next(source.read_frames(grey=True)).image.shape == (90, 160)


@pytest.mark.parametrize("encoder", ["libx264", "libx265"])
def test_read_frames_orders_b_frames_with_either_stamp_order(tmp_path, clip, encoder):
    packets = bags.encode_video_packets(clip, encoder, b_frames=2, key_frame_interval=9)
    assert packets != sorted(packets)
    decoding_order_packets = [(index, data) for index, (_, data) in enumerate(packets)]
    for order, stamped_packets in (("presentation", packets), ("decoding", decoding_order_packets)):
        source = open_video_bag(tmp_path / order, stamped_packets, encoder)
        assert verify_frames(source, clip) == list(range(18))


@pytest.mark.parametrize("encoder", ["libx264", "libx265"])
def test_read_frames_resumes_at_key_frame_after_missing_or_corrupt_packets(tmp_path, clip, encoder):
    packets = bags.encode_video_packets(clip, encoder, key_frame_interval=6)
    source = open_video_bag(tmp_path / "late", packets[2:], encoder)
    assert verify_frames(source, clip) == list(range(6, 18))
    packets[8] = 8, packets[8][1][:5] + b"\0" * 9
    actual = verify_frames(open_video_bag(tmp_path / "corrupt", packets, encoder), clip)
    assert actual == [*range(8), *range(12, 18)]


@pytest.mark.parametrize(("encoder", "key_slice"), [("libx264", b"\x65"), ("libx265", b"\x28")])
def test_read_frames_accepts_parameter_sets_in_separate_message(tmp_path, clip, encoder, key_slice):
    packets = []
    for index, data in bags.encode_video_packets(clip[:6], encoder, key_frame_interval=3):
        offset = max(data.find(b"\0\0\1" + key_slice), 0)
        packets += [(index, part) for part in (data[:offset], data[offset:]) if part]
    assert len(packets) == 8
    assert verify_frames(open_video_bag(tmp_path / "a", packets, encoder), clip) == list(range(6))


def test_read_frames_reports_unknown_codec(tmp_path):
    source = open_video_bag(tmp_path / "a", [(0, b"?")], "theora", bags.FFMPEG_TYPE)
    assert read_pixel_values(source) == [None]
    assert "'theora' is not H.264" in next(source.read_frames()).reason
