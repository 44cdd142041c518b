"""Look-up of the odometry pose and the camera extrinsics at an image's timestamp."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from nav_msgs.msg import Odometry
from rclpy.qos import DurabilityPolicy, QoSProfile
from tf2_msgs.msg import TFMessage

from siamese_ros.errors import InputError
from siamese_ros.geometry.se3 import invert_transform
from siamese_ros.geometry.timeline import StampedPose
from siamese_ros.io.messages import (
    deserialise_message,
    get_deserialiser,
    get_frame_id,
    get_stamp_ns,
)
from siamese_ros.localisation.transform_buffer import ArcTimeline, TransformBuffer, parse_odometry
from siamese_ros.nodes.inputs.subscriptions import Packet, Subscription
from siamese_ros.nodes.runtime.diagnostics import DiagnosticsReporter
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import LocaliserSettings

_TF_TYPE = "tf2_msgs/msg/TFMessage"
_WAIT_TIMEOUT_S = 0.5
_MAX_SKEW_NS = 10**9  # a larger stamp difference is a clock mismatch, not latency


@dataclass(frozen=True, eq=False)
class RootFrame:
    """The child frame of the map transform, and its pose (4, 4) in the odometry's frame.

    The pose is the identity unless `/tf` and the topic have different sources, such as a filter.
    """

    frame_id: str
    odom_from_root: np.ndarray


class OdometryInput:
    """Subscriptions to `odom`, `/tf` and `/tf_static`. `odom` takes precedence once received."""

    def __init__(
        self,
        process: NodeProcess,
        settings: LocaliserSettings,
        reliability: str,
        diagnostics: DiagnosticsReporter,
    ) -> None:
        node, lossless = process.node, reliability == "reliable"
        self._odom_frame, self._base_frame = settings.odom_frame, settings.base_frame
        self._clock, self._diagnostics = node.get_clock(), diagnostics
        history_s, depth = (300, 1000) if lossless else (10, 100)  # a lossless queue can be long
        self._poses, self._tf_buffer = (
            ArcTimeline(retention_s=history_s),
            TransformBuffer(history_s),
        )
        self._topic_frames: tuple[str, str] | None = None  # (parent, child)
        self._updated = threading.Condition()
        self._latest_ns: int | None = None
        self._last_arrival_s, self._accepted_ns, self._shares_clock = 0.0, 0, True
        self.root = RootFrame(self._odom_frame, np.eye(4))
        self.root_stamp_ns: int | None = None  # of the last transform to `root`, from any node

        self._subscription = Subscription(process, Odometry, "odom", self._on_odometry, depth=depth)
        get_deserialiser(_TF_TYPE)
        latched = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        for name, qos in (("/tf", depth), ("/tf_static", latched)):
            node.create_subscription(TFMessage, name, self._make_tf_callback(name), qos, raw=True)

    def _on_odometry(self, packet: Packet) -> None:
        topic = self._subscription.topic
        try:
            message = packet.message
            odometry = parse_odometry(message)
        except InputError as error:
            self._diagnostics.report_warning(f"ignoring invalid odometry on {topic}", error)
            return
        covariance = message.pose.covariance
        if not (np.isfinite(covariance).all() and covariance[::7].sum() > 0):
            self._diagnostics.report_warning(
                f"the covariance on {topic} is zero or not finite; assuming odometry noise that "
                "grows with translation and rotation",
                once=True,
            )
        with self._updated:
            child = message.child_frame_id.lstrip("/")
            self._topic_frames = (
                get_frame_id(message) or self._odom_frame,
                child or self._base_frame,
            )
            self._poses.add_pose(odometry)
            self._record_stamp(odometry.stamp_ns)

    def _make_tf_callback(self, topic: str) -> Callable[[bytes], None]:
        def on_tf(data: bytes) -> None:
            try:
                transforms = deserialise_message(data, _TF_TYPE).transforms
            except InputError as error:
                self._diagnostics.report_warning(f"ignoring a message on {topic}", error)
                return
            with self._updated:
                for transform in transforms:
                    if transform.child_frame_id == self.root.frame_id:
                        self.root_stamp_ns = get_stamp_ns(transform)
                    try:
                        self._tf_buffer.add_transform(transform, static=topic == "/tf_static")
                    except InputError as error:
                        self._diagnostics.report_warning(
                            f"ignoring an invalid transform on {topic}",
                            f"to {transform.child_frame_id!r}, {error}",
                        )
                tf_stamp_ns = None
                if not self._topic_frames:
                    tf_stamp_ns = self._tf_buffer.get_latest_stamp_ns(
                        self._odom_frame, self._base_frame
                    )
                self._record_stamp(tf_stamp_ns)

        return on_tf

    def _record_stamp(self, stamp_ns: int | None) -> None:
        if stamp_ns is not None and stamp_ns != self._latest_ns:
            self._latest_ns, self._last_arrival_s = stamp_ns, time.monotonic()
            if abs(stamp_ns - self._accepted_ns) < _MAX_SKEW_NS:
                self._accept_latest_stamp()
        self._updated.notify()

    def _accept_latest_stamp(self) -> None:
        """Use the latest stamp as the odometry time. After a time jump, it must match an image.

        After one transform with a future stamp, tf2 would reject all later ones as outdated.
        """
        if self._latest_ns is not None and self._latest_ns != self._accepted_ns:
            self._accepted_ns = self._latest_ns
            self._shares_clock = abs(self._clock.now().nanoseconds - self._latest_ns) < _MAX_SKEW_NS

    def get_time_ns(self) -> int:
        """Return the odometry's time, which differs from ROS time in a replay without `/clock`."""
        now_ns = self._clock.now().nanoseconds
        return max(now_ns, self._accepted_ns) if self._shares_clock else self._accepted_ns

    @property
    def body_frame(self) -> str:
        """`base_frame`, or the topic's child frame if no transform connects the two."""
        child = self._topic_frames[1] if self._topic_frames else self._base_frame
        with self._updated:
            return self._tf_buffer.resolve_body_frame(child, self._base_frame)

    def wait_for_transforms(
        self, camera_frame: str, stamp_ns: int, arrival_s: float, is_first_image: bool
    ) -> None:
        """Wait for odometry and extrinsics at `stamp_ns`, up to `_WAIT_TIMEOUT_S` after arrival.

        Inputs that have never been received are awaited only if `is_first_image`.
        """

        def is_ready() -> bool:
            buffer, body = self._tf_buffer, self.body_frame
            if is_first_image and (
                self._latest_ns is None or not buffer.are_connected(body, camera_frame)
            ):
                return False
            tf_stamps = [
                buffer.get_latest_stamp_ns(body, frame)
                for frame in (self._odom_frame, camera_frame)
            ]
            stamps = (stamp for stamp in (self._latest_ns, *tf_stamps) if stamp is not None)
            return not any(0 < stamp_ns - latest_ns < _MAX_SKEW_NS for latest_ns in stamps)

        with self._updated:
            self._updated.wait_for(is_ready, arrival_s + _WAIT_TIMEOUT_S - time.monotonic())

    def lookup_extrinsics(self, camera_frame: str, stamp_ns: int) -> np.ndarray | None:
        """Return `base_from_camera` (4, 4), or None if no transform connects `camera_frame`."""
        with self._updated:
            return self._tf_buffer.lookup_extrinsics(self.body_frame, camera_frame, stamp_ns)

    def lookup_pose(self, stamp_ns: int) -> StampedPose:
        """Return `odom_from_base` at `stamp_ns`, and update `root` to that time."""
        with self._updated:
            try:
                if self._topic_frames:
                    odometry = self._lookup_topic_pose(*self._topic_frames, stamp_ns)
                else:
                    pose = self._tf_buffer.lookup_transform(
                        self._odom_frame, self._base_frame, stamp_ns
                    )
                    odometry = StampedPose(stamp_ns, pose)
            except InputError as error:
                raise InputError(self._diagnose_lookup_failure(stamp_ns, error)) from error
            self._accept_latest_stamp()
            return odometry

    def _lookup_topic_pose(self, parent: str, child: str, stamp_ns: int) -> StampedPose:
        odometry = self._poses.lookup_pose(stamp_ns)
        odom_from_base = odometry.pose @ self._tf_buffer.lookup_transform(
            child, self.body_frame, stamp_ns
        )
        self._update_root(parent, odom_from_base, stamp_ns)
        return replace(odometry, pose=odom_from_base)

    def _update_root(self, parent: str, odom_from_base: np.ndarray, stamp_ns: int) -> None:
        """Align `root` with `/tf`, because consumers compose the map transform with `/tf`."""
        is_connected = self._tf_buffer.are_connected(self._odom_frame, self.body_frame)
        frame_id = self._odom_frame if is_connected else parent
        if frame_id != self._odom_frame:
            self._diagnostics.report_warning(
                "using the odometry's frame_id instead of odom_frame", repr(frame_id), once=True
            )
        if not self._tf_buffer.are_connected(frame_id, self.body_frame):
            self.root = RootFrame(frame_id, np.eye(4))
            return
        try:
            root_from_base = self._tf_buffer.lookup_transform(frame_id, self.body_frame, stamp_ns)
            self.root = RootFrame(frame_id, odom_from_base @ invert_transform(root_from_base))
        except InputError as error:
            self.root = replace(self.root, frame_id=frame_id)
            self._diagnostics.report_warning("/tf lags behind the odometry topic", error)

    def _diagnose_lookup_failure(self, stamp_ns: int, error: InputError) -> str:
        topic = self._subscription.topic
        if self._latest_ns is None:
            return f"no message received on {topic}, and {error}"
        source = topic if self._topic_frames else "/tf"
        elapsed_s, offset_ns = time.monotonic() - self._last_arrival_s, self._latest_ns - stamp_ns
        if elapsed_s > _WAIT_TIMEOUT_S and offset_ns < 0:
            return f"{source} timed out: no update for {elapsed_s:.1f} s, limit {_WAIT_TIMEOUT_S} s"
        if abs(offset_ns) > _MAX_SKEW_NS:
            return (
                f"stamps on {source} are {offset_ns / 1e9:+.1f} s from the images', limit "
                f"{_MAX_SKEW_NS / 1e9:g} s; it may be on another clock"
            )
        return f"on {source}, {error}"
