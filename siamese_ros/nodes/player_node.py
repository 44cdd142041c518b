"""The player node, which publishes a bag, a video or an image directory as camera topics."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from rclpy.duration import Duration
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from siamese_ros import msg
from siamese_ros.errors import InputError
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.io.frames import NOMINAL_PERIOD_NS, Frame, UnreadableFrame
from siamese_ros.io.recorded_depth import DepthOptions
from siamese_ros.io.sources import open_source
from siamese_ros.matching.matcher import MAX_CAMERAS
from siamese_ros.nodes.messages.standard import (
    to_camera_info,
    to_depth_image,
    to_header,
    to_image,
    to_stereo_infos,
)
from siamese_ros.nodes.runtime.parameters import declare_settings
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import PlayerSettings

log = logging.getLogger(__name__)

_MAX_FRAMES_IN_FLIGHT = 4
_ACK_TIMEOUT_S = 5.0
_DISCOVERY_DELAY_S = 0.5  # a subscriber receives nothing until it also discovers the publisher
_RIGHT_SUBSCRIBER_TIMEOUT_S = 2.0
_MAX_FRAME_INTERVAL_NS = 10 * 10**9


class Player:
    """A publisher that waits for a subscriber, plays `read_frames()` and then stops the node."""

    def __init__(
        self,
        process: NodeProcess,
        settings: PlayerSettings,
        read_frames: Callable[[], Iterable[Frame | UnreadableFrame]],
        with_depth: bool = False,
    ) -> None:
        node, self._stop_event = process.node, process.stop_event
        self._settings, self._read_frames = settings, read_frames
        qos = QoSProfile(depth=100, reliability=ReliabilityPolicy[settings.reliability.upper()])
        create_publisher = node.create_publisher
        self._image_publisher = create_publisher(Image, "image", qos)
        self._depth_publisher = create_publisher(Image, "depth", qos) if with_depth else None
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._info_publisher = create_publisher(CameraInfo, "camera_info", latched)
        # These are created at the first stereo pair: subscribers report a publisher without images.
        self._create_right_publishers = lambda: (
            create_publisher(Image, "right/image", qos),
            create_publisher(CameraInfo, "right/camera_info", latched),
        )
        self._right_publisher: Any = None
        self._rig: RigCalibration | None = None
        self._frame_ids: set[str] = set()  # those that the matcher accepts
        self._clock_publisher = create_publisher(Clock, "/clock", 10) if settings.clock else None
        self._credits = threading.Semaphore(_MAX_FRAMES_IN_FLIGHT)  # for flow control
        if settings.paced:
            node.create_subscription(
                msg.Similarity, "similarity", lambda _: self._credits.release(), 100, raw=True
            )
        process.add_worker(self._run_playback)

    def _run_playback(self) -> None:
        log.info("waiting for a subscriber on %s", self._image_publisher.topic_name)
        self._wait_for_subscriber(self._image_publisher)
        frame_count = self._publish_frames()
        while frame_count and self._settings.loop and not self._stop_event.is_set():
            frame_count += self._publish_frames()
        if self._stop_event.is_set():
            return
        if not frame_count:
            raise InputError(f"source {self._settings.source} has no readable frame")
        for _ in range(_MAX_FRAMES_IN_FLIGHT):
            if not self._acquire_credit():
                break
        self._image_publisher.wait_for_all_acked(Duration(seconds=_ACK_TIMEOUT_S))
        log.info("played %d frames", frame_count)
        self._stop_event.wait(_DISCOVERY_DELAY_S)

    def _publish_frames(self) -> int:
        """Play the source once, and return the count of published frames."""
        frame_count, previous_ns, deadline_s = 0, 0, 0.0
        for frame in self._read_frames():
            if isinstance(frame, UnreadableFrame):
                log.warning("skipping a frame: %s", frame.reason)
                continue
            header = to_header(frame.stamp_ns, frame.frame_id)
            self._publish_calibration(frame, header)
            gap_ns, previous_ns = frame.stamp_ns - previous_ns, frame.stamp_ns
            if not frame_count:
                deadline_s = time.monotonic() + _DISCOVERY_DELAY_S
            elif self._settings.rate:
                gap_ns = min(gap_ns, _MAX_FRAME_INTERVAL_NS) if gap_ns > 0 else NOMINAL_PERIOD_NS
                deadline_s = max(deadline_s + gap_ns / 1e9 / self._settings.rate, time.monotonic())
            image = to_image(frame.image, header)
            if len(self._frame_ids) < MAX_CAMERAS:
                self._frame_ids.add(frame.frame_id)
            if frame.frame_id in self._frame_ids:  # a rejected frame would never release its credit
                self._acquire_credit()
            if self._stop_event.wait(max(deadline_s - time.monotonic(), 0)):
                break
            if self._clock_publisher:
                self._clock_publisher.publish(Clock(clock=header.stamp))
            if self._depth_publisher and frame.depth is not None:  # first, so no image waits for it
                self._depth_publisher.publish(to_depth_image(frame.depth, header))
            if frame.right:
                self._right_publisher.publish(to_image(frame.right.image, header))
            self._image_publisher.publish(image)
            frame_count += 1
        return frame_count

    def _publish_calibration(self, frame: Frame, header: Header) -> None:
        is_first_pair = frame.right and not self._rig
        if is_first_pair:
            self._right_publisher, self._right_info_publisher = self._create_right_publishers()
            self._wait_for_subscriber(self._right_publisher, _RIGHT_SUBSCRIBER_TIMEOUT_S)
        self._rig = frame.right.rig if frame.right else self._rig
        if frame.camera and self._rig:
            left, right = to_stereo_infos(replace(self._rig, near=frame.camera), header)
            self._right_info_publisher.publish(right)
            self._info_publisher.publish(left)
        elif frame.camera:
            self._info_publisher.publish(to_camera_info(frame.camera, header))
        if is_first_pair:
            self._stop_event.wait(_DISCOVERY_DELAY_S)

    def _wait_for_subscriber(self, publisher: Any, timeout_s: float = math.inf) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not publisher.get_subscription_count() and time.monotonic() < deadline_s:
            if self._stop_event.wait(0.05):
                return

    def _acquire_credit(self) -> bool:
        """Wait for a credit, or return False on timeout: a rejected frame releases none."""
        if not self._settings.paced:
            return True
        for _ in range(int(_ACK_TIMEOUT_S / 0.1)):
            if self._credits.acquire(timeout=0.1) or self._stop_event.is_set():
                return True
        return False


def create_player(process: NodeProcess) -> None:
    """Create a `Player` for the node's `source` parameter."""
    settings = declare_settings(process.node, PlayerSettings)
    if not settings.source:
        raise InputError("source is empty; expected a bag, a video or an image directory")
    depth = DepthOptions(settings.depth_topic, settings.depth_unit_m or None)
    source = open_source(settings.source, settings.topic, depth, settings.right_topic)
    Player(process, settings, lambda: source.read_frames(settings.grey), source.has_depth)
