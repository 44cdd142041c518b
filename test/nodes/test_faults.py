"""Fault injection tests of the real nodes."""

import array
import resource
import shutil
import signal
import struct
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from siamese_ros import msg
from siamese_ros.inference import MODEL_DIRECTORY
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.nodes.messages.standard import to_camera_info, to_header, to_image
from siamese_ros.simulation.sequences import CAMERA
from test.io.test_decoding import make_png_with_declared_size
from test.mapping.maps import FORMAT_1, flip_blob_bit
from test.nodes.test_matcher import publish_and_wait
from test.robot import make_image_message, wait_until


def generate_invalid_images(pixels):
    faults = [
        {"step": 7},
        {"height": 0},
        {"height": len(pixels) + 1},
        {"height": len(pixels) - 1},
        {"encoding": "h264"},
        {"width": 2**31},
        {"width": 9000, "height": 9000, "step": 27000},
    ]
    for fault in faults:
        message = make_image_message(pixels, 1)
        for name, value in fault.items():
            setattr(message, name, value)
        yield message
    yield to_image(np.full((9, 9), np.nan, np.float32), to_header(1, ""), "32FC1")


def make_invalid_payloads(pixels):
    jpeg = cv2.imencode(".jpg", pixels)[1].tobytes()
    size_offset, middle = jpeg.index(b"\xff\xc0") + 5, len(jpeg) // 2
    return [
        b"",
        jpeg[:middle],
        jpeg[:middle] + jpeg[middle + 3000 :],
        jpeg[:size_offset] + struct.pack(">HH", 60_000, 60_000) + jpeg[size_offset + 4 :],
        make_png_with_declared_size(30_000),
        b"P5\n20 x\n",
        cv2.imencode(".tif", np.full((9, 9), np.nan, np.float32))[1].tobytes(),
    ]


def make_compressed_image(payload, stamp_ns):
    data = array.array("B", payload)
    return CompressedImage(header=to_header(stamp_ns, "camera"), format="jpeg", data=data)


def limit_memory(node):
    """Limit the data segment of `node` to its current size plus 512 MiB."""
    pages = int(Path(f"/proc/{node.process.pid}/statm").read_text().split()[5])
    limit = pages * resource.getpagesize() + (512 << 20)
    resource.prlimit(node.process.pid, resource.RLIMIT_DATA, (limit, limit))


def test_matcher_reports_invalid_images_and_calibrations(robot, synthetic_frames):
    node = robot.start_node("matcher", reliability="reliable")
    hints, publisher = robot.record_topic(msg.MotionHint, "motion_hint"), robot.connect_publisher()
    info_publisher = robot.connect_publisher("camera_info", CameraInfo)
    limit_memory(node)
    for message in generate_invalid_images(synthetic_frames[0].image):
        publisher.publish(message)
    publish_and_wait(publisher, make_image_message(synthetic_frames[0].image, 10**8), hints)
    mismatched = to_camera_info(CAMERA.scale_intrinsics(100, 100), to_header(0, ""))
    uncalibrated = CameraInfo(width=CAMERA.width, height=CAMERA.height, k=np.eye(3).ravel())
    for index, camera_info in enumerate((CameraInfo(), mismatched, uncalibrated), 1):
        info_publisher.publish(camera_info)
        time.sleep(0.2)
        hint = publish_and_wait(
            publisher, make_image_message(synthetic_frames[index].image, (index + 1) * 10**8), hints
        )
        assert (hint.travel, hint.has_rotation) == (hint.TRAVEL_FORWARD, False)
    wait_until(lambda: robot.get_status("matcher").get("bad_frames") == "8")
    assert len(hints) == 4
    assert node.log.count("dropped a bad frame") == 1
    assert "step 7" in node.log and "ignoring camera_info" in node.log and "100x100" in node.log


