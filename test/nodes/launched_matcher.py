import array
import time

import cv2
from sensor_msgs.msg import CameraInfo, CompressedImage

from siamese_ros import msg
from siamese_ros.nodes.messages.standard import to_camera_info, to_header
from siamese_ros.simulation.sequences import make_block_sequence
from test.nodes import launched
from test.nodes.launched import TestExit  # noqa: F401
from test.robot import wait_until


def generate_test_description():
    return launched.include_launch_file(
        "matcher.launch.py",
        image="/front/image_raw",
        compressed="true",
        backend="onnxruntime",
        reliability="reliable",
        use_sim_time="true",
    )


class TestMatcher(launched.RobotTestCase):
    def test_matcher_launch_detects_loop(self):
        sequence, robot = make_block_sequence(), self.robot
        similarities = robot.record_topic(msg.Similarity, "similarity")
        loops = robot.record_topic(msg.LoopClosure, "loop_closure")
        robot.connect_publisher("/front/camera_info", CameraInfo).publish(
            to_camera_info(sequence.camera, to_header(0, ""))
        )
        publisher = robot.connect_publisher("/front/image_raw/compressed", CompressedImage)
        for frame in sequence:
            data = array.array("B", cv2.imencode(".jpg", frame.image)[1].tobytes())
            publisher.publish(
                CompressedImage(
                    header=to_header(frame.stamp_ns, "camera"), format="jpeg", data=data
                )
            )
        wait_until(lambda: len(similarities) == len(sequence))
        time.sleep(0.2)
        assert len(loops) > 30
        assert all(
            17 <= loop.header.stamp.sec - loop.match_header.stamp.sec <= 19 for loop in loops
        )
        assert loops[5].pose_kind == msg.LoopClosure.POSE_UP_TO_SCALE
        assert robot.get_status("matcher")["backend"] == "onnxruntime"
