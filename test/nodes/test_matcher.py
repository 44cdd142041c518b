import array
import math
import random
import signal
import time

import cv2
import numpy as np
import pytest
from rclpy.qos import DurabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_srvs.srv import Trigger

from siamese_ros import msg
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.messages import get_stamp_ns, to_nanoseconds
from siamese_ros.matching import Matcher, PoseKind, TranslationDirection, YawDirection
from siamese_ros.nodes.messages.standard import to_camera_info, to_header, to_image
from siamese_ros.simulation.sequences import CAMERA
from test.robot import make_image_message, wait_until


def publish_and_wait(publisher, message, outputs):
    """Publish `message`, wait until the list `outputs` grows, and return its last entry."""
    count = len(outputs)
    publisher.publish(message)
    wait_until(lambda: len(outputs) > count)
    return outputs[-1]


def publish_calibration(robot, intrinsics=CAMERA):
    info_publisher = robot.connect_publisher(
        "camera_info", CameraInfo, durability=DurabilityPolicy.TRANSIENT_LOCAL
    )
    info_publisher.publish(to_camera_info(intrinsics, to_header(0, "camera")))
    time.sleep(0.2)
    return info_publisher


def test_message_constants_equal_library_enums():
    for prefix, enum_type, message in (
        ("TRAVEL", TranslationDirection, msg.MotionHint),
        ("TURN", YawDirection, msg.MotionHint),
        ("POSE", PoseKind, msg.LoopClosure),
    ):
        assert all(getattr(message, f"{prefix}_{member.name}") == member for member in enum_type)


def test_matcher_equals_library_on_reliable_burst(robot, synthetic_frames):
    robot.start_node("matcher", reliability="reliable")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    hints = robot.record_topic(msg.MotionHint, "motion_hint")
    loops = robot.record_topic(msg.LoopClosure, "loop_closure")
    descriptors = robot.record_topic(msg.PlaceDescriptor, "descriptor")
    publish_calibration(robot)
    publisher = robot.connect_publisher()
    for frame in synthetic_frames:
        publisher.publish(make_image_message(frame.image, frame.stamp_ns))
    with Matcher() as matcher:
        results = [
            matcher.process(frame.image, frame.stamp_ns, CAMERA) for frame in synthetic_frames
        ]
    expected_loops = [loop for result in results for loop in result.loops]
    wait_until(
        lambda: (
            len(similarities) == len(hints) == len(synthetic_frames)
            and len(loops) == len(expected_loops)
        )
    )

    assert [(get_stamp_ns(output), output.header.frame_id) for output in similarities] == [
        (frame.stamp_ns, "camera") for frame in synthetic_frames
    ]
    assert not similarities[0].valid and math.isnan(similarities[0].similarity)
    assert not hints[0].has_rotation and math.isnan(hints[0].previous_from_current.w)
    assert [output.similarity for output in similarities[1:]] == pytest.approx(
        [result.similarity.value for result in results[1:]], abs=1e-4
    )
    assert [hint.yaw_deg for hint in hints[1:]] == pytest.approx(
        [result.motion.yaw_pitch_roll_deg[0] for result in results[1:]], abs=1e-3
    )
    assert similarities[5].previous_stamp == similarities[4].header.stamp
    assert len(expected_loops) > 30
    assert expected_loops[0].query_frame < next(result.frame for result in results if result.loops)
    for loop, expected in zip(loops, expected_loops, strict=True):
        assert loop.header == to_header(expected.query_stamp_ns, "camera")
        assert loop.match_header == to_header(expected.match.stamp_ns, "camera")
        assert loop.query_keyframe_id == (
            expected.query_keyframe.id if expected.query_keyframe else -1
        )
        pose = expected.match_from_query
        assert loop.pose_kind == (pose.kind if pose else loop.POSE_NONE)
    assert [message.keyframe_id for message in descriptors] == list(range(len(matcher.map)))
    assert np.linalg.norm(descriptors[3].descriptor) == pytest.approx(1)
    status = wait_until(
        lambda: (
            robot.get_status("matcher").get("frames") == str(len(synthetic_frames))
            and robot.get_status("matcher")
        )
    )
    assert (status["dropped"], status["keyframes"]) == ("0", str(len(matcher.map)))
    assert status["backend"] == matcher.encoder.backend
    assert any(
        float(report["rate_hz"]) > 0 and float(report["latency_ms"] or 0) > 0
        for report in robot.get_status_history("matcher")
    )

    reset_client = robot.node.create_client(Trigger, "reset")
    assert reset_client.wait_for_service(10) and reset_client.call(Trigger.Request()).success
    wait_until(lambda: robot.get_status("matcher")["keyframes"] == "0")