def test_matcher_drops_invalid_payloads_under_memory_limit(robot, synthetic_frames):
    node = robot.start_node("matcher", reliability="reliable")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher("image", CompressedImage)  # no transport suffix
    limit_memory(node)
    for payload in make_invalid_payloads(synthetic_frames[0].image) * 10:
        publisher.publish(make_compressed_image(payload, 1))
    padded = (
        cv2.imencode(".jpg", synthetic_frames[0].image)[1].tobytes()[:-2] + bytes(20) + b"\xff\xd9"
    )
    for stamp_ns in range(2, 12):
        publish_and_wait(publisher, make_compressed_image(padded, stamp_ns), similarities)
    assert [get_stamp_ns(output) for output in similarities] == list(range(2, 12))
    wait_until(lambda: robot.get_status("matcher").get("bad_frames") == "70")
    assert len(node.log.splitlines()) < 6


def test_fusion_drops_pair_with_invalid_near_image(robot, registered_pair):
    node = robot.start_node("fusion", reliability="reliable")
    fused = robot.record_topic(Image, "fused/image")
    near = robot.connect_publisher("near/image")
    far = robot.connect_publisher("far/image/compressed", CompressedImage)
    limit_memory(node)
    valid_payload = cv2.imencode(".png", registered_pair.far)[1].tobytes()
    pairs = [(message, valid_payload) for message in generate_invalid_images(registered_pair.near)]
    pairs += [
        (make_image_message(registered_pair.near, 0), payload)
        for payload in make_invalid_payloads(registered_pair.far)
    ]
    for index, (message, payload) in enumerate(pairs):
        message.header = to_header(index * 10**8, "camera")
        near.publish(message)
        far.publish(make_compressed_image(payload, index * 10**8))
    wait_until(lambda: robot.get_status("fusion").get("bad_frames") == "15")
    assert [get_stamp_ns(output) // 10**8 for output in fused] == list(range(8, 15))
    assert all((decode_message(output) == registered_pair.near).all() for output in fused)
    assert len(node.log.splitlines()) < 6


def test_matcher_tolerates_irregular_stamps_and_parameter_updates(robot, synthetic_frames):
    node = robot.start_node("matcher")
    hints, publisher = robot.record_topic(msg.MotionHint, "motion_hint"), robot.connect_publisher()
    client = robot.node.create_client(SetParameters, "matcher/set_parameters")
    updates = [
        Parameter("threads", value=-1),
        Parameter("backend", value=3),
        Parameter("x", value=1),
    ]
    assert client.wait_for_service(10)
    response = client.call(
        SetParameters.Request(parameters=[update.to_parameter_msg() for update in updates])
    )
    assert [result.successful for result in response.results] == [False] * 3

    for frame, ticks in zip(synthetic_frames, (50, 51, 51, 20, 21, 36_000), strict=False):
        publish_and_wait(publisher, make_image_message(frame.image, ticks * 10**8), hints)
    forward, unknown = msg.MotionHint.TRAVEL_FORWARD, msg.MotionHint.TRAVEL_UNKNOWN
    assert [hint.travel for hint in hints] == [unknown, forward, forward, unknown, forward, forward]
    assert hints[2].turn == msg.MotionHint.TURN_UNKNOWN
    wait_until(lambda: "time jumped back by 3.100 s" in node.log)


def test_fusion_keeps_newest_pair_under_overload(robot, registered_pair):
    robot.start_node("fusion")
    fused = robot.record_topic(Image, "fused/image")
    images_by_publisher = {
        robot.connect_publisher("near/image"): registered_pair.near,
        robot.connect_publisher("far/image"): registered_pair.far,
    }
    for index in range(1, 101):  # up to 1000 pairs per second
        for publisher, image in images_by_publisher.items():
            publisher.publish(make_image_message(image, index * 10**8))
        time.sleep(0.001)
    wait_until(lambda: fused and get_stamp_ns(fused[-1]) == 100 * 10**8)
    stamps = list(map(get_stamp_ns, fused))
    assert stamps == sorted(set(stamps)) and len(stamps) < 100
    wait_until(lambda: int(robot.get_status("fusion").get("dropped", 0)) > 0)


def test_diagnostics_report_corrupt_map_deleted_map_and_overload(robot, synthetic_frames, tmp_path):
    path = Path(shutil.copy(FORMAT_1, tmp_path / "map.db"))
    flip_blob_bit(path, "keyframes", "jpeg", 0)
    node = robot.start_node("matcher", map_path=path, keyframes="every_frame")
    publisher = robot.connect_publisher()
    path.unlink()
    images = [
        make_image_message(frame.image, index + 1) for index, frame in enumerate(synthetic_frames)
    ]
    for image in images:
        publisher.publish(image)
    expected_warnings = "1 keyframe is lost", "was deleted", "most frames are dropped"
    wait_until(
        lambda: all(text in robot.get_status("matcher")["message"] for text in expected_warnings)
    )
    assert node.stop() == 0
    assert not list(tmp_path.glob("map.db*"))


def test_matcher_continues_if_temporary_directory_is_full(robot, synthetic_frames):
    node = robot.start_node("matcher", reliability="reliable", keyframes="every_frame")
    loops = robot.record_topic(msg.LoopClosure, "loop_closure")
    publisher = robot.connect_publisher()
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (2_500_000,) * 2)
    for index, frame in enumerate([*synthetic_frames[:110], *synthetic_frames[190:205]]):
        publisher.publish(make_image_message(frame.image, index * 10**8))
    wait_until(lambda: robot.get_status("matcher").get("frames") == "125")
    assert "cannot write the temporary map" in robot.get_status("matcher")["message"]
    assert 30 < int(robot.get_status("matcher")["keyframes"]) < 110
    assert loops and node.stop() == 0


