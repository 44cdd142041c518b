"""Tests of the detection, calibration and pairing of stereo sources."""

import json

import cv2
import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.io.sources import open_source
from test import bags
from test.matching.test_stereo import BASELINE_M, RADIAL, make_rig
from test.stereo import make_stereo_infos

RIG, LEFT_FROM_RIGHT = make_rig(RADIAL, 4)
PAIRS = [
    [np.full((270, 480), 20 * index + side, np.uint8) for side in (0, 9)] for index in range(4)
]
EXPECTED_VALUES = [9, 29, 49, 69]


def read_frames(path, right_topic="", topic=""):
    return list(open_source(path, topic, right_topic=right_topic).read_frames(grey=True))


def get_right_values(frames):
    return [frame.right and round(frame.right.image.mean()) for frame in frames]


def write_images(directory, side):
    directory.mkdir(parents=True)
    for index, pair in enumerate(PAIRS):
        cv2.imwrite(str(directory / f"{index:06d}.png"), pair[side])


def write_kitti(root, left_index=0, offsets=(30, -120)):
    for side in (0, 1):
        write_images(root / f"image_{left_index + side}", side)
    rows = enumerate(offsets, left_index)
    text = "".join(f"P{n}: 300 0 239.5 {x} 0 300 134.5 0 0 0 1 0\n" for n, x in rows)
    (root / "calib.txt").write_text(text)


@pytest.mark.parametrize("left_index", [0, 2])
def test_open_source_reads_kitti_pair(tmp_path, left_index):
    write_kitti(tmp_path, left_index)
    (tmp_path / f"image_{left_index + 1}" / "000001.png").unlink()
    (tmp_path / f"image_{left_index + 1}" / "000002.png").write_text("corrupt")
    frames = read_frames(tmp_path)
    assert get_right_values(frames) == [9, None, None, 69]
    assert frames[0].right.rig.far_position_m == pytest.approx([BASELINE_M, 0, 0])
    assert get_right_values(read_frames(tmp_path, "none")) == [None] * 4


@pytest.mark.parametrize(
    ("offsets", "cause"), [((0,), "'P1:'"), ((0, 0), "baseline is 0 m"), ((0, 150), "swapped")]
)
def test_open_source_warns_once_of_invalid_kitti_pair(tmp_path, caplog, offsets, cause):
    write_kitti(tmp_path, offsets=offsets)
    assert [(frame.camera.fx, frame.right) for frame in read_frames(tmp_path)] == [(300, None)] * 4
    (message,) = caplog.messages
    assert cause in message


def test_open_source_reads_euroc_extrinsics(tmp_path, caplog):
    body_from_left = np.eye(4)[[2, 0, 1, 3]]
    for side, (camera, pose) in enumerate(((RIG.near, np.eye(4)), (RIG.far, LEFT_FROM_RIGHT))):
        directory = tmp_path / "mav0" / f"cam{side}"
        write_images(directory / "data", side)
        rows = (f"{1403715273262142976 + n * 10**8},{n:06d}.png\n" for n in range(4))
        (directory / "data.csv").write_text("#timestamp [ns],filename\n" + "".join(rows))
        sensor = {
            "T_BS": {"data": (body_from_left @ pose).ravel().tolist()},
            "resolution": [480, 270],
            "intrinsics": [camera.fx, camera.fy, camera.cx, camera.cy],
            "distortion_coefficients": camera.distortion,
        }
        (directory / "sensor.yaml").write_text(json.dumps(sensor))
    frames = read_frames(tmp_path)
    rig = frames[0].right.rig
    assert get_right_values(frames) == EXPECTED_VALUES and rig.far == RIG.far
    assert rig.rotation + rig.translation == pytest.approx(RIG.rotation + RIG.translation)
    assert not read_frames(directory)[0].right and not caplog.text
    (directory / "sensor.yaml").unlink()
    assert not read_frames(tmp_path)[0].right and "has no valid sensor.yaml" in caplog.text


def test_open_source_pairs_bag_topics_by_stamp(tmp_path):
    pairs = [PAIRS[0], (PAIRS[1][0], None), *PAIRS[2:]]
    messages = bags.make_stereo_messages(pairs, make_stereo_infos(RIG), right_offset_ns=2 * 10**6)
    path = bags.write_bag(tmp_path / "bag", messages + messages)  # the stamps jump back
    frames = read_frames(path)
    assert get_right_values(frames[:4]) == [9, None, 49, 69]
    assert get_right_values(frames[5:]) == [None, 49, 69]
    rig = frames[0].right.rig
    assert rig.rotation + rig.translation == pytest.approx(RIG.rotation + RIG.translation, abs=1e-9)
    assert not read_frames(path, "none")[0].right
    assert not read_frames(path, topic="/stereo/right/image_raw")[0].right
    with pytest.raises(InputError, match="both the left and the right"):
        read_frames(path, "stereo/left/image_raw", "stereo/left/image_raw")


def test_open_source_decodes_explicit_right_video_topic(tmp_path):
    left, right = make_stereo_infos(RIG)
    messages = [("/a/camera_info", left), ("/b/camera_info", right)]
    for index, data in bags.encode_video_packets([pair[1] for pair in PAIRS]):
        messages.append(("/a/image", bags.make_image(PAIRS[index][0], index * 10**8)))
        messages.append(("/b/image/h264", bags.make_encoded_message(data, "h264", index * 10**8)))
    frames = read_frames(bags.write_bag(tmp_path / "bag", messages), "/b/image")
    assert get_right_values(frames) == pytest.approx(EXPECTED_VALUES, abs=3)