def test_matcher_receives_best_effort_1080p_and_publishes_debug_image(robot, synthetic_frames):
    robot.start_node("matcher")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    debug_images = robot.record_topic(Image, "debug/image")
    publisher = robot.connect_publisher(reliable=False)
    for frame in synthetic_frames[:15]:
        message = make_image_message(cv2.resize(frame.image, (1920, 1080)), frame.stamp_ns)
        publish_and_wait(publisher, message, similarities)
    assert all(output.valid and output.similarity > 0.5 for output in similarities[1:])
    assert decode_message(wait_until(lambda: debug_images)[0]).std() > 20


def test_matcher_keeps_newest_frame_and_counts_drops_under_overload(robot, synthetic_frames):
    robot.start_node("matcher")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher()
    for message in [
        make_image_message(frame.image, frame.stamp_ns) for frame in synthetic_frames[:25]
    ]:
        publisher.publish(message)
    wait_until(
        lambda: similarities and get_stamp_ns(similarities[-1]) == synthetic_frames[24].stamp_ns
    )
    assert len(similarities) < 25
    wait_until(lambda: robot.get_status("matcher").get("dropped") == str(25 - len(similarities)))


def test_matcher_switches_between_compressed_and_raw_publishers(robot, synthetic_frames):
    robot.start_node("matcher")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher("image/compressed", CompressedImage)
    data = array.array("B", cv2.imencode(".jpg", synthetic_frames[0].image)[1].tobytes())
    message = CompressedImage(header=to_header(1, "camera"), format="jpg ", data=data)
    publish_and_wait(publisher, message, similarities)
    robot.node.destroy_publisher(publisher)
    raw_publisher = robot.connect_publisher(reliable=False)
    output = publish_and_wait(
        raw_publisher, make_image_message(synthetic_frames[1].image, 2), similarities
    )
    assert output.similarity > 0.6


def test_matcher_reports_image_timeout_and_zero_stamps(robot, synthetic_frames):
    node = robot.start_node("matcher")
    robot.node.create_publisher(Image, "camera/image_raw", 1)
    wait_until(lambda: f"{robot.namespace}/camera/image_raw" in node.log, 8)
    assert f"no image on {robot.namespace}/image" in node.log
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher(reliable=False)
    wait_until(lambda: "FASTDDS_DEFAULT_PROFILES_FILE" in robot.get_status("matcher")["message"])
    for frame in synthetic_frames[:2]:
        publish_and_wait(publisher, make_image_message(frame.image, 0), similarities)
    wait_until(lambda: "are zero" in robot.get_status("matcher")["message"])


def test_matcher_reports_frozen_image(robot, synthetic_frames):
    robot.start_node("matcher")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher()
    for stamp in (1, 2):
        publish_and_wait(
            publisher, make_image_message(synthetic_frames[0].image, stamp), similarities
        )
    wait_until(lambda: "is frozen" in robot.get_status("matcher").get("message", ""))


def test_matcher_reports_two_cameras_on_one_topic(robot, synthetic_frames):
    robot.start_node("matcher")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher()
    for stamp, frame in enumerate(synthetic_frames[:4], 1):
        image = make_image_message(frame.image, stamp)
        image.header.frame_id = f"camera_{stamp % 2}"
        publish_and_wait(publisher, image, similarities)
    wait_until(lambda: "several cameras" in robot.get_status("matcher").get("message", ""))


