import re
import subprocess
import sys
import time

import numpy as np
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image

from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.images.depth import decode_depth
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.simulation.sequences import CAMERA
from test import bags
from test.robot import wait_until


def test_player_applies_rate_clock_and_loop(robot, synthetic_frames, tmp_path):
    messages = [("/camera_info", bags.make_camera_info(CAMERA, 0))]
    messages += [
        ("/image", bags.make_image(frame.image, frame.stamp_ns)) for frame in synthetic_frames[:6]
    ]
    messages += [
        ("/depth", bags.make_image(frame.depth_m, frame.stamp_ns, encoding="32FC1"))
        for frame in synthetic_frames[:6]
    ]
    node = robot.start_node(
        "player", source=bags.write_bag(tmp_path / "bag", messages), rate=0.5, loop=True, clock=True
    )
    clock = robot.record_topic(Clock, "/clock")
    infos = robot.record_topic(CameraInfo, "camera_info")
    depths, images = robot.record_topic(Image, "depth"), robot.record_topic(Image, "image")
    wait_until(lambda: images)
    start_s = time.monotonic()
    wait_until(lambda: len(images) == 6)
    assert time.monotonic() - start_s > 0.9
    wait_until(lambda: len(images) >= 8)
    assert [get_stamp_ns(image) for image in images[:8]] == [
        frame.stamp_ns for frame in (*synthetic_frames[:6], *synthetic_frames[:2])
    ]
    assert (decode_message(images[3]) == synthetic_frames[3].image).all()
    assert (clock[2].clock, infos[0].k[0]) == (images[2].header.stamp, CAMERA.fx)
    assert depths[3].header == images[3].header
    np.testing.assert_array_equal(decode_depth(depths[3]), synthetic_frames[3].depth_m)
    assert node.stop() == 0


def test_demo_closes_loop_and_saves_image(tmp_path):
    completed = subprocess.run(
        [sys.executable, "-m", "siamese_ros.nodes.demo"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert completed.returncode == 0, completed.stderr
    assert "WARN" not in completed.stderr
    assert completed.stdout.count("loop closure: ") > 30
    assert (tmp_path / "fusion-demo.png").stat().st_size > 100_000
    odometry_error_m, localiser_error_m = map(
        float, re.search(r"from (\S+) m to (\S+) m", completed.stdout).groups()
    )
    assert localiser_error_m < odometry_error_m / 4
