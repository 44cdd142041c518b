"""A test client that publishes images, odometry and transforms to a localiser node."""

import time

import numpy as np
from geometry_msgs.msg import PoseWithCovariance, PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from rclpy.qos import DurabilityPolicy
from sensor_msgs.msg import CameraInfo
from tf2_msgs.msg import TFMessage

from siamese_ros import msg
from siamese_ros.arrays import convert_to_grey
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import compute_pose_magnitude, compute_relative_pose, invert_transform
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.localisation.transform_buffer import parse_pose
from siamese_ros.nodes.messages.poses import to_pose, to_transform
from siamese_ros.nodes.messages.standard import to_camera_info, to_header
from siamese_ros.simulation.sequences import CAMERA, make_yaw_transform
from test.robot import make_image_message, wait_until

TF_REMAPPINGS = {"/tf": "tf", "/tf_static": "tf_static"}
# The translation and the yaw are non-zero, so that tests fail if the extrinsics are ignored.
BASE_FROM_CAMERA = BODY_FROM_OPTICAL @ make_yaw_transform(15)
BASE_FROM_CAMERA[:3, 3] = 0.8, 0.1, 0.5


def compute_ground_truth(sequence, base_from_camera=BASE_FROM_CAMERA):
    """Return the body poses (N, 4, 4) of `sequence`, relative to the first."""
    poses = np.array([frame.world_from_camera for frame in sequence]) @ invert_transform(
        base_from_camera
    )
    return invert_transform(poses[0]) @ poses


def to_matrix(message):
    """Convert a stamped transform or pose to a matrix (4, 4)."""
    if hasattr(message, "transform"):
        return parse_pose(message.transform.translation, message.transform.rotation)
    pose = getattr(message.pose, "pose", message.pose)
    return parse_pose(pose.position, pose.orientation)


def is_pose_close(actual, expected, tolerance_m, tolerance_deg=2):
    tolerances = (tolerance_m, np.radians(tolerance_deg))
    return np.less(
        compute_pose_magnitude(compute_relative_pose(actual, expected)), tolerances
    ).all()


class LocaliserClient:
    """A client with `/tf` in its namespace. The prefixes apply to the per-camera topics."""

    def __init__(self, robot, input_prefix="", output_prefix=None):
        self.robot, node = robot, robot.node
        latched = {"durability": DurabilityPolicy.TRANSIENT_LOCAL}
        similarity_topic = f"{output_prefix or input_prefix}similarity"
        self.similarities = robot.record_topic(msg.Similarity, similarity_topic)
        self.poses = robot.record_topic(PoseWithCovarianceStamped, "pose")
        self._tf_messages = robot.record_topic(TFMessage, "tf", wait=False)
        self._odometry_publisher = node.create_publisher(Odometry, "odom", 300)
        self._tf_publisher = node.create_publisher(TFMessage, "tf", 300)
        self._static_publisher = robot.connect_publisher("tf_static", TFMessage, **latched)
        info_publisher = robot.connect_publisher(
            f"{input_prefix}camera_info", CameraInfo, **latched
        )
        info_publisher.publish(to_camera_info(CAMERA, to_header(0, "camera")))
        self._image_publisher = robot.connect_publisher(f"{input_prefix}image")

    @property
    def corrections(self):
        """All received transforms whose parent frame is `map`."""
        transforms = (tf for message in self._tf_messages[:] for tf in message.transforms)
        return [tf for tf in transforms if tf.header.frame_id == "map"]

    def wait_for_correction(self):
        """Return a map transform that was published after this call."""
        count = len(self.corrections)
        wait_until(lambda: len(self.corrections) > count + 1)
        return self.corrections[-1]

    def publish_extrinsics(self, base_from_camera=BASE_FROM_CAMERA, base_frame="base_link"):
        transform = to_transform(base_from_camera, to_header(0, base_frame), "camera")
        self._static_publisher.publish(TFMessage(transforms=[transform]))

    def publish_transform(self, pose, stamp_ns, parent="odom", child="base_link"):
        transform = to_transform(pose, to_header(stamp_ns, parent), child)
        self._tf_publisher.publish(TFMessage(transforms=[transform]))

    def publish_odometry(self, pose, stamp_ns, variance=0.01, parent="odom", child="base_link"):
        estimate = PoseWithCovariance(pose=to_pose(pose), covariance=variance * np.eye(6).ravel())
        message = Odometry(header=to_header(stamp_ns, parent), child_frame_id=child, pose=estimate)
        self._odometry_publisher.publish(message)

    def process_image(self, image, stamp_ns, delayed_callback=None):
        """Publish `image`, call `delayed_callback` 0.1 s later, and wait for the result."""
        self._image_publisher.publish(make_image_message(convert_to_grey(image), stamp_ns))
        if delayed_callback:
            time.sleep(0.1)
            delayed_callback()
        wait_until(lambda: self.similarities and get_stamp_ns(self.similarities[-1]) == stamp_ns)

    def play_sequence(self, sequence, odometry):
        for frame, pose in zip(sequence, odometry, strict=True):
            self.publish_odometry(pose, frame.stamp_ns)
            self.process_image(frame.image, frame.stamp_ns)

    def play_stationary_frames(self, image, odom_from_base, frame_count):
        """Publish noisy copies of `image` at 0.1 s intervals, stamped with the system time."""
        rng = np.random.default_rng(0)
        for _ in range(frame_count):
            time.sleep(0.1)
            self.publish_odometry(odom_from_base, stamp_ns := time.time_ns())
            noisy = image + rng.normal(0, 1.5, (*image.shape[:2], 1))
            self.process_image(noisy.clip(0, 255).astype(np.uint8), stamp_ns)

    def wait_for_pose(self, stamp_ns):
        poses = wait_until(
            lambda: [pose for pose in self.poses if get_stamp_ns(pose) == stamp_ns], 5
        )
        return to_matrix(poses[0])
