from sensor_msgs.msg import CameraInfo, Image

from siamese_ros import msg
from siamese_ros.evaluation.fusion_metrics import compute_psnr
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.nodes.messages.standard import to_camera_info, to_header
from siamese_ros.simulation.rigs import CAMERA, Rig
from test.nodes import launched
from test.nodes.launched import TestExit  # noqa: F401
from test.robot import make_image_message, wait_until


def generate_test_description():
    return launched.include_launch_file(
        "pipeline.launch.py", near="/a/image_raw", far="/b/image_raw"
    )


class TestPipeline(launched.RobotTestCase):
    def test_pipeline_launch_matches_fused_images(self):
        rig, robot = Rig(), self.robot
        fused = robot.record_topic(Image, "fused/image")
        hints = robot.record_topic(msg.MotionHint, "motion_hint")
        robot.connect_publisher("/a/camera_info", CameraInfo).publish(
            to_camera_info(CAMERA, to_header(0, ""))
        )
        publishers = (
            robot.connect_publisher("/a/image_raw", reliable=False),
            robot.connect_publisher("/b/image_raw", reliable=False),
        )
        for index in range(1, 6):
            pair = rig.render_frame(index)
            for publisher, image in zip(publishers, (pair.near, pair.far), strict=True):
                publisher.publish(make_image_message(image, index * 10**8))
            wait_until(lambda index=index: len(hints) == len(fused) == index)
        assert (
            compute_psnr(decode_message(fused[-1]), pair.sharp)
            > compute_psnr(pair.near, pair.sharp) + 0.5
        )
        assert hints[-1].has_rotation