def test_matcher_shares_only_map_between_named_cameras(robot, synthetic_frames):
    node = robot.start_node("matcher", cameras="[front, rear]", reliability="reliable")
    similarities = {
        name: robot.record_topic(msg.Similarity, f"{name}/similarity") for name in ("front", "rear")
    }
    hints = {
        name: robot.record_topic(msg.MotionHint, f"{name}/motion_hint") for name in similarities
    }
    loops = robot.record_topic(msg.LoopClosure, "loop_closure")
    robot.connect_publisher("rear/camera_info", CameraInfo).publish(
        to_camera_info(CAMERA, to_header(0, ""))
    )
    publishers = {name: robot.connect_publisher(f"{name}/image") for name in similarities}
    # The rear camera revisits the front camera's start. Both drivers use the same frame id.
    for front, rear in zip(synthetic_frames[:45], synthetic_frames[155:200], strict=True):
        front_message = make_image_message(front.image, front.stamp_ns)
        publish_and_wait(publishers["front"], front_message, similarities["front"])
        rear_message = make_image_message(rear.image, front.stamp_ns - 1)
        publish_and_wait(publishers["rear"], rear_message, similarities["rear"])
    for name in similarities:
        assert all(output.valid and output.similarity > 0.4 for output in similarities[name][1:])
        assert {output.header.frame_id for output in similarities[name]} == {"camera"}
    assert hints["rear"][5].has_rotation and not hints["front"][5].has_rotation
    assert len(loops) > 8
    frame_id_pairs = {(loop.header.frame_id, loop.match_header.frame_id) for loop in loops}
    assert frame_id_pairs == {("rear", "camera")}
    assert "has the same frame_id" in node.log
    assert "several cameras" not in node.log and "time jumped" not in node.log


def test_matcher_publishes_metric_loops_with_depth_and_saved_map(robot, synthetic_frames, tmp_path):
    with Matcher(map_path=str(tmp_path / "map.db")) as matcher:
        for frame in synthetic_frames[:30]:
            matcher.process(frame.image, frame.stamp_ns, CAMERA)
    robot.start_node("matcher", map_path=tmp_path / "map.db", read_only=True)
    similarities = robot.record_topic(msg.Similarity, "similarity")
    loops = robot.record_topic(msg.LoopClosure, "loop_closure")
    publish_calibration(robot)
    publisher, depth_publisher = robot.connect_publisher(), robot.connect_publisher("depth")
    for index, frame in enumerate(synthetic_frames[185:200]):
        depth_mm = np.nan_to_num(frame.depth_m * 1000).clip(0, 65535).astype(np.uint16)
        depth_publisher.publish(
            to_image(
                depth_mm if index % 2 else frame.depth_m,
                to_header(frame.stamp_ns, "camera"),
                "16UC1" if index % 2 else "32FC1",
            )
        )
        publish_and_wait(publisher, make_image_message(frame.image, frame.stamp_ns), similarities)
    assert len(loops) > 8
    for loop in loops:
        match_index = to_nanoseconds(loop.match_header.stamp) // 10**8 - 1
        match_from_query = (
            np.linalg.inv(synthetic_frames[match_index].world_from_camera)
            @ synthetic_frames[get_stamp_ns(loop) // 10**8 - 1].world_from_camera
        )
        position = loop.match_from_query.position
        assert loop.pose_kind == loop.POSE_METRIC
        assert (loop.query_run_id, loop.match_run_id, loop.query_keyframe_id) == (1, 0, -1)
        np.testing.assert_allclose(
            [position.x, position.y, position.z], match_from_query[:3, 3], atol=0.1
        )


def test_map_loses_at_most_one_second_on_sigkill(robot, synthetic_frames, tmp_path):
    rng = random.Random(0)
    saved_count = 0
    descriptors = robot.record_topic(msg.PlaceDescriptor, "descriptor", wait=False)
    for _ in range(4):
        node = robot.start_node("matcher", map_path=tmp_path / "map.db", keyframes="every_frame")
        wait_until(lambda node=node: "listening" in node.log)
        publisher = robot.connect_publisher()
        end_s = time.monotonic() + rng.uniform(0.3, 1.6)
        keyframe_counts = []
        for frame in synthetic_frames:
            publisher.publish(make_image_message(frame.image, frame.stamp_ns))
            time.sleep(0.01)
            keyframe_counts.append(
                (time.monotonic(), descriptors[-1].keyframe_id + 1 if descriptors else 0)
            )
            if time.monotonic() > end_s:
                break
        node.stop(signal.SIGKILL)
        robot.node.destroy_publisher(publisher)
        with Matcher(map_path=str(tmp_path / "map.db"), read_only=True) as matcher:
            assert len(matcher.map) >= max(
                [saved_count, *(count for time_s, count in keyframe_counts if time_s < end_s - 1)]
            )
            saved_count = len(matcher.map)
    assert saved_count > 30
