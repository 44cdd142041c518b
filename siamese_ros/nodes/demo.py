"""A demo that publishes a synthetic loop and a synthetic camera pair to the real nodes."""

import itertools
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image
from tf2_msgs.msg import TFMessage

from siamese_ros import msg
from siamese_ros.errors import SiameseRosError
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import invert_transform
from siamese_ros.io.frames import Frame
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.messages import get_stamp_ns, to_nanoseconds
from siamese_ros.nodes.messages.poses import to_pose_with_covariance, to_transform
from siamese_ros.nodes.messages.standard import to_header, to_image
from siamese_ros.nodes.player_node import Player
from siamese_ros.nodes.runtime.dds import isolate_ros_domain
from siamese_ros.nodes.runtime.process import NodeProcess, run_node
from siamese_ros.nodes.settings import PlayerSettings
from siamese_ros.simulation.odometry import compute_body_poses, simulate_odometry
from siamese_ros.simulation.rigs import Rig, RigFrame
from siamese_ros.simulation.sequences import PERIOD_NS, make_block_sequence

_OUTPUT_PATH = Path("fusion-demo.png")
_FUSED_FRAME_COUNT = 5


def _spawn_node(process: NodeProcess, name: str) -> subprocess.Popen:
    command = [sys.executable, "-m", f"siamese_ros.nodes.{name}"]
    command += ["--ros-args", "-p", "reliability:=reliable"]
    child = process.exit_stack.enter_context(subprocess.Popen(command))
    process.exit_stack.callback(child.terminate)

    def check_exit_code() -> None:
        if exit_code := child.poll():
            raise SiameseRosError(f"the {name} node failed with exit code {exit_code}")

    process.create_steady_timer(0.2, check_exit_code)
    return child


class LoopDemo:
    """A playback of the loop with drifting odometry, evaluated against the ground truth."""

    def __init__(self, process: NodeProcess) -> None:
        node, self._sequence = process.node, make_block_sequence()
        world_from_body = compute_body_poses(self._sequence.poses)
        self._ground_truth = invert_transform(world_from_body[0]) @ world_from_body
        self._odometry = simulate_odometry(self._ground_truth)
        self.closure_count, self.odometry_error_m, self.localiser_error_m = 0, 0.0, 0.0
        _spawn_node(process, "localiser")
        self._odometry_publisher = node.create_publisher(Odometry, "odom", 100)
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        extrinsics = to_transform(BODY_FROM_OPTICAL, to_header(0, "base_link"), "camera")
        node.create_publisher(TFMessage, "/tf_static", latched).publish(
            TFMessage(transforms=[extrinsics])
        )
        node.create_subscription(msg.LoopClosure, "loop_closure", self._print_closure, 100)
        node.create_subscription(PoseWithCovarianceStamped, "pose", self._print_drift, 100)
        print(f"Playing {len(self._sequence)} frames of a loop in a synthetic town.", flush=True)
        Player(process, PlayerSettings(rate=3.0, paced=True), self._generate_frames)

    def _generate_frames(self) -> Iterator[Frame]:
        """Yield the sequence's frames, publishing the odometry of a frame before it."""
        samples = zip(self._sequence, self._odometry, strict=True)
        for distance_m, (frame, pose) in enumerate(samples, 1):
            covariance = np.diag(np.repeat([4e-4, 2e-6], 3) * distance_m)
            message = to_pose_with_covariance(pose, covariance, to_header(frame.stamp_ns, "odom"))
            self._odometry_publisher.publish(Odometry(header=message.header, pose=message.pose))
            yield Frame(frame.image, frame.stamp_ns, self._sequence.camera, "camera")

    def _print_closure(self, closure: msg.LoopClosure) -> None:
        query = to_nanoseconds(closure.header.stamp) // PERIOD_NS - 1
        match = to_nanoseconds(closure.match_header.stamp) // PERIOD_NS - 1
        positions = self._ground_truth[:, :3, 3]
        distance_m = math.dist(positions[query], positions[match])
        self.closure_count += 1
        print(
            f"loop closure: frame {query} matches frame {match}, score {closure.score:.2f}, "
            f"{closure.inliers} inliers (ground-truth distance {distance_m:.1f} m)",
            flush=True,
        )

    def _print_drift(self, message: PoseWithCovarianceStamped) -> None:
        index, estimate = get_stamp_ns(message) // PERIOD_NS - 1, message.pose.pose.position
        true_position = self._ground_truth[index, :3, 3]
        self.odometry_error_m = math.dist(self._odometry[index, :3, 3], true_position)
        self.localiser_error_m = math.dist((estimate.x, estimate.y, estimate.z), true_position)
        if index % 20 == 0:
            print(
                f"frame {index:3}: odometry error {self.odometry_error_m:4.1f} m, "
                f"localiser error {self.localiser_error_m:4.1f} m",
                flush=True,
            )


class FusionDemo:
    """A camera pair with a 5 cm baseline. The last inputs and their fusion are saved as a PNG."""

    def __init__(self, process: NodeProcess) -> None:
        self._rig, self._frame_indices = Rig(seed=3), itertools.count(1)
        self._pairs_by_stamp: dict[int, RigFrame] = {}
        self.fused_count = 0
        self._child = _spawn_node(process, "fusion")
        self._publishers = [
            process.node.create_publisher(Image, f"{side}/image", 10) for side in ("near", "far")
        ]
        process.node.create_subscription(Image, "fused/image", self._on_fused_image, 10)
        process.create_steady_timer(0.4, self._publish_pair)

    def _publish_pair(self) -> None:
        if self.fused_count < _FUSED_FRAME_COUNT and all(
            publisher.get_subscription_count() for publisher in self._publishers
        ):
            index = next(self._frame_indices)
            pair = self._pairs_by_stamp[index * PERIOD_NS] = self._rig.render_frame(index)
            for publisher, image in zip(self._publishers, (pair.near, pair.far), strict=True):
                publisher.publish(to_image(image, to_header(index * PERIOD_NS, "near")))

    def _on_fused_image(self, message: Image) -> None:
        pair = self._pairs_by_stamp.pop(get_stamp_ns(message))
        self.fused_count += 1
        if self.fused_count == _FUSED_FRAME_COUNT:
            panels = {"near": pair.near, "far": pair.far, "fused": decode_message(message)}
            montage = np.pad(np.hstack(list(panels.values())), ((36, 0), (0, 0), (0, 0)))
            for column, name in enumerate(panels):
                origin = (10 + column * message.width, 26)
                cv2.putText(montage, name, origin, 0, 0.8, (255, 255, 255), 2)
            cv2.imwrite(str(_OUTPUT_PATH), montage)
            self._child.terminate()  # before it warns of an image timeout


def main() -> None:
    """Run both demos in an isolated ROS domain, and exit with an error if either is incomplete."""
    isolate_ros_domain()
    demos: list = []
    run_node("demo", lambda process: demos.extend([FusionDemo(process), LoopDemo(process)]))
    fusion, loop = demos
    if not loop.closure_count or fusion.fused_count < _FUSED_FRAME_COUNT:
        sys.exit(
            f"The demo stopped after {loop.closure_count} loop closures and {fusion.fused_count} "
            f"fused frames; expected at least 1 and {_FUSED_FRAME_COUNT}."
        )
    print(
        f"{loop.closure_count} loop closures reduced the drift "
        f"from {loop.odometry_error_m:.1f} m to {loop.localiser_error_m:.1f} m."
    )
    print(f"{_OUTPUT_PATH} shows the near, far and fused images.")


if __name__ == "__main__":
    main()