def test_fusion_accepts_swapped_remappings(robot):
    node = robot.start_node("fusion", remap={"near/image": "far/image", "far/image": "near/image"})
    wait_until(lambda: "listening" in node.log)
    assert f"{robot.namespace}/far/image and {robot.namespace}/near/image" in node.log


@pytest.mark.parametrize("name", ["matcher", "fusion"])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("phase", ["importing", "dds_init", "listening"])
def test_node_exits_cleanly_and_frees_shared_memory_on_signal(robot, name, signal_number, phase):
    node = robot.start_node(name)
    maps_path = Path(f"/proc/{node.process.pid}/maps")
    existing_segments = set(Path("/dev/shm").iterdir())
    phase_predicates = {
        "importing": lambda: "numpy" in maps_path.read_text(),
        "dds_init": lambda: "/dev/shm/" in maps_path.read_text(),
        "listening": lambda: "listening" in node.log,
    }
    wait_until(phase_predicates[phase])
    node_segments = {
        Path(token) for token in maps_path.read_text().split() if token.startswith("/dev/shm/fast")
    }
    assert node.stop(signal_number) == 0
    assert "Traceback" not in node.log
    assert not [
        path
        for path in node_segments - existing_segments
        if "port" not in path.name and path.exists()
    ]


@pytest.mark.parametrize(
    ("name", "parameters", "expected_error"),
    [
        ("matcher", {"backend": "cuda"}, "backend is 'cuda'"),
        ("matcher", {"threads": "many"}, "threads is 'many'"),
        ("matcher", {"model": "/no/such.onnx"}, "/no/such.onnx"),
        ("matcher", {"read_only": True}, "needs a map"),
        ("fusion", {"model": MODEL_DIRECTORY / "matcher.onnx"}, "not a fusion model"),
        ("fusion", {"tolerance_ms": -1}, "tolerance_ms is -1"),
        ("player", {"source": "/no/such.bag"}, "/no/such.bag"),
    ],
)
def test_node_exits_with_one_line_on_invalid_parameter(robot, name, parameters, expected_error):
    node = robot.start_node(name, **parameters)
    assert node.process.wait(20) == 1
    (line,) = node.log.splitlines()
    assert expected_error in line
