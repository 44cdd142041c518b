"""Tests of video and depth input to the real nodes."""

import numpy as np
import pytest
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, Image

from siamese_ros import msg
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.matching import Matcher
from siamese_ros.simulation.sequences import CAMERA
from test import bags
from test.nodes.test_matcher import publish_and_wait, publish_calibration
from test.robot import make_image_message, wait_until

COMPRESSED = "sensor_msgs/msg/CompressedImage"


def import_message_type(name):
    package, _, class_name = name.split("/")
    return getattr(pytest.importorskip(f"{package}.msg"), class_name)


def to_ros_message(message):
    data = bags.TYPESTORES[2].serialize_cdr(message, message.__msgtype__)
    return deserialize_message(bytes(data), import_message_type(message.__msgtype__))


def wait_for_warning(robot, expected_text):
    wait_until(lambda: expected_text in robot.get_status("matcher")["message"])


@pytest.mark.parametrize(
    ("type_name", "topic", "encoder"),
    [
        (COMPRESSED, "image/compressed", "libx265"),
        (bags.FOXGLOVE_TYPE, "image", "libx264"),
        (bags.FFMPEG_TYPE, "image/ffmpeg", "libx264"),
    ],
)
def test_matcher_decodes_video_while_dropping_frames(
    robot, synthetic_frames, type_name, topic, encoder
):
    import_message_type(type_name)
    robot.start_node("matcher")
    packets = bags.encode_video_packets(
        [frame.image for frame in synthetic_frames[:26]], encoder, key_frame_interval=250
    )
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publisher = robot.connect_publisher(topic, import_message_type(type_name))
    messages = [
        to_ros_message(bags.make_encoded_message(data, encoder, index + 1, type_name=type_name))
        for index, data in packets
    ]
    publisher.publish(messages[5])
    wait_for_warning(robot, "key frame")
    for message in messages[:-1]:
        publisher.publish(message)
    wait_until(lambda: similarities and get_stamp_ns(similarities[-1]) == 25)
    last_similarity = publish_and_wait(publisher, messages[-1], similarities)
    assert get_stamp_ns(last_similarity) == 26 and last_similarity.similarity > 0.6
    assert last_similarity.header.frame_id == messages[-1].header.frame_id != ""
    assert robot.get_status("matcher")["bad_frames"] == "1"


def test_fusion_accepts_video(robot, synthetic_frames):
    robot.start_node("fusion")
    fused = robot.record_topic(Image, "fused/image")
    near = robot.connect_publisher("near/image/h264", import_message_type(COMPRESSED))
    far = robot.connect_publisher("far/image")
    for index, data in bags.encode_video_packets([synthetic_frames[0].image] * 2):
        near.publish(to_ros_message(bags.make_encoded_message(data, "h264", index * 10**8)))
        far.publish(make_image_message(synthetic_frames[0].image, index * 10**8))
    wait_until(lambda: fused)
    assert np.abs(decode_message(fused[0]) - synthetic_frames[0].image.astype(int)).mean() < 8


def test_matcher_reports_depth_faults_and_uses_valid_depth(robot, synthetic_frames, tmp_path):
    with Matcher(map_path=str(tmp_path / "map.db")) as matcher:
        for frame in synthetic_frames[:14]:
            matcher.process(frame.image, frame.stamp_ns, CAMERA)
    robot.start_node(
        "matcher", remap={"depth": "range"}, map_path=tmp_path / "map.db", read_only=True
    )
    similarities = robot.record_topic(msg.Similarity, "similarity")
    loops = robot.record_topic(msg.LoopClosure, "loop_closure")
    wrong_type_publisher = robot.node.create_publisher(CameraInfo, "range", 1)
    publish_calibration(robot)
    publisher = robot.connect_publisher()
    wait_for_warning(robot, "range: its type is sensor_msgs/msg/CameraInfo")
    robot.node.destroy_publisher(wrong_type_publisher)
    wait_for_warning(robot, "range: nothing publishes it")

    depth_publisher = robot.connect_publisher(
        "range/compressedDepth", import_message_type(COMPRESSED)
    )

    def publish_rgbd(frame, stamp_ns, offset_ns=0, frame_id="camera"):
        depth_message = bags.make_encoded_message(
            *bags.encode_compressed_depth(frame.depth_m), stamp_ns + offset_ns
        )
        depth_publisher.publish(to_ros_message(bags.set_frame_id(depth_message, frame_id)))
        publish_and_wait(publisher, make_image_message(frame.image, stamp_ns), similarities)

    for frame in synthetic_frames[185:197]:
        publish_rgbd(frame, frame.stamp_ns, frame_id="infrared")
    wait_for_warning(robot, "has the frame_id 'infrared'; expected the images' 'camera'")
    assert sum(loop.pose_kind == loop.POSE_METRIC for loop in loops) > 4
    publish_rgbd(synthetic_frames[40], synthetic_frames[197].stamp_ns, offset_ns=33_000_000)
    wait_for_warning(robot, "stamped 33 ms from the images")
    publish_rgbd(synthetic_frames[40], synthetic_frames[198].stamp_ns, offset_ns=33_000_000)
    wait_until(lambda: "depth" not in robot.get_status("matcher")["message"])
