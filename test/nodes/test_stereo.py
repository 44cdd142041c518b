"""Tests of stereo input to the real nodes."""

from pathlib import Path

import pytest
from sensor_msgs.msg import CameraInfo

from siamese_ros import msg
from siamese_ros.io.sources import open_source
from siamese_ros.nodes.messages.standard import to_header, to_stereo_infos
from test import bags
from test.cli.test_stereo import write_revisit
from test.matching.runs import get_loops_by_frame, run_frames
from test.matching.test_stereo import make_rig, render_pair
from test.nodes.test_inputs import wait_for_warning
from test.nodes.test_matcher import publish_and_wait, publish_calibration
from test.robot import make_image_message, wait_until


@pytest.mark.parametrize("name", ["matcher", "localiser", "replay.launch.py"])
def test_node_on_played_stereo_bag_equals_offline_replay(robot, tmp_path, name):
    map_path, bag = write_revisit(tmp_path)
    settings = {"map_path": str(map_path), "read_only": True}
    frames = open_source(bag, right_topic="").read_frames(grey=True)
    expected_loops = get_loops_by_frame(run_frames(frames, **settings)).values()
    loops = robot.record_topic(msg.LoopClosure, "loop_closure", wait=False)
    if name == "replay.launch.py":
        pytest.importorskip("launch_testing", reason="ROS 2's launch tools are not installed")
        (params_file := tmp_path / "params.yaml").write_text(
            f"/**:\n  ros__parameters:\n    map_path: {map_path}\n    read_only: true\n"
        )
        player = robot.start_process(
            *("ros2", "launch", str(Path(__file__).parents[2] / "launch" / name)),
            *(f"source:={bag}", f"params_file:={params_file}", f"namespace:={robot.namespace}"),
            "right_topic:=/stereo/right/image_raw",
        )
    else:
        robot.start_node(name, reliability="reliable", **settings)
        player = robot.start_node("player", source=bag, rate=0.0, paced=True, grey=True)
    assert player.process.wait(60) == 0
    wait_until(lambda: len(loops) >= len(expected_loops))
    assert sum(loop.pose_kind == loop.POSE_METRIC for loop in loops) > 4
    for loop, expected in zip(loops, expected_loops, strict=True):
        assert loop.header == to_header(expected.query_stamp_ns, "eye")
        assert loop.match_header == to_header(expected.match.stamp_ns, "")
        position, pose = loop.match_from_query.position, expected.match_from_query
        assert loop.pose_kind == (pose.kind if pose else loop.POSE_NONE)
        if loop.pose_kind == loop.POSE_METRIC:
            assert [position.x, position.y, position.z] == pytest.approx(pose.translation, abs=1e-3)


def test_matcher_processes_left_image_and_reports_right_faults(robot):
    robot.start_node("matcher")
    similarities = robot.record_topic(msg.Similarity, "similarity")
    publish_calibration(robot)
    left_publisher, right_publisher = map(robot.connect_publisher, ("image", "right/image"))
    info_publisher = robot.connect_publisher("right/camera_info", CameraInfo)
    left, right, _ = render_pair(5)

    def publish_until_warning(left, right, expected_text):
        def publish_pair():
            stamp_ns = (len(similarities) + 1) * 10**8
            if right is not None:
                right_publisher.publish(make_image_message(right, stamp_ns))
            publish_and_wait(left_publisher, make_image_message(left, stamp_ns), similarities)
            return expected_text in robot.get_status("matcher")["message"]

        wait_until(publish_pair)

    publish_until_warning(left, right, "the right camera has no camera_info")
    info_publisher.publish(to_stereo_infos(make_rig()[0], to_header(0, "right"))[1])
    publish_until_warning(right, left, "swapped")
    publish_until_warning(left, right[:200], "right_image is 480x200")
    publish_until_warning(left, None, "right/image within 10 ms")
    robot.node.destroy_publisher(right_publisher)
    publish_until_warning(left, None, "right/image: nothing publishes it")
    assert robot.get_status("matcher")["bad_frames"] == "0"


def test_matcher_reports_excess_frame_ids_without_stalling_player(robot, tmp_path):
    images = (bags.make_image(render_pair(0)[0], index * 10**8) for index in range(40))
    messages = [("/image", bags.set_frame_id(image, str(n))) for n, image in enumerate(images)]
    bag = bags.write_bag(tmp_path / "bag", messages)
    node = robot.start_node("matcher", reliability="reliable")
    player = robot.start_node("player", source=bag, rate=0.0, paced=True)
    wait_for_warning(robot, "would be camera 9")
    assert player.process.wait(20) == 0
    wait_until(lambda: robot.get_status("matcher")["bad_frames"] == "32")
    assert node.log.count("would be camera 9") == 1


def test_matcher_launch_remaps_right_topics_per_camera(robot):
    pytest.importorskip("launch_testing", reason="ROS 2's launch tools are not installed")
    robot.start_process(
        *("ros2", "launch", str(Path(__file__).parents[2] / "launch" / "matcher.launch.py")),
        *("cameras:=front,rear", "right:=zed/right/image_raw,", f"namespace:={robot.namespace}"),
    )
    topics = "zed/right/image_raw", "zed/right/camera_info", "rear/right/image"
    wait_until(lambda: all(robot.node.count_subscribers(topic) for topic in topics))
